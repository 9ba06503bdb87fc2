"""The ranks that share one sequence, and the messages among them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from autopar.job.comm.communicator import Comm
from autopar.ops.kernels.attention.patterns import Pattern

RingPlace = tuple[int, ...]
"""A rank's coordinates on the axes that split the sequence, outermost first."""
Runs = tuple[range, ...]
"""The positions that a rank holds, in its own order."""
Arrival = Callable[[], list[Tensor]]


def places(shape: Sequence[int]) -> list[RingPlace]:
    return list(itertools.product(*map(range, shape)))


def held_runs(borders: Sequence[int], is_balanced: bool) -> tuple[Runs, ...]:
    """For each rank. To balance, first and last swap their second halves, and so on inwards."""
    pieces = [range(start, stop) for start, stop in itertools.pairwise(borders)]
    if not is_balanced:
        return tuple((piece,) for piece in pieces)
    return tuple((a[: len(a) // 2], b[len(b) // 2 :]) for a, b in zip(pieces, reversed(pieces), strict=True))


def behind(place: RingPlace, shift: RingPlace, shape: Sequence[int]) -> RingPlace:
    return tuple((own - steps) % count for own, steps, count in zip(place, shift, shape, strict=True))


@lru_cache(maxsize=256)
def needed_shifts(
    shape: RingPlace, queries: tuple[Runs, ...], keys: tuple[Runs, ...], band: Pattern
) -> list[RingPlace]:
    """The distances over which some rank sees another's keys. Zero comes first."""
    keys_at = dict(zip(places(shape), keys, strict=True))

    def is_needed(shift: RingPlace) -> bool:
        met = ((own, keys_at[behind(place, shift, shape)]) for place, own in zip(keys_at, queries, strict=True))
        return not any(shift) or any(band.trimmed(*pair)[0] for runs in met for pair in itertools.product(*runs))

    return list(filter(is_needed, keys_at))


class Ring:
    """One rank's view of them. Tensors have their positions in dimension 2."""

    def __init__(self, comm: Comm, axes: Sequence[int]) -> None:
        self.comm, self.axes = comm, axes
        self.shape = tuple(comm.shape[axis] for axis in axes)
        self.place = tuple(comm.coordinate[axis] for axis in axes)
        self.numbers = {place: number for number, place in enumerate(places(self.shape))}
        self.number = self.numbers[self.place]

    def origin(self, shift: RingPlace) -> int:
        """The rank whose tensors are here once all have moved this far."""
        return self.numbers[behind(self.place, shift, self.shape)]

    def pass_on(self, tensors: list[Tensor], runs: Sequence[Runs], before: RingPlace, after: RingPlace) -> Arrival:
        """Start to move tensors that have come ``before`` from their origin. Only the last hop runs meanwhile."""
        arrival: Arrival = tensors.copy
        for index, (count, old, new) in enumerate(zip(self.shape, before, after, strict=True)):
            if old != new:
                origin = self.origin((*after[: index + 1], *before[index + 1 :]))
                receivers = [(sender + new - old) % count for sender in range(count)]
                arrival = self._hop(arrival(), index, receivers, sum(map(len, runs[origin])))
        return arrival

    def swap_halves(self, tensors: list[Tensor], borders: Sequence[int], is_back: bool = False) -> list[Tensor]:
        """From each rank's own piece to the balanced ``held_runs``, or back."""
        runs = held_runs(borders, True)
        kept, origin = len(runs[self.number][0]), list(self.place)
        halves = [x[:, :, kept:] for x in tensors]
        for index, count in enumerate(self.shape):
            origin[index] = count - 1 - origin[index]
            number = self.numbers[tuple(origin)]
            length = len(runs[number if is_back else -1 - number][1])
            halves = self._hop(halves, index, range(count)[::-1], length)()
        return [_joined(x[:, :, :kept], half) for x, half in zip(tensors, halves, strict=True)]

    def gather(self, x: Tensor, borders: Sequence[int], unit: int) -> Tensor:
        for axis, cut in reversed(self._cuts(borders, unit)):
            x = self.comm.move(x.transpose(1, 2), "all_gather", axis, cut, None).transpose(1, 2)
        return x

    def scatter_sums(self, x: Tensor, borders: Sequence[int], unit: int) -> Tensor:
        for axis, cut in self._cuts(borders, unit):
            x = self.comm.move(x.transpose(1, 2), "reduce_scatter", axis, None, cut).transpose(1, 2)
        return x

    def _cuts(self, borders: Sequence[int], unit: int) -> list[tuple[int, tuple[int, int, int, int]]]:
        cuts, ranks = [], len(self.numbers)
        for axis, count in zip(self.axes, self.shape, strict=True):
            first = self.number // ranks * ranks
            cuts.append((axis, (1, 1, (borders[first + ranks] - borders[first]) // unit, unit)))
            ranks //= count
        return cuts

    def _hop(self, tensors: list[Tensor], index: int, receivers: Sequence[int], length: int) -> Arrival:
        axis, own = self.axes[index], self.place[index]
        self.comm.connect(axis, list(enumerate(receivers)))
        if receivers[own] == own:
            return tensors.copy
        shapes = [((len(x), length, x.shape[1], *x.shape[3:]), x.dtype) for x in tensors]
        sends = [(receivers[own], [x.transpose(1, 2) for x in tensors])]
        sent, received = self.comm.send_and_receive(axis, sends, [(receivers.index(own), shapes)])

        def arrival() -> list[Tensor]:
            results = [x.transpose(1, 2) for x in received()]
            sent()
            return results

        return arrival


def _joined(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first.transpose(1, 2), second.transpose(1, 2)], 1).transpose(1, 2)
