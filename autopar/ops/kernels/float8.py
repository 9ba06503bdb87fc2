"""The three products of a linear layer in float8, and the operators that scale and round their operands.

A matrix stands for ``values * scale``, with one scale for all of it or one for each row or column. Scales are powers of
two, so applying one rounds nothing. Weights are ``(n, k)``, inputs ``(m, k)`` and output gradients ``(m, n)``.

With a scale for each row, a backward product sums over the rows of its second operand, so that operand's scales cannot
be taken out of the sum. They are multiplied into the gradient before it is rounded. Weights and inputs are therefore
rounded once, and serve both directions in one byte.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.base.compat.operators import is_traced
from autopar.ops.kernels.devices import is_rocm
from autopar.ops.kernels.library import define, triton_kernels

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16
_SMALLEST_SCALE = 2.0**-100
_EXPONENT, _ABOVE_SEVEN_QUARTERS = 0x7F800000, 0x001FFFFF


def has_float8(device: torch.device) -> bool:
    return device.type != "cuda" or (not is_rocm() and torch.cuda.get_device_capability(device) >= (8, 9))


def scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """The least power of two that brings ``largest`` into range. Both formats end at 7/4 times a power of two."""
    power = ((largest.float().view(torch.int32) + _ABOVE_SEVEN_QUARTERS) & _EXPONENT).view(torch.float32)
    return (power * (1.75 / torch.finfo(dtype).max)).clamp_min(_SMALLEST_SCALE)


def _along(vector: Tensor, dim: int | None) -> Tensor:
    return vector.unsqueeze(1) if dim == 0 else vector


def _scale(x: Tensor, dim: int | None, dtype: torch.dtype, factor: Tensor | None) -> Tensor:
    if not x.numel():
        return _fake_scale(x, dim).fill_(_SMALLEST_SCALE)
    others = (0, 1) if dim is None else (1 - dim,)
    if factor is not None:
        assert dim is not None
        x = x * _along(factor, 1 - dim).to(x.dtype)
    largest = x.abs().amax(others) if is_traced(x) else torch.linalg.vector_norm(x, math.inf, others)
    return scale_for(largest, dtype)


def _fake_scale(x: Tensor, dim: int | None, *_: object) -> Tensor:
    return x.new_empty(() if dim is None else x.shape[dim], dtype=torch.float32)


def _quantize(x: Tensor, scale: Tensor, dim: int | None, dtype: torch.dtype, factor: Tensor | None) -> Tensor:
    if x.is_contiguous() and (kernels := triton_kernels(x)):
        return kernels.quantize(x, scale, dim, dtype, factor)
    values = x.bfloat16() * _along(scale.reciprocal(), dim).expand(x.shape)
    if factor is not None:
        assert dim is not None
        values = values * _along(factor, 1 - dim)
    limit = torch.finfo(dtype).max
    return values.clamp(-limit, limit).to(dtype)


def _rounded(weight: Tensor, scale: Tensor) -> Tensor:
    """A weight comes in float8 already if it has travelled that way."""
    if weight.dtype == E4M3:
        return weight
    if weight.T.is_contiguous():
        return _quantize(weight.T, scale, 1 if scale.ndim else None, E4M3, None).T
    return _quantize(weight, scale, 0 if scale.ndim else None, E4M3, None)


def _aligned(x: Tensor, pads_rows: bool) -> Tensor:
    """Contiguous, and padded with zeros to the sizes that the kernel takes."""
    data = x.view(torch.uint8)
    if not data.is_contiguous() and data.T.is_contiguous() and (kernels := triton_kernels(data)):
        data = kernels.transposed(data.T)
    columns, rows = -x.shape[1] % ALIGNMENT, -x.shape[0] % ALIGNMENT * pads_rows
    data = F.pad(data, (0, columns, 0, rows)) if columns or rows else data
    data = data.contiguous()
    return (data.clone() if data.storage_offset() % ALIGNMENT else data).view(x.dtype)


def _product(
    left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor | None, dtype: torch.dtype,
    bias: Tensor | None = None, is_forward: bool = False,
) -> Tensor:  # fmt: skip
    """``left @ right.T``. The scales of ``right`` may be in ``left`` already."""
    columns = len(right)
    if not (left.is_cuda and left.numel() and columns):
        out = (left.float() @ right.float().T).mul_(_along(left_scale, 0 if left_scale.ndim else None))
        out = out if right_scale is None else out.mul_(right_scale)
        return (out if bias is None else out.add_(bias)).to(dtype)
    left, right = _aligned(left, False), _aligned(right, True)
    if extra := len(right) - columns:
        bias = bias if bias is None else F.pad(bias, (0, extra))
        right_scale = F.pad(right_scale, (0, extra)) if right_scale is not None and right_scale.ndim else right_scale
    right_scale = left_scale.new_ones(len(right)) if right_scale is None else right_scale
    if left_scale.ndim:
        left_scale, right_scale = _vector(left_scale).view(-1, 1), _vector(right_scale).view(1, -1)
    bias = bias if bias is None else _vector(bias)
    out = torch.ops.aten._scaled_mm.default(left, right.T, left_scale, right_scale, bias, None, dtype, is_forward)
    return out[:, :columns].contiguous() if extra else out


def _vector(x: Tensor) -> Tensor:
    is_usable = x.is_contiguous() and x.storage_offset() * x.itemsize % ALIGNMENT == 0
    return x if is_usable else x.clone(memory_format=torch.contiguous_format)


def _unless_folded(scale: Tensor) -> Tensor | None:
    return None if scale.ndim else scale


def _linear(x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    return _product(x, x_scale, _rounded(weight, weight_scale), weight_scale, torch.bfloat16, bias, is_forward=True)


def _input_gradient(grad: Tensor, grad_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    return _product(grad, grad_scale, _rounded(weight, weight_scale).T, _unless_folded(weight_scale), torch.bfloat16)


def _weight_gradient(grad: Tensor, grad_scale: Tensor, x: Tensor, x_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return _product(grad.T, grad_scale, x.T, _unless_folded(x_scale), dtype)


scale = define("float8_scale(Tensor x, int? dim, ScalarType dtype, Tensor? factor) -> Tensor", _scale, _fake_scale)
"""The scale of a matrix, or one for each index of ``dim``. ``factor`` multiplies it along its other dimension first."""

quantize = define(
    "float8_quantize(Tensor x, Tensor scale, int? dim, ScalarType dtype, Tensor? factor) -> Tensor",
    _quantize,
    lambda x, scale, dim, dtype, factor: torch.empty_like(x, dtype=dtype),
)

linear = define(
    "float8_linear(Tensor x, Tensor x_scale, Tensor weight, Tensor weight_scale, Tensor? bias) -> Tensor",
    _linear,
    lambda x, x_scale, weight, *_: x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.bfloat16),
    traceable=False,
)

input_gradient = define(
    "float8_input_gradient(Tensor grad, Tensor grad_scale, Tensor weight, Tensor weight_scale) -> Tensor",
    _input_gradient,
    lambda grad, grad_scale, weight, _: grad.new_empty((grad.shape[0], weight.shape[1]), dtype=torch.bfloat16),
    traceable=False,
)

weight_gradient = define(
    "float8_weight_gradient(Tensor grad, Tensor grad_scale, Tensor x, Tensor x_scale, ScalarType dtype) -> Tensor",
    _weight_gradient,
    lambda grad, grad_scale, x, x_scale, dtype: grad.new_empty((grad.shape[1], x.shape[1]), dtype=dtype),
    traceable=False,
)

PRODUCTS = (linear, input_gradient, weight_gradient)

ScaleRange = tuple[int | None, int, int]
"""The dimension along which a weight has its scales, where they begin among all weights', and how many it has."""


def largest_of_shards(shards: list[Tensor], pieces: list[ScaleRange], total: int) -> Tensor:
    """One vector for the scales of many weights, with zeros for what other ranks hold."""
    largest = shards[0].new_zeros(total)
    for shard, (dim, start, count) in zip(shards, pieces, strict=True):
        if shard.numel():
            place = largest[start] if dim is None else largest[start : start + count]
            torch.linalg.vector_norm(shard, math.inf, (0, 1) if dim is None else (1 - dim,), out=place)
    return largest


def scales_of_weights(largest: Tensor) -> Tensor:
    return scale_for(largest.bfloat16(), E4M3)


def cut_scales(scales: Tensor, pieces: list[ScaleRange]) -> list[Tensor]:
    return [scales[start] if dim is None else scales[start : start + count] for dim, start, count in pieces]


def quantize_shard(shard: Tensor, scales: Tensor, piece: ScaleRange) -> Tensor:
    return _quantize(shard, cut_scales(scales, [piece])[0], piece[0], E4M3, None)
