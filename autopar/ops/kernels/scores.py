"""What trainers read off each labelled token's distribution, a chunk of rows at a time, without whole logits.

The arguments start as those of ``head_loss`` do, which takes the gradient of the log-probabilities.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ops.kernels import products
from autopar.ops.kernels.head import head_loss
from autopar.ops.kernels.library import counted_rows, define, wide

STATISTICS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
ROWS_AT_ONCE = 512


def _chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None, counted: Tensor, inner: float, outer: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """The numbers of some rows, and their logits."""
    if len(kept := counted_rows(counted)):
        for rows in kept.split(ROWS_AT_ONCE):
            logits = F.linear(x[rows], weight, bias).to(wide(x.dtype))
            logits = logits.mul_(inner).tanh_() if inner else logits
            yield rows, logits if outer == 1 else logits.mul_(outer)


def _scores(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, counted: Tensor, inner: float, outer: float,
    wanted: Sequence[bool],
) -> Tensor:  # fmt: skip
    scores = _fake_scores(x).zero_()
    for rows, logits in _chunks(x, weight, bias, counted, inner, outer):
        own, logs = scores[rows], logits.log_softmax(1)
        own[:, 0] = logs.gather(1, target[rows, None])[:, 0]
        if wanted[3]:
            own[:, 3] = logits.mean(1)
        if wanted[4]:
            own[:, 4] = logits.argmax(1) == target[rows]
        if wanted[1] or wanted[2]:
            torch.exp(logs, out=logits)
            own[:, 1] = -logs.mul_(logits).sum(1)
        if wanted[2]:
            own[:, 2] = 2 * torch.linalg.vector_norm(logits, dim=1).log()
        scores[rows] = own
    return scores.masked_fill_(~counted[:, None], 0)


def _fake_scores(x: Tensor, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], len(STATISTICS)), dtype=wide(x.dtype))


def _entropy_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor, counted: Tensor, inner: float, outer: float
) -> tuple[Tensor, ...]:
    d_x, d_weight, d_bias = (each.zero_() for each in _fake_gradients(x, weight))
    for rows, logits in _chunks(x, weight, bias, counted, inner, outer):
        logs = logits.log_softmax(1)
        terms = logs.exp().mul_(logs)
        slope = logits.div_(outer).square_().neg_().add_(1).mul_(inner * outer) if inner else outer
        terms -= logs.exp_().mul_(terms.sum(1, keepdim=True))
        d_logits = terms.mul_(slope).mul_(-(grad * counted)[rows, None]).to(x.dtype)
        d_x[rows] = d_logits @ weight
        products.add_product(d_weight, d_logits.T, x[rows], False)
        d_bias += d_logits.sum(0, dtype=d_bias.dtype)
    return d_x, d_weight, d_bias


def _fake_gradients(x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), *(x.new_empty(weight.shape[:dims], dtype=wide(x.dtype)) for dims in (2, 1))


token_scores = define(
    "token_scores(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor counted, float inner, float outer,"
    " bool[] wanted) -> Tensor",
    _scores,
    _fake_scores,
    traceable=False,
)
"""A column for each of ``STATISTICS``. Rows that are not counted hold zeros."""

entropy_gradients = define(
    "entropy_gradients(Tensor x, Tensor weight, Tensor? bias, Tensor grad, Tensor counted, float inner, float outer)"
    " -> (Tensor, Tensor, Tensor)",
    _entropy_gradients,
    _fake_gradients,
    traceable=False,
)


class Statistic(torch.autograd.Function):
    """Gives the first column of ``token_scores``, or its second, a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, scores: Tensor, column: int, *rest: Any) -> Tensor:
        ctx.save_for_backward(x, weight, bias, *rest[:2])
        ctx.column, ctx.factors = column, rest[2:]
        return scores[:, column].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight, bias, target, counted), needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if ctx.column:
            found = entropy_gradients(x, weight, bias, grad, counted, *ctx.factors)
        else:
            scale = grad.neg().masked_fill(~counted, 0)
            given = (x, weight, bias, target, counted, None, scale, scale, None)
            found = head_loss(*given, *ctx.factors, [False, *needs])[3:]
        return *(each.to(x.dtype) if need else None for each, need in zip(found, needs, strict=True)), *[None] * 6
