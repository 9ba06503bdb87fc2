"""Prove from the rules which operators may run on one micro-batch at a time.

Micro-batches are a mesh axis that runs in time and splits only rows. An operator is in the *loop*, which runs for each
micro-batch, or runs once for the call: before the loop if it depends on inputs alone, such as the count of targets;
after the loop's forwards if it reads their sum; or ahead of the loop's backwards, if it only prepares their seed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum

import torch

from autopar.base.errors import OptionError
from autopar.ir.interpret import reachable
from autopar.ir.layout.sizes import Size, evaluate
from autopar.ir.layout.spec import ShardingSpec
from autopar.ops.rules.options import Option, Piece
from autopar.space.factors import Factors, Role
from autopar.space.nodes import Op, Read, Value
from autopar.space.structure import GraphStructure

aten = torch.ops.aten
UNEVEN = (2**31 - 1,)
"""A count of micro-batches that divides nothing, so that equal splits have one spelling and the proof holds for all."""
_LINEAR_BESIDE_CONSTANTS = (
    *(aten.masked_fill, aten.where, aten.index_put, aten.index_add, aten.scatter, aten.scatter_add, aten.slice_scatter),
    *(aten.select_scatter, aten.constant_pad_nd, aten.cat, aten.stack, aten.copy, aten.as_strided),
)
"""Derivative formulas pass these zeros beside a gradient."""


class CouplingError(OptionError):
    """The model's rows depend on each other, so micro-batches would change its result."""


class Share(Enum):
    """What one micro-batch's tensor is to the whole batch's."""

    ALL = "the same tensor"
    ROWS = "some of its rows"
    SUMMAND = "a summand"
    CANDIDATE = "one of those that the operator's rule combines"
    ESTIMATE = "a statistic of the micro-batch, which stands in for it"


