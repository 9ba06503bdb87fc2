"""``Guards``: noticing that Python state has changed since a trace was made, in a few passes at the speed of C."""

from __future__ import annotations

import gc
import operator
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from functools import cache, partial
from itertools import chain, compress, count, islice, repeat
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from autopar.ir import tree

T = TypeVar("T")
MAX_NEST_LENGTH = 256
_KIND = operator.attrgetter("shape", "dtype", "requires_grad")
"""A tensor's values are fetched at each call, so only this much is part of a trace."""
_DEFINITION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_WITNESSES = 64
"""So many of the objects in a ``functools`` cache show that it has not been cleared."""


def is_nest(value: Any, leaves: Collection[str] = ("value", "tensor"), depth: int = 3) -> bool:
    """A leaf of these kinds, or small built-in containers of them. Another nest of the same form does as well."""
    cls: Any = type(value)
    is_container = cls in (tuple, list, set, dict) or (issubclass(cls, tuple) and not cls.__dictoffset__)
    if is_container and depth and len(value) <= MAX_NEST_LENGTH:
        return all(is_nest(item, leaves, depth - 1) for item in (value.values() if cls is dict else value))
    return tree.kind_of(value) in leaves


def is_plain_data(value: Any) -> bool:
    return is_nest(value, ("value",))


