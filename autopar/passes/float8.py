"""With ``precision="fp8"`` or ``"fp8-rowwise"``, compute the large linear layers and the routed experts in float8.

This happens before the search and looks only at the weights' sizes, so every plan rounds the same values.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ops.kernels import float8
from autopar.ops.kernels.experts.operators import experts, experts_backward
from autopar.ops.kernels.head import head_loss
from autopar.ops.kernels.losses import row_logsumexp
from autopar.ops.kernels.scores import token_scores
from autopar.passes.editor import Editor, InsertionPoint, is_backward, value

aten = torch.ops.aten

ALWAYS_LARGE, NEVER_LARGE = 1024, 16
"""Between these, a weight is large if its shorter side is at least a quarter of the model's longest such side."""


class Matrix(NamedTuple):
    node: Any
    is_flipped: bool

    @classmethod
    def of(cls, node: Any) -> Matrix:
        is_flipped = False
        while _is_transposition(node):
            node, is_flipped = node.args[0], not is_flipped
        return cls(node, is_flipped)

    @property
    def T(self) -> Matrix:
        return Matrix(self.node, not self.is_flipped)

    @property
    def shape(self) -> tuple[Any, ...]:
        return value(self.node).shape[:: -1 if self.is_flipped else 1]


class Product(NamedTuple):
    """The node's value is ``left @ right``, or its transpose."""

    node: fx.Node
    left: Matrix
    right: Matrix
    is_flipped: bool


def _is_transposition(node: Any) -> bool:
    if node.target is aten.permute.default:
        return [dim % 2 for dim in node.args[1]] == [1, 0]
    return node.target is aten.t.default or (node.target is aten.transpose.int and sum(node.args[1:]) % 2 == 1)


def _readings(node: fx.Node) -> Iterator[Product]:
    left, right = map(Matrix.of, node.args[-2:])
    if value(node).dtype != torch.bfloat16 or node.kwargs:
        return
    if node.target is aten.mm.default:
        yield from (Product(node, left, right, False), Product(node, right.T, left.T, True))
    elif value(node.args[0]) == TensorMeta(right.shape[1:], torch.bfloat16):
        yield Product(node, left, right, False)


def use_float8(editor: Editor) -> None:
    if editor.settings.float8 is None:
        return
    layers = _large_layers(editor)
    routed = [node for node in editor.calls(experts, experts_backward) if value(node)[0].dtype == torch.bfloat16]
    for node in routed:
        editor.set_args(node, (*node.args, True))
    if not layers and not routed:
        logging.getLogger("autopar").warning("No linear layer is large enough for float8, so all run in bf16.")
    writer = _Float8Rewriter(editor, editor.settings.float8 == "rowwise")
    weights, inputs = set(), set()
    for found in layers:
        # An operand may be the result of a layer that has been replaced since.
        layer = next(product for product in _readings(found.node) if product.is_flipped == found.is_flipped)
        weights.add(layer.right.T)
        inputs.add((layer.left, layer.right.shape[1]))
        writer.forward(layer)
    for node in filter(is_backward, list(editor.calls(aten.mm.default))):
        for product in _readings(node):
            if product.right in weights:
                writer.input_gradient(product)
                break
            if (product.right, product.left.shape[0]) in inputs:
                writer.weight_gradient(product)
                break


