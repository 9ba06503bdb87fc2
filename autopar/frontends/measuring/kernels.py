"""Calibration on a plan's own kernels.

A roofline misses what depends on shapes and strides: a convolution's speed varies tenfold with them. So each rank
follows its own instructions, and times every distinct call once on made-up values, as all other ranks do theirs.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from autopar import planner
from autopar.base.compat.tracing import disable_dispatch_modes
from autopar.base.errors import PlanError
from autopar.codegen.code import Instruction, Register
from autopar.codegen.emit import needs_host
from autopar.ir.graph import Joint
from autopar.ir.layout.sizes import Hints, evaluate
from autopar.job.allocator import suit_host_allocator
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.hardware import probes
from autopar.job.hardware.calibrate import crowding_of
from autopar.job.hardware.parts import Corrections
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.space.costs import kernel_kind
from autopar.space.nodes import Slot

_WORTHWHILE_S = 5e-3
"""A plan whose products, attention and convolutions take less is not timed."""


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def made_up(self, device: torch.device, is_signed: bool) -> Tensor:
        """Signs cost a product power. Some light operators end the process unless their values are probabilities."""
        length = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        if is_signed:
            return probes.sample((length,), self.dtype, device).as_strided(self.shape, self.strides)
        return torch.full((length,), 0.5, dtype=self.dtype, device=device).as_strided(self.shape, self.strides)


@dataclass(eq=False)
class _Findings:
    """What is known of one distinct call."""

    strides: Sequence[tuple[int, ...] | None] = ()
    """Of its results."""
    is_view: bool = False
    time_s: float | None = None


_known: dict[tuple[torch.device, int, str], _Findings] = {}


def corrections_for(comm: Comm, joint: Joint, plan: Plan, options: Options) -> Corrections:
    """Those that give the plan's kernels the time that they take. A collective call, equal on all ranks."""
    cluster = plan.cluster
    if sum(time_s for kind, time_s in plan.kernel_times.items() if kind != "memory") < _WORTHWHILE_S:
        return cluster.kernels.corrections
    if comm.device.type == "cpu":
        suit_host_allocator(plan.peak_memory, plan.budget)
    slowdown = crowding_of(comm) * cluster.lag

    def own_sums() -> dict[str, list[float]]:
        """For each kind, the predicted seconds of all kernels and of those that were timed, and the latter's own."""
        priced, is_fused = planner.priced_instructions(joint, plan, options, comm.index), options.backend == "inductor"
        own: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        with disable_dispatch_modes(), torch.no_grad(), torch.autocast(comm.device.type, enabled=False):
            times_s = time_kernels([each for each, _ in priced], joint.hints, comm.device, is_fused)
        torch.cuda.empty_cache()
        for (each, predicted_s), time_s in zip(priced, times_s, strict=True):
            assert each.op is not None
            sums = own[each.work.kind if each.work else kernel_kind(each.op.operator)]
            sums[0] += predicted_s
            if time_s is not None:
                sums[1:] = sums[1] + predicted_s, sums[2] + time_s * slowdown
        return dict(own)

    ranks = agreement.gather(comm, "timing kernels", agreement.everywhere(comm, "timing kernels", own_sums, PlanError))
    factors = dict(vars(cluster.kernels.corrections))
    for kind in factors:
        whole_s, predicted_s, time_s = (sum(rank[kind][n] for rank in ranks if kind in rank) for n in range(3))
        if predicted_s and time_s:  # What was not timed follows the rest only if that is most of its kind.
            factors[kind] *= 1 + (time_s - predicted_s) / (predicted_s if 2 * predicted_s > whole_s else whole_s)
    return Corrections(**factors)


def time_kernels(
    instructions: Sequence[Instruction], hints: Hints, device: torch.device, is_fused: bool
) -> list[float | None]:
    """The seconds of each, where it can be timed. Light calls that Inductor will fuse cannot."""
    strides: dict[Register, tuple[int, ...] | None] = {}
    kernels, calls = list[_Findings | None](), dict[_Findings, Callable[[], Callable[[], Any]]]()
    for each in instructions:
        assert each.op is not None
        operands = [_operand(register, strides.get(register), hints) for register in each.inputs]
        if not _can_run(each, operands):
            kernels.append(None)
            continue
        call = _resolved((each.args, each.kwargs), operands, hints)
        key = device, torch.get_num_threads(), repr((each.op.node.target, each.is_in_place, call))
        prepare = functools.partial(_prepared, each, operands, hints, device)
        if key not in _known:
            _known[key] = _tried(prepare, each.is_in_place)
        kernel = _known[key]
        strides.update((r, found) for r, found in zip(each.outputs, kernel.strides, strict=False) if r)
        is_timed = kernel.strides and not kernel.is_view and (each.op.is_heavy or not is_fused)
        kernels.append(kernel if is_timed else None)
        if is_timed and kernel.time_s is None:
            calls[kernel] = prepare
    counts = Counter(kernels)
    with suppress(torch.OutOfMemoryError):
        times_s = probes.in_turns([(prepare, counts[kernel]) for kernel, prepare in calls.items()], device)
        for kernel, time_s in zip(calls, times_s, strict=True):
            kernel.time_s = time_s
    return [kernel and kernel.time_s for kernel in kernels]


def _operand(register: Register, strides: tuple[int, ...] | None, hints: Hints) -> _Operand:
    shape = tuple(int(evaluate(size, hints)) for size in register.shape)
    if strides is None or len(strides) != len(shape):
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return _Operand(shape, strides, register.dtype)


def _can_run(instruction: Instruction, operands: Sequence[_Operand]) -> bool:
    """Not what communicates, draws or is the user's; nor what reads indices, whose values decide its time."""
    assert instruction.op is not None
    if instruction.work or needs_host(instruction) or "random" in instruction.op.node.meta:
        return False
    return all(math.prod(x.shape) and (x.dtype.is_floating_point or x.dtype is torch.bool) for x in operands)


def _resolved(arguments: Any, operands: Sequence[Any], hints: Hints) -> Any:
    def value(item: Any) -> Any:
        if isinstance(item, Slot):
            return operands[item.index]
        return evaluate(item, hints) if isinstance(item, sympy.Basic) else item

    return fx.node.map_aggregate(arguments, value)


def _prepared(
    instruction: Instruction, operands: Sequence[_Operand], hints: Hints, device: torch.device
) -> Callable[[], Any]:
    assert instruction.op is not None and callable(instruction.function)
    values = [operand.made_up(device, instruction.op.is_heavy) for operand in operands]
    args, kwargs = _resolved((instruction.args, instruction.kwargs), values, hints)
    return functools.partial(instruction.function, *args, **kwargs)


def _tried(prepare: Callable[[], Any], is_in_place: bool) -> _Findings:
    """A first run, in which libraries also choose their algorithms. What fails keeps its predicted time."""
    try:
        made = (call := prepare())()
    except Exception:
        return _Findings()
    results = made if isinstance(made, list | tuple) else [made]
    ends = [x for x in (*call.args[:1], *results[:1]) if isinstance(x, Tensor)]
    is_view = len(ends) == 2 and ends[0].untyped_storage() is ends[1].untyped_storage() and not is_in_place
    return _Findings([y.stride() if isinstance(y, Tensor) else None for y in results], is_view)
