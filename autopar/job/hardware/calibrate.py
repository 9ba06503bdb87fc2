"""Measure a mesh once, and remember the result."""

from __future__ import annotations

import logging
import math
import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch
from torch.distributed.device_mesh import DeviceMesh

from autopar.base.allocation import available_memory, shared_cores, usable_cores
from autopar.base.compat.tracing import disable_dispatch_modes
from autopar.base.errors import PlanError
from autopar.job.comm.agreement import digest
from autopar.job.comm.communicator import Comm
from autopar.job.hardware import probes
from autopar.job.hardware.parts import COLLECTIVES, Axis, Network
from autopar.job.hardware.presets import GPU_MARGIN, HOST_MARGIN, PRESETS
from autopar.job.hardware.record import ClusterRecord
from autopar.job.mesh import reshaped
from autopar.job.rendezvous import host_identity

_REVISION = 9
"""Raise it when the probes or the transports change, so that older measurements are not used."""
_SETTINGS = re.compile(r"(NCCL|GLOO)_(?!HOSTID|COMM_ID|RAS_ADDR|DEBUG|.*DUMP_FILE)")
"""Not those that name a host, or a job's log."""
_measured: dict[str, ClusterRecord] = {}


def measure(mesh: DeviceMesh, refresh: bool) -> ClusterRecord:
    comm = Comm.of(mesh)
    key = hardware_key(comm)
    known = comm.broadcast_object(None if refresh or comm.index else _measured.get(key) or _read(key))
    if known is None:
        if comm.index == 0:
            logging.getLogger("autopar").info("Measuring kernels and links on mesh %s, once.", comm.shape)
        sent_before = comm.bytes_sent
        with disable_dispatch_modes(), torch.no_grad(), torch.autocast(comm.device.type, enabled=False):
            known = _calibrate(comm)
        comm.bytes_sent = sent_before
        if earlier := comm.broadcast_object(None if refresh or comm.index else _read(key)):
            known = earlier  # Another job measured meanwhile, and its cached plans need its figures.
        elif comm.index == 0:
            with suppress(PlanError, RuntimeError):
                known.save(_path(key))
    _measured[key] = known
    return replace(known, memory=_usable_memory(comm), host_memory=_usable_host_memory(comm))


def presumed(comm: Comm) -> ClusterRecord:
    """The nearest preset, with the memory that there is. Equal on all ranks."""
    name = comm.broadcast_object(_nearest_preset(_device_name(comm.device), comm.device))
    preset, host_memory = PRESETS[name], _usable_host_memory(comm)
    record = ClusterRecord(name=name, shape=comm.shape, axes=preset.network.axes(comm.shape), **preset._asdict())
    return replace(record, memory=_usable_memory(comm), host_memory=host_memory)


def _calibrate(comm: Comm) -> ClusterRecord:
    name = _device_name(comm.device)
    preset = PRESETS[_nearest_preset(name, comm.device)]
    crowding = crowding_of(comm)
    kernels, host_bandwidth, host_memory_bandwidth, together = probes.device_figures(comm, preset.kernels, crowding)
    if _named_preset(name) is None:
        kernels = replace(kernels, peak=None)
    overlap = preset.overlap
    if comm.lanes.host is None:
        network, axes = replace(preset.network, spread=0.0), preset.network.axes(comm.shape)  # One device is all.
    else:
        axes = tuple(probes.axis_figures(comm, axis, preset.network, crowding) for axis in range(len(comm.shape)))
        network = _network(comm, comm.lanes.host.hosts, axes, preset.network, crowding)
        if comm.size > 1 and comm.device.type == "cuda" and not comm.lanes.uses_links(comm.device):
            overlap = probes.overlap(comm, axes)
    cluster = ClusterRecord(
        name=name,
        shape=comm.shape,
        device_type="cuda" if comm.device.type == "cuda" else "cpu",
        memory=0,
        kernels=kernels,
        network=network,
        axes=axes,
        host_bandwidth=host_bandwidth,
        host_memory_bandwidth=host_memory_bandwidth,
        overlap=overlap,
    )
    return comm.broadcast_object(replace(cluster, host_total_bandwidth=together * cluster.ranks_on_host or None))


