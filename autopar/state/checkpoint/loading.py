"""Loading: first check everything on every rank, and only then change the model."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autopar.base.errors import CheckpointError
from autopar.job.comm import agreement
from autopar.state.checkpoint import background, folder, optimizers
from autopar.state.checkpoint.saving import Optimizers, checked_path, followed
from autopar.state.checkpoint.shards import CheckpointReader, cut_like, fill
from autopar.state.checkpoint.values import decode
from autopar.state.checkpoint.weights import ModelTensors, listing
from autopar.state.tensors.interface import fill_parameter
from autopar.state.tensors.sources import TensorSource, read_whole

_logger = logging.getLogger("autopar")


@dataclass
class CheckedLoad:
    """A load that nothing but a failing disk can stop any more."""

    sources: dict[str, TensorSource]
    identity: Any
    """Equal on ranks that read the same checkpoint."""
    computed: dict[str, Tensor] = field(default_factory=dict)
    finish: Callable[[], Any] = lambda: None
    """Restores everything but the model's tensors, and returns ``extra``."""


FolderCheck = Callable[[Path, ModelTensors, list[Optimizer], bool], CheckedLoad]


def check_and_load(
    check: FolderCheck, path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers, strict: bool
) -> Any:
    """``check`` reads what the folder holds, on each rank alone. Returns the folder's ``extra``."""
    source, weights, what = checked_path(path), ModelTensors(model), f"load {path}"
    all_optimizers = followed(optimizer)
    background.wait()
    with folder.locked(source, exclusive=False):
        checked = weights.on_each_rank(
            what, lambda: _complete(check(source, weights, all_optimizers, strict), source, weights, strict)
        )
        if any(
            identity != checked.identity for identity in agreement.gather(weights.comm, "loading", checked.identity)
        ):
            raise CheckpointError(f"Cannot {what}. The ranks see different checkpoints. Pass one path on all.")
        for name, stored in checked.sources.items():
            cut_like(weights.tensors[name], stored)
        return weights.on_each_rank(
            f"finish loading {path}, and the model is partly loaded", lambda: _apply(checked, weights)
        )


def _complete(checked: CheckedLoad, path: Path, weights: ModelTensors, strict: bool) -> CheckedLoad:
    covered = {id(weights.tensors[name]) for name in (*checked.sources, *checked.computed)}
    left = [name for name in weights.unfilled() if id(weights.tensors[name]) not in covered]
    if left and strict:
        raise CheckpointError(
            f"It has no values for {listing(left)}, which the model has on the meta device. "
            "Build the model under autopar.init_sharded instead."
        )
    kept = [name for name, tensor in weights.persistent.items() if id(tensor) not in covered]
    if kept and weights.index == 0:
        _logger.warning("%s has no values for %s. They stay as they are.", path, listing(kept))
    return checked


def check_checkpoint(path: Path, weights: ModelTensors, all_optimizers: list[Optimizer], strict: bool) -> CheckedLoad:
    contents = folder.read_manifest(path)
    checkpoint, keys, records = CheckpointReader(path, contents), contents["model"], contents["optimizers"]
    encodings = contents.get("encodings", weights.encodings)
    unlike = {name for name in keys.keys() & weights.persistent if encodings.get(name) != weights.encodings.get(name)}
    if strict and unlike:
        raise CheckpointError(
            f"It quantises {listing(sorted(unlike))} otherwise than the model. Load into a compiled model with the "
            "same quantization config, or pass strict=False to keep the model's own values of those."
        )
    stored = {name: checkpoint.source(key) for name, key in keys.items() if name not in unlike}
    sources = weights.match(stored, optional=() if strict else weights.persistent)
    _check_ties(keys, weights)
    if strict and (surplus := [name for name in keys if name not in weights.persistent]):
        raise CheckpointError(f"The model has no place for {listing(surplus)}. Pass strict=False to leave them out.")
    if strict and (odd := contents["extra_state"].keys() ^ weights.with_extra_state.keys()):
        raise CheckpointError(f"Only one of the checkpoint and the model has {listing(sorted(odd))}.")
    for name in set(weights.unfilled()).intersection(weights.transient, contents["transient"]):
        if (source := checkpoint.source(contents["transient"][name])).shape == weights.transient[name].shape:
            sources[name] = source
    if all_optimizers and len(all_optimizers) != len(records):
        raise CheckpointError(
            f"It holds the state of {len(records)} optimizer(s), and {len(all_optimizers)} were passed. "
            "Leave `optimizer` out to load only the weights."
        )
    for optimizer, record in zip(all_optimizers, records, strict=False):
        optimizers.check(optimizer, weights.names, record)
    checkpoint.verify(weights.index, weights.size)

    def finish() -> Any:
        for optimizer, record in zip(all_optimizers, records, strict=False):
            optimizers.restore(optimizer, weights.names, record, checkpoint)
        for name in weights.with_extra_state.keys() & contents["extra_state"].keys():
            weights.with_extra_state[name].set_extra_state(decode(contents["extra_state"][name], checkpoint.whole))
        own = checkpoint.file(weights.index % len(contents["files"]))
        torch.set_rng_state(read_whole(own["random/cpu"]))
        if "random/cuda" in own and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(read_whole(own["random/cuda"]))
        return decode(contents["extra"], checkpoint.whole)

    return CheckedLoad(sources, contents["files"][0], finish=finish)


def _check_ties(keys: dict[str, str], weights: ModelTensors) -> None:
    first: dict[int, str] = {}
    for name, tensor in weights.persistent.items():
        if name in keys and keys[other := first.setdefault(id(tensor), name)] != keys[name]:
            raise CheckpointError(f"{other!r} and {name!r} are one tensor in the model, and two in the checkpoint.")


def _apply(checked: CheckedLoad, weights: ModelTensors) -> Any:
    if torch.cuda.is_initialized():
        # Offloaded masters may still be on their way to the device.
        torch.cuda.synchronize()
    weights.allocate([*checked.sources, *checked.computed])
    for name, source in checked.sources.items():
        fill(weights.tensors[name], source)
    for name, value in checked.computed.items():
        fill_parameter(weights.tensors[name], value)
    return checked.finish()
