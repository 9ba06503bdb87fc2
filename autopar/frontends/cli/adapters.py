"""``--lora``: a model with peft's adapters."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autopar.base.errors import OptionError
from autopar.frontends.cli.source import Loaded
from autopar.frontends.integrations.quantized.formats import nested_encoding, row_encoding
from autopar.frontends.integrations.quantized.layers import hold_blank
from autopar.ops.kernels.quantized import name_table


@dataclass(frozen=True)
class AdaptedSource:
    """Adapters on every linear layer but the head. The rest is frozen."""

    source: Callable[[], Loaded]
    rank: int
    dtype: torch.dtype | None = None
    """In which the base would be loaded."""
    quantize: str | None = None

    def __call__(self) -> Loaded:
        if importlib.util.find_spec("peft") is None:
            raise OptionError("--lora needs peft. Install it with `pip install peft`.")
        import peft

        loaded = self.source()
        is_meta = any(parameter.is_meta for parameter in loaded.module.parameters())
        # Adapters that start at zero would leave half of them without a gradient to check.
        config = peft.LoraConfig(r=self.rank, target_modules="all-linear", init_lora_weights=is_meta)
        if self.dtype:
            for parameter in loaded.module.parameters():
                parameter.data = parameter.data.to(self.dtype if parameter.is_floating_point() else None)
        try:
            with torch.device("meta" if is_meta else "cpu"):
                model = peft.get_peft_model(loaded.module, config)
        except ValueError as error:
            raise OptionError(f"peft cannot add adapters to {type(loaded.module).__name__}: {error}") from error
        if self.quantize:
            quantize_bases(model, self.quantize)
        return loaded._replace(module=model)


def quantize_bases(model: nn.Module, kind: str) -> None:
    """Put meta weights of the sizes of bitsandbytes' ``"nf4"``, with double quantisation, or ``"int8"`` under LoRA."""
    from peft.tuners.lora import Linear

    # Prices do not depend on the tables' values.
    nibbles, octets = (name_table(torch.linspace(-1, 1, count, device="cpu")) for count in (16, 256))
    adapters: list[Any] = [module for module in model.modules() if isinstance(module, Linear)]
    for adapter in (adapter for adapter in adapters if adapter.in_features % 2 == 0):
        inputs, layer = adapter.in_features, nn.Linear(adapter.in_features, adapter.out_features, device="meta")
        layer.bias, adapter.base_layer = adapter.base_layer.bias, layer
        hold_blank(layer, nested_encoding(inputs, 64, nibbles, octets) if kind == "nf4" else row_encoding(inputs))
