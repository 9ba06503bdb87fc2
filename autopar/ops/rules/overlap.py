"""The algorithms in which a tensor-parallel product hides its own collective.

One axis splits the rows of the activations and a dimension of the weight. With the weight's columns, the rows are
gathered on the way in; with its rows, the sum is scattered on the way out. All pieces but one travel beside a product.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Size, divide, product
from autopar.ops.kernels.overlapped import PIECES, gather_and_multiply, multiply_and_scatter
from autopar.ops.rules.algorithm import Algorithm, Expansion, PartResult, RuntimeArg, Traffic, Work
from autopar.ops.rules.rule import Call, Local

FEWEST_WEIGHT_BYTES = 8 << 20
"""Pieces of a smaller product are too short to hide anything, and would only slow the search."""
_MOST_RUNS = 8


def _runs(view: Local) -> tuple[Size, Size] | None:
    """How many runs of adjacent rows a rank has, and their length; ``None`` unless all ranks' are equal."""
    if len(view.reconciled) != 1:
        return None
    factors, lengths = view.factors["m"], [length for _, _, length in view.pieces("m")]
    index, factor = next((i, f) for i, f in enumerate(factors) if view.reconciled[0] in f.axes)
    if divide(view.pieces("m")[index][0], math.prod(view.mesh[axis] for axis in factor.axes)) is None:
        return None
    return product(lengths[:index]), product(lengths[index:])


def _has_few_runs(view: Local) -> bool:
    runs = _runs(view)
    return runs is not None and isinstance(runs[0], int) and runs[0] <= _MOST_RUNS


def _expand(kernel: Callable[..., Any], view: Local, expansion: Expansion) -> list[PartResult | None]:
    runs, (axis,), is_gather = _runs(view), view.reconciled, kernel is gather_and_multiply
    assert runs is not None
    *bias, x, weight = view.args
    dtype, (width, columns) = view.call.operands[-1].dtype, view.operand_shape(len(bias) + 1)
    rows = product((*runs, view.mesh[axis]))
    whole_bytes = product((rows, width if is_gather else columns, dtype.itemsize))
    traffic = partial(Traffic, "all_gather" if is_gather else "reduce_scatter", axis, whole_bytes // PIECES)
    read = width * (PIECES * columns + rows if is_gather else PIECES * rows + columns)
    work = Work(
        flops=product((2, rows, width, columns)),
        moved_bytes=dtype.itemsize * (read + product((rows, columns)) * (1 + len(bias))),
        dtype=dtype,
        kind="matmul",
        kernels=PIECES,
        results=product((rows, columns)),
        scratch_bytes=whole_bytes + whole_bytes // PIECES + whole_bytes // view.mesh[axis],
        traffic=(traffic(), traffic(PIECES - 1, is_overlapped=True)),
    )
    result = TensorMeta(view.result_shape(), dtype)
    return expansion.add(kernel, RuntimeArg.COMM, axis, *runs, x, weight, *bias, results=result, work=work)


def in_pieces(call: Call) -> list[Algorithm[Local]]:
    """For a call of ``mm`` or ``addmm``."""
    *bias, _, weight = call.operands
    if call.kwargs or any(meta.shape != weight.shape[1:] for meta in bias):
        return []
    size_bytes = product((*weight.shape, weight.dtype.itemsize))
    if not isinstance(size_bytes, int) or size_bytes < FEWEST_WEIGHT_BYTES:
        return []
    return [
        Algorithm(
            "gathering in pieces",
            partial(_expand, gather_and_multiply),
            pair=("m", "n"),
            weight_letter="n",
            whole={len(call.operands): ["m"]},
            accepts=_has_few_runs,
        ),
        Algorithm(
            "scattering in pieces",
            partial(_expand, multiply_and_scatter),
            pair=("k", "m"),
            weight_letter="k",
            whole={len(bias): ["m"]},
            accepts=lambda view: _runs(view) is not None,
        ),
    ]
