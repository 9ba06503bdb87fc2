"""One call's real tokens: where each row has them, and which slots they get."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from autopar.ir.packing import ROW_GROUPS, Mark, Packing, fullest
from autopar.job.comm import agreement
from autopar.runtime.batch.join import Batch

Spans: TypeAlias = np.ndarray
"""Of shape (packings, 2, rows): where the real tokens of each row of the whole batch start, and their number.
The start is -1 in a row that lacks the packing's ``sight``."""


def spans_of(packings: Sequence[Packing], leaves: Sequence[Tensor], batch: Batch | None) -> Spans:
    """A collective call, if there is a ``batch``. It waits for the device, if the inputs lie there."""
    own = np.stack([_own_spans(packing, leaves, batch) for packing in packings])
    if batch is None or batch.comm.size == 1:
        return own
    told = agreement.gather(batch.comm, "counting real tokens", own.T.astype(np.int32).tobytes())
    return np.frombuffer(b"".join(told), np.int32).reshape(-1, 2, len(packings)).T.astype(np.int64)


def is_blind(spans: Spans) -> bool:
    return bool((spans[:, 0] < 0).any())


def _own_spans(packing: Packing, leaves: Sequence[Tensor], batch: Batch | None) -> np.ndarray:
    rows, length = len(leaves[packing.leaf]), (batch.shapes[packing.leaf] if batch else leaves[packing.leaf].shape)[1]

    @functools.cache
    def values(leaf: int) -> np.ndarray:
        found = np.full((rows, length), batch.spec.padded.get(leaf, 0) if batch else 0, dtype=np.float64)
        if rows:
            found[:, : leaves[leaf].shape[1]] = leaves[leaf].detach().cpu().double().numpy()
        return found

    @functools.cache
    def marked(mark: Mark) -> np.ndarray:
        found = np.zeros((rows, length), dtype=bool)
        found[:, : max(length - mark.shift, 0)] = values(mark.leaf)[:, mark.shift :] != mark.padding
        return found

    is_real, each = np.any([marked(mark) for mark in packing.kept.marks], 0), np.arange(rows)
    is_real[:, 0] |= packing.kept.keeps_start
    for pick, mark in packing.kept.picks:
        if pick == "last":
            is_real[:, 0] |= ~marked(mark).any(1)
        else:
            is_real[each, (values(mark.leaf).sum(1).astype(np.int64) - 1) % length] = True
    start = is_real.argmax(1)
    count = (length - is_real[:, ::-1].argmax(1) - start) * is_real.any(1)
    sees = np.ones(rows, dtype=bool)
    for sight, mark in packing.kept.sight:
        shown = marked(mark)[each, start] if sight == "first" else marked(mark).sum(1)
        sees &= shown >= (1 if sight == "one" else count if sight == "all" else count > 0)
    return np.stack([np.where(sees, start, -1), count])


class Slots(NamedTuple):
    """Where one call's tokens lie."""

    spans: Spans
    borders: tuple[int, ...]
    parts: tuple[int, ...]
    """The borders of the micro-batches, if each has its own widths. Otherwise those of the batch."""

    def least_widths(self) -> np.ndarray:
        """For each packing, those of the parts."""
        return np.ceil(fullest(self.spans[:, 1], self.borders, self.parts)).astype(np.int64).clip(1)

    def inputs(self, number: int, width: int, rows: range, device: torch.device) -> Sequence[Tensor]:
        """``Packing.inputs`` for some of the rows. Past a part's own width, each of its rows has fillers."""
        (starts, lengths), borders = self.spans[number], np.array(self.borders)
        before, own = np.concatenate([[0], lengths.cumsum()]), np.array(rows, dtype=np.int64)[:, None]
        group, slots, used = borders.searchsorted(own, "right"), np.arange(width), np.array(width)
        first, end = borders[group - 1], borders[group]
        if len(self.parts) > 2:
            used = self.least_widths()[number][np.searchsorted(self.parts, own, "right") - 1]
        token = np.where(slots < used, before[first] + (own - first) * used + slots, before[end])
        row = np.minimum(before.searchsorted(token, "right"), end) - 1
        position = np.where(token < before[end], starts[row] + token - before[row], -1)
        return torch.from_numpy(np.stack([row - own, position, row * ROW_GROUPS])).to(device).unbind()
