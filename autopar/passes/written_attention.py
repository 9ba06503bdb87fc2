"""Attention that a model writes out as products and a softmax, which is the only form with soft-capping and sinks.

Each call between the two products must be a known step, and backward must hold exactly that step's derivative. Nothing
else may read the scores, the probabilities or their gradients.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ir.interpret import ancestors
from autopar.ir.layout.sizes import Shape, product
from autopar.ops.kernels.attention import attention, attention_backward
from autopar.ops.kernels.attention.backends import AS_WRITTEN
from autopar.ops.kernels.attention.dense import enabled_kernels
from autopar.ops.kernels.attention.local import AttentionSettings
from autopar.ops.kernels.library import wide
from autopar.passes.editor import Editor, InsertionPoint, is_backward, value
from autopar.passes.patterns import (
    ADD,
    CAST,
    CLONE,
    DIV,
    MUL,
    SUM,
    VIEW,
    Bindings,
    Named,
    Past,
    aten,
    behind,
    match,
    user_matching,
)

_BMM, _SLICE, _TRANSPOSE = aten.bmm.default, aten.slice.Tensor, aten.transpose.int
_COPIES = (VIEW, CLONE, CAST)
_PEAK = (operator.getitem, Named("peak", (aten.max.dim, "x", "dim", True)), 0)
_TO_PEAK = (aten.scatter.src, "zeros", "_", (operator.getitem, "peak", 1), (SUM, (aten.neg.default, "g"), [3], True))
_STEPS = {
    "times": ((MUL, "x", "number"), (MUL, "g", "number")),
    "over": ((DIV, "x", "number"), (DIV, "g", "number")),
    "tanh": ((aten.tanh.default, "x"), (aten.tanh_backward.default, "g", "y")),
    "bias": ((ADD, "x", "bias"), "g"),
    "sink": ((aten.cat.default, ["x", "sink"], "dim"), (_SLICE, "g", 3, 0, "_")),
    "shift": ((aten.sub.Tensor, "x", _PEAK), (ADD, "g", _TO_PEAK)),
    "softmax": (
        (aten._softmax.default, "x", "dim", False),
        (aten._softmax_backward_data.default, "g", "y", "dim", "_"),
    ),
    "cut": ((_SLICE, "x", "dim", 0, "_"), (aten.slice_backward.default, "g", "_", "dim", 0, "_", 1)),
}
"""How ``y`` comes from ``x``, and how the gradient of ``x`` comes from ``g``, that of ``y``."""
_ORDER = re.compile("(times |over )*(tanh (times |over )*)?(bias )?(sink (shift )?softmax cut|(shift )?softmax)")

# A sink may also be written as a gate on the output: sigmoid(logsumexp(scores) - sink).
_moved = partial(Past, (*_COPIES, aten.unsqueeze.default, aten.squeeze.dim))
_EXCESS = (aten.sub.Tensor, Named("lse", (aten.logsumexp.default, "scores", [-1])), "sink")
_SHARE = Named("share", (aten.sigmoid.default, _moved(_EXCESS)))
_GATED = Named("gated", (MUL, "mixed", Named("spread", _moved(_SHARE))))
_TO_SHARE = (SUM, (MUL, "grad", "mixed"), [3], True)
_TO_EXCESS = Named("d_excess", (aten.sigmoid_backward.default, _moved(_TO_SHARE), "share"))
_BESIDE_SOFTMAX = (ADD, "g", (MUL, _moved(_TO_EXCESS), (aten.exp.default, (aten.sub.Tensor, "scores", _moved("lse")))))


class _Formula(NamedTuple):
    scores: Any
    out: Any
    """The two products, whose first dimension holds the batch and the heads."""
    steps: list[tuple[str, Bindings]]
    shape: Shape
    """Of the scores, in four dimensions."""
    gate: Bindings

    def operand(self, name: str) -> Any:
        return next((found[name] for kind, found in self.steps if kind == name), self.gate.get(name))

    @property
    def result(self) -> fx.Node:
        return self.gate.get("gated", self.out)


def fuse_written_attention(editor: Editor) -> None:
    for out in editor.calls(_BMM):
        if not is_backward(out) and (formula := _read(out)):
            grad, gradients = _read_backward(editor, formula)
            if _is_closed(editor, formula, grad, gradients):
                _fuse(editor, formula, grad, gradients)


def _read(out: Any) -> _Formula | None:
    steps: list[tuple[str, Bindings]] = []
    node = behind(out.args[0], *_COPIES)
    while node.target is not _BMM:
        step = next(((kind, found) for kind, (call, _) in _STEPS.items() if (found := match(call, node, y=node))), None)
        if step is None or len(steps) > 2 * len(_STEPS) or not _is_plain(step[1]):
            return None
        steps.insert(0, step)
        node = behind(step[1]["x"], *_COPIES)
    if not _ORDER.fullmatch(" ".join(kind for kind, _ in steps)):
        return None
    shape, size = (value(steps[-1][1]["y"]).shape, value(node).shape)
    if value(out.args[0]).shape != size or size != (product(shape[:2]), *shape[2:]) or 0 in size:
        return None
    widths = (shape[3], shape[3] + 1)
    fits = all(value(found[at]).shape in [(*shape[:3], n) for n in widths] for _, found in steps for at in "xy")
    return _Formula(node, out, steps, shape, _read_gate(out, *steps[-1])) if fits else None


def _read_gate(out: fx.Node, kind: str, last: Bindings) -> Bindings:
    if kind == "softmax":
        for mixed in out.users:
            _, found = user_matching(_GATED, mixed, mixed=mixed) or (None, {})
            if mixed.target is VIEW and found and behind(found["scores"], CAST) is behind(last["x"], CAST):
                rows, is_tensor = value(last["x"]).shape[:3], isinstance(found["sink"], fx.Node)
                fits = value(found["spread"]).shape == (*rows, 1) and value(found["gated"]) == value(mixed)
                is_by_row = value(mixed).shape[:-1] == value(found["share"]).shape == rows
                return found if is_tensor and fits and is_by_row else {}
    return {}


def _is_plain(found: Bindings) -> bool:
    x, number, bias = found["x"], found.get("number", 1), found.get("bias", found["x"])
    if not isinstance(x, fx.Node) or not isinstance(bias, fx.Node) or not isinstance(number, (int, float)):
        return False
    is_stretched = "bias" in found and value(x).shape != value(found["y"]).shape
    is_floating = value(bias).dtype.is_floating_point
    return value(x).ndim == 4 and found.get("dim", 3) in (3, -1) and number > 0 and is_floating and not is_stretched


def _products(operand: fx.Node, side: int) -> Iterator[tuple[Any, Any]]:
    """The products that have the transposed operand on this side, each with its other operand."""

    def with_casts(node: fx.Node) -> list[fx.Node]:
        return [node, *(user for user in node.users if user.target is CAST)]

    transposes = (
        u for near in with_casts(behind(operand, CAST)) for u in near.users if match((_TRANSPOSE, "_", 1, 2), u)
    )
    for transposed in (near for each in transposes for near in with_casts(each)):
        for user in transposed.users:
            if user.target is _BMM and user.args[side] is transposed:
                yield user, behind(user.args[1 - side], CAST)


def _incoming(formula: _Formula, gradient: Any) -> dict[str, Any] | None:
    """From the scores' gradient, the one that reaches each step, and under ``"out"`` that of the whole."""
    incoming = {}
    for kind, known in formula.steps:
        if kind == "softmax" and formula.gate:
            if (both := match(_BESIDE_SOFTMAX, behind(gradient, CAST), **formula.gate)) is None:
                return None
            gradient, incoming["excess"], incoming["gated"] = both["g"], both["d_excess"], both["grad"]
        node = behind(gradient, *_COPIES)
        found = match(_STEPS[kind][1], node, **known)
        if kind == "shift" and found is None:  # The peak's own gradient is zero, so it may be detached.
            found = {"g": node}
        if found is None or (kind not in ("bias", "shift") and value(node).shape != value(known["x"]).shape):
            return None
        if "zeros" in found and (found["zeros"].target is not aten.full.default or found["zeros"].args[1] != 0):
            return None
        incoming[kind] = gradient = found["g"]
    grad = dict(_products(formula.out.args[1], 1)).get(behind(gradient, *_COPIES))
    return grad and {**incoming, "out": grad}