def _network(comm: Comm, hosts: tuple[int, ...], axes: tuple[Axis, ...], default: Network, crowding: float) -> Network:
    """Links that explain the measured all-gathers, for pricing other mesh shapes."""
    together = math.gcd(*(len(list(run)) for _, run in groupby(hosts)))
    network = replace(default, ranks_per_host=together if max(hosts) else max(together, default.ranks_per_host))
    timed = [(ranks, network.local_ranks(comm.shape, index), axes[index]) for index, ranks in enumerate(comm.shape)]
    if together > 1 and not any(1 < ranks == local for ranks, local, _ in timed):  # No axis lies within a host.
        by_host = Comm.of(reshaped(comm.mesh, (comm.size // together, together)))
        timed.append((together, together, probes.axis_figures(by_host, 1, default, crowding)))
    for ranks, local, axis in timed:
        network = network.fitted(axis.all_gather, ranks, local)
    return network


def hardware_key(comm: Comm) -> str:
    """A digest of everything that the figures depend on, equal on all ranks. Other hosts of a kind have the same."""
    lanes = comm.lanes
    hosts = None if lanes.host is None else (lanes.host.hosts, lanes.host.shares_memory)
    rates = sorted(_text(str(path)) for path in Path("/sys/class/infiniband").glob("*/ports/*/rate"))
    own = (
        (_REVISION, torch.__version__, _device_name(comm.device), os.environ.get("SLURM_CLUSTER_NAME"), rates),
        (usable_cores(), torch.get_num_threads(), probes.uses_tf32(comm.device)),
        (comm.shape, hosts, lanes.backend, lanes.transport),
        sorted((name, value) for name, value in os.environ.items() if _SETTINGS.match(name)),
    )
    return f"{digest(comm.exchange([digest(own)])):014x}"


def cache_folder() -> Path:
    """A ``RuntimeError`` means that there is no home folder."""
    folder = os.environ.get("AUTOPAR_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "autopar"
    return Path(folder).expanduser()


def _path(key: str) -> Path:
    return cache_folder() / f"cluster-{key}.json"


def _read(key: str) -> ClusterRecord | None:
    try:
        return ClusterRecord.load(_path(key))
    except (PlanError, RuntimeError):
        return None


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    match = re.search(r"^model name\s*:\s*(.+)", _text("/proc/cpuinfo"), re.MULTILINE)
    return match[1].strip() if match else platform.processor() or device.type


def _nearest_preset(name: str, device: torch.device) -> str:
    if device.type != "cuda":
        return "cpu"
    capability = (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
    with_nvlink = {(8, 0): "a100", (9, 0): "h100", (10, 0): "b200", (10, 3): "b200"}
    return _named_preset(name) or with_nvlink.get(capability, "l40s" if capability >= (8, 9) else "a10g")


def _named_preset(device_name: str) -> str | None:
    words = re.findall(r"[a-z0-9]+", re.sub(r"rtx (?=\d)", "rtx", device_name.lower()))
    return next((word for word in words if word in PRESETS and word != "cpu"), None)


def _sharers(comm: Comm, of_host: bool = False) -> int:
    """How many ranks use this rank's GPU, or else its host."""
    if comm.lanes.host is None:
        return 1
    is_gpu = comm.device.type == "cuda" and not of_host
    device = str(torch.cuda.get_device_properties(comm.device).uuid) if is_gpu else None
    rows = comm.exchange([digest((host_identity(), device))])
    return rows.count(rows[comm.index])


def crowding_of(comm: Comm) -> float:
    """How much slower long work is than short probes, because ranks take turns on the cores."""
    if comm.device.type != "cpu":
        return 1.0
    return max(1.0, _sharers(comm) * torch.get_num_threads() / shared_cores())


def memory_beside(comm: Comm, collectives: Iterable[tuple[str, int, str]]) -> int:
    """The usable memory once each (lane, axis, kind) has run. A communicator takes its buffers at its first use."""
    sent_before = comm.bytes_sent
    with disable_dispatch_modes():
        for lane, axis, kind in sorted(set(collectives)):
            count = comm.shape[axis]
            if kind == "send":
                comm.connect(axis, [(rank, (rank + step) % count) for rank in range(count) for step in (1, -1)])
            elif kind in (*COLLECTIVES, "broadcast"):
                probes.collective(comm, kind if kind in COLLECTIVES else "all_gather", axis, 16 << 20, lane)()
    comm.bytes_sent = sent_before
    return _usable_memory(comm)


def _usable_memory(comm: Comm) -> int:
    """What is free, plus what this rank has taken already, less a margin; the least of all ranks."""
    if comm.device.type != "cuda":
        return _usable_host_memory(comm)
    free, total = torch.cuda.mem_get_info(comm.device)
    sharers, taken = _sharers(comm), torch.cuda.memory_reserved(comm.device)
    limit = total * torch.cuda.get_per_process_memory_fraction(comm.device)
    usable = min((free / sharers + taken) * (1 - GPU_MARGIN), limit * (1 - GPU_MARGIN / 2))
    return comm.extremes([int(usable)])[0][0]


def _usable_host_memory(comm: Comm) -> int:
    """Likewise. Pinned memory counts as shared."""
    taken = sum(_kib(_text("/proc/self/status"), entry) or 0 for entry in ("RssAnon", "RssShmem"))
    usable = (available_memory() / _sharers(comm, of_host=True) + taken) * (1 - HOST_MARGIN)
    return comm.extremes([int(usable)])[0][0]


def _kib(text: str, entry: str) -> int | None:
    """An entry given in KiB, in bytes."""
    match = re.search(rf"^{entry}:\s*(\d+) kB", text, re.MULTILINE)
    return int(match[1]) * 1024 if match else None


def _text(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
