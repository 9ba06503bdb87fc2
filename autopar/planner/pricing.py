"""Times and sizes of a space's options and conversions on a cluster, each worked out once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from autopar.codegen.code import Instruction
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.convert import LOCAL_KINDS, Step, localize, needs_packing
from autopar.ir.layout.spec import ShardingSpec
from autopar.job.hardware.cluster import Cluster
from autopar.ops.rules.options import Operator, Option
from autopar.space.costs import OptionCost, kernel_kind, local_bytes, option_cost, own_cost, work_cost
from autopar.space.space import Decisions, Space
from autopar.space.tiles import TILES

MIB = 2**20
CALLS_PER_STEP, CALLS_PER_PARAMETER = 1200, 30
"""A step's bookkeeping in empty operators, by ``bench.cpu``'s CPU time. It runs once, so its code is never cached."""


class TransferTime(NamedTuple):
    traffic_s: float
    """On the links, which compute may hide."""
    copies_s: float
    """Casts and packing, which take the device's memory bandwidth from compute."""


class Pricing:
    def __init__(self, space: Space, cluster: Cluster, is_fused: bool) -> None:
        self.space, self.cluster, self.is_fused = space, cluster, is_fused
        self._options: dict[Option, OptionCost] = {}
        self._bytes: dict[tuple[TensorMeta, ShardingSpec], int] = {}
        self._transfers: dict[tuple, TransferTime] = {}
        metas = [parameter.meta for parameter in space.nodes.parameters]
        self._whole_bytes = np.array([self.size_bytes(meta, ShardingSpec.replicated(meta.ndim)) for meta in metas])
        self._model_bytes = max(int(self._whole_bytes.sum()), 1)

    def option(self, operator: Operator, option: Option) -> OptionCost:
        if option not in self._options:
            mesh = (*self.space.mesh, TILES)[: len(option.uses)]
            self._options[option] = option_cost(operator, option, mesh, self.cluster, self.space.hints, self.is_fused)
        return self._options[option]

    def instruction(self, instruction: Instruction) -> OptionCost:
        """Of one that computes an operator, or a part of its algorithm."""
        op, option, space = instruction.op, instruction.tile or instruction.option, self.space
        assert op is not None and option is not None
        if instruction.work is not None:
            return work_cost(instruction.work, self.cluster, space.hints)
        if option.algorithm is None:
            return self.option(op.operator, option)
        return own_cost(op.operator, option, space.mesh, self.cluster, space.hints, self.is_fused)

    def kernels(self, decisions: Decisions) -> tuple[dict[str, float], int]:
        """The seconds of each kind of kernel in one micro-batch, recomputed ones included, and how many there are."""
        space, counts = self.space, Counter[tuple[Operator, Option]]()
        levels = list(zip(space.blocks, decisions.levels, strict=True))
        typical = {(block.family, level): n for n, (block, level) in enumerate(levels)}
        again = (space.saving(typical[b.family, level], level) for b, level in levels)
        for op in chain(space.nodes.ops, *(saving.recomputed for saving in again)):
            if not op.operator.is_view:
                counts[op.operator, decisions.option(space, op)] += 1
        times_s: dict[str, float] = defaultdict(float)
        for (operator, option), count in counts.items():
            times_s[kernel_kind(operator)] += count * self.option(operator, option).compute_s
        return dict(times_s), counts.total()

    def bookkeeping_s(self) -> float:
        """The Python around a step's graphs: guards, autograd and the optimizer's lists. For GPUs see ``launching``."""
        calls = CALLS_PER_STEP + CALLS_PER_PARAMETER * len(self.space.nodes.parameters)
        return calls * self.cluster.kernels.issue_s * (self.cluster.device_type == "cpu")

    def size_bytes(self, meta: TensorMeta, spec: ShardingSpec) -> int:
        if (meta, spec) not in self._bytes:
            self._bytes[meta, spec] = local_bytes(meta, spec, self.space.mesh, self.space.hints)
        return self._bytes[meta, spec]

    def sizes_mib(self, meta: TensorMeta, specs: Sequence[ShardingSpec]) -> np.ndarray:
        return np.array([self.size_bytes(meta, spec) for spec in specs]) / MIB

    def step_bytes(self, meta: TensorMeta, step: Step) -> int:
        return max(self.size_bytes(meta, step.before), self.size_bytes(meta, step.after))

    def step_time(self, kind: str, axis: int, size_bytes: float, bucket_bytes: int = 0) -> float:
        """A tensor smaller than the bucket shares the latency with the others in it."""
        time_s = self.cluster.collective_time(kind, axis, size_bytes)
        if size_bytes < bucket_bytes / 2 and kind not in LOCAL_KINDS:
            time_s -= self.cluster.collective_time(kind, axis, 0) * max(
                1 - size_bytes / min(bucket_bytes, self._model_bytes), 0
            )
        return time_s

    def transfer(
        self,
        meta: TensorMeta,
        before: ShardingSpec,
        after: ShardingSpec,
        dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
        bucket_bytes: int,
    ) -> TransferTime:
        """A parameter's gather or its gradient's reduction; ``dtypes`` are those before, on and after the wire."""
        key = (meta, before, after, dtypes, bucket_bytes)
        if key not in self._transfers:
            source, wire, result = (dtype.itemsize / meta.dtype.itemsize for dtype in dtypes)
            traffic_s = copied_bytes = host_s = 0.0
            if dtypes[0] != dtypes[1]:
                copied_bytes += self.size_bytes(meta, before) * (source + wire)
            for step in self.space.converter(meta).path(before, after):
                size_bytes = self.step_bytes(meta, step) * wire
                traffic_s += self.step_time(step.kind, step.axis, size_bytes, bucket_bytes)
                host_s += 2 * self.cluster.kernel_time(0, 0, torch.float32, "memory")  # In and out of its bucket.
                if needs_packing(localize(step, meta.shape, self.space.mesh, None), self.space.mesh):
                    copied_bytes += size_bytes * (2 if self.cluster.device_type != "cpu" else 0.1)
            if dtypes[1] != dtypes[2]:
                copied_bytes += self.size_bytes(meta, after) * (wire + result)
            self._transfers[key] = TransferTime(traffic_s, host_s + copied_bytes / self.cluster.memory_bandwidth)
        return self._transfers[key]

    def best_bucket_bytes(self) -> int:
        """Larger buckets save latency, but cost packing, and a longer wait for the first and the last."""
        cluster = self.cluster
        axes = [axis for axis, ranks in enumerate(cluster.shape) if ranks > 1]
        sizes = self._whole_bytes
        latency_s = sum(cluster.collective_time("all_gather", axis, 0) for axis in axes)

        def cost_s(bucket_bytes: int) -> float:
            packed = sizes[sizes <= bucket_bytes / 2]
            collectives = len(sizes) - len(packed) + packed.sum() / bucket_bytes
            packing_s = 2 * packed.sum() / cluster.memory_bandwidth if cluster.device_type != "cpu" else 0
            waiting_s = sum(cluster.collective_time("all_gather", axis, bucket_bytes) for axis in axes)
            return collectives * latency_s + packing_s + waiting_s * max(cluster.overlap, 0.1)

        return min((MIB << power for power in range(9)), key=cost_s)
