"""Matrix products."""

from __future__ import annotations

from dataclasses import replace

from autopar.ir.layout.sizes import divide, product
from autopar.ops.kernels import products, shares
from autopar.ops.rules.letters import argument, aten, broadcast, by_name, ops
from autopar.ops.rules.overlap import in_pieces
from autopar.ops.rules.rule import Call, Dims, Local, LocalCall, Rule, rule

PRODUCTS = {
    aten.mm.default: ("mk", "kn", "mn"),
    aten.bmm.default: ("bmk", "bkn", "bmn"),
    aten.mv.default: ("mk", "k", "m"),
    aten.dot.default: ("k", "k", ""),
    aten.vdot.default: ("k", "k", ""),
}
PRODUCTS_WITH_BIAS = {
    aten.addmm.default: ("mk", "kn", "mn"),
    aten.baddbmm.default: ("bmk", "bkn", "bmn"),
    aten.addbmm.default: ("bmk", "bkn", "mn"),
    aten.addr.default: ("m", "n", "mn"),
}
ALIGNMENT_BYTES = 16


def _dims(letters: str) -> Dims:
    return tuple((letter,) for letter in letters)


def _flops(call: Call, left: str, right: str) -> int:
    sizes = dict(zip(left + right, call.operands[-2].shape + call.operands[-1].shape, strict=True))
    return product([2, *sizes.values()])


@rule(*PRODUCTS)
def matmul(call: Call) -> Rule:
    left, right, out = PRODUCTS[call.target]
    found = Rule(([_dims(left), _dims(right)], [_dims(out)]), linear=[[0], [1]], flops=_flops(call, left, right))
    return _of_two_matrices(call, found) if call.target is aten.mm.default else found


@rule(*PRODUCTS_WITH_BIAS)
def matmul_with_bias(call: Call) -> Rule:
    left, right, out = PRODUCTS_WITH_BIAS[call.target]
    operands = [broadcast(_dims(out), call.operands[0]), _dims(left), _dims(right)]
    found = Rule((operands, [_dims(out)]), linear=[[0, 1], [0, 2]], added=[0], flops=_flops(call, left, right))
    if call.target is not aten.addmm.default:
        return found
    return _of_two_matrices(call, replace(found, reuses={0: aten.addmm_.default}))


def _of_two_matrices(call: Call, plain: Rule) -> Rule:
    """With the kernel and the algorithms that only these products have."""

    def in_aligned_blocks(local: Local) -> LocalCall:
        if local.kwargs or not products.has_ragged_rows(local.result_shape()[1], call.operands[-1].dtype):
            return call.target, local.args, local.kwargs
        return products.mm_in_aligned_blocks, (*local.args[-2:], *local.args[:-2]), {}

    return replace(plain, local=in_aligned_blocks, algorithms=in_pieces(call))


@rule(*ops("_grouped_mm"))
def grouped_matmul(call: Call) -> Rule | None:
    """Offsets cut one dimension into groups; a rank shifts them to its range. The others split in 16-byte units."""
    left, right = call.operands[:2]
    if len(call.operands) > 3 or (left.ndim == right.ndim == 3 and len(call.operands) > 2):
        return None
    unit = ALIGNMENT_BYTES // left.dtype.itemsize
    grouped = {(2, 3): "m", (2, 2): "k", (3, 2): "n", (3, 3): ""}[left.ndim, right.ndim]
    lengths = {"m": left.shape[-2], "k": left.shape[-1], "n": right.shape[-1]}
    units = {letter: divide(size, unit) for letter, size in lengths.items() if letter != grouped}
    sizes = {letter: count for letter, count in units.items() if count}
    tokens = [grouped] if grouped in ("m", "k") else []
    m, k, n = ((x, f"{x}_unit") if x in sizes else (x,) if x in tokens else () for x in "mkn")
    groups = () if grouped else ("g",)
    operands = {"self": (groups, m, k)[-left.ndim :], "mat2": (groups, k, n)[-right.ndim :]}

    def local_call(local: Local) -> LocalCall:
        start = local.offset(grouped) if local.is_split(grouped) else None
        given = argument(call, "offs", local), argument(call, "out_dtype")
        return shares.grouped_mm, (*local.args[:2], *given, start), {}

    return Rule(
        by_name(call, operands, [(groups, m, n) if left.ndim == right.ndim else (m, n)]),
        sizes={**sizes, **{f"{letter}_unit": unit for letter in sizes}},
        whole=[f"{letter}_unit" for letter in sizes],
        contiguous=tokens,
        local=local_call,
        flops=product([2, *lengths.values(), 1 if grouped else left.shape[0]]),
    )
