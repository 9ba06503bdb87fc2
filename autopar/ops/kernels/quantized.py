"""Products with frozen, quantised weights, which are expanded just before each use.

A packed weight is bytes of the shape (outputs, records, bytes of a record). A record has consecutive inputs of one row
and all that expands them, so any cut of the first two dimensions respects blocks. It holds, each padded to four bytes:

    codes    4 or 8 bits each, the high bits of a byte first
    floats   a scale, and perhaps a zero point; or, with double quantisation, a factor and an offset
    scales   with double quantisation, a code for each block: scale = scale table[code] * factor + offset

A weight is (table[code] - zero point) * scale, or table[code] * scale + zero point where the encoding ``adds``.
"""

from __future__ import annotations

import hashlib
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.base.compat.tracing import disable_dispatch_modes
from autopar.ops.kernels.library import define, triton_kernels

_ELEMENTS_AT_ONCE = 1 << 20
_tables: dict[str, tuple[float, ...]] = {}
"""By their digests, so that a graph names a table in a few letters, and alike on all ranks."""


class Encoding(NamedTuple):
    bits: int
    block: int
    """Weights that share a scale."""
    blocks: int
    """Of a record: one, unless scales are quantised too."""
    floats: int
    table: str
    scale_table: str = ""
    adds: bool = False

    def __str__(self) -> str:
        return ",".join(map(str, self))

    @property
    def elements(self) -> int:
        return self.block * self.blocks

    @property
    def sections(self) -> list[int]:
        """The bytes of a record's codes, floats and scales, without padding."""
        return [self.elements * self.bits // 8, 4 * self.floats, self.blocks if self.scale_table else 0]

    @property
    def padded_sections(self) -> list[int]:
        return [size + -size % 4 for size in self.sections]


@cache
def parse(text: str) -> Encoding:
    bits, block, blocks, floats, table, scale_table, adds = text.split(",")
    return Encoding(int(bits), int(block), int(blocks), int(floats), table, scale_table, adds == "True")


def name_table(values: Tensor) -> str:
    numbers = tuple(values.float().tolist())
    name = hashlib.sha256(repr(numbers).encode()).hexdigest()[:12]
    _tables[name] = numbers
    return name


@cache
def table_on(name: str, device: torch.device) -> Tensor:
    with disable_dispatch_modes(), torch.inference_mode(False):
        return torch.tensor(_tables[name], dtype=torch.float32, device=device)


def join(rows: int, codes: Tensor, floats: list[Tensor], scales: Tensor | None = None) -> Tensor:
    """A packed weight from its pieces, each in the order of the weight's elements."""
    pieces = (codes, torch.stack([x.float().flatten() for x in floats], 1), *([] if scales is None else [scales]))
    records = [piece.contiguous().view(torch.uint8).view(floats[0].numel(), -1) for piece in pieces]
    return torch.cat([F.pad(part, (0, -part.shape[1] % 4)) for part in records], 1).unflatten(0, (rows, -1))


def split(encoding: Encoding, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, floats and scales of a packed weight, with a row for each record."""
    parts = weight.view(torch.uint8).flatten(0, 1).split(encoding.padded_sections, 1)
    dense = (
        part[:, :size].clone(memory_format=torch.contiguous_format)
        for part, size in zip(parts, encoding.sections, strict=True)
    )
    codes, floats, scales = dense
    return codes, floats.view(torch.float32), scales


def expand_with_torch(encoding: Encoding, weight: Tensor, out: Tensor) -> None:
    table, rows = table_on(encoding.table, weight.device), max(_ELEMENTS_AT_ONCE // out.shape[1], 1)
    by_byte = torch.cartesian_prod(table, table) if encoding.bits == 4 else table[:, None]
    for part, target in zip(weight.split(rows), out.split(rows), strict=True):
        codes, floats, scales = split(encoding, part)
        values = F.embedding(codes.int(), by_byte).view(-1, encoding.blocks, encoding.block)
        scale, second = floats[:, :1], floats[:, 1:]
        if encoding.scale_table:
            scale = table_on(encoding.scale_table, weight.device)[scales.int()] * scale + second
        elif encoding.floats > 1 and not encoding.adds:
            values -= second[..., None]
        values *= scale[..., None]
        target.copy_((values.add_(second[..., None]) if encoding.adds else values).view(target.shape))


def _blank(weight: Tensor, encoding: str, dtype: torch.dtype) -> Tensor:
    return weight.new_empty((weight.shape[0], weight.shape[1] * parse(encoding).elements), dtype=dtype)


def _dequantize(weight: Tensor, encoding: str, dtype: torch.dtype) -> Tensor:
    out, form = _blank(weight, encoding, dtype), parse(encoding)
    if form.block * form.bits % 32 == 0 and triton_kernels(out):
        from autopar.ops.kernels.triton_quantized import expand_with_triton

        table, scale_table = (table_on(name, out.device) for name in (form.table, form.scale_table or form.table))
        expand_with_triton(form, weight, table, scale_table, out)
    elif out.numel():
        expand_with_torch(form, weight, out)
    return out


def multiply(x: Tensor, matrix: Tensor, is_backward: bool) -> Tensor:
    return torch.mm(x, matrix if is_backward else matrix.T)


def _product(x: Tensor, weight: Tensor, encoding: str, is_backward: bool) -> Tensor:
    return multiply(x, _dequantize(weight, encoding, x.dtype), is_backward)


def _blank_product(x: Tensor, weight: Tensor, encoding: str, is_backward: bool) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1] * parse(encoding).elements if is_backward else weight.shape[0]))


dequantize = define(
    "dequantize(Tensor weight, str encoding, ScalarType dtype) -> Tensor", _dequantize, _blank, traceable=False
)
quantized_mm = define(
    "quantized_mm(Tensor x, Tensor weight, str encoding, bool is_backward) -> Tensor",
    _product,
    _blank_product,
    traceable=False,
)


class QuantizedProduct(torch.autograd.Function):
    """Rows times a weight's transpose. Backward keeps only the packed weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, encoding: str, is_backward: bool) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.others = (encoding, not is_backward)
        return quantized_mm(x, weight, encoding, is_backward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return QuantizedProduct.apply(grad, *ctx.saved_tensors, *ctx.others), None, None, None
