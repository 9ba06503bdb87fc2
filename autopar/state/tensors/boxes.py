"""The boxes of a ``DTensor`` that this rank holds, for ``torch.distributed.checkpoint``.

Torch assumes one box on every rank. An inner factor makes several, and a stage that lacks the tensor has none.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat import patches
from autopar.base.compat.tensors import StridedShard
from autopar.base.errors import OptionError
from autopar.state.tensors.dtensors import local_of
from autopar.state.tensors.placements import FactorShard, OnStages, indices_of, layout_of

Boxes = dict[torch.Size, Tensor]
"""Views of the local tensor, by their first corner in the whole."""


def install() -> None:
    patches.install("checkpoint chunks", _chunks)
    patches.install("checkpoint items", _write_items)
    patches.install("checkpoint shard", _shard)


def _chunks(original: Callable[..., Any], tensor: DTensor) -> Any:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    if (boxes := _boxes(tensor)) is None:
        return original(tensor)
    return [ChunkStorageMetadata(corner, view.shape) for corner, view in boxes.items()]


def _write_items(original: Callable[..., Any], tensor: DTensor, name: str, value: Any) -> Any:
    from torch.distributed.checkpoint import metadata, planner

    if _boxes(tensor) is None:
        return original(tensor, name, value)
    properties = metadata.TensorProperties.create_from_tensor(local_of(tensor))
    return [
        planner.WriteItem(
            metadata.MetadataIndex(name, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in _chunks(original, tensor)
    ]


def _shard(original: Callable[..., Any], tensor: DTensor, index: Any) -> Tensor:
    return original(tensor, index) if (boxes := _boxes(tensor)) is None else boxes[index.offset]


def _boxes(tensor: DTensor) -> Boxes | None:
    """``None`` where torch knows best."""
    kinds = set(map(type, tensor.placements))
    if not kinds & {OnStages, FactorShard, StridedShard} or any(p.is_partial() for p in tensor.placements):
        return None
    try:
        spec = layout_of(tensor)
    except OptionError:
        return None
    if not kinds & {OnStages, FactorShard} and all(len(dim) == 1 for dim in spec.dims):
        return None
    mesh, coordinate = tuple(tensor.device_mesh.shape), tuple(tensor.device_mesh.get_coordinate() or ())
    if not spec.is_held_at(coordinate):
        return {}
    runs = [_runs(indices_of(dim, size, mesh, coordinate)) for dim, size in zip(spec.dims, tensor.shape, strict=True)]
    local = local_of(tensor).detach()
    return {torch.Size(at for at, _ in box): local[tuple(cut for _, cut in box)] for box in itertools.product(*runs)}


def _runs(indices: Tensor) -> list[tuple[int, slice]]:
    """The first of each run of consecutive indices, and the run's place in ``indices``."""
    ends = [0, *(indices.diff().ne(1).nonzero().flatten() + 1).tolist(), len(indices)]
    return [(int(indices[first]), slice(first, last)) for first, last in itertools.pairwise(ends) if first < last]
