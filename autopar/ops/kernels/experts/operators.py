"""The operators that stand for a layer of routed experts in a graph. Their rule replaces them by ``rounds``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ops.kernels.experts.stack import RoutedTokens, Stack
from autopar.ops.kernels.library import define


def _fake_experts(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[:1], dtype=torch.uint8)


def _stack(
    up: Any, down: Any, up_bias: Any, down_bias: Any, gate: str, transposed: bool, in_float8: bool = False
) -> Stack:
    return Stack([up, down, up_bias, down_bias], gate, transposed, 0, in_float8)


def _experts(x: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    stack, tokens = _stack(*rest), RoutedTokens(x, indices, weights)
    return stack.close(tokens, stack.open(tokens, indices.numel())), x.new_zeros(len(x), dtype=torch.uint8)


def _fake_backward(grad: Tensor, _: Tensor, x: Tensor, __: Tensor, weights: Tensor, *rest: Any) -> Sequence[Any]:
    parameters, wanted = rest[:4], rest[6]
    gradients = (p.new_empty(p.shape) if is_wanted else None for p, is_wanted in zip(parameters, wanted, strict=True))
    return x.new_empty(x.shape), weights.new_empty(weights.shape), *gradients


def _backward(grad: Tensor, _: Tensor, x: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> Sequence[Any]:
    stack, tokens, wanted = _stack(*rest[:6], *rest[7:]), RoutedTokens(x, indices, weights), rest[6]
    d_x, d_weights, add_gradients = stack.backward(grad, tokens, stack.open(tokens, indices.numel()), wanted, x.dtype)
    add_gradients()
    return d_x, d_weights, *stack.gradients


_LAYER = (
    "Tensor x, Tensor indices, Tensor weights, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, str gate,"
    " bool transposed"
)

experts = define(
    f"experts({_LAYER}, bool in_float8=False) -> (Tensor, Tensor)", _experts, _fake_experts, traceable=False
)
"""The weighted sums, and a stand-in for the memo."""

experts_backward = define(
    f"experts_backward(Tensor grad, Tensor memo, {_LAYER}, bool[] wanted, bool in_float8=False)"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    _backward,
    _fake_backward,
    traceable=False,
)
"""The gradients of ``x``, of ``weights``, and of the four parameters where they are wanted."""
