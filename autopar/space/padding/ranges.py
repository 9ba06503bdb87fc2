"""Bounds on a tensor's numbers, and what a call makes of its operands' bounds.

A bound is a number, or an expression of the lengths. Numbers that nothing is known of are taken to be finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ops.rules.letters import argument, operand_names
from autopar.ops.rules.options import Operator
from autopar.ops.rules.pointwise import UNTAGGED, is_pointwise
from autopar.ops.rules.rule import Call
from autopar.space.nodes import replace

HIDES = -6e4
"""A score this low counts for nothing in a softmax."""


class Range(NamedTuple):
    low: Any = -math.inf
    high: Any = math.inf

    @property
    def is_constant(self) -> bool:
        return self.low == self.high and not isinstance(self.low, sympy.Expr)

    @property
    def truth(self) -> bool | None:
        return True if below(0, self.low) or below(self.high, 0) else False if self == ZERO else None

    @property
    def hides(self) -> bool:
        return at_most(self.high, HIDES)

    @property
    def sample(self) -> Any:
        """A number within it, and a harmless one."""
        inside = (n for n in (0, 1) if at_most(self.low, n) and at_most(n, self.high))
        return next(inside, self.high if self.high < 0 else self.low)


ANY, ZERO, ONE, FLAG = Range(), Range(0, 0), Range(1, 1), Range(0, 1)
NONNEGATIVE, POSITIVE = Range(0), Range(math.ulp(0.0))
_OF_TRUTH = {True: ONE, False: ZERO, None: FLAG}


def exactly(number: Any) -> Range:
    return Range(number, number) if isinstance(number, int | float) else ANY


def at_most(a: Any, b: Any) -> bool:
    return bool(a == -math.inf or b == math.inf or a == b or (a <= b) in (True, sympy.true))


def below(a: Any, b: Any) -> bool:
    return (a < b) in (True, sympy.true)


def join(ranges: Iterable[Range]) -> Range:
    def both(a: Range, b: Range) -> Range:
        low = a.low if at_most(a.low, b.low) else b.low if at_most(b.low, a.low) else -math.inf
        return Range(low, a.high if at_most(b.high, a.high) else b.high if at_most(a.high, b.high) else math.inf)

    return reduce(both, ranges)


def name_of(call: Any) -> str:
    return call.target.overloadpacket.__name__.strip("_").removeprefix("bitwise_").removeprefix("logical_")


def is_elementwise(call: Call | fx.Node) -> bool:
    return is_pointwise(call.target) or call.target in UNTAGGED


def _add(a: Range, b: Range) -> Range:
    if a.hides or b.hides:
        return Range(high=a.high if a.hides else b.high)
    return Range(
        *(
            x if x in (-math.inf, math.inf) else y if y in (-math.inf, math.inf) else x + y
            for x, y in zip(a, b, strict=True)
        )
    )


def _negated(a: Range) -> Range:
    return Range(-a.high, -a.low)


def _signed(*ranges: Range) -> Range:
    """Of a sum, a product or a quotient of such numbers."""
    if all(below(0, each.low) for each in ranges):
        return POSITIVE
    return NONNEGATIVE if all(at_most(0, each.low) for each in ranges) else ANY


def _less(a: Range, b: Range) -> Range:
    return ONE if below(a.high, b.low) else ZERO if at_most(b.high, a.low) else FLAG


def _not(a: Range) -> Range:
    return _OF_TRUTH[None if a.truth is None else not a.truth]


def _and(a: Range, b: Range) -> Range:
    return ZERO if ZERO in (a, b) else ONE if a.truth and b.truth else FLAG


def _equal(a: Range, b: Range) -> Range:
    return ZERO if ONE in (_less(a, b), _less(b, a)) else FLAG


def _where(condition: Range, a: Range, b: Range) -> Range:
    return join((a, b)) if condition.truth is None else a if condition.truth else b


_LOGIC: dict[str, Callable[..., Range]] = {
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _not(_less(a, b)),
    "le": lambda a, b: _not(_less(b, a)),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "not": _not,
    "and": _and,
    "mul": _and,
    "or": lambda a, b: _not(_and(_not(a), _not(b))),
    "to_copy": lambda a: _OF_TRUTH[a.truth],
}
"""For Boolean results."""
_ARITHMETIC: dict[str, Callable[..., Range]] = {
    "add": _add,
    "sub": lambda a, b: ANY if b.hides else _add(a, _negated(b)),
    "rsub": lambda a, b: ANY if a.hides else _add(b, _negated(a)),
    "neg": _negated,
    "mul": _signed,
    "div": _signed,
    "pow": lambda a, b: NONNEGATIVE if b.is_constant and b.low % 2 == 0 and not below(0, a.low) else _signed(a),
    "clamp": lambda a, low=ANY, high=POSITIVE: _signed(low, high),
    **dict.fromkeys(("clamp_min", "maximum"), lambda a, b: Range(b.low)),
    **dict.fromkeys(("sqrt", "rsqrt", "reciprocal"), _signed),
}
_SELECTIONS: dict[str, Callable[..., Range]] = {
    "where": _where,
    "masked_fill": lambda a, condition, b: _where(condition, b, a),
}
_SIGNS = {
    **dict.fromkeys(("exp", "sigmoid", "softplus", "softmax"), POSITIVE),
    **dict.fromkeys(("abs", "relu", "var", "std", "linalg_vector_norm"), NONNEGATIVE),
}
_JOINS = ("clone", "cat", "stack", "repeat", "flip", "roll", "slice_scatter", "select_scatter")
_PICKS = ("index", "index_select", "gather", "topk", "sort", "amax", "amin")
_FACTORS = {
    "float8_quantize": [["x"]],
    **{name: [["grad"]] for name in ("float8_input_gradient", "float8_weight_gradient")},
    **{name: [["counted"]] for name in ("head_loss", "token_scores", "entropy_gradients")},
    "cross_entropy_gradient": [["softmax_scale", "target_scale", "smooth_scale"]],
    **{name: [["self"]] for name in ("sum", "any", "count_nonzero")},
    "native_dropout": [["input"]],
}
"""A call's terms are zero where all operands of one group are. Rules state that only where ranks may hold summands."""
_NEEDS_POSITIVE = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "lgamma", "digamma")
_NEEDS_DIVISOR = ("div", "floor_divide", "remainder", "fmod", "reciprocal", "xlogy", "atan2")
_HAS_POLES = ("acos", "asin", "acosh", "atanh", "logit", "erfinv")