def _read_backward(editor: Editor, formula: _Formula) -> tuple[Any, dict[str, fx.Node]]:
    """The output's gradient, and the calls that are proven to be gradients of attention's operands."""
    query, key = formula.scores.args
    candidates = {"query": list(_products(key, 1)), "key": list(_products(query, 0))}
    read = ((g, _incoming(formula, g)) for _, g in (*candidates["query"], *candidates["key"]))
    d_scores, incoming = next(((g, found) for g, found in read if found), (None, {}))
    gradients = {name: node for name, pairs in candidates.items() for node, g in pairs if g is d_scores}
    grad = incoming.get("out")
    for node, g in _products(formula.out.args[0], 0):
        if grad in (None, g):
            grad, gradients["value"] = g, node
    if formula.gate and grad:
        found = match(_moved((MUL, "grad", "spread")), grad, **formula.gate)
        if not found or found["grad"] is not incoming.get("gated"):
            return None, {}
        grad, gradients["excess"] = found["grad"], incoming["excess"]
    if "sink" in incoming:
        last = user_matching((_SLICE, "_", 3, "keys", "_"), incoming["sink"], keys=formula.shape[3])
        gradients |= {"sink": last[0]} if last else {}
    if "bias" in incoming:
        shape, whole = _bias_shape(formula), behind(incoming["bias"], CAST)
        sums = [u for u in whole.users if match((SUM, "_", "_", True), u) and value(u).shape == shape]
        is_read = len(whole.users) > 1 or whole in editor.results
        sums = [whole] if shape == value(whole).shape and is_read else sums
        gradients |= {"bias": sums[0]} if sums else {}
    return grad, gradients


