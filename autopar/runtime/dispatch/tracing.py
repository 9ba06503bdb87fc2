"""The state of the process while a model is traced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autopar.base.compat import autograd
from autopar.base.compat.tracing import GLOBAL_FORWARD_HOOKS, disable_dispatch_modes
from autopar.runtime.fallback import frames

_PROFILERS = ("ModuleTracker", "ModTracker")


@contextmanager
def tracing() -> Iterator[None]:
    """Compiled modules run their own code, unseen by what watches the real call: a checkpoint, a FLOP counter."""
    before, after = map(_without_profilers, GLOBAL_FORWARD_HOOKS)
    with autograd.without_saved_tensors_hooks(), before, after, disable_dispatch_modes(), frames.TRACER:
        yield


@contextmanager
def _without_profilers(hooks: dict[int, Any]) -> Iterator[None]:
    hidden = {key: hook for key, hook in hooks.items() if type(getattr(hook, "__self__", None)).__name__ in _PROFILERS}
    hooks.update(dict.fromkeys(hidden, lambda *_: None))
    try:
        yield
    finally:
        hooks.update(hidden)
