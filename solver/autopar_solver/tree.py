"""Branch and bound over relaxations, with the ILP for what each of them leaves open."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field, replace

import numpy as np

from .branching import split, unlinked
from .ilp import IlpRequest, solve_ilp
from .model import Model, restrict
from .prices import Prices, first_prices
from .progress import Progress
from .relaxation import Relaxation, relax

_GOOD_ENOUGH = 0.01
_PATIENCE = 12  # Steps of work after which the gap that is good enough starts to grow in proportion.
_SMALL = 150  # Options, and a tenth of the pairs, that the ILP solves faster than branching would.
_MOST_PAIRS = 300_000


@dataclass(frozen=True, order=True)
class _Branch:
    bound: float
    number: int
    model: Model = field(compare=False)
    relaxation: Relaxation = field(compare=False)

    def core(self) -> np.ndarray:
        """The positions that the relaxed optimum uses."""
        core = np.zeros(len(self.model.options), bool)
        core[np.concatenate(self.relaxation.plans)] = True
        return core

    def within(self, reach: float) -> np.ndarray:
        """Every answer with another position than these lies at least ``reach`` above the relaxation's bound."""
        return self.core() | (self.relaxation.excess < reach + 1e-9 * abs(self.bound))


class Tree:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.open: list[_Branch] = []
        self.closed_bound = np.inf
        """No answer outside the open branches is below this."""
        self.work = 0

    def search(self, model: Model) -> None:
        progress = self.progress
        guess = np.lexsort((model.amounts[0], model.node_at))[model.starts[:-1]]
        # Sweeps are cheap, so the first aim far below the gap: small costs are then right too, not only the total.
        self._add(model, first_prices(model, progress.offer_picks(model, guess)), -np.inf, 0.03 * progress.gap)
        if not self.open:
            progress.raise_bound(self.closed_bound)
            return
        root = self.open.pop()
        self._explore(root)
        while self.open and self.open[0].bound < progress.cutoff(self._tolerance()) and not progress.is_late():
            self._explore(heapq.heappop(self.open))
        progress.raise_bound(min([self.closed_bound, *(branch.bound for branch in self.open)]))
        if not (progress.is_within(progress.gap) or progress.is_late()):
            self._polish(root)

    def _polish(self, root: _Branch) -> None:
        """Choose again at nodes that share no link, the rest staying as in the best answer: a small knapsack."""
        progress, model = self.progress, root.model
        if progress.answer is not None:
            useful = root.within(progress.objective - root.relaxation.bound) & unlinked(model)[model.node_at]
            self._solve(restrict(model, useful | (progress.answer[model.options] > 0)), root, progress.gap / 10, 200)

    def _tolerance(self) -> float:
        gap = self.progress.gap
        good_enough = min(10 * gap, _GOOD_ENOUGH) * max(1, self.work / _PATIENCE)
        return max(gap, good_enough) if self.progress.may_settle else gap

    def _close(self, bound: float) -> None:
        self.closed_bound = min(self.closed_bound, bound)

    def _add(self, model: Model, prices: Prices, bound: float, aim: float) -> None:
        self.work += 1
        if not len(model.counts):
            self._close(self._only_answer(model))
            return
        relaxation = relax(model, prices, self.progress, aim)
        bound = max(bound, relaxation.bound)
        if relaxation.plans:
            heapq.heappush(self.open, _Branch(bound, self.work, model, relaxation))
        else:
            self._close(bound)

    def _explore(self, branch: _Branch) -> None:
        progress, model, relaxation = self.progress, branch.model, branch.relaxation
        # Whole units leave a remainder of each limit, which a choice with many units can fill at little cost.
        fillers = branch.within(0.1 * progress.gap * abs(branch.bound)) & (model.counts[model.node_at] > 1)
        self._solve(restrict(model, branch.core() | fillers), branch, 0.01 * self._tolerance(), nodes=100)
        if branch.bound >= progress.cutoff(progress.gap) or progress.is_late():
            self._close(branch.bound)
            return
        cutoff = progress.cutoff(progress.gap / 2)
        alive = branch.within(cutoff - relaxation.bound)
        if alive.sum() <= len(model.counts) + _SMALL and restrict(model, alive).pairs <= 10 * _SMALL:
            self._close(self._finish(branch, progress.gap))
        elif branch.bound >= progress.cutoff(self._tolerance()):
            self._close(branch.bound)
        elif masks := split(model, relaxation):
            self._close(cutoff)
            for mask in masks:
                self._add(restrict(model, mask & alive), relaxation.prices, branch.bound, 0.1 * self._tolerance())
        else:
            self._close(self._finish(branch, self._tolerance()))

    def _finish(self, branch: _Branch, gap: float) -> float:
        """Solve the ILP on ever more of the options with the least excess. Returns a bound on the branch."""
        progress, relaxation, bound = self.progress, branch.relaxation, branch.bound
        ranked = np.append(np.sort(relaxation.excess), np.inf)
        for step in range(7):
            options = len(branch.model.counts) + _SMALL * 3**step
            reach = min(progress.cutoff(gap / 2) - relaxation.bound, ranked[min(options, len(ranked) - 1)])
            part = restrict(branch.model, branch.within(reach))
            if part.pairs > _MOST_PAIRS and progress.answer is not None:
                break
            bound = max(bound, min(self._solve(part, branch, gap / 2, 200 * 10**step), relaxation.bound + reach))
            self.work += 2 * 3**step
            gap = self._tolerance()
            if bound >= progress.cutoff(gap) or progress.is_late():
                break
        return bound

    def _only_answer(self, model: Model) -> float:
        totals = self.progress.offer_picks(model, model.starts[:-1])
        return model.objective(totals) if model.fits(totals) else np.inf

    def _solve(self, part: Model, branch: _Branch, gap: float, nodes: int) -> float:
        """Offer the best answer that the ILP finds in a part of the branch, and return a bound on the part."""
        if not len(part.counts):
            return self._only_answer(part)
        progress = self.progress
        request = IlpRequest(progress.cutoff(gap), gap, abs(branch.bound) or 1.0, progress.deadline, nodes)
        outcome = last = solve_ilp(part, request)
        if outcome.answer is not None and not progress.offer(outcome.answer):
            # HiGHS lets an answer pass a limit by its tolerance.
            margins = np.where(np.isfinite(part.limits), 2e-6 * part.limit_sizes(), 0)
            last = solve_ilp(replace(part, limits=part.limits - margins), request)
            if last.answer is not None:
                progress.offer(last.answer)
        if last.is_late:
            progress.stop()
        return outcome.bound
