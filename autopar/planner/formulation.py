"""The planning problem: a choice per group, per kind of parameter and per family of blocks, and what each costs.

Times are in µs per optimizer step. To propose plans to the simulator, a step is taken to last

    blocking + optimizer + sum over phases of ((1 - overlap) * traffic + max(compute, overlap * traffic))

where *traffic* is the time of parameter gathers and gradient reductions that have compute to hide behind, and
*blocking* is all other communication. In a step of one forward, the times for which the update fills the host's
link, cores and memory are more terms of that phase's maximum; otherwise they have a maximum of their own.
``peaks`` and ``host`` add the memory rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from autopar.codegen.accumulate import products_add
from autopar.codegen.lower import Target
from autopar.codegen.narrow import gathered_dtype
from autopar.codegen.widen import is_widened, maker_of
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.spec import ShardingSpec
from autopar.plan.options import Options
from autopar.planner.builder import CONSTANT, ProblemBuilder, Side
from autopar.planner.constraints import Constraints, first_use
from autopar.planner.pricing import MIB, Pricing, TransferTime
from autopar.planner.state import UpdateTimes, state_bytes, update_times
from autopar.space.chunks import Chunks
from autopar.space.groups import Port
from autopar.space.nodes import Op, Value
from autopar.space.recompute import Level
from autopar.space.space import Bucketing, Decisions, Policy
from autopar.space.tiles import TILES, positions

US = 1e6
BANDS = 4
PHASES = ("forward", "backward")
_UNEVEN = 0.1
"""The share of the host's copies and sums that a step waits for in any case, since blocks differ in traffic."""
_QUEUES = ("to_device", "cores", "memory")
BESIDE = (
    ("compute forward", "hidden forward", "stores", *(f"forward's {queue}" for queue in _QUEUES)),
    ("compute backward", "hidden backward", "gradient stores", "host sums"),
    tuple(f"update's {queue}" for queue in _QUEUES),
)
"""Each phase's times that run at once."""
ON_DEVICE = dict.fromkeys(("blocking", "optimizer", "penalty", "compute forward", "compute backward"), 1.0)
"""The weights of an objective in which all traffic hides as far as the hardware lets it."""
PENALTY_US = 1e7
"""For breaking what a strategy or pin asks of two choices together. It is no part of the predicted time."""


@dataclass
class ParameterKind:
    """Parameters that the model cannot tell apart. The solver picks how many of them get each policy."""

    parameters: list[Value]
    policies: tuple[Policy, ...]
    side: Side
    in_use: Port
    gradient: Port | None
    is_read_in_backward: bool
    stages: tuple[int, ...]

    def flags(self, name: str) -> np.ndarray:
        """A field of each policy, such as ``"keep"`` or ``"residency.keeps_copy"``."""
        return np.array(list(map(attrgetter(name), self.policies)))

    @property
    def storages(self) -> list[ShardingSpec]:
        return [policy.storage for policy in self.policies]

    def crosses_link(self, role: str) -> np.ndarray:
        return np.array([policy.crosses_link(role) for policy in self.policies])

    @property
    def meta(self) -> TensorMeta:
        return self.parameters[0].meta

    @property
    def stored(self) -> TensorMeta:
        return self.parameters[0].stored

    @property
    def gathered(self) -> TensorMeta:
        return TensorMeta(self.meta.shape, gathered_dtype(self.parameters[0]))


