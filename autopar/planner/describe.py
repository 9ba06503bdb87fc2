"""Write a candidate down as a ``Plan``, in the user's names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from autopar.ir.layout.sizes import evaluate
from autopar.ir.layout.spec import ShardingSpec
from autopar.plan import Plan
from autopar.plan.record import Alternative, BlockPlan, ParamPlan
from autopar.planner.budget import BudgetSearch, Candidate
from autopar.planner.formulation import Formulation, ParameterKind
from autopar.planner.pricing import MIB
from autopar.space.space import Decisions, Policy

MAX_ALTERNATIVES = 8
_INDICES = (torch.int64, torch.int32)


def describe(search: BudgetSearch, candidate: Candidate, **known: Any) -> Plan:
    """``known`` are the fields that depend on the request, or on the search as a whole."""
    model, memory, timing = search.model, candidate.memory, candidate.simulator.timing
    space, grid, accounts, decisions = model.space, model.space.grid, timing.activities, candidate.simulator.decisions
    rows = search.rows.names  # The builder has them only once they are asked for.
    totals = model.builder.totals(candidate.units)
    kernel_times, launches = model.pricing.kernels(decisions)
    flops = sum(float(evaluate(m.op.operator.rule.flops, space.hints)) * m.count for m in space.groups.members)
    buffers = {space.joint.output_names[index] for index in space.joint.whole_outputs}
    extras = cache(partial(_extras, model, candidate.units, totals, rows))
    params = dict(each for kind in model.kinds for each in _parameters(model, decisions, kind, extras))
    inputs = {source.name: node.meta["value"] for node, source in space.joint.sources.items() if source.kind == "input"}
    return Plan(
        inputs={key: tuple(evaluate(size, space.hints) for size in meta.shape) for key, meta in inputs.items()},
        peak_memory=memory.peak_bytes,
        solve_seconds=0.0,
        fallbacks=tuple(sorted({str(op.node.target) for op in space.nodes.ops if not op.operator.has_rule})),
        params={parameter.name: params[parameter.name] for parameter in space.nodes.parameters},
        blocks=tuple(_blocks(model, decisions, accounts.block_times)),
        collectives=accounts.collectives,
        replicated=accounts.replicated,
        memory_parts=memory.parts,
        peak_at=memory.place,
        host_memory=memory.host_bytes,
        host_activations=memory.host_activations,
        output_times={name: time_s for name, time_s in accounts.output_times.items() if name not in buffers},
        stages=grid.stages,
        microbatches=grid.microbatches,
        tokens=_tokens(model) * model.options.accumulation,
        flops=flops * model.options.accumulation,
        kernel_times=kernel_times,
        launches=launches,
        **timing.facts(memory),
        **known,
    )


def _tokens(model: Formulation) -> int:
    """A sample's real ones, or else the elements of the largest input of integers that has rows and positions."""
    joint = model.space.joint
    if joint.packings and joint.packings[0].lengths:
        return max(sum(packing.lengths) for packing in joint.packings)
    metas = (node.meta["value"] for node in joint.rows)
    return max((m.numel(joint.hints) for m in metas if m.ndim == 2 and m.dtype in _INDICES), default=0)


def _blocks(model: Formulation, decisions: Decisions, times_s: Mapping[int, float]) -> Iterator[BlockPlan]:
    space = model.space
    typical = {block: family.typical for family in model.families for block in family.blocks}
    for number, (block, level) in enumerate(zip(space.blocks, decisions.levels, strict=True)):
        saved = space.saving(typical[number], level).saved
        saved_bytes = sum(model.pricing.size_bytes(value.meta, decisions.spec(space.held(value))) for value in saved)
        stage = model.chunks.staging.stage_of(number)
        flags = (number in decisions.offloaded, number in decisions.tiled)
        yield BlockPlan(block.name, block.family, level, times_s[number], saved_bytes, stage, *flags)


def _zero_stage(policy: Policy, in_use: ShardingSpec) -> int:
    if set(policy.storage.split_axes) <= set(in_use.split_axes):
        return 0
    return 3 if not policy.keep else 1 if policy.defer else 2


def _parameters(
    model: Formulation, decisions: Decisions, kind: ParameterKind, extras: Callable[[int], list[tuple[float, int]]]
) -> Iterator[tuple[str, ParamPlan]]:
    port, policies = kind.in_use, [decisions.policies[parameter.name] for parameter in kind.parameters]
    spec = decisions.spec(port)
    others = [(spec, *each) for each in zip(kind.policies, extras(kind.side.choice), strict=True)]
    if port.group is not None:
        layouts = zip(port.specs, extras(model.groups[port.group].choice), strict=True)
        others += [(layout, policies[0], extra) for layout, extra in layouts if layout != spec]
    changes = [Alternative(layout, p.storage, _zero_stage(p, layout), p.offload, *extra) for layout, p, extra in others]
    alternatives = {policy: _distinct(changes, spec, policy) for policy in set(policies)}
    for parameter, policy in zip(kind.parameters, policies, strict=True):
        assert parameter.source is not None
        plan = ParamPlan(
            shape=kind.meta.shape,
            dtype=str(kind.stored.dtype).removeprefix("torch."),
            spec=spec,
            storage=policy.storage.with_stages(kind.stages) if model.space.grid.is_staged else policy.storage,
            zero=_zero_stage(policy, spec),
            offload=policy.offload,
            keep=policy.keep,
            defer=policy.defer,
            trainable=parameter.source.requires_grad,
            aliases=parameter.source.aliases,
            alternatives=alternatives[policy],
            residency=policy.residency,
        )
        yield parameter.name, plan


def _distinct(changes: Sequence[Alternative], spec: ShardingSpec, policy: Policy) -> tuple[Alternative, ...]:
    """The fastest of each sort, but for what was chosen."""
    own, distinct = (spec, policy.storage, _zero_stage(policy, spec), policy.offload), {}
    for other in sorted(changes, key=lambda other: other.extra_time)[::-1]:
        if (other.spec, other.storage, other.zero, other.offload) != own:
            distinct[other.spec, other.zero, other.offload, len(other.storage.split_axes)] = other
    return tuple(sorted(distinct.values(), key=lambda other: other.extra_time))[:MAX_ALTERNATIVES]


def _extras(
    model: Formulation, units: Sequence[np.ndarray], now: Mapping[str, float], rows: Sequence[str], choice: int
) -> list[tuple[float, int]]:
    """The seconds and bytes that each option of a choice would add to the totals ``now``."""
    changes = {name: values.tolist() for name, values in model.builder.changes(units, choice).items()}
    time_s, peak_mib, found = model.time_s(now), max(now.get(row, 0) for row in rows), []
    for option in range(model.builder.sizes[choice]):
        then = {**now, **{name: now.get(name, 0) + values[option] for name, values in changes.items()}}
        extra_mib = max(then.get(row, 0) for row in rows) - peak_mib
        found.append((model.time_s(then) - time_s, round(extra_mib * MIB)))
    return found