class Guards:
    """The places that a trace has read. ``settle`` takes what they hold then as what they must hold."""

    def __init__(self) -> None:
        self.items: list[tuple[dict[Any, Any], Sequence[Any]]] = []
        """Dictionaries, and the keys that count in each."""
        self.probes: list[Callable[[], Any]] = []
        self.containers: list[Collection[Any]] = []
        self.tables: list[tuple[dict[Any, Any], Sequence[Any]]] = []
        """Items that must stay the very same objects."""
        self.empty: list[tuple[dict[Any, Any], Sequence[Any]]] = []
        """Items that must stay empty containers. A model has thousands."""
        self.typed: list[Any] = []
        """Objects whose class counts."""
        self.functions: list[FunctionType] = []
        """Their code and default arguments count."""
        self.fixed: list[Callable[[], Any]] = []
        """Probes whose result must stay the very same object."""
        self.namespaces: list[dict[str, Any]] = []
        """These must gain none of ``names``."""
        self.names: AbstractSet[str] = frozenset()
        self._labels: dict[int, str] = {}
        self._members: dict[int, Sequence[str]] = {}

    def named(self, place: T, label: str, members: Sequence[str] = ()) -> T:
        """``place``, a member of one of the lists. ``change`` calls it, and what it contains, by these names."""
        self._labels[id(place)], self._members[id(place)] = label, members
        return place

    def settle(self) -> None:
        self._items, self._tables = _readers(self.items), _readers(self.tables)
        self._empty = _readers(self.empty)
        self._empty_groups = list(map(operator.call, *self._empty))
        self._empty_containers = list(chain.from_iterable(self._empty_groups))
        self._lengths = list(map(len, self.containers))
        self._views = [*self.containers, *(each.values() for each in self.containers if isinstance(each, dict))]
        self._keys = list(map(frozenset, self.namespaces))
        self._extents = self._extents_now()
        self._identities = self._fixed()
        found = self._look()
        self._tensor_places = [index for index, value in enumerate(found) if isinstance(value, Tensor)]
        self._other_places = [index for index, value in enumerate(found) if not isinstance(value, Tensor)]
        self._pick_tensors, self._pick_others = _picker(self._tensor_places), _picker(self._other_places)
        self._expected = list(map(_expectation, self._pick_others(found)))
        tensors = list(self._pick_tensors(found))
        self._first_other(self._pick_others(found), tensors)
        self._ties = tree.ties(tensors)
        self._kinds, self._addresses = list(map(_KIND, tensors)), list(map(id, tensors))

    def keep_cache(self, function: Any) -> None:
        """A cached result stands for state that the function no longer reads, until the cache is cleared."""
        held = list(islice(_cached(function), _WITNESSES))
        probe = partial(_still_holds, function, frozenset(map(id, held)), held)
        self.fixed.append(self.named(probe, f"the cache of {getattr(function, '__name__', 'a function')}"))
        self._identities.append(True)

    def hold(self) -> bool:
        return self._mismatch() is None

    def change(self) -> str | None:
        """The first thing that differs, as in "temperature changed from 1.0 to 0.5"."""
        describe = self._mismatch()
        return describe and describe()

    def _mismatch(self) -> Callable[[], str] | None:
        """Naming a difference takes far longer than finding it, and is put off."""
        try:
            if any(self._empty_containers) or self._empty_groups != list(map(operator.call, *self._empty)):
                return partial(self._changed, self._paths(self.empty), self._filled())
            lengths = list(map(len, self.containers))
            if self._lengths != lengths:
                return partial(
                    self._changed, map(self._label, self.containers), map(int.__ne__, lengths, self._lengths)
                )
            if gained := self._gained_name():
                return lambda: f"{gained} was set"
            if not all(map(operator.is_, fixed := self._fixed(), self._identities)):
                return partial(self._changed, self._fixed_labels(), map(operator.is_not, fixed, self._identities))
            found = self._look()
            tensors, others = list(self._pick_tensors(found)), self._pick_others(found)
            if (index := self._first_other(others, tensors)) is not None:
                return partial(self._other_changed, index, others[index])
            if self._kinds != list(map(_KIND, tensors)):
                return partial(self._tensor_changed, tensors)
            if list(map(id, tensors)) != self._addresses and tree.ties(tensors) != self._ties:
                return lambda: "tensors were tied or untied"
        except KeyError as error:
            return partial("{} was removed".format, error.args[0])
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return lambda: "a value was replaced by one of another kind"
        return None

    def _fixed(self) -> list[Any]:
        tables = chain.from_iterable(map(operator.call, *self._tables))
        definitions = chain.from_iterable(map(_DEFINITION, self.functions))
        return [*map(type, self.typed), *definitions, *tables, *map(operator.call, self.fixed)]

    def _look(self) -> list[Any]:
        groups = chain(map(operator.call, *self._items), self._views)
        return [*map(operator.call, self.probes), *chain.from_iterable(groups)]

    def _extents_now(self) -> tuple[list[int], list[Any]]:
        """The namespaces' lengths and last keys. One that has gained a name and lost another is as long as before."""
        return list(map(len, self.namespaces)), list(map(next, map(reversed, self.namespaces), repeat(None)))

    def _gained_name(self) -> str | None:
        if (now := self._extents_now()) != self._extents:
            for i in compress(count(), map(operator.ne, zip(*now, strict=True), zip(*self._extents, strict=True))):
                for name in self.names & (self.namespaces[i].keys() - self._keys[i]):
                    return _path(self._label(self.namespaces[i]), name)
        return None

    def _first_other(self, others: Sequence[Any], tensors: list[Tensor]) -> int | None:
        """The first of the values that are no tensors to differ. The tensors within nests join ``tensors``."""
        for index in compress(range(len(others)), map(operator.is_not, others, self._expected)):
            value, expected = others[index], self._expected[index]
            if type(expected) is _Nest:
                leaves, structure = tree.flatten(value)
                if structure != expected.structure:
                    return index
                tensors += leaves
            elif not _is_equal(value, expected):
                return index
        return None

    def _changed(self, labels: Iterable[str], differs: Iterable[Any]) -> str:
        return f"{next(compress(labels, differs))} changed"

    def _other_changed(self, index: int, value: Any) -> str:
        label, old = self._found_label(self._other_places[index]), self._expected[index]
        if is_plain_data(value) and (type(old) is _Data or is_plain_data(old)):
            before = old.text[:40] if type(old) is _Data else reprlib.repr(old)
            return f"{label} changed from {before} to {reprlib.repr(value)}"
        return f"{label} changed"

    def _tensor_changed(self, tensors: list[Tensor]) -> str:
        index = next(compress(count(), map(operator.ne, map(_KIND, tensors), self._kinds)))
        is_alone = index < len(self._tensor_places)
        label = self._found_label(self._tensor_places[index]) if is_alone else "a tensor in a container"
        kinds = ((tuple(shape), *rest) for shape, *rest in (self._kinds[index], _KIND(tensors[index])))
        facts = zip(("shape", "dtype", "requires_grad"), *kinds, strict=True)
        return next(f"the {fact} of {label} changed from {old} to {new}" for fact, old, new in facts if old != new)

    def _filled(self) -> Iterator[bool]:
        now = chain.from_iterable(map(operator.call, *self._empty))
        yield from (bool(old or new != old) for old, new in zip(self._empty_containers, now, strict=True))

    def _label(self, place: Any) -> str:
        return self._labels.get(id(place), "a value")

    def _paths(self, items: list[tuple[dict[Any, Any], Sequence[Any]]]) -> Iterator[str]:
        return (_path(self._label(owner), key) for owner, keys in items for key in _picked(keys))

    def _fixed_labels(self) -> Iterator[str]:
        yield from (f"the class of {self._label(value) or 'the model'}" for value in self.typed)
        yield from (function.__qualname__ for function in self.functions for _ in _DEFINITION(function))
        yield from self._paths(self.tables)
        yield from map(self._label, self.fixed)

    def _found_label(self, index: int) -> str:
        """In the order of ``_look``."""
        members = (
            name for each in self.containers for name in self._members[id(each)] or [self._label(each)] * len(each)
        )
        values = (_path(self._label(each), key) for each in self.containers if isinstance(each, dict) for key in each)
        return next(islice(chain(map(self._label, self.probes), self._paths(self.items), members, values), index, None))


