"""What the tensors behind a mask hold, worked out from the calls that make them.

Each tensor gets a *form*. That of integers is a sympy expression of their indices; that of a tensor with few
values says where it holds each. Integers and flags that come from data stand for themselves, as *entries*. Sizes may be
symbols, so a conclusion holds for every length.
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
from autopar.passes.editor import value
from autopar.passes.patterns import CAST, CLONE, VIEW, aten

INDEX = sympy.symbols("index:8", integer=True, nonnegative=True)
"""Of the last dimension first, so that broadcasting changes nothing. A dimension of size 1 has none."""
_MAX_DEPTH, _MOST_VALUES = 100, 3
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


class Condition(NamedTuple):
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


_Cases = dict[Any, tuple[Condition, ...] | None]
"""For each value, the conditions that all hold exactly where the tensor has it. ``None`` if there are no such."""


def long_dims(shape: Shape) -> dict[sympy.Symbol, Size]:
    """Those of the long dimensions, outermost first."""
    return {INDEX[len(shape) - 1 - dim]: size for dim, size in enumerate(shape) if size != 1}


def _index_of(dim: int, node: fx.Node) -> sympy.Symbol:
    return INDEX[-1 - dim if dim < 0 else value(node).ndim - 1 - dim]


def _is_affine(*forms: Any) -> bool:
    return all(isinstance(form, sympy.Expr) and not form.atoms(AppliedUndef, sympy.Abs) for form in forms)


def _relates(form: Any) -> bool:
    """Whether it is an expression that says more than its own entry would: one without data, or with two places."""
    return isinstance(form, sympy.Expr) and len({entry.args for entry in form.atoms(AppliedUndef)}) != 1


def entry_behind(form: Any) -> Any:
    """The entry that an expression adds a constant to, if that is all."""
    entries = form.atoms(AppliedUndef) if isinstance(form, sympy.Expr) else ()
    return next((entry for entry in entries if (form - entry).is_Integer), None)


def _extreme(form: sympy.Expr, shape: Shape, sign: int) -> sympy.Expr:
    """The largest value for ``sign`` 1, the smallest for -1."""
    sizes = zip(INDEX, reversed(shape), strict=False)
    return form.xreplace({i: sympy.sympify(size - 1 if form.coeff(i) * sign > 0 else 0) for i, size in sizes})


def moved(form: Any, indices: dict[Any, Any], keeps_entries: bool = True) -> Any:
    """At other indices. Only whole tensors are of use as entries, so a selection forgets them."""
    if isinstance(form, dict):
        return {x: where and tuple(moved(c, indices, keeps_entries) for c in where) for x, where in form.items()}
    if isinstance(form, Condition):
        flag, excess, pair = (moved(part, indices, keeps_entries) for part in (form.flag, form.excess, form.pair))
        return Condition(flag, form.truth, excess, pair)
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
    return {True: (Condition(flag, True, excess),), False: (Condition(flag, False, 1 - excess),)}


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


class Forms:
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
        if not isinstance(value(node), TensorMeta) or value(node).ndim > len(INDEX):
            return None
        if node not in self._known:
            form = self._derive(node, lambda x: self.of(x, depth + 1)) if depth < _MAX_DEPTH else None
            self._known[node] = self._settled(form, node)
        return self._known[node]

    def _entry(self, node: fx.Node) -> Any:
        function = sympy.Function(node.name, integer=True)
        self.nodes[function] = node
        return function(*long_dims(value(node).shape))

    def _settled(self, form: Any, node: fx.Node) -> Any:
        """The form in the node's own shape and dtype, with its own entry for whatever is not known."""
        shape, dtype = value(node).shape, value(node).dtype
        form = moved(form, dict.fromkeys(set(INDEX) - long_dims(shape).keys(), 0))
        if isinstance(form, AppliedUndef):
            return form
        if isinstance(form, sympy.Expr) and dtype in (torch.int64, torch.int32):
            is_regular = not _is_affine(form) or all(form.diff(i).is_Integer for i in INDEX if form.has(i))
            return form if is_regular else self._entry(node)
        cases = _combined(lambda x: torch.tensor(x, dtype=torch.float64, device="cpu").to(dtype).item(), form)
        cases = cases and _within(cases, shape)
        if dtype.is_floating_point or dtype.is_complex or (cases and len(cases) == 1):
            return cases
        if dtype != torch.bool:
            return self._entry(node)
        told = {t: where for t, where in (cases or {}).items() if where and all(c.is_told for c in where)}
        return {truth: told.get(truth) or (Condition(self._entry(node), truth),) for truth in (True, False)}

    def _derive(self, node: Any, of: Callable[[Any], Any]) -> Any:
        name, args = getattr(node.target, "__name__", "").partition(".")[0], node.args
        if getattr(node.target, "namespace", None) != "aten" or node.kwargs.keys() - {"dtype", "memory_format"}:
            return None
        if name == "arange":
            start, step = of(args[0] if len(args) > 1 else 0), of(args[2] if len(args) > 2 else 1)
            return start + step * INDEX[0] if _is_affine(start, step) else None
        if name == "full":
            return of(args[1])
        if node.target in (CAST, CLONE, aten.expand.default):
            form = of(args[0])
            return form if node.target is not CAST or isinstance(form, dict) or _is_affine(form) else None
        if name in ("eq", "ne", *_COMPARISONS):
            return _compared(name, of(args[0]), of(args[1]), self._entry(node))
        if name in ("add", "sub", "abs") and all(isinstance(of(arg), sympy.Expr) for arg in args):
            form = getattr(operator, name)(*map(of, args))
            return form if _relates(form) or entry_behind(form) is not None else None
        if name in _FUNCTIONS:
            return _combined(_FUNCTIONS[name], *map(of, args))
        if node.target is aten.cat.default:
            return _concatenated(node, [of(part) for part in args[0]])
        if node.target is aten.index.Tensor and of(args[0]) is not None:
            return _indexed(node, of(args[0]), [of(index) for index in args[1]])
        handler = _REARRANGEMENTS.get(node.target)
        return None if handler is None or of(args[0]) is None else handler(node, of(args[0]))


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
    one, other = entry_behind(left), entry_behind(right)
    is_pair = one is not None and other is not None and left - one == right - other
    equal = (Condition(flag, name == "eq", pair=sympy.Tuple(one, other)),) if is_pair else None
    return {name == "eq": equal, name != "eq": None}


