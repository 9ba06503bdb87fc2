"""Tensors cut into one box per rank file, and read back in any other layout."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.errors import CheckpointError
from autopar.ir.layout.spec import Box, MeshShape, ShardingSpec, coordinate_of
from autopar.job.comm.communicator import Comm
from autopar.job.mesh import ranks_of
from autopar.state.checkpoint.files import (
    DTYPE_NAMES,
    DTYPES,
    FileTensor,
    read_header,
    sha256_of,
)
from autopar.state.checkpoint.weights import ModelTensors
from autopar.state.parameters import masters
from autopar.state.tensors.conversion import local_in
from autopar.state.tensors.dtensors import local_of
from autopar.state.tensors.interface import custom_split, fill_parameter, global_shape, to_global
from autopar.state.tensors.placements import layout_of
from autopar.state.tensors.sources import TensorSource, read_whole
from autopar.state.tensors.whole.ranks import before_use
from autopar.state.tensors.whole.tensor import Whole

_MAX_WRITERS = 8
"""Among ranks that hold the same boxes. Each of them reads the files of all these when it loads."""


class CheckpointWriter:
    """The tensors of one save. Each box is written once: some of the ranks that hold it take turns."""

    def __init__(self, weights: ModelTensors) -> None:
        self.table: dict[str, dict[str, Any]] = {}
        self._weights = weights
        self._tensors: dict[str, Tensor] = {}
        self._keys: dict[int, str] = {}
        self._written_bytes: defaultdict[Any, int] = defaultdict(int)

    def add(self, place: str, tensor: Tensor) -> str:
        if id(tensor) in self._keys:
            return self._keys[id(tensor)]
        if tensor.is_meta or tensor.dtype not in DTYPE_NAMES or tensor.layout is not torch.strided:
            kind = "meta" if tensor.is_meta else f"{tensor.layout} {tensor.dtype}"
            raise CheckpointError(f"{place!r} is a {kind} tensor, which a checkpoint cannot hold.")
        comm = self._weights.comm
        if isinstance(tensor, DTensor) and (comm is None or ranks_of(tensor.device_mesh) != ranks_of(comm.mesh)):
            raise CheckpointError(f"{place!r} lies on other ranks than the model. Pass autopar.to_global of it.")
        key = place if place not in self.table else f"{place}#{len(self.table)}"
        layout = _file_layout(tensor) if isinstance(tensor, DTensor) else ShardingSpec.replicated(tensor.ndim)
        self.table[key] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": global_shape(tensor), "layout": str(layout)}
        if isinstance(tensor, DTensor) and tuple(tensor.device_mesh.shape) != self._weights.mesh_shape:
            self.table[key]["mesh"] = tuple(tensor.device_mesh.shape)
        if isinstance(tensor, DTensor) and tensor.ndim:
            self.table[key]["at"] = self._writer(layout, tuple(tensor.device_mesh.shape), tensor.nbytes)
        self._tensors[key], self._keys[id(tensor)] = tensor, key
        return key

    def _writer(self, layout: ShardingSpec, mesh: MeshShape, size_bytes: int) -> list[int]:
        """A coordinate on the axes that hold replicas, and 0 on the others. The candidates lie far apart."""
        spare = tuple(1 if _tells_apart(layout, axis) else size for axis, size in enumerate(mesh))
        replicas = math.prod(spare)
        candidates = [(spare, layout.stages, n * replicas // _MAX_WRITERS) for n in range(_MAX_WRITERS)]
        chosen = min(candidates, key=self._written_bytes.__getitem__)
        self._written_bytes[chosen] += size_bytes
        return list(coordinate_of(chosen[2], spare))

    def shared_entries(self) -> list[str]:
        """What all ranks write together, and so must agree on."""
        tensors = self._tensors.items()
        return [f"{key} {self.table[key]}" for key, t in tensors if isinstance(t, DTensor | Whole) or custom_split(t)]

    @torch.no_grad()
    def own_parts(self) -> dict[str, Tensor]:
        """What this rank writes. Only partial sums, inner factors and custom splits communicate."""
        parts = {}
        for key, tensor in self._tensors.items():
            layout = ShardingSpec.parse(self.table[key]["layout"])
            if "at" not in self.table[key]:
                part, is_ours = to_global(tensor), not self._weights.index
            else:
                assert isinstance(tensor, DTensor)
                before_use(tensor)
                # Equal copies on several stages stay where they are, and the first stage writes.
                part = local_in(tensor, tensor.device_mesh, layout.with_stages(layout_of(tensor).stages))
                own = Comm.of(tensor.device_mesh).coordinate
                on_replicas = [0 if _tells_apart(layout, axis) else index for axis, index in enumerate(own)]
                is_ours = layout.is_held_at(own) and on_replicas == self.table[key]["at"]
            if is_ours:
                parts[key] = part
        return parts


class CheckpointReader:
    """The tensors of a checkpoint."""

    def __init__(self, folder: Path, contents: dict[str, Any]) -> None:
        self._folder, self._contents = folder, contents
        self._headers: dict[int, dict[str, FileTensor]] = {}

    def verify(self, rank: int, ranks: int) -> None:
        """Each rank checks its own share of the files."""
        for file in self._contents["files"][rank::ranks]:
            path = self._folder / file["name"]
            if not path.is_file():
                raise CheckpointError(f"The file {path} is missing.")
            if (size_bytes := path.stat().st_size) != file["bytes"]:
                raise CheckpointError(
                    f"{path} is truncated or altered: it has {size_bytes} bytes and should have {file['bytes']}."
                )
            if sha256_of(path) != file["sha256"]:
                raise CheckpointError(f"{path} was altered: its checksum does not match.")

    def source(self, key: str) -> StoredTensor:
        entry = self._contents["tensors"][key]
        mesh = tuple(entry.get("mesh", self._contents["mesh"]))
        at = tuple(entry.get("at", [0] * len(mesh)))
        return StoredTensor(self, key, tuple(entry["shape"]), DTYPES[entry["dtype"]], entry["layout"], mesh, at)

    def whole(self, key: str) -> Tensor:
        return read_whole(self.source(key))

    def file(self, index: int) -> dict[str, FileTensor]:
        if index not in self._headers:
            self._headers[index] = read_header(self._folder / self._contents["files"][index]["name"])
        return self._headers[index]


@dataclass(frozen=True)
class StoredTensor:
    checkpoint: CheckpointReader
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str
    mesh: MeshShape
    at: tuple[int, ...]

    def read(self, start: Sequence[int], out: Tensor) -> None:
        wanted = tuple(zip(start, out.shape, strict=True))
        for index, box, common in _overlaps(self.layout, self.shape, self.mesh, self.at, wanted):
            part = self.checkpoint.file(index)[self.key]
            window = tuple(slice(c - w, c - w + n) for (c, n), (w, _) in zip(common, wanted, strict=True))
            part.read([c - b for (c, _), (b, _) in zip(common, box, strict=True)], out[window])


@torch.no_grad()
def cut_like(target: Tensor, source: TensorSource) -> None:
    """Each rank would read all files for a parameter that is cut across them. If it has no plan, it takes their cut."""
    is_free = masters.is_claimed(target) and not masters.has_fixed_storage(target)
    if not (is_free and isinstance(target, DTensor) and isinstance(source, StoredTensor)):
        return
    comm, (own, offload) = Comm.of(target.device_mesh), masters.storage_of(target)
    dims = ShardingSpec.parse(source.layout).dims
    pieces = [math.prod(source.mesh[axis] for factor in dim for axis in factor.axes) for dim in dims]
    across = [count for count, dim in zip(pieces, own.dims, strict=True) if not any(factor.axes for factor in dim)]
    if math.prod(across) > _MAX_WRITERS:
        spec = ShardingSpec.split(target.ndim, pieces.index(max(pieces)), range(len(comm.shape)))
        masters.store_as(target, comm, spec.normalized(comm.shape), offload)


@torch.no_grad()
def fill(target: Tensor, source: TensorSource) -> None:
    """Read this rank's part of ``target`` from ``source``, without communication."""
    box, is_held = tuple((0, size) for size in target.shape), True
    if custom_split(target) or (isinstance(target, DTensor) and any(len(d) > 1 for d in layout_of(target).dims)):
        return fill_parameter(target, read_whole(source))
    if isinstance(target, DTensor):
        comm, spec = Comm.of(target.device_mesh), layout_of(target)
        box, is_held = spec.box(tuple(target.shape), comm.shape, comm.coordinate), spec.is_held_at(comm.coordinate)
    if is_held:
        source.read([start for start, _ in box], local_of(target).detach())
    return torch.autograd.graph.increment_version(target)


