"""Python that runs on each rank's own rows, as under DDP, while the parameters stay sharded.

Ranks may then take different paths: one skips the vision tower, another has finished generating. So a rank takes a
turn for each parameter that it reads and each gradient that it makes, and the others serve it from wherever they wait.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat import autograd
from autopar.base.errors import OptionError, RankMismatchError
from autopar.ir.layout.spec import ShardingSpec
from autopar.job.comm import agreement
from autopar.job.comm.turns import TurnKind, TurnRequest
from autopar.runtime.batch.rows import comes_from_local_batch
from autopar.runtime.context import ModelContext, ModelPart
from autopar.runtime.fallback import frames
from autopar.runtime.fallback.gathered import Gatherer, Gatherers
from autopar.state.parameters import masters
from autopar.state.parameters.adoption import synchronised_buffers
from autopar.state.parameters.gradients import accumulate_for_others, finish_all
from autopar.state.parameters.precision import python_dtype


class _WeightRequest(enum.IntFlag):
    """The detail of a turn for a weight."""

    GATHER = 0
    REDUCE = 1
    AFTER_DEFERRED = 2
    """A compiled child has put off its reduction of this gradient, which must come first."""
    RETURNED = 4
    """For ``torch.autograd.grad``, which stores nothing."""


class ShardServer:
    """Moves one model's weights, gradients and buffers, for whichever ranks have the turn."""

    def __init__(self, context: ModelContext, gatherers: Gatherers) -> None:
        self._context, self._comm, self._gatherers = context, context.comm, gatherers
        self.number = context.arbiter.register(self)
        self.parameters: list[Any] = []
        self._places: dict[int, int] = {}
        self._new: list[str] = []

    def prepare(self) -> None:
        """Every rank calls this before any runs the Python, so that all number the parameters alike."""
        self._gatherers.prepare()
        with frames.RUNTIME:
            named = dict(self._context.model.named_parameters())
        self.parameters = [parameter for parameter in named.values() if isinstance(parameter, DTensor)]
        self._places = {id(parameter): place for place, parameter in enumerate(self.parameters)}
        self._new = [name for name, p in named.items() if type(p) is torch.nn.Parameter and p.requires_grad]

    def require_sharded(self) -> None:
        if self._new:
            raise OptionError(
                f"The parameter {self._new[0]} is new, and the first call after adding it is one that only some ranks "
                "make. Call the model on every rank first, or add the parameter before compile."
            )

    def turn_to_call(self, part: ModelPart, need: TurnKind) -> TurnRequest:
        """The smallest module goes first, and of equal ones the earliest: the others may then be called together."""
        return TurnRequest(
            need, part.elements, self.number, -part.position if autograd.in_backward() else part.position
        )

    def gather(self, parameter: DTensor) -> Tensor:
        place = self._places[id(parameter)]
        self.wait(
            TurnRequest(
                TurnKind.WEIGHT, -place if autograd.in_backward() else place, self.number, _WeightRequest.GATHER
            )
        )
        return self._gatherers.in_step.whole(parameter)

    def reduce(self, parameter: Any, gradient: Tensor) -> Tensor:
        """This rank's shard of the mean over ranks. Those whose turn it is not add zeros."""
        transfer = _WeightRequest.REDUCE
        if parameter.grad is not None and parameter.grad.cell.on_use:
            transfer |= _WeightRequest.AFTER_DEFERRED
        if not autograd.backward_reaches_all_leaves():
            transfer |= _WeightRequest.RETURNED
        if not self.wait(TurnRequest(TurnKind.WEIGHT, -self._places[id(parameter)], self.number, transfer)):
            self._require_stored(transfer)
        return self._mean(parameter, gradient, transfer)

    def take_first_buffers(self) -> None:
        self.wait(turn := TurnRequest(TurnKind.BUFFERS, 0, self.number))
        self.serve(turn)

    def wait(self, turn: TurnRequest) -> bool:
        """Serve the others until it is this turn. Returns whether all ranks take it."""
        doing = "backward through" if autograd.in_backward() else "running"
        view = {"step": f"{doing} the Python of model {self._context.number}"}
        return bool(agreement.meet(self._comm, view, code=agreement.digest([*map(int, turn)]), turn=turn))

    def can_serve(self) -> bool:
        return not self._context.is_over

    def serve(self, turn: TurnRequest) -> None:
        with frames.RUNTIME, frames.unobserved(), torch.inference_mode(False), torch.no_grad():
            if turn.need == TurnKind.BUFFERS:
                for buffer in (x for x in synchronised_buffers(self._context.model) if not x.is_inference()):
                    buffer.data.copy_(self._comm.broadcast(buffer.clone(memory_format=torch.contiguous_format)))
            elif turn.need in (TurnKind.EVALUATION, TurnKind.CALL):
                self.prepare()
            elif turn.need == TurnKind.WEIGHT and turn.detail == _WeightRequest.GATHER:
                self._gatherers.in_step.whole(self.parameters[abs(turn.place)], may_share=True)
            elif turn.need == TurnKind.WEIGHT:
                self._require_stored(turn.detail)
                parameter = self.parameters[abs(turn.place)]
                accumulate_for_others(parameter, self._mean(parameter, None, turn.detail))

    @torch.no_grad()
    def _mean(self, parameter: Any, gradient: Tensor | None, transfer: int) -> Tensor:
        if transfer & _WeightRequest.AFTER_DEFERRED:
            finish_all()
        dtype = self._context.options.reduce_dtype or parameter.dtype
        if gradient is None:
            gradient = torch.zeros(parameter.shape, dtype=dtype, device=self._comm.device)
        summands = ShardingSpec.replicated(parameter.ndim).with_partial(range(parameter.device_mesh.ndim))
        return self._gatherers.in_step.shard(parameter, gradient.to(dtype).contiguous(), summands).div_(self._comm.size)

    def _require_stored(self, transfer: int) -> None:
        if transfer & _WeightRequest.RETURNED:
            error = RankMismatchError("Under torch.autograd.grad, every rank's loss must use the same parameters.")
            raise agreement.fail(self._comm, error)


