"""Buffers that a trainer's step changes from a rank's own rows, outside the model's calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.runtime.dispatch.redirect import context_of
from autopar.state.parameters.adoption import synchronised_buffers


class BufferSync:
    """As under DDP, the first step takes the first rank's buffers, and so does each that follows a reduction."""

    def __init__(self, model: nn.Module, *, is_wanted: bool = True) -> None:
        context = context_of(model)
        assert context is not None
        context.shares_buffers = is_wanted
        self._context, self._is_due = context, True

    def __call__(self, *_: Any) -> None:
        """As a hook before ``forward``."""
        self.start_step()

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        """A copy of the model, such as an average, takes no steps."""
        return lambda *_: None

    def start_step(self, may_reduce: bool = True) -> None:
        if self._is_due and self._context.shares_buffers and self._context.comm.size > 1:
            _broadcast(self._context.model, self._context.comm)
        is_deferred = any(deferral.is_allowed for deferral in self._context.deferrals)
        self._is_due = may_reduce and torch.is_grad_enabled() and not is_deferred


def _broadcast(model: nn.Module, comm: Comm) -> None:
    groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for buffer in synchronised_buffers(model):
        groups[buffer.dtype].append(buffer.data)
    if not groups:
        return
    sizes = [[buffer.numel() for buffer in group] for group in groups.values()]
    agreement.require_equal(comm, {"step": "starting a step", "sizes of the buffers": str(sizes)})
    with torch.inference_mode():
        for group, lengths in zip(groups.values(), sizes, strict=True):
            flat = comm.broadcast(torch.cat([buffer.to(comm.device).flatten() for buffer in group]))
            if comm.index:
                for buffer, part in zip(group, flat.split(lengths), strict=True):
                    buffer.copy_(part.view(buffer.shape))
