"""A manual strategy's step time in closed form. It only ranks strategies, so that few need to be planned."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autopar.codegen.accumulate import products_add
from autopar.ir.strategies import Degrees
from autopar.job.hardware.cluster import Cluster
from autopar.job.hardware.parts import Axis
from autopar.ops.rules.experts import CAPACITY, IMBALANCE
from autopar.plan.options import Options
from autopar.planner.demands import BlockDemands, Demands, KernelDemands, Weights
from autopar.planner.state import state_bytes
from autopar.space.costs import HOST_WAIT_S
from autopar.space.grid import Grid

MEMORY_DOUBT = 0.08
"""A strategy that is estimated this much above the budget may still fit."""
ROUTED_COPIES = 9
"""The experts' backward holds about so many times the bytes of the rows that it is sent."""


class _Pass(NamedTuple):
    """One micro-batch through a block or a stage, on one rank. Arrays have an entry for each level of recomputation."""

    forward_s: float
    backward_s: float
    recompute_s: np.ndarray
    saved_bytes: np.ndarray


class _StateTotals(NamedTuple):
    """The parameters of a block or a stage, on one rank."""

    gather_s: float
    reduce_s: float
    used: float
    """Bytes, like those below."""
    unreduced: float
    stored: float
    trained: float


class _ReplicaAxes(NamedTuple):
    """A stage's ranks, and the axes on which they use the same weights: each one's size, and the ranks inside it."""

    ranks: int
    dense: tuple[tuple[int, int], ...]
    routed: tuple[tuple[int, int], ...]


@functools.cache
def _replica_axes(dp: int, tp: int, cp: int, ep: int) -> _ReplicaAxes:
    grid = Grid.of_degrees(Degrees(dp=dp, tp=tp, cp=cp, ep=ep))
    shared = [n for n, parallelism in enumerate(grid.parallelisms) if parallelism.degree != "tp"]
    axes = {n: (grid.shape[n], math.prod(grid.shape[n + 1 :])) for n in shared}
    routed = tuple(axis for n, axis in axes.items() if not grid.parallelisms[n].has_experts)
    return _ReplicaAxes(dp * tp * cp, tuple(axes.values()), routed)


