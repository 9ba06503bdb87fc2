"""RNNs, GRUs and LSTMs as one operator per layer and direction, and their cells as plain formulas."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar.base.compat.operators import is_traced
from autopar.base.tensors import autocast_dtype
from autopar.capture.substitutes.registry import METHODS, OPERATORS, differentiable_gradients, replaces
from autopar.ops.kernels.recurrent import recurrent, recurrent_backward

aten = torch.ops.aten


@replaces(aten.lstm_cell.default)
def _lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_x: Tensor, w_h: Tensor, b_x: Tensor | None, b_h: Tensor | None
) -> tuple[Tensor, Tensor]:
    write, keep, new, show = (F.linear(x, w_x, b_x) + F.linear(state[0], w_h, b_h)).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


@replaces(aten.gru_cell.default)
def _gru_cell(x: Tensor, hidden: Tensor, w_x: Tensor, w_h: Tensor, b_x: Tensor | None, b_h: Tensor | None) -> Tensor:
    reset_x, keep_x, new_x = F.linear(x, w_x, b_x).chunk(3, -1)
    reset_h, keep_h, new_h = F.linear(hidden, w_h, b_h).chunk(3, -1)
    new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return new + (keep_x + keep_h).sigmoid() * (hidden - new)


def _split(kind: str, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The state and the weights."""
    parts = 2 if kind == "lstm" else 1
    return list(tensors[:parts]), list(tensors[parts:])


def _unrolled(kind: str, _: None, x: Tensor, *tensors: Tensor) -> list[Tensor]:
    state, weights = _split(kind, tensors)
    projection = weights.pop() if len(weights) % 2 else None
    w_x, w_h, b_x, b_h = [*weights, None, None][:4]
    outputs = []
    for step in x.unbind(0):
        if kind == "lstm":
            hidden, cell = torch.lstm_cell(step, state, w_x, w_h, b_x, b_h)  # type: ignore[arg-type]
            state = [hidden if projection is None else F.linear(hidden, projection), cell]
        else:
            state = [getattr(torch, f"{kind}_cell")(step, state[0], w_x, w_h, b_x, b_h)]
        outputs.append(state[0])
    return [torch.stack(outputs), *state]


class _RecurrentLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *tensors)
        ctx.kind = kind
        return tuple(recurrent(x, *_split(kind, tensors), kind))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            return differentiable_gradients(ctx, partial(_unrolled, ctx.kind), (None, x, *tensors), grads)
        return None, *recurrent_backward(list(grads), x, *_split(ctx.kind, tensors), ctx.kind)


def _stack(
    kind: str, x: Tensor, initial: Any, weights: Sequence[Tensor], _has_biases: bool, layers: int, dropout: float,
    training: bool, bidirectional: bool, batch_first: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    dtype = weights[0].dtype if x.dtype == torch.float64 else autocast_dtype(x.device) or weights[0].dtype
    initial = initial if kind == "lstm" else [initial]
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    x = (x.transpose(0, 1) if batch_first else x).to(dtype)
    finals = []
    for layer in range(layers):
        x = torch.dropout(x, dropout, training) if layer else x
        outputs = []
        for is_reversed in range(directions):
            index = layer * directions + is_reversed
            tensors = [*(part[index] for part in initial), *weights[index * each : (index + 1) * each]]
            out, *final = _RecurrentLayer.apply(kind, x.flip(0) if is_reversed else x, *(t.to(dtype) for t in tensors))
            outputs.append(out.flip(0) if is_reversed else out)
            finals.append(final)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *(torch.stack(parts) for parts in zip(*finals, strict=True))


OPERATORS.update({getattr(aten, k).input: partial(_stack, k) for k in ("lstm", "gru", "rnn_tanh", "rnn_relu")})


def _flatten_parameters(module: nn.RNNBase) -> Any:
    """Fake weights have no memory to arrange."""
    return None if any(map(is_traced, module.parameters())) else NotImplemented


METHODS[nn.RNNBase, "flatten_parameters"] = _flatten_parameters
