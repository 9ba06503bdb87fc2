"""Where a pipeline's messages go between each stage's actions, so that no stage can wait for ever.

On a GPU a large send runs until its receive does, NCCL's kernels start in the order of their launches, and any other
kernel or allocation may wait for those that run. So the order must hold even if a rank does one thing at a time. All
ranks play the schedule with equal times, and both ends of a message start it at the moment at which its action ends
there, in one group with their other messages of that moment. The earliest moment's groups then wait for nothing else.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import product
from typing import NamedTuple

from autopar.ir.schedules import Action, play, schedule


class Envelope(NamedTuple):
    """One micro-batch's message from one chunk to another."""

    source: int
    target: int
    microbatch: int

    @property
    def kind(self) -> str:
        return "forward" if self.source < self.target else "backward"


class Exchange(NamedTuple):
    """Start these messages, all in one group. The actions that read them wait for them."""

    sends: tuple[Envelope, ...]
    receives: tuple[Envelope, ...]


class Release(NamedTuple):
    """Wait for a send and free its tensors. Its receiver has used it by now, so this holds up nobody."""

    sent: Envelope


def with_exchanges(
    name: str, stages: int, chunks: int, microbatches: int, edges: Sequence[tuple[int, int]], stage: int,
    kinds: Collection[str],
) -> list[Action | Exchange | Release]:  # fmt: skip
    """One stage's actions of these kinds, and their messages along the ``edges`` (source, target) between chunks."""
    everyone = schedule(name, stages, chunks, microbatches)
    times = play(everyone, lambda action: 1)
    timed: list[tuple[float, int, Action | Exchange | Release]]
    timed = [(times[action][0], 2, action) for action in everyone[stage] if action.kind in kinds]
    groups: dict[float, tuple[list[Envelope], list[Envelope]]] = defaultdict(lambda: ([], []))
    for (source, target), microbatch in product(edges, range(microbatches)):
        envelope, ends = Envelope(source, target, microbatch), (source % stages, target % stages)
        if envelope.kind in kinds and ends.count(stage) == 1:
            groups[times[Action(envelope.kind, source, microbatch)][1]][ends.index(stage)].append(envelope)
            if stage == ends[0]:
                timed.append((times[Action(envelope.kind, target, microbatch)][1], 1, Release(envelope)))
    timed += [(time, 0, Exchange(tuple(sends), tuple(receives))) for time, (sends, receives) in groups.items()]
    return [entry for *_, entry in sorted(timed, key=lambda each: each[:2])]
