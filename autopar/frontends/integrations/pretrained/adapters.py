"""PEFT's adapters around weights that are sharded, or that have no values yet."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from autopar.base.compat.modules import meta_copy
from autopar.state.checkpoint.weights import ModelTensors
from autopar.state.parameters.ownership import any_owned
from autopar.state.parameters.unfilled import is_unfilled
from autopar.state.tensors.interface import fill_parameter

_CUTTER = "_reshard_dtensor_values_for_load"
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")


def base_of(model: Any) -> nn.Module:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def base_name(name: str) -> str:
    """What a tensor was called before PEFT wrapped its model."""
    return _WRAPPERS.sub("", name)


def is_lora(name: str) -> bool:
    return ".lora_" in name


def start_lora(weights: ModelTensors) -> None:
    """Give the adapters of a meta model their first values, the first rank's, where those need no base weights."""
    configs = getattr(weights.module, "peft_config", {})
    for path, layer in weights.module.named_modules():
        if not hasattr(type(layer), "reset_lora_parameters"):
            continue
        for adapter, config in configs.items():
            own = {n: p for n, p in layer.named_parameters() if re.match(rf"lora_\w*[AB]\.{re.escape(adapter)}\b", n)}
            if own and all(map(is_unfilled, own.values())) and config.init_lora_weights in (True, False, "gaussian"):
                values = _first_values(meta_copy(layer), adapter, config.init_lora_weights)
                weights.allocate([f"{path}.{name}" for name in own])
                for name, parameter in own.items():
                    value = values[name].detach()
                    fill_parameter(parameter, weights.comm.broadcast(value) if weights.comm else value)


def _first_values(layer: Any, adapter: str, how: bool | str) -> dict[str, nn.Parameter]:
    for matrices in (layer.lora_A, layer.lora_B):
        if adapter in matrices:
            matrices[adapter].to_empty(device="cpu").reset_parameters()
    for tables in (layer.lora_embedding_A, layer.lora_embedding_B):
        if adapter in tables:
            nn.init.normal_(tables.to_empty(device="cpu")[adapter])
    layer.reset_lora_parameters(adapter, how)
    return dict(layer.named_parameters())


def keep_adapters_whole() -> None:
    """PEFT would cut them itself, and knows neither stages nor unnamed mesh axes. ``load_state_dict`` takes any."""
    loader = sys.modules.get("peft.utils.save_and_load")
    if (cut := getattr(loader, _CUTTER, None)) and not isinstance(cut, functools.partial):
        setattr(loader, _CUTTER, functools.partial(_cut_for_others, cut))


def _cut_for_others(cut: Callable[..., Any], model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    return state if any_owned(list(model.parameters())) else cut(model, state)
