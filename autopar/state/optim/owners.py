"""Updates that need whole tensors, shared out: in each round, every rank puts one parameter together and updates it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.ir.layout.spec import MeshShape, ShardingSpec, coordinate_of
from autopar.job.comm.communicator import Comm
from autopar.state.tensors.dtensors import local_of
from autopar.state.tensors.placements import storage_spec

Window = tuple[slice, ...]


def collect(tensors: Sequence[Tensor | None], comm: Comm) -> Tensor | None:
    """Rank k gets ``tensors[k]`` whole, if there is one. Plain tensors are equal on all ranks."""
    own = tensors[comm.index] if comm.index < len(tensors) else None
    outgoing = [
        local_of(t) if isinstance(t, DTensor) and _is_source(t, comm.index, owner) else None
        for owner, t in enumerate(tensors)
    ]
    if not any(isinstance(tensor, DTensor) for tensor in tensors):
        return own
    if not isinstance(own, DTensor):
        _exchange(outgoing, [], comm)
        return own
    whole = torch.empty(own.shape, dtype=own.dtype, device=own.device)
    windows = [_window(own, rank) if _is_source(own, rank, comm.index) else None for rank in range(comm.size)]
    _exchange(outgoing, [None if window is None else whole[window] for window in windows], comm)
    return whole


def hand_back(whole: Tensor | None, tensors: Sequence[Tensor | None], comm: Comm) -> None:
    """The reverse of ``collect``: every copy of every part is overwritten."""
    if all(tensor is None for tensor in tensors):
        return
    outgoing: list[Tensor | None] = []
    if whole is not None:
        windows = [_window(tensors[comm.index], rank) for rank in range(comm.size)]
        outgoing = [None if window is None else whole[window] for window in windows]
    _exchange(outgoing, [None if tensor is None else local_of(tensor) for tensor in tensors], comm)


def _exchange(outgoing: Sequence[Tensor | None], incoming: Sequence[Tensor | None], comm: Comm) -> None:
    """Send a tensor or nothing to each rank, and fill a tensor or nothing from each."""
    sent, received = ([0 if t is None else t.nbytes for t in side] for side in (outgoing, incoming))
    sent, received = ([*counts, *[0] * (comm.size - len(counts))] for counts in (sent, received))
    data = torch.empty(sum(sent), dtype=torch.uint8, device=comm.device)
    for tensor, room in zip(outgoing, data.split(sent), strict=False):
        if tensor is not None and len(room):
            room.copy_(tensor.contiguous().view(-1).view(torch.uint8))
    for tensor, room in zip(incoming, comm.exchange_rows(data, sent, received).split(received), strict=False):
        if tensor is not None and len(room):
            aligned = room.clone() if room.storage_offset() % tensor.itemsize else room
            tensor.copy_(aligned.view(tensor.dtype).view(tensor.shape))


def _window(tensor: Tensor | None, rank: int) -> Window | None:
    if not isinstance(tensor, DTensor):
        return ()
    return _windows(storage_spec(tensor), tuple(tensor.shape), tuple(tensor.device_mesh.shape))[rank]


@lru_cache(maxsize=256)
def _windows(spec: ShardingSpec, shape: tuple[int, ...], mesh: MeshShape) -> list[Window | None]:
    return [
        tuple(slice(start, start + length) for start, length in spec.box(shape, mesh, place))
        if spec.is_held_at(place)
        else None
        for place in numpy.ndindex(mesh)
    ]


def _is_source(tensor: DTensor, rank: int, owner: int) -> bool:
    """Of the copies of a part, the one that is nearest to the owner is sent."""
    spec, mesh = storage_spec(tensor), tuple(tensor.device_mesh.shape)
    ours, wanted = coordinate_of(rank, mesh), list(coordinate_of(owner, mesh))
    if not spec.is_held_at(tuple(wanted)):
        wanted[0] = spec.stages[0]
    return all(a == b for axis, (a, b) in enumerate(zip(ours, wanted, strict=True)) if axis not in spec.split_axes)
