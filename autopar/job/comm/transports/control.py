"""``ControlPlane``: the ranks' bookkeeping, in a number of messages that grows with the logarithm of theirs.

Ranks that share memory hand their notes to the first of them, their leader. In round ``k`` each leader sends all that
it knows to the one ``2**k`` places on. Then it tells its followers. A note may arrive by two ways, so merging it twice
must do no harm. Gloo's own reductions and gathers go round a ring, a message for each rank.
"""

from __future__ import annotations

import pickle
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from autopar.job.comm.transports.links import PeerLink, out_of_step

_OUT_OF_STEP = b"!"
"""Otherwise a note starts with a letter for its kind."""


class ControlPlane:
    """``leaders`` has the leader of each rank. All ranks make the same calls."""

    def __init__(self, link: Callable[[int], PeerLink], index: int, leaders: Sequence[int]) -> None:
        self._link, self._index, self._count, self._leader = link, index, len(leaders), leaders[index]
        self._followers = [rank for rank, leader in enumerate(leaders) if leader == index != rank]
        ring = sorted(set(leaders))
        place, steps = ring.index(self._leader), [1 << k for k in range((len(ring) - 1).bit_length())]
        self._rounds = [(ring[(place + step) % len(ring)], ring[place - step]) for step in steps]

    def extremes(self, values: Sequence[int], timeout_s: float) -> tuple[list[int], list[int]]:
        """The least and the greatest of each 64-bit integer."""
        both = array("q", [*values, *[~value for value in values]])
        both = array("q", self._spread(b"e", both.tobytes(), _greatest, timeout_s))
        return [~value for value in both[len(values) :]], both[: len(values)].tolist()

    def gather(self, value: Any, timeout_s: float) -> list[Any]:
        """Every rank's value. Equal ones travel once, with a bit for each rank that has it, and are one object."""
        note = self._spread(b"g", pickle.dumps({pickle.dumps(value): 1 << self._index}), _union, timeout_s)
        values: list[Any] = [None] * self._count
        for data, ranks in pickle.loads(note).items():
            theirs = pickle.loads(data)
            while ranks:
                rank = ranks.bit_length() - 1
                values[rank], ranks = theirs, ranks ^ 1 << rank
        values[self._index] = value
        return values

    def broadcast(self, value: Any, timeout_s: float) -> Any:
        """The first rank's value."""
        note = self._spread(b"b", b"" if self._index else pickle.dumps(value), max, timeout_s)
        return pickle.loads(note) if self._index else value

    def _spread(self, kind: bytes, own: bytes, merge: Callable[[list[bytes]], bytes], timeout_s: float) -> bytes:
        def merged(notes: list[bytes]) -> bytes:
            if notes.count(notes[0]) == len(notes):
                return notes[0]
            is_alike = all(note.startswith(kind) for note in notes)
            return kind + merge([note[1:] for note in notes]) if is_alike else _OUT_OF_STEP

        link, note = self._link, kind + own
        if self._leader != self._index:
            link(self._leader).post_note(note)
            note = link(self._leader).collect_note(timeout_s)
        else:
            for _, source in self._rounds:
                link(source).expect_note()
            note = merged([note, *[link(rank).collect_note(timeout_s) for rank in self._followers]])
            for target, source in self._rounds:
                link(target).post_note(note)
                note = merged([note, link(source).collect_note(timeout_s)])
            for rank in self._followers:
                link(rank).post_note(note)
            for target, _ in self._rounds:
                link(target).flush(timeout_s)
        if note == _OUT_OF_STEP:
            raise out_of_step("Some rank")
        return note[1:]


def _greatest(notes: list[bytes]) -> bytes:
    return array("q", map(max, *[array("q", note) for note in notes])).tobytes()


def _union(notes: list[bytes]) -> bytes:
    ranks_of: dict[bytes, int] = {}
    for note in notes:
        for data, ranks in pickle.loads(note).items():
            ranks_of[data] = ranks_of.get(data, 0) | ranks
    return pickle.dumps(ranks_of)