class LocalGatherer(Gatherer):
    """Gathers one model's parameters, and averages their gradients, for one call on ranks that go their own ways."""

    is_local = True

    def __init__(self, context: ModelContext, server: ShardServer, *, is_alone: bool, rows: int | None = None) -> None:
        """``is_alone``: not all ranks make this call."""
        super().__init__(context.comm, context.number, context.options)
        self.is_alone, self.rows = is_alone, rows
        """How many rows this rank passed; ``None`` if no child is to be compiled."""
        self.compiled_calls: list[Any] = []
        """Those of the children. Other ranks may need them for a backward in which this one has no part."""
        self._context, self._server, self._is_open = context, server, False
        # A checkpoint that only some ranks run has a backward of its own, at whose end the others cannot be.
        self._rejoins = not (is_alone and autograd.in_backward())

    def fix_all(self, room_bytes: int) -> None:
        """Gather as many parameters for good as there is room for."""
        for parameter in self._server.parameters:
            dtype = python_dtype(parameter, self.options)
            is_free = _is_replicated(parameter) and not masters.is_offloaded(parameter) and dtype == parameter.dtype
            room_bytes -= 0 if is_free else parameter.numel() * dtype.itemsize
            if is_free:
                self.fixed[id(parameter)] = self.whole(parameter, may_share=True)
            elif room_bytes >= 0:
                self.fixed[id(parameter)] = self.gather("", parameter)
        self.is_complete = len(self.fixed) == len(self._server.parameters)

    def gather(self, name: str, parameter: DTensor) -> Tensor:
        if id(parameter) in self.fixed:
            return self.fixed[id(parameter)]
        return self.whole(parameter) if _is_replicated(parameter) else self._server.gather(parameter)

    def reduce(self, parameter: DTensor, gradient: Tensor) -> Tensor:
        self._is_open = True
        return self._server.reduce(parameter, gradient)

    def enter(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """The inputs, behind the last node of this call's backward."""
        needy = [leaf for leaf in dict.fromkeys(leaves) if leaf.requires_grad]
        if not torch.is_grad_enabled() or not (needy or any(p.requires_grad for p in self._server.parameters)):
            return list(leaves)
        factors = [1 if comes_from_local_batch(leaf) else 1 / self.comm.size for leaf in needy]
        start = torch.empty(0, device=self.comm.device, requires_grad=True)
        self.token, *entered = _Entry.apply(self, factors, start, *needy)
        found = dict(zip(needy, entered, strict=True))
        return [found.get(leaf, leaf) for leaf in leaves]

    def leave(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, tied to that node even if this rank used no parameter that is trained."""
        token, self.token, self.compiled_calls = self.token, None, []
        is_idle = not any(output.requires_grad for output in outputs)
        needy = [token is not None and (y.requires_grad or (is_idle and y.is_floating_point())) for y in outputs]
        return [_Exit.apply(self, token, y) if needs else y for y, needs in zip(outputs, needy, strict=True)]

    def open_backward(self) -> None:
        self._is_open = True
        autograd.after_backward(self.close_backward)

    def close_backward(self) -> None:
        """Ranks that made the call together leave its backward together, if all have entered it."""
        if self._is_open:
            self._is_open = False
            if not self.is_alone:
                self._server.wait(TurnRequest(TurnKind.CALL, -1, self._server.number))
            if self._rejoins:
                autograd.after_backward(self._context.rejoin)


def _is_replicated(parameter: DTensor) -> bool:
    return masters.storage_of(parameter)[0].is_replicated


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gatherer: LocalGatherer, factors: list[float], start: Tensor, *inputs: Tensor) -> Any:
        ctx.gatherer, ctx.factors, ctx.averages_ranks = gatherer, factors, True
        ctx.compiled_calls = gatherer.compiled_calls
        ctx.set_materialize_grads(False)
        return start.new_empty(0), *(x.detach() for x in inputs)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> Any:
        ctx.gatherer.open_backward()
        ctx.gatherer.close_backward()
        return None, None, None, *(None if g is None else g * f for g, f in zip(gradients, ctx.factors, strict=True))


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gatherer: LocalGatherer, token: Tensor, output: Tensor) -> Tensor:
        ctx.gatherer, ctx.averages_ranks = gatherer, True
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.gatherer.open_backward()
        return None, None, gradient if ctx.needs_input_grad[2] else None
