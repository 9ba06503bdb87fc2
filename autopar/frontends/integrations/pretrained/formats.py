"""The folders that transformers, diffusers, PEFT and Accelerate write, as far as an export needs to know them."""

from __future__ import annotations

import functools
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopar.frontends.integrations.pretrained.plain import as_plain, zeros_for
from autopar.frontends.integrations.quantized.formats import TorchaoBytes
from autopar.frontends.integrations.quantized.layers import as_in_files, file_metadata, is_torchaos
from autopar.state.parameters.precision import model_dtype
from autopar.state.tensors.interface import global_shape

Tensors = dict[str, Tensor]

_STREAMED_OPTIONS = {"max_shard_size", "variant", "save_original_format", "is_main_process", "save_function"}


@dataclass
class Format:
    """How to write a model's folder a few tensors at a time."""

    files: dict[str, Tensors]
    """The weight files, each with its tensors on the meta device."""
    groups: list[list[str]]
    """The names of the state dict that are converted together."""
    convert: Callable[[Tensors], Tensors] = dict
    write_rest: Callable[[Path], None] = lambda folder: None
    metadata: Mapping[str, str] | None = None
    """For the header of each file."""


def format_of(module: Any, state: dict[str, Any], options: dict[str, Any]) -> Format | None:
    """``None`` where only the model's own ``save_pretrained`` knows what to write."""
    own, blanks = getattr(type(module), "save_pretrained", None), _blanks(state)
    if own is None:
        return Format({"model.safetensors": blanks}, [[name] for name in blanks])
    unusual = [name for name in options.keys() - _STREAMED_OPTIONS - {"safe_serialization"} if options[name]]
    method = getattr(module, "quantization_method", "") if getattr(module, "hf_quantizer", None) else None
    formats = {type(layer.weight_format) for layer in module.modules() if is_torchaos(layer)}
    is_known = (method, formats) in ((None, set()), ("bitsandbytes", set()))
    is_known |= (method, formats, own.__module__) == ("torchao", {TorchaoBytes}, "transformers.modeling_utils")
    if unusual or not is_known or holds_own_adapters(module) or options.get("safe_serialization") is False:
        return None
    if own.__module__ == "transformers.modeling_utils":
        return _transformers(module, state, options)
    if own.__module__ == "diffusers.models.modeling_utils":
        convert = functools.partial(as_in_files, module)
        files, write_index = _split(
            convert(blanks), "diffusion_pytorch_model", {"max_shard_size": "10GB", **options}, {}
        )
        groups = [[name] for name in blanks]
        return Format(files, groups, convert, lambda folder: write_index(folder) or module.save_config(folder))
    return None


def accelerate_format(module: nn.Module, state: dict[str, Any], options: dict[str, Any]) -> Format:
    """That of ``Accelerator.save_model``: the weights alone, and a tied one under its first name."""
    firsts = {id(tensor): name for name, tensor in reversed(state.items())}
    blanks = _blanks({name: tensor for name, tensor in state.items() if firsts[id(tensor)] == name})
    files, write_index = _split(blanks, "model", options, {})
    return Format(files, [[name] for name in blanks], write_rest=write_index)


def holds_own_adapters(module: Any) -> bool:
    """After ``add_adapter`` or ``load_adapter``, a model of transformers saves only those."""
    return hasattr(module, "get_adapter_state_dict") and module._hf_peft_config_loaded


def saved_names(module: Any, state: dict[str, Any], options: dict[str, Any]) -> list[str]:
    """The names of ``state`` that the model's own method reads: under PEFT, not those of the frozen base."""
    peft = sys.modules.get("peft")
    if peft is None or not (isinstance(module, peft.PeftModel) or holds_own_adapters(module)):
        return list(state)
    zeros = {name: zeros_for(value) for name, value in state.items() if isinstance(value, Tensor)}
    embeddings, saved = options.get("save_embedding_layers", "auto"), set()
    with as_plain(module, {id(state[name]): tensor for name, tensor in zeros.items()}):
        for adapter in options.get("selected_adapters") or module.peft_config:
            chosen = peft.get_peft_model_state_dict(module, dict(zeros), adapter, save_embedding_layers=embeddings)
            # A soft prompt is computed by its encoder.
            saved |= {id(tensor) for key, tensor in chosen.items() if key != "prompt_embeddings"}
    is_selection = saved <= set(map(id, zeros.values()))
    return [n for n, t in zeros.items() if id(t) in saved or n.startswith("prompt_encoder.") or not is_selection]


