"""What one option of one operator costs a rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Hints, evaluate
from autopar.ir.layout.spec import MeshShape, ShardingSpec
from autopar.job.hardware.cluster import Cluster
from autopar.ops.rules.algorithm import KernelKind, Work
from autopar.ops.rules.options import Operator, Option
from autopar.ops.rules.rank import expand

FUSED_SHARE = 0.5
"""The share of pointwise operators' time that is left after Inductor has fused them."""
HOST_WAIT_S = 8e-4
"""What a GPU idles when its host has waited for it, until the host is ahead again. Measured with ``bench.gpu``."""


class OptionCost(NamedTuple):
    compute_s: float
    blocking_s: float
    """Communication that its algorithm waits for."""
    scratch_bytes: int


def local_bytes(meta: TensorMeta, spec: ShardingSpec, mesh: MeshShape, hints: Hints) -> int:
    """On the rank that holds the most."""
    return meta.dtype.itemsize * math.prod(evaluate(size, hints) for size in spec.local_shape(meta.shape, mesh))


def option_cost(
    operator: Operator, option: Option, mesh: MeshShape, cluster: Cluster, hints: Hints, is_fused: bool
) -> OptionCost:
    """``mesh`` is the one that the option is for: the cluster's, or one stage's, and then the micro-batches."""
    if option.algorithm is None and operator.rule.expand is None:
        return own_cost(operator, option, mesh, cluster, hints, is_fused)
    costs = [
        work_cost(part.work, cluster, hints)
        if part.work
        else own_cost(operator, option, mesh, cluster, hints, is_fused)
        for part in expand(operator.view(option, mesh), torch.device(cluster.device_type)).parts
    ]
    compute_s, blocking_s, scratch_bytes = zip(*costs, strict=True)
    return OptionCost(sum(compute_s), sum(blocking_s), max(scratch_bytes))


def work_cost(work: Work, cluster: Cluster, hints: Hints) -> OptionCost:
    """Of one part of an algorithm."""
    flops, moved = (evaluate(amount, hints) / max(work.kernels, 1) for amount in (work.flops, work.moved_bytes))
    if work.results:
        flops *= cluster.kernels.product_waste(evaluate(work.results, hints) // work.kernels, (), work.dtype)
    compute_s = work.kernels * cluster.kernel_time(flops, moved, work.dtype, work.kind)
    times_s = [0.0, 0.0]
    for kind, axis, size_bytes, repeats, is_overlapped in work.traffic:
        times_s[is_overlapped] += repeats * cluster.collective_time(kind, axis, evaluate(size_bytes, hints))
    hidden_s = min(times_s[1] * cluster.overlap, compute_s)
    waits_s = work.host_waits * HOST_WAIT_S * (cluster.device_type != "cpu")
    return OptionCost(compute_s + waits_s, sum(times_s) - hidden_s, int(evaluate(work.scratch_bytes, hints)))


def own_cost(
    operator: Operator, option: Option, mesh: MeshShape, cluster: Cluster, hints: Hints, is_fused: bool
) -> OptionCost:
    """Of the rule's local call."""
    call, rule = operator.call, operator.rule
    if operator.is_view:
        return OptionCost(0.0, 0.0, 0)
    operands = [local_bytes(meta, spec, mesh, hints) for meta, spec in zip(call.operands, option.inputs, strict=True)]
    results = [local_bytes(m, spec, mesh, hints) for m, spec in zip(call.results, option.outputs, strict=True) if m]
    moved = sum(results) + (min(sum(operands), sum(results)) if rule.reads == "result" else sum(operands))
    flops = float(evaluate(rule.flops, hints))
    if flops:
        for letter, size in operator.view(option, mesh).split_sizes().items():
            flops *= evaluate(size, hints) / evaluate(operator.equation.sizes[letter], hints)
    dtype = next((meta.dtype for meta in call.operands if meta.dtype.is_floating_point), torch.float32)
    flops *= _waste(operator, option, mesh, cluster, hints, dtype) if flops else 1
    compute_s = cluster.kernel_time(flops, moved, dtype, kernel_kind(operator))
    scratch_bytes = own_scratch(operator, option, mesh, cluster.device_type, hints)
    return OptionCost(compute_s * (FUSED_SHARE if is_fused and operator.is_aten_pointwise else 1), 0.0, scratch_bytes)


def own_scratch(operator: Operator, option: Option, mesh: MeshShape, device_type: str, hints: Hints) -> int:
    """The bytes that the rule's local call holds while it runs, beside its operands and results."""
    if not (scratch := operator.rule.scratch):
        return 0
    metas, specs = (*operator.call.operands, *operator.call.results), (*option.inputs, *option.outputs)
    tensors = [(meta, spec) for meta, spec in zip(metas, specs, strict=True) if meta]
    if not callable(scratch):
        return int(scratch * max(local_bytes(meta, spec, mesh, hints) for meta, spec in tensors))
    shapes = [tuple(evaluate(size, hints) for size in spec.local_shape(meta.shape, mesh)) for meta, spec in tensors]
    return scratch(shapes, device_type)


def kernel_kind(operator: Operator) -> KernelKind:
    return operator.rule.kind if operator.rule.flops != 0 else "memory"


def _waste(
    operator: Operator, option: Option, mesh: MeshShape, cluster: Cluster, hints: Hints, dtype: torch.dtype
) -> float:
    """How much more arithmetic than its own a call of this rank's shapes occupies."""
    call, kind = operator.call, operator.rule.kind

    def shapes(metas: Sequence[TensorMeta | None], specs: Sequence[ShardingSpec]) -> list[list[int]]:
        pairs = zip(metas, specs, strict=True)
        return [[evaluate(size, hints) for size in spec.local_shape(m.shape, mesh)] for m, spec in pairs if m]

    operands = shapes(call.operands, option.inputs)
    if kind == "attention":
        heads = [shape[2:] for shape in operands if len(shape) == 4] or [[2**31, 128]]
        return cluster.kernels.attention_waste(max(keys for keys, _ in heads), heads[0][1])
    if kind != "matmul" or not (results := shapes(call.results, option.outputs)):
        return 1.0
    # A product's last dimension is a weight's, whichever of a layer's three products it is. Rows may be any number.
    return cluster.kernels.product_waste(math.prod(results[0]), results[0][-1:], dtype)
