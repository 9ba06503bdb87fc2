"""How a graph holds real tokens without their padding.

A packed tensor keeps its rows, and has ``width`` slots in each where it had positions. The rows are cut into *groups*
that no rank and no micro-batch divides. A group lays its rows' real tokens end to end in all its slots, and fills the
rest. So layouts split packed tensors by rows as they did padded ones, and where a row ends is data.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import sympy

from autopar.ir.layout.sizes import Hints, Size, evaluate, piece_length

ROW_GROUPS = 2**32
"""So many groups of attention belong to each row, once rows are joined."""
_MOST_TRADING_RANKS = 64


class Mark(NamedTuple):
    """A token is real, unless ``inputs[leaf][row, position + shift]`` is ``padding`` or lies past the end."""

    leaf: int
    shift: int
    padding: int


Pick: TypeAlias = Literal["last", "count"]
"""The position of a row that is read: the last with the mark, or else the first; or the input's sum, less one."""
Sight: TypeAlias = Literal["one", "any", "first", "all"]
"""The tokens of a row that must have the mark: one at least; or, unless it keeps none, any, its first or all."""


class Kept(NamedTuple):
    """Which tokens a row keeps: all from its first real token to its last."""

    marks: tuple[Mark, ...]
    keeps_start: bool
    """Each row's first position is read."""
    picks: tuple[tuple[Pick, Mark], ...] = ()
    sight: tuple[tuple[Sight, Mark], ...] = ()
    """What lets each query see a key. One that sees none averages all, so a call with such a row keeps its padding."""


class Packing(NamedTuple):
    """Of one sequence, such as an encoder's."""

    length: Size
    width: sympy.Symbol
    kept: Kept
    inputs: tuple[str, ...]
    """The placeholders that say for each slot: how many rows further on its token is from, at which position (-1 in a
    filler), and that row's first group."""
    draws: frozenset[int]
    """The random calls that are packed."""
    lengths: tuple[int, ...] = ()
    """The real tokens of each row of a sample batch. The planner chooses the width by them."""

    @property
    def leaf(self) -> int:
        """The number of an input that has the sequence's rows and length."""
        return self.kept.marks[0].leaf


def sight_of(packings: Sequence[Packing]) -> tuple[Kept, ...]:
    """What a call must be checked for before it may run packed like this."""
    return tuple(each.kept for each in packings) if any(each.kept.sight for each in packings) else ()


class RowCut(NamedTuple):
    """Rows cut in pieces, and each of those again. They go in runs of ``unit``."""

    unit: Size
    counts: tuple[int, ...]


def borders_of(cuts: Iterable[RowCut], rows: int, values: Hints) -> tuple[int, ...]:
    """Of the largest groups of rows that no cut divides."""
    borders = {0, rows}
    for cut in cuts:
        unit = evaluate(cut.unit, values)
        pieces = [rows // unit]
        for count in (evaluate(count, values) for count in cut.counts):
            pieces = [piece_length(size, count, index) for size in pieces for index in range(count)]
        borders.update((np.cumsum(pieces) * unit).tolist())
    return tuple(sorted(borders))


def fullest(costs: np.ndarray, borders: Sequence[int], parts: Sequence[int] = (0, 0)) -> np.ndarray:
    """The largest mean among the groups' rows, in each part, which is a run of groups. Rows are the last dimension."""
    means = np.add.reduceat(costs, borders[:-1], axis=-1) / np.diff(borders)
    return np.maximum.reduceat(means, np.searchsorted(borders, parts[:-1]), axis=-1)


def dealt_nearby(costs: np.ndarray, borders: Sequence[int], ranks: int) -> np.ndarray:
    """As ``dealt``, within runs of groups, so that a rank trades rows with a bounded number of others."""
    runs = np.array_split(np.arange(len(borders) - 1), min(-(-ranks // _MOST_TRADING_RANKS), len(borders) - 1))
    parts = (np.array(borders[run[0] : run[-1] + 2]) for run in runs)
    return np.concatenate([own[0] + dealt(costs[own[0] : own[-1]], own - own[0]) for own in parts])


def dealt(costs: np.ndarray, borders: Sequence[int] | np.ndarray) -> np.ndarray:
    """An order of the rows that levels the groups: the dearest first, each to the least loaded group that has room.

    Single rows so come out sorted, and those that run side by side are alike.
    """
    sizes, groups = np.diff(borders).tolist(), np.empty(len(costs), dtype=np.int64)
    heap = sorted((0.0, -size, group, size) for group, size in enumerate(sizes))
    for row in np.argsort(-costs, kind="stable").tolist():
        load, size, group, room = heapq.heappop(heap)
        groups[row] = group
        if room > 1:
            heapq.heappush(heap, (load + float(costs[row]) / -size, size, group, room - 1))
    return groups.argsort(kind="stable")
