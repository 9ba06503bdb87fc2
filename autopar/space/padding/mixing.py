"""Calls that work along a padded axis: attention, shifts, look-ups and scans. Any other that does is unproven."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Size
from autopar.ops.kernels import scans
from autopar.ops.kernels.attention import TENSORS, attention, attention_backward
from autopar.ops.kernels.attention.local import AttentionSettings
from autopar.ops.rules.letters import argument, aten, operand_names, ops, result
from autopar.ops.rules.options import Operator
from autopar.passes.masks import HIDDEN_KEY
from autopar.space.nodes import Op
from autopar.space.padding.ranges import ANY, FLAG, NONNEGATIVE, ZERO, Range, at_most, below, exactly, join
from autopar.space.padding.regions import Lengths, Padded, PaddedAxis, Unproven, by_letters, require, table

Results = list[Padded | None]
Follow = Callable[[Operator, Sequence[Padded], Lengths], Results | None]
"""Returns ``None`` if the call does not work along a padded axis after all."""
MIXING: dict[Any, Follow] = {}
CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)


def _follows(*targets: Any) -> Callable[[Follow], Follow]:
    def register(function: Follow) -> Follow:
        MIXING.update(dict.fromkeys(targets, function))
        return function

    return register


def _lone(value: Padded, meta: TensorMeta, dim: int, lengths: Lengths) -> PaddedAxis | None:
    """The axis that is all of a dimension; ``None`` if that is not padded."""
    if not meta.ndim or not lengths.varies(meta.shape[dim]):
        return None
    if (axis := PaddedAxis(dim % meta.ndim, 1, meta.shape[dim])) not in value.axes:
        raise Unproven
    return axis


def _others(value: Padded, axis: PaddedAxis | None) -> list[PaddedAxis]:
    return [other for other in value.axes if other != axis]


@_follows(*ops("arange arange.start arange.start_step"))
def _count(operator: Operator, _: Sequence[Padded], lengths: Lengths) -> Results | None:
    call, (size,) = operator.call, result(operator.call).shape
    start, step = argument(call, "start") or 0, argument(call, "step") or 1
    if not lengths.varies(call.args):
        return [Padded(regions=(Range(start) if at_most(0, step) else ANY,))]
    require(lengths.is_axis(size) and not lengths.varies(start) and step == 1)
    border = start + lengths.border(axis := PaddedAxis(0, 1, size))
    return [Padded((axis,), (Range(start, border - 1), Range(border)))]


@_follows(aten.slice.Tensor)
def _slice(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    call, (x,) = operator.call, operands
    meta, dim, start = call.operands[0], argument(call, "dim") % call.operands[0].ndim, argument(call, "start") or 0
    before, after = meta.shape[dim], result(call).shape[dim]
    if before == after:
        return [x]
    if not lengths.varies([before, after, start]):
        return None
    old, new = _lone(x, meta, dim, lengths), PaddedAxis(dim, 1, after)
    require(isinstance(start, int) and start >= 0 and argument(call, "step") == 1)
    if old and not lengths.varies(after):
        return [x.part(old, False)]
    require(lengths.is_axis(after) and (old is None or not lengths.varies(before - after)))
    # What is cut off a longer row's end is real in a shorter one, whose tail then starts with it.
    is_cut = old is not None and start + after != before

    def bounds(tails: frozenset[PaddedAxis]) -> Range:
        return join((x.where({*tails, old} if new in tails else tails), *[x.where(tails - {new, old})] * is_cut))  # type: ignore[arg-type]

    return [table([*_others(x, old), new], bounds, x.is_filled)]


@_follows(aten.select.int)
def _select(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    call, (x,) = operator.call, operands
    if (axis := _lone(x, call.operands[0], call.args[1], lengths)) is None:
        return None
    require(isinstance(call.args[2], int) and call.args[2] >= 0)
    real = x.part(axis, False)
    return [real._replace(axes=tuple(a._replace(dim=a.dim - (a.dim > axis.dim)) for a in real.axes))]


@_follows(aten.select_scatter.default, aten.select_backward.default)
def _write_one(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    call, meta = operator.call, result(operator.call)
    base = operands[0] if len(operands) > 1 else lengths.uniform(Padded(regions=(ZERO,)), meta.shape)
    if (axis := _lone(base, meta, argument(call, "dim"), lengths)) is None:
        return None
    require(isinstance(index := argument(call, "index"), int) and index >= 0)
    new = operands[-1]._replace(axes=tuple(a._replace(dim=a.dim + (a.dim >= axis.dim)) for a in operands[-1].axes))
    return [_written(base, axis, new)]


def _written(base: Padded, axis: PaddedAxis, new: Padded) -> Padded:
    """``base`` with some of the real part of an axis replaced."""

    def bounds(tails: frozenset[PaddedAxis]) -> Range:
        return base.where(tails) if axis in tails else join((base.where(tails), new.where(tails)))

    return table(list(dict.fromkeys((*base.axes, *new.axes))), bounds, base.is_filled or new.is_filled)


def _spliced(before: Sequence[Padded], x: Padded, old: PaddedAxis, after: Sequence[Padded], size: Size) -> Results:
    """Where a shorter row has what comes ``after``, a padded one has its tail, so these must be equal."""
    new, parts = old._replace(size=size), (*before, *after)
    require(all(part.along(old.dim) is None for part in parts))

    def bounds(tails: frozenset[PaddedAxis]) -> Range:
        tail = x.where({*tails, old})
        require(tails or all(tail.is_constant and part.regions[0] == tail for part in after))
        if new in tails:
            return join((tail, *(part.where(tails) for part in after)))
        return join((x.where(tails), *(part.where(tails) for part in parts), *[tail] * bool(after)))

    others = dict.fromkeys(axis for part in (x, *parts) for axis in _others(part, old))
    return [table([*others, new], bounds, any(part.is_filled for part in (x, *parts)))]


@_follows(aten.cat.default)
def _concatenate(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    call, dim = operator.call, argument(operator.call, "dim")
    parts = [(x, meta) for x, meta in zip(operands, call.operands, strict=True) if 0 not in meta.shape]
    if len(parts) == 1:
        return [parts[0][0]]
    axes, values = [_lone(x, meta, dim, lengths) for x, meta in parts], [x for x, _ in parts]
    for at, axis in enumerate(axes):
        if axis:
            return _spliced(values[:at], values[at], axis, values[at + 1 :], result(call).shape[dim])
    return None


@_follows(aten.constant_pad_nd.default)
def _pad(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    call, (x,), amounts = operator.call, operands, operator.call.args[1]
    dims = {-1 - index // 2 for index, amount in enumerate(amounts) if amount != 0}
    axes = [axis for dim in dims if (axis := _lone(x, call.operands[0], dim, lengths))]
    if not axes:
        return None
    require(len(dims) == 1 and all(isinstance(amount, int) and amount >= 0 for amount in amounts))
    fill, (dim,) = [Padded(regions=(exactly(argument(call, "value")),))], dims
    left, right = amounts[-2 - 2 * dim :][:2]
    return _spliced(fill * bool(left), x, axes[0], fill * bool(right), result(call).shape[dim])


@_follows(aten.slice_scatter.default, aten.slice_backward.default)
def _write_slice(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    call, meta, dim = operator.call, result(operator.call), argument(operator.call, "dim")
    base = operands[0] if len(operands) > 1 else lengths.uniform(Padded(regions=(ZERO,)), meta.shape)
    x, length, start = operands[-1], call.operands[-1].shape[dim], argument(call, "start") or 0
    if length == meta.shape[dim]:
        return [x]
    axis, own = _lone(base, meta, dim, lengths), _lone(x, call.operands[-1], dim, lengths)
    if axis is None and own is None:
        return None
    require(isinstance(start, int) and start >= 0 and argument(call, "step") == 1)
    if own is None:
        return [_written(base, axis, x)]  # type: ignore[arg-type]
    if axis is None:  # The gradient of a table's first entries, to which the tail must add nothing.
        require(len(operands) == 1 and x.where([own]) == ZERO)
        return [table(_others(x, own), lambda tails: join((ZERO, x.where(tails), x.where({*tails, own}))), x.is_filled)]
    rest = table(
        _others(base, axis), lambda tails: join((base.where(tails), base.where({*tails, axis}))), base.is_filled
    )
    return _spliced([rest] * bool(start), x, own, [rest] * (start + length != axis.size), axis.size)


@_follows(*ops("index.Tensor gather index_select scatter_add scatter.src"))
def _look_up(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    call, base, letters = operator.call, operands[0], operator.equation.operands
    dims = [dim for dim, each in enumerate(argument(call, "indices") or ()) if each] or [argument(call, "dim")]
    found = {n + 1: axis for n, dim in enumerate(dims) if (axis := _lone(base, call.operands[0], dim, lengths))}
    if not found:
        return None
    require(len(found) == 1 and all(meta.dtype != torch.bool for meta in call.operands[1 : 1 + len(dims)]))
    ((position, axis),) = found.items()
    border = lengths.border(axis)

    def is_real(index: Range) -> bool:
        return at_most(0, index.low) and below(index.high, border)

    if len(operands) > 1 + len(dims):
        require(is_real(operands[1].regions[0]) and not any(x.axes for x in operands[1:]))
        return [_written(base, axis, Padded())]

    def bounds(given: Sequence[Range], is_tail: bool) -> Range:
        real, tail, index = given[0], given[-1], given[position]
        require(is_tail or is_real(index))
        return real if is_real(index) else tail if at_most(border, index.low) else join((real, tail))

    parts = [base.part(axis, False), *operands[1:], base.part(axis, True)]
    found_values = by_letters(operator, parts, lengths, [*letters, letters[0]], bounds)
    return [x and x._replace(is_filled=bool(x.axes) and (x.is_filled or base.is_filled)) for x in found_values]


@_follows(aten.masked_scatter.default, aten.masked_scatter_backward.default)
def _in_order(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    """The tail takes no element of the source, so the others keep theirs."""
    x, mask, *source = operands
    shapes = [meta.shape for meta in operator.call.operands]
    require(len(shapes[0]) == len(shapes[1]) and set(mask.axes) == set(x.axes) and set(mask.regions[1:]) <= {ZERO})
    require(not lengths.varies(shapes[2] if source else result(operator.call).shape))
    return [x._replace(regions=(ANY, *x.regions[1:])) if source else Padded()]


@_follows(aten.cumsum.default)
def _running_sum(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    if _lone(operands[0], operator.call.operands[0], operator.call.args[1], lengths) is None:
        return None
    bounds = NONNEGATIVE if at_most(0, join(operands[0].regions).low) else ANY
    return [table(operands[0].axes, lambda _: bounds, operands[0].is_filled)]


@_follows(*CONVOLUTIONS)
def _causal_convolution(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    """The caller has checked that it ``looks_back``."""
    call, is_backward = operator.call, operator.call.target is aten.convolution_backward.default
    if not lengths.varies(call.operands[0].shape[2:]):
        return None
    require(operands[0].axes == (_lone(operands[0], call.operands[0], 2, lengths),))
    require(not lengths.varies(argument(call, "weight").shape) and not (is_backward and operands[0].regions[1] != ZERO))
    shaped = (lengths.uniform(Padded(), meta.shape) if meta else None for meta in call.results)
    return [x and table(x.axes, lambda tails: ZERO if tails and is_backward else ANY, True) for x in shaped]


def looks_back(op: Op) -> bool:
    """Whether the results of a convolution that reach past the end of its input are cut off unread."""
    call = op.operator.call
    (stride, *others), padding = argument(call, "stride"), argument(call, "padding")[0]
    if others or stride != 1 or argument(call, "transposed") or argument(call, "input").ndim != 3:
        return False
    reach = argument(call, "dilation")[0] * (argument(call, "weight").shape[2] - 1)
    length = argument(call, "input").shape[2] + padding - reach
    cuts: Any = [(user, aten.slice.Tensor, user) for user in op.node.users]
    cuts += [(op.node, None, None) for read in op.result.reads if read.reader is None and not read.views]
    if call.target is aten.convolution_backward.default:
        spread = op.operands[0].node
        cuts = [(spread, aten.slice_backward.default, next(iter(spread.args), None))]

    def is_start(node: Any, target: Any, part: Any) -> bool:
        _, *bounds = node.args[target is aten.slice_backward.default :]
        return (
            bounds[0] in (2, -1) and not bounds[1] and bounds[3:] in ([], [1]) and part.meta["value"].shape[2] == length
        )

    return padding == 0 or all(node.target is target and is_start(node, target, part) for node, target, part in cuts)


@_follows(aten.argmax.default)
def _first_largest(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    (x,), dim = operands, argument(operator.call, "dim")
    if dim is None or (axis := _lone(x, operator.call.operands[0], dim, lengths)) is None:
        return None
    require(x.axes == (axis,) and at_most(x.regions[1].high, x.regions[0].low))
    return [Padded(regions=(lengths.positions(axis, False),))]


@_follows(aten.tril.default, aten.triu.default)
def _triangle(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    call, (x,) = operator.call, operands
    row, column = (_lone(x, call.operands[0], dim, lengths) for dim in (-2, -1))
    if row is None and column is None:
        return None
    diagonal = argument(call, "diagonal")
    if row is None or column is None or lengths.varies(diagonal):
        raise Unproven
    # tril keeps what lies at most so far above the diagonal, and triu is tril with rows and columns swapped.
    near, far, most = (row, column, diagonal) if call.target is aten.tril.default else (column, row, -diagonal)

    def bounds(tails: frozenset[PaddedAxis]) -> Range:
        i, j = (lengths.positions(axis, axis in tails) for axis in (near, far))
        if at_most(j.high, i.low + most) or below(i.high + most, j.low):
            return x.where(tails) if at_most(j.high, i.low + most) else ZERO
        return join((ZERO, x.where(tails)))

    return [table(x.axes, bounds, x.is_filled)]


@_follows(*ops("_softmax _safe_softmax _softmax_backward_data"))
def _softmax(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    axis = _lone(operands[-1], operator.call.operands[0], argument(operator.call, "dim"), lengths)
    return axis and softmax_along(axis, operands)


def softmax_along(axis: PaddedAxis, operands: Sequence[Padded]) -> Results:
    """Or its gradient. Each real query must see a key."""
    x = operands[-1]
    if len(operands) == 1:
        require(x.where([axis]).hides)
        return [table(x.axes, lambda tails: ZERO if tails == {axis} else FLAG, x.is_filled)]
    require(x.where([axis]) == ZERO and set(operands[0].axes) == set(x.axes))

    def bounds(tails: frozenset[PaddedAxis]) -> Range:
        line = join(operands[0].where(each) for each in (tails - {axis}, tails | {axis}))
        return ZERO if ZERO in (line, x.where(tails)) else ANY

    return [table(x.axes, bounds, True)]


@_follows(attention, attention_backward)
def _attention(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    call = operator.call
    named = dict(zip(operand_names(call), zip(operands, call.operands, strict=True), strict=True))
    queries, keys = (_lone(*named[name], 2, lengths) for name in ("query", "key"))
    if queries is None and keys is None:
        return None
    require(all(not lengths.varies([*named[x][1].shape[:2], named[x][1].shape[3]]) for x in ("query", "key", "value")))
    settings = AttentionSettings(*call.args[TENSORS[call.target] :])
    if keys is not None:
        high = math.inf if settings.pattern.high is None else settings.pattern.high
        is_hidden = queries is not None and at_most(high, keys.size - queries.size)
        if settings.key_groups is not None:
            is_hidden = is_hidden or named["key_groups"][0].regions[1:] == (exactly(HIDDEN_KEY),)
        if settings.mask is not None and (axis := _lone(*named["mask"], -1, lengths)):
            tail = named["mask"][0].where([axis])
            is_hidden = tail == ZERO if settings.mask.dtype == torch.bool else tail.hides
        require(is_hidden)
    is_backward = call.target is attention_backward
    require(not is_backward or set(operands[0].regions[1:]) <= {ZERO})
    shaped = (lengths.uniform(Padded(), meta.shape) if meta else None for meta in call.results)
    return [x and table(x.axes, lambda tails: ZERO if tails and is_backward else ANY, True) for x in shaped]


@_follows(
    scans.linear_attention, scans.linear_attention_backward, scans.causal_convolution, scans.causal_convolution_backward
)
def _scan(operator: Operator, operands: Sequence[Padded], lengths: Lengths) -> Results | None:
    """Each position sees only earlier ones. The last state has seen the padding, so nothing may read it."""
    call, names = operator.call, operand_names(operator.call)
    if (axis := _lone(operands[0], call.operands[0], 1, lengths)) is None:
        return None
    require(all(set(x.axes) <= {axis} for x in operands) and "state_grad" not in names)
    is_backward = names[0] == "grad"
    require(not is_backward or operands[0].regions[1] == ZERO)
    shaped = (lengths.uniform(Padded(), meta.shape) if meta else None for meta in call.results)
    found = [x and table(x.axes, lambda tails: ZERO if tails and is_backward else ANY, True) for x in shaped]
    return found if is_backward else [found[0], None]
