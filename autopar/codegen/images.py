"""Pictures with their channels innermost, as a GPU's convolutions want them, within and between Inductor's regions.

cuDNN otherwise turns each operand and result around for every call. Inductor does the like only for graphs that hold
forward and backward together. Each function takes its operator's arguments, and may return ``NotImplemented``.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from autopar.ops.kernels.shares import on_contiguous

aten = torch.ops.aten

_SUMMED_AT_ONCE = 128
"""The most places in one partial sum. A GPU needs many of those to be busy."""


def _is_picture(x: Tensor) -> bool:
    return x.is_cuda and x.ndim == 4 and x.dtype.itemsize <= 4


def _is_convolved_turned(x: Tensor, groups: int) -> bool:
    return _is_picture(x) and x.dtype.itemsize == 2 and groups == 1


def _is_turned(x: Tensor) -> bool:
    return _is_picture(x) and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def _turned(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _convolution(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    if not _is_convolved_turned(x, groups=rest[-1]):
        return NotImplemented
    return aten.convolution.default(_turned(x), _turned(weight), *rest)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    if not _is_convolved_turned(x, groups=rest[-2]):
        return NotImplemented
    d_x, d_weight, d_bias = aten.convolution_backward.default(_turned(grad), _turned(x), _turned(weight), *rest)
    return d_x, d_weight if d_weight is None else d_weight.contiguous(), d_bias


def _clone(x: Tensor, **_: Any) -> Any:
    return x.clone() if _is_turned(x) else NotImplemented


def _channel_means(x: Tensor) -> Tensor:
    """Sums along the places keep neighbouring threads on neighbouring channels, which sums over a group do not."""
    places = x.flatten(2)
    length = math.gcd(places.shape[2], _SUMMED_AT_ONCE) if isinstance(places.shape[2], int) else 1
    parts = places.mT.unflatten(1, (-1, length)).sum(2) if length >= 16 else places.mT
    return parts.sum(1) / places.shape[2]


def _group_means(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).mean(2)


def _by_channel(x: Tensor, channels: int) -> Tensor:
    return x[..., None].expand(-1, -1, channels // x.shape[1]).flatten(1)


def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any) -> tuple[Tensor, ...]:
    """A channel's moments are taken about its first value, so that they lose no digits."""
    (_, channels, _, groups, eps), first = sizes, x[..., :1, :1].float()
    offsets, squares = _channel_means(x - first), _channel_means((x - first).square())
    means = first.flatten(1) + offsets
    mean = _group_means(means, groups)
    variance = _group_means(squares - offsets.square() + (means - _by_channel(mean, channels)).square(), groups)
    rstd = (variance.clamp(min=0) + eps).rsqrt()
    scale = _by_channel(rstd, channels) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - _by_channel(mean, channels) * scale
    return tuple(each.to(x.dtype) for each in (x * scale[..., None, None] + shift[..., None, None], mean, rstd))


def _group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *sizes: Any
) -> Any:
    _, channels, places, groups, wanted = sizes
    mean, rstd = (_by_channel(each.float(), channels) for each in (mean, rstd))
    centred, factor = x - mean[..., None, None], 1 if weight is None else weight.float()
    along_one, along_x = _channel_means(grad.float()), _channel_means(centred * grad) * rstd
    shift, slope = (_by_channel(_group_means(each * factor, groups), channels) * rstd for each in (along_one, along_x))
    d_x = centred * -(slope * rstd)[..., None, None] + grad * (rstd * factor)[..., None, None] - shift[..., None, None]
    results = d_x, along_x.sum(0) * places, along_one.sum(0) * places
    return tuple(each.to(x.dtype) if is_wanted else None for each, is_wanted in zip(results, wanted, strict=True))


def _on_contiguous(operator: Any, *args: Any, **kwargs: Any) -> Any:
    is_backward = operator is aten.native_group_norm_backward.default
    if not (is_backward or operator is aten.native_group_norm.default) or kwargs or not _is_turned(args[is_backward]):
        return NotImplemented
    if any(isinstance(x, Tensor) and x.dtype != args[0].dtype for x in args):
        return NotImplemented
    return (_group_norm_backward if is_backward else _group_norm)(*args)


_TURNED: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.clone.default: _clone,
    on_contiguous: _on_contiguous,
}


class _Turning(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = _TURNED[target](*args, **kwargs) if target in _TURNED else NotImplemented
        return target(*args, **kwargs) if result is NotImplemented else result


def with_channels_last(region: fx.GraphModule) -> Callable[..., Any]:
    targets = {node.target for node in region.graph.nodes} - {aten.clone.default}
    return region if targets.isdisjoint(_TURNED) else _Turning(region).run
