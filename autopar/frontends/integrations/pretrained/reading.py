"""Reading a Hugging Face safetensors folder into a model, under the names that ``from_pretrained`` would use."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopar.base.compat.modules import meta_copy, own_buffers, own_parameters
from autopar.base.compat.tensors import version_of
from autopar.base.errors import CheckpointError
from autopar.frontends.integrations.pretrained.adapters import base_name, base_of, is_lora
from autopar.frontends.integrations.pretrained.conversions import ConverterInput, converted
from autopar.frontends.integrations.pretrained.quantized import dequantized, is_float8
from autopar.state.checkpoint.files import BLOCK_BYTES, FileTensor, read_header
from autopar.state.checkpoint.folder import MANIFEST, read_json
from autopar.state.checkpoint.weights import ModelTensors, listing
from autopar.state.tensors.sources import TensorSource

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read_folder(path: Path) -> dict[str, FileTensor]:
    """The tensors of a folder, or of one safetensors file."""
    if not path.exists():
        raise CheckpointError("There is no such folder. For a model on the hub, pass snapshot_download(name).")
    if path.is_file() or (path / SINGLE).exists():
        return read_header(path if path.is_file() else path / SINGLE)
    if not (path / INDEX).exists():
        pickled = " Pickled weights can run code, so convert them to safetensors." if any(path.glob("*.bin")) else ""
        raise CheckpointError(f"It holds none of {MANIFEST}, {SINGLE} and {INDEX}.{pickled}")
    index = read_json(path / INDEX)
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in files.values()
    ):
        raise CheckpointError(f"{path / INDEX} needs a 'weight_map' from tensors to files of that folder.")
    headers = {name: read_header(path / name) for name in sorted(set(files.values()))}
    for key, name in files.items():
        if key not in headers[name]:
            raise CheckpointError(f"{path / name} lacks {key!r}, which {INDEX} places there.")
    return {key: headers[name][key] for key, name in files.items()}


def rename(stored: Mapping[str, FileTensor], weights: ModelTensors) -> tuple[dict[str, TensorSource], list[str]]:
    """The stored tensors under the model's names, and the keys for which it has no place."""
    is_quantized = any(is_float8(t.dtype) or name.endswith("_blocks") for name, t in weights.persistent.items())
    values = stored if is_quantized else dequantized(stored, _block_size(stored))
    plain = {name: base_name(name) for name in weights.persistent}
    found, unused = _renamed(values, base_of(weights.module), {*plain, *plain.values()})
    sources = {name: source for name in plain if (source := found.get(name) or found.get(plain[name]))}
    _check_ties(sources, weights)
    # A file lacks a tied head, of which PEFT may have made a copy.
    by_tensor = {id(weights.persistent[name]): source for name, source in sources.items()}
    tied = {plain[name]: by_tensor[id(t)] for name, t in weights.persistent.items() if id(t) in by_tensor}
    return {name: tied[own] for name, own in plain.items() if own in tied} | sources, unused


def _block_size(stored: Mapping[str, FileTensor]) -> Sequence[int] | None:
    path = next((tensor.path.with_name("config.json") for tensor in stored.values() if is_float8(tensor.dtype)), None)
    entry = read_json(path) if path and path.exists() else None
    for key in ("quantization_config", "weight_block_size"):
        entry = entry.get(key) if isinstance(entry, dict) else None
    return entry if isinstance(entry, list) and all(type(size) is int for size in entry) else None


def _check_ties(sources: Mapping[str, TensorSource], weights: ModelTensors) -> None:
    """Files often hold a tied weight twice, which is harmless where the two are equal."""
    first: dict[int, str] = {}
    for name, tensor in weights.persistent.items():
        other = first.setdefault(id(tensor), name) if name in sources else name
        if other != name and not _are_equal(sources[other], sources[name]):
            raise CheckpointError(
                f"{other!r} and {name!r} are one tensor in the model, and differ there. "
                "Build the model with tie_word_embeddings=False."
            )