class MicrobatchLoop:
    """Which operators run for each micro-batch, how they split the rows, and what their results then are."""

    def __init__(self, structure: GraphStructure, is_split: bool, estimates: bool) -> None:
        """Without ``is_split`` there is one micro-batch. ``estimates`` is ``statistics="microbatch"``."""
        self._nodes, self._factors, self._estimates = structure.nodes, structure.factors, estimates
        self.once: set[Op] = set()
        self.pieces: dict[Op, Piece] = {}
        self.shares: dict[Value, Share] = {}
        """Of the loop's results."""
        self.rows: Size | None = self._split_rows() if is_split else None
        """The size of the factor that micro-batches split."""
        self._layouts: dict[Value, ShardingSpec] = {}
        self._options: dict[tuple, list[Option]] = {}
        self._late: set[Value] = set()
        self._seeded: set[Value] = {self._nodes.values[node] for node in self._nodes.joint.tangents.values()}
        self.threaded = {v for v in self._nodes.updates if estimates and v.source and v.source.kind == "buffer"}
        """Buffers that each micro-batch updates for the next."""
        self._bound: set[Value] = {*self._nodes.parameters, *self.threaded}
        self._totals: dict[Value, Op] = {}
        """Forward's sums over all rows and what follows from them, with the operator that sums."""
        for op in self._nodes.ops:
            self._place(op)
        self._check_results()

    @property
    def runs_ahead(self) -> bool:
        """Whether backward can start before the last forward has ended: its seed is one number, and needs no sum."""
        tangents = list(self._nodes.joint.tangents.values())
        reads = (read for op in self._nodes.ops if op.backward for read in op.reads)
        waits = any(read.base in self._late or self.is_carried(read) for read in reads)
        return len(tangents) == 1 and not tangents[0].meta["value"].shape and not waits

    def is_carried(self, read: Read) -> bool:
        """Whether it takes the whole batch's value of something that the loop makes."""
        return self.is_inside(read.base) and (read.reader in self.once or read.base in self._totals)

    def is_late(self, op: Op) -> bool:
        """Whether it is part of forward, and waits for all micro-batches."""
        return not self._late.isdisjoint(op.values())

    def is_local(self, value: Value) -> bool:
        """Whether it comes cheaply from inputs or from weights alone, so that each stage makes its own."""
        return is_weight(value) or value not in self._bound

    def is_total(self, value: Value) -> bool:
        """Whether its readers wait for all micro-batches' contributions."""
        return value in self._totals

    def weighting(self, read: Read) -> int:
        """The power of the micro-batch's share of the rows by which an operand is multiplied.

        That makes a summand of what should count once, and an estimate of a summand.
        """
        op, share = read.reader, Share.ALL if read.base in self._totals else self.share(read.base)
        assert op is not None
        if op in self.pieces:
            is_summed = read.position in op.operator.rule.added and self.share(op.result) is Share.SUMMAND
        else:
            early = [r for r in op.reads if self.share(r.base) is Share.SUMMAND and r.base not in self._seeded]
            early = [r for r in early if r.base not in self._totals]
            is_linear = read in early if early else read.base in self._seeded
            is_summed = is_linear and self.share(op.result) is Share.SUMMAND
        return int(is_summed and share is not Share.ROWS) - (share is Share.SUMMAND)

    def share(self, value: Value) -> Share:
        return self.shares.get(value, Share.ALL)

    def is_inside(self, value: Value) -> bool:
        return value.is_parameter or value in self.threaded or (value.op is not None and value.op not in self.once)

    def _split_rows(self) -> Size:
        hints = self._nodes.joint.hints
        sizes = {s.size: None for op in self._nodes.ops for s, role in self._factors.splits(op) if role is Role.ROWS}
        if not sizes:
            raise CouplingError("No operator of this call can split the rows of its inputs.")
        return max(sizes, key=lambda size: evaluate(size, hints))

    def _place(self, op: Op) -> None:
        bases = [read.base for read in op.reads]
        if not self._seeded.isdisjoint(bases):
            self._seeded.update(op.values())
        inner = [base for base in bases if base in self._bound and base not in self._totals]
        is_bound, option = op.is_heavy or bool(inner), self._matching(op)
        is_stuck = option is None and any(self.share(base) is Share.ROWS for base in inner)
        if not op.backward and (is_stuck or any(base in self._late or base in self._totals for base in bases)):
            self._place_late(op)
        elif is_stuck and not any(base.backward for base in inner):
            self._hoist(op)
        elif is_stuck:
            raise self._needs_all_rows(op)
        elif not is_bound and self._has_rows(op) and (option is None or not self._keeps_rows(op, option)):
            self._hoist(op)
        else:
            self._bound.update(op.values() if is_bound else ())
            self._place_inside(op, option)

    def _has_rows(self, op: Op) -> bool:
        return self.rows is not None and any(map(self._factors.has_rows, (*op.operands, *op.values())))

    def _place_late(self, op: Op) -> None:
        """After the loop, only light work is left: on sums, or on rows that no rule splits, as in picking one each."""
        culprit = next((self._totals[read.base] for read in op.reads if read.base in self._totals), None)
        # Picking from each row is a sum too, of masked picks, but no statistic.
        if culprit and self._has_rows(op) and not self._factors.has_rows(culprit.result):
            raise self._coupled(culprit, f"takes in all rows, and {_named(op)} then uses that for each row", True)
        if op.is_heavy and self._has_rows(op):
            raise self._needs_all_rows(op)
        self._late.update(op.values())
        self._totals.update(dict.fromkeys(op.values(), culprit) if culprit else {})
        self._hoist(op)

    def _needs_all_rows(self, op: Op) -> CouplingError:
        """The first operator on the way to ``op`` that saw all rows is to blame."""
        earlier = reachable([op], lambda each: (read.base.op for read in each.reads if read.base.op))
        joining = filter(self._sees_all_rows, earlier)
        return self._coupled(min(joining, key=lambda each: each.index, default=op), "needs all rows at once", False)

    def _sees_all_rows(self, op: Op) -> bool:
        is_whole = op.result in self._bound and self.share(op.result) is not Share.ROWS
        is_whole &= self._factors.has_rows(op.result)
        return is_whole or (self.is_late(op) and any(self.share(read.base) is Share.ROWS for read in op.reads))

    def _hoist(self, op: Op) -> None:
        """Run it once, and so whatever it reads that depends on no parameter."""

        def makers(each: Op) -> list[Op]:
            bases = (read.base for read in each.reads if read.base not in self._bound)
            return [base.op for base in bases if base.op and base.op not in self.once]

        for each in reachable([op], makers):
            self.once.add(each)
            self.pieces.pop(each, None)
            for value in each.values():
                self.shares.pop(value, None)
                self._layouts.pop(value, None)

    def _place_inside(self, op: Op, option: Option | None) -> None:
        if option is None:
            for read in op.reads:
                if read.base.op and self.share(read.base) is Share.ROWS:
                    self._hoist(read.base.op)
        shares = [Share.ALL if read.base in self._totals else self.share(read.base) for read in op.reads]
        if Share.CANDIDATE in shares:
            raise self._coupled(op, "needs a statistic of all rows' gradients", True)
        if option is not None:
            self._split(op, option, shares)
        elif op.backward and Share.SUMMAND in shares:
            if self._is_linear(op, shares):
                self.shares.update(dict.fromkeys(op.values(), Share.SUMMAND))
            elif self._estimates:
                self.shares.update(dict.fromkeys(op.values(), Share.ESTIMATE))
            else:
                raise self._coupled(op, "is not linear in a gradient that is summed over all rows", True)
        elif set(shares) - {Share.ALL, Share.ROWS}:
            self.shares.update(dict.fromkeys(op.values(), Share.ESTIMATE))

    def _split(self, op: Op, option: Option, shares: Sequence[Share]) -> None:
        piece, rule = option.uses[0], op.operator.rule
        assert isinstance(piece, Piece)
        for read, share in zip(op.reads, shares, strict=True):
            if share is Share.SUMMAND and not self._estimates and read.position not in rule.added:
                assert read.base.op is not None
                raise self._coupled(read.base.op, f"sums over all rows, and {_named(op)} uses that for each row", True)
        for read, spec in zip(op.reads, option.inputs, strict=True):
            if self._effort(read, spec) and read.base.op:
                self._hoist(read.base.op)
        self.pieces[op] = piece
        is_merged = not rule.combine and op.operator.merges(piece.letter)
        if is_merged and not (self._estimates or rule.is_scale):
            raise self._coupled(op, "takes statistics over all rows", True)
        for value in op.values():
            if piece.letter in op.operator.result_letters(value.index):
                self.shares[value], self._layouts[value] = Share.ROWS, option.outputs[value.index]
            elif rule.is_scale or is_merged or (rule.combine and self._estimates):
                self.shares[value] = Share.ESTIMATE
            elif op.operator.sums(piece.letter, value.index):
                self.shares[value] = Share.CANDIDATE if rule.combine else Share.SUMMAND
                if not (op.backward or self._estimates or self._is_only_scaled(value)):
                    self._totals[value] = op

    def _is_only_scaled(self, value: Value) -> bool:
        """Whether backward alone reads it, to multiply it by something: a gradient that forward worked out early."""
        return self.share(value) is Share.SUMMAND and all(
            read.backward
            and read.reader is not None
            and [read.position] in map(list, read.reader.operator.rule.linear)
            and not self._has_rows(read.reader)
            for read in value.reads
        )

    def _is_linear(self, op: Op, shares: Sequence[Share]) -> bool:
        """In its gradients together. Kernels of derivatives are, without a rule that says so."""
        seeded = {read.position for read in op.reads if read.base in self._seeded}
        target = op.node.target
        summands = [position for position, share in enumerate(shares) if share is Share.SUMMAND]
        if not seeded.issuperset(summands):
            return len(summands) == 1 and summands in map(list, op.operator.rule.linear)
        return (
            any(seeded <= set(group) for group in op.operator.rule.linear)
            or (len(seeded) == 1 and (op.is_heavy or op.operator.is_view or "backward" in str(target)))
            or getattr(target, "overloadpacket", None) in _LINEAR_BESIDE_CONSTANTS
        )

    def _keeps_rows(self, op: Op, option: Option) -> bool:
        return all(option.outputs[value.index].split_axes for value in op.values())

    def _matching(self, op: Op) -> Option | None:
        """The split of the rows that takes each operand as the loop has it, or slices one from outside."""
        if self.rows is None or not (options := self._options_of(op)):
            return None
        rated = [(sum(map(self._effort, op.reads, option.inputs)), option) for option in options]
        effort, option = min(rated, key=lambda each: each[0])
        return option if effort < math.inf else None

    def _effort(self, read: Read, spec: ShardingSpec) -> float:
        """0 if the operand is there in that layout, or can be sliced; 1 if it must first leave the loop."""
        for view in reversed(read.views):
            if not spec.split_axes:
                break
            option = next((o for o in self._options_of(view) if o.outputs[0] == spec), None)
            if option is None:
                return math.inf
            spec = option.inputs[0]
        value = read.base
        if value in self._layouts:
            is_there = self._layouts[value] == spec
        else:
            is_there = not spec.split_axes or not self.is_inside(value) or value in self._totals
        return 0 if is_there else math.inf if value in self._bound else 1

    def _options_of(self, op: Op) -> list[Option]:
        key = (op.operator, self._factors.splits(op))
        if key not in self._options:
            self._options[key] = list(row_options(op, self._factors, self.rows).values())
        return self._options[key]

    def _check_results(self) -> None:
        for target, read in self._nodes.gradients.items():
            if target.is_parameter and self.share(read.base) is Share.ROWS:
                raise CouplingError(f"The parameter {target.name} has an entry for each row of the batch.")
        for target, read in self._nodes.updates.items():
            sees_all_rows = self.share(read.base) is Share.ROWS or read.base in self._late
            if target in self.threaded and read.base.op and sees_all_rows:
                raise self._coupled(read.base.op, f"writes all rows to the buffer {target.name}", False)

    @staticmethod
    def _coupled(op: Op, what: str, is_statistic: bool) -> CouplingError:
        way_out = ' Pass statistics="microbatch" to let it see one micro-batch at a time, which changes results.'
        hint = way_out if is_statistic else "" if op.operator.has_rule else " It has no sharding rule."
        return CouplingError(f"{_named(op)} {what}.{hint}")


def row_options(op: Op, factors: Factors, rows: Size) -> dict[Piece, Option]:
    """The ways to run a call on some of the rows at a time, however many those are."""
    splits = op.operator.usable(
        [split for split, role in factors.splits(op) if role is Role.ROWS and split.size == rows]
    )
    pieces = (Piece(*split) for split in splits)
    return {piece: option for piece in pieces if (option := op.operator.option((piece,), UNEVEN, (0,)))}


def is_weight(value: Value) -> bool:
    """A parameter, or a cheap function of some. A number, such as a penalty on all weights, is better sent."""
    return value.is_parameter or bool(value.weights and value.meta.ndim)


def loop_of(structure: GraphStructure, is_split: bool, estimates: bool) -> MicrobatchLoop:
    """Raises ``CouplingError`` where micro-batches would change the result."""
    known, key = structure.nodes.joint.analyses, (structure, is_split, is_split and estimates)
    if key not in known:
        known[key] = MicrobatchLoop(*key)
    return known[key]


def _named(op: Op) -> str:
    calls = op.node.meta.get("modules")
    return f"{op.node.target} in {calls[-1].name} ({calls[-1].kind})" if calls else str(op.node.target)
