"""The planner's entry points. None of them needs a process group."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from autopar.base.errors import AutoparError, InfeasibleError, OptionError
from autopar.base.garbage import collected_rarely
from autopar.codegen.code import Instruction
from autopar.codegen.lower import Target
from autopar.codegen.outline import outline
from autopar.codegen.passes import generate, make_code
from autopar.ir.graph import Joint
from autopar.ir.layout.spec import Coordinate, MeshShape
from autopar.ir.pipeline import MICROBATCH
from autopar.ir.program import Program
from autopar.ir.strategies import MANUAL, Degrees
from autopar.job.hardware.cluster import Cluster
from autopar.job.hardware.presets import PRESETS
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.planner import widths
from autopar.planner.constraints import Storage
from autopar.planner.finished import peak_memory, resolved, reused, with_cuda_graphs
from autopar.planner.pricing import Pricing
from autopar.planner.search import Search, for_named_strategies
from autopar.planner.stored import check_applies, decided, pricing_of, storage_in
from autopar.planner.task import Task
from autopar.space.space import Decisions

logger = logging.getLogger("autopar")


@collected_rarely()
def make_plan(
    joint: Joint,
    mesh: MeshShape,
    cluster: Cluster,
    options: Options,
    *,
    model_name: str,
    storage: Storage | None = None,
    storage_mesh: MeshShape | None = None,
    reserved_bytes: int = 0,
    progress: Callable[[str], None] | None = None,
    like: tuple[Joint, Plan] | None = None,
    advises: bool = True,
    can_replay: bool = False,
) -> Plan:
    """``storage`` fixes master layouts, on ``storage_mesh``. Random calls are split as in ``like``, to draw the same.

    If nothing fits and it ``advises``, the error says whether stages or micro-batches would. ``can_replay`` says that
    the plan is about to run on GPUs, where spare memory goes to CUDA graphs.
    """
    started, mesh = time.monotonic(), tuple(mesh)
    is_known_gpu = cluster.name in PRESETS and cluster.device_type == "cuda"
    if options.float8 and is_known_gpu and cluster.kernels.matmul.float8 is None:
        raise OptionError(f'The devices of {cluster.name} have no float8 products. Pass precision="bf16".')
    if (given := options.plan) is not None:
        check_applies(given, joint, mesh, options)
        is_outgrown = bool(storage) and widths.outgrows(joint, given)
        if not (like or is_outgrown) and (same := reused(given, joint, options, storage, reserved_bytes)):
            return with_cuda_graphs(joint, *same, options) if can_replay else same[0]
        if storage is None:
            logger.warning(
                "The plan was made for another graph of this model (other input shapes, outputs or library versions). "
                "Its parameter layouts are kept, and the rest is solved again."
            )
        storage, storage_mesh, mesh = storage_in(given) | dict(storage or {}), given.layout_mesh, given.mesh
        strategy = given.strategy if given.strategy in MANUAL else "auto"
        budget = options.memory or given.settings.get("memory")
        host = options.host_memory or given.settings.get("host_memory")
        options = replace(options, strategy=strategy, memory=budget, host_memory=host, searches_mesh=False)
        given = None if is_outgrown else given  # More tokens may need more micro-batches.
    task = Task(
        joint, mesh, cluster, options, model_name, progress or logger.debug, started + options.time_limit,
        storage or {}, reserved_bytes, given, like,
    )  # fmt: skip
    try:
        plan, memory = widths.search(task, storage_mesh, lambda plan, hints: peak_memory(joint, plan, options, hints))
    except InfeasibleError as error:
        advice = _advice(task) if advises and not storage and not isinstance(options.strategy, Degrees) else ""
        raise InfeasibleError(f"{error}{advice}", error.minimum_memory) from None
    plan = with_cuda_graphs(joint, plan, memory, options) if can_replay else plan
    return replace(plan, solve_seconds=time.monotonic() - started)


@collected_rarely()
def compare_plans(
    joint: Joint,
    mesh: MeshShape,
    cluster: Cluster,
    options: Options,
    *,
    model_name: str,
    progress: Callable[[str], None] | None = None,
) -> dict[str, Plan | None]:
    """The solver's plan, each named strategy's, and the best degrees'."""

    def plan(chosen: Options) -> Plan:
        if progress:
            progress(f"Planning {chosen.strategy}")
        return make_plan(joint, mesh, cluster, replace(chosen, plan=None), model_name=model_name, advises=False)

    plans: dict[str, Plan | None] = {}
    plain = for_named_strategies(options)
    for strategy in ("auto", *MANUAL):
        try:
            plans[strategy] = plan(replace(options if strategy == "auto" else plain, strategy=strategy))
        except InfeasibleError:
            plans[strategy] = None
    (progress or logger.debug)("Planning manual")
    started, free = time.monotonic(), replace(options, strategy="auto")
    widths.set_widths(joint, widths.sampled_widths(joint, options, mesh))
    task = Task(joint, tuple(mesh), cluster, free, model_name, logger.debug, started + options.time_limit)
    manual = None if options.pins else Search(task).best_manual()
    plans["manual"] = manual and replace(manual, solve_seconds=time.monotonic() - started)
    fastest = min(filter(None, plans.values()), key=lambda plan: plan.step_time, default=None)
    if fastest is not None:
        # The search leaves ties, and what it has no time for.
        auto = fastest if fastest is plans["auto"] else replace(fastest, strategy="auto", status="feasible")
        rivals = {name: (p.step_time, p.peak_memory) if p else None for name, p in plans.items() if name != "auto"}
        plans["auto"] = replace(auto, rivals=rivals)
    return plans


