"""What leaves Python that ran on all ranks' rows: outputs, and the tensors that hooks or attributes keep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from autopar.base.compat import autograd
from autopar.base.compat.tensors import DisableTorchFunction
from autopar.base.errors import AutoparError
from autopar.ir.layout.spec import ShardingSpec
from autopar.job.comm import agreement
from autopar.runtime.batch.rows import Rows
from autopar.runtime.fallback import frames
from autopar.runtime.fallback.tracking import RowPlace
from autopar.state.tensors.conversion import convert


class Escaped(Tensor):
    """A tensor that outlives the call. To the model it is what it was; to anyone else, the rank's own rows."""

    deliver: Callable[[Tensor], Tensor]
    delivered: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with DisableTorchFunction():
            if frames.current() is not frames.SCRIPT or autograd.in_backward():
                return func(*args, **kwargs)
            if name == "detach":
                return escape(args[0].detach(), args[0].deliver)
            writes = name in ("__setitem__", "__iadd__", "__imul__") or (name.endswith("_") and name[-2] != "_")
            if writes and isinstance(args[0], Escaped):
                return _write(func, args, kwargs)
            args, kwargs = fx.node.map_aggregate((tuple(args), dict(kwargs)), own_part)
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return own_part(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return own_part(self).__deepcopy__(memo)


def escape(x: Tensor, deliver: Callable[[Tensor], Tensor]) -> Tensor:
    x.__class__ = Escaped
    vars(x).update(deliver=deliver, delivered=None)
    return x


def own_part(value: Any) -> Any:
    if not isinstance(value, Escaped):
        return value
    if value.delivered is None:
        with DisableTorchFunction(), torch.enable_grad():
            value.delivered = value.deliver(value)
    return value.delivered


def _write(func: Any, args: Any, kwargs: Any) -> Any:
    if func.__name__ == "__setitem__" or any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values())):
        raise AutoparError(
            "This tensor was kept by Python that ran on all ranks' rows, and one rank cannot change a part of it. "
            'Change a clone, or compile with fallback="local".'
        )
    args[0].delivered = None
    return func(*args, **kwargs)


class OwnRows(torch.autograd.Function):
    """A rank's own rows of a tensor, or all of it. Backward takes the mean over ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows, place: RowPlace | None) -> Tensor:
        ctx.rows, ctx.place, ctx.averages_ranks = rows, place, True
        return (rows.own(x, *place[:3]) if place else x).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        comm = ctx.rows.comm
        agreement.require_equal(comm, {"step": f"backward from an output of {gradient.ndim} dimensions"})
        if ctx.place:
            return ctx.rows.join(gradient, *ctx.place[:3]) / comm.size, None, None
        whole = ShardingSpec.replicated(gradient.ndim)
        summands = whole.with_partial(range(len(comm.shape)))
        return convert(gradient / comm.size, gradient.shape, summands, whole, comm), None, None
