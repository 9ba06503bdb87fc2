"""The outer search: which arrangements are solved, and which plan wins.

The ILP and the estimate only propose, and they misjudge. So under ``strategy="auto"`` the manual strategies are
rivals in the same search, and the simulator picks among all. A rival is dropped as soon as a bound shows it beaten.
"""

from __future__ import annotations

import math
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from autopar.base.errors import InfeasibleError, OptionError, PlanError
from autopar.ir.layout.spec import MeshShape
from autopar.ir.strategies import MANUAL, Degrees, RandomStrategy
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.planner.arrangements import Arrangements
from autopar.planner.budget import BeatenError, BudgetSearch, Candidate
from autopar.planner.manual import manual_strategy
from autopar.planner.simulator import Memory
from autopar.planner.task import Arrangement, Outcome, StageError, Task
from autopar.space.grid import Grid
from autopar.space.structure import structure

SOLVED_OPERATORS = 16_000
"""Shared out among the arrangements of a ranking that are solved, so that a small model gets more of them."""
FEWEST, MOST = 3, 8
FINER = 3
"""So many of the fastest are also tried with cuts inside their blocks."""
DOUBT = 0.1
"""An arrangement that is estimated this much slower than a solved one is still solved."""
TIE = 0.001
"""A later plan must be faster by more than this, which is the solver's gap."""
NEAR = 0.01
"""A plan this near to a bound needs no more search."""
MANY_BLOCKS = 16
"""From so many on, generating code costs more than solving, and a single block's memory matters little."""
NEAR_MISS = 1.25
"""Where the smallest plan exceeds the budget by more, no manual strategy is tried."""


def for_named_strategies(options: Options) -> Options:
    """They offload only if ``offload=True``, and have stages or micro-batches only if given their number."""
    stages = options.stages or 1
    count = options.microbatches or (None if stages > 1 else 1)
    return replace(options, offload=bool(options.offload), stages=stages, microbatches=count)


@dataclass
class _Standings:
    """What a search shares with its rivals."""

    best: Outcome | None = None
    free: dict[MeshShape, BudgetSearch] = field(default_factory=dict)
    """Plain calls in which the solver chose everything, by their shape. Their floors hold for all without stages."""
    times_s: dict[object, float] = field(default_factory=dict)
    """By what was asked of the solver, which different strategies may share."""

    @property
    def cutoff_s(self) -> float:
        return self.best.candidate.step_s / (1 + TIE) if self.best else math.inf


