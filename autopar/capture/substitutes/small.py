"""Operators that need no kernel of ours: one of torch's own forms will do, or a check beside it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from autopar.base.compat.autograd import in_backward
from autopar.base.compat.operators import schema_of
from autopar.capture.checks import maker_of
from autopar.capture.substitutes.registry import replaces

aten = torch.ops.aten


@replaces(aten.dropout.default)
def _dropout(x: Tensor, p: float, training: bool) -> Any:
    if not training or not 0 < p < 1 or not x.is_floating_point():
        return NotImplemented
    return aten.native_dropout.default(x, p, True)[0]


@replaces(aten.dropout_.default)
def _dropout_in_place(x: Tensor, p: float, training: bool) -> Any:
    out = _dropout(x, p, training)
    return out if out is NotImplemented else x.copy_(out)


@replaces(aten.grid_sampler.default)
def _grid_sampler(x: Tensor, *args: Any) -> Any:
    return aten.grid_sampler_2d.default(x, *args) if x.ndim == 4 else NotImplemented


_DIM_ARGUMENT = {aten.topk.default: 2, aten.argmax.default: 1, aten.max.dim: 1, aten.multinomial.default: 3}
"""Operators that give positions along a dimension, as a router's choice of experts is."""


@replaces(aten.one_hot.default)
def _one_hot(indices: Tensor, classes: int) -> Tensor:
    """Its form for tracing gives a row of zeros where the real one raises."""
    if type(classes) is int and classes > 0 and not in_backward() and not _are_positions(maker_of(indices), classes):
        is_valid = ((indices >= 0) & (indices < classes)).all()
        aten._assert_async.msg(is_valid, "The indices of one_hot must be at least 0, and less than num_classes.")
    return NotImplemented


def _are_positions(node: Any, classes: int) -> bool:
    if node is None or node.target not in _DIM_ARGUMENT:
        return False
    default = None if node.target is aten.argmax.default else -1
    dim = next(iter(node.args[_DIM_ARGUMENT[node.target] :]), default)
    return dim is not None and node.args[0].meta["value"].shape[dim] in range(classes + 1)


def _on_contiguous(target: Any, matrix: Tensor, *args: Any) -> Any:
    """These factorise the transpose of a contiguous matrix, and any other matrix itself. Graphs keep no strides."""
    if matrix.is_contiguous():
        return NotImplemented
    names = [argument.name for argument in schema_of(target).arguments[1:]]
    return target(matrix.contiguous(), **dict(zip(names, args, strict=True)))


for _target in (aten._linalg_det.default, aten._linalg_slogdet.default, aten._linalg_solve_ex.default):
    replaces(_target)(partial(_on_contiguous, _target))
