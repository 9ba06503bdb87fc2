"""``Cluster``: the model of the hardware that plans are priced on."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import torch
from torch.distributed.device_mesh import DeviceMesh

from autopar.base.errors import OptionError, did_you_mean
from autopar.base.units import format_bytes, parse_memory, parse_shape
from autopar.job.hardware import calibrate
from autopar.job.hardware.parts import COLLECTIVES, Corrections
from autopar.job.hardware.presets import GPU_MARGIN, PRESETS, network_bandwidth
from autopar.job.hardware.record import ClusterRecord, checked_shape
from autopar.job.mesh import init_mesh

LINKS = ("inside", "between", "to_device", "to_host")
"""A rank's links: within its host, to other hosts, and each direction of that to the host's memory."""
_MAX_TYPED_AXES = 3


@dataclass(frozen=True)
class Cluster(ClusterRecord):
    """Devices on a mesh, with the speed of their kernels and links."""

    @staticmethod
    def preset(
        name: str, shape: Sequence[int] | int, network_gbps: float | None = None, memory: int | str | None = None
    ) -> Cluster:
        """Known hardware. The last axes lie within a host, as far as they fit.

        ``network_gbps`` is each device's link to other hosts. ``memory`` is a device's whole memory, such as "40GiB";
        the usual margin is taken off.
        """
        key = preset_name(name)
        sizes, preset = checked_shape(shape), PRESETS[key]
        if memory is not None:
            margin = GPU_MARGIN if preset.device_type == "cuda" else 0
            preset = preset._replace(memory=math.ceil(parse_memory(memory) * (1 - margin)))
        cluster = Cluster(name=key, shape=sizes, axes=preset.network.axes(sizes), **preset._asdict())
        return with_network(cluster, network_gbps)

    @staticmethod
    def measure(mesh: DeviceMesh | None = None, *, refresh: bool = False) -> Cluster:
        """Time kernels and collectives on the mesh. All its ranks call this, and all get the same result.

        The result is cached, in the process and on disk, unless ``refresh``. Free memory is read every time.
        """
        return Cluster(**vars(calibrate.measure(init_mesh() if mesh is None else mesh, refresh)))

    @staticmethod
    def parse(text: str | os.PathLike[str]) -> list[Cluster]:
        """The clusters meant by "h100:8x8", by a saved file's path, or by "h100:64": one per likely mesh shape."""
        if isinstance(text, os.PathLike) or os.path.exists(text):
            return [Cluster.load(text)]
        typed = text.replace("\ufeff", "").strip().lower()
        if re.search(r"[/\\]|\.json$", typed):
            return [Cluster.load(text.strip())]
        name, _, sizes = typed.partition(":")
        if (shape := parse_shape(sizes)) is None:
            raise OptionError(
                f"Cannot read the cluster {text!r}. Give a preset and a mesh shape (h100:8x8), a preset and a device "
                f"count (h100:64), or the path of a saved cluster. The presets are {', '.join(PRESETS)}."
            )
        cluster = Cluster.preset(name, checked_shape(shape, _MAX_TYPED_AXES))
        return [cluster] if len(cluster.shape) > 1 else likely_shapes(cluster)

    def with_shape(self, shape: Sequence[int] | int) -> Cluster:
        """The same hardware on another mesh. Where an axis differs from what ``network`` says, so do those like it."""
        sizes, network = checked_shape(shape), self.network
        if sizes == self.shape:
            return self
        like = {network.is_inside(self.shape, axis): axis for axis, ranks in enumerate(self.shape) if ranks > 1}
        axes = list(network.axes(sizes))
        for number, axis in enumerate(axes):
            if (old := like.get(network.is_inside(sizes, number))) is not None:
                axes[number] = axis.scaled(self.axes[old], network.axis(self.shape, old))
        return replace(self, shape=sizes, axes=tuple(axes))

    def corrected(self, corrections: Corrections) -> Cluster:
        return replace(self, kernels=replace(self.kernels, corrections=corrections))

    @property
    def memory_bandwidth(self) -> float:
        return self.kernels.memory_bandwidth

    def kernel_time(self, flops: float, bytes_moved: float, dtype: torch.dtype, kind: str = "matmul") -> float:
        """Seconds, launch included. ``kind`` is "matmul", "attention", "convolution" or "memory"."""
        time_s = self.kernels.time(flops * (lag := self.lag), bytes_moved * lag, dtype, kind)
        return time_s * getattr(self.kernels.corrections, kind)

    @property
    def lag(self) -> float:
        """The slowest rank's time for a kernel, over a typical rank's."""
        ranks, network = math.prod(self.shape), self.network
        return 1 + network.straggling * math.log2(ranks) + network.spread * math.sqrt(2 * math.log(ranks))

    def collective_time(self, kind: str, axis: int, size_bytes: float) -> float:
        """Seconds for a step of the layout converter, or for a "send" to the next rank along the axis.

        The size is the larger of a rank's input and result.
        """
        if self.shape[axis] == 1:
            return 0.0
        if kind == "send":
            return self.network.neighbour(self.shape, axis).time(size_bytes)
        if kind == "broadcast":
            return self.collective_time("all_gather", axis, size_bytes)
        if kind not in COLLECTIVES:
            copied_bytes = size_bytes / self.shape[axis] if kind == "slice" else size_bytes
            return self.kernels.time(0, 2 * copied_bytes, torch.float32, "memory")
        return getattr(self.axes[axis], kind).time(size_bytes)

    def link_loads(self, kind: str, axis: int, size_bytes: float) -> dict[str, float]:
        """The seconds for which a collective fills each link. One that leaves the host may also pass ranks in it."""
        time_s = self.collective_time(kind, axis, size_bytes) - self.collective_time(kind, axis, 0)
        network, local = self.network, self.network.local_ranks(self.shape, axis)
        if local == self.shape[axis]:
            return {"inside": time_s}
        if local == 1 or kind == "send":
            return {"between": time_s}
        rates = {"inside": network.inside.bandwidth, "between": local * network.between.bandwidth}
        return {link: time_s * min(rates.values()) / rate for link, rate in rates.items()}

    def __str__(self) -> str:
        rates = self.kernels.matmul
        lines = [
            f"{self.name}, mesh {'x'.join(map(str, self.shape))}, {format_bytes(self.memory)} usable per rank",
            f"  matmul   fp32 {_flops(rates.float32)}, bf16 {_flops(rates.bfloat16)}, fp16 {_flops(rates.float16)}",
            f"  memory   {self.memory_bandwidth / 1e9:,.1f} GB/s, {self.kernels.issue_s * 1e6:.1f} us per kernel",
        ]
        if self.device_type != "cpu" and self.host_memory is not None:
            link, update = self.host_bandwidth / 1e9, self.host_update_bandwidth / 1e9
            lines.append(
                f"  host     {format_bytes(self.host_memory)} a rank, link {link:,.0f} GB/s, update {update:,.0f} GB/s"
            )
        for number, (size, axis) in enumerate(zip(self.shape, self.axes, strict=True)):
            if size == 1:
                continue
            for kind in COLLECTIVES:
                latency_s, bandwidth = astuple(getattr(axis, kind))
                label = f"axis {number}" if kind == COLLECTIVES[0] else ""
                name = kind.replace("_", "-")
                lines.append(f"  {label:9}{name:15}{latency_s * 1e6:8,.0f} us + size at {bandwidth / 1e9:,.3g} GB/s")
        return "\n".join(lines)


