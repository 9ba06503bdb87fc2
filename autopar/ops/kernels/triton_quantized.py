"""Expanding a packed weight in one pass on CUDA. Importing this module needs Triton."""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

_WORDS = 512


@triton.jit
def _expand(
    out, words, table, scale_table, count,
    BITS: tl.constexpr, BLOCK_WORDS: tl.constexpr, CODE_WORDS: tl.constexpr, RECORD_WORDS: tl.constexpr,
    FLOATS: tl.constexpr, NESTED: tl.constexpr, ADDS: tl.constexpr, PER_WORD: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """Each lane takes four bytes of codes, which lie in one block."""
    at = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    live = at < count
    record, within = words + at // CODE_WORDS * RECORD_WORDS, (at % CODE_WORDS).to(tl.int32)
    lanes = tl.arange(0, PER_WORD)
    shifts = (lanes ^ (PER_WORD // 4 - 1)) * BITS  # Within a byte, the high bits come first.
    word = tl.load(record + within, mask=live, other=0)
    values = tl.load(table + ((word[:, None] >> shifts[None, :]) & ((1 << BITS) - 1)))
    scale = tl.load(record + CODE_WORDS, mask=live, other=0).to(tl.float32, bitcast=True)
    if FLOATS == 2:
        second = tl.load(record + CODE_WORDS + 1, mask=live, other=0).to(tl.float32, bitcast=True)
        if NESTED:
            block = within // BLOCK_WORDS
            scales = tl.load(record + CODE_WORDS + 2 + block // 4, mask=live, other=0)
            scale = tl.load(scale_table + ((scales >> (block % 4 * 8)) & 255)) * scale + second
        elif not ADDS:
            values -= second[:, None]
    values *= scale[:, None]
    if ADDS:
        values += second[:, None]
    result = values.to(out.dtype.element_ty)
    tl.store(out + at[:, None] * PER_WORD + lanes[None, :], result, mask=live[:, None])


def expand_with_triton(encoding, weight, table, scale_table, out):
    if not weight.is_contiguous() or weight.storage_offset() % 4:
        weight = weight.clone(memory_format=torch.contiguous_format)
    per_word = 32 // encoding.bits
    count = out.numel() // per_word
    _expand[(triton.cdiv(count, _WORDS),)](
        out, weight.view(-1).view(torch.int32), table, scale_table, count,
        BITS=encoding.bits, BLOCK_WORDS=encoding.block // per_word, CODE_WORDS=encoding.elements // per_word,
        RECORD_WORDS=weight.shape[2] // 4, FLOATS=encoding.floats, NESTED=bool(encoding.scale_table),
        ADDS=encoding.adds, PER_WORD=per_word, WORDS=_WORDS, enable_fp_fusion=False,
    )  # fmt: skip
