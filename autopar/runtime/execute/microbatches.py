"""``Microbatches``: moves one call's tensors between its actions, where it has several micro-batches or stages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autopar.ir.exchanges import Envelope, Exchange, Release
from autopar.ir.pipeline import Carry
from autopar.ir.program import KEPT, SEED, SHARED_SEED, SUMS, State, is_saved
from autopar.ir.schedules import Action
from autopar.job.comm.messages import Wait
from autopar.ops.kernels.random import mix
from autopar.runtime.execute.routing import Routing
from autopar.runtime.execute.transfers import KeptGathers, Totals, share_gradients

MICROBATCHES = "#microbatches"
_JOINS: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum, "logsumexp": torch.logaddexp}


class Microbatches:
    """The parts that run once work on the call's state. Each chunk's micro-batch starts from a copy of it."""

    def __init__(self, routing: Routing) -> None:
        self._routing, self._comm, self.count = routing, routing.comm, routing.count
        self._program, self._pipeline = routing.program, routing.program.pipeline
        self._states: dict[tuple[int, int], State] = {}
        self._pieces: dict[str, Any] = defaultdict(list)
        """Each micro-batch's rows of an input, a result or a carry."""
        self._joined: dict[str, Tensor] = {}
        self._fed: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        chunks = range(self._program.stage, self._pipeline.chunks, self._pipeline.stages)
        self._shared: dict[int, State] = {
            chunk: {KEPT: KeptGathers(), SUMS: Totals(self._gradients, self._pipeline.stages > 1)} for chunk in chunks
        }
        self._unsent: dict[Envelope, list[Tensor]] = {}
        self._waits: dict[Envelope, Wait] = {}

    def held(self) -> Iterator[Any]:
        return (value for state in self._states.values() for value in state.values())

    def before(self, action: Action | Exchange | Release, state: State) -> State:
        """Returns the state on which the action's graph runs."""
        match action:
            case Exchange():
                self._exchange(action)
            case Release(sent):
                self._waits.pop(sent)()
            case Action("prologue"):
                if self._routing.peers:
                    self._comm.connect(0, self._routing.peers)
                state[SHARED_SEED] = state.get(SEED)
                self._scatter(state, is_backward=False)
            case Action("turn"):
                if not self._pipeline.runs_ahead:
                    self._scatter(state, is_backward=True)
            case Action("epilogue" | "closing" as kind):
                carries = (carry for carry in self._pipeline.carries if carry.is_backward == (kind == "closing"))
                state.update({carry.key: self._join(carry) for carry in carries})
            case Action():
                return self._open(action, state)
        return state

    def after(self, action: Action | Exchange | Release, state: State) -> None:
        match action:
            case Action("prologue"):
                for chunk, gathers in self._pipeline.early.items():
                    for transfer, keys in gathers:
                        self._shared[chunk][KEPT].start_early(self._comm, transfer, [state[key] for key in keys])
            case Action("epilogue"):
                self._collect(state, is_backward=False)
            case Action("closing"):
                self._collect(state, is_backward=True)
                while self._shared:
                    self._shared.popitem()[1][SUMS].finish()
                share_gradients(self._program, self._comm, self._gradients, state)
            case Action("forward" | "backward" | "weights"):
                self._close(action)

    def _scatter(self, state: State, is_backward: bool) -> None:
        for end in (end for end in self._pipeline.inputs if end.is_backward == is_backward):
            if end.place is None:
                state[end.key] = self._routing.whole(end, state[end.key])
            else:
                self._pieces[end.key] = self._routing.scatter(end, state.pop(end.key))

    def _collect(self, state: State, is_backward: bool) -> None:
        for end in (end for end in self._pipeline.results if end.is_backward == is_backward):
            if end.place is None:
                state[end.key] = self._routing.as_given(end, state.pop(end.key))
            else:
                state[end.key] = self._routing.collect(end, self._pieces.pop(end.key, []))

    def _open(self, action: Action, state: State) -> State:
        (kind, chunk, microbatch), pipeline = action, self._pipeline
        self._shared[chunk][SUMS].defers = microbatch < self.count - 1
        if kind == "forward":
            own = {**state, **self._fed, **self._routing.sizes[microbatch], **self._shared[chunk], MICROBATCHES: None}
            if self._program.is_random and pipeline.microbatches > 1:
                own[SEED] = mix(own[SEED], microbatch)
            self._states[chunk, microbatch] = own
        own = self._states[chunk, microbatch]
        if kind == "weights":
            return own
        if kind == "backward" and not pipeline.runs_ahead:
            own.update({key: state[key] for key in state.keys() - own.keys() if not is_saved(key)})
        for end in pipeline.inputs:
            if chunk in end.chunks and end.is_backward == (kind == "backward"):
                own[end.key] = self._routing.narrowed(end.key, self._pieces[end.key][microbatch], microbatch)
        for key, source, place in pipeline.slices[chunk, kind == "backward"]:
            own[key] = self._routing.narrowed(key, self._routing.rows_of(state[source], place, microbatch), microbatch)
        for edge, keys in pipeline.messages.items():
            if edge[1] == chunk and (envelope := Envelope(*edge, microbatch)).kind == kind:
                tensors = self._unsent.pop(envelope) if envelope in self._unsent else self._waits.pop(envelope)()
                own.update(zip(keys, tensors, strict=True))
        return own

    def _close(self, action: Action) -> None:
        (kind, chunk, microbatch), pipeline = action, self._pipeline
        own, sent = self._states[chunk, microbatch], set[str]()
        for edge, keys in pipeline.messages.items():
            if edge[0] == chunk and (envelope := Envelope(*edge, microbatch)).kind == kind:
                self._unsent[envelope] = [own[key].contiguous() for key in keys]
                sent.update(keys)
        for key in sent:
            del own[key]
        for carry in pipeline.carries:
            if carry.chunk == chunk and kind == ("backward" if carry.is_backward else "forward"):
                self._add(carry, own.pop(carry.key))
        for end in pipeline.results:
            if chunk in end.chunks and kind == ("backward" if end.is_backward else "forward"):
                self._pieces[end.key].append(own.pop(end.key))
        if kind == next(last for last in ("weights", "backward", "forward") if (last, chunk) in self._program.segments):
            self._states.pop((chunk, microbatch)).clear()

    def _exchange(self, exchange: Exchange) -> None:
        numbers, messages, stages = self._routing.numbers, self._pipeline.messages, self._pipeline.stages
        sends = [(envelope.target % stages, self._unsent.pop(envelope)) for envelope in exchange.sends]
        receives = [
            (source % stages, [(numbers(meta.shape, j), meta.dtype) for meta in messages[source, target].values()])
            for source, target, j in exchange.receives
        ]
        waits = self._comm.send_and_receive(0, sends, receives)
        self._waits.update(zip((*exchange.sends, *exchange.receives), waits, strict=True))

    def _add(self, carry: Carry, x: Tensor) -> None:
        if carry.how == "rows":
            self._pieces[carry.key].append(x)
        elif carry.how == "last":
            self._joined[carry.key] = x
            self._fed.update({carry.feeds: x} if carry.feeds else {})
        else:
            x = x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
            self._joined[carry.key] = _JOINS[carry.how](self._joined[carry.key], x) if carry.key in self._joined else x

    def _join(self, carry: Carry) -> Tensor:
        stage, shape = carry.chunk % self._pipeline.stages, self._routing.numbers(carry.meta.shape)
        if stage != self._program.stage:
            x = torch.empty(0, dtype=carry.meta.dtype, device=self._comm.device)
        elif carry.place is None:
            x = self._joined.pop(carry.key).to(carry.meta.dtype, copy=True, memory_format=torch.contiguous_format)
        else:
            dim, outer, _ = self._routing.numbers(carry.place)
            parts = [part.unflatten(dim, (outer, part.shape[dim] // outer)) for part in self._pieces.pop(carry.key)]
            x = torch.cat(parts, dim + 1).contiguous().view(shape)
            del parts
        return self._comm.broadcast_along(x, 0, stage, shape) if self._pipeline.stages > 1 else x
