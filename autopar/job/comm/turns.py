"""Taking turns, where ranks with their own rows go different ways while the parameters stay sharded.

One rank skips a layer, calls another head, or has a batch more to evaluate. It needs the others' shards, and they are
waiting at another meeting. So wherever ranks find themselves at different meetings, each says what would let it go on.
All of them serve the rank that is furthest behind, and the others meet again. Only if none has such a need is the
difference an error.
"""

from __future__ import annotations

import enum
import itertools
import weakref
from typing import NamedTuple, Protocol

from autopar.base.compat import autograd
from autopar.job.comm.communicator import Comm


class TurnKind(enum.IntEnum):
    """What would let a rank go on, in the order of serving."""

    WEIGHT = 0
    """A parameter gathered, or its gradient reduced."""
    CHILD = 1
    """Leave to run a child alone, inside Python that all ranks run."""
    BUFFERS = 2
    """The first rank's buffers on all ranks."""
    EVALUATION = 3
    """Leave to run an outermost call alone, without gradients."""
    CALL = 4
    """The same, with gradients."""
    BACKWARD = 5
    """The others' part in the backward of a call that all made."""
    NOTHING = 6


class TurnRequest(NamedTuple):
    need: int
    place: int = 0
    """Orders equal needs."""
    server: int = 0
    detail: int = 0


_NO_NEED = TurnRequest(TurnKind.NOTHING)


class Server(Protocol):
    """What acts for the ranks whose turn it is not."""

    def can_serve(self) -> bool: ...

    def serve(self, turn: TurnRequest) -> None: ...


class Arbiter:
    """Gives out the turns of one set of ranks. Its fields are equal on all of them."""

    def __init__(self) -> None:
        self.steps = 0
        """How many optimizer steps have changed the shards."""
        self.has_split = False
        """Whether some ranks have ever made a call with gradients that others have not."""
        self.is_mid_step = False
        """Whether a call with gradients has been made since the last backward."""
        self.rejoined = -1
        """The backward pass at whose end the ranks have last met."""
        self.servers: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    def register(self, server: Server) -> int:
        """Every rank calls this, in the same order."""
        number = next(self._numbers)
        self.servers[number] = server
        return number

    def next_turn(self, comm: Comm, own: TurnRequest | None) -> TurnRequest | None:
        """The turn that all ranks serve now, if there is one that they can."""
        rows = comm.exchange((self.steps, self.is_mid_step, autograd.in_backward(), *(own or _NO_NEED)))
        steps, mid_step, in_backward, *_ = zip(*rows, strict=True)
        is_backward = all(in_backward)
        # Backward waits for every rank's forward: one that is not there yet may still call zero_grad.
        turns = {TurnRequest(*row[3:]) if is_backward or not row[2] else _NO_NEED for row in rows}
        first = min(turns)
        # Shards that have had different numbers of steps make no weight together.
        if first.need == TurnKind.NOTHING or len(set(steps)) > 1:
            return None
        if first.need == TurnKind.BACKWARD and len(turns) == 1:
            return None
        # A step that some ranks start while others do something else is a mistake.
        if first.need == TurnKind.CALL and not (any(mid_step) or is_backward) and _NO_NEED in turns:
            return None
        if first.need >= TurnKind.EVALUATION:
            server = self.servers.get(first.server)
            if not all(comm.gather_objects(server is not None and server.can_serve())):
                return None
        self.has_split |= first.need == TurnKind.CALL
        self.is_mid_step |= first.need == TurnKind.CALL
        return first


_arbiters: weakref.WeakKeyDictionary[object, Arbiter] = weakref.WeakKeyDictionary()


def arbiter_of(comm: Comm) -> Arbiter:
    """Meshes of the same ranks share one."""
    ranks = comm.lanes.host or comm
    return _arbiters.get(ranks) or _arbiters.setdefault(ranks, Arbiter())
