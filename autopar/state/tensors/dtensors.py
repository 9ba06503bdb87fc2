"""``DTensor``s in storage layouts: between their placements and our layouts, without DTensor's dispatch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from autopar.base.compat.tensors import CellTensor, DTensorMeta, DTensorSpec, ShardCell, dtensor_spec
from autopar.base.compat.tensors import local_of as local_of
from autopar.base.errors import OptionError
from autopar.base.notes import values_of
from autopar.ir.layout.spec import Factor, ShardingSpec


class OnStages(Placement):
    """Mesh axis 0 of a tensor that is empty on all stages but these. Torch's own operators refuse it."""

    def __init__(self, stages: tuple[int, ...]) -> None:
        super().__init__()
        self.stages = stages

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OnStages) and self.stages == other.stages

    def __hash__(self) -> int:
        return hash(self.stages)

    def __reduce__(self) -> tuple[type, tuple]:
        return OnStages, (self.stages,)

    def __repr__(self) -> str:
        return f"OnStages({self.stages})"


def placements_of(spec: ShardingSpec, axes: int) -> tuple[Placement, ...]:
    """DTensor's spelling of a layout of whole dimensions whose axes are in mesh order."""
    placements: list[Placement] = [Partial() if axis in spec.partial else Replicate() for axis in range(axes)]
    for index, dim in enumerate(spec.dims):
        assert len(dim) == 1 and list(dim[0].axes) == sorted(dim[0].axes), f"{spec} is no storage layout"
        for axis in dim[0].axes:
            placements[axis] = Shard(index)
    return (OnStages(spec.stages), *placements[1:]) if spec.stages else tuple(placements)


def wrap(local: Tensor, mesh: DeviceMesh, spec: ShardingSpec, shape: Sequence[int], kind: Any = DTensor) -> DTensor:
    """The contiguous tensor of global ``shape`` of which this rank holds ``local``, on any device, uncopied."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    meta = DTensorMeta(torch.Size(shape), tuple(reversed(strides)), local.dtype)
    layout = DTensorSpec(mesh, placements_of(spec, mesh.ndim), tensor_meta=meta)
    return DTensor.__new__(kind, local.detach() if local.requires_grad else local, layout, requires_grad=False)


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


def storage_spec(tensor: DTensor) -> ShardingSpec:
    """The layout of a ``DTensor`` that ``wrap`` could have made."""
    axes: list[list[int]] = [[] for _ in range(tensor.ndim)]
    partial: list[int] = []
    stages: tuple[int, ...] = ()
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:
            axes[placement.dim].append(axis)
        elif type(placement) is OnStages:
            stages = placement.stages
        elif placement == Partial():
            partial.append(axis)
        elif not placement.is_replicate():
            raise OptionError(
                f"A parameter cannot be stored with the placement {placement!r}. "
                "Redistribute it to Shard and Replicate placements."
            )
    return ShardingSpec(tuple((Factor(None, tuple(found)),) for found in axes), tuple(partial), stages)
