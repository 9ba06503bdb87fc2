"""Predict each run of a table, under its own degrees, and score the predictions.

    python -m bench.published runs.csv                      the scores, and a plot in bench/results/
    python -m bench.published runs.csv --json               each row's prediction; results may be empty
    python -m bench.published runs.csv --bills b.jsonl --fit    fit the systems' numbers again, and cross-validate

bench/published/runs.py lists the columns.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from autopar.base.allocation import usable_cores
from autopar.plan.report.format import printable
from bench.common import RESULTS, table
from bench.published import fitting, planning, scores, systems
from bench.published.bills import Bill, bill
from bench.published.runs import Run, TableError, read_runs
from bench.published.systems import Prediction

MOST_JOBS = 16
_NOT_PLANNED = {"id", "group", "system", "compiled", "step_s", "peak_memory_gib", "out_of_memory"}


def plan_key(run: Run) -> str:
    """Equal for rows that have the same plan."""
    layout = (run.model_dump(exclude=_NOT_PLANNED), run.is_hsdp, run.splits_experts_by_tp)
    return hashlib.sha256(repr(layout).encode()).hexdigest()[:16]


def bill_or_error(run: Run) -> Bill | str:
    try:
        return bill(run, planning.solve(run))
    except Exception as error:  # One row that cannot be planned is a score, not the end of the table.
        return f"{type(error).__name__}: {error}"


def plan_all(runs: Sequence[Run], kept: Path | None, jobs: int) -> dict[str, Bill]:
    lines = kept.read_text().splitlines() if kept and kept.exists() else []
    known = {key: Bill(**fields) for key, fields in map(json.loads, lines)}
    in_order = sorted(runs, key=planning.trace_key)
    pending = {key: run for run in in_order if (key := plan_key(run)) not in known}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        results = (partial(pool.map, chunksize=8) if jobs > 1 else map)(bill_or_error, pending.values())
        for number, ((key, run), result) in enumerate(zip(pending.items(), results, strict=True), 1):
            outcome = f"not predicted: {result}" if isinstance(result, str) else "planned"
            print(printable(f"[{number}/{len(pending)}] {run.id} {outcome}"), file=sys.stderr, flush=True)
            if isinstance(result, Bill):
                known[key] = result
                if kept:
                    with kept.open("a") as file:
                        print(json.dumps([key, result._asdict()]), file=file)
    return {run.id: known[key] for run in runs if (key := plan_key(run)) in known}


def report(title: str, runs: Sequence[Run], predictions: Mapping[str, Prediction]) -> str:
    parts = {name: [run for run in runs if scores.source(run) == name] for name in map(scores.source, runs)}
    rows = [(printable(name), scores.scores(part, predictions)) for name, part in [*parts.items(), ("all", runs)]]
    return f"{title}\n\n" + table(["source", *rows[0][1]], [[name, *cells.values()] for name, cells in rows])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--json", action="store_true", help="print each row's prediction instead of the scores")
    parser.add_argument("--fit", action="store_true", help=f"rewrite {systems.FITTED.name}, and cross-validate")
    parser.add_argument("--bills", type=Path, help="keep the plans' costs here; delete it when the planner changes")
    parser.add_argument("--jobs", type=int, default=min(usable_cores(), MOST_JOBS), help="rows planned at once")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args(argv)
    try:
        runs = read_runs(args.file)
    except TableError as error:
        parser.exit(1, f"error: {error}\n")
    if args.fit and not any(run.step_s for run in runs):
        parser.exit(1, f"error: '{args.file}' has no step_s to fit to.\n")
    bills = plan_all(runs, args.bills, max(args.jobs, 1))
    if args.fit:
        systems.save(fitting.fit(runs, bills))
    fitted, planned = systems.load(), [run for run in runs if run.id in bills]
    predictions = {r.id: systems.predict(r, bills[r.id], systems.nearest(fitted, r)) for r in planned}
    if args.json:
        unknown = Prediction(None, None, None)
        print(json.dumps([{"id": run.id, **predictions.get(run.id, unknown)._asdict()} for run in runs], indent=1))
        return
    own = {run.id: systems.predict(run, bills[run.id], None) for run in planned}
    print(report("The plans' own predictions, on the presets:", runs, own), end="\n\n")
    print(report("With each system's numbers, which may have been fitted to these rows:", runs, predictions))
    if args.fit:
        predictions = fitting.cross_validate(runs, bills)
        print("\n" + report("With numbers that were fitted without the row's group:", runs, predictions))
    scores.plot(args.out / "published.png", runs, predictions)
    print(f"\nWrote {args.out / 'published.png'}")


if __name__ == "__main__":
    main()
