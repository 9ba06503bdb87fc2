"""The rotary embedding ``x * cos + rotate_half(x) * sin``, and its backward, as one call each."""

from __future__ import annotations

from typing import Any

from torch import fx

from autopar.ops.kernels.activations import rotate
from autopar.passes.editor import Editor, is_dim, value
from autopar.passes.patterns import MUL, Named, aten, match
from autopar.passes.simplify import span

_SECOND = Named("second", (aten.slice.Tensor, "source", "_", "_", "_"))
_FIRST = Named("first", (aten.slice.Tensor, "source", "_", "_", "_"))
_ROTATED = (aten.cat.default, [(aten.neg.default, _SECOND), _FIRST], "dim")
_ROTATED_BACK = (aten.cat.default, [_SECOND, (aten.neg.default, _FIRST)], "dim")


def fuse_rotations(editor: Editor) -> None:
    for node in editor.calls(aten.cat.default):
        if (x := _source(_ROTATED, node)) and (term := editor.sole_user(node)):
            found = match((MUL, "rotated", "sin"), term, rotated=node)
            if found:
                _fuse(editor, x, found["sin"], term, transposed=False)
        elif (product := _source(_ROTATED_BACK, node)) and match((MUL, "_", "_"), product):
            for x, sin in (product.args, product.args[::-1]):
                if value(x) == value(node) and _fuse(editor, x, sin, node, transposed=True):
                    break


def _source(pattern: Any, node: fx.Node) -> Any:
    """The tensor whose halves ``node`` swaps."""
    found = match(pattern, node)
    if found is None or value(found["source"]) != value(node) or not is_dim(found["dim"], -1, node):
        return None
    width = value(node).shape[-1]
    if not isinstance(width, int) or width % 2:
        return None
    halves = (found["first"], (0, width // 2)), (found["second"], (width // 2, width))
    fits = all(is_dim(h.args[1], -1, node) and span(h.args[2], h.args[3], width) == bounds for h, bounds in halves)
    return found["source"] if fits else None


def _is_table(table: Any, x: fx.Node) -> bool:
    meta = value(table)
    return meta is not None and meta.dtype == value(x).dtype and meta.shape[-1:] == value(x).shape[-1:]


def _fuse(editor: Editor, x: fx.Node, sin: Any, term: fx.Node, transposed: bool) -> bool:
    """``term`` is the part of the sum with the sine."""
    if not _is_table(sin, x) or value(term) != value(x) or not value(x).dtype.is_floating_point:
        return False
    for other in list(x.users):
        found = match((MUL, "x", "cos"), other, x=x)
        if found and _is_table(found["cos"], x) and (terms := editor.summands(term, other)):
            terms.become(terms.place.call(rotate, value(x), x, found["cos"], sin, transposed))
            return True
    return False
