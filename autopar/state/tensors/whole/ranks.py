"""Where the user's code makes ranks meet: to read a whole tensor, to write a plain one, to deliver a gradient."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat.tensors import CellTensor, set_first_hook, version_of
from autopar.base.errors import RankMismatchError
from autopar.ir.layout.spec import ShardingSpec
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.state.tensors.conversion import convert, local_in, part_like
from autopar.state.tensors.dtensors import same_layout, wrap_like
from autopar.state.tensors.placements import storage_spec

_SAMPLE_SIZE = 4093
_LABEL = "_autopar_label"
_logger = logging.getLogger("autopar")
_last_equal: weakref.WeakKeyDictionary[Comm, tuple[Any, int]] = weakref.WeakKeyDictionary()
"""A loop over parameters often applies one scalar to all. It is compared once on each mesh."""


def before_use(tensor: Any, overwrites: bool = False) -> None:
    """Bring a gradient that ``no_sync()`` put off up to date, and prepare a leaf for a plain gradient."""
    if isinstance(tensor, CellTensor):
        if tensor.cell.on_use:
            tensor.cell.on_use(overwrites)
        expect_gradient(tensor)


def expect_gradient(tensor: CellTensor) -> None:
    if tensor.requires_grad and tensor.is_leaf:
        alias = alias_of(tensor)
        label(alias, vars(tensor).get(_LABEL, ""))
        set_first_hook(tensor, functools.partial(_on_gradient, alias))


def label(parameter: Tensor, name: str) -> None:
    """Ranks that use different parameters of one shape must not take them for the same."""
    vars(parameter)[_LABEL] = name


def inherit_label(result: Tensor, operands: Iterable[Tensor]) -> None:
    label(result, next(filter(None, (vars(operand).get(_LABEL) for operand in operands)), ""))


def alias_of(tensor: CellTensor) -> Any:
    return tensor.result_type.around(tensor.cell)


def is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements) or tensor.device_mesh.size() == 1


def meet(tensor: DTensor, doing: str) -> None:
    if not tensor.is_meta:
        agreement.require_equal(Comm.of(tensor.device_mesh), _view(tensor, doing))


def gather(tensor: DTensor, doing: str) -> Tensor:
    """The whole tensor, on its own device. That of a replicated one shares its memory."""
    if not is_replicated(tensor):
        meet(tensor, doing)
    return local_in(tensor, tensor.device_mesh, ShardingSpec.replicated(tensor.ndim)).to(tensor.device)


def part_for(value: Tensor, like: DTensor, doing: str, first_wins: bool = False) -> Tensor:
    """This rank's part of a value of the shape of ``like`` that is to be written there, on the device of ``like``."""
    if not isinstance(value, DTensor):
        value = agreed(value, like, doing, first_wins)
    elif not same_layout(value, like):
        meet(like, doing)
    return part_like(value, like).to(like.device)


def is_equal_on_ranks(value: Tensor, like: DTensor, doing: str) -> bool:
    comm = Comm.of(like.device_mesh)
    version = -1 if value.is_inference() else version_of(value)
    last, last_version = _last_equal.get(comm, (None, None))
    if comm.size == 1 or value.is_meta or like.is_meta or (last_version == version and last and last() is value):
        return True
    view = _view(like, f"{doing} with a plain tensor of shape {tuple(value.shape)}")
    if not agreement.are_equal(comm, view, _checksum(value)):
        return False
    if not value.ndim:
        _last_equal[comm] = weakref.ref(value), version
    return True


def agreed(value: Tensor, like: DTensor, doing: str, first_wins: bool = False) -> Tensor:
    """A plain tensor that is about to be written to ``like``, with the same bits on every rank."""
    if is_equal_on_ranks(value, like, doing):
        return value
    comm = Comm.of(like.device_mesh)
    first = first_ranks(value, comm)
    if value.is_floating_point() or value.is_complex():
        is_close = bool((value - first).abs().max() <= 16 * torch.finfo(value.dtype).eps * first.abs().max())
    else:
        is_close = torch.equal(value, first)
    if not agreement.on_all_ranks(comm, doing, is_close):
        if not first_wins:
            raise RankMismatchError(
                f"{doing} would change a parameter or gradient of shape {tuple(like.shape)} by a plain tensor that "
                "differs among ranks, which hold one tensor together. Make it equal first, as with all_reduce; "
                "draw noise with torch.randn_like(parameter)."
            )
        if comm.index == 0:
            _warn_first_wins()
    return first


def first_ranks(value: Tensor, comm: Comm) -> Tensor:
    copy = value.detach().to(comm.device, copy=True, memory_format=torch.contiguous_format)
    return comm.broadcast(copy).to(value.device)


@functools.cache
def _warn_first_wins() -> None:
    _logger.warning("Ranks copy different values into a parameter. Rank 0's win, as they do in compile.")


def _checksum(value: Tensor) -> int:
    """Of a sample and of the sum, so that a large tensor need not leave its device."""
    flat = (value if value.layout is torch.strided else value.to_dense()).reshape(-1)
    if len(flat) <= _SAMPLE_SIZE or flat.is_cpu:
        return agreement.checksum(flat)
    return agreement.checksum(flat[:: len(flat) // _SAMPLE_SIZE]) << 24 ^ agreement.checksum(flat.sum())


def _view(tensor: DTensor, doing: str) -> agreement.View:
    return {
        "step": f"{doing} on a sharded parameter or gradient of shape {tuple(tensor.shape)}",
        "name of the parameter that is used outside a call": vars(tensor).get(_LABEL, ""),
    }


def _on_gradient(like: DTensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or (isinstance(gradient, CellTensor) and same_layout(gradient, like)):
        return None
    return _AverageGradient.apply(gradient, like)


class _AverageGradient(torch.autograd.Function):
    """A plain gradient is one rank's, for the whole tensor. The leaf gets the mean over ranks, in its own layout."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, like: DTensor) -> Tensor:
        comm = Comm.of(like.device_mesh)
        if isinstance(gradient, DTensor):
            local = part_for(gradient, like, "backward")
        else:
            share = gradient.to_dense() / comm.size
            summands = ShardingSpec.replicated(like.ndim).with_partial(range(len(comm.shape)))
            meet(like, "backward")
            local = convert(share, like.shape, summands, storage_spec(like), comm)
        return wrap_like(torch.empty(local.shape, dtype=local.dtype, device=like.device).copy_(local), like)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient, None
