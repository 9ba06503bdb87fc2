"""Attention on one rank: the settings of a call, and the kernel that they lead to."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.attention import SDPBackend

from autopar.ops.kernels.attention import dense, tiles
from autopar.ops.kernels.attention.backends import AttentionInputs, Gradients
from autopar.ops.kernels.attention.patterns import BLIND_LSE, Pattern
from autopar.ops.kernels.library import may_read, triton_kernels


class AttentionSettings(NamedTuple):
    """The operators' arguments after their tensors: those of ``AttentionInputs``, then those of a ``Pattern``.

    Rules and passes hold descriptions of tensors in it. A call with a mask has no pattern, and is not causal.
    """

    mask: Any
    dropout: float
    causal: bool
    scale: float
    mask_gradient: bool
    kernels: int = -1
    cap: float = 0.0
    low: int | None = None
    high: int | None = None
    query_groups: Any = None
    key_groups: Any = None
    hidden: float | None = None
    joins_rows: bool = False
    """The rows are packed: each goes on in the next, and groups tell where tokens belong."""

    @property
    def arguments(self) -> tuple[Any, ...]:
        """As a graph has them. Saved plans know a graph by its arguments, so the last is there only if it is set."""
        return self[: None if self.joins_rows else -1]

    @property
    def pattern(self) -> Pattern:
        return Pattern(self.low, 0 if self.causal else self.high, self.query_groups, self.key_groups, self.hidden)

    def problem(self, query: Tensor, key: Tensor, value: Tensor) -> AttentionInputs:
        return AttentionInputs(query, key, value, *self[:7])


def _triton(p: AttentionInputs, pattern: Pattern, may_drop: bool = False) -> Any:
    """The module that launches our own CUDA kernels, if they can run the problem and torch's cannot."""
    if p.dropout and not (may_drop and p.dropout < 1):
        return None
    widest, may_fuse = max(p.query.shape[3], p.value.shape[3]), p.kernels >> SDPBackend.FLASH_ATTENTION.value & 1
    fits = p.bias is None and p.query.dtype.itemsize == 2 and widest <= 256 and len(p.query) < 2**16
    is_needed = (p.cap or not pattern.is_plain) and (pattern.hidden is None or may_read(p.query))
    if not (fits and may_fuse and is_needed and triton_kernels(p.query)):
        return None
    from autopar.ops.kernels.attention import triton_launch

    return triton_launch


def _is_averaged(pattern: Pattern, lse: Tensor) -> bool:
    """Whether a finite mask hides every key from some query, which only the tiles reproduce."""
    return pattern.hidden is not None and bool((lse <= max(pattern.hidden, BLIND_LSE) / 2).any())


def forward(p: AttentionInputs, pattern: Pattern, is_joined: bool = False) -> tuple[Tensor, Tensor]:
    if kernels := _triton(p, pattern, is_joined):
        out, lse = kernels.forward(p, pattern)
        if not _is_averaged(pattern, lse):
            return out, lse
    if pattern.is_plain:
        return dense.forward(p._replace(causal=pattern.high == 0))
    return tiles.forward(p, pattern)


def backward(
    p: AttentionInputs, pattern: Pattern, grad: Tensor, out: Tensor, lse: Tensor, is_joined: bool = False
) -> Gradients:
    if (kernels := _triton(p, pattern, is_joined)) and not _is_averaged(pattern, lse):
        return kernels.backward(p, pattern, grad, out, lse)
    if pattern.is_plain:
        return dense.backward(p._replace(causal=pattern.high == 0), grad, out, lse)
    return tiles.backward(p, pattern, grad, out, lse)
