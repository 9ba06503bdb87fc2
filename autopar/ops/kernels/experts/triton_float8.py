"""The experts' products in float8 on CUDA. Importing this module needs Triton.

Tensor cores take float8 only with the summed dimension innermost. Every operand is therefore written so when it is
rounded, and padded with zeros to whole tiles, which leaves the products' loops without masks.
"""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from autopar.ops.kernels.experts.float8 import TILE

_TILE = tl.constexpr(TILE)
_SUMMED_TILES = tl.constexpr(32)
"""Hopper's float8 sums keep about 14 bits, so a longer one is added up in parts."""
PRODUCT = {"ROWS": 128, "COLUMNS": 256, "num_warps": 8, "num_stages": 3}
"""One program's share of a product. It fits the shared memory of every card that has float8."""


@triton.jit
def _round(
    values, scales, x, rows, length, padded, matrix_stride, row_stride, column_stride, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, IS_WHOLE: tl.constexpr,
):  # fmt: skip
    matrix, row = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, is_row = tl.arange(0, BLOCK)[None, :], row < rows
    x += matrix * matrix_stride + row[:, None] * row_stride + columns * column_stride
    values += (matrix * rows + row[:, None]) * padded + columns
    block = tl.load(x, mask=is_row[:, None] & (columns < length), other=0.0)
    largest = tl.abs(block.to(tl.float32))
    if not IS_WHOLE:
        for first in range(BLOCK, length, BLOCK):
            more = tl.load(x + first * column_stride, mask=is_row[:, None] & (first + columns < length), other=0.0)
            largest = tl.maximum(largest, tl.abs(more.to(tl.float32)))
    power = (tl.max(largest, 1).to(tl.int32, bitcast=True) + 0x001FFFFF) & 0x7F800000
    scale = tl.maximum(power.to(tl.float32, bitcast=True) / 256, 2.0**-100)
    tl.store(scales + matrix * rows + row, scale, mask=is_row)
    factor = 1 / scale[:, None]
    tl.store(values, (block.to(tl.float32) * factor).to(tl.float8e4nv), mask=is_row[:, None] & (columns < padded))
    if not IS_WHOLE:
        for first in range(BLOCK, padded, BLOCK):
            more = tl.load(x + first * column_stride, mask=is_row[:, None] & (first + columns < length), other=0.0)
            rounded_more = (more.to(tl.float32) * factor).to(tl.float8e4nv)
            tl.store(values + first, rounded_more, mask=is_row[:, None] & (first + columns < padded))


