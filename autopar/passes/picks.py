"""Indexing that takes from each row its own entries, as ``x[torch.arange(len(x)), last]`` does.

As an index, any row might read any other. As a gather along the next dimension, the rows can be split.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Shape, Size
from autopar.passes.editor import Editor, InsertionPoint, value
from autopar.passes.patterns import VIEW, aten

_RANGES = (aten.arange.start, aten.arange.start_step)


def pick_within_rows(editor: Editor) -> None:
    for node in editor.calls(aten.index.Tensor, aten.index_put.default):
        args: Any = node.args
        base, indices, *written = args
        if len(indices) != 2 or None in indices:
            continue
        (rows, length, *rest), (numbers, ids) = value(base).shape, indices
        ndim, given = value(numbers).ndim, value(ids).shape
        numbers_rows = value(numbers).shape in ((rows,), (rows, 1)) and is_arange(numbers)
        if not numbers_rows or len(given) > ndim or (len(given) == ndim and given[0] not in (1, rows)):
            continue
        count = given[-1] if given and ndim == 2 else 1
        picked, place = (rows, count, *rest), InsertionPoint(node)
        as_indexed = picked if ndim == 2 else (rows, *rest)
        ids = _broadcast(place, _from_the_front(place, ids, length), as_indexed[:ndim])
        ids = _broadcast(place, place.view(ids, (rows, count, *[1] * len(rest))), picked)
        if written:
            source = place.view(_broadcast(place, written[0], as_indexed), picked)
            target = aten.scatter_add.default if any(written[1:]) else aten.scatter.src
            editor.replace(node, place.call(target, value(node), base, 1, ids, source))
        else:
            editor.replace(node, place.view(place.shaped(aten.gather.default, base, picked, 1, ids), as_indexed))


def is_arange(node: Any) -> bool:
    """Whether it holds 0, 1, 2 and so on, in any shape."""
    while node.target in (VIEW, aten.unsqueeze.default):
        node = node.args[0]
    return node.target is aten.arange.default or (node.target in _RANGES and node.args[::2] in ((0,), (0, 1)))


def _from_the_front(place: InsertionPoint, ids: fx.Node, length: Size) -> fx.Node:
    ids = place.cast(ids, torch.int64)
    is_negative = place.call(aten.lt.Scalar, TensorMeta(value(ids).shape, torch.bool), ids, 0)
    wrapped = place.call(aten.add.Tensor, value(ids), ids, length)
    return place.call(aten.where.self, value(ids), is_negative, wrapped, ids)


def _broadcast(place: InsertionPoint, node: fx.Node, shape: Shape) -> fx.Node:
    return place.expand(place.view(node, value(node).shape[max(value(node).ndim - len(shape), 0) :]), shape)
