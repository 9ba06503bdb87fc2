"""``GraphBuilder``: the calls that tracing and the passes both add to a joint graph."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Shape

aten = torch.ops.aten


class GraphBuilder(ABC):
    """Views and casts that would change nothing make no node."""

    @abstractmethod
    def call(self, target: Any, result: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        """``result`` becomes its ``meta["value"]``."""

    def shaped(self, target: Any, node: Any, shape: Shape, *args: Any) -> fx.Node:
        """A call whose result has the dtype of its first operand."""
        return self.call(target, TensorMeta(shape, node.meta["value"].dtype), node, *args)

    def item(self, node: fx.Node, index: int) -> fx.Node:
        return self.call(operator.getitem, node.meta["value"][index], node, index)

    def view(self, node: Any, shape: Shape) -> fx.Node:
        node = node.args[0] if node.target is aten.view.default else node
        return node if node.meta["value"].shape == shape else self.shaped(aten.view.default, node, shape, list(shape))

    def expand(self, node: fx.Node, shape: Shape) -> fx.Node:
        return node if node.meta["value"].shape == shape else self.shaped(aten.expand.default, node, shape, list(shape))

    def permute(self, node: fx.Node, order: list[int]) -> fx.Node:
        shape = tuple(node.meta["value"].shape[dim] for dim in order)
        return node if order == sorted(order) else self.shaped(aten.permute.default, node, shape, order)

    def transpose(self, node: Any) -> fx.Node:
        """Of a matrix."""
        if node.target is aten.t.default:
            return node.args[0]
        return self.shaped(aten.t.default, node, node.meta["value"].shape[::-1])

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        if (meta := node.meta["value"]).dtype == dtype:
            return node
        return self.call(aten._to_copy.default, TensorMeta(meta.shape, dtype), node, dtype=dtype)