def _bias_shape(formula: _Formula) -> Shape:
    return (1, 1, 1, 1, *value(formula.operand("bias")).shape)[-4:]


def _is_closed(editor: Editor, formula: _Formula, grad: Any, gradients: dict[str, fx.Node]) -> bool:
    """Whether the scores vanish, and no cast on their way rounds more than the products do."""
    operands = (*formula.scores.args, formula.out.args[1])
    given = [*operands, *(behind(x, CAST) for x in operands), grad, *map(formula.operand, ("bias", "sink"))]
    ends = {formula.result, *gradients.values()}
    calls, inner = ancestors(ends, given), {formula.scores}
    for node in calls:
        if not inner.isdisjoint(node.all_input_nodes) or (node.target is _BMM and node not in ends):
            inner.add(node)
    dtypes = {value(formula.scores).dtype, value(formula.out).dtype, torch.float32, torch.float64}
    if any(value(node).dtype not in dtypes for node in calls if node.target is CAST):
        return False
    return all(node not in editor.results and node.users.keys() <= inner for node in inner - ends)


def _unfolded(place: InsertionPoint, node: Any, shape: Shape, is_transposed: bool = False) -> fx.Node:
    """A product's operand in four dimensions, without the copies that were made to fold them."""
    if node.target is CAST:
        return place.cast(_unfolded(place, node.args[0], shape, is_transposed), value(node).dtype)
    if node.target is VIEW or (node.target is CLONE and node.args[0].target is not aten.expand.default):
        return _unfolded(place, node.args[0], shape, is_transposed)
    if not is_transposed:
        return place.view(node, shape)
    if _is_transposition(node) and value(node.args[0]).shape == shape:
        return _unfolded(place, node.args[0], shape)
    return _transposed(place, place.view(node, (*shape[:2], shape[3], shape[2])))


def _is_transposition(node: Any) -> bool:
    return node.target is _TRANSPOSE and value(node).ndim == 4 and {dim % 4 for dim in node.args[1:]} == {2, 3}


def _transposed(place: InsertionPoint, node: fx.Node) -> fx.Node:
    *outer, rows, columns = value(node).shape
    return place.shaped(_TRANSPOSE, node, (*outer, columns, rows), 2, 3)


def _put(editor: Editor, old: fx.Node, new: fx.Node) -> None:
    place = InsertionPoint(old)
    editor.replace(old, place.view(place.cast(new, value(old).dtype), value(old).shape))


