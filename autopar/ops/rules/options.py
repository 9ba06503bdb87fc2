"""The options that a rule gives a call on a mesh."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch

from autopar.base.compat.operators import schema_of
from autopar.ir.layout.sizes import Size, divide, piece_length, product
from autopar.ir.layout.spec import Coordinate, Dim, Factor, MeshShape, ShardingSpec, normalize_dim
from autopar.ops.rules.algorithm import Algorithm
from autopar.ops.rules.equation import parse
from autopar.ops.rules.merging import MERGE, merging
from autopar.ops.rules.rank import accepts_empty
from autopar.ops.rules.rule import Call, Dims, Local, Rule


class Split(NamedTuple):
    """The factor of a letter that has ``size`` elements and stands inside ``outer`` others."""

    letter: str
    outer: Size
    size: Size
    partner: Split | None = None
    """The factor of another letter that the same axis splits, under an algorithm with a pair."""

    def __str__(self) -> str:
        return f"{self.letter}/{self.outer}/{self.size}"


class Piece(Split):
    """A split in time, among micro-batches. Nothing is summed or merged along its axis while the call runs."""


Use: TypeAlias = Split | int | None
"""What an option does with one mesh axis: split a factor, pass the partial sums of a linear group, or nothing."""


@dataclass(frozen=True, eq=False)
class Option:
    uses: tuple[Use, ...]
    order: tuple[int, ...]
    """Axes that split the same factor do so in this order."""
    inputs: tuple[ShardingSpec, ...]
    outputs: tuple[ShardingSpec, ...]
    algorithm: Algorithm[Local] | None = None
    reconciled: tuple[int, ...] = ()
    """The axes along which the algorithm communicates."""

    def __str__(self) -> str:
        name = f" by {self.algorithm.name}" if self.algorithm and self.algorithm.name != MERGE else ""
        return " | ".join(map(str, self.inputs)) + " -> " + " | ".join(map(str, self.outputs)) + name

    @property
    def split_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, use in enumerate(self.uses) if isinstance(use, Split))


class Operator:
    """A call with its rule."""

    def __init__(self, call: Call, rule: Rule | None) -> None:
        self.call = call
        self.has_rule = rule is not None
        self.rule = rule or Rule("")
        self.equation = parse(rule, call)
        self._letters = [{x for dim in dims for x in dim} for dims in (*self.equation.operands, *self.equation.results)]
        self._dims: dict[tuple, Dim] = {}
        self.algorithms = list(self.rule.algorithms)
        if self.rule.combine:
            letters = [x for x in self.equation.splittable if self._summed_results(x)]
            self.algorithms.append(merging(self.rule.combine, letters))
        self._merged = {letter for algorithm in self.algorithms for letter in algorithm.merges}

    @cached_property
    def is_view(self) -> bool:
        """Whether its results may share the first operand's memory."""
        schema = schema_of(self.call.target)
        by_schema = schema is not None and any(result.alias_info is not None for result in schema.returns)
        return self.rule.view is not None or (by_schema and self.rule.local is None)

    @cached_property
    def is_aten_pointwise(self) -> bool:
        target = self.call.target
        return getattr(target, "namespace", "") == "aten" and torch.Tag.pointwise in target.tags

    @cached_property
    def keeps_elements(self) -> bool:
        """Whether it is a view with each of the operand's elements exactly once."""
        if self.rule.view != "same" or (result := self.call.results[0]) is None:
            return False
        return product(result.shape) == product(self.call.operands[0].shape)

    def operand_letters(self, index: int) -> set[str]:
        return self._letters[index]

    def result_letters(self, index: int) -> set[str]:
        return self._letters[len(self.call.operands) + index]

    def whole_splits(self) -> list[Split]:
        return [Split(x, 1, self.equation.sizes[x]) for x in self.equation.splittable]

    def usable(self, splits: Sequence[Split]) -> list[Split]:
        """Those that the rule lets an axis split on its own."""
        return [split for split in self._splittable(splits) if split.letter not in self.rule.only_paired]

    def merges(self, letter: str) -> bool:
        """Whether ranks that split the letter must communicate within the call."""
        return letter in self._merged

    def sums(self, letter: str, index: int) -> bool:
        """Whether a result takes in all of the letter."""
        return index in self._summed_results(letter)

    def _splittable(self, splits: Sequence[Split]) -> list[Split]:
        letters, contiguous = self.equation.splittable, self.rule.contiguous
        return [s for s in splits if s.letter in letters and (s.outer == 1 or s.letter not in contiguous)]

    def options(
        self,
        mesh: MeshShape,
        splits: Sequence[Split] | None = None,
        groups: Sequence[int] | None = None,
        orders: Sequence[tuple[int, ...]] = (),
        allows: Callable[[int, Sequence[Use]], Sequence[Use]] | None = None,
    ) -> list[Option]:
        """Every distinct option, the replicated one first.

        ``splits`` are the factors to try, by default the whole letters; ``groups`` index ``Rule.linear``, by default
        all of it; ``orders`` are the axis orders to try, by default the mesh's own. ``allows`` picks those of an axis's
        uses that are worth listing.
        """
        usable = self._splittable(self.whole_splits() if splits is None else splits)
        uses: list[Use] = [None, *self.usable(usable)]
        uses += range(len(self.rule.linear)) if groups is None else groups
        uses += dict.fromkeys(pair for algorithm in self.algorithms for pair in self._pairs(algorithm, usable))
        by_axis = [[None] if n == 1 else allows(axis, uses) if allows else uses for axis, n in enumerate(mesh)]
        found: dict[tuple, Option] = {}
        for order in orders or [tuple(range(len(mesh)))]:
            for chosen in itertools.product(*by_axis):
                for algorithm in (None, *self.algorithms):
                    if option := self.option(chosen, mesh, order, algorithm):
                        found.setdefault((option.inputs, option.outputs, algorithm, option.reconciled), option)
        return list(found.values())

    def option(
        self, uses: tuple[Use, ...], mesh: MeshShape, order: tuple[int, ...], algorithm: Algorithm[Local] | None = None
    ) -> Option | None:
        """``None`` if the uses do not go together, or not with the algorithm."""
        reconciled = self._reconciled(uses, algorithm)
        factors = None if reconciled is None else self.factors(uses, order)
        if reconciled is None or factors is None:
            return None
        in_space = {use.letter for use in uses if type(use) is Split}  # An empty micro-batch is skipped.
        in_space.update(use.partner.letter for use in uses if isinstance(use, Split) and use.partner)
        if not all(self._may_split(letter, factors[letter], mesh) for letter in in_space):
            return None
        count, partial = len(self.call.operands), self._partial_axes(uses, algorithm)
        tensors = (*self.call.operands, *self.call.results)
        if any(axes and meta and meta.dtype == torch.bool for axes, meta in zip(partial, tensors, strict=True)):
            return None
        specs = []
        for index, dims in enumerate((*self.equation.operands, *self.equation.results)):
            whole = algorithm.whole.get(index, ()) if algorithm else ()
            if (own := _left_whole(factors, whole, reconciled) if whole else factors) is None:
                return None
            specs.append(ShardingSpec(self._layout(dims, own, mesh), tuple(partial[index]) if tensors[index] else ()))
        option = Option(uses, order, tuple(specs[:count]), tuple(specs[count:]), algorithm, reconciled)
        if algorithm and algorithm.accepts and not algorithm.accepts(self.view(option, mesh)):
            return None
        return option

    def view(
        self,
        option: Option,
        mesh: MeshShape,
        coordinate: Coordinate | None = None,
        args: tuple[Any, ...] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> Local:
        """The call as one rank sees it: by default the first, with a ``TensorMeta`` for each tensor."""
        return Local(
            self.call,
            self.rule,
            self.equation.sizes,
            self.factors(option.uses, option.order) or {},
            (*option.inputs, *option.outputs),
            option.algorithm,
            option.reconciled,
            mesh,
            coordinate or (0,) * len(mesh),
            self.call.args if args is None else args,
            dict(self.call.kwargs if kwargs is None else kwargs),
        )

    def factors(self, uses: Sequence[Use], order: Sequence[int]) -> dict[str, Dim] | None:
        """The sized factors of each split letter; ``None`` if two splits overlap."""
        axes_of: dict[str, dict[Split, list[int]]] = {}
        for axis in order:
            if isinstance(use := uses[axis], Split):
                for split in (use._replace(partner=None), use.partner) if use.partner else (use,):
                    axes_of.setdefault(split.letter, {}).setdefault(split, []).append(axis)
        factors = {}
        for letter, splits in axes_of.items():
            dim = next(_chains(splits, self.equation.sizes[letter]), None)
            if dim is None:
                return None
            factors[letter] = dim
        return factors

    def _pairs(self, algorithm: Algorithm[Local], splits: Sequence[Split]) -> Iterator[Split]:
        if algorithm.pair:
            for first, second in itertools.product(splits, splits):
                is_alike = self.equation.sizes[first.letter] == self.equation.sizes[second.letter]
                cuts_alike = is_alike and any(s.letter == second.letter and s[1:3] == first[1:3] for s in splits)
                if (first.letter, second.letter) == algorithm.pair and (not cuts_alike or first[1:3] == second[1:3]):
                    yield first._replace(partner=second)

    def _reconciled(self, uses: Sequence[Use], algorithm: Algorithm[Local] | None) -> tuple[int, ...] | None:
        """The axes that need an algorithm; ``None`` unless this one serves them all, and there are some for it."""
        axes = []
        for axis, use in enumerate(uses):
            if type(use) is Split and (use.partner or use.letter in self._merged):
                pair = use.partner and (use.letter, use.partner.letter)
                if algorithm is None or not (algorithm.pair == pair if pair else use.letter in algorithm.merges):
                    return None
                axes.append(axis)
        return tuple(axes) if axes or algorithm is None else None

    def _partial_axes(self, uses: Sequence[Use], algorithm: Algorithm[Local] | None) -> list[list[int]]:
        """For each operand and result."""
        count = len(self.call.operands)
        partial: list[list[int]] = [[] for _ in self._letters]
        for axis, use in enumerate(uses):
            if not isinstance(use, Split):
                affected = [] if use is None else [*self.rule.linear[use], *range(count, len(partial))]
            elif isinstance(use, Piece):
                affected = []
            elif use.letter in self._merged and not use.partner:
                affected = [count + i for i in algorithm.summed] if algorithm else []
            else:
                summed = self._summed_results(use.letter)
                summed = [i for i in summed if i in self._summed_results(use.partner.letter)] if use.partner else summed
                added = [i for i in self.rule.added if use.letter not in self._letters[i]] if 0 in summed else []
                affected = [*added, *(count + i for i in summed)]
            for index in affected:
                partial[index].append(axis)
        return partial

    def _summed_results(self, letter: str) -> list[int]:
        return [
            i
            for i, meta in enumerate(self.call.results)
            if meta and i != self.rule.memo
            if letter not in self.result_letters(i) and letter not in self.rule.unaffected.get(i, ())
        ]

    def _may_split(self, letter: str, dim: Dim, mesh: MeshShape) -> bool:
        """Zeros stand in for a rank without elements, which is right only for results that it lacks or sums."""
        rule, summed = self.rule, self._summed_results(letter)
        needs_all = (
            any(letter in letters for letters in rule.unaffected.values())
            or (rule.combine and summed and not rule.is_scale)
            or (rule.added and 0 in summed and not accepts_empty(self.call, rule))
        )
        return not (needs_all and any(_may_be_empty(factor, mesh) for factor in dim))

    def _layout(self, dims: Dims, factors: Mapping[str, Dim], mesh: MeshShape) -> tuple[Dim, ...]:
        layout = []
        for letters in dims:
            key = (letters, mesh, *map(factors.get, letters))
            if key not in self._dims:
                whole = self.equation.sizes
                parts = [f for x in letters for f in factors.get(x) or (Factor(whole[x]),)]
                self._dims[key] = normalize_dim(parts, mesh)
            layout.append(self._dims[key])
        return tuple(layout)


def _chains(splits: Mapping[Split, list[int]], total: Size) -> Iterator[Dim]:
    for ordered in itertools.permutations(splits):
        dim, reached = [], 1
        for split in ordered:
            gap = divide(split.outer, reached)
            if gap is None:
                break
            dim += [Factor(gap), Factor(split.size, tuple(splits[split]))]
            reached = product((split.outer, split.size))
        else:
            if (rest := divide(total, reached)) is not None:
                yield tuple(f for f in (*dim, Factor(rest)) if f.axes or f.size != 1)


def _may_be_empty(factor: Factor, mesh: MeshShape) -> bool:
    length = factor.size
    for axis in factor.axes:
        length = piece_length(length, mesh[axis], mesh[axis] - 1)
    return bool(factor.axes) and not (isinstance(length, int) and length > 0)


def _left_whole(factors: Mapping[str, Dim], letters: Sequence[str], axes: Sequence[int]) -> dict[str, Dim] | None:
    """The factors without these axes on these letters; ``None`` unless those are the last that cut them."""
    left = dict(factors)
    for letter in letters:
        pairs = [(f, tuple(axis for axis in f.axes if axis not in axes)) for f in factors.get(letter, ())]
        if any(factor.axes[: len(kept)] != kept for factor, kept in pairs):
            return None
        left[letter] = tuple(Factor(factor.size, kept) for factor, kept in pairs)
    return left
