"""Place parameter gathers and gradient reductions among the instructions, in buckets.

A segment is cut into stretches. With prefetching, a stretch is one or more whole blocks, and runs as: wait for its own
gathers, start those of the next, compute, wait for the previous reductions, start its own. Without, a stretch holds
about one bucket of traffic, and every transfer is waited for at once.

NCCL starts a rank's kernels in the order of their launches, so a collective that the device waits for would queue
behind all of a side stream's buckets but the last. Beside such collectives, all that takes one path is one launch.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from autopar.codegen.code import Code, Instruction, Register, Resharding, Segment
from autopar.codegen.lower import Target
from autopar.codegen.overlap import travels_beside
from autopar.codegen.verify import collectives
from autopar.ir.program import gradient_key
from autopar.job.comm.transfer import Transfer
from autopar.ops.rules.algorithm import RuntimeArg
from autopar.space.nodes import Slot
from autopar.space.space import Bucketing


@dataclass
class _Stretch:
    instructions: list[Instruction] = field(default_factory=list)
    gathers: list[Resharding] = field(default_factory=list)
    reductions: list[Resharding] = field(default_factory=list)
    traffic_bytes: int = 0


def place_transfers(target: Target, segments: Sequence[Segment], settings: Bucketing) -> Code:
    """Where one backward makes a call's gradients, it is cut wherever some are finished, so that they leave at once."""
    placed = []
    for segment in segments:
        parts = _Placer(target, settings).parts(segment)
        if segment.kind == "backward" and not target.space.grid.is_scheduled:
            parts[-1].exports.update(segment.exports)
            parts[-1].gradients += segment.gradients
            placed += _merge_idle(parts)
        else:
            instructions = [each for part in parts for each in part.instructions]
            placed.append(Segment(segment.kind, instructions, segment.exports))
    return Code(placed)


def _merge_idle(parts: list[Segment]) -> list[Segment]:
    """A segment ends only where gradients are handed over."""
    merged, carried = [], []
    for part in parts:
        carried += part.instructions
        if part.gradients:
            merged.append(replace(part, instructions=carried))
            carried = []
    merged[-1].instructions += carried
    return merged


def early_gathers(target: Target, forward: Segment) -> list[Instruction]:
    """Those that a stage starts with the call, so that its first micro-batch need not wait for them."""
    starts = (each for each in forward.instructions if each.role == "gather" and target.space.grid.is_staged)
    return [
        each for each in starts if each.args[0] is RuntimeArg.KEPT and all(register.key for register in each.inputs)
    ]


def _prepared(starts: list[Instruction]) -> list[Instruction]:
    return [each for start in starts for each in (*(i for s in start.reshardings for i in s.prepare), start)]


