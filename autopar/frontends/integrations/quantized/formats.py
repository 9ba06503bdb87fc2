"""Each library's quantised weights as packed ones, and back, bit for bit.

A block of theirs may be longer than a record, or run over the end of a row. Its scale is then repeated.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from autopar.base.compat.modules import own_parameters
from autopar.ops.kernels.quantized import Encoding, join, name_table, split, table_on

_BLOCKS_OF_A_RECORD = 8
_LONGEST_BLOCK = 256
_AO_CLASSES = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")
_AO_ACTIVATIONS = ("act_quant_kwargs", "activation_quantization")


class WeightFormat(Protocol):
    """What is known of a layer's weight besides its bytes."""

    encoding: Encoding

    def pack(self, layer: Any) -> Tensor:
        """From the library's own layer, which is left without the pieces that it kept beside the weight."""

    def restore(self, layer: Any, packed: Tensor) -> Tensor:
        """The library's own parameter."""


def format_of(layer: Any) -> Bnb4bit | Bnb8bit | Torchao | None:
    """``None`` unless this is a linear layer with a library's own ``forward`` and a frozen weight that it quantised."""
    if not isinstance(layer, nn.Linear) or "forward" in vars(layer) or "weight" not in own_parameters(layer):
        return None
    weight: Any = layer.weight
    forward, bnb = type(layer).forward, getattr(sys.modules.get("bitsandbytes"), "nn", None)
    if weight is None or weight.requires_grad or weight.is_meta:
        return None
    if bnb and forward is bnb.Linear4bit.forward and (state := getattr(weight, "quant_state", None)):
        is_usual = tuple(state.shape) == (layer.out_features, layer.in_features) and layer.in_features % 2 == 0
        return Bnb4bit(weight) if is_usual and not getattr(state, "encoding_format_for_cpu", False) else None
    if bnb and forward is bnb.Linear8bitLt.forward and weight.dtype is torch.int8:
        return Bnb8bit(row_encoding(layer.in_features))
    kind = type(weight)
    if forward is nn.Linear.forward and kind.__module__.startswith("torchao.") and kind.__name__ in _AO_CLASSES:
        has_more = set(weight.__tensor_flatten__()[0]) - {"qdata", "scale", "zero_point"}
        return None if has_more or any(getattr(weight, name, None) for name in _AO_ACTIVATIONS) else Torchao(weight)
    return None


