"""Linear attention on one rank: flash-linear-attention's kernels where they work, and else the chunked form.

What each saves differs, so backward runs forward again, and a plan holds for either.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from autopar.base.compat.operators import autograd_inside_kernel
from autopar.base.compat.tracing import disable_dispatch_modes
from autopar.ops.kernels.scans.chunked import CHUNK, Scan, in_chunks

ScanKernel = Callable[[Scan], tuple[Tensor, Tensor]]

_LEAST_DECAY = -40.0
"""The library subtracts running sums, which must be finite. This leaves 4e-18 of the state."""
_TOLERANCE = 0.03
"""Of a result's norm. Rounding to bf16 makes about a fifth of it."""
_VANISHING = 2.0**-40
_TUNED_POSITIONS = 8192
_KERNELS: dict[tuple[Any, ...], ScanKernel] = {}


def run(scan: Scan) -> tuple[Tensor, Tensor]:
    value = scan.value
    if scan.joins_rows and len(value) > 1:
        out, state = run(Scan(*(x.flatten(0, 1)[None] if isinstance(x, Tensor) else x for x in scan)))  # type: ignore[arg-type]
        return out.reshape(value.shape), state.new_zeros(scan.state_shape)
    if not value.is_cuda or value.dtype.itemsize != 2 or not value.numel():
        return in_chunks(scan)
    options = scan.beta is None, scan.state is None, scan.unit_keys
    kind = value.device, value.dtype, scan.key.shape[2:], value.shape[2:], options
    if kind not in _KERNELS:
        _KERNELS[kind] = checked_kernel(scan)
    return _KERNELS[kind](scan)


def forward(*args: Any) -> tuple[Tensor, ...]:
    return tuple(x.contiguous() for x in run(Scan(*args)))


def backward(grad: Tensor, state_grad: Tensor | None, *args: Any) -> tuple[Tensor | None, ...]:
    with recording(Scan(*args)) as scan:
        return gradients(run(scan), scan.tensors, (grad, state_grad))


@contextmanager
def recording(scan: Scan) -> Iterator[Scan]:
    with autograd_inside_kernel(), torch.enable_grad():
        yield Scan(*(x.detach().requires_grad_() if isinstance(x, Tensor) else x for x in scan))  # type: ignore[arg-type]


def gradients(results: Sequence[Tensor], leaves: Sequence[Tensor | None], grads: Sequence[Tensor | None]) -> Any:
    """Dense, new tensors, and ``None`` for a leaf that is."""
    pairs = [(x, grad) for x, grad in zip(results, grads, strict=True) if grad is not None and x.requires_grad]
    roots, given = [x for x, _ in pairs], [x for x in leaves if x is not None]
    seeds = [x.new_empty(x.shape).copy_(grad) for x, grad in pairs]
    found = iter(torch.autograd.grad(roots, given, seeds, allow_unused=True) if pairs else [None] * len(given))

    def dense(leaf: Tensor, grad: Tensor | None) -> Tensor:
        if grad is None:
            return leaf.new_zeros(leaf.shape)
        is_own = grad.is_contiguous() and grad.untyped_storage().nbytes() == grad.nbytes
        return grad if is_own else grad.clone(memory_format=torch.contiguous_format)

    return tuple(x if x is None else dense(x, next(found)) for x in leaves)


def _delta_rule(scan: Scan) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key = (x.to(scan.value.dtype) for x in scan[:2])
    return chunk_gated_delta_rule(
        query, key, scan.value, beta=scan.beta, use_qk_l2norm_in_kernel=scan.unit_keys,
        disable_recompute=torch.is_grad_enabled(), **_keywords(scan),
    )  # fmt: skip


def _plain_scan(scan: Scan) -> tuple[Tensor, Tensor]:
    from fla.ops.simple_gla import chunk_simple_gla

    query, key = (scan.per_head(x).to(scan.value.dtype) for x in scan[:2])
    return chunk_simple_gla(query, key, scan.value, **_keywords(scan))


def _as_delta_rule(scan: Scan) -> tuple[Tensor, Tensor]:
    """A vanishing ``beta`` erases nothing, and values that are as much larger write the same."""
    value = scan.value.bfloat16() / _VANISHING
    out, state = _delta_rule(scan._replace(value=value, beta=value.new_full(scan.decay.shape, _VANISHING)))
    return out.to(scan.value.dtype), state


def _keywords(scan: Scan) -> dict[str, Any]:
    state, decay = scan.state if scan.state is None else scan.state.float(), scan.decay.float().clamp(min=_LEAST_DECAY)
    return {"g": decay, "scale": scan.scale, "initial_state": state, "output_final_state": True}


def checked_kernel(scan: Scan) -> ScanKernel:
    """The library may be missing, and some of its kernels fail or go wrong with some cards and versions of Triton."""
    for kernel in (_plain_scan, _as_delta_rule) if scan.beta is None else (_delta_rule,):
        try:
            with disable_dispatch_modes():
                if _agrees(kernel, scan):
                    return kernel
            reason = "its results on this device are wrong"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
    logging.getLogger("autopar").warning(
        "Linear attention runs slowly, without flash-linear-attention (%s). Try `pip install -U fla-core`.", reason
    )
    return in_chunks


def _agrees(kernel: ScanKernel, like: Scan) -> bool:
    """The library tunes its kernels on the first sizes that it sees, so those are the caller's."""
    generator = torch.Generator(like.value.device).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=like.value.device, dtype=torch.float32)

    def results(kernel: ScanKernel) -> list[Tensor]:
        with recording(sample) as leaves:
            found = kernel(leaves)
            found += gradients(found, leaves.tensors, (grad, state_grad))
        return [x.detach() for x in found if x is not None]

    length = min(max(like.value.shape[1], 2 * CHUNK), _TUNED_POSITIONS)
    rows = min(len(like.value), _TUNED_POSITIONS // length), length + 7
    query, key = (draw(2, *rows, *like.key.shape[2:]) / like.key.shape[3] ** 0.5).to(like.value.dtype)
    value, grad = draw(2, *rows, *like.value.shape[2:]).to(like.value.dtype)
    state, state_grad = draw(2, rows[0], *like.state_shape[1:])
    decay, beta = -draw(*value.shape[:3]).abs() / 16, draw(*value.shape[:3]).sigmoid().to(value.dtype)
    decay[0, CHUNK + 5] = -torch.inf
    optional = None if like.beta is None else beta, None if like.state is None else state
    sample = Scan(query, key, value, decay, *optional, 0.5, like.unit_keys)
    pairs = zip(results(kernel), results(in_chunks), strict=True)
    return all((x.float() - y.float()).norm() <= _TOLERANCE * y.float().norm() for x, y in pairs)
