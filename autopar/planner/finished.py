"""A finished plan, simulated again: for other sizes, options or prices, and with CUDA graphs."""

from __future__ import annotations

import math
from dataclasses import replace

from autopar.base.errors import InfeasibleError
from autopar.base.garbage import collected_rarely
from autopar.base.units import format_bytes
from autopar.codegen.accumulate import products_add
from autopar.ir.graph import Joint
from autopar.ir.layout.sizes import Hints
from autopar.job.hardware.cluster import Cluster
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.planner import widths
from autopar.planner.constraints import Storage
from autopar.planner.simulator import Simulator, first_rank
from autopar.planner.simulator.memory import Memory, with_graph_pools
from autopar.planner.stored import decided, pricing_of, restore
from autopar.space.loop import CouplingError

HOST_S_PER_OPERATOR = 1e-4
"""What a slow host takes for an operator of generated code, its share of the collectives included."""


def reused(
    plan: Plan, joint: Joint, options: Options, storage: Storage | None, reserved_bytes: int
) -> tuple[Plan, Memory] | None:
    """The given plan at its own widths, if it is for this graph."""
    own = widths.widths_of(joint)
    widths.adopt_widths(joint, plan)
    if (same := _as_it_is(plan, joint, options, storage, reserved_bytes)) is None:
        widths.set_widths(joint, own)
    return same


def _as_it_is(
    plan: Plan, joint: Joint, options: Options, storage: Storage | None, reserved_bytes: int
) -> tuple[Plan, Memory] | None:
    """Its peak is simulated anew, since options and files change."""
    for name, (spec, offload) in (storage or {}).items():
        own, layout = plan.params[name], spec.normalized(plan.layout_mesh)
        if own.storage != layout or offload not in (own.offload, own.offload and own.residency):
            return None
    try:
        if restore(pricing_of(joint, plan, options).space, plan) is None:
            return None
    except CouplingError:
        return None
    memory = _simulated(joint, plan, options, joint.hints, reserved_bytes)
    budget = options.memory or plan.budget
    if memory.peak_bytes > budget and (options.memory is not None or memory.peak_bytes > plan.peak_memory * 1.05):
        raise InfeasibleError(
            f"The plan peaks at {format_bytes(memory.peak_bytes)} per rank, but "
            f"{'`memory`' if options.memory else 'its budget'} is {format_bytes(budget)}. "
            "Raise `memory`, or leave `plan` out to solve for this budget.",
            memory.peak_bytes,
        )
    if options.host_memory and memory.host_bytes > options.host_memory:
        raise InfeasibleError(
            f"Host memory is short: the plan keeps {format_bytes(memory.host_bytes)} per rank there, but `host_memory` "
            f"is {format_bytes(options.host_memory)}. Raise it, or leave `plan` out to solve for this budget.",
            memory.peak_bytes,
        )
    return (plan if memory.peak_bytes == plan.peak_memory else _with_memory(plan, memory)), memory


def with_cuda_graphs(joint: Joint, plan: Plan, memory: Memory, options: Options) -> Plan:
    """``cuda_graphs="auto"`` turns them on where nothing is offloaded, and their memory is to spare.

    A recording cannot start a stage's gathers early, nor add gradients within their products. Packed tokens must be
    rounded up to fit one, and gradients that no collective takes must be copied out of it. So those replay only where
    a slow host would not keep up with the kernels.
    """
    host_share = plan.launches * HOST_S_PER_OPERATOR / max(sum(plan.kernel_times.values()), 1e-9)
    trained = sum(math.prod(each.shape) for each in plan.params.values() if each.trainable)
    copy_s = 8 * trained / plan.cluster.memory_bandwidth * (math.prod(plan.mesh) == 1)
    is_hindered = joint.packings or plan.stages > 1 or products_add(options, plan.microbatches)
    if (is_hindered or copy_s > plan.step_time / 100) and host_share < 1:
        return plan
    fullest = with_graph_pools(memory)
    is_decided = options.cuda_graphs is not None or plan.settings.get("cuda_graphs") is True
    if is_decided or plan.host_memory or fullest.peak_bytes > (options.memory or plan.budget):
        return plan
    curve = tuple((time_s, level + fullest.parts["CUDA graphs"]) for time_s, level in plan.memory_curve)
    return replace(_with_memory(plan, fullest), settings={**plan.settings, "cuda_graphs": True}, memory_curve=curve)


@collected_rarely()
def repriced(joint: Joint, plan: Plan, cluster: Cluster, options: Options) -> Plan:
    """The same decisions, with the times that they take under other corrections."""
    plan = replace(plan, cluster=cluster)
    simulator = _simulator(joint, plan, options)
    memory = simulator.memory(joint.hints, plan.memory_parts.get("other", 0))
    times, accounts = simulator.timing.facts(memory), simulator.timing.activities
    extra_bytes = plan.memory_parts.get("CUDA graphs", 0) - memory.parts.get("CUDA graphs", 0)
    stages = zip(times["stage_plans"], plan.stage_plans, strict=True)
    times["stage_plans"] = tuple(replace(new, peak_memory=old.peak_memory) for new, old in stages)
    times["memory_curve"] = tuple((time_s, level + extra_bytes) for time_s, level in times["memory_curve"])
    blocks = tuple(replace(block, compute_time=accounts.block_times[n]) for n, block in enumerate(plan.blocks))
    kernel_times = simulator.pricing.kernels(simulator.decisions)[0]
    return replace(plan, blocks=blocks, replicated=accounts.replicated, kernel_times=kernel_times, **times)


def peak_memory(joint: Joint, plan: Plan, options: Options, hints: Hints) -> int:
    """The plan's peak when the sizes that vary have other values."""
    return _simulated(joint, plan, options, hints, plan.memory_parts.get("other", 0)).peak_bytes


def resolved(options: Options, plan: Plan) -> Options:
    """With the plan's answer to ``cuda_graphs="auto"``."""
    asked = options.cuda_graphs
    return replace(options, cuda_graphs=plan.settings.get("cuda_graphs") is True if asked is None else asked)


def _simulator(joint: Joint, plan: Plan, options: Options) -> Simulator:
    space, decisions = decided(joint, plan, options)
    return Simulator(pricing_of(joint, plan, options), first_rank(space, plan.cluster, options), decisions, options)


def _simulated(joint: Joint, plan: Plan, options: Options, hints: Hints, reserved_bytes: int) -> Memory:
    key = (Simulator, id(plan), id(options))
    if key not in joint.analyses:
        joint.analyses[key] = (plan, options, _simulator(joint, plan, resolved(options, plan)))
    return joint.analyses[key][-1].memory(hints, reserved_bytes)


def _with_memory(plan: Plan, memory: Memory) -> Plan:
    stages = zip(plan.stage_plans, memory.stages, strict=False)
    return replace(
        plan,
        peak_memory=memory.peak_bytes,
        memory_parts=memory.parts,
        peak_at=memory.place,
        stage_plans=tuple(replace(stage, peak_memory=own.peak_bytes) for stage, own in stages),
    )
