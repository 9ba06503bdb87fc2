"""Which calls can do without padded tokens.

A token is *dead* where every mark, such as the attention mask and the next label, says that it is padding. The marks'
values there are known, and ``Regions`` follows them as it does a row's tail. A call can be packed if its rule splits
rows and positions freely, so that it treats each token alike, and the dead add nothing to its sums. It is packed
unless the caller, or a call that neither is packed nor ignores the dead, reads a result whose dead tokens are not one
known number.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any

import torch

from autopar.ir.graph import Joint
from autopar.ops.kernels.activations import rotate
from autopar.ops.kernels.attention import TENSORS
from autopar.ops.kernels.scans import SCANS
from autopar.ops.rules.letters import argument, aten, operand_names
from autopar.space.nodes import Op, Value
from autopar.space.padding.facts import PackableCall, TokenFacts, Tokens
from autopar.space.padding.marks import Marks
from autopar.space.padding.mixing import MIXING
from autopar.space.padding.ranges import ANY, ZERO, is_averaged, is_elementwise, join, name_of
from autopar.space.padding.regions import (
    Padded,
    Unproven,
    axis_of,
    require,
    spot_of,
)
from autopar.space.padding.scores import (
    SOFTMAX_CALLS,
    follow_attention,
    follow_mask,
    follow_scores,
    follow_softmax,
    softmax_axis,
)


class TokenFlow(TokenFacts):
    """Follows a whole graph, and chooses the calls that are packed."""

    def __init__(self, joint: Joint, marks: Marks) -> None:
        super().__init__(joint, marks)
        for node in joint.sources:
            self.settle(self.nodes.values[node], None)
        for op in self.nodes.all_ops:
            self._follow(op)
        self.packed, ignoring = self._choose()
        self.is_of_use = any(op.node.target in (*TENSORS, *SOFTMAX_CALLS) for op in (*self.packed, *ignoring))
        """Whether some attention does without the dead."""

    def _follow(self, op: Op) -> None:
        if not self.trained.isdisjoint(op.operands):
            self.trained.update(op.values())
        try:
            if op.node.target in TENSORS:
                found = follow_attention(self, op)
            elif op.node.target in SOFTMAX_CALLS and (axis := softmax_axis(self, op)):
                found = follow_softmax(self, op, axis)
            elif not self.scores.keys().isdisjoint(op.operands):
                found = follow_scores(self, op)
            elif op.node.target in SCANS:
                found = self._scan(op)
            else:
                found = self._first_position(op) or self._picked_position(op) or self._token_by_token(op)
        except Unproven:
            found = {} if op.node.target in MIXING else self._bounds(op, [None] * len(op.operands))
        for each in op.values():
            self.settle(each, found.get(each))
        if mask := op.node in self.marks.masks and follow_mask(self, op.result):
            self.tokens.pop(op.result, None)
            self.packable.pop(op, None)
            self.scores[op.result] = mask

    def _bounds(self, op: Op, operands: Sequence[Tokens | None]) -> dict[Value, Any]:
        for each, tokens in zip(op.operands, operands, strict=True):
            real, dead = self.ranges[each]
            axis = tokens and tokens.positions
            regions = (real, dead) if each in self.tokens else (real, real)
            self.regions.known[each] = Padded((axis,), regions, True) if axis else Padded((), (join(regions),))
        self.regions.follow(op)
        return {each: self.regions.of(each) for each in op.values()}

    def _token_by_token(self, op: Op) -> dict[Value, Any]:
        operator, equation = op.operator, op.operator.equation
        spots = {
            tuple(axis and spot_of(operator, axis, dims[axis.dim]) for axis in self.tokens[each])
            for each, dims in zip(op.operands, equation.operands, strict=True)
            if each in self.tokens
        }
        if len(spots) > 1:
            return follow_scores(self, op)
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
            return follow_scores(self, op)
        require(all(sum(map(bool, tokens)) in (0, count) for tokens in results))
        call = PackableCall([x if any(x) else None for x in operands], [x if any(x) else None for x in results])
        is_broadcast = any(0 < sum(map(bool, tokens)) < count for tokens in operands)
        require(not is_broadcast or (kept and _broadcasts(op, made[op.result])))
        require(_ignores_count(op, kept) and len({*zip(op.operands, operands, strict=True)}) == len({*op.operands}))
        found = self._bounds(op, call.operands)
        require(not any(isinstance(each, Op) for each in found.values()))
        self.tokens.update(kept)
        # A filler mixes a real token's numbers with the marks of a dead one, which may give an index out of range.
        is_index = kept and not self.is_dear(op.result) and op.result.meta.dtype in (torch.int64, torch.int32)
        if not (is_index and len(op.operands) > 1) or found[op.result].regions[-1].is_constant:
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
        tokens = self.at(0, 1, shape[1])
        if shape[0] != self.rows or whole.weights or self.tokens.get(whole, tokens) != tokens:
            return None
        self.kept_starts.add(shape[1])
        self.tokens.update({} if is_read else {whole: tokens})
        self.packable[op] = PackableCall([tokens if is_read else None], [None if is_read else tokens], True)
        return {op.result: Padded(regions=(ANY, ANY if is_read else ZERO))}

    def _picked_position(self, op: Op) -> dict[Value, Any] | None:
        """Reading the one that a row's marks point to, and the gradient of that. It is then never dead."""
        is_read = op.node.target is aten.gather.default
        found = self.marks.picked(op.node) if is_read or op.node.target is aten.scatter_add.default else None
        if not found or not (mark := self.marks.exact(found[1], True)) or mark.shift:
            return None
        whole, tokens = op.operands[0], self.at(0, 1, op.operands[0].meta.shape[1])
        require(self.tokens.get(whole, tokens) == tokens)
        self.picks.add((found[0], mark))
        if is_read:
            self.ignoring.add(op)
        else:
            self.tokens[op.result] = tokens
        return {op.result: Padded(regions=(ANY, ANY if is_read else join(self.ranges[whole])))}

    def _scan(self, op: Op) -> dict[Value, Any]:
        """It only looks back, so it can do without what follows a row's last real token."""
        names, (rows, length) = operand_names(op.operator.call), op.operands[0].meta.shape[:2]
        require(rows == self.rows and length in self.lengths and not {"state", "state_grad", "documents"} & {*names})
        tokens, is_backward = self.at(0, 1, length), names[0] == "grad"
        operands = [None if name == "weight" else tokens for name in names]
        require(all(self.tokens.get(each, own) == own for each, own in zip(op.operands, operands, strict=True)))
        require(self.dead(op.operands[0]) == ZERO if is_backward else all(each.index == 0 for each in op.values()))
        results = [*(operands[1:] if is_backward else [tokens]), None, None][: len(op.results)]
        made = [each for each in op.values() if results[each.index]]
        self.tokens.update(dict.fromkeys(made, tokens))
        self.kept_starts.add(length)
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
                if op in allowed and all(self.dead(x).is_constant and self.is_dear(x) for x in needed):
                    packed[op] = allowed[op]
                elif op in self.ignoring and all(self._is_given(each) for each in op.values() if each in padded):
                    ignoring.append(op)
                    padded.update(filterfalse(self.is_dear, op.operands))
                    continue
                taken = packed[op].operands if op in packed else [None] * len(op.operands)
                padded.update(each for each, tokens in zip(op.operands, taken, strict=False) if not tokens)
                padded.update(op.operands[len(taken) :])
            parted = [op for ops in twins.values() if not ops <= packed.keys() for op in ops if op in packed]
            if not parted:
                return dict(reversed(packed.items())), ignoring
            allowed = {op: call for op, call in allowed.items() if op not in parted}

    def _is_given(self, each: Value) -> bool:
        """Whether it is the same whatever the dead tokens before it hold."""
        return all(region.is_constant for region in self.known(each).known.regions[1:])


def _broadcasts(op: Op, tokens: Tokens) -> bool:
    """Whether operands line up with the result from the right, in which rows and positions are whole dimensions."""
    shape = op.result.meta.shape
    is_whole = all(shape[axis.dim] == axis.size for axis in tokens if axis)
    return is_whole and (is_elementwise(op.operator.call) or op.node.target is rotate)


def _ignores_count(op: Op, kept: dict[Value, Tokens]) -> bool:
    """Whether no argument but a result's shape tells how many tokens there are, and no result is divided by that."""
    call, rule = op.operator.call, op.operator.rule
    if is_averaged(call) or (call.target.namespace not in ("aten", "autopar") and (rule.local or rule.expand)):
        return False
    if len(kept) < len(list(op.values())):
        return "mean" not in name_of(call) and (rule.is_scale or not rule.combine)
    dim = argument(call, "dim")
    is_cut = isinstance(dim, int) and name_of(call).startswith(("slice", "narrow", "split"))
    return not is_cut or all(dim % x.meta.ndim != tokens.positions.dim for x, tokens in kept.items())  # type: ignore[union-attr]
