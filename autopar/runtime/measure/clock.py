"""``Clock``: what a device's time went to. A GPU runs behind its host, so its time is read from events, later."""

from __future__ import annotations

import enum
import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch


class Spent(enum.IntEnum):
    OUTSIDE = 0
    """Before a model's call, and after whatever came last: another call, a backward or an update."""
    MEETING = 1
    """From the start of a call until all ranks have arrived at it."""
    INSIDE = 2
    EVALUATING = 3


class HostStamp:
    """A moment on the host, with the methods of a CUDA event."""

    __slots__ = ("_time_s",)

    def __init__(self) -> None:
        self._time_s = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: HostStamp) -> float:
        return (later._time_s - self._time_s) * 1e3


def stamp(device: torch.device, stream: torch.cuda.Stream | None = None, used: Any = None) -> Any:
    """The moment at which the device has done all that it was given so far. A ``used`` one saves making an event."""
    if device.type != "cuda":
        return HostStamp()
    event = used or torch.cuda.Event(enable_timing=True)
    event.record(stream or torch.cuda.current_stream(device))
    return event


class Clock:
    """All models on a device share one, so that none takes another's work for lost time."""

    def __init__(self, device: torch.device) -> None:
        self.totals_s = [0.0] * len(Spent)
        """Up to the latest mark that the device has passed."""
        self.open_calls = 0
        self.stays_inside = False
        """The time until the next mark is a model's, whatever that mark says. A GPU's marks are dear."""
        self._device, self._last, self._used = device, stamp(device), list[Any]()
        self._marks: deque[tuple[Any, Spent, Callable[[], None] | None]] = deque()

    @property
    def is_paused(self) -> bool:
        """Nothing runs while the user captures a CUDA graph, and no event may be read."""
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def mark(self, spent: Spent, then: Callable[[], None] | None = None) -> None:
        """Say what the time since the last mark went to. ``then`` is called once ``totals_s`` has got here."""
        if not self.is_paused:
            moment = stamp(self._device, used=self._used.pop() if self._used else None)
            self._marks.append((moment, Spent.INSIDE if self.stays_inside else spent, then))
            self.stays_inside = False

    def catch_up(self) -> None:
        while self._marks and not self.is_paused and self._marks[0][0].query():
            moment, spent, then = self._marks.popleft()
            self.totals_s[spent] += self._last.elapsed_time(moment) / 1e3
            self._used.append(self._last)
            self._last = moment
            if then:
                then()


@functools.cache
def clock_of(device: torch.device) -> Clock:
    return Clock(device)
