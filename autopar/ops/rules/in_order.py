"""Operators where an element's place depends on all the elements before it."""

from __future__ import annotations

from typing import Any

from autopar.ir.layout.sizes import product
from autopar.ops.kernels.in_order import scatter_in_order, scatter_in_order_backward
from autopar.ops.rules.algorithm import Algorithm, Expansion, PartResult, RuntimeArg, Traffic, Work
from autopar.ops.rules.letters import aten, broadcast, leading, ops, result, unsplit
from autopar.ops.rules.rank import borders_of
from autopar.ops.rules.rule import Call, Local, Rule, rule


@rule(*ops("put repeat_interleave.Tensor nonzero_static"))
def _in_element_order(call: Call) -> Rule:
    return Rule(unsplit(call))


def _expand(local: Local, expansion: Expansion) -> list[PartResult | None]:
    call, is_forward = local.call, local.call.target is aten.masked_scatter.default
    source, own = (call.operands[2], local.operand_shape(2)) if is_forward else (result(call), local.result_shape())
    held = [product((border, *source.shape[1:])) for border in borders_of(local, "n", source.shape[0])]
    rows_bytes, own_bytes = (product((*shape, source.dtype.itemsize)) for shape in (local.operand_shape(0), own))
    work = Work(
        moved_bytes=2 * (rows_bytes + own_bytes),
        kernels=4,
        # The mask may take all of a rank's elements, and their running count has eight bytes.
        scratch_bytes=own_bytes + rows_bytes * (1 + 8 // source.dtype.itemsize),
        traffic=tuple(Traffic("all_to_all", axis, size) for axis in local.reconciled for size in (8, own_bytes)),
        host_waits=1,
    )
    function, last = (scatter_in_order, local.args[2]) if is_forward else (scatter_in_order_backward, list(own))
    given: Any = (RuntimeArg.COMM, list(local.axes("n")), held, *local.args[:2], last)
    return expansion.add(function, *given, results=local.results()[0], work=work)  # type: ignore[arg-type]


_IN_ORDER = Algorithm("sent to their rows", _expand, pair=("b", "n"))


@rule(aten.masked_scatter.default, aten.masked_scatter_backward.default)
def _masked_scatter(call: Call) -> Rule:
    x, mask, *given = call.operands
    source = given[0] if given else result(call)
    if not (x.ndim >= max(mask.ndim, 1) and source.ndim) or {x.shape[0], source.shape[0]} & {0, 1}:
        return Rule(unsplit(call))
    if any(size not in (1, own) for size, own in zip(mask.shape[::-1], x.shape[::-1], strict=False)):
        return Rule(unsplit(call))
    rows, entries = leading((("b",),), x), leading((("n",),), source)
    letters = ([rows, broadcast(rows, mask), entries], [rows]) if given else ([rows, broadcast(rows, mask)], [entries])
    return Rule(letters, contiguous=["b", "n"], only_paired=["b", "n"], algorithms=[_IN_ORDER])
