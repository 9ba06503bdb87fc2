"""Convolutions that are followed by max pooling."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from autopar.ir.layout.sizes import evaluate, product
from autopar.ops.kernels import norms
from autopar.passes.editor import Editor, InsertionPoint, is_backward, items, value
from autopar.passes.patterns import CLONE, VIEW, aten, match

_POOL, _POOL_BACKWARD = aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default
_CONVOLUTION, _RELU_BACKWARD = aten.convolution.default, aten.threshold_backward.default
_KEEP_LAYOUT = {_CONVOLUTION, _POOL, operator.getitem, norms.batch_normalize, norms.channel_moments}
_KEEP_LAYOUT |= {aten.avg_pool2d.default, aten._adaptive_avg_pool2d.default, aten.native_dropout.default}
_KEEP_LAYOUT |= {aten._to_copy.default, aten.mean.dim, aten.sum.dim_IntList, aten.cat.default}
_FEWEST_ELEMENTS = 2**18
"""In a smaller image the copies cost about what they save."""


def pool_before_relu(editor: Editor) -> None:
    """ReLU and a maximum commute, so ReLU and its backward can run on the pooled, smaller tensor."""
    for pool in editor.calls(_POOL):
        relu: Any = pool.args[0]
        if relu.target is not aten.relu.default or relu in editor.results or 0 not in items(pool):
            continue
        scatters = [user for user in relu.users if user.target is _POOL_BACKWARD]
        gates = [editor.sole_user(scatter) for scatter in scatters]
        indices = items(pool).get(1)
        are_gates = all(match((_RELU_BACKWARD, "_", "relu", 0), gate, relu=relu) for gate in gates)
        if not are_gates or {*relu.users} != {pool, *scatters, *gates} or indices in editor.results:
            continue
        if {*(indices.users if indices else ())} != {*scatters}:  # Among negative entries, the winner changes.
            continue
        x, old = relu.args[0], items(pool)[0]
        editor.set_args(pool, (x, *pool.args[1:]))
        place = InsertionPoint(old)
        pooled = place.call(aten.relu.default, value(old), place.item(pool, 0))
        editor.replace(old, pooled)
        for scatter, gate in zip(scatters, gates, strict=True):
            assert gate is not None
            gated = InsertionPoint(scatter).call(_RELU_BACKWARD, value(pooled), scatter.args[0], pooled, 0)
            editor.set_args(scatter, (gated, x, *scatter.args[2:]))
            editor.replace(gate, scatter)


def _is_image(node: fx.Node) -> bool:
    meta = value(node)
    return (meta[0] if isinstance(meta, tuple) else meta).ndim == 4


def _images_after(editor: Editor, start: fx.Node, seen: set[fx.Node]) -> set[fx.Node] | None:
    """The images computed from ``start`` in forward; ``None`` if any meets an operator that would copy it back."""
    found, waiting = {start}, [start]
    while waiting:
        node = waiting.pop()
        seen.add(node)
        for user in node.users:
            if user in found or is_backward(user) or user.target is VIEW:
                continue
            if user.target not in _KEEP_LAYOUT and torch.Tag.pointwise not in getattr(user.target, "tags", ()):
                return None
            is_reduced = user.target in (aten.mean.dim, aten.sum.dim_IntList) and value(user) != value(node)
            if _is_image(user) and not is_reduced:
                found.add(user)
                waiting.append(user)
    return None if found & editor.results else found


def use_channels_last(editor: Editor) -> None:
    """Max pooling on a CPU is ten times as fast with the channels innermost, and convolutions keep that order."""
    seen: set[fx.Node] = set()
    for node in editor.calls(_CONVOLUTION):
        is_large = evaluate(product(value(node).shape), editor.joint.hints) >= _FEWEST_ELEMENTS
        if node in seen or is_backward(node) or not _is_image(node) or not is_large:
            continue
        images = _images_after(editor, node, seen)
        if images is None or not any(image.target is _POOL for image in images):
            continue
        x: Any = node.args[0]
        reordered = InsertionPoint(node).call(CLONE, value(x), x, memory_format=torch.channels_last)
        for user in [user for user in x.users if user is node or user.target is aten.convolution_backward.default]:
            editor.set_args(user, [reordered if arg is x else arg for arg in user.args])
        for view in sorted(user for image in images for user in image.users if user.target is VIEW):
            image = view.args[0]
            copy = InsertionPoint(view).call(CLONE, value(image), image, memory_format=torch.contiguous_format)
            editor.set_args(view, (copy, *view.args[1:]))
