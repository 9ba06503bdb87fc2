"""Memory rows: what is alive, in MiB, at the moments where a step is likely to peak.

While block ``k`` runs its backward, a rank holds the masters and optimizer state, what blocks up to ``k`` saved, the
gradients of blocks from ``k`` on, the parameters and gradients in flight, and the block's own temporaries. The rows
only estimate the last two; the search corrects each row by what the simulator finds.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from autopar.ir.schedules import in_flight, schedule
from autopar.planner.builder import Side
from autopar.planner.formulation import Family, Formulation, ParameterKind
from autopar.planner.pricing import MIB
from autopar.planner.simulator.memory import Memory
from autopar.planner.state import state_bytes
from autopar.space.nodes import Op, Value
from autopar.space.recompute import LEVELS
from autopar.space.space import Space
from autopar.space.tiles import TILES, stays_in_tiles

MAX_ROWS = 8
COPIES = "copies"
"""The resource that sums what conversions add to the tensors that they start from."""
Temporaries = dict[int, tuple[int, list[Value]]]


class BlockRows:
    """Of a call that runs once through its blocks: a row for the backward of some, and one for the optimizer step."""

    def __init__(self, model: Formulation, temporaries: Temporaries) -> None:
        ends = {block for family in model.families for block in (family.blocks[0], family.blocks[-1])}
        largest = sorted(ends, key=lambda block: -temporaries[block][0])[: MAX_ROWS - 3]
        self._rows = {block: f"block {block}" for block in sorted({0, len(model.space.blocks) - 1, *largest})}
        self.names = [*self._rows.values(), "update"]
        self.rivals = [[row] for row in self.names]
        """Sets of rows that the same choices decide."""
        for block, row in self._rows.items():
            _add_running(model, block, temporaries, row)
        for family in model.families:
            _add_saved(model, family, {row: sum(n < block for n in family.blocks) for block, row in self._rows.items()})
        for kind in model.kinds:
            sizes, count, homes = _ParameterSizes(model, kind), len(kind.parameters), _homes(kind)
            for block, row in self._rows.items():
                own = (homes == block).sum()
                moving = own + kind.is_read_in_backward * (homes == block - 1).sum()
                kept = (homes <= block).sum() if kind.is_read_in_backward else moving
                sizes.add_state(row, count if model.options.accumulation > 1 else (homes > block).sum())
                sizes.add_passing(row, kept, moving, own, deferred=count - own)
            sizes.add_state("update", count)

    def simulated(self, memory: Memory) -> dict[str, int]:
        """The most bytes that each row stands for. Blocks between two rows count for the fuller."""
        levels = Counter[int]()
        for (_, block), level in memory.by_block.items():
            levels[block] = max(levels[block], level)
        peaks = {row: levels[block] for block, row in self._rows.items()}
        for low, high in pairwise(self._rows):
            fuller = self._rows[max((low, high), key=levels.__getitem__)]
            peaks[fuller] = max(peaks[fuller], *(levels[block] for block in range(low + 1, high)), 0)
        return peaks | {"update": memory.update_bytes}


class StageRows:
    """Of a schedule: a stage has a row for its fullest moment in the loop, and one for the optimizer step."""

    def __init__(self, model: Formulation, temporaries: Temporaries) -> None:
        grid = model.space.grid
        rows = [(f"loop {stage}", f"update {stage}") for stage in range(grid.stages)]
        self.names = [row for own in rows for row in own]
        bands = ([rows[stage] for stage in band] for _, band in groupby(range(grid.stages), model.band))
        self.rivals = [list(moment) for band in bands for moment in zip(*band, strict=True)]
        for stage, held in enumerate(microbatches_held(model)):
            families, (loop, _) = [family for family in model.families if family.stage == stage], rows[stage]
            if families:
                block = max((family.blocks[-1] for family in families), key=lambda block: temporaries[block][0])
                _add_running(model, block, temporaries, loop)
            for family in families:
                _add_saved(model, family, {loop: held * len(family.blocks) - (block in family.blocks)})
        for kind in model.kinds:
            sizes, count, blocks = _ParameterSizes(model, kind), len(kind.parameters), len(set(_homes(kind)))
            own = count / blocks
            for loop, update in (rows[stage] for stage in kind.stages):
                sizes.add_state(update, count)
                sizes.add_state(loop, count * min(model.options.accumulation, 2))
                sizes.add_passing(loop, count, own * min(blocks, 2), own, deferred=count * (grid.microbatches > 1))

    def simulated(self, memory: Memory) -> dict[str, int]:
        levels = (level for own in memory.stages for level in (max(own.by_block.values(), default=0), own.update_bytes))
        return dict(zip(self.names, levels, strict=True))


def add_memory_rows(model: Formulation) -> BlockRows | StageRows:
    _add_copies(model)
    return (StageRows if model.space.grid.is_scheduled else BlockRows)(model, _temporaries(model.space))


def microbatches_held(model: Formulation) -> list[float]:
    """For each stage, how many micro-batches' worth of activations it holds at most."""
    staging, chunks = model.chunks.staging, model.chunks.count
    actions = schedule(staging.schedule, staging.stages, chunks, model.space.grid.microbatches)
    return [in_flight(own) * staging.stages / chunks for own in actions]


