"""A trainer places its models when it is built, which is before ``attach`` can stop it.

A meta model has met none of our code by then. So importing autopar arranges what follows, and imports no library.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_MOVE, _LOAD = "_move_model_to_device", "create_model_from_path"


def leave_placement_to_us() -> None:
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, _PatchingFinder())


class _PatchingFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: execute(module) or _PATCHES[name](module)
        return spec


def _sharded(model: Any) -> list[Any]:
    """Its parameters that are ours. There are none before their module is imported."""
    ownership = sys.modules.get("autopar.state.parameters.ownership")
    return [p for p in model.parameters() if ownership.any_owned([p])] if ownership else []


def _patch_transformers(module: Any) -> None:
    """``Trainer`` leaves a model where it is, if it has no values or some of its shards wait on the host."""

    def move_others(trainer: Any, move: Callable[..., None], model: Any, device: Any) -> None:
        if not any(p.is_meta for p in model.parameters()) and all(p.device == device for p in _sharded(model)):
            move(trainer, model, device)

    if move := getattr(getattr(module, "Trainer", None), _MOVE, None):
        setattr(module.Trainer, _MOVE, functools.partialmethod(move_others, move))


def _patch_trl(module: Any) -> None:
    """What a trainer loads by name beside a sharded or meta ``model``, such as its reference, is sharded."""
    if (load := getattr(module, _LOAD, None)) is None:
        return

    @functools.wraps(load)
    def load_alike(*args: Any, **kwargs: Any) -> Any:
        frame: Any = inspect.currentframe()
        model = frame.f_back.f_locals.get("model") if frame.f_back.f_globals["__name__"].startswith("trl.") else None
        with _alike(model) if hasattr(model, "parameters") else nullcontext():
            return load(*args, **kwargs)

    for name, user in list(sys.modules.items()):
        if name.startswith("trl.") and vars(user).get(_LOAD) is load:
            setattr(user, _LOAD, load_alike)


def _alike(model: Any) -> AbstractContextManager[Any]:
    shards = _sharded(model)
    if not shards and not all(parameter.is_meta for parameter in model.parameters()):
        return nullcontext()
    from autopar.frontends.construction import building, init_sharded

    return (
        nullcontext() if getattr(building, "active", False) else init_sharded(shards[0].device_mesh if shards else None)
    )


_PATCHES = {"transformers.trainer": _patch_transformers, "trl.trainer.utils": _patch_trl}
