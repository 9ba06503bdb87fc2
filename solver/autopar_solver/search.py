"""The solver's entry point: a problem in, a solution and its status out."""

from __future__ import annotations

from typing import Any

import numpy as np

from .evaluation import evaluate
from .model import build_model
from .problem import Problem, Solution
from .progress import Progress
from .tree import Tree


def solve(problem: Problem, *, time_limit: float = 120.0, gap: float = 1e-3) -> Solution:
    """The best answer found within ``time_limit`` seconds.

    ``"optimal"`` is proven to within the relative ``gap``, of at least 1e-6. Where that proof would take long, the
    search settles for ten times the gap (at most 1%), and for more as the work grows; it then says ``"feasible"``.
    With ``gap=0`` it does not settle. Work is counted in steps, so equal problems give equal answers unless time runs
    out.
    """
    progress = Progress(problem, gap, time_limit)
    if all(choice.allowed.any() for choice in problem.choices):
        Tree(progress).search(build_model(problem))
    else:
        progress.raise_bound(np.inf)
    if progress.answer is None:
        return Solution("infeasible" if progress.bound == np.inf else "unknown", [], np.inf, progress.bound, {})
    units = progress.units(progress.answer)
    objective, resources = evaluate(problem, units)
    status: Any = "optimal" if progress.is_within(progress.gap) else "time limit" if progress.is_late() else "feasible"
    return Solution(status, units, objective, min(progress.bound, objective), resources)