class _Placer:
    def __init__(self, target: Target, settings: Bucketing) -> None:
        self._target, self._settings = target, settings

    def parts(self, segment: Segment) -> list[Segment]:
        stretches = self._cut(segment)
        lag = int(self._settings.prefetch)
        has_queue = self._settings.prefetch and travels_beside(self._target.device)
        blocks = [has_queue and any(any(collectives(i)) for i in each.instructions) for each in stretches]
        gathers = [self._transfers("gather", s.gathers, s, any(blocks[n - 1 : n])) for n, s in enumerate(stretches)]
        parts: list[Segment] = []
        reducing: list[Instruction] = []
        for number, stretch in enumerate(stretches):
            part = Segment(segment.kind, [] if lag and number else _prepared(gathers[number]))
            part.instructions += map(self._wait, gathers[number])
            part.instructions += _prepared(gathers[number + 1]) if lag and number + 1 < len(stretches) else []
            part.instructions += stretch.instructions
            self._finish(reducing, part)
            reducing = self._transfers("reduce", stretch.reductions, stretch, any(blocks[number + 1 : number + 2]))
            part.instructions += reducing
            if not lag or stretch is stretches[-1]:
                self._finish(reducing, part)
                reducing = []
            parts.append(part)
        return parts

    def _cut(self, segment: Segment) -> list[_Stretch]:
        gathers = {resharding.result: resharding for resharding in segment.gathers}
        reductions = defaultdict(list)
        for resharding in segment.reductions:
            reductions[resharding.source].append(resharding)
        stretches, block, limit = [_Stretch()], None, self._settings.bucket_bytes
        for instruction in segment.instructions:
            needed = [gathers.pop(register) for register in instruction.inputs if register in gathers]
            made = [s for register in filter(None, instruction.outputs) for s in reductions.pop(register, ())]
            incoming, filled = sum(map(self._size_bytes, needed)), stretches[-1].traffic_bytes
            if self._settings.prefetch:
                is_full = instruction.block != block and filled >= limit
            else:
                is_full = filled + incoming > limit and bool(needed or stretches[-1].reductions)
            if is_full and filled:
                stretches.append(_Stretch())
            stretch, block = stretches[-1], instruction.block
            stretch.instructions.append(instruction)
            stretch.gathers += needed
            stretch.reductions += made
            stretch.traffic_bytes += incoming + sum(map(self._size_bytes, made))
        stretches[-1].gathers += gathers.values()
        stretches[-1].reductions += [resharding for left in reductions.values() for resharding in left]
        return stretches

    def _size_bytes(self, resharding: Resharding) -> int:
        """The size on the first rank, so that every rank forms the same buckets."""
        converter = self._target.space.converter(resharding.parameter.meta)
        size = max(
            map(converter.step_bytes, resharding.steps), default=converter.local_bytes(resharding.policy.storage)
        )
        return size * resharding.wire_dtype.itemsize // resharding.parameter.meta.dtype.itemsize

    def _transfers(
        self,
        role: Literal["gather", "reduce"],
        reshardings: Sequence[Resharding],
        stretch: _Stretch,
        is_in_the_way: bool,
    ) -> list[Instruction]:
        """They are ``is_in_the_way`` if blocking collectives are launched while they run."""
        buckets: list[list[Resharding]] = []
        filling: dict[tuple, tuple[list[Resharding], int]] = {}
        for resharding in reshardings:
            key = (
                tuple(step[:2] for step in resharding.steps),
                (resharding.source.dtype, resharding.wire_dtype, resharding.result.dtype),
                (resharding.policy.offload, resharding.policy.crosses_link(role)),
                resharding.policy.defer if role == "reduce" else self._is_kept(resharding),
            )
            size_bytes = self._size_bytes(resharding) if resharding.steps else 0
            limit = math.inf if is_in_the_way and not resharding.policy.offload else self._settings.bucket_bytes
            if size_bytes > limit / 2:
                buckets.append([resharding])
                continue
            bucket, filled = filling.get(key, ([], 0))
            if not bucket or filled + size_bytes > limit:
                bucket, filled = [], 0
                buckets.append(bucket)
            bucket.append(resharding)
            filling[key] = (bucket, filled + size_bytes)
        if is_in_the_way:
            buckets.sort(key=lambda bucket: sum(self._size_bytes(each) for each in bucket if each.steps))
        block = stretch.instructions[0].block if stretch.instructions else 0
        return [self._start(role, bucket, block) for bucket in buckets]

    def _is_kept(self, resharding: Resharding) -> bool:
        """Whether the first micro-batch gathers it for all."""
        return resharding.policy.keep and self._target.space.grid.microbatches > 1

    def _start(self, role: Literal["gather", "reduce"], bucket: list[Resharding], block: int) -> Instruction:
        first = bucket[0]
        transfer = Transfer(
            role,
            tuple(resharding.name for resharding in bucket),
            tuple(resharding.moves for resharding in bucket),
            first.wire_dtype,
            first.result.dtype,
            first.policy.offload,
            stays=first.policy.offload and not first.policy.crosses_link(role),
            deferrable=role == "reduce" and first.policy.defer,
        )
        through = (RuntimeArg.SUMS,) if role == "reduce" else (RuntimeArg.KEPT,) if self._is_kept(first) else ()
        args = (*through, RuntimeArg.COMM, transfer, [Slot(i) for i in range(len(bucket))])
        pending = Register((0,), torch.uint8)
        return Instruction(role, "start", args, [s.source for s in bucket], [pending], block, reshardings=bucket)

    def _wait(self, start: Instruction) -> Instruction:
        results = [resharding.result for resharding in start.reshardings]
        pending = [register for register in start.outputs if register]
        wait = Instruction("wait", "wait", (Slot(0),), pending, results, start.block, reshardings=start.reshardings)
        wait.returns_sequence = True
        wait.holds = start.inputs if self._target.device.type != "cpu" else ()
        return wait

    def _finish(self, starts: list[Instruction], part: Segment) -> None:
        for start in starts:
            part.instructions.append(self._wait(start))
            for resharding in start.reshardings:
                part.exports[gradient_key(resharding.parameter.node.name)] = resharding.result
                part.gradients.append(resharding.parameter.node.name)
