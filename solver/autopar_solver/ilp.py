"""The integer program, stated in PuLP and solved by HiGHS.

minimise    channel 0 + sum of t[m]
subject to  sum over i of x[n][i] = count[n]                      x integer: the units of each option
            sum over c of y[e][r][c] = share of options in row r   y >= 0, and likewise for each column
            channel k <= limit[k];  channel k <= t[m] for k in maximum m
where a channel is the sum of amounts times x / count and of table entries times y.
"""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pulp

from .model import Model

_UNIT = 1e5  # HiGHS's tolerances are absolute, so the objective and each limit are scaled to about this size.

_Terms = list[tuple[pulp.LpVariable, float]]
# From terms to their sum: PuLP 4 has a method for what PuLP 3's constructor does.
_sum = getattr(pulp.LpAffineExpression, "from_list", pulp.LpAffineExpression)


@dataclass(frozen=True)
class IlpRequest:
    cutoff: float
    """Only answers below this are of interest."""
    gap: float
    size: float
    """Roughly how large the objective is."""
    deadline: float
    nodes: int
    """Of the branch-and-bound tree: a limit on work that is the same on every machine."""


@dataclass(frozen=True)
class IlpResult:
    answer: np.ndarray | None
    bound: float
    is_late: bool = False


class _Highs(pulp.HiGHS):
    def __init__(self, request: IlpRequest, cost_unit: float) -> None:
        super().__init__(msg=False, gapRel=request.gap)
        self.request, self.cost_unit = request, cost_unit

    def callSolver(self, lp: pulp.LpProblem, **_: object) -> None:
        # Set here, the time limit starts after the hand-over, and options that an older HiGHS lacks are ignored.
        options = {
            "time_limit": max(self.request.deadline - time.monotonic(), 0.0),
            "objective_bound": self.request.cutoff / self.cost_unit,
            "mip_max_nodes": self.request.nodes,
            "mip_heuristic_run_feasibility_jump": False,
            "mip_detect_symmetry": False,
            "mip_allow_restart": False,
            "mip_allow_cut_separation_at_nodes": False,
            "mip_pool_soft_limit": 1,
            "mip_pscost_minreliable": 0,
            "mip_heuristic_run_rins": False,
            "mip_heuristic_run_rens": False,
            "mip_heuristic_run_root_reduced_cost": False,
        }
        for name, value in options.items():
            lp.solverModel.setOptionValue(name, value)
        lp.solverModel.run()


def solve_ilp(model: Model, request: IlpRequest) -> IlpResult:
    """The best answer found, and a bound that is at most the cutoff."""
    cost_unit = request.size / _UNIT
    # Handing the program over takes up to half as long as stating it, and cannot be interrupted.
    stated_by = request.deadline - (request.deadline - time.monotonic()) / 2
    program = pulp.LpProblem("choices", pulp.LpMinimize)
    channels: list[_Terms] = [[] for _ in model.limits]
    units = _add_nodes(program, model, channels)
    for index in range(len(model.links)):
        _add_link(program, model, index, units, channels)
        if time.monotonic() > stated_by:
            return IlpResult(None, -np.inf, is_late=True)
    _add_resources(program, model, channels, cost_unit)
    with suppress(KeyError):  # PuLP 3 has no name for HiGHS's status at the node limit.
        program.solve(_Highs(request, cost_unit))
    # PuLP 3 calls any answer "Optimal", so the status comes from HiGHS itself.
    status, info = program.solverModel.getModelStatus().name, program.solverModel.getInfo()
    if status in ("kInfeasible", "kUnboundedOrInfeasible", "kObjectiveBound"):
        return IlpResult(None, request.cutoff)
    answer = None
    if info.primal_solution_status == 2:
        answer = model.fixed.copy()
        answer[model.options] = [round(x.varValue) for x in units]
    is_proven = status in ("kOptimal", "kTimeLimit", "kSolutionLimit")
    bound = min(info.mip_dual_bound * cost_unit, request.cutoff) if is_proven else -np.inf
    return IlpResult(answer, bound, is_late=status == "kTimeLimit")


def _add_nodes(program: pulp.LpProblem, model: Model, channels: list[_Terms]) -> list[pulp.LpVariable]:
    counts = model.counts[model.node_at]
    units = [program.add_variable(f"x{i}", 0, count, cat="Integer") for i, count in enumerate(counts.tolist())]
    for span, count in zip(model.spans, model.counts.tolist(), strict=True):
        program += _sum([(x, 1.0) for x in units[span]]) == count
    for terms, amounts in zip(channels, (model.amounts / counts).tolist(), strict=True):
        terms += [(x, amount) for x, amount in zip(units, amounts, strict=True) if amount]
    return units


def _add_link(
    program: pulp.LpProblem, model: Model, index: int, units: list[pulp.LpVariable], channels: list[_Terms]
) -> None:
    link = model.links[index]
    rows, columns = np.indices(link.table.shape[1:]).reshape(2, -1)
    pairs = [program.add_variable(f"y{index}_{i}", 0) for i in range(len(rows))]
    for channel, amounts in zip(link.channels, link.table[:, rows, columns].tolist(), strict=True):
        channels[channel] += [(y, amount) for y, amount in zip(pairs, amounts, strict=True) if amount]
    for node, option_lines, pair_lines in ((link.first, link.rows, rows), (link.second, link.columns, columns)):
        marginals: list[_Terms] = [[] for _ in range(option_lines.max() + 1)]
        for x, line in zip(units[model.spans[node]], option_lines.tolist(), strict=True):
            marginals[line].append((x, -1 / int(model.counts[node])))
        for y, line in zip(pairs, pair_lines.tolist(), strict=True):
            marginals[line].append((y, 1.0))
        for terms in marginals:
            program += _sum(terms) == 0


def _add_resources(program: pulp.LpProblem, model: Model, channels: list[_Terms], cost_unit: float) -> None:
    one = program.add_variable("one", 1, 1)  # Constants as terms: PuLP 3 does not pass on the objective's.

    def scaled(channel: int, unit: float) -> _Terms:
        return [(one, float(model.constant[channel] / unit)), *((v, amount / unit) for v, amount in channels[channel])]

    for channel in np.flatnonzero(np.isfinite(model.limits)).tolist():
        unit = float(model.limit_sizes()[channel]) / _UNIT
        program += _sum(scaled(channel, unit)) <= float(model.limits[channel]) / unit
    objective = scaled(0, cost_unit)
    for index, members in enumerate(model.maxima):
        largest = program.add_variable(f"t{index}")
        objective.append((largest, 1.0))
        for channel in members:
            program += _sum([*scaled(channel, cost_unit), (largest, -1.0)]) <= 0
    program += _sum(objective)
