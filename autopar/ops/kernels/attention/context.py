"""Context parallelism: attention on ranks that each hold one range of the queries and of the keys.

Keys either pass from rank to rank in a ring, or are gathered. Results over ranges of keys merge by their logsumexp.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.job.comm.communicator import Comm
from autopar.ops.kernels.attention import dense, local
from autopar.ops.kernels.attention.backends import AttentionInputs, Gradients, empty_gradient
from autopar.ops.kernels.attention.local import AttentionSettings
from autopar.ops.kernels.attention.patterns import BLIND_LSE, Pattern
from autopar.ops.kernels.attention.ring import Ring, Runs, held_runs, needed_shifts
from autopar.ops.kernels.library import wide


class Sharing(NamedTuple):
    """How the ranks of some mesh axes share a call."""

    is_ring: bool
    is_balanced: bool
    axes: Sequence[int]
    query_borders: Sequence[int]
    """Where each rank's piece starts, and where the last ends."""
    key_borders: Sequence[int]
    key_unit: int
    """The keys are cut in multiples of this."""


def _within(runs: Runs) -> Iterator[tuple[range, int]]:
    """Each run, and how far its positions are ahead of their place in the rank's tensor."""
    start = 0
    for run in runs:
        yield run, run.start - start
        start += len(run)


def _blocks(
    p: AttentionInputs, pattern: Pattern, queries: Runs, keys: Runs
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], AttentionInputs, Pattern]]:
    """Indices of the queries and keys that see each other, with their problem and its pattern."""
    if p.dropout:  # Only the plain kernel can replay the draws of several calls.
        p = p._replace(kernels=dense.ONLY_PLAIN)
    for query_run, query_lead in _within(queries) if p.query.numel() else ():
        for key_run, key_lead in _within(keys):
            # Torch's causal kernels want the first query at the first key.
            diagonal = max(query_run.start - key_run.start, 0) if pattern.is_plain and pattern.high == 0 else 0
            for part in (key_run[:diagonal], key_run[diagonal:]):
                q, k = pattern.trimmed(query_run, part) if pattern.hidden is None else (query_run, part)
                if q and k:
                    at = (slice(None), slice(None), slice(q.start - query_lead, q.stop - query_lead))
                    at_keys = (slice(None), slice(None), slice(k.start - key_lead, k.stop - key_lead))
                    block = p._replace(query=p.query[at], key=p.key[at_keys], value=p.value[at_keys])
                    yield at, at_keys, block, pattern.within(q, k)


class _SharedCall:
    def __init__(self, comm: Comm, sharing: Sequence[Any], settings: Sequence[Any]) -> None:
        self.sharing, self.settings = Sharing(*sharing), AttentionSettings(*settings)
        is_ring, is_balanced, axes, query_borders, key_borders, _ = self.sharing
        self.ring = Ring(comm, axes)
        queries = held_runs(query_borders, is_balanced)
        self.queries = queries[self.ring.number]
        self.keys = held_runs(key_borders, is_balanced) if is_ring else ((range(key_borders[-1]),),) * len(queries)
        band = Pattern(*self.settings.pattern[:2])
        self.home = (0,) * len(axes)
        self.shifts = needed_shifts(self.ring.shape, queries, self.keys, band) if is_ring else [self.home]

    def swap_queries(self, *tensors: Tensor, is_back: bool = False) -> list[Tensor]:
        if not self.sharing.is_balanced:
            return list(tensors)
        return self.ring.swap_halves(list(tensors), self.sharing.query_borders, is_back)

    def spread_keys(self, *tensors: Tensor, is_back: bool = False) -> list[Tensor]:
        """To where the first round wants them; ``is_back`` takes their gradients the other way."""
        borders, unit = self.sharing.key_borders, self.sharing.key_unit
        if not self.sharing.is_ring:
            return [(self.ring.scatter_sums if is_back else self.ring.gather)(x, borders, unit) for x in tensors]
        return self.ring.swap_halves(list(tensors), borders, is_back) if self.sharing.is_balanced else list(tensors)

    def rounds(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[AttentionInputs, Iterator[Any]]]:
        """The blocks of each round. The next round's keys travel meanwhile."""
        pair = self.spread_keys(key, value)
        for shift, following in zip(self.shifts, [*self.shifts[1:], self.shifts[-1]], strict=True):
            arrival = self.ring.pass_on(pair, self.keys, shift, following)
            p = self.settings.problem(query, *pair)
            yield p, _blocks(p, self.settings.pattern, self.queries, self.keys[self.ring.origin(shift)])
            pair = arrival()


def shared_attention(
    comm: Comm, sharing: Sequence[Any], query: Tensor, key: Tensor, value: Tensor, *settings: Any
) -> list[Tensor]:
    call = _SharedCall(comm, sharing, settings)
    (query,) = call.swap_queries(query)
    batch, heads, length, _ = query.shape
    lse = query.new_full((batch, heads, length), BLIND_LSE, dtype=wide(query.dtype))
    out = lse.new_zeros((batch, length, heads, value.shape[3])).transpose(1, 2)
    is_merged = call.sharing.is_ring or (call.settings.mask is None and call.settings.hidden is None)
    for _, blocks in call.rounds(query, key, value):
        for at, _, block, pattern in blocks:
            own_out, own_lse = local.forward(block, pattern)
            if is_merged:
                share = (own_lse - lse[at]).sigmoid_().unsqueeze(-1)
                out[at].mul_(1 - share).addcmul_(own_out, share)
                lse[at] = torch.logaddexp(lse[at], own_lse)
            else:  # Under a finite mask, a logsumexp may be lower than that of no key at all.
                out[at], lse[at] = own_out, own_lse
    return call.swap_queries(out.to(query.dtype), lse, is_back=True)


def shared_attention_backward(
    comm: Comm, sharing: Sequence[Any], grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor,
    lse: Tensor, *settings: Any,
) -> Gradients:  # fmt: skip
    call = _SharedCall(comm, sharing, settings)
    grad, query, out, lse = call.swap_queries(grad, query, out, lse)
    d_query = empty_gradient(query, lse.dtype).zero_()
    d_mask = torch.zeros_like(call.settings.mask) if call.settings.mask_gradient else None
    earlier: Any = list  # The gradients of the keys follow them, a round behind.
    ways = zip(call.shifts, [*call.shifts[1:], call.home], strict=True)
    for (p, blocks), way in zip(call.rounds(query, key, value), ways, strict=True):
        sums = [empty_gradient(x, lse.dtype).zero_() for x in (p.key, p.value)]
        for at, at_keys, block, pattern in blocks:
            own_query, *own_keys, d_mask = local.backward(block, pattern, grad[at], out[at], lse[at])
            d_query[at].add_(own_query)
            for total, own in zip(sums, own_keys, strict=True):
                total[at_keys].add_(own)
        for total, passed in zip(sums, earlier(), strict=False):
            total.add_(passed)
        earlier = call.ring.pass_on(sums, call.keys, *way)
    d_key, d_value = call.spread_keys(*(x.to(key.dtype) for x in earlier()), is_back=True)
    return call.swap_queries(d_query.to(query.dtype), is_back=True)[0], d_key, d_value, d_mask