def _add_running(model: Formulation, block: int, temporaries: Temporaries, name: str) -> None:
    values = {*temporaries[block][1], *model.space.saving(block, "none").saved}
    for _, side, sizes_mib in _tally(model, sorted(values, key=lambda value: value.node.name)):
        model.builder.add(name, side, sizes_mib)
    _spare_by_tiles(model, next(family for family in model.families if block in family.blocks), values, name)
    own = model.space.blocks[block]
    members = dict.fromkeys(model.space.groups.member[op] for op in own.backward or own.forward if op.is_heavy)
    scratch = {m: [model.pricing.option(m.op.operator, o).scratch_bytes / MIB for o in m.options] for m in members}
    if scratch:
        greediest = max(scratch, key=lambda member: max(scratch[member]))
        model.builder.add(name, model.groups[greediest.group], scratch[greediest])


def _spare_by_tiles(model: Formulation, family: Family, running: set[Value], name: str) -> None:
    """A single block that saves its layers' results takes the gain back, since it holds them whole."""
    inner = [value for value in running if True in family.tilings and stays_in_tiles(model.space.factors, value)]
    saves_much = [level.recompute in LEVELS[:-1] for level in family.levels]
    for _, side, sizes_mib in _tally(model, sorted(inner, key=lambda value: value.node.name)):
        spared = np.outer(family.tilings, sizes_mib) * (1 - 1 / TILES)
        model.builder.add_pair(name, family.tile_side, side, -spared)
        if model.space.blocks[family.typical].backward:
            lost = np.outer(saves_much, spared.max(1)) * len(family.blocks)
            model.builder.add_pair(name, family.side, family.tile_side, lost)


def _add_copies(model: Formulation) -> None:
    for conversion in model.space.conversions:
        (first, sources), (second, targets) = model.side(conversion.source), model.side(conversion.target)
        differs = np.array([[source != target for target in targets] for source in sources])
        model.builder.add_pair(COPIES, first, second, differs * model.pricing.sizes_mib(conversion.meta, targets))


def _tally(model: Formulation, values: list[Value]) -> Iterator[tuple[object, Side, np.ndarray]]:
    """What the values take under each entry of a side, with a key that is equal for equal sides."""
    space = model.space
    memos = {value: value.op for value in values if value.op and value.is_memo}
    for (meta, port), count in Counter((v.meta, space.held(v)) for v in values if v not in memos).items():
        side, specs = model.side(port)
        yield port, side, model.pricing.sizes_mib(meta, specs) * count
    for value, op in memos.items():
        member, sizes = space.groups.member[op], []
        for option in member.options:
            expansion = model.target.expansion(op, option)
            made: Any = expansion.results[value.index]
            kept: Any = [meta for part in expansion.parts for meta in part.results][made.number]
            sizes.append(kept.nbytes(space.hints))
        yield member.group, model.groups[member.group], np.array(sizes) / MIB


