"""What one call makes of padded operands.

Each padded axis of a tensor has a real part and a *tail*. With ``k`` axes there are ``2**k`` regions, numbered by the
axes whose tails they lie in. Region 0 holds just what it would without any padding; of the others only bounds are
known. A call that cannot keep that promise raises ``Unproven``.

Most calls are followed through their sharding rules: a letter that may be split is one along which elements do not
mix, and a result without it is a sum, to which the tail must add nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Shape, Size, divide, product
from autopar.ops.rules.letters import argument, parameters, result
from autopar.ops.rules.options import Operator
from autopar.ops.rules.rule import Dims
from autopar.space.padding import ranges
from autopar.space.padding.ranges import ANY, Range

SHAPES = ("size", "shape", "input_sizes", "sizes")
_MOST_AXES = 4


class Unproven(Exception):
    """A call may read the padding."""


def require(condition: Any) -> None:
    if not condition:
        raise Unproven


class PaddedAxis(NamedTuple):
    """A length plus a constant, as a factor of a dimension."""

    dim: int
    outer: Size
    """The size of what is outside it within the dimension."""
    size: Size


class Padded(NamedTuple):
    """What is known of a tensor."""

    axes: tuple[PaddedAxis, ...] = ()
    regions: tuple[Range, ...] = (ANY,)
    is_filled: bool = False
    """Its tails may depend on what the inputs are filled with."""

    def along(self, dim: int) -> PaddedAxis | None:
        return next((axis for axis in self.axes if axis.dim == dim), None)

    def where(self, tails: Collection[PaddedAxis]) -> Range:
        return self.regions[sum(1 << bit for bit, axis in enumerate(self.axes) if axis in tails)]

    def part(self, axis: PaddedAxis, is_tail: bool) -> Padded:
        """The real part or the tail of an axis, which the result lacks."""
        others = [other for other in self.axes if other != axis]
        return table(others, lambda tails: self.where({*tails, axis} if is_tail else tails), self.is_filled)


def subsets(items: Sequence[Any]) -> Iterator[frozenset[Any]]:
    if len(items) > _MOST_AXES:
        raise Unproven
    return (frozenset(x for bit, x in enumerate(items) if number >> bit & 1) for number in range(1 << len(items)))


def table(axes: Sequence[PaddedAxis], bounds: Callable[[frozenset[PaddedAxis]], Range], is_filled: bool) -> Padded:
    return Padded(tuple(axes), tuple(map(bounds, subsets(axes))), is_filled and bool(axes))


class Lengths:
    """The padded symbols, and where the real part of each ends."""

    def __init__(self, borders: Mapping[sympy.Symbol, Size]) -> None:
        self._borders = borders

    def varies(self, size: Any) -> bool:
        if isinstance(size, list | tuple):
            return any(map(self.varies, size))
        return isinstance(size, sympy.Basic) and not size.free_symbols.isdisjoint(self._borders)

    def is_axis(self, size: Size) -> bool:
        return self.varies(size) and size.as_coeff_Add()[1] in self._borders

    def border(self, axis: PaddedAxis) -> Size:
        return sympy.sympify(axis.size.xreplace(self._borders))

    def positions(self, axis: PaddedAxis, is_tail: bool) -> Range:
        return Range(self.border(axis)) if is_tail else Range(0, self.border(axis) - 1)

    def uniform(self, value: Padded, shape: Shape) -> Padded:
        """With an axis for each length along which nothing changes."""
        new = [
            PaddedAxis(dim, 1, size) for dim, size in enumerate(shape) if self.is_axis(size) and not value.along(dim)
        ]
        return table([*value.axes, *new], value.where, value.is_filled) if new else value


def by_letters(
    operator: Operator,
    operands: Sequence[Padded],
    lengths: Lengths,
    letters: Sequence[Dims] | None = None,
    bounds: Callable[[Sequence[Range], bool], Range] | None = None,
) -> list[Padded | None]:
    """The results of a call that treats each position alike, or sums over them.

    A caller that has dealt with some axes passes ``letters`` for what is left of the operands, and its own ``bounds``
    on the result, from those on the operands and whether they lie in a tail.
    """
    call, equation = operator.call, operator.equation
    if letters is None:
        _check_sizes(operator, lengths)
    spots = [
        [spot_of(operator, axis, dims[axis.dim]) for axis in operand.axes]
        for operand, dims in zip(operands, letters or equation.operands, strict=True)
    ]
    every = list(dict.fromkeys(spot for own in spots for spot in own))
    given = {}
    for tails in subsets(every):
        inside = [
            [a for a, s in zip(x.axes, own, strict=True) if s in tails] for x, own in zip(operands, spots, strict=True)
        ]
        given[tails] = list(map(Padded.where, operands, inside))
        is_made_up = any(x.is_filled and axes for x, axes in zip(operands, inside, strict=True))
        if is_made_up and not bounds and not ranges.is_finite(call, given[tails], [bool(axes) for axes in inside]):
            raise Unproven
    results: list[Padded | None] = []
    for index, (meta, dims) in enumerate(zip(call.results, equation.results, strict=True)):
        if meta is None or 0 in meta.shape:
            results.append(lengths.uniform(Padded(), meta.shape) if meta else None)
            continue
        kept = {axis: spot for spot in every if (axis := axis_of(operator, spot, dims))}
        lost = {x for own in letters or equation.operands for dim in own for x in dim}.difference(*dims)
        for letter in (x for x in lost if lengths.varies(equation.sizes[x]) and letters is None):
            rest = divide(equation.sizes[letter], product(size for x, _, size in every if x == letter))
            if rest is None or (lengths.varies(rest) and not ranges.adds_nothing(operator, given[frozenset()])):
                raise Unproven

        def of_region(tails: frozenset[PaddedAxis], index: int = index, kept: Any = kept) -> Range:
            own = frozenset(map(kept.get, tails))
            terms = [found for more, found in given.items() if more.intersection(kept.values()) == own]
            is_summed = not tails and not operator.rule.is_scale
            if is_summed and not all(ranges.adds_nothing(operator, found) for found in terms[1:]):
                raise Unproven
            if bounds:
                return ranges.join(bounds(found, bool(tails)) for found in terms)
            found = [ranges.of_result(operator, index, term) for term in terms]
            return found[0] if len(set(found)) == 1 else ANY

        value = table(list(kept), of_region, any(operand.is_filled for operand in operands))
        results.append(lengths.uniform(value, meta.shape))
    return results


def _check_sizes(operator: Operator, lengths: Lengths) -> None:
    """A length may only say how many elements there are, along letters that treat each of them alike."""
    call, equation = operator.call, operator.equation
    if any(lengths.varies(argument(call, name)) for name in parameters(call.target) if name not in SHAPES):
        raise Unproven
    metas: Sequence[TensorMeta | None] = (*call.operands, *call.results)
    for meta, dims in zip(metas, (*equation.operands, *equation.results), strict=True):
        for size, letters in zip(meta.shape if meta else (), dims, strict=True):
            varying = [x for x in letters if lengths.varies(equation.sizes[x])]
            if lengths.varies(size) and not (varying and all(_is_plain(operator, x) for x in varying)):
                raise Unproven
    is_mean = ranges.name_of(call) == "mean" or ranges.is_averaged(call)
    if is_mean and lengths.varies(sympy.sympify(product(call.operands[0].shape)) / product(result(call).shape)):
        raise Unproven


def _is_plain(operator: Operator, letter: str) -> bool:
    rule = operator.rule
    return letter in operator.equation.splittable and letter not in (*rule.contiguous, *rule.only_paired)


def spot_of(operator: Operator, axis: PaddedAxis, letters: Sequence[str]) -> tuple[str, Size, Size]:
    """An axis as a factor of a letter."""
    before: Size = 1
    for letter in letters:
        outer, size = divide(axis.outer, before), operator.equation.sizes[letter]
        if outer is not None and divide(size, product((outer, axis.size))) is not None and _is_plain(operator, letter):
            return letter, outer, axis.size
        before = product((before, size))
    raise Unproven


def axis_of(operator: Operator, spot: tuple[str, Size, Size], dims: Dims) -> PaddedAxis | None:
    letter, outer, size = spot
    for dim, letters in enumerate(dims):
        if letter in letters:
            before = (operator.equation.sizes[x] for x in letters[: letters.index(letter)])
            return PaddedAxis(dim, product((*before, outer)), size)
    return None
