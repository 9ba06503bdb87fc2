"""RMS norm written out as ``x * rsqrt(mean(x ** 2) + eps)``, with or without casts and a weight."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ops.kernels.library import wide
from autopar.ops.kernels.norms import rms_norm, rms_norm_backward
from autopar.passes.editor import Editor, InsertionPoint, Summands, before_widening, is_backward, is_dim, value
from autopar.passes.patterns import ADD, CAST, DIV, MUL, POW, SUM, VIEW, aten, match, user_matching

_RSTD = (aten.rsqrt.default, (ADD, (aten.mean.dim, (POW, "x", 2), ["dim"], True), "eps"))
_THROUGH_RSTD = (MUL, (MUL, (SUM, (MUL, "grad", "scaled"), ["dim"], True), -0.5), (POW, "rstd", 3))
_THROUGH_MEAN = (MUL, (DIV, (aten.expand.default, _THROUGH_RSTD, "_"), "width"), (MUL, "x", 2))
_WEIGHT_GRADIENT = (VIEW, (SUM, (MUL, "grad", "normed"), "_", True), "_")


class _Backward(NamedTuple):
    grad: fx.Node
    """Of the normalised tensor, in the wide dtype."""
    terms: Summands


def fuse_rms_norm(editor: Editor) -> None:
    for rstd in editor.calls(aten.rsqrt.default):
        found = match(_RSTD, rstd)
        if found is None or is_backward(rstd) or not isinstance(found["eps"], (int, float)):
            continue
        x = found["x"]
        if not value(x).ndim or value(x).dtype != wide(value(x).dtype) or not is_dim(found["dim"], -1, x):
            continue
        normed = user_matching((MUL, "scaled", "rstd"), rstd, rstd=rstd)
        if normed is None or is_backward(normed[0]) or normed[1]["scaled"] not in (x, before_widening(x)):
            continue
        backward = _find_backward(editor, x, normed[1]["scaled"], rstd)
        if backward or not any(map(is_backward, rstd.users)):
            _fuse(editor, x, normed[0], float(found["eps"]), backward)


def _find_backward(editor: Editor, x: fx.Node, scaled: fx.Node, rstd: fx.Node) -> _Backward | None:
    """Where ``scaled`` is ``x`` before its cast, each term of the gradient is cast back before they are added."""
    width = value(x).shape[-1]
    for direct in filter(is_backward, rstd.users):
        found = match((MUL, "grad", "rstd"), direct, rstd=rstd)
        if found is None or value(found["grad"]) != value(x):
            continue
        for indirect in (user for doubled in x.users if match((MUL, "_", 2), doubled) for user in doubled.users):
            rest = match(_THROUGH_MEAN, indirect, x=x, scaled=scaled, rstd=rstd, grad=found["grad"], width=width)
            if not rest or not is_dim(rest["dim"], -1, x):
                continue
            pair: list[Any] = [term if scaled is x else editor.sole_user(term) for term in (direct, indirect)]
            is_cast = all(match((CAST, "_"), term) and value(term) == value(scaled) for term in pair)
            if (scaled is x or is_cast) and (terms := editor.summands(*pair)):
                return _Backward(found["grad"], terms)
    return None


def _forward_user(editor: Editor, node: fx.Node) -> fx.Node | None:
    users = [user for user in node.users if not is_backward(user)]
    return users[0] if len(users) == 1 and node not in editor.results else None


def _weighted(editor: Editor, normed: fx.Node, grad: Any) -> tuple[fx.Node, fx.Node, Any, fx.Node | None] | None:
    """The product with a weight, the weight, the product's gradient and the weight's, if they can all be fused."""
    out = _forward_user(editor, normed)
    found = match((MUL, "normed", "weight"), out, normed=normed)
    if out is None or found is None or value(found["weight"]) != TensorMeta(value(out).shape[-1:], value(normed).dtype):
        return None
    weight, others = found["weight"], [user for user in normed.users if user is not out]
    if value(out) != value(normed) or grad is None:
        return None if others or value(out) != value(normed) else (out, weight, None, None)
    outer = match((MUL, "grad", "weight"), grad, weight=weight)
    if outer is None or value(outer["grad"]) != value(out) or len(others) > 1:
        return None
    if not others:
        return out, weight, outer["grad"], None
    total = editor.sole_user(others[0])
    d_weight = total and editor.sole_user(total)
    is_gradient = match(_WEIGHT_GRADIENT, d_weight, grad=outer["grad"], normed=normed)
    is_gradient = is_gradient and value(d_weight) == value(weight) and value(total).shape[-1] == value(weight).shape[0]
    return (out, weight, outer["grad"], d_weight) if is_gradient else None


def _fuse(editor: Editor, x: fx.Node, out: fx.Node, eps: float, backward: _Backward | None) -> None:
    wide_dtype, grad = value(x).dtype, backward and backward.grad
    narrow, cast = before_widening(x), editor.sole_user(out)
    is_cast_back = cast is not None and cast.target is CAST and value(cast) == value(narrow)
    if cast and is_cast_back and (grad is None or value(before_widening(grad)) == value(narrow)):
        x, out, grad = narrow, cast, before_widening(grad)
    out, weight, grad, d_weight = _weighted(editor, out, grad) or (out, None, grad, None)
    place, statistics = InsertionPoint(out), TensorMeta((*value(x).shape[:-1], 1), wide_dtype)
    fused = place.call(rms_norm, (value(x), statistics), x, weight, eps)
    result, rstd = place.item(fused, 0), place.item(fused, 1)
    editor.replace(out, result)
    if backward is None:
        return
    grad = result if grad is out else grad
    place = InsertionPoint(d_weight) if d_weight and d_weight < backward.terms.last else backward.terms.place
    fused = place.call(rms_norm_backward, (value(x), value(d_weight)), grad, x, rstd, weight, d_weight is not None)
    d_x = place.cast(place.item(fused, 0), value(backward.terms.last).dtype)
    fused_d_weight = d_weight and place.item(fused, 1)
    backward.terms.become(d_x)
    if d_weight and fused_d_weight:
        editor.replace(d_weight, fused_d_weight)
