"""The parts of a cluster's model: one device's kernels, the links, and the collectives along one mesh axis."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace

import torch

from autopar.base.serialization import Count, NotNegative, Positive
from autopar.ir.layout.convert import Kind

COLLECTIVES: tuple[Kind, ...] = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")


@dataclass(frozen=True)
class Rates:
    """FLOP/s on large operands."""

    float64: Positive
    float32: Positive
    bfloat16: Positive
    float16: Positive
    float8: Positive | None = None
    """``None`` where the device has no such arithmetic, and computes in bf16."""

    def of(self, dtype: torch.dtype) -> float:
        if dtype.is_floating_point and dtype.itemsize == 1:
            return self.float8 or self.bfloat16
        wide = self.float64 if dtype in (torch.float64, torch.complex128) else self.float32
        return {torch.bfloat16: self.bfloat16, torch.float16: self.float16}.get(dtype, wide)


@dataclass(frozen=True)
class Corrections:
    """How many times the roofline's time one model's kernels of each kind were found to take."""

    matmul: Positive = 1.0
    attention: Positive = 1.0
    convolution: Positive = 1.0
    memory: Positive = 1.0


@dataclass(frozen=True)
class Kernels:
    """A roofline with achieved figures, not peak ones. Bandwidths are in bytes per second."""

    matmul: Rates
    attention: Rates
    convolution: Rates
    elementwise_flops: Positive
    """Results per second of a typical light operator, where memory is not the limit."""
    memory_bandwidth: Positive
    exposed: NotNegative
    """How much of a product's memory time adds to its arithmetic, which makes thin matrices less efficient than
    square ones. A GPU hides most of it. A CPU repacks its operands first, so there it is above 1."""
    launch_s: NotNegative
    """Added to every kernel."""
    issue_s: NotNegative
    """The host's time to issue a kernel. It is a floor, since a GPU runs behind its host."""
    peak: Rates | None = None
    """The data sheet's rates, where they are known."""
    idle_results: NotNegative = 0.0
    """A product runs in waves of tiles, and its last wave is partly empty. So many more results would cost nothing."""
    idle_keys: NotNegative = 0.0
    """Each query's start, end and diagonal tile cost attention as much as this many more keys."""
    unaligned: Positive = 1.0
    """How much slower a narrow-float product is if its operands' rows are no multiple of 16 bytes."""
    corrections: Corrections = Corrections()
    idle_width: NotNegative = 0.0
    """A score's softmax costs attention as much as this many more columns of a head. Its rates are for 128."""

    def peak_flops(self, dtype: torch.dtype) -> float:
        return (self.peak or self.matmul).of(dtype)

    def product_waste(self, results: int, widths: Iterable[int], dtype: torch.dtype) -> float:
        """The arithmetic that a product occupies, in multiples of its own. ``widths`` are its weight's sizes."""
        # With few results, libraries split the summed dimension among the idle tiles.
        waves = 1 + min(self.idle_results / max(results, 1), 3)
        is_unaligned = dtype.itemsize <= 2 and any(width * dtype.itemsize % 16 for width in widths)
        return waves * (self.unaligned if is_unaligned else 1)

    def attention_waste(self, keys: int, width: int = 128) -> float:
        narrow = (1 + self.idle_width / min(max(width, 1), 128)) / (1 + self.idle_width / 128)
        return narrow * (1 + self.idle_keys / max(keys, self.idle_keys / 3, 1))

    def time(self, flops: float, bytes_moved: float, dtype: torch.dtype, kind: str) -> float:
        memory_s = bytes_moved / self.memory_bandwidth
        if kind == "memory":
            arithmetic_s = max(flops, bytes_moved / (2 * dtype.itemsize)) / self.elementwise_flops
        else:
            arithmetic_s = flops / getattr(self, kind).of(dtype) + self.exposed * memory_s
        return max(self.issue_s, self.launch_s + max(arithmetic_s, memory_s))


