"""A layer of routed experts as one operator and its backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.base.compat.operators import is_traced, is_transformed
from autopar.base.errors import OptionError
from autopar.base.tensors import autocast_dtype
from autopar.capture.substitutes.registry import INSTALLED
from autopar.ops.kernels.experts import gates
from autopar.ops.kernels.experts.operators import experts, experts_backward

Activation = Callable[[Tensor], Tensor]


def routed_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | None = None,
    transposed: bool = False,
) -> Tensor:
    """For each token, the weighted sum of ``linear(activation(linear(x, up[e])), down[e])`` over its experts ``e``.

    ``x`` is (..., D), and ``indices`` and ``weights`` are (..., K). An index outside ``range(E)`` chooses nothing.
    ``up`` is (E, H, D) and ``down`` (E, D, F), or with ``transposed`` (E, D, H) and (E, F, D). ``activation`` turns
    each row of H numbers into F; by default it is SwiGLU, ``silu(first half) * second half``.
    """
    layer = (up, down, up_bias, down_bias)
    _check(x, indices, weights, layer, activation is None, transposed)
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    indices, weights = (choices.reshape(rows.shape[0], choices.shape[-1]) for choices in (indices, weights))
    tokens = rows, indices, weights
    result = as_operator(*tokens, layer, activation or _swiglu, transposed, {})
    if result is None:
        result = _one_by_one(*tokens, layer, activation or _swiglu, transposed)
    return result.reshape(x.shape)


def _swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


def _check(x: Tensor, indices: Tensor, weights: Tensor, layer: tuple, is_swiglu: bool, transposed: bool) -> None:
    up, down, up_bias, down_bias = layer
    if indices.is_floating_point() or indices.dtype == torch.bool or not weights.is_floating_point():
        raise OptionError(
            f"routed_experts takes whole `indices` and then floating `weights`, not {indices.dtype} and "
            f"{weights.dtype}. torch.topk returns them the other way round."
        )
    if not x.ndim or up.ndim != 3 or down.ndim != 3 or not indices.ndim:
        raise OptionError(
            f"routed_experts takes tokens of shape (..., D) and the experts' matrices stacked to three dimensions, but "
            f"`x` is {tuple(x.shape)}, `up` {tuple(up.shape)} and `down` {tuple(down.shape)}."
        )
    count, length, hidden = up.shape[0], x.shape[-1], up.shape[2 if transposed else 1]
    width = hidden // 2 if is_swiglu else down.shape[1 if transposed else 2]
    order = -1 if transposed else 1
    expected = {
        "indices": (indices, (*x.shape[:-1], indices.shape[-1])),
        "weights": (weights, tuple(indices.shape)),
        "up": (up, (count, *(2 * width if is_swiglu else hidden, length)[::order])),
        "down": (down, (count, *(length, width)[::order])),
        "up_bias": (up_bias, (count, hidden)),
        "down_bias": (down_bias, (count, length)),
    }
    for name, (tensor, shape) in expected.items():
        if tensor is not None and tuple(tensor.shape) != shape:
            raise OptionError(
                f"`{name}` of routed_experts has the shape {tuple(tensor.shape)}, but the other arguments ask for "
                f"{shape}. Matrices are laid out as nn.Linear's unless `transposed=True`, and `up` has twice the "
                "width of `down` unless there is an `activation`."
            )


def _one_by_one(
    x: Tensor, indices: Tensor, weights: Tensor, layer: tuple, activation: Activation, transposed: bool
) -> Tensor:
    """The definition, in ordinary operators. A graph cannot hold it, since its sizes depend on data."""
    up, down, *biases = layer
    count = len(up)
    keys = torch.where((indices >= 0) & (indices < count), indices.long(), count).flatten()
    *sizes, unused = keys.bincount(minlength=count + 1).tolist()
    chosen = keys.argsort(stable=True)[: len(keys) - unused]
    matrices = [matrix.mT if transposed else matrix for matrix in (up, down)]
    each = zip(*matrices, *([None] * count if bias is None else bias for bias in biases), strict=True)
    runs = x[chosen // indices.shape[1]].to(up.dtype).split(sizes)
    rows = torch.cat(
        [
            F.linear(activation(F.linear(run, first, first_bias)), second, second_bias)
            for run, (first, second, first_bias, second_bias) in zip(runs, each, strict=True)
        ]
    )
    results = rows.new_zeros((len(keys), x.shape[1])).index_copy(0, chosen, rows).unflatten(0, indices.shape)
    return (results * weights[..., None]).sum(1).to(x.dtype)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: str, transposed: bool, *tensors: Tensor | None) -> Tensor:
        out, memo = experts(*tensors, gate, transposed)
        ctx.save_for_backward(memo, *tensors)
        ctx.settings = gate, transposed
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("routed experts have no second derivative in a graph")
        wanted = list(ctx.needs_input_grad[5:])
        d_x, d_weights, *others = experts_backward(grad, *ctx.saved_tensors, *ctx.settings, wanted)
        return None, None, d_x, None, d_weights, *others


def as_operator(
    x: Tensor, indices: Tensor, weights: Tensor, layer: tuple, activation: Activation, transposed: bool,
    recorded: dict[Any, str | None],
) -> Tensor | None:  # fmt: skip
    """``None`` outside a trace, and for what the operator cannot stand for.

    ``recorded`` keeps the gates that this activation has been found to be.
    """
    up, down = layer[:2]
    tensors = [tensor for tensor in (x, indices, weights, *layer) if tensor is not None]
    if not INSTALLED or not any(map(is_traced, tensors)) or any(map(is_transformed, tensors)):
        return None
    try:
        _check(x, indices, weights, layer, False, transposed)
    except OptionError:
        return None
    dtype = up.dtype if up.dtype == torch.float64 else autocast_dtype(x.device) or up.dtype
    if not dtype.is_floating_point or dtype.itemsize < 2 or not up.numel():
        return None
    rows = int(up.shape[2 if transposed else 1]), int(down.shape[1 if transposed else 2]), dtype, x.device
    if rows not in recorded:
        recorded[rows] = gates.record(activation, *rows)
    if (gate := recorded[rows]) is None:
        return None
    layer = tuple(tensor if tensor is None else tensor.to(dtype) for tensor in layer)
    return _Experts.apply(gate, transposed, x.to(dtype), indices.long(), weights, *layer).to(x.dtype)
