"""Norms over tensors in any mix of layouts and devices, equal on all ranks."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from autopar.base.compat.tensors import dtensor_spec, is_lent, multiply_each_, norms_of, version_of
from autopar.base.notes import ShardNotes, awaited, notes_of, renote
from autopar.job.comm.communicator import Comm
from autopar.state.tensors.dtensors import local_values
from autopar.state.tensors.interface import to_global
from autopar.state.tensors.placements import OnStages
from autopar.state.tensors.whole.ranks import before_use
from autopar.state.tensors.whole.tensor import WholeDTensor


@torch.no_grad()
def total_norm(tensors: Sequence[Tensor], order: float = 2.0, dtype: torch.dtype | None = None) -> Tensor:
    """The norm of all elements, with replicas counted once, as a plain tensor. Plain tensors count as replicated."""
    if not tensors:
        return torch.zeros((), dtype=dtype)
    for tensor in tensors:
        before_use(tensor)
    dtype = dtype or functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors}).to_real()
    if order <= 0:
        norms = [torch.linalg.vector_norm(to_global(tensor), order).to(tensors[0].device) for tensor in tensors]
        return torch.linalg.vector_norm(torch.stack(norms), order).to(dtype)
    meshes = _meshes(tensors)
    first = next(iter(meshes), None)
    on_mesh: dict[DeviceMesh | None, list[Tensor]] = defaultdict(list)
    if len(meshes) > 1:
        for tensor in tensors:
            on_mesh[tensor.device_mesh if isinstance(tensor, DTensor) else first].append(tensor)
    else:
        on_mesh[first] = list(tensors)
    totals = torch.stack([_total(group, mesh, order) for mesh, group in on_mesh.items()])
    return (totals.max() if order == math.inf else totals.sum().pow(1 / order)).to(dtype)


def largest_on_ranks(value: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """The maximum of a scalar over every mesh that holds one of ``tensors``."""
    for mesh in _meshes(tensors):
        value = _reduce(value, mesh, largest=True)
    return value


@torch.no_grad()
def scale_(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    """Multiply ``tensors`` in place, wherever their shards are.

    For an fp32 shard that is left to its update, or to whoever uses it first. The fused update can only divide, so all
    ways divide: then replicas stay equal, whichever way each takes.
    """
    reciprocal = torch.as_tensor(factor, dtype=torch.float64, device=getattr(factor, "device", "cpu")).reciprocal()
    divisor_on = functools.cache(lambda device: reciprocal.reshape(()).to(device, torch.float32))
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        before_use(tensor)
        values = local_values(tensor)
        if not isinstance(tensor, WholeDTensor) or values.dtype is not torch.float32:
            groups[values.device, values.dtype].append(values)
        elif is_lent(shard := tensor.cell.local):
            values.div_(divisor_on(values.device))
        else:
            renote(shard, ShardNotes(divisor=divisor_on(shard.device)))
    for (device, _), group in groups.items():
        multiply_each_(group, factor.to(device) if isinstance(factor, Tensor) else factor)


def _meshes(tensors: Sequence[Tensor]) -> list[DeviceMesh]:
    found = {id(mesh := dtensor_spec(tensor).mesh): mesh for tensor in tensors if isinstance(tensor, DTensor)}
    return list(dict.fromkeys(found.values()))


def _total(tensors: Sequence[Tensor], mesh: DeviceMesh | None, order: float) -> Tensor:
    """The sum of powers, or the maximum. Every replica adds its share, so an overflow in any one of them is seen."""
    shape = tuple(mesh.shape) if mesh is not None else ()
    device = Comm.of(mesh).device if mesh is not None else tensors[0].device
    unknown: dict[tuple[torch.device, torch.dtype, int], list[Tensor]] = defaultdict(list)
    known: dict[tuple[torch.device, torch.dtype, int], list[Tensor]] = defaultdict(list)
    counts: dict[tuple[Placement, ...], int] = {}
    for tensor in tensors:
        placements = dtensor_spec(tensor).placements if isinstance(tensor, DTensor) else None
        if placements is not None and (copies := counts.get(placements)) is None:
            copies = counts[placements] = math.prod(map(_copies, shape, placements))
        if placements is None or not copies:
            copies, local = math.prod(shape), tensor if placements is None else to_global(tensor)
        elif order == 2 and (norm := _noted_norm(tensor)) is not None:
            known[norm.device, norm.dtype, copies].append(norm)
            continue
        else:
            local = _for_reading(tensor)
        if local.numel():
            unknown[local.device, local.dtype, copies].append(local.coalesce().values() if local.is_sparse else local)
    for key, group in unknown.items():
        known[key] += norms_of(group, order)
    parts = [torch.zeros((), dtype=torch.float64, device=device)]
    for (_, _, copies), group in known.items():
        norms = torch.stack(group).double()
        parts.append((norms.max() if order == math.inf else norms.pow(order).sum() / copies).to(device))
    total = torch.stack(parts).max() if order == math.inf else torch.stack(parts).sum()
    return total if mesh is None else _reduce(total, mesh, largest=order == math.inf)


def _noted_norm(tensor: Any) -> Tensor | None:
    """The L2 norm of the shard, if it was taken when the gradient was made and still holds."""
    notes = awaited(tensor.cell.local) if isinstance(tensor, WholeDTensor) else None
    if notes is None or notes.divisor is not None:
        return None
    return notes.norm if notes.version in (None, version_of(tensor.cell.local)) else None


def _for_reading(tensor: Any) -> Tensor:
    """The shard, which keeps its count of terms: that is how the next step knows when to measure."""
    notes = notes_of(tensor.cell.local) if isinstance(tensor, WholeDTensor) else None
    values = local_values(tensor)
    if notes is not None and notes.terms:
        renote(tensor.cell.local, ShardNotes(terms=notes.terms))
    return values


def _copies(ranks: int, placement: Placement) -> int:
    """0 for summands, which are no copies of anything."""
    if isinstance(placement, OnStages):
        return len(placement.stages)
    return ranks if placement.is_replicate() else int(not placement.is_partial())


def _reduce(value: Tensor, mesh: DeviceMesh, largest: bool) -> Tensor:
    comm = Comm.of(mesh)
    value = value.to(comm.device).reshape(1)
    for axis, ranks in enumerate(mesh.shape):
        if ranks > 1:
            value = comm.combine(value, axis, "max") if largest else comm.move(value, "all_reduce", axis, None, None)
    return value.reshape(())
