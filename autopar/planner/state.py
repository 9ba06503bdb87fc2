"""What training keeps for a parameter, in bytes. The estimate, the cuts, the ILP and the simulator all count by it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from autopar.ir.residency import STREAMED_BYTES, STREAMED_PIECES
from autopar.job.hardware.cluster import Cluster
from autopar.plan.options import Options
from autopar.space.nodes import Value
from autopar.space.space import Policy

_DUPLEX = 0.87
"""The share of its speed that the host's link keeps while the other direction is busy: 48 of 55 GB/s on an H200."""


class StateBytes(NamedTuple):
    """Numbers, or arrays with an entry for each layout."""

    master: Any
    gradient: Any
    working: Any
    """One tensor as the optimizer has it: a moment, or a temporary."""
    optimizer: Any

    @property
    def updated(self) -> Any:
        """What an update moves: it reads the gradient, and reads and writes the master and the optimizer's state."""
        return 3 * self.gradient + 2 * self.optimizer

    def offloaded(self, sums: int, casts: Any) -> Any:
        """What the host holds, where a step keeps so many running sums of the gradient."""
        return self.master + self.optimizer + self.gradient * max(sums, 1) + casts * self.gradient / 2


class UpdateTimes(NamedTuple):
    """For how long an update fills the device, the host's link and cores, and the rank's share of its memory."""

    device: float
    to_device: float = 0.0
    to_host: float = 0.0
    cores: float = 0.0
    memory: float = 0.0


def update_times(state: StateBytes, policy: Policy, cluster: Cluster) -> UpdateTimes:
    """With whatever brings the new weight to the device."""
    residency, held = policy.residency, state.master + state.optimizer
    if not policy.offload:
        # A CPU's other kernels find much in its cache, which the optimizer's state does not fit.
        bandwidth = cluster.host_memory_bandwidth if cluster.device_type == "cpu" else cluster.memory_bandwidth
        return UpdateTimes((state.updated + residency.keeps_copy * state.gradient / 2) / bandwidth)
    if residency.streams:
        up = held + (not residency.keeps_gradient) * state.gradient + (not residency.keeps_copy) * state.master
        down, on_device, on_host = held, state.updated, 0
    else:
        up, down = state.master / (1 + residency.casts), residency.keeps_gradient * state.gradient
        on_device, on_host = 0, state.updated + up  # It also writes the cast weight, or else the clipped gradient.
    link, cores = cluster.host_bandwidth * _DUPLEX, cluster.host_memory_bandwidth
    # Link and cores slow each other down while both work, so each is late by a share of the other's time.
    crowding = min(max((cores + 2 * link) / cluster.host_share_bandwidth - 1, 0), 1) * bool(cluster.overlap)
    return UpdateTimes(
        on_device / cluster.memory_bandwidth,
        up / link + crowding * on_host / cores,
        down / link,
        on_host / cores + crowding * up / link,
        (up + down + on_host) / cluster.host_share_bandwidth,
    )


def streaming_bytes(largest_bytes: int, options: Options) -> int:
    """The pieces of streamed updates that are under way, each with its gradient and state, and two temporaries."""
    return round(min(largest_bytes, STREAMED_BYTES) * (STREAMED_PIECES * (2 + options.optimizer_states) + 2))


def stored_bytes(parameter: Value) -> int:
    """Of its whole master."""
    return parameter.stored.nbytes({})


def state_bytes(master_bytes: Any, dtype: torch.dtype, is_trained: bool, options: Options) -> StateBytes:
    gradient = master_bytes * is_trained
    # Without master weights, the optimizer keeps its state in fp32.
    working = gradient * (1 if options.master_weights else max(4 // dtype.itemsize, 1))
    return StateBytes(master_bytes, gradient, working, options.optimizer_states * working)
