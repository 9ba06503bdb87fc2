"""Fit each system's numbers, and predict each group from the others.

A number's logarithm is the sum of a part for all software, and one each for the system's family, the system, and the
system on a kind of card. Each part is drawn towards zero, so a system with few rows stays near its relatives.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence

import numpy as np

from bench.published.bills import Bill
from bench.published.runs import Run
from bench.published.systems import Prediction, System, Traits, lineage, nearest, peak_gib, predict, step_s

SPREAD = System(0.08, 0.3, 0.8, 0.4, 0.4, 0.6, 0.8, 0.8, 0.8, 0.8, 0.25, 0.4, 1.0)
"""How far each number's logarithm is expected to differ among families."""
NOISE = 0.04
"""Errors well above this share count less and less, since some published runs went wrong."""
FOLDS = 5
ROUNDS = 40


def fit(runs: Sequence[Run], bills: Mapping[str, Bill]) -> dict[str, System]:
    runs = [run for run in runs if run.id in bills and (run.step_s or run.out_of_memory is not None)]
    if not runs:
        return {}
    ancestors = {name: line[: end + 1] for line in map(lineage, runs) for end, name in enumerate(line)}
    names = sorted(ancestors)
    members = np.array([[name in line for name in names] for line in map(lineage, runs)], dtype=float)
    spread = np.outer([1 if name.endswith("*") else 0.5 for name in names], SPREAD).ravel()
    errors, parts = _Errors(runs, bills), np.zeros((len(names), len(SPREAD)))
    for number in range(ROUNDS):
        logs = members @ parts
        now = errors(logs)
        slopes = np.stack([(errors(logs + 1e-4 * step) - now) / 1e-4 for step in np.eye(len(SPREAD))], axis=-1)
        jacobian = (members[None, :, :, None] * slopes[:, :, None, :]).reshape(now.size, -1)
        # Large errors count in full at first, or a system whose host is slow would be taken for outliers.
        weights = 1 / (NOISE**2 + now.ravel() ** 2 * min(number / 10, 1))
        curvature = jacobian.T @ (jacobian * weights[:, None]) + np.diag(spread**-2)
        step = np.linalg.solve(curvature, jacobian.T @ (weights * now.ravel()) + parts.ravel() / spread**2)
        parts -= 0.6 * step.clip(-0.7, 0.7).reshape(parts.shape)
    logs_of = {name: sum(parts[names.index(part)] for part in ancestors[name]) for name in names}
    return {name: System(*(np.exp(logs) * System()).tolist()) for name, logs in logs_of.items()}


def cross_validate(runs: Sequence[Run], bills: Mapping[str, Bill]) -> dict[str, Prediction]:
    """Each row's prediction from numbers that were fitted without its group."""
    groups = sorted({run.group for run in runs})
    random.Random(0).shuffle(groups)
    predictions = {}
    for fold in range(FOLDS):
        held = set(groups[fold::FOLDS])
        systems = fit([run for run in runs if run.group not in held], bills)
        for run in runs:
            if run.group in held and run.id in bills:
                predictions[run.id] = predict(run, bills[run.id], nearest(systems, run))
    return predictions


class _Errors:
    """From each row's logarithms to its errors in time and in memory, which are zero where nothing is known."""

    def __init__(self, runs: Sequence[Run], bills: Mapping[str, Bill]) -> None:
        own = [bills[run.id] for run in runs]
        self._bill = Bill(*(field if name == "stages" else np.array(field) for name, field in _columns(own)))
        most = max(len(bill.stages) for bill in own)
        self._stages = np.array([[*bill.stages, *[(0, 0, 0)] * (most - len(bill.stages))] for bill in own]).T
        self._traits = Traits(*np.array([Traits.of(run) for run in runs]).T)
        self._step_s, self._peak_gib = (
            np.array([getattr(run, name) or np.nan for run in runs]) for name in ("step_s", "peak_memory_gib")
        )
        self._side = np.array([{True: -1, False: 1, None: 0}[run.out_of_memory] for run in runs])

    def __call__(self, logs: np.ndarray) -> np.ndarray:
        system = System(*(np.exp(logs) * System()).T)
        peak = peak_gib(self._stages, system).max(axis=0)
        # Where only the verdict is known, a row counts by how far it is on the wrong side of the capacity.
        wrong = abs(self._side) * NOISE * np.logaddexp(0, self._side * np.log(peak / self._bill.capacity_gib) / NOISE)
        memory = np.where(np.isnan(self._peak_gib), wrong, np.log(peak / self._peak_gib))
        return np.nan_to_num([np.log(step_s(self._bill, self._traits, system) / self._step_s), memory])


def _columns(bills: Sequence[Bill]) -> list[tuple[str, tuple]]:
    return list(zip(Bill._fields, zip(*bills, strict=True), strict=True))
