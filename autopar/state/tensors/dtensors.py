"""Making ``DTensor``s of local tensors, and reading their parts, without DTensor's dispatch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autopar.base.compat.tensors import (
    CellTensor,
    DTensorMeta,
    DTensorSpec,
    ShardCell,
    dtensor_spec,
)
from autopar.base.compat.tensors import local_of as local_of
from autopar.base.notes import values_of
from autopar.ir.layout.spec import ShardingSpec
from autopar.state.tensors.placements import OnStages as OnStages  # Pickles name it here.
from autopar.state.tensors.placements import is_storage_layout, placements_of


def wrap(local: Tensor, mesh: DeviceMesh, spec: ShardingSpec, shape: Sequence[int], kind: Any = DTensor) -> DTensor:
    """The contiguous tensor of global ``shape`` of which this rank holds ``local``, on any device, uncopied."""
    strides = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
    meta = DTensorMeta(torch.Size(shape), strides, local.dtype)
    placements = placements_of(spec, tuple(shape), tuple(mesh.shape))
    # Unless told otherwise, torch reads a strided placement as an order of axes, which an inner factor is not.
    is_order = False if any(len(dim) > 1 for dim in spec.dims) else None
    layout = DTensorSpec(mesh, placements, tensor_meta=meta, use_strided_shard_as_shard_order=is_order)
    tensor = DTensor.__new__(kind, local.detach() if local.requires_grad else local, layout, requires_grad=False)
    if not is_storage_layout(spec):
        assert kind is DTensor, f"{spec} is no storage layout"
        vars(tensor)["_autopar_spelling"] = (placements, tuple(shape), spec)
    return tensor


def wrap_like(local: Tensor, like: DTensor) -> DTensor:
    """``wrap`` with the mesh, layout, shape and kind of ``like``; several times faster."""
    layout = dtensor_spec(like)
    if local.dtype != like.dtype:
        layout = layout.shallow_copy_with_tensor_meta(DTensorMeta(layout.shape, layout.stride, local.dtype))
    if isinstance(like, CellTensor):
        return like.result_type.around(ShardCell(local, layout))
    return DTensor.__new__(DTensor, local, layout, requires_grad=False)


def local_values(gradient: Tensor) -> Tensor:
    """``local_of``, for a short use on either device: an offloaded gradient is not brought to the host for it."""
    return values_of(gradient.cell.local) if isinstance(gradient, CellTensor) else local_of(gradient)


def same_layout(first: DTensor, second: DTensor) -> bool:
    ours, theirs = dtensor_spec(first), dtensor_spec(second)
    return ours is theirs or (ours.placements == theirs.placements and ours.mesh == theirs.mesh)