@dataclass
class Family:
    """Equal blocks. The solver picks how many of them get each level of recomputation, and whether all run in tiles."""

    blocks: list[int]
    levels: tuple[Level, ...]
    side: Side
    stage: int
    tilings: tuple[bool, ...]
    tile_side: Side

    @property
    def typical(self) -> int:
        return self.blocks[len(self.blocks) // 2]


def _spread(policies: list[Policy]) -> list[Policy]:
    """Each way to offload recurs at even distances, so that device, link and cores have work in every block."""
    ways = defaultdict(list)
    for policy in policies:
        ways[policy.offload and policy.residency].append(policy)
    places = [((index + 0.5) / len(own), policy) for own in ways.values() for index, policy in enumerate(own)]
    return [policy for _, policy in sorted(places, key=lambda entry: entry[0])]


class Formulation:
    """The solver's choices and their costs. In a pipeline, the times are those of all stages together."""

    def __init__(
        self,
        pricing: Pricing,
        target: Target,
        constraints: Constraints,
        options: Options,
        bucket_bytes: int,
        chunks: Chunks,
    ) -> None:
        self.chunks = chunks
        self.pricing, self.space, self.cluster, self.options = pricing, pricing.space, pricing.cluster, options
        self.target, self.constraints, self.bucket_bytes = target, constraints, bucket_bytes
        self.builder = ProblemBuilder()
        self.groups = [self.builder.new_choice(len(leader.options)) for leader in self.space.groups.leaders]
        self._sides: dict[Port, tuple[Side, list[ShardingSpec]]] = {}
        grid = self.space.grid
        self._scale = US * options.accumulation * grid.microbatches
        self._deferred_share = 1 / (grid.microbatches * grid.joined_calls(options.accumulation))
        self.families = self._find_families()
        self.kinds = self._find_kinds()
        self._add_operators()
        self._add_conversions()
        for kind in self.kinds:
            self._add_gathers(kind)
            if kind.gradient:
                self._add_reductions(kind, kind.gradient)
                self._add_update(kind)
        for family in self.families:
            self._add_recompute(family)
            self._add_offload(family)
            self._add_tiles(family)

    def side(self, port: Port) -> tuple[Side, list[ShardingSpec]]:
        """The port's distinct layouts, and the choice that picks among them."""
        if port not in self._sides:
            numbers: dict[ShardingSpec, int] = {}
            index = np.array([numbers.setdefault(spec, len(numbers)) for spec in port.specs])
            choice = (CONSTANT if port.group is None else self.groups[port.group]).choice
            self._sides[port] = Side(choice, index), list(numbers)
        return self._sides[port]

    def objective(self) -> tuple[dict[str, float], list[list[str]]]:
        """The solver's weights and maxima."""
        if not self.cluster.overlap:
            return ON_DEVICE, []
        return dict.fromkeys(("blocking", "optimizer", "penalty"), 1.0), list(map(list, BESIDE))

    def time_s(self, totals: Mapping[str, float]) -> float:
        beside = sum(max(totals.get(name, 0.0) for name in names) for names in BESIDE)
        return (totals.get("blocking", 0.0) + totals.get("optimizer", 0.0) + beside) / US

    def decisions(self, units: Sequence[np.ndarray], bucketing: Bucketing) -> Decisions:
        """The earliest blocks and parameters get the thriftiest choices, since they hold their memory longest."""
        picks = [int(np.argmax(units[side.choice])) for side in self.groups]
        policies, levels = dict[str, Policy](), [Level("")] * len(self.space.blocks)
        for kind in self.kinds:
            handed = np.repeat(kind.side.entries, np.rint(units[kind.side.choice]).astype(int))
            spread = _spread([kind.policies[index] for index in handed])
            policies.update(zip((parameter.name for parameter in kind.parameters), spread, strict=True))
        for family in self.families:
            handed = np.repeat(family.side.entries, np.rint(units[family.side.choice]).astype(int))
            for block, index in zip(family.blocks, handed[::-1], strict=True):
                levels[block] = family.levels[index]
        offloaded = frozenset(block for block, level in enumerate(levels) if level.offload)
        tiled = frozenset(b for f in self.families if f.tilings[np.argmax(units[f.tile_side.choice])] for b in f.blocks)
        return Decisions(
            picks, policies, [level.recompute for level in levels], bucketing, self.chunks, offloaded, tiled
        )

    def stored_mib(self, kind: ParameterKind) -> np.ndarray:
        """A rank's part of one master, under each policy."""
        return self.pricing.sizes_mib(kind.stored, kind.storages)

    def movable_bytes(self, family: Family) -> Iterator[tuple[Side, np.ndarray]]:
        """Each tensor that a block may send to the host, by the block's level and the tensor's layout."""
        for row, level in enumerate(family.levels):
            if level.offload:
                for value in self.space.saving(family.typical, level.recompute).movable:
                    side, specs = self.side(self.space.held(value))
                    table = np.zeros((len(family.levels), len(specs)), dtype=np.int64)
                    table[row] = [self.pricing.size_bytes(value.meta, spec) for spec in specs]
                    yield side, table

    def _find_families(self) -> list[Family]:
        members = defaultdict(list)
        for number, block in enumerate(self.space.blocks):
            stage = self.chunks.staging.stage_of(number)
            levels, tilings = self.constraints.levels(block), self.constraints.tilings(number)
            members[block.family, levels, tilings, stage].append(number)
        families, choices = [], dict[Any, tuple[Side, Side]]()
        for (family, levels, tilings, stage), blocks in members.items():
            key = (family, levels, tilings, self.band(stage), len(blocks))
            if key not in choices:
                tile_side = self.builder.new_choice(2) if tilings[1:] else CONSTANT
                choices[key] = self.builder.new_choice(len(levels), len(blocks)), tile_side
            families.append(Family(blocks, levels, choices[key][0], stage, tilings, choices[key][1]))
        return families

    def _find_kinds(self) -> list[ParameterKind]:
        space, members = self.space, defaultdict[Any, list[Value]](list)
        backward_reads = (read.base for op in space.nodes.ops if op.backward for read in op.reads)
        needed = {parameter for value in backward_reads for parameter in value.weights}
        for parameter in sorted(space.nodes.parameters, key=first_use):
            read = space.nodes.gradients.get(parameter)
            is_needed = parameter in needed or (self.options.recompute is True and bool(parameter.reads))
            policies = self.constraints.policies(parameter, is_needed)
            stages = self.chunks.holders[parameter]
            facts = (policies, space.in_use[parameter], space.held(read.base) if read else None, is_needed, stages)
            members[facts, parameter.meta, parameter.stored.dtype, self._exposure(parameter)].append(parameter)
        kinds, choices = [], dict[Any, Side]()
        for ((policies, *facts, stages), *rest), parameters in members.items():
            key = (policies, *facts, *map(self.band, stages), *rest, len(parameters))
            if key not in choices:
                choices[key] = self.builder.new_choice(len(policies), len(parameters))
            kinds.append(ParameterKind(parameters, policies, choices[key], *[*facts, stages]))
        return kinds

    def band(self, stage: int) -> int:
        """In a long pipeline, neighbouring stages share their choices, which keeps the problem small."""
        return stage * min(BANDS, self.space.grid.stages) // self.space.grid.stages

    def _exposure(self, parameter: Value) -> tuple[bool, bool, bool]:
        """Whether it is read at all, and in the first or last block, where its traffic has nothing to hide behind."""
        blocks = [self.space.blocks[read.reader.block] for read in parameter.reads if read.reader]
        ends = (self.space.blocks[0], self.space.blocks[-1])
        first, last = (end.depth is None and end in blocks for end in ends)
        return bool(parameter.reads), first, last

    def _option_times(self, op: Op) -> np.ndarray:
        """(compute, blocking) in seconds, for each option of the operator's group."""
        options = self.space.groups.member[op].options
        return np.array([self.pricing.option(op.operator, option)[:2] for option in options]).T

    def _add_operators(self) -> None:
        for member in self.space.groups.members:
            if member.op in self.space.loop.once:
                continue  # It has one option.
            compute_us, blocking_us = self._option_times(member.op) * member.count * self._scale
            self.builder.add(f"compute {PHASES[member.op.backward]}", self.groups[member.group], compute_us)
            self.builder.add("blocking", self.groups[member.group], blocking_us)

    def _add_conversions(self) -> None:
        for conversion, count in self.space.conversions.items():
            (first, sources), (second, targets) = self.side(conversion.source), self.side(conversion.target)
            converter = self.space.converter(conversion.meta)
            times_s = np.array([converter.costs(spec, targets) for spec in sources])
            self.builder.add_pair("blocking", first, second, times_s * count * self._scale)
            is_chosen = CONSTANT.choice not in (first.choice, second.choice)
            if is_chosen and conversion.is_weight and self.constraints.fixes_weights:
                changes = np.array([[source.dims != target.dims for target in targets] for source in sources])
                self.builder.add_pair("penalty", first, second, changes * PENALTY_US)

    def _add_gathers(self, kind: ParameterKind) -> None:
        is_read, is_first, is_last = self._exposure(kind.parameters[0])
        keep, stored_mib = kind.flags("keep"), self.stored_mib(kind)
        used, stored = kind.gathered.dtype, kind.stored.dtype
        side, specs = self.side(kind.in_use)
        if is_read:
            times_s = self._transfer_times(kind, specs, lambda master, spec: (master, spec, (stored, used, used)))
            cast_s = stored_mib * MIB * (1 + used.itemsize / stored.itemsize) / self.cluster.memory_bandwidth
            times_s[1] -= (cast_s * kind.flags("residency.keeps_copy") * (used != stored))[:, None]
            shares = (np.where(keep, 1 / self.space.grid.microbatches, 1), ~keep & kind.is_read_in_backward)
            loaded_mib = stored_mib * kind.crosses_link("gather") / (1 + kind.flags("residency.casts"))
            for phase, share, is_exposed in zip(PHASES, shares, (is_first, is_last), strict=True):
                self._add_traffic(phase, kind, side, times_s, is_exposed, share)
                self._add_link(f"hidden {phase}", kind, loaded_mib * share, is_exposed)
        unsuited = np.array(
            [[not self.constraints.suits(storage, spec) for spec in specs] for storage in kind.storages]
        )
        if not unsuited.all(axis=0).any():
            self.builder.add_pair("penalty", kind.side, side, unsuited * PENALTY_US)
        # Among equally fast policies, the one that stores less wins.
        self.builder.add("penalty", kind.side, stored_mib * len(kind.parameters) * 0.01)

    def _add_reductions(self, kind: ParameterKind, port: Port) -> None:
        parameter, count, microbatches = kind.parameters[0], len(kind.parameters), self.space.grid.microbatches
        (side, specs), (_, is_first, is_last) = self.side(port), self._exposure(parameter)
        defer, crosses, stored_mib = kind.flags("defer"), kind.crosses_link("reduce"), self.stored_mib(kind)
        gradient = self.space.nodes.gradients[parameter].base
        wire, stored = self.target.wire_dtype(parameter), kind.stored.dtype
        made = wire if is_widened(gradient, wire, self.target.device) else kind.meta.dtype
        times_s = self._transfer_times(
            kind, specs, lambda master, spec: (spec, master, (made, wire if spec.partial else stored, stored))
        )
        reducing = np.where(defer, self._deferred_share, 1)
        self._add_traffic("backward", kind, side, times_s, is_first, reducing)
        self._add_link("gradient stores", kind, stored_mib * crosses * reducing, is_first or is_last)
        # Each gradient but the first is added to the others: before a reduction that is put off, after any other.
        # A product that makes a gradient which stays as it is only reads their sum as well.
        is_added = maker_of(gradient) is torch.ops.aten.mm.default and made == wire == stored
        passes = 1 if is_added and products_add(self.options, microbatches) else 2 + made.itemsize / stored.itemsize
        stays = np.array([[p.storage == spec and not p.offload for spec in specs] for p in kind.policies])
        unreduced_s = passes * self.pricing.sizes_mib(kind.stored, specs) * MIB / self.cluster.memory_bandwidth
        reduced_s = (3 * stored_mib * ~crosses * MIB / self.cluster.memory_bandwidth)[:, None]
        on_host_s = 3 * stored_mib * (crosses & ~defer) * MIB / self.cluster.host_update_bandwidth
        self._add_beside("host sums", kind, count * on_host_s * (self._scale - US), is_exposed=False)
        adding_s = count * np.where(defer[:, None] | stays & (microbatches > 1), unreduced_s, reduced_s)
        self.builder.add_pair("compute backward", kind.side, side, adding_s * (self._scale - US))

    def _transfer_times(self, kind: ParameterKind, specs: list[ShardingSpec], ends: Callable[..., Any]) -> np.ndarray:
        """(traffic, copies) in seconds, for each policy and each of ``specs``.

        From a master's layout and one of those, ``ends`` gives the layouts before and after, and the dtypes.
        """

        def times(storage: ShardingSpec, spec: ShardingSpec) -> TransferTime:
            before, after, dtypes = ends(storage, spec)
            return self.pricing.transfer(kind.meta, before, after, dtypes, self.bucket_bytes)

        rows = {storage: [times(storage, spec) for spec in specs] for storage in set(kind.storages)}
        return np.array([rows[storage] for storage in kind.storages]).transpose(2, 0, 1)

    def _add_link(self, name: str, kind: ParameterKind, sizes_mib: np.ndarray, is_exposed: bool) -> None:
        times_us = sizes_mib * MIB / self.cluster.host_bandwidth * len(kind.parameters) * self._scale
        self._add_beside(name, kind, times_us, is_exposed)

    def _add_beside(self, name: str, kind: ParameterKind, times_us: np.ndarray, is_exposed: bool) -> None:
        waiting = 1 if is_exposed or not self.cluster.overlap else _UNEVEN
        self.builder.add("blocking", kind.side, times_us * waiting)
        self.builder.add(name, kind.side, times_us * (1 - waiting))

    def _add_update(self, kind: ParameterKind) -> None:
        states = (state_bytes(mib * MIB, kind.stored.dtype, True, self.options) for mib in self.stored_mib(kind))
        each = [update_times(state, policy, self.cluster) for state, policy in zip(states, kind.policies, strict=True)]
        times_us: Any = UpdateTimes(*np.array(each).T * len(kind.parameters) * US)
        self.builder.add("optimizer", kind.side, times_us.device + times_us.cores * (not self.cluster.overlap))
        beside = "forward" if self.space.grid.microbatches * self.options.accumulation == 1 else "update"
        if self.cluster.overlap and kind.flags("offload").any():
            for queue in _QUEUES:
                self.builder.add(f"{beside}'s {queue}", kind.side, getattr(times_us, queue))

    def _add_traffic(
        self, phase: str, kind: ParameterKind, side: Side, times_s: np.ndarray, is_exposed: bool, shares: np.ndarray
    ) -> None:
        """``shares`` says for each policy in which share of the micro-batches the transfer happens."""
        traffic_s, copies_s = times_s * shares[:, None] * len(kind.parameters)
        overlap = 0.0 if is_exposed else self.cluster.overlap
        self.builder.add_pair("blocking", kind.side, side, (traffic_s * (1 - overlap) + copies_s) * self._scale)
        self.builder.add_pair(f"hidden {phase}", kind.side, side, traffic_s * overlap * self._scale)

    def _add_recompute(self, family: Family) -> None:
        """Recomputing an operator repeats its kernel, and the reduction of a partial result."""
        scale = len(family.blocks) * self._scale
        tables: dict[tuple[str, int], np.ndarray] = {}
        for row, level in enumerate(family.levels):
            for op in self.space.saving(family.typical, level.recompute).recomputed:
                group = self.space.groups.member[op].group
                compute_s, blocking_s = self._option_times(op)
                for value in op.values():
                    made = self.space.made(value)
                    if made.may_be_partial and self.space.held(value) is not made:
                        converter = self.space.converter(value.meta)
                        blocking_s = blocking_s + [converter.costs(s, [s.with_partial(())])[0] for s in made.specs]
                for name, times_s in (("compute backward", compute_s), ("blocking", blocking_s)):
                    table = tables.setdefault((name, group), np.zeros((len(family.levels), len(compute_s))))
                    table[row] += times_s * scale
        for (name, group), table in tables.items():
            self.builder.add_pair(name, family.side, self.groups[group], table)

    def _add_offload(self, family: Family) -> None:
        """Stores have the link's other direction to themselves. A block prefers its first level's place."""
        overlap, count = self.cluster.overlap, len(family.blocks)
        is_other = np.array([level.offload != family.levels[0].offload for level in family.levels])
        self.builder.add("penalty", family.side, is_other * count * (PENALTY_US if family.levels[0].offload else 1))
        for side, sizes in self.movable_bytes(family):
            times_us = sizes / self.cluster.host_bandwidth * count * self._scale
            for name, share in (("stores", overlap), ("hidden backward", overlap), ("blocking", 2 * (1 - overlap))):
                self.builder.add_pair(name, family.side, side, times_us * share)

    def _add_tiles(self, family: Family) -> None:
        """Each further tile launches the kernels again, which read their weights again."""
        space, block = self.space, self.space.blocks[family.typical]
        for op in (*block.forward, *block.forward, *block.backward) if True in family.tilings else ():
            if not op.operator.is_view and positions(space.factors, op):
                member = space.groups.member[op]
                weights = [(index, value.meta) for index, value in enumerate(op.operands) if value.weights]
                sizes = [sum(self.pricing.size_bytes(m, o.inputs[i]) for i, m in weights) for o in member.options]
                times_s = [self.cluster.kernel_time(0, size, torch.float32, "memory") for size in sizes]
                table = np.outer(family.tilings, times_s) * (TILES - 1) * len(family.blocks) * self._scale
                self.builder.add_pair(
                    f"compute {PHASES[op.backward]}", family.tile_side, self.groups[member.group], table
                )
