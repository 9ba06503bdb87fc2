"""``Modes``: the switches that a trace depends on, which a script may flip between forward and backward."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import nn

from autopar.base.compat.modules import own_buffers
from autopar.base.compat.tracing import HOOK_FLAGS, MODULE_HOOKS
from autopar.base.tensors import autocast_dtype

_PLAIN = (type(None), bool, int, float, str)


class Modes:
    """Autocast, ``requires_grad`` flags, hooks, and the modules' attributes that hold a number, text or ``None``."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        tables = (table for child in module.modules() for table in (vars(child), own_buffers(child)))
        self._tables = [(table, set(table), {k: v for k, v in table.items() if type(v) in _PLAIN}) for table in tables]
        hooks = (vars(child).get(name) for child in module.modules() for name in (*MODULE_HOOKS, *HOOK_FLAGS))
        self._hooks = [(table, [*table.items()]) for table in hooks if isinstance(table, dict)]
        self._trainable = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        self._device_type, self._autocast = device.type, autocast_dtype(device)

    @contextmanager
    def restored(self, has_grad: bool = True, training: bool = False) -> Iterator[None]:
        """These modes again; with ``training``, in training mode too."""
        with ExitStack() as stack:
            for table, keys, values in self._tables:
                forced = {"training": True} if training and "training" in values else {}
                kept = {key: value for key, value in table.items() if key in keys}
                stack.enter_context(patch.dict(table, kept | values | forced, clear=True))
            for table, hooks in self._hooks:
                if table or hooks:
                    stack.enter_context(patch.dict(table, hooks, clear=True))
            stack.enter_context(torch.inference_mode(False))
            for parameter, flag in self._trainable:
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(flag)
            stack.enter_context(torch.set_grad_enabled(has_grad))
            stack.enter_context(torch.autocast(self._device_type, self._autocast, enabled=self._autocast is not None))
            yield
