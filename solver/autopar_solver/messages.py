"""Sequential message passing (TRW-S): coordinate ascent on the dual of the LP, for one price per channel.

Each row and each column of a link's table is a *slot*. A slot's message is cost that has been moved out of that line
of the table and onto the options that use it. Moving cost changes no answer's total, so whatever the messages are, the
sum of the least entries of all nodes and links is a lower bound. A sweep visits the nodes in order; each collects what
it can from the links behind it and spreads its excess over the links ahead. Nodes that share no link and wait for no
other form a *level*, which takes a few array operations.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .model import Model

_LARGE_TABLE = 1500  # Entries from which a table is faster alone than flattened together with others.


@dataclass(frozen=True)
class _HalfLink:
    """A link, seen from one of its nodes."""

    link: int
    other: int
    is_first: bool
    slots: np.ndarray
    other_slots: np.ndarray
    slot_of: np.ndarray
    """The slot of each of the node's options."""


class _NodeLevel:
    def __init__(self, model: Model, nodes: Sequence[int], ends: Sequence[Sequence[_HalfLink]]) -> None:
        sizes = np.diff(model.starts)[nodes]
        self.nodes = np.array(nodes)
        self.starts = np.cumsum(sizes) - sizes
        self.node_at = np.repeat(np.arange(len(nodes)), sizes)
        self.positions = np.arange(sizes.sum()) + (model.starts[nodes] - self.starts)[self.node_at]
        local = np.split(np.arange(sizes.sum()), self.starts[1:])
        self.ends = [(own, end) for own, node in zip(local, nodes, strict=True) for end in ends[node]]
        self.touching_options = _joined([own for own, _ in self.ends])
        self.touching_slots = _joined([end.slot_of for _, end in self.ends])

    def beliefs(self, costs: np.ndarray, messages: np.ndarray) -> np.ndarray:
        received = np.bincount(self.touching_options, messages[self.touching_slots], len(self.positions))
        return costs[self.positions] + received

    def cheapest(self, beliefs: np.ndarray) -> np.ndarray:
        return np.lexsort((beliefs, self.node_at))[self.starts]


class _LevelSweep:
    """A level's part in sweeps of one direction."""

    def __init__(self, level: _NodeLevel, is_behind: np.ndarray, shares: np.ndarray) -> None:
        self.level = level
        behind = [end for _, end in level.ends if is_behind[end.other]]
        self.small = [end for end in behind if len(end.slots) * len(end.other_slots) < _LARGE_TABLE]
        self.large = [end for end in behind if len(end.slots) * len(end.other_slots) >= _LARGE_TABLE]
        self.targets = _joined([end.slots for end in self.small])
        widths = _joined([np.full(len(end.slots), len(end.other_slots)) for end in self.small])
        firsts = _joined([np.full(len(end.slots), end.other_slots[0]) for end in self.small])
        self.line_starts = np.cumsum(widths) - widths
        self.sources = np.arange(widths.sum()) + np.repeat(firsts - self.line_starts, widths)
        ahead = [(own, end) for own, end in level.ends if not is_behind[end.other]]
        slots = _joined([end.slot_of for _, end in ahead])
        order = slots.argsort(kind="stable")
        self.members = _joined([own for own, _ in ahead])[order]
        self.ahead, self.member_starts = np.unique(slots[order], return_index=True)
        self.shares = shares[level.nodes[level.node_at[self.members[self.member_starts]]]]

    def set_tables(self, tables: Sequence[np.ndarray]) -> None:
        if self.small:
            self.entries = np.concatenate(
                [tables[e.link] if e.is_first else tables[e.link].T for e in self.small], None
            )
        self.tables = [tables[end.link].T if end.is_first else tables[end.link] for end in self.large]

    def collect(self, messages: np.ndarray) -> None:
        if self.small:
            messages[self.targets] = np.minimum.reduceat(self.entries - messages[self.sources], self.line_starts)
        for end, table in zip(self.large, self.tables, strict=True):
            messages[end.slots] = (table - messages[end.other_slots, None]).min(0)

    def spread(self, beliefs: np.ndarray, messages: np.ndarray) -> None:
        if len(self.ahead):
            messages[self.ahead] -= self.shares * np.minimum.reduceat(beliefs[self.members], self.member_starts)


