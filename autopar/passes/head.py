"""A linear layer whose result only feeds a cross-entropy becomes one chunked call.

Where backward brings just one number, such as the weight of a scalar loss, forward takes the gradients for a weight of
one, and backward rescales them. Otherwise backward computes each chunk's logits again.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ops.kernels.head import Head, head_loss, rescaled
from autopar.ops.kernels.library import wide
from autopar.ops.kernels.losses import cross_entropy_gradient, pick, row_logsumexp, row_sum
from autopar.passes.editor import Editor, InsertionPoint, is_backward, value
from autopar.passes.patterns import CAST, CLONE, DIV, MUL, SUM, VIEW, aten, match

FEWEST_CLASSES = 512
"""With fewer, or with under two for each of the layer's inputs, the logits are not worth avoiding."""

_MOST_COPIED_IN_A_ROW = 24
_STATISTICS = (row_logsumexp, pick, row_sum)
_TRANSPOSITIONS = (aten.transpose.int, aten.permute.default)
_MOVES = (VIEW, CLONE, CAST, aten.expand.default, aten.unsqueeze.default, aten.slice_backward.default, aten.neg.default)
_D_X, _D_WEIGHT, _D_BIAS = _GRADIENTS = (3, 4, 5)
"""Their places among the results of ``head_loss``."""
_LayerGradients = dict[fx.Node, tuple[int, bool]]
"""Each reader of the product's gradient, as a result of ``head_loss`` and whether it is that one transposed."""


class _Chain(NamedTuple):
    """Calls from a product to the logits, or from the logits' gradient to the product's."""

    nodes: list[Any]
    factors: list[float]
    """The constant factors before and after each ``tanh``."""


def _chain(nodes: list[Any], layer: fx.Node) -> _Chain | None:
    """``None`` unless the calls leave every element in its place, and only scale or cap it."""
    classes, dtype = value(layer).shape[-1], value(layer).dtype
    if any(value(node).dtype not in (dtype, torch.float32, torch.float64) for node in nodes):
        return None
    factors, order = [1.0], list(range(value(nodes[0]).ndim))
    for node in nodes[1:]:
        if node.target is aten.permute.default:
            order = [order[dim] for dim in node.args[1]]
        elif node.target is aten.transpose.int:
            order[node.args[1]], order[node.args[2]] = order[node.args[2]], order[node.args[1]]
        elif node.target is VIEW:
            if order != sorted(order) or value(node).shape[-1] != classes:
                return None
            order = list(range(value(node).ndim))
        elif node.target in MUL | DIV:
            factors[-1] *= node.args[1] if node.target in MUL else 1 / node.args[1]
        elif node.target in (aten.tanh.default, aten.tanh_backward.default):
            factors.append(1.0)
    return _Chain(nodes, factors) if order == sorted(order) and len(factors) <= 2 else None


def _is_link(node: fx.Node) -> bool:
    if node.target in MUL | DIV:
        return isinstance(node.args[1], (int, float)) and node.args[1] != 0
    return node.target in (VIEW, CLONE, CAST, *_TRANSPOSITIONS, aten.tanh.default, aten.tanh_backward.default)


def _untransposed(node: Any) -> tuple[Any, bool]:
    is_transposed = False
    while node.target is aten.t.default:
        node, is_transposed = node.args[0], not is_transposed
    return node, is_transposed


def _layer_gradients(editor: Editor, gradient: fx.Node, layer: Any) -> _LayerGradients:
    """Empty if anything else reads the product's gradient."""
    (x, x_transposed), (weight, transposed) = map(_untransposed, layer.args[-2:])
    kinds = {
        ((gradient, False), (weight, not transposed)): (_D_X, False),
        ((gradient, True), (x, x_transposed)): (_D_WEIGHT, False),
        ((x, not x_transposed), (gradient, False)): (_D_WEIGHT, True),
    }
    found, pending = {}, [gradient]
    while pending:
        if (node := pending.pop()) in editor.results:
            return {}
        for user in node.users:
            if user.target is aten.t.default:
                pending.append(user)
            elif user.target is aten.mm.default and (kind := kinds.get(tuple(map(_untransposed, user.args)))):  # type: ignore[arg-type]
                found[user] = kind
            elif node is gradient and match((SUM, "_", [0], True), user):
                found[user] = (_D_BIAS, False)
            else:
                return {}
    return found


