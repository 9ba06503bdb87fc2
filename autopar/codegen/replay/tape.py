"""``Tape``: a list of steps, each a CUDA graph or a short call on the host, and the ``Pool`` that holds its tensors."""

from __future__ import annotations

import gc
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, cuda

from autopar.base.compat.graphs import borrowed, stop_allocating_to
from autopar.ir.interpret import map_instances
from autopar.ir.site import Site
from autopar.job.comm.streams import LAUNCHER, Launcher
from autopar.job.comm.transports.stalls import labelled


class Pool:
    """The memory of all tapes on one device. Between calls nothing in it is alive, so calls can take turns."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.handle = device, cuda.graph_pool_handle()
        self.user: Callable[[], Any] = lambda: None
        """A weak reference to the call whose turn it is."""
        self.stand_ins: dict[cuda.Stream | None, cuda.Stream] = defaultdict(partial(cuda.Stream, device))
        """The stream on which work is captured, for each side stream, and for the caller's under ``None``."""
        self.first_graph: cuda.CUDAGraph | None = None
        """The handle is valid only while one of its graphs lives."""
        self.room_bytes = 0
        self._pieces: list[int] = []
        self._caller: cuda.Stream | None = None

    def widen(self, room_bytes: int) -> None:
        """During a capture. The earlier pieces are taken meanwhile, so that the allocator must make a new one."""
        self._pieces.append(room_bytes - self.room_bytes)
        self.room_bytes = room_bytes
        taken = [torch.empty(size, dtype=torch.uint8, device=self.device) for size in self._pieces]
        del taken

    def await_last_call(self) -> None:
        """It may have run on another stream, or have been given up with transfers under way."""
        current = cuda.current_stream()
        for stream in (*self.stand_ins, self._caller):
            if stream is not None and stream != current:
                current.wait_stream(stream)
        self._caller = current


class _Detour:
    """A stretch of steps on a side stream."""

    def __init__(self, stream: cuda.Stream) -> None:
        self.stream, self.done, self._ready = stream, cuda.Event(), cuda.Event()

    def enter(self) -> None:
        self._origin = cuda.current_stream()
        self._ready.record(self._origin)
        self._ready.wait(self.stream)
        cuda.set_stream(self.stream)

    def leave(self) -> None:
        self.done.record(self.stream)
        cuda.set_stream(self._origin)


class Tape(Launcher):
    """Nothing runs while it is recorded, so a recording that fails can be dropped."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.site: Site | None = None
        """Of the node that is being recorded."""
        self._steps: list[Callable[[], Any]] = []
        self._graphs: list[cuda.CUDAGraph] = []
        self._open: cuda.CUDAGraph | None = None
        self._detour: _Detour | None = None
        self._awaited: set[cuda.Event] = set()

    def play(self) -> None:
        caller = cuda.current_stream()
        try:
            for step in self._steps:
                step()
        except BaseException:
            cuda.set_stream(caller)
            raise

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within it, a call that would wait for the device raises instead, which leaves the capture intact."""
        caller, mode, collects = cuda.current_stream(), cuda.get_sync_debug_mode(), gc.isenabled()
        token = LAUNCHER.set(self)
        gc.disable()  # Destroying a graph would spoil the capture.
        try:
            with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
                cuda.set_sync_debug_mode("error")
                try:
                    yield
                    self.come_back()
                finally:
                    self._cut()
        finally:
            cuda.set_sync_debug_mode(mode)
            cuda.set_stream(caller)
            LAUNCHER.reset(token)
            if collects:
                gc.enable()
        for stream in self.pool.stand_ins.values():  # Beginning a capture resets the generators' tensors there.
            caller.wait_stream(stream)

    def capture(self, generator: torch.Generator | None = None) -> None:
        """From here on, kernels go into a graph. It may draw from ``generator``, which needs a new one."""
        if self._open is not None:
            assert generator is None
            return
        graph = cuda.CUDAGraph()
        if generator is not None:
            graph.register_generator_state(generator)
        cuda.set_stream(self.pool.stand_ins[self._detour.stream if self._detour else None])
        graph.capture_begin(self.pool.handle, capture_error_mode="thread_local")
        self._open = graph
        self._graphs.append(graph)
        self.pool.first_graph = self.pool.first_graph or graph

    def add(self, step: Callable[[], Any]) -> None:
        """A call that the host makes at this point of every replay."""
        self._cut()
        self._steps.append(labelled(step, self.site))

    def add_early(self, step: Callable[[], Any]) -> None:
        """A call that has nothing to do with the device, and so may come before the graph under capture."""
        self._steps.append(step)

    def issue(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.add(partial(collective, *self.borrow(args), **self.borrow(kwargs)))
        self.capture()

    @contextmanager
    def beside(self, stream: cuda.Stream) -> Iterator[cuda.Event]:
        with self.staying_beside(stream) as done:
            yield done
        self.come_back()
        self.capture()

    @contextmanager
    def staying_beside(self, stream: cuda.Stream) -> Iterator[cuda.Event]:
        """Like ``beside``, but work that follows on the same stream shares the event, until ``come_back``."""
        if self._detour is None or self._detour.stream != stream:
            self.come_back()
            detour = _Detour(stream)
            self.add(detour.enter)
            self._detour = detour
        self.capture()
        yield self._detour.done

    def come_back(self) -> None:
        if self._detour is not None:
            self.add(self._detour.leave)
            self._detour = None

    def wait(self, done: cuda.Event) -> None:
        self.come_back()
        if done not in self._awaited:
            self._awaited.add(done)
            self.add(done.wait)
        self.capture()

    def borrow(self, value: Any) -> Any:
        """``value``, with tensors whose memory later steps can use again."""
        return map_instances(value, Tensor, lambda x: borrowed(x) if x.device == self.pool.device else x)

    def _cut(self) -> None:
        graph, self._open = self._open, None
        if graph is None:
            return
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                graph.capture_end()
            except RuntimeError:
                self._recover()
                raise
        if not any("is empty" in str(warning.message) for warning in caught):
            self._steps.append(graph.replay)

    def _recover(self) -> None:
        """After a spoilt capture, the allocator and the default generator still take it to be under way."""
        with suppress(RuntimeError):
            stop_allocating_to(self.pool.handle, self.pool.device)
        graph = cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        graph.capture_end()
