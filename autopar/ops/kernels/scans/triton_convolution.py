"""The short convolution on CUDA, in one pass each way. Importing this module needs Triton."""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

_POSITIONS, _CHANNELS, _WARPS = 64, 128, 8


@triton.jit
def _convolve(
    out, sums, shifted, x, weight, documents, count, length, channels, shifted_stride, x_stride, TAPS: tl.constexpr,
    STEP: tl.constexpr, POSITIONS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    place, channel = tile * POSITIONS + tl.arange(0, POSITIONS), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    is_place, is_channel, within = place < count, channel < channels, place.to(tl.int32) % length
    is_inside = is_place[:, None] & is_channel[None, :]
    if x is not None:
        own = tl.load(x + place[:, None] * x_stride + channel[None, :], mask=is_inside, other=0.0).to(tl.float32)
    total = tl.zeros([POSITIONS, CHANNELS], tl.float32)
    for tap in tl.static_range(TAPS):
        distance = (TAPS - 1 - tap) * STEP
        is_near = is_place & (within + distance >= 0) & (within + distance < length)
        if documents is not None:
            is_near &= tl.load(documents + place + distance, mask=is_near) == tl.load(documents + place, mask=is_near)
        source = shifted + (place[:, None] + distance) * shifted_stride + channel[None, :]
        near = tl.load(source, mask=is_near[:, None] & is_channel[None, :], other=0.0).to(tl.float32)
        total += near * tl.load(weight + channel * TAPS + tap, mask=is_channel).to(tl.float32)[None, :]
        if x is not None:
            tl.store(sums + (tile * TAPS + tap) * channels + channel, tl.sum(near * own, 0), mask=is_channel)
    tl.store(out + place[:, None] * channels + channel[None, :], total.to(out.dtype.element_ty), mask=is_inside)


def _as_rows(x):
    return (x if x.stride(2) == 1 else x.contiguous()).flatten(0, 1)


def convolve(shifted, x, weight, documents, step, joins_rows):
    """Each tap reads ``step`` positions further than the next. With ``x``, also each tap's sum of products with it."""
    out, (channels, taps), length = shifted.new_empty(shifted.shape), weight.shape, shifted.shape[1]
    shifted, x = _as_rows(shifted), x if x is None else _as_rows(x)
    grid = triton.cdiv(len(shifted), _POSITIONS), triton.cdiv(channels, _CHANNELS)
    sums = x if x is None else x.new_empty((grid[0], taps, channels), dtype=torch.float32)
    _convolve[grid](
        out, sums, shifted, x, weight.contiguous(), documents if documents is None else documents.contiguous(),
        len(shifted), len(shifted) if joins_rows and documents is not None else length, channels, shifted.stride(0),
        0 if x is None else x.stride(0), taps, step, _POSITIONS, _CHANNELS, num_warps=_WARPS,
    )  # fmt: skip
    return out if x is None else (out, sums.sum(0).T.to(weight.dtype).contiguous())
