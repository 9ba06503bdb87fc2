"""Threads that work on offloaded shards while the device goes on: one for the host's cores, and a few for its link.

Each task waits in its shards' notes, so whatever uses one of them waits for it. The interpreter finishes all at exit.
"""

from __future__ import annotations

import atexit
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from queue import PriorityQueue

import torch
from torch import Tensor

from autopar.ir.residency import LINK_THREADS
from autopar.job.comm.communicator import Comm
from autopar.job.comm.offload import update_threads

Task = Callable[[], object]
_errors: list[Exception] = []
_loading = threading.Lock()


class _Workers:
    def __init__(self, count: int) -> None:
        self._count, self._numbers = count, itertools.count()
        self._start()
        os.register_at_fork(before=self.join, after_in_child=self._start)

    def _start(self) -> None:
        self._tasks: PriorityQueue[tuple[float, int, Task, bool, threading.Event]] = PriorityQueue()
        self._threads = ThreadPoolExecutor(self._count, "autopar update")

    def submit(self, task: Task, place: float) -> threading.Event:
        done = threading.Event()
        self._tasks.put((place, next(self._numbers), task, torch.is_inference_mode_enabled(), done))
        self._threads.submit(self._run_next)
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


_cores, _link = _Workers(1), _Workers(LINK_THREADS)


def submit(task: Task, place: float, comm: Comm, after: threading.Event | None = None) -> threading.Event:
    """Queue work for the host's cores, ahead of that with higher places. The event marks its end."""
    threads = update_threads(comm.lanes)

    def run() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if after is not None:
            after.wait()
        task()

    return _cores.submit(run, place)


def submit_to_link(task: Task, place: float, comm: Comm) -> threading.Event:
    """The same for copies and kernels, which follow the current stream's. One task loads while another stores."""
    if comm.device.type == "cuda":
        task = partial(_on_own_stream, task, torch.cuda.current_stream(comm.device).record_event(), comm.device)
    return _link.submit(task, place)


def _on_own_stream(task: Task, ready: torch.cuda.Event, device: torch.device) -> None:
    torch.cuda.set_device(device)
    done = torch.cuda.Event(blocking=True)  # A thread that spins would take a core from the host's update.
    with torch.cuda.stream(_stream(threading.get_ident(), device)):
        ready.wait()
        try:
            task()
        finally:
            done.record()
            done.synchronize()


def load(targets: Sequence[Tensor], sources: Sequence[Tensor], device: torch.device) -> None:
    """A link task's copies to the device, after those of earlier tasks.

    Tasks that shared the link would end their loads together, and leave it idle while they all store.
    """
    with _loading:
        if latest := _latest_load(device):
            latest.wait()
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
        if latest:
            latest.record()


@cache
def _latest_load(device: torch.device) -> torch.cuda.Event | None:
    return torch.cuda.Event() if device.type == "cuda" else None


@cache
def _stream(thread: int, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def wait(*ends: threading.Event) -> None:
    """For these tasks. It raises the error of any."""
    for end in ends:
        end.wait()
    raise_error()


@atexit.register
def raise_error() -> None:
    """Raise the first error of the tasks so far, once."""
    if _errors:
        _link.join()
        _cores.join()
        first = _errors[0]
        _errors.clear()
        raise first
