"""Let weights that only float8 products read travel in one byte.

As lowered, each is gathered in bf16, its scale is found, and every product rounds it. Here the scales of all come from
the masters' shards, in one collective at the start of forward, and each shard is rounded before it is sent. The
products get the same values either way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from autopar.codegen.code import Instruction, Register, Resharding, Segment
from autopar.codegen.lower import Target, conversion
from autopar.ir.layout.convert import Converter
from autopar.ir.layout.spec import ShardingSpec, pieces
from autopar.ops.kernels import float8
from autopar.ops.rules.algorithm import Algorithm, RuntimeArg, Traffic, Work
from autopar.space.nodes import Op, Slot, Value

_TOGETHER: Algorithm[Any] = Algorithm("scales of all weights", lambda view, expansion: ())
"""Under this name, plans report the instructions that are added here."""
_SCALES_APART = 4
"""Each weight's scales begin at a multiple of 16 bytes, as kernels want."""


def narrow_gathers(target: Target, forward: Segment, backward: Segment) -> None:
    calls = {i.op for i in forward.instructions if i.op is not None and i.op.node.target is float8.scale}
    reshardings = [s for s in forward.gathers if calls and not s.policy.offload and _scale_op(s.parameter) in calls]
    if not reshardings:
        return
    scales = _Scales(target, forward, reshardings)
    forward.gathers[0].prepare += scales.instructions
    for segment in (forward, backward):
        own = [resharding for resharding in segment.gathers if resharding.parameter in scales.made]
        _narrow(segment, {resharding.result for resharding in reshardings + own})
        for resharding in own:
            resharding.prepare.append(scales.quantize(resharding))
            (resharding.source,) = filter(None, resharding.prepare[-1].outputs)
            resharding.wire_dtype = resharding.result.dtype = float8.E4M3
    _substitute(scales, forward, backward)


def gathered_dtype(parameter: Value) -> torch.dtype:
    """What the cost model expects of ``narrow_gathers``."""
    return float8.E4M3 if _scale_op(parameter) else parameter.meta.dtype


def _scale_op(parameter: Value) -> Op | None:
    """The call that finds its scales, if there is one, and all other readers are products that round it by them."""
    readers = [read.reader for read in parameter.reads]
    found = [op for op in readers if op is not None and op.node.target is float8.scale]
    if len(found) != 1 or found[0].operands[0] is not parameter:
        return None
    products = (float8.linear, float8.input_gradient)
    others = [(read.reader, read.position) for read in parameter.reads if read.reader is not found[0]]
    return found[0] if all(op and op.node.target in products and place == 2 for op, place in others) else None


def _only_moves(instruction: Instruction) -> bool:
    return instruction.step is not None or (instruction.op is not None and instruction.op.operator.is_view)


def _narrow(segment: Segment, weights: set[Register]) -> None:
    for instruction in segment.instructions:
        if _only_moves(instruction) and instruction.inputs[0] in weights:
            for register in filter(None, instruction.outputs):
                register.dtype = float8.E4M3
                weights.add(register)


def _substitute(scales: _Scales, forward: Segment, backward: Segment) -> None:
    """Drop the calls that found the scales, with the conversions that served only them."""
    ops = {_scale_op(parameter): register for parameter, register in scales.made.items()}
    renamed: dict[Register | None, Register] = {}
    read: set[Register] = set()
    for instruction in (*forward.instructions, *backward.instructions):
        if instruction.op in ops and instruction.step is None:
            renamed[instruction.outputs[0]] = ops[instruction.op]
        else:
            instruction.inputs = [renamed.get(register, register) for register in instruction.inputs]
            for register in filter(None, instruction.outputs):
                register.view_of = renamed[register.view_of].owner if register.view_of in renamed else register.view_of
    for segment in (backward, forward):
        segment.exports.update({key: renamed.get(register, register) for key, register in segment.exports.items()})
        kept = []
        for instruction in reversed(segment.instructions):
            if instruction.op not in ops or not read.isdisjoint(instruction.outputs):
                kept.append(instruction)
                read.update(instruction.inputs)
        segment.instructions[:] = reversed(kept)


