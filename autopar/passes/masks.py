"""An attention mask's structure, worked out from the calls that build it and without making it.

Each tensor on the way gets a form. That of integers is a sympy expression of their indices; that of a tensor with few
values says where it holds each. Integers and flags that come from data stand for themselves, as *entries*. Sizes may be
symbols, so a conclusion holds for every length.

A mask is understood if a key is seen exactly where some conditions all hold, and each is a limit on the distance from
query to key, a flag of the key or of the query, or the equality of a number of the query and one of the key.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from sympy.core.function import AppliedUndef
from torch import fx

from autopar.base.compat.operators import with_defaults
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Shape, Size
from autopar.ops.kernels.attention.patterns import Pattern
from autopar.passes.editor import InsertionPoint, is_dim, value
from autopar.passes.patterns import CAST, CLONE, VIEW, aten, match

HIDDEN_KEY, HIDDEN_QUERY = -(2**63) + 1, -(2**63) + 2
"""The groups of positions whose flag is off."""

_INDEX = sympy.symbols("index:8", integer=True, nonnegative=True)
"""Of the last dimension first, so that broadcasting changes nothing. A dimension of size 1 has none."""
_KEY, _QUERY, _ROW = _INDEX[0], _INDEX[1], _INDEX[3]
_DOCUMENT_START = sympy.Symbol("start", integer=True)
_HIDES = -9e8
"""A score with this added counts for nothing beside one without. So does one with the lowest number of fp16."""
_MAX_DEPTH, _MOST_VALUES = 100, 3

_STEPS = (aten.sub.Tensor, (aten.slice.Tensor, "joined", "dim", 1, "_"), (aten.slice.Tensor, "joined", "dim", 0, "_"))
_DOCUMENTS = (aten.cumsum.default, (aten.ne.Scalar, _STEPS, 1), "along")
_COMPARISONS = {"le": (1, 0), "lt": (1, 1), "ge": (-1, 0), "gt": (-1, 1)}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("bitwise_and", "__and__"), operator.and_),
    **dict.fromkeys(("bitwise_or", "__or__"), operator.or_),
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_not": operator.not_,
    "bitwise_not": lambda a: not a if isinstance(a, bool) else ~a,
    "where": lambda condition, a, b: a if condition else b,
    "masked_fill": lambda a, condition, b: b if condition else a,
    "add": operator.add,
    "mul": operator.mul,
}


class _Condition(NamedTuple):
    """One fact about a place, stated in each way that is known."""

    flag: Any = None
    truth: bool = True
    """That this entry is ``truth``."""
    excess: Any = None
    """That this is at most zero."""
    pair: Any = None
    """That these two entries are equal."""

    @property
    def is_told(self) -> bool:
        return any(way is not None for way in (self.flag, self.excess, self.pair))


_Cases = dict[Any, tuple[_Condition, ...] | None]
"""For each value, the conditions that all hold exactly where the tensor has it. ``None`` if there are no such."""


def _indices(shape: Shape) -> dict[sympy.Symbol, Size]:
    """Those of the long dimensions, outermost first."""
    return {_INDEX[len(shape) - 1 - dim]: size for dim, size in enumerate(shape) if size != 1}


def _index_of(dim: int, node: fx.Node) -> sympy.Symbol:
    return _INDEX[-1 - dim if dim < 0 else value(node).ndim - 1 - dim]


def _is_affine(*forms: Any) -> bool:
    return all(isinstance(form, sympy.Expr) and not form.atoms(AppliedUndef, sympy.Abs) for form in forms)


def _relates(form: Any) -> bool:
    """Whether it is an expression that says more than its own entry would: one without data, or with two places."""
    return isinstance(form, sympy.Expr) and len({entry.args for entry in form.atoms(AppliedUndef)}) != 1


def _entry_behind(form: Any) -> Any:
    """The entry that an expression adds a constant to, if that is all."""
    entries = form.atoms(AppliedUndef) if isinstance(form, sympy.Expr) else ()
    return next((entry for entry in entries if (form - entry).is_Integer), None)


def _extreme(form: sympy.Expr, shape: Shape, sign: int) -> sympy.Expr:
    """The largest value for ``sign`` 1, the smallest for -1."""
    sizes = zip(_INDEX, reversed(shape), strict=False)
    return form.xreplace({i: sympy.sympify(size - 1 if form.coeff(i) * sign > 0 else 0) for i, size in sizes})


def _moved(form: Any, indices: dict[Any, Any], keeps_entries: bool = True) -> Any:
    """At other indices. Only whole tensors are of use as entries, so a selection forgets them."""
    if isinstance(form, dict):
        return {x: where and tuple(_moved(c, indices, keeps_entries) for c in where) for x, where in form.items()}
    if isinstance(form, _Condition):
        flag, excess, pair = (_moved(part, indices, keeps_entries) for part in (form.flag, form.excess, form.pair))
        return _Condition(flag, form.truth, excess, pair)
    if form is None or (not keeps_entries and form.atoms(AppliedUndef)):
        return None
    form = form.xreplace({index: sympy.sympify(new) for index, new in indices.items()})
    return sympy.expand(form) if isinstance(form, sympy.Expr) else form


def _as_cases(form: Any) -> _Cases | None:
    return {int(form): ()} if isinstance(form, sympy.Integer) else form if isinstance(form, dict) else None


def _combined(function: Callable[..., Any], *forms: Any) -> _Cases | None:
    """A result has conditions if it needs one value of some operands, and takes any of the others."""
    operands = [cases for form in forms if (cases := _as_cases(form))]
    if len(operands) < len(forms):
        return None
    origins: dict[Any, list[tuple[Any, ...]]] = {}
    for values in itertools.product(*operands):
        origins.setdefault(function(*values), []).append(values)
    combined: _Cases = {}
    for result, ways in origins.items():
        taken = [set(values) for values in zip(*ways, strict=True)]
        needed = [
            cases[min(values)] if len(values) == 1 else None
            for cases, values in zip(operands, taken, strict=True)
            if len(values) < len(cases)
        ]
        is_known = len(ways) == math.prod(map(len, taken)) and None not in needed
        combined[result] = tuple(dict.fromkeys(c for where in needed for c in where or ())) if is_known else None
    return combined if len(combined) <= _MOST_VALUES else None


def _at_most_zero(excess: sympy.Expr, flag: Any = None) -> _Cases:
    return {True: (_Condition(flag, True, excess),), False: (_Condition(flag, False, 1 - excess),)}


def _within(cases: _Cases, shape: Shape) -> _Cases:
    """Without the conditions that always hold in this shape, and the values that never occur."""
    kept: _Cases = {}
    for result, where in cases.items():
        bounded = [c for c in where or () if _is_affine(c.excess)]
        if not any(_extreme(c.excess, shape, -1).is_positive for c in bounded):
            certain = [c for c in bounded if _extreme(c.excess, shape, 1).is_nonpositive]
            kept[result] = where and tuple(c for c in where if c not in certain)
    everywhere = [result for result, where in kept.items() if where == () or len(kept) == 1]
    return {everywhere[0]: ()} if everywhere else kept


class _Forms:
    def __init__(self) -> None:
        self._known: dict[fx.Node, Any] = {}
        self.nodes: dict[Any, fx.Node] = {}
        """By the function of their entries."""

    def of(self, node: Any, depth: int = 0) -> Any:
        """``None`` for floating data."""
        if isinstance(node, (bool, float)):
            return {node: ()}
        if not isinstance(node, fx.Node):
            is_whole = isinstance(node, int) or (isinstance(node, sympy.Expr) and node.is_integer)
            return sympy.sympify(node) if is_whole else None
        if not isinstance(value(node), TensorMeta) or value(node).ndim > len(_INDEX):
            return None
        if node not in self._known:
            form = self._derive(node, lambda x: self.of(x, depth + 1)) if depth < _MAX_DEPTH else None
            self._known[node] = self._settled(form, node)
        return self._known[node]

    def _entry(self, node: fx.Node) -> Any:
        function = sympy.Function(node.name, integer=True)
        self.nodes[function] = node
        return function(*_indices(value(node).shape))

    def _settled(self, form: Any, node: fx.Node) -> Any:
        """The form in the node's own shape and dtype, with its own entry for whatever is not known."""
        shape, dtype = value(node).shape, value(node).dtype
        form = _moved(form, dict.fromkeys(set(_INDEX) - _indices(shape).keys(), 0))
        if isinstance(form, AppliedUndef):
            return form
        if isinstance(form, sympy.Expr) and dtype in (torch.int64, torch.int32):
            is_regular = not _is_affine(form) or all(form.diff(i).is_Integer for i in _INDEX if form.has(i))
            return form if is_regular else self._entry(node)
        cases = _combined(lambda x: torch.tensor(x, dtype=torch.float64, device="cpu").to(dtype).item(), form)
        cases = cases and _within(cases, shape)
        if dtype.is_floating_point or dtype.is_complex or (cases and len(cases) == 1):
            return cases
        if dtype != torch.bool:
            return self._entry(node)
        told = {t: where for t, where in (cases or {}).items() if where and all(c.is_told for c in where)}
        return {truth: told.get(truth) or (_Condition(self._entry(node), truth),) for truth in (True, False)}

    def _derive(self, node: Any, of: Callable[[Any], Any]) -> Any:
        name, args = getattr(node.target, "__name__", "").partition(".")[0], node.args
        if getattr(node.target, "namespace", None) != "aten" or node.kwargs.keys() - {"dtype", "memory_format"}:
            return None
        if name == "arange":
            start, step = of(args[0] if len(args) > 1 else 0), of(args[2] if len(args) > 2 else 1)
            return start + step * _INDEX[0] if _is_affine(start, step) else None
        if name == "full":
            return of(args[1])
        if node.target in (CAST, CLONE, aten.expand.default):
            form = of(args[0])
            return form if node.target is not CAST or isinstance(form, dict) or _is_affine(form) else None
        if name in ("eq", "ne", *_COMPARISONS):
            return _compared(name, of(args[0]), of(args[1]), self._entry(node))
        if name in ("add", "sub", "abs") and all(isinstance(of(arg), sympy.Expr) for arg in args):
            form = getattr(operator, name)(*map(of, args))
            return form if _relates(form) or _entry_behind(form) is not None else None
        if name in _FUNCTIONS:
            return _combined(_FUNCTIONS[name], *map(of, args))
        if node.target is aten.cat.default:
            return _concatenated(node, [of(part) for part in args[0]])
        handler = _REARRANGEMENTS.get(node.target)
        return None if handler is None or of(args[0]) is None else handler(node, of(args[0]), of)


