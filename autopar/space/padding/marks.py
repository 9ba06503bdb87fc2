"""What a graph's inputs say about its tokens: which are padding, which a query sees, and which a row's result is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import fx

from autopar.ir.graph import Joint, TensorMeta
from autopar.ir.layout.sizes import Shape, divide
from autopar.ir.packing import Mark, Pick
from autopar.ops.kernels.attention import attention
from autopar.ops.kernels.head import head_loss
from autopar.ops.kernels.losses import pick
from autopar.ops.kernels.scores import token_scores
from autopar.ops.rules.letters import aten, ops
from autopar.passes.attention import settings_of
from autopar.passes.editor import is_backward, is_dim, value
from autopar.passes.masks import HIDDEN_KEY, HIDDEN_QUERY, MaskReader, MaskTerms
from autopar.passes.patterns import ADD, CAST, CLONE, MUL, SUM, VIEW, Past, behind, match
from autopar.passes.picks import is_arange
from autopar.space.padding.ranges import exactly, is_elementwise, name_of

SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_BROADCASTS = (VIEW, aten.unsqueeze.default, aten.expand.default)
_CARRIERS = (*_BROADCASTS, aten.squeeze.dim, CLONE, CAST)
_NEGATIONS = (aten.logical_not.default, aten.bitwise_not.default)
_FLOORS = (aten.maximum.default, aten.clamp_min.default, aten.clamp.default)
_LOGS = ops("log log2 log10")
_DIVISORS = {aten.reciprocal.default: 0, aten.div.Tensor: 1}
_HUGE = 3e4
"""Two such numbers outweigh the least that hides a score."""
_ADDED = {**dict.fromkeys(ops("mm bmm embedding"), 0), **dict.fromkeys(ops("addmm baddbmm"), 1)}
"""How many of a layer's first operands are added to it. The layers themselves are taken to hide nothing."""
_TARGETS = {head_loss: 3, token_scores: 3, pick: 1}
"""Where each loss takes its labels."""
_SHIFTED = (aten.slice.Tensor, (aten.constant_pad_nd.default, "input", [0, "shift"], "fill"), "dim", "shift", "_")
_FROM_THE_FRONT = (aten.where.self, (aten.lt.Scalar, "index", 0), (ADD, "index", "length"), "index")
_PICKS: dict[Pick, Any] = {
    "last": (aten.argmax.default, (MUL, "places", "flags"), "dim"),
    "count": (frozenset({aten.sub.Tensor, aten.sub.Scalar}), Past((CAST,), (SUM, "flags", ["dim"])), 1),
}


