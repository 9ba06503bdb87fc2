"""The plan of a model whose forward runs as Python: the sum of its compiled children's."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from autopar.ir.layout.spec import ShardingSpec
from autopar.job.hardware.cluster import Cluster
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.plan.record import ParamPlan
from autopar.state.parameters.masters import is_offloaded, storage_of
from autopar.state.tensors.dtensors import local_of


def combined_plan(
    model: nn.Module, parts: Mapping[str, tuple[Plan, int]], reasons: Sequence[str], cluster: Cluster, options: Options
) -> Plan:
    """``parts`` has each child's plan and its calls per forward. The Python's own work and memory are not counted."""
    plans = [plan for plan, _ in parts.values()]
    times: Counter[str] = Counter()
    for plan, calls in parts.values():
        times.update({part: time_s * calls for part, time_s in plan.time_parts.items()})
    memory = _memory_parts(model, parts, options)
    return Plan(
        mesh=cluster.shape,
        cluster=cluster,
        strategy=str(options.strategy),
        model=type(model).__name__,
        inputs={},
        settings={**(plans[0].settings if plans else {}), "batch": options.batch},
        step_time=sum(times.values()),
        peak_memory=sum(memory.values()),
        budget=options.memory or cluster.memory,
        comm_bytes=sum(plan.comm_bytes * calls for plan, calls in parts.values()),
        gap=max((plan.gap for plan in plans), default=0.0),
        status="feasible",
        solve_seconds=sum({id(plan): plan.solve_seconds for plan in plans}.values()),
        fallbacks=tuple(dict.fromkeys([*reasons, *(name for plan in plans for name in plan.fallbacks)])),
        params=_params(model, parts),
        blocks=(),
        collectives=tuple(
            dataclasses.replace(
                found,
                subject=f"{name}.{found.subject}".rstrip("."),
                count=found.count * calls,
                bytes_sent=found.bytes_sent * calls,
                time=found.time * calls,
            )
            for name, (plan, calls) in parts.items()
            for found in plan.collectives
            if calls
        ),
        replicated=(),
        time_parts=dict(times),
        memory_parts=memory,
        peak_at="the end of forward",
        host_memory=sum(plan.host_memory for plan in plans),
        host_activations=sum(plan.host_activations for plan in plans),
        memory_curve=(),
        timeline=(),
        output_times={},
        decisions={},
    )


def _params(model: nn.Module, parts: Mapping[str, tuple[Plan, int]]) -> dict[str, ParamPlan]:
    planned = {f"{prefix}.{name}": p for prefix, (plan, _) in parts.items() for name, p in plan.params.items()}
    names: dict[Any, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    params = {}
    for parameter, (name, *aliases) in names.items():
        storage, offload = storage_of(parameter)
        dtype, whole = str(parameter.dtype).removeprefix("torch."), ShardingSpec.replicated(parameter.ndim)
        gathered = ParamPlan(tuple(parameter.shape), dtype, whole, storage, 0 if storage.is_replicated else 2, offload)
        found = next((planned[key] for key in (name, *aliases) if key in planned), gathered)
        params[name] = dataclasses.replace(found, trainable=parameter.requires_grad, aliases=tuple(aliases))
    return params


def _memory_parts(model: nn.Module, parts: Mapping[str, tuple[Plan, int]], options: Options) -> dict[str, int]:
    on_device: list[Any] = [p for p in model.parameters() if not is_offloaded(p)]  # type: ignore[arg-type]
    trainable_bytes = sum(local_of(p).nbytes for p in on_device if p.requires_grad)
    return {
        "parameters": sum(local_of(p).nbytes for p in on_device),
        "gradients": trainable_bytes,
        "optimizer state": round(trainable_bytes * options.optimizer_states),
        "activations": sum(block.saved_bytes * calls for plan, calls in parts.values() for block in plan.blocks),
    }
