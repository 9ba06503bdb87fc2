"""Follow the memory of every stage through its actions.

One micro-batch is followed through each chunk's instructions. That gives what each action needs while it runs and
what it leaves behind, and the schedule says how many of those pile up.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autopar.codegen.code import CallCode, Code
from autopar.codegen.lower import Target
from autopar.codegen.wiring import carried_values
from autopar.ir.layout.sizes import Hints, evaluate, piece_length
from autopar.ir.layout.spec import ShardingSpec
from autopar.ir.program import UPDATE_BATCH_BYTES
from autopar.ir.schedules import Action, schedule
from autopar.job.comm.activations import page_sizes
from autopar.plan.options import Options
from autopar.planner.simulator.tensors import Footprint, LiveTensors
from autopar.planner.state import StateBytes, state_bytes, streaming_bytes
from autopar.space.costs import local_bytes
from autopar.space.loop import Share
from autopar.space.nodes import Value
from autopar.space.space import Decisions, Space

LIBRARIES = {"cpu": (8 * 2**20, 25), "cuda": (72 * 2**20, 6)}
"""The workspaces of BLAS and the like, and at most which part of the peak. The margin adds 1% for the allocator."""
INDUCTOR_PERCENT = 2
"""Inductor orders a region's work anew, so tensors live longer or shorter than they are seen to here."""
GRAPH_POOL = 1.2
"""The pool of CUDA graphs, as a multiple of what a call holds in passing."""


@dataclass
class Memory:
    """What one rank holds."""

    peak_bytes: int
    parts: dict[str, int]
    """At the peak."""
    place: str
    """Of the peak, in words."""
    by_block: dict[tuple[str, int], int]
    """The most while an action of a kind is in a block."""
    by_action: dict[Action, int]
    update_bytes: int
    host_bytes: int
    host_activations: int
    """Their part of ``host_bytes``."""
    passing_bytes: int
    """The most that a call holds beyond what outlasts it."""
    stages: Sequence[Memory] = ()
    """Each stage's. This one is then the fullest."""


def follow_memory(
    target: Target, decisions: Decisions, code: CallCode, options: Options, hints: Hints, reserved: int
) -> Memory:
    stages = range(code.staging.stages)
    memory = _fullest([_Stage(target, decisions, options, hints, stage).run(code, reserved) for stage in stages])
    return with_graph_pools(memory) if options.cuda_graphs and target.device.type == "cuda" else memory


def with_graph_pools(memory: Memory) -> Memory:
    """Replayed calls have a pool of their own, beside which a call that is not replayed must still fit."""

    def with_pool(own: Memory) -> Memory:
        pool = int(GRAPH_POOL * own.passing_bytes)
        return replace(
            own,
            peak_bytes=own.peak_bytes + pool,
            parts={**own.parts, "CUDA graphs": pool},
            by_block={key: level + pool for key, level in own.by_block.items()},
            by_action={key: level + pool for key, level in own.by_action.items()},
            update_bytes=own.update_bytes + pool,
        )

    return _fullest(list(map(with_pool, memory.stages)))


def _fullest(stages: Sequence[Memory]) -> Memory:
    fullest = max(stages, key=lambda memory: memory.peak_bytes)
    host = max(stages, key=lambda memory: memory.host_bytes)
    return replace(fullest, stages=stages, host_bytes=host.host_bytes, host_activations=host.host_activations)


