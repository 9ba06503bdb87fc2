"""A rank's file in host memory, for a thread to write while training goes on.

Touching new pages is the slow part of making one, and pinning them is slower still. So several threads copy, through
small pinned blocks, into huge pages. A GPU's next snapshot gets the same pages, unless the kernel has needed them.
"""

from __future__ import annotations

import logging
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from autopar.base.allocation import available_memory, usable_cores
from autopar.base.units import format_bytes
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.state.checkpoint.files import Contents, header_of

_BLOCK_BYTES = 8 << 20
_MAX_COPIERS = 16
_USABLE_SHARE = 0.8
_MADV_FREE, _MADV_HUGEPAGE = 8, 14
"""Linux's numbers. A Python that was built for old systems lacks their names."""
_MADV_WIPEONFORK = 18
"""A data loader's worker would otherwise hold on to the pages."""
_spare: list[mmap.mmap] = []


def has_room(parts: dict[str, Tensor], budget_bytes: float, comm: Comm | None) -> bool:
    """Whether every rank's snapshot fits what is left of its budget, and its share of what the host has free."""
    hosts = comm.lanes.host.hosts if comm and comm.lanes.host else None
    share = _USABLE_SHARE / (hosts.count(hosts[comm.index]) if comm and hosts else 1)
    needed_bytes = sum(part.nbytes for part in parts.values())
    if needed_bytes > share * available_memory():
        _spare.clear()
    room_bytes, limit = min((budget_bytes, "`host_memory` leaves"), (share * available_memory(), "the host has"))
    if needed_bytes > room_bytes:
        text = "A snapshot takes %s, and %s %s for it, so training waits for the save."
        logging.getLogger("autopar").warning(text, format_bytes(needed_bytes), limit, format_bytes(int(room_bytes)))
    return agreement.on_all_ranks(comm, "making room for a snapshot", needed_bytes <= room_bytes)


def take_snapshot(parts: dict[str, Tensor], recurs: bool) -> Contents:
    """The file's bytes, as they are now. If it ``recurs``, the memory is kept once they have been read."""
    header, order = header_of(parts)
    size_bytes = sum(part.nbytes for part in parts.values())
    region = _region(size_bytes)
    for device in {part.device for part in parts.values() if part.is_cuda}:
        torch.cuda.synchronize(device)
    blocks, offset = [], 0
    for part in (parts[name].detach() for name in order if parts[name].numel()):
        if part.is_contiguous():
            part = part.view(-1)
        for block in part.split(max(_BLOCK_BYTES // part[0].nbytes, 1)):
            blocks.append((np.frombuffer(region, np.uint8, block.nbytes, offset), block))
            offset += block.nbytes
    with ThreadPoolExecutor(min(usable_cores(), _MAX_COPIERS)) as pool:
        list(pool.map(_copy, *zip(*blocks, strict=True)))
    return _read_once(header, region, size_bytes, recurs)


def _region(size_bytes: int) -> mmap.mmap:
    if _spare and size_bytes <= len(_spare[0]):
        return _spare.pop()
    _spare.clear()
    region = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                region.madvise(advice)
    return region


def _copy(target: np.ndarray, source: Tensor) -> None:
    if source.is_cuda:
        with torch.cuda.device(source.device):  # A new thread would open the first GPU.
            pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source)
        target[:] = pinned.view(-1).view(torch.uint8).numpy()  # Torch's copy would start threads of its own.
    else:
        torch.frombuffer(target, dtype=source.dtype).view(source.shape).copy_(source)


def _read_once(header: bytes, region: mmap.mmap, size_bytes: int, recurs: bool) -> Contents:
    yield header
    with memoryview(region)[:size_bytes] as view:
        yield view
    if recurs and sys.platform == "linux":
        with suppress(OSError):
            region.madvise(_MADV_FREE)
            _spare.append(region)
