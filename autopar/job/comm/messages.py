"""``Messages``: tensors from one rank to another along a mesh axis.

Under NCCL a large send lasts until it is received, and holds up the launches behind it. So all that a rank sends and
receives at one moment is one group on the axis's communicator, and its buffers are made first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.job.comm.lanes import Lanes
from autopar.job.comm.pieces import fresh_copy, is_dense
from autopar.job.comm.transports.groups import as_bytes
from autopar.job.comm.transports.mail import MessageShapes

Wait = Callable[[], list[Tensor]]
"""Waits for a message and returns the tensors received, if any. Call it once."""

_GREETING_BYTES = (1, 16 << 20)
"""NCCL connects more of its channels for a large message than for a small one."""


class Messages:
    """Peers are coordinates on the axis."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._connected: dict[int, set[tuple[int, int]]] = {}
        """By axis, each (sender, receiver)."""

    def connect(self, axis: int, pairs: Iterable[tuple[int, int]]) -> None:
        """The first message between two ranks holds up both hosts, and under NCCL takes memory, so it is sent here."""
        lanes, own, is_first = self._lanes, self._lanes.coordinate[axis], axis not in self._connected
        connected = self._connected.setdefault(axis, set())
        new = sorted(pair for pair in set(pairs) - connected if pair.count(own) == 1)
        connected.update(new)
        if new and lanes.host is not None and lanes.uses_links(lanes.device):
            lanes.host.connect({lanes.line(axis)[sum(pair) - own] for pair in new})
        if lanes.backend != "nccl":
            return
        if is_first:  # A communicator opens at its first use, in which all its ranks take part.
            lanes.channel("main", axis, lanes.device).broadcast(torch.zeros(1, device=lanes.device))
        if new:
            for size_bytes in _GREETING_BYTES:
                greeting = torch.empty(size_bytes, dtype=torch.uint8, device=lanes.device)
                sends = [(receiver, [greeting]) for sender, receiver in new if sender == own]
                receives = [(sender, [greeting]) for sender, receiver in new if receiver == own]
                _finish(self._launch(axis, sends, receives), [])
                torch.cuda.current_stream(lanes.device).synchronize()

    def start(
        self, axis: int, sends: Sequence[tuple[int, Sequence[Tensor]]], receives: Sequence[tuple[int, MessageShapes]]
    ) -> list[Wait]:
        lanes, host = self._lanes, self._lanes.host
        if host is not None and lanes.uses_links(lanes.device):
            line = lanes.line(axis)
            with host.in_step():
                for peer, tensors in sends:
                    host.mail(line[peer]).send(tensors)
                arrivals = [host.mail(line[peer]).receive(shapes) for peer, shapes in receives]
            return [*[list] * len(sends), *(partial(self._from_mail, arrival) for arrival in arrivals)]
        blank = torch.zeros if host is None else torch.empty
        sent = [(peer, [x if is_dense(x, x.dtype) else fresh_copy(x, x.dtype) for x in xs]) for peer, xs in sends]
        received = [
            (peer, [blank(tuple(shape), dtype=dtype, device=lanes.device) for shape, dtype in shapes])
            for peer, shapes in receives
        ]
        works = [] if host is None else self._launch(axis, sent, received)
        return [
            *(partial(_finish, works, [], tensors) for _, tensors in sent),
            *(partial(_finish, works, tensors) for _, tensors in received),
        ]

    def _from_mail(self, arrival: Wait) -> list[Tensor]:
        assert self._lanes.host is not None
        with self._lanes.host.in_step():
            return [x.to(self._lanes.device) for x in arrival()]

    def _launch(self, axis: int, *ways: Sequence[tuple[int, list[Tensor]]]) -> list[Any]:
        host, line = self._lanes.host, self._lanes.line(axis)
        assert host is not None
        group = self._lanes.group("main", axis)
        operations = [
            dist.P2POp(operation, as_bytes(x), host.ranks[line[peer]], group)
            for operation, messages in zip((dist.isend, dist.irecv), ways, strict=True)
            for peer, tensors in messages
            for x in tensors
            if x.numel()
        ]
        with host.in_step():
            return dist.batch_isend_irecv(operations) if operations else []


def _finish(works: list[Any], received: list[Tensor], sent: list[Tensor] | None = None) -> list[Tensor]:
    """The tensors are held until the current stream has waited for NCCL's, so that their memory is not reused early."""
    while works:
        works.pop().wait()
    results = received.copy()
    for held in (received, sent or []):
        held.clear()
    return results
