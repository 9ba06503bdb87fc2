"""``PlanChooser``: where a plan for a real mesh comes from: the cache, a search, or a contest of timed plans."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from torch import nn

from autopar import planner
from autopar.base.compat import autograd
from autopar.base.errors import AutoparError, InfeasibleError, OptionError, PlanError
from autopar.base.progress import Phase
from autopar.capture import Trace
from autopar.frontends.measuring import tuning
from autopar.frontends.measuring.cache import PlanCache, Plans, choices_of
from autopar.frontends.measuring.kernels import corrections_for
from autopar.frontends.measuring.trials import Trials, usable_memory
from autopar.ir.graph import Joint
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.hardware.calibrate import hardware_key, presumed
from autopar.job.hardware.cluster import Cluster
from autopar.job.hardware.parts import Corrections
from autopar.plan import Plan
from autopar.plan.comparison import Comparison
from autopar.plan.options import Options
from autopar.runtime.interface import Example, Request

T = TypeVar("T")
_SURPRISE = 1.15
"""If a plan's kernels were priced so many times too high or too low, the search is made again."""
_logger = logging.getLogger("autopar")


def cluster_for(comm: Comm, options: Options) -> Cluster:
    """The hardware to plan for. A collective call, if it must be measured."""
    cluster = options.cluster or (options.plan.cluster if options.plan else None)
    if cluster is None:
        try:
            with Phase("Measuring the cluster").running():
                return Cluster.measure(comm.mesh)
        except PlanError as error:
            cluster = Cluster(**vars(presumed(comm)))
            comm.log.warning('Planning with the figures of the preset "%s". %s', cluster.name, error)
    if options.cluster and math.prod(cluster.shape) != comm.size:
        raise OptionError(
            f"`cluster` describes {math.prod(cluster.shape)} devices, {cluster.shape}, but the mesh is {comm.shape}. "
            f"Pass cluster.with_shape({comm.shape}), or leave it out to measure this mesh."
        )
    return cluster.with_shape(comm.shape)


def _with_less_host(cluster: Cluster, request: Request) -> Cluster:
    left = cluster.host_memory and max(cluster.host_memory - request.host_bytes, 1)
    return dataclasses.replace(cluster, host_memory=left)


