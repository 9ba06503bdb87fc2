"""``Watchdog``: finds out why a rank waits for long, through the job's store.

A rank that has not moved for a while writes down where it is. One that waits for the others reads that. If each rank
is waiting too, or inside a call of ``torch.distributed`` that needs this one, none will ever move, which is an error.
Otherwise some rank is merely slow. A collective that a device is stuck in is logged with the ranks that it lacks.
While ranks make progress, the store is not touched.
"""

from __future__ import annotations

import atexit
import json
import linecache
import logging
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

from autopar.base.compat.distributed import collectives_started
from autopar.base.errors import AutoparError, RankMismatchError
from autopar.job.comm.transports.stalls import Stall, oldest_stall

TICK_S = 1.0
STILL_S = 4.0
"""A rank reports after standing still for this long."""
PATIENCE_S = 15.0
"""A waiting rank looks for the cause after this long."""
SILENCE_S = 30.0
"""The store may take this long to answer."""

_TICKS_PER_LOOK = 3
_FAILURE = "failure"
_OURS = (os.path.dirname(torch.__file__), os.path.dirname(sys.modules["autopar"].__file__ or ""))
_LIBRARIES = (*_OURS, os.path.dirname(os.__file__))
_COLLECTIVES = ("distributed_c10d.py", "_functional_collectives.py")
_logger = logging.getLogger("autopar")
_started: weakref.WeakSet[Watchdog] = weakref.WeakSet()
"""Weak, so that the links of a job that has ended are closed."""


class Report(NamedTuple):
    """Where a rank stands still."""

    state: Literal["waiting", "collective", "busy"]
    place: str
    needs: list[int] | None
    """For a collective, its ranks, unless that is all."""
    started: int
    """Its count of NCCL collectives. Those return at once, so a rank that is ahead stands still in a later line."""
    serial: int
    stall: Stall | None

    def waits_for(self, waiters: list[int], started_there: int) -> bool:
        if self.state == "collective":
            return self.needs is None or not set(waiters).isdisjoint(self.needs)
        return self.state == "busy" and self.started > started_there