def preset_name(typed: str) -> str:
    """The preset meant by text such as "H100", "RTX 4090" or "a100_40GB"."""
    plain = re.sub(r"[\s\ufeff_-]", "", str(typed)).lower()
    for key in PRESETS:
        if plain in (
            key.replace("-", ""),
            f"{key}80gb" if key in ("a100", "h100") else key,
            f"rtx{key}" if key == "a6000" else key,
        ):
            return key
    raise OptionError(
        f"There is no preset {typed!r}.{did_you_mean(plain, PRESETS)} The presets are {', '.join(PRESETS)}; "
        "for other hardware use Cluster.measure or `autopar calibrate`."
    )


def likely_shapes(cluster: Cluster) -> list[Cluster]:
    """Its devices on one axis, and on two of which the last lies within a host."""
    count = math.prod(cluster.shape)
    widths = [width for width in range(min(cluster.network.ranks_per_host, count - 1), 1, -1) if count % width == 0]
    return [cluster.with_shape(count), *(cluster.with_shape((count // width, width)) for width in widths)]


def with_network(cluster: Cluster, gbps: float | None) -> Cluster:
    """The cluster with another link between hosts. Axes within a host keep their figures."""
    if gbps is None:
        return cluster
    if not isinstance(gbps, numbers.Real) or isinstance(gbps, bool) or not 1e-3 <= float(gbps) <= 1e6:
        raise OptionError(f"`network_gbps` is a device's link in Gbit/s, a number such as 100 or 12.5, not {gbps!r}.")
    link = replace(cluster.network.between, bandwidth=network_bandwidth(float(gbps)))
    network, shape = replace(cluster.network, between=link), cluster.shape
    axes = [
        axis if network.is_inside(shape, number) else network.axis(shape, number)
        for number, axis in enumerate(cluster.axes)
    ]
    return replace(cluster, network=network, axes=tuple(axes))


def _flops(rate: float) -> str:
    return f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:.1f} GFLOP/s"
