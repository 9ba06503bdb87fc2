"""``Lanes``: which transport, communicator and stream each kind of traffic on a mesh uses.

On GPUs the lanes "main", "gather" and "reduce" each have their own communicators, so that none queues behind another.
NCCL allows that if all ranks launch in the same order and it is told to keep that order, as importing autopar does.
On CPUs copying is work for the cores that compute, so all lanes are one and a transfer is over when it has started.
Many CPUs on several hosts have the lane "host": gloo's rings, which connect only neighbours.
"""

from __future__ import annotations

import math
import os
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autopar.base.errors import OptionError, did_you_mean
from autopar.ir.layout.spec import coordinate_of
from autopar.job.comm.transports.channel import Channel
from autopar.job.comm.transports.groups import MirrorGroup, RealGroup
from autopar.job.comm.transports.host import Host
from autopar.job.comm.transports.packed import PackedChannel
from autopar.job.comm.transports.pairwise import PairwiseChannel
from autopar.job.rendezvous import member_group

Axes: TypeAlias = int | tuple[int, ...] | None
"""One mesh axis, several, or all."""
Thread: TypeAlias = Literal["training", "background", "dry run"]
"""In a dry run nothing travels: each rank acts as if all held what it holds."""

TRANSPORTS = ("shared", "gloo", "torch")
"""Values of AUTOPAR_TRANSPORT, for CPU tensors: shared memory within a host and gloo messages between hosts; gloo
messages only; or the collectives of ``torch.distributed``, as on GPUs."""


class Lanes:
    """The channels of one mesh, opened at their first use."""

    def __init__(self, mesh: DeviceMesh, thread: Thread) -> None:
        self._mesh, self._ranks = mesh, np.array(mesh.mesh.tolist())
        ranks = tuple(self._ranks.ravel().tolist())
        if dist.get_rank() not in ranks:
            raise OptionError(f"Rank {dist.get_rank()} is not in the mesh of ranks {list(ranks)}. Pass its own mesh.")
        self.shape: tuple[int, ...] = self._ranks.shape
        self.index = ranks.index(dist.get_rank())
        self.coordinate = coordinate_of(self.index, self.shape)
        self.device = _current_device(mesh.device_type)
        self.transport = _transport()
        self.backend = "fake" if thread == "dry run" else _backend(mesh)
        self.host = None if self.backend == "fake" else _host(dist.group.WORLD, ranks, self.transport, thread)
        self._channels: dict[tuple[str, Axes, str], Channel] = {}
        self._groups: dict[tuple[str, Axes], dist.ProcessGroup] = {}
        self._lines: dict[Axes, list[int]] = {}
        self._streams: dict[str, torch.cuda.Stream] = {}

    def channel(self, lane: str, axes: Axes, device: torch.device) -> Channel:
        """The channel along the axes, for tensors on ``device``."""
        key = (lane, axes, device.type)
        if key not in self._channels:
            self._channels[key] = self._open(lane, axes, device)
        return self._channels[key]

    def whole(self, device: torch.device) -> Channel:
        return self.channel("main", 0 if len(self.shape) == 1 else None, device)

    def stream(self, lane: str) -> torch.cuda.Stream:
        if lane not in self._streams:
            self._streams[lane] = torch.cuda.Stream(self.device, priority=-1)
        return self._streams[lane]

    def lines(self, axes: Axes) -> list[list[int]]:
        """The groups of ranks that communicate along the axes, as places in mesh order. The first axis is outermost."""
        chosen = range(len(self.shape)) if axes is None else [axes] if isinstance(axes, int) else axes
        places = np.moveaxis(np.arange(self._ranks.size).reshape(self.shape), chosen, range(-len(chosen), 0))
        return places.reshape(-1, math.prod(self.shape[axis] for axis in chosen)).tolist()

    def line(self, axes: Axes) -> list[int]:
        """The one of ``lines`` that this rank is in."""
        if axes not in self._lines:
            self._lines[axes] = next(line for line in self.lines(axes) if self.index in line)
        return self._lines[axes]

    def uses_links(self, device: torch.device) -> bool:
        """Whether tensors on ``device`` travel over the host's links rather than a process group."""
        return device.type != self.device.type or (self.backend == "gloo" and self.transport != "torch")

    def group(self, lane: str, axes: Axes) -> dist.ProcessGroup:
        """The lane's process group along the axes, which only its members make."""
        if (lane, axes) not in self._groups:
            assert self.host is not None
            ranks = self._ranks.ravel()[self.line(axes)].tolist()
            if lane == "main" and isinstance(axes, int):
                group = self._mesh.get_group(axes)
            else:
                group = member_group(ranks, "gloo" if lane == "host" else dist.get_backend(self._mesh.get_group(0)))
            self._groups[lane, axes] = group
            self.host.watch.groups[group.group_name] = group, "gloo" if lane == "host" else self.backend
        return self._groups[lane, axes]

    def _open(self, lane: str, axes: Axes, device: torch.device) -> Channel:
        members = self.line(axes)
        if self.host is None or device.type == "meta":
            return PackedChannel(MirrorGroup(len(members), members.index(self.index)))
        if self.uses_links(device):
            if device.type != "cpu" or self.host.joins(members):
                return PairwiseChannel(self.host, members)
            lane = "host"
        return PackedChannel(RealGroup(self.group(lane, axes), self._ranks.ravel()[members].tolist()))


@lru_cache(maxsize=64)
def _host(world: dist.ProcessGroup, ranks: tuple[int, ...], transport: str, thread: Thread) -> Host:
    """Meshes of the same ranks in one job share their links."""
    has_only_notes = "nccl" in dist.get_backend_config() or transport == "torch" or thread == "background"
    host = Host(ranks, share_memory=transport == "shared", has_only_notes=has_only_notes)
    if thread == "training" and len(ranks) > 1:
        host.watch.start()
    return host


def _current_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def _backend(mesh: DeviceMesh) -> str:
    """The name of the backend that carries the mesh's tensors."""
    if "fake" in str(dist.get_backend()):
        return "fake"
    entries = (entry.split(":") for entry in dist.get_backend_config(mesh.get_group(0)).split(","))
    return next((entry[-1] for entry in entries if entry[0] == mesh.device_type), "gloo")


def _transport() -> str:
    name = os.environ.get("AUTOPAR_TRANSPORT", "").strip().lower() or TRANSPORTS[0]
    if name not in TRANSPORTS:
        hint = did_you_mean(name, TRANSPORTS)
        raise OptionError(f"AUTOPAR_TRANSPORT is {name!r}, but must be one of {', '.join(TRANSPORTS)}.{hint}")
    return name