def _large_layers(editor: Editor) -> list[Product]:
    joint = editor.joint
    weights = {node for node, source in joint.sources.items() if source.kind == "parameter"}
    for node in joint.graph.nodes:
        if node.all_input_nodes and weights.issuperset(node.all_input_nodes):
            weights.add(node)
    layers = [
        product
        for node in editor.calls(aten.mm.default, aten.addmm.default)
        for product in (() if is_backward(node) else _readings(node))
        if product.right.node in weights
        and product.left.node not in weights
        and all(isinstance(size, int) and size % float8.ALIGNMENT == 0 for size in product.right.shape)
    ]
    heads = _heads(editor)
    layers = [layer for layer in layers if layer.node not in heads]
    widest = max((min(layer.right.shape) for layer in layers), default=0)
    least = max(min(ALWAYS_LARGE, widest // 4), NEVER_LARGE + 1)
    return [layer for layer in layers if min(layer.right.shape) >= least]


def _heads(editor: Editor) -> set[fx.Node]:
    """The last products of a model that looks tokens up or has classes. Their logits need the precision."""
    if not any(editor.calls(aten.embedding.default, row_logsumexp)):
        return set()
    calls = editor.calls(aten.mm.default, aten.addmm.default, head_loss, token_scores)
    products = {node for node in calls if not is_backward(node)}
    feeding: set[fx.Node] = set()
    for node in reversed(editor.joint.graph.nodes):
        if node in products or node in feeding:
            feeding.update(node.all_input_nodes)
    return products - feeding


class _Float8Rewriter:
    def __init__(self, editor: Editor, is_rowwise: bool) -> None:
        self._editor, self._is_rowwise = editor, is_rowwise
        self._gradient_dtype = float8.E4M3 if is_rowwise else float8.E5M2
        self._made: dict[tuple[Any, ...], fx.Node] = {}

    def forward(self, layer: Product) -> None:
        self._place = InsertionPoint(layer.node)
        bias = layer.node.args[0] if layer.node.target is aten.addmm.default else None
        x = self._rounded(layer.left, 0, float8.E4M3)
        self._replace(layer, float8.linear, *x, *self._weight(layer.right.T), bias)

    def input_gradient(self, product: Product) -> None:
        self._place = InsertionPoint(product.node)
        weight, scale = self._weight(product.right)
        grad = self._rounded(product.left, 0, self._gradient_dtype, scale)
        self._replace(product, float8.input_gradient, *grad, weight, scale)

    def weight_gradient(self, product: Product) -> None:
        self._place = InsertionPoint(product.node)
        x, scale = self._rounded(product.right, 0, float8.E4M3)
        grad = self._rounded(product.left.T, 1, self._gradient_dtype, scale)
        self._replace(product, float8.weight_gradient, *grad, x, scale, torch.bfloat16)

    def _replace(self, product: Product, target: Any, *args: Any) -> None:
        meta = TensorMeta((product.left.shape[0], product.right.shape[1]), torch.bfloat16)
        result = self._node(Matrix(self._place.call(target, meta, *args), product.is_flipped))
        self._editor.replace(product.node, result)

    def _weight(self, weight: Matrix) -> tuple[fx.Node, fx.Node]:
        """The product rounds it, so that the planner sees a weight like any other."""
        return self._node(weight), self._scale(weight, 0, float8.E4M3, None)

    def _rounded(self, x: Matrix, dim: int, dtype: torch.dtype, factor: Any = None) -> tuple[fx.Node, fx.Node]:
        factor = factor if self._is_rowwise else None
        scale, meta = self._scale(x, dim, dtype, factor), TensorMeta(value(x.node).shape, dtype)
        values = self._once(float8.quantize, meta, x.node, scale, self._own_dim(x, dim), dtype, factor)
        return self._node(Matrix(values, x.is_flipped)), scale

    def _scale(self, x: Matrix, dim: int, dtype: torch.dtype, factor: Any) -> fx.Node:
        meta = TensorMeta((x.shape[dim],) if self._is_rowwise else (), torch.float32)
        return self._once(float8.scale, meta, x.node, self._own_dim(x, dim), dtype, factor)

    def _own_dim(self, x: Matrix, dim: int) -> int | None:
        return dim ^ x.is_flipped if self._is_rowwise else None

    def _node(self, x: Matrix) -> fx.Node:
        return self._place.transpose(x.node) if x.is_flipped else x.node

    def _once(self, target: Any, meta: TensorMeta, *args: Any) -> fx.Node:
        if (target, *args) not in self._made:
            self._made[target, *args] = self._place.call(target, meta, *args)
        return self._made[target, *args]