def _file_layout(tensor: DTensor) -> ShardingSpec:
    """The tensor's own boxes, on its first stage. Inner factors give way to a cut of the first dimension."""
    spec = layout_of(tensor).with_partial(())
    if any(len(dim) > 1 for dim in spec.dims):
        spec = ShardingSpec.split(tensor.ndim, 0, sorted(spec.split_axes)).with_stages(spec.stages)
    return spec.with_stages(spec.stages[:1] if tensor.ndim else ())


def _tells_apart(layout: ShardingSpec, axis: int) -> bool:
    """Whether the ranks along the axis hold different boxes."""
    return axis in layout.split_axes or (axis == 0 and bool(layout.stages))


@lru_cache(maxsize=256)
def _overlaps(
    layout: str, shape: tuple[int, ...], mesh: MeshShape, at: tuple[int, ...], wanted: Box
) -> list[tuple[int, Box, Box]]:
    """Each file that holds some of ``wanted``: its index, its box, and the box that they have in common."""
    spec, found = ShardingSpec.parse(layout), []
    places = [range(size) if _tells_apart(spec, axis) else [at[axis]] for axis, size in enumerate(mesh)]
    for coordinate in itertools.product(*places):
        box = spec.box(shape, mesh, coordinate)
        ends = [(max(a, b), min(a + m, b + n)) for (a, m), (b, n) in zip(box, wanted, strict=True)]
        if spec.is_held_at(coordinate) and all(first < last for first, last in ends):
            index = int(np.ravel_multi_index(coordinate, mesh))
            found.append((index, box, tuple((first, last - first) for first, last in ends)))
    return found
