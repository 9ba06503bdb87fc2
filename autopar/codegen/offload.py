"""Send what blocks save to the host during forward, and bring it back during backward.

With prefetching, a copy runs beside the next block in forward, and beside the block before its reader in backward.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby

import torch

from autopar.codegen.code import Instruction, Purpose, Register, Segment
from autopar.codegen.lower import Target
from autopar.job.comm.activations import HostPages
from autopar.ops.rules.algorithm import RuntimeArg
from autopar.space.nodes import Slot


def offload_activations(
    target: Target, forward: Segment, backward: Segment, loaded: Mapping[Register, Register], prefetch: bool
) -> None:
    """``loaded`` has, for each of forward's registers that waits on the host, the one that backward reads."""
    pages, on_host = HostPages.of(target.device), {saved: Register((0,), torch.uint8) for saved in loaded}

    def transfer(role: Purpose, source: Register, result: Register, first: int, last: int) -> list[Instruction]:
        """Its start in one block, and its wait in another. A load's result takes its memory from the start on."""
        pending, args = result.view_of or Register((0,), torch.uint8), (pages, RuntimeArg.COMM, Slot(0))
        return [
            Instruction(role, role, args, [source], [pending], first, output=target.space.blocks[first].name),
            Instruction("wait", "wait", (Slot(0),), [pending], [result], last, returns_sequence=True, holds=[source]),
        ]

    runs = _runs(forward)
    made = [[r for each in run for r in each.outputs if r in loaded] for run in runs]
    for number, registers in reversed(list(enumerate(made))):
        later = runs[min(number + prefetch, len(runs) - 1)]
        for saved in filter(None, registers):
            start, wait = transfer("store", saved, on_host[saved], runs[number][0].block, later[0].block)
            runs[number].append(start)
            later.append(wait)
    forward.instructions = [each for run in runs for each in run]

    runs, waiting = _runs(backward), {register: saved for saved, register in loaded.items()}
    heads: list[list[Instruction]] = [[] for _ in runs]
    for number, run in enumerate(runs):
        read = [r for each in run for r in each.inputs] if run is not runs[-1] else list(waiting)
        earlier = max(number - prefetch, 0)
        for saved in [waiting.pop(register) for register in read if register in waiting]:
            start, wait = transfer("load", on_host[saved], loaded[saved], runs[earlier][0].block, run[0].block)
            heads[earlier].append(start)
            heads[number].append(wait)
    backward.instructions = [each for head, run in zip(heads, runs, strict=True) for each in (*head, *run)]


def _runs(segment: Segment) -> list[list[Instruction]]:
    return [list(run) for _, run in groupby(segment.instructions, key=lambda each: each.block)]
