"""A plan's stages and their schedule, for both the text and the page."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

from autopar.base.units import format_bytes
from autopar.plan.record import PlanRecord, TimedAction
from autopar.plan.report import format as fmt
from autopar.plan.report.fold import fold_names

STAGE_COLUMNS = ("blocks", "stage", "busy", "in flight", "peak memory")
LETTERS = {"forward": "F", "backward": "B", "weights": "W"}
MOST_STAGES_DRAWN = 16


def describe(plan: PlanRecord) -> str:
    """Empty for a plan that runs all rows at once on all ranks."""
    pieces = f"{plan.microbatches:,} micro-batch{'es' * (plan.microbatches > 1)}"
    if plan.stages == 1:
        return f"{pieces}, one after another." * (plan.microbatches > 1)
    idle = fmt.share(plan.bubble, 1)
    return f"{plan.stages} stages run {pieces} in {plan.schedule} order, and idle {idle} of a step."


def stage_rows(plan: PlanRecord) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for number, stage in enumerate(plan.stage_plans):
        names = fold_names(plan.blocks[position].name for position in stage.blocks)
        busy = fmt.duration(stage.busy_time)
        rows.append((", ".join(names), str(number), busy, str(stage.in_flight), format_bytes(stage.peak_memory)))
    return rows


def extent(plan: PlanRecord) -> tuple[float, tuple[float, float] | None]:
    """When a call ends; and where the plan leaves middle micro-batches out, the time that they take."""
    shown = sorted({turn.microbatch for turn in plan.turns})
    end = max((turn.end for turn in plan.turns), default=0.0)
    for early, late in pairwise(shown):
        if late > early + 1:
            start = min(turn.end for turn in plan.turns if turn.microbatch == early)
            stop = max(turn.start for turn in plan.turns if turn.microbatch == late)
            return end, (start, stop) if start < stop else None
    return end, None


def drawing(plan: PlanRecord) -> list[str]:
    """A line for each stage, in which a column shows what the stage does for most of that time."""
    end, skipped = extent(plan)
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
        own = [(turn.start, turn.end, _letter(turn)) for turn in plan.turns if turn.stage == stage]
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
