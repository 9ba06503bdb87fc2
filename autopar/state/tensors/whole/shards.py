"""The operators that need no whole tensor: elementwise ones, and reductions of all elements."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from autopar.base.compat.tensors import CellTensor
from autopar.base.tensors import map_tensors
from autopar.ir.layout.spec import Factor, MeshShape, ShardingSpec
from autopar.job.comm.communicator import Comm
from autopar.state.tensors.conversion import convert, own_box
from autopar.state.tensors.dtensors import local_of, same_layout, wrap_like
from autopar.state.tensors.placements import storage_spec
from autopar.state.tensors.whole import ranks
from autopar.state.tensors.whole.calls import OperatorCall
from autopar.state.tensors.whole.views import ViewTensor, is_plain, whole_of

aten = torch.ops.aten

_REDUCTIONS = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim), torch.sum),
    **dict.fromkeys((aten.max.default, aten.amax.default), torch.amax),
    **dict.fromkeys((aten.min.default, aten.amin.default), torch.amin),
    aten.any.default: torch.any,
    aten.all.default: torch.all,
    aten.linalg_vector_norm.default: torch.linalg.vector_norm,
}


def elementwise(call: OperatorCall) -> Any:
    """The result, laid out as the tensor that is written or else the first sharded one; or ``NotImplemented``.

    A new tensor is sharded only if no operand can differ among ranks or needs a plain gradient.
    """
    lead = next(iter(call.written or (tensor for tensor in call.tensors if isinstance(tensor, CellTensor))), None)
    if not isinstance(lead, CellTensor) or len(call.written) > 1:
        return NotImplemented
    others = [t for t in call.tensors if t is not lead and not (isinstance(t, CellTensor) and t.shape == lead.shape)]
    if any(t.layout is not torch.strided or not _expands(t.shape, lead.shape) for t in others):
        return NotImplemented
    if others and "out" in call.named:
        return NotImplemented
    if others and not call.written:
        if not lead.ndim or ranks.is_replicated(lead) or any(t.ndim or t.requires_grad for t in others):
            return NotImplemented
        if not all(ranks.is_equal_on_ranks(t, lead, call.name) for t in others if is_plain(t)):
            return NotImplemented

    def part(tensor: Any) -> Tensor:
        if tensor is lead:
            return local_of(lead)
        if isinstance(tensor, CellTensor) and tensor.shape == lead.shape and (tensor.ndim or "fill" not in call.name):
            return ranks.part_for(tensor, lead, call.name)
        whole = whole_of(tensor, call.name)
        if call.written and is_plain(tensor):
            whole = ranks.agreed(whole, lead, call.name, first_wins=call.name == "copy_")
        if not whole.ndim:
            return whole if whole.is_cpu else whole.to(lead.device)
        return own_box(whole.expand(lead.shape), lead).to(lead.device)

    changes = {"memory_format": torch.contiguous_format} if "memory_format" in call.kwargs else {}
    return map_tensors(lambda t: t if t is lead else wrap_like(t.contiguous(), lead), call.run(part, **changes))


def foreach(call: OperatorCall) -> Any:
    """One kernel for all shards, if each row of the lists has one layout; or ``NotImplemented``."""
    columns = [value for value in call.args if isinstance(value, list) and isinstance(value[0], Tensor)]
    if sum(map(len, columns)) != len(call.tensors) or not all(isinstance(t, CellTensor) for t in call.tensors):
        return NotImplemented
    for lead, *others in zip(*columns, strict=False):
        if not all(t.shape == lead.shape and t.device == lead.device and same_layout(t, lead) for t in others):
            return NotImplemented
    results = call.run(local_of)
    return results and [wrap_like(local, lead) for local, lead in zip(results, columns[0], strict=True)]


def reduction(call: OperatorCall) -> Any:
    """A plain scalar from one scalar per rank; or ``NotImplemented``."""
    combine: Any = _REDUCTIONS.get(call.operator)
    tensor, dims, order = call.named.get("self"), call.named.get("dim"), call.named.get("ord", 2)
    if combine is None or isinstance(tensor, ViewTensor) or tensor is None or ranks.is_replicated(tensor):
        return NotImplemented
    if (dims and len(dims) != tensor.ndim) or call.named.get("keepdim") or not tensor.numel() or not order:
        return NotImplemented
    local, comm = local_of(tensor), Comm.of(tensor.device_mesh)
    dtype = call.operator(local.new_ones((1,) * tensor.ndim), *call.args[1:], **call.kwargs).dtype
    options: dict[str, Any] = {"ord": order} if combine is torch.linalg.vector_norm else {}
    if combine in (torch.sum, torch.linalg.vector_norm) and dtype.is_floating_point and not tensor.is_complex():
        options["dtype"] = torch.promote_types(dtype, torch.float32)
    elif call.named.get("dtype"):
        return NotImplemented
    ranks.meet(tensor, call.name)
    own = combine(local if local.numel() else local.new_ones(1), **options).reshape((1,) * len(comm.shape))
    apart = ShardingSpec(tuple((Factor(None, (axis,)),) for axis in range(len(comm.shape))))
    everyones = convert(own, comm.shape, apart, ShardingSpec.replicated(own.ndim), comm).flatten()
    total = combine(everyones[_distinct(storage_spec(tensor), tuple(tensor.shape), comm.shape)], **options)
    return (total / tensor.numel() if call.name == "mean" else total).to(tensor.device, dtype)


@lru_cache(maxsize=1024)
def _distinct(spec: ShardingSpec, shape: tuple[int, ...], mesh: MeshShape) -> list[int]:
    """The ranks that hold each element once."""
    holders: dict[Any, int] = {}
    for index, coordinate in enumerate(itertools.product(*map(range, mesh))):
        box = spec.box(shape, mesh, coordinate)
        if spec.is_held_at(coordinate) and all(length for _, length in box):
            holders.setdefault(box, index)
    return list(holders.values())


def _expands(shape: torch.Size, to: torch.Size) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))