def nested_encoding(inputs: int, block: int, table: str, scale_table: str) -> Encoding:
    block = math.gcd(inputs, block)
    return Encoding(4, block, math.gcd(inputs // block, _BLOCKS_OF_A_RECORD), 2, table, scale_table)


def row_encoding(inputs: int) -> Encoding:
    return Encoding(8, math.gcd(inputs, _LONGEST_BLOCK), 1, 1, _byte_table(torch.int8, 1 / 127))


def _byte_table(dtype: torch.dtype, unit: float = 1.0) -> str:
    return name_table(torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float() * unit)


class Bnb4bit:
    def __init__(self, weight: Any) -> None:
        state = weight.quant_state
        self.notes = {key: getattr(weight, key) for key in ("blocksize", "compress_statistics", "quant_type")}
        self._shape, self._dtype, self._storage = state.shape, state.dtype, weight.dtype
        self._block, self._group = state.blocksize, state.state2.blocksize if state.nested else 0
        table, inputs = name_table(state.code), state.shape[1]
        self.encoding = Encoding(4, math.gcd(inputs, self._block), 1, 1, table)
        if state.nested:
            self.encoding = nested_encoding(inputs, self._block, table, name_table(state.state2.code))

    @property
    def _repeats(self) -> tuple[int, int]:
        """How many of our blocks are one of theirs, and how many records are one group of their blocks."""
        return self._block // self.encoding.block, self._block * self._group // self.encoding.elements

    def pack(self, layer: Any) -> Tensor:
        state, encoding, count = layer.weight.quant_state, self.encoding, math.prod(self._shape)
        scales = state.absmax.repeat_interleave(self._repeats[0])[: count // encoding.block]
        codes, layer.quant_state = layer.weight.data.flatten(), None
        if not state.nested:
            return join(self._shape[0], codes, [scales])
        factors = state.state2.absmax.repeat_interleave(self._repeats[1])[: count // encoding.elements]
        return join(self._shape[0], codes, [factors, state.offset.expand_as(factors)], scales)

    def restore(self, layer: Any, packed: Tensor) -> Tensor:
        import bitsandbytes as bnb

        (codes, floats, scales), device = split(self.encoding, packed), packed.device
        nested: dict[str, Any] = {}
        if self._group:
            factors, table = floats[:: self._repeats[1], 0].clone(), table_on(self.encoding.scale_table, device).clone()
            second = bnb.functional.QuantState(factors, code=table, blocksize=self._group, dtype=torch.float32)
            nested = {"offset": floats[0, 1].clone(), "state2": second}
        absmax = (scales if nested else floats).flatten()[:: self._repeats[0]].clone()
        table, kind = table_on(self.encoding.table, device).clone(), self.notes["quant_type"]
        state = bnb.functional.QuantState(absmax, self._shape, table, self._block, kind, self._dtype, **nested)
        data, layer.quant_state = codes.flatten().view(self._storage).unsqueeze(1), state
        options = {"quant_storage": self._storage, "module": layer, "bnb_quantized": True}
        return bnb.nn.Params4bit(data, quant_state=state, **options, **self.notes)


@dataclass
class Bnb8bit:
    encoding: Encoding

    def pack(self, layer: Any) -> Tensor:
        weight, state = layer.weight, layer.state
        scales = state.SCB if getattr(weight, "SCB", None) is None else weight.SCB
        state.reset_grads()
        scales = scales.repeat_interleave(weight.shape[1] // self.encoding.block)
        # Models look for this dtype before they cast their activations to a weight's.
        return join(len(weight), weight.data, [scales]).view(torch.int8)

    def restore(self, layer: Any, packed: Tensor) -> Tensor:
        import bitsandbytes as bnb

        codes, floats, _ = split(self.encoding, packed)
        data, scales = codes.reshape(len(packed), -1).view(torch.int8), floats[:: packed.shape[1], 0].clone()
        return bnb.nn.Int8Params(data, requires_grad=False, CB=data, SCB=scales)


class Torchao:
    def __init__(self, weight: Any) -> None:
        names, self._context = weight.__tensor_flatten__()
        self._class, self._shape, self._block = type(weight), tuple(weight.shape), tuple(weight.block_size)
        self._pieces = {name: (getattr(weight, name).shape, getattr(weight, name).dtype) for name in names}
        has_zeros = "zero_point" in names and bool(weight.zero_point.any())
        self._floats = ["scale", "zero_point"][: 1 + has_zeros]
        block = math.gcd(self._block[1], _LONGEST_BLOCK)
        self.encoding = Encoding(8, block, 1, len(self._floats), _byte_table(weight.qdata.dtype))

    def pack(self, layer: Any) -> Tensor:
        (rows, _), (height, width), weight = self._shape, self._block, layer.weight
        grids = (getattr(weight, name).reshape(rows // height, -1) for name in self._floats)
        floats = [x.repeat_interleave(height, 0).repeat_interleave(width // self.encoding.block, 1) for x in grids]
        return join(rows, weight.qdata, floats)

    def restore(self, layer: Any, packed: Tensor) -> Tensor:
        codes, floats, _ = split(self.encoding, packed)
        grids = floats.view(*packed.shape[:2], -1)[:: self._block[0], :: self._block[1] // self.encoding.block]
        pieces = {name: packed.new_zeros(shape, dtype=dtype) for name, (shape, dtype) in self._pieces.items()}
        pieces["qdata"].view(torch.uint8).copy_(codes.reshape(self._shape))
        for name, grid in zip(self._floats, grids.unbind(2), strict=False):
            pieces[name].copy_(grid.reshape(pieces[name].shape))
        weight = self._class.__tensor_unflatten__(pieces, self._context, self._shape, None)
        return nn.Parameter(weight, requires_grad=False)
