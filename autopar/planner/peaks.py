"""Memory rows: what is alive, in MiB, at the moments where a step is likely to peak.

While block ``k`` runs its backward, a rank holds the masters and optimizer state, what blocks up to ``k`` saved, the
gradients of blocks from ``k`` on, the parameters and gradients in flight, and the block's own temporaries. The rows
only estimate the last two; the search corrects each row by what the simulator finds.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from autopar.ir.layout.sizes import evaluate, product
from autopar.ir.schedules import in_flight, schedule
from autopar.planner.builder import Side
from autopar.planner.formulation import Family, Formulation, ParameterClass
from autopar.planner.pricing import MIB
from autopar.planner.simulator.memory import Memory
from autopar.planner.state import state_bytes
from autopar.space.nodes import Op, Value
from autopar.space.recompute import LEVELS, elements
from autopar.space.space import Space
from autopar.space.tiles import TILES, stays_in_tiles

MAX_ROWS = 8
COPIES = "copies"
"""The resource that sums what conversions add to the tensors that they start from."""
OPTIMIZER = -1
"""Stands for a block's number at the optimizer step."""
Temporaries = dict[int, tuple[int, list[Value]]]


def row_name(block: int) -> str:
    return f"memory {block}"


def add_memory_rows(model: Formulation) -> list[int]:
    """Add a row for each of the blocks returned."""
    temporaries = _temporaries(model.space)
    _add_copies(model)
    if model.space.grid.is_scheduled:
        return _add_stage_rows(model, temporaries)
    ends = {block for family in model.families for block in (family.blocks[0], family.blocks[-1])}
    largest = sorted(ends, key=lambda block: -temporaries[block][0])[: MAX_ROWS - 3]
    blocks = sorted({0, len(model.space.blocks) - 1, *largest})
    for block in blocks:
        _add_running(model, block, temporaries, row_name(block))
    for family in model.families:
        _add_saved(model, family, {row: sum(member < row for member in family.blocks) for row in blocks})
    for kind in model.kinds:
        _add_parameter(model, kind, [*blocks, OPTIMIZER])
    return [*blocks, OPTIMIZER]


def simulated_rows(model: Formulation, rows: Sequence[int], memory: Memory) -> dict[int, int]:
    """The most bytes that each row stands for. Blocks between two rows count for the fuller."""
    if model.space.grid.is_scheduled:
        levels = (level for own in memory.stages for level in (max(own.by_block.values(), default=0), own.update_bytes))
        return dict(zip(rows, levels, strict=True))
    simulated = Counter({OPTIMIZER: memory.update_bytes})
    for (_, block), level in memory.by_block.items():
        simulated[block] = max(simulated[block], level)
    peaks = {row: simulated[row] for row in rows}
    for low, high in pairwise(rows[:-1]):
        fuller = max((low, high), key=simulated.__getitem__)
        peaks[fuller] = max(peaks[fuller], *(simulated[block] for block in range(low + 1, high)), 0)
    return peaks


def stage_rows(stage: int) -> tuple[int, int]:
    """Under a schedule, a stage has a row for its fullest moment in the loop, and one for the optimizer step."""
    return 2 * stage, 2 * stage + 1


def microbatches_held(model: Formulation) -> list[float]:
    """For each stage, how many micro-batches' worth of activations it holds at most."""
    staging, chunks = model.chunks.staging, model.chunks.count
    actions = schedule(staging.schedule, staging.stages, chunks, model.space.grid.microbatches)
    return [in_flight(own) * staging.stages / chunks for own in actions]


def _add_stage_rows(model: Formulation, temporaries: Temporaries) -> list[int]:
    for stage, held in enumerate(microbatches_held(model)):
        families, row = [family for family in model.families if family.stage == stage], stage_rows(stage)[0]
        if families:
            block = max((family.blocks[-1] for family in families), key=lambda block: temporaries[block][0])
            _add_running(model, block, temporaries, row_name(row))
        for family in families:
            _add_saved(model, family, {row: held * len(family.blocks) - (block in family.blocks)})
    for kind in model.kinds:
        _add_staged_parameter(model, kind)
    return list(range(2 * model.space.grid.stages))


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
    memos = {value: value.op for value in values if value.op and value.op.operator.rule.memo == value.index}
    for (meta, port), count in Counter((v.meta, space.held(v)) for v in values if v not in memos).items():
        side, specs = model.side(port)
        yield port, side, model.pricing.sizes_mib(meta, specs) * count
    for value, op in memos.items():
        member, sizes = space.groups.member[op], []
        for option in member.options:
            expansion = model.target.expansion(op, option)
            made: Any = expansion.results[value.index]
            kept: Any = [meta for part in expansion.parts for meta in part.results][made.number]
            sizes.append(evaluate(product(kept.shape), space.hints) * kept.dtype.itemsize)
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
                    alive[value] = elements(value.meta, space.hints) * value.meta.dtype.itemsize
                    total += alive[value]
                    dying[readers[-1]].append(value)
            if total > peaks[op.block][0]:
                peaks[op.block] = (total, list(alive))
        total -= sum(alive.pop(value) for value in dying.pop(op, ()))
    return peaks


