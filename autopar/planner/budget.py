"""Find the fastest decisions whose simulated peak fits the budget.

The problem is first solved without memory. If that answer does not fit, the memory rows join in. After each solve the
simulator tells how far each row was off, the rows are corrected by that much, and the problem is solved again.
The host's budget holds in each of these solves. Of the answers that fit, the simulator picks the fastest.
"""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import autopar_solver
import numpy as np

from autopar.ir.strategies import RandomStrategy
from autopar.planner.formulation import ON_DEVICE, US, Formulation
from autopar.planner.host import HostBudget
from autopar.planner.peaks import COPIES, BlockRows, StageRows, add_memory_rows
from autopar.planner.pricing import MIB
from autopar.planner.simulator import Memory, Simulator
from autopar.space.space import Bucketing

GAP = 1e-3
GOOD_GAP = 5e-3
ROUNDS = 6
FULL = 0.99
"""A plan that fills this share of the budget leaves nothing worth another round."""
SHORTEST_LIMIT_S = 1.0
"""For the smallest plan, which is what is left when the time is up."""
ROW_DOUBT = 0.15
"""Rows that the simulator has not yet corrected may be too high by this share, where a model has many blocks."""
LEAN = Bucketing(bucket_bytes=0, prefetch=False)


@dataclass
class Candidate:
    units: Sequence[np.ndarray]
    simulator: Simulator
    memory: Memory
    objective: float
    bound: float

    @property
    def step_s(self) -> float:
        return self.simulator.timing.step_s


class BeatenError(Exception):
    """No plan of this formulation is faster than one that is known."""

    def __init__(self, least_s: float) -> None:
        self.least_s = least_s


