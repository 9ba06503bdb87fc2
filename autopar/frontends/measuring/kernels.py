"""Calibration on a plan's own kernels.

A roofline misses what depends on shapes and strides: a convolution's speed varies tenfold with them. So each rank
follows its own instructions, and times every distinct call once on made-up values, as all other ranks do theirs.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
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
from autopar.ir.layout.spec import coordinate_of
from autopar.job.allocator import suit_host_allocator
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.hardware import probes
from autopar.job.hardware.calibrate import crowding_of
from autopar.job.hardware.parts import Corrections
from autopar.ops.kernels.random import seeded
from autopar.ops.rules.algorithm import RuntimeArg
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.space.costs import kernel_kind
from autopar.space.nodes import Slot

_WORTHWHILE_S = 5e-3
"""A plan whose products, attention and convolutions take less is not timed."""
_CACHE_BYTES = 48 << 20
_TRUSTING = re.compile(r"\.(binary_cross_entropy|masked_scatter|fractional_max_pool[23]d)\.")
"""These trust their operands' values, such as a mask's count. On a GPU, made-up ones would end the process."""


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def made_up(self, device: torch.device, is_signed: bool) -> Tensor:
        """Signs cost a product power."""
        length = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        if is_signed:
            return probes.sample((length,), self.dtype, device).as_strided(self.shape, self.strides)
        return torch.full((length,), 0.5, dtype=self.dtype, device=device).as_strided(self.shape, self.strides)


@dataclass(eq=False)
class _Findings:
    """Of one distinct call."""

    strides: Sequence[tuple[int, ...] | None] = ()
    """Of its results."""
    is_view: bool = False
    time_s: float | None = None


_known: dict[tuple[torch.device, int, str], _Findings] = {}


def corrections_for(comm: Comm, joint: Joint, plan: Plan, options: Options) -> Corrections:
    """Those that give the plan's kernels the time that they take. A collective call, equal on all ranks."""
    factors = dict(vars(plan.cluster.kernels.corrections))
    if sum(time_s for kind, time_s in plan.kernel_times.items() if kind != "memory") < _WORTHWHILE_S:
        return Corrections(**factors)
    if comm.device.type == "cpu":
        suit_host_allocator(plan.peak_memory, plan.budget)
    slowdown = crowding_of(comm) * plan.cluster.lag
    try:
        own = probes.attempted(comm, "timing kernels", partial(_sums, comm, joint, plan, options))
    except PlanError as error:
        comm.log.warning("The plan keeps its predicted times. %s", error)
        return Corrections(**factors)
    totals = np.sum(agreement.gather(comm, "timing kernels", own), axis=0)
    for kind, (whole_s, predicted_s, time_s) in zip(factors, totals, strict=True):
        if time_s and whole_s:  # What was not timed keeps the roofline's time. Other shapes' errors say nothing of it.
            factors[kind] = float((time_s * slowdown * factors[kind] + whole_s - predicted_s) / whole_s)
    return Corrections(**factors)


def _sums(comm: Comm, joint: Joint, plan: Plan, options: Options) -> np.ndarray:
    """For each kind: the predicted seconds of all its kernels, of those that were timed, and the time of these.

    A region's time is shared out as its operators' predictions are. A view that had to copy was predicted to be free.
    """
    coordinate = coordinate_of(comm.index, plan.layout_mesh)
    instructions, pricing = planner.priced_code(joint, plan, options, coordinate, comm.device)
    walk, kinds = _Walk(joint.hints, comm.device), list(vars(Corrections()))
    with disable_dispatch_modes(), torch.no_grad(), torch.autocast(comm.device.type, enabled=False):
        calls = list(walk.through(instructions, are_fused=options.backend == "inductor" and bool(joint.packings)))
        walk.time()
    torch.cuda.empty_cache()
    sums = np.zeros((len(kinds), 3))
    for call, findings in calls:
        predicted_s = np.zeros(len(kinds))
        for each in call.parts or [call]:
            if each.op and each.option:
                kind = each.work.kind if each.work else kernel_kind(each.op.operator)
                predicted_s[kinds.index(kind)] += pricing.instruction(each).compute_s
        sums[:, 0] += predicted_s
        if findings and findings.time_s and predicted_s.any():
            sums[:, 1:] += np.outer(predicted_s, [1, findings.time_s / predicted_s.sum()])
        elif findings and findings.time_s:
            sums[kinds.index("memory"), 2] += findings.time_s
    return sums