def _path(label: str, key: Any) -> str:
    return f"{label}.{key}".lstrip(".")


def _picked(keys: Sequence[Any]) -> list[Any]:
    """A lone key is taken twice, so that ``itemgetter`` gives a tuple."""
    return [*keys, *keys[: len(keys) == 1]]


def _picker(keys: Sequence[Any]) -> Callable[[Any], Sequence[Any]]:
    return operator.itemgetter(*_picked(keys)) if keys else lambda _: ()


def _readers(items: list[tuple[dict[Any, Any], Sequence[Any]]]) -> tuple[list[Any], list[Any]]:
    pickers = cache(_picker)
    return [pickers(tuple(keys)) for _, keys in items if keys], [owner for owner, keys in items if keys]


def _cached(function: Any) -> Iterator[Any]:
    """The keys and results in a ``functools`` cache, and a few things more."""
    own = vars(function)
    for part in gc.get_referents(function):
        if part is not own:
            yield from chain(part, part.values()) if type(part) is dict else [part]


def _still_holds(function: Any, addresses: frozenset[int], held: list[Any]) -> bool:
    """``held`` keeps the addresses in use."""
    return addresses.issubset(map(id, _cached(function)))


class _Nest(NamedTuple):
    structure: tree.Structure


class _Data(NamedTuple):
    """Plain data that may change in place. Its text tells 1 from 1.0, and one order of keys from another."""

    cls: type
    text: str


def _expectation(value: Any) -> Any:
    if tree.kind_of(value) not in ("tuple", "list", "dict", "set") or not is_nest(value):
        return value
    if not is_plain_data(value):
        return _Nest(tree.flatten(value)[1])
    return value if type(value) is tuple and is_nest(value, ("value",), 1) else _Data(type(value), repr(value))


def _is_equal(value: Any, expected: Any, depth: int = 4) -> bool:
    """Data and functions may be made anew. The contents of any other object are watched in that very object."""
    if type(expected) is _Data:
        return type(value) is expected.cls and repr(value) == expected.text
    if value is expected:
        return True
    if type(value) is not type(expected) or not depth:
        return False
    if type(value) in (partial, FunctionType):
        parts, others = _parts(value), _parts(expected)
        return len(parts) == len(others) and all(map(_is_equal, parts, others, repeat(depth - 1)))
    if type(value) is tuple and list(map(type, value)) != list(map(type, expected)):
        return False
    return (isinstance(value, (MethodType, BuiltinMethodType)) or is_plain_data(expected)) and bool(value == expected)


def _parts(function: Any) -> list[Any]:
    if type(function) is partial:
        return [function.func, len(function.args), *function.args, *chain(*function.keywords.items())]
    named = chain(*(function.__kwdefaults__ or {}).items(), *vars(function).items())
    held = (cell.cell_contents for cell in function.__closure__ or ())
    return [function.__code__, id(function.__globals__), *(function.__defaults__ or ()), *held, *named]
