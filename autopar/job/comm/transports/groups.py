"""Collectives on flat contiguous buffers, with ranks in mesh order: real ones, and those of the fake backend.

They are called in ``distributed_c10d``, since their names in ``torch.distributed`` start with a meeting.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from autopar.base.compat.distributed import coalescing
from autopar.job.comm.streams import issue

_all_gather = getattr(c10d, "all_gather_single", None) or c10d.all_gather_into_tensor
_reduce_scatter = getattr(c10d, "reduce_scatter_single", None) or c10d.reduce_scatter_tensor


class Group(Protocol):
    count: int
    index: int

    def all_gather(self, buffers: Sequence[Tensor], owns: Sequence[Tensor]) -> None:
        """Fill one row per rank in each buffer. What this rank adds may be its row already."""

    def reduce_scatter(self, buffers: Sequence[Tensor]) -> list[Tensor]: ...

    def all_reduce(self, *xs: Tensor) -> None: ...

    def fill_in(self, x: Tensor) -> None:
        """Give all ranks each element that one of them has, and that is zero on the others."""

    def all_to_all(self, x: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor: ...

    def broadcast(self, x: Tensor, source: int) -> None: ...


class RealGroup:
    """A process group of the global ``ranks``. The group numbers them its own way, which a mesh need not follow."""

    def __init__(self, group: dist.ProcessGroup, ranks: Sequence[int]) -> None:
        self.count, self.index = len(ranks), ranks.index(dist.get_rank())
        self._group, self._ranks = group, ranks
        self._numbers = [dist.get_group_rank(group, rank) for rank in ranks]
        self._order = sorted(range(self.count), key=self._numbers.__getitem__)
        self._in_order = self._numbers == self._order == list(range(self.count))

    def all_gather(self, buffers: Sequence[Tensor], owns: Sequence[Tensor]) -> None:
        owns = owns if self._in_order else [own.clone() for own in owns]
        pairs = [(as_bytes(rows), as_bytes(own)) for rows, own in zip(buffers, owns, strict=True) if rows.numel()]
        issue(self._together, _all_gather, pairs)
        if not self._in_order:
            for rows in buffers:
                rows.copy_(torch.stack([rows[number] for number in self._numbers]))

    def reduce_scatter(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        dtype = buffers[0].dtype
        summands = buffers if self._in_order else [torch.stack([rows[i] for i in self._order]) for rows in buffers]
        summands = [rows.int() for rows in summands] if dtype == torch.int16 else summands
        totals = [rows.new_empty(rows.shape[1]) for rows in summands]
        pairs = [(_real(total), _real(rows)) for total, rows in zip(totals, summands, strict=True) if total.numel()]
        issue(self._together, _reduce_scatter, pairs)
        return [total.to(dtype) for total in totals]

    def _together(self, collective: Callable[..., Any], calls: Sequence[tuple[Tensor, ...]]) -> None:
        with coalescing(self._group) if len(calls) > 1 else nullcontext():
            for tensors in calls:
                collective(*tensors, group=self._group)

    def all_reduce(self, *xs: Tensor) -> None:
        totals = [x.int() if x.dtype == torch.int16 else x for x in xs]  # No backend adds int16.
        issue(self._together, c10d.all_reduce, [(_real(total),) for total in totals if total.numel()])
        for x, total in zip(xs, totals, strict=True):
            if total is not x:
                x.copy_(total)

    def fill_in(self, x: Tensor) -> None:
        self.all_reduce(as_bytes(x))

    def all_to_all(self, x: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        received = x.new_empty(sum(receive_counts))
        receiving, sending = ([counts[i] * x.itemsize for i in self._order] for counts in (receive_counts, send_counts))
        if not self._in_order:
            x = _reorder(x, send_counts, self._order)
        issue(c10d.all_to_all_single, as_bytes(received), as_bytes(x), receiving, sending, group=self._group)
        if not self._in_order:
            received = _reorder(received, [receive_counts[index] for index in self._order], self._numbers)
        return received

    def broadcast(self, x: Tensor, source: int) -> None:
        if x.numel():
            issue(c10d.broadcast, as_bytes(x), self._ranks[source], group=self._group)


class MirrorGroup:
    """Behaves as if every rank held what this one holds."""

    def __init__(self, count: int, index: int) -> None:
        self.count, self.index = count, index

    def all_gather(self, buffers: Sequence[Tensor], owns: Sequence[Tensor]) -> None:
        pairs = []
        for rows, own in zip(buffers, owns, strict=True):
            is_in_place = own.data_ptr() == rows[self.index].data_ptr()
            others = (rows[: self.index], rows[self.index + 1 :]) if is_in_place else (rows,)
            pairs += [_in_words(target, own) for target in others if target.numel()]
        issue(_copy_each, pairs)

    def reduce_scatter(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        pairs = [(rows.new_empty(rows.shape[1]), rows[self.index]) for rows in buffers]
        issue(_multiply_each, pairs, True if buffers[0].dtype == torch.bool else self.count)
        return [total for total, _ in pairs]

    def all_reduce(self, *xs: Tensor) -> None:
        issue(_multiply_each, [(x, x) for x in xs if x.dtype != torch.bool], self.count)

    def fill_in(self, x: Tensor) -> None:
        pass

    def all_to_all(self, x: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        own = x.split(list(send_counts))[self.index]
        if all(count == len(own) for count in receive_counts):
            received = x.new_empty((self.count, len(own)))
            issue(Tensor.copy_, received, own)
            return received.view(-1)
        received = x.new_empty(sum(receive_counts))
        received[: len(x)], received[len(x) :] = x[: len(received)], 0
        return received

    def broadcast(self, x: Tensor, source: int) -> None:
        pass


def as_bytes(x: Tensor) -> Tensor:
    """Moved as bytes, dtypes that a backend does not know can travel too."""
    if not x.numel():
        return x.new_empty(0, dtype=torch.uint8)
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _copy_each(pairs: Sequence[Sequence[Tensor]]) -> None:
    for target, source in pairs:
        target.copy_(source)


def _multiply_each(pairs: Sequence[Sequence[Tensor]], factor: int) -> None:
    for target, source in pairs:
        torch.mul(source, factor, out=target)


def _in_words(*tensors: Tensor) -> Sequence[Tensor]:
    """A copy that repeats its source goes element by element, so wide elements are much faster."""
    counts = [count * x.itemsize for x in tensors for count in (x.shape[-1], x.storage_offset())]
    is_aligned = all(count % 16 == 0 for count in counts) and all(x.stride(-1) == 1 for x in tensors)
    return [x.view(torch.complex128) for x in tensors] if is_aligned else tensors


def _real(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).view(-1)


def _reorder(x: Tensor, counts: Sequence[int], order: Sequence[int]) -> Tensor:
    runs = x.split(list(counts))
    return torch.cat([runs[index] for index in order])
