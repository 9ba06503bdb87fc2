"""How an operator runs on tensors that mean the whole: on shards where it can, and else on gathered tensors."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat.tensors import CellTensor, in_derivative
from autopar.base.errors import AutoparError
from autopar.base.tensors import map_tensors
from autopar.job.comm.communicator import Comm
from autopar.state.tensors.conversion import own_box
from autopar.state.tensors.dtensors import local_of, wrap_like
from autopar.state.tensors.whole import ranks, shards, views
from autopar.state.tensors.whole.calls import OperatorCall
from autopar.state.tensors.whole.views import ViewTensor, is_plain, sharded_behind, whole_of

aten = torch.ops.aten

_NEEDS_NO_VALUES = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "is_pinned", "record_stream"}
_WRITES_IN_PLACE = {"index_put_", "_index_put_impl_", "index_fill_", "index_add_", "index_copy_", "tril_", "triu_"}
"""Like elementwise operators, these change an element without reading any other of the same tensor."""
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_COLLECTIVE_WRITES = {"allreduce_", "allreduce_coalesced_", "broadcast_"}
_PHYSICAL = {aten._conj.default: torch.conj_physical, aten._neg_view.default: torch.neg}


def run(call: OperatorCall, view_kind: type[ViewTensor]) -> Any:
    name = call.name
    first: Any = call.args[0] if call.args else None
    if call.operator in _PHYSICAL:
        return _PHYSICAL[call.operator](first)
    if name == "is_same_size":
        return call.args[0].shape == call.args[1].shape
    if (call.operator.is_view or name in _UNDECLARED_VIEWS) and not is_plain(first):
        return views.view(call, view_kind)
    if name in _NEEDS_NO_VALUES:
        # In this way autograd makes room for a gradient, and an asynchronous checkpoint for its copy.
        is_room = name == "new_empty_strided" or (name == "new_empty" and "device" in call.kwargs)
        if is_room and isinstance(first, CellTensor) and tuple(call.args[1]) == first.shape:
            return torch.empty_like(first, **call.kwargs)
        return call.run(lambda tensor: local_of(sharded_behind(tensor)))
    if torch.Tag.inplace_view in call.operator.tags or name in ("set_", "resize_", "resize_as_"):
        raise AutoparError(
            f"{name} would change the shape or memory of a sharded tensor in place. Use the form that returns a new "
            "tensor, or work on autopar.to_global(tensor). To resize a weight, assign to its .data."
        )
    if name.startswith("_foreach_"):
        return _foreach(call, view_kind)
    # In a derivative, torch writes gradients into new tensors, and those may differ among ranks.
    if call.is_elementwise and (call.written or name == "add" or not in_derivative()):
        result = shards.elementwise(call)
        if not call.written and isinstance(result, CellTensor):
            ranks.inherit_label(result, call.tensors)
    else:
        result = shards.reduction(call)
    return _gathered(call) if result is NotImplemented else result


def _foreach(call: OperatorCall, view_kind: type[ViewTensor]) -> Any:
    """All rows at once, or else one by one, so that only one parameter at a time is gathered."""
    if call.name == "_foreach_norm":
        return [torch.linalg.vector_norm(tensor, *call.args[1:2], **call.kwargs) for tensor in call.args[0]]
    if call.is_elementwise and (result := shards.foreach(call)) is not NotImplemented:
        return result
    count = len(next(value for value in call.args if isinstance(value, list)))
    if "out" in call.named or isinstance(call.named.get("scalars"), Tensor):
        return _gathered(call)
    results: list[Any] = []
    for index in range(count):
        row = OperatorCall(
            call.operator, tuple([v[index]] if isinstance(v, list) else v for v in call.args), call.kwargs
        )
        result = shards.elementwise(row) if row.is_elementwise else NotImplemented
        results += (_gathered(row) if result is NotImplemented else result) or []
    return results or None


def _gathered(call: OperatorCall) -> Any:
    """Run on whole tensors, and write back. A new tensor is plain, unless it is random like a sharded one."""
    sharded = [sharded_behind(tensor) for tensor in call.tensors if not is_plain(tensor)]
    if not sharded:
        return call.operator(*call.args, **call.kwargs)
    is_collective, first = call.operator.namespace == "c10d", call.tensors[0]
    written = call.args[0] if is_collective and call.name in _COLLECTIVE_WRITES else call.written
    if is_collective and not written and not is_plain(first):
        raise AutoparError(f"{call.name} cannot run on a sharded tensor. Pass autopar.to_global(tensor).")
    targets = [sharded_behind(tensor) for tensor in written if not is_plain(tensor)]
    is_like = call.is_random and call.name.endswith("_like")
    stays_apart = call.is_elementwise or call.name in _WRITES_IN_PLACE
    stays_apart |= call.is_random and isinstance(first, CellTensor) and len(call.tensors) == 1
    device = next((t.device for t in call.tensors if is_plain(t) and not t.is_cpu), None)
    wholes: dict[int, Tensor] = {}

    def gather(tensor: DTensor, doing: str) -> Tensor:
        key = id(local_of(tensor))
        if key not in wholes:
            is_alone = sum(local_of(other) is local_of(tensor) for other in sharded) == 1
            if is_like or (stays_apart and is_alone and any(tensor is target for target in targets)):
                whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                own_box(whole, tensor).copy_(local_of(tensor))
            else:
                whole = ranks.gather(tensor, doing)
            wholes[key] = whole.to(device or whole.device).contiguous()
        return wholes[key]

    def operand(tensor: Tensor) -> Tensor:
        if targets and is_plain(tensor) and not is_collective and not any(tensor is other for other in written):
            return ranks.agreed(tensor, targets[0], call.name, first_wins=call.name == "copy_")
        whole = whole_of(tensor, call.name, gather)
        operands.append((tensor, whole))
        return whole

    operands: list[tuple[Tensor, Tensor]] = []
    result = call.run(operand)
    if is_collective:
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    if any(whole.shape != tensor.shape for tensor, whole in operands if not is_plain(tensor)):
        raise AutoparError(f"{call.name} would resize its sharded `out` tensor. Pass one of the result's shape.")
    for target in targets:
        whole = wholes[id(local_of(target))]
        local_of(target).copy_(_own_draws(whole, target, call) if call.is_random else own_box(whole, target))
    if is_like and isinstance(first, CellTensor):
        return wrap_like(_own_draws(result, first, call).clone(memory_format=torch.contiguous_format), first)
    if call.is_random and not written and len(sharded) == len(call.tensors):
        return map_tensors(lambda drawn: _first_ranks(drawn, sharded[0], call), result)
    return result


def _own_draws(whole: Tensor, like: DTensor, call: OperatorCall) -> Tensor:
    """Every rank draws what one process would. Their seeds may differ, so the first rank's numbers count."""
    return own_box(_first_ranks(whole, like, call), like)


def _first_ranks(drawn: Tensor, like: DTensor, call: OperatorCall) -> Tensor:
    if drawn.is_meta:
        return drawn
    ranks.meet(like, call.name)
    return ranks.first_ranks(drawn, Comm.of(like.device_mesh))
