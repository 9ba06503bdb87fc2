"""Two-way links between two ranks' host memory.

A link works in rounds. In each, both ends ``post`` what they send, which does not wait, and then ``collect`` what
the other end sent.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import socket
import struct
import time
import weakref
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from autopar.base.errors import AutoparError, RankMismatchError
from autopar.job.comm.pieces import copy_each, is_dense, slots

_HEADER = struct.Struct("q")
_FRAME_BYTES = 256
"""Over gloo a note's length and its start travel in a message of this size, and the rest, if any, in another."""
_NEVER_SENT, _NOTE_TAG = 2, 3
"""Gloo's tags. Rounds use 0, and mail 1."""
open_ends: weakref.WeakSet[Any] = weakref.WeakSet()
"""Sockets and pipes that a forked child closes."""


class PeerLink(Protocol):
    def post(self, blocks: Sequence[Tensor], expected: Sequence[Tensor], wire: torch.dtype) -> None:
        """Send ``blocks``. The other end sends tensors shaped like ``expected``."""

    def collect(self, timeout_s: float) -> list[Tensor]:
        """What the other end posted, valid until the next ``post``."""

    def post_note(self, note: bytes) -> None:
        """Send bytes, between rounds."""

    def expect_note(self) -> None:
        """Say that ``collect_note`` will follow."""

    def collect_note(self, timeout_s: float) -> bytes: ...

    def flush(self, timeout_s: float) -> None:
        """Wait until the notes posted have left."""

    def close(self) -> None:
        """Make the waits of both ends fail. Any thread may call it."""


class LostRankError(AutoparError):
    """A link broke. That may be the first fault, or follow from another rank's."""


def lost(rank: int) -> AutoparError:
    return LostRankError(
        f"Lost the connection to rank {rank}: it failed, was killed or left the job early. "
        "Its own output has the cause; without any, it probably ran out of memory."
    )


def silent(rank: int, timeout_s: float) -> AutoparError:
    return AutoparError(
        f"Rank {rank} did not answer in {timeout_s:.0f} s. Every rank must make the same calls to the model, "
        "in the same order. If it is only slow, raise the timeout of init_process_group."
    )


def out_of_step(who: str) -> AutoparError:
    return RankMismatchError(
        f"{who} is in another collective than this rank, or has tensors of other sizes. "
        "Every rank must make the same calls to the model and to autopar, in the same order."
    )


def await_event(poll: select.poll, rank: int, spin_s: float, timeout_s: float) -> None:
    # Waking from sleep costs more than most waits last, so a rank with a core of its own stays awake at first.
    sleep_at = time.perf_counter() + spin_s
    while not poll.poll(0):
        if time.perf_counter() < sleep_at:
            os.sched_yield()
        elif not poll.poll(min(timeout_s * 1000, 2**31 - 1)):
            raise silent(rank, timeout_s)


class SharedLink:
    """Shared memory with two slots each way, and a socket that announces each filled slot.

    The socket orders memory accesses on any CPU, and closes when the other end dies. A slot needs no
    acknowledgement: the other end announces round ``k`` only after it has read round ``k - 1``.
    """

    SLOTS = 4

    def __init__(self, connection: socket.socket, memory: mmap.mmap, side: int, rank: int, spin_s: float) -> None:
        self._socket, self._side, self._rank, self._spin_s = connection, side, rank, spin_s
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._memory = memory
        self._typed: dict[torch.dtype, tuple[Tensor, ...]] = {}
        self._round = 0
        self._arrivals: list[Tensor] = []
        open_ends.add(connection)

    def post(self, blocks: Sequence[Tensor], expected: Sequence[Tensor], wire: torch.dtype) -> None:
        if wire not in self._typed:
            with torch.inference_mode(False):
                self._typed[wire] = torch.frombuffer(self._memory, dtype=wire).chunk(self.SLOTS)
        self._round ^= 1
        outbox, inbox = (self._typed[wire][2 * side + self._round] for side in (self._side, 1 - self._side))
        copy_each(slots(outbox, blocks), blocks)
        self._send(_HEADER.pack(sum(block.numel() for block in blocks) * wire.itemsize))
        self._arrivals = slots(inbox, expected)

    def collect(self, timeout_s: float) -> list[Tensor]:
        if self._header(timeout_s) != sum(arrival.nbytes for arrival in self._arrivals):
            raise out_of_step(f"Rank {self._rank}")
        return self._arrivals

    def post_note(self, note: bytes) -> None:
        """It goes through the socket itself, so a long one waits for its reader."""
        self._send(_HEADER.pack(~len(note)) + note)

    def expect_note(self) -> None:
        pass

    def collect_note(self, timeout_s: float) -> bytes:
        if (size_bytes := ~self._header(timeout_s)) < 0:
            raise out_of_step(f"Rank {self._rank}")
        return self._receive(size_bytes)

    def flush(self, timeout_s: float) -> None:
        pass

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, data: bytes) -> None:
        try:
            self._socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError:
            raise lost(self._rank) from None

    def _receive(self, size_bytes: int) -> bytes:
        data = b""
        try:
            while len(data) < size_bytes and (more := self._socket.recv(size_bytes - len(data), socket.MSG_WAITALL)):
                data += more  # A signal cuts the wait short.
        except OSError:
            raise lost(self._rank) from None
        if len(data) < size_bytes:
            raise lost(self._rank)
        return data

    def _header(self, timeout_s: float) -> int:
        await_event(self._poll, self._rank, self._spin_s, timeout_s)
        return _HEADER.unpack(self._receive(_HEADER.size))[0]