class BudgetSearch:
    """Solves one formulation. ``deadline`` is on the clock of ``time.monotonic``."""

    def __init__(
        self, model: Formulation, budget: int, reserved: int, deadline: float, progress: Callable[[str], None]
    ) -> None:
        self.model, self._budget, self._reserved, self._progress = model, budget, reserved, progress
        self._deadline, self.host = deadline, HostBudget(model)
        self.roomy: Candidate | None = None
        """The best plan without a budget."""
        self._bucketing = Bucketing(model.bucket_bytes, prefetch=model.cluster.overlap > 0.25)
        self._allowed = [np.ones(size, dtype=bool) for size in model.builder.sizes]
        for side, allowed in zip(model.groups, model.constraints.allowed, strict=True):
            self._allowed[side.choice] = allowed
        self._weights, self._maxima = model.objective()
        self._watched: set[str] = set()
        self.is_late = False
        self._cutoff_s = math.inf
        self._simulated: dict[tuple, tuple[Simulator, Memory]] = {}

    def run(self, cutoff_s: float = math.inf) -> Candidate:
        """The best candidate that fits; failing that, the smallest. It gives up once it cannot beat ``cutoff_s``."""
        strategy, self._cutoff_s = self.model.options.strategy, cutoff_s
        self._progress("Choosing layouts")
        if isinstance(strategy, RandomStrategy):
            self.roomy = self._draw(strategy.seed)
        else:
            found = self._roomiest
            self.roomy = self._judge(found.units, self._bucketing, found.objective, found.bound)
        return self.roomy if self._fits(self.roomy) else self._squeeze(self.roomy)

    @cached_property
    def floor_s(self) -> float:
        """No plan is faster, whatever the budget: the device's own time, as if nobody waited for a link or a stage."""
        if self._maxima:
            return self._bound_s(self._solution(self._problem(self._ample(), ON_DEVICE, []), GAP / 4))
        return self._bound_s(self._roomiest)  # Where nothing overlaps, that is the objective itself.

    def floor_in_budget_s(self) -> float:
        """The same for plans that may fit, without generating any code."""
        limits = dict.fromkeys(self._watch({}), self._budget * (1 + ROW_DOUBT) / MIB)
        return self._bound_s(self._solution(self._problem(self._allowed, ON_DEVICE, [], limits), GOOD_GAP))

    @cached_property
    def _roomiest(self) -> autopar_solver.Solution:
        gap = GAP if self._maxima else GAP / 4
        return self._solution(self._problem(self._ample(), self._weights, self._maxima), gap)

    def _bound_s(self, solution: autopar_solver.Solution) -> float:
        if not len(solution.units):
            return math.inf if solution.status == "infeasible" else 0.0
        return self.seconds(solution.bound, solution.units)

    def seconds(self, objective: float, units: Sequence[np.ndarray]) -> float:
        """An objective as the time of the average stage."""
        time_us = max(objective - self.model.builder.totals(units)["penalty"], 0)
        return time_us / US / self.model.space.grid.stages + self.model.pricing.bookkeeping_s()

    @cached_property
    def rows(self) -> BlockRows | StageRows:
        return add_memory_rows(self.model)

    def _judge(self, units: Sequence[np.ndarray], bucketing: Bucketing, objective: float, bound: float) -> Candidate:
        model, key = self.model, (np.concatenate(units).tobytes(), bucketing)
        if key not in self._simulated:
            simulator = Simulator(model.pricing, model.target, model.decisions(units, bucketing), model.options)
            self._simulated = {key: (simulator, simulator.memory(model.space.hints, self._reserved))}
            self.host.correct(units, self._simulated[key][1])
        return Candidate(units, *self._simulated[key], objective, bound)

    def _fits(self, candidate: Candidate) -> bool:
        return candidate.memory.peak_bytes <= self._budget and candidate.memory.host_bytes <= self.host.size_bytes

    def _ample(self) -> list[np.ndarray]:
        """Without a limit on memory, nothing is worth releasing, offloading or recomputing."""
        allowed = list(self._allowed)
        for kind in self.model.kinds:
            is_needed = kind.is_read_in_backward or self.model.space.grid.microbatches > 1
            thrift = np.array([(not policy.keep and is_needed) + policy.offload for policy in kind.policies])
            least = {own: thrift[[each == own for each in kind.storages]].min() for own in set(kind.storages)}
            allowed[kind.side.choice] = thrift == [least[storage] for storage in kind.storages]
        for family in self.model.families:
            allowed[family.side.choice] = family.side.entries == 0
            allowed[family.tile_side.choice] = family.tile_side.entries == 0
        return allowed

    def _squeeze(self, roomy: Candidate) -> Candidate:
        self._progress("Fitting the memory budget")
        if self.model.options.bucket_mb is None:
            self._bucketing = replace(self._bucketing, bucket_bytes=min(self.model.bucket_bytes, self._budget // 64))
        best = self._fit(roomy, self._bucketing)
        if best is None:
            self._progress("Looking for the smallest plan")
            smallest = replace(self._smallest(), bound=roomy.bound)
            if not self._fits(smallest):
                return smallest
            relaxed = self._judge(smallest.units, self._bucketing, smallest.objective, roomy.bound)
            start = relaxed if self._fits(relaxed) else smallest
            best = self._fit(start, start.simulator.decisions.bucketing)
        assert best is not None
        return best

    def _fit(self, start: Candidate, bucketing: Bucketing) -> Candidate | None:
        """Alternate between correcting the rows and solving. Where that does not settle, aim lower each round."""
        best, latest, margin, bound = (start if self._fits(start) else None), start, 0.0, start.bound
        for attempt in range(2 * ROUNDS):
            if best is None and self._cutoff_s < math.inf and latest.step_s >= self._cutoff_s:
                raise BeatenError(latest.step_s)  # And saving more memory will take longer still.
            room_mib, errors = self._budget * (1 - margin) / MIB, self._errors(latest)
            found = self._solve({row: room_mib - error for row, error in errors.items()}, bucketing)
            if found is None and not attempt and best is None:
                # The errors of a plan far above the budget say little about one within it.
                found = self._solve(dict.fromkeys(errors, room_mib), bucketing)
            if found is None:
                break
            is_stuck = all(np.array_equal(a, b) for a, b in zip(found.units, latest.units, strict=True))
            latest, bound = found, bound if margin else found.bound  # A lower aim proves nothing about the budget.
            if self._fits(latest):
                best = latest if best is None or latest.step_s <= best.step_s else best
                if is_stuck or margin or latest.memory.peak_bytes >= FULL * self._budget:
                    break
            elif attempt >= 2 or is_stuck:
                margin = 2 * margin + 0.003
            if best is not None and (attempt >= ROUNDS or self.is_late):
                break
        return best and replace(best, bound=min(bound, best.objective))

    def _smallest(self) -> Candidate:
        """It does not depend on the budget, so the figure that an error reports is one that works."""
        self._watched.clear()
        errors = dict.fromkeys(self._watch({}), 0.0)
        first = [self._all_to(choice, int(np.argmax(allowed))) for choice, allowed in enumerate(self._allowed)]
        totals = self.model.builder.totals(first)
        # Time only breaks ties. Converted copies, which the rows leave out, count in part: few are alive at once.
        mib_per_us = 1e-3 * totals[self.rows.names[0]] / max(self._time_us(totals), 1.0)
        timed = (*self._weights, *(names[0] for names in self._maxima))
        found: list[Candidate] = []
        for share in (0.3, 0.3, 0.03):
            if found and time.monotonic() > self._deadline and self._fits(found[-1]):
                break
            weights = dict.fromkeys(timed, mib_per_us) | {"penalty": 1.0, COPIES: share}
            problem = self._problem(self._allowed, weights, [list(errors)], {}, errors)
            limit_s = max((self._deadline - time.monotonic()) / 2, SHORTEST_LIMIT_S)
            units = autopar_solver.solve(problem, time_limit=limit_s, gap=GOOD_GAP).units
            if found and not len(units):
                break
            if not len(units):  # No choice keeps within the host's budget. This one comes nearest.
                allowed = list(self._allowed)
                for family in self.model.families:
                    allowed[family.side.choice] = np.array([not level.offload for level in family.levels])
                problem = self._problem(allowed, {"penalty": 1e-6}, [list(self.host.limits)])
                return self._judge(autopar_solver.solve(problem, time_limit=limit_s, gap=GAP).units, LEAN, 0.0, 0.0)
            found.append(self._judge(units, LEAN, self._time_us(self.model.builder.totals(units)), 0.0))
            errors = self._errors(found[-1])
        return min(found, key=lambda candidate: candidate.memory.peak_bytes)

    def _time_us(self, totals: dict[str, float]) -> float:
        return self.model.time_s(totals) * US + totals["penalty"]

    def _errors(self, candidate: Candidate) -> dict[str, float]:
        """By how many MiB each row falls short of the simulated peak."""
        peaks = self.rows.simulated(candidate.memory)
        totals = self.model.builder.totals(candidate.units)
        return {row: peaks[row] / MIB - totals[row] for row in self._watch(peaks)}

    def _watch(self, peaks: Mapping[str, int]) -> list[str]:
        """The rows that the solver is given: of those that the same choices decide, the ones that have been fullest."""
        self._watched.update(max(rows, key=lambda row: peaks.get(row, 0)) for rows in self.rows.rivals)
        return [row for row in self.rows.names if row in self._watched]

    def _problem(
        self,
        allowed: Sequence[np.ndarray],
        weights: dict[str, float],
        maxima: list[list[str]],
        limits: dict[str, float] | None = None,
        constants: dict[str, float] | None = None,
    ) -> autopar_solver.Problem:
        """With ``limits``, even empty ones, the host's budget holds too."""
        limits = {} if limits is None else limits | self.host.limits
        builder, names = self.model.builder, {*weights, *(name for names in maxima for name in names), *limits}
        choices = builder.choices(allowed, names, constants or {})
        return autopar_solver.Problem(choices, builder.edges(names), weights, maxima, limits)

    def _solve(self, limits: dict[str, float], bucketing: Bucketing) -> Candidate | None:
        found = self._solution(self._problem(self._allowed, self._weights, self._maxima, limits), GAP)
        return self._judge(found.units, bucketing, found.objective, found.bound) if len(found.units) else None

    def _solution(self, problem: autopar_solver.Problem, gap: float) -> autopar_solver.Solution:
        solution = autopar_solver.solve(problem, time_limit=max((self._deadline - time.monotonic()) / 2, 1e-3), gap=gap)
        self.is_late |= solution.status in ("time limit", "unknown")
        return solution

    def _all_to(self, choice: int, option: int) -> np.ndarray:
        return np.eye(1, self.model.builder.sizes[choice], option, dtype=int)[0] * self.model.builder.counts[choice]

    def _draw(self, seed: int) -> Candidate:
        generator, builder = random.Random(seed), self.model.builder
        units = []
        for allowed, count in zip(self._allowed, builder.counts, strict=True):
            drawn = generator.choices(np.flatnonzero(allowed).tolist(), k=count)
            units.append(np.bincount(drawn, minlength=len(allowed)))
        bucket_bytes = generator.choice([0, 2**10, 2**14, self.model.bucket_bytes])
        is_given = self.model.options.bucket_mb is not None
        bucketing = Bucketing(self.model.bucket_bytes if is_given else bucket_bytes, generator.random() < 0.5)
        return self._judge(units, bucketing, self._time_us(builder.totals(units)), 0.0)
