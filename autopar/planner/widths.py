"""How many real tokens a plan is made for: those of a sample, in layouts that leave a way to run full rows too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from autopar.base.errors import InfeasibleError
from autopar.ir.graph import Joint
from autopar.ir.layout.sizes import Hints, evaluate
from autopar.ir.layout.spec import MeshShape
from autopar.ir.packing import RowCut, borders_of, dealt, fullest
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.planner.search import Search
from autopar.planner.simulator.memory import Memory
from autopar.planner.stored import storage_in
from autopar.planner.task import Task

Widths: TypeAlias = tuple[int, ...]


def widths_of(joint: Joint) -> Widths:
    return tuple(joint.hints[packing.width] for packing in joint.packings)


def set_widths(joint: Joint, widths: Sequence[int]) -> None:
    if tuple(widths) != widths_of(joint):
        joint.hints.update(zip((packing.width for packing in joint.packings), widths, strict=True))
        joint.analyses.clear()


def planned_widths(joint: Joint, plan: Plan) -> Widths:
    """The graph's own, unless the plan has some that suit it."""
    widths = plan.decisions.get("widths")
    is_sound = isinstance(widths, list) and all(type(width) is int and width > 0 for width in widths)
    return tuple(widths) if widths and is_sound and len(widths) == len(joint.packings) else widths_of(joint)


def adopt_widths(joint: Joint, plan: Plan) -> None:
    """For a graph that another process has planned."""
    set_widths(joint, planned_widths(joint, plan))


def outgrows(joint: Joint, plan: Plan) -> bool:
    """Whether the graph is traced for given widths, and those are larger than the plan's."""
    is_sampled = any(packing.lengths for packing in joint.packings)
    return not is_sampled and any(map(int.__gt__, widths_of(joint), planned_widths(joint, plan)))


def sampled_widths(joint: Joint, options: Options, counts: Sequence[int]) -> Widths:
    """What the sample needs when its rows are cut in so many pieces, and those again; without one, the graph's own."""
    if not (joint.packings and joint.packings[0].lengths):
        return widths_of(joint)
    lengths = np.array([packing.lengths for packing in joint.packings])
    borders = borders_of([RowCut(1, tuple(counts))], lengths.shape[1], {})
    orders = [slice(None), *[dealt(lengths.sum(0), borders)] * options.deals_rows]
    return min(
        (tuple(max(math.ceil(fullest(row[order], borders)[0]), 1) for row in lengths) for order in orders), key=sum
    )


def search(task: Task, storage_mesh: MeshShape | None, peak_bytes: Callable[[Plan, Hints], int]) -> tuple[Plan, Memory]:
    """It leaves the graph with the plan's widths."""
    joint, options = task.joint, task.options

    def solve(task: Task, mesh: MeshShape | None, widths: Widths) -> tuple[Plan, Memory]:
        set_widths(joint, widths)
        return Search(task, mesh).run()

    def for_sample(task: Task, mesh: MeshShape | None) -> tuple[Plan, Memory]:
        plan, memory = solve(task, mesh, sampled_widths(joint, options, task.mesh))
        finer = sampled_widths(joint, options, (plan.microbatches, *plan.layout_mesh[plan.stages > 1 :]))
        return solve(task, mesh, finer) if any(map(int.__gt__, finer, widths_of(joint))) else (plan, memory)

    def holding(plan: Plan) -> Task:
        """A later plan keeps the storage; and with random numbers, the micro-batches."""
        is_random = any("random" in node.meta for node in joint.graph.nodes)
        kept = replace(options, microbatches=plan.microbatches) if is_random else options
        return replace(task, storage=storage_in(plan), options=kept)

    if not (joint.packings and joint.packings[0].lengths):
        return Search(task, storage_mesh).run()
    plan, memory = for_sample(task, storage_mesh)
    full = {packing.width: evaluate(packing.length, joint.hints) for packing in joint.packings}
    if not task.storage and peak_bytes(plan, joint.hints | full) > task.budget:
        try:
            solve(replace(holding(plan), deadline=0), plan.layout_mesh, tuple(full.values()))  # Any plan will do.
        except InfeasibleError:
            with suppress(InfeasibleError):
                roomy, _ = solve(task, None, tuple(full.values()))
                plan, memory = for_sample(holding(roomy), roomy.layout_mesh)
    adopt_widths(joint, plan)
    return plan, memory