def rounded(x):
    """The rows of (matrices, rows, length) in any strides, and their scales."""
    count, rows, length = x.shape
    padded = triton.cdiv(length, TILE) * TILE
    values = x.new_empty((count, rows, padded), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((count, rows), dtype=torch.float32)
    block = min(triton.next_power_of_2(padded), 4096)
    height, block, warps = (4096 // block, block, 4) if x.stride(2) == 1 else (128, 64, 8)
    grid = triton.cdiv(rows, height), count
    _round[grid](values, scales, x, rows, length, padded, *x.stride(), height, block, block >= padded, num_warps=warps)
    return values, scales


@triton.jit
def _runs(ends, count, HEIGHT: tl.constexpr, EXPERTS: tl.constexpr):
    """Each expert, where its rows start and end, and the number of their tiles."""
    expert = tl.arange(0, EXPERTS)
    start = tl.load(ends + expert - 1, mask=(expert > 0) & (expert < count), other=0)
    end = tl.load(ends + expert, mask=expert < count, other=0)
    return expert, start, end, tl.cdiv(end - start, HEIGHT)


@triton.jit
def _place_of(tile, ends, count, HEIGHT: tl.constexpr, EXPERTS: tl.constexpr):
    """The expert of a tile of rows, its first row, and the expert's end, which is 0 for a tile too many."""
    expert, start, end, tiles = _runs(ends, count, HEIGHT, EXPERTS)
    within = tile - tl.cumsum(tiles, 0) + tiles
    is_own = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(expert * is_own, 0), tl.sum((start + within * HEIGHT) * is_own, 0), tl.sum(end * is_own, 0)


@triton.jit
def _source(tokens, row):
    return row.to(tl.int64) if tokens is None else tl.load(tokens + row)


@triton.jit
def _multiply(
    out, values, scales, tokens, matrices, matrix_scales, biases, ends, count, width: tl.constexpr,
    length: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, COLUMNS)
    expert, first, end = _place_of(tl.program_id(0) // across, ends, count, ROWS, EXPERTS)
    if end == 0:
        return
    row, column = first + tl.arange(0, ROWS), tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    source, line = _source(tokens, tl.minimum(row, end - 1)), expert.to(tl.int64) * width + column % width
    left = values + source[:, None] * length + tl.arange(0, _TILE)[None, :]
    right = matrices + line[None, :] * length + tl.arange(0, _TILE)[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(0, length, _TILE):
        total = tl.dot(tl.load(left + step), tl.load(right + step), total)
    total = total * tl.load(scales + source)[:, None] * tl.load(matrix_scales + line)[None, :]
    if biases is not None:
        total += tl.load(biases + line).to(tl.float32)[None, :]
    is_inside = (row[:, None] < end) & (column[None, :] < width)
    tl.store(out + row[:, None].to(tl.int64) * width + column[None, :], total.to(out.dtype.element_ty), mask=is_inside)


def multiply(rows, matrices, biases, ends):
    count, _, width = matrices.shape
    out, (values, scales) = matrices.new_empty((rows.count, width)), rounded(matrices.mT)
    tiles = (rows.count // PRODUCT["ROWS"] + count) * triton.cdiv(width, PRODUCT["COLUMNS"])
    _multiply[(tiles,)](
        out, rows.values, rows.scales, rows.tokens, values, scales, biases if biases is None else biases.contiguous(),
        ends, count, width, values.shape[2], triton.next_power_of_2(count), **PRODUCT,
    )  # fmt: skip
    return out


@triton.jit
def _exponent(scales, tokens, row):
    return (tl.load(scales + _source(tokens, row)).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _share(factors, common, left_scales, left_tokens, right_scales, right_tokens, ends, BLOCK: tl.constexpr):
    """An expert's rows get one scale, the largest. Each operand of a row takes half of what that leaves over."""
    expert = tl.program_id(0)
    start, end = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
    exponents = tl.full([BLOCK], -200, tl.int32)
    for first in range(start, end, BLOCK):
        row = tl.minimum(first + tl.arange(0, BLOCK), end - 1)
        own = _exponent(left_scales, left_tokens, row) + _exponent(right_scales, right_tokens, row)
        exponents = tl.maximum(exponents, own)
    largest = tl.max(exponents, 0)
    tl.store(common + expert, tl.exp2(largest.to(tl.float32)))
    for first in range(start, end, BLOCK):
        row = tl.minimum(first + tl.arange(0, BLOCK), end - 1)
        over = largest - _exponent(left_scales, left_tokens, row) - _exponent(right_scales, right_tokens, row)
        tl.store(factors + 2 * row, tl.exp2(-(over // 2).to(tl.float32)))
        tl.store(factors + 2 * row + 1, tl.exp2((over // 2 - over).to(tl.float32)))


@triton.jit
def _turn(out, values, tokens, factors, ends, count, padded: tl.constexpr, EXPERTS: tl.constexpr):
    """Writes (tiles, columns, rows of the tile)."""
    tile = tl.program_id(0) // (padded // _TILE)
    _, first, end = _place_of(tile, ends, count, _TILE, EXPERTS)
    if end == 0:
        return
    within = tl.arange(0, _TILE)
    row, column = tl.minimum(first + within, end - 1), tl.program_id(0) % (padded // _TILE) * _TILE + within
    factor = tl.load(factors + 2 * row, mask=first + within < end, other=0.0)
    block = tl.load(values + _source(tokens, row)[:, None] * padded + column[None, :]).to(tl.float32) * factor[:, None]
    tl.store(out + (tile.to(tl.int64) * padded + column[None, :]) * _TILE + within[:, None], block.to(tl.float8e4nv))


@triton.jit
def _part(left, right, left_step, right_step, first, end):
    total = tl.zeros([left.shape[0], right.shape[1]], tl.float32)
    for tile in range(first, tl.minimum(first + _SUMMED_TILES, end)):
        total = tl.dot(tl.load(left + tile * left_step), tl.load(right + tile * right_step), total)
    return total


@triton.jit
def _put(out, total, row, column, height, width, ADDS: tl.constexpr):
    out += row[:, None] * width + column[None, :]
    is_inside = (row[:, None] < height) & (column[None, :] < width)
    if ADDS:
        total += tl.load(out, mask=is_inside).to(tl.float32)
    tl.store(out, total.to(out.dtype.element_ty), mask=is_inside)


@triton.jit
def _outer(
    out, left, right, common, ends, count, height: tl.constexpr, width: tl.constexpr, ADDS: tl.constexpr,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    expert, across = tl.program_id(1), tl.cdiv(width, COLUMNS)
    experts, _, _, tiles = _runs(ends, count, _TILE, EXPERTS)
    before = tl.sum(tl.where(experts < expert, tiles, 0), 0).to(tl.int64)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    left_step, right_step = tl.cdiv(height, _TILE) * _TILE * _TILE, tl.cdiv(width, _TILE) * _TILE * _TILE
    by_row = row[:, None] % height * _TILE + tl.arange(0, _TILE)[None, :]
    by_column = column[None, :] % width * _TILE + tl.arange(0, _TILE)[:, None]
    own, scale = tl.sum(tl.where(experts == expert, tiles, 0), 0), tl.load(common + expert)
    out += expert.to(tl.int64) * height * width
    operands = left + by_row, right + by_column, left_step, right_step
    # Most experts have one part. Apart from the loop, its code needs no registers for what earlier parts stored.
    _put(out, _part(*operands, before, before + own) * scale, row, column, height, width, ADDS)
    for first in range(_SUMMED_TILES, own, _SUMMED_TILES):
        tl.debug_barrier()
        _put(out, _part(*operands, before + first, before + own) * scale, row, column, height, width, True)


def outer(left, right, ends, out, adds):
    (count, height, width), turned = out.shape, []
    experts, tiles = triton.next_power_of_2(count), left.count // TILE + count
    factors, common = left.scales.new_empty(2 * left.count), left.scales.new_empty(count)
    _share[(count,)](factors, common, left.scales, left.tokens, right.scales, right.tokens, ends, 1024)
    for side, rows in enumerate((left, right)):
        padded = rows.values.shape[1]
        turned.append(rows.values.new_empty((tiles, padded, TILE)))
        _turn[(tiles * padded // TILE,)](
            turned[-1], rows.values, rows.tokens, factors[side:], ends, count, padded, experts, num_warps=4
        )
    grid = triton.cdiv(height, PRODUCT["ROWS"]) * triton.cdiv(width, PRODUCT["COLUMNS"]), count
    _outer[grid](out, *turned, common, ends, count, height, width, adds, experts, **PRODUCT)
    return out
