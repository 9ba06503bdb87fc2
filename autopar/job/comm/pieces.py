"""Views of the pieces that a cut makes of a local tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

import torch
from torch import Tensor

from autopar.base.compat.distributed import views_like
from autopar.base.compat.tensors import copy_each_
from autopar.ir.layout.sizes import piece_length, piece_start

KnownCut: TypeAlias = tuple[int, int, int, int]
"""(dim, outer, size, inner), as in ``layout.convert.Cut``, with every size known."""


def piece(whole: Tensor, cut: KnownCut, count: int, index: int) -> Tensor:
    """A view of piece ``index`` of ``count``. An outer factor other than 1 gets a dimension of its own."""
    dim, outer, size, inner = cut
    if outer != 1:
        whole, dim = whole.unflatten(dim, (outer, size * inner)), dim + 1
    return whole.narrow(dim, piece_start(size, count, index) * inner, piece_length(size, count, index) * inner)


def all_pieces(whole: Tensor, cut: KnownCut, count: int) -> Sequence[Tensor]:
    """Each ``piece``, in one call."""
    dim, outer, size, inner = cut
    if outer != 1:
        whole, dim = whole.unflatten(dim, (outer, size * inner)), dim + 1
    return whole.split_with_sizes(_lengths(size, inner, count), dim)


@lru_cache(maxsize=1024)
def _lengths(size: int, inner: int, count: int) -> tuple[int, ...]:
    return tuple(piece_length(size, count, index) * inner for index in range(count))


def shaped_like(x: Tensor, other: Tensor) -> Tensor:
    """``x``, with an outer factor set apart if ``other`` has."""
    return x if x.ndim == other.ndim else x.view(other.shape)


def piece_shape(shape: Sequence[int], cut: KnownCut, count: int, index: int) -> tuple[int, ...]:
    dim, outer, size, inner = cut
    return (*shape[:dim], outer * _lengths(size, inner, count)[index], *shape[dim + 1 :])


def whole_shape(shape: Sequence[int], cut: KnownCut) -> tuple[int, ...]:
    dim, outer, size, inner = cut
    return (*shape[:dim], outer * size * inner, *shape[dim + 1 :])


def crossing(whole: Tensor, cut: KnownCut, other: KnownCut, count: int, index: int) -> Tensor:
    """``piece``, with the outer factor of ``other`` set apart too: both ends of an all-to-all see the same shape."""
    view = piece(whole, cut, count, index)
    dim, outer = other[0] + (cut[0] < other[0] and cut[1] != 1), other[1]
    return view if outer == 1 else view.unflatten(dim, (outer, view.shape[dim] // max(outer, 1)))


def is_outermost(shape: Sequence[int], cut: KnownCut) -> bool:
    """Whether each piece of a contiguous tensor is one run of memory."""
    return cut[1] == 1 and all(size == 1 for size in shape[: cut[0]])


def is_dense(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether the memory of ``x`` holds its values in order, in this dtype."""
    return x.dtype == dtype and x.is_contiguous() and not x.is_conj() and not x.is_neg()


def fresh_copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype).copy_(x)


def slots(buffer: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views of a flat buffer, shaped like the given tensors."""
    views = list(views_like(buffer, like))
    return views if all(map(Tensor.numel, like)) else [view.view(x.shape) for view, x in zip(views, like, strict=True)]


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    elif targets:
        copy_each_(list(targets), list(sources))


def batches(tensors: Sequence[Tensor], limit: int) -> list[list[Tensor]]:
    """Views that cover the tensors, in groups of at most ``limit`` elements. Equal shapes give equal groups."""
    sizes = list(map(Tensor.numel, tensors))
    if sizes and all(sizes) and sum(sizes) <= limit:
        return [list(tensors)]
    groups: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        for block in _blocks(tensor, limit):
            if block.numel() > room:
                groups.append([])
                room = limit
            groups[-1].append(block)
            room -= block.numel()
    return groups


def _blocks(x: Tensor, limit: int) -> Iterator[Tensor]:
    elements = x.numel()
    if 0 < elements <= limit:
        yield x
    elif elements and (rows := limit // (elements // x.shape[0])):
        yield from x.split(rows)
    elif elements:
        for row in x.unbind():
            yield from _blocks(row, limit)
