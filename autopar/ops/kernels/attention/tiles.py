"""Attention under a pattern, as calls of torch's kernels on the tiles of the score matrix that are not hidden."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar.ops.kernels.attention import dense
from autopar.ops.kernels.attention.backends import AttentionInputs, Gradients, empty_gradient, empty_output
from autopar.ops.kernels.attention.patterns import BLIND_LSE, Pattern
from autopar.ops.kernels.library import may_read, wide

_QUERIES_AT_ONCE = {"cpu": 128, "cuda": 1024}
_ONE_TILE_SCORES = {"cpu": 2**14, "cuda": 2**22}
"""Rows with no more scores than this run together, under a mask."""
_ALL = slice(None)


class Tile(NamedTuple):
    """Tiles share no query."""

    rows: slice
    queries: range
    keys: range
    is_mixed: bool
    """Whether its groups may differ."""


def _cut(pattern: Pattern, tile: Tile, step: int) -> Iterator[Tile]:
    """Into tiles that need no mask, or a small one."""
    queries, keys = pattern.trimmed(tile.queries, tile.keys)
    is_plain = not tile.is_mixed and Pattern(pattern.low, pattern.high).within(queries, keys).is_plain
    step = max(len(queries), 1) if is_plain else step
    for start in range(0, len(queries), step):
        yield Tile(tile.rows, *pattern.trimmed(queries[start : start + step], keys), tile.is_mixed)


def _documents(rows: slice, query_groups: np.ndarray, key_groups: np.ndarray, shortest: int) -> Iterator[Tile]:
    """A tile for each run of queries of one group. Short runs, and those whose keys are scattered, share tiles."""
    names, firsts, counts = np.unique(key_groups, return_index=True, return_counts=True)
    stops = len(key_groups) - np.unique(key_groups[::-1], return_index=True)[1]
    spans = dict(zip(names.tolist(), np.stack([firsts, stops, counts], 1).tolist(), strict=True))
    borders = [0, *(np.flatnonzero(query_groups[1:] != query_groups[:-1]) + 1).tolist(), len(query_groups)]
    runs = []
    for start, stop in pairwise(borders):
        if span := spans.get(int(query_groups[start])):
            runs.append(Tile(rows, range(start, stop), range(*span[:2]), span[1] - span[0] != span[2]))
    for place, group in groupby(runs, lambda run: len(run.queries) < shortest and 1 + run.queries[0] // shortest):
        near = list(group)
        if place and len(near) > 1:
            keys = range(min(run.keys.start for run in near), max(run.keys.stop for run in near))
            near = [Tile(rows, range(near[0].queries.start, near[-1].queries.stop), keys, True)]
        yield from near


def _with_blind(tiles: list[Tile], whole: Tile, step: int) -> Iterator[Tile]:
    """Under a finite mask, the queries that may see no key get all."""
    reached = 0
    for tile in [*(tile for tile in tiles if not tile.is_mixed), None]:
        gap = range(reached, tile.queries.start if tile else whole.queries.stop)
        yield from (whole._replace(queries=gap[start : start + step]) for start in range(0, len(gap), step))
        if tile:
            yield tile
            reached = tile.queries.stop


def tiles_of(p: AttentionInputs, pattern: Pattern) -> list[Tile]:
    device = "cuda" if p.query.is_cuda else "cpu"
    step, query_groups, key_groups = _QUERIES_AT_ONCE[device], pattern.query_groups, pattern.key_groups
    whole = Tile(_ALL, range(p.query.shape[2]), range(p.key.shape[2]), key_groups is not None)
    if len(whole.queries) * len(whole.keys) <= _ONE_TILE_SCORES[device]:
        return [whole]
    by_rows: dict[tuple[int | None, int | None], list[Tile]] = {(None, None): [whole]}
    if query_groups is not None and key_groups is not None and may_read(key_groups):
        groups = [x.cpu().expand(len(p.query), -1).numpy() for x in (query_groups, key_groups)]
        is_shared = all((x == x[:1]).all() for x in groups)
        rows = [_ALL] if is_shared else [slice(row, row + 1) for row in range(len(p.query))]
        by_rows = {(r.start, r.stop): list(_documents(r, groups[0][r][0], groups[1][r][0], step // 2)) for r in rows}
    found: list[Tile] = []
    for bounds, documents in by_rows.items():
        cut = [tile for document in documents for tile in _cut(pattern, document, step)]
        found += cut if pattern.hidden is None else _with_blind(cut, whole._replace(rows=slice(*bounds)), step)
    return found


def _of(x: Tensor, rows: slice, span: range) -> Tensor:
    return x[rows, :, span.start : span.stop]


def _problems(p: AttentionInputs, pattern: Pattern) -> Iterator[tuple[Tile, AttentionInputs, Tensor | None]]:
    """Each tile's problem, and which of its queries see no key."""
    tiles = tiles_of(p, pattern)
    if p.dropout and len(tiles) > 1:  # Only the plain kernel can replay the draws of several calls.
        p = p._replace(kernels=dense.ONLY_PLAIN)
    for tile in tiles:
        rows, queries, keys, is_mixed = tile
        own = (pattern if is_mixed else Pattern(pattern.low, pattern.high)).within(queries, keys, rows)
        mask = blind = None
        if not own.is_plain:
            mask = own.seen(len(queries), len(keys), p.query.device)
            if own.hidden is not None:
                dtype = p.query.dtype if own.hidden >= torch.finfo(p.query.dtype).min else wide(p.query.dtype)
                mask = torch.where(mask, mask.new_zeros((), dtype=dtype), own.hidden)
            elif is_mixed or own.trimmed(range(len(queries)), range(len(keys)))[0] != range(len(queries)):
                blind = ~mask.any(-1)
        tensors = _of(p.query, rows, queries), _of(p.key, rows, keys), _of(p.value, rows, keys)
        yield tile, AttentionInputs._make([*tensors, mask, p.dropout, mask is None and own.high == 0, *p[6:]]), blind


def forward(p: AttentionInputs, pattern: Pattern) -> tuple[Tensor, Tensor]:
    out = empty_output(p.query, p.value).zero_()
    lse = p.query.new_full(p.query.shape[:3], BLIND_LSE, dtype=wide(p.query.dtype))
    for (rows, queries, _, _), problem, blind in _problems(p, pattern):
        own_out, own_lse = dense.forward(problem)
        _of(out, rows, queries).copy_(own_out if blind is None else own_out.masked_fill_(blind[..., None], 0))
        _of(lse, rows, queries).copy_(own_lse if blind is None else own_lse.masked_fill_(blind, BLIND_LSE))
    return out, lse


def backward(p: AttentionInputs, pattern: Pattern, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    d_query = empty_gradient(p.query).zero_()
    d_key, d_value = (empty_gradient(x, wide(x.dtype)).zero_() for x in (p.key, p.value))
    for (rows, queries, keys, _), problem, blind in _problems(p, pattern):
        own_grad, own_out, own_lse = (_of(x, rows, queries) for x in (grad, out, lse))
        own_lse = own_lse if blind is None else own_lse.masked_fill(blind, -BLIND_LSE)
        gradients = dense.backward(problem, own_grad, own_out, own_lse)
        _of(d_query, rows, queries).copy_(gradients[0])
        _of(d_key, rows, keys).add_(gradients[1])
        _of(d_value, rows, keys).add_(gradients[2])
    return d_query, d_key.to(p.key.dtype), d_value.to(p.value.dtype), None
