"""Which node a tensor holds now, when tensors share memory and are written in place.

Tensors that share memory form a tree of views. A write travels up to the root as scatters; the other views then
count as stale, and are derived again when they are next read.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autopar.capture.blame import Refusal
from autopar.capture.writer import Writer
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Shape, Size, product

aten = torch.ops.aten

RESHAPES = frozenset(
    {aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default}
    | {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}
)
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
_OWN_INVERSES = (aten.t.default, aten.transpose.int)
_REINTERPRETATIONS = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
    aten._conj.default: aten._conj.default,
    aten._neg_view.default: aten._neg_view.default,
}


@dataclass(frozen=True, slots=True)
class ViewStep:
    """A view operator, with its arguments after the first. ``index`` picks one of several results."""

    target: Any
    args: tuple[Any, ...]
    value: Any
    index: int | None = None


class Alias:
    __slots__ = ("is_hooked", "layout", "node", "parent", "root", "step", "version")

    def __init__(self, node: fx.Node, parent: Alias | None = None, step: ViewStep | None = None) -> None:
        self.node, self.parent, self.step = node, parent, step
        self.root: Alias | None = parent and (parent.root or parent)
        self.version: int = self.root.version if self.root else 0
        self.is_hooked = False
        self.layout: Any = None
        """A root's strides while it was traced, which give ``as_strided`` its meaning."""

    def read(self, writer: Writer) -> fx.Node:
        if self.root is not None and self.version != self.root.version:
            assert self.parent is not None and self.step is not None
            self.node, self.version = apply(writer, self.step, self.parent.read(writer)), self.root.version
        return self.node

    def write(self, writer: Writer, node: fx.Node) -> None:
        if self.parent is None or self.step is None:
            self.version += 1
        else:
            self.parent.write(writer, _scatter(writer, self.step, self.parent.read(writer), node))
            self.version = self.parent.version
        self.node = node


def apply(writer: Writer, step: ViewStep, base: fx.Node) -> fx.Node:
    """The node of a view. Views that change nothing, or undo the one before, make no node."""
    target = step.target
    if step.index is not None:
        return writer.item(writer.call(target, step.value, base, *step.args), step.index)
    shape = step.value.shape
    if target in RESHAPES:
        return writer.view(base, shape)
    if target is aten.as_strided.default:
        flat = _in_memory_order(writer, step, base)
        if _is_reshape(step, base):
            return writer.view(flat, shape)
        return writer.shaped(aten.index.Tensor, flat, shape, [_positions(writer, shape, *step.args[:2])])
    if target is aten.expand.default:
        return writer.expand(base, shape)
    if target is aten.slice.Tensor and shape == base.meta["value"].shape:
        return base
    if target in _OWN_INVERSES and base.target is target and base.args[1:] == step.args:
        return base.all_input_nodes[0]
    return writer.call(target, step.value, base, *step.args)


def _scatter(writer: Writer, step: ViewStep, base: fx.Node, part: fx.Node) -> fx.Node:
    """``base``, with ``part`` in the place that ``step`` looks at."""
    target, value = step.target, base.meta["value"]
    shape = value.shape
    if target in RESHAPES or target is aten.unsqueeze.default:
        return writer.view(part, shape)
    if target in _OWN_INVERSES:
        return apply(writer, ViewStep(target, step.args, value), part)
    if target is aten.permute.default:
        return writer.permute(part, _inverse([dim % len(shape) for dim in step.args[0]]))
    if target in (aten.slice.Tensor, aten.expand.default) and product(shape) == product(part.meta["value"].shape):
        return writer.view(part, shape)
    if target in _SCATTERS:
        return writer.shaped(_SCATTERS[target], base, shape, part, *step.args)
    if target in _REINTERPRETATIONS:
        return writer.call(_REINTERPRETATIONS[target], value, part)
    if target is aten.view.dtype:
        return writer.call(target, value, part, value.dtype)
    if target is aten.unbind.int:
        return writer.shaped(aten.select_scatter.default, base, shape, part, *(step.args or (0,)), step.index)
    if target in (aten.split.Tensor, aten.split_with_sizes.default):
        dim = step.args[1] if len(step.args) > 1 else 0
        start = sum(piece.shape[dim] for piece in step.value[: step.index])
        end = start + step.value[step.index].shape[dim]
        return writer.shaped(aten.slice_scatter.default, base, shape, part, dim, start, end)
    if target is aten.as_strided.default:
        if not _is_reshape(step, base):
            flat, positions = _in_memory_order(writer, step, base), _positions(writer, step.value.shape, *step.args[:2])
            part = writer.shaped(aten.index_put.default, flat, (product(shape),), [positions], part)
        order = step.args[2]
        return writer.permute(writer.view(part, tuple(shape[dim] for dim in order)), _inverse(order))
    raise Refusal(f"writes in place through a view made by {target}")


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _in_memory_order(writer: Writer, step: ViewStep, root: fx.Node) -> fx.Node:
    """The root's elements in the order of its traced memory."""
    return writer.view(writer.permute(root, step.args[2]), (product(root.meta["value"].shape),))


def _is_reshape(step: ViewStep, root: fx.Node) -> bool:
    """Whether an ``as_strided`` takes all of the root's memory in order, as it does inside adaptive pooling."""
    (strides, offset, _), shape = step.args, step.value.shape
    is_dense = all(size == 1 or strides[dim] == product(shape[dim + 1 :]) for dim, size in enumerate(shape))
    return is_dense and offset == 0 and product(shape) == product(root.meta["value"].shape)


def _positions(writer: Writer, shape: Shape, strides: Shape, offset: Size) -> fx.Node:
    """Where in that memory each element of a view lies."""
    total = writer.call(aten.full.default, TensorMeta((), torch.int64), [], offset, dtype=torch.int64)
    for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        steps = writer.call(aten.arange.default, TensorMeta((size,), torch.int64), size, dtype=torch.int64)
        steps = writer.shaped(aten.mul.Tensor, steps, (size,), stride)
        total = writer.shaped(aten.add.Tensor, writer.view(total, (*shape[:dim], 1)), shape[: dim + 1], steps)
    return total