class Marks:
    """The inputs that tell padding, by the value that holds a mark's ``padding`` in dead tokens.

    These are guesses. A wrong one only leaves something unproven.
    """

    def __init__(self, joint: Joint, inputs: Sequence[fx.Node]) -> None:
        self._joint, self._inputs, self._reader = joint, inputs, MaskReader()
        self.found: dict[fx.Node, Mark] = {}
        self.masks: dict[fx.Node, bool] = {}
        """The flags by which scores are hidden, each with the value that shows a score."""
        calls = [node for node in joint.graph.nodes if node.op != "placeholder" and not node.meta.get("backward")]
        attended = [node for node in calls if node.target is attention]
        for node in calls:
            if scores := scores_of(node):
                self.masks.update(hiding_flags(scores, _is_low))
        flags = [flag for mask in self.masks.items() if (terms := self.terms(*mask)) for flag in terms.key_flags]
        for node in attended:
            flags += _flags_of(settings_of(node).key_groups)[1]
        self._add(flags)
        # Labels alone do not show that rows are padded, and a call without groups has faster kernels.
        if self.found or any(value(node.args[0]).shape[2] != value(node.args[1]).shape[2] for node in attended):
            for node in calls:
                if node.target in _TARGETS:
                    self._add(_flags_of(node.args[_TARGETS[node.target]])[1])
                elif node.target is aten.gather.default and (found := self.picked(node)):
                    self._add([(found[1], True)])

    def _add(self, flags: Sequence[tuple[fx.Node, bool]]) -> None:
        for node, truth in flags:
            if found := self._behind(node, 1 - truth):
                self.found.setdefault(*found[:2])

    def exact(self, flag: fx.Node, truth: bool) -> Mark | None:
        """The mark that calls a token real just where the flag has this value."""
        found = self._behind(flag, 1 - truth)
        return found[1] if found and found[2] and self.found.get(found[0]) == found[1] else None

    def _behind(self, node: Any, dead: Any) -> tuple[fx.Node, Mark, bool] | None:
        """The input that makes ``node`` hold ``dead``, and whether nothing else does."""
        is_exact = True
        while True:
            if node.target in _NEGATIONS:
                dead = 1 - dead
            elif node.target in (aten.ne.Scalar, aten.eq.Scalar):
                is_equal = dead == (node.target is aten.eq.Scalar)
                dead, is_exact = node.args[1] if is_equal else not node.args[1], is_exact and is_equal
            elif node.target in (CAST, aten.masked_fill.Scalar):
                is_kept = value(node.args[0]).dtype == torch.bool or (value(node).dtype == torch.bool and not dead)
                is_exact = is_exact and node.target is CAST and is_kept
            elif node.target not in _CARRIERS:
                break
            node = node.args[0]
        found = match(_SHIFTED, node)
        is_shifted = found and found["fill"] == dead and is_dim(found["dim"], 1, node)
        leaf, shift = (found["input"], found["shift"]) if found and is_shifted else (node, 0)
        has_rows = leaf in self._inputs and self._joint.rows.get(leaf) == 0
        is_input = has_rows and value(leaf).ndim == 2 and value(leaf) == value(node) and value(node).shape[1] != 1
        if not (is_input and isinstance(shift, int) and shift >= 0 and isinstance(dead, int)):
            return None
        return node, Mark(self._inputs.index(leaf), shift, int(dead)), is_exact

    def terms(self, flag: fx.Node, shown: bool) -> MaskTerms | None:
        """A mask may also be the product of the keys' numbers and the queries'."""
        is_turned = flag.target in _NEGATIONS
        found = match((CAST, (MUL, "a", "b")), flag.args[0] if is_turned else flag)
        if found and shown != is_turned and value(flag).ndim == 4 and all(map(value, found.values())):
            rows, _, queries, keys = value(flag).shape
            sides = {value(x).shape: [(x, True)] for x in found.values()}
            if list(map(sides.__contains__, shapes := ((rows, 1, queries, 1), (rows, 1, 1, keys)))) == [True] * 2:
                return MaskTerms(None, None, None, sides[shapes[0]], sides[shapes[1]], True)
        return self._reader.terms(flag, shown)

    def picked(self, call: Any) -> tuple[Pick, fx.Node] | None:
        """How a gather or its gradient finds one position in each row, and by which flags."""
        (whole, dim, index), shape = call.args[:3], value(call.args[0]).shape
        if len(shape) < 2:
            return None
        while index.target in _CARRIERS or match(_FROM_THE_FRONT, index, length=shape[1]):
            given = index.args[0 if index.target in _CARRIERS else 2]
            is_moved = index.target is aten.expand.default and value(given).ndim != value(index).ndim
            is_rounded = index.target is CAST and value(index).dtype != torch.int64
            if is_moved or is_rounded or value(index).shape[:1] != shape[:1]:
                return None
            index = given
        for kind, pattern in _PICKS.items():
            found = match(pattern, index) or {}
            parts = [found[name] for name in ("flags", "places") if name in found]
            for flags, places in zip(parts, parts[::-1], strict=True):
                if not isinstance(flags, fx.Node) or value(flags).shape != shape[:2]:
                    continue
                if kind == "last":
                    is_flags = value(behind(flags, CAST)).dtype == torch.bool
                    is_plain = is_flags and isinstance(places, fx.Node) and value(places).shape[-1:] == shape[1:2]
                    is_plain = is_plain and is_arange(places)
                else:
                    is_plain = behind(flags, VIEW, aten.unsqueeze.default, aten.squeeze.dim) in self._inputs
                    counts = index, behind(index.args[0], CAST)
                    is_plain = is_plain and all(value(count).dtype.itemsize >= 4 for count in counts)
                if is_plain and is_dim(found["dim"], 1, flags) and is_dim(dim, 1, whole):
                    return kind, flags
        return None


def scores_of(call: Any) -> fx.Node | None:
    """What holds the low numbers by which a softmax, or the one within attention, hides keys."""
    if call.target in SOFTMAXES:
        return call.args[0]
    mask = settings_of(call).mask if call.target is attention else None
    return mask if mask is not None and value(mask).dtype != torch.bool else None


def keeps_places(node: Any) -> bool:
    return hasattr(node.target, "overloadpacket") and (is_elementwise(node) or node.target in _BROADCASTS)


def hiding_flags(scores: fx.Node, hides: Callable[[Any], bool]) -> Iterator[tuple[fx.Node, bool]]:
    """The flags by which scores are hidden, each with the value that leaves a score as it is."""
    return filter(None, (_flag_of(node, hides) for node in _terms_of(scores, hides) if keeps_places(node)))


def other_masks(joint: Joint, scores: fx.Node, hides: Callable[[Any], bool]) -> list[fx.Node]:
    """What may hide scores without such a flag, as a stored causal mask does. A query may then see only padding."""

    def is_mask(node: fx.Node) -> bool:
        if source := joint.sources.get(node):
            is_learnt = source.kind == "parameter" and source.requires_grad
            return value(node).dtype.is_floating_point and not is_learnt and not _is_factor(node, value(scores).shape)
        divisor = node.args[_DIVISORS[node.target]] if node.target in _DIVISORS else None
        by_key = isinstance(divisor, fx.Node) and value(divisor).shape[-1:] == value(scores).shape[-1:]
        return node.target in _LOGS or _magnitude(node, hides) >= _HUGE or (by_key and not _has_product(node))

    def may_hide(node: fx.Node) -> bool:
        if keeps_places(node):
            return node.target not in _FLOORS and not _flag_of(node, hides) and is_mask(node)
        return any(map(is_mask, _reached(node, operands)))

    def operands(node: fx.Node) -> list[fx.Node]:
        return [x for x in _floats(node)[: _ADDED.get(node.target)] if x not in terms]

    terms = dict.fromkeys(_terms_of(scores, hides))
    return list(filter(may_hide, terms))


