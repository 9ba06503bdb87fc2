"""Each attention kernel behind one pair of calls: ``forward(problem)`` and ``backward(problem, grad, out, lse)``.

``lse`` is the logsumexp of each query's scores, of shape (batch, heads, queries). Backward may be given the output and
``lse`` over more keys than the problem has. With dropout, both calls must start from the same generator state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.base.compat.operators import is_traced
from autopar.ops.kernels.devices import is_rocm
from autopar.ops.kernels.library import wide
from autopar.ops.kernels.random import keep_mask, scale_kept

aten = torch.ops.aten

_SCORES_AT_ONCE = {"cpu": 2**19, "cuda": 2**25}
_FEWEST_QUERIES_AT_ONCE = 32

EXACT_WHEN_BLIND = 1 << 16
"""Among a problem's ``kernels``: a query whose keys a finite bias all hides gets the gradient of a true softmax."""
AS_WRITTEN = 1 << 17 | EXACT_WHEN_BLIND
"""And under an infinite bias it gets NaN, as from a written-out formula, in place of zeros."""


def is_as_written(kernels: int) -> bool:
    return kernels >= AS_WRITTEN


class AttentionInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    """Added to the scores. It has four dimensions, which may broadcast."""
    dropout: float
    causal: bool
    scale: float
    bias_gradient: bool
    kernels: int = -1
    """A bit for each ``SDPBackend`` that may run. If negative, those that are switched on now."""
    cap: float = 0.0
    """Unless zero, a score ``s`` becomes ``cap * tanh(s / cap)`` before the bias is added."""


Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Backend(NamedTuple):
    forward: Callable[[AttentionInputs], tuple[Any, ...]]
    """Returns the output, the logsumexp, and whatever records the random draws."""
    backward: Callable[[AttentionInputs, Tensor, Tensor, Tensor], Gradients]


def empty_output(query: Tensor, value: Tensor) -> Tensor:
    """Fused kernels lay the output out like the query, which saves a copy when the heads are merged."""
    if query.shape[-1] == value.shape[-1]:
        return torch.empty_like(query)
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