def _counted(place: InsertionPoint, target: Any) -> fx.Node | None:
    """The rows whose loss is not masked. The target was filled for the others, and then perhaps padded."""
    meta = TensorMeta(value(target).shape, torch.bool)
    if target.target is aten.masked_fill.Scalar:
        return place.call(aten.logical_not.default, meta, target.args[1])
    inner = _counted(place, target.args[0]) if target.target in (VIEW, aten.slice_backward.default) else None
    return inner and place.call(target.target, meta, inner, *target.args[1:])


class _Hoist:
    """The scales of a gradient as backward's one scalar times something that forward can know before the logits."""

    def __init__(self, layer: fx.Node, anchor: fx.Node) -> None:
        self._layer, self._anchor = layer, anchor
        self._known: dict[fx.Node, bool] = {}
        self._copies: dict[fx.Node, fx.Node] = {}
        self.scalars: set[fx.Node] = set()

    def _is_early(self, node: fx.Node, depth: int = 0) -> bool:
        if node not in self._known:
            is_copied = node > self._layer and node.op != "placeholder" and "random" not in node.meta
            is_copied = is_copied and depth < _MOST_COPIED_IN_A_ROW
            self._known[node] = node < self._layer or (
                is_copied and all(self._is_early(operand, depth + 1) for operand in node.all_input_nodes)
            )
        return self._known[node]

    def is_possible(self, node: Any) -> bool:
        late = [operand for operand in node.all_input_nodes if not self._is_early(operand)]
        is_first = late == [node.args[0]] if node.args else False
        is_linear = (
            (node.target in (*_MOVES, *DIV) and is_first and node.args[0] not in node.args[1:])
            or (node.target in MUL and len(late) == 1 and node.args[0] is not node.args[1])
            or (node.target is aten.masked_fill.Scalar and is_first and node.args[2] == 0)
            or (node.target is aten.add.Tensor and len(late) == 2 and value(node).ndim > 0)
        )
        if is_linear and all(map(is_backward, late)):
            return all(map(self.is_possible, late))
        self.scalars.add(node)
        return value(node).ndim == 0 and len(self.scalars) == 1

    def copy(self, node: fx.Node) -> fx.Node:
        if node < self._anchor:
            return node
        if node not in self._copies:
            place, meta = InsertionPoint(self._anchor), value(node)
            if node in self.scalars:
                self._copies[node] = place.call(aten.full.default, meta, [], 1, dtype=meta.dtype)
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), self.copy)
                self._copies[node] = place.call(node.target, meta, *args, **kwargs)
        return self._copies[node]


def fuse_heads(editor: Editor) -> None:
    for lse in editor.calls(row_logsumexp):
        classes, nodes = value(lse.args[0]).shape[-1], [lse.all_input_nodes[0]]
        while _is_link(nodes[0]):
            nodes.insert(0, nodes[0].all_input_nodes[0])
        layer: Any = nodes[0]
        if layer.target not in (aten.mm.default, aten.addmm.default) or layer.kwargs or is_backward(lse):
            continue
        sizes = value(layer.args[-1]).shape
        is_large = all(isinstance(n, int) for n in sizes) and classes == sizes[1] >= max(FEWEST_CLASSES, 2 * sizes[0])
        has_plain_bias = layer.target is aten.mm.default or value(layer.args[0]).shape == (classes,)
        if is_large and has_plain_bias and (chain := _chain(nodes, layer)):
            _fuse(editor, chain)