def _concatenated(node: Any, forms: list[Any]) -> Any:
    """Known if every part continues one expression."""
    parts, dim = node.args[0], node.args[1] if len(node.args) > 1 else 0
    if not _is_affine(*forms) or any(value(part).ndim != value(node).ndim for part in parts):
        return None
    index, sizes = _index_of(dim, node), [value(part).shape[dim] for part in parts]
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    longest = next((i for i, size in enumerate(sizes) if size != 1), 0)
    whole = moved(forms[longest], {index: index - starts[longest]})
    pieces = [moved(whole, {index: start + index * int(size != 1)}) for start, size in zip(starts, sizes, strict=True)]
    return whole if pieces == forms else None


def _reshaped(node: Any, form: Any) -> Any:
    """Known if only dimensions of size 1 come or go."""
    old, new = (long_dims(value(x).shape) for x in (node.args[0], node))
    return moved(form, dict(zip(old, new, strict=True))) if list(old.values()) == list(new.values()) else None


def _sliced(node: Any, form: Any) -> Any:
    _, dim, start, _, step = with_defaults(node.target, node.args, {})
    start = start or 0
    if not isinstance(start, int) or start < 0:
        return None
    return moved(form, {_index_of(dim, node): start + step * _index_of(dim, node)}, keeps_entries=False)


def _selected(node: Any, form: Any) -> Any:
    x, dim, at = node.args
    own, *outer = INDEX[INDEX.index(_index_of(dim, x)) :]
    is_known = _is_affine(form) and isinstance(at, int) and at >= 0
    return moved(form, dict(zip((own, *outer), (at, own, *outer), strict=False))) if is_known else None


def _indexed(node: Any, form: Any, forms: list[Any]) -> Any:
    """``forms`` are those of the indices."""
    table, shape = node.args[0], value(node).shape
    if len(forms) != value(table).ndim or not _is_affine(*forms):
        return None
    if not all(_extreme(index, shape, -1).is_nonnegative for index in forms):
        return None
    moves, sizes = dict(zip(INDEX, reversed(forms), strict=False)), long_dims(value(table).shape)
    is_whole = [(moves[index], size) for index, size in sizes.items()] == list(long_dims(shape).items())
    return moved(form, moves, keeps_entries=is_whole)


def _running_sum(node: Any, form: Any) -> Any:
    first, *others = _as_cases(form) or [None]
    is_known = isinstance(first, int) and not others and value(node).ndim
    return int(first or 0) * (_index_of(node.args[1], node) + 1) if is_known else None


def _triangle(node: Any, form: Any) -> Any:
    above = INDEX[0] - INDEX[1] - (node.args[1] if len(node.args) > 1 else 0)
    inside = _at_most_zero(above if node.target is aten.tril.default else -above)
    return _combined(lambda kept, x: x if kept else 0, inside, form)


_REARRANGEMENTS: dict[Any, Callable[..., Any]] = {
    VIEW: _reshaped,
    aten.unsqueeze.default: _reshaped,
    aten.slice.Tensor: _sliced,
    aten.select.int: _selected,
    aten.cumsum.default: _running_sum,
    aten.tril.default: _triangle,
    aten.triu.default: _triangle,
}
