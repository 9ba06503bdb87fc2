"""Messages between two ranks' host memory. Sending copies the message and never waits for the receiver.

Within a host they go through shared memory: over gloo, a pipeline of small blocks took 1.4 times the CPU.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import struct
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from autopar.base.errors import AutoparError, RankMismatchError
from autopar.job.comm.transports.links import GlooLink, await_event, lost, open_ends

MessageShapes: TypeAlias = Sequence[tuple[Sequence[int], torch.dtype]]
"""The shape and dtype of each tensor in a message."""

_ALIGNMENT = 64
_NOTE = struct.Struct("qq")
"""The offset and size of a new message, or one of the two offsets below."""
_READ, _CLOSED = -1, -2
_TAG = 1


class Mail(Protocol):
    """Both directions between this rank and one other. Each keeps its order."""

    def send(self, tensors: Sequence[Tensor]) -> None: ...

    def receive(self, shapes: MessageShapes) -> Callable[[], list[Tensor]]:
        """Claim the next message. Calling the result waits for it."""

    def close(self) -> None: ...


def packed_bytes(shapes: MessageShapes) -> int:
    return max(sum(_padded(torch.Size(shape).numel() * dtype.itemsize) for shape, dtype in shapes), _ALIGNMENT)


def unpacked(buffer: Tensor, shapes: MessageShapes) -> list[Tensor]:
    """A view of the bytes for each tensor of a message."""
    views, offset = [], 0
    for shape, dtype in shapes:
        size_bytes = torch.Size(shape).numel() * dtype.itemsize
        views.append(buffer[offset : offset + size_bytes].view(dtype).view(tuple(shape)))
        offset += _padded(size_bytes)
    return views


def shapes_of(tensors: Sequence[Tensor]) -> MessageShapes:
    return [(x.shape, x.dtype) for x in tensors]


def _pack(buffer: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    for view, x in zip(unpacked(buffer, shapes_of(tensors)), tensors, strict=True):
        view.copy_(x)
    return buffer


def _padded(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT) * _ALIGNMENT


class _Mailbox:
    """Shared memory that grows to hold the messages under way in one direction."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")

    def at(self, offset: int, size_bytes: int) -> Tensor:
        if offset + size_bytes > len(self._bytes):
            if offset + size_bytes > os.fstat(self._file.fileno()).st_size:
                self._file.truncate(2 * (offset + size_bytes))
            with torch.inference_mode(False):
                self._bytes = torch.frombuffer(mmap.mmap(self._file.fileno(), 0), dtype=torch.uint8)
        return self._bytes[offset : offset + size_bytes]


class SharedMail:
    """A box each way, and a pipe each way for notes that a message was written or read."""

    def __init__(self, files: Sequence[FileIO], rank: int, spin_s: float, timeout_s: float) -> None:
        self._incoming, self._outgoing, inbox, outbox = files
        self._inbox, self._outbox = _Mailbox(inbox), _Mailbox(outbox)
        self._rank, self._spin_s, self._timeout_s = rank, spin_s, timeout_s
        self._poll = select.poll()
        self._poll.register(self._incoming, select.POLLIN)
        self._unread: deque[tuple[int, int]] = deque()
        """The places of this rank's messages that the other has yet to read."""
        self._arrived: deque[tuple[int, int]] = deque()
        self._claims: deque[tuple[MessageShapes, list[list[Tensor]]]] = deque()
        self._is_closed = False
        open_ends.update(files[:2])

    @staticmethod
    def files() -> tuple[list[FileIO], list[FileIO]]:
        """The files of the two ends. They share the last two."""
        (our_in, their_out), (their_in, our_out) = (os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC) for _ in range(2))
        boxes = [FileIO(os.memfd_create("autopar-mail"), "r+") for _ in range(2)]
        ours, theirs = ([FileIO(end, "r+") for end in ends] for ends in ((our_in, our_out), (their_in, their_out)))
        return [*ours, *boxes], [*theirs, *reversed(boxes)]

    def send(self, tensors: Sequence[Tensor]) -> None:
        self._read_notes()
        offset, size_bytes = 0, packed_bytes(shapes_of(tensors))
        for start, length in sorted(self._unread):
            if start - offset >= size_bytes:
                break
            offset = start + length
        _pack(self._outbox.at(offset, size_bytes), tensors)
        self._unread.append((offset, size_bytes))
        try:
            os.write(self._outgoing.fileno(), _NOTE.pack(offset, size_bytes))
        except BlockingIOError:
            raise AutoparError(
                f"Rank {self._rank} has not received the last {len(self._unread)} messages. Use fewer micro-batches."
            ) from None
        except OSError:
            raise lost(self._rank) from None

    def receive(self, shapes: MessageShapes) -> Callable[[], list[Tensor]]:
        delivered: list[list[Tensor]] = []
        self._claims.append((shapes, delivered))

        def wait() -> list[Tensor]:
            while not delivered:
                self._deliver()
            return delivered.pop()

        return wait

    def close(self) -> None:
        self._note(_CLOSED)

    def _deliver(self) -> None:
        while not self._arrived:
            if self._is_closed:
                self.close()
                raise lost(self._rank)
            await_event(self._poll, self._rank, self._spin_s, self._timeout_s)
            self._read_notes()
        (offset, size_bytes), (shapes, delivered) = self._arrived.popleft(), self._claims.popleft()
        if size_bytes != packed_bytes(shapes):
            raise RankMismatchError(f"Rank {self._rank} sent {size_bytes} bytes where this rank expects {shapes}.")
        delivered.append([view.clone() for view in unpacked(self._inbox.at(offset, size_bytes), shapes)])
        self._note(_READ)

    def _note(self, offset: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._outgoing.fileno(), _NOTE.pack(offset, 0))

    def _read_notes(self) -> None:
        notes = self._incoming.read(_NOTE.size << 12)
        self._is_closed |= notes == b""
        for offset, size_bytes in _NOTE.iter_unpack(notes or b""):
            if offset == _READ:
                self._unread.popleft()
            elif offset == _CLOSED:
                self._is_closed = True
            else:
                self._arrived.append((offset, size_bytes))


class GlooMail:
    """Messages beside the rounds of a link. A thread holds each until it is received."""

    def __init__(self, link: GlooLink, timeout_s: float) -> None:
        self._link, self._timeout_s = link, timeout_s
        self._holder = ThreadPoolExecutor(1, "autopar-mail")

    def send(self, tensors: Sequence[Tensor]) -> None:
        work = self._link.start("send", _pack(_buffer(shapes_of(tensors)), tensors), _TAG)
        self._holder.submit(self._link.finish, [work], self._timeout_s)

    def receive(self, shapes: MessageShapes) -> Callable[[], list[Tensor]]:
        buffer = _buffer(shapes)
        work = self._link.start("recv", buffer, _TAG)

        def wait() -> list[Tensor]:
            self._link.finish([work], self._timeout_s)
            views = unpacked(buffer, shapes)
            return views if len(views) == 1 else [view.clone() for view in views]

        return wait

    def close(self) -> None:
        """The link closes the group."""


def _buffer(shapes: MessageShapes) -> Tensor:
    return torch.empty(packed_bytes(shapes), dtype=torch.uint8, device="cpu")