def filled_microbatches(space: Space, hints: Hints) -> int:
    """Those that have rows."""
    rows = evaluate(space.loop.rows, hints) or 0
    return -(-rows // piece_length(rows, space.grid.microbatches, 0)) if rows else 1


def loop_actions(code: CallCode, stage: int, microbatches: int) -> list[Action]:
    """A stage's actions, without those that run once."""
    kinds = {segment.kind for segment in code.chunks[stage].segments}
    loop = schedule(code.staging.schedule, code.staging.stages, len(code.chunks), microbatches)[stage]
    return [action for action in loop if action.kind in kinds]


def master_bytes(space: Space, decisions: Decisions, parameter: Value, options: Options) -> StateBytes:
    size = local_bytes(parameter.stored, decisions.policies[parameter.name].storage, space.mesh, {})
    return state_bytes(size, parameter.stored.dtype, parameter in space.nodes.gradients, options)


class _Stage:
    def __init__(self, target: Target, decisions: Decisions, options: Options, hints: Hints, stage: int) -> None:
        self._target, self._space, self._decisions, self._options = target, target.space, decisions, options
        self._chunks, self._stage, self._stages = decisions.chunks, stage, decisions.chunks.staging.stages
        self._hints, self._count = hints, filled_microbatches(target.space, hints)
        self._has_totals = target.space.grid.is_scheduled
        """The call sums its gradients itself, and adds them to those of earlier calls when it ends."""
        self._lasting, self._host_bytes, self._working = Counter[str](), 0.0, list[int]()

    def run(self, code: CallCode, reserved: int) -> Memory:
        self._add_lasting(reserved)
        during, left, footprints = self._lasting.copy(), self._lasting.copy(), dict[tuple[str, int], Footprint]()
        for chunk in range(self._stage, self._chunks.count, self._stages):
            tensors = self._tensors()
            footprints.update(self._with_messages(chunk, tensors.follow(code.chunks[chunk])))
            during["gathered parameters"] += tensors.kept_bytes
            left.update({} if self._has_totals else tensors.parts)
        during["inputs and buffers"] += self._boundary_bytes(code.once) if self._has_totals else 0
        actions = loop_actions(code, self._stage, self._count)
        piles, on_host = self._piles(actions, footprints), self._host_activations(code, actions)
        highest: dict[tuple[str, int], int] = defaultdict(int)
        for action, pile in piles.items():
            highest[action[:2]] = max(highest[action[:2]], pile)
        base, by_block = during.total(), {}
        for (kind, chunk), pile in highest.items():
            own = footprints[kind, chunk].by_block
            by_block.update({(kind, block): self._with_margin(base + pile + size) for block, size in own.items()})
        key = max(highest, key=lambda key: highest[key] + footprints[key].most)
        peak = during + Counter(footprints[key].peak) + Counter(activations=highest[key])
        phase = "forward" if key[0] == "forward" else "backward"
        place = f"the {phase} of {self._space.blocks[footprints[key].block].name}"
        left["temporaries"] += self._update_scratch()
        if left.total() > peak.total():
            peak, place = left, "the optimizer step"
        level = self._with_margin(peak.total())
        return Memory(
            peak_bytes=level,
            parts={name: size for name, size in {**peak, "margin": level - peak.total()}.items() if size},
            place=place + f" on stage {self._stage}" * (self._stages > 1),
            by_block=by_block,
            by_action={a: self._with_margin(base + pile + footprints[a[:2]].most) for a, pile in piles.items()},
            update_bytes=self._with_margin(left.total()),
            host_bytes=round(self._host_bytes) + on_host,
            host_activations=on_host,
            passing_bytes=base - self._lasting.total() + max(n + footprints[key].passing for key, n in highest.items()),
        )

    @staticmethod
    def _piles(actions: Sequence[Action], footprints: dict[tuple[str, int], Footprint]) -> dict[Action, int]:
        """What other micro-batches and chunks have left behind when each action runs."""
        piles, held, total = {}, dict[tuple[int, int], int](), 0
        for action in actions:
            piles[action] = total = total - held.get(action[1:], 0)
            held[action[1:]] = footprints[action[:2]].left
            total += held[action[1:]]
        return piles

    def _host_activations(self, code: CallCode, actions: Sequence[Action]) -> int:
        """Pages of one size are never used as another, so the most of each count."""
        pages, held, most = defaultdict[int, Counter[int]](Counter), Counter[int](), Counter[int]()
        if self._decisions.offloaded:
            for chunk in range(self._stage, self._chunks.count, self._stages):
                for store in (each for each in code.chunks[chunk].instructions() if each.role == "store"):
                    pages[chunk].update(page_sizes(store.inputs[0].size_bytes(self._hints)))
        if pages:
            for action in actions:
                if action.kind == "forward":
                    held += pages[action.chunk]
                    most |= held
                elif action.kind == "backward":
                    held -= pages[action.chunk]
        return sum(size * count for size, count in most.items())

    def _tensors(self) -> LiveTensors:
        return LiveTensors(self._target, self._hints, self._has_totals, self._options.accumulation > 1)

    def _with_margin(self, level: int) -> int:
        library_bytes, share = LIBRARIES[self._target.device.type]
        percent = 1 + INDUCTOR_PERCENT * (self._options.backend == "inductor")
        return level + level * percent // 100 + min(level // share, library_bytes)

    def _add_lasting(self, reserved: int) -> None:
        space, parts, grid = self._space, self._lasting, self._space.grid
        parts["other"] += reserved
        sums, streamed = grid.gradient_sums(self._options.accumulation), 0
        for parameter in (each for each, stages in self._chunks.holders.items() if self._stage in stages):
            policy, read = self._decisions.policies[parameter.name], space.nodes.gradients.get(parameter)
            state = master_bytes(space, self._decisions, parameter, self._options)
            if policy.offload:
                self._host_bytes += state.offloaded(sums, policy.residency.casts)
            else:
                parts["parameters"] += state.master
                parts["optimizer state"] += round(state.optimizer)
                parts["gradients"] += state.gradient * sums
                self._working += [state.working] if read else []
            residency = policy.residency
            if residency.keeps_copy:
                parts["parameters"] += local_bytes(parameter.meta, policy.storage, space.mesh, {})
            parts["gradients"] += residency.keeps_gradient * state.gradient * max(sums, 1)
            streamed = max(streamed, residency.streams * state.working)
            waits = policy.defer and (grid.microbatches > 1 or not grid.is_staged)
            is_apart = policy.offload and self._options.accumulation * grid.microbatches > 1
            if read and waits and ((spec := self._decisions.spec(space.held(read.base))).partial or is_apart):
                # A stage's sums live on beside their results.
                is_replaced = not (policy.offload or (grid.is_staged and policy.storage.split_axes))
                unreduced = local_bytes(parameter.stored, spec, space.mesh, {})
                parts["gradients"] += max(unreduced - state.gradient * is_replaced, 0)
        parts["streamed updates"] += streaming_bytes(streamed, self._options)
        for value, spec in space.signature.given.items():
            if not value.backward:
                size = local_bytes(value.meta, spec, grid.shape, self._hints)
                parts["inputs and buffers"] += size * (2 if value in space.nodes.updates else 1)

    def _update_scratch(self) -> int:
        scratch, working = 0, self._working
        if working and self._options.optimizer_states:
            # Fused Adam needs none. Other updates make two temporaries: of one tensor, or on a GPU of one batch.
            scratch = 2 * max(working)
            if self._target.device.type != "cpu":
                scratch = min(max(scratch, 2 * UPDATE_BATCH_BYTES), sum(working))
        if working and not self._options.master_weights:
            # MixedPrecisionOptimizer steps on fp32 copies of parameters and gradients, a sixteenth at a time.
            scratch = max(scratch, 3 * max(*working, sum(working) // 16))
        return scratch

    def _with_messages(self, chunk: int, footprints: dict[str, Footprint]) -> dict[tuple[str, int], Footprint]:
        arriving = [self._message_bytes(source, chunk) for source in range(self._chunks.count)]
        for kind, footprint in footprints.items():
            footprint.add(sum(arriving[:chunk] if kind == "forward" else arriving))
        footprint.left = 0  # A micro-batch's last action leaves nothing behind.
        return {(kind, chunk): footprint for kind, footprint in footprints.items()}

    def _message_bytes(self, source: int, target: int) -> int:
        values = self._chunks.crossings.get((source, target), ())
        return sum(self._bytes(value, self._decisions.spec(self._space.held(value))) for value in values)

    def _bytes(self, value: Value, spec: ShardingSpec | None = None) -> int:
        return local_bytes(value.meta, spec or ShardingSpec.replicated(value.meta.ndim), self._space.mesh, self._hints)

    def _boundary_bytes(self, once: Code) -> int:
        """Messages under way, inputs and results in their two forms, and the parts that run once."""
        space, chunks, stage, stages = self._space, self._chunks, self._stage, self._stages
        own = [self._message_bytes(*ends) for ends in chunks.crossings if stage in (c % stages for c in ends)]
        # Messages that wrap around the stages, or skip some, wait for about a round.
        waits = chunks.count > stages or any(abs(source - target) > 1 for source, target in chunks.crossings)
        total = (3 + stages * waits) * max(own, default=0)
        for value, spec in space.given.items():
            if value in space.direct:
                is_read = any(chunk % stages == stage for chunk in chunks.readers[value])
                total += self._bytes(value, spec) * self._count * is_read
            elif value.backward or not space.signature.given[value].is_replicated:
                total += self._bytes(value)
        for read, chunk in chunks.results.items():
            if read in space.direct:
                size = self._bytes(read.value, space.results[read]) * self._count
                total += 2 * size * (chunk % stages == stage) + 2 * size // stages
        for value, chunk in carried_values(space, self._decisions).items():
            is_joined = space.loop.share(value) is Share.ROWS and chunk % stages == stage
            total += self._bytes(value) * (1 + is_joined)
        return total + max((footprint.most for footprint in self._tensors().follow(once).values()), default=0)
