"""Which calls can do without padded tokens.

A token is *dead* where every mark, such as the attention mask and the next label, says that it is padding. The marks'
values there are known, and ``Regions`` follows them as it does a row's tail. A call can be packed if its rule splits
rows and positions freely, so that it treats each token alike, and the dead add nothing to its sums. It is packed
unless a call that is not, or the caller, reads a result whose dead tokens are not one known number.

Some calls need padded operands, but their real results do not depend on the dead: attention under a bias, the steps of
attention that is written out, and picking a row's last token. These *ignore* the dead, so any numbers will do there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

from torch import fx

from autopar.ir.graph import Joint
from autopar.ir.layout.sizes import Size
from autopar.ir.packing import Kept, Mark, Pick, Sight
from autopar.ops.kernels.activations import rotate
from autopar.ops.kernels.attention import TENSORS, attention_backward
from autopar.ops.kernels.scans import SCANS
from autopar.ops.rules.letters import argument, aten, operand_names
from autopar.passes.attention import settings_of
from autopar.passes.editor import is_dim, value
from autopar.passes.masks import HIDDEN_KEY, MaskTerms
from autopar.space.nodes import Nodes, Op, Value
from autopar.space.padding import Regions
from autopar.space.padding.marks import SOFTMAXES, Marks, hiding_flags, scores_of, terms_of_groups
from autopar.space.padding.mixing import MIXING, softmax_along
from autopar.space.padding.ranges import ANY, FLAG, ZERO, Range, exactly, is_elementwise, join, name_of
from autopar.space.padding.regions import (
    Lengths,
    Padded,
    PaddedAxis,
    Unproven,
    axis_of,
    by_letters,
    require,
    spot_of,
    table,
)

_SOFTMAX_CALLS = (*SOFTMAXES, aten._softmax_backward_data.default)


class Tokens(NamedTuple):
    """Where a tensor has them. It lacks an axis along which it is broadcast, and a batch of one row has no rows."""

    rows: PaddedAxis | None
    positions: PaddedAxis | None


class PackableCall(NamedTuple):
    operands: Sequence[Tokens | None]
    """What the call takes packed."""
    results: Sequence[Tokens | None]
    """What it gives packed."""
    is_at_start: bool = False
    """It reads or writes only each row's first position."""


class _Scores(NamedTuple):
    """A tensor on the way through attention, with an axis for the queries, the keys or both. It is never packed."""

    rows: PaddedAxis | None
    known: Padded


