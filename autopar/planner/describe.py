"""Write a candidate down as a ``Plan``, in the user's names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from autopar.ir.layout.sizes import evaluate
from autopar.ir.layout.spec import ShardingSpec
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.plan.record import Alternative, BlockPlan, ParamPlan
from autopar.planner.budget import BudgetSearch, Candidate
from autopar.planner.formulation import Formulation, ParameterClass
from autopar.planner.peaks import row_name
from autopar.planner.pricing import MIB
from autopar.space.recompute import elements
from autopar.space.space import Policy

MAX_ALTERNATIVES = 8
_INDICES = (torch.int64, torch.int32)


def settings_of(options: Options) -> dict[str, Any]:
    plain = ("batch", "master_weights", "optimizer_states", "accumulation", "backend", "statistics")
    steering = ("memory", "host_memory", "shard_param_frac", "recompute", "offload", "bucket_mb", "cuda_graphs")
    dtypes = {name: getattr(options, name) for name in ("precision", "reduce_dtype")}
    return {
        **{name: getattr(options, name) for name in (*plain, *steering)},
        **{name: dtype and str(dtype).removeprefix("torch.") for name, dtype in dtypes.items()},
        **({"precision": "fp8" if options.float8 == "tensorwise" else "fp8-rowwise"} if options.float8 else {}),
        "outputs": None if options.outputs is None else list(options.outputs),
        "pins": {pattern: str(spec) for pattern, spec in options.pins.items()},
    }


def describe(search: BudgetSearch, candidate: Candidate, **known: Any) -> Plan:
    """``known`` are the fields that depend on the request, or on the search as a whole."""
    model, memory, timing = search.model, candidate.memory, candidate.simulator.timing
    space, grid, accounts = model.space, model.space.grid, timing.activities
    totals, rows = model.builder.totals(candidate.units), [row_name(row) for row in search.rows()]
    kernel_times, launches = model.pricing.kernels(candidate.simulator.decisions)
    flops = sum(float(evaluate(m.op.operator.rule.flops, space.hints)) * m.count for m in space.groups.members)
    buffers = {space.joint.output_names[index] for index in space.joint.whole_outputs}
    params: dict[str, ParamPlan] = {}
    for kind in model.kinds:
        params.update(_Parameters(model, candidate, kind, totals, rows).plans())
    inputs = {source.name: node.meta["value"] for node, source in space.joint.sources.items() if source.kind == "input"}
    return Plan(
        inputs={key: tuple(evaluate(size, space.hints) for size in meta.shape) for key, meta in inputs.items()},
        peak_memory=memory.peak_bytes,
        solve_seconds=0.0,
        fallbacks=tuple(sorted({str(op.node.target) for op in space.nodes.ops if not op.operator.has_rule})),
        params={parameter.name: params[parameter.name] for parameter in space.nodes.parameters},
        blocks=tuple(_blocks(model, candidate)),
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
    return max((elements(m, joint.hints) for m in metas if m.ndim == 2 and m.dtype in _INDICES), default=0)


def _blocks(model: Formulation, candidate: Candidate) -> Iterator[BlockPlan]:
    space, decisions, times_s = (
        model.space,
        candidate.simulator.decisions,
        candidate.simulator.timing.activities.block_times,
    )
    typical = {block: family.typical for family in model.families for block in family.blocks}
    for number, (block, level) in enumerate(zip(space.blocks, decisions.levels, strict=True)):
        saved = space.saving(typical[number], level).saved
        saved_bytes = sum(model.pricing.size_bytes(value.meta, decisions.spec(space.held(value))) for value in saved)
        stage = model.chunks.staging.stage_of(number)
        flags = (number in decisions.offloaded, number in decisions.tiled)
        yield BlockPlan(block.name, block.family, level, times_s[number], saved_bytes, stage, *flags)


def zero_stage(policy: Policy, in_use: ShardingSpec) -> int:
    if set(policy.storage.split_axes) <= set(in_use.split_axes):
        return 0
    return 3 if not policy.keep else 1 if policy.defer else 2


class _Parameters:
    def __init__(
        self,
        model: Formulation,
        candidate: Candidate,
        kind: ParameterClass,
        totals: Mapping[str, float],
        rows: Sequence[str],
    ) -> None:
        self._model, self._candidate, self._kind, self._totals, self._rows = model, candidate, kind, totals, rows
        self._spec = candidate.simulator.decisions.spec(kind.in_use)

    def plans(self) -> Iterator[tuple[str, ParamPlan]]:
        kind = self._kind
        changes = [*self._other_policies(), *self._other_layouts()]
        changes.sort(key=lambda alternative: alternative.extra_time)
        policies = self._candidate.simulator.decisions.policies
        others = {policy: self._distinct(changes, policy) for policy in {policies[p.name] for p in kind.parameters}}
        for parameter in kind.parameters:
            assert parameter.source is not None
            policy = policies[parameter.name]
            yield (
                parameter.name,
                ParamPlan(
                    shape=kind.meta.shape,
                    dtype=str(kind.stored.dtype).removeprefix("torch."),
                    spec=self._spec,
                    storage=policy.storage.with_stages(kind.stages)
                    if self._model.space.grid.is_staged
                    else policy.storage,
                    zero=zero_stage(policy, self._spec),
                    offload=policy.offload,
                    keep=policy.keep,
                    defer=policy.defer,
                    trainable=parameter.source.requires_grad,
                    aliases=parameter.source.aliases,
                    alternatives=others[policy],
                    residency=policy.residency,
                ),
            )

    def _distinct(self, changes: Sequence[Alternative], policy: Policy) -> tuple[Alternative, ...]:
        own, distinct = (self._spec, policy.storage, zero_stage(policy, self._spec), policy.offload), {}
        for other in reversed(changes):
            if (other.spec, other.storage, other.zero, other.offload) != own:
                distinct[other.spec, other.zero, other.offload, len(other.storage.split_axes)] = other
        return tuple(sorted(distinct.values(), key=lambda other: other.extra_time))[:MAX_ALTERNATIVES]

    def _other_policies(self) -> Iterator[Alternative]:
        extras = self._extras(self._kind.side.choice)
        for policy, extra in zip(self._kind.policies, extras, strict=True):
            yield Alternative(self._spec, policy.storage, zero_stage(policy, self._spec), policy.offload, *extra)

    def _other_layouts(self) -> Iterator[Alternative]:
        port = self._kind.in_use
        if port.group is not None:
            policy = self._candidate.simulator.decisions.policies[self._kind.parameters[0].name]
            for spec, extra in zip(port.specs, self._extras(self._model.groups[port.group].choice), strict=True):
                if spec != self._spec:
                    yield Alternative(spec, policy.storage, zero_stage(policy, spec), policy.offload, *extra)

    def _extras(self, choice: int) -> Iterator[tuple[float, int]]:
        """The seconds and bytes that each option of a choice would add."""
        model, now = self._model, self._totals
        changes = {
            name: values.tolist() for name, values in model.builder.changes(self._candidate.units, choice).items()
        }
        time_s, peak_mib = model.time_s(now), max(now.get(row, 0) for row in self._rows)
        for option in range(model.builder.sizes[choice]):
            then = {**now, **{name: now.get(name, 0) + values[option] for name, values in changes.items()}}
            extra_mib = max(then.get(row, 0) for row in self._rows) - peak_mib
            yield model.time_s(then) - time_s, round(extra_mib * MIB)
