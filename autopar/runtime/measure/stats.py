"""``Stats``, which users read, and the ``Tally`` of steps that it is made from."""

from __future__ import annotations

import math
import operator
import resource
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from autopar.base.units import format_bytes
from autopar.plan import Plan
from autopar.plan.report import format as fmt


class Tally(NamedTuple):
    """Sums over one rank's steps. Those with a compilation count only in the last two fields."""

    steps: float = 0
    time_s: float = 0
    waiting_s: float = 0
    """For other ranks, and for what they send."""
    outside_s: float = 0
    predicted_s: float = 0
    predicted_waiting_s: float = 0
    flops: float = 0
    """Of all ranks, padding included, as are ``tokens``."""
    tokens: float = 0
    real_tokens: float = 0
    """This rank's share of them."""
    compiling_steps: float = 0
    compiling_s: float = 0

    def plus(self, other: Tally) -> Tally:
        return Tally(*map(operator.add, self, other))

    @property
    def busy_s(self) -> float:
        """In the average step."""
        return max(self.time_s - self.waiting_s, 1e-9) / self.steps


def slowest_of(ranks: Sequence[Tally]) -> tuple[int, float, float]:
    """The busiest rank, its busy time, and the median rank's."""
    busy_s = [rank.busy_s for rank in ranks]
    return busy_s.index(max(busy_s)), max(busy_s), statistics.median_low(busy_s)


@dataclass(frozen=True, repr=False)
class Stats:
    """Some steps of training, in seconds and bytes. A figure that nothing has shown yet is ``None``."""

    steps: int
    step_time: float | None
    predicted_step_time: float | None
    tokens_per_s: float | None
    mfu: float | None
    peak_memory: int
    host_memory: int
    outside: float | None
    slowest_rank: int | None
    slowdown: float | None

    def __repr__(self) -> str:
        parts = [fmt.plural(self.steps, "step") + (f" of {fmt.duration(self.step_time)}" if self.step_time else "")]
        if self.predicted_step_time:
            parts[0] += f" (predicted {fmt.duration(self.predicted_step_time)})"
        if self.tokens_per_s is not None:
            parts.append(f"{fmt.rate(self.tokens_per_s)} tokens/s")
        if self.mfu is not None:
            parts.append(f"{fmt.share(self.mfu, 1)} MFU")
        parts.append(f"peak {format_bytes(self.peak_memory)}, host {format_bytes(self.host_memory)}")
        if self.outside is not None:
            parts.append(f"{fmt.share(self.outside, 1)} outside")
        if self.slowdown is not None:
            parts.append(f"slowest rank {self.slowest_rank} at {self.slowdown:.2f}x")
        return ", ".join(parts)


def summarize(
    steps: int, own: Tally, ranks: Sequence[Tally], real_share: float, plan: Plan | None, device: torch.device
) -> Stats:
    """``ranks`` is what all have told each other, if anything. ``real_share`` is that of all ranks' tokens."""
    peak_bytes = host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    if device.type == "cuda":  # ``max_memory_allocated`` sorts all the allocator's figures first.
        peak_bytes = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"]
    predicted_s = plan.step_time if plan else None
    if not own.steps:
        return Stats(steps, None, predicted_s, None, None, peak_bytes, host_bytes, None, None, None)
    if own.predicted_s and not math.isclose(own.predicted_s / own.steps, predicted_s or 0):
        predicted_s = own.predicted_s / own.steps
    peak_flops = plan.peak_flops if plan and own.tokens else 0
    slowest, busy_s, median_s = slowest_of(ranks) if ranks else (None, 0, 0)
    return Stats(
        steps=steps,
        step_time=own.time_s / own.steps,
        predicted_step_time=predicted_s,
        tokens_per_s=own.tokens * real_share / own.time_s if own.tokens else None,
        mfu=own.flops * real_share / own.time_s / peak_flops if peak_flops else None,
        peak_memory=peak_bytes,
        host_memory=host_bytes,
        outside=own.outside_s / own.time_s,
        slowest_rank=slowest,
        slowdown=busy_s / median_s if ranks else None,
    )
