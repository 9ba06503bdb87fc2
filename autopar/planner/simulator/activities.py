"""What each action asks of the device and its links, and the accounts of that for the plan's tables."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

import torch

from autopar.codegen.accumulate import adding_products, products_add
from autopar.codegen.buckets import early_gathers
from autopar.codegen.code import CallCode, Code, Instruction, Resharding
from autopar.codegen.lower import Target
from autopar.codegen.wiring import carried_values
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.convert import LOCAL_KINDS, Kind, bytes_sent
from autopar.ir.layout.sizes import evaluate
from autopar.ir.layout.spec import ShardingSpec
from autopar.plan.options import Options
from autopar.plan.record import Collective, Replicated
from autopar.planner.pricing import Pricing
from autopar.planner.simulator.memory import filled_microbatches, master_bytes
from autopar.planner.simulator.rank import Activity, Lane, Occasion
from autopar.planner.state import update_times
from autopar.space.nodes import Read, Value
from autopar.space.space import Decisions, Policy


class Activities:
    """Seconds and bytes in the accounts are those of one micro-batch, unless they say otherwise."""

    def __init__(
        self, pricing: Pricing, target: Target, decisions: Decisions, code: CallCode, options: Options
    ) -> None:
        self._pricing, self._space, self._cluster = pricing, pricing.space, pricing.cluster
        self._decisions, self._options, self._stages = decisions, options, code.staging.stages
        self._axes = [axis for axis, ranks in enumerate(self._space.grid.ranks) if ranks > 1]
        self.microbatches = filled_microbatches(self._space, self._space.hints)
        self.block_times: dict[int, float] = defaultdict(float)
        self.output_times: dict[str, float] = defaultdict(float)
        self.compute_s: dict[str, float] = dict.fromkeys(("forward", "backward", "recompute"), 0.0)
        """Of a step, on all stages together."""
        self.sent_bytes = [0.0] * self._stages
        """Of a step."""
        self._collectives: dict[tuple[str, int, str, str, str, str], list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
        self._replicated: dict[tuple[str, str, tuple[int, ...]], float] = defaultdict(float)
        self._running_on: set[object] = set()
        """In a pipeline, reductions that waited for the last micro-batch run on until the call ends."""
        calls, count = options.accumulation, options.accumulation * self.microbatches
        reductions = calls // self._space.grid.joined_calls(calls)
        adds = count - reductions
        self._repeats: dict[Occasion, int] = {"always": count, "first": calls, "adding": adds, "reducing": reductions}
        self.of: dict[tuple[str, int], list[Activity]] = defaultdict(list)
        """By an action's kind and chunk."""
        self.early: list[list[Activity]] = [[] for _ in range(self._stages)]
        """The gathers that each stage starts with the call."""
        self.queued: list[set[Value]] = [set() for _ in range(self._stages)]
        """Each stage's updates that the host runs beside the next forward, in the order of its gathers."""
        self.queues = [Counter[str]() for _ in range(self._stages)]
        """The seconds of those, by the fields of ``UpdateTimes``."""
        for chunk, own in code.chunks.items():
            self._add_chunk(target, chunk, own)
        self.once: list[Activity] = []
        """What all stages do together in each call."""
        self._stage, self._phase, self._repeats["always"] = self._stages - 1, "forward", calls
        for each in code.once.instructions():
            self._add(self.once, each)
        self.once.append(Activity("blocking", 0, self._ends_s() if self._space.grid.is_scheduled else 0))

    @property
    def collectives(self) -> tuple[Collective, ...]:
        return tuple(Collective(*key, int(n), int(sent), s) for key, (n, sent, s) in self._collectives.items())

    @property
    def replicated(self) -> tuple[Replicated, ...]:
        return tuple(Replicated(*key, time_s) for key, time_s in self._replicated.items())

    def update_s(self, stage: int) -> float:
        """The updates that are not queued. Calls that sum their own gradients also add those to earlier calls'."""
        time_s, cluster = 0.0, self._cluster
        for parameter, holders in self._decisions.chunks.holders.items():
            state = master_bytes(self._space, self._decisions, parameter, self._options)
            if stage in holders and state.gradient:
                times = update_times(state, policy := self._decisions.policies[parameter.name], cluster)
                bandwidth = cluster.host_update_bandwidth if policy.crosses_link("reduce") else cluster.memory_bandwidth
                time_s += times.device + 3 * state.gradient * (self._repeats["reducing"] - 1) / bandwidth
                if self._repeats["adding"] and self._is_added_on_host(policy):  # Only the host can take its norm.
                    time_s += state.gradient / bandwidth
                time_s += 0 if parameter in self.queued[stage] else max(times[1:] if cluster.overlap else [times.cores])
        return time_s

    def _add_chunk(self, target: Target, chunk: int, own: Code) -> None:
        self._chunk, self._stage = chunk, chunk % self._stages
        options, count = self._options, self._space.grid.microbatches
        self._early = set() if options.cuda_graphs else set(early_gathers(target, own.segments[0]))
        self._added = {s for *_, s in adding_products(own, count > 1)} if products_add(options, count) else set()
        for segment in own.segments:
            self._phase = "forward" if segment.kind == "forward" else "backward"
            for each in segment.instructions:
                self._add(self.early[self._stage] if each in self._early else self.of[segment.kind, chunk], each)
            self.of[segment.kind, chunk] += self._messages(segment.kind, chunk)

    def _add(self, found: list[Activity], instruction: Instruction) -> None:
        for activity in self._of(instruction):
            last = found[-1] if found else None
            is_alike = last and (last.lane, last.block, last.occasion) == ("compute", activity.block, activity.occasion)
            if last and is_alike and activity.lane == "compute":
                last.time_s += activity.time_s
            else:
                found.append(activity)

    def _of(self, instruction: Instruction) -> Iterable[Activity]:
        if instruction.role == "wait":
            handle = instruction.inputs[0]
            return () if handle in self._running_on else [Activity("wait", instruction.block, handle=handle)]
        if instruction.reshardings:
            return self._transfer(instruction)
        if instruction.role in ("store", "load"):
            return [self._host_copy(instruction)]
        if instruction.step is not None:
            return [self._conversion(instruction)]
        return self._operator(instruction) if instruction.op and instruction.option else ()

    def _operator(self, instruction: Instruction) -> Iterator[Activity]:
        op, option, space = instruction.op, instruction.option, self._space
        assert op is not None and option is not None
        time_s, blocking_s, _ = self._pricing.instruction(instruction)
        if instruction.work and instruction.work.traffic:
            assert option.algorithm is not None
            loads = defaultdict[str, float](float)
            for kind, axis, size, repeats, _ in instruction.work.traffic:
                for _ in range(repeats):
                    names = ("layout change", op.module or "(model)", option.algorithm.name)
                    self._collective(kind, axis, evaluate(size, space.hints), names, loads)
            yield Activity("blocking", instruction.block, blocking_s, loads, last_s=blocking_s)
        if op.is_heavy and (idle := tuple(axis for axis in self._axes if axis not in option.split_axes)):
            self._replicated[op.module or "(model)", str(op.node.target), idle] += time_s
        self.block_times[instruction.block] += time_s
        phase = "recompute" if instruction.role == "recompute" else self._phase
        self.compute_s[phase] += time_s * self._repeats["always"]
        if time_s:
            yield Activity("compute", instruction.block, time_s)

    def _conversion(self, instruction: Instruction) -> Activity:
        step, output, loads = instruction.step, instruction.output, defaultdict[str, float](float)
        assert step is not None
        size = max(r.size_bytes(self._space.hints) for r in (*instruction.inputs, *instruction.outputs) if r)
        subject = output or (instruction.op and instruction.op.module) or "(model)"
        names = ("output" if output else "layout change", subject, f"{step.before} -> {step.after}")
        time_s = self._collective(step.kind, step.axis, size, names, loads)
        if output:
            self.output_times[output] += time_s
        if step.kind in LOCAL_KINDS:
            return Activity("compute", instruction.block, time_s)
        return Activity("blocking", instruction.block, time_s, loads, last_s=time_s)

    def _host_copy(self, instruction: Instruction) -> Activity:
        """Of a saved activation."""
        is_load, (handle,) = instruction.role == "load", instruction.outputs
        size = max(r.size_bytes(self._space.hints) for r in (*instruction.inputs, handle) if r)
        link, time_s = self._over_host_link(is_load, size, str(instruction.output), "activations")
        device_s = time_s * (1 - self._cluster.overlap)
        lane: Lane = "gather" if is_load else "reduce"
        return Activity(lane, instruction.block, time_s, {link: time_s}, device_s, handle=handle)

    def _transfer(self, instruction: Instruction) -> Iterator[Activity]:
        policy, is_gather = instruction.reshardings[0].policy, instruction.role == "gather"
        shared: Occasion = "first" if is_gather else "reducing"
        transfer = Activity("gather" if is_gather else "reduce", instruction.block, loads=defaultdict(float))
        # A later chunk's early gather slows only the warm-up, after which the stage waits anyway.
        is_idle = instruction in self._early and self._chunk >= self._stages and self._cluster.overlap > 0
        transfer.handle = instruction.outputs[0]
        transfer.occasion = shared if (policy.keep if is_gather else policy.defer) else "always"
        transfer.last_s = sum(self._reshard(resharding, transfer) for resharding in instruction.reshardings) or None
        overlap, loads = self._cluster.overlap, transfer.loads
        free_s = loads.get("to_device", 0) + loads.get("to_host", 0) if overlap else 0  # It takes no kernel's time.
        transfer.device_s += 0 if is_idle else (transfer.time_s - free_s) * (1 - overlap)
        if transfer.occasion == "reducing" and self._stages > 1 and self.microbatches > 1:
            self._running_on.add(transfer.handle)
        if not is_gather and self._repeats["adding"]:
            adding_s = sum(map(self._adding_s, instruction.reshardings))
            is_beside = overlap and self._is_added_on_host(policy)
            self.compute_s["backward"] += 0 if is_beside else adding_s * self._repeats["adding"]
            yield Activity("cores" if is_beside else "compute", instruction.block, adding_s, occasion="adding")
        yield transfer

    def _reshard(self, resharding: Resharding, transfer: Activity) -> float:
        """Add a tensor to its bucket's transfer, and return its seconds from the start of the last collective."""
        is_gather, loads, pricing = transfer.lane == "gather", transfer.loads, self._pricing
        role, meta = "parameter gather" if is_gather else "gradient reduction", resharding.parameter.meta
        wire, bucket_bytes = TensorMeta(meta.shape, resharding.wire_dtype), self._decisions.bucketing.bucket_bytes
        last_s = 0.0
        for step in resharding.steps:
            names, size = (role, resharding.name, f"{step.before} -> {step.after}"), pricing.step_bytes(wire, step)
            time_s = self._collective(step.kind, step.axis, size, names, loads, transfer.occasion, bucket_bytes)
            transfer.time_s += time_s
            last_s = last_s if step.kind in LOCAL_KINDS else time_s
        if resharding.policy.crosses_link(transfer.lane):
            size = (resharding.source if is_gather else resharding.result).size_bytes({})
            size //= 1 + (is_gather and resharding.policy.residency.casts)
            link, time_s = self._over_host_link(is_gather, size, resharding.name, str(resharding.policy.storage))
            loads[link] += time_s
            transfer.time_s += time_s
            last_s += time_s if last_s and not is_gather else 0
        if resharding.policy.offload and self._phase == "forward" and self._cluster.overlap:
            transfer.updated_s = self._queue_update(resharding.parameter)
        before = resharding.steps[0].before if resharding.steps else resharding.policy.storage
        after = resharding.steps[-1].after if resharding.steps else before
        is_cast = is_gather and resharding.policy.residency.keeps_copy
        dtypes = (wire.dtype if is_cast else resharding.source.dtype, wire.dtype, resharding.result.dtype)
        transfer.device_s += pricing.transfer(meta, before, after, dtypes, bucket_bytes).copies_s
        return last_s

    def _queue_update(self, parameter: Value) -> float:
        """When it is done. The link and the cores each work off their parameters, from the same memory."""
        state, queues = master_bytes(self._space, self._decisions, parameter, self._options), self.queues[self._stage]
        if state.gradient and parameter not in self.queued[self._stage]:
            self.queued[self._stage].add(parameter)
            times = update_times(state, self._decisions.policies[parameter.name], self._cluster)
            queues.update(times._replace(device=0)._asdict())
        return max(queues.values(), default=0.0)

    def _is_added_on_host(self, policy: Policy) -> bool:
        return policy.crosses_link("reduce") and not policy.defer

    def _adding_s(self, resharding: Resharding) -> float:
        """A gradient is added to the earlier ones before a reduction that is put off, and after any other."""
        term = resharding.source if resharding.policy.defer else resharding.result
        if resharding in self._added:  # Its product only reads the sum as well.
            return term.size_bytes({}) / self._cluster.memory_bandwidth
        moved = term.size_bytes({}) * (1 + 2 * resharding.result.dtype.itemsize / term.dtype.itemsize)
        if self._is_added_on_host(resharding.policy):
            return moved / self._cluster.host_update_bandwidth
        return self._cluster.kernel_time(0, moved, torch.float32, "memory")

    def _messages(self, kind: str, chunk: int) -> Iterator[Activity]:
        space, chunks, stages = self._space, self._decisions.chunks, self._stages
        for (source, target), values in chunks.crossings.items():
            if source == chunk and kind == ("forward", "backward")[target < source] and (source - target) % stages:
                size = sum(self._pricing.size_bytes(v.meta, self._decisions.spec(space.held(v))) for v in values)
                block = min(chunks.staging.starts[max(source, target)], len(space.blocks) - 1)
                loads = defaultdict[str, float](float)
                names = ("layout change", space.blocks[block].name, f"stage {source % stages} -> {target % stages}")
                time_s = self._collective("send", 0, size, names, loads)
                yield Activity("send", block, time_s, loads, time_s * (1 - self._cluster.overlap), last_s=time_s)

    def _ends_s(self) -> float:
        """Dealing rows out and collecting them, handing sums to all stages, and adding tied weights' gradients."""
        space, cluster, pricing = self._space, self._cluster, self._pricing
        axes = [axis for axis, ranks in enumerate(space.grid.shape) if ranks > 1]
        time_s = 0.0
        for end, spec in (*space.given.items(), *space.results.items()):
            if end in space.signature.places:
                size = pricing.size_bytes((end.value if isinstance(end, Read) else end).meta, spec)
                kind, size = ("all_to_all", size * self.microbatches) if end in space.direct else ("all_gather", size)
                time_s += max((cluster.collective_time(kind, axis, size) for axis in axes), default=0)
        if space.grid.is_staged:
            for value in carried_values(space, self._decisions):
                size = pricing.size_bytes(value.meta, ShardingSpec.replicated(value.meta.ndim))
                time_s += cluster.collective_time("broadcast", 0, size)
        for parameter, holders in self._decisions.chunks.holders.items():
            if holders[1:] and (size := master_bytes(space, self._decisions, parameter, self._options).gradient):
                time_s += cluster.collective_time("send", 0, size) * (len(holders) - 1)
        return time_s

    def _collective(
        self, kind: Kind | Literal["send"], axis: int, size: int, names: tuple[str, str, str], loads: dict[str, float],
        occasion: Occasion = "always", bucket_bytes: int = 0,
    ) -> float:  # fmt: skip
        """Enter it in the accounts under (role, subject, detail) and in ``loads``, and return its seconds."""
        time_s = self._pricing.step_time(kind, axis, size, bucket_bytes)
        if kind not in LOCAL_KINDS:
            sent = size if kind == "send" else bytes_sent(kind, self._space.mesh[axis], size)
            self.sent_bytes[self._stage] += sent * self._repeats[occasion]
            self._count((kind, axis, names[0], self._phase, *names[1:]), sent, time_s)
            for link, load_s in self._cluster.link_loads(kind, axis, size).items():
                loads[link] += load_s
        return time_s

    def _over_host_link(self, is_load: bool, size: int, subject: str, detail: str) -> tuple[str, float]:
        """Enter a copy in the accounts, and return its link and its seconds."""
        link, time_s = "to_device" if is_load else "to_host", size / self._cluster.host_bandwidth
        self._count((link, 0, "offload", self._phase, subject, detail), size, time_s)
        return link, time_s

    def _count(self, key: tuple[str, int, str, str, str, str], sent_bytes: float, time_s: float) -> None:
        entry = self._collectives[key]
        entry[:] = entry[0] + 1, entry[1] + sent_bytes, entry[2] + time_s
