"""``Timing``: a step's calls and its update, played on one rank of each stage."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from autopar.codegen.code import CallCode
from autopar.codegen.lower import Target
from autopar.ir.schedules import Action, in_flight, in_order
from autopar.plan.options import Options
from autopar.plan.record import Span, StagePlan, TimedAction
from autopar.planner.pricing import Pricing
from autopar.planner.simulator.activities import Activities
from autopar.planner.simulator.memory import Memory, loop_actions
from autopar.planner.simulator.rank import Activity, Performed, Rank
from autopar.space.space import Decisions

MOST_TURNS = 4000
CURVE_POINTS = 400


class _Played(NamedTuple):
    """One call."""

    times: dict[Action, tuple[float, float]]
    logs: dict[Action, list[Performed]]
    """Empty with several micro-batches."""
    end_s: float


class Timing:
    def __init__(
        self, pricing: Pricing, target: Target, decisions: Decisions, code: CallCode, options: Options
    ) -> None:
        self._space, self._staging = pricing.space, code.staging
        self._is_ordered = pricing.cluster.launches_in_order
        self.activities = Activities(pricing, target, decisions, code, options)
        stages, calls = code.staging.stages, options.accumulation
        self._actions = [loop_actions(code, stage, self.activities.microbatches) for stage in range(stages)]
        joins, play = self._space.grid.joined_calls(calls) > 1, functools.cache(self._play)
        played = [play(joins and call > 0, joins and call < calls - 1) for call in (0, 1, calls - 1)[:calls]]
        weighted = list(zip(played, (1, max(calls - 2, 1), 1), strict=False))
        self._shown = played[-1]
        self.busy_s = [
            sum(n * (call.times[action][1] - call.times[action][0]) for call, n in weighted for action in own)
            for own in self._actions
        ]
        total_s, looping_s = sum(n * call.end_s for call, n in weighted), calls * self._last_s
        bubble_s = looping_s - sum(self.busy_s) / stages if stages > 1 else 0.0
        parts = {name: time_s / stages for name, time_s in self.activities.compute_s.items()}
        parts["exposed communication"] = max(total_s - bubble_s - sum(parts.values()), 0)
        self._update_s = max(map(self.activities.update_s, range(stages)))
        waiting_s = 0.0
        if any(self.activities.queued):  # Of an offloaded update, a step pays what its first call waits for.
            waiting_s = max(play(False, joins, awaits_update=True).end_s - played[0].end_s, 0)
            self._shown = play(False, False, awaits_update=True)
        parts |= {"bubble": bubble_s, "optimizer": self._update_s + waiting_s, "bookkeeping": pricing.bookkeeping_s()}
        self.step_s = sum(parts.values())
        self._parts = {name: time_s for name, time_s in parts.items() if time_s > 1e-9 * self.step_s}

    @property
    def _last_s(self) -> float:
        return max(end_s for _, end_s in self._shown.times.values())

    def _play(self, adds: bool, defers: bool, awaits_update: bool = False) -> _Played:
        """A call that ``adds`` finds gradients of earlier ones, and one that ``defers`` leaves reductions to later."""
        activities, last = self.activities, self.activities.microbatches - 1
        ranks, arrivals = [Rank(self._is_ordered, awaits_update) for _ in self._actions], dict[Action, float]()
        times, logs = dict[Action, tuple[float, float]](), dict[Action, list[Performed]]()
        occasions = [
            ("always", *["first"] * (j == 0), *["adding"] * (adds or j > 0), *["reducing"] * (j == last and not defers))
            for j in range(last + 1)
        ]
        for rank, early in zip(ranks, activities.early, strict=True):
            rank.run(early, occasions[0])
        for stage, action, before in in_order(self._actions):
            rank = ranks[stage]
            if before is not None and before.chunk != action.chunk:
                rank.now = max(rank.now, arrivals[before])
            start_s = rank.now if before is not None or action.microbatch else 0.0
            log = None if last else logs.setdefault(action, [])
            rank.run(activities.of[action[:2]], occasions[action.microbatch], log)
            times[action], arrivals[action] = (start_s, rank.now), rank.sent_s
        together = Rank(self._is_ordered)
        together.run(activities.once, ("always", "first", "reducing"))
        return _Played(times, logs, max(rank.idle_s for rank in ranks) + together.idle_s)

    def facts(self, memory: Memory) -> dict[str, Any]:
        """Fields of the plan. Its timeline is that of the fullest stage in a step's last call, or beside its update."""
        staging, stages, count = self._staging, range(len(self._actions)), self.activities.microbatches
        times, end_s = self._shown.times, self._shown.end_s
        fullest = max(stages, key=lambda stage: memory.stages[stage].peak_bytes)
        moments = list(self._moments(fullest, memory.stages[fullest]))
        curve = sorted((span.start, level) for span, level in moments if level is not None)
        update = [Span("compute", "optimizer", "optimizer", end_s, end_s + self._update_s)] * bool(self._update_s)
        queues = self.activities.queues[fullest]
        slowdown = max(queues.values()) / max(queues["to_device"], queues["cores"]) if queues else 0
        lanes = (lane for lane in ("to_device", "to_host", "cores") if queues[lane])
        update += [Span(lane, "update", "optimizer", 0, queues[lane] * slowdown) for lane in lanes]
        shown, staged = math.ceil(MOST_TURNS * count / len(times) / 2), stages if len(stages) > 1 else ()
        return {
            "step_time": sum(self._parts.values()),
            "time_parts": self._parts,
            "bubble": self._parts.get("bubble", 0) / (self.step_s or 1),
            "comm_bytes": int(max(self.activities.sent_bytes)),
            "timeline": (*_merged([span for span, _ in moments]), *update),
            "memory_curve": _thinned([*curve, (end_s, memory.stages[fullest].update_bytes)]),
            "schedule": staging.schedule if staged else None,
            "stage_plans": tuple(
                StagePlan(
                    tuple(block for block in range(len(self._space.blocks)) if staging.stage_of(block) == stage),
                    self.busy_s[stage],
                    memory.stages[stage].peak_bytes,
                    in_flight(self._actions[stage]),
                )
                for stage in staged
            ),
            "turns": tuple(
                TimedAction(stage, *action, *times[action])
                for stage in staged
                for action in self._actions[stage]
                if not shown <= action.microbatch < count - shown
            ),
        }

    def _moments(self, stage: int, memory: Memory) -> Iterator[tuple[Span, int | None]]:
        """Each block of a single micro-batch, or else each action, with the bytes that are held while it computes."""
        last = self.activities.microbatches - 1
        for action in self._actions[stage]:
            phase = "forward" if action.kind == "forward" else "backward"
            if action not in self._shown.logs:
                span = Span("compute", f"micro-batch {action.microbatch}", phase, *self._shown.times[action])
                yield span, memory.by_action[action]
                occasions = ("always", "first" * (not action.microbatch), "reducing" * (action.microbatch == last))
                yield from _on_host_link(span, [a for a in self.activities.of[action[:2]] if a.occasion in occasions])
            for activity, start_s, end_s in self._shown.logs.get(action, ()):
                lane, block = "blocking" if activity.lane == "send" else activity.lane, activity.block
                span = Span(lane, self._space.blocks[block].name, phase, start_s, end_s)
                is_held = activity.lane in ("compute", "blocking")
                yield span, memory.by_block.get((action.kind, block)) if is_held else None
                yield from _on_host_link(span, [activity])


