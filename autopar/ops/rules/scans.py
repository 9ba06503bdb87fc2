"""Linear attention and its short convolution. Ranks that split their positions pass only states."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import sympy

from autopar.ir.layout.sizes import Size, divide, plain, product
from autopar.ops.kernels.library import wide
from autopar.ops.kernels.scans import (
    causal_convolution,
    causal_convolution_backward,
    context,
    linear_attention,
    linear_attention_backward,
)
from autopar.ops.kernels.scans.chunked import CHUNK, SPAN
from autopar.ops.rules.algorithm import Algorithm, Expansion, PartResult, RuntimeArg, Traffic, Work
from autopar.ops.rules.letters import argument, equation_of, operand_names
from autopar.ops.rules.rank import borders_of
from autopar.ops.rules.rule import Call, Local, Rule, rule

_BACKWARD_COST = 4
"""Linear attention's backward, in forwards. It runs forward again."""


def _shape(local: Local, name: str) -> tuple[Size, ...]:
    """On the rank that holds the most."""
    return local.at((0,) * len(local.mesh)).operand_shape(operand_names(local.call).index(name))


def _gathers(local: Local, size_bytes: Size, repeats: int = 1) -> tuple[Traffic, ...]:
    traffic = []
    for axis in reversed(local.axes("t") if local.reconciled else ()):
        size_bytes = size_bytes * local.mesh[axis]
        traffic.append(Traffic("all_gather", axis, size_bytes, repeats))
    return tuple(traffic)


def _expand(
    function: Callable[..., Any], work: Callable[[Local], Work], local: Local, expansion: Expansion
) -> list[PartResult | None]:
    call, shared = local.call, ()
    if local.reconciled:
        shared = (RuntimeArg.COMM, list(local.axes("t")), borders_of(local, "t", call.operands[0].shape[1]))  # type: ignore[assignment]
    return expansion.add(function, *shared, *local.args, results=local.results(), work=work(local))


def _rows_and_positions(call: Call) -> dict[str, Any]:
    return {"contiguous": ["t", "b"], "grouped_rows": "b"} if argument(call, "joins_rows") else {"contiguous": ["t"]}


def _scan_flops(call: Call, places: Size, width: Size) -> Size:
    keys = argument(call, "key").shape[3]
    each = 2 * CHUNK * (keys + width) + 4 * keys * width
    each += 0 if argument(call, "beta") is None else 2 * CHUNK * (2 * keys + width) + 2 * keys * width
    return product((places, each, _BACKWARD_COST if call.target is linear_attention_backward else 1))


def _scan_work(local: Local) -> Work:
    call, (rows, length, heads, width) = local.call, _shape(local, "value")
    is_backward, has_beta = call.target is linear_attention_backward, argument(call, "beta") is not None
    keys, dtype, places = argument(call, "key").shape[3], argument(call, "value").dtype, product((rows, length, heads))
    wide_bytes, passes = wide(dtype).itemsize, _BACKWARD_COST if is_backward else 1
    traffic = _gathers(local, product((rows, heads, keys, keys + width * (1 + is_backward), wide_bytes)))
    width += keys if has_beta and local.reconciled else 0
    # The elements that a position has, in copies of its vectors and in its share of its chunk's state.
    vectors, state = keys + width, keys * width // CHUNK
    in_flight = sympy.Min(product((rows, heads, length + CHUNK)), sympy.Max(SPAN, product((rows, heads, CHUNK))))
    span_bytes = in_flight * (5 * vectors + 4 * CHUNK + 2 * state) * wide_bytes * (1 + is_backward)
    whole_bytes = places * ((2 + has_beta) * vectors + state) * dtype.itemsize * (1 + is_backward)
    shared_bytes = places * 2 * vectors * wide_bytes + 4 * traffic[-1].size_bytes if traffic else 0
    return Work(
        flops=_scan_flops(call, places, width),
        moved_bytes=plain(places * ((4 + 5 * has_beta) * vectors + 2 * state) * dtype.itemsize * passes + shared_bytes),
        dtype=dtype,
        kind="attention",
        kernels=(4 + 3 * has_beta) * passes,
        scratch_bytes=plain(sympy.Max(span_bytes + whole_bytes // 2, whole_bytes) + shared_bytes),
        traffic=traffic,
    )


_STATES = {
    target: Algorithm("passed states", partial(_expand, function, _scan_work), merges=["t"])
    for target, function in (
        (linear_attention, context.shared_scan),
        (linear_attention_backward, context.shared_scan_backward),
    )
}


@rule(*_STATES)
def _linear_attention(call: Call) -> Rule | None:
    key, value = argument(call, "key"), argument(call, "value")
    if (groups := divide(value.shape[2], key.shape[2])) is None:
        return None
    heads, key_heads = ("kv", "kv") if groups == 1 else ("g", "_") if key.shape[2] == 1 else ("(kv g)", "kv")
    k, v, gate, state = f"b t {key_heads} _", f"b t {heads} _", f"b t {heads}", f"b {heads} _ _"
    inputs = {"query": k, "key": k, "value": v, "decay": gate, "beta": gate, "state": state}
    letters = {**inputs, "grad": v, "state_grad": state}
    results = [v, state] if call.target is linear_attention else list(inputs.values())
    return Rule(
        equation_of([letters[name] for name in operand_names(call)], results),
        **_rows_and_positions(call),
        algorithms=[_STATES[call.target]],
        expand=partial(_expand, call.target, _scan_work),
        meanings={"t": "sequence"} if value.shape[1] != 1 else {},
        flops=_scan_flops(call, product(value.shape[:3]), value.shape[3]),
        kind="attention",
    )


def _convolution_scratch(call: Call) -> float:
    """Wide sums, a padded copy, and with documents a masked copy for each tap."""
    x, taps = argument(call, "x"), argument(call, "weight").shape[1]
    sums = (2 + (call.target is causal_convolution_backward)) * wide(x.dtype).itemsize / x.dtype.itemsize
    return sums + 1 + (0 if argument(call, "documents") is None else taps)


def _convolution_work(local: Local) -> Work:
    call, (rows, length, channels) = local.call, _shape(local, "x")
    dtype, reach = argument(call, "x").dtype, (argument(call, "weight").shape[1] - 1) * argument(call, "dilation")
    passes, position_bytes = 1 + (call.target is causal_convolution_backward), product((rows, channels, dtype.itemsize))
    size_bytes = position_bytes * (length + reach)
    return Work(
        moved_bytes=size_bytes * 6 * passes,
        kernels=8 * passes,
        scratch_bytes=size_bytes * (int(_convolution_scratch(call)) + 2 * passes),
        traffic=_gathers(local, position_bytes * reach, passes),
    )


_ENDS = {
    target: Algorithm("passed ends", partial(_expand, function, _convolution_work), merges=["t"], summed=summed)
    for target, function, summed in (
        (causal_convolution, context.shared_convolution, ()),
        (causal_convolution_backward, context.shared_convolution_backward, (1,)),
    )
}


@rule(*_ENDS)
def _causal_convolution(call: Call) -> Rule:
    letters = {"grad": "b t c", "x": "b t c", "weight": "c _", "documents": "b _"}
    return Rule(
        equation_of([letters[name] for name in operand_names(call)], ["b t c", "c _"][: len(call.results)]),
        **_rows_and_positions(call),
        algorithms=[_ENDS[call.target]],
        scratch=_convolution_scratch(call),
    )