class _Scales:
    """The instructions that make the scales of all weights, as one vector that every rank has whole."""

    def __init__(self, target: Target, forward: Segment, reshardings: Sequence[Resharding]) -> None:
        self._target, self._block = target, forward.instructions[0].block
        self._calls = {i.op: i for i in forward.instructions if i.option is not None}
        first = self._calls[_scale_op(reshardings[0].parameter)]
        assert first.option is not None
        self._op, self._option = first.op, replace(first.option, algorithm=_TOGETHER)
        self._own: dict[Value, float8.ScaleRange] = {}
        self.instructions: list[Instruction] = []
        wholes, total = [], 0
        for resharding in reshardings:
            wholes.append(self._place(resharding, total))
            total += wholes[-1][2] + -wholes[-1][2] % _SCALES_APART
        masters = [resharding.source for resharding in reshardings]
        work = Work(moved_bytes=sum(master.size_bytes({}) for master in masters), kernels=len(masters))
        args = ([Slot(i) for i in range(len(masters))], list(self._own.values()), total)
        largest = self._add(float8.largest_of_shards, args, masters, Register((total,), masters[0].dtype), work)
        for axis in sorted({axis for resharding in reshardings for axis in resharding.policy.storage.split_axes}):
            work = Work(kernels=0, traffic=(Traffic("all_reduce", axis, largest.size_bytes({})),))
            how = (RuntimeArg.COMM, Slot(0), axis, "max")
            largest = self._add("combine", how, [largest], Register(largest.shape, largest.dtype), work)
        self._all = self._add(
            float8.scales_of_weights, (Slot(0),), [largest], Register((total,), torch.float32), Work()
        )
        views = [
            Register(() if dim is None else (count,), torch.float32, view_of=self._all) for dim, _, count in wholes
        ]
        cut = Instruction("compute", float8.cut_scales, (Slot(0), wholes), [self._all], views, self._block, work=Work())
        cut.returns_sequence = True
        self.instructions.append(cut)
        self.made = {s.parameter: self._as_found(s.parameter, view) for s, view in zip(reshardings, views, strict=True)}
        """Each weight's scales, in the layout that the plan has for them."""

    def quantize(self, resharding: Resharding) -> Instruction:
        master = resharding.source
        shard = Register(master.shape, float8.E4M3)
        work = Work(moved_bytes=master.size_bytes({}) + shard.size_bytes({}))
        args = (Slot(0), Slot(1), self._own[resharding.parameter])
        return self._instruction(float8.quantize_shard, args, [master, self._all], shard, work)

    def _place(self, resharding: Resharding, start: int) -> float8.ScaleRange:
        parameter = resharding.parameter
        dim: Any = _scale_op(parameter).node.args[1]  # type: ignore[union-attr]
        size, offset, count = 1, 0, 1
        if dim is not None:
            cut = resharding.policy.storage.dims[dim], parameter.meta.shape[dim]
            ((size, offset, count),) = pieces(*cut, self._target.space.mesh, self._target.coordinate)
        self._own[parameter] = dim, start + offset, count
        return dim, start, size

    def _as_found(self, parameter: Value, register: Register) -> Register:
        call, mesh = self._calls[_scale_op(parameter)], self._target.space.mesh
        assert call.op is not None and call.option is not None
        meta, spec = call.op.result.meta, call.option.outputs[0]
        whole = ShardingSpec.replicated(meta.ndim)
        for step in Converter(meta.shape, 1, mesh, (whole, spec)).path(whole, spec):
            instruction, register = conversion(self._target, step, meta, register, self._block)
            register.view_of = self._all
            self.instructions.append(instruction)
        return register

    def _add(self, function: Any, args: tuple[Any, ...], inputs: list[Register], out: Register, work: Work) -> Register:
        self.instructions.append(self._instruction(function, args, inputs, out, work))
        return out

    def _instruction(
        self, function: Any, args: tuple[Any, ...], inputs: list[Register], out: Register, work: Work
    ) -> Instruction:
        role: Any = "exchange" if work.traffic else "compute"
        return Instruction(
            role, function, args, inputs, [out], self._block, op=self._op, option=self._option, work=work
        )
