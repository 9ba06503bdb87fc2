"""``CheckedLoss``: a loss that says whether it is finite without waiting for its backward.

``Trainer`` asks that after every backward. Waiting there would leave the device idle while the host prepares clipping
and the update.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar.base.compat.tensors import DisableTorchFunction, version_of


class CheckedLoss(Tensor):
    """Whatever is computed from it is a plain tensor."""

    _on_host: Tensor
    _copied: torch.cuda.Event | None
    _copied_version: int

    @classmethod
    def of(cls, loss: Tensor) -> CheckedLoss:
        """Starts a copy to the host, ahead of the work that is launched next."""
        checked = loss.detach().as_subclass(cls)
        checked._on_host, checked._copied_version = loss.detach().to("cpu", non_blocking=True), version_of(loss)
        checked._copied = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None
        return checked

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunction():
            if function in (torch.isnan, torch.isinf) and args and args[0]._copied_version == version_of(args[0]):
                if args[0]._copied:
                    args[0]._copied.synchronize()
                return function(args[0]._on_host)
            return function(*[x.as_subclass(Tensor) if type(x) is cls else x for x in args], **kwargs or {})
