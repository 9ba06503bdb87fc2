"""The Lagrangian relaxation: limits and maxima get prices, and message passing solves what is left.

Each round passes messages at some prices, which gives a bound and a few plans. The master mixes all plans so far and
proposes new prices. The rounds end when the bound meets the best mixture, or when no better plan turns up.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .messages import MessagePassing
from .model import Model
from .prices import Master, Mixture, Prices
from .progress import Progress

_ROUNDS = 100
_SWEEPS = 60
_HIGHEST_FINE = 1e9


@dataclass(frozen=True)
class Relaxation:
    bound: float
    excess: np.ndarray
    """For each position, how far above ``bound`` any answer lies that gives it a unit."""
    plans: list[np.ndarray]
    """The picks that the relaxed optimum mixes. Empty if the bound reached its aim, or time ran out."""
    shares: np.ndarray
    prices: Prices


def relax(model: Model, prices: Prices, progress: Progress, aim: float) -> Relaxation:
    """Offer answers and bound the model's, from these first prices. Work stops at a relative gap of ``aim``."""
    ascent = _Ascent(model, prices, progress, aim)
    last, target = None, np.inf
    is_damped = True
    for _ in range(_ROUNDS):
        found = ascent.pass_messages(prices, target)
        if ascent.is_over():
            break
        mixture = ascent.mix(found)
        if mixture is None:
            break
        last = mixture
        has_improved = mixture.objective + 1e-9 * abs(mixture.objective) < target
        if ascent.is_near(mixture.objective, ascent.best_bound) or not (has_improved or is_damped):
            if mixture.fits:
                break
            mixture, has_improved = ascent.insist_on_limits(mixture), False
            if mixture is None:
                break
        # The master's prices jump about. Going half way takes fewer rounds and keeps the messages useful.
        is_damped = has_improved
        prices = ascent.best_prices.towards(mixture.prices, 0.5 if is_damped else 1.0)
        target = mixture.objective
    return ascent.result(last)


class _Ascent:
    def __init__(self, model: Model, prices: Prices, progress: Progress, aim: float) -> None:
        self.model, self.progress, self.aim = model, progress, aim
        self.messages = MessagePassing(model)
        self.master: Master | None = None
        self.best_bound, self.best_prices, self.best_values = -np.inf, prices, self.messages.values.copy()

    def is_over(self) -> bool:
        return self.best_bound >= self.progress.cutoff(self.aim) or self.progress.is_late()

    def is_near(self, upper: float, lower: float) -> bool:
        return upper - lower <= self.aim * abs(lower)

    def pass_messages(self, prices: Prices, target: float) -> list[tuple[np.ndarray, np.ndarray]]:
        """Picks and their totals. Sweeps end once a plan is well below ``target``, the best mixture's objective."""
        self.messages.set_prices(prices.channels)
        found, bounds, least = [], [], np.inf
        for sweep in range(_SWEEPS):
            bound = self.messages.sweep() - prices.credit
            bounds.append(bound)
            if bound > self.best_bound:
                self.best_bound, self.best_prices, self.best_values = bound, prices, self.messages.values.copy()
            if self.model.links and sweep % 2 == 0 and not self.progress.is_late():
                continue
            picks = self.messages.picks()
            totals = self.progress.offer_picks(self.model, picks)
            found.append((picks, totals))
            least = min(least, float(prices.channels @ totals) - prices.credit)
            is_enough = self.is_near(least, bound) or 2 * (least - bound) < target - bound < np.inf
            has_stalled = sweep > 6 and bound - bounds[-7] <= 0.03 * (least - bound)
            if is_enough or has_stalled or self.is_over():
                break
        return found

    def mix(self, found: list[tuple[np.ndarray, np.ndarray]]) -> Mixture | None:
        self.master = self.master or Master(self.model, min((totals for _, totals in found), key=self.model.objective))
        for picks, totals in found:
            self.master.add(picks, totals)
        return self.master.solve()

    def insist_on_limits(self, mixture: Mixture) -> Mixture | None:
        """Prove that every answer breaks the limits, weighted by their prices; failing that, raise the fine."""
        assert self.master is not None
        limited = np.isfinite(self.model.limits)
        weights = np.where(limited, mixture.prices.channels, 0)
        room = float(weights[limited] @ (self.model.limits + 1e-7 * self.model.limit_sizes())[limited])
        self.messages.set_prices(weights)
        if any(self.messages.sweep() > room for _ in range(6) if not self.progress.is_late()):
            self.best_bound = np.inf
            return None
        self.messages.values[:] = self.best_values
        self.master.raise_fine()
        return self.master.solve() if self.master.fine <= _HIGHEST_FINE else None

    def result(self, mixture: Mixture | None) -> Relaxation:
        if self.is_over():
            return Relaxation(self.best_bound, np.zeros(len(self.model.options)), [], np.zeros(0), self.best_prices)
        self.messages.values[:] = self.best_values
        self.messages.set_prices(self.best_prices.channels)
        bound = self.messages.sweep() - self.best_prices.credit
        self.messages.sweep()
        excess = self.messages.excess() / self.model.counts[self.model.node_at]
        plans, shares = (mixture.plans, mixture.shares) if mixture else ([self.messages.picks()], np.ones(1))
        return Relaxation(bound, excess, plans, shares, self.best_prices)