def _factors(operator: Operator) -> Sequence[Sequence[int]]:
    call, name = operator.call, name_of(operator.call)
    if name in _FACTORS:
        return [[i for i, given in enumerate(operand_names(call)) if given in group] for group in _FACTORS[name]]
    return operator.rule.linear or ([[0]] if "_backward" in name else ())


def adds_nothing(operator: Operator, ranges: Sequence[Range]) -> bool:
    """Whether operands like these leave a result as it is, where the call sums over them."""
    call, added = operator.call, operator.rule.added
    if name_of(call) == "all":
        return bool(ranges[0].truth)
    if name_of(call).startswith("nll_loss") and ranges[1 + ("backward" in name_of(call))] == _ignored(call):
        return True
    return any(all(ranges[i] == ZERO for i in group if i not in added) for group in _factors(operator))


def _ignored(call: Call) -> Range:
    return exactly(argument(call, "ignore_index"))


def is_finite(call: Call, ranges: Sequence[Range], in_tail: Sequence[bool]) -> bool:
    """Whether the call and its derivative are finite for operands like these, and indices are not out of range."""
    name, first = name_of(call), ranges[0]
    if name in _NEEDS_DIVISOR:
        return not in_tail[-1] or bool(_arguments(call, ranges)[name != "reciprocal"].truth)
    if name == "pow" and isinstance(exponent := call.args[1], int | float):
        return (exponent >= 1 and exponent % 1 == 0) or exponent == 0 or below(0, first.low)
    if name in _NEEDS_POSITIVE:
        return below(-1 if name == "log1p" else 0, first.low)
    if name in ("embedding", "gather", "index_select"):
        return not below(ranges[1].high, 0)
    is_infinite = any(each.high == -math.inf or each.low == math.inf for each in ranges)
    return name not in _HAS_POLES and argument(call, "eps") != 0 and not (is_infinite and name in ("mul", "mm", "bmm"))