def empty_gradient(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Gradients have the heads of one position side by side, as the projections that made them did."""
    batch, heads, length, width = x.shape
    return x.new_empty((batch, length, heads, width), dtype=dtype).transpose(1, 2)


def _draws(
    forward: Callable[[AttentionInputs], tuple[Any, ...]], p: AttentionInputs, unused: tuple[Any, ...]
) -> tuple[Any, ...]:
    """A kernel's record of the generator state. It does not depend on sizes, so one head is enough to get it."""
    if not p.dropout:
        return unused
    return forward(p._replace(query=p.query[:1, :1], key=p.key[:1, :1], value=p.value[:1, :1], bias=None))[2:]


def _cpu_forward(p: AttentionInputs) -> tuple[Any, ...]:
    return aten._scaled_dot_product_flash_attention_for_cpu.default(
        p.query, p.key, p.value, 0.0, p.causal, attn_mask=p.bias, scale=p.scale
    )


def _cpu_backward(p: AttentionInputs, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    if p.bias_gradient:
        return _plain_backward(p, grad, out, lse)
    d_query, d_key, d_value = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        grad, p.query, p.key, p.value, out, lse, 0.0, p.causal, attn_mask=p.bias, scale=p.scale
    )
    return d_query, d_key, d_value, None


def _flash_forward(p: AttentionInputs) -> tuple[Any, ...]:
    results = aten._scaled_dot_product_flash_attention.default(
        p.query, p.key, p.value, p.dropout, p.causal, scale=p.scale
    )
    return results[0], results[1], results[6], results[7]


def _flash_backward(p: AttentionInputs, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    unused = (grad.new_empty(2, dtype=torch.uint64), grad.new_empty((), dtype=torch.uint64))
    d_query, d_key, d_value = aten._scaled_dot_product_flash_attention_backward.default(
        grad, p.query, p.key, p.value, out, lse.contiguous(), None, None, p.query.shape[2], p.key.shape[2],
        p.dropout, p.causal, *_draws(_flash_forward, p, unused), scale=p.scale,
    )  # fmt: skip
    return d_query, d_key, d_value, None


def _cudnn_forward(p: AttentionInputs) -> tuple[Any, ...]:
    results = aten._scaled_dot_product_cudnn_attention.default(
        p.query, p.key, p.value, p.bias, True, p.dropout, p.causal, False, scale=p.scale
    )
    return results[0], results[1].reshape(p.query.shape[:3]), results[6], results[7]


def _cudnn_backward(p: AttentionInputs, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    """torch reuses a kernel whatever the strides of ``grad`` and ``out``, so those must follow from the query's."""
    order = [*sorted(range(3), key=p.query.stride, reverse=True), 3]
    grad, out = (x.permute(order).contiguous().movedim([0, 1, 2, 3], order) for x in (grad, out))
    unused = (grad.new_empty((), dtype=torch.int64),) * 2
    d_query, d_key, d_value = aten._scaled_dot_product_cudnn_attention_backward.default(
        grad, p.query, p.key, p.value, out, lse.contiguous().unsqueeze(-1), *_draws(_cudnn_forward, p, unused),
        p.bias, None, None, p.query.shape[2], p.key.shape[2], p.dropout, p.causal, scale=p.scale,
    )  # fmt: skip
    return d_query, d_key, d_value, None


def _aligned_bias(p: AttentionInputs) -> Tensor | None:
    """The memory-efficient kernel wants a bias of full shape whose rows start at multiples of 16 elements."""
    if p.bias is None:
        return None
    keys = p.key.shape[2]
    bias = F.pad(p.bias, (0, -keys % 16))[..., :keys] if keys % 16 else p.bias.contiguous()
    return bias.expand(*p.query.shape[:3], keys)


def _efficient_forward(p: AttentionInputs) -> tuple[Any, ...]:
    if is_rocm():  # Its kernel pads the logsumexp in another way.
        return _plain_forward(p)
    out, lse, *draws = aten._scaled_dot_product_efficient_attention.default(
        p.query, p.key, p.value, _aligned_bias(p), True, p.dropout, p.causal, scale=p.scale
    )
    return out, lse[..., : p.query.shape[2]].contiguous(), *draws


def _efficient_backward(p: AttentionInputs, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    if is_rocm():
        return _plain_backward(p, grad, out, lse)
    unused = (torch.empty((), dtype=torch.int64, device="cpu"),) * 2
    lse = F.pad(lse, (0, -lse.shape[2] % 32), value=float("inf")).contiguous()
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    d_query, d_key, d_value, d_bias = aten._scaled_dot_product_efficient_attention_backward.default(
        grad, p.query, p.key, p.value, _aligned_bias(p), out, lse, *_draws(_efficient_forward, p, unused),
        p.dropout, [True, True, True, p.bias_gradient], p.causal, scale=p.scale,
    )  # fmt: skip
    return d_query, d_key, d_value, d_bias.sum_to_size(p.bias.shape) if p.bias is not None and p.bias_gradient else None


def _query_blocks(p: AttentionInputs) -> Iterator[slice]:
    """Ranges of queries whose scores are small, so that the full matrix never exists."""
    batch, heads, queries, _ = p.query.shape
    if is_traced(p.query):
        yield slice(0, queries)
        return
    limit = _SCORES_AT_ONCE["cuda" if p.query.is_cuda else "cpu"]
    step = max(limit // max(batch * heads * p.key.shape[2], 1), _FEWEST_QUERIES_AT_ONCE)
    for start in range(0, queries, step):
        yield slice(start, min(start + step, queries))


def _rows_of(bias: Tensor, rows: slice) -> Tensor:
    return bias if bias.shape[2] == 1 else bias[:, :, rows]


def _scores(p: AttentionInputs, query: Tensor, key: Tensor, rows: slice) -> Tensor:
    scores = (query[:, :, rows] * p.scale) @ key.mT
    return scores.div_(p.cap).tanh_().mul_(p.cap) if p.cap else scores


def _probabilities(p: AttentionInputs, scores: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """The softmax, written over the scores, and its logsumexp."""
    if p.bias is not None:
        scores += _rows_of(p.bias, rows)
        if is_as_written(p.kernels) and p.bias.dtype == torch.float16:  # Only in fp16 does its lowest number swamp all.
            scores.copy_(scores.half())
    if p.causal:
        later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu_(rows.start + 1)
        scores.masked_fill_(later, float("-inf"))
    peak = scores.amax(-1, keepdim=True)
    if not is_as_written(p.kernels):
        peak.clamp_(min=torch.finfo(scores.dtype).min)
    total = scores.sub_(peak).exp_().sum(-1, keepdim=True).clamp_(min=1.0)
    return scores.div_(total), total.log() + peak


def _dropped(p: AttentionInputs, probabilities: Tensor) -> Tensor:
    if not p.dropout:
        return probabilities
    return scale_kept(probabilities, keep_mask(probabilities, p.dropout), 1 / (1 - p.dropout) if p.dropout < 1 else 0.0)


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(wide(tensor.dtype)).contiguous() for tensor in tensors]


def _plain_forward(p: AttentionInputs) -> tuple[Any, ...]:
    query, key, value = _widened(p.query, p.key, p.value)
    out, lse = empty_output(p.query, p.value), query.new_empty(query.shape[:3])
    for rows in _query_blocks(p):
        probabilities, lse[:, :, rows, None] = _probabilities(p, _scores(p, query, key, rows), rows)
        out[:, :, rows] = _dropped(p, probabilities) @ value
    return out, lse


def _plain_backward(p: AttentionInputs, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    query, key, value, grad = _widened(p.query, p.key, p.value, grad)
    groups = query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    d_query, d_key, d_value = empty_gradient(p.query), torch.zeros_like(key), torch.zeros_like(value)
    d_bias = query.new_zeros(p.bias.shape) if p.bias is not None and p.bias_gradient else None
    for rows in _query_blocks(p):
        scores = _scores(p, query, key, rows)
        slope = 1 - (scores / p.cap).square_() if p.cap else None
        # Under a huge bias, exp(scores - lse) would lose every digit. So the softmax is taken again, and scaled.
        before, own_lse = _probabilities(p, scores, rows)
        after = _dropped(p, before.mul_((own_lse - lse[:, :, rows, None]).clamp_(max=0).exp_()))
        d_value += after.mT @ grad[:, :, rows]
        d_scores = (grad[:, :, rows] @ value.mT).mul_(after)
        d_scores.addcmul_(before, (grad[:, :, rows] * out[:, :, rows]).sum(-1, keepdim=True), value=-1)
        if d_bias is not None:
            _rows_of(d_bias, rows).add_(d_scores.sum_to_size(_rows_of(d_bias, rows).shape))
        if slope is not None:
            d_scores *= slope
        d_query[:, :, rows] = (d_scores @ key).mul_(p.scale)
        d_key.add_(d_scores.mT @ query[:, :, rows], alpha=p.scale)
    if groups > 1:
        d_key, d_value = (d.unflatten(1, (-1, groups)).sum(2) for d in (d_key, d_value))
    return d_query, d_key.to(p.key.dtype), d_value.to(p.value.dtype), d_bias


CPU_FLASH = Backend(_cpu_forward, _cpu_backward)
FLASH = Backend(_flash_forward, _flash_backward)
CUDNN = Backend(_cudnn_forward, _cudnn_backward)
EFFICIENT = Backend(_efficient_forward, _efficient_backward)
PLAIN = Backend(_plain_forward, _plain_backward)
