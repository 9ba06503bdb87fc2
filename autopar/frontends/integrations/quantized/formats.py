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
_AO_ACTIVATIONS = ("act_quant_kwargs", "activation_quantization", "act_mapping_type")


class WeightFormat(Protocol):
    """What is known of a layer's weight besides its bytes."""

    encoding: Encoding

    def pack(self, layer: Any) -> Tensor:
        """From the library's own layer, which is left without the pieces that it kept beside the weight."""

    def restore(self, layer: Any, packed: Tensor) -> Tensor:
        """The library's own parameter."""


def format_of(layer: Any) -> WeightFormat | None:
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
    if forward is nn.Linear.forward and is_of_torchao(weight):
        known = _AO_FORMATS[type(weight).__name__]
        has_more = set(weight.__tensor_flatten__()[0]) - known.PIECES
        is_usual = not has_more and (known is TorchaoBytes or layer.in_features % 2 == 0)
        return known(weight) if is_usual and not any(getattr(weight, name, None) for name in _AO_ACTIVATIONS) else None
    return None


def is_of_torchao(weight: Any) -> bool:
    return type(weight).__module__.startswith("torchao.") and type(weight).__name__ in _AO_FORMATS


def nested_encoding(inputs: int, block: int, table: str, scale_table: str, group: int = 256) -> Encoding:
    block = math.gcd(inputs, block)
    return Encoding(4, block, math.gcd(inputs // block, _BLOCKS_OF_A_RECORD, group), 2, table, scale_table)


def row_encoding(inputs: int) -> Encoding:
    return Encoding(8, math.gcd(inputs, _LONGEST_BLOCK), 1, 1, _byte_table(torch.int8, 1 / 127))


def _byte_table(dtype: torch.dtype, unit: float = 1.0) -> str:
    return name_table(torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float() * unit)


class _FlatBlocks:
    """4-bit codes whose blocks run on over the rows' ends. With a ``group``, so many scales are quantised together."""

    def __init__(self, shape: torch.Size, block: int, table: Tensor, group: int = 0, scale_table: str = "") -> None:
        self._shape, self._block, self._group = shape, block, group
        self.encoding = Encoding(4, math.gcd(shape[1], block), 1, 1, name_table(table))
        if group:
            self.encoding = nested_encoding(shape[1], block, self.encoding.table, scale_table, group)
        self._blocks, self._records = block // self.encoding.block, block * group // self.encoding.elements
        """How many of our blocks are one of theirs, and how many records are one of their groups."""

    def _join(self, codes: Tensor, scales: Tensor, factors: Tensor | None = None, offset: Any = None) -> Tensor:
        rows, count = self._shape[0], math.prod(self._shape)
        scales = scales.repeat_interleave(self._blocks)[: count // self.encoding.block]
        if factors is None:
            return join(rows, codes.flatten(), [scales])
        factors = factors.repeat_interleave(self._records)[: count // self.encoding.elements]
        return join(rows, codes.flatten(), [factors, offset.expand_as(factors)], scales)

    def _split(self, packed: Tensor) -> list[Tensor]:
        codes, floats, scales = split(self.encoding, packed)
        nested = (floats[:: self._records, 0], floats[0, 1]) if self._group else ()
        return [
            codes.flatten(),
            *(x.clone() for x in ((scales if nested else floats).flatten()[:: self._blocks], *nested)),
        ]


class Bnb4bit(_FlatBlocks):
    def __init__(self, weight: Any) -> None:
        state = weight.quant_state
        self.notes = {key: getattr(weight, key) for key in ("blocksize", "compress_statistics", "quant_type")}
        self._dtype, self._storage = state.dtype, weight.dtype
        nested = (state.state2.blocksize, name_table(state.state2.code)) if state.nested else ()
        super().__init__(state.shape, state.blocksize, state.code, *nested)

    def pack(self, layer: Any) -> Tensor:
        state, layer.quant_state = layer.weight.quant_state, None
        nested = (state.state2.absmax, state.offset) if state.nested else ()
        return self._join(layer.weight.data, state.absmax, *nested)

    def restore(self, layer: Any, packed: Tensor) -> Tensor:
        import bitsandbytes as bnb

        (codes, absmax, *more), device = self._split(packed), packed.device
        nested: dict[str, Any] = {}
        if more:
            table = table_on(self.encoding.scale_table, device).clone()
            second = bnb.functional.QuantState(more[0], code=table, blocksize=self._group, dtype=torch.float32)
            nested = {"offset": more[1], "state2": second}
        table, kind = table_on(self.encoding.table, device).clone(), self.notes["quant_type"]
        state = bnb.functional.QuantState(absmax, self._shape, table, self._block, kind, self._dtype, **nested)
        data, layer.quant_state = codes.view(self._storage).unsqueeze(1), state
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


class _Flattened:
    """A weight of torchao without its values."""

    def __init__(self, weight: Any) -> None:
        names, self._context = weight.__tensor_flatten__()
        self._class, self._shape = type(weight), tuple(weight.shape)
        self._pieces = {name: (getattr(weight, name).shape, getattr(weight, name).dtype) for name in names}

    def with_values(self, device: torch.device, **values: Tensor) -> Tensor:
        """Pieces that are left out are zeros."""
        pieces = {name: torch.zeros(shape, dtype=dtype, device=device) for name, (shape, dtype) in self._pieces.items()}
        for name, value in values.items():
            piece = pieces[name].view(torch.uint8) if value.dtype is torch.uint8 else pieces[name]
            piece.copy_(value.reshape(piece.shape))
        return nn.Parameter(self._class.__tensor_unflatten__(pieces, self._context, self._shape, None), False)


class TorchaoBytes:
    PIECES = frozenset(("qdata", "scale", "zero_point"))

    def __init__(self, weight: Any) -> None:
        self._blank, self._shape, self._block = _Flattened(weight), tuple(weight.shape), tuple(weight.block_size)
        has_zeros = getattr(weight, "zero_point", None) is not None and bool(weight.zero_point.any())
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
        return self._blank.with_values(
            packed.device, qdata=codes, **dict(zip(self._floats, grids.unbind(2), strict=True))
        )


class TorchaoNf4(_FlatBlocks):
    """It divides its scales by the factors that others multiply by."""

    PIECES = frozenset(("quantized_data", "quantized_scalers", "quantization_factor", "scaler_mean", "nf4"))

    def __init__(self, weight: Any) -> None:
        self._blank = _Flattened(weight)
        super().__init__(weight.shape, weight.block_size, weight.nf4, weight.scaler_block_size, _byte_table(torch.int8))

    def pack(self, layer: Any) -> Tensor:
        weight = layer.weight
        factors = 1 / weight.quantization_factor.float()
        return self._join(weight.quantized_data, weight.quantized_scalers, factors, weight.scaler_mean)

    def restore(self, layer: Any, packed: Tensor) -> Tensor:
        (codes, scales, factors, mean), table = self._split(packed), table_on(self.encoding.table, packed.device)
        return self._blank.with_values(
            packed.device, quantized_data=codes, quantized_scalers=scales, quantization_factor=1 / factors,
            scaler_mean=mean, nf4=table,
        )  # fmt: skip


class TorchaoInt4:
    """The CPU's. The order of its codes depends on the processor, so it is learnt by packing their positions."""

    PIECES = frozenset(("qdata", "scale_and_zero"))

    def __init__(self, weight: Any) -> None:
        self._blank, self._shape = _Flattened(weight), tuple(weight.shape)
        self.encoding = Encoding(4, weight.block_size[1], 1, 2, name_table(torch.arange(-8, 8)), adds=True)

    def pack(self, layer: Any) -> Tensor:
        positions = torch.arange(math.prod(self._shape), dtype=torch.int32).view(self._shape)
        shifts = range(0, positions.numel().bit_length(), 4)
        order = sum(_nibbles(_shuffled(positions >> shift & 15)).int() << shift for shift in shifts)
        codes = torch.empty(positions.numel(), dtype=torch.uint8)
        codes[order] = _nibbles(layer.weight.qdata)
        floats = layer.weight.scale_and_zero.permute(2, 1, 0)
        return join(self._shape[0], codes[::2] << 4 | codes[1::2], list(floats))

    def restore(self, layer: Any, packed: Tensor) -> Tensor:
        codes, floats, _ = split(self.encoding, packed := packed.cpu())
        qdata, floats = _shuffled(_nibbles(codes).view(self._shape).int()), floats.view(len(packed), -1, 2)
        return self._blank.with_values(packed.device, qdata=qdata, scale_and_zero=floats.transpose(0, 1))


def _nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes >> 4, codes & 15], -1).flatten()


def _shuffled(codes: Tensor) -> Tensor:
    return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)


_AO_FORMATS: dict[str, Any] = {
    **dict.fromkeys(("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor"), TorchaoBytes),
    "NF4Tensor": TorchaoNf4,
    "Int4OpaqueTensor": TorchaoInt4,
}
