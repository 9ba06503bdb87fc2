"""What torch has no single public call for."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast computes products in on this device, if it is on. The meta device stands for a CPU."""
    kind = device.type.replace("meta", "cpu")
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def tensors_in(value: Any) -> list[Tensor]:
    """Those in nested lists, tuples, dicts and slices. Unlike ``ir.tree``, this opens no other object."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested dicts and plain lists and tuples, with the function's result in the place of each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, item in list(value.items()):
            value[key] = map_tensors(function, item)
    return value
