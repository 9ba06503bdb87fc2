"""How well ``tune`` chooses, and what ``stats`` and ``profile`` cost: ``python -m bench.cpu_measuring``.

The plans are made for wrong clusters. All candidates then race as the sides of ``bench.cpu`` do, and the one that was
kept is compared with the winner.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import autopar
from autopar.frontends.measuring import tuning
from autopar.frontends.measuring.trials import work_of
from autopar.job.hardware.parts import Axis, Line
from autopar.job.launch import run_ranks
from autopar.runtime.measure.meter import Meter
from bench import common
from bench.cpu import ALL_WORKLOADS, build
from bench.cpu_peers import adamw

WRONG_LINKS = {"free links": Line(0, 1e15), "links of 10 MB/s": Line(0.01, 1e7)}
CANDIDATES = 4
TUNING_TARGET, COST_TARGET = 0.03, 0.01
_HOOKS = ("begin_call", "met", "note_run", "end_call", "end_backward", "end_update", "tell_ranks", "read")


def _compiled(workload: str, **options: Any) -> tuple[Any, common.Step]:
    model, batch = build(workload)
    rows = common.own_rows(batch)
    model = autopar.compile(model, autopar.init_mesh(), rows, batch="local", cache=False, **options)
    return model, common.training_step(model, adamw(model.parameters()), rows)


def tuned(workload: str, link: Line, rounds: int) -> list[float]:
    """How much slower than the fastest candidate the solver's plan is, and the one that ``tune`` kept."""
    cluster = replace(autopar.Cluster.preset("cpu", 2), axes=(Axis(link, link, link, link),))
    with mock.patch.object(tuning, "fastest", side_effect=tuning.fastest) as fastest:
        kept = work_of(_compiled(workload, cluster=cluster, tune=CANDIDATES)[0].plan)
    steps = {work_of(plan): _compiled(workload, plan=plan)[1] for plan in fastest.call_args.args[2].values()}
    for step in steps.values():
        step()
    seconds = common.alternate(steps, rounds)
    best = min(seconds.values(), key=statistics.median)
    return [common.paired_ratio(seconds[name], best)[1] - 1 for name in (next(iter(steps)), kept)]


def costs(workload: str, rounds: int) -> list[float]:
    """The share of a step that ``stats`` takes, read after each, and that by which a profile lengthens it."""
    (model, step), spent_s = _compiled(workload), [0.0]

    def counted(hook: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            spent_s[0] -= time.perf_counter()
            result = hook(*args, **kwargs)
            spent_s[0] += time.perf_counter()
            return result

        return run

    common.seconds_of(step, 20)
    with mock.patch.multiple(Meter, **{name: counted(getattr(Meter, name)) for name in _HOOKS}):
        step_s = common.seconds_of(lambda: (step(), model.stats())[0], 20)
    with tempfile.TemporaryDirectory() as folder, autopar.profile(model, Path(folder, "steps.html")):
        meter = model._context.meter
        profilers = {"on": meter.profiler, "off": None}
        sides = {name: lambda name=name: setattr(meter, "profiler", profilers[name]) or step() for name in profilers}
        seconds = common.alternate(sides, 10 * rounds, turn_s=1e-9)
    return [spent_s[0] / 20 / step_s, common.paired_ratio(seconds["on"], seconds["off"])[1] - 1]


def measure(workload: str, rounds: int) -> list[float]:
    return [*(x for link in WRONG_LINKS.values() for x in tuned(workload, link, rounds)), *costs(workload, rounds)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = ["llama_few_tokens", "conv_with_wide_head", "vit"]
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=usual, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args(argv)
    rows = []
    for workload in args.workloads:
        shares = run_ranks(measure, 2, workload, args.rounds, preload=common.PRELOAD)[0]
        rows.append([workload, *(f"{share:+.1%}" for share in shares)])
    header = [f"{links}: {side}" for links in WRONG_LINKS for side in ("untuned", "tuned")]
    print(common.table(["workload", *header, "stats", "profile"], rows))
    print(f"The targets are {TUNING_TARGET:.0%} behind the fastest candidate, and {COST_TARGET:.0%} of a step.")


if __name__ == "__main__":
    main()
