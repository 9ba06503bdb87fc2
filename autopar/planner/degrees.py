"""The degrees that an expert would try."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from autopar.ir.graph import Joint
from autopar.ir.strategies import Degrees
from autopar.job.hardware.cluster import Cluster
from autopar.plan.options import Options
from autopar.planner.demands import Demands, demands
from autopar.planner.estimate import Estimator

MOST_MICROBATCHES = 512
FEWEST_POSITIONS = 1024
"""On a rank, under context parallelism, unless there are too few rows for all ranks."""


def likely_degrees(
    joint: Joint, cluster: Cluster, options: Options, keeps: Callable[[Degrees], bool]
) -> list[tuple[float, Degrees]]:
    """Each strategy that may fit, with its estimated seconds a step, the fastest first."""
    needs = demands(joint)
    estimate = Estimator(needs, cluster, options)
    timed = ((estimate(degrees), degrees) for degrees in filter(keeps, _all_degrees(needs, cluster, options)))
    return sorted((entry for entry in timed if entry[0] < math.inf), key=lambda entry: entry[0])


def _all_degrees(needs: Demands, cluster: Cluster, options: Options) -> Iterator[Degrees]:
    ranks, repeated = math.prod(cluster.shape), sum(block.is_repeated for block in needs.blocks)
    stages = [options.stages] if options.stages else [n for n in _divisors(ranks) if n <= max(repeated, 1)]
    for pp in stages:
        if ranks % pp:
            continue
        for dp, tp, cp in _data_degrees(needs, ranks // pp, cluster.network.ranks_per_host):
            experts = _divisors(math.gcd(dp * tp * cp, needs.experts)) if needs.experts else [1]
            for ep in (count for count in experts if count % tp == 0 or tp % count == 0):
                for count, schedule, chunks in _schedules(math.ceil(needs.rows / dp), pp, repeated, options):
                    # Pipelines have too many micro-batches to reduce gradients after each.
                    zeros = (0,) if dp * cp == 1 else (1, 3) if pp > 1 else (0, 2, 1, 3)
                    yield from (Degrees(dp, tp, pp, cp, ep, zero, count, schedule, chunks) for zero in zeros)


def _data_degrees(needs: Demands, ranks: int, per_host: int) -> list[tuple[int, int, int]]:
    """(dp, tp, cp). Only where no usual one gives every rank work are the others listed."""
    every = [(ranks // tp // cp, tp, cp) for tp in _divisors(ranks) for cp in _divisors(ranks // tp)]
    possible = [(dp, tp, cp) for dp, tp, cp in every if cp == 1 or needs.positions % (2 * cp) == 0 < needs.positions]
    busy = [(dp, tp, cp) for dp, tp, cp in possible if dp <= needs.rows]
    even = [(dp, tp, cp) for dp, tp, cp in busy if needs.heads % tp == 0 and tp <= max(per_host, 8)]
    usual = [(dp, tp, cp) for dp, tp, cp in even if cp == 1 or needs.positions >= cp * FEWEST_POSITIONS]
    return usual or even or busy or possible


def _schedules(rows: int, stages: int, repeated: int, options: Options) -> Iterator[tuple[int, str, int]]:
    """(micro-batches, schedule, chunks a stage) for a rank with so many rows."""
    doubling = (2**power for power in range(rows.bit_length()))
    even = (math.ceil(rows / size) for size in (1, 2, 3, 4, 6, 8))
    counts = [options.microbatches] if options.microbatches else sorted({*doubling, *even})
    for count in (n for n in counts if options.microbatches or min(stages, rows) <= n <= MOST_MICROBATCHES):
        if stages == 1:
            yield count, "1f1b", 1
            continue
        for schedule in [options.schedule] if options.schedule else ["1f1b", "interleaved", "zero-bubble"]:
            if schedule != "interleaved":
                yield count, schedule, 1
            has_rounds = count % stages == 0 or options.schedule == "interleaved"
            if schedule in ("interleaved", "zero-bubble") and has_rounds:
                yield from ((count, schedule, chunks) for chunks in (2, 4) if stages * chunks <= repeated)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
