"""Decisions as JSON values inside a plan, and the way back to them and their space.

Options are stored by their layouts, not by their position, beside a fingerprint of the groups that they belong to.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autopar.base.errors import AutoparError, PlanError
from autopar.ir.graph import Joint
from autopar.ir.layout.spec import MeshShape, ShardingSpec
from autopar.ir.strategies import SCHEDULES
from autopar.job.hardware.cluster import Cluster
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.planner.constraints import Storage
from autopar.planner.pricing import Pricing
from autopar.space.chunks import Chunks, Staging
from autopar.space.grid import Grid, Parallelism
from autopar.space.space import Bucketing, Decisions, Policy, Space, SpaceSettings, storages

KEPT_SPACES = 4
_SOLVE_AGAIN = "Make a new plan with autopar.solve or `autopar plan`, or leave `plan` out."


def store(space: Space, decisions: Decisions) -> dict[str, Any]:
    chunks = decisions.chunks
    return {
        "graph": space.fingerprint,
        "picks": [str(leader.options[decisions.picks[leader.group]]) for leader in space.groups.leaders],
        "pins": {name: str(spec) for name, spec in space.settings.pins.items()},
        "bucket_bytes": decisions.bucketing.bucket_bytes,
        "prefetch": decisions.bucketing.prefetch,
        **({"duties": list(map(list, space.grid.parallelisms))} if space.grid.parallelisms else {}),
        **({"fine": True} if space.grid.is_fine else {}),
        "starts": list(chunks.staging.starts),
        **({"order": chunks.staging.schedule} if space.runs_ahead else {}),
    }


def stored_grid(plan: Plan) -> Grid:
    shape = tuple(plan.layout_mesh)
    try:
        axes = tuple(Parallelism(degree, bool(experts)) for degree, experts in plan.decisions.get("duties", ()))
        is_sound = len(axes) in (0, len(shape)) and all(axis.degree in ("pp", "dp", "cp", "tp") for axis in axes)
    except (TypeError, ValueError):
        is_sound = False
    is_sound &= math.prod(shape) == math.prod(plan.mesh) and (plan.stages == 1 or shape[:-1][:1] == (plan.stages,))
    if not is_sound:
        raise PlanError(f"The plan is damaged: its grid does not fit its mesh and stages. {_SOLVE_AGAIN}")
    return Grid(shape, plan.stages > 1, plan.microbatches, axes, bool(plan.decisions.get("fine")))


def _stored_pins(plan: Plan) -> dict[str, ShardingSpec]:
    try:
        return {name: ShardingSpec.parse(text) for name, text in plan.decisions["pins"].items()}
    except (KeyError, AttributeError, AutoparError):
        raise PlanError(f"The plan's list of pins is damaged. {_SOLVE_AGAIN}") from None


def storage_in(plan: Plan) -> dict[str, tuple[ShardingSpec, bool]]:
    return {name: (param.storage, param.offload) for name, param in plan.params.items()}


def pricing_of(joint: Joint, plan: Plan, options: Options) -> Pricing:
    return pricing_for(joint, plan.cluster, stored_grid(plan), options, _stored_pins(plan), storage_in(plan))


def decided(joint: Joint, plan: Plan, options: Options) -> tuple[Space, Decisions]:
    space = pricing_of(joint, plan, options).space
    decisions = restore(space, plan)
    if decisions is None:
        raise PlanError(
            "This rank traced another graph than the one that was planned. "
            "Run the same model, inputs and library versions on every rank."
        )
    return space, decisions


def pricing_for(
    joint: Joint, cluster: Cluster, grid: Grid, options: Options, pins: Mapping[str, ShardingSpec], storage: Storage
) -> Pricing:
    """The latest spaces are kept with the graph, for other strategies and for codegen."""
    cluster = cluster.with_shape(grid.shape)
    staged = {name: spec for name, (spec, _) in storage.items() if spec.stages and not grid.is_staged}
    settings = SpaceSettings(options.batch == "local", dict(pins), options.statistics == "microbatch", staged)
    cluster, is_fused = replace(cluster, memory=1), options.backend == "inductor"
    kept = [
        each for each in joint.analyses.get(Pricing, ()) if (each.space.grid, each.space.settings) == (grid, settings)
    ]
    pricing = next((each for each in kept if (each.cluster, each.is_fused) == (cluster, is_fused)), None)
    if pricing is None:  # Corrections do not change the space.
        spaces = (each.space for each in kept if each.cluster.corrected(cluster.kernels.corrections) == cluster)
        pricing = Pricing(
            next(spaces, None) or Space(joint, grid, settings, cluster.collective_time), cluster, is_fused
        )
    return keep_pricing(joint, pricing)


def keep_pricing(joint: Joint, pricing: Pricing) -> Pricing:
    others = [each for each in joint.analyses.get(Pricing, ()) if each is not pricing]
    joint.analyses[Pricing] = [*others[1 - KEPT_SPACES :], pricing]
    return pricing


def restore(space: Space, plan: Plan) -> Decisions | None:
    """``None`` if the plan was made for another graph, such as one of other input shapes."""
    stored = plan.decisions
    if stored.get("graph") != space.fingerprint:
        return None
    try:
        picks = [
            next(i for i, option in enumerate(leader.options) if str(option) == text)
            for leader, text in zip(space.groups.leaders, stored["picks"], strict=True)
        ]
        levels = [block.recompute for block, _ in zip(plan.blocks, space.blocks, strict=True)]
        bucketing = Bucketing(int(stored["bucket_bytes"]), bool(stored["prefetch"]))
        chunks = _chunks(space, plan)
    except (KeyError, ValueError, TypeError, StopIteration):
        raise PlanError(f"The plan is damaged: its decisions do not fit its own graph. {_SOLVE_AGAIN}") from None
    policies = {}
    for name, param in plan.params.items():
        storage = param.storage.with_stages(()) if space.grid.is_staged else param.storage
        policies[name] = Policy(storage, param.keep, param.defer, param.offload, param.residency)
    offloaded = frozenset(number for number, block in enumerate(plan.blocks) if block.offload)
    tiled = frozenset(number for number, block in enumerate(plan.blocks) if block.is_tiled)
    return Decisions(picks, policies, levels, bucketing, chunks, offloaded, tiled)


def _chunks(space: Space, plan: Plan) -> Chunks:
    stored: Mapping[str, Any] = {"starts": [0], "order": "gpipe", **plan.decisions}
    starts, order = tuple(map(int, stored["starts"])), SCHEDULES[SCHEDULES.index(stored["order"])]
    holders = {name: p.storage.stages for name, p in plan.params.items()}
    if starts[:1] != (0,) or list(starts) != sorted(starts) or len(starts) % plan.stages:
        raise ValueError(starts)
    chunks = Chunks(space.nodes, space.loop, Staging(plan.stages, order, starts), holders)
    is_held = plan.stages == 1 or all(holders[p.name] == stages for p, stages in chunks.holders.items())
    if not is_held or not (space.runs_ahead or order == "gpipe"):
        raise ValueError(holders)
    return chunks


def check_applies(plan: Plan, joint: Joint, mesh: MeshShape, options: Options) -> None:
    grid = stored_grid(plan)
    if tuple(plan.mesh) != mesh and not (options.searches_mesh and math.prod(plan.mesh) == math.prod(mesh)):
        raise PlanError(
            f"The plan is for a mesh of shape {tuple(plan.mesh)}, but this one has shape {mesh}. "
            f"Run on init_mesh({tuple(plan.mesh)}), or make a plan for this mesh."
        )
    shapes = {s.name: node.meta["value"].shape for node, s in joint.sources.items() if s.kind == "parameter"}
    for name in (*shapes, *plan.params):
        planned = plan.params.get(name)
        if planned is None or tuple(planned.shape) != shapes.get(name):
            there = f"has shape {tuple(planned.shape)}" if planned else "is missing"
            here = f"has shape {shapes[name]}" if name in shapes else "is missing"
            raise PlanError(
                f"The plan is for another model ({plan.model}): the parameter {name} {there} in the plan and {here} "
                f"in this model. {_SOLVE_AGAIN}"
            )
        if planned.storage.with_stages(()) not in storages(shapes[name], grid.shape):
            raise PlanError(f"The plan is damaged: {name} cannot be stored as '{planned.storage}'. {_SOLVE_AGAIN}")
    settings = options.settings
    for name in ("precision", "master_weights"):
        if plan.settings.get(name) != settings[name]:
            raise PlanError(
                f"The plan was made with {name}={plan.settings.get(name)!r}, but now it is {settings[name]!r}. "
                "Pass the plan's value, or make a new plan."
            )
