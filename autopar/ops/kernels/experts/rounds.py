"""The parts of one rank's forward and backward, which generated code calls in order.

A round takes as many tokens as the plan has room for, which is all of them unless routing is skewed. Backward keeps
what the first round noted, and runs the further ones again. On a GPU the first round's tokens travel on a stream of
their own, beside whatever stands between the parts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from autopar.job.comm.communicator import Comm
from autopar.job.comm.transfer import Pending
from autopar.ops.kernels.experts.dispatch import Dispatch, ExpertGroup, Limits, plan_dispatch
from autopar.ops.kernels.experts.stack import Opened, RoutedTokens, Stack


@dataclass(frozen=True, eq=False)
class Layer:
    """What does not vary between calls."""

    group: ExpertGroup
    gate: str
    transposed: bool
    adds_bias: bool
    """Among ranks that split the experts' width, one adds the second bias."""
    in_float8: bool = False

    def stack(self, parameters: Sequence[Tensor | None]) -> Stack:
        *others, bias = parameters
        own = [*others, bias if self.adds_bias else None]
        return Stack(own, self.gate, self.transposed, self.group.own.start, self.in_float8)


class Outbound(NamedTuple):
    route: Dispatch
    pending: Pending


class Inbound(NamedTuple):
    first: Pending
    further: list[Sequence[Tensor]]


class Memo(NamedTuple):
    route: Dispatch
    arrived: RoutedTokens | None
    """``None`` where tokens stay on their rank."""
    opened: Opened


def dispatch(comm: Comm | None, layer: Layer, limits: Sequence, tokens: Sequence[Tensor]) -> Outbound:
    """Agree on the first round, and start sending its tokens."""
    route = plan_dispatch(comm, layer.group, Limits(*limits), tokens[1], 0, limits[0])
    return Outbound(route, _beside(comm, layer, lambda *given: route.depart(RoutedTokens(*given)), *tokens))


def compute(
    comm: Comm | None,
    layer: Layer,
    limits: Sequence,
    outbound: Outbound,
    tokens: Sequence[Tensor],
    parameters: Sequence[Tensor | None],
) -> tuple[Inbound, Memo]:
    """Run the experts, and start sending the first round's results back."""
    stack, route, arrived = layer.stack(parameters), outbound.route, RoutedTokens(*outbound.pending.wait())  # type: ignore[arg-type]

    def run(later: Dispatch) -> list[Tensor]:
        came = later.depart(RoutedTokens(*tokens))
        return [later.come_back(stack.close(came, stack.open(came, later.rows)))]

    further = [*map(run, _further_rounds(comm, layer.group, Limits(*limits), tokens[1], route))]
    opened = stack.open(arrived, route.rows)
    first = _beside(comm, layer, lambda x: [route.come_back(x)], stack.close(arrived, opened))
    return Inbound(first, further), Memo(route, arrived if layer.group.axes else None, opened)  # type: ignore[arg-type]


def combine(inbound: Inbound) -> list[Tensor]:
    """Wait for the first round's results, and join the rounds."""
    first = inbound.first.wait()
    return [torch.cat(runs) for runs in zip(first, *inbound.further, strict=True)] if inbound.further else first  # type: ignore[arg-type,return-value]


def dispatch_gradient(comm: Comm | None, layer: Layer, memo: Memo, grad: Tensor) -> Pending:
    return _beside(comm, layer, lambda x: [memo.route.follow(x)], grad)


def compute_gradients(
    comm: Comm | None,
    layer: Layer,
    limits: Sequence,
    outbound: Pending,
    memo: Memo,
    grad: Tensor,
    tokens: Sequence[Tensor],
    parameters: Sequence[Tensor | None],
    wanted: Sequence[bool],
    dtype: torch.dtype,
) -> tuple[Inbound, *tuple[Tensor | None, ...]]:
    """The parameters' gradients, which are computed while those of the tokens travel back."""
    stack, given = layer.stack(parameters), RoutedTokens(*tokens)
    computed = [*wanted[:3], wanted[3] and layer.adds_bias]

    def run(route: Dispatch, grad: Tensor, arrived: RoutedTokens, opened: Opened) -> Pending:
        d_x, d_weights, add_gradients = stack.backward(grad, arrived, opened, computed, dtype)
        pending = _beside(comm, layer, lambda *grads: [*map(route.come_back, grads)], d_x, d_weights)
        del grad, d_x
        add_gradients()
        return pending

    def run_again(route: Dispatch) -> Sequence[Tensor]:
        arrived = route.depart(given)
        return run(route, route.follow(grad), arrived, stack.open(arrived, route.rows)).wait()  # type: ignore[return-value]

    arrived = memo.arrived or given.between(memo.route.start, memo.route.stop)
    first = run(memo.route, outbound.wait()[0], arrived, memo.opened)  # type: ignore[arg-type]
    further = [*map(run_again, _further_rounds(comm, layer.group, Limits(*limits), given.indices, memo.route))]
    if wanted[3] and not layer.adds_bias:
        stack.gradients[3] = torch.zeros_like(parameters[3])  # type: ignore[arg-type]
    return Inbound(first, further), *stack.gradients


def _further_rounds(
    comm: Comm | None, group: ExpertGroup, limits: Limits, indices: Tensor, route: Dispatch
) -> Iterator[Dispatch]:
    length = route.stop - route.start
    while route.stop < limits.tokens:
        route = plan_dispatch(comm, group, limits, indices, route.stop, length)
        yield route


def _beside(comm: Comm | None, layer: Layer, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Pending:
    if comm is None or not layer.group.axes or not inputs[0].is_cuda:
        return Pending(function(*inputs))
    stream = comm.lanes.stream("experts")
    stream.wait_stream(torch.cuda.current_stream(comm.device))
    with torch.cuda.stream(stream):
        return Pending(function(*inputs), inputs, stream.record_event())
