"""``tune``: which plans are worth timing, and the fastest of them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.errors import AutoparError, InfeasibleError
from autopar.frontends.measuring.cache import Plans
from autopar.frontends.measuring.trials import work_of
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.plan import Plan
from autopar.plan.report.format import duration
from autopar.state.parameters import masters
from autopar.state.tensors.dtensors import local_of

_NEAR, _MOST_REMATCHES = 1.3, 2
_logger = logging.getLogger("autopar")


def candidates(own: Plan, rivals: Callable[[], Plans], count: int) -> dict[str, Plan]:
    """The search's ``own`` plan, the best manual one, and then always the one that is least like those so far.

    Predictions only break ties, since it is they that are in doubt.
    """
    others: dict[str, Plan] = {}
    with suppress(AutoparError):  # Pins may contradict the manual strategies.
        others = {name: plan for name, plan in rivals().items() if plan and name != "auto"} if count > 1 else {}
    chosen, ranked = {own.strategy: own}, sorted(others, key=lambda name: others[name].step_time)
    pick = next(iter(ranked), None)
    while pick is not None and len(chosen) < count:
        if work_of(others[pick]) not in map(work_of, chosen.values()):
            chosen[pick] = others[pick]
        ranked.remove(pick)
        gaps = {name: min(_distance(others[name], plan) for plan in chosen.values()) for name in ranked}
        pick = max(ranked, key=gaps.__getitem__, default=None)
    return chosen


def _distance(a: Plan, b: Plan) -> float:
    """The shares of the weights that are used and kept otherwise, and of the blocks that are recomputed otherwise."""
    pairs = [(math.prod(p.shape), p, b.params[name]) for name, p in a.params.items()]
    weights = sum(
        n * (2 * (p.spec != q.spec) + abs(p.zero - q.zero) / 3 + (p.offload != q.offload)) for n, p, q in pairs
    )
    again = [sum(block.recompute != "none" for block in plan.blocks) / max(len(plan.blocks), 1) for plan in (a, b)]
    grids = [(plan.layout_mesh, plan.stages, plan.microbatches) for plan in (a, b)]
    return weights / max(sum(n for n, *_ in pairs), 1) + abs(again[0] - again[1]) + (grids[0] != grids[1]) / 2


def in_turns(time: Callable[[dict[str, Plan]], Plans], plans: dict[str, Plan]) -> Plans:
    """Those near the lead run again, in the other order, until it stays with one. Each keeps its best time.

    A machine's speed drifts by more than good plans differ.
    """
    results, leader = time(plans), None
    for _ in range(_MOST_REMATCHES):
        times_s = {name: plan.measured_step_time or 0.0 for name, plan in results.items() if plan}
        before, leader = leader, min(times_s, key=times_s.__getitem__, default="")
        plans = {n: p for n, p in reversed(plans.items()) if n in times_s and times_s[n] <= _NEAR * times_s[leader]}
        if leader == before or len(set(map(work_of, plans.values()))) < 2:
            break
        again = time(plans).items()
        results |= {name: plan for name, plan in again if plan and (plan.measured_step_time or 0.0) < times_s[name]}
    return results


def fastest(comm: Comm, results: Plans, plans: dict[str, Plan]) -> Plan:
    """Of ``plans``, given the results of their trials."""
    timed = {name: plan for name in plans if (plan := results[name])}
    if not timed:
        least = min(plan.peak_memory for plan in plans.values())
        raise InfeasibleError(
            f"Each plan that was timed ({', '.join(plans)}) ran out of memory. Pass a smaller `memory`, "
            "so that the plans fit what is really free.",
            least,
        )
    best = min(timed, key=lambda name: timed[name].measured_step_time or 0.0)
    if comm.index == 0:
        times = (f"{n} {duration(timed[n].measured_step_time or 0) if n in timed else 'out of memory'}" for n in plans)
        _logger.info("Timed %s. Keeping %s.", ", ".join(times), best)
    return timed[best]


@torch.no_grad()
def make_room(comm: Comm, parameters: Iterable[Tensor], plans: Iterable[Plan]) -> None:
    """Masters that would not fit a GPU beside their copies wait on the host, as those of a large model do anyway."""
    free = [p for p in parameters if isinstance(p, DTensor) and not masters.has_fixed_storage(p) and p.is_cuda]
    held_bytes = sum(local_of(parameter).nbytes for parameter in free)
    if agreement.on_any_rank(comm, "tuning", any(plan.peak_memory + held_bytes > plan.budget for plan in plans)):
        for parameter in free:
            masters.store_as(parameter, Comm.of(parameter.device_mesh), masters.storage_of(parameter)[0], True)
