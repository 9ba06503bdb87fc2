"""A loop splits along the letters of its body, and costs what its steps do."""

from __future__ import annotations

from collections.abc import Sequence

import sympy
import torch

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Size, plain
from autopar.ops.kernels.loops import BODIES, loop, loop_backward
from autopar.ops.rules.algorithm import Expansion, PartResult, Work
from autopar.ops.rules.rule import Call, Dims, Local, Rule, rule


def _letters(meta: TensorMeta) -> Dims:
    return tuple(() if isinstance(size, int) else (str(size),) for size in meta.shape)


@rule(loop, loop_backward)
def _loop(call: Call) -> Rule:
    body, is_backward = BODIES[call.args[0]], call.target is loop_backward
    routine = body.backward if is_backward else body.forward

    def at(amount: Size, shapes: Sequence[Sequence[Size]]) -> Size:
        sizes = {letter: sympy.sympify(size) for letter, size in body.letters(shapes, is_backward).items()}
        return plain(sympy.expand(sympy.sympify(amount).xreplace(sizes)))

    def expand(local: Local, expansion: Expansion) -> list[PartResult | None]:
        shapes = [local.operand_shape(index) for index in range(len(call.operands))]
        work = Work(
            flops=at(body.steps * routine.flops, shapes),
            moved_bytes=at(body.steps * routine.moved_bytes, shapes),
            dtype=next((meta.dtype for meta in call.operands if meta.dtype.is_floating_point), torch.float32),
            kind="matmul" if routine.flops != 0 else "memory",
            kernels=body.steps * routine.kernels,
            scratch_bytes=at(routine.made_bytes, shapes),
        )
        return expansion.add(call.target, *local.args, results=local.results(), work=work)

    equation = list(map(_letters, body.operands(is_backward))), list(map(_letters, body.results(is_backward)))
    return Rule(equation, flops=at(body.steps * routine.flops, [meta.shape for meta in call.operands]), expand=expand)
