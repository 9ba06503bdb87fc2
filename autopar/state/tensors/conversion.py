"""A tensor's values in another layout or on another mesh, outside autograd."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from autopar.base.errors import CheckpointError
from autopar.ir.layout.convert import LOCAL_KINDS, moves
from autopar.ir.layout.spec import ShardingSpec, empty_shape
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.state.tensors.dtensors import local_of, same_layout, wrap_like
from autopar.state.tensors.placements import layout_of, storage_spec

_own_meshes: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()
"""By ``id``, since a mesh from another rank's file equals this rank's."""


def convert(local: Tensor, shape: Sequence[int], source: ShardingSpec, target: ShardingSpec, comm: Comm) -> Tensor:
    """This rank's part in another layout. It may be ``local`` or a view of it."""
    if local.is_meta:
        return local.new_empty(target.local_shape(tuple(shape), comm.shape, comm.coordinate))
    for move in moves(tuple(shape), source, target, comm.shape, comm.coordinate):
        local = comm.move(local if move.kind in LOCAL_KINDS else local.to(comm.device), *move)
    return local


def local_in(tensor: Tensor, mesh: DeviceMesh, spec: ShardingSpec) -> Tensor:
    """This rank's part, in the layout ``spec``, of a ``DTensor`` or a whole tensor. It may be a view of ``tensor``."""
    source = ShardingSpec.replicated(tensor.ndim)
    check_own(tensor, mesh)
    if isinstance(tensor, DTensor) and tensor.device_mesh != mesh:
        tensor = local_in(tensor, tensor.device_mesh, source)
    elif isinstance(tensor, DTensor):
        tensor = with_sums_only(tensor)
        source = layout_of(tensor)
    return convert(local_of(tensor).detach(), tensor.shape, source, spec, Comm.of(mesh))


def own_box(whole: Tensor, like: DTensor) -> Tensor:
    """The view of a whole tensor that this rank holds of ``like``."""
    spec, comm = storage_spec(like), Comm.of(like.device_mesh)
    if not spec.is_held_at(comm.coordinate):
        return whole.new_empty(empty_shape(whole.ndim))
    for dim, (start, length) in enumerate(spec.box(tuple(whole.shape), comm.shape, comm.coordinate)):
        whole = whole.narrow(dim, start, length)
    return whole


def part_like(tensor: Tensor, like: DTensor) -> Tensor:
    """This rank's part of a whole tensor or of any ``DTensor``, cut as ``like`` is; a view where that can be."""
    if not isinstance(tensor, DTensor):
        return own_box(tensor.detach(), like)
    if not same_layout(tensor, like):
        return local_in(tensor, like.device_mesh, storage_spec(like))
    check_own(tensor, like.device_mesh)
    return local_of(tensor)


def check_own(tensor: Tensor, mesh: DeviceMesh) -> None:
    """Refuse, on all ranks of ``mesh``, a ``DTensor`` that was unpickled with another rank's part."""
    if not isinstance(tensor, DTensor) or (theirs := tensor.device_mesh) is Comm.of(mesh).mesh:
        return
    if id(theirs) in _own_meshes or all(placement.is_replicate() for placement in tensor.placements):
        return
    saver = int(theirs.mesh[tuple(theirs.get_coordinate() or (0,) * theirs.ndim)])
    is_own = saver == dist.get_rank() and theirs.size() <= dist.get_world_size()
    if not agreement.on_all_ranks(Comm.of(mesh), "reading a sharded tensor", is_own):
        raise CheckpointError(
            f"A tensor of shape {tuple(tensor.shape)} is only the part that one of {theirs.size()} ranks saved, and is "
            "loaded on another rank or mesh. Load each rank's own file, on the mesh that wrote them; the other parts "
            "are not in this one. From then on use autopar.save, or write autopar.full_state_dict(model)."
        )
    _own_meshes[id(theirs)] = theirs


def laid_out_like(tensor: Tensor, like: DTensor) -> DTensor:
    """``part_like`` as a ``DTensor``, on the device where the part happens to be."""
    return wrap_like(part_like(tensor, like), like)


def with_sums_only(tensor: DTensor) -> DTensor:
    """Torch's operators also leave partial means, maxima and norms, which only torch can reduce."""
    others = [p.is_partial() and (type(p).__name__ != "Partial" or not p.is_partial("sum")) for p in tensor.placements]
    if not any(others):
        return tensor
    reduced = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    return tensor.detach().redistribute(placements=reduced)  # type: ignore[attr-defined]
