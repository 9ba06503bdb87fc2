"""What a graph's inputs say about its tokens: which are padding, which a query sees, and which a row's result is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from autopar.ir.graph import Joint
from autopar.ir.packing import Mark, Pick
from autopar.ops.kernels.attention import attention
from autopar.ops.kernels.head import head_loss
from autopar.ops.kernels.losses import pick
from autopar.ops.kernels.scores import token_scores
from autopar.ops.rules.letters import aten
from autopar.passes.attention import settings_of
from autopar.passes.editor import is_dim, value
from autopar.passes.masks import HIDDEN_KEY, HIDDEN_QUERY, MaskReader, MaskTerms
from autopar.passes.patterns import ADD, CAST, CLONE, MUL, SUM, VIEW, Past, behind, match
from autopar.passes.picks import is_arange
from autopar.space.padding.magnitudes import BROADCASTS, hiding_flags
from autopar.space.padding.ranges import exactly

SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_CARRIERS = (*BROADCASTS, aten.squeeze.dim, CLONE, CAST)
_NEGATIONS = (aten.logical_not.default, aten.bitwise_not.default)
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
