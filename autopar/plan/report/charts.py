"""The geometry of the page's charts, in the units of their SVG view box."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from autopar.base.units import format_bytes
from autopar.plan.record import PlanRecord, Span
from autopar.plan.report import format as fmt
from autopar.plan.report import link, pipeline, summary

LEFT, RIGHT, TOP, BOTTOM = 118, 1180, 24, 194
"""The plot of memory. The timeline's lanes lie below it, on the same time axis."""
LANE_HEIGHT = 24
_LANES = {
    "compute": "compute",
    "blocking": "blocking comm.",
    "gather": "parameter gathers",
    "reduce": "grad. reductions",
}
_BUDGET_SHOWN_UP_TO = 4
"""Times the peak. A budget farther off would flatten the curve."""


class ChartMark(NamedTuple):
    at: float
    label: str


class Rectangle(NamedTuple):
    x: float
    width: float
    label: str
    phase: str


@dataclass(frozen=True)
class StepChart:
    outline: str
    peak: tuple[float, float]
    budget_y: float | None
    memory_ticks: list[ChartMark]
    time_ticks: list[ChartMark]
    phases: list[Rectangle]
    lanes: dict[str, list[Rectangle]]
    left: int = LEFT
    right: int = RIGHT
    top: int = TOP
    bottom: int = BOTTOM
    lane_height: int = LANE_HEIGHT


class ScheduleChart(NamedTuple):
    lanes: list[list[tuple[Rectangle, int]]]
    """Each stage's turns, with their micro-batches."""
    time_ticks: list[ChartMark]
    cut: float | None
    """Where middle micro-batches are left out."""
    lane_height: int


class StrategyBar(NamedTuple):
    name: str
    figures: tuple[float, int] | None
    time_percent: float
    memory_percent: float


def step_chart(plan: PlanRecord) -> StepChart:
    curve = plan.memory_curve or ((0.0, plan.peak_memory),)
    end_time = max([time for time, _ in curve] + [span.end for span in plan.timeline] + [1e-6])
    shows_budget = plan.budget <= _BUDGET_SHOWN_UP_TO * plan.peak_memory
    highest = max(plan.budget * shows_budget, plan.peak_memory, *(held for _, held in curve), 1) * 1.1

    def x(time: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * time / end_time, 2)

    def y(size_bytes: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * size_bytes / highest, 1)

    def box(span: Span) -> Rectangle:
        label = f"{span.label}: {span.phase}, {fmt.duration(span.end - span.start)}"
        return Rectangle(x(span.start), round(max(x(span.end) - x(span.start), 0.3), 2), label, span.phase)

    columns: dict[int, int] = {}
    for time, held in curve:
        columns[round(x(time))] = max(held, columns.get(round(x(time)), 0))
    points = [f"{column},{y(held)}" for column, held in sorted(columns.items())]
    peak_time, peak_bytes = max(curve, key=lambda point: point[1])
    names = _LANES | link.LANES
    unit = 1024 ** int(math.log(highest, 1024))
    return StepChart(
        outline=" ".join([f"{min(columns)},{BOTTOM}", *points, f"{max(columns)},{BOTTOM}"]),
        peak=(x(peak_time), y(peak_bytes)),
        budget_y=y(plan.budget) if shows_budget else None,
        memory_ticks=[ChartMark(y(tick * unit), format_bytes(tick * unit)) for tick in _ticks(highest / unit, 5)],
        time_ticks=[ChartMark(x(tick), fmt.duration(tick)) for tick in _ticks(end_time, 10)],
        phases=[box(span) for span in _phases(plan)],
        lanes={
            names.get(lane, lane): [box(span) for span in _visible(plan, lane, end_time / (RIGHT - LEFT))]
            for lane in dict.fromkeys([*_LANES, *sorted({span.lane for span in plan.timeline}, reverse=True)])
        },
    )


def schedule_chart(plan: PlanRecord) -> ScheduleChart | None:
    end, skipped = pipeline.extent(plan)
    if end <= 0:
        return None
    start, stop = skipped or (end, end)

    def x(time: float) -> float:
        drawn = min(time, start) + max(time - stop, 0)
        return round(LEFT + (RIGHT - LEFT) * drawn / (end - stop + start), 2)

    lanes: list[list[tuple[Rectangle, int]]] = [[] for _ in range(plan.stages)]
    for turn in plan.turns:
        label = f"micro-batch {turn.microbatch}, chunk {turn.chunk}: {turn.kind}, {fmt.duration(turn.end - turn.start)}"
        if (width := round(x(turn.end) - x(turn.start), 2)) > 0:
            lanes[turn.stage].append((Rectangle(x(turn.start), width, label, turn.kind), turn.microbatch))
    times = [0, start / 2, start, (stop + end) / 2, end] if skipped else _ticks(end, 10)
    ticks = [ChartMark(x(time), fmt.duration(time)) for time in times]
    return ScheduleChart(lanes, ticks, x(start) if skipped else None, LANE_HEIGHT if plan.stages <= 16 else 16)


def strategy_bars(plan: PlanRecord) -> list[StrategyBar]:
    strategies = summary.strategies(plan)
    slowest = max(figures[0] for figures in strategies.values() if figures) or 1
    largest = max(plan.budget, 1, *(figures[1] for figures in strategies.values() if figures))
    ordered = sorted(strategies.items(), key=lambda entry: entry[1][0] if entry[1] else math.inf)
    return [
        StrategyBar(name, figures, *((100 * figures[0] / slowest, 100 * figures[1] / largest) if figures else (0, 0)))
        for name, figures in ordered
    ]


def _ticks(end: float, most: int) -> list[float]:
    """Round values from zero to ``end``."""
    power = 10 ** math.floor(math.log10(end / most))
    step = next(multiple * power for multiple in (1, 2, 5, 10, 20) if multiple * power * most >= end)
    return [index * step for index in range(int(end / step) + 1)]


def _phases(plan: PlanRecord) -> list[Span]:
    phases: dict[str, Span] = {}
    for span in plan.timeline:
        if span.lane == "compute":
            known = phases.get(span.phase, span)
            phases[span.phase] = replace(known, start=min(known.start, span.start), end=max(known.end, span.end))
    # Under a schedule the phases interleave. Each is then drawn until the next begins.
    spans = list(phases.values())
    return [replace(span, end=min(span.end, after.start)) for span, after in itertools.pairwise(spans)] + spans[-1:]


def _visible(plan: PlanRecord, lane: str, pixel_time: float) -> list[Span]:
    """A lane's spans. Those that fall within one pixel become one, as long as all of them together."""
    spans: list[Span] = []
    for span in sorted((span for span in plan.timeline if span.lane == lane), key=lambda span: span.start):
        if spans and span.end - spans[-1].start < pixel_time:
            spans[-1] = replace(spans[-1], end=spans[-1].end + span.end - span.start)
        else:
            spans.append(span)
    return spans
