"""Attention with a causal flag or a mask of numbers, by the kernel that torch would pick."""

from __future__ import annotations

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from autopar.base.compat.operators import attention_backend
from autopar.ops.kernels.attention import backends
from autopar.ops.kernels.attention.backends import AS_WRITTEN, EXACT_WHEN_BLIND, AttentionInputs, Backend, Gradients
from autopar.ops.kernels.library import may_read

_SWITCHES = {
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
}
ONLY_PLAIN = 1 << SDPBackend.MATH.value
_CUDA_BACKENDS = {
    SDPBackend.FLASH_ATTENTION.value: backends.FLASH,
    SDPBackend.CUDNN_ATTENTION.value: backends.CUDNN,
    SDPBackend.EFFICIENT_ATTENTION.value: backends.EFFICIENT,
}
_CUDNN_HIDDEN = -65504.0
"""What torch gives cuDNN for a hidden key. It decides the output of a query that sees no key at all."""
_DEEPEST_BIAS = -256.0
"""Fused kernels take probabilities from the logsumexp, which loses its digits if a query's every bias is below this."""


def enabled_kernels() -> int:
    """The present value for ``AttentionInputs.kernels``."""
    return sum(1 << kernel.value for kernel, is_enabled in _SWITCHES.items() if is_enabled())


def _dense_rows(x: Tensor) -> Tensor:
    """Fused kernels need unit stride along the width, and on CUDA a width and strides that are multiples of 8."""
    if not x.is_cuda:
        return x if x.stride(-1) == 1 else x.contiguous()
    if x.shape[-1] % 8:
        return F.pad(x, (0, -x.shape[-1] % 8)).contiguous()
    *outer, inner = x.stride()
    is_dense = inner == 1 and all(stride and stride % 8 == 0 for stride in outer) and x.storage_offset() % 8 == 0
    return x if is_dense else x.clone(memory_format=torch.contiguous_format)


def _bias(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """A mask with more digits than the query keeps them: rounded, ALiBi's distances would be far off."""
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), float("-inf"))
    dtype = query.dtype if mask.dtype == query.dtype else torch.promote_types(query.dtype, torch.float32)
    return mask.to(dtype).expand(-1, -1, -1, key.shape[2]).contiguous()


def _allowed_kernels(p: AttentionInputs) -> int:
    if p.kernels < EXACT_WHEN_BLIND:
        return p.kernels
    bias = p.bias if p.bias is not None and p.bias.is_floating_point() and p.bias.numel() else None
    may_be_blind = bias is not None and (not may_read(bias) or bias.amax(-1).min() < _DEEPEST_BIAS)
    return ONLY_PLAIN | p.kernels & AS_WRITTEN if may_be_blind else p.kernels & ~AS_WRITTEN


def _pick(p: AttentionInputs) -> Backend:
    if p.cap or p.kernels & ~AS_WRITTEN == ONLY_PLAIN:
        return backends.PLAIN
    is_current = p.kernels < 0 or p.kernels == enabled_kernels()
    with nullcontext() if is_current else sdpa_kernel([each for each in _SWITCHES if p.kernels >> each.value & 1]):
        try:
            return _torchs_choice(p)
        except RuntimeError:  # The user has switched off every kernel that fits.
            return backends.PLAIN


def _torchs_choice(p: AttentionInputs) -> Backend:
    grouped = p.query.shape[1] != p.key.shape[1]
    if not p.query.is_cuda:
        choice = attention_backend(p.query, p.key, p.value, p.bias, p.dropout, p.causal, enable_gqa=grouped)
        return backends.CPU_FLASH if choice == SDPBackend.FLASH_ATTENTION.value else backends.PLAIN
    with torch.enable_grad():  # Some kernels have a forward for sizes that their backward cannot take.
        query = p.query.detach().requires_grad_()
        bias = None if p.bias is None else p.bias.detach().requires_grad_(p.bias_gradient)
        choice = attention_backend(query, p.key, p.value, bias, p.dropout, p.causal, enable_gqa=grouped)
    backend = _CUDA_BACKENDS.get(choice, backends.PLAIN)
    return backends.EFFICIENT if p.bias_gradient and backend is backends.CUDNN else backend


def _prepare(given: AttentionInputs) -> tuple[Backend, AttentionInputs]:
    bias = _bias(given.bias, given.query, given.key)
    # CUDA's kernels want one dtype for the bias and the rest.
    dtype = bias.dtype if bias is not None and bias.is_cuda else given.query.dtype
    query, key, value = (_dense_rows(x.to(dtype)) for x in given[:3])
    p = given._replace(query=query, key=key, value=value, bias=bias, kernels=_allowed_kernels(given))
    backend = _pick(p)
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and backend in (backends.PLAIN, backends.EFFICIENT):
        p = p._replace(key=p.key.repeat_interleave(groups, 1), value=p.value.repeat_interleave(groups, 1))
        backend = _pick(p)
    if backend is backends.CUDNN and bias is not None and given.bias is not None and given.bias.dtype == torch.bool:
        bias.clamp_(min=_CUDNN_HIDDEN)
    return backend, p


def _like(gradient: Tensor, x: Tensor) -> Tensor:
    """Undo the padding of the width and the repetition of heads."""
    if gradient.shape[1] != x.shape[1]:
        gradient = gradient.unflatten(1, (x.shape[1], -1)).sum(2)
    return _trimmed(gradient, x)


def _trimmed(x: Tensor, like: Tensor) -> Tensor:
    return (x if x.shape[-1] == like.shape[-1] else x[..., : like.shape[-1]].contiguous()).to(like.dtype)


def forward(p: AttentionInputs) -> tuple[Tensor, Tensor]:
    """The problem's bias may also be a Boolean mask."""
    backend, prepared = _prepare(p)
    out, lse = backend.forward(prepared)[:2]
    return _trimmed(out, p.value), lse


def backward(p: AttentionInputs, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    backend, prepared = _prepare(p)
    grad, out = (_dense_rows(x.to(prepared.query.dtype)) for x in (grad, out))
    d_query, d_key, d_value, d_bias = backend.backward(prepared, grad, out, lse)
    if d_bias is not None and p.bias is not None:
        d_bias = d_bias.sum_to_size(p.bias.shape).to(p.bias.dtype).contiguous()
    return _like(d_query, p.query), _like(d_key, p.key), _like(d_value, p.value), d_bias
