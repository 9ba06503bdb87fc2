"""The experts' products in float8. Each row of an operand has a scale, and so has each column of a result's matrix.

Scales are powers of two, so a value is rounded alike on whichever rank and in whichever round it is, short of
underflow. The rounded values are bf16 values too, and devices without the kernels multiply them as such.
"""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.ops.kernels.experts.permutations import fused_kernels
from autopar.ops.kernels.experts.products import GroupedProducts
from autopar.ops.kernels.float8 import E4M3, scale_for

TILE = 128
"""The kernels pad the summed dimension to a multiple of this."""


def float8_products(ends: Tensor, tokens: Tensor, matrices: Tensor) -> GroupedProducts:
    """For rows that are copies of these ``tokens``."""
    is_fused = tokens.numel() and fused_kernels(matrices)
    return _FusedProducts(ends) if is_fused else _RoundedProducts(ends)


def rounded(x: Tensor, dim: int) -> Tensor:
    if not x.numel():
        return x
    scale = scale_for(x.abs().amax(dim, keepdim=True), E4M3).to(x.dtype)
    return (x / scale).to(E4M3).to(x.dtype).mul_(scale)


class _RoundedProducts(GroupedProducts):
    def operand(self, x: Tensor, tokens: Tensor | None = None) -> Tensor:
        return super().operand(rounded(x, 1), tokens)

    def multiply(self, rows: Tensor, matrices: Tensor, biases: Tensor | None = None) -> Tensor:
        return super().multiply(rows, rounded(matrices, 1), biases)


class _Float8Rows(NamedTuple):
    values: Tensor
    scales: Tensor
    tokens: Tensor | None
    """Which of the values each row is. The kernels gather them as they read."""
    count: int  # type: ignore[assignment]
    width: int


class _FusedProducts(GroupedProducts):
    def __init__(self, ends: Tensor) -> None:
        super().__init__(ends)
        self._kernels = importlib.import_module("autopar.ops.kernels.experts.triton_float8")

    def operand(self, x: Tensor, tokens: Tensor | None = None) -> Any:
        values, scales = self._kernels.rounded(x[None])
        return _Float8Rows(values[0], scales[0], tokens, len(x if tokens is None else tokens), x.shape[1])

    def multiply(self, rows: Any, matrices: Tensor, biases: Tensor | None = None) -> Tensor:
        return self._kernels.multiply(rows, matrices, biases, self._ends)

    def outer(self, left: Any, right: Any, total: Tensor | None, dtype: torch.dtype) -> Tensor:
        out = left.scales.new_empty((len(self._ends), left.width, right.width), dtype=dtype) if total is None else total
        return self._kernels.outer(left, right, self._ends, out, total is not None)
