"""The short convolution: a Triton kernel where that pays, and else a sum of shifted products."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ops.kernels.library import triton_kernels, wide


def reach(weight: Tensor, dilation: int) -> int:
    """How many earlier positions a result reads."""
    return (weight.shape[1] - 1) * dilation


def _shifted(x: Tensor, documents: Tensor | None, distances: range, joins_rows: bool) -> list[Tensor]:
    """For each distance, what lies so far back from each position, or zero if that is outside its document."""
    if joins_rows and documents is not None:
        joined = _shifted(x.flatten(0, 1)[None], documents.flatten()[None], distances, False)
        return [each.reshape(x.shape) for each in joined]
    length, before, after = x.shape[1], max(*distances, 0), -min(*distances, 0)
    padded = F.pad(x, (0, 0, before, after))
    views = [padded.narrow(1, before - distance, length) for distance in distances]
    if documents is None:
        return views
    numbers = F.pad(documents, (before, after))
    are_near = ((numbers.narrow(1, before - distance, length) == documents) for distance in distances)
    return [view.where(is_near.unsqueeze(-1), 0) for view, is_near in zip(views, are_near, strict=True)]


def _weighted(shifted: list[Tensor], weight: Tensor) -> Tensor:
    taps = weight.to(wide(shifted[0].dtype)).T.contiguous()
    total = shifted[0] * taps[0]
    for index in range(1, len(shifted)):
        total = torch.addcmul(total, shifted[index], taps[index])
    return total.to(shifted[0].dtype).contiguous()


def _fused(*tensors: Tensor) -> Any:
    """Autograd cannot see through the kernel."""
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    is_fused = not is_recorded and triton_kernels(tensors[0])
    return is_fused and importlib.import_module("autopar.ops.kernels.scans.triton_convolution")


def forward(x: Tensor, weight: Tensor, documents: Tensor | None, dilation: int, joins_rows: bool = False) -> Tensor:
    if kernels := _fused(x, weight):
        return kernels.convolve(x, None, weight, documents, -dilation, joins_rows)
    distances = range(reach(weight, dilation), -1, -dilation)
    return _weighted(_shifted(x, documents, distances, joins_rows), weight)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, documents: Tensor | None, dilation: int, joins_rows: bool = False
) -> tuple[Tensor, Tensor]:
    if kernels := _fused(grad, x, weight):
        return kernels.convolve(grad, x, weight, documents, dilation, joins_rows)
    later, x = _shifted(grad, documents, range(-reach(weight, dilation), 1, dilation), joins_rows), x.to(wide(x.dtype))
    return _weighted(later, weight), torch.stack([(each * x).sum((0, 1)) for each in later], 1).to(weight.dtype)
