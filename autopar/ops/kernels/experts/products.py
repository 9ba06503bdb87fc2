"""``GroupedProducts``: matrix products in which each expert multiplies its own run of rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ops.kernels.devices import is_rocm

ALIGNMENT = 8
"""The grouped kernel needs rows of whole 16-byte units."""
MOST_GROUPS = 1023


@cache
def _has_grouped_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and not is_rocm() and torch.cuda.get_device_capability(device)[0] in (9, 10)


class GroupedProducts:
    """Hopper and Blackwell run all experts' bf16 products in one kernel. Elsewhere the host launches each."""

    def __init__(self, ends: Tensor) -> None:
        self._ends = ends

    @cached_property
    def _sizes(self) -> list[int]:
        ends = self._ends.tolist()
        return [end - start for start, end in zip([0, *ends], ends, strict=False)]

    def operand(self, x: Tensor, tokens: Tensor | None = None) -> Any:
        """As ``multiply`` and ``outer`` take rows: those of ``x``, or its row for each of the ``tokens``."""
        return x if tokens is None else x.index_select(0, tokens)

    def multiply(self, rows: Tensor, matrices: Tensor, biases: Tensor | None = None) -> Tensor:
        """(rows, m) by (experts, m, n)."""
        if self._is_grouped(rows, matrices):
            result = F.grouped_mm(rows, matrices, offs=self._ends)
            return result if biases is None else result.add_(self.per_row(biases, len(rows)))
        result = rows.new_empty((len(rows), matrices.shape[2]))
        for expert, (matrix, (own, out)) in enumerate(zip(matrices, self._runs(rows, result), strict=True)):
            if len(own):
                torch.mm(own, matrix, out=out) if biases is None else torch.addmm(biases[expert], own, matrix, out=out)
        return result

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Each expert's ``left.T @ right``, added to ``total`` if there is one."""
        if dtype != left.dtype:
            result = self.outer(left, right, None, left.dtype)
            return result.to(dtype) if total is None else total.add_(result)
        if total is None and self._is_grouped(left, right):
            return F.grouped_mm(left.T, right, offs=self._ends)
        result = left.new_empty((len(self._ends), left.shape[1], right.shape[1])) if total is None else total
        for out, (first, second) in zip(result, self._runs(left, right), strict=True):
            if total is None:
                torch.mm(first.T, second, out=out)
            elif len(first):
                out.addmm_(first.T, second)
        return result

    def sums(self, rows: Tensor, weights: Tensor | None, total: Tensor | None) -> Tensor:
        """Each expert's weighted sum of its rows, added to ``total`` if there is one."""
        scales = rows.new_ones((len(rows), ALIGNMENT if rows.is_cuda else 1))
        scales = scales if weights is None else scales.mul_(weights[:, None])
        sums = GroupedProducts.outer(self, scales, rows, None, rows.dtype)[:, 0]
        return sums.contiguous() if total is None else total.add_(sums)

    def per_row(self, table: Tensor, rows: int) -> Tensor:
        """The entry of each row's expert."""
        if not len(table):
            return table.new_zeros((rows, *table.shape[1:]))
        places = torch.arange(rows, dtype=self._ends.dtype, device=table.device)
        return table.index_select(0, torch.searchsorted(self._ends[:-1], places, right=True))

    def _runs(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        used = sum(self._sizes)
        return zip(*(tensor[:used].split_with_sizes(self._sizes) for tensor in tensors), strict=True)

    def _is_grouped(self, *tensors: Tensor) -> bool:
        return (
            tensors[0].dtype == torch.bfloat16
            and _has_grouped_kernel(tensors[0].device)
            and 0 < len(self._ends) <= MOST_GROUPS
            and all(map(_is_aligned, tensors))
        )


def _is_aligned(x: Tensor) -> bool:
    sizes = (*x.shape[1:], x.storage_offset())
    return x.numel() > 0 and (x.is_contiguous() or x.mT.is_contiguous()) and not any(n % ALIGNMENT for n in sizes)