def in_own_dtypes(module: nn.Module) -> AbstractContextManager[None]:
    """For a method that is given the weights, and writes their dtype into the config."""
    return as_plain(module, {id(p): zeros_for(p) for p in module.parameters() if model_dtype(p) != p.dtype})


def _blanks(state: dict[str, Any]) -> Tensors:
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return {name: torch.empty(global_shape(t), dtype=model_dtype(t), device="meta") for name, t in tensors.items()}


def _transformers(module: Any, state: dict[str, Any], options: dict[str, Any]) -> Format:
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    ignored, blanks = module._keys_to_ignore_on_save or (), _blanks(state)
    # Transformers finds ties by their memory, so each distinct tensor gets a little.
    tokens = {id(tensor): torch.zeros(1, device="cpu") for tensor in state.values()}
    kept = {name: tokens[id(state[name])] for name in blanks if name not in ignored}
    blanks = {name: blanks[name] for name in remove_tied_weights_from_state_dict(kept, module)}

    def convert(tensors: Tensors) -> Tensors:
        tensors = as_in_files(module, tensors)
        return revert_weight_conversion(module, tensors) if options.get("save_original_format", True) else tensors

    stored = convert(dict(blanks))
    files, write_index = _split(
        stored, "model", {"max_shard_size": "50GB", **options}, {"total_parameters": module.num_parameters()}
    )

    def write_rest(folder: Path) -> None:
        with in_own_dtypes(module):
            vars(module).pop("hf_quantizer", None)  # It would bring the weights back.
            module.save_pretrained(str(folder), state_dict={}, save_original_format=False)
        for empty in folder.glob("*.safetensors"):
            empty.unlink()
        write_index(folder)

    return Format(files, _groups(blanks, convert, stored), convert, write_rest, file_metadata(module, blanks))


def _groups(blanks: Tensors, convert: Callable[[Tensors], Tensors], stored: Tensors) -> list[list[str]]:
    """The smallest subtrees of the model that convert alone as they do in the whole."""
    expected = sorted((key, tensor.shape) for key, tensor in stored.items())
    for levels in range(max((name.count(".") for name in blanks), default=0) + 1):
        groups: dict[str, Tensors] = defaultdict(dict)
        for name, blank in blanks.items():
            groups[name.rsplit(".", levels)[0]][name] = blank
        try:
            found = [(key, t.shape) for group in groups.values() for key, t in convert(dict(group)).items()]
        except Exception:
            continue
        if sorted(found) == expected:
            return [list(group) for group in groups.values()]
    return [list(blanks)]


def _split(
    blanks: Tensors, stem: str, options: dict[str, Any], facts: dict[str, Any]
) -> tuple[dict[str, Tensors], Callable[[Path], Any]]:
    """The tensors of each file, and a function that writes the index if there are several."""
    from huggingface_hub import split_torch_state_dict_into_shards

    variant = f".{options['variant']}" if options.get("variant") else ""
    blanks = {key: torch.empty(blank.shape, dtype=blank.dtype, device="meta") for key, blank in blanks.items()}
    split = split_torch_state_dict_into_shards(
        blanks, filename_pattern=stem + variant + "{suffix}.safetensors", max_shard_size=options["max_shard_size"]
    )

    def write_index(folder: Path) -> None:
        if split.is_sharded:
            index = {"metadata": facts | split.metadata, "weight_map": split.tensor_to_filename}
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            (folder / f"{stem}.safetensors.index{variant}.json").write_text(text, encoding="utf-8")

    return {file: {key: blanks[key] for key in keys} for file, keys in split.filename_to_tensors.items()}, write_index
