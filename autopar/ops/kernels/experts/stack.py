"""``Stack``: the experts that one rank holds, and their work on the tokens that have reached it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autopar.ops.kernels.experts.float8 import float8_products
from autopar.ops.kernels.experts.gates import GATES
from autopar.ops.kernels.experts.permutations import Sorted, by_expert
from autopar.ops.kernels.experts.products import GroupedProducts
from autopar.ops.kernels.experts.swiglu import gated, gated_backward


class RoutedTokens(NamedTuple):
    x: Tensor
    indices: Tensor
    weights: Tensor

    def between(self, start: int, stop: int) -> RoutedTokens:
        return self if start == 0 and stop >= len(self.x) else RoutedTokens(*(tensor[start:stop] for tensor in self))


class Opened(NamedTuple):
    """Tokens after the first product, which is all that backward needs."""

    order: Sorted
    groups: GroupedProducts
    hidden: Tensor


class Stack:
    def __init__(
        self, parameters: Sequence[Tensor | None], gate: str, transposed: bool, first: int, in_float8: bool
    ) -> None:
        up, down, self._up_bias, self._down_bias = parameters
        assert up is not None and down is not None
        self._up, self._down = (up, down) if transposed else (up.mT, down.mT)
        self._gate, self._transposed, self._first, self._in_float8 = GATES[gate], transposed, first, in_float8
        self.gradients: list[Tensor | None] = [None] * len(parameters)
        """Of the parameters, summed over the calls of ``backward``."""

    def open(self, tokens: RoutedTokens, rows: int) -> Opened:
        order = by_expert(tokens.indices, self._first, len(self._up), rows)
        sources = order.permutation.tokens
        groups = float8_products(order.ends, sources, self._up) if self._in_float8 else GroupedProducts(order.ends)
        return Opened(order, groups, groups.multiply(groups.operand(tokens.x, sources), self._up, self._up_bias))

    def close(self, tokens: RoutedTokens, opened: Opened) -> Tensor:
        order, groups, hidden = opened
        rows = groups.multiply(groups.operand(gated(self._gate, hidden)), self._down, self._down_bias)
        return order.permutation.collect(rows, tokens.weights)

    def backward(
        self, grad: Tensor, tokens: RoutedTokens, opened: Opened, wanted: Sequence[bool], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Callable[[], None]]:
        """The gradients of the tokens and their weights, and a call that adds up those of the wanted parameters.

        A weight's gradient is its row's result times the row's gradient. That equals the same product before the
        second matrix, so forward need not keep its results. ``dtype`` is that of the matrices' gradients.
        """
        (permutation, choices, _), groups, hidden = opened
        scales, d_rows = tokens.weights.flatten()[choices], groups.operand(grad, permutation.tokens)
        d_hidden, d_scales, scaled = gated_backward(self._gate, groups.multiply(d_rows, self._down.mT), hidden, scales)
        if self._down_bias is not None:
            exact = permutation.spread(grad) if self._in_float8 else d_rows
            d_scales += groups.per_row(self._down_bias, len(exact)).mul_(exact).sum(1, dtype=d_scales.dtype)
            self.gradients[3] = groups.sums(exact, scales, self.gradients[3]) if wanted[3] else None
            del exact
        self.gradients[2] = groups.sums(d_hidden, None, self.gradients[2]) if wanted[2] else None
        d_weights = torch.cat([d_scales, d_scales.new_zeros(1)])[permutation.slots].to(scales.dtype)
        d_hidden = groups.operand(d_hidden)
        d_x = permutation.collect(groups.multiply(d_hidden, self._up.mT))

        def add(index: int, inputs: Tensor, grads: Tensor) -> None:
            left, right = (inputs, grads) if self._transposed else (grads, inputs)
            self.gradients[index] = groups.outer(left, right, self.gradients[index], dtype)

        def add_gradients() -> None:
            if wanted[0]:
                add(0, groups.operand(tokens.x, permutation.tokens), d_hidden)
            if wanted[1]:
                add(1, groups.operand(scaled), d_rows)

        return d_x, d_weights, add_gradients