@dataclass(frozen=True)
class Line:
    """A collective takes ``latency_s + size / bandwidth``; its size is the larger of a rank's input and result."""

    latency_s: NotNegative
    bandwidth: Positive

    def time(self, size_bytes: float) -> float:
        return self.latency_s + size_bytes / self.bandwidth


@dataclass(frozen=True)
class Axis:
    """The collectives along one axis of a mesh."""

    all_gather: Line
    reduce_scatter: Line
    all_reduce: Line
    all_to_all: Line

    def scaled(self, found: Axis, expected: Axis) -> Axis:
        """Each figure, times the ratio of the two others'."""
        lines = (zip(*each, strict=True) for each in zip(*map(astuple, (self, found, expected)), strict=True))
        return Axis(*(Line(*(own * (a / b) if b else a for own, a, b in line)) for line in lines))


@dataclass(frozen=True)
class Network:
    """Hosts, or NVLink domains, of equal size. Each rank has one link within its host and one to the others."""

    ranks_per_host: Count
    launch_s: NotNegative
    inside: Line
    """The latency of one hop, and what a rank can send."""
    between: Line
    straggling: NotNegative = 0.0
    """Ranks wait for the slowest. Each doubling of their number lengthens kernels by this share."""
    spread: NotNegative = 0.0
    """The standard deviation of the devices' lasting speeds, as a share. The slowest of them sets the pace."""
    all_to_all_share: Positive = 1.0
    """What an all-to-all gets of the link between hosts, where its flows collide as a ring's do not."""

    def local_ranks(self, shape: tuple[int, ...], axis: int) -> int:
        """How many ranks of one group along the axis share a host."""
        return max(1, min(shape[axis], self.ranks_per_host // math.prod(shape[axis + 1 :])))

    def is_inside(self, shape: tuple[int, ...], axis: int) -> bool:
        return self.local_ranks(shape, axis) == shape[axis]

    def axis(self, shape: tuple[int, ...], axis: int) -> Axis:
        """Collectives as NCCL runs them.

        A group with several ranks on each host runs as many rings, which leave the host through different ranks, so
        their links add up. A ring's latency grows with its length, a tree's with its depth. An all-to-all cannot
        combine messages: each rank sends what leaves the host through its own link.
        """
        ranks, local = shape[axis], self.local_ranks(shape, axis)
        hosts, share = math.ceil(ranks / local), max(ranks - 1, 1) / ranks
        inside, between = self.inside, self.between
        bandwidth = inside.bandwidth if hosts == 1 else min(inside.bandwidth, local * between.bandwidth)
        ring_s = (ranks - hosts) * inside.latency_s + (hosts - 1) * between.latency_s
        tree_s = (local - 1) * inside.latency_s + math.ceil(math.log2(hosts)) * between.latency_s
        ring = Line(self.launch_s + ring_s, bandwidth / share)
        leaving = (ranks - local) / ranks / self.all_to_all_share
        scatter_s_per_byte = max(share / inside.bandwidth, leaving / between.bandwidth)
        return Axis(
            all_gather=ring,
            reduce_scatter=ring,
            all_reduce=Line(self.launch_s + 2 * tree_s, ring.bandwidth / 2),
            all_to_all=Line(ring.latency_s, 1 / scatter_s_per_byte),
        )

    def fitted(self, all_gather: Line, ranks: int, local: int) -> Network:
        """With the link that explains an all-gather among so many ranks, of which ``local`` share a host."""
        if ranks == 1:
            return self
        hop_s = max(all_gather.latency_s - self.launch_s, 0) / (ranks - 1)
        sent = all_gather.bandwidth * (ranks - 1) / ranks
        if local == ranks:
            return replace(self, inside=Line(hop_s, sent))
        return replace(self, between=Line(hop_s, sent / local))

    def neighbour(self, shape: tuple[int, ...], axis: int) -> Line:
        """A message to the next rank along the axis, on the slowest such link."""
        link = self.inside if self.is_inside(shape, axis) else self.between
        return Line(self.launch_s + link.latency_s, link.bandwidth)

    def axes(self, shape: tuple[int, ...]) -> tuple[Axis, ...]:
        return tuple(self.axis(shape, axis) for axis in range(len(shape)))