def _backward_of(editor: Editor, chain: _Chain, gradient: fx.Node) -> tuple[list[fx.Node], _LayerGradients]:
    """The calls from the logits' gradient to the product's, and its readers: none, unless they undo ``chain``."""
    layer, back = chain.nodes[0], [gradient]
    while (user := editor.sole_user(back[-1])) and _is_link(user) and user.args[0] is back[-1]:
        back.append(user)
    reverse = _chain(back, layer)
    capped = [node.args[1] for node in back if node.target is aten.tanh_backward.default]
    is_derivative = (
        reverse is not None
        and len(reverse.factors) == len(chain.factors)
        and math.isclose(math.prod(reverse.factors), math.prod(chain.factors))
        and capped == [node for node in (*chain.nodes, *back) if node.target is aten.tanh.default]
    )
    return back, _layer_gradients(editor, back[-1], layer) if is_derivative else {}


def _fuse(editor: Editor, chain: _Chain) -> None:
    layer, logits = chain.nodes[0], chain.nodes[-1]
    readers = {node.target: node for node in logits.users if node.target in (*_STATISTICS, cross_entropy_gradient)}
    gradient = readers.get(cross_entropy_gradient)
    back, gradients = _backward_of(editor, chain, gradient) if gradient else ([], {})
    if gradient and not gradients:
        return
    inside = {*chain.nodes, *back, *readers.values()}
    if pick not in readers or any(node in editor.results or node.users.keys() - inside for node in chain.nodes):
        return
    anchor = readers[row_logsumexp]
    place, rows = InsertionPoint(anchor), value(layer).shape[:1]
    hoist, target = _Hoist(layer, anchor), readers[pick].args[1]
    if (counted := _counted(InsertionPoint(readers[pick]), target)) is None:
        return
    target, counted = (place.view(hoist.copy(x), rows) for x in (target, counted))
    head = Head(
        layer.args[-2], place.transpose(layer.args[-1]), layer.args[0] if len(layer.args) > 2 else None,
        target, counted,
        hoist.copy(weight) if row_sum in readers and (weight := readers[row_sum].args[1]) else None, None, None, None,
        chain.factors[0] if len(chain.factors) > 1 else 0.0, chain.factors[-1], [row_sum in readers, *[False] * 3],
    )  # fmt: skip
    scales = gradient.args[3:6] if gradient else ()
    # Unscaled, the gradients of fp16 would underflow.
    is_early = value(layer).dtype != torch.float16 and all(hoist.is_possible(x) for x in scales if x)

    def with_gradients(place: InsertionPoint, scales: Any) -> fx.Node:
        wanted = [head.wanted[0], *(index in dict(gradients.values()) for index in _GRADIENTS)]
        softmax, at_target, smooth = (x and place.view(x, rows) for x in scales)
        scaled = head._replace(softmax_scale=softmax, target_scale=at_target, smooth_scale=smooth)
        return _call(place, scaled._replace(wanted=wanted))

    call = with_gradients(place, [x and hoist.copy(x) for x in scales]) if gradient and is_early else _call(place, head)
    for index, node in enumerate(map(readers.get, _STATISTICS)):
        if node is not None:
            editor.replace(node, place.view(place.item(call, index), value(node).shape))
    if gradient and not is_early:
        place = InsertionPoint(gradient)
        call = with_gradients(place, scales)
    for node, (index, is_transposed) in gradients.items():
        result, there, dtype = place.item(call, index), InsertionPoint(node), value(node).dtype
        if is_early:
            result = there.call(rescaled, TensorMeta(value(result).shape, dtype), result, *hoist.scalars, dtype)
        result = there.cast(result, dtype)
        editor.replace(node, there.transpose(result) if is_transposed else there.view(result, value(node).shape))


def _call(place: InsertionPoint, head: Head) -> fx.Node:
    x, weight = value(head.x), value(head.weight)
    by_row, dtype = x.shape[:1], wide(x.dtype)
    optional = TensorMeta(by_row, dtype), x, TensorMeta(weight.shape, dtype), TensorMeta(weight.shape[:1], dtype)
    wanted = (meta if is_wanted else None for meta, is_wanted in zip(optional, head.wanted, strict=True))
    return place.call(head_loss, (TensorMeta(by_row, torch.float64), TensorMeta(by_row, dtype), *wanted), *head)
