"""The tanh form of GELU, written out or not, and SiLU gates."""

from __future__ import annotations

from typing import Any

from torch import fx

from autopar.ops.kernels.activations import (
    GELU_CUBIC,
    GELU_SCALE,
    swiglu,
    swiglu_backward,
    tanh_gelu,
    tanh_gelu_backward,
)
from autopar.passes.editor import Editor, InsertionPoint, is_backward, value
from autopar.passes.patterns import ADD, MUL, POW, Bindings, Named, aten, match, user_matching

_TANH = (aten.tanh.default, (MUL, (ADD, "x", (MUL, (POW, "x", 3), GELU_CUBIC)), GELU_SCALE))
_GELU = (MUL, Named("half", (MUL, "x", 0.5)), Named("gate", (ADD, Named("tanh", _TANH), 1)))


def fuse_tanh_gelu(editor: Editor) -> None:
    for node in editor.calls(aten.gelu.default, aten.gelu_backward.default):
        if node.kwargs.get("approximate") == "tanh" and all(value(arg) == value(node) for arg in node.args):
            fused = tanh_gelu if node.target is aten.gelu.default else tanh_gelu_backward
            editor.replace(node, InsertionPoint(node).call(fused, value(node), *node.args))
    for tanh in editor.calls(aten.tanh.default):
        gate = user_matching((ADD, "_", 1), tanh)
        out = gate and user_matching(_GELU, gate[0])
        if not out or value(out[1]["x"]) != value(out[0]):
            continue
        if not any(map(is_backward, tanh.users)) or _fuse_gelu_backward(editor, out[1]):
            editor.replace(out[0], InsertionPoint(out[0]).call(tanh_gelu, value(out[0]), out[1]["x"]))


def _user(pattern: Any, node: fx.Node | None, **known: Any) -> Any:
    found = node and user_matching(pattern, node, **known)
    return found and found[0]


def _fuse_gelu_backward(editor: Editor, parts: Bindings) -> bool:
    x = parts["x"]
    found = user_matching((aten.tanh_backward.default, (MUL, "grad", "half"), "tanh"), parts["tanh"], **parts)
    if found is None or value(found[1]["grad"]) != value(x):
        return False
    grad = found[1]["grad"]
    linear = _user((MUL, "_", GELU_SCALE), found[0])
    cubic = _user((MUL, "_", (MUL, (POW, "x", 2), 3)), _user((MUL, "_", GELU_CUBIC), linear), x=x)
    direct = _user((MUL, "_", 0.5), _user((MUL, "grad", "gate"), parts["gate"], grad=grad, gate=parts["gate"]))
    terms = linear and cubic and direct and editor.summands(linear, cubic, direct)
    if terms:
        terms.become(terms.place.call(tanh_gelu_backward, value(x), grad, x))
    return bool(terms)


def fuse_swiglu(editor: Editor) -> None:
    """Backward takes the SiLU again, so a third of what the gate would save is not saved."""
    for silu in editor.calls(aten.silu.default):
        if silu in editor.results:
            continue
        out, *others = sorted(silu.users)
        found = match((MUL, "silu", "up"), out, silu=silu)
        if found is None or len(others) > 1 or is_backward(out):
            continue
        up = found["up"]
        if up is silu or value(up) != value(silu):
            continue
        if not others or _fuse_swiglu_backward(editor, silu, up, others[0]):
            editor.replace(out, InsertionPoint(out).call(swiglu, value(out), silu.args[0], up))


def _fuse_swiglu_backward(editor: Editor, silu: Any, up: fx.Node, d_up: fx.Node) -> bool:
    gate, found = silu.args[0], match((MUL, "grad", "silu"), d_up, silu=silu)
    if found is None or not is_backward(d_up) or value(found["grad"]) != value(silu) or found["grad"] is silu:
        return False
    grad = found["grad"]
    d_gate = _user((aten.silu_backward.default, (MUL, "grad", "up"), "gate"), gate, grad=grad, up=up, gate=gate)
    if d_gate is None:
        return False
    place = InsertionPoint(min(d_gate, d_up))
    fused = place.call(swiglu_backward, (value(gate), value(up)), grad, gate, up)
    for old, new in [(d_gate, place.item(fused, 0)), (d_up, place.item(fused, 1))]:
        editor.replace(old, new)
    return True
