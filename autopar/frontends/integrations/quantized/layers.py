"""A quantised layer stays the same module, of a subclass of its class, with a plain frozen parameter of bytes.

So layouts, gathers, offloading and checkpoints need to know nothing of quantisation.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from autopar.base.compat.modules import own_parameters
from autopar.base.errors import AutoparError
from autopar.frontends.integrations.quantized.formats import WeightFormat, format_of
from autopar.ops.kernels.quantized import Encoding, QuantizedProduct, dequantize


class QuantizedLinear(nn.Linear):
    encoding: str
    weight_format: WeightFormat
    unpacked_class: type[nn.Module]
    file_entries: dict[str, tuple[torch.Size, torch.dtype]]
    """What its library's state dict has in the place of the weight."""
    keeps_input_dtype: bool
    """Whether it casts its result back, as a 4-bit layer of bitsandbytes does."""

    _save_to_state_dict = nn.Module._save_to_state_dict

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise AutoparError(f"A quantised layer got {x.dtype} input. Do not cast activations to its weight's dtype.")
        kind, dtype = x.device.type, getattr(self, "compute_dtype", None) or x.dtype
        dtype = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else dtype
        rows = QuantizedProduct.apply(x.to(dtype).reshape(-1, self.in_features), self.weight, self.encoding, False)
        y = rows.view(*x.shape[:-1], self.out_features)
        y = y if self.bias is None else y + self.bias.to(dtype)
        return y.to(x.dtype) if self.keeps_input_dtype else y

    def dequantize(self) -> Tensor:
        return dequantize(self.weight, self.encoding, getattr(self, "compute_dtype", None) or torch.float32)

    @property
    def W_q(self) -> Tensor:
        """By this name PEFT knows a layer that has ``dequantize``, which DoRA calls."""
        return self.weight


@functools.cache
def _packed_class(own: type) -> type:
    return type(own.__name__, (QuantizedLinear, own), {"unpacked_class": own, "__module__": __name__})


def hold_packed(layer: Any, weight: Tensor, encoding: Encoding) -> None:
    layer.__class__ = _packed_class(layer.__class__)
    layer.weight, layer.encoding, layer.keeps_input_dtype = (
        nn.Parameter(weight, False),
        str(encoding),
        encoding.bits == 4,
    )


def packed_layers(model: nn.Module) -> list[QuantizedLinear]:
    return [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]


def is_torchaos(layer: nn.Module) -> bool:
    """It has no class of its own for a quantised layer."""
    return isinstance(layer, QuantizedLinear) and layer.unpacked_class.forward is nn.Linear.forward


def _entries(layer: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in layer.state_dict(keep_vars=True).items() if key != "bias"}


def file_forms(layer: nn.Module) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {key: (value.shape, value.dtype) for key, value in _entries(layer).items()}


def _packed_owner(model: nn.Module, name: str) -> QuantizedLinear | None:
    path, _, key = name.rpartition(".")
    return layer if key == "weight" and isinstance(layer := model.get_submodule(path), QuantizedLinear) else None


def _flattened(model: nn.Module, tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    layers = {name: layer for name in tensors if (layer := _packed_owner(model, name))}
    return flatten_tensor_state_dict(tensors | {n: x.weight_format.restore(x, tensors[n]) for n, x in layers.items()})


def file_metadata(model: nn.Module, blanks: dict[str, Tensor]) -> dict[str, str]:
    """torchao describes its weights in the files' headers."""
    return _flattened(model, blanks)[1] if any(map(is_torchaos, model.modules())) else {}


def as_in_files(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Whole or meta tensors of the model's state dict, with each packed weight as its library writes it."""
    result = {}
    for name, tensor in tensors.items():
        path = name.rpartition(".")[0]
        if (layer := _packed_owner(model, name)) is None:
            result[name] = tensor
        elif is_torchaos(layer):
            result |= _flattened(model, {name: tensor})[0]
        elif tensor.is_meta:
            result |= {
                f"{path}.{k}": tensor.new_empty(size, dtype=dtype) for k, (size, dtype) in layer.file_entries.items()
            }
        else:
            with unpacked(layer, tensor):
                result |= {f"{path}.{k}": value.data for k, value in _entries(layer).items()}
    return result


@contextmanager
def packed_blanks(model: nn.Module) -> Iterator[None]:
    """In here quantised layers are packed, without values, which is all that planning needs."""
    with ExitStack() as stack:
        if isinstance(model, nn.Module):
            for layer in model.modules():
                if weight_format := format_of(layer):
                    stack.enter_context(_restored(layer))
                    hold_blank(layer, weight_format.encoding)
        yield


def hold_blank(layer: Any, encoding: Encoding) -> None:
    shape = (layer.out_features, layer.in_features // encoding.elements, sum(encoding.padded_sections))
    hold_packed(layer, torch.empty(shape, dtype=torch.uint8, device="meta"), encoding)


@contextmanager
def _restored(layer: Any) -> Iterator[None]:
    kind, weight, attributes = type(layer), own_parameters(layer)["weight"], dict(vars(layer))
    try:
        yield
    finally:
        layer.__class__, own_parameters(layer)["weight"] = kind, weight
        vars(layer).clear()
        vars(layer).update(attributes)


@contextmanager
def unpacked(layer: Any, whole: Tensor | None = None) -> Iterator[None]:
    """In here the layer is its library's again. ``whole`` is its packed weight, if the layer has only a shard."""
    whole = own_parameters(layer)["weight"] if whole is None else whole
    with _restored(layer):
        layer.__class__ = layer.unpacked_class
        own_parameters(layer)["weight"] = layer.weight_format.restore(layer, whole.detach())
        yield
