"""Give every operator its options, and group the operators that one decision settles.

A group has a leader whose options are free. A light operator *follows* the layout of an operand, since converting
before it gains nothing over converting after it. Equal operators in the blocks of one family are one *member* of
their group.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from autopar.ir.layout.convert import closure
from autopar.ir.layout.spec import ShardingSpec
from autopar.ops.rules.options import Operator, Option, Split, Use
from autopar.space.blocks import Block
from autopar.space.factors import Role
from autopar.space.grid import Grid
from autopar.space.loop import MicrobatchLoop
from autopar.space.nodes import Op, Read, Value
from autopar.space.structure import GraphStructure
from autopar.space.uses import allowed_uses, only_in_time


@dataclass(eq=False)
class OptionSet:
    """The options of an operator, given the factors and partial sums that reach it."""

    operator: Operator
    roles: dict[Split, Role]
    options: list[Option]
    by_result: dict[ShardingSpec, Option] = field(default_factory=dict)

    def role(self, use: Use) -> Role | None:
        """What a use splits; of a pair, the first."""
        return self.roles[use._replace(partner=None)] if isinstance(use, Split) else None


@dataclass(eq=False)
class Member:
    op: Op
    """The first of the equal operators."""
    option_set: OptionSet
    group: int
    options: Sequence[Option]
    """For each option of the group."""
    count: int = 0


@dataclass(frozen=True, eq=False)
class Port:
    """The layout of a tensor under each option of a group. Without a group there is one layout."""

    group: int | None
    specs: tuple[ShardingSpec, ...]
    may_be_partial: bool


class ReadPath(NamedTuple):
    """How a read is served: the base's layout, and each view's option with the layout that is then sliced from it."""

    base: ShardingSpec
    views: tuple[tuple[Option, ShardingSpec], ...]


class Groups:
    def __init__(
        self,
        structure: GraphStructure,
        blocks: list[Block],
        grid: Grid,
        loop: MicrobatchLoop,
        orders: Sequence[tuple[int, ...]],
    ) -> None:
        self.leaders: list[Member] = []
        self.members: list[Member] = []
        self.member: dict[Op, Member] = {}
        self._nodes, self._factors, self._mesh, self._orders = structure.nodes, structure.factors, grid.axes, orders
        self._grid, self._loop = grid, loop
        self._option_sets: dict[tuple, OptionSet] = {}
        self._view_option_sets: dict[Op, OptionSet] = {}
        self._ports: dict[tuple, Port] = {}
        self._known_ports: dict[tuple, Port] = {}
        self._routes: dict[tuple, ReadPath] = {}
        self._first_draw: dict[int, Op] = {}
        tied: dict[tuple, Member] = {}
        seen: Counter[tuple] = Counter()
        for op in self._nodes.ops:
            block, option_set = blocks[op.block], self._option_set(op, self._linear_groups(op))
            twin = self._twin(op)
            place = (op.backward, block.relative_module(op), option_set, twin)
            seen[op.block, place] += 1
            key = (block.family, place, seen[op.block, place])
            if key not in tied:
                led = self._copy_of(twin, op, option_set) if twin else self._follower(op, option_set)
                tied[key] = led or self._leader(op, option_set)
                self.members.append(tied[key])
            self.member[op] = tied[key]
            tied[key].count += 1

    def port(self, group: int | None, specs: Sequence[ShardingSpec]) -> Port:
        """Equal ports are one object."""
        specs = tuple(specs)
        key = (None, specs[:1]) if len(set(specs)) == 1 else (group, specs)
        if key not in self._ports:
            self._ports[key] = Port(*key, any(spec.partial for spec in specs))
        return self._ports[key]

    def made(self, value: Value) -> Port:
        """The layout in which an operator's result comes out."""
        assert value.op is not None
        member = self.member[value.op]
        key = (member, value.index)
        if key not in self._known_ports:
            self._known_ports[key] = self.port(member.group, [o.outputs[value.index] for o in member.options])
        return self._known_ports[key]

    def wanted(self, read: Read) -> Port:
        """The layout of its base that an operator's read needs."""
        assert read.reader is not None
        if read.reader in self._loop.once:
            return self.leaving(read.base)
        member = self.member[read.reader]
        key = (member, read.position, self._chain(read))
        if key not in self._known_ports:
            specs = [self.route(read, option.inputs[read.position]).base for option in member.options]
            self._known_ports[key] = self.port(member.group, specs)
        return self._known_ports[key]

    def leaving(self, value: Value) -> Port:
        """The layout in which a micro-batch hands a value to what runs once."""
        spec = self.made(value).specs[0] if value.op else ShardingSpec.replicated(value.meta.ndim)
        return self.port(None, [only_in_time(spec, self._mesh, self._grid.time_axis)])

    def held(self, value: Value) -> Port:
        """The layout in which a result is kept for later readers: a partial sum is reduced once, for its first."""
        made, first = self.made(value), value.reads[0]
        reduced = made.may_be_partial and first.reader in self.member and first.backward == value.backward
        return self.wanted(first) if reduced else made

    def route(self, read: Read, spec: ShardingSpec) -> ReadPath:
        """Pull the layout that a reader needs back through the views. What a view cannot carry is sliced after it."""
        chain = self._chain(read)
        if (chain, spec) not in self._routes:
            steps, needed = [], spec
            for option_set in reversed(chain):
                option = next(option_set.by_result[s] for s in closure(needed, self._mesh) if s in option_set.by_result)
                steps.append((option, needed))
                needed = option.inputs[0]
            self._routes[chain, spec] = ReadPath(needed, tuple(reversed(steps)))
        return self._routes[chain, spec]

    def _chain(self, read: Read) -> tuple[OptionSet, ...]:
        for view in read.views:
            if view not in self._view_option_sets:
                linear = tuple(range(len(view.operator.rule.linear)))
                self._view_option_sets[view] = self._option_set(view, linear, is_folded=True)
        return tuple(self._view_option_sets[view] for view in read.views)

    def _option_set(self, op: Op, linear: tuple[int, ...], is_folded: bool = False) -> OptionSet:
        splits = self._factors.splits(op)
        in_time = (is_folded and self._grid.microbatches > 1, op in self._loop.once, self._loop.pieces.get(op))
        key = (op.operator, id(splits), linear, in_time)
        if key not in self._option_sets:
            roles = dict(reversed(splits))
            allows = partial(allowed_uses, self._grid, self._loop, op, roles, is_folded)
            options = op.operator.options(self._mesh, [split for split, _ in splits], linear, self._orders, allows)
            option_set = self._option_sets[key] = OptionSet(op.operator, roles, options)
            if op.operator.rule.view:
                option_set.by_result = {option.outputs[0]: option for option in reversed(options)}
        return self._option_sets[key]

    def _linear_groups(self, op: Op) -> tuple[int, ...]:
        """Partial sums pass an operator only where that can save a reduction; elsewhere they would only add options."""
        summed = [read.base.op is not None and self.made(read.base).may_be_partial for read in op.reads]
        if not any(summed) or not op.operator.rule.linear or op.is_heavy:
            return ()
        groups = [(i, group) for i, group in enumerate(op.operator.rule.linear) if any(summed[k] for k in group)]
        if op.operator.rule.view == "same" or (op.backward and not any(map(self._factors.has_rows, op.operands))):
            return tuple(i for i, _ in groups)
        hints = self._nodes.joint.hints
        sizes = [read.base.meta.numel(hints) for read in op.reads]
        passes = [
            is_partial and sum(other.backward == read.backward for other in read.base.reads) == 1
            for read, is_partial in zip(op.reads, summed, strict=True)
        ]
        return tuple(
            i
            for i, group in groups
            if any(passes[k] for k in group)
            and all(size == 1 or (k in group and (passes[k] or size < max(sizes))) for k, size in enumerate(sizes))
        )

    def _leader(self, op: Op, option_set: OptionSet) -> Member:
        self.leaders.append(Member(op, option_set, len(self.leaders), option_set.options))
        return self.leaders[-1]

    def _follower(self, op: Op, option_set: OptionSet) -> Member | None:
        is_view = op.operator.rule.view == "same"
        passes_partial = any(isinstance(use, int) for option in option_set.options for use in option.uses)
        if op.is_heavy or (passes_partial and not is_view) or op in self._loop.once:
            return None
        letters = {split.letter for split in option_set.roles}
        hints = self._nodes.joint.hints
        for read in op.reads:
            base = read.base
            if base.op is None or base.op.block != op.block or self._loop.is_carried(read):
                continue
            has_all = letters <= op.operator.operand_letters(read.position)
            if not has_all or base.meta.numel(hints) != read.value.meta.numel(hints):
                continue
            port = self.held(base)
            if port.group is None or (port.may_be_partial and not is_view):
                continue
            if found := self._match(read, port, option_set):
                return Member(op, option_set, port.group, found)
        return None

    def _match(self, read: Read, port: Port, option_set: OptionSet) -> list[Option] | None:
        """For each layout of the operand, the option that gathers least; ``None`` if that would lose a useful split."""
        by_operand: dict[ShardingSpec, Option] = {}
        for option in sorted(option_set.options, key=lambda option: sum(use is not None for use in option.uses)):
            by_operand.setdefault(self.route(read, option.inputs[read.position]).base, option)
        found = [next(by_operand[s] for s in closure(spec, self._mesh) if s in by_operand) for spec in port.specs]
        reached = {use for option in found for use in option.uses}
        useful = {use for option in option_set.options for use in option.uses if isinstance(use, Split)}
        lost = set(map(option_set.role, useful - reached))
        return found if lost <= {Role.WEIGHT, Role.STREAM, Role.ACROSS} else None

    def _twin(self, op: Op) -> Member | None:
        """The operator that made a memo which this one reads, or that draws the same random numbers."""
        for value in op.operands:
            if value.op is not None and value.is_memo:
                return self.member[value.op]
        if not op.is_random:
            return None
        first = self._first_draw.setdefault(op.node.meta["random"], op)
        return self.member.get(first)

    def _copy_of(self, twin: Member, op: Op, option_set: OptionSet) -> Member:
        """Twins split the same factors of the same letters."""
        named = {algorithm.name: algorithm for algorithm in op.operator.algorithms}
        options = [
            op.operator.option(option.uses, self._mesh, option.order, option.algorithm and named[option.algorithm.name])
            for option in twin.options
        ]
        assert all(options), f"{op.node.target} cannot be split as {twin.op.node.target} is"
        return Member(op, OptionSet(op.operator, twin.option_set.roles, option_set.options), twin.group, options)  # type: ignore[arg-type]
