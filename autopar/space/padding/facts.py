"""What is known of a graph's tokens, as its calls are followed in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autopar.ir.graph import Joint
from autopar.ir.layout.sizes import Size
from autopar.ir.packing import Kept, Mark, Pick, Sight
from autopar.passes.editor import value
from autopar.space.nodes import Nodes, Op, Value
from autopar.space.padding import Regions
from autopar.space.padding.marks import Marks
from autopar.space.padding.ranges import Range, exactly, join
from autopar.space.padding.regions import (
    Lengths,
    Padded,
    PaddedAxis,
)


class Tokens(NamedTuple):
    """Where a tensor has them. It lacks an axis along which it is broadcast, and a batch of one row has no rows."""

    rows: PaddedAxis | None
    positions: PaddedAxis | None


class PackableCall(NamedTuple):
    operands: Sequence[Tokens | None]
    """What the call takes packed."""
    results: Sequence[Tokens | None]
    """What it gives packed."""
    is_at_start: bool = False
    """It reads or writes only each row's first position."""


class Scores(NamedTuple):
    """A tensor on the way through attention, with an axis for the queries, the keys or both. It is never packed."""

    rows: PaddedAxis | None
    known: Padded


class TokenFacts:
    """The tokens of each value, what its dead ones hold, and what the rows must keep for that."""

    def __init__(self, joint: Joint, marks: Marks) -> None:
        self.nodes, self.marks = Nodes(joint), marks
        self.rows: Size = value(next(iter(marks.found))).shape[0]
        self.lengths = list(dict.fromkeys(value(node).shape[1] for node in marks.found))
        self.tokens: dict[Value, Tokens] = {}
        self.packable: dict[Op, PackableCall] = {}
        self.scores: dict[Value, Scores] = {}
        self.ignoring: set[Op] = set()
        """Calls on padded operands whose real results do not depend on the dead."""
        self.kept_starts: set[Size] = set()
        self.picks: set[tuple[Pick, Mark]] = set()
        self.sight: set[tuple[Sight, Mark]] = set()
        self.regions, self.ranges = Regions(Lengths({})), {}  # type: ignore[var-annotated]
        self.trained: set[Value] = {*self.nodes.parameters}

    def kept(self, length: Size) -> Kept:
        """What the rows of a sequence must keep, for what is known of the dead to hold."""
        marks = tuple(mark for node, mark in self.marks.found.items() if value(node).shape[1] == length)
        picks = tuple(sorted(each for each in self.picks if each[1] in marks))
        sight = tuple(sorted(each for each in self.sight if each[1] in marks))
        return Kept(marks, length in self.kept_starts, picks, sight)

    def dead(self, each: Value) -> Range:
        return self.ranges[each][1]

    def known(self, each: Value) -> Scores:
        if each in self.scores:
            return self.scores[each]
        if (tokens := self.tokens.get(each)) and tokens.positions:
            return Scores(tokens.rows, Padded((tokens.positions,), self.ranges[each], True))
        return Scores(None, Padded((), (join(self.ranges[each]),)))

    def settle(self, each: Value, found: Padded | Op | None) -> None:
        """A filler may be a copy of any token, so bounds on the dead that are no constant must hold for all."""
        self.regions.known.pop(each, None)
        regions = found.regions if isinstance(found, Padded) else self.regions.of(each).regions  # type: ignore[union-attr]
        self.ranges[each] = regions[0], regions[-1] if regions[-1].is_constant else join(regions)
        if each in self.scores:
            self.ranges[each] = regions[0], join(regions)
            return
        if mark := self.marks.found.get(each.node):
            self.tokens[each] = self.at(0, 1, each.meta.shape[1])
            self.ranges[each] = regions[0], exactly(mark.padding)
        shape = each.meta.shape
        # A wrong guess does no harm, since the dead are then seen to be read.
        is_like = len(shape) > 1 + each.meta.dtype.is_floating_point and shape[0] == self.rows
        if is_like and shape[1] in self.lengths and not each.weights and each not in self.tokens:
            self.tokens[each] = self.at(0, 1, shape[1])

    def at(self, rows: int, positions: int, length: Size) -> Tokens:
        return Tokens(None if self.rows == 1 else PaddedAxis(rows, 1, self.rows), PaddedAxis(positions, 1, length))

    def is_dear(self, each: Value) -> bool:
        """Otherwise it comes from the inputs alone, and is cheaper to keep as it is than to unpack."""
        return each in self.trained or each.backward

    def may_be_packed(self, each: Value) -> bool:
        return each.op in self.packable and self.packable[each.op].results[each.index] is not None
