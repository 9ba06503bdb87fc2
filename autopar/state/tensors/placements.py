"""Any ``ShardingSpec`` as DTensor placements, and back.

Whole dimensions with axes in mesh order are ``Shard``. Other orders and inner factors are ``_StridedShard``, where
torch gives that the same elements as we do. The few layouts that remain get a placement that only we can read.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from autopar.base.compat.tensors import StridedShard
from autopar.base.errors import OptionError
from autopar.ir.layout.sizes import piece_length, piece_start
from autopar.ir.layout.spec import Coordinate, Dim, Factor, MeshShape, ShardingSpec, normalize_dim, pieces

Strides = tuple[tuple[int, int], ...]
"""Each mesh axis that cuts a dimension, in mesh order, with its split factor."""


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


class FactorShard(Placement):
    """One mesh axis of a layout that torch's placements cannot express."""

    def __init__(self, spec: ShardingSpec) -> None:
        super().__init__()
        self.spec = spec

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FactorShard) and self.spec == other.spec

    def __hash__(self) -> int:
        return hash(self.spec)

    def __reduce__(self) -> tuple[type, tuple]:
        return FactorShard, (self.spec,)

    def __repr__(self) -> str:
        return f"FactorShard('{self.spec}')"


def is_storage_layout(spec: ShardingSpec) -> bool:
    """Whether it cuts only whole dimensions, with axes in mesh order."""
    return all(map(_is_in_mesh_order, spec.dims))


def _is_in_mesh_order(dim: Dim) -> bool:
    return len(dim) == 1 and list(dim[0].axes) == sorted(dim[0].axes)


def layout_of(tensor: DTensor) -> ShardingSpec:
    """The layout as it was spelt when the tensor was made, or else as its placements give it."""
    placements, shape, spec = getattr(tensor, "_autopar_spelling", (None, None, None))
    if spec is not None and placements == tensor.placements and shape == tuple(tensor.shape):
        return spec
    return _decode(tuple(tensor.placements), tuple(tensor.shape), tuple(tensor.device_mesh.shape))


def storage_spec(tensor: DTensor) -> ShardingSpec:
    """The layout of a ``DTensor`` that could be a master."""
    spec = _decode(tuple(tensor.placements), tuple(tensor.shape), tuple(tensor.device_mesh.shape))
    if not is_storage_layout(spec):
        raise OptionError(
            f"A parameter cannot be stored with the placements {tensor.placements}. "
            "Redistribute it to Shard and Replicate placements."
        )
    return spec


@lru_cache(maxsize=1024)
def placements_of(spec: ShardingSpec, shape: tuple[int, ...], mesh: MeshShape) -> tuple[Placement, ...]:
    placements: list[Placement] = [Partial() if axis in spec.partial else Replicate() for axis in range(len(mesh))]
    for index, (dim, size) in enumerate(zip(spec.dims, shape, strict=True)):
        strides = _strides(dim, mesh)
        exact = _is_in_mesh_order(dim) or _is_exact(dim, strides, size, mesh)
        for axis, split_factor in strides:
            if not exact:
                placements[axis] = FactorShard(spec)
            else:
                placements[axis] = Shard(index) if split_factor == 1 else StridedShard(index, split_factor=split_factor)
    return (OnStages(spec.stages), *placements[1:]) if spec.stages else tuple(placements)


@lru_cache(maxsize=1024)
def _decode(placements: tuple[Any, ...], shape: tuple[int, ...], mesh: MeshShape) -> ShardingSpec:
    strides: list[list[tuple[int, int]]] = [[] for _ in shape]
    partial = []
    for axis, placement in enumerate(placements):
        if isinstance(placement, FactorShard):
            return placement.spec
        if isinstance(placement, StridedShard | Shard):
            strides[placement.dim].append((axis, getattr(placement, "split_factor", 1)))
        elif type(placement) is Partial and placement.reduce_op == "sum":
            partial.append(axis)
        elif not placement.is_replicate() and not isinstance(placement, OnStages):
            raise OptionError(f"No layout stands for the placement {placement!r}. Redistribute it to Replicate first.")
    dims = [_read_strides(tuple(found), size, mesh) for found, size in zip(strides, shape, strict=True)]
    if None in dims:
        raise OptionError(f"No layout stands for the placements {placements} of a tensor of shape {shape}.")
    return ShardingSpec(tuple(dim for dim in dims if dim), tuple(partial), getattr(placements[0], "stages", ()))


