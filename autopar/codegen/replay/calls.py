"""Decide, for each call of a model, whether its segments run as they are, warm up, are recorded, or are replayed.

A call's segments are recorded in one pool in the order in which they run, all micro-batches included, so a replay uses
memory just as the call did. One call at a time has the pool; another that begins meanwhile runs as it is.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, cuda, fx

from autopar.base.compat.graphs import borrowed, is_observed
from autopar.codegen.replay.recorder import CallRecorder, Recording
from autopar.codegen.replay.segment import Replayable, WarmUp, form_of
from autopar.codegen.replay.tape import Pool
from autopar.ir.program import REPLAY, State, is_saved
from autopar.job.comm.communicator import Comm

MAX_RECORDED_SHAPES = 32
_MAX_COUNTED_SHAPES = 1024
_PATIENCE = 2
"""Shapes other than the first are warmed up after so many calls. Each recording that is given up doubles it."""

_logger = logging.getLogger("autopar")
_pools: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()


@dataclass
class _Script:
    """What is known of calls with certain shapes."""

    calls_to_wait: int
    setbacks: int = 0
    saved_bytes: int = 0
    """What the first segment of a packed call leaves for backward."""
    warm_ups: list[WarmUp] = field(default_factory=list)
    recordings: list[Recording] = field(default_factory=list)

    def start_again(self) -> None:
        self.warm_ups, self.recordings = [], []
        self.calls_to_wait = _PATIENCE**self.setbacks - 1
        self.setbacks += 1


class _ScriptedCall:
    """It lives in the call's state, and so has the pool until that is dropped."""

    def __init__(self, script: _Script, pool: Pool, is_packed: bool) -> None:
        self._is_packed = is_packed
        self._script, self._pool, self._position = script, pool, 0
        self._recordings, self._warm_ups = script.recordings, script.warm_ups
        self._has_played = False
        self.run = (
            _ScriptedCall._replay
            if script.recordings
            else _ScriptedCall._record
            if script.warm_ups
            else _ScriptedCall._warm_up
        )
        pool.user = weakref.ref(self)
        pool.await_last_call()
        if self.run is _ScriptedCall._record:
            cuda.empty_cache()  # The allocator cannot do so during a capture, when the pool needs room.
            self._recorder, script.warm_ups = CallRecorder(pool), []

    def _warm_up(self, segment: Replayable, comm: Comm, state: State) -> None:
        self._warm_ups.append(WarmUp(segment, comm, state))
        if self._is_packed and len(self._warm_ups) == 1:
            saved = (x.untyped_storage() for key, x in state.items() if is_saved(key) and isinstance(x, Tensor))
            self._script.saved_bytes = sum({each.data_ptr(): each.nbytes() for each in saved}.values())

    def _record(self, segment: Replayable, comm: Comm, state: State) -> None:
        warm_up = self._next(self._warm_ups, segment)
        if warm_up is None or not warm_up.fits(state):
            return self._give_up(segment, comm, state)
        try:
            recording = self._recorder.record(warm_up, comm, state, self._script.saved_bytes)
        except RuntimeError as error:
            _logger.warning("A part of the model could not be recorded as a CUDA graph, and runs without: %s", error)
            self._script.setbacks = 64
            return self._give_up(segment, comm, state)
        self._recordings.append(recording)
        self._has_played = True
        recording.play(comm, state)
        self._recorder.played(state)

    def _replay(self, segment: Replayable, comm: Comm, state: State) -> None:
        recording = self._next(self._recordings, segment)
        if recording is None or not recording.fits(state):
            return self._give_up(segment, comm, state)
        self._has_played = True
        recording.play(comm, state)

    def _next(self, steps: list[Any], segment: Replayable) -> Any:
        self._position += 1
        is_expected = self._position <= len(steps) and steps[self._position - 1].segment is segment
        return steps[self._position - 1] if is_expected else None

    def _give_up(self, segment: Replayable, comm: Comm, state: State) -> None:
        _logger.debug("A call departs from its recording, which will be made again.")
        self._script.start_again()
        self.run = _ScriptedCall._finish
        self._finish(segment, comm, state)

    def _finish(self, segment: Replayable, comm: Comm, state: State) -> None:
        """What earlier segments left in the pool is still there, but must not outlive the call."""
        lent = {id(value) for recording in self._recordings for value in recording.saved.values()}
        for key in segment.reads.values():
            if id(state[key]) in lent and isinstance(state[key], Tensor):
                state[key] = borrowed(state[key])  # A kernel may remember what it has read from a tensor.
        segment.run(comm, state)
        if self._has_played:
            for key in segment.results:
                if not is_saved(key) and isinstance(state[key], Tensor) and state[key].device == segment.device:
                    state[key] = state[key].clone()


class _Entrance:
    """Takes the place of a graph's ``forward``."""

    def __init__(self, segment: Replayable, padded: Collection[str] | None) -> None:
        self.segment, self._padded = segment, padded
        self._ignored = segment.parameters.union(padded or ())
        self.scripts: dict[Any, _Script] = {}
        """Of the calls that begin with this segment."""

    def __call__(self, comm: Comm, state: State) -> None:
        shared = state.setdefault(REPLAY, [])
        if not shared:
            shared.append(self._begin(state))
        call = shared[0]
        if call is None:
            self.segment.run(comm, state)
        else:
            call.run(call, self.segment, comm, state)

    def _begin(self, state: State) -> _ScriptedCall | None:
        device = self.segment.device
        pool = _pools.get(device) or _pools.setdefault(device, Pool(device))
        if pool.user() is not None or is_observed() or cuda.is_current_stream_capturing():
            return None
        shapes = _kernel_settings(), *[form_of(key, value) for key, value in state.items() if key not in self._ignored]
        script = self.scripts.get(shapes)
        if script is None:
            if len(self.scripts) >= _MAX_COUNTED_SHAPES:
                return None
            script = self.scripts[shapes] = _Script(_PATIENCE if self.scripts and self._padded is None else 0)
        if not (script.recordings or script.warm_ups):
            script.calls_to_wait -= 1
            recorded = sum(bool(other.recordings or other.warm_ups) for other in self.scripts.values())
            if script.calls_to_wait >= 0 or recorded >= MAX_RECORDED_SHAPES:
                return None
        return _ScriptedCall(script, pool, self._padded is not None)


def _kernel_settings() -> tuple[Any, ...]:
    backends: Any = torch.backends
    precisions = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
    attention = backends.cuda.flash_sdp_enabled(), backends.cuda.cudnn_sdp_enabled()
    return *precisions, *attention, torch.are_deterministic_algorithms_enabled()


def replay_when_repeated(
    module: fx.GraphModule, device: torch.device, parameters: frozenset[str], padded: Collection[str] | None = None
) -> None:
    """From the second call with the same shapes on, ``module`` replays its kernels instead of launching them.

    A packed call has few shapes, since those of the state's ``padded`` entries do not count, and each is recorded.
    """
    module.forward = _Entrance(Replayable(module, device, parameters), padded)  # type: ignore[method-assign]
