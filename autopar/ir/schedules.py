"""Schedules: the order in which each stage of a pipeline takes its chunks and micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from autopar.base.errors import PlanError


class Action(NamedTuple):
    """One thing that a rank does in a call."""

    kind: str
    """``"forward"``, ``"backward"``, ``"weights"`` (their gradients, if those come later), or a part run once."""
    chunk: int = 0
    microbatch: int = 0


Schedule: TypeAlias = tuple[tuple[Action, ...], ...]
"""The actions of each stage."""


@lru_cache(maxsize=64)
def schedule(name: str, stages: int, chunks: int, microbatches: int) -> Schedule:
    """Chunk ``c`` is on stage ``c % stages``. Each chunk takes the micro-batches in order."""
    return tuple(_of_stage(name, stage, stages, chunks, microbatches) for stage in range(stages))


def _of_stage(name: str, stage: int, stages: int, chunks: int, count: int) -> tuple[Action, ...]:
    own = range(stage, chunks, stages)
    # A stage takes a round of micro-batches through each of its chunks. A round is long enough to fill the pipeline.
    rounds = 1 if name == "gpipe" else max(count // stages, 1)
    groups = [range(*ends) for ends in pairwise(count * number // rounds for number in range(rounds + 1))]
    forwards = [Action("forward", chunk, j) for group in groups for chunk in own for j in group]
    backwards = [Action("backward", chunk, j) for group in groups for chunk in reversed(own) for j in group]
    later = stages - 1 - stage
    ahead = later if len(own) == 1 else 2 * later + (len(own) - 1) * max(map(len, groups))
    ahead = len(forwards) if name == "gpipe" else ahead
    # Earlier stages hold more activations, so later ones have room to put more weight gradients off.
    weights = [action._replace(kind="weights") for action in backwards if name == "zero-bubble"]
    actions = forwards[:ahead]
    for number, backward in enumerate(backwards):
        actions += [*forwards[ahead + number : ahead + number + 1], backward]
        actions += weights[number - stage : number - stage + 1] if number >= stage else []
    return (*actions, *weights[max(len(weights) - stage, 0) :])


def play(actions: Sequence[Sequence[Action]], duration: Callable[[Action], float]) -> dict[Action, tuple[float, float]]:
    """When each action starts and ends, if messages take no time."""
    times: dict[Action, tuple[float, float]] = {}
    free = [0.0] * len(actions)
    for stage, action, before in in_order(actions):
        start = max(free[stage], times[before][1] if before else 0)
        free[stage] = start + duration(action)
        times[action] = (start, free[stage])
    return times


def in_order(actions: Sequence[Sequence[Action]]) -> Iterator[tuple[int, Action, Action | None]]:
    """Each stage's actions, each with the one whose results it needs, and never before that one."""
    last = max((action.chunk for own in actions for action in own), default=0)
    seen, done = set[Action | None]([None]), [0] * len(actions)
    while (known := sum(done)) < sum(map(len, actions)):
        for stage, own in enumerate(actions):
            while done[stage] < len(own) and (before := _before(own[done[stage]], last)) in seen:
                yield stage, own[done[stage]], before
                seen.add(own[done[stage]])
                done[stage] += 1
        if sum(done) == known:
            waiting = [own[number] for own, number in zip(actions, done, strict=True) if number < len(own)]
            raise PlanError(f"The schedule cannot run: its stages wait for each other at {waiting}.")


def _before(action: Action, last: int) -> Action | None:
    kind, chunk, microbatch = action
    if kind == "forward":
        return Action(kind, chunk - 1, microbatch) if chunk else None
    if kind == "weights":
        return Action("backward", chunk, microbatch)
    return Action(kind, chunk + 1, microbatch) if chunk < last else Action("forward", chunk, microbatch)


def in_flight(actions: Sequence[Action]) -> int:
    """The most forwards whose backwards a stage has not yet run."""
    count = most = 0
    for action in actions:
        count += {"forward": 1, "backward": -1}.get(action.kind, 0)
        most = max(most, count)
    return most
