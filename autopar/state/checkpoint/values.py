"""Nested values as strict JSON. What JSON lacks is an object with one key that starts with ``$``."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from autopar.base.errors import CheckpointError


def encode(value: Any, place: str, add_tensor: Callable[[str, Tensor], str]) -> Any:
    """``add_tensor(place, tensor)`` stores a tensor and returns its key."""
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, Tensor):
        return {"$tensor": add_tensor(place, value)}
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        return {"$array": add_tensor(place, torch.from_numpy(value.copy()))}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, f"{place}/{number}", add_tensor) for number, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        pairs = [[encode(k, place, add_tensor), encode(v, f"{place}/{k}", add_tensor)] for k, v in value.items()]
        if isinstance(value, Counter):
            return {"$counter": pairs}
        plain = all(type(key) is str and not key.startswith("$") for key in value)
        return dict(pairs) if plain else {"$dict": pairs}  # type: ignore[arg-type]
    raise CheckpointError(
        f"{place!r} is a {type(value).__name__}. A checkpoint holds only tensors, arrays, numbers, strings, None, "
        "and lists, tuples and dicts of them, so that loading it never runs code."
    )


def decode(value: Any, get_tensor: Callable[[str], Any]) -> Any:
    if isinstance(value, list):
        return [decode(item, get_tensor) for item in value]
    if not isinstance(value, dict):
        return value
    match value:
        case {"$tensor": key}:
            return get_tensor(key)
        case {"$array": key}:
            return get_tensor(key).numpy()
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(items, get_tensor))
        case {"$dict": pairs}:
            return dict(decode(pairs, get_tensor))
        case {"$counter": pairs}:
            return Counter(dict(decode(pairs, get_tensor)))
    return {key: decode(item, get_tensor) for key, item in value.items()}