class GlooLink:
    """Point-to-point messages of a gloo group, in which the other end is number ``peer``."""

    def __init__(self, group: Any, peer: int, rank: int, is_connected: bool) -> None:
        self._group, self._peer, self._rank = group, peer, rank
        self._works: list[Any] = []
        self._arrivals: list[Tensor] = []
        self._frames: deque[tuple[bytearray, Any]] = deque()
        self.is_connected = is_connected

    def post(self, blocks: Sequence[Tensor], expected: Sequence[Tensor], wire: torch.dtype) -> None:
        if expected:
            inbox = torch.empty(sum(x.numel() for x in expected), dtype=wire, device="cpu")
            self._arrivals = slots(inbox, expected)
            self._works.append(self.start("recv", inbox))
        if len(blocks) == 1 and blocks[0].is_cpu and is_dense(blocks[0], wire):
            self._works.append(self.start("send", blocks[0]))
        elif blocks:
            outbox = torch.empty(sum(x.numel() for x in blocks), dtype=wire, device="cpu")
            copy_each(slots(outbox, blocks), blocks)
            self._works.append(self.start("send", outbox))

    def collect(self, timeout_s: float) -> list[Tensor]:
        arrivals, self._arrivals = self._arrivals, []
        self.flush(timeout_s)
        return arrivals

    def post_note(self, note: bytes) -> None:
        data = (_HEADER.pack(len(note)) + note).ljust(_FRAME_BYTES)
        for part in filter(None, (data[:_FRAME_BYTES], data[_FRAME_BYTES:])):
            self._works.append(self.start("send", _tensor(bytearray(part)), _NOTE_TAG))

    def expect_note(self) -> None:
        """Gloo sends only once it has heard of the receive. Connecting would wait for the other end."""
        if self.is_connected:
            self._frames.append(self._start_receive(_FRAME_BYTES))

    def collect_note(self, timeout_s: float) -> bytes:
        data, work = self._frames.popleft() if self._frames else self._start_receive(_FRAME_BYTES)
        self.finish([work], timeout_s)
        end = _HEADER.size + _HEADER.unpack_from(data)[0]
        if end > _FRAME_BYTES:
            rest, work = self._start_receive(end - _FRAME_BYTES)
            self.finish([work], timeout_s)
            data = data + rest
        return bytes(data[_HEADER.size : end])

    def flush(self, timeout_s: float) -> None:
        works, self._works = self._works, []
        self.finish(works, timeout_s)

    def close(self) -> None:
        if self.is_connected:
            close_gloo(self._group, self._peer)

    def _start_receive(self, size_bytes: int) -> tuple[bytearray, Any]:
        data = bytearray(size_bytes)
        return data, self.start("recv", _tensor(data), _NOTE_TAG)

    def start(self, operation: Literal["send", "recv"], buffer: Tensor, tag: int = 0) -> Any:
        try:
            work, self.is_connected = getattr(self._group, operation)([buffer], self._peer, tag), True
        except RuntimeError as error:
            raise lost(self._rank) from error
        return work

    def finish(self, works: Sequence[Any], timeout_s: float) -> None:
        started = time.monotonic()
        try:
            for work in works:
                work.wait(timedelta(seconds=timeout_s))
        except RuntimeError as error:
            is_late = time.monotonic() - started >= timeout_s
            raise (silent(self._rank, timeout_s) if is_late else lost(self._rank)) from error


def close_gloo(group: Any, peer: int) -> None:
    """Gloo has no call for this, but a wait that times out closes all connections of its group."""
    with contextlib.suppress(RuntimeError):
        group.recv([_tensor(bytearray(1))], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))


def _tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _close_in_child() -> None:
    """A forked data loader that kept its parent's sockets open would hide the parent's death."""
    for connection in list(open_ends):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)