class MessagePassing:
    def __init__(self, model: Model) -> None:
        self.model = model
        ends: list[list[_HalfLink]] = [[] for _ in model.counts]
        total = 0
        for index, link in enumerate(model.links):
            _, height, width = link.table.shape
            rows, columns = np.arange(total, total + height), np.arange(total + height, total + height + width)
            ends[link.first].append(_HalfLink(index, link.second, True, rows, columns, rows[link.rows]))
            ends[link.second].append(_HalfLink(index, link.first, False, columns, rows, columns[link.columns]))
            total += height + width
        self.values = np.zeros(total)
        depth = np.array(_depths([[end.other for end in own] for own in ends]))
        earlier = np.array([sum(depth[end.other] < depth[n] for end in own) for n, own in enumerate(ends)])
        later = np.array([len(own) for own in ends]) - earlier
        shares = 1 / np.maximum(np.maximum(earlier, later), 1)
        levels = [_NodeLevel(model, np.flatnonzero(depth == d).tolist(), ends) for d in range(depth.max() + 1)]
        self.forward = [_LevelSweep(level, depth < d, shares) for d, level in enumerate(levels)]
        self.backward = [_LevelSweep(level, depth > d, shares) for d, level in enumerate(levels)][::-1]
        self.retained = 1 - earlier * shares
        self.beliefs = np.zeros(len(model.options))

    def set_prices(self, prices: np.ndarray) -> None:
        self.constant = float(prices @ self.model.constant)
        self.costs = prices @ self.model.amounts
        tables = [
            (prices[link.channels] @ link.table.reshape(len(link.channels), -1)).reshape(link.table.shape[1:])
            for link in self.model.links
        ]
        for step in (*self.forward, *self.backward):
            step.set_tables(tables)

    def sweep(self) -> float:
        """Pass forward and back, and return a lower bound on the priced total of any answer."""
        for step in (*self.forward, *self.backward):
            step.collect(self.values)
            beliefs = step.level.beliefs(self.costs, self.values)
            step.spread(beliefs, self.values)
            self.beliefs[step.level.positions] = beliefs
        return self.constant + float(self.retained @ np.minimum.reduceat(self.beliefs, self.model.starts[:-1]))

    def excess(self) -> np.ndarray:
        """For each position, how far any answer that uses it lies above the bound of the sweep before the last."""
        return self.beliefs - np.minimum.reduceat(self.beliefs, self.model.starts[:-1])[self.model.node_at]

    def picks(self) -> np.ndarray:
        """A position for each node: its best, given the picks behind it and the messages from ahead."""
        messages = self.values.copy()
        picks = np.zeros(len(self.model.counts), np.int64)
        for step in self.forward:
            level = step.level
            step.collect(messages)
            cheapest = level.cheapest(level.beliefs(self.costs, messages))
            picks[level.nodes] = level.positions[cheapest]
            if len(step.ahead):
                barrier = np.full(len(level.positions), np.inf)
                barrier[cheapest] = 0
                messages[step.ahead] = -np.minimum.reduceat(barrier[step.members], step.member_starts)
        return picks


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if arrays else np.zeros(0, np.int64)


def _depths(neighbours: Sequence[Sequence[int]]) -> list[int]:
    """The level of each node when they are visited breadth first."""
    depth = [-1] * len(neighbours)
    seen = set()
    for root in range(len(neighbours)):
        queue = [] if root in seen else [root]
        seen.add(root)
        for node in queue:
            depth[node] = 1 + max((depth[other] for other in neighbours[node]), default=-1)
            fresh = sorted(set(neighbours[node]) - seen)
            seen.update(fresh)
            queue += fresh
    return depth
