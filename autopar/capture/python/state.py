"""The Python state of one trace: lent stand-ins meanwhile, restored afterwards, and guarded from then on."""

from __future__ import annotations

import gc
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import _bootstrap
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from autopar.base.compat.tracing import GLOBAL_HOOKS, MODULE_BOOKKEEPING, MODULE_HOOKS, MODULE_TABLES, FakeTensor
from autopar.capture.blame import Refusal
from autopar.capture.python.code import Author, Monitor, author_of, names_in
from autopar.capture.python.guards import MAX_NEST_LENGTH, Guards, is_plain_data
from autopar.capture.python.holders import MISSING, Access, Holder, StateChanges, difference
from autopar.capture.python.native import is_console, reason_against
from autopar.capture.python.reach import Reach, holds_only_values
from autopar.capture.python.signals import handlers_put_off
from autopar.capture.python.stand_ins import PYTHON_RANDOM, StandIns

_QUESTIONS = ("are_deterministic_algorithms_enabled", "get_float32_matmul_precision", "is_anomaly_enabled")
"""Settings of torch that count if the model asks for them."""


class PythonState:
    """An ``nn.Module`` tells of each attribute that is read. ``Reach`` finds everything else."""

    def __init__(self, lend: Callable[[Tensor, Access], Tensor], stand_ins: StandIns) -> None:
        self.reach = Reach(lend, self._add_module, stand_ins)
        self.monitor = Monitor(self._start, self._refuse_call)
        self.tables: dict[Holder, str] = {}
        """The holders of a module's parameters, buffers, submodules or hooks."""
        self._stand_ins = stand_ins
        self._modules: dict[int, Holder] = {}
        self._unopened: set[int] = set()
        self._environment: dict[str, None] = {}
        self.compares_tensors = False
        """Whether forward may have asked if two tensors are one: by ``is``, by ``id`` or by hashing."""
        stand_ins.builtins.update(print=self._print, id=self._id)

    @contextmanager
    def followed(self, model: nn.Module, given: Iterable[Any]) -> Iterator[None]:
        """Follow a call of ``model``. ``given`` is whatever else the call is handed."""
        reach = self.reach
        with handlers_put_off(), ExitStack() as stack:
            for generator in (random, np.random):
                draws = {key: reach.stand_ins.of(value) for key, value in vars(generator).items()}
                stack.enter_context(patch.multiple(generator, **difference(vars(generator), draws)[0]))
            stack.enter_context(patch.object(nn.Module, "__getattribute__", self._module_reader()))
            stack.enter_context(patch.object(type(os.environ), "__getitem__", self._environment_reader()))
            stack.enter_context(patch.object(_bootstrap, "_find_and_load", self._importer()))
            stack.enter_context(patch.object(random.Random, "seed", reach.stand_ins.seeder()))
            stack.enter_context(patch.object(FakeTensor, "__hash__", self._hasher()))
            stack.callback(self._restore)  # Before the patches go, or it would put back those that it has seen.
            modules = list(model.named_modules())
            for name, module in modules:
                reach.visit(module, Access(name, type(module).forward))
            for _, module in modules:
                self._open_tables(module)
            for value in (Tensor, *given, *(hook for hooks in GLOBAL_HOOKS for hook in hooks.values())):
                reach.visit(value, Access("an argument", model.forward))
            stack.enter_context(self.monitor.running())
            yield

    def _start(self, frame: FrameType) -> None:
        self.compares_tensors |= (
            author_of(frame.f_globals) is Author.MODEL and names_in(frame.f_code).compares_variables
        )
        self.reach.start(frame.f_code, frame.f_globals)

    def _id(self, value: Any) -> int:
        self.compares_tensors |= type(value) is FakeTensor
        return id(value)

    def _refuse_call(self, function: Any) -> None:
        raise self._stand_ins.refuse(Refusal(reason_against(function)))

    def _print(self, *values: Any, **options: Any) -> None:
        """What a console does with the text is no part of the model."""
        if not self._stand_ins.is_tracing() or not is_console(options.get("file") or sys.stdout):
            return print(*values, **options)
        with self.monitor.paused():
            return print(*values, **options)

    def _add_module(self, module: nn.Module, access: Access) -> None:
        attributes = object.__getattribute__(module, "__dict__")
        holder = Holder(
            attributes, Access(access.name, type(module).forward), lambda key: key not in MODULE_BOOKKEEPING
        )
        self._modules[id(module)] = self.reach.add(holder)
        self._unopened.add(id(module))

    def _open_tables(self, module: nn.Module) -> None:
        if id(module) not in self._unopened:
            return
        self._unopened.remove(id(module))
        reach, holder = self.reach, self._modules[id(module)]
        reach.guards.typed.append(reach.guards.named(module, holder.access.name))
        reach.visit(type(module), holder.access)
        names = [name for name in (*MODULE_TABLES, *MODULE_HOOKS) if isinstance(holder.owner.get(name), dict)]
        self.tables.update((reach.open_container(holder.owner[name], holder.access), name) for name in names)
        reach.guards.tables.append((holder.owner, [name for name in names if holder.owner[name]]))
        reach.guards.empty.append((holder.owner, [name for name in names if not holder.owner[name]]))

    def _module_reader(self) -> Callable[[nn.Module, str], Any]:
        modules, is_tracing = self._modules, self._stand_ins.is_tracing

        def read(module: nn.Module, name: str) -> Any:
            holder = modules.get(id(module))
            if holder is not None and name not in holder.read and is_tracing():
                self._note_read(module, holder, name)
            return object.__getattribute__(module, name)

        return read

    def _note_read(self, module: nn.Module, holder: Holder, name: str) -> None:
        if name == "__dict__" and author_of(sys._getframe(2).f_globals) is Author.MODEL:
            for key in holder.original.keys() - MODULE_BOOKKEEPING:
                self.reach.open_entry(holder, key)
        if name[:2] == "__":
            return
        self._open_tables(module)
        if name not in MODULE_BOOKKEEPING:
            frame = sys._getframe(2)
            self.reach.read([name])
            self.reach.open_entry(holder, name, f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def _importer(self) -> Callable[..., Any]:
        """What a module adds to a registry while it loads is not forward's doing, and must not be undone."""
        original = _bootstrap._find_and_load  # type: ignore[attr-defined]

        def load(name: str, *rest: Any) -> Any:
            if name in sys.modules or not self._stand_ins.is_tracing():
                return original(name, *rest)
            containers = (h for h in self.reach.holders.values() if h.is_whole and h not in self.tables)
            before = [(holder, holder.entries()) for holder in containers]
            try:
                return original(name, *rest)
            finally:
                for holder, entries in before:
                    holder.accept(*difference(entries, holder.entries()))

        return load

    def _hasher(self) -> Callable[[Tensor], int]:
        def hashed(tensor: Tensor) -> int:
            self.compares_tensors |= author_of(sys._getframe(1).f_globals) is Author.MODEL
            return id(tensor)

        return hashed

    def _environment_reader(self) -> Callable[[Any, str], str]:
        original = type(os.environ).__getitem__

        def read(environment: Any, name: str) -> str:
            frame: Any = sys._getframe(1)
            while frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            if self._stand_ins.is_tracing() and author_of(frame.f_globals) is Author.MODEL:
                self._environment[name] = None
            return original(environment, name)

        return read

    def changes(self) -> StateChanges:
        """What forward has written and removed so far, but for torch's own bookkeeping."""
        with self.monitor.paused():
            found = {holder: holder.changes() for holder in self.reach.holders.values() if holder.may_have_changed()}
        return {holder: parts for holder, parts in found.items() if any(parts)}

    def stored(self) -> list[Any]:
        """The changes without their holders."""
        return [(id(holder), parts) for holder, parts in self.changes().items()]

    def was_read(self, holder: Holder, key: Any) -> bool:
        return holder.is_whole or key in holder.read or (holder in self.reach.by_name and key in self.reach.read_names)

    def check_repeatable(self) -> None:
        if any(generator.has_drawn() for generator in self.reach.generators):
            raise Refusal(PYTHON_RANDOM)
        for name, values, saved in self.reach.arrays:
            if not _is_unchanged(values, saved):
                raise Refusal(f"changes the array {name} in place")
        for variable, value in self.reach.variables.items():
            if variable.get(MISSING) is not value:
                raise Refusal(f"sets the context variable {variable.name}")

    def _restore(self) -> None:
        reach = self.reach
        reach.stand_ins.close()
        for holder in self._modules.values():
            holder.counts = None
        for holder in reversed(reach.holders.values()):
            holder.restore()
        for generator in reach.generators:
            generator.restore()
        for _, values, saved in reach.arrays:
            if not _is_unchanged(values, saved):
                values[...] = saved

    def forget(self) -> None:
        """Let go of everything met, which may hold fake tensors."""
        del self.reach, self.monitor

    def guards(self, parameters: Iterable[tuple[str, Callable[[], Tensor]]]) -> Guards:
        """Guards on everything read, once tracing is over."""
        reach, guards = self.reach, self.reach.guards
        for holder in reach.holders.values():
            if holder in self.tables:
                self._guard_table(holder)
            elif not holder.is_whole:
                self._guard_entries(holder)
            elif holder.access.get is None:
                _guard_container(guards, holder.owner, holder.access.name)
        guards.names = reach.read_names
        guards.fixed += [guards.named(partial(_is_unchanged, *pair), name) for name, *pair in reach.arrays]
        probes: dict[str, Callable[[], Any]] = {"a global hook": _global_hooks}
        probes |= {f"${name}": partial(os.environ.get, name) for name in self._environment}
        asked = ("get_default_dtype", *(name for name in _QUESTIONS if name in reach.read_names))
        probes |= {f"torch.{name}()": getattr(torch, name) for name in asked}
        for name, get in parameters:
            notes = (key for key, value in vars(get()).items() if key in reach.read_names and is_plain_data(value))
            probes |= {f"{name}.{key}": partial(_note, get, key) for key in notes if key[0] != "_"}
        guards.probes += [guards.named(probe, name) for name, probe in probes.items()]
        guards.settle()
        return guards

    def _guard_table(self, holder: Holder) -> None:
        """Keys do not count: a hook that is registered again has a new number."""
        guards, table = self.reach.guards, self.tables[holder]
        if holder.owner:
            members = list(map(holder.path, holder.owner)) if table in MODULE_TABLES else ()
            guards.containers.append(guards.named(holder.owner.values(), holder.path(table), members))

    def _guard_entries(self, holder: Holder) -> None:
        guards, keys = self.reach.guards, list(holder.read)
        if type(holder.owner) is dict or isinstance(holder.owner, type):
            namespace = guards.named(_namespace_of(holder.owner), holder.access.name)
            if holder in self.reach.by_name or not all(map(namespace.__contains__, keys)):
                guards.namespaces.append(namespace)
            guards.items.append((namespace, [key for key in keys if key in namespace]))
        else:
            guards.probes += [guards.named(holder.getter(key), holder.path(key)) for key in keys]


def _namespace_of(owner: Any) -> dict[str, Any]:
    """The dictionary itself, of which a class shows only a read-only view."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else owner


def _guard_container(guards: Guards, container: Any, name: str) -> None:
    if len(container) > MAX_NEST_LENGTH and holds_only_values(container):
        guards.fixed.append(guards.named(partial(container.__eq__, container.copy()), name))
    else:
        guards.containers.append(guards.named(container, name))


def _is_unchanged(values: np.ndarray, saved: np.ndarray) -> bool:
    return values.shape == saved.shape and values.tobytes() == saved.tobytes()


def _note(get: Callable[[], Tensor], key: str) -> Any:
    return getattr(get(), key, MISSING)


def _global_hooks() -> tuple[int, ...]:
    """Their numbers. A profiler's hooks change nothing, and come and go."""
    return tuple(number for hooks in GLOBAL_HOOKS for number, hook in hooks.items() if not _is_torchs(hook))


def _is_torchs(hook: Any) -> bool:
    function = getattr(hook, "__func__", hook)
    return hasattr(function, "__globals__") and author_of(function.__globals__) is not Author.MODEL