def _temporaries(space: Space) -> Temporaries:
    """For each block, the most that is alive in it apart from parameters, gradients and what forward saves."""
    gradients = {read.base for read in space.nodes.gradients.values()}
    has_backward = bool(space.nodes.gradients)
    dying: dict[Op, list[Value]] = defaultdict(list)
    alive: dict[Value, int] = {}
    peaks: Temporaries = defaultdict(lambda: (0, []))
    total = 0
    for op in space.nodes.ops:
        if op.backward == has_backward and not op.operator.is_view:
            for value in op.values():
                readers = [read.reader for read in value.reads if read.reader]
                if readers and value not in gradients and not value.weights:
                    alive[value] = value.meta.nbytes(space.hints)
                    total += alive[value]
                    dying[readers[-1]].append(value)
            if total > peaks[op.block][0]:
                peaks[op.block] = (total, list(alive))
        total -= sum(alive.pop(value) for value in dying.pop(op, ()))
    return peaks


def _add_saved(model: Formulation, family: Family, counts: Mapping[str, float]) -> None:
    """``counts`` says for each row how many blocks' worth is saved."""
    tables: dict[object, tuple[Side, np.ndarray]] = {}
    for row, level in enumerate(family.levels):
        # What many blocks read, such as a mask, is held once and whatever they do.
        saving = model.space.saving(family.typical, level.recompute)
        own = [value for value in saving.saved if value.op and value.op.block >= family.typical - 1]
        own = [value for value in own if not (level.offload and value in saving.movable)]
        for key, side, sizes_mib in _tally(model, own):
            tables.setdefault(key, (side, np.zeros((len(family.levels), len(sizes_mib)))))[1][row] += sizes_mib
    for name, count in counts.items():
        for side, table in tables.values():
            model.builder.add_pair(name, family.side, side, table * count)
        for side, sizes in model.movable_bytes(family):  # One block's are on their way back.
            model.builder.add_pair(name, family.side, side, sizes / MIB * min(count, 1))


def _homes(kind: ParameterKind) -> np.ndarray:
    """The block that first reads each parameter."""
    return np.array([next((read.reader.block for read in p.reads if read.reader), 0) for p in kind.parameters])


class _ParameterSizes:
    """One parameter's MiB under each policy and layout. The arguments of its methods count parameters."""

    def __init__(self, model: Formulation, kind: ParameterKind) -> None:
        self._builder, self._kind, pricing = model.builder, kind, model.pricing
        offload, copies = kind.flags("offload"), kind.flags("residency.keeps_copy")
        stored = model.stored_mib(kind)
        state = state_bytes(stored * ~offload, kind.stored.dtype, bool(kind.gradient), model.options)
        self._lasting = state.master + state.optimizer + copies * pricing.sizes_mib(kind.gathered, kind.storages)
        self._reduced = state.gradient + kind.flags("residency.keeps_gradient") * stored * bool(kind.gradient)
        self._use_side, in_use = model.side(kind.in_use)
        is_master = np.array([[storage == spec for spec in in_use] for storage in kind.storages])
        is_master &= (copies | ~offload & (kind.stored == kind.gathered))[:, None]
        self._gathered = ~is_master * pricing.sizes_mib(kind.gathered, in_use) * bool(kind.parameters[0].reads)
        if kind.gradient:
            self._gradient_side, specs = model.side(kind.gradient)
            self._unreduced = pricing.sizes_mib(kind.stored, specs)
            repeats = model.options.accumulation * model.space.grid.microbatches > 1
            is_apart = np.array([bool(spec.partial) for spec in specs]) | (offload & repeats)[:, None]
            waits = kind.flags("defer")[:, None] & is_apart
            self._deferred = np.maximum(self._unreduced - state.master[:, None], 0) * waits

    def add_state(self, row: str, reduced: float) -> None:
        """All masters with their optimizer state, and so many finished gradients."""
        self._builder.add(row, self._kind.side, self._lasting * len(self._kind.parameters) + self._reduced * reduced)

    def add_passing(self, row: str, kept: float, moving: float, unreduced: float, deferred: float) -> None:
        """The gathered copies, under a policy that keeps them or not, and the gradients before their reduction."""
        held = np.where(self._kind.flags("keep"), kept, moving)
        self._builder.add_pair(row, self._kind.side, self._use_side, self._gathered * held[:, None])
        if self._kind.gradient:
            self._builder.add(row, self._gradient_side, self._unreduced * unreduced)
            self._builder.add_pair(row, self._kind.side, self._gradient_side, self._deferred * deferred)