def _as_number(form: Any) -> Any:
    """Flags from data may be compared as numbers are."""
    first, *rest = (form.get(True) if isinstance(form, dict) and len(form) == 2 else None) or [None]
    is_flag = first and first.truth and not rest and all(isinstance(x, bool) for x in form)
    return first.flag if first and is_flag else form


def _compared(name: str, left: Any, right: Any, flag: Any) -> _Cases | None:
    left, right = _as_number(left), _as_number(right)
    if not isinstance(left, sympy.Expr) or not isinstance(right, sympy.Expr) or not _relates(left - right):
        return None
    if name in _COMPARISONS:
        sign, strict = _COMPARISONS[name]
        return _at_most_zero(sympy.expand(sign * (left - right) + strict), flag)
    if (is_equal := sympy.expand(left - right).is_zero) is not None:
        return {is_equal == (name == "eq"): ()}
    one, other = _entry_behind(left), _entry_behind(right)
    is_pair = one is not None and other is not None and left - one == right - other
    equal = (_Condition(flag, name == "eq", pair=sympy.Tuple(one, other)),) if is_pair else None
    return {name == "eq": equal, name != "eq": None}


def _concatenated(node: Any, forms: list[Any]) -> Any:
    """Known if every part continues one expression."""
    parts, dim = node.args[0], node.args[1] if len(node.args) > 1 else 0
    if not _is_affine(*forms) or any(value(part).ndim != value(node).ndim for part in parts):
        return None
    index, sizes = _index_of(dim, node), [value(part).shape[dim] for part in parts]
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    longest = next((i for i, size in enumerate(sizes) if size != 1), 0)
    whole = _moved(forms[longest], {index: index - starts[longest]})
    pieces = [_moved(whole, {index: start + index * int(size != 1)}) for start, size in zip(starts, sizes, strict=True)]
    return whole if pieces == forms else None


