"""What a GPU waits for its host, which runs a step's Python ahead of it.

The search leaves this out. The host's work is counted in multiples of its time to launch an empty kernel, as profiles
of ``bench.gpu`` show them.
"""

from __future__ import annotations

from dataclasses import replace

from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.planner.finished import resolved

HOST_WAIT = "waiting for the host"
_BEFORE_CALL, _BEFORE_CALL_PER_PARAMETER = 100, 1.5
"""The meeting, the guards and reading the weights."""
_PER_GRADIENT, _PER_UPDATE, _PER_COLLECTIVE = 4, 4, 2
_PER_OPERATOR = {"eager": 8, "inductor": 12}
"""With its views, in a call that replays no CUDA graph."""


def with_host_wait(plan: Plan, options: Options) -> Plan:
    """The device idles until a step's first kernel, as the loop has read the last loss. Then the slower one counts."""
    if plan.cluster.device_type != "cuda":
        return plan
    parts = {name: time_s for name, time_s in plan.time_parts.items() if name != HOST_WAIT}
    trained = sum(param.trainable for param in plan.params.values()) / plan.stages
    before = _BEFORE_CALL + _BEFORE_CALL_PER_PARAMETER * len(plan.params)
    collectives = sum(c.count * (plan.microbatches if c.role == "layout change" else 1) for c in plan.collectives)
    operators = 0 if resolved(options, plan).cuda_graphs else plan.launches * plan.microbatches
    launching = (_PER_COLLECTIVE * collectives + _PER_OPERATOR[options.backend] * operators) / plan.stages
    whole = options.accumulation * (before + launching + _PER_GRADIENT * trained) + _PER_UPDATE * trained
    issue_s, device_s = plan.cluster.kernels.issue_s, sum(parts.values())
    parts[HOST_WAIT] = max(before * issue_s, whole * issue_s - device_s)
    step_s = sum(parts.values())
    return replace(plan, step_time=step_s, time_parts=parts, bubble=parts.get("bubble", 0) / (step_s or 1))
