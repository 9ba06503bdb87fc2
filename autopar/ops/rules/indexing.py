"""Reading and writing at indices.

The indices may be split. So may the indexed dimension, where the operator only reads or adds: a rank then reads zeros
for other ranks' elements, as an embedding that is split by rows does.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from autopar.ir.layout.sizes import Size
from autopar.ops.kernels import shares
from autopar.ops.rules.letters import (
    Letters,
    argument,
    aten,
    batched,
    broadcast,
    by_name,
    can_be_summed,
    common_shape,
    free,
    ops,
    replaced,
    result,
    unsplit,
    with_arguments,
    without,
)
from autopar.ops.rules.rule import Call, Dims, Local, LocalCall, Rule, rule

MASKS = (torch.bool, torch.uint8)
"""Tracing leaves none among the indices of a call."""
INDEXED = "indexed"


class _IndexLetters(NamedTuple):
    """The letters of ``base``, of each index tensor and of ``base[indices]``."""

    base: Dims
    indices: list[Dims]
    selected: Dims
    first: int
    """The first indexed dimension."""
    trailing: int
    """How many of the selection's dimensions follow those of the indices."""


def _selection(call: Call, split: bool) -> _IndexLetters:
    """Without ``split``, only dimensions that are not indexed get letters."""
    base = call.operands[0]
    given = {dim: meta for dim, meta in enumerate(argument(call, "indices")) if meta}
    dims, first = free(base.shape, but=given), min(given)
    shape = common_shape(given.values())
    places = free(shape, but=() if split else range(len(shape)), prefix="i")
    rest = without(dims, given)
    # As in NumPy, the indices' dimensions go first unless the indexed dimensions are adjacent.
    at = first if max(given) - first + 1 == len(given) else 0
    indices = [broadcast(places, meta) for meta in given.values()]
    selected = (*rest[:at], *places, *rest[at:])
    return _IndexLetters(_indexed(call, dims, first) if split else dims, indices, selected, first, len(rest) - at)


def _indexed(call: Call, dims: Dims, dim: int) -> Dims:
    return replaced(dims, dim, (INDEXED,)) if can_be_summed(call.operands[0].dtype) else dims


def _piece(local: Local, dim: int, trailing: int) -> list[Size] | None:
    if not local.is_split(INDEXED):
        return None
    return [local.offset(INDEXED), local.call.operands[0].shape[dim], trailing]


@rule(aten.index.Tensor)
def index(call: Call) -> Rule:
    if any(meta.dtype in MASKS for meta in call.operands[1:]):
        return Rule(unsplit(call))
    base, indices, selected, first, trailing = _selection(call, split=True)

    def local_call(local: Local) -> LocalCall:
        piece = _piece(local, first, trailing)
        return (shares.index, local.args, {"piece": piece}) if piece else with_arguments(local)

    return Rule(([base, *indices], [selected]), contiguous=[INDEXED], linear=[[0]], local=local_call, reads="result")


@rule(aten.index_put.default)
def index_put(call: Call) -> Rule:
    if any(meta.dtype in MASKS for meta in call.operands[1:-1]):
        return Rule(unsplit(call))
    adds = bool(argument(call, "accumulate")) and can_be_summed(result(call).dtype)
    base, indices, selected, first, trailing = _selection(call, split=adds)
    return Rule(
        ([base, *indices, broadcast(selected, call.operands[-1])], [base]),
        contiguous=[INDEXED],
        linear=[[0, len(call.operands) - 1]],
        added=[0] if adds else [],
        local=lambda local: (shares.index_put, local.args, {**local.kwargs, "piece": _piece(local, first, trailing)}),
        reuses={0: shares.index_put_},
    )


def _reading(call: Call, equation: Letters, trailing: int) -> Rule:
    def local_call(local: Local) -> LocalCall:
        piece = _piece(local, argument(call, "dim"), trailing)
        if not piece:
            return with_arguments(local)
        return shares.select_along, (call.target, *local.args), {"piece": piece}

    return Rule(equation, contiguous=[INDEXED], linear=[[0]], local=local_call, reads="result")


def _adding(call: Call, in_place: Any, equation: Letters, trailing: int) -> Rule:
    def local_call(local: Local) -> LocalCall:
        piece = _piece(local, argument(call, "dim"), trailing)
        return shares.add_along, (in_place, *local.args), {**local.kwargs, "piece": piece}

    return Rule(
        equation, contiguous=[INDEXED], linear=[[0, 2]], added=[0], local=local_call, reuses={0: shares.add_along_}
    )


