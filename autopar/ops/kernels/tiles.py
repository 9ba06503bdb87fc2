"""Between a tensor and its tiles. ``so_far`` is what the earlier tiles made, and ``None`` for the first."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.job.comm.pieces import KnownCut, piece, piece_shape


def take_tile(whole: Tensor, cut: KnownCut, count: int, index: int) -> Tensor:
    """Contiguous, as after any conversion: some kernels take that for granted of a norm's statistics."""
    return piece(whole, cut, count, index).contiguous().view(piece_shape(whole.shape, cut, count, index))


def put_tile(
    tile: Tensor, so_far: Tensor | None, shape: Sequence[int], cut: KnownCut, count: int, index: int
) -> Tensor:
    """The result has the tile's order of dimensions in memory, so a view of it stays one."""
    if so_far is None:
        order = sorted(range(tile.ndim), key=lambda dim: dim if tile.is_contiguous() else -tile.stride()[dim])
        so_far = torch.empty_permuted(shape, order, dtype=tile.dtype, device=tile.device)
    place = piece(so_far, cut, count, index)
    place.copy_(tile.reshape(place.shape))
    return so_far


def add_tile(tile: Tensor, so_far: Tensor | None, dtype: torch.dtype) -> Tensor:
    return tile.to(dtype, copy=True) if so_far is None else so_far.add_(tile).to(dtype)
