"""A plan's stages and their schedule, for both the text and the page."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from autopar.base.units import format_bytes
from autopar.plan.report import format as fmt
from autopar.plan.report.fold import fold

if TYPE_CHECKING:
    from autopar.plan.record import PlanRecord, TimedAction

STAGE_COLUMNS = ("blocks", "stage", "busy", "in flight", "peak memory")
LETTERS = {"forward": "F", "backward": "B", "weights": "W"}
MOST_STAGES_DRAWN = 16


class Schedule(NamedTuple):
    """The turns of a call. Where the plan leaves middle micro-batches out, ``skipped`` is the time that they take."""

    turns: tuple[TimedAction, ...]
    end: float
    skipped: tuple[float, float] | None


def describe(plan: PlanRecord) -> str:
    """Empty for a plan that runs all rows at once on all ranks."""
    pieces = f"{plan.microbatches:,} micro-batch{'es' * (plan.microbatches > 1)}"
    if plan.stages == 1:
        return f"{pieces}, one after another." * (plan.microbatches > 1)
    return (
        f"{plan.stages} stages run {pieces} in {plan.schedule} order, and idle {fmt.share(plan.bubble, 1)} of a step."
    )


def stage_rows(plan: PlanRecord) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for number, stage in enumerate(plan.stage_plans):
        names = [name for name, _ in fold((plan.blocks[n] for n in stage.blocks), lambda b: b.name, lambda b: None)]
        busy = fmt.duration(stage.busy_time)
        rows.append((", ".join(names), str(number), busy, str(stage.in_flight), format_bytes(stage.peak_memory)))
    return rows


def schedule(plan: PlanRecord) -> Schedule:
    shown = sorted({turn.microbatch for turn in plan.turns})
    last_early = next((number for position, number in enumerate(shown[:-1]) if shown[position + 1] > number + 1), None)
    end, skipped = max((turn.end for turn in plan.turns), default=0.0), None
    if last_early is not None:
        # Between these times, some stage works on a micro-batch that is not listed.
        start = min(turn.end for turn in plan.turns if turn.microbatch == last_early)
        stop = max(turn.start for turn in plan.turns if turn.microbatch == shown[shown.index(last_early) + 1])
        skipped = (start, stop) if start < stop else None
    return Schedule(plan.turns, end, skipped)


def drawing(plan: PlanRecord) -> list[str]:
    """A line for each stage, in which a column shows what the stage does for most of that time."""
    turns, end, skipped = schedule(plan)
    if end <= 0:
        return []
    gap_start, gap_stop = skipped or (end, end)
    columns = fmt.WIDTH - 8 - 3 * bool(skipped)
    width = (end - (gap_stop - gap_start)) / columns
    early = min(round(gap_start / width), columns)
    starts = [n * width if n < early else end - (columns - n) * width for n in range(columns)]
    stages = sorted({round(n * (plan.stages - 1) / (MOST_STAGES_DRAWN - 1)) for n in range(MOST_STAGES_DRAWN)})
    lines = []
    for stage in stages:
        own = [(turn.start, turn.end, _letter(turn)) for turn in turns if turn.stage == stage]
        cells = [cell(own, start, start + width) for start in starts]
        lines.append(f"  {stage:>3}  " + "".join([*cells[:early], " ~ " * bool(skipped), *cells[early:]]))
    return lines


def _letter(turn: TimedAction) -> str:
    letter = LETTERS.get(turn.kind, "?")
    return letter.lower() if turn.microbatch % 2 else letter


def cell(spans: list[tuple[float, float, str]], start: float, end: float, least_share: float = 1 / 2) -> str:
    """The letter that fills most of this time, or a dot."""
    spent: dict[str, float] = defaultdict(float)
    for first, last, letter in spans:
        if (overlap := min(last, end) - max(first, start)) > 0:
            spent[letter] += overlap
    return max(spent, key=spent.__getitem__) if spent and sum(spent.values()) >= (end - start) * least_share else "."