class _Walk:
    """Runs each distinct call once, to learn the strides that it hands on. Inductor keeps what it compiles for that."""

    def __init__(self, hints: Hints, device: torch.device) -> None:
        self._hints, self._device = hints, device
        self._strides: dict[Register, tuple[int, ...] | None] = {}
        self._unsure: set[Register | None] = set()
        """Results whose strides are not known. A region that reads one would be compiled in vain."""
        self._untimed: dict[_Findings, Callable[[], Callable[[], Any]]] = {}
        self._counts = Counter[_Findings]()

    def through(
        self, instructions: Sequence[Instruction], are_fused: bool
    ) -> Iterator[tuple[Instruction, _Findings | None]]:
        """Each operator or region, with the findings that will hold its time. Light ones lack them if fused."""
        for number, each in enumerate(instructions):
            if each.parts:
                box = instructions[number - 1]
                region = replace(each, function=partial(_unboxed, each.function), args=box.args, inputs=box.inputs)
                is_sure = self._unsure.isdisjoint(region.inputs) and all(map(_can_run, each.parts))
                findings = self._run(region, is_timed=True) if is_sure else None
                yield from [(each, findings)] if findings else self.through(each.parts, are_fused=True)
            elif each.function is seeded:  # Every seed takes as long.
                yield each, self._run(replace(each, args=(0, 0, *each.args[2:])), is_timed=True)
            elif each.op and each.option:
                yield each, self._run(each, is_timed=each.op.is_heavy or not are_fused)

    def time(self) -> None:
        calls = [(prepare, self._counts[findings]) for findings, prepare in self._untimed.items()]
        for findings, time_s in zip(self._untimed, probes.in_turns(calls, self._device), strict=True):
            findings.time_s = time_s

    def _run(self, call: Instruction, is_timed: bool) -> _Findings | None:
        operands, ops = list(map(self._operand, call.inputs)), [each.op for each in call.parts or [call] if each.op]
        if not _can_run(call) or not all(math.prod(operand.shape) for operand in operands):
            if not call.parts and ("random" in ops[0].node.meta or kernel_kind(ops[0].operator) == "attention"):
                self._unsure.update(call.outputs)
            return None
        is_heavy = any(op.is_heavy for op in ops)
        prepare = partial(_prepared, call, operands, self._hints, self._device, is_heavy)
        code = [(each.op and each.op.node.target, each.args, each.kwargs) for each in call.parts or [call]]
        form = code, operands, len(call.outputs), call.is_in_place, self._hints
        key = self._device, torch.get_num_threads(), repr(form)
        findings = _known.get(key) or _known.setdefault(key, _tried(prepare, call.is_in_place or bool(call.parts)))
        self._strides.update((r, own) for r, own in zip(call.outputs, findings.strides, strict=False) if r)
        if findings.is_view and not self._unsure.isdisjoint(call.inputs):
            self._unsure.update(call.outputs)
        if not findings.strides or findings.is_view or not is_timed:
            return None
        self._counts[findings] += 1
        if findings.time_s is None:
            self._untimed[findings] = prepare
        return findings

    def _operand(self, register: Register) -> _Operand:
        shape, strides = tuple(int(evaluate(size, self._hints)) for size in register.shape), self._strides.get(register)
        if strides is None or len(strides) != len(shape):
            strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return _Operand(shape, strides, register.dtype)


def _unboxed(region: Any, *args: Any) -> Any:
    return region(list(args))


def _can_run(call: Instruction) -> bool:
    """Not what communicates or is the user's; nor what reads indices, whose values decide its time."""
    if call.work or needs_host(call) or not any(call.outputs):
        return False
    if call.op and _TRUSTING.search(str(call.op.node.target)):
        return False
    are_plain = all(x.dtype.is_floating_point or x.dtype is torch.bool for x in call.inputs)
    return are_plain and not any(isinstance(argument, RuntimeArg) for argument in call.args)


def _resolved(arguments: Any, operands: Sequence[Any], hints: Hints) -> Any:
    def value(item: Any) -> Any:
        if isinstance(item, Slot):
            return operands[item.index]
        return evaluate(item, hints) if isinstance(item, sympy.Basic) else item

    return fx.node.map_aggregate(arguments, value)


def _prepared(
    call: Instruction, operands: Sequence[_Operand], hints: Hints, device: torch.device, is_heavy: bool
) -> Callable[[], Any]:
    assert callable(call.function)
    args, kwargs = _resolved((call.args, call.kwargs), [x.made_up(device, is_heavy) for x in operands], hints)
    if is_heavy and device.type == "cpu":
        torch.ones(_CACHE_BYTES, dtype=torch.uint8, device=device)  # A step finds its weights out of the cache too.
    return partial(call.function, *args, **kwargs)


def _tried(prepare: Callable[[], Any], does_work: bool) -> _Findings:
    """A first run, in which libraries also choose their algorithms. What fails keeps its predicted time."""
    try:
        made = (call := prepare())()
    except Exception:
        return _Findings()
    results = made if isinstance(made, list | tuple) else [made]
    ends = [x for x in (*call.args[:1], *results[:1]) if isinstance(x, Tensor)]
    is_view = len(ends) == 2 and ends[0].untyped_storage() is ends[1].untyped_storage() and not does_work
    return _Findings([y.stride() if isinstance(y, Tensor) else None for y in results], is_view)
