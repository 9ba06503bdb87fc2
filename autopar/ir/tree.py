"""Taking the tensors out of nested Python values, and putting others back.

A ``Structure`` is everything but the tensors: a hashable nest of tuples that includes the non-tensor values. Tuples,
lists, mappings, dataclasses and plain objects are opened. Anything else is compared by identity.
"""

from __future__ import annotations

import enum
import inspect
import math
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch

from autopar.base.errors import OptionError, did_you_mean
from autopar.ir.layout.sizes import Hints, evaluate

Structure: TypeAlias = tuple[Any, ...]

_TENSOR: Structure = ("tensor",)
_VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), enum.Enum, np.generic, frozenset),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NEVER_OPENED = (torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
_OPENED = ("tuple", "list", "dict", "mapping", "object")


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Identity):
            return False
        return self.value is other.value or (inspect.ismethod(self.value) and self.value == other.value)


def kind_of(value: Any) -> str:
    cls: Any = type(value)
    return _kind(cls)


@lru_cache(maxsize=1024)
def _kind(cls: Any) -> str:
    for kind, bases in (
        ("tensor", torch.Tensor),
        ("value", _VALUES),
        ("size", _SYMBOLIC),
        ("array", np.ndarray),
        ("identity", _NEVER_OPENED),
        ("tuple", (tuple, slice)),
        ("set", set),
        ("list", list),
        ("dict", dict),
    ):
        if issubclass(cls, bases):
            return kind
    if issubclass(cls, Mapping):
        return "mapping"
    is_plain = cls.__new__ is object.__new__ and (cls.__dictoffset__ or _slots(cls))
    return "object" if is_plain or issubclass(cls, types.SimpleNamespace) else "identity"


@lru_cache(maxsize=1024)
def _slots(cls: Any) -> tuple[str, ...]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def attributes(value: Any) -> dict[str, Any]:
    cls: Any = type(value)
    found = dict(getattr(value, "__dict__", ()))
    found.update((name, getattr(value, name)) for name in _slots(cls) if hasattr(value, name))
    return found


def attribute_holder(value: Any) -> Any:
    """The object's dictionary; the object itself if it has slots; ``None`` if it has no attributes."""
    cls: Any = type(value)
    if _slots(cls):
        return value
    return object.__getattribute__(value, "__dict__") if cls.__dictoffset__ else getattr(value, "__dict__", None)


