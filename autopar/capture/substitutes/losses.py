"""Cross-entropy as sums over the classes, which ranks can split, and small operators on one number per row."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from autopar.base.tensors import autocast_dtype
from autopar.capture.substitutes.registry import differentiable_gradients
from autopar.ops.kernels.library import wide
from autopar.ops.kernels.losses import cross_entropy_gradient, pick, row_logsumexp, row_sum
from autopar.ops.rules.losses import MEAN, NONE


class _RowLosses(torch.autograd.Function):
    """Each row's loss. ``counts`` is the weight of its target, and rows that are not ``counted`` give zero."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, counted: Tensor, counts: Tensor | None, weight: Tensor | None,
        smoothing: float,
    ) -> Tensor:  # fmt: skip
        lse = row_logsumexp(logits)
        ctx.save_for_backward(logits, lse, target, counted, counts, weight)
        ctx.smoothing, classes = smoothing, logits.shape[-1]
        losses = (lse - pick(logits, target, classes, 0)).to(wide(logits.dtype))
        if counts is not None:
            losses = losses * counts
        if smoothing:
            spread = lse.to(losses.dtype) * (classes if weight is None else weight.sum()) - row_sum(logits, weight)
            losses = losses * (1 - smoothing) + spread * smoothing / classes
        return losses.masked_fill(~counted, 0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        logits, lse, target, counted, counts, weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            formula = partial(_formula, target, counted, counts, weight, ctx.smoothing)
            return differentiable_gradients(ctx, formula, (logits,), grad)
        grad, classes = grad.masked_fill(~counted, 0.0), logits.shape[-1]
        softmax_scale = target_scale = grad if counts is None else grad * counts
        smooth_scale = None
        if ctx.smoothing:
            target_scale, smooth_scale = target_scale * (1 - ctx.smoothing), grad * ctx.smoothing / classes
            softmax_scale = target_scale + smooth_scale * (classes if weight is None else weight.sum())
        smooth_weight = weight if ctx.smoothing else None
        scales = softmax_scale, target_scale, smooth_scale
        return cross_entropy_gradient(logits, lse, target, *scales, smooth_weight, 0), *[None] * 5


def _formula(
    target: Tensor, counted: Tensor, counts: Tensor | None, weight: Tensor | None, smoothing: float, logits: Tensor
) -> Tensor:
    surprise = -logits.to(wide(logits.dtype)).log_softmax(-1)
    losses = surprise.gather(-1, target.unsqueeze(-1)).squeeze(-1) * (1.0 if counts is None else counts)
    if smoothing:
        losses = losses * (1 - smoothing) + (surprise if weight is None else surprise * weight).mean(-1) * smoothing
    return losses.masked_fill(~counted, 0.0)


def cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, smoothing: float, *,
    is_wide: bool,
) -> Any:  # fmt: skip
    is_wide = is_wide or autocast_dtype(logits.device) is not None
    has_indices = target.dtype in (torch.int64, torch.uint8) and logits.ndim >= 2 and logits.is_floating_point()
    if not has_indices or target.shape != (logits.shape[0], *logits.shape[2:]) or not 0 <= smoothing <= 1:
        return NotImplemented
    if weight is not None and (weight.shape != logits.shape[1:2] or weight.requires_grad):
        return NotImplemented
    dtype = wide(logits.dtype)
    if logits.ndim > 2:
        logits = logits.movedim(1, -1).contiguous()
    counted = target.long() != ignore_index
    target = target.long().masked_fill(~counted, 0)
    counts = None
    if weight is not None:
        weight = weight.to(dtype)
        counts = weight[target].masked_fill(~counted, 0.0)
    loss = _RowLosses.apply(logits, target, counted, counts, weight, smoothing)
    if reduction != NONE:
        loss = loss.sum()
    if reduction == MEAN:
        loss = loss / (counted.to(dtype) if counts is None else counts).sum()
    return loss if is_wide else loss.to(logits.dtype)
