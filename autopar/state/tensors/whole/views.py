"""Views of a sharded tensor. They hold no values, so they follow it and write to it as any view does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat.tensors import CellTensor, hollow
from autopar.base.tensors import map_tensors
from autopar.state.tensors.whole import ranks
from autopar.state.tensors.whole.calls import OperatorCall


class ViewTensor(Tensor):
    """A dtype, shape, strides and offset in the memory that ``viewed`` would have if it were whole."""

    viewed: CellTensor

    def within(self, whole: Tensor) -> Tensor:
        if self.dtype != whole.dtype:
            flat = whole.view(-1).view(torch.uint8)
            whole = flat[: len(flat) - len(flat) % self.itemsize].view(self.dtype)
        return whole.as_strided(self.shape, self.stride(), whole.storage_offset() + self.storage_offset())


def is_plain(tensor: Tensor) -> bool:
    return not isinstance(tensor, DTensor | ViewTensor)


def sharded_behind(tensor: Tensor) -> Any:
    return tensor.viewed if isinstance(tensor, ViewTensor) else tensor


def whole_of(tensor: Tensor, doing: str, gather: Callable[[DTensor, str], Tensor] = ranks.gather) -> Tensor:
    """The values of any tensor in a plain one, outside autograd. It may share memory with ``tensor``."""
    if isinstance(tensor, ViewTensor):
        return tensor.within(gather(tensor.viewed, doing).contiguous())
    return gather(tensor, doing) if isinstance(tensor, DTensor) else tensor


def view(call: OperatorCall, kind: type[ViewTensor]) -> Any:
    """The views that an operator makes, found on the meta device. A view of everything is an alias."""
    source = call.args[0]
    viewed = sharded_behind(source)

    def made(meta: Tensor) -> Tensor:
        is_all = meta.shape == viewed.shape and meta.stride() == viewed.stride() and not meta.storage_offset()
        if is_all and meta.dtype == viewed.dtype:
            return ranks.alias_of(viewed)
        result = hollow(kind, meta, viewed.device)
        result.viewed = ranks.alias_of(viewed)
        return result

    blank = whole_of(source, call.name, lambda t, _: torch.empty(t.shape, dtype=t.dtype, device="meta"))
    metas = call.operator(blank, *call.args[1:], **call.kwargs)
    return view_like(source, lambda: map_tensors(made, metas))


def view_like(source: Tensor, make: Callable[[], Any]) -> Any:
    """A view is an inference tensor if its source is one, whatever the mode."""
    if source.is_inference() == torch.is_inference_mode_enabled():
        return make()
    with torch.inference_mode(source.is_inference()):
        return make()
