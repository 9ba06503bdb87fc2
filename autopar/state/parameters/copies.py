"""Masters' copies in 16 bits that stay on the device, so that calls need not cast.

A copy keeps its address, which CUDA graphs need. It is up to date while its master's notes name it.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.base.compat.tensors import CellTensor, copy_each_, is_lent, local_of
from autopar.base.notes import ShardNotes, note, notes_of, settle
from autopar.ops.kernels.library import may_read

_KEY = "_autopar_copy"
_IN_GRAPH = "_autopar_is_in_graph"
_leases: weakref.WeakSet[Lease] = weakref.WeakSet()


class Lease:
    """The copies of these masters. While a call holds it for its backward, nothing writes to them."""

    def __init__(self, masters: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> None:
        if note_capture(masters):
            self.copies = [settle(master).to(dtype) for master, dtype in zip(masters, dtypes, strict=True)]
            return
        stale = [
            (settle(master), dtype)
            for master, dtype in zip(masters, dtypes, strict=True)
            if (notes := notes_of(master)) is None or notes.copy is None or notes.copy.dtype != dtype
        ]
        if stale:
            sources = [master for master, _ in stale]
            copy_each_(writable(sources, [dtype for _, dtype in stale]), sources)
            note_renewed(sources)
        self.copies = [master.__dict__[_KEY] for master in masters]
        _leases.add(self)


def note_capture(masters: Sequence[Tensor]) -> bool:
    """Whether the user is capturing a CUDA graph. Its replays will go unseen, so no copy is trusted again."""
    is_capturing = not may_read(masters[0])
    if is_capturing:
        for master in masters:
            drop(settle(master)).__dict__[_IN_GRAPH] = True
    return is_capturing


def dtype_of(master: Tensor) -> torch.dtype | None:
    return None if (copy := master.__dict__.get(_KEY)) is None else copy.dtype


def with_copy(tensor: Tensor) -> list[Tensor]:
    """The memory that a parameter or buffer takes, found without using it."""
    shard = tensor.cell.local if isinstance(tensor, CellTensor) else local_of(tensor)
    copy = shard.__dict__.get(_KEY, (notes := notes_of(shard)) and notes.copy)
    return [shard] if copy is None else [shard, copy]


def drop(master: Tensor) -> Tensor:
    """For a call whose plan has no room for the copy."""
    master.__dict__.pop(_KEY, None)
    return master


def writable(masters: Sequence[Tensor], dtypes: Sequence[torch.dtype | None]) -> list[Tensor]:
    leased = {id(copy) for lease in _leases for copy in lease.copies}
    with torch.inference_mode(False):
        for master, dtype in zip(masters, dtypes, strict=True):
            if dtype_of(master) != dtype or id(master.__dict__[_KEY]) in leased:
                drop(master).__dict__[_KEY] = torch.empty_like(master, dtype=dtype)
    return [master.__dict__[_KEY] for master in masters]


def note_renewed(masters: Sequence[Tensor]) -> None:
    for master in masters:
        if not (is_lent(master) or _IN_GRAPH in master.__dict__):
            note(master, ShardNotes(copy=master.__dict__[_KEY]))
