"""``load``, which takes a checkpoint or a Hugging Face folder."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from autopar.frontends.integrations.pretrained import reading
from autopar.frontends.integrations.pretrained.adapters import start_lora
from autopar.state.checkpoint import folder, loading
from autopar.state.checkpoint.saving import Optimizers
from autopar.state.checkpoint.weights import ModelTensors, listing

_logger = logging.getLogger("autopar")


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, *, strict: bool = True) -> Any:
    """Fill the model, the optimizer and the random generators from ``path``, and return the ``extra`` saved there.

    ``path`` is a checkpoint from any mesh and plan, or a Hugging Face safetensors folder, which holds only weights.
    With ``strict=False``, tensors that only one side has are skipped.
    """
    start_lora(ModelTensors(model))
    return loading.check_and_load(_check, path, model, optimizer, strict)


def _check(path: Path, weights: ModelTensors, optimizers: list[Optimizer], strict: bool) -> loading.CheckedLoad:
    if folder.holds_checkpoint(path):
        return loading.check_checkpoint(path, weights, optimizers, strict)
    stored = reading.read_folder(path)
    sources, unused = reading.rename(stored, weights)
    optional = reading.optional_names(weights)
    matched = weights.match(sources, optional if strict else weights.persistent)
    loaded = {id(weights.tensors[name]) for name in matched}
    unfilled = [name for name in weights.unfilled() if id(weights.tensors[name]) not in loaded]
    computed = reading.computed_tensors(weights, [n for n in unfilled if n in weights.transient or n in optional])
    if strict:
        reading.check_unused(unused, weights)
    if unused and weights.index == 0:
        _logger.warning("The model does not use %s from %s.", listing(unused), path)
    return loading.CheckedLoad(matched, len(stored), computed)
