"""What launching a step costs a GPU: the waits for its host's Python, and the gradients' copies out of CUDA graphs.

The search leaves this out. The host's work is counted in multiples of its time to launch an empty kernel, as profiles
of ``bench.gpu`` show them.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.plan.record import ParamPlan
from autopar.planner.finished import resolved

_WAIT, _COPIES = "waiting for the host", "copies from CUDA graphs"
_BEFORE_CALL, _BEFORE_CALL_PER_PARAMETER = 100, 1.5
"""The meeting, the guards and reading the weights."""
_PER_GRADIENT, _PER_UPDATE, _PER_COLLECTIVE = 4, 4, 2
_PER_OPERATOR = {"eager": 8, "inductor": 12}
"""With its views, in a call that replays no CUDA graph."""


def with_host_wait(plan: Plan, options: Options) -> Plan:
    """The device idles until a step's first kernel, as the loop has read the last loss. Then the slower one counts."""
    if plan.cluster.device_type != "cuda":
        return plan
    parts = {name: time_s for name, time_s in plan.time_parts.items() if name not in (_WAIT, _COPIES)}
    gradients = [_local_bytes(param, plan) for param in plan.params.values() if param.trainable]
    if is_replayed := resolved(options, plan).cuda_graphs:
        parts[_COPIES] = 2 * options.accumulation * sum(gradients) / plan.stages / plan.cluster.memory_bandwidth
    trained = len(gradients) / plan.stages
    before = _BEFORE_CALL + _BEFORE_CALL_PER_PARAMETER * len(plan.params)
    collectives = sum(c.count * (plan.microbatches if c.role == "layout change" else 1) for c in plan.collectives)
    operators = 0 if is_replayed else plan.launches * plan.microbatches
    launching = (_PER_COLLECTIVE * collectives + _PER_OPERATOR[options.backend] * operators) / plan.stages
    whole = options.accumulation * (before + launching + _PER_GRADIENT * trained) + _PER_UPDATE * trained
    issue_s, device_s = plan.cluster.kernels.issue_s, sum(parts.values())
    # Packed tokens make the host wait for their count in each call's loss, and backward then starts from behind too.
    starts = 1 + options.accumulation * bool(plan.decisions.get("widths"))
    parts[_WAIT] = max(starts * before * issue_s, whole * issue_s - device_s)
    step_s = sum(parts.values())
    return replace(plan, step_time=step_s, time_parts=parts, bubble=parts.get("bubble", 0) / (step_s or 1))


def _local_bytes(param: ParamPlan, plan: Plan) -> float:
    shards = math.prod(plan.layout_mesh[axis] for axis in param.storage.split_axes)
    return math.prod(param.shape) * getattr(torch, param.dtype).itemsize / shards
