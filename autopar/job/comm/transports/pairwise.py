"""Collectives made of exchanges between pairs of ranks, for CPUs.

Pieces stream through a link's small buffers, straight from the input's strides to the result's, so a collective
allocates little more than its result. Sums are taken locally, in at least fp32.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from autopar.job.comm.pieces import (
    KnownCut,
    all_pieces,
    batches,
    copy_each,
    crossing,
    is_dense,
    piece_shape,
    shaped_like,
    whole_shape,
)
from autopar.job.comm.transports.channel import Channel
from autopar.job.comm.transports.host import Host

ByRank: TypeAlias = Sequence[Sequence[Tensor]]
"""A list of tensors for each rank."""
Batches: TypeAlias = list[list[Tensor]]

_DIRECT_SUM_BYTES = 64 << 10
"""Up to this size, sending everything to everyone beats two exchanges of pieces."""


class PairwiseChannel(Channel):
    """A channel among those ranks of ``host`` that ``members`` numbers."""

    def __init__(self, host: Host, members: Sequence[int]) -> None:
        self.count, self.index = len(members), members.index(host.index)
        self._host = host
        others = [(self.index + step) % self.count for step in range(1, self.count)]
        self._links = {other: host.link(members[other]) for other in others}

    def all_gather(self, xs: list[Tensor], joins: Sequence[KnownCut], wire: torch.dtype) -> list[Tensor]:
        results = [x.new_empty(whole_shape(x.shape, cut), dtype=wire) for x, cut in zip(xs, joins, strict=True)]
        targets = self._pieces(results, joins)
        own = [shaped_like(x, target) for x, target in zip(xs, targets[self.index], strict=True)]
        self.copy([own] * self.count, targets, wire)
        return results

    def reduce_scatter(
        self, xs: list[Tensor], parts: Sequence[KnownCut], wire: torch.dtype, dtype: torch.dtype
    ) -> list[Tensor]:
        sources = self._pieces(xs, parts)
        results = [
            x.new_empty(piece_shape(x.shape, cut, self.count, self.index), dtype=dtype)
            for x, cut in zip(xs, parts, strict=True)
        ]
        self._sum(sources, [shaped_like(y, own) for y, own in zip(results, sources[self.index], strict=True)], wire)
        return results

    def all_reduce(
        self, xs: list[Tensor], owned: Sequence[bool], wire: torch.dtype, dtype: torch.dtype
    ) -> list[Tensor]:
        results = [
            x if mine and is_dense(x, dtype) else x.new_empty(x.shape, dtype=dtype)
            for x, mine in zip(xs, owned, strict=True)
        ]
        if self.count == 2 or sum(x.numel() for x in xs) * wire.itemsize <= _DIRECT_SUM_BYTES:
            self._sum([xs] * self.count, results, wire)
            return results
        flat = [(x if x.is_contiguous() else y.copy_(x)).view(-1) for x, y in zip(xs, results, strict=True)]
        cuts = [(0, 1, x.numel(), 1) for x in xs]
        totals = self._pieces([y.view(-1) for y in results], cuts)
        self._sum(self._pieces(flat, cuts), totals[self.index], wire)
        if wire != dtype:
            for total in totals[self.index]:
                total.copy_(total.to(wire))
        self.copy([totals[self.index]] * self.count, totals, wire)
        return results

    def all_to_all(
        self, xs: list[Tensor], joins: Sequence[KnownCut], parts: Sequence[KnownCut], wire: torch.dtype
    ) -> list[Tensor]:
        results, sources, targets = [], [], []
        for x, join, part in zip(xs, joins, parts, strict=True):
            result = x.new_empty(whole_shape(piece_shape(x.shape, part, self.count, self.index), join), dtype=wire)
            results.append(result)
            sources.append([crossing(x, part, join, self.count, rank) for rank in range(self.count)])
            targets.append([crossing(result, join, part, self.count, rank) for rank in range(self.count)])
        self.copy(list(zip(*sources, strict=True)), list(zip(*targets, strict=True)), wire)
        return results

    def exchange_rows(self, x: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        result = x.new_empty((sum(receive_counts), *x.shape[1:]))
        sources, targets = x.split(list(send_counts)), result.split(list(receive_counts))
        self.copy([[rows] for rows in sources], [[rows] for rows in targets], x.dtype)
        return result

    def gather_rows(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        result = x.new_empty((sum(counts), *x.shape[1:]))
        self.copy([[x]] * self.count, [[rows] for rows in result.split(list(counts))], x.dtype)
        return result

    def broadcast(self, x: Tensor, source: int = 0) -> None:
        """Down a binomial tree, in which each rank sends to the logarithm of them at most."""
        place = (self.index - source) % self.count
        for step in (1 << k for k in range((self.count - 1).bit_length())):
            if place < 2 * step and place ^ step < self.count:
                ends = [[x] if rank == ((place ^ step) + source) % self.count else [] for rank in range(self.count)]
                nothing: ByRank = [[]] * self.count
                self.copy(ends if place < step else nothing, nothing if place < step else ends, x.dtype)

    def copy(self, sources: ByRank, targets: ByRank, wire: torch.dtype) -> None:
        """Send ``sources[r]`` to rank ``r``, and fill ``targets[r]`` from it."""
        both = self._batches([*sources, *targets], wire)
        sent, filled = both[: self.count], both[self.count :]
        with self._host.in_step():
            for number, others in self._rounds(sent, filled, wire):
                if filled[self.index] is not sent[self.index]:
                    copy_each(_at(filled[self.index], number), _at(sent[self.index], number))
                for other in others:
                    copy_each(_at(filled[other], number), self._links[other].collect(self._host.timeout_s))

    def _sum(self, sources: ByRank, totals: Sequence[Tensor], wire: torch.dtype) -> None:
        """Send ``sources[r]`` to rank ``r``, and add up in the order of the ranks what this one is sent."""
        *sent, filled = self._batches([*sources, totals], wire)
        with self._host.in_step():
            for number, others in self._rounds(sent, [filled] * self.count, wire):
                terms = {other: self._links[other].collect(self._host.timeout_s) for other in others}
                terms[self.index] = [x if x.dtype == wire else x.to(wire) for x in _at(sent[self.index], number)]
                for total, *summands in zip(_at(filled, number), *(terms[rank] for rank in sorted(terms)), strict=True):
                    _add(summands if total.is_cpu else [x.to(total.device) for x in summands], total)

    def _rounds(
        self, sent: Sequence[Batches], filled: Sequence[Batches], wire: torch.dtype
    ) -> Iterator[tuple[int, list[int]]]:
        """Post one round after another, yielding its number and the ranks to collect from."""
        lengths = [max(len(outgoing), len(incoming)) for outgoing, incoming in zip(sent, filled, strict=True)]
        for number in range(max(lengths)):
            others = [other for other in self._links if number < lengths[other]]
            for other in others:
                self._links[other].post(_at(sent[other], number), _at(filled[other], number), wire)
            yield number, others

    def _pieces(self, xs: Sequence[Tensor], cuts: Sequence[KnownCut]) -> ByRank:
        return list(zip(*(all_pieces(x, cut, self.count) for x, cut in zip(xs, cuts, strict=True)), strict=True))

    def _batches(self, views: ByRank, wire: torch.dtype) -> list[Batches]:
        """A list that is given twice gets the same batches."""
        distinct = {id(tensors): tensors for tensors in views}
        made = {key: batches(tensors, self._host.chunk_bytes // wire.itemsize) for key, tensors in distinct.items()}
        return [made[id(tensors)] for tensors in views]


def _at(groups: Batches, number: int) -> Sequence[Tensor]:
    return groups[number] if number < len(groups) else ()


def _add(terms: list[Tensor], total: Tensor) -> None:
    """``total`` may be one of the terms."""
    if len(terms) == 2 and terms[0].dtype == total.dtype:
        torch.add(terms[0], terms[1], out=total)
        return
    dtype = torch.promote_types(terms[0].dtype, torch.float32) if total.is_floating_point() else total.dtype
    running = terms[0].to(dtype) + terms[1]
    for term in terms[2:]:
        running += term
    total.copy_(running)