@collected_rarely()
def make_program(joint: Joint, plan: Plan, options: Options, coordinate: Coordinate, device: torch.device) -> Program:
    """``coordinate`` is on the plan's ``layout_mesh``."""
    target, decisions, stage = _rank(joint, plan, options, coordinate, device)
    return generate(target, decisions, resolved(options, plan), stage)


@collected_rarely()
def priced_code(
    joint: Joint, plan: Plan, options: Options, coordinate: Coordinate, device: torch.device
) -> tuple[list[Instruction], Pricing]:
    """A rank's instructions for one micro-batch, and what prices them. Regions of packed tokens are not outlined."""
    widths.adopt_widths(joint, plan)
    target, decisions, stage = _rank(joint, plan, options, coordinate, device)
    codes = make_code(target, decisions, options.backend, stage).chunks.values()
    if options.backend == "inductor" and not joint.packings:
        for code in codes:
            outline(code, target.space.mesh, frozenset(), frozenset())
    return [each for code in codes for each in code.instructions()], pricing_of(joint, plan, options)


def _rank(
    joint: Joint, plan: Plan, options: Options, coordinate: Coordinate, device: torch.device
) -> tuple[Target, Decisions, int]:
    space, decisions = decided(joint, plan, options)
    stage = coordinate[0] if space.grid.is_staged else 0
    within = (coordinate[0] - stage, *coordinate[1:], *[MICROBATCH] * (space.grid.microbatches > 1))
    return Target(space, within, device, options.reduce_dtype), decisions, stage


def _advice(task: Task) -> str:
    options = task.options
    wider = {
        'microbatches="auto"': replace(options, microbatches=None),
        'stages="auto"': replace(options, stages=None),
        'stages="auto" and microbatches="auto"': replace(options, stages=None, microbatches=None),
    }
    tried = [options, *([wider['stages="auto"']] if task.mesh[0] == 1 else [])]
    for words, other in wider.items():
        if other not in tried and not task.is_late:
            tried.append(other)
            with suppress(AutoparError):
                if arrangement := Search(replace(task, options=other)).thriftiest():
                    grid = arrangement.grid
                    stages = f"{grid.stages} stages and " if grid.stages > 1 else ""
                    return f" With {words} it fits, in {stages}{grid.microbatches} micro-batches."
    return ""
