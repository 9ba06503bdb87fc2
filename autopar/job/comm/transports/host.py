"""``Host``: a link from this rank's host memory to that of every other rank of a mesh."""

from __future__ import annotations

import logging
import mmap
import os
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from io import FileIO
from typing import Any, NamedTuple

import torch.distributed as dist

from autopar.base.allocation import shared_cores
from autopar.base.compat.distributed import default_timeout_s
from autopar.base.errors import AutoparError, RankMismatchError
from autopar.job.comm.transports.links import GlooLink, LostRankError, PeerLink, SharedLink
from autopar.job.comm.transports.mail import GlooMail, Mail, SharedMail
from autopar.job.comm.transports.notes import ControlPlane
from autopar.job.comm.transports.watch import Watchdog
from autopar.job.rendezvous import gloo_connecting, host_identity, meet

_BUFFER_BYTES = 2 << 20
"""What a rank sends in one round, to all of its peers together."""
_MIN_CHUNK_BYTES = 256 << 10
_LONG_WAIT_S = 24 * 3600.0
"""For results that one rank works on alone, such as a plan. A rank that dies still ends the wait at once."""
_ABORT_S = 5.0
_SPIN_S = 500e-6
_HELLO = struct.Struct("qq")


class _SharedHandles(NamedTuple):
    """What a rank shares with another of its host."""

    connection: socket.socket
    memory: mmap.mmap
    mail_files: list[FileIO]


