"""A model's last linear layer with its cross-entropy, a chunk of rows at a time, so that the logits never exist whole.

Given each row's scales, a call also takes the layer's gradients from the chunk while it has it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.base.compat.operators import is_traced
from autopar.job.comm.communicator import Comm
from autopar.ops.kernels import losses, products
from autopar.ops.kernels.library import counted_rows, define, recordable, wide

_FEWEST_ROWS_AT_ONCE, _MOST_ROWS_AT_ONCE = 256, 4096


class Head(NamedTuple):
    """The arguments of ``head_loss``. Rules and passes hold descriptions of tensors in it."""

    x: Any
    weight: Any
    """Of shape (classes, width)."""
    bias: Any
    target: Any
    counted: Any
    """Other rows are skipped, and give zeros."""
    class_weight: Any
    softmax_scale: Any
    """The three scales are those of ``cross_entropy_gradient``."""
    target_scale: Any
    smooth_scale: Any
    inner: float
    outer: float
    """The logits are ``outer * tanh(inner * z)``, or ``outer * z`` if ``inner`` is zero."""
    wanted: Sequence[bool]
    """Of the results after each row's logsumexp and target logit: its sum, and the gradients of x, weight and bias."""


def rows_at_once(width: int) -> int:
    """Where it can be, a chunk's logits are the size of the weight, whose gradient each chunk must add to."""
    return min(max(width, _FEWEST_ROWS_AT_ONCE), _MOST_ROWS_AT_ONCE)


def _results(*args: Any) -> list[Any]:
    head = Head(*args)
    rows, dtype = head.x.shape[:1], wide(head.x.dtype)
    always = (rows, torch.float64), (rows, dtype)
    optional = (rows, dtype), (head.x.shape, head.x.dtype), (head.weight.shape, dtype), (head.weight.shape[:1], dtype)
    pairs = zip((*always, *optional), (True, True, *head.wanted), strict=True)
    return [head.x.new_empty(shape, dtype=kind) if is_wanted else None for (shape, kind), is_wanted in pairs]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if products.has_ragged_rows(len(weight), x.dtype):
        return products.mm_in_aligned_blocks(x, weight.T, bias)
    return torch.nn.functional.linear(x, weight, bias)


def _chunk(
    head: Head, start: int, classes: int, merge: Callable[[Tensor], Tensor]
) -> tuple[tuple[Tensor, Tensor, Tensor | None], Tensor | None]:
    """Each row's statistics, and the gradient of the product."""
    logits, squashed = _linear(head.x, head.weight, head.bias), None
    if head.inner:
        squashed = logits.mul_(head.inner).tanh_()
        logits = squashed * head.outer
    elif head.outer != 1:
        logits *= head.outer
    picked = losses.pick(logits, head.target, classes, start)
    sums = losses.row_sum(logits, head.class_weight) if head.wanted[0] else None
    if head.softmax_scale is None:
        return (merge(losses.row_logsumexp(logits)), picked, sums), None
    slope = head.outer * (head.inner or 1)
    scales = [x if x is None or slope == 1 else x * slope for x in head[6:9]]
    if logits.is_cuda or logits.dtype != picked.dtype or head.smooth_scale is not None:
        lse = merge(losses.row_logsumexp(logits))
        gradient = losses.cross_entropy_gradient_over_logits(
            logits, lse, head.target, *scales, head.class_weight, start  # type: ignore[arg-type]
        )  # fmt: skip
    else:
        lse, gradient = losses.logsumexp_and_gradient(logits, head.target, scales[0], scales[1], start, merge)
    if squashed is not None:
        torch.ops.aten.tanh_backward.grad_input(gradient, squashed, grad_input=gradient)
    return (lse, picked, sums), gradient


def _run(head: Head, start: int, classes: int, merge: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
    *by_row, d_weight, d_bias = results = _results(*head)
    kept = counted_rows(head.counted)
    for result in (*by_row, d_bias, None if len(kept) else d_weight):
        if result is not None:
            result.zero_()
    chunks = math.ceil(len(kept) / rows_at_once(head.x.shape[1]))
    for number, rows in enumerate(kept.tensor_split(chunks) if chunks else ()):
        names = ("x", "target", "softmax_scale", "target_scale", "smooth_scale")
        own = head._replace(**{n: x.index_select(0, rows) for n in names if (x := getattr(head, n)) is not None})
        statistics, gradient = _chunk(own, start, classes, merge)
        for result, part in zip(by_row, (*statistics, gradient @ head.weight if head.wanted[1] else None), strict=True):
            if result is not None:
                result.index_copy_(0, rows, part)
        if d_weight is not None and gradient is not None:
            products.add_product(d_weight, gradient.T, own.x, number == 0)
        if d_bias is not None and gradient is not None:
            d_bias += gradient.sum(0, dtype=d_bias.dtype)
        del gradient
    return results


@recordable
def split_head_loss(comm: Comm, axes: Sequence[int], start: int, classes: int, *args: Any) -> list[Tensor | None]:
    """On ranks that each hold the classes from ``start`` on. They merge the logsumexp, and leave the other sums."""
    return _run(
        Head(*args), start, classes, lambda own: reduce(lambda x, at: comm.combine(x, at, "logsumexp"), axes, own)
    )


head_loss = define(
    "head_loss(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor counted, Tensor? class_weight,"
    " Tensor? softmax_scale, Tensor? target_scale, Tensor? smooth_scale, float inner, float outer, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    lambda *args: tuple(_run(Head(*args), 0, len(args[1]), lambda lse: lse)),
    lambda *args: tuple(_results(*args)),
    traceable=False,
)


def _rescaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if is_traced(x):
        return (x * factor).to(dtype)
    return torch.mul(x, factor, out=x.new_empty(x.shape, dtype=dtype))


def rescaled_in_place(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return x if not x.is_cuda and factor == 1 else x.mul_(factor)


rescaled = define(
    "rescaled(Tensor x, Tensor factor, ScalarType dtype) -> Tensor",
    _rescaled,
    lambda x, _, dtype: x.new_empty(x.shape, dtype=dtype),
)
"""A gradient that forward took for a loss of weight one, times the weight that backward brings."""