def _reshaped(node: Any, form: Any, of: Any) -> Any:
    """Known if only dimensions of size 1 come or go."""
    old, new = (_indices(value(x).shape) for x in (node.args[0], node))
    return _moved(form, dict(zip(old, new, strict=True))) if list(old.values()) == list(new.values()) else None


def _sliced(node: Any, form: Any, of: Any) -> Any:
    _, dim, start, _, step = with_defaults(node.target, node.args, {})
    start = start or 0
    if not isinstance(start, int) or start < 0:
        return None
    return _moved(form, {_index_of(dim, node): start + step * _index_of(dim, node)}, keeps_entries=False)


def _indexed(node: Any, form: Any, of: Any) -> Any:
    table, indices = node.args
    forms, shape = [of(index) for index in indices], value(node).shape
    if len(forms) != value(table).ndim or not _is_affine(*forms):
        return None
    if not all(_extreme(index, shape, -1).is_nonnegative for index in forms):
        return None
    moves, sizes = dict(zip(_INDEX, reversed(forms), strict=False)), _indices(value(table).shape)
    is_whole = [(moves[index], size) for index, size in sizes.items()] == list(_indices(shape).items())
    return _moved(form, moves, keeps_entries=is_whole)


def _running_sum(node: Any, form: Any, of: Any) -> Any:
    first, *others = _as_cases(form) or [None]
    is_known = isinstance(first, int) and not others and value(node).ndim
    return int(first or 0) * (_index_of(node.args[1], node) + 1) if is_known else None