def _magnitude(node: Any, hides: Callable[[Any], bool]) -> float:
    """The largest number that a call brings in, times what it scales unless a flag accounts for that."""
    is_scaled = keeps_places(node) or not node.all_input_nodes or node.target is aten.constant_pad_nd.default
    if not is_scaled or node.target in _BROADCASTS:
        return 1
    numbers = (abs(x) for x in (*node.args, *node.kwargs.values()) if isinstance(x, int | float))
    largest = max(numbers, default=1)
    if len(node.all_input_nodes) == 1 and keeps_places(node) and name_of(node) in ("mul", "div"):
        factor = largest if name_of(node) == "mul" else 1 / largest if largest else math.inf
        scaled = behind(node.all_input_nodes[0], *_CARRIERS)
        is_flagged = keeps_places(scaled) and _flag_of(scaled, hides)
        return factor if is_flagged else factor * max(_magnitude(scaled, hides), 1)
    return largest


def _has_product(node: fx.Node) -> bool:
    return any(each.target in _ADDED for each in _reached(node, _floats))


def _is_factor(stored: fx.Node, scores: Shape) -> bool:
    """Whether it is a slope for each head, or one number that only scales products."""
    sizes = [size for size in value(stored).shape if size != 1]
    if sizes:
        return len(sizes) == 1 < len(scores) - 1 and sizes[0] != scores[-1] and divide(scores[-3], sizes[0]) is not None

    def forward(node: fx.Node) -> Iterator[fx.Node]:
        return filterfalse(is_backward, node.users)

    def scales(user: fx.Node) -> bool:
        if keeps_places(user) and name_of(user) in ("mul", "div") and len(user.all_input_nodes) > 1:
            return _has_product(user)
        return keeps_places(user) and len(user.all_input_nodes) == 1 and all(map(scales, forward(user)))

    return all(map(scales, forward(stored)))


def _flag_of(node: Any, hides: Callable[[Any], bool]) -> tuple[fx.Node, bool] | None:
    name, args = name_of(node), node.args
    if name == "where" and any(map(hides, args[1:])):
        return args[0], not hides(args[1])
    if name == "masked_fill" and hides(args[2]):
        return args[1], False
    return (args[hides(args[0])], False) if name == "mul" and any(map(hides, args)) else None


def _terms_of(scores: fx.Node, hides: Callable[[Any], bool]) -> Iterator[fx.Node]:
    """What goes into the scores place by place, but for the flags and their low numbers."""

    def operands(node: fx.Node) -> list[fx.Node]:
        if not keeps_places(node):
            return []
        flag = _flag_of(node, hides)
        numbers = (x for x in node.all_input_nodes if value(x).dtype != torch.bool)
        return [x for x in numbers if not ((flag or node.target in _FLOORS) and (hides(x) or x in (flag or ())))]

    return _reached(scores, operands)


def _reached(start: fx.Node, operands: Callable[[fx.Node], list[fx.Node]]) -> Iterator[fx.Node]:
    pending, seen = [start], set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += operands(node)


def _floats(node: fx.Node) -> list[fx.Node]:
    return [
        x for x in node.all_input_nodes if isinstance(meta := value(x), TensorMeta) and meta.dtype.is_floating_point
    ]


def _is_low(argument: Any) -> bool:
    number = behind(argument, *_CARRIERS)
    return exactly(number.args[1] if getattr(number, "target", None) is aten.full.default else number).hides


def _flags_of(filled: Any, *fills: int) -> tuple[Any, list[tuple[fx.Node, bool]]]:
    """What a tensor was before some flags filled it, and those with the value that leaves it."""
    flags, filled = [], behind(filled, VIEW)
    while filled and filled.target is aten.masked_fill.Scalar and (not fills or filled.args[2] in fills):
        flags.append((filled.args[1], False))
        filled = behind(filled.args[0], VIEW, aten.expand.default)
    return behind(filled, *_CARRIERS), flags


def terms_of_groups(call: fx.Node) -> MaskTerms | None:
    """Of an attention's pattern. ``None`` unless each group is hidden, or else between zero and the length."""
    settings = settings_of(call)
    (queries, query_flags), (keys, key_flags) = (
        _flags_of(groups, HIDDEN_KEY, HIDDEN_QUERY) for groups in (settings.query_groups, settings.key_groups)
    )
    numbers = [x for x in (queries, keys) if x is not None and (x.target is not aten.full.default or x.args[1] != 0)]
    if not all(x.target is aten.cumsum.default and value(x.args[0]).dtype == torch.bool for x in numbers):
        return None
    pair = (queries, keys) if numbers else None
    return MaskTerms(*settings.pattern[:2], pair, query_flags, key_flags, True)
