"""Threads that work on offloaded shards while the device goes on: on the host's cores, and over its link.

Each task waits in its shards' notes, so whatever uses one of them waits for it. The interpreter finishes all at exit.
"""

from __future__ import annotations

import atexit
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from queue import PriorityQueue

import torch
from torch import Tensor

from autopar.base.compat.tensors import copy_each_
from autopar.ir.residency import STREAMED_PIECES
from autopar.job.comm.communicator import Comm
from autopar.job.comm.offload import update_threads

HostWork = Callable[[], object]
Pieces = list[Tensor]
_LAUNCHED_PIECES = 8
"""How far the link's thread runs ahead of the device. A task with a lower place that comes later waits for these."""
_errors: list[Exception] = []


class _Worker:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._start()
        os.register_at_fork(before=self.join, after_in_child=self._start)

    def _start(self) -> None:
        self._tasks: PriorityQueue[tuple[float, int, HostWork, bool, threading.Event]] = PriorityQueue()
        self._thread = ThreadPoolExecutor(1, "autopar update")

    def submit(self, task: HostWork, place: float) -> threading.Event:
        done = threading.Event()
        self._tasks.put((place, next(self._numbers), task, torch.is_inference_mode_enabled(), done))
        self._thread.submit(self._run_next)
        return done

    def _run_next(self) -> None:
        _, _, task, is_inference, done = self._tasks.get()
        try:
            with torch.inference_mode(is_inference), torch.no_grad():
                task()
        except Exception as error:
            error.add_note("This happened on a worker thread, in an earlier optimizer.step() or backward().")
            _errors.append(error)
        del task  # With its tensors, before anyone goes on to allocate the next.
        done.set()
        self._tasks.task_done()

    def join(self) -> None:
        self._tasks.join()


_cores, _link, _ends = _Worker(), _Worker(), _Worker()


def submit(task: HostWork, place: float, comm: Comm, after: threading.Event | None = None) -> threading.Event:
    """Queue work for the host's cores, ahead of that with higher places. The event marks its end."""
    threads = update_threads(comm.lanes)

    def run() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if comm.device.type == "cuda":  # Or waiting for an event would start a context on the first GPU.
            torch.cuda.set_device(comm.device)
        if after is not None:
            after.wait()
        task()

    return _cores.submit(run, place)


def submit_to_link(task: HostWork, place: float, comm: Comm) -> threading.Event:
    """The same for copies to the host and for ``through_device``, which follow the current stream's work.

    The link's thread only launches them. Python is slow beside the host's update, and the link must not wait for it.
    """
    if comm.device.type != "cuda":
        return _link.submit(task, place)
    streams, ready = _streams(comm.device), torch.cuda.current_stream(comm.device).record_event()
    end = torch.cuda.Event(blocking=True)  # A thread that spins would take a core from the host's update.
    launched = _link.submit(partial(streams.launch, task, ready, end), place)
    return _ends.submit(partial(streams.finish, task, launched, end), place)


def through_device(homes: Pieces, update: Callable[[Pieces], Pieces], results: Pieces, device: torch.device) -> None:
    """In a link's task: ``results`` get what ``update`` makes of copies of ``homes`` on the device."""
    if device.type == "cuda":
        return _streams(device).run(homes, update, results)
    return copy_each_(results, update([home.clone() for home in homes]))


class _LinkStreams:
    """While one piece loads, the one before it is updated, and the one before that is stored."""

    def __init__(self, device: torch.device) -> None:
        self._loads, self._updates, self._stores = (torch.cuda.Stream(device, priority=-1) for _ in range(3))
        self._ends: deque[torch.cuda.Event] = deque(maxlen=_LAUNCHED_PIECES)
        self._loaded: deque[Pieces] = deque()
        self._launching = threading.Lock()

    def launch(self, task: HostWork, ready: torch.cuda.Event, end: torch.cuda.Event) -> None:
        torch.cuda.set_device(self._loads.device)
        torch.cuda.set_stream(self._stores)
        ready.wait(self._loads)
        ready.wait(self._stores)
        with self._launching:
            try:
                task()
            except Exception:
                torch.cuda.synchronize(self._loads.device)  # Its tensors are about to be freed.
                raise
        end.record(self._stores)

    def finish(self, task: HostWork, launched: threading.Event, end: torch.cuda.Event) -> None:
        """Until then, ``task`` keeps the tensors that the device uses. The last task frees the pieces."""
        torch.cuda.set_device(self._loads.device)
        launched.wait()
        end.synchronize()
        if self._launching.acquire(blocking=False):
            if self._stores.query():
                self._loaded.clear()
            self._launching.release()

    def run(self, homes: Pieces, update: Callable[[Pieces], Pieces], results: Pieces) -> None:
        if len(self._ends) == _LAUNCHED_PIECES:
            self._ends[0].synchronize()
        if len(self._loaded) == STREAMED_PIECES:  # This piece takes the memory of the oldest.
            self._ends[-STREAMED_PIECES].wait(self._loads)
            self._loaded.popleft()
        torch.cuda.set_stream(self._loads)
        self._loaded.append(loaded := [torch.empty_like(home, device=self._loads.device) for home in homes])
        self._ends.append(end := torch.cuda.Event(blocking=True))
        copy_each_(loaded, homes, non_blocking=True)
        self._follow(self._updates, self._loads)
        updated = update(loaded)
        self._follow(self._stores, self._updates)
        copy_each_(results, updated, non_blocking=True)
        end.record(self._stores)

    @staticmethod
    def _follow(stream: torch.cuda.Stream, earlier: torch.cuda.Stream) -> None:
        stream.wait_stream(earlier)
        torch.cuda.set_stream(stream)


_streams = cache(_LinkStreams)


def wait(*ends: threading.Event) -> None:
    """For these tasks. It raises the error of any."""
    for end in ends:
        end.wait()
    raise_error()


@atexit.register
def raise_error() -> None:
    """Raise the first error of the tasks so far, once."""
    if _errors:
        for each in (_link, _ends, _cores):
            each.join()
        first = _errors[0]
        _errors.clear()
        raise first
