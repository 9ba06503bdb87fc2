"""``Task``: one request for a plan, and its solution on one arrangement of the ranks."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from autopar.base.errors import InfeasibleError, OptionError, PlanError
from autopar.base.units import format_bytes
from autopar.codegen.verify import verify
from autopar.ir.graph import Joint
from autopar.ir.layout.spec import MeshShape
from autopar.ir.strategies import Degrees
from autopar.job.hardware.cluster import Cluster
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.planner import cuts
from autopar.planner.budget import BudgetSearch, Candidate
from autopar.planner.constraints import Constraints, DeviceBudget, Storage
from autopar.planner.describe import describe
from autopar.planner.formulation import Formulation
from autopar.planner.pins import match_pins
from autopar.planner.pricing import MIB, Pricing
from autopar.planner.simulator import first_rank
from autopar.planner.stored import decided, keep_pricing, pricing_for, store
from autopar.space.chunks import Chunks, Staging
from autopar.space.grid import Grid
from autopar.space.space import Decisions, Space


class Arrangement(NamedTuple):
    """What is searched outside the solver."""

    grid: Grid
    schedule: str = "1f1b"
    virtual_stages: int = 1
    starts: tuple[int, ...] = ()
    """The first block of each chunk, where the cuts are not searched."""
    degrees: Degrees | None = None
    """The solver is held to these, whatever the task's strategy."""
    is_thrifty: bool = False
    """The cuts level the stages' memory, whatever the budget."""

    def __str__(self) -> str:
        grid = self.grid
        stages = f", {grid.stages} stages ({self.schedule})" if grid.is_staged else ""
        pieces = f", {grid.microbatches} micro-batches" if grid.microbatches > 1 else ""
        return str(self.degrees or f"mesh {'x'.join(map(str, grid.mesh))}{stages}{pieces}")


class Outcome(NamedTuple):
    arrangement: Arrangement
    search: BudgetSearch
    candidate: Candidate


class StageError(OptionError):
    """The graph cannot run on these stages."""


@dataclass(frozen=True)
class Task:
    joint: Joint
    mesh: MeshShape
    cluster: Cluster
    options: Options
    model_name: str
    progress: Callable[[str], None]
    deadline: float
    storage: Storage = field(default_factory=dict)
    reserved_bytes: int = 0
    given: Plan | None = None
    """A plan for another graph of the model, whose layouts are kept."""
    like: tuple[Joint, Plan] | None = None
    """An earlier graph of the same call, and its plan. Random calls are split as there."""

    @property
    def budget(self) -> int:
        return self.cluster.memory if self.options.memory is None else self.options.memory

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def formulate(self, arrangement: Arrangement) -> BudgetSearch:
        grid, options = arrangement.grid, replace(self.options, strategy=arrangement.degrees or self.options.strategy)
        self.progress("Listing options")
        pins = match_pins(self.joint, options.pins, grid, strict=not self.storage)
        pricing = pricing_for(self.joint, self.cluster, grid, options, pins, self.storage)
        space, chunks = pricing.space, self._chunks(pricing, arrangement, options)
        device = DeviceBudget(self.cluster.device_type, self.budget, is_shared=bool(self.reserved_bytes))
        constraints = Constraints(space, options, self.storage, device)
        if self.like is not None:
            _split_draws_alike(constraints, space, *decided(*self.like, options))
        if self.given:
            for parameter, port in space.in_use.items():
                wanted = self.given.params[parameter.name].spec
                constraints.restrict(port.group, [spec == wanted for spec in port.specs])
        constraints.apply_strategy()
        bucket_bytes = pricing.best_bucket_bytes() if options.bucket_mb is None else int(options.bucket_mb * MIB)
        target = first_rank(space, self.cluster, options)
        model = Formulation(pricing, target, constraints, options, bucket_bytes, chunks)
        return BudgetSearch(model, self.budget, self.reserved_bytes, self.deadline, self.progress)

    def plan(self, outcome: Outcome, status: str, gap: float) -> Plan:
        (grid, *_), search, candidate = outcome
        for code in candidate.simulator.code.codes:
            verify(code)
        mesh = grid.mesh if self.options.searches_mesh else self.mesh
        decisions = store(search.model.space, candidate.simulator.decisions)
        if self.joint.packings:
            decisions["widths"] = [self.joint.hints[packing.width] for packing in self.joint.packings]
        keep_pricing(self.joint, search.model.pricing)
        return describe(
            search, candidate, model=self.model_name, mesh=mesh, grid=() if grid.shape == mesh else grid.shape,
            cluster=self.cluster.with_shape(mesh), strategy=str(self.options.strategy), budget=self.budget,
            settings=self.options.settings, decisions=decisions, status=status, gap=gap,
        )  # fmt: skip

    def _chunks(self, pricing: Pricing, arrangement: Arrangement, options: Options) -> Chunks:
        space, stages = pricing.space, arrangement.grid.stages
        order = arrangement.schedule if space.runs_ahead else "gpipe"
        holders = {name: spec.stages for name, (spec, _) in self.storage.items()}
        count, starts = stages * arrangement.virtual_stages, arrangement.starts
        if stages == 1:
            known, key = self.joint.analyses, (space.loop, Staging(1, "gpipe" if order == "gpipe" else "1f1b", (0,)))
            return known.get(key) or known.setdefault(key, Chunks(space.nodes, *key, {}))
        if self.storage:
            starts = cuts.held_cuts(space.blocks, stages, holders) or (0,) * stages
        elif not starts and isinstance(options.strategy, Degrees):
            starts = cuts.equal_cuts(space.blocks, count)
        elif not starts:
            starts = cuts.balanced_cuts(pricing, options, order, count, 0 if arrangement.is_thrifty else self.budget)
        chunks = Chunks(space.nodes, space.loop, Staging(stages, order, starts), holders)
        for parameter, needed in chunks.holders.items():
            if holders.get(parameter.name, needed) != needed:
                raise StageError(f"This call needs {parameter.name} on stages {needed}, and it lies on others.")
        return chunks

    def infeasible(self, arrangement: Arrangement, smallest: Candidate) -> InfeasibleError:
        memory, strategy, grid = smallest.memory, self.options.strategy, arrangement.grid
        parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in Counter(memory.parts).most_common())
        restricted = "" if strategy == "auto" else f" with strategy {str(strategy)!r}"
        pieces = f" in {grid.microbatches} micro-batches" if grid.microbatches > 1 else ""
        return InfeasibleError(
            f"No plan{restricted} fits in {format_bytes(self.budget)} per rank on mesh {grid.mesh}. The smallest needs "
            f"{format_bytes(memory.peak_bytes)} (memory={memory.peak_bytes}){pieces}, at {memory.place}: {parts}. "
            "Raise `memory`, shrink the batch, add devices, or lift options that rule out sharding, "
            "recomputation or offload.",
            memory.peak_bytes,
        )


def _split_draws_alike(constraints: Constraints, space: Space, old_space: Space, old: Decisions) -> None:
    def draws(of: Space) -> dict:
        ops = reversed([op for op in of.nodes.ops if op.is_random])
        return {op.node.meta["random"]: op for op in ops}

    before = draws(old_space)
    for number, op in draws(space).items():
        if number in before:
            constraints.is_tiled[op.block] = before[number].block in old.tiled
            member, wanted = space.groups.member[op], str(old.option(old_space, before[number]))
            if not constraints.restrict(member.group, [str(option) == wanted for option in member.options]):
                raise PlanError(
                    f"Backward starts from other outputs than expected, and the random numbers of {op.module} cannot "
                    "be drawn again. Name the outputs that you differentiate in `outputs`."
                )
