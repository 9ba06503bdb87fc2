"""How well ``tune`` chooses, and what ``stats`` and ``profile`` cost: ``python -m bench.measuring``.

The plans are made for wrong clusters. All candidates then race as the sides of ``bench.cpu`` do, and the one that was
kept is compared with the winner. Workloads of ``bench.cpu`` run on two CPU ranks, and cases of ``bench.gpu`` on a card.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import autopar
from autopar.frontends.measuring import tuning
from autopar.frontends.measuring.trials import work_of
from autopar.job.hardware.parts import Axis, Line
from autopar.job.launch import run_ranks
from autopar.runtime.measure.meter import Meter
from autopar.runtime.measure.profiler import Profiler
from bench import common
from bench.cpu import ALL_WORKLOADS, build
from bench.cpu_peers import adamw
from bench.gpu import sides
from bench.gpu.setup import CASES, RANKS, Setup

WRONG_LINKS = {"free links": Line(0, 1e15), "links of 10 MB/s": Line(0.01, 1e7)}
CANDIDATES = 4
TUNING_TARGET, COST_TARGET = 0.03, 0.01
_HOOKS = ("begin_call", "met", "note_run", "end_call", "end_backward", "end_update", "tell_ranks", "read")

Compile = Callable[..., tuple[Any, common.Step]]
"""Takes options, and returns a model and its step."""


def _on_cpus(workload: str, **options: Any) -> tuple[Any, common.Step]:
    model, batch = build(workload)
    rows = common.own_rows(batch)
    model = autopar.compile(model, autopar.init_mesh(), rows, batch="local", cache=False, **options)
    return model, common.training_step(model, adamw(model.parameters()), rows)


def _warm(step: common.Step) -> common.Step:
    for _ in range(3):
        step()
    return step


def tuned(compiled: Compile, cluster: autopar.Cluster, rounds: int) -> list[float]:
    """How much slower than the fastest candidate the solver's plan is, and the one that ``tune`` kept."""
    with mock.patch.object(tuning, "fastest", side_effect=tuning.fastest) as fastest:
        kept = work_of(compiled(cluster=cluster, tune=CANDIDATES)[0].plan)
    steps = {work_of(plan): _warm(compiled(plan=plan)[1]) for plan in fastest.call_args.args[2].values()}
    seconds = common.alternate(steps, rounds)
    best = min(seconds.values(), key=statistics.median)
    return [common.paired_ratio(seconds[name], best)[1] - 1 for name in (next(iter(steps)), kept)]


def costs(model: Any, step: common.Step, rounds: int) -> list[float]:
    """The share of a step that ``stats`` takes, read after each, and that by which a profile lengthens one it times."""
    context, spent_s = model._context, [0.0]

    def counted(hook: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            spent_s[0] -= time.perf_counter()
            result = hook(*args, **kwargs)
            spent_s[0] += time.perf_counter()
            return result

        return run

    def profiled() -> Any:
        with mock.patch.object(context.meter, "profiler", Profiler(context.comm)):
            return step()

    seconds = common.alternate({"on": _warm(profiled), "off": _warm(step)}, 3 * rounds, turn_s=1e-9)
    with mock.patch.multiple(Meter, **{name: counted(getattr(Meter, name)) for name in _HOOKS}):
        step_s = common.seconds_of(lambda: (step(), model.stats())[0], 3 * rounds)
    return [spent_s[0] / (3 * rounds) / step_s, common.paired_ratio(seconds["on"], seconds["off"])[1] - 1]


def measure(compiled: Compile, cluster: autopar.Cluster, rounds: int) -> list[float]:
    wrong = (replace(cluster, axes=(Axis(link, link, link, link),)) for link in WRONG_LINKS.values())
    return [*(share for each in wrong for share in tuned(compiled, each, rounds)), *costs(*compiled(), rounds)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = ["llama_few_tokens", "conv_with_wide_head", "vit"]
    parser.add_argument("--workloads", nargs="+", choices=[*ALL_WORKLOADS, *CASES], default=usual, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--layers", type=int, help="on a card, where all candidates are held at once")
    args = parser.parse_args(argv)
    rows = []
    for name in args.workloads:
        if name in CASES:
            compiled = partial(sides.compiled, Setup(CASES[name], args.layers, 0, toy=False), backend="eager")
            shares = measure(compiled, autopar.Cluster.preset("h200", RANKS), args.rounds)
        else:
            work = partial(_on_cpus, name), autopar.Cluster.preset("cpu", 2), args.rounds
            shares = run_ranks(measure, 2, *work, preload=common.PRELOAD)[0]
        rows.append([name, *(f"{share:+.1%}" for share in shares)])
    header = [f"{links}: {side}" for links in WRONG_LINKS for side in ("untuned", "tuned")]
    print(common.table(["workload", *header, "stats", "a profiled step"], rows))
    print(f"The targets are {TUNING_TARGET:.0%} behind the fastest candidate, and {COST_TARGET:.0%} of a step.")


if __name__ == "__main__":
    main()
