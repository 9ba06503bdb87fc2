"""Collects amounts of resources by choice and by pair of choices, and states them as the solver's problem."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from autopar_solver import Choice, Edge, Problem, evaluate


class Side(NamedTuple):
    """A choice, and for each of its options its entry in a table."""

    choice: int
    entries: np.ndarray


CONSTANT = Side(0, np.zeros(1, dtype=int))
"""A choice with one option, which carries what no decision changes."""


class ProblemBuilder:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.counts: list[int] = []
        self._own: list[dict[str, np.ndarray]] = []
        self._terms: dict[tuple[int, int], list[tuple[np.ndarray, np.ndarray, str, np.ndarray]]] = defaultdict(list)
        self._edges: dict[tuple[int, int], Edge] = {}
        self.new_choice(1)

    def new_choice(self, options: int, count: int = 1) -> Side:
        self.sizes.append(options)
        self.counts.append(count)
        self._own.append({})
        return Side(len(self.sizes) - 1, np.arange(options))

    def add(self, resource: str, side: Side, amounts: Sequence[float] | np.ndarray) -> None:
        own = self._own[side.choice]
        own[resource] = own.get(resource, 0) + np.asarray(amounts, dtype=float)[side.entries]

    def add_pair(self, resource: str, first: Side, second: Side, table: np.ndarray) -> None:
        if not table.any():
            return
        if first.choice > second.choice:
            first, second, table = second, first, table.T
        if first.choice in (CONSTANT.choice, second.choice):
            own = self._own[second.choice]
            own[resource] = own.get(resource, 0.0) + table[first.entries, second.entries]
        else:
            self._terms[first.choice, second.choice].append((first.entries, second.entries, resource, table))
            self._edges.pop((first.choice, second.choice), None)

    def choices(
        self, allowed: Sequence[np.ndarray], resources: Collection[str], constants: Mapping[str, float]
    ) -> list[Choice]:
        amounts = [{name: own[name] for name in own if name in resources} for own in self._own]
        for name, amount in constants.items():
            own = amounts[CONSTANT.choice]
            own[name] = own.get(name, np.zeros(1)) + amount
        return [Choice(*fields) for fields in zip(allowed, amounts, self.counts, strict=True)]

    def edges(self, resources: Collection[str]) -> list[Edge]:
        edges = map(self._edge, self._terms)
        kept = (replace(e, amounts={name: e.amounts[name] for name in e.amounts if name in resources}) for e in edges)
        return [edge for edge in kept if edge.amounts]

    def totals(self, units: Sequence[np.ndarray]) -> dict[str, float]:
        """Every resource under an assignment."""
        choices = list(map(Choice, units, self._own, self.counts))
        return defaultdict(float, evaluate(Problem(choices, list(map(self._edge, self._terms)), {}), units)[1])

    def changes(self, units: Sequence[np.ndarray], choice: int) -> dict[str, np.ndarray]:
        """By how much each resource would change if all units of one choice went to each of its options."""
        amounts = dict(self._own[choice])
        for pair in self._terms:
            if choice in pair:
                edge, is_first = self._edge(pair), choice == pair[0]
                own, others, other = (
                    (edge.rows, edge.columns, pair[1]) if is_first else (edge.columns, edge.rows, pair[0])
                )
                shares = np.bincount(others, units[other] / self.counts[other])
                for name, table in edge.amounts.items():
                    amounts[name] = amounts.get(name, 0) + ((table if is_first else table.T) @ shares)[own]
        return {name: values - values @ units[choice] / self.counts[choice] for name, values in amounts.items()}

    def _edge(self, pair: tuple[int, int]) -> Any:
        if pair in self._edges:
            return self._edges[pair]
        terms = self._terms[pair]
        row_options, rows = _distinct([term[0] for term in terms])
        column_options, columns = _distinct([term[1] for term in terms])
        amounts: dict[str, np.ndarray] = {}
        for left, right, name, table in terms:
            amounts[name] = amounts.get(name, 0) + table[left[row_options][:, None], right[column_options]]
        return self._edges.setdefault(pair, Edge(*pair, amounts, rows, columns))


def _distinct(indexes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """One option for each set that no table tells apart, and each option's set."""
    numbers: dict[tuple, int] = {}
    columns = zip(*{id(index): index.tolist() for index in indexes}.values(), strict=True)
    sets = np.array([numbers.setdefault(column, len(numbers)) for column in columns])
    return np.unique(sets, return_index=True)[1], sets