class PlanChooser:
    """For one model on one mesh. Its public methods are collective calls, in which the first rank searches."""

    def __init__(self, model: nn.Module, comm: Comm, options: Options) -> None:
        self._model, self._comm, self._options = model, comm, options
        self._cluster: Cluster | None = None
        self._tuned: dict[str, Plan] = {}
        """By the module's name. Its later plans keep these layouts."""
        self._corrections: dict[str, Corrections] = {}
        """By the module's name, from the first plan whose kernels were timed."""

    @property
    def cluster(self) -> Cluster | None:
        """``None`` until something has needed it."""
        return self._cluster

    def budget_bytes(self) -> int:
        self._cluster = self._cluster or cluster_for(self._comm, self._options)
        return self._options.memory or self._cluster.memory

    def choose(self, trace: Trace, request: Request, options: Options, example: Example | None) -> Plan:
        comm, joint = self._comm, trace.joint
        if request.storage or request.like or request.is_minor or autograd.in_backward():
            options = dataclasses.replace(options, tune=0)  # Layouts are settled, or it is a small part of a step.
        cache = self._cache(joint, request, options, timed_on=options.tune and hardware_key(comm))
        if not (plan := (self._on_first_rank(cache.load) or {}).get("")):
            found = self._calibrated_plan(joint, request, options)
            plan = own = found if found == options.plan else planner.with_host_wait(found, options)
            if options.tune:
                is_open = options.strategy == "auto" and options.plan is None
                rivals = functools.partial(self._rivals, joint, request, options) if is_open else dict
                plans = self._on_first_rank(lambda: tuning.candidates(own, rivals, options.tune))
                tuning.make_room(comm, self._model.parameters(), plans.values())
                plan = tuning.fastest(comm, self._timed(trace, request, options, example, plans), plans)
            self._on_first_rank(lambda: bool(cache.store({"": plan})))
        self._corrections[request.name] = plan.cluster.kernels.corrections
        if options.tune:
            self._tuned[request.name] = plan
        return plan

    def compare(self, trace: Trace, request: Request, options: Options, example: Example, measures: bool) -> Comparison:
        self.budget_bytes()
        if not (options.cluster or options.plan):
            with suppress(InfeasibleError):
                self.choose(trace, request, dataclasses.replace(options, tune=0), None)  # It times the kernels.
        plans = self._on_first_rank(lambda: self._rivals(trace.joint, request, options))
        if not (measures or options.tune):
            return Comparison(plans)
        timed = self._timed(trace, request, options, example, {name: plan for name, plan in plans.items() if plan})
        if options.tune and (own := plans["auto"]):
            tried = tuning.candidates(own, lambda: plans, options.tune)
            timed["auto"] = tuning.fastest(self._comm, timed, tried) if any(map(timed.get, tried)) else None
        return Comparison(plans | timed, [name for name, plan in timed.items() if plan is None])

    def outgrows_memory(self, plan: Plan, options: Options) -> bool:
        """Open the plan's communicators, which take a GPU's memory, and measure the budget again."""
        comm, cluster = self._comm, self._cluster
        if options.memory or options.cluster or options.plan or comm.lanes.uses_links(comm.device):
            return False
        assert cluster is not None
        lost_bytes = max(cluster.memory - usable_memory(comm, plan), 0)
        self._cluster = dataclasses.replace(cluster, memory=cluster.memory - lost_bytes)
        return lost_bytes > 0 and plan.peak_memory > plan.budget - lost_bytes

    def _on_first_rank(self, work: Callable[[], T]) -> T:
        with Phase("Planning").running():
            return agreement.on_first_rank(self._comm, "planning", work, PlanError)

    def _timed(
        self, trace: Trace, request: Request, options: Options, example: Example | None, plans: dict[str, Plan]
    ) -> Plans:
        assert example is not None
        return tuning.in_turns(Trials(self._comm, options, request, trace, example).timed, plans)

    def _cache(self, joint: Joint, request: Request, options: Options, **facts: Any) -> PlanCache:
        self.budget_bytes()
        assert self._cluster is not None
        earlier = request.like.plan if request.like else self._tuned.get(request.name) if request.storage else None
        facts.update(
            self._arguments(request), progress=None, like=earlier and (bool(request.like), choices_of(earlier))
        )
        cluster = _with_less_host(self._cluster, request)
        return PlanCache(joint, cluster, options, self._clusters(request, options)[0].memory, **facts)

    def _arguments(self, request: Request) -> dict[str, Any]:
        return {
            "model_name": type(request.module).__name__,
            "storage": request.storage or None,
            "storage_mesh": request.storage_mesh,
            "reserved_bytes": request.reserved_bytes + request.load.held_bytes,
            "progress": _logger.info,
            "can_replay": self._comm.device.type == "cuda",
            "like": request.like and (request.like.trace.joint, request.like.plan),
        }

    def _clusters(self, request: Request, options: Options) -> list[Cluster]:
        """Other models share the device, but not an explicit budget; and some of them may be garbage by now."""
        assert self._cluster is not None
        cluster = self._cluster.corrected(self._corrections.get(request.name, self._cluster.kernels.corrections))
        cluster = _with_less_host(cluster, request)
        rest = dataclasses.replace(cluster, memory=max(cluster.memory - request.shared_bytes, 1))
        return [rest] * bool(request.shared_bytes and options.memory is None and options.plan is None) + [cluster]

    def _calibrated_plan(self, joint: Joint, request: Request, options: Options) -> Plan:
        """A search, and a timing of the kernels that it chose, unless an earlier plan's were timed."""
        search = functools.partial(self._plan, joint, request, options)
        plan = self._on_first_rank(search)
        is_timed = plan.cluster.kernels.corrections != Corrections()
        if is_timed or options.cluster or options.plan or request.like or autograd.in_backward():
            return plan
        for may_search in (True, False):
            with Phase("Timing kernels").running():
                found = self._corrections[request.name] = corrections_for(self._comm, joint, plan, options)
            if found == plan.cluster.kernels.corrections:
                break
            before = plan
            plan = self._on_first_rank(
                functools.partial(planner.repriced, joint, plan, plan.cluster.corrected(found), options)
            )
            ratio = sum(plan.kernel_times.values()) / sum(before.kernel_times.values())
            has_choice = self._comm.size > 1 or plan.host_memory or "recompute" in plan.time_parts
            if not (may_search and has_choice) or 1 / _SURPRISE < ratio < _SURPRISE:
                break
            if choices_of(plan := self._on_first_rank(search)) == choices_of(before):
                break
        return plan

    def _plan(self, joint: Joint, request: Request, options: Options) -> Plan:
        arguments = self._arguments(request)
        *beside, alone = self._clusters(request, options)
        if request.storage and not request.like and (tuned := self._tuned.get(request.name)):
            with suppress(AutoparError):
                kept = dataclasses.replace(options, plan=tuned)
                return planner.make_plan(joint, tuned.mesh, [*beside, alone][0], kept, **arguments)
        for cluster in beside:
            try:
                return planner.make_plan(joint, self._comm.shape, cluster, options, **arguments)
            except InfeasibleError:
                _logger.info("No plan fits beside the job's other models. Planning as if they were gone.")
        return planner.make_plan(joint, self._comm.shape, alone, options, **arguments)

    def _rivals(self, joint: Joint, request: Request, options: Options) -> Plans:
        """Each strategy's plan, as it would run here."""

        def search() -> Plans:
            arguments = self._arguments(request)
            cluster = self._clusters(request, options)[0]
            named = {name: arguments[name] for name in ("model_name", "progress")}
            plans = planner.compare_plans(joint, self._comm.shape, cluster, options, **named)
            if arguments["can_replay"] or arguments["reserved_bytes"]:
                for name, plan in plans.items():
                    try:
                        given = dataclasses.replace(options, plan=plan)
                        plans[name] = plan and planner.make_plan(joint, plan.mesh, cluster, given, **arguments)
                    except InfeasibleError:
                        plans[name] = None
            return {name: plan and planner.with_host_wait(plan, options) for name, plan in plans.items()}

        return self._cache(joint, request, dataclasses.replace(options, tune=0), compares=True).through(search)
