"""Packing a model's quantised layers, so that transformers, diffusers and PEFT can still count, merge and expand."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar.frontends.integrations.quantized.formats import Bnb4bit, format_of
from autopar.frontends.integrations.quantized.layers import (
    QuantizedLinear,
    file_forms,
    hold_packed,
    is_torchaos,
    packed_layers,
    unpacked,
)
from autopar.job.comm.communicator import Comm
from autopar.ops.kernels.quantized import dequantize
from autopar.state.parameters.masters import is_offloaded, moved, provisional_spec
from autopar.state.tensors.interface import to_global


def pack_layer(layer: Any) -> None:
    """If it is quantised."""
    if weight_format := format_of(layer):
        vars(layer).update(weight_format=weight_format, file_entries=file_forms(layer))
        hold_packed(layer, weight_format.pack(layer), weight_format.encoding)
        vars(layer.weight).update(weight_format.notes if isinstance(weight_format, Bnb4bit) else {})
        layer.weight._is_hf_initialized = True  # It may be in the midst of from_pretrained.
        _teach_peft()


def pack_layers(model: nn.Module) -> None:
    for layer in model.modules():
        pack_layer(layer)
    for module in model.modules():
        if hasattr(type(module), "num_parameters") and packed_layers(module):
            vars(module)["num_parameters"] = MethodType(_count_weights, module)
            if quantizer := vars(module).get("hf_quantizer"):
                quantizer._dequantize = _dequantize


def _count_weights(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """In place of the libraries' ``num_parameters``, which would count bytes. Trainers log flops by it."""
    counted = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    return counted if only_trainable else counted + _uncounted(model)


def _uncounted(model: nn.Module) -> int:
    return sum(layer.in_features * layer.out_features - layer.weight.numel() for layer in packed_layers(model))


def _dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    """For ``model.dequantize()``, whose quantizer knows only its library's own weights. Shards give shards."""
    for layer in packed_layers(model):
        values = dequantize(_whole(weight := layer.weight), layer.encoding, dtype or model.dtype)
        if isinstance(weight, DTensor):
            comm = Comm.of(weight.device_mesh)
            values = moved(values, comm, provisional_spec(values.shape, comm.shape), is_offloaded(weight))
        layer.__class__, layer.weight = nn.Linear, nn.Parameter(values)  # type: ignore[assignment]
    return model


def _whole(weight: Tensor) -> Tensor:
    return to_global(weight).to(Comm.of(weight.device_mesh).device) if isinstance(weight, DTensor) else weight


@functools.cache
def _teach_peft() -> None:
    """An adapter merges into a quantised weight with that weight's own library."""
    if importlib.util.find_spec("peft") is None:
        return
    from peft import PeftModel, tuners
    from peft.tuners.lora import model, torchao

    def dispatch(target: Any, adapter_name: str, config: Any, **kwargs: Any) -> Any:
        is_ours = is_torchaos(target.get_base_layer() if hasattr(target, "get_base_layer") else target)
        return (torchao.TorchaoLoraLinear if is_ours else theirs)(target, adapter_name, config=config, **kwargs)

    def count(module: Any) -> tuple[int, int]:
        trained, total = count_bytes(module)
        return trained, total + _uncounted(module)

    theirs, model.dispatch_torchao = model.dispatch_torchao, dispatch
    count_bytes = PeftModel.get_nb_trainable_parameters
    PeftModel.get_nb_trainable_parameters = count  # type: ignore[method-assign, assignment]
    for file in Path(tuners.__file__).parent.glob("*/bnb.py") if "bitsandbytes" in sys.modules else ():
        importlib.import_module(f"peft.tuners.{file.parent.name}.bnb")
    kinds: list[Any] = [tuners.tuners_utils.BaseTunerLayer]
    for kind in kinds:
        kinds += [subclass for subclass in kind.__subclasses__() if subclass not in kinds]
        for name in vars(kind).keys() & {"merge", "unmerge", "olora_init"}:
            setattr(kind, name, _on_unpacked(vars(kind)[name]))


def _on_unpacked(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def wrapper(adapter: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(layer := adapter.get_base_layer(), QuantizedLinear):
            return method(adapter, *args, **kwargs)
        with unpacked(layer, _whole(layer.weight)):
            vars(layer).pop("forward", None)
            method(adapter, *args, **kwargs)
            weight_format: Any = format_of(layer)
            layer_entries, packed = file_forms(layer), weight_format.pack(layer)
        if packed.shape == layer.weight.shape:
            layer.weight.copy_(packed)
        else:
            layer.weight.data = packed
        vars(layer).update(
            weight_format=weight_format, file_entries=layer_entries, encoding=str(weight_format.encoding)
        )
        return None

    return wrapper