class Search:
    """Finds the best plan for a task. ``settled`` is the grid that earlier compilations put the parameters on."""

    def __init__(self, task: Task, settled: MeshShape | None = None, standings: _Standings | None = None) -> None:
        self._task, self._options, self._standings = task, task.options, standings or _Standings()
        self._arrangements = Arrangements(task, settled)
        self._most = min(max(SOLVED_OPERATORS // max(len(structure(task.joint).nodes.ops), 1), FEWEST), MOST)
        self._is_deep = len(structure(task.joint).blocks) >= MANY_BLOCKS
        self._times_s: dict[Arrangement, float] = {}
        """Infinite where nothing fits. Of one that was beaten, the bound that showed it."""
        self._levelled_s: dict[Arrangement, float] = {}
        """Of those whose stages finer cuts could level, the time if they did."""
        self._errors: list[Exception] = []
        self._failures: dict[object, Exception] = {}

    def run(self) -> tuple[Plan, Memory]:
        task, strategy, arrangements = self._task, self._options.strategy, self._arrangements
        if (earlier := task.like[1] if task.like else task.given) is not None:
            self._try(arrangements.like(earlier))
        elif isinstance(strategy, Degrees):
            self._try(arrangements.manual(strategy))
        elif isinstance(strategy, RandomStrategy):
            self._try(arrangements.drawn(random.Random(f"arrangement {strategy.seed}")))
        else:
            self._explore()
        is_stranded = not self._standings.best and all(isinstance(error, StageError) for error in self._errors)
        if is_stranded and arrangements.settled and arrangements.settled.is_staged:
            # All ranks then work together, and fetch each parameter from its stage.
            self._try(Arrangement(Grid(arrangements.settled.shape)))
        if (best := self._standings.best) is None:
            raise min(self._errors, key=lambda error: getattr(error, "minimum_memory", math.inf))
        return task.plan(best, *self._proof(best)), best.candidate.memory

    def best_manual(self) -> Plan | None:
        """The fastest plan among an expert's degrees; ``None`` if none fits."""
        self._try_ranked(self._arrangements.likely_manual())
        if (best := self._standings.best) is None:
            return None
        assert best.arrangement.degrees is not None
        search = Search(replace(self._task, options=replace(self._options, strategy=best.arrangement.degrees)))
        return search._task.plan(best, *search._proof(best))

    def thriftiest(self) -> Arrangement | None:
        """The arrangement that needs the least memory, if it fits."""
        *_, arrangement = self._arrangements.thriftiest()
        return arrangement if self._try(arrangement) < math.inf else None

    def _explore(self) -> None:
        arrangements, standings = self._arrangements, self._standings
        has_rivals = self._options.strategy == "auto" and not arrangements.settled
        has_degrees = has_rivals and not self._options.pins
        plain, is_open = arrangements.plain(), arrangements.stage_counts != {1}
        if len(plain) > 2 and self._most < MOST:  # Too many meshes to solve each: the estimate picks.
            ranked, is_open = arrangements.likely(), True
            near = (each for time_s, each in ranked if time_s <= ranked[0][0] * (1 + 3 * DOUBT))
            plain = [each for each in near if not each.grid.is_scheduled][:1]
        is_manual_first = self._is_deep and all(len(_shape(each.grid)) > 1 for each in plain)
        if has_degrees and is_manual_first:  # Their spaces are smaller, and their times cut the larger searches short.
            self._try_ranked(arrangements.likely_manual())
        for arrangement in plain:
            if not (standings.best and self._task.is_late):
                self._try(arrangement)
        is_open = is_open or (not self._options.microbatches and not self._is_roomy() and arrangements.can_split)
        if has_degrees and not is_manual_first:
            self._try_ranked(arrangements.likely_manual())
        if is_open:
            self._try_ranked(arrangements.likely())
            for arrangement in arrangements.thriftiest():
                if min(self._times_s.values(), default=math.inf) == math.inf:
                    self._try(arrangement)
        if self._most == MOST and not arrangements.settled:
            self._try_finer_cuts()
        if has_rivals:
            self._try_rivals()

    def _try_finer_cuts(self) -> None:
        for each in sorted(self._times_s, key=self._times_s.__getitem__)[:FINER]:
            if self._levelled_s.get(each, math.inf) < self._standings.cutoff_s and not self._task.is_late:
                self._try(_freed(each._replace(grid=replace(each.grid, is_fine=True))))

    def _is_roomy(self) -> bool:
        """Whether the budget costs so little that micro-batches have nothing to gain."""
        if (best := self._standings.best) is None or best.search.roomy is None:
            return False
        return best.candidate.objective <= best.search.roomy.objective * (1 + 2 * NEAR)

    def _try_rivals(self) -> None:
        """Degrees that won on a single axis get the solver's freedom. Then the named strategies have their turn."""
        best, task = self._standings.best, self._task
        if best and best.arrangement.degrees and len(best.arrangement.grid.shape) == 1 and not task.is_late:
            self._try(_freed(best.arrangement))
        is_near = any(getattr(error, "minimum_memory", math.inf) <= NEAR_MISS * task.budget for error in self._errors)
        has_choices = math.prod(task.mesh) > (self._options.stages or 1)  # Or each stage is a single rank.
        if has_choices and (best or is_near):
            for strategy in reversed(MANUAL):
                options = replace(for_named_strategies(self._options), strategy=strategy)
                if not task.is_late:
                    Search(replace(task, options=options), None, self._standings)._explore()

    def _try_ranked(self, ranked: Sequence[tuple[float, Arrangement]]) -> None:
        """Solve those that are estimated fastest. Those of one shape are estimated alike, and must leave room."""
        solved, shapes, failed = list[tuple[float, float, Arrangement]](), Counter[object](), 0
        is_varied = len({each.grid.shape for _, each in ranked}) > 1
        for estimate_s, each in ranked:
            if failed >= self._most or len(solved) >= 2 * self._most or (self._task.is_late and self._times_s):
                break
            shape = (each.grid.shape, each.grid.parallelisms)
            is_likely = len(solved) < self._most and not (is_varied and shapes[shape] > self._most // 3)
            if solved:
                time_s, fastest_s, _ = min(solved, key=lambda entry: entry[0])
                is_likely &= estimate_s <= fastest_s * (1 + DOUBT)
                # The estimate errs alike for one schedule and ZeRO stage. Where it flattered, the others get a turn.
                alike = [(took_s / guess_s, s.grid) for took_s, guess_s, s in solved if _kind(s) == _kind(each)]
                is_likely |= estimate_s * (1 + DOUBT) < time_s and not alike
                errors = [ratio for ratio, grid in alike if grid == each.grid] or [ratio for ratio, _ in alike]
                least_s = estimate_s * min(errors, default=1)
                is_likely &= least_s < self._standings.cutoff_s * (1 + DOUBT * (1 if each.grid.is_staged else 0.5))
            if (
                is_likely
                and not self._is_covered(each)
                and (each.grid.microbatches == 1 or self._arrangements.can_split)
            ):
                shapes[shape] += 1
                time_s = self._try(each, is_reported=False)
                solved += [(time_s, estimate_s, each)] if time_s < math.inf else []
                failed += time_s == math.inf

    def _is_covered(self, arrangement: Arrangement) -> bool:
        """Whether the floor of its shape shows it beaten."""
        free = None if arrangement.grid.is_staged else self._standings.free.get(_shape(arrangement.grid))
        return free is not None and free.floor_s >= self._standings.cutoff_s

    def _try(self, arrangement: Arrangement, is_reported: bool = True) -> float:
        """Failures are reported only of arrangements that any budget would try, so the figure in the error works."""
        standings, key = self._standings, self._asked(arrangement)
        if self._is_covered(arrangement):
            standings.times_s.setdefault(key, standings.cutoff_s)
        if key not in standings.times_s:
            try:
                standings.times_s[key] = self._solve(arrangement)
            except BeatenError as beaten:
                standings.times_s[key] = beaten.least_s
            except (InfeasibleError, PlanError, OptionError) as error:
                standings.times_s[key], self._failures[key] = math.inf, error.with_traceback(None)
        self._errors += [self._failures[key]] if is_reported and key in self._failures else []
        self._times_s[arrangement] = standings.times_s[key]
        return standings.times_s[key]

    def _asked(self, arrangement: Arrangement) -> object:
        grid = arrangement.grid
        if (manual := manual_strategy(arrangement.degrees or self._options.strategy, grid)) is None:
            return arrangement
        # Degrees cut their stages otherwise than named strategies do.
        plain = arrangement._replace(grid=replace(grid, parallelisms=()), degrees=None)
        repeats = grid.microbatches * self._options.accumulation
        return plain, grid.is_staged and grid.parallelisms, manual.on(grid, repeats)

    def _solve(self, arrangement: Arrangement) -> float:
        task, standings, grid = self._task, self._standings, arrangement.grid
        task.progress(f"Planning for {arrangement}")
        search, cutoff_s = task.formulate(arrangement), standings.cutoff_s
        if self._options.strategy == "auto" and grid == Grid(grid.shape):
            standings.free[_shape(grid)] = search
        if standings.best and search.floor_s >= cutoff_s:
            raise BeatenError(search.floor_s)
        if standings.best and self._is_deep and (least_s := search.floor_in_budget_s()) >= cutoff_s:
            raise BeatenError(least_s)
        found = search.run(cutoff_s)
        if found.memory.peak_bytes > task.budget or found.memory.host_bytes > search.host.size_bytes:
            raise search.host.shortage(found.memory, task.budget) or task.infeasible(arrangement, found)
        if found.step_s < cutoff_s:
            standings.best = Outcome(arrangement, search, found)
        # Cuts inside blocks can level uneven stages. Little can be recomputed then, so memory must be to spare.
        busy_s, levels = found.simulator.timing.busy_s, found.simulator.decisions.levels
        is_roomy = found.memory.peak_bytes <= task.budget / 2 and set(levels) == {"none"}
        if is_roomy and max(busy_s) > statistics.mean(busy_s) * (1 + 2 * NEAR):
            self._levelled_s[arrangement] = found.step_s * statistics.mean(busy_s) / max(busy_s)
        return found.step_s

    def _proof(self, best: Outcome) -> tuple[str, float]:
        """The status, and the gap to the bound for its arrangement. Only a search that left nothing out is optimal."""
        (arrangement, search, candidate), options = best, self._options

        def gap_to(solved: Candidate) -> float:
            return 1 - search.seconds(solved.bound, solved.units) / candidate.step_s if candidate.step_s else 0.0

        has_degrees, grid = isinstance(options.strategy, Degrees), arrangement.grid
        is_only_grid = self._arrangements.is_fixed and grid.shape == self._task.mesh and search.model.options == options
        # Where micro-batches were left open, they could win back what the budget costs, and no more.
        is_open = not (has_degrees or options.microbatches)
        gap = gap_to(search.roomy or candidate) if is_open else gap_to(candidate)
        is_proven = (has_degrees or is_only_grid) and abs(gap) <= NEAR and not (is_open and grid.is_scheduled)
        gap = max(gap if is_proven else gap_to(candidate), 0)
        is_late = search.is_late or self._task.is_late
        return "time limit" if is_late else "optimal" if is_proven else "feasible", gap


def _shape(grid: Grid) -> MeshShape:
    return tuple(ranks for ranks in grid.shape if ranks > 1)


def _freed(arrangement: Arrangement) -> Arrangement:
    """Left to the solver. Several axes keep their parallelisms, without which their space would be much larger."""
    grid = arrangement.grid
    parallelisms = grid.parallelisms if len(grid.shape) > 1 + grid.is_staged else ()
    return arrangement._replace(grid=replace(grid, parallelisms=parallelisms), degrees=None)


def _kind(arrangement: Arrangement) -> tuple[str, int | None]:
    return arrangement.schedule, arrangement.degrees.zero if arrangement.degrees else None