def _settings(place: InsertionPoint, formula: _Formula, has_bias_gradient: bool) -> AttentionSettings:
    factors = [1.0]
    for kind, found in formula.steps:
        if kind == "tanh":
            factors.append(1.0)
        elif "number" in found:
            factors[-1] *= found["number"] if kind == "times" else 1 / found["number"]
    if bias := formula.operand("bias"):
        bias = place.view(bias, _bias_shape(formula))
    # Beside a sink, a query that sees no key gets zeros from every kernel.
    kernels = enabled_kernels() | (AS_WRITTEN if bias and not formula.operand("sink") else 0)
    return AttentionSettings(
        bias, 0.0, False, math.prod(factors), has_bias_gradient, kernels, math.prod(factors[1:] or [0.0])
    )


def _fuse(editor: Editor, formula: _Formula, grad: Any, gradients: dict[str, fx.Node]) -> None:
    (*outer, queries, keys), (scores, old) = formula.shape, formula[:2]
    place, dtype, width = InsertionPoint(formula.result), value(old).dtype, value(scores.args[0]).shape[2]
    rows = TensorMeta((*outer, queries), wide(dtype))
    whole = TensorMeta((*rows.shape, value(old).shape[2]), dtype)
    operands = [
        place.cast(_unfolded(place, scores.args[0], (*rows.shape, width)), dtype),
        place.cast(_unfolded(place, scores.args[1], (*outer, keys, width), is_transposed=True), dtype),
        place.cast(_unfolded(place, old.args[1], (*outer, keys, whole.shape[3])), dtype),
    ]
    settings = _settings(place, formula, "bias" in gradients)
    call = place.call(attention, (whole, rows), *operands, *settings.arguments)
    out, lse = place.item(call, 0), place.item(call, 1)
    if sink := formula.operand("sink"):  # One more score in each softmax, which has no value.
        sink = behind(sink, aten.expand.default)
        sink = place.cast(sink if formula.gate else place.view(sink, value(sink).shape[:-1]), rows.dtype)
        share = place.cast(place.call(aten.sigmoid.default, rows, place.call(aten.sub.Tensor, rows, lse, sink)), dtype)
        out = place.call(aten.mul.Tensor, whole, out, place.view(share, (*rows.shape, 1)))
        lse = place.call(aten.logaddexp.default, rows, lse, sink)
    # The kernels' output lies as (batch, length, heads, width) already.
    results = [node for node in (formula.result, *old.users) if value(node) == whole]
    for copy in [copy for result in results for user in result.users for copy in user.users]:
        if match((CLONE, (_TRANSPOSE, "_", 1, 2)), copy) and copy not in editor.results:
            editor.replace(copy, copy.all_input_nodes[0])
    _put(editor, formula.result, out)
    if grad is None:
        return
    place = InsertionPoint(min(gradients.values()), origin=call)
    grad = place.cast(_unfolded(place, grad, whole.shape), dtype)
    metas = (*map(value, operands), value(settings.mask) if settings.mask_gradient else None)
    backward = place.call(attention_backward, metas, grad, *operands, out, lse, *settings.arguments)
    for index, name in enumerate(("query", "key", "value", "bias")):
        if name in gradients:
            (_put_transposed if name == "key" else _put)(editor, gradients[name], place.item(backward, index))
    if last := gradients.get("sink") or gradients.get("excess"):
        share = place.call(aten.exp.default, rows, place.call(aten.sub.Tensor, rows, sink, lse))
        pull = place.call(SUM, rows, place.call(aten.mul.Tensor, whole, grad, out), [-1], dtype=rows.dtype)
        lost = place.call(aten.mul.Tensor, rows, share, pull)
        _put(editor, last, lost if formula.gate else place.call(aten.neg.default, rows, lost))


def _put_transposed(editor: Editor, old: Any, new: fx.Node) -> None:
    """``old`` is the transpose of ``new``. Mostly it is only transposed back."""
    user: Any = old
    while (user := editor.sole_user(user)) and user.target in (VIEW, CAST):
        if value(user).dtype not in (value(old).dtype, torch.float32, torch.float64):
            break
    if user and _is_transposition(user) and value(user).shape == value(new).shape:
        _put(editor, user, new)
    else:
        _put(editor, old, _transposed(InsertionPoint(old), new))