def _add_saved(model: Formulation, family: Family, counts: Mapping[int, float]) -> None:
    """``counts`` says for each row how many blocks' worth is saved."""
    tables: dict[object, tuple[Side, np.ndarray]] = {}
    for row, level in enumerate(family.levels):
        # What many blocks read, such as a mask, is held once and whatever they do.
        saving = model.space.saving(family.typical, level.recompute)
        own = [value for value in saving.saved if value.op and value.op.block >= family.typical - 1]
        own = [value for value in own if not (level.offload and value in saving.movable)]
        for key, side, sizes_mib in _tally(model, own):
            tables.setdefault(key, (side, np.zeros((len(family.levels), len(sizes_mib)))))[1][row] += sizes_mib
    for row, count in counts.items():
        for side, table in tables.values():
            model.builder.add_pair(row_name(row), family.side, side, table * count)
        for side, sizes in model.movable_bytes(family):  # One block's are on their way back.
            model.builder.add_pair(row_name(row), family.side, side, sizes / MIB * min(count, 1))


class _Sizes:
    """One parameter's MiB under each policy; beside a side, for each of its layouts too."""

    def __init__(self, model: Formulation, kind: ParameterClass) -> None:
        pricing, (self.keep, defer, offload) = model.pricing, kind.flags()
        storages = [policy.storage for policy in kind.policies]
        stored = pricing.sizes_mib(kind.stored, storages) * ~offload
        state = state_bytes(stored, kind.stored.dtype, bool(kind.gradient), model.options)
        copies, gradients = np.array([(p.residency.keeps_copy, p.residency.keeps_gradient) for p in kind.policies]).T
        self.lasting = state.master + state.optimizer + copies * pricing.sizes_mib(kind.gathered, storages)
        self.reduced = state.gradient + gradients * pricing.sizes_mib(kind.stored, storages) * bool(kind.gradient)
        self.use_side, in_use = model.side(kind.in_use)
        is_master = np.array([[storage == spec for spec in in_use] for storage in storages])
        is_master &= (copies | ~offload & (kind.stored == kind.gathered))[:, None]
        self.gathered = ~is_master * pricing.sizes_mib(kind.gathered, in_use) * bool(kind.parameters[0].reads)
        if kind.gradient:
            self.gradient_side, specs = model.side(kind.gradient)
            self.unreduced = pricing.sizes_mib(kind.stored, specs)
            repeats = model.options.accumulation * model.space.grid.microbatches > 1
            is_apart = np.array([bool(spec.partial) for spec in specs]) | (offload & repeats)[:, None]
            deferred = defer[:, None] & is_apart
            self.deferred = np.maximum(self.unreduced - stored[:, None], 0) * deferred


def _add_parameter(model: Formulation, kind: ParameterClass, rows: list[int]) -> None:
    builder, mib, count = model.builder, _Sizes(model, kind), len(kind.parameters)
    homes = np.array([next((r.reader.block for r in p.reads if r.reader), 0) for p in kind.parameters])
    for block in rows:
        name = row_name(block)
        reduced = count if block == OPTIMIZER or model.options.accumulation > 1 else (homes > block).sum()
        builder.add(name, kind.side, mib.lasting * count + mib.reduced * reduced)
        if block == OPTIMIZER:
            continue
        moving = ((homes == block) | (homes == block - 1) & kind.is_read_in_backward).sum()
        held = np.where(mib.keep & kind.is_read_in_backward, (homes <= block).sum(), moving)
        builder.add_pair(name, kind.side, mib.use_side, mib.gathered * held[:, None])
        if kind.gradient:
            builder.add(name, mib.gradient_side, mib.unreduced * (homes == block).sum())
            builder.add_pair(name, kind.side, mib.gradient_side, mib.deferred * (count - (homes == block).sum()))


def _add_staged_parameter(model: Formulation, kind: ParameterClass) -> None:
    builder, mib, count = model.builder, _Sizes(model, kind), len(kind.parameters)
    blocks = len({next((r.reader.block for r in p.reads if r.reader), 0) for p in kind.parameters})
    in_one_block = count / blocks
    for stage in kind.stages:
        loop, step = map(row_name, stage_rows(stage))
        builder.add(step, kind.side, (mib.lasting + mib.reduced) * count)
        builder.add(loop, kind.side, (mib.lasting + mib.reduced * min(model.options.accumulation, 2)) * count)
        held = np.where(mib.keep, count, in_one_block * min(blocks, 2))
        builder.add_pair(loop, kind.side, mib.use_side, mib.gathered * held[:, None])
        if kind.gradient:
            builder.add(loop, mib.gradient_side, mib.unreduced * in_one_block)
            builder.add_pair(
                loop, kind.side, mib.gradient_side, mib.deferred * count * (model.space.grid.microbatches > 1)
            )