class Estimator:
    def __init__(self, demands: Demands, cluster: Cluster, options: Options) -> None:
        self._demands, self._cluster, self._options = demands, cluster, options
        self._budget = options.memory or cluster.memory
        self._per_byte = state_bytes(1, options.precision or torch.float32, True, options)
        """Of a master that trains."""
        self._levels = {None: (0, 1, 2), False: (0,), "selective": (1,), True: (2,)}[options.recompute]
        self._may_offload = cluster.device_type != "cpu" if options.offload is None else options.offload
        self._stream_bytes = max(block.stream_bytes for block in demands.blocks)
        self._repeated = max(sum(block.is_repeated for block in demands.blocks), 1)
        self._axis, self._stages = functools.cache(self._find_axis), functools.cache(self._find_stages)
        self._pass, self._state = functools.cache(self._find_pass), functools.cache(self._find_state)
        self._kernels_s = functools.cache(self._sum_kernels)
        self._stage_pass, self._stage_state = functools.cache(self._sum_passes), functools.cache(self._sum_states)

    def __call__(self, degrees: Degrees) -> float:
        """Seconds a step; infinite where it cannot fit."""
        offloads = (True,) if self._may_offload and self._options.offload else (False, True)[: 1 + self._may_offload]
        times_s = (max(self._stage(degrees, n, offload) for n in self._stages(degrees.pp)) for offload in offloads)
        return next((time_s for time_s in times_s if time_s < math.inf), math.inf)

    def _stage(self, d: Degrees, stage: int, offload: bool) -> float:
        cluster, count = self._cluster, d.microbatches
        rows = math.ceil(math.ceil(self._demands.rows / d.dp) / count) / self._demands.rows
        work, largest = self._stage_pass(d.pp, stage, rows, d.tp, d.cp, d.ep)
        state, widest = self._stage_state(d.pp, stage, _replica_axes(d.dp, d.tp, d.cp, d.ep), d.zero > 0)
        lasting = self._lasting_bytes(d, state, widest, offload)
        peaks = lasting + work.saved_bytes * _in_flight(d, stage) + largest
        if offload and peaks[self._levels[-1]] > self._budget:  # What the blocks save then waits on the host too.
            peaks[self._levels[-1]] = max(lasting + largest, self._budget / 1.01)
        if d.schedule == "zero-bubble":  # Weight gradients that wait keep their operands, recomputed or not.
            peaks = peaks + work.saved_bytes[0] * min(stage + 1, count) / d.virtual_stages
        if not offload:
            stepping = state.stored + state.trained * sum(self._per_byte[1:])
            peaks = np.maximum(peaks, stepping)
        if (recompute_s := self._recompute_s(work.recompute_s, peaks * 1.01)) == math.inf:
            return math.inf

        def beside(compute_s: float, traffic_s: float) -> float:
            return (1 - cluster.overlap) * traffic_s + max(compute_s, cluster.overlap * traffic_s)

        forward_s, backward_s = work.forward_s, work.backward_s + recompute_s
        gather_s = state.gather_s + offload * state.stored / cluster.host_bandwidth
        reduce_s = state.reduce_s + offload * state.trained / cluster.host_bandwidth
        regather_s = gather_s * (d.zero == 3)
        bandwidth = cluster.host_update_bandwidth if offload else cluster.memory_bandwidth
        passes = 1 if products_add(self._options, count) else 3
        adding_s = 3 * state.trained / bandwidth if d.zero >= 2 else passes * state.unreduced / cluster.memory_bandwidth
        first_s = beside(forward_s, gather_s) + beside(backward_s, regather_s + reduce_s)
        later_s = beside(forward_s, regather_s) + beside(backward_s, regather_s + reduce_s * (d.zero >= 2))
        call_s = first_s + (count - 1) * (later_s + adding_s)
        call_s += self._waiting_s(d, rows, later_s) if d.pp > 1 else 0
        optimizer_s = self._per_byte.updated * state.trained / bandwidth
        # Calls of one forward and backward leave the reductions that can wait to the step's last.
        earlier_s = beside(forward_s, gather_s) + backward_s if d.zero < 2 and d.pp * count == 1 else call_s
        return call_s + (self._options.accumulation - 1) * (earlier_s + adding_s) + optimizer_s

    def _waiting_s(self, d: Degrees, rows: float, microbatch_s: float) -> float:
        """A stage's bubble and messages in one call."""
        cluster, chunks = self._cluster, d.virtual_stages
        size = self._stream_bytes * rows / d.tp / d.cp
        there_and_back_s = 2 * cluster.network.neighbour((d.pp, d.ranks // d.pp), 0).time(size)
        idle = (d.pp - 1) / chunks * (0.4 if d.schedule == "zero-bubble" else 1)
        if chunks > 1:  # Stages keep in step, so short chunks wait for long ones.
            blocks = self._repeated / (d.pp * chunks)
            idle += d.microbatches * (math.ceil(blocks) / blocks - 1) / 2
        each_s = chunks * (1 - cluster.overlap) * there_and_back_s
        if chunks == 1 and d.schedule != "gpipe":
            # A stage is only as far ahead as a round trip takes without messages. Weight gradients fill some waits.
            slack_s = microbatch_s / 3 * (d.schedule == "zero-bubble")
            each_s += max(cluster.overlap * there_and_back_s - slack_s, 0) * (d.pp - 1) / d.pp
        # A link carries one message at a time, and under gpipe all forwards' come before any backward's.
        shares = (1 / 3, 2 / 3) if d.schedule == "gpipe" else (1,)
        each_s = sum(
            max(each_s / len(shares), chunks * there_and_back_s / len(shares) - s * microbatch_s) for s in shares
        )
        return idle * microbatch_s + (d.pp - 1) * there_and_back_s + d.microbatches * each_s

    def _lasting_bytes(self, d: Degrees, state: _StateTotals, widest: _StateTotals, offload: bool) -> float:
        is_summed = d.microbatches > 1 or self._options.accumulation > 1
        gathered = 2 * widest.used if d.zero == 3 else state.used
        gradients = state.unreduced if d.zero < 2 and is_summed else widest.unreduced + state.trained * is_summed
        return gathered + gradients + (0 if offload else state.stored + state.trained * self._per_byte.optimizer)

    def _recompute_s(self, times_s: np.ndarray, peaks: np.ndarray) -> float:
        """Blocks mix two levels, so that the peak just meets the budget."""
        before = None
        for level in self._levels:
            if peaks[level] <= self._budget:
                if before is None:
                    return times_s[level]
                share = (peaks[before] - self._budget) / (peaks[before] - peaks[level])
                return times_s[before] + share * (times_s[level] - times_s[before])
            before = level
        last = self._levels[-1]
        return times_s[last] if peaks[last] <= self._budget * (1 + MEMORY_DOUBT) else math.inf

    def _find_stages(self, stages: int) -> dict[int, Counter[BlockDemands]]:
        """The blocks of the first and last of equal stages, which hold the most of different things."""
        held, seen = [Counter[BlockDemands]() for _ in range(stages)], 0
        for block in self._demands.blocks:
            held[min(seen * stages // self._repeated, stages - 1)][block] += 1
            seen += block.is_repeated
        ends = [stage for stage, own in enumerate(held) if own not in held[:stage] or own not in held[stage + 1 :]]
        return {stage: held[stage] for stage in ends if held[stage]}

    def _sum_passes(self, stages: int, stage: int, rows: float, tp: int, cp: int, ep: int) -> tuple[_Pass, float]:
        """Also the bytes that the largest block works on."""
        passes = [(self._pass(block, rows, tp, cp, ep), count) for block, count in self._stages(stages)[stage].items()]
        routed = max(block.routed_bytes for block in self._stages(stages)[stage]) * rows / tp / cp
        return _Pass._make(_total(passes)), max(one.saved_bytes[0] for one, _ in passes) + ROUTED_COPIES * routed

    def _sum_states(
        self, stages: int, stage: int, replicas: _ReplicaAxes, is_split: bool
    ) -> tuple[_StateTotals, _StateTotals]:
        """Also the largest block's."""
        states = [(self._state(block, replicas, is_split), n) for block, n in self._stages(stages)[stage].items()]
        return _StateTotals._make(_total(states)), max((one for one, _ in states), key=lambda one: one.used)

    def _find_pass(self, block: BlockDemands, rows: float, tp: int, cp: int, ep: int) -> _Pass:
        tokens = rows / cp
        times_s = self._kernels_s(block, tokens, tp, None) + self._kernels_s(block, tokens, tp, ep)
        blocking_s = keys_s = 0.0
        times_s[[0, -1]] += HOST_WAIT_S * bool(block.routed_bytes and self._cluster.device_type != "cpu")
        memo_bytes = block.opened_bytes * (CAPACITY if ep > 1 else 1)
        if tp > 1:
            blocking_s += 2 * block.sums * self._axis(tp, 1).all_gather.time(block.stream_bytes * tokens)
        if ep > 1 and block.routed_bytes:
            # A token goes once to a rank, however many of the rank's experts it chose.
            choices = block.routed_bytes / (block.stream_bytes or block.routed_bytes)
            sent = block.routed_bytes * min(ep * (1 - (1 - 1 / ep) ** choices) / choices, 1)
            blocking_s += 2 * self._axis(ep, 1).all_to_all.time(sent * IMBALANCE * tokens / tp)
            memo_bytes += sent * CAPACITY
        if cp > 1 and block.key_bytes:
            keys_s = self._axis(cp, tp).all_gather.time(block.key_bytes * rows / tp) / 2
        forward_s, backward_s, recompute_s = times_s[0], times_s[1], times_s[2:]
        recompute_s[-1] += blocking_s / 2
        saved = np.array(block.saved_bytes if block.is_repeated else [block.saved_bytes[1]] * 3)
        saved = (saved + memo_bytes * np.array([1, 1, 0])) * tokens / tp
        forward_s, backward_s = forward_s + blocking_s + keys_s, backward_s + blocking_s + 2 * keys_s
        return _Pass(forward_s, backward_s, recompute_s * block.is_repeated, saved)

    def _sum_kernels(self, block: BlockDemands, tokens: float, tp: int, ep: int | None) -> np.ndarray:
        """Forward, backward and each level of recomputation: of the experts, or without ``ep`` of all else."""
        return np.array(
            [
                sum(n * self._kernel_s(k, tokens, tp, ep or 1) for k, n in kernels.items() if k.is_routed == bool(ep))
                for kernels in (block.forward, block.backward, *block.recomputed)
            ],
            dtype=float,
        )

    def _kernel_s(self, kernel: KernelDemands, tokens: float, tp: int, ep: int) -> float:
        share = tokens / tp
        weights = max(ep, tp) if kernel.is_routed else tp
        # Of a product's two activations, tensor parallelism splits one.
        others = tokens * (1 + 1 / tp) / 2 if kernel.kind == "matmul" else share
        flops = kernel.flops * share * (IMBALANCE if kernel.is_routed and ep > 1 else 1)
        if kernel.kind == "matmul":
            results = kernel.results * (1 / weights if kernel.makes_gradient else others)
            flops *= self._cluster.kernels.product_waste(int(results), (), kernel.dtype)
        moved = kernel.weight_bytes / weights + kernel.other_bytes * others
        return self._cluster.kernel_time(flops, moved, kernel.dtype, kernel.kind)

    def _find_state(self, block: BlockDemands, replicas: _ReplicaAxes, is_split: bool) -> _StateTotals:
        dense = self._weights(block.dense, replicas.ranks, replicas.dense, is_split)
        routed = self._weights(block.routed, replicas.ranks, replicas.routed, is_split)
        return _StateTotals(*map(sum, zip(dense, routed, strict=True)))

    def _weights(self, weights: Weights, ranks: int, axes: tuple[tuple[int, int], ...], is_split: bool) -> _StateTotals:
        copies = math.prod(size for size, _ in axes)
        used, stored, trained = (size * copies / ranks for size in weights)
        whole = _StateTotals(0, 0, used * (used != stored), trained, stored, trained)
        if copies == 1 or not used:
            return whole
        wire = self._options.reduce_dtype
        sent = trained * wire.itemsize / 4 if wire else trained
        gather_s, reduce_s, share = 0.0, 0.0, 1.0
        for size, inner in reversed(axes):
            axis = self._axis(size, inner)
            gather_s += axis.all_gather.time(used * share)
            reduce_s += (axis.reduce_scatter if is_split else axis.all_reduce).time(sent * share) if sent else 0
            share /= size
        if not is_split:
            return whole._replace(reduce_s=reduce_s)
        return _StateTotals(gather_s, reduce_s, used, trained, stored / copies, trained / copies)

    def _find_axis(self, ranks: int, inner: int) -> Axis:
        return self._cluster.network.axis((ranks, inner), 0)


def _total(counted: Sequence[tuple[Any, int]]) -> Iterator[Any]:
    """Of each field of some records, where each comes so many times."""
    return map(sum, zip(*([field * count for field in record] for record, count in counted), strict=True))


def _in_flight(d: Degrees, stage: int) -> float:
    """How many micro-batches' activations the stage holds."""
    if d.pp > 1 and d.schedule == "gpipe":
        return d.microbatches
    return min(d.microbatches, d.pp - stage + ((d.pp - stage - 1) / d.virtual_stages if d.virtual_stages > 1 else 0))
