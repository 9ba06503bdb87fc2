"""A call in autograd: a chain of nodes, one per group of gradients, so that those are stored and freed as they come.

Empty tensors join the nodes. The inputs hang from the chain's end, and each output from its head and from the outputs
that it was computed from.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat import autograd
from autopar.base.compat.tensors import has_hooks
from autopar.runtime.batch.rows import comes_from_local_batch
from autopar.runtime.execute.execution import CallState
from autopar.state.parameters.gradients import accumulate
from autopar.state.tensors.dtensors import wrap_like


def connect(call: CallState, leaves: Sequence[Tensor], outputs: list[Tensor], end: Tensor | None = None) -> None:
    """Replace the differentiable ``outputs`` by tensors whose backward runs the call's, and then ``end``'s."""
    compiled, tensors = call.compiled, call.tensors
    split = {*compiled.request.rows, *compiled.request.ragged} if call.rows else ()
    inputs = [
        (index, leaf.device, call.comm.size if index in split and comes_from_local_batch(leaf) else 1)
        for index, leaf in enumerate(leaves)
        if leaf.requires_grad
    ]
    token = torch.empty(0, device=call.comm.device) if end is None else end
    extra = [leaves[index] for index, _, _ in inputs]
    for delivery, numbers in reversed(list(enumerate(compiled.deliveries))):
        if numbers or extra:
            token = _Gradients.apply(call, delivery, inputs, token, *[tensors[number] for number in numbers], *extra)
            inputs, extra = [], []
    feeders = {index: compiled.trace.feeders.get(index, ()) for index in compiled.differentiable}
    inner, fed = _InnerGradients(call), {index for indices in feeders.values() for index in indices}
    for index in TopologicalSorter(feeders).static_order() if fed else feeders:
        outputs[index] = _Output.apply(inner, index, [outputs[index]], token, *[outputs[i] for i in feeders[index]])
        if index in fed:
            inner.watch(index, outputs[index])


class _InnerGradients:
    """The gradients that outputs get inside the model, which are computed only for those that someone watches.

    Autograd is handed such a gradient, so that hooks see it. The program's backward includes it anyway, so only what
    was added to it since, by a hook or another use, becomes the output's tangent.
    """

    def __init__(self, call: CallState) -> None:
        self.call = call
        self._outputs: dict[int, tuple[weakref.ref[Tensor], dict[int, Any]]] = {}
        self._handed: dict[int, Tensor] = {}
        self._known: dict[int, Tensor] | None = None

    def watch(self, index: int, output: Tensor) -> None:
        if output.requires_grad:
            self._outputs[index] = weakref.ref(output), autograd.hook_table(output)

    def take(self, index: int, gradient: Tensor | None) -> None:
        if (handed := self._handed.pop(index, None)) is not None and gradient is not None:
            gradient = gradient - handed
        if gradient is not None:
            self.call.tangents[index], self._known = gradient, None

    def hand(self, index: int, is_asked_for: bool) -> Tensor | None:
        if not (self.call.tangents and (is_asked_for or self._is_watched(index))):
            return None
        if self._known is None or index not in self._known:
            self._known = self.call.output_gradients(frozenset([index, *filter(self._is_watched, self._outputs)]))
        if (total := self._known.pop(index, None)) is None:
            return None
        before, self._handed[index] = self._handed.get(index, 0), total
        return total - before

    def forget(self) -> None:
        self.call.tangents, self._handed, self._known = {}, {}, None

    def _is_watched(self, index: int) -> bool:
        reference, hooks = self._outputs.get(index, (lambda: None, {}))
        return bool(hooks) or getattr(reference(), "retains_grad", False)


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inner: _InnerGradients, index: int, box: list[Tensor], token: Tensor, *feeders: Any) -> Any:
        ctx.inner, ctx.index, ctx.averages_ranks = inner, index, inner.call.rows is not None
        ctx.open_loss = inner.call.open_loss(index)
        ctx.set_materialize_grads(False)
        return box.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        inner, call = ctx.inner, ctx.inner.call
        inner.take(ctx.index, gradient)
        head, *feeders = (node for node, _ in ctx.next_functions)
        # If the chain does not run, torch.autograd.grad is after the gradient of an output.
        ends_here = bool(feeders) and not autograd.will_run(head)
        indices = call.compiled.trace.feeders.get(ctx.index, ())
        handed = [inner.hand(i, ends_here and autograd.will_run(n)) for i, n in zip(indices, feeders, strict=True)]
        if ends_here:
            autograd.after_backward(inner.forget)
        return None, None, None, torch.empty(0, device=call.comm.device) if head else None, *handed


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: CallState, delivery: int, inputs: Any, token: Tensor, *tensors: Tensor) -> Tensor:
        ctx.call, ctx.delivery, ctx.inputs = call, delivery, inputs
        return token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        call: CallState = ctx.call
        results = _deliver(call, ctx.delivery)
        for index, device, factor in ctx.inputs:
            gradient = call.input_gradient(index)
            results.append(None if gradient is None else (gradient if factor == 1 else gradient * factor).to(device))
        return None, None, None, token if ctx.needs_input_grad[3] else None, *results


def _deliver(call: CallState, delivery: int) -> list[Tensor | None]:
    """Accumulate a parameter's gradient where autograd would do nothing else with it; otherwise return it."""
    gradients, parameters, shards = call.gradients(delivery), [], []
    for position, number in enumerate(call.compiled.deliveries[delivery]):
        if (local := gradients[position]) is None:
            continue
        if not isinstance(tensor := call.tensors[number], DTensor):
            gradients[position] = local.to(tensor.device)
        elif not call.stores_gradients or has_hooks(tensor):
            gradients[position] = wrap_like(local, tensor)
        else:
            gradients[position] = None
            if tensor.requires_grad:
                parameters.append(tensor)
                shards.append(local)
    accumulate(parameters, shards)
    return gradients
