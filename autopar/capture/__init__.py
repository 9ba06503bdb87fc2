"""From an unchanged model and one call of it to a joint forward and backward graph."""

from __future__ import annotations

import contextvars
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from autopar.base.errors import OptionError, TraceError
from autopar.base.garbage import collected_rarely
from autopar.capture import leaks
from autopar.capture.blame import Refusal, trace_error
from autopar.capture.loops.indices import Unroll
from autopar.capture.loops.rolling import LoopSite
from autopar.capture.precision import wrongly_rounded
from autopar.capture.python.holders import StateChanges, difference
from autopar.capture.tracer import Tracer
from autopar.ir import tree
from autopar.ir.trace import Settings, Trace

__all__ = ["Settings", "Trace", "capture"]

_LOCK = threading.RLock()


def capture(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings) -> Trace:
    """Trace ``model(*args, **kwargs)`` under the present grad mode and autocast state.

    Only the shapes and dtypes of tensors are used. The model, the arguments and the random number generators are left
    as they were, also on failure. ``TraceError`` names the line at which a graph would stop being faithful.
    """
    once = partial(_capture_once, model, args, kwargs, Counter[LoopSite](), keeps_ties=False)
    with _LOCK, collected_rarely():
        first, notes = once(settings)
        # One graph serves ``labels=input_ids`` and any other labels, unless forward could tell the two apart.
        if first.ties is not None and tree.ties(tree.flatten((args, kwargs))[0]):
            once = partial(once, keeps_ties=True)
            first, notes = once(settings)
        if rounded := wrongly_rounded(first.joint, settings):
            settings = replace(settings, uncast=rounded | settings.uncast)
            first, notes = once(settings)
        if notes:
            with _applied(notes), suppress(TraceError):
                return _joined(first, once(settings)[0])
        return first


@contextmanager
def _applied(changes: StateChanges) -> Iterator[None]:
    with ExitStack() as undo:
        for holder, (written, removed) in changes.items():
            before = holder.entries()
            holder.change(written, removed)
            undo.callback(holder.change, *difference(holder.entries(), before))
        yield


def _joined(first: Trace, second: Trace) -> Trace:
    """Forward may note something at its first call, such as the kind of its loss, and then compute the same."""
    if _outline(first) != _outline(second):
        return first
    return replace(
        first,
        bind=lambda shapes: None if second.bind(shapes) is None else first.bind(shapes),
        is_current=lambda: second.is_current() or first.is_current(),
        change=lambda: first.change() and second.change(),
        ties=second.ties if first.ties is None else first.ties,
    )


def _capture_once(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    failures: Counter[LoopSite],
    settings: Settings,
    keeps_ties: bool,
) -> tuple[Trace, StateChanges]:
    while True:
        tracer = Tracer(model, args, kwargs, settings, failures, keeps_ties)
        fakes = tracer.recorder.fakes.made
        try:
            trace = contextvars.copy_context().run(tracer.trace)
            break
        except (Exception, Unroll) as error:
            tracer.drop_fakes()
            leaks.clear_frames(error)
            leaks.release(fakes, tracer.caches)
            if loop := tracer.loops.blame(tracer.recorder.foreign_graph):
                failures[loop] += 1
            elif isinstance(error, OptionError):
                raise
            else:
                raise trace_error(model, error) from error
    tracer.drop_fakes()
    if not leaks.release(fakes, tracer.caches):
        raise trace_error(model, Refusal("keeps one of its tensors in an object outside the model"))
    for cache in tracer.caches:
        tracer.guards.keep_cache(cache)
    return trace, tracer.notes


def _outline(trace: Trace) -> Any:
    joint = trace.joint
    calls = [(node.name, node.target, node.args, node.kwargs, node.meta["value"]) for node in joint.graph.nodes]
    constants = [constant.tolist() for constant in joint.constants.values()]
    text = str((calls, joint.outputs, joint.output_names, joint.gradients, joint.updates))
    return text, constants, getattr(trace.rebuild, "output", None)