def _strides(dim: Dim, mesh: MeshShape) -> Strides:
    """Torch cuts in mesh order. An axis's split factor counts the blocks outside it that are still there by then."""
    found = []
    for position, factor in enumerate(dim):
        for place, axis in enumerate(factor.axes):
            blocks = math.prod(mesh[outer] for outer in factor.axes[:place] if outer > axis)
            for size, axes in dim[:position]:
                blocks *= -(-(size or 1) // math.prod(mesh[outer] for outer in axes if outer < axis))
            found.append((axis, blocks))
    return tuple(sorted(found))


def _read_strides(strides: Strides, size: int, mesh: MeshShape) -> Dim | None:
    for order in permutations(axis for axis, _ in strides):
        if _strides((Factor(None, order),), mesh) == strides:
            return (Factor(None, order),)
    factors = [Factor(size)]
    for axis, blocks in strides:
        if not _cut_factor(factors, axis, blocks, mesh[axis], may_be_uneven=axis == strides[-1][0]):
            return None
    return normalize_dim(factors, mesh)


def _cut_factor(factors: list[Factor], axis: int, blocks: int, ranks: int, may_be_uneven: bool) -> bool:
    """Give ``axis`` the factor that comes after the first ``blocks`` blocks that are still whole."""
    whole = [(position, factor.size or 0) for position, factor in enumerate(factors) if not factor.axes]
    for position, length in whole:
        if length and blocks % length == 0 and position != whole[-1][0]:
            blocks //= length
            continue
        inner, rest = divmod(length, blocks)
        if rest or (inner % ranks and not may_be_uneven):
            return False
        cut = [Factor(inner, (axis,))] if inner % ranks else [Factor(ranks, (axis,)), Factor(inner // ranks)]
        factors[position : position + 1] = [Factor(blocks), *cut]
        return True
    return False


def _is_exact(dim: Dim, strides: Strides, size: int, mesh: MeshShape) -> bool:
    """Whether torch's reading of ``strides``, and ours, give every rank the elements that ``dim`` gives it."""
    read = _read_strides(strides, size, mesh)
    # Torch gathers an inner factor wrongly, without a word, where several axes cut its dimension.
    if read is None or (len(read) > 1 and len(strides) > 1):
        return False
    axes = dict(strides)
    for coordinate in product(*(range(count if axis in axes else 1) for axis, count in enumerate(mesh))):
        wanted, held = indices_of(dim, size, mesh, coordinate), torch.arange(size, device="cpu")
        for axis, blocks in strides:
            parts = (_piece(held, blocks, block) for block in range(blocks))
            held = torch.cat([_piece(part, mesh[axis], coordinate[axis]) for part in parts])
        if not torch.equal(held, wanted) or not torch.equal(indices_of(read, size, mesh, coordinate), wanted):
            return False
    return True


def _piece(values: Tensor, count: int, index: int) -> Tensor:
    return values.narrow(0, piece_start(len(values), count, index), piece_length(len(values), count, index))


def indices_of(dim: Dim, size: int, mesh: MeshShape, coordinate: Coordinate) -> Tensor:
    """The elements of a dimension that a rank holds, in its own order."""
    indices = torch.zeros(1, dtype=torch.int64, device="cpu")
    for full, start, length in pieces(dim, size, mesh, coordinate):
        indices = (indices[:, None] * full + torch.arange(start, start + length, device="cpu")).flatten()
    return indices
