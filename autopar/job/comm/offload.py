"""The two ends of a transfer whose masters are offloaded: copies between the host and the device."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from contextlib import nullcontext

import torch
from torch import Tensor

from autopar.base.allocation import shared_cores, usable_cores
from autopar.base.compat.tensors import is_lent, norms_of, version_of
from autopar.base.notes import ShardNotes, awaited, note, settle
from autopar.job.comm.lanes import Lanes
from autopar.job.pinned import host_empty

_PLACE = "_autopar_place"
_places = itertools.count()
_stores: deque[tuple[torch.cuda.Event, list[Tensor]]] = deque()
"""Host memory that the device may still be writing, and that must not serve another tensor yet."""


def update_threads(lanes: Lanes) -> int:
    """How many threads a rank's host update takes. Beside a GPU it leaves a core of its share to launch kernels.

    torchrun sets one thread for every rank, which says nothing about what the host can do.
    """
    asked = torch.get_num_threads()
    if lanes.device.type == "cpu":
        return asked
    hosts = lanes.host.hosts if lanes.host else (0,)
    spare = max(_share_of_cores(hosts.count(hosts[lanes.index if lanes.host else 0])) - 1, 1)
    return spare if asked == 1 else min(asked, spare)


@functools.cache
def _share_of_cores(ranks: int) -> int:
    return min(usable_cores(), shared_cores() // ranks)


def load(
    masters: list[Tensor], device: torch.device, dtype: torch.dtype, keeps: bool, home: torch.cuda.Stream | None
) -> tuple[list[Tensor], bool]:
    """Copies on the device, and whether any had to cross the link. Each waits for its own master's update alone.

    With ``keeps`` a copy stays in its master's notes, so whatever may change the master drops it. Copies lie in the
    memory of the ``home`` stream: what a side stream has freed is of no use to gradients and activations.
    """
    copies, has_crossed = [], False
    for master in masters:
        vars(master).setdefault(_PLACE, next(_places))
        notes = awaited(master) or ShardNotes()
        if (copy := notes.copy) is None or copy.dtype != dtype:
            cast = notes.cast if notes.cast is not None and notes.cast.dtype == dtype else None
            source, has_crossed = settle(master) if cast is None else cast, True
            with torch.cuda.stream(home) if home else nullcontext():
                copy = torch.empty_like(source, dtype=dtype, device=device)
            # Torch would cast on the host.
            copy.copy_(source if source.dtype == dtype else source.to(device, non_blocking=True), non_blocking=True)
            if keeps and not is_lent(master):
                note(master, ShardNotes(copy=copy, cast=cast))
        copies.append(copy)
    return copies, has_crossed


def place_in_forward(master: Tensor) -> float:
    """Masters that are loaded earlier have lower places."""
    return getattr(master, _PLACE, math.inf)


def store(gradients: list[Tensor], device: torch.device) -> list[Tensor]:
    """Copies on the host, with the norms that the device takes in passing. Only their readers wait for them."""
    while _stores and _stores[0][0].query():
        _stores.popleft()
    copies = [host_empty(x.shape, x.dtype, device, recurs=True).copy_(x, non_blocking=True) for x in gradients]
    norms, wait = norms_of(gradients), None
    if device.type == "cuda":
        _stores.append((end := torch.cuda.Event(blocking=True), copies))
        end.record()
        wait = end.synchronize
    for copy, norm in zip(copies, norms, strict=True):
        note(copy, ShardNotes(wait, norm=norm, version=version_of(copy)))
    return list(copies)


def keep(gradients: list[Tensor], device: torch.device) -> list[Tensor]:
    """Room on the host, to which each gradient goes only when it is needed there."""
    rooms = [host_empty(x.shape, x.dtype, device, recurs=True) for x in gradients]
    for room, gradient in zip(rooms, gradients, strict=True):
        note(room, ShardNotes(on_device=gradient))
    return rooms
