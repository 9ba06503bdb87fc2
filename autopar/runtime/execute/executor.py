"""``Executor``: runs a program's actions on one rank."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from autopar.base.notes import on_device, values_of
from autopar.ir.layout.sizes import Hints
from autopar.ir.program import REPLAY, Program, State, gradient_key
from autopar.job.comm.communicator import Comm
from autopar.runtime.execute.microbatches import MICROBATCHES, Microbatches
from autopar.runtime.execute.routing import Routing

TIMER = "#timer"
"""In the state of a call that is profiled: what its actions pass through."""
_AHEAD = "#ahead"
_HEADROOM = 8
"""In fp16, how many times larger than the assumed gradient the true one may be, before precision is lost."""


def held_in(state: State) -> Iterable[Any]:
    """The entries of a call's state, and those of its micro-batches."""
    microbatches = state.get(MICROBATCHES)
    return [*state.values(), *microbatches.held()] if microbatches else state.values()


class Executor:
    """It lasts as long as its program. Whatever belongs to one call is in that call's ``state``.

    Where backward runs ahead, it starts from an assumed gradient of the loss, and its results are rescaled later. In
    fp16 the scale decides what underflows and overflows. So the last scale is assumed, and the call runs again when the
    true one is smaller or much larger: at the first step, and when a scaler backs off.
    """

    def __init__(self, program: Program, comm: Comm) -> None:
        self._program, self._pipeline, self._comm, self._assumed = program, program.pipeline, comm, 1.0
        self._actions = lru_cache(maxsize=64)(program.actions)
        self._routing = lru_cache(maxsize=64)(lambda values, widths: Routing(program, comm, dict(values), widths))

    def forward(self, state: State, values: Hints, widths: tuple[Any, ...] = ()) -> None:
        """``values`` are those of the sizes that vary, and ``widths`` as for ``Routing``."""
        state[REPLAY] = []
        routing = self._routing(tuple(values.items()), widths) if self._pipeline.is_split else None
        if routing and self._pipeline.runs_ahead:
            state.update(self._run_ahead(state, routing))
        else:
            state[MICROBATCHES] = routing and Microbatches(routing)
            self._run(0, state)

    def backward(self, state: State, group: int) -> None:
        """Finish this one of ``Program.gradients``. Call it for each in order."""
        if self._pipeline.runs_ahead:
            self._rescale(state)
        else:
            self._run(1 + group, state)

    def _run(self, number: int, state: State) -> None:
        microbatches = state[MICROBATCHES]
        actions = self._actions(microbatches.count if microbatches else 1)[number]
        try:
            for action, graph in state[TIMER](actions) if TIMER in state else actions:
                own = microbatches.before(action, state) if microbatches else state
                if graph is not None:
                    graph(self._comm, own)
                if microbatches:
                    microbatches.after(action, state)
        except BaseException as error:
            if self._pipeline.stages > 1:  # Stages run different code, so one may fail alone, and the others wait.
                self._comm.abandon(error)
            raise

    def _run_ahead(self, state: State, routing: Routing) -> State:
        """The results of forward and backward. The state stays as it is, so that it can run again."""
        tangent = self._pipeline.tangents[0]
        assumed = torch.full((), self._assumed, dtype=tangent.meta.dtype, device=self._comm.device)
        own = {**state, tangent.key: assumed, MICROBATCHES: Microbatches(routing)}
        self._run(0, own)
        keys = (*(end.key for end in self._pipeline.results), *map(gradient_key, self._program.gradients[0]))
        return {_AHEAD: (routing, self._assumed), **{key: own[key] for key in keys}}

    def _rescale(self, state: State) -> None:
        (routing, assumed), (end,) = state.pop(_AHEAD), self._pipeline.tangents
        keys = [gradient_key(name) for name in self._program.gradients[0]]
        tangent: Tensor = routing.whole(end, state.pop(end.key))
        size = abs(tangent.item()) if self._pipeline.underflows else 0.0
        if 0 < size < math.inf and not assumed <= size <= _HEADROOM * assumed:
            assumed = self._assumed = 2.0 ** math.floor(math.log2(size))
            state.update(dict.fromkeys(keys))
            results = self._run_ahead(state, routing)
            state.update({key: results[key] for key in keys})
        ratio = tangent.to(torch.promote_types(tangent.dtype, torch.float32)) / assumed
        ratio_on = cache(ratio.to)
        for key in keys:
            kept = on_device(state[key])
            if (own := ratio_on((state[key] if kept is None else kept).device)).is_cuda or own != 1:
                values_of(state[key]).mul_(own)
