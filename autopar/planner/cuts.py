"""Where to cut the chain of blocks into a pipeline's chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, combinations, cycle, islice, pairwise, product

import numpy as np

from autopar.ir.schedules import in_flight, play, schedule
from autopar.plan.options import Options
from autopar.planner.pricing import Pricing
from autopar.planner.state import state_bytes, stored_bytes
from autopar.space.blocks import Block
from autopar.space.groups import Member
from autopar.space.loop import is_weight
from autopar.space.nodes import Value
from autopar.space.space import Space

PLAYED_ACTIONS = 50_000
"""Shared out among the cuts that are tried on the schedule itself."""


def weights_of(block: Block) -> dict[Value, None]:
    """The parameters that a block's work on activations reads."""
    ops = (op for op in block.forward if not all(value.weights for value in op.values()))
    return {weight: None for op in ops for value in filter(is_weight, op.operands) for weight in value.weights}


def weighted_blocks(blocks: Sequence[Block]) -> list[int]:
    """Only these start a chunk."""
    return [number for number, block in enumerate(blocks) if weights_of(block)]


def equal_cuts(blocks: Sequence[Block], chunks: int) -> tuple[int, ...]:
    """Equal numbers of the repeated blocks. The ends, which also have embedding and head, get no odd one."""
    weighted = weighted_blocks(blocks)
    repeated = [number for number in weighted if blocks[number].depth is not None]
    units = repeated if len(repeated) >= chunks else weighted
    longer = [*range(1, chunks - 1), 0][: len(units) % chunks]
    lengths = (len(units) // chunks + (chunk in longer) for chunk in range(chunks - 1))
    return (0, *(units[start] for start in accumulate(lengths)))


def held_cuts(blocks: Sequence[Block], stages: int, holders: Mapping[str, Sequence[int]]) -> tuple[int, ...] | None:
    """The cuts under which each block runs where its parameters already lie; ``None`` if there are none."""
    starts = [0]
    for number, block in enumerate(blocks):
        own = [holders[weight.name] for weight in weights_of(block) if holders.get(weight.name)]
        possible = set(range(stages)).intersection(*own)
        if not possible:
            return None
        while (len(starts) - 1) % stages not in possible:
            starts.append(number)
    return (*starts, *[len(blocks)] * (-len(starts) % stages))


def balanced_cuts(pricing: Pricing, options: Options, order: str, chunks: int, budget: float) -> tuple[int, ...]:
    """The slowest chunk is as fast as can be, among the cuts whose stages could fit at their thriftiest."""
    space, stages = pricing.space, pricing.space.grid.stages
    edges = np.array([0, *weighted_blocks(space.blocks)[1:], len(space.blocks)])
    times_s, held_bytes, stream_bytes = (np.array(each, dtype=float) for each in _demands(pricing, options))

    budget = max(budget, held_bytes.sum() / stages, 1)  # Below that nothing fits, and even stages come nearest.

    def spans(amounts: np.ndarray) -> np.ndarray:
        """The sum from each edge to each other."""
        running = np.concatenate([[0], np.cumsum(amounts)])[edges]
        return running - running[:, None]

    sends_s = np.array([pricing.cluster.collective_time("send", 0, size) for size in (*stream_bytes, 0)])[edges]
    work_s = spans(times_s) + (sends_s + sends_s[:, None]) * (1 - pricing.cluster.overlap / 2)
    actions = schedule(order, stages, chunks, space.grid.microbatches)
    # A high power of the chunks' times stands for their maximum, and also balances those below it.
    best, choices, excesses = np.where(edges == 0, 0, np.inf), [], []
    for chunk in range(chunks):
        held = spans(held_bytes * chunks / stages + stream_bytes * in_flight(actions[chunk % stages]))
        excesses.append(10 * np.maximum(held / budget - 0.9, 0))
        costs = (work_s * chunks / (times_s.sum() or 1) + excesses[-1]).clip(0, 1e12) ** 16
        totals = best[:, None] + np.where(edges > edges[:, None], costs, np.inf)
        best = totals.min(0)
        choices.append(totals.argmin(0))
    starts = [len(edges) - 1]
    for choice in reversed(choices):
        starts.append(choice[starts[-1]])

    def played(ends: Sequence[int]) -> float:
        spans_s, weight = [work_s[span] for span in pairwise(ends)], {"backward": 1 if order == "zero-bubble" else 2}
        times = play(actions, lambda action: spans_s[action.chunk] * weight.get(action.kind, 1))
        end_s = max(end for _, end in times.values())
        return end_s * (1 + max(excess[span] for excess, span in zip(excesses, pairwise(ends), strict=True)))

    trials = PLAYED_ACTIONS // sum(map(len, actions)) if space.grid.is_fine and chunks > stages else 0
    return tuple(int(edges[start]) for start in _nudged(starts[::-1], played, trials)[:-1])


def _nudged(ends: list[int], cost: Callable[[Sequence[int]], float], trials: int) -> list[int]:
    """Even chunks can still add up to uneven stages. So move one or two cuts by a block, for as long as that helps."""
    steps = list(product(range(1, len(ends) - 1), (-1, 1)))
    moves = [*combinations(steps, 1), *combinations(steps, 2)]
    least, idle = cost(ends) if trials else 0, 0
    for move in islice(cycle(moves), trials):
        moved, idle = list(ends), idle + 1
        for cut, step in move:
            moved[cut] += step
        if all(start < end for start, end in pairwise(moved)) and (own := cost(moved)) < least * (1 - 1e-3):
            ends, least, idle = moved, own, 0
        if idle == len(moves):
            break
    return ends


def _demands(pricing: Pricing, options: Options) -> tuple[list[float], list[float], list[float]]:
    """For each block, on one rank: a micro-batch's seconds, the state's bytes, and the bytes that enter it."""
    space = pricing.space
    ranks, fastest = math.prod(space.grid.ranks), dict[Member, float]()
    times_s, held_bytes = list[float](), list[float]()
    for block in space.blocks:
        members = [space.groups.member[op] for op in (*block.forward, *block.backward)]
        for member in (member for member in members if member not in fastest):
            fastest[member] = min(sum(pricing.option(member.op.operator, o)[:2]) for o in member.options)
        times_s.append(sum(fastest[member] for member in members))
        stored = {w: stored_bytes(w) / ranks for w in weights_of(block)}
        states = (state_bytes(n, w.stored.dtype, w in space.nodes.gradients, options) for w, n in stored.items())
        held_bytes.append(sum(state.master + state.gradient + state.optimizer for state in states))
    return times_s, held_bytes, [size / ranks / space.grid.microbatches for size in _entering_bytes(space)]


def _entering_bytes(space: Space) -> list[int]:
    changes = [0] * (len(space.blocks) + 1)
    for op in (op for block in space.blocks for op in block.forward):
        for value in (value for value in op.values() if not space.loop.is_local(value)):
            last = max((read.reader.block for read in value.reads if read.reader), default=op.block)
            size = value.meta.nbytes(space.hints)
            changes[op.block + 1] += size
            changes[max(last, op.block) + 1] -= size
    return list(accumulate(changes[:-1]))
