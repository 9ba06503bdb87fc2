"""Run the operators between two attentions on one tile of the positions after the other.

Such a run is a feed-forward layer with its norm, and in backward also their recomputation. What it reads is cut into
tiles, what later instructions need is written tile by tile or added up, and all else is never whole.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

from autopar.codegen.code import Instruction, OperatorRun, Register, Segment
from autopar.codegen.lower import Target, invoke
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.convert import Cut, Step, localize
from autopar.ir.layout.sizes import product
from autopar.ir.layout.spec import ShardingSpec
from autopar.ops.kernels import tiles as kernels
from autopar.ops.kernels.library import wide
from autopar.ops.rules.algorithm import Work
from autopar.ops.rules.options import Option
from autopar.space.nodes import Op, Slot
from autopar.space.tiles import TILES, tiled_option


@dataclass
class _Run:
    """Instructions in their old order; and the same in the three parts of their new one."""

    plain: list[Instruction] = field(default_factory=list)
    before: list[Instruction] = field(default_factory=list)
    inside: list[tuple[Instruction, Option]] = field(default_factory=list)
    """The first instruction of each operator, and its option for a tile."""
    after: list[Instruction] = field(default_factory=list)
    tiled: dict[Register, ShardingSpec] = field(default_factory=dict)
    """The layout of a tile of each result that has positions."""
    late: set[Register | None] = field(default_factory=set)
    """Sums over the tiles, and what follows from them."""


def run_in_tiles(target: Target, blocks: frozenset[int], segments: Sequence[Segment]) -> None:
    """Only local calls move, so every rank keeps the order of its collectives."""
    tiler = _Tiler(target, blocks, segments)
    for segment in segments:
        segment.instructions = [each for run in tiler.runs(segment) for each in tiler.instructions(run)]
    for each in (each for segment in segments for each in segment.instructions):
        for register in filter(None, each.outputs):
            register.view_of = register.view_of and register.view_of.owner


def _invocation(instruction: Instruction) -> tuple[Op, OperatorRun]:
    assert instruction.op is not None and instruction.invocation is not None
    return instruction.op, instruction.invocation


class _Tiler:
    def __init__(self, target: Target, blocks: frozenset[int], segments: Sequence[Segment]) -> None:
        self._space, self._blocks = target.space, blocks
        self._targets = [target.for_tile(index) for index in range(TILES)]
        self._option = cache(lambda op, option: tiled_option(self._space.factors, op, option, self._space.mesh))
        self._cut = cache(self._find_cut)
        self._reads = Counter(r for segment in segments for each in segment.instructions for r in each.inputs)
        for segment in segments:
            self._reads.update([*segment.exports.values(), *(resharding.source for resharding in segment.reductions)])

    def runs(self, segment: Segment) -> Iterator[_Run]:
        run = _Run()
        for _, group in groupby(segment.instructions, key=lambda each: id(each.invocation or each)):
            parts = list(group)
            if not (run.inside and run.plain[0].block == parts[0].block and self._join(run, parts)):
                yield run
                self._join(run := _Run(), parts)
        yield run

    def _join(self, run: _Run, parts: list[Instruction]) -> bool:
        """Add one operator or conversion to the run, unless it needs all of a result that comes in tiles."""
        first, inputs = parts[0], [register for part in parts for register in part.inputs]
        is_late, is_inside = not run.late.isdisjoint(inputs), not run.tiled.keys().isdisjoint(inputs)
        if (option := self._tile_of(first, is_inside)) is not None:
            op, call = _invocation(first)
            if is_late or any(
                run.tiled.get(r, spec) != spec for r, spec in zip(call.inputs, option.inputs, strict=True)
            ):
                return False
            run.inside.append((first, option))
            for value, register in ((value, call.results[value.index]) for value in op.values()):
                if register and self._cut(value.meta, option.outputs[value.index], 0):
                    run.tiled[register] = option.outputs[value.index]
                else:
                    run.late.add(register)
        elif is_inside or (run.inside and not self._may_move(first, is_late)):
            return False
        else:
            (run.after if is_late else run.before).extend(parts)
            run.late.update(register for part in parts for register in part.outputs if is_late)
        run.plain += parts
        return True

    def _tile_of(self, instruction: Instruction, is_inside: bool) -> Option | None:
        """A view of a whole tensor stays whole. A random operator is tiled wherever it runs, so that it draws alike."""
        if (op := instruction.op) is None or instruction.option is None:
            return None
        is_wanted = is_inside if op.operator.is_view else op.block in self._blocks
        return self._option(op, instruction.option) if is_wanted else None

    @staticmethod
    def _may_move(instruction: Instruction, is_late: bool) -> bool:
        if instruction.step is not None:
            return not is_late
        return instruction.option is not None and instruction.option.algorithm is None

    def instructions(self, run: _Run) -> list[Instruction]:
        """The plain ones, unless more stays inside the run than leaves it."""
        unread = Counter({register: self._reads[register] for register in run.tiled})
        moved = {*run.before, *run.after}
        unread.subtract(register for each in run.plain if each not in moved for register in each.inputs)
        needed, views, gain = {r for r, count in unread.items() if count > 0} | run.late, list[Instruction](), 0
        for first, _ in reversed(run.inside):
            op, call = _invocation(first)
            if not op.operator.is_view:
                made = (value for value in op.values() if call.results[value.index] in run.tiled)
                gain += sum(v.meta.numel(self._space.hints) * (-1) ** (call.results[v.index] in needed) for v in made)
            elif not needed.isdisjoint(call.results):
                views.insert(0, first)
                needed = (needed - {*call.results}) | {call.inputs[0]}
        if gain <= 0 and not any("random" in _invocation(first)[0].node.meta for first, _ in run.inside):
            return run.plain
        so_far: dict[Register, Register] = {}
        looped = [each for index in range(TILES) for each in self._tile(run, index, needed, so_far)]
        return [*run.before, *looped, *views, *run.after]

    def _tile(
        self, run: _Run, index: int, needed: set[Register | None], so_far: dict[Register, Register]
    ) -> list[Instruction]:
        target, tiles = self._targets[index], dict[tuple[Register, ShardingSpec], Register]()
        cuts, work, writes = list[Instruction](), list[Instruction](), list[Instruction]()
        for first, option in run.inside:
            op, call = _invocation(first)
            operands = []
            for value, whole, spec in zip(op.operands, call.inputs, option.inputs, strict=True):
                if (whole, spec) not in tiles and (cut := self._cut(value.meta, spec, index)):
                    tile = tiles[whole, spec] = target.register(value.meta, spec)
                    tile.is_dense = False
                    tile.view_of = whole.owner if cut.outer == 1 and math.prod(whole.shape[: cut.dim]) == 1 else None
                    args = (Slot(0), tuple(cut), TILES, index)
                    cuts.append(Instruction("convert", kernels.take_tile, args, [whole], [tile], first.block))
                operands.append(tiles.get((whole, spec), whole))
            salt = None if call.salt is None else call.salt + ((index + 1) << 48)
            parts, results = invoke(target, op, option, operands, call.role, first.block, salt)
            for part in parts:
                part.option, part.tile = first.option, option
            work += parts
            for value in op.values():
                result, made, spec = call.results[value.index], results[value.index], option.outputs[value.index]
                assert result is not None and made is not None
                tiles[result, spec] = made
                if result in needed:
                    place = writes if result in run.tiled else work
                    place.append(self._collect(first, made, result, self._cut(value.meta, spec, index), index, so_far))
        return [*cuts, *work, *writes]

    def _collect(
        self, first: Instruction, tile: Register, result: Register, cut: Cut | None, index: int,
        so_far: dict[Register, Register],
    ) -> Instruction:  # fmt: skip
        """Write a tile into its result, or add it to their sum. Each hands the unfinished result to the next."""
        earlier, is_last = so_far.get(result), index == TILES - 1
        made = so_far[result] = (
            result if is_last else Register(result.shape, result.dtype if cut else wide(result.dtype))
        )
        made.view_of = earlier.owner if earlier and earlier.dtype == made.dtype else None
        own = (result.shape, tuple(cut), TILES, index) if cut else (made.dtype,)
        inputs, args = [tile, *filter(None, [earlier])], (Slot(0), earlier and Slot(1), *own)
        moved_bytes = product((*tile.shape, tile.dtype.itemsize + made.dtype.itemsize * (1 if cut else 2)))
        return Instruction(
            first.role, kernels.put_tile if cut else kernels.add_tile, args, inputs, [made], first.block,
            op=first.op, option=first.option, work=Work(moved_bytes=moved_bytes),
        )  # fmt: skip

    def _find_cut(self, meta: TensorMeta, spec: ShardingSpec, index: int) -> Cut | None:
        """Where a tile lies in the rank's tensor; ``None`` if that has no positions."""
        target = self._targets[index]
        step = Step("slice", len(target.mesh) - 1, ShardingSpec.replicated(meta.ndim), spec)
        cut = localize(step, meta.shape, target.mesh, target.coordinate).part
        return cut if isinstance(cut, Cut) else None
