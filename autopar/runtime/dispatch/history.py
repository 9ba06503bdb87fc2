"""``History``: why a module is compiled again, noticing when that keeps happening, and when it should have."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import deque

from autopar.base.errors import TraceError
from autopar.ir.identity import forward_digest
from autopar.job.comm import agreement
from autopar.runtime.context import ModelPart
from autopar.runtime.dispatch.cache import CacheEntry, RunAsPython
from autopar.runtime.execute.compiled import CompiledCall
from autopar.runtime.interface import Shapes

_MANY = 8
"""So many compilations earn a warning. If they come within ``_WINDOW`` calls, and not from sizes, Python takes over."""
_WINDOW = 32
_AUDIT_DELAY = 20
"""The first audit comes after so many times the compilation's own time. Each later one waits twice as long."""
_UNSEEN = "state changed in a place that cannot be compared before each call"
_ADVICE = "Pass values that change as tensors, or keep them in buffers."


class History:
    """The compilations of one module."""

    def __init__(self, part: ModelPart) -> None:
        self.calls = 0
        self._part, self._name = part, part.label
        self._count, self._reason = 0, ""
        self._view: agreement.View = {}
        """Of the call that was compiled last."""
        self._misses: deque[int] = deque(maxlen=_MANY)
        self._started_s, self._audit_s, self._wait_s = 0.0, math.inf, 0.0
        self._has_drifted = False

    def objection(self, entry: CacheEntry) -> RunAsPython | None:
        """Note a call that no trace would serve at any sizes, and object if there are too many."""
        self._misses.append(self.calls)
        is_recurring = entry.calls > 2 and not entry.compiled
        if len(self._misses) < _MANY or self.calls - self._misses[0] >= _WINDOW or is_recurring:
            return None
        return RunAsPython(
            f"{self._name} would be compiled again and again: its attributes or arguments keep changing. "
            f"Last time, {self._reason}. {_ADVICE}"
        )

    def note(self, entry: CacheEntry, dims: dict[int, int], shapes: Shapes, ties: tuple[int, ...]) -> None:
        """Say why this call needs a new trace. A collective call, since one rank's state may be all that changed."""
        context, view = self._part.context, entry.sized(shapes, dims).view
        context.meter.note_compilation()
        earlier, self._view = self._view, view
        self._count, self._started_s = self._count + 1, time.monotonic()
        if self._count == 1:
            return
        if entry.compiled:
            latest = entry.compiled[-1]
            changes = context.comm.gather_objects(_state_change(latest))
            self._reason = _on_ranks(changes) or _call_change(entry, latest, dims, shapes, ties)
        else:
            self._reason = _difference(earlier, view) or "it is called in another way"
        context.comm.log.info("Compiling %s again: %s.", self._name, self._reason)
        if self._count == _MANY:
            advice = "Pad inputs to fewer sizes." if "shape of" in self._reason else _ADVICE
            context.warn_once("again", f"{self._name} has been compiled {_MANY} times. Now {self._reason}. {advice}")

    def schedule_audit(self) -> None:
        """Once the compilation that ``note`` announced is made."""
        self._wait_s = _AUDIT_DELAY * (time.monotonic() - self._started_s)
        self._audit_s = time.monotonic() + self._wait_s

    def is_audit_due(self) -> bool:
        return time.monotonic() >= self._audit_s

    def passes_audit(self, entry: CacheEntry, compiled: CompiledCall) -> bool:
        """The net under the guards: a trace that they hold current must equal a new one. A collective call.

        The first failure costs a compilation, since a setting may have changed once. After the second, Python runs.
        """
        context = self._part.context
        try:
            passes = forward_digest(context.compiler.trace(compiled.request).joint) == forward_digest(
                compiled.trace.joint
            )
        except TraceError:
            passes = False
        self._wait_s *= 2
        self._audit_s = time.monotonic() + self._wait_s
        if not agreement.on_any_rank(context.comm, "comparing traces", not passes):
            return True
        for each in (member for other in entry.compiled for member in other.siblings.members):
            each.trace = dataclasses.replace(each.trace, is_current=lambda: False, change=lambda: _UNSEEN)
        message = f"{self._name} now computes something else than when it was traced: {_UNSEEN}."
        context.warn_once("drift", f"{message} Calls since that change used the old value. {_ADVICE}")
        entry.untraceable = RunAsPython(message) if self._has_drifted else entry.untraceable
        self._has_drifted = True
        return False


def _state_change(compiled: CompiledCall) -> str | None:
    return compiled.trace.change() or (None if compiled.is_current() else "a parameter was replaced or moved")


def _on_ranks(changes: list[str | None]) -> str | None:
    rank = next((rank for rank, change in enumerate(changes) if change), None)
    return None if rank is None else changes[rank] if all(changes) else f"{changes[rank]} on rank {rank}"


def _call_change(
    entry: CacheEntry, latest: CompiledCall, dims: dict[int, int], shapes: Shapes, ties: tuple[int, ...]
) -> str:
    if latest.trace.ties not in (None, ties):
        return "other arguments are one and the same tensor, which forward can tell"
    if latest.request.rows != dims:
        return "other inputs hold the batch's rows"
    change = _difference(entry.sized(latest.shapes, dims).view, entry.sized(shapes, dims).view)
    if not change:
        return "the ranks have different compilations for it"
    if latest.trace.bind(shapes) is not None:
        return f"{change}, which takes more memory than its plan has"
    return f"{change}, and forward depends on that size" if latest.request.dynamic or entry.is_static else change


def _difference(old: agreement.View, new: agreement.View) -> str | None:
    topics = [topic for topic in new if old.get(topic, new[topic]) != new[topic]]
    return "; ".join(f"the {topic} changed from {old[topic]} to {new[topic]}" for topic in topics[:2]) or None