def _lines(call: Call) -> tuple[Dims, Dims, Dims, int]:
    """For a vector of indices along ``dim``: the letters of base, indices and selection, and the dimensions after."""
    (base, ids, *_), dim = call.operands, argument(call, "dim")
    dims, places = free(base.shape, but=[dim]), free(ids.shape, prefix="i")
    selected = replaced(dims, dim, places[0] if places else ())
    return _indexed(call, dims, dim), places, selected, base.ndim - 1 - dim % base.ndim


@rule(aten.index_select.default)
def index_select(call: Call) -> Rule:
    if not call.operands[0].ndim:
        return Rule(unsplit(call))
    base, ids, selected, trailing = _lines(call)
    return _reading(call, ([base, ids], [selected]), trailing)


@rule(aten.index_add.default)
def index_add(call: Call) -> Rule:
    if not result(call).ndim or call.operands[2].ndim != result(call).ndim or not can_be_summed(result(call).dtype):
        return Rule(unsplit(call))
    base, ids, selected, trailing = _lines(call)
    return _adding(call, aten.index_add_.default, ([base, ids, selected], [base]), trailing)


@rule(*ops("index_copy index_reduce index_fill.int_Scalar index_fill.int_Tensor"))
def index_write(call: Call) -> Rule:
    dims, source = free(call.operands[0].shape, but=[argument(call, "dim")]), argument(call, "source")
    if source and source.ndim != len(dims):
        return Rule(unsplit(call))
    return Rule(by_name(call, {"self": dims, "source": dims}, [dims]))


def _aligned(call: Call) -> Dims | None:
    """Letters for the dimensions other than ``dim`` in which the operands agree: torch lets indices be shorter."""
    shape = call.operands[0].shape
    if not shape or any(meta.ndim != len(shape) for meta in call.operands):
        return None
    differing = [dim for dim, size in enumerate(shape) if any(meta.shape[dim] != size for meta in call.operands)]
    return free(shape, but=[argument(call, "dim"), *differing])


@rule(aten.gather.default)
def gather(call: Call) -> Rule:
    dims, dim = _aligned(call), argument(call, "dim")
    if dims is None:
        return Rule(unsplit(call))
    places = replaced(dims, dim, free(result(call).shape, prefix="i")[dim])
    return _reading(call, ([_indexed(call, dims, dim), places], [places]), 0)


@rule(aten.scatter_add.default)
def scatter_add(call: Call) -> Rule | None:
    (base, ids, source), dims, dim = call.operands, _aligned(call), argument(call, "dim")
    if dims is None or ids.shape != source.shape or not can_be_summed(base.dtype):
        return scatter(call)
    places, dims = replaced(dims, dim, free(ids.shape, prefix="i")[dim]), _indexed(call, dims, dim)
    return _adding(call, aten.scatter_add_.default, ([dims, places, places], [dims]), 0)


@rule(*ops("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two"))
def scatter(call: Call) -> Rule:
    dims = _aligned(call)
    if dims is None:
        return Rule(unsplit(call))
    return Rule(([dims] * len(call.operands), [dims]), linear=[[0, 2]] if call.target is aten.scatter.src else [])


@rule(aten.take.default)
def take(call: Call) -> Rule:
    dims = free(result(call).shape)
    return Rule(by_name(call, {"index": dims}, [dims]), linear=[[0]], reads="result")


@rule(*ops("bucketize.Tensor isin.Tensor_Tensor isin.Tensor_Scalar"))
def look_up(call: Call) -> Rule:
    dims = free(result(call).shape)
    return Rule(by_name(call, {"self": dims, "elements": dims}, [dims]))


@rule(aten.searchsorted.Tensor)
def search_sorted(call: Call) -> Rule | None:
    if call.operands[0].ndim == 1:
        return look_up(call)
    return Rule(batched(call, call.operands[0].ndim - 1))


@rule(aten.histc.default)
def histogram(call: Call) -> Rule:
    low, high = argument(call, "min"), argument(call, "max")
    # Equal bounds ask for the range of the data.
    return Rule(unsplit(call) if low == high else ([free(call.operands[0].shape)], [((),)]))