def entries(value: Any) -> dict[Any, Any]:
    """A copy of what an opened value holds, by key, index or attribute name."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, slice):
        return {0: value.start, 1: value.stop, 2: value.step}
    if isinstance(value, (tuple, list)):
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
        return dict(zip(names, value, strict=True) if len(names) == len(value) else enumerate(value))
    return attributes(value)


def change(container: Any, written: Mapping[Any, Any], removed: Sequence[Any]) -> None:
    """Apply a difference between two results of ``entries``."""
    if isinstance(container, list):
        del container[len(container) - len(removed) :]
        for index, value in written.items():
            container[index : index + 1] = [value]
    elif isinstance(container, MutableMapping):
        for key in removed:
            del container[key]
        for key, value in written.items():
            container[key] = value
    else:
        for key in removed:
            object.__delattr__(container, key)
        for key, value in written.items():
            object.__setattr__(container, key, value)


class Flattener:
    """One walk. ``known`` objects are not opened: the structure refers to them by their position."""

    def __init__(self, known: Sequence[Any] = (), *, merge_tensors: bool = False) -> None:
        self.leaves: list[torch.Tensor] = []
        self.objects: list[Any] = list(known)
        """The known objects, then every tensor and mutable container met."""
        self._positions = {id(value): position for position, value in enumerate(known)}
        self._merge_tensors = merge_tensors
        self.met_again: set[int] = set()

    def walk(self, value: Any) -> Structure:
        cls: Any = type(value)
        kind = _kind(cls)
        if kind == "value":
            return (kind, cls, math.nan if cls is float and math.isnan(value) else value)  # NaN equals only itself.
        if id(value) in self._positions:
            self.met_again.add(self._positions[id(value)])
            return ("again", self._positions[id(value)])
        if kind == "tensor":
            if self._merge_tensors:
                self._positions[id(value)] = len(self.objects)
            self.objects.append(value)
            self.leaves.append(value)
            return _TENSOR
        if kind not in _OPENED:
            return _closed(kind, value)
        if kind != "tuple":
            self._positions[id(value)] = len(self.objects)
            self.objects.append(value)
        held = entries(value)
        children = tuple([self.walk(child) for child in held.values()])
        extra = self._extra(value, held) if kind in ("dict", "list") and cls not in (dict, list) else ()
        return (kind, cls, tuple(held), children, extra)

    def _extra(self, value: Any, held: dict[Any, Any]) -> tuple[Any, ...]:
        """The attributes of a subclass of dict or list; ``None`` marks one that mirrors the item of its name."""
        found = attributes(value)
        if isinstance(value, defaultdict):
            found["default_factory"] = value.default_factory
        return tuple((k, None if k in held and held[k] is v else self.walk(v)) for k, v in found.items())


def _closed(kind: str, value: Any) -> Structure:
    if kind == "size":
        return (kind, value.node.expr)
    if kind == "set":
        return (kind, frozenset(value))
    if kind == "array" and not value.dtype.hasobject:
        return (kind, value.dtype, value.shape, value.tobytes())
    return ("identity", _Identity(value))


class Builder:
    """The inverse of a ``Flattener`` that was given as many known objects."""

    def __init__(self, leaves: Sequence[Any], known: Sequence[Any] = (), values: Hints | None = None) -> None:
        self._leaves = iter(leaves)
        self.objects = list(known)
        self._values = values or {}

    def build(self, structure: Structure) -> Any:
        kind = structure[0]
        if kind == "tensor":
            self.objects.append(next(self._leaves))
            return self.objects[-1]
        if kind == "value":
            return structure[2]
        if kind == "again":
            return self.objects[structure[1]]
        if kind == "tuple":
            return make_tuple(structure[1], [self.build(child) for child in structure[3]])
        if kind in _OPENED:
            return self._container(*structure)
        if kind == "size":
            return evaluate(structure[1], self._values)
        if kind == "array":
            return np.frombuffer(structure[3], structure[1]).reshape(structure[2]).copy()
        return set(structure[1]) if kind == "set" else structure[1].value

    def _container(self, kind: str, cls: Any, keys: Any, children: Any, extra: Any) -> Any:
        position = len(self.objects)
        result = {} if kind == "mapping" else cls.__new__(cls)
        self.objects.append(result)
        held = {key: self.build(child) for key, child in zip(keys, children, strict=True)}
        if kind == "mapping":
            result = self.objects[position] = cls(held)
        elif kind == "dict":
            # The built-in base's method: a subclass may forbid assignment, or need attributes that are not set yet.
            assign = next(base for base in cls.__mro__ if base.__module__ in ("builtins", "collections")).__setitem__
            for key, value in held.items():
                assign(result, key, value)
        else:
            change(result, held, ())
        for name, child in extra:
            object.__setattr__(result, name, held[name] if child is None else self.build(child))
        return result


def make_tuple(cls: Any, items: list[Any]) -> Any:
    if cls is slice:
        return slice(*items)
    return cls._make(items) if hasattr(cls, "_make") else cls(items)


def flatten(value: Any) -> tuple[list[torch.Tensor], Structure]:
    """The tensors in ``value``, once per occurrence, and the rest. A call is flattened as ``(args, kwargs)``."""
    flattener = Flattener()
    structure = flattener.walk(value)
    return flattener.leaves, structure


def ties(leaves: Sequence[Any]) -> tuple[int, ...]:
    """For each leaf, the first position at which the same one stands. Empty if none is repeated."""
    firsts: dict[int, int] = {}
    found = tuple([firsts.setdefault(id(leaf), position) for position, leaf in enumerate(leaves)])
    return found if len(firsts) < len(found) else ()


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    return Builder(leaves).build(structure)


@contextmanager
def substituted(value: Any, leaves: Sequence[torch.Tensor]) -> Iterator[Any]:
    """A copy of ``value`` with other tensors. What happens to its containers is then repeated on the originals."""
    flattener, builder = Flattener(), Builder(leaves)
    structure = flattener.walk(value)
    if all(map(operator.is_, flattener.leaves, leaves)):
        yield value
        return
    copy = builder.build(structure)
    pairs = list(zip(builder.objects, flattener.objects, strict=True))
    containers = [(ours, theirs, entries(ours)) for ours, theirs in pairs if not torch.is_tensor(ours)]
    yield copy
    originals = {id(ours): theirs for ours, theirs in pairs}
    for ours, theirs, before in containers:
        after = entries(ours)
        written = {k: originals.get(id(v), v) for k, v in after.items() if k not in before or before[k] is not v}
        change(theirs, written, [key for key in before if key not in after])


def select(output: Any, names: Sequence[str]) -> Any:
    """A shallow copy of ``output`` in which the entries not named are ``None``. A scalar at position 0 is the loss."""
    held = entries(output) if kind_of(output) in _OPENED else {}
    if "loss" not in held and getattr(held.get(0), "ndim", None) == 0:
        names = ["0" if name == "loss" else name for name in names]
    known = [str(key) for key in held]
    known += [field.name for field in fields(output) if field.name not in held] if is_dataclass(output) else []
    for name in names:
        if name not in known:
            choices = f"Its entries are: {', '.join(known)}." if known else "It has no entries: leave `outputs` out."
            hint = did_you_mean(name, known)
            raise OptionError(f"`outputs` names {name!r}, which the model's output does not have.{hint} {choices}")
    values = [value for value in held.values() if kind_of(value) != "value"]
    kind, cls, keys, children, extra = Flattener(values).walk(output)
    nothing = flatten(None)[1]
    children = tuple(child if str(key) in names else nothing for key, child in zip(keys, children, strict=True))
    return Builder((), values).build((kind, cls, keys, children, extra))


def _children(structure: Structure) -> Iterator[tuple[Any, Structure]]:
    if structure[0] in _OPENED:
        yield from zip(structure[2], structure[3], strict=True)
        yield from ((name, child) for name, child in structure[4] if child is not None)


def leaf_paths(structure: Structure, prefix: str = "") -> list[str]:
    """The path of each tensor, such as ``past.layers.0.keys``."""
    if structure[0] == "tensor":
        return [prefix]
    dot = "." if prefix else ""
    return [path for key, child in _children(structure) for path in leaf_paths(child, f"{prefix}{dot}{key}")]


def input_names(forward: Callable[..., Any], structure: Structure) -> list[str]:
    """``leaf_paths`` of a call's ``(args, kwargs)``, with positional arguments named as ``forward`` names them."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    args, kwargs = structure[3]
    named = [(names[i] if i < len(names) else f"args.{i}", child) for i, child in _children(args)]
    return [path for name, child in (*named, *_children(kwargs)) for path in leaf_paths(child, name)]


