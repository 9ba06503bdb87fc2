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
from autopar.ir.interpret import map_instances
from autopar.ops.rules.letters import argument, operand_names, positions
from autopar.ops.rules.losses import MEAN
from autopar.ops.rules.options import Operator
from autopar.ops.rules.pointwise import UNTAGGED, is_pointwise
from autopar.ops.rules.rule import Call

_HIDES = (-(2.0**24), torch.finfo(torch.float16).min)
"""A score counts for nothing in a softmax below the first, where float32 has no fractions left, or at the second."""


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
        return at_most(self.high, _HIDES[0]) or self.high == _HIDES[1]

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
    """That of a user's operator says nothing about what it does, so it is given a form that matches no other."""
    if call.target.namespace not in ("aten", "prims", "autopar"):
        return f"{call.target.name()}()"
    return call.target.overloadpacket.__name__.strip("_").removeprefix("bitwise_").removeprefix("logical_")


def is_elementwise(call: Call | fx.Node) -> bool:
    return is_pointwise(call.target) or call.target in UNTAGGED


def _add(a: Range, b: Range) -> Range:
    return Range(
        *(
            x if x in (-math.inf, math.inf) else y if y in (-math.inf, math.inf) else x + y
            for x, y in zip(a, b, strict=True)
        )
    )


def _negated(a: Range) -> Range:
    return Range(-a.high, -a.low)


def _score(a: Range, b: Range) -> Range:
    """Of a sum of floating tensors. One that hides a score does so whatever is added, short of its opposite."""
    low, other = (a, b) if a.hides else (b, a)
    return Range(high=low.high) if low.hides and not _negated(other).hides else _add(a, b)


def _exact(a: Range) -> Range:
    """What a comparison of floats may rely on. Positive ones underflow, and a hidden score may lie above its bound."""
    return a if a.is_constant or any(isinstance(bound, sympy.Expr) for bound in a) else ANY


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
    "neg": _negated,
    "mul": _signed,
    "div": _signed,
    "pow": lambda a, b: NONNEGATIVE if b.is_constant and b.low % 2 == 0 and not below(0, a.low) else _signed(a),
    "clamp": lambda a, low=ANY, high=POSITIVE: _signed(low, high),
    **dict.fromkeys(("clamp_min", "maximum"), lambda a, b: Range(b.low)),
    **dict.fromkeys(("sqrt", "rsqrt", "reciprocal"), _signed),
}
_TERMS: dict[str, Callable[..., tuple[Range, Range]]] = {
    "add": lambda a, b: (a, b),
    "sub": lambda a, b: (a, _negated(b)),
    "rsub": lambda a, b: (b, _negated(a)),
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
_BACKWARDS = ("_backward", "_backward_data")
_NEEDS_POSITIVE = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "lgamma", "digamma")
_NEEDS_DIVISOR = ("div", "floor_divide", "remainder", "fmod", "reciprocal", "xlogy", "atan2")
_HAS_POLES = ("acos", "asin", "acosh", "atanh", "logit", "erfinv")


def _factors(operator: Operator) -> Sequence[Sequence[int]]:
    call, name = operator.call, name_of(operator.call)
    if name in _FACTORS:
        return [positions(call, *group) for group in _FACTORS[name]]
    gradients = [index for index, given in enumerate(operand_names(call)) if "grad" in given]
    return operator.rule.linear or ([gradients] if gradients and name.endswith(_BACKWARDS) else ())


def is_averaged(call: Call) -> bool:
    """Whether it is a loss, or the gradient of one, that divides by the number of its elements."""
    return argument(call, "reduction") == MEAN and argument(call, "total_weight") is None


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
    if name == "pow":
        base, exponent = _arguments(call, ranges)
        return (exponent.is_constant and exponent.low >= 0 and exponent.low % 1 == 0) or below(0, base.low)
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
    args, kwargs = map_instances(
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
    if is_zero and meta.dtype != torch.bool:
        return ZERO
    return NONNEGATIVE if name in _SIGNS and ranges[0].hides else _SIGNS.get(name, unknown)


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
    if (call.kwargs and name != "to_copy") or argument(call, "alpha") not in (None, 1):
        return None
    if dtype == torch.bool:
        ranges = [
            _exact(x) if meta.dtype.is_floating_point else x for x, meta in zip(ranges, call.operands, strict=True)
        ]
    given = _arguments(call, ranges)
    if name in _TERMS and dtype != torch.bool:
        return (_score if dtype.is_floating_point and len(ranges) > 1 else _add)(*_TERMS[name](*given[:2]))
    function = _SELECTIONS.get(name) or (_LOGIC if dtype == torch.bool else _ARITHMETIC).get(name)
    if function is None:
        return None
    if name in ("mul", "div") and (given[0] == ZERO or (name == "mul" and given[1] == ZERO)):
        return ZERO
    if name == "clamp":
        given = [each for each, passed in zip(given, call.args, strict=True) if passed is not None or each is given[1]]
    return function(*given[:3])
