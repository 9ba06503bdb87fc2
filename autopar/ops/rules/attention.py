"""Attention. Its sequence is split by an algorithm, or exchanged for heads by the layout converter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import sympy

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Size, divide, plain, product
from autopar.ops.kernels.attention import TENSORS, attention, attention_backward
from autopar.ops.kernels.attention.context import Sharing, shared_attention, shared_attention_backward
from autopar.ops.kernels.attention.local import AttentionSettings
from autopar.ops.kernels.library import wide
from autopar.ops.rules.algorithm import Algorithm, Expansion, PartResult, RuntimeArg, Traffic, Work
from autopar.ops.rules.letters import equation_of, present
from autopar.ops.rules.rank import borders_of
from autopar.ops.rules.rule import Call, Local, Rule, rule

_MASKED_COST = 1.5
"""How much longer a score takes under a window or groups than in torch's own causal kernels."""


def _parts(call: Call) -> tuple[TensorMeta, TensorMeta, TensorMeta, AttentionSettings]:
    query, key, value = call.args[call.target is attention_backward :][:3]
    return query, key, value, AttentionSettings(*call.args[TENSORS[call.target] :])


def _flops(call: Call, query_shape: Sequence[Size]) -> Size:
    """For these queries, each with the average number of keys."""
    _, key, value, settings = _parts(call)
    low, high = settings.pattern[:2]
    keys = key.shape[2]
    if call.count:  # Joined rows have groups longer than their slots. Others cost no more than without groups.
        keys = math.ceil(call.count * _MASKED_COST)
        keys = keys if settings.joins_rows else plain(sympy.Min(keys, key.shape[2]))
    twice_seen = product((keys, (low is None) + (high is None)))
    if low is not None and high is not None:
        width = 2 * max(high - low + 1, 1)
        twice_seen = plain(sympy.Min(math.ceil(width * _MASKED_COST), keys * (1 if high <= 0 else 2)))
    flops = product((*query_shape[:3], twice_seen, query_shape[3] + value.shape[3]))
    return product((flops, 5)) // 2 if call.target is attention_backward else flops


@rule(attention, attention_backward)
def _attention(call: Call) -> Rule | None:
    query, key, _, settings = _parts(call)
    groups, mask = divide(query.shape[1], key.shape[1]), settings.mask
    if groups is None:
        return None
    # Query heads are (kv g). Where g is split, each rank holds the whole key head and a part of its gradient.
    heads, key_heads = ("kv", "kv") if groups == 1 else ("g", "_") if key.shape[1] == 1 else ("(kv g)", "kv")
    q, k, lse, m = f"b {heads} q _", f"b {key_heads} k _", f"b {heads} q", ""
    if mask is not None:
        m = " ".join(x if mask.shape[i] == query.shape[i] else "_" for i, x in enumerate(("b", heads, "q"))) + " _"
    masks = present((mask, m), (settings.query_groups, "b _"), (settings.key_groups, "b _"))
    if call.target is attention:
        equation, scratch = equation_of([q, k, k, *masks], [q, lse]), 0.25 if settings.pattern.is_plain else 1.0
    else:
        equation, scratch = equation_of([q, q, k, k, q, lse, *masks], [q, k, k, m * settings.mask_gradient]), 4.0
    return Rule(
        equation,
        contiguous=["q", "k", *"b" * settings.joins_rows],
        grouped_rows="b" if settings.joins_rows else None,
        algorithms=[_GATHERED, _RING] if mask is None and settings.hidden is None else [_GATHERED],
        only_paired=["q", "k"],
        meanings={x: "sequence" for x, meta in (("q", query), ("k", key)) if meta.shape[2] != 1},
        flops=_flops(call, query.shape),
        kind="attention",
        scratch=scratch,
    )


def _expand(is_ring: bool, local: Local, expansion: Expansion) -> list[PartResult | None]:
    query, key, _, settings = _parts(local.call)
    is_balanced = settings.pattern.low is None and settings.pattern.high is not None
    borders = borders_of(local, "q", query.shape[2]), borders_of(local, "k", key.shape[2])
    unit = product(full for full, _, _ in local.pieces("k")[1:])
    sharing = Sharing(is_ring, is_balanced, local.axes("q"), *borders, unit)
    function = shared_attention if local.call.target is attention else shared_attention_backward
    work = _work(local.at((0,) * len(local.mesh)), sharing)
    return expansion.add(function, RuntimeArg.COMM, list(sharing), *local.args, results=local.results(), work=work)  # type: ignore[arg-type]


def _work(local: Local, sharing: Sharing) -> Work:
    query, _, _, settings = _parts(local.call)
    is_backward, itemsize = local.call.target is attention_backward, query.dtype.itemsize
    query_shape, key_shape, value_shape = (local.operand_shape(is_backward + i) for i in range(3))
    query_bytes = product((*query_shape, itemsize))
    pair_bytes = product((*key_shape[:3], key_shape[3] + value_shape[3], itemsize))
    widening = wide(query.dtype).itemsize // itemsize
    ranks = math.prod(local.mesh[axis] for axis in sharing.axes)
    traffic = []
    if sharing.is_balanced:  # Half of each tensor goes to another rank, and half of each result comes back.
        swapped = (query_bytes + (pair_bytes if sharing.is_ring else 0)) * (2 if is_backward else 1)
        traffic += [Traffic("send", axis, swapped) for axis in sharing.axes]
    if sharing.is_ring:
        rounds: Size = ranks
        if (low := settings.pattern.low) is not None and (high := settings.pattern.high) is not None:
            reach = sum(sympy.ceiling(sympy.S(max(end, 0)) / sympy.Max(key_shape[2], 1)) for end in (-low, high))
            rounds = plain(sympy.Min(ranks, 1 + reach))
        sent = pair_bytes * (rounds - 1 + (rounds * widening if is_backward else 0))
        share = 1
        for axis in reversed(sharing.axes):  # An outer axis takes a hop once the inner ones have gone round.
            traffic.append(Traffic("send", axis, sent // share, is_overlapped=True))
            share *= local.mesh[axis]
        blocks, held_bytes = ranks * (1 + sharing.is_balanced), pair_bytes * (3 + 3 * widening * is_backward)
    else:
        whole_bytes = pair_bytes
        for axis in reversed(sharing.axes):
            whole_bytes = whole_bytes * local.mesh[axis]
            kinds = ("all_gather", "reduce_scatter")[: 1 + is_backward]
            traffic += [Traffic(kind, axis, whole_bytes // 2, 2) for kind in kinds]  # type: ignore[arg-type]
        blocks, held_bytes = 1 + 3 * sharing.is_balanced, whole_bytes * (2 + (2 + widening) * is_backward)
    return Work(
        flops=_flops(local.call, query_shape),
        moved_bytes=(query_bytes * (2 + 2 * widening) + pair_bytes) * (1 + blocks // 2) * (1 + is_backward),
        dtype=query.dtype,
        kind="attention",
        kernels=blocks,
        scratch_bytes=held_bytes + query_bytes * (widening + (7 if is_backward else 3)),
        traffic=tuple(traffic),
    )


_GATHERED = Algorithm("gathered keys", partial(_expand, False), pair=("q", "k"))
_RING = Algorithm("ring", partial(_expand, True), pair=("q", "k"))