class Host:
    """Links among the global ``ranks``, numbered in that order: shared memory within a host, gloo otherwise.

    Making one is a collective call. If ``is_lazy``, gloo connects two ranks at their first message, which few pairs
    of a GPU job ever have. Otherwise it does now, while the death of a rank cannot yet leave another waiting for that.
    """

    def __init__(self, ranks: tuple[int, ...], share_memory: bool, is_lazy: bool) -> None:
        self.ranks, self.index = ranks, ranks.index(dist.get_rank())
        self.timeout_s = default_timeout_s()
        self.chunk_bytes = max(_BUFFER_BYTES // max(len(ranks) - 1, 1) >> 16 << 16, _MIN_CHUNK_BYTES)
        self.waited_s = 0.0
        """All that this rank has spent on these links."""
        self.mail: dict[int, Mail] = {}
        self._gloo: dict[int, GlooLink] = {}
        self._shared: dict[int, SharedLink] = {}
        # A group made from the store involves only its members, keeps their order, and carries no user's messages.
        store = meet(ranks).store
        self.watch = Watchdog(store, ranks, self._close)
        if len(ranks) > 1:
            self._connect_gloo(store, is_lazy)
        self.links: dict[int, PeerLink] = dict(self._gloo)
        self._control = ControlPlane(self.links, self.index, range(len(ranks)))
        records = self.gather([host_identity(), secrets.randbits(63), secrets.randbits(63), share_memory])
        numbers = {identity: number for number, identity in enumerate(dict.fromkeys(row[0] for row in records))}
        self.hosts = tuple(numbers[row[0]] for row in records)
        """For each rank, the number of its host."""
        if len(numbers) < len(ranks) and all(row[3] for row in records):
            self._connect_shared([row[1] for row in records], [row[2] for row in records])

    @property
    def shares_memory(self) -> bool:
        return bool(self._shared)

    @contextmanager
    def in_step(self, is_patient: bool = False) -> Iterator[None]:
        """Guards a wait. One that stops halfway closes all links, so that the other ranks stop waiting too.

        A patient wait is for work that one rank does alone, and is never reported as slow.
        """
        watch = self.watch
        if watch.failure:
            raise AutoparError(f"The ranks are out of step since an earlier error. Restart the job. {watch.failure}")
        watch.waiting = ((began := time.monotonic()), is_patient)
        try:
            yield
        except LostRankError as error:
            raise watch.give_up(error) from None
        except BaseException as error:
            self.abandon(error)
            raise
        finally:
            watch.waiting = None
            self.waited_s += time.monotonic() - began

    def abandon(self, error: BaseException) -> None:
        rank, kind = self.ranks[self.index], RankMismatchError if isinstance(error, RankMismatchError) else AutoparError
        self.watch.give_up(kind(f"Rank {rank} failed in the middle of a step: {type(error).__name__}: {error}"))

    def _close(self) -> None:
        ends: list[Any] = [*self._gloo.values(), *self._shared.values(), *self.mail.values()]
        for end in ends:
            end.close()
        # Ending one communicator waits for the device, where another's kernel may run until it is ended too.
        on_gpus = [group for group, backend in list(self.watch.groups.values()) if backend == "nccl"]
        aborts = [threading.Thread(target=group.abort, daemon=True) for group in on_gpus]
        for abort in aborts:
            abort.start()
        for abort in aborts:
            abort.join(_ABORT_S)

    def extremes(self, values: Sequence[int]) -> tuple[list[int], list[int]]:
        with self.in_step():
            return self._control.extremes(values, self.timeout_s)

    def gather(self, value: Any) -> list[Any]:
        with self.in_step():
            return self._control.gather(value, self.timeout_s)

    def broadcast(self, value: Any) -> Any:
        with self.in_step(is_patient=True):
            return self._control.broadcast(value, max(self.timeout_s, _LONG_WAIT_S))

    def _connect_gloo(self, store: dist.Store, is_lazy: bool) -> None:
        with gloo_connecting(is_lazy):
            group = dist.ProcessGroupGloo(store, self.index, len(self.ranks), timedelta(seconds=self.timeout_s))
        for peer, rank in enumerate(self.ranks):
            if peer != self.index:
                self._gloo[peer] = GlooLink(group, peer, rank, is_connected=not is_lazy)
                self.mail[peer] = GlooMail(self._gloo[peer], self.timeout_s)

    def _connect_shared(self, addresses: list[int], passwords: list[int]) -> None:
        """Each rank calls the earlier ranks of its host and hands them memory that has no name in any file system."""
        local = [peer for peer, host in enumerate(self.hosts) if host == self.hosts[self.index]]
        ends: dict[int, _SharedHandles] = {}
        listener = None
        with ExitStack() as stack:
            with suppress(OSError):
                listener = stack.enter_context(_listen(addresses[self.index], len(local)))
            self.extremes(())
            with suppress(OSError):
                for peer in local[: local.index(self.index)] if listener else ():
                    ends[peer] = self._call(addresses[peer], _HELLO.pack(self.index, passwords[peer]))
            self.extremes(())
            with suppress(OSError):
                while listener:  # All calls have been made, so this ends with BlockingIOError after the last.
                    ends.update(self._answer(listener, passwords[self.index]))
        if not all(self.gather(len(ends) == len(local) - 1)):
            if self.index == 0:
                logging.getLogger("autopar").info("Ranks cannot share memory here, so they communicate through gloo.")
            for end in ends.values():
                end.connection.close()
            return
        spin_s = _SPIN_S if len(local) <= shared_cores() else 0.0
        for peer, (connection, memory, files) in sorted(ends.items()):
            self._shared[peer] = SharedLink(connection, memory, int(peer < self.index), self.ranks[peer], spin_s)
            self.mail[peer] = SharedMail(files, self.ranks[peer], spin_s, self.timeout_s)
        self.links.update(self._shared)
        firsts = {host: peer for peer, host in reversed(list(enumerate(self.hosts)))}
        self._control = ControlPlane(self.links, self.index, [firsts[host] for host in self.hosts])
        self.extremes(())  # The leaders connect.

    def _call(self, address: int, hello: bytes) -> _SharedHandles:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(5)
        connection.connect(_socket_name(address))
        connection.setblocking(True)
        ours, theirs = SharedMail.files()
        with open(os.memfd_create("autopar"), "r+b") as file, theirs[0], theirs[1]:
            file.truncate(SharedLink.SLOTS * self.chunk_bytes)
            socket.send_fds(connection, [hello], [each.fileno() for each in (file, *theirs)])
            return _SharedHandles(connection, mmap.mmap(file.fileno(), 0), ours)

    def _answer(self, listener: socket.socket, password: int) -> dict[int, _SharedHandles]:
        connection = listener.accept()[0]
        connection.setblocking(False)
        hello, descriptors, _, _ = socket.recv_fds(connection, _HELLO.size, 5)
        files = [FileIO(descriptor, "r+") for descriptor in descriptors]
        if len(files) != 5 or len(hello) != _HELLO.size or _HELLO.unpack(hello)[1] != password:
            connection.close()
            return {}
        connection.setblocking(True)
        with files[0]:
            return {_HELLO.unpack(hello)[0]: _SharedHandles(connection, mmap.mmap(files[0].fileno(), 0), files[1:])}


def _socket_name(address: int) -> str:
    return f"\0autopar-{address:x}"


def _listen(address: int, callers: int) -> socket.socket:
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        raise OSError("Nameless sockets and memory need Linux.")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(_socket_name(address))
    listener.listen(callers)
    listener.setblocking(False)
    return listener
