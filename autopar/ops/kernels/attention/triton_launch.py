"""Launching the kernels of ``triton_blocks``. Importing this module needs Triton."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from autopar.ops.kernels.attention import triton_blocks as kernels
from autopar.ops.kernels.attention.backends import AttentionInputs, Gradients, empty_gradient, empty_output
from autopar.ops.kernels.attention.patterns import Pattern

_FEWEST_PROGRAMS = 1024
"""With fewer blocks of keys, each query head gets programs of its own, to keep the device busy."""


class Tiling(NamedTuple):
    BLOCK: int
    STEP: int
    num_warps: int
    num_stages: int


TILINGS = {
    64: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3)),
    256: (Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 2), Tiling(64, 64, 8, 2)),
}
"""By the heads' width: for forward, the queries' gradient and the keys' gradients. Tuned on an H200."""


_SMALLER = (Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(32, 16, 4, 1), Tiling(16, 16, 4, 1))


@cache
def _tilings(device: torch.device, number: int, room: int, *variant: Any) -> list[Tiling]:
    """Largest first. Launches remove those for which the device turns out to have too little shared memory."""
    tuned, properties = TILINGS[room][number], torch.cuda.get_device_properties(device)
    is_large = properties.shared_memory_per_block_optin > 200_000  # type: ignore[attr-defined]
    return [tuned, *_SMALLER] if is_large else list(_SMALLER[room == 256 :])


def _room(width: int) -> int:
    return max(1 << (width - 1).bit_length(), 16)


def _strides(*tensors: Tensor) -> list[int]:
    return [stride for x in tensors for stride in x.stride()[:3]]


def _unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _seed(p: AttentionInputs) -> Tensor | None:
    return torch.randint(2**62, (1,), device=p.query.device) if p.dropout else None


def _launch(number: int, p: AttentionInputs, pattern: Pattern, parts: int, *own: Any) -> None:
    room = max(_room(p.query.shape[3]), _room(p.value.shape[3]), 64)
    tilings = _tilings(p.query.device, number, room, bool(p.cap), pattern.key_groups is None, bool(p.dropout))
    while True:
        try:
            return _launch_with(tilings[0], number, p, pattern, parts, *own)
        except OutOfResources:
            if len(tilings) == 1:
                raise
            del tilings[0]


def _launch_with(
    tiling: Tiling, number: int, p: AttentionInputs, pattern: Pattern, parts: int, seed: Any, *own: Any
) -> None:
    (batch, heads, queries, width), (keys, value_width) = p.query.shape, p.value.shape[2:]
    low, high = -queries if pattern.low is None else pattern.low, keys if pattern.high is None else pattern.high
    length = keys if number == 2 else queries
    spans = p.query.new_empty((batch, -(-length // tiling.BLOCK), 4), dtype=torch.int32)
    has_groups = pattern.key_groups is not None
    groups = [spans if x is None else _unit_stride(x) for x in (pattern.query_groups, pattern.key_groups)]
    rows = [x.stride(0) * (len(x) > 1) for x in groups]
    sides = (*groups, queries, keys, low, high, *rows)
    turned = (*groups[::-1], keys, queries, -high, -low, *rows[::-1])
    kernels.find_spans[spans.shape[1], batch](spans, *(turned if number == 2 else sides), has_groups, *tiling[:2])
    tensors = [_unit_stride(x) for x in p[:3]]
    (kernels.forward, kernels.query_gradient, kernels.key_gradients)[number][spans.shape[1], parts, batch](
        *own, *tensors, *_strides(*tensors), spans, *sides, heads, heads // p.key.shape[1], float(p.scale),
        float(p.cap), spans if seed is None else seed, float(p.dropout), seed is not None, has_groups, bool(p.cap),
        width, _room(width), value_width, _room(value_width), **tiling._asdict(),
    )  # fmt: skip


def forward(p: AttentionInputs, pattern: Pattern) -> tuple[Tensor, Tensor]:
    out = _unit_stride(empty_output(p.query, p.value))
    lse = out.new_empty(out.shape[:3], dtype=torch.float32)
    _launch(0, p, pattern, out.shape[1], _seed(p), out, lse, *_strides(out))
    return out, lse


def backward(p: AttentionInputs, pattern: Pattern, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    grad, out, lse, d_query = _unit_stride(grad), _unit_stride(out), lse.contiguous(), empty_gradient(p.query)
    deltas, heads, (batch, key_heads, keys, _) = torch.empty_like(lse), p.query.shape[1], p.key.shape
    seed = _seed(p)
    _launch(1, p, pattern, heads, seed, d_query, lse, deltas, out, grad, *_strides(d_query, out, grad))
    parts = key_heads if batch * key_heads * keys >= 64 * _FEWEST_PROGRAMS else heads
    sums = [x.new_empty((batch, keys, parts, x.shape[3])).transpose(1, 2) for x in (p.key, p.value)]
    _launch(2, p, pattern, parts, seed, *sums, lse, deltas, grad, *_strides(*sums, grad))
    if parts > key_heads:
        sums = [x.transpose(1, 2).unflatten(2, (key_heads, -1)).sum(3).transpose(1, 2) for x in sums]
    return d_query, sums[0], sums[1], None
