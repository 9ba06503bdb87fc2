"""Why a job is slower than its plan.

A prediction can be wrong, so being slower than it proves nothing. A cause must be measured, and explain much.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Sequence

from autopar.plan.report.format import duration
from autopar.runtime.measure.profiler import Profiler
from autopar.runtime.measure.stats import Tally, slowest_of

_SLOW = 1.3
_STRETCH_STEPS, _STRETCH_S, _PROFILED_STEPS = 8, 0.25, 3
_NEGLIGIBLE_S = 2e-3
"""So much of a step is lost to any loop's own Python, and to the system's scheduler."""


class HiddenWaits:
    """Only a profile shows the waits inside a process group's collectives. A job that stays slow gets short ones."""

    def __init__(self) -> None:
        self.steps_to_profile, self._slow_steps, self._patience = 0, 0, _STRETCH_STEPS
        self._waits_s: deque[float] = deque(maxlen=_PROFILED_STEPS)

    def of(self, step: Tally, profiler: Profiler | None) -> float:
        """While steps are slow: the least of the latest profile's."""
        is_slow = 0 < _SLOW * step.predicted_s < step.time_s
        self._slow_steps = (self._slow_steps + 1) * is_slow
        if not is_slow:
            self._waits_s.clear()
        elif profiler:
            self._waits_s.append(profiler.waiting_s())
        elif self._slow_steps >= self._patience:
            self.steps_to_profile, self._slow_steps, self._patience = _PROFILED_STEPS, 0, 8 * self._patience
        return min(self._waits_s) if len(self._waits_s) == _PROFILED_STEPS else 0.0


class Diagnosis:
    """Judges stretches of steps. Two in a row must have the same cause, since one may hold a checkpoint."""

    def __init__(self) -> None:
        self._stretch: Sequence[Tally] = ()
        self._suspect: str | None = None

    def add(self, ranks: Sequence[Tally], is_calibrated: bool) -> str | None:
        """The warning, if one is due."""
        ranks = self._stretch = list(map(Tally.plus, self._stretch, ranks)) or ranks
        steps = min(rank.steps + rank.compiling_steps for rank in ranks)
        if steps < _STRETCH_STEPS or ranks[0].time_s + ranks[0].compiling_s < _STRETCH_S:
            return None
        cause, message = _judge(ranks, is_calibrated)
        self._stretch, earlier, self._suspect = (), self._suspect, cause
        return message if cause == earlier else None


def _judge(ranks: Sequence[Tally], is_calibrated: bool) -> tuple[str | None, str | None]:
    first = ranks[0]
    compiles = first.compiling_steps and 2 * first.compiling_steps >= first.steps
    if compiles and first.compiling_s > (_SLOW - 1) * first.time_s:
        return "compiling", (
            f"The job is slower than its plan. The likeliest cause is compiling again: {first.compiling_steps:.0f} of "
            f"the last {first.steps + first.compiling_steps:.0f} steps did, in {duration(first.compiling_s)}. "
            'The logger "autopar" says why at INFO.'
        )
    if not all(rank.steps for rank in ranks):
        return None, None
    step_s, predicted_s = first.time_s / first.steps, first.predicted_s / first.steps
    expected_s = first.predicted_waiting_s / first.steps
    slowest, busy_s, median_s = slowest_of(ranks)
    outside_s = [rank.outside_s / rank.steps for rank in ranks]
    lost_s = {
        "data": statistics.median_low(outside_s),
        "rank": busy_s - median_s - expected_s,
        "link": step_s - busy_s - expected_s if is_calibrated else 0,  # Even the busiest rank waits so long.
    }
    cause = max(lost_s, key=lost_s.__getitem__)
    enough_s = min(step_s * (1 - 1 / _SLOW), (step_s - predicted_s) / 2 if is_calibrated else step_s)
    if not 0 < _SLOW * predicted_s < step_s or lost_s[cause] < max(enough_s, _NEGLIGIBLE_S):
        return None, None
    reasons = {
        "data": f"data loading: {duration(lost_s['data'])} of a step pass outside the model and its update. Load ahead "
        "in worker processes, and log or save less often.",
        "rank": f"a slow rank: rank {slowest} is busy for {duration(busy_s)} of a step, {duration(outside_s[slowest])} "
        f"of that outside the model, and the median rank for {duration(median_s)}. Check its host and its inputs.",
        "link": f"a link: every rank waits {duration(step_s - busy_s)} or more for collectives, where the plan has "
        f"{duration(expected_s)}. Other jobs may share it, or the cores. autopar.profile shows each collective.",
    }
    return f"rank {slowest}" if cause == "rank" else cause, (
        f"A step takes {duration(step_s)}, {step_s / predicted_s:.1f} times its plan's {duration(predicted_s)}. "
        f"The likeliest cause is {reasons[cause]}"
    )
