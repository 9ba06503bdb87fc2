"""``LiveTensors``: the tensors of one micro-batch, from the instruction that makes each to the last that needs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from autopar.codegen.code import Code, Instruction, Register, Resharding
from autopar.codegen.lower import Target
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.convert import LOCAL_KINDS, needs_packing
from autopar.ir.layout.sizes import Hints, evaluate
from autopar.job.rendezvous import MAX_JOINED_RANKS
from autopar.space.costs import local_bytes, own_scratch
from autopar.space.tiles import TILES


@dataclass
class Footprint:
    """The bytes that a micro-batch holds in one chunk during one action."""

    most: int = 0
    peak: dict[str, int] = field(default_factory=dict)
    """``most``, by what it is for."""
    block: int = 0
    by_block: dict[int, int] = field(default_factory=dict)
    passing: int = 0
    """The most apart from gradients that it hands over."""
    left: int = 0

    def add(self, size: int) -> None:
        self.most, self.passing, self.left = self.most + size, self.passing + size, self.left + size
        self.peak["activations"] = self.peak.get("activations", 0) + size
        self.by_block = {block: level + size for block, level in self.by_block.items()}


class LiveTensors:
    """It leaves out what all micro-batches share: kept weights, which it adds up, and the sums of gradients."""

    def __init__(self, target: Target, hints: Hints, has_totals: bool, accumulates: bool) -> None:
        self._space, self._hints, self._device = target.space, hints, target.device.type
        self._has_totals, self._accumulates = has_totals, accumulates
        self.parts: dict[str, int] = defaultdict(int)
        self.kept_bytes = self._total = 0
        self._alive: dict[Register, tuple[str, int]] = {}

    def follow(self, code: Code) -> dict[str, Footprint]:
        """For each kind of action."""
        needed, dying, footprints = self._last_uses(code), defaultdict(list), dict[str, Footprint]()
        for register, last in needed.items():
            dying[last].append(register)
        position = 0
        for segment in code.segments:
            own = footprints.setdefault(segment.kind, Footprint())
            for instruction in segment.instructions:
                made = self._allocate(instruction)
                scratch = self._scratch_bytes(instruction)
                level = self._total + scratch
                own.passing = max(own.passing, level - (0 if self._has_totals else self.parts["gradients"]))
                if level > own.by_block.get(instruction.block, -1):
                    own.by_block[instruction.block] = level
                    if level > own.most:
                        own.most, own.block, own.peak = level, instruction.block, dict(self.parts, temporaries=scratch)
                for register in (*dying.pop(position, ()), *(r for r in made if r not in needed)):
                    self._free(register)
                position += 1
            own.left = self._total
        return footprints

    def _last_uses(self, code: Code) -> dict[Register, float]:
        """A gradient that is added to one which is there is dropped: at its wait, or when it is handed over."""
        needed, end = code.last_uses(), 0
        for segment in code.segments:
            for position, instruction in enumerate(segment.instructions, end):
                if instruction.role == "wait":
                    for resharding in instruction.reshardings:
                        needed.setdefault(resharding.result, position)
            end += len(segment.instructions)
            if segment.gradients and self._accumulates:
                needed.update({register.owner: end - 1 for register in segment.exports.values()})
        return needed

    def _allocate(self, instruction: Instruction) -> list[Register]:
        if instruction.role == "wait":
            return []
        made = [(r, "activations") for r in instruction.outputs if r is not None and r.view_of is None]
        for index, resharding in enumerate(instruction.reshardings):
            source, result, policy = resharding.source, resharding.result, resharding.policy
            if instruction.role == "gather" and policy.residency.keeps_copy and not resharding.steps:
                continue
            if instruction.role == "gather":
                is_kept = policy.keep and self._space.grid.microbatches > 1
                self.kept_bytes += result.size_bytes({}) * is_kept
                made += [(result, "gathered parameters")] * (not is_kept)
                continue
            is_in_place = instruction.transfer.owned[index] and source.dtype == resharding.wire_dtype == result.dtype
            is_in_place &= all(step.kind == "all_reduce" for step in resharding.steps)
            leaves = policy.crosses_link("reduce")
            if (size := self._free(source.owner)) and (not is_in_place or leaves):
                self._hold(source.owner, "gradients", size)
            is_total = self._has_totals and policy.defer and not resharding.steps
            made += [(result, "gradients")] * (not leaves and not is_total)
        for register, part in made:
            self._hold(register, part, register.size_bytes(self._hints))
        return [register for register, _ in made]

    def _hold(self, register: Register, part: str, size: int) -> None:
        self._alive[register] = (part, size)
        self.parts[part] += size
        self._total += size

    def _free(self, register: Register) -> int:
        part, size = self._alive.pop(register, ("activations", 0))
        self.parts[part] -= size
        self._total -= size
        return size

    def _scratch_bytes(self, instruction: Instruction) -> int:
        def largest(registers: Sequence[Register | None]) -> int:
            return max((register.size_bytes(self._hints) for register in registers if register), default=0)

        if instruction.work is not None:
            return int(evaluate(instruction.work.scratch_bytes, self._hints))
        if instruction.option is not None and instruction.op is not None:
            option, mesh = instruction.tile or instruction.option, (*self._space.mesh, TILES)
            return own_scratch(instruction.op.operator, option, mesh[: len(option.uses)], self._device, self._hints)
        if instruction.step is not None:
            is_packed = self._packs(instruction.step.axis) and instruction.step.kind not in (*LOCAL_KINDS, "all_reduce")
            return largest([*instruction.inputs, *instruction.outputs]) if is_packed else 0
        reshardings = instruction.reshardings
        loaded = [s.source for s in reshardings if s.policy.offload and s.source.dtype != s.wire_dtype]
        uncast = largest(loaded) if instruction.role == "gather" else 0  # Each is cast before the next is loaded.
        return uncast + sum(self._staging_bytes(instruction, resharding) for resharding in reshardings)

    def _packs(self, axis: int) -> bool:
        """A few CPUs stream pieces to each other. More may take torch's collectives, as GPUs do."""
        return self._device != "cpu" or self._space.mesh[axis] > MAX_JOINED_RANKS

    def _staging_bytes(self, instruction: Instruction, resharding: Resharding) -> int:
        """Casts, uploads, packed buckets, and the results of all steps but the last."""
        if instruction.role == "wait":
            return 0
        source, result = resharding.source, resharding.result
        wire = TensorMeta(resharding.parameter.meta.shape, resharding.wire_dtype)
        sizes = [r.size_bytes({}) * wire.dtype.itemsize // r.dtype.itemsize for r in (source, result)]
        between = [local_bytes(wire, step.after, self._space.mesh, {}) for step in resharding.steps[:-1]]
        staged = max(between, default=0) + (sizes[1] if result.dtype != wire.dtype else 0)
        is_cast = source.dtype != wire.dtype and bool(resharding.steps)
        if instruction.role == "gather" and (resharding.policy.offload or resharding.policy.residency.keeps_copy):
            staged += sizes[0] * (bool(resharding.steps) and not resharding.policy.residency.keeps_copy)
            is_cast = False
        elif instruction.role == "reduce" and resharding.policy.crosses_link("reduce"):
            staged += result.size_bytes({}) * (bool(resharding.steps) or source.dtype != result.dtype)
        if not any(self._packs(step.axis) for step in resharding.steps):
            return staged + is_cast * sizes[0]
        is_packed = instruction.reshardings[1:] or any(needs_packing(m, self._space.mesh) for m in resharding.moves)
        return staged + (max(sizes) if is_packed else is_cast * sizes[0])
