"""``Host``: the links from this rank's host memory to that of other ranks of a mesh."""

from __future__ import annotations

import itertools
import logging
import mmap
import os
import secrets
import socket
import struct
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from io import FileIO
from typing import Any, NamedTuple

import torch.distributed as dist

from autopar.base.allocation import shared_cores
from autopar.base.compat.distributed import default_timeout_s
from autopar.base.errors import AutoparError, RankMismatchError
from autopar.job import rendezvous
from autopar.job.comm.transports.control import ControlPlane
from autopar.job.comm.transports.links import GlooLink, LostRankError, PeerLink, SharedLink, close_gloo
from autopar.job.comm.transports.mail import GlooMail, Mail, SharedMail
from autopar.job.comm.transports.watch import Watchdog
from autopar.job.rendezvous import gloo_connecting, host_identity, rendezvous_of

_BUFFER_BYTES = 2 << 20
"""What a rank sends in one round, to all of its peers together."""
_MIN_CHUNK_BYTES = 256 << 10
_MAX_SHARERS = 64
"""Each pair that shares memory takes six descriptors, so a larger host counts as several."""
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

    Making one is a collective call. In a small job on CPUs gloo connects all pairs now, while the death of a rank
    cannot yet leave another waiting for that. Otherwise it connects two ranks at their first message.
    """

    def __init__(self, ranks: tuple[int, ...], share_memory: bool, has_only_notes: bool) -> None:
        self.ranks, self.index = ranks, ranks.index(dist.get_rank())
        self.timeout_s = default_timeout_s()
        self.chunk_bytes = max(_BUFFER_BYTES // max(len(ranks) - 1, 1) >> 16 << 16, _MIN_CHUNK_BYTES)
        self.waited_s = 0.0
        """All that this rank has spent on these links."""
        self._links: dict[int, PeerLink] = {}
        self._mail: dict[int, Mail] = {}
        self._gloo: dict[int, GlooLink] = {}
        self._is_lazy = has_only_notes or len(ranks) > rendezvous.MAX_JOINED_RANKS
        # A group made from the store involves only its members, keeps their order, and carries no user's messages.
        store = rendezvous_of(ranks).store
        self.watch = Watchdog(store, ranks, self._close)
        if len(ranks) > 1:
            with gloo_connecting(self._is_lazy):
                self._group = dist.ProcessGroupGloo(store, self.index, len(ranks), timedelta(seconds=self.timeout_s))
        self._leaders: Sequence[int] = range(len(ranks))
        self._control = ControlPlane(self.link, self.index, self._leaders)
        identities, may_share = zip(*self.gather((host_identity(), share_memory)), strict=True)
        numbers = {identity: number for number, identity in enumerate(dict.fromkeys(identities))}
        self.hosts = tuple(numbers[identity] for identity in identities)
        """For each rank, the number of its host."""
        self.shares_memory = len(numbers) < len(ranks) and all(may_share) and self._connect_shared()

    def link(self, peer: int) -> PeerLink:
        if peer not in self._links:
            self._links[peer] = self._gloo[peer] = GlooLink(self._group, peer, self.ranks[peer], not self._is_lazy)
        return self._links[peer]

    def mail(self, peer: int) -> Mail:
        if peer not in self._mail:
            self.link(peer)
            self._mail[peer] = GlooMail(self._gloo[peer], self.timeout_s)
        return self._mail[peer]

    def connect(self, peers: Iterable[int]) -> None:
        """Before mail, whose sender must not wait for a connection. Each of the peers names this rank."""
        with self.in_step():
            for link in map(self.link, sorted(peers)):
                if isinstance(link, GlooLink) and not link.is_connected:
                    link.post_note(b"")
                    link.collect_note(self.timeout_s)
                    link.flush(self.timeout_s)

    def joins(self, members: Sequence[int]) -> bool:
        """Whether all pairs of these ranks may have a link."""
        return len(members) <= rendezvous.MAX_JOINED_RANKS or len({self._leaders[rank] for rank in members}) == 1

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
        ends: list[Any] = [*self._gloo.values(), *self._links.values(), *self._mail.values()]
        for end in ends:
            end.close()
        # Ending one communicator waits for the device, where another's kernel may run until it is ended too.
        calls = [
            group.abort if backend == "nccl" else partial(close_gloo, group, (group.rank() + 1) % group.size())
            for group, backend in list(self.watch.groups.values())
            if backend == "nccl" or group.size() > rendezvous.MAX_JOINED_RANKS
        ]
        aborts = [threading.Thread(target=call, daemon=True) for call in calls]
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

    def _connect_shared(self) -> bool:
        """Each rank calls the earlier ranks of its host and hands them memory that has no name in any file system."""
        arrivals: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
        firsts: dict[tuple[int, int], int] = {}
        places = [(host, next(arrivals[host]) // _MAX_SHARERS) for host in self.hosts]
        leaders = [firsts.setdefault(place, rank) for rank, place in enumerate(places)]
        local = [peer for peer, leader in enumerate(leaders) if leader == leaders[self.index]]
        address, password = self.broadcast((secrets.randbits(63), secrets.randbits(63)))
        ends: dict[int, _SharedHandles] = {}
        listener = None
        with ExitStack() as stack:
            with suppress(OSError):
                listener = stack.enter_context(_listen(address + self.index, len(local)))
            self.extremes(())
            with suppress(OSError):
                if listener:
                    for peer in local[: local.index(self.index)]:
                        ends[peer] = self._call(address + peer, _HELLO.pack(self.index, password))
            self.extremes(())
            with suppress(OSError):
                while listener:  # All calls have been made, so this ends with BlockingIOError after the last.
                    ends.update(self._answer(listener, password))
        if not all(self.gather(len(ends) == len(local) - 1)):
            if self.index == 0:
                logging.getLogger("autopar").info("Ranks cannot share memory here, so they communicate through gloo.")
            for end in ends.values():
                end.connection.close()
            return False
        spin_s = _SPIN_S if self.hosts.count(self.hosts[self.index]) <= shared_cores() else 0.0
        for peer, (connection, memory, files) in sorted(ends.items()):
            self._links[peer] = SharedLink(connection, memory, int(peer < self.index), self.ranks[peer], spin_s)
            self._mail[peer] = SharedMail(files, self.ranks[peer], spin_s, self.timeout_s)
        self._leaders, self._control = leaders, ControlPlane(self.link, self.index, leaders)
        self.extremes(())  # The leaders connect.
        return True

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
