"""Checks of generated instructions, which would otherwise show as wrong numbers or a hang."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import count

from autopar.base.errors import PlanError
from autopar.codegen.code import STARTS, Code, Instruction, Register
from autopar.ir.identity import digest
from autopar.ir.layout.convert import LOCAL_KINDS


def verify(code: Code) -> None:
    """Every tensor is made before it is read and not overwritten before that, and every transfer has one wait."""
    made: set[Register | None] = set()
    under_way: set[Register | None] = set()
    overwritten: dict[Register, int] = {}
    born: dict[Register | None, int] = {}
    positions = count(1)
    for segment in code.segments:
        for instruction, position in zip(segment.instructions, positions, strict=False):
            for register in instruction.inputs:
                if register not in made and register.key is None:
                    raise _fault(instruction, "reads a tensor that nothing has made")
                if born.get(register, 0) < overwritten.get(register.owner, 0):
                    raise _fault(instruction, "reads a tensor that was overwritten")
            if instruction.role == "wait":
                if instruction.inputs[0] not in under_way:
                    raise _fault(instruction, "waits for a transfer that is not under way")
                under_way.remove(instruction.inputs[0])
            elif instruction.role in STARTS:
                under_way.add(instruction.outputs[0])
            if instruction.is_in_place:
                overwritten.update({register.owner: position for register in instruction.outputs if register})
            made.update(instruction.outputs)
            born.update(dict.fromkeys(instruction.outputs, position))
        if missing := [key for key, register in segment.exports.items() if register not in made and not register.key]:
            raise PlanError(f"The generated code never makes {missing[0]}. This is a fault in autopar.")
    if under_way:
        raise PlanError("The generated code starts a transfer and never waits for it. This is a fault in autopar.")


def traffic_digest(codes: Iterable[Code]) -> str:
    """Equal on ranks whose collectives match: the same kinds, on the same axes, in the same order."""
    return digest([line for code in codes for each in code.instructions() for line in collectives(each)])


def collectives(instruction: Instruction) -> Iterator[str]:
    if (step := instruction.step) and step.kind not in LOCAL_KINDS:
        yield f"{step.kind}({step.axis}) {step.before} -> {step.after}"
    if instruction.reshardings and instruction.role != "wait":
        first = instruction.reshardings[0]
        steps = "".join(f" {step.kind}({step.axis})" for step in first.steps)
        yield f"{instruction.role} {' '.join(s.name for s in instruction.reshardings)}:{steps} in {first.wire_dtype}"
    if instruction.work:
        for traffic in instruction.work.traffic:
            yield f"{traffic.kind}({traffic.axis}) x {traffic.repeats}"


def _fault(instruction: Instruction, what: str) -> PlanError:
    name = instruction.op.node.target if instruction.op else instruction.function
    return PlanError(f"In the generated code, {name} {what}. This is a fault in autopar.")
