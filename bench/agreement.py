"""What a steady step spends on agreement, on the first of many simulated ranks.

    python -m bench.agreement

The rank runs the real step. Each other rank counts as a host of its own, which takes the most messages. Their notes
are this rank's, back at once, or else those of a second process, through gloo and the loopback interface.
"""

from __future__ import annotations

import os
import pickle
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import autopar
from autopar.job.comm import agreement, lanes
from autopar.job.comm.transports.control import ControlPlane
from autopar.job.launch import run_ranks


class Echo:
    """Stands for a gloo group whose other ranks send what this one does."""

    def __init__(self) -> None:
        self.sent: list[tuple[int, int]] = []
        """The peer and the bytes of each message."""
        self.peers: set[int] = set()
        self._queues: defaultdict[int, deque[Tensor]] = defaultdict(deque)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        self.sent.append((peer, tensors[0].nbytes))
        self.peers.add(peer)
        self._queues[tag].append(tensors[0])
        return SimpleNamespace(wait=bool)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        self.peers.add(peer)
        return SimpleNamespace(wait=lambda _: tensors[0].copy_(self._queues[tag].popleft()))


class Partner:
    """Stands for a gloo group whose other ranks are all the other process of this job."""

    def __init__(self, ranks: int) -> None:
        self._group, self._other, self._ranks = dist.new_group(), 1 - dist.get_rank(), ranks

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self._group.send(tensors, self._other, tag * self._ranks + peer)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self._group.recv(tensors, self._other, (tag + 1) * self._ranks - peer)


@contextmanager
def first_of(ranks: int, new_group: Callable[[], Any]) -> Iterator[None]:
    """This process's job becomes one of so many ranks. Tensors go to torch's fake backend, and notes to the groups."""
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)

    def gather(plane: ControlPlane, value: Any, timeout_s: float) -> list[Any]:
        """All ranks have one value, so this leaves out the bytes of tables with an entry for each."""
        return [pickle.loads(plane._spread(b"g", pickle.dumps(value), max, timeout_s))] * ranks

    with (
        mock.patch.dict(os.environ, AUTOPAR_TRANSPORT="torch"),
        mock.patch.object(lanes, "_backend", lambda _: "gloo"),
        mock.patch.object(dist, "ProcessGroupGloo", lambda *_: new_group()),
        mock.patch.object(ControlPlane, "gather", gather),
    ):
        yield


class Bag(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(2048, 6, padding_idx=0)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.table(tokens).sum(1).square().mean()


def training() -> tuple[Any, torch.optim.Optimizer, Callable[[], None]]:
    torch.manual_seed(0)
    model = autopar.compile(Bag(), batch="local", strategy="zero3", cluster=f"cpu:{dist.get_world_size()}")
    optimizer, tokens = torch.optim.Adam(model.parameters()), torch.ones(2, 4, dtype=torch.int64)

    def step() -> None:
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def measure(ranks: int, steps: int) -> tuple[float, float]:
    """The median step's meetings, and its seconds in them."""
    group, meet = Partner(ranks) if dist.get_world_size() == 2 else Echo(), agreement.meet
    times_s: list[list[float]] = []

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = meet(*args, **kwargs)
        times_s[-1].append(time.perf_counter() - started)
        return result

    with first_of(ranks, lambda: group):
        step = training()[2]
        step()
        with mock.patch.object(agreement, "meet", timed):
            for _ in range(steps):
                times_s.append([])
                step()
    return statistics.median(map(len, times_s)), statistics.median(map(sum, times_s))


def main() -> None:
    print("ranks  notes     meetings  ms a step")
    for ranks in (8, 1024):
        for processes, name in enumerate(("at once", "loopback"), 1):
            meetings, seconds = min(run_ranks(measure, processes, ranks, 200))
            print(f"{ranks:5}  {name:8} {meetings:9.0f} {seconds * 1e3:10.2f}", flush=True)


if __name__ == "__main__":
    main()
