"""Collectives that pack a list of tensors into one call of ``torch.distributed``, for GPUs.

A packed buffer has a row per rank. Each tensor takes the same columns in all rows, as many as its first piece has
elements, so short pieces are padded. A lone tensor whose pieces already lie that way is not packed, and neither is a
large one among others: it travels in a collective of its own, within the same launch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from autopar.ir.layout.sizes import piece_length
from autopar.job.comm.pieces import (
    KnownCut,
    copy_each,
    crossing,
    fresh_copy,
    is_dense,
    is_outermost,
    piece_shape,
    slots,
    whole_shape,
)
from autopar.job.comm.transports.channel import Channel
from autopar.job.comm.transports.groups import Group

T = TypeVar("T")
ALONE_BYTES = 2 << 20
"""From this size on, copying a tensor in and out of a buffer costs more than a collective within a launch."""


class PackedChannel(Channel):
    def __init__(self, group: Group) -> None:
        self.count, self.index, self._group = group.count, group.index, group

    def all_gather(self, xs: list[Tensor], joins: Sequence[KnownCut], wire: torch.dtype) -> list[Tensor]:
        shapes = [whole_shape(x.shape, cut) for x, cut in zip(xs, joins, strict=True)]
        packs, widths = self._packs(shapes, joins, wire), self._widths(shapes, joins)
        buffers = [xs[0].new_empty((self.count, sum(_of(widths, pack))), dtype=wire) for pack in packs]
        owns, cells, sources = [], [], []
        for pack, rows in zip(packs, buffers, strict=True):
            members = _of(xs, pack)
            is_ready = len(pack) == 1 and is_dense(members[0], wire) and members[0].numel() == rows.shape[1]
            owns.append(members[0].view(-1) if is_ready else rows[self.index])
            if not is_ready:
                if sum(x.numel() for x in members) < rows.shape[1]:
                    owns[-1].zero_()
                cells += _cells(owns[-1], _of(widths, pack), [x.shape for x in members])
                sources += members
        _copy(cells, sources)
        del sources, members, xs[:]
        self._group.all_gather(buffers, owns)
        results: dict[int, Tensor] = {}
        for pack, rows in zip(packs, buffers, strict=True):
            if len(pack) == 1 and is_outermost(shape := shapes[pack[0]], joins[pack[0]]):
                results[pack[0]] = rows.view(-1)[: math.prod(shape)].view(shape)
                continue
            for number, columns in zip(pack, rows.split(_of(widths, pack), dim=1), strict=True):
                results[number] = rows.new_empty(shapes[number])
                for target, source in self._pairs(results[number], joins[number], columns):
                    target.copy_(source)
        return [results[number] for number in range(len(shapes))]

    def reduce_scatter(
        self, xs: list[Tensor], parts: Sequence[KnownCut], wire: torch.dtype, dtype: torch.dtype
    ) -> list[Tensor]:
        wholes, scale = [x.shape for x in xs], self._scale(xs, wire)
        packs, widths = self._packs(wholes, parts, wire), self._widths(wholes, parts)
        shapes = [piece_shape(shape, cut, self.count, self.index) for shape, cut in zip(wholes, parts, strict=True)]
        buffers = [
            xs[pack[0]].view(self.count, widths[pack[0]])
            if scale == 1 and self._lies_in_rows(_of(xs, pack), _of(parts, pack), wire)
            else self._pack(_of(xs, pack), _of(parts, pack), _of(widths, pack), wire, scale)
            for pack in packs
        ]
        xs.clear()
        totals = self._group.reduce_scatter(buffers)
        del buffers
        results: dict[int, Tensor] = {}
        for pack in packs:
            sums = _unpack(totals.pop(0), _of(widths, pack), _of(shapes, pack), dtype, scale)
            results.update(zip(pack, sums, strict=True))
        return [results[number] for number in range(len(shapes))]

    def all_reduce(
        self, xs: list[Tensor], owned: Sequence[bool], wire: torch.dtype, dtype: torch.dtype
    ) -> list[Tensor]:
        widths, shapes, scale = [x.numel() for x in xs], [x.shape for x in xs], self._scale(xs, wire)
        # Strides and ownership may differ among ranks, so only sizes decide what travels together.
        small = [number for number, width in enumerate(widths) if width * wire.itemsize < ALONE_BYTES]
        packs = [small] * bool(small) + [[number] for number in sorted({*range(len(xs))} - {*small})]
        reusable = [x if mine and is_dense(x, dtype) else None for x, mine in zip(xs, owned, strict=True)]
        totals = []
        for pack in packs:
            if len(pack) == scale == 1 and owned[pack[0]] and is_dense(xs[pack[0]], wire):
                totals.append(xs[pack[0]].view(-1))
            else:
                totals.append(xs[0].new_empty(sum(_of(widths, pack)), dtype=wire))
                _copy(slots(totals[-1], _of(xs, pack)), _of(xs, pack), scale)
        xs.clear()
        self._group.all_reduce(*totals)
        results: dict[int, Tensor] = {}
        for pack in packs:
            sums = _unpack(totals.pop(0), _of(widths, pack), _of(shapes, pack), dtype, scale, _of(reusable, pack))
            results.update(zip(pack, sums, strict=True))
        return [results[number] for number in range(len(shapes))]

    def all_to_all(
        self, xs: list[Tensor], joins: Sequence[KnownCut], parts: Sequence[KnownCut], wire: torch.dtype
    ) -> list[Tensor]:
        shapes = [
            whole_shape(piece_shape(x.shape, part, self.count, self.index), join)
            for x, join, part in zip(xs, joins, parts, strict=True)
        ]
        send_counts = self._counts([x.shape for x in xs], parts)
        if len(xs) == 1 and is_dense(xs[0], wire) and is_outermost(xs[0].shape, parts[0]):
            sent = xs[0].view(-1)
        else:
            sent = xs[0].new_empty(sum(send_counts), dtype=wire)
            sources = self._by_rank(xs, parts, joins)
            _copy(slots(sent, sources), sources)
            del sources
        xs.clear()
        received = self._group.all_to_all(sent, send_counts, self._counts(shapes, joins))
        del sent
        if len(shapes) == 1 and is_outermost(shapes[0], joins[0]):
            return [received.view(shapes[0])]
        results = [received.new_empty(shape) for shape in shapes]
        targets = self._by_rank(results, joins, parts)
        _copy(targets, slots(received, targets))
        return results

    def exchange_rows(self, x: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        width = math.prod(x.shape[1:])
        sent = x if is_dense(x, x.dtype) else fresh_copy(x, x.dtype)
        received = self._group.all_to_all(
            sent.view(-1), [rows * width for rows in send_counts], [rows * width for rows in receive_counts]
        )
        return received.view(sum(receive_counts), *x.shape[1:])

    def gather_rows(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        result = x.new_zeros((sum(counts), *x.shape[1:]))
        own = result.narrow(0, sum(counts[: self.index]), len(x)).copy_(x)
        if len(set(counts)) == 1:
            self._group.all_gather([result.view(self.count, x.numel())], [own.view(-1)])
        else:  # A gather would pad every rank's rows to the most that any has.
            self._group.fill_in(result.view(-1))
        return result

    def broadcast(self, x: Tensor, source: int = 0) -> None:
        buffer = x if is_dense(x, x.dtype) else fresh_copy(x, x.dtype)
        self._group.broadcast(buffer.view(-1), source)
        if buffer is not x and self.index != source:
            x.copy_(buffer)

    def _packs(self, shapes: Sequence[Sequence[int]], cuts: Sequence[KnownCut], wire: torch.dtype) -> list[list[int]]:
        """The tensors that share each buffer. All ranks find the same."""
        packs: list[list[int]] = [[]]
        for number, (shape, cut) in enumerate(zip(shapes, cuts, strict=True)):
            if math.prod(shape) * wire.itemsize >= ALONE_BYTES and is_outermost(shape, cut):
                packs.append([number])
            else:
                packs[0].append(number)
        return [pack for pack in packs if pack]

    def _scale(self, xs: Sequence[Tensor], wire: torch.dtype) -> int:
        """Summands are already divided by the number of ranks. Undoing half of that, in the exponent, before they
        are narrowed to fp16 leaves equal room against their underflow and their sum's overflow."""
        narrowed = wire == torch.float16 and any(x.dtype != wire for x in xs)
        return 1 << (self.count.bit_length() - 1) // 2 if narrowed else 1

    def _widths(self, shapes: Sequence[Sequence[int]], cuts: Sequence[KnownCut], rank: int = 0) -> list[int]:
        return [math.prod(piece_shape(s, cut, self.count, rank)) for s, cut in zip(shapes, cuts, strict=True)]

    def _counts(self, shapes: Sequence[Sequence[int]], cuts: Sequence[KnownCut]) -> list[int]:
        return [sum(self._widths(shapes, cuts, rank)) for rank in range(self.count)]

    def _lies_in_rows(self, xs: Sequence[Tensor], cuts: Sequence[KnownCut], wire: torch.dtype) -> bool:
        x, cut = xs[0], cuts[0]
        return len(xs) == 1 and is_dense(x, wire) and is_outermost(x.shape, cut) and cut[2] % self.count == 0

    def _pack(
        self, xs: Sequence[Tensor], cuts: Sequence[KnownCut], widths: list[int], wire: torch.dtype, scale: int
    ) -> Tensor:
        rows = xs[0].new_empty((self.count, sum(widths)), dtype=wire)
        for x, cut, columns in zip(xs, cuts, rows.split(widths, dim=1), strict=True):
            if cut[2] % self.count and cut[2]:
                columns[cut[2] // piece_length(cut[2], self.count, 0) :].zero_()
            for source, target in self._pairs(x, cut, columns):
                _copy([target], [source], scale)
        return rows

    def _pairs(self, whole: Tensor, cut: KnownCut, columns: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of a tensor and of its columns: one pair for all full pieces, and one for a short piece."""
        if not whole.numel():
            return
        dim, outer, size, inner = cut
        length = piece_length(size, self.count, 0)
        full, short = divmod(size, length)
        opened = whole.unflatten(dim, (outer, size * inner))
        stack = opened.narrow(dim + 1, 0, full * length * inner).unflatten(dim + 1, (full, length * inner))
        stack = stack.movedim(dim + 1, 0)
        yield stack, columns[:full].view(stack.shape)
        if short:
            last = opened.narrow(dim + 1, full * length * inner, short * inner)
            yield last, columns[full, : last.numel()].view(last.shape)

    def _by_rank(self, xs: Sequence[Tensor], cuts: Sequence[KnownCut], others: Sequence[KnownCut]) -> list[Tensor]:
        """Views of all pieces, in the order in which they travel."""
        if len(xs) == 1 and xs[0].numel() and cuts[0][2] % self.count == 0:
            dim, outer, size, inner = cuts[0]
            return [xs[0].unflatten(dim, (outer, self.count, size // self.count * inner)).movedim(dim + 1, 0)]
        triples = list(zip(xs, cuts, others, strict=True))
        return [crossing(x, cut, other, self.count, rank) for rank in range(self.count) for x, cut, other in triples]


def _of(items: Sequence[T], numbers: Sequence[int]) -> list[T]:
    return [items[number] for number in numbers]


def _cells(row: Tensor, widths: list[int], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Each tensor's part of a row, without its padding."""
    return [cell[: math.prod(shape)].view(shape) for cell, shape in zip(row.split(widths), shapes, strict=True)]


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor], scale: int = 1) -> None:
    if scale != 1:
        for target, source in zip(targets, sources, strict=True):
            torch.mul(source, scale, out=target)
    else:
        copy_each(targets, sources)


def _unpack(
    total: Tensor,
    widths: list[int],
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    scale: int,
    reusable: Sequence[Tensor | None] = (),
) -> list[Tensor]:
    """Sums that each have their own memory, so that keeping one does not keep the whole bucket."""
    if len(shapes) == 1 and total.dtype == dtype and total.numel() == math.prod(shapes[0]):
        results = [total.view(shapes[0])]
    else:
        results = [
            total.new_empty(shape, dtype=dtype) if x is None else x
            for shape, x in zip(shapes, reusable or [None] * len(shapes), strict=True)
        ]
        _copy(results, _cells(total, widths, shapes))
    return results if scale == 1 else [result.div_(scale) for result in results]