def _triangle(node: Any, form: Any, of: Any) -> Any:
    above = _KEY - _QUERY - (node.args[1] if len(node.args) > 1 else 0)
    inside = _at_most_zero(above if node.target is aten.tril.default else -above)
    return _combined(lambda kept, x: x if kept else 0, inside, form)


_REARRANGEMENTS: dict[Any, Callable[..., Any]] = {
    VIEW: _reshaped,
    aten.unsqueeze.default: _reshaped,
    aten.slice.Tensor: _sliced,
    aten.index.Tensor: _indexed,
    aten.cumsum.default: _running_sum,
    aten.tril.default: _triangle,
    aten.triu.default: _triangle,
}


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
        self._forms = _Forms()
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

    def _terms(self, conditions: tuple[_Condition, ...]) -> MaskTerms:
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
        positions, indices = _entry_behind(self._forms.of(joined["positions"])), _indices(value(documents).shape)
        if not is_prepended or value(joined["positions"]) != value(documents) or positions is None:
            return {}
        moves = {side: dict(zip(indices, entry.args, strict=True)) for side, entry in numbers.items()}
        return {_moved(positions, move): _DOCUMENT_START + side for side, move in moves.items()}


def _as_rows(place: InsertionPoint, node: fx.Node, length: Size) -> fx.Node:
    sizes = list(_indices(value(node).shape).values())
    return place.view(node, (sizes[0] if len(sizes) > 1 else 1, length))


def _make_groups(place: InsertionPoint, numbers: fx.Node | None, flags: tuple, length: Size, off: int) -> fx.Node:
    if numbers is None:
        groups = place.call(aten.full.default, TensorMeta((1, length), torch.int64), [1, length], 0, dtype=torch.int64)
    else:
        groups = place.cast(_as_rows(place, numbers, length), torch.int64)
    for node, truth in flags:
        flag = _as_rows(place, node, length)
        is_off = place.call(aten.logical_not.default, value(flag), flag) if truth else flag
        meta = value(groups) if value(flag).shape[0] == 1 else TensorMeta(value(flag).shape, torch.int64)
        if meta != value(groups):
            groups = place.call(aten.expand.default, meta, groups, list(meta.shape))
        groups = place.call(aten.masked_fill.Scalar, meta, groups, is_off, off)
    return groups
