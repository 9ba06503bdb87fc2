"""A profile: the ranks' measured times beside a plan's, for its page and as a trace for Perfetto."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from autopar.ir.site import Site
from autopar.plan.record import Collective, PlanRecord
from autopar.plan.report import format as fmt

_SECTIONS = ("Blocks", "Collectives", "Transfers", "Waits")
_LANES = {
    "compute": "compute",
    "blocking": "collectives",
    "gather": "parameter gathers",
    "reduce": "gradient reductions",
    "wait": "waits for transfers",
    "stages": "waits for stages",
}


class Item(NamedTuple):
    """A row of the page."""

    section: str
    name: str
    detail: str


class Timings(NamedTuple):
    """What one rank measured."""

    calls: int
    totals: dict[Item, list[float]]
    """The measured and the predicted seconds of all calls."""
    events: list[tuple[float, float, str, str, str]]
    """Start, length, lane, phase and name."""


class MeasuredRow(NamedTuple):
    item: Item
    mean_s: float
    slowest_s: float
    predicted_s: float


class Predictions:
    """What a plan expects of each site in one call. ``prefix`` is the name of the module that it is for."""

    def __init__(self, plan: PlanRecord, prefix: str) -> None:
        self._plan, self._prefix = plan, f"{prefix}." if prefix else ""
        self._collectives: dict[tuple[bool, str, str], list[Collective]] = defaultdict(list)
        for each in plan.collectives:
            if not each.detail.startswith("stage "):
                self._collectives[each.role not in ("layout change", "output"), each.phase, each.subject].append(each)

    def of(self, site: Site, phase: str) -> tuple[Item, float]:
        plan, calls = self._plan, self._plan.settings.get("accumulation", 1)
        if site.lane == "stages":
            return Item("Waits", "other stages", "messages and the bubble"), plan.time_parts.get("bubble", 0) / calls
        if site.lane == "wait":
            return Item("Waits", "transfers", phase), 0.0
        if site.lane == "compute":
            block = plan.blocks[site.block]
            detail = "" if block.recompute == "none" else f"recomputes {block.recompute}"
            alike = (each.compute_time for each in plan.blocks if (each.name, each.stage) == (block.name, block.stage))
            return Item("Blocks", self._prefix + block.name, detail), sum(alike) * plan.microbatches
        is_transfer = site.lane != "blocking"
        found = [each for subject in site.subjects for each in self._collectives[is_transfer, phase, subject]]
        repeats: float = plan.microbatches
        if is_transfer:
            is_gather, param = site.lane == "gather", plan.params.get(site.subjects[0])
            role, link = ("parameter gather", "to_device") if is_gather else ("gradient reduction", "to_host")
            found = [each for each in found if each.role == role or each.kind == link]
            if param and (param.keep if is_gather else param.defer):
                repeats = 1 / calls if not is_gather and plan.stages == plan.microbatches == 1 else 1
        kinds = ", ".join(dict.fromkeys(each.kind.replace("_", "-") for each in found))
        name = self._prefix + site.subjects[0] + f" and {len(site.subjects) - 1} more" * (len(site.subjects) > 1)
        item = Item("Transfers" if is_transfer else "Collectives", name, f"{phase}: {kinds}" if kinds else phase)
        return item, repeats * sum(each.time for each in found)


def sections(ranks: Sequence[Timings]) -> dict[str, Any]:
    """For the page: the number of calls, and each section's rows, for one call."""
    found: dict[Item, list[list[float]]] = defaultdict(list)
    for rank in ranks:
        for item, times_s in rank.totals.items():
            found[item].append([time_s / rank.calls for time_s in times_s])
    rows: dict[str, list[MeasuredRow]] = {section: [] for section in _SECTIONS}
    for item, pairs in found.items():
        measured_s, predicted_s = zip(*pairs, strict=True)
        rows[item.section].append(MeasuredRow(item, statistics.fmean(measured_s), max(measured_s), max(predicted_s)))
    longest_s = max((max(row.mean_s, row.predicted_s) for each in rows.values() for row in each), default=0)
    calls = fmt.plural(max(rank.calls for rank in ranks), "call")
    return {"calls": calls, "longest_s": longest_s or 1, "rows": {name: each for name, each in rows.items() if each}}


def trace(ranks: Sequence[Timings]) -> dict[str, Any]:
    """In Chrome's trace event format: a process for each rank, and a thread for each lane."""
    threads, events = {lane: number for number, lane in enumerate(_LANES)}, list[dict[str, Any]]()
    for rank, timings in enumerate(ranks):
        events.append({"ph": "M", "name": "process_name", "pid": rank, "tid": 0, "args": {"name": f"rank {rank}"}})
        for thread, title in enumerate(_LANES.values()):
            events.append({"ph": "M", "name": "thread_name", "pid": rank, "tid": thread, "args": {"name": title}})
        for start_s, time_s, lane, phase, name in timings.events:
            times = {"ts": round(start_s * 1e6, 3), "dur": round(time_s * 1e6, 3)}
            events.append({"ph": "X", "name": name, "cat": phase, "pid": rank, "tid": threads[lane], **times})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