class Watchdog:
    """A thread for one ``Host``. ``close`` ends the waits of this rank, and those of other ranks for it."""

    def __init__(self, store: dist.Store, ranks: tuple[int, ...], close: Callable[[], None]) -> None:
        self.waiting: tuple[float, bool] | None = None
        """Since when this rank waits for others, and whether it expects that to take long."""
        self.failure: AutoparError | None = None
        self._store, self._ranks, self._rank, self._close = store, ranks, dist.get_rank(), close
        self.groups: dict[str, tuple[dist.ProcessGroup, str]] = {}
        """By name, the process groups that carry these ranks' tensors, with their backends."""
        self._world, self._watched = dist.group.WORLD, threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="autopar-watch", daemon=True)
        self._serial = 0
        self._earlier: dict[int, Report] = {}
        self._warned: tuple[float, bool] | None = None
        self._explained: tuple[str, int | None] | None = None

    def start(self) -> None:
        self._thread.start()
        _started.add(self)
        atexit.register(stop_all)

    def give_up(self, error: AutoparError) -> AutoparError:
        """Close this rank's links, and return the first failure of any rank, which is ``error`` if there was none."""
        if self.failure is None:
            own = json.dumps([isinstance(error, RankMismatchError), str(error)])
            with suppress(RuntimeError):  # The store may have died with its rank.
                first = self._store.compare_set(_FAILURE, "", own).decode()
                error = error if first == own else _failure(first)
            self.failure = error
            self._close()
        return type(self.failure)(*self.failure.args)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(TICK_S)

    def _run(self) -> None:
        position, since = None, time.monotonic()
        while not self._stopped.wait(TICK_S) and dist.group.WORLD is self._world and self.failure is None:
            earlier, position = position, self.waiting or self._position()
            if position != earlier:
                since = time.monotonic()
            elif time.monotonic() - since >= STILL_S:
                (alarm := threading.Timer(SILENCE_S, self._note_silent_store)).daemon = True
                alarm.start()
                with suppress(RuntimeError, ValueError):  # The job may be ending.
                    self._investigate()
                alarm.cancel()
        self._world = None

    def _note_silent_store(self) -> None:
        own = self._report()
        where = f"module {own.stall.module!r}" if own.stall and own.stall.module else own.place
        text = "Rank %d stands in %s, and the job's store is silent. Its host, usually that of rank 0, may be stuck."
        _logger.warning(text, self._rank, where)

    def _position(self) -> tuple[int, int] | None:
        frame = sys._current_frames().get(self._watched)
        return frame and (id(frame), frame.f_lasti)

    def _investigate(self) -> None:
        if self._store.check([_FAILURE]):
            _logger.error("%s", self.give_up(_failure(self._store.get(_FAILURE).decode())))
            return
        waiting, own = self.waiting, self._report()
        self._store.set(f"report/{self._rank}", json.dumps(own))
        if own.stall is None:
            self._explained = None
        elif own.stall.age_s >= PATIENCE_S and self._explained != own.stall[:2]:
            self._explained = own.stall[:2]
            self._explain(own.stall, own.place)
        if waiting is None or time.monotonic() - waiting[0] < PATIENCE_S or self._serial % _TICKS_PER_LOOK:
            return
        reports = self._fresh_reports()
        if self.waiting is not waiting or self._rank not in reports:
            return
        waiters = [rank for rank, report in reports.items() if report.state == "waiting"]
        elsewhere = [rank for rank, report in reports.items() if report.waits_for(waiters, own.started)]
        slow = [rank for rank in self._ranks if rank not in waiters and rank not in elsewhere]
        if elsewhere and not slow:
            self.give_up(
                RankMismatchError(
                    f"Ranks wait for each other: {_named(waiters)} in {own.place}, but {_named(elsewhere)} in "
                    f"{reports[elsewhere[0]].place}. Calls to the model and to autopar involve all ranks: move this "
                    "one out of its `if rank == ...`, and keep only printing and logging in there."
                )
            )
        elif slow and not waiting[1] and self._warned is not waiting:
            self._warned = waiting
            found = next((f" (rank {rank} is in {reports[rank].place})" for rank in slow if rank in reports), "")
            _logger.warning("Still waiting in %s for %s%s.", own.place, _named(slow), found)

    def _explain(self, stall: Stall, place: str) -> None:
        """The first rank of a collective that finds it stuck speaks for all."""
        if stall.number is not None and self._store.add(f"stall/{stall.group}/{stall.number}", 1) > 1:
            return
        reports = {rank: self._read(rank) for rank in dist.get_process_group_ranks(self.groups[stall.group][0])}
        missing = stall.missing({rank: report and report.stall for rank, report in reports.items()})
        cause = f"{_named(missing)} did not come" if missing else "all have come, so a link or a device may be failing"
        seen = next((f" (rank {rank} last stood in {it.place})" for rank in missing if (it := reports[rank])), "")
        where = place if stall.module is None else f"module {stall.module!r}"
        waiters = _named([rank for rank in reports if rank not in missing])
        _logger.warning(
            "%s has stalled for %.0f s in %s, on %s: %s%s.", stall.operation, stall.age_s, where, waiters, cause, seen
        )

    def _read(self, rank: int) -> Report | None:
        if not self._store.check([f"report/{rank}"]):
            return None
        report = Report(*json.loads(self._store.get(f"report/{rank}")))
        return report._replace(stall=report.stall and Stall(*report.stall))

    def _fresh_reports(self) -> dict[int, Report]:
        """The reports renewed since the last look, since a rank that moves again leaves its last one behind.

        Only the first of the waiting ranks reads them all.
        """
        earlier, self._earlier, fresh = self._earlier, {}, {}
        for rank in self._ranks:
            if report := self._read(rank):
                self._earlier[rank] = report
                if rank in earlier and 0 < report.serial - earlier[rank].serial <= 2 * _TICKS_PER_LOOK:
                    fresh[rank] = report
                    if report.state == "waiting" and rank != self._rank and self._rank not in self._earlier:
                        break
        return fresh

    def _report(self) -> Report:
        self._serial += 1
        frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames().get(self._watched))]
        backends = {backend for _, backend in list(self.groups.values())}
        stall = oldest_stall(self.groups, max(backends)) if backends else None
        own = Report("busy", _place(frames), None, collectives_started(), self._serial, stall)
        if self.waiting is not None:
            return own._replace(state="waiting")
        calls = [frame for frame in frames if frame.f_code.co_filename.endswith(_COLLECTIVES)]
        if not calls:
            return own
        group = calls[-1].f_locals.get("group")
        needs = dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else None
        return own._replace(state="collective", needs=needs)


def stop_all() -> None:
    for watchdog in list(_started):
        watchdog.stop()


def _failure(text: str) -> AutoparError:
    is_mismatch, message = json.loads(text)
    return (RankMismatchError if is_mismatch else AutoparError)(message)


def _place(frames: Iterable[FrameType]) -> str:
    """The innermost line of the user's code, or else of another library."""
    frames = [frame for frame in frames if not frame.f_code.co_filename.startswith("<")]
    for skipped in (_LIBRARIES, _OURS):
        for frame in frames:
            path = frame.f_code.co_filename
            if not path.startswith(skipped) and (skipped is _OURS or "site-packages" not in path):
                return (
                    f"`{linecache.getline(path, frame.f_lineno).strip()}` ({os.path.basename(path)}:{frame.f_lineno})"
                )
    return "a call from outside any file"


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
