"""The trainers' own ``torch.save`` files. They hold whole tensors, so DDP and any number of ranks can read them."""

from __future__ import annotations

import math
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat.archive import offsets_in_archive, outline, set_checksums, share_of_checksum, write_archive
from autopar.base.errors import CheckpointError
from autopar.base.tensors import tensors_in
from autopar.ir.layout.spec import ShardingSpec
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.state.checkpoint.files import blocks_of
from autopar.state.checkpoint.striping import Stripe, is_worthwhile, largest_page_bytes, write_stripes
from autopar.state.checkpoint.weights import CheckpointRanks
from autopar.state.tensors.conversion import local_in
from autopar.state.tensors.interface import to_global
from autopar.state.tensors.placements import layout_of
from autopar.state.tensors.whole.ranks import before_use, is_replicated


def save_whole(value: Any, path: str | os.PathLike[str], comm: Comm, writes: bool) -> None:
    """Like ``torch.save`` on the ranks that ``writes`` names. All call it, and hold one whole tensor at a time."""
    doing = f"saving {Path(path).name}"
    pickled, tensors = agreement.everywhere(comm, doing, lambda: outline(value), CheckpointError)
    shapes = [tuple(tensor.shape) for tensor in tensors if isinstance(tensor, DTensor)]
    agreement.require_equal(comm, {"step": doing, "tensors to save": str(shapes)})
    least_bytes = comm.size * largest_page_bytes(CheckpointRanks(comm))
    large = {n: x for n, x in enumerate(tensors) if isinstance(x, DTensor) and x.numel() * x.itemsize >= least_bytes}
    # Lightning would resume from any file that has a checkpoint's name in its own.
    target = Path(path).absolute()
    partial = target.with_name(f".{zlib.crc32(os.fsencode(target.name)):08x}-{comm.index}.partial")

    def write(holes: dict[int, DTensor]) -> None:
        contents = (x.numel() * x.itemsize if n in holes else _whole(x) for n, x in enumerate(tensors))
        try:
            if writes:
                target.parent.mkdir(parents=True, exist_ok=True)
                write_archive(str(partial), pickled, contents)
        finally:
            deque(contents, maxlen=0)  # Even after a failure, the other ranks need this one for the remaining gathers.

    def attempt(holes: dict[int, DTensor]) -> None:
        try:
            agreement.everywhere(comm, doing, lambda: write(holes), CheckpointError)
            if holes:
                _fill(partial, holes, comm, f"save {target}")
            agreement.everywhere(comm, doing, lambda: _publish(partial, target) if writes else None, CheckpointError)
        finally:
            if writes and partial.exists():
                partial.unlink()

    if agreement.on_all_ranks(comm, doing, is_worthwhile(comm, large.values()) and writes == (comm.index == 0)):
        with suppress(CheckpointError):
            return attempt(large)
    return attempt({})


def _publish(partial: Path, target: Path) -> None:
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
    partial.replace(target)


def _fill(own_path: Path, holes: dict[int, DTensor], comm: Comm, what: str) -> None:
    """Each rank writes some rows of each tensor to the first rank's file, and adds their share to its checksum."""
    ranks, shares = CheckpointRanks(comm), [0] * len(holes)
    path, offsets = ranks.on_first_rank(what, lambda: (own_path, offsets_in_archive(str(own_path), holes)))

    def blocks(place: int, rows: Tensor, following_bytes: int) -> Iterator[bytearray]:
        checksum = 0
        for block in blocks_of(rows):
            checksum = zlib.crc32(block, checksum)
            yield block
        shares[place] = share_of_checksum(checksum, following_bytes)

    def batch(place: int, tensor: DTensor) -> Callable[[], list[Stripe]]:
        rows, first = _own_rows(tensor)
        row_bytes = math.prod(tensor.shape[1:]) * tensor.itemsize
        following_bytes = (len(tensor) - first - len(rows)) * row_bytes
        return lambda: [Stripe(path, offsets[place] + first * row_bytes, blocks(place, rows, following_bytes))]

    write_stripes(ranks, what, map(batch, range(len(holes)), holes.values()))
    positions = torch.arange(32, device=comm.device)
    bits = torch.tensor(shares, device=comm.device)[:, None] >> positions & 1
    for axis in range(len(comm.shape)):
        bits = comm.move(bits, "all_reduce", axis, None, None)
    checksums = dict(zip(holes, ((bits & 1) << positions).sum(1).tolist(), strict=True))
    ranks.on_first_rank(what, lambda: set_checksums(str(path), checksums))


def _own_rows(tensor: Any) -> tuple[Tensor, int]:
    """With the first one's index. The first stage that holds the tensor cuts it, which is free if it is cut so."""
    before_use(tensor)
    stored, comm = layout_of(tensor), Comm.of(tensor.device_mesh)
    axes = dict.fromkeys([*stored.split_axes, *range(bool(stored.stages), len(comm.shape))])
    spec = ShardingSpec.split(tensor.ndim, 0, list(axes)).with_stages(stored.stages)
    rows = local_in(tensor.detach(), tensor.device_mesh, spec)
    if not spec.with_stages(spec.stages[:1]).is_held_at(comm.coordinate):
        return rows[:0], 0
    return rows, spec.box(tuple(tensor.shape), comm.shape, comm.coordinate)[0][0]


def load_mapped(path: str | os.PathLike[str], weights_only: bool | None = True) -> Any:
    """``torch.load``, from which a rank reads only the parts that it copies."""
    return torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)


def holds_shards(value: Any) -> bool:
    return any(isinstance(x, DTensor) and not is_replicated(x) for x in tensors_in(value))


def _whole(tensor: Tensor) -> Tensor:
    return to_global(tensor.detach()) if isinstance(tensor, DTensor) else tensor
