"""``scaled_dot_product_attention`` of any rank, as one four-dimensional operator and its backward."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopar.base.compat.operators import is_traced
from autopar.capture.substitutes.registry import METHODS, differentiable_gradients, replaces
from autopar.ops.kernels.attention import attention, attention_backward
from autopar.ops.kernels.attention.backends import EXACT_WHEN_BLIND
from autopar.ops.kernels.attention.dense import enabled_kernels
from autopar.ops.kernels.attention.local import AttentionSettings

aten = torch.ops.aten


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: tuple) -> Tensor:
        out, lse = attention(query, key, value, mask, *settings)
        ctx.save_for_backward(query, key, value, out, lse, mask)
        ctx.settings = settings
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query, key, value, out, lse, mask = ctx.saved_tensors
        if torch.is_grad_enabled():
            formula = partial(_formula, AttentionSettings(None, *ctx.settings))
            return differentiable_gradients(ctx, formula, (query, key, value, mask), grad)
        return *attention_backward(grad, query, key, value, out, lse, mask, *ctx.settings), None


def _formula(settings: AttentionSettings, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    if settings.dropout:
        raise NotImplementedError("attention with dropout has no second derivative")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), float("-inf"))
    plain = aten._scaled_dot_product_attention_math.default
    return plain(query, key, value, mask, 0.0, settings.causal, scale=settings.scale, enable_gqa=True)[0]


def _with_rank(x: Tensor, rank: int) -> Tensor:
    while x.ndim < rank:
        x = x.unsqueeze(0)
    return x


def _is_valid(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool) -> bool:
    if min(query.ndim, key.ndim, value.ndim) < 2 or not 0 <= dropout <= 1:
        return False
    if not all(x.is_floating_point() for x in (query, key, value)):
        return False
    if mask is not None and (causal or not (mask.dtype == torch.bool or mask.is_floating_point())):
        return False
    sizes_agree = query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2]
    return sizes_agree and query.numel() != 0 and value.numel() != 0


@replaces(aten.scaled_dot_product_attention.default)
def _scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float | None,
    grouped: bool,
) -> Any:  # fmt: skip
    if not _is_valid(query, key, value, mask, dropout, causal):
        return NotImplemented
    rank = max(query.ndim, key.ndim, value.ndim)
    # torch's fused kernels, whose gradient differs for a query that sees no key, take nothing else.
    is_regular = all(x.ndim == 4 and x.stride(-1) == 1 and x.shape[0] == query.shape[0] for x in (query, key, value))
    is_regular = is_regular and (grouped or key.shape[1] == query.shape[1]) and (mask is None or mask.ndim in (2, 4))
    padded = max(rank, 4)
    dtype = min((x.dtype for x in (value, query, key)), key=lambda dtype: dtype.itemsize)
    query, key, value = (_with_rank(x.to(dtype), padded) for x in (query, key, value))
    heads, key_heads = query.shape[-3], key.shape[-3]
    may_share = key_heads == heads or key_heads == 1 or (grouped and heads % key_heads == 0)
    if key_heads != value.shape[-3] or not may_share:
        return NotImplemented
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    scores = (*batch, heads, query.shape[-2], key.shape[-2])
    if mask is not None:
        mask = _with_rank(mask, padded)
        if mask.ndim > padded or any(size != full and size != 1 for size, full in zip(mask.shape, scores, strict=True)):
            return NotImplemented
        is_shared = padded == 4 or all(size == 1 for size in mask.shape[:-3])
        mask = mask.flatten(0, -4) if is_shared else _merge_batch(mask, batch)
    query, key, value = (_merge_batch(x, batch) for x in (query, key, value))
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    mask_gradient = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    # The kernels that are switched on now are the ones that both forward and backward will pick from.
    kernels = enabled_kernels() | (0 if is_regular or mask is None or mask.dtype == torch.bool else EXACT_WHEN_BLIND)
    settings = AttentionSettings(mask, dropout, causal, scale, mask_gradient, kernels)
    out = _Attention.apply(query, key, value, mask, settings[1:])
    return out if rank == 4 else out.reshape((*scores[:-1], value.shape[-1])[-rank:])


def _merge_batch(x: Tensor, batch: torch.Size) -> Tensor:
    return (x if x.shape[:-3] == batch else x.expand(*batch, *x.shape[-3:])).flatten(0, -4)


def _nested_encoder(
    encoder: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
) -> Any:
    """In inference torch's encoder cuts the rows' ends off, if all padding lies there, and puts zeros back."""
    first, padding = encoder.layers[0], src_key_padding_mask
    may_nest = getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
    is_inference = not (first.training or has_gradient or torch.is_autocast_enabled())
    if not (may_nest and is_inference and is_traced(src) and src.ndim == 3) or padding is None or mask is not None:
        return NotImplemented
    for layer in encoder.layers:
        src = layer(src, src_key_padding_mask=padding, is_causal=bool(is_causal))
    is_padded = padding != 0
    is_at_ends = (is_padded[:, 1:] >= is_padded[:, :-1]).all()
    src = src.masked_fill((is_padded & is_at_ends)[..., None], 0.0)
    return src if encoder.norm is None else encoder.norm(src)


METHODS[nn.TransformerEncoder, "forward"] = _nested_encoder
