"""Copies of the logits, and of a tied table's gradient, that a language model's ends can do without."""

from __future__ import annotations

from typing import Any

from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Shape
from autopar.ops.kernels.losses import cross_entropy_gradient, pick, row_logsumexp, row_sum
from autopar.ops.kernels.tables import add_rows
from autopar.passes.editor import Editor, InsertionPoint, before_widening, is_dim, value
from autopar.passes.patterns import CAST, CLONE, VIEW, Named, aten, match

_READERS = {row_logsumexp: (), row_sum: (), pick: (1,), cross_entropy_gradient: (1, 2, 3, 4, 5)}
"""Of the logits, each with its arguments that have one number for each row."""

_SLICED = (VIEW, (CLONE, Named("part", (aten.slice.Tensor, "whole", "dim", "start", "end"))), "_")
_PADDED = (aten.slice_backward.default, (VIEW, "_", "_"), "_", "dim", "start", "end", 1)


def read_narrow_logits(editor: Editor) -> None:
    """Cross-entropy widens half-precision logits itself, a few rows at a time."""
    narrowed: dict[fx.Node, fx.Node] = {}
    for node in editor.calls(*_READERS):
        logits: Any = node.args[0]
        cast = logits.args[0] if logits.target is VIEW else logits
        if before_widening(cast) is cast:
            continue
        place = InsertionPoint(node)
        if logits not in narrowed:
            narrowed[logits] = place.view(before_widening(cast), value(logits).shape)
        args = (narrowed[logits], *node.args[1:])
        if node.target is not cross_entropy_gradient:
            editor.set_args(node, args)
        else:  # The cast back to half precision, which follows, cancels this one.
            editor.replace(node, place.cast(place.call(node.target, value(args[0]), *args), value(node).dtype))


def skip_copy_of_sliced_logits(editor: Editor) -> None:
    """For ``logits[:, :-1].flatten(0, 1)``, the loss of every row is computed, and the small results are sliced."""
    for lse in editor.calls(row_logsumexp):
        logits: Any = lse.args[0]
        is_widened = before_widening(logits) is not logits
        found = match(_SLICED, before_widening(logits))
        if found is None or logits in editor.results or any(user.target not in _READERS for user in logits.users):
            continue
        whole, part = value(found["whole"]), value(found["part"])
        drops_one_end = found["start"] in (0, None) and found["end"] == -1
        if not drops_one_end or is_dim(found["dim"], -1, found["whole"]) or whole.shape[-1] != value(logits).shape[-1]:
            continue
        readers = sorted(logits.users)
        gradients = (node for node in readers if node.target is cross_entropy_gradient)
        padded = {node: _padding_of(editor, node, is_widened, found) for node in gradients}
        if None not in padded.values():
            _read_whole(editor, found["whole"], found["dim"] % whole.ndim, part.shape[:-1], readers, padded)


def _padding_of(editor: Editor, gradient: fx.Node, is_widened: bool, found: dict[str, Any]) -> fx.Node | None:
    """The call that gives the gradient the shape of the whole logits."""
    node = editor.sole_user(gradient) if is_widened else gradient
    if node is None or (is_widened and node.target is not CAST):
        return None
    view = editor.sole_user(node)
    padded = view and editor.sole_user(view)
    is_padding = match(_PADDED, padded, dim=found["dim"], start=found["start"], end=found["end"])
    return padded if is_padding and value(padded) == value(found["whole"]) else None


def _read_whole(editor: Editor, whole: fx.Node, dim: int, kept: Shape, readers: list[fx.Node], padded: Any) -> None:
    rows = value(whole).shape[:-1]
    uncut: dict[fx.Node, fx.Node] = {}

    def pad(place: InsertionPoint, node: Any) -> Any:
        if node is None or node in uncut:
            return uncut.get(node)
        return place.shaped(aten.slice_backward.default, place.view(node, kept), rows, list(rows), dim, 0, -1, 1)

    for node in readers:
        place = InsertionPoint(node)
        args = [whole, *(pad(place, x) if i in _READERS[node.target] else x for i, x in enumerate(node.args) if i)]
        if node in padded:
            editor.replace(padded[node], place.call(node.target, value(whole), *args))
            continue
        result = place.call(node.target, TensorMeta(rows, value(node).dtype), *args)
        cut = place.view(place.shaped(aten.slice.Tensor, result, kept, dim, 0, -1), value(node).shape)
        uncut[cut] = result
        editor.replace(node, cut)


def add_embedding_rows(editor: Editor) -> None:
    """A tied or reused table's rows are added straight into its other gradient."""
    for node in editor.calls(aten.embedding_dense_backward.default):
        grad, ids, _, padding, by_frequency = node.args
        add = editor.sole_user(node)
        found = match((aten.add.Tensor, "left", "right"), add)
        if add is None or found is None or by_frequency or found["left"] is found["right"]:
            continue
        other = found["left"] if found["right"] is node else found["right"]
        if value(other) == value(node):
            editor.replace(add, InsertionPoint(add).call(add_rows, value(add), other, grad, ids, padding, 0))
