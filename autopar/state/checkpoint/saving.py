"""``save`` and ``full_state_dict``."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autopar.base.errors import AutoparError, CheckpointError, OptionError
from autopar.base.tensors import map_tensors
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.state.checkpoint import background, folder, optimizers
from autopar.state.checkpoint.files import Contents, contents_of
from autopar.state.checkpoint.shards import CheckpointWriter
from autopar.state.checkpoint.snapshot import has_room, take_snapshot
from autopar.state.checkpoint.values import encode
from autopar.state.checkpoint.weights import CheckpointRanks, ModelTensors
from autopar.state.optim.guards import parameters_of
from autopar.state.parameters.masters import follow
from autopar.state.parameters.precision import model_dtype
from autopar.state.parameters.wrapper import spare_host_bytes
from autopar.state.tensors.interface import to_global

Optimizers = Optimizer | Sequence[Optimizer] | None


def save(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, extra: Any = None, wait: bool = True
) -> Future[None] | None:
    """Write a checkpoint to the folder ``path``, atomically. Every rank calls this, and writes its own part.

    ``extra`` holds JSON values and tensors; the first rank's is kept. With ``wait=False`` a thread writes a snapshot,
    and the result is its future.
    """
    target, weights, what = checked_path(path).absolute(), ModelTensors(model), f"save to {path}"
    background.raise_unreported(weights.comm)
    writer, all_optimizers = CheckpointWriter(weights), followed(optimizer)
    contents = weights.on_each_rank(what, lambda: _describe(weights, all_optimizers, extra, writer))
    ours = [*writer.shared_entries(), f"wait={bool(wait)}"]
    theirs = weights.on_first_rank(what, lambda: ours)
    weights.on_each_rank(what, lambda: _check_equal(ours, theirs))
    contents = {"mesh": weights.mesh_shape, "tensors": writer.table, **contents}
    parts = writer.own_parts() | _random_state(weights.comm.device if weights.comm else None)
    if wait:
        _write(weights, what, target, contents_of(parts), contents)
        return None
    fits, recurs = has_room(parts, spare_host_bytes(model), weights.comm), any(part.is_cuda for part in parts.values())
    blocks = weights.on_each_rank(what, lambda: take_snapshot(parts, recurs) if fits else contents_of(parts))
    ranks = CheckpointRanks(weights.comm and weights.comm.for_background)
    future = background.start(lambda: _write(ranks, what, target, blocks, contents))
    if not fits:
        background.wait()
    return future


def _write(ranks: CheckpointRanks, what: str, target: Path, blocks: Contents, contents: dict[str, Any]) -> None:
    try:
        with contextlib.ExitStack() as stack:
            stamp = ranks.on_first_rank(what, lambda: stack.enter_context(folder.writing(target)))
            own = ranks.on_each_rank(what, lambda: folder.write_part(target, stamp, ranks.index, blocks))
            files = agreement.gather(ranks.comm, "saving", own)
            ranks.on_first_rank(what, lambda: folder.commit(target, stamp, {**contents, "files": files}))
            # No rank returns while the older files are still there.
            ranks.on_first_rank(what, stack.close)
    except CheckpointError:
        raise
    except AutoparError as error:
        raise CheckpointError(f"Cannot {what}. {error}") from error
    finally:
        blocks.close()  # An error's traceback would keep the snapshot.


def full_state_dict(model: nn.Module | Optimizer, only_rank_0: bool = False) -> dict[str, Any]:
    """The state dict of a model or an optimizer, with whole, plain CPU tensors. Every rank calls this.

    ``load_state_dict`` takes it on any mesh, or without autopar. With ``only_rank_0`` the other ranks get an empty
    dict, and never hold more than one whole tensor.
    """
    if isinstance(model, Optimizer):
        follow(model)
        meshes = (p.device_mesh for p in parameters_of(model) if isinstance(p, DTensor))
        state, index = model.state_dict(), next((Comm.of(mesh).index for mesh in meshes), 0)
    else:
        weights = ModelTensors(model)
        weights.check_filled()
        state, index = weights.module.state_dict(keep_vars=True), weights.index
    return gathered(state, keep=not only_rank_0 or index == 0)


@torch.no_grad()
def gathered(state: dict[str, Any], keep: bool) -> dict[str, Any]:
    """A copy of ``state`` with whole CPU tensors in the model's dtypes; empty unless this rank is to ``keep`` them."""
    wholes: dict[int, Tensor | None] = {}

    def whole(tensor: Tensor) -> Tensor | None:
        if id(tensor) not in wholes:
            full = to_global(tensor)
            wholes[id(tensor)] = full.detach().to("cpu", model_dtype(tensor), copy=full is tensor) if keep else None
        return wholes[id(tensor)]

    copied = map_tensors(whole, state)
    return copied if keep else {}


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise OptionError(f"The first argument is the path of a folder, not {type(path).__name__ if path else path!r}.")
    return Path(path).expanduser()


def followed(optimizer: Optimizers) -> list[Optimizer]:
    """The optimizers as a list, each with its state in its parameters' present layouts."""
    given: Any = [] if optimizer is None else optimizer
    found = list(given) if isinstance(given, list | tuple) else [given]
    for entry in found:
        if not isinstance(entry, Optimizer):
            raise OptionError(f"`optimizer` is an optimizer or a list of them, not {type(entry).__name__}.")
        follow(entry)
    return found


def _describe(
    weights: ModelTensors, all_optimizers: list[Optimizer], extra: Any, writer: CheckpointWriter
) -> dict[str, Any]:
    weights.check_filled()
    add = writer.add
    return {
        "model": {name: add(f"model/{name}", tensor) for name, tensor in weights.persistent.items()},
        "transient": {
            name: add(f"model/{name}", tensor)
            for name, tensor in weights.transient.items()
            if tensor.layout is torch.strided
        },
        "encodings": weights.encodings,
        "extra_state": {
            name: encode(module.get_extra_state(), f"model/{name}", add)
            for name, module in weights.with_extra_state.items()
        },
        "optimizers": [
            optimizers.describe(optimizer, weights.names, f"optimizer/{number}", add)
            for number, optimizer in enumerate(all_optimizers)
        ],
        "extra": encode(extra, "extra", add),
    }


def _check_equal(ours: list[str], theirs: list[str]) -> None:
    if ours != theirs:
        odd = min(set(ours) ^ set(theirs), default="the order of the tensors")
        raise CheckpointError(f"This rank differs from the first in {odd}. Pass the same arguments on all.")


def _random_state(device: torch.device | None) -> dict[str, Tensor]:
    state = {"random/cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["random/cuda"] = torch.cuda.get_rng_state(device if device and device.type == "cuda" else "cuda")
    return state
