"""autopar's side of the GPU benchmark. A side prepares in little memory, and returns what is then run in its turn."""

from __future__ import annotations

import cProfile
import io
import pstats
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import autopar
from autopar.job.comm.transports import groups
from autopar.plan.options import Options
from autopar.planner import with_host_wait
from bench.gpu.setup import GIB, RANKS, Row, Setup, Step, Turn

Side = Callable[[Setup], Turn]
Job = tuple[Side, Setup]


class _CollectiveClock:
    """The host's time in the calls that stand in for collectives."""

    def __init__(self) -> None:
        self.seconds, self.calls, issue = 0.0, 0, groups.issue
        groups.issue = lambda *args, **kwargs: issue(self._timed, *args, **kwargs)

    def _timed(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        collective(*args, **kwargs)
        self.seconds += time.perf_counter() - start
        self.calls += 1


_CLOCK = _CollectiveClock()


def host_profile(work: Callable[[], Any], lines: int = 45) -> list[str]:
    """Where Python spends its time. Autograd stays on this thread for it."""
    profiler, text = cProfile.Profile(), io.StringIO()
    with torch.autograd.set_multithreading_enabled(False):
        profiler.runcall(work)
    pstats.Stats(profiler, stream=text).strip_dirs().sort_stats("cumulative").print_stats(lines)
    return [line for line in text.getvalue().splitlines() if line.strip()]


def _without_links(plan: autopar.Plan, options: Options) -> autopar.Plan:
    parts = {name: time_s for name, time_s in plan.time_parts.items() if name != "exposed communication"}
    return with_host_wait(replace(plan, time_parts=parts, step_time=sum(parts.values())), options)


def compiled(setup: Setup, budget_gib: float | None = None, **options: Any) -> tuple[Any, Step]:
    options = {"precision": "bf16", "backend": "inductor", "cache": False, **options}
    options |= {"backend": "eager"} if setup.toy else {}
    options |= {"batch": "local", "outputs": ["loss"], "memory": budget_gib and int(budget_gib * GIB)}
    if setup.only_compiles:
        options["cluster"] = autopar.Cluster.preset("h200", (RANKS,))
    model = setup.build()
    model = autopar.compile(model, setup.join(), setup.batch(model.config), **options)
    model.unfilled.clear()  # The trainer fills the shards in place of a checkpoint.
    return model, setup.trainer(model)


def ours(setup: Setup, **options: Any) -> Turn:
    """It plans in its turn, since it times the card first."""

    def turn() -> tuple[Step, Callable[[], Row]]:
        model, step = compiled(setup, **options)

        def facts() -> Row:
            plan, _CLOCK.seconds, _CLOCK.calls = model.plan, 0.0, 0
            setup.timed(step)
            return {
                "collectives": _CLOCK.calls,
                "collectives_host_s": _CLOCK.seconds,
                "planning_s": plan.solve_seconds,
                "sent_bytes": plan.comm_bytes,
                "predicted_alone_s": _without_links(plan, model._context.options).step_time,
                "time_parts": plan.time_parts,
                "kernel_times": plan.kernel_times,
                "corrections": vars(plan.cluster.kernels.corrections),
                "launches": plan.launches,
                "predicted_s": plan.step_time,
                "predicted_peak_bytes": plan.peak_memory,
                "plan": str(plan).splitlines(),
            }

        return step, facts

    return turn
