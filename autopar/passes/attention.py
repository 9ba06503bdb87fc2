"""Attention as eager mode would call it. Under tracing, libraries pass a dense mask and repeat the key heads."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ops.kernels.activations import rotate
from autopar.ops.kernels.attention import TENSORS, attention, attention_backward
from autopar.ops.kernels.attention.backends import is_as_written
from autopar.ops.kernels.attention.local import AttentionSettings
from autopar.passes.editor import Editor, InsertionPoint, is_dim, items, value
from autopar.passes.masks import MaskReader
from autopar.passes.patterns import CAST, CLONE, SUM, VIEW, Named, aten, match

_EXPANDED = Named("expanded", (aten.expand.default, "heads", "_"))
_GROUP_SUM = (SUM, (VIEW, "_", "_"), ["dim"], True)


def settings_of(node: Any) -> AttentionSettings:
    return AttentionSettings(*node.args[TENSORS[node.target] :])


def change_settings(editor: Editor, node: Any, **changes: Any) -> None:
    editor.set_args(node, (*node.args[: TENSORS[node.target]], *settings_of(node)._replace(**changes).arguments))


def pair_random_draws(editor: Editor) -> None:
    """Attention is random only with dropout, and then its backward must draw what its forward drew."""
    for node in editor.calls(attention, attention_backward):
        if not settings_of(node).dropout:
            node.meta.pop("random", None)
        elif node.target is attention_backward:
            lse: Any = node.args[5]
            node.meta["random"] = lse.args[0].meta["random"]


def keep_mask_structure(editor: Editor) -> None:
    """A mask that is understood becomes a ``Pattern``, and is never built."""
    reader, found = MaskReader(), {}
    for node in editor.calls(attention, attention_backward):
        settings = settings_of(node)
        mask = settings.mask
        if mask is None or settings.mask_gradient:
            continue
        query, key = (value(x) for x in node.args[node.target is attention_backward :][:2])
        question = mask, query.shape[2], key.shape[2], not is_as_written(settings.kernels)
        if question not in found:
            found[question] = reader.pattern(*question, InsertionPoint(node if mask.op == "placeholder" else mask.next))
        if (pattern := found[question]) is not None:
            causal = pattern.high == 0
            changes = pattern._replace(high=None if causal else pattern.high)._asdict()
            change_settings(editor, node, mask=None, causal=causal, **changes)
        elif mask.target is aten.expand.default and value(mask.args[0]).ndim == 4:
            change_settings(editor, node, mask=mask.args[0])


def _unrepeated(node: Any) -> fx.Node | None:
    """The (batch, heads, 1, length, width) tensor whose heads ``node`` repeats."""
    node = node.args[0] if node.target is CAST else node
    found = match((VIEW, (CLONE, _EXPANDED), "_"), node) or match((VIEW, _EXPANDED, "_"), node)
    if found is None or value(found["heads"]).ndim != 5 or value(found["expanded"]).ndim != 5:
        return None
    batch, heads, _, length, width = value(found["expanded"]).shape
    shape = value(node).shape
    fits = value(found["heads"]).shape == (batch, heads, 1, length, width)
    return found["heads"] if fits and (shape[0], *shape[2:]) == (batch, length, width) else None


def _group_sum(editor: Editor, gradient: fx.Node, heads: fx.Node) -> fx.Node | None:
    """The call that sums a gradient over each head's copies, if nothing else reads the gradient."""
    grouped = editor.sole_user(gradient)
    grouped = editor.sole_user(grouped) if grouped and grouped.target is CAST else grouped
    total = grouped and editor.sole_user(grouped)
    found = match(_GROUP_SUM, total)
    return total if found and value(total) == value(heads) and is_dim(found["dim"], 2, heads) else None


def share_key_heads(editor: Editor) -> None:
    for node in editor.calls(attention):
        key, val = map(_unrepeated, node.args[1:3])
        if key is None or val is None or value(key).shape[1] != value(val).shape[1]:
            continue
        readers: Any = node.all_input_nodes[0].users
        backwards = [user for user in readers if user.target is attention_backward and user.args[1:4] == node.args[:3]]
        sums = [
            {i: _group_sum(editor, item, (key, val)[i - 1]) for i, item in items(backward).items() if i in (1, 2)}
            for backward in backwards
        ]
        if any(None in found.values() for found in sums):
            continue
        place, dtype = InsertionPoint(node), value(node.args[0]).dtype
        shared = [place.cast(_without_group(place, heads), dtype) for heads in (key, val)]
        editor.set_args(node, (node.args[0], *shared, *node.args[3:]))
        for backward, found in zip(backwards, sums, strict=True):
            editor.set_args(backward, (*backward.args[:2], *shared, *backward.args[4:]))
            backward.meta["value"] = (value(backward)[0], *map(value, shared), value(backward)[3])
            for index, total in found.items():
                assert total is not None
                gradient = items(backward)[index]
                gradient.meta["value"] = value(backward)[index]
                place = InsertionPoint(total)
                editor.replace(total, place.view(place.cast(gradient, value(total).dtype), value(total).shape))


def _without_group(place: InsertionPoint, heads: Any) -> fx.Node:
    batch, count, _, length, width = value(heads).shape
    wanted = TensorMeta((batch, count, length, width), value(heads).dtype)
    if heads.target is aten.unsqueeze.default and value(heads.args[0]) == wanted:
        return heads.args[0]
    return place.view(heads, wanted.shape)


def drop_gradient_copies(editor: Editor) -> None:
    """Attention's gradients lie as (batch, length, heads, width) already, and a rotation keeps them so."""
    for node in editor.calls(CLONE):
        found = match((CLONE, (aten.transpose.int, "source", 1, 2)), node)
        source = found and found["source"]
        while source and source.target in (rotate, VIEW) and value(source) == value(source.args[0]):
            source = source.args[0]
        if source and match((operator.getitem, "call", "_"), source) and source.args[0].target is attention_backward:
            editor.replace(node, node.all_input_nodes[0])