def _on_host_link(span: Span, activities: list[Activity]) -> Iterator[tuple[Span, None]]:
    """Loads come first, and stores last."""
    if time_s := sum(activity.loads.get("to_device", 0) for activity in activities):
        yield replace(span, lane="to_device", end=min(span.start + time_s, span.end)), None
    if time_s := sum(activity.loads.get("to_host", 0) for activity in activities):
        yield replace(span, lane="to_host", start=max(span.end - time_s, span.start)), None


def _merged(spans: list[Span]) -> list[Span]:
    merged, latest = list[Span](), dict[str, int]()
    for span in spans:
        last = merged[latest[span.lane]] if span.lane in latest else None
        if last and (last.label, last.phase) == (span.label, span.phase) and span.start - last.end < 1e-9:
            merged[latest[span.lane]] = Span(span.lane, span.label, span.phase, last.start, span.end)
        else:
            latest[span.lane] = len(merged)
            merged.append(span)
    return merged


def _thinned(curve: list[tuple[float, int]]) -> tuple[tuple[float, int], ...]:
    stride = -(-len(curve) // CURVE_POINTS)
    highest = [max(curve[i : i + stride], key=lambda point: point[1]) for i in range(0, len(curve), stride)]
    return tuple(dict.fromkeys([curve[0], *highest, curve[-1]]))
