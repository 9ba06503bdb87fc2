"""An attention mask's structure, worked out from the calls that build it and without making it.

A mask is understood if a key is seen exactly where some conditions all hold, and each is a limit on the distance from
query to key, a flag of the key or of the query, or the equality of a number of the query and one of the key.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import sympy
import torch
from sympy.core.function import AppliedUndef
from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Size
from autopar.ops.kernels.attention.patterns import Pattern
from autopar.passes.editor import InsertionPoint, is_dim, value
from autopar.passes.forms import INDEX, Condition, Forms, entry_behind, long_dims, moved
from autopar.passes.patterns import aten, match

HIDDEN_KEY, HIDDEN_QUERY = -(2**63) + 1, -(2**63) + 2
"""The groups of positions whose flag is off."""

_KEY, _QUERY, _ROW = INDEX[0], INDEX[1], INDEX[3]
_DOCUMENT_START = sympy.Symbol("start", integer=True)
_HIDES = -9e8
"""A score with this added counts for nothing beside one without. So does one with the lowest number of fp16."""

_STEPS = (aten.sub.Tensor, (aten.slice.Tensor, "joined", "dim", 1, "_"), (aten.slice.Tensor, "joined", "dim", 0, "_"))
_DOCUMENTS = (aten.cumsum.default, (aten.ne.Scalar, _STEPS, 1), "along")


def _side(entry: Any) -> Any:
    """``_QUERY`` or ``_KEY``, for an entry with one number for each query or for each key."""
    is_entry = isinstance(entry, AppliedUndef)
    return next((at for at in (_QUERY, _KEY) if is_entry and entry.args in ((at,), (_ROW, at))), None)


def _limits(excess: sympy.Expr) -> list[tuple[int, int]] | None:
    """``excess <= 0`` as pairs of a sign and the most that ``sign * (key - query)`` may be."""
    sizes = [size for size in excess.atoms(sympy.Abs) if excess.coeff(size) == 1]
    both = [excess.subs(size, way * size.args[0]) for size in sizes[:1] for way in (1, -1)] or [excess]
    rests = [(sign, sympy.expand(each - sign * (_KEY - _QUERY))) for each in both for sign in (1, -1)]
    found = [(sign, -int(rest)) for sign, rest in rests if rest.is_Integer]
    return found if len(found) == len(both) else None


class MaskTerms(NamedTuple):
    """The conditions under which a key is seen."""

    low: int | None
    high: int | None
    numbers: tuple[fx.Node, fx.Node] | None
    """The query's and the key's, which must be equal."""
    query_flags: list[tuple[fx.Node, bool]]
    key_flags: list[tuple[fx.Node, bool]]
    """Each with the value that it must have."""
    is_complete: bool
    """There are no further conditions."""

    @property
    def sees_itself(self) -> bool:
        """Flags aside."""
        return len({*(self.numbers or ())}) < 2 and (self.low or 0) <= 0 <= (self.high or 0)


class MaskReader:
    def __init__(self) -> None:
        self._forms = Forms()
        self._groups: dict[tuple, fx.Node] = {}

    def pattern(
        self, mask: fx.Node, queries: Size, keys: Size, zeroes_blind: bool, place: InsertionPoint
    ) -> Pattern | None:
        """With nodes for tensors, which are made at ``place``. ``None`` if the mask is not understood.

        With ``zeroes_blind``, a query for which the mask is minus infinity everywhere gets zeros.
        """
        is_boolean, cases = value(mask).dtype == torch.bool, dict(self._forms.of(mask) or {})
        conditions, hidden = cases.pop(is_boolean, None), None if is_boolean else next(iter(cases), None)
        is_hiding = hidden is None or hidden <= _HIDES or hidden == torch.finfo(torch.float16).min
        if conditions is None or len(cases) > 1 or not is_hiding:
            return None
        low, high, numbers, *flags, is_complete = terms = self._terms(conditions)
        if not is_complete:
            return None
        is_sighted = terms.sees_itself and not any(flags) and (queries == keys or low is None)
        if is_sighted or (zeroes_blind and hidden == -math.inf):
            hidden = None
        if not numbers and not any(flags):
            return Pattern(low, high) if hidden is None else None
        groups = []
        for side, (length, off) in enumerate(((queries, HIDDEN_QUERY), (keys, HIDDEN_KEY))):
            key = (numbers and numbers[side], tuple(dict.fromkeys(flags[side])), length, off)
            if key not in self._groups:
                self._groups[key] = _make_groups(place, *key)
            groups.append(self._groups[key])
        return Pattern._make([low, high, *groups, hidden])

    def terms(self, flag: fx.Node, shown: bool) -> MaskTerms | None:
        """Of a Boolean mask that holds ``shown`` where a key is seen."""
        conditions = self._forms.of(flag).get(shown) if value(flag).dtype == torch.bool else None
        return None if conditions is None else self._terms(conditions)

    def _terms(self, conditions: tuple[Condition, ...]) -> MaskTerms:
        pairs = [c.pair for c in conditions if c.pair and set(map(_side, c.pair)) == {_QUERY, _KEY}]
        numbers = {_side(entry): entry for pair in pairs[:1] for entry in pair}
        places, limits, nodes, is_complete = self._places(numbers), [], self._forms.nodes, True
        flags: dict[Any, list[tuple[fx.Node, bool]]] = {_QUERY: [], _KEY: []}
        for flag, truth, excess, pair in conditions:
            if excess is not None and (found := _limits(excess.xreplace(places))):
                limits += found
            elif _side(flag) is not None:
                flags[_side(flag)].append((nodes[flag.func], truth))
            elif not pairs or pair != pairs[0]:
                is_complete = False
        low = max((-most for sign, most in limits if sign < 0), default=None)
        high = min((most for sign, most in limits if sign > 0), default=None)
        compared = (nodes[numbers[_QUERY].func], nodes[numbers[_KEY].func]) if numbers else None
        return MaskTerms(low, high, compared, flags[_QUERY], flags[_KEY], is_complete)

    def _places(self, numbers: dict[Any, Any]) -> dict[Any, Any]:
        """If the numbers count where some positions do not go up by one, then in a document those differ as places."""
        functions = {entry.func for entry in numbers.values()}
        documents = self._forms.nodes[functions.pop()] if len(functions) == 1 else None
        found = match(_DOCUMENTS, documents)
        joined = found and match((aten.cat.default, ["_", "positions"], "dim"), found["joined"])
        if not (documents and found and joined) or not all(is_dim(found[n], -1, documents) for n in ("along", "dim")):
            return {}
        is_prepended = value(found["joined"]).shape[-1] == value(documents).shape[-1] + 1
        positions, indices = entry_behind(self._forms.of(joined["positions"])), long_dims(value(documents).shape)
        if not is_prepended or value(joined["positions"]) != value(documents) or positions is None:
            return {}
        moves = {side: dict(zip(indices, entry.args, strict=True)) for side, entry in numbers.items()}
        return {moved(positions, move): _DOCUMENT_START + side for side, move in moves.items()}


def _as_rows(place: InsertionPoint, node: fx.Node, length: Size) -> fx.Node:
    sizes = list(long_dims(value(node).shape).values())
    return place.view(node, (sizes[0] if len(sizes) > 1 else 1, length))


def _make_groups(place: InsertionPoint, numbers: fx.Node | None, flags: tuple, length: Size, off: int) -> fx.Node:
    if numbers is None:
        groups = place.call(aten.full.default, TensorMeta((1, length), torch.int64), [1, length], 0, dtype=torch.int64)
    else:
        groups = place.cast(_as_rows(place, numbers, length), torch.int64)
    for node, truth in flags:
        flag = _as_rows(place, node, length)
        is_off = place.call(aten.logical_not.default, value(flag), flag) if truth else flag
        groups = groups if value(flag).shape[0] == 1 else place.expand(groups, value(flag).shape)
        groups = place.call(aten.masked_fill.Scalar, value(groups), groups, is_off, off)
    return groups