def describe(structure: Structure) -> str:
    """Text that is equal in every process for equal calls. Devices lose their index, unopened objects their state."""
    kind = structure[0]
    if kind in _OPENED:
        inner = ", ".join(f"{key}={describe(child)}" for key, child in _children(structure))
        return f"{structure[1].__name__}({inner})"
    if kind == "value":
        value = structure[2]
        if isinstance(value, frozenset):
            return describe(("set", value))
        return value.type if isinstance(value, torch.device) else repr(value)
    if kind == "set":
        return "{" + ", ".join(sorted(map(repr, structure[1]))) + "}"
    if kind == "identity":
        return f"<{type(structure[1].value).__name__}>"
    return " ".join(map(str, structure))


def foreign_objects(structure: Structure) -> Iterator[Any]:
    """The classes of what was opened, and the objects that were not."""
    if structure[0] in ("identity", *_OPENED):
        yield structure[1].value if structure[0] == "identity" else structure[1]
    for _, child in _children(structure):
        yield from foreign_objects(child)


def is_static(structure: Structure) -> bool:
    """Whether it holds neither tensors nor symbolic sizes."""
    return structure[0] not in ("tensor", "size") and all(is_static(child) for _, child in _children(structure))


def map_sizes(structure: Structure, function: Callable[[sympy.Basic], Any]) -> Structure:
    if structure[0] == "size":
        return ("size", function(structure[1]))
    if structure[0] not in _OPENED:
        return structure
    children = tuple(map_sizes(child, function) for child in structure[3])
    extra = tuple((name, child and map_sizes(child, function)) for name, child in structure[4])
    return (*structure[:3], children, extra)