def _arguments(call: Call, ranges: Sequence[Range]) -> list[Range]:
    given = iter(ranges)
    return [next(given) if isinstance(each, TensorMeta) else exactly(each) for each in call.args]


def _folded(call: Call, ranges: Sequence[Range]) -> Range:
    given = iter(ranges)
    args, kwargs = replace(
        (call.args, dict(call.kwargs)),
        TensorMeta,
        lambda meta: torch.tensor(next(given).low, dtype=meta.dtype, device="cpu"),
    )
    number = call.target(*args, **kwargs).item()
    return ANY if isinstance(number, complex) or math.isnan(number) else exactly(number + 0)


def of_result(operator: Operator, index: int, ranges: Sequence[Range]) -> Range:
    """Bounds on a result, from those on the numbers that each of its elements reads."""
    call, name, meta = operator.call, name_of(operator.call), operator.call.results[index]
    assert meta is not None
    unknown = FLAG if meta.dtype == torch.bool else ANY
    if name == "full":
        return _folded_number(call.args[1], meta.dtype)
    if (operator.rule.view and meta.dtype == call.operands[0].dtype) or name in _JOINS:
        return join(ranges)
    if name in _PICKS:
        return NONNEGATIVE if index else ranges[0]
    if name == "constant_pad_nd":
        return join((ranges[0], _folded_number(argument(call, "value"), meta.dtype)))
    is_plain = torch.Tag.nondeterministic_seeded not in call.target.tags and len(call.results) == 1
    if is_plain and is_elementwise(call) and (found := _of_elementwise(call, ranges, meta.dtype)) not in (None, ANY):
        return found or ANY
    if name in ("sum", "mean") and ranges[0] != ZERO:
        return _signed(ranges[0])
    is_zero = name != "all" and adds_nothing(operator, ranges) and all(ranges[i] == ZERO for i in operator.rule.added)
    return ZERO if is_zero and meta.dtype != torch.bool else _SIGNS.get(name, unknown)


def _folded_number(number: Any, dtype: torch.dtype) -> Range:
    return (
        exactly(number if dtype.is_floating_point else bool(number) + 0 if dtype == torch.bool else int(number))
        if isinstance(number, int | float)
        else ANY
    )


def _of_elementwise(call: Call, ranges: Sequence[Range], dtype: torch.dtype) -> Range | None:
    name = name_of(call)
    if all(each.is_constant for each in ranges) and not any(isinstance(each, sympy.Basic) for each in call.args):
        return _folded(call, ranges)
    if name == "to_copy" and dtype != torch.bool:
        is_kept = dtype.is_floating_point or (dtype.itemsize >= 4 and not call.operands[0].dtype.is_floating_point)
        return ranges[0] if is_kept else None
    function = _SELECTIONS.get(name) or (_LOGIC if dtype == torch.bool else _ARITHMETIC).get(name)
    if function is None or (call.kwargs and name != "to_copy") or argument(call, "alpha") not in (None, 1):
        return None
    given = _arguments(call, ranges)
    if name in ("mul", "div") and (given[0] == ZERO or (name == "mul" and given[1] == ZERO)):
        return ZERO
    if name == "clamp":
        given = [each for each, passed in zip(given, call.args, strict=True) if passed is not None or each is given[1]]
    return function(*given[: 2 if name in ("add", "sub", "rsub") else 3])