class TokenFlow:
    """The tokens of each value, what its dead ones hold, and the calls that are packed."""

    def __init__(self, joint: Joint, marks: Marks) -> None:
        self.nodes, self._marks = Nodes(joint), marks
        self.rows: Size = value(next(iter(marks.found))).shape[0]
        self.lengths = list(dict.fromkeys(value(node).shape[1] for node in marks.found))
        self.tokens: dict[Value, Tokens] = {}
        self.packable: dict[Op, PackableCall] = {}
        self._scores: dict[Value, _Scores] = {}
        self._ignoring: set[Op] = set()
        self._kept_starts: set[Size] = set()
        self._picks: set[tuple[Pick, Mark]] = set()
        self._sight: set[tuple[Sight, Mark]] = set()
        self._regions, self._ranges = Regions(Lengths({})), {}  # type: ignore[var-annotated]
        self._trained: set[Value] = {*self.nodes.parameters}
        for node in joint.sources:
            self._settle(self.nodes.values[node], None)
        for op in self.nodes.all_ops:
            self._follow(op)
        self.packed, ignoring = self._choose()
        self.is_of_use = any(op.node.target in (*TENSORS, *_SOFTMAX_CALLS) for op in (*self.packed, *ignoring))
        """Whether some attention does without the dead."""

    def kept(self, length: Size) -> Kept:
        """What the rows of a sequence must keep, for what is known of the dead to hold."""
        marks = tuple(mark for node, mark in self._marks.found.items() if value(node).shape[1] == length)
        picks, sight = (tuple(sorted(x for x in asked if x[1] in marks)) for asked in (self._picks, self._sight))
        return Kept(marks, length in self._kept_starts, picks, sight)

    def dead(self, each: Value) -> Range:
        return self._ranges[each][1]

    def _settle(self, each: Value, found: Padded | Op | None) -> None:
        """A filler may be a copy of any token, so bounds on the dead that are no constant must hold for all."""
        self._regions.known.pop(each, None)
        regions = found.regions if isinstance(found, Padded) else self._regions.of(each).regions  # type: ignore[union-attr]
        self._ranges[each] = regions[0], regions[-1] if regions[-1].is_constant else join(regions)
        if each in self._scores:
            self._ranges[each] = regions[0], join(regions)
            return
        if mark := self._marks.found.get(each.node):
            self.tokens[each] = self._at(0, 1, each.meta.shape[1])
            self._ranges[each] = regions[0], exactly(mark.padding)
        shape = each.meta.shape
        # A wrong guess does no harm, since the dead are then seen to be read.
        is_like = len(shape) > 1 + each.meta.dtype.is_floating_point and shape[0] == self.rows
        if is_like and shape[1] in self.lengths and not each.weights and each not in self.tokens:
            self.tokens[each] = self._at(0, 1, shape[1])

    def _at(self, rows: int, positions: int, length: Size) -> Tokens:
        return Tokens(None if self.rows == 1 else PaddedAxis(rows, 1, self.rows), PaddedAxis(positions, 1, length))

    def _follow(self, op: Op) -> None:
        if not self._trained.isdisjoint(op.operands):
            self._trained.update(op.values())
        try:
            if op.node.target in TENSORS:
                found = self._attention(op)
            elif op.node.target in _SOFTMAX_CALLS and (axis := self._softmax_axis(op)):
                found = self._softmax(op, axis)
            elif not self._scores.keys().isdisjoint(op.operands):
                found = self._among_scores(op)
            elif op.node.target in SCANS:
                found = self._scan(op)
            else:
                found = self._first_position(op) or self._picked_position(op) or self._token_by_token(op)
        except Unproven:
            found = {} if op.node.target in MIXING else self._bounds(op, [None] * len(op.operands))
        for each in op.values():
            self._settle(each, found.get(each))
        if mask := op.node in self._marks.masks and self._mask(op.result):
            self.tokens.pop(op.result, None), self.packable.pop(op, None)
            self._scores[op.result] = mask

    def _bounds(self, op: Op, operands: Sequence[Tokens | None]) -> dict[Value, Any]:
        for each, tokens in zip(op.operands, operands, strict=True):
            real, dead = self._ranges[each]
            axis = tokens and tokens.positions
            regions = (real, dead) if each in self.tokens else (real, real)
            self._regions.known[each] = Padded((axis,), regions, True) if axis else Padded((), (join(regions),))
        self._regions.follow(op)
        return {each: self._regions.of(each) for each in op.values()}

    def _token_by_token(self, op: Op) -> dict[Value, Any]:
        operator, equation = op.operator, op.operator.equation
        spots = {
            tuple(axis and spot_of(operator, axis, dims[axis.dim]) for axis in self.tokens[each])
            for each, dims in zip(op.operands, equation.operands, strict=True)
            if each in self.tokens
        }
        if len(spots) > 1:
            return self._among_scores(op)
        require(spots)
        (own,) = spots
        require(operator.rule.is_scale or not any(operator.merges(spot[0]) for spot in own if spot))
        operands, results = (
            [Tokens(*(spot and axis_of(operator, spot, dims) for spot in own)) for dims in side]
            for side in (equation.operands, equation.results)
        )
        count, made = sum(map(bool, own)), {each: results[each.index] for each in op.values()}
        kept = {each: tokens for each, tokens in made.items() if any(tokens)}
        if op.node.target is aten.bmm.default and any(0 < sum(map(bool, x)) < count for x in operands + results):
            return self._among_scores(op)
        require(all(sum(map(bool, tokens)) in (0, count) for tokens in results))
        call = PackableCall([x if any(x) else None for x in operands], [x if any(x) else None for x in results])
        is_broadcast = any(0 < sum(map(bool, tokens)) < count for tokens in operands)
        require(not is_broadcast or (kept and _broadcasts(op, made[op.result])))
        require(_ignores_count(op, kept) and len({*zip(op.operands, operands, strict=True)}) == len({*op.operands}))
        found = self._bounds(op, call.operands)
        require(not any(isinstance(each, Op) for each in found.values()))
        self.tokens.update(kept)
        self.packable[op] = call
        return found

    def _first_position(self, op: Op) -> dict[Value, Any] | None:
        """Reading it, and the gradient of that. It is then never dead."""
        call = op.operator.call
        if call.target not in (aten.select.int, aten.select_backward.default) or argument(call, "index") != 0:
            return None
        is_read = call.target is aten.select.int
        whole = op.operands[0] if is_read else op.result
        shape = whole.meta.shape
        if len(shape) < 2 or argument(call, "dim") % len(shape) != 1 or shape[1] not in self.lengths:
            return None
        tokens = self._at(0, 1, shape[1])
        if shape[0] != self.rows or whole.weights or self.tokens.get(whole, tokens) != tokens:
            return None
        self._kept_starts.add(shape[1])
        self.packable[op] = PackableCall([tokens if is_read else None], [None if is_read else tokens], True)
        return {op.result: Padded(regions=(ANY, ANY if is_read else ZERO))}

    def _picked_position(self, op: Op) -> dict[Value, Any] | None:
        """Reading the one that a row's marks point to, and the gradient of that. It is then never dead."""
        is_read = op.node.target is aten.gather.default
        found = self._marks.picked(op.node) if is_read or op.node.target is aten.scatter_add.default else None
        if not found or not (mark := self._marks.exact(found[1], True)) or mark.shift:
            return None
        whole, tokens = op.operands[0], self._at(0, 1, op.operands[0].meta.shape[1])
        require(self.tokens.get(whole, tokens) == tokens)
        self._picks.add((found[0], mark))
        if is_read:
            self._ignoring.add(op)
        else:
            self.tokens[op.result] = tokens
        return {op.result: Padded(regions=(ANY, ANY if is_read else join(self._ranges[whole])))}

    def _known(self, each: Value) -> _Scores:
        if each in self._scores:
            return self._scores[each]
        if (tokens := self.tokens.get(each)) and tokens.positions:
            return _Scores(tokens.rows, Padded((tokens.positions,), self._ranges[each], True))
        return _Scores(None, Padded((), (join(self._ranges[each]),)))

    def _mask(self, flag: Value) -> _Scores | None:
        """Its keys' flags hide the dead from all queries, or a limit hides those that follow from the real ones."""
        shown, shape, ndim = self._marks.masks[flag.node], flag.meta.shape, flag.meta.ndim
        terms = self._marks.terms(flag.node, shown)
        if terms is None or ndim < 2 or shape[-1] not in self.lengths:
            return None
        keys, *_ = axes = [PaddedAxis(dim, 1, shape[dim]) for dim in (ndim - 1, ndim - 2) if shape[dim] in self.lengths]
        is_flagged = any(self.dead(self.nodes.values[node]) == exactly(1 - truth) for node, truth in terms.key_flags)
        has_rows = ndim == 4 and shape[0] == self.rows != 1
        is_flagged = is_flagged and (has_rows or self.rows == 1)
        if not is_flagged and (terms.high is None or terms.high > 0 or shape[-2] != shape[-1]):
            return None
        self._kept_starts.update(() if is_flagged else [keys.size])
        hidden = exactly(1 - shown)
        known = table(axes, lambda dead: hidden if dead == {keys} or (is_flagged and keys in dead) else FLAG, True)
        self._ranges[flag] = FLAG, FLAG
        return _Scores(PaddedAxis(0, 1, self.rows) if has_rows else None, known)

    def _among_scores(self, op: Op) -> dict[Value, Any]:
        """Its rule must keep the rows apart, since each has its own dead tokens."""
        operator, given = op.operator, list(map(self._known, op.operands))
        pairs = zip(given, operator.equation.operands, strict=True)
        spots = {spot_of(operator, rows, dims[rows.dim]) for (rows, _), dims in pairs if rows}
        require(len(spots) <= 1 and not any(operator.merges(spot[0]) for spot in spots))
        results: Any = by_letters(operator, [each.known for each in given], Lengths({}))
        made = {}
        for each in op.values():
            dims = operator.equation.results[each.index]
            rows = next((axis_of(operator, spot, dims) for spot in spots), None)
            require(len(results[each.index].axes) <= 2 and (rows or not spots))
            made[each] = _Scores(rows, results[each.index])
        for each, (rows, known) in made.items():
            is_mask = known.regions[-1].hides or not self._is_dear(each)
            if len(known.axes) == 1 and not is_mask and (rows or self.rows == 1):
                self.tokens[each] = Tokens(rows, known.axes[0])
            elif known.axes:
                self._scores[each] = made[each]
        self._ignoring.add(op)
        return {each: known for each, (_, known) in made.items()}

    def _softmax_axis(self, op: Op) -> PaddedAxis | None:
        shape = op.result.meta.shape
        axis = PaddedAxis(len(shape) - 1, 1, shape[-1]) if shape else None
        is_last = axis and is_dim(argument(op.operator.call, "dim"), -1, op.node)
        return axis if is_last and axis in self._known(op.operands[-1]).known.axes else None

    def _softmax(self, op: Op, keys: PaddedAxis) -> dict[Value, Any]:
        given = list(map(self._known, op.operands))
        require(all(each.rows == given[0].rows for each in given))
        known: Any = softmax_along(keys, [each.known for each in given])[0]
        if scores := scores_of(op.node):
            self._see_through(scores, known.along(keys.dim - 1) == keys._replace(dim=keys.dim - 1), keys.size)
        self._scores[op.result] = _Scores(given[0].rows, known)
        self._ignoring.add(op)
        return {op.result: known}

    def _see_through(self, scores: fx.Node, is_square: bool, keys: Size) -> None:
        def hides(argument: Any) -> bool:
            is_tensor = isinstance(argument, fx.Node)
            return (join(self._ranges[self.nodes.values[argument]]) if is_tensor else exactly(argument)).hides

        flags = list(hiding_flags(scores, hides))
        require(flags and all(value(flag).shape[-1:] == (keys,) for flag, _ in flags))
        self._ask_for_sight([self._terms(*flag) for flag in flags], is_square)

    def _terms(self, flag: fx.Node, shown: bool) -> MaskTerms | None:
        tokens = self.tokens.get(self.nodes.values[flag])
        if tokens and tokens.positions and tokens.positions.dim == value(flag).ndim - 1:
            return MaskTerms(None, None, None, [], [(flag, shown)], True)
        return self._marks.terms(flag, shown)

    def _ask_for_sight(self, masks: Sequence[MaskTerms | None], is_square: bool) -> None:
        """Under these masks, each query that is kept must see a key. ``is_square``: it is one of the keys."""
        terms = [each for each in masks if each and each.is_complete and each.sees_itself]
        marks = {self._marks.exact(*flag) for each in terms for flag in (*each.query_flags, *each.key_flags)}
        is_near = len(marks) > 1 or any(each.low is not None or each.numbers or each.query_flags for each in terms)
        is_causal = any(each.high is not None for each in terms)
        require(len(terms) == len(masks) and None not in marks and (is_square or not (is_near or is_causal)))
        sight: Sight = "all" if is_near else "first" if is_causal else "any" if is_square else "one"
        self._sight.update((sight, mark) for mark in marks if mark)

    def _attention(self, op: Op) -> dict[Value, Any]:
        """Rows are joined if both sides are packed and no mask has the padded positions."""
        settings, is_backward = settings_of(op.node), op.node.target is attention_backward
        lengths = [each.meta.shape[2] for each in op.operands[is_backward:][:2]]
        query, key = (self._at(0, 2, length) if length in self.lengths else None for length in lengths)
        tensors = [query, query, key, key, query, query] if is_backward else [query, key, key]
        for each, tokens in zip(op.operands, tensors, strict=False):
            require(each.meta.shape[0] == self.rows and self.tokens.get(each, tokens) == tokens)
        require((query or key) and self._scores.keys().isdisjoint(op.operands[: len(tensors)]))
        require(not (is_backward and query) or self.dead(op.operands[0]) == ZERO)
        mask = settings.mask and self._known(self.nodes.values[settings.mask])
        if mask:
            axes = [x and x.positions and x.positions._replace(dim=dim) for dim, x in ((2, query), (3, key))]
            require(mask.rows in (None, PaddedAxis(0, 1, self.rows)) and set(mask.known.axes) <= set(axes))
            if key:
                require(axes[1] in mask.known.axes and mask.known.where(axes[1:]).hides)
                self._see_through(settings.mask, query == key, lengths[1])
        else:
            self._require_pattern(op, query, key)
        results = [query, key, key, None] if is_backward else [query, query]
        found = {
            each: Padded(regions=(ANY, ZERO if is_backward and results[each.index] else ANY)) for each in op.values()
        }
        self.tokens.update((each, tokens) for each in found if (tokens := results[each.index]))
        if query and key and not mask:
            self.packable[op] = PackableCall(tensors, results)
        else:
            self._ignoring.add(op)
        return found

    def _require_pattern(self, op: Op, query: Tokens | None, key: Tokens | None) -> None:
        """Its groups hide the dead keys. Or else it only looks back, and no row may lose its start."""
        settings, terms = settings_of(op.node), terms_of_groups(op.node)
        require(terms and (query == key or settings.pattern[:2] == (None, None)))
        if key is None or key.positions is None:
            return
        groups = settings.key_groups
        is_hidden = groups is not None and self.dead(self.nodes.values[groups]) == exactly(HIDDEN_KEY)
        require(is_hidden or (settings.pattern.high is not None and settings.pattern.high <= 0))
        if settings.hidden is not None:
            self._ask_for_sight([terms], query == key)
        self._kept_starts.update(() if is_hidden else [key.positions.size])

    def _scan(self, op: Op) -> dict[Value, Any]:
        """It only looks back, so it can do without what follows a row's last real token."""
        names, (rows, length) = operand_names(op.operator.call), op.operands[0].meta.shape[:2]
        require(rows == self.rows and length in self.lengths and not {"state", "state_grad", "documents"} & {*names})
        tokens, is_backward = self._at(0, 1, length), names[0] == "grad"
        operands = [None if name == "weight" else tokens for name in names]
        require(all(self.tokens.get(each, own) == own for each, own in zip(op.operands, operands, strict=True)))
        require(self.dead(op.operands[0]) == ZERO if is_backward else all(each.index == 0 for each in op.values()))
        results = [*(operands[1:] if is_backward else [tokens]), None, None][: len(op.results)]
        made = [each for each in op.values() if results[each.index]]
        self.tokens.update(dict.fromkeys(made, tokens))
        self._kept_starts.add(length)
        self.packable[op] = PackableCall(operands, results)
        return dict.fromkeys(made, Padded(regions=(ANY, ZERO if is_backward else ANY)))

    def _choose(self) -> tuple[dict[Op, PackableCall], list[Op]]:
        """The packed calls, and those that ignore the dead. Some share draws or a memo, and are packed together."""
        nodes, allowed, twins = self.nodes, dict(self.packable), defaultdict(set)
        for op in nodes.all_ops:
            memos = [x for x in (*op.operands, *op.values()) if x.op and x.op.operator.rule.memo == x.index]
            for shared in (*memos, op.node.meta.get("random")):
                twins[shared].add(op)
        twins.pop(None, None)
        results = (*nodes.outputs, *nodes.updates.values(), *nodes.gradients.values())
        while True:
            padded, packed, ignoring = {read.value for read in results}, {}, []
            for op in reversed(nodes.all_ops):
                needed = [each for each in op.values() if each in padded and self.may_be_packed(each)]
                if op in allowed and all(self.dead(x).is_constant and self._is_dear(x) for x in needed):
                    packed[op] = allowed[op]
                elif op in self._ignoring and all(self._is_given(each) for each in op.values() if each in padded):
                    ignoring.append(op)
                    padded.update(filterfalse(self._is_dear, op.operands))
                    continue
                taken = packed[op].operands if op in packed else [None] * len(op.operands)
                padded.update(each for each, tokens in zip(op.operands, taken, strict=False) if not tokens)
                padded.update(op.operands[len(taken) :])
            parted = [op for ops in twins.values() if not ops <= packed.keys() for op in ops if op in packed]
            if not parted:
                return dict(reversed(packed.items())), ignoring
            allowed = {op: call for op, call in allowed.items() if op not in parted}

    def may_be_packed(self, each: Value) -> bool:
        return each.op in self.packable and self.packable[each.op].results[each.index] is not None

    def _is_given(self, each: Value) -> bool:
        """Whether it is the same whatever the dead tokens before it hold."""
        return all(region.is_constant for region in self._known(each).known.regions[1:])

    def _is_dear(self, each: Value) -> bool:
        """Otherwise it comes from the inputs alone, and is cheaper to keep as it is than to unpack."""
        return each in self._trained or each.backward


def _broadcasts(op: Op, tokens: Tokens) -> bool:
    """Whether operands line up with the result from the right, in which rows and positions are whole dimensions."""
    shape = op.result.meta.shape
    is_whole = all(shape[axis.dim] == axis.size for axis in tokens if axis)
    return is_whole and (is_elementwise(op.operator.call) or op.node.target is rotate)


def _ignores_count(op: Op, kept: dict[Value, Tokens]) -> bool:
    """Whether no argument but a result's shape tells how many tokens there are, and no result is divided by that."""
    call, rule = op.operator.call, op.operator.rule
    if getattr(call.target, "namespace", None) not in ("aten", "autopar") and (rule.local or rule.expand):
        return False
    if len(kept) < len(list(op.values())):
        return "mean" not in name_of(call) and argument(call, "reduction") != 1 and (rule.is_scale or not rule.combine)
    dim = argument(call, "dim")
    is_cut = isinstance(dim, int) and name_of(call).startswith(("slice", "narrow", "split"))
    return not is_cut or all(dim % x.meta.ndim != tokens.positions.dim for x, tokens in kept.items())  # type: ignore[union-attr]
