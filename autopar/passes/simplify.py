"""Calls that change nothing, and gradients of slices that only fill each other's zeros."""

from __future__ import annotations

from typing import Any

from torch import fx

from autopar.ir.layout.sizes import Size, plain
from autopar.passes.editor import Editor, InsertionPoint, before_widening, value
from autopar.passes.patterns import ADD, CAST, DIV, MUL, POW, VIEW, aten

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