def _are_equal(first: TensorSource, second: TensorSource) -> bool:
    if first.shape != second.shape or not first.shape:
        return first.shape == second.shape
    rows, *inner = first.shape
    narrower = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    for start in range(0, rows, step := max(BLOCK_BYTES // max(math.prod(inner), 1), 1)):
        blocks = torch.empty((2, min(step, rows - start), *inner), dtype=narrower, device="cpu")
        for source, block in zip((first, second), blocks, strict=True):
            source.read([start, *(0 for _ in inner)], block)
        if not torch.equal(*blocks.view(torch.uint8)):
            return False
    return True


def _renamed(
    stored: Mapping[str, TensorSource], model: nn.Module, names: Collection[str]
) -> tuple[dict[str, TensorSource], list[str]]:
    if not _is_pretrained(model):
        return {key: stored[key] for key in stored if key in names}, [key for key in stored if key not in names]
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)  # type: ignore[arg-type]
    renamings = [entry for entry in transforms if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, loading.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    sources: dict[str, TensorSource] = {}
    merges: dict[str, list[ConverterInput]] = {}
    unused = []
    for key in sorted(stored, key=_natural_order):
        renamed, pattern = loading.rename_source_key(key, renamings, converters)
        if (name := _with_prefix(renamed, names, model)) is None:
            name, pattern = _with_prefix(key, names, model), None
        if name is None:
            unused.append(renamed)
        elif pattern is None:
            sources[name] = stored[key]
        else:
            merges.setdefault(name, []).append(ConverterInput(key, pattern, stored[key]))
    for name, ingredients in merges.items():
        sources |= converted(converter_of[ingredients[0].pattern], name, ingredients, model)
    return sources, unused


def optional_names(weights: ModelTensors) -> set[str]:
    """Adapters, and what the model's class says that its files may lack."""
    patterns = getattr(weights.module, "_keys_to_ignore_on_load_missing", None) or ()
    names = {name for name in weights.persistent if is_lora(name) or any(re.search(p, name) for p in patterns)}
    return names.union(getattr(weights.module, "_keys_to_ignore_on_save", None) or ())


def check_unused(unused: Sequence[str], weights: ModelTensors) -> None:
    """Spare heads and old buffers are usual. Further layers of a kind that the model has mean another model."""
    kinds = {re.sub(r"\d+", "0", base_name(name)): None for name in weights.persistent}
    ignored = getattr(weights.module, "_keys_to_ignore_on_load_unexpected", None) or ()
    candidates = [key for key in unused if not any(re.search(pattern, key) for pattern in ignored)]
    if surplus := [key for key in candidates if _with_prefix(re.sub(r"\d+", "0", key), kinds, weights.module)]:
        raise CheckpointError(f"The model has no place for {listing(surplus)}. Pass strict=False to leave them out.")


def computed_tensors(weights: ModelTensors, names: Collection[str]) -> dict[str, Tensor]:
    """Values for a meta model's tensors that no file holds, such as rotary frequencies, from its own initialiser.

    As in ``from_pretrained``, it runs on each tensor's module and then on those around it, any of which may fill it.
    """
    if not names:
        return {}
    stand_in, blanks = meta_copy(weights.module), {}
    initialised: dict[tuple[str, ...], None] = {}
    for name in names:
        *steps, attribute = name.split(".")
        module = stand_in.get_submodule(".".join(steps))
        table = own_parameters(module) if attribute in own_parameters(module) else own_buffers(module)
        table[attribute] = blank = torch.zeros_like(table[attribute], device="cpu")
        blanks[name] = (module, attribute, blank, version_of(blank))
        initialised |= {tuple(steps[:depth]): None for depth in range(len(steps) + 1)}
    for path in sorted(initialised, key=len, reverse=True):
        chain = [stand_in.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
        owner: Any = next(filter(_is_pretrained, chain), None)
        if owner is not None:
            with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
                owner._init_weights(chain[0])
    return {
        name: tensor
        for name, (module, attribute, blank, version) in blanks.items()
        if (tensor := getattr(module, attribute)) is not blank or version_of(tensor) != version
    }


def _with_prefix(key: str, names: Collection[str], model: nn.Module) -> str | None:
    """A base model's names lack the prefix that they have under a head."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    return next((name for name in (key, prefix + key, key.removeprefix(prefix)) if name in names), None)


def _is_pretrained(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _natural_order(key: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in key.split(".")]
