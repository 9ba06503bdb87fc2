"""Outline each run of local computation into a region that Inductor compiles. Equal regions compile once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import sympy
import torch
from torch import fx

from autopar.codegen.code import Code, Instruction, Register
from autopar.codegen.emit import GraphWriter, needs_host
from autopar.codegen.inductor import Region, RegionProgress
from autopar.codegen.packed import depends
from autopar.ir.layout.spec import MeshShape
from autopar.ops.kernels.attention import attention, attention_backward
from autopar.space.nodes import Slot

_ATTENTION = (attention, attention_backward)


def outline(code: Code, mesh: MeshShape, padded: frozenset[sympy.Symbol], widths: frozenset[sympy.Symbol]) -> None:
    """Calls that depend on the ``padded`` lengths stay outside. The ``widths`` are symbols from the start."""
    convolves = any(i.function is torch.ops.aten.convolution.default for i in code.instructions())
    if convolves:
        for segment in code.segments:
            segment.instructions = [each for call in segment.instructions for each in _drawing_in_order(call)]
    reads = Counter(register for segment in code.segments for register in segment.reads())
    compiled: dict[str, Callable[..., Any]] = {}
    progress = RegionProgress()
    for segment in code.segments:
        outlined: list[Instruction] = []
        for block, group in groupby(segment.instructions, key=partial(_region_of, padded)):
            run = list(group)
            is_fused = block is not None and _can_fuse(run)
            outlined += _region(run, reads, compiled, mesh, progress, widths) if is_fused else run
        if convolves and segment.kind == "forward":
            outlined += _in_usual_order(segment.exports)
        segment.instructions = outlined


def _in_usual_order(exports: dict[str, Register]) -> Iterator[Instruction]:
    """The caller may take views of its outputs, which regions may have left with their channels last."""
    for key, register in exports.items():
        if len(register.shape) > 1:
            exports[key] = Register(register.shape, register.dtype)
            yield Instruction("compute", "contiguous", (Slot(0),), [register], [exports[key]], 0)


def _drawing_in_order(call: Instruction) -> Iterator[Instruction]:
    """Random numbers follow the order in memory, which regions may not leave the same when they recompute."""
    if call.op is not None and call.op.is_random and call.op.node.target not in _ATTENTION:
        inputs = [Register(x.shape, x.dtype) if len(x.shape) > 1 else x for x in call.inputs]
        for given, ordered in zip(call.inputs, inputs, strict=True):
            if ordered is not given:
                yield Instruction(call.role, "contiguous", (Slot(0),), [given], [ordered], call.block)
        call.inputs = inputs
    yield call


def _region_of(padded: frozenset[sympy.Symbol], instruction: Instruction) -> int | None:
    """Some calls stay outside: random ones, so that a recomputed one draws the same numbers; those that work in place;
    and attention, which fuses with nothing, and whose kernels are particular about the strides that Inductor picks.
    """
    op = instruction.op
    if any(depends(register, padded) for register in (*instruction.inputs, *instruction.outputs)):
        return None
    is_special = op is not None and (op.is_random or op.node.target in _ATTENTION)
    stays_outside = is_special or instruction.is_in_place or instruction.work is not None or needs_host(instruction)
    return instruction.block if instruction.role in ("compute", "recompute") and not stays_outside else None


def _is_repeated(instruction: Instruction, mesh: MeshShape) -> bool:
    if instruction.op is None or instruction.option is None or instruction.op.operator.is_view:
        return False
    return len(instruction.option.split_axes) < sum(ranks > 1 for ranks in mesh)


def _can_fuse(run: list[Instruction]) -> bool:
    return any(i.op is not None and not i.op.is_heavy and not i.op.operator.is_view for i in run)


def _region(
    run: list[Instruction],
    reads: Counter[Register],
    compiled: dict[str, Any],
    mesh: MeshShape,
    progress: RegionProgress,
    widths: frozenset[sympy.Symbol],
) -> list[Instruction]:
    needed: list[Any] = []

    def fetch(item: Any) -> fx.Node:
        needed.append(item)
        placeholders = writer.graph.find_nodes(op="placeholder")
        place = writer.graph.inserting_after(placeholders[-1]) if placeholders else writer.graph.inserting_before()
        with place:
            return writer.graph.placeholder(f"input_{len(needed)}")

    writer = GraphWriter(fetch)
    for instruction in run:
        writer.write(instruction)
    inside = Counter(register for instruction in run for register in instruction.inputs)
    results = [r for instruction in run for r in instruction.outputs if r is not None and reads[r] > inside[r]]
    module = writer.finish(tuple(writer.nodes[register] for register in results), "Region")
    inputs = [item for item in needed if isinstance(item, Register)]
    # Equal options share one function object, so identity tells apart what the code's text does not.
    key = repr(
        (module.code, [(id(i.function), id(i.option)) for i in run], [(r.shape, r.dtype) for r in (*inputs, *results)])
    )
    if key not in compiled:
        shapes = enumerate(item.shape if isinstance(item, Register) else [item] for item in needed)
        varying = {(index, dim) for index, shape in shapes for dim, size in enumerate(shape) if depends(size, widths)}
        compiled[key] = Region(module, any(_is_repeated(i, mesh) for i in run), progress, varying)
    slots = tuple(Slot(inputs.index(item)) if isinstance(item, Register) else item for item in needed)
    # The arguments go into a list first, which the region empties: no variable keeps them alive while it runs.
    box, block = Register((0,), torch.uint8), run[0].block
    return [
        Instruction("compute", _box, slots, inputs, [box], block),
        Instruction("compute", compiled[key], (Slot(0),), [box], results, block, returns_sequence=True, parts=run),
    ]


def _box(*arguments: Any) -> list[Any]:
    return list(arguments)
