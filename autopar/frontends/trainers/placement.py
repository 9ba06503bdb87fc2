"""A trainer places its models when it is built, which is before ``attach`` can stop it.

A meta model has met none of our code by then, and importing transformers takes seconds. So importing autopar arranges
for ``Trainer`` to be patched whenever it is imported. Trainers of ordinary models behave as before.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_MODULE, _MOVE, _LOAD = "transformers.trainer", "_move_model_to_device", "create_model_from_path"


def leave_placement_to_us() -> None:
    if _MODULE in sys.modules:
        _patch(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _PatchingFinder())


class _PatchingFinder:
    """It leaves the search to the finders behind it, and goes once its module has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == _MODULE else ()
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        if module.__name__ == _MODULE and self in sys.meta_path:
            sys.meta_path.remove(self)
            _patch(module)


def _patch(module: Any) -> None:
    def move_others(trainer: Any, model: Any, device: Any) -> None:
        """A model stays where it is, if it has no values or some of its shards wait on the host."""
        if not any(p.is_meta for p in model.parameters()) and all(p.device == device for p in _shards(model)):
            move(trainer, model, device)

    def on_subclass(kind: type, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        _shard_references(kind)

    base: Any = getattr(module, "Trainer", None)
    move: Any = getattr(base, _MOVE, None)
    if move:
        setattr(base, _MOVE, move_others)
        base.__init_subclass__ = classmethod(on_subclass)
        _shard_references(base)


def _shard_references(kind: Any) -> None:
    """What a trainer of TRL loads by name beside a sharded or meta ``model``, such as its reference, is sharded."""
    for subclass in kind.__subclasses__():
        _shard_references(subclass)
    home, build = sys.modules.get(kind.__module__), vars(kind).get("__init__")
    if build is None or not hasattr(home, _LOAD):
        return

    @functools.wraps(build)
    def wrapper(trainer: Any, *args: Any, **kwargs: Any) -> None:
        from unittest.mock import patch

        from autopar.frontends.construction import building, init_sharded

        model: Any = args[0] if args else kwargs.get("model")
        if hasattr(model, "parameters") and not getattr(building, "active", False):
            shards = _shards(model)
            if shards or any(parameter.is_meta for parameter in model.parameters()):
                load = init_sharded(shards[0].device_mesh if shards else None)(getattr(home, _LOAD))
                with patch.object(home, _LOAD, load):
                    return build(trainer, *args, **kwargs)
        return build(trainer, *args, **kwargs)

    kind.__init__ = wrapper


def _shards(model: Any) -> list[Any]:
    """Its parameters that are ours. There are none before their module is imported."""
    ownership = sys.modules.get("autopar.state.parameters.ownership")
    return [p for p in model.parameters() if ownership.any_owned([p])] if ownership else []
