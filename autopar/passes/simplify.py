"""Calls that change nothing, and gradients of slices that only fill each other's zeros."""

from __future__ import annotations

from typing import Any

from torch import fx

from autopar.ir.layout.sizes import Size, plain
from autopar.passes.editor import Editor, InsertionPoint, before_widening, value
from autopar.passes.patterns import ADD, CAST, DIV, MUL, POW, VIEW, aten, match

_NEUTRAL = {**dict.fromkeys((*ADD, aten.sub.Tensor, aten.sub.Scalar), 0), **dict.fromkeys((*MUL, *DIV, POW), 1)}
_RESIZING = (aten.slice.Tensor, aten.slice_backward.default, aten.expand.default)
"""These do nothing if the shape stays."""

_TO_THE_END = 2**62


def drop_identities(editor: Editor) -> None:
    for node in editor.calls(*_NEUTRAL, CAST, VIEW, *_RESIZING):
        same = _simpler(node)
        if same is not None and value(same) == value(node):
            editor.replace(node, same)


def _simpler(node: Any) -> fx.Node | None:
    operand, result = node.args[0], value(node)
    if node.target in _NEUTRAL:
        other = node.args[1]
        return operand if isinstance(other, (int, float)) and other == _NEUTRAL[node.target] else None
    if node.target in _RESIZING:
        return operand
    if node.target is VIEW:
        is_needless = operand.target is VIEW or value(operand) == result
        return InsertionPoint(node).view(operand, result.shape) if is_needless else None
    narrow = before_widening(operand.args[0] if operand.target is VIEW else operand)
    return InsertionPoint(node).view(narrow, result.shape) if value(narrow).dtype == result.dtype else None


def join_parts_in_place(editor: Editor) -> None:
    """A tensor that is cut along its first dimension and put together again is only viewed, and can stay split."""
    for node in editor.calls(aten.cat.default, aten.stack.default):
        args: Any = node.args
        parts, count, first = args[0], len(args[0]), args[0][0]
        if any(args[1:]) or not first.args or not isinstance(whole := first.args[0], fx.Node):
            continue
        if node.target is aten.stack.default and value(first).ndim and isinstance(step := value(first).shape[0], int):
            fits = all(
                match((aten.slice.Tensor, "x", 0, i * step, (i + 1) * step), x, x=whole) for i, x in enumerate(parts)
            )
            fits = fits and value(whole).shape[0] == count * step
        else:
            is_cut = node.target is aten.cat.default and whole.target is aten.unbind.int and not any(whole.args[1:])
            fits = is_cut and len(value(whole)) == count and all(x.args == (whole, i) for i, x in enumerate(parts))
            whole = whole.args[0] if fits else whole
        if fits and node not in editor.results:
            editor.replace(node, InsertionPoint(node).view(whole, value(node).shape))


def span(start: Any, end: Any, length: Size) -> tuple[Size, Size] | None:
    """A slice's bounds counted from the front; ``None`` where that depends on a size that varies."""
    if isinstance(length, int) and all(bound is None or isinstance(bound, int) for bound in (start, end)):
        first, last, _ = slice(start, end).indices(length)
        return first, max(first, last)
    if start in (0, None) and (end is None or end == length or (isinstance(end, int) and end >= _TO_THE_END)):
        return 0, plain(length)
    return None


def concatenate_slice_gradients(editor: Editor) -> None:
    """The gradients of slices that cover a tensor between them are concatenated, not padded and added."""
    sums: dict[tuple[fx.Node, int], dict[Size, tuple[Size, fx.Node]]] = {}
    for node in editor.calls(aten.slice_backward.default):
        args: Any = node.args
        _, shape, dim, start, end, step = args
        bounds, add = span(start, end, shape[dim]), editor.sole_user(node)
        if step == 1 and bounds and bounds[0] != bounds[1] and add and add.target is aten.add.Tensor:
            sums.setdefault((editor.whole_sum(add), dim % len(shape)), {})[bounds[0]] = bounds[1], node
    for (_, dim), starting_at in sums.items():
        reached, pieces = 0, []
        while reached in starting_at:
            reached, piece = starting_at.pop(reached)
            pieces.append(piece)
        if pieces and reached == value(pieces[0]).shape[dim] and (terms := editor.summands(*pieces)):
            terms.become(terms.place.call(aten.cat.default, value(pieces[0]), [p.args[0] for p in pieces], dim))
