"""How ranks meet at the job's store, before they have any other connection."""

from __future__ import annotations

import hashlib
import ipaddress
import json
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from autopar.base.compat.distributed import default_store, group_from_store, wrap_rendezvous
from autopar.base.errors import AutoparError

_POLL_S = 0.002
MAX_JOINED_RANKS = 16
"""Up to this many, all pairs of a group connect at once. In a larger one, two ranks do at their first message."""
_IS_NEW = "autopar-attempt"
"""A key in a store that no earlier attempt has used."""
_uses: Counter[tuple[int, ...]] = Counter()


@dataclass
class Rendezvous:
    """A part of the job's store that is new, and belongs to these ranks."""

    name: str
    store: Any
    count: int
    number: int

    def gather(self, key: str, value: Any) -> list[Any]:
        """Each rank's JSON value, in their order."""
        self.store.append(key, json.dumps([self.number, value]) + "\n")
        if self.store.add(f"{key}/count", 1) == self.count:
            self.store.set(f"{key}/done", "")
        self.store.wait([f"{key}/done"])
        return [value for _, value in sorted(map(json.loads, self.store.get(key).splitlines()))]


def rendezvous_of(ranks: Sequence[int], rank: int | None = None, store: dist.Store | None = None) -> Rendezvous:
    """All these ranks call it, and no other. Gloo can connect them afterwards. The defaults are the running job's."""
    members = tuple(ranks)
    _uses[members] += 1
    name = "autopar-" + hashlib.sha256(repr((members, _uses[members])).encode()).hexdigest()[:16]
    server: Any = default_store() if store is None else store
    number = members.index(dist.get_rank() if rank is None else rank)
    rendezvous = Rendezvous(name, dist.PrefixStore(name, server), len(members), number)
    layers = [server]
    while isinstance(server, dist.PrefixStore):
        layers.append(server := server.underlying_store)
    if isinstance(server, dist.TCPStore) and not any(layer.check([_IS_NEW]) for layer in layers):
        attempt = _attempt(rendezvous, rendezvous.store.timeout.total_seconds())
        rendezvous.store = dist.PrefixStore(str(attempt), rendezvous.store)
        _choose_interface(rendezvous, server.host)
    return rendezvous


def new_store(store: dist.Store, rank: int, ranks: int) -> dist.Store:
    """A part of the launcher's store for this attempt's ``init_process_group``."""
    part = rendezvous_of(range(ranks), rank, store).store
    part.set(_IS_NEW, "")
    return part


def separate_attempts() -> None:
    """Have ``init_process_group`` use a new store, whoever calls it.

    After a restart by torchrun, its ranks would find the last attempt's addresses, under plain DDP too.
    """
    wrap_rendezvous(new_store)


@contextmanager
def gloo_connecting(is_lazy: bool) -> Iterator[None]:
    """If ``is_lazy``, the gloo groups made in here connect two ranks at their first message."""
    earlier = os.environ.get(name := "TORCH_GLOO_LAZY_INIT")
    os.environ[name] = earlier or str(int(is_lazy))
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[name]


def connecting(ranks: int) -> AbstractContextManager[None]:
    """For a process group of torch's, of so many ranks."""
    return gloo_connecting(is_lazy=ranks > MAX_JOINED_RANKS)


def member_group(ranks: Sequence[int], backend: str) -> dist.ProcessGroup:
    """A new process group. Its members make their groups in one order, and no other rank takes part."""
    rendezvous = rendezvous_of(sorted(ranks))
    with connecting(len(ranks)):
        return group_from_store(sorted(ranks), backend, rendezvous.store, rendezvous.name)


def host_identity() -> int:
    """Equal for processes of one machine and one network namespace."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def _attempt(rendezvous: Rendezvous, timeout_s: float) -> int:
    """A number that no earlier attempt of the job has had.

    torchrun keeps its store over restarts, and each host counts them for itself. So the first rank draws the number,
    and leaves it for the latest tickets that the others have drawn, until all have found it.
    """
    store, count = rendezvous.store, rendezvous.count
    if rendezvous.number:
        attempt = int(store.get(f"answer/{store.add('tickets', 1)}"))
        store.add(f"joined/{attempt}", 1)
        return attempt
    attempt, answered, deadline = store.add("attempts", 1), 0, time.monotonic() + timeout_s
    while (joined := store.add(f"joined/{attempt}", 0) + 1) < count:
        if time.monotonic() > deadline:
            raise AutoparError(f"Only {joined} of {count} ranks joined in {timeout_s:.0f} s. See the others' logs.")
        tickets = store.add("tickets", 0)
        if keys := [f"answer/{ticket + 1}" for ticket in range(max(answered, tickets - count + 1), tickets)]:
            store.multi_set(keys, [str(attempt)] * len(keys))
        answered = tickets
        time.sleep(_POLL_S)
    return attempt


def _choose_interface(rendezvous: Rendezvous, master: str) -> None:
    """Gloo would listen where the host's name resolves, which is often a loopback address that no other host reaches.

    The route to the store is known to work. Ranks that reach it by loopback take their route to another rank.
    """
    own = _address_towards(master)
    others = [address for address in rendezvous.gather("addresses", own) if address]
    if not own and others:
        own = _address_towards(others[0])
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _address_towards(host: str) -> str | None:
    """This host's end of the route, unless that is loopback. Nothing is sent."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                address = probe.getsockname()[0]
                return None if ipaddress.ip_address(address).is_loopback else address
    return None
