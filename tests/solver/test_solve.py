import itertools
import math
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import autopar_solver
import numpy as np
import pytest
from autopar_solver import Choice, Edge, Problem, evaluate, solve
from autopar_solver.ilp import IlpRequest, solve_ilp
from autopar_solver.model import build_model

from tests.solver.problems import check_answer, ladder_problem

BOTH = np.ones(2, bool)


def test_evaluate_counts_shares_and_maxima():
    layers = Choice(BOTH, {"time": np.array([8.0, 16.0])}, count=4)
    layout = Choice(BOTH, {"traffic": np.array([1.0, 30.0])})
    edge = Edge(0, 1, {"memory": np.array([[100.0, 40.0], [20.0, 8.0]])})
    problem = Problem([layers, layout], [edge], {"memory": 0.5}, [["time", "traffic"]])
    objective, resources = evaluate(problem, [np.array([3, 1]), np.array([0, 1])])
    assert resources == {"time": 10.0, "traffic": 30.0, "memory": 32.0}
    assert objective == 46.0


def test_a_limit_splits_the_units_of_a_choice():
    layers = Choice(BOTH, {"time": np.array([32.0, 64.0]), "memory": np.array([320.0, 32.0])}, count=32)
    for limit, recomputed in ((221.0, 11), (220.999, 12), (221 - 1e-7, 12), (32.0, 32), (math.inf, 0)):
        solution = solve(Problem([layers], [], {"time": 1.0}, limits={"memory": limit}))
        assert solution.units[0].tolist() == [32 - recomputed, recomputed]


@pytest.mark.parametrize("seed", range(3))
def test_larger_problems_agree_with_the_ilp_alone(seed):
    problem = ladder_problem(seed)
    exact = solve_ilp(build_model(problem), IlpRequest(math.inf, 1e-7, 500.0, math.inf, 10**6)).bound
    solution = solve(problem)
    check_answer(problem, solution)
    assert solution.resources["memory"] < solve(replace(problem, limits={})).resources["memory"]
    assert solution.bound <= exact * (1 + 1e-6) and exact * (1 - 1e-6) <= solution.objective <= 1.01 * exact
    assert (solution.status == "optimal") == (solution.bound >= solution.objective * (1 - 1e-3))


def test_equal_problems_give_equal_answers():
    first, second = (solve(ladder_problem(5)) for _ in range(2))
    assert np.array_equal(np.concatenate(first.units), np.concatenate(second.units)) and first.bound == second.bound


def test_without_limits_there_is_an_answer_in_no_time():
    problem = ladder_problem(0, length=40, room=None)
    solution = solve(problem, time_limit=0)
    check_answer(problem, solution)
    assert solution.status == "time limit" and solution.bound <= solve(problem).objective < solution.objective


def test_time_may_run_out_at_any_step(monkeypatch):
    problem = ladder_problem(1, room=0.45)
    best = solve(problem)
    statuses = set()
    for steps in (0, 3, 10, 20, 40, 80, 160):
        monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
        solution = solve(problem, time_limit=steps)
        statuses.add(solution.status)
        assert solution.bound <= best.objective
        if solution.units:
            check_answer(problem, solution)
            assert solution.status != "optimal" or solution.bound >= solution.objective * (1 - 1e-3)
    assert {"unknown", "time limit"} <= statuses and "infeasible" not in statuses


def test_problems_with_nothing_to_choose():
    assert solve(Problem([], [], {"time": 1.0})).status == "optimal"
    assert solve(Problem([Choice(~BOTH)], [], {})).status == "infeasible"
    only = Choice(np.array([False, True]), {"memory": np.array([1.0, 5.0])})
    assert solve(Problem([only], [], {"memory": 2.0})).objective == 10
    assert solve(Problem([only], [], {}, limits={"memory": 4.0})).status == "infeasible"


def test_it_needs_neither_torch_nor_autopar():
    script = "import sys, autopar_solver; assert not {'torch', 'autopar'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(autopar_solver.__file__).parents[1])
