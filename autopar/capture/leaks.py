"""Fake tensors that outlive a trace, because forward stored them where ``PythonState`` does not look."""

from __future__ import annotations

import functools
import gc
import sys
import traceback
import weakref
from collections.abc import Iterable, Sequence
from itertools import chain
from types import ModuleType
from typing import Any

from torch import Tensor

from autopar.base.compat.tracing import FakeTensor
from autopar.capture.python.reach import CACHE


def _clear(values: Iterable[Any]) -> None:
    """Empty every ``functools`` cache among them that holds a fake tensor, or eager code would be handed it."""
    for cache in [value for value in values if type(value) is CACHE]:
        if any(_holds_fake(held, 2) for held in gc.get_referents(cache)):
            cache.cache_clear()


def _clear_all() -> None:
    """The collector does not list what ``gc.freeze`` has set aside, so the modules' globals are searched too."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    _clear(chain(gc.get_objects(), *(list(vars(module).values()) for module in modules)))


def _holds_fake(value: Any, depth: int) -> bool:
    if depth and type(value) in (tuple, list, dict):
        return any(_holds_fake(held, depth - 1) for held in gc.get_referents(value))
    return type(value) is FakeTensor


def clear_frames(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def release(fakes: Sequence[weakref.ref[Tensor]], caches: Iterable[Any]) -> bool:
    """Try ever slower ways to free these tensors, first in the ``caches`` that forward named. True if all are gone."""
    _clear(caches)
    for attempt in (functools.partial(gc.collect, 1), gc.collect, _clear_all, gc.collect):
        if all(fake() is None for fake in fakes):
            return True
        attempt()
    return all(fake() is None for fake in fakes)
