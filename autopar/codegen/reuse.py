"""Write results over tensors that are dead, which saves an allocation and keeps the data in cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from autopar.codegen.code import Code, Instruction, Register
from autopar.ir.layout.sizes import Hints

OUTSIZED = 4
"""An operand this many times the size of the typical large activation, such as logits, decides the peak alone."""
_MOST_OUTSIZED = 8
"""More tensors of a size than this are some layers' usual ones, which gain more from being fused."""


def reuse_memory(code: Code, hints: Hints, is_fused: bool) -> None:
    """Switch calls to their in-place twins, and hand dead gradients over to their reductions.

    Inductor reuses memory within its regions but never writes over their inputs. Under it, only calls with an outsized
    operand switch, and they then stay outside the regions.
    """
    # A slice is a view whenever the strides allow it, so whatever was sliced may be shared.
    shared = {i.inputs[0].owner for i in code.instructions() if i.step is not None and i.step.kind == "slice"}
    overwritten = _switch_to_twins(code, shared, hints, _outsized_bytes(code, hints) if is_fused else 0)
    _hand_over(code, shared)
    for instruction in code.instructions():
        for register in filter(None, instruction.outputs):
            if (owner := overwritten.get(register.owner)) is not None:
                register.view_of = owner.owner


def _outsized_bytes(code: Code, hints: Hints) -> float:
    made = (r for i in code.segments[0].instructions if i.option for r in i.outputs if r and r.view_of is None)
    sizes = sorted(register.size_bytes(hints) for register in made)
    return OUTSIZED * sizes[max(len(sizes) * 9 // 10, len(sizes) - _MOST_OUTSIZED)] if sizes else 0


def _switch_to_twins(code: Code, shared: set[Register], hints: Hints, least_bytes: float) -> dict[Register, Register]:
    """For each result that is now written in place, the owner of the memory that it takes over."""
    last_use, overwritten = code.last_uses(), {}
    for position, instruction in enumerate(code.instructions()):
        for index, twin in _twins(instruction).items():
            operand, (result,) = instruction.inputs[index], instruction.outputs
            assert result is not None
            if (
                (operand.shape, operand.dtype) == (result.shape, result.dtype)
                and _is_private(operand, shared)
                and last_use[operand.owner] <= position
                and sum(other.owner is operand.owner for other in instruction.inputs) == 1
                and (not least_bytes or operand.size_bytes(hints) >= least_bytes)
            ):
                instruction.function, instruction.is_in_place, overwritten[result] = twin, True, operand.owner
                break
    return overwritten


def _is_private(register: Register, shared: set[Register]) -> bool:
    return register.is_dense and register.owner.key is None and register.owner not in shared


def _twins(instruction: Instruction) -> Mapping[int, Callable[..., Any]]:
    op = instruction.op
    if op is None or instruction.option is None or op.is_random or instruction.returns_sequence:
        return {}
    if instruction.work is not None:
        return {}
    return {} if hasattr(instruction.function, "guards_empty") else op.operator.rule.reuses


def _hand_over(code: Code, shared: set[Register]) -> None:
    """A reduction owns a gradient that nothing else reads from then on, other reductions included."""
    exported = {register.owner for segment in code.segments for register in segment.exports.values()}
    last_read = {register.owner: instruction for instruction in code.instructions() for register in instruction.inputs}
    reductions = [instruction for instruction in code.instructions() if instruction.role == "reduce"]
    shipped = Counter(register.owner for instruction in reductions for register in instruction.inputs)
    for instruction in reductions:
        owned = tuple(
            _is_private(register, shared)
            and last_read[register.owner] is instruction
            and shipped[register.owner] == 1
            and register.owner not in exported
            for register in instruction.inputs
        )
        *given, transfer, slots = instruction.args
        instruction.args = (*given, replace(transfer, owned=owned), slots)
