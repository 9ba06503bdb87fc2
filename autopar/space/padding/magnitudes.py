"""What hides attention's scores: flags with a low number, and any term that is not known to be small.

A query whose real keys are all hidden averages over the padding too. So every term of the scores must be accounted for.
Three things are taken to be of moderate size: what a layer computes or learns, positions and integer inputs, and a
factor for a whole head. Sizes are followed from there, and a call that is not listed here may give any.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from itertools import filterfalse
from typing import Any

import torch
from torch import fx

from autopar.ir.graph import Joint, TensorMeta
from autopar.ir.interpret import reachable
from autopar.ir.layout.sizes import Shape, divide
from autopar.ops.rules.letters import aten
from autopar.passes.editor import is_backward, value
from autopar.passes.patterns import VIEW
from autopar.space.padding.ranges import is_elementwise, name_of

Hides = Callable[[Any], bool]
"""Whether an argument is a low number throughout."""

BROADCASTS = (VIEW, aten.unsqueeze.default, aten.expand.default)
_HUGE = 3e4
"""Times a moderate number, this outweighs the least that hides a score."""
_LAYERS = {
    **dict.fromkeys(("mm", "bmm", "embedding", "convolution", "native_layer_norm", "rms_norm", "attention"), 0),
    **dict.fromkeys(("addmm", "baddbmm"), 1),
}
"""How many of the first operands of each are added to it."""
_FLOORS = ("maximum", "clamp_min", "clamp")
_TAME = """arange full view expand unsqueeze squeeze permute transpose t slice select split split_with_sizes unbind cat
    stack repeat flip roll tril triu constant_pad_nd gather index index_select sum mean cumsum amax clone to_copy add
    sub rsub neg abs where masked_fill maximum minimum clamp clamp_min clamp_max sqrt sin cos tanh sigmoid relu
    leaky_relu gelu tanh_gelu silu native_dropout"""
"""Their results are about as large as their operands and the numbers that they bring in."""


def keeps_places(node: Any) -> bool:
    return hasattr(node.target, "overloadpacket") and (is_elementwise(node) or node.target in BROADCASTS)


def hiding_flags(scores: fx.Node, hides: Hides) -> Iterator[tuple[fx.Node, bool]]:
    """The flags by which scores are hidden, each with the value that leaves a score as it is."""
    return filter(None, (_flag_of(node, hides) for node in _terms_of(scores, hides)))


def other_masks(joint: Joint, scores: fx.Node, hides: Hides) -> list[fx.Node]:
    """A score that its flags show is moderate wherever all of these are zero."""
    terms, sizes, found = _terms_of(scores, hides), dict[fx.Node, float](), []

    def arguments(node: fx.Node) -> list[Any]:
        return _shown(node, hides) if node in terms and keeps_places(node) else _arguments(node)

    def size_of(x: Any) -> float:
        return sizes[x] if isinstance(x, fx.Node) else min(abs(x), torch.finfo(torch.float32).max)

    def unknown(node: fx.Node) -> float:
        return 1 if _is_factor(node, value(scores).shape) else math.inf

    for node in sorted(_reached(scores, arguments)):
        name, given, source = _name(node), list(map(size_of, arguments(node))), joint.sources.get(node)
        if source:
            is_learnt = source.kind == "parameter" and source.requires_grad
            size = 1 if is_learnt or (source.kind == "input" and not _is_floating(node)) else math.inf
        elif name == "mul":
            size = math.prod(given)
        elif name == "div" and isinstance(divisor := node.args[1], fx.Node | int | float):
            size = given[0] * (unknown(divisor) if isinstance(divisor, fx.Node) else 1 / (abs(divisor) or 1e-300))
        elif name in (*_TAME.split(), *_LAYERS) or node.target is operator.getitem:
            size = max([1, *given])
        else:
            size = math.inf
        size = 1 if _dtype(node) == torch.bool else unknown(node) if size == math.inf else size
        found += [node] * (is_mask := node in terms and not size < _HUGE)
        sizes[node] = 1 if is_mask else size
    return found


def _name(node: fx.Node) -> str:
    return name_of(node) if hasattr(node.target, "overloadpacket") else ""


def _dtype(node: fx.Node) -> torch.dtype:
    return meta.dtype if isinstance(meta := value(node), TensorMeta) else torch.float32


def _is_floating(node: fx.Node) -> bool:
    return _dtype(node).is_floating_point


def _arguments(node: fx.Node) -> list[Any]:
    """The tensors and numbers that a result's size depends on. Indices and dimensions are none."""
    if _dtype(node) == torch.bool:
        return []
    if _name(node) in ("full", "constant_pad_nd") or (keeps_places(node) and node.target not in BROADCASTS):
        return [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, fx.Node | int | float)]
    return (list(filter(_is_floating, node.all_input_nodes)) or node.all_input_nodes)[: _LAYERS.get(_name(node))]


def _flag_of(node: Any, hides: Hides) -> tuple[fx.Node, bool] | None:
    name, args = _name(node), node.args
    if name == "where" and any(map(hides, args[1:])):
        return args[0], not hides(args[1])
    if name == "masked_fill" and hides(args[2]):
        return args[1], False
    return (args[hides(args[0])], False) if name == "mul" and any(map(hides, args)) else None


def _shown(node: fx.Node, hides: Hides) -> list[Any]:
    """Without its flag and its low number."""
    flag = _flag_of(node, hides)
    if not flag and _name(node) not in _FLOORS:
        return _arguments(node)
    return [x for x in _arguments(node) if not (hides(x) or (flag and x is flag[0]))]


def _terms_of(scores: fx.Node, hides: Hides) -> dict[fx.Node, None]:
    """What goes into the scores place by place."""
    return _reached(scores, lambda node: _shown(node, hides) if keeps_places(node) else [])


def _reached(start: fx.Node, arguments: Callable[[fx.Node], list[Any]]) -> dict[fx.Node, None]:
    return dict.fromkeys(reachable([start], lambda node: (x for x in arguments(node) if isinstance(x, fx.Node))))


def _is_factor(node: fx.Node, scores: Shape) -> bool:
    """Whether it is a slope for each head, or one number that only scales what layers compute."""
    if not isinstance(value(node), TensorMeta):
        return False
    if sizes := [size for size in value(node).shape if size != 1]:
        return len(sizes) == 1 < len(scores) - 1 and sizes[0] != scores[-1] and divide(scores[-3], sizes[0]) is not None

    def only_scales(number: fx.Node) -> bool:
        return all(map(scales, filterfalse(is_backward, number.users)))

    def scales(user: fx.Node) -> bool:
        if _name(user) in ("mul", "div") and len(user.all_input_nodes) > 1:
            return any(_name(each) in _LAYERS for each in _reached(user, _arguments))
        return keeps_places(user) and len(user.all_input_nodes) == 1 and only_scales(user)

    return only_scales(node)
