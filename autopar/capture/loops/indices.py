"""``Index``: a loop's variable, which can pick from tensors and tells Python nothing that differs between steps."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import partialmethod
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.node import map_aggregate


class Unroll(BaseException):
    """A loop cannot be traced as one operator. The model's own handlers must not catch this."""


class Iterations:
    """One run of a loop's body, which stands for the steps with these ``numbers``."""

    def __init__(self, numbers: range, give_up: Callable[[str], NoReturn]) -> None:
        self.numbers, self.give_up = numbers, give_up
        self.is_over = False


class Index:
    """``scale * number + offset``, for each number of ``iterations``."""

    __slots__ = ("iterations", "offset", "scale")
    iterations: Iterations
    scale: int
    offset: int

    def __new__(cls, iterations: Iterations, scale: int, offset: int) -> Index:
        index = object.__new__(cls)
        index.iterations, index.scale, index.offset = iterations, scale, offset
        return index

    def values(self) -> range:
        numbers = self.iterations.numbers
        if self.iterations.is_over or not self.scale:
            self.iterations.give_up("its variable is used in a later step")
        start, stop = (self.scale * number + self.offset for number in (numbers.start, numbers.stop))
        return range(start, stop, self.scale)

    def _parts(self, other: Any) -> tuple[int, int]:
        if type(other) is Index and other.iterations is self.iterations:
            return other.scale, other.offset
        return (0, other) if type(other) is int else self._escape()

    def __add__(self, other: Any) -> Index | int:
        scale, offset = self._parts(other)
        scale, offset = self.scale + scale, self.offset + offset
        return Index(self.iterations, scale, offset) if scale else offset

    def __mul__(self, other: Any) -> Index | int:
        scale, factor = self._parts(other)
        return self._escape() if scale else factor and Index(self.iterations, self.scale * factor, self.offset * factor)

    def __sub__(self, other: Any) -> Index | int:
        return self + other * -1

    def __rsub__(self, other: Any) -> Index | int:
        return self * -1 + other

    def _compare(self, test: Callable[[int, int], bool], other: Any) -> bool:
        gap = self - other if type(other) in (int, Index) else self._escape()
        gaps = gap.values() if type(gap) is Index else [gap]
        outcomes = {test(each, 0) for each in (gaps[0], gaps[-1], *[0] * (0 in gaps))}  # type: ignore[arg-type]
        return outcomes.pop() if len(outcomes) == 1 else self._escape()

    def __bool__(self) -> bool:
        return self != 0

    def _escape(self, *_: Any) -> NoReturn:
        self.iterations.give_up("Python uses its variable")

    __radd__, __rmul__ = __add__, __mul__
    __index__ = __hash__ = __repr__ = __format__ = __reduce_ex__ = _escape
    __class__ = property(lambda self: int)  # type: ignore[assignment]


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Index, f"__{_name}__", partialmethod(Index._compare, getattr(operator, _name)))


def indices_in(key: Any) -> list[Index]:
    if type(key) in (tuple, slice):
        parts = key if type(key) is tuple else (key.start, key.stop, key.step)
        return [index for part in parts for index in indices_in(part)]
    return [key] if type(key) is Index else []


def concrete(key: Any) -> Any:
    """The key in the first of the steps that its index stands for."""
    if type(key) is slice:
        return slice(*map(concrete, (key.start, key.stop, key.step)))
    return tuple(map(concrete, key)) if type(key) is tuple else key.values()[0] if type(key) is Index else key


def by_step(x: Tensor, key: Any) -> Tensor:
    """A view whose entry ``k`` is ``x[key]`` in step ``k`` of those that the key stands for."""
    parts = list(key) if type(key) is tuple else [key]
    give_up = indices_in(key)[0].iterations.give_up
    place, *others = [place for place, part in enumerate(parts) if indices_in(part)]
    if others or not all(part is None or part is ... or type(part) in (int, slice, Index) for part in parts):
        give_up("it indexes with more than its variable and slices")
    picked, parts[place] = parts[place], slice(None)
    whole = x[tuple(parts)]
    if any(part is ... for part in parts[:place]):
        dim = whole.ndim - sum(type(part) is not int for part in parts[place:])
    else:
        dim = sum(type(part) is not int for part in parts[:place])
    is_slice = type(picked) is slice
    first, length = (picked.start, picked.stop - picked.start) if is_slice else (picked, 1)
    starts = first.values()
    is_tiled = not is_slice or (type(length) is int and length == starts.step and picked.step is None)
    if not is_tiled or starts.step < 0 or starts[0] < 0 or starts[-1] + length > whole.shape[dim]:
        give_up("its steps do not read whole, rising pieces")
    taken = whole[(*[slice(None)] * dim, slice(starts[0], starts[-1] + length, 1 if is_slice else starts.step))]
    return (taken.unflatten(dim, (len(starts), length)) if is_slice else taken).movedim(dim, 0)


class AppendedTensor:
    """What a step appended to a list. Stacking or concatenating all of them makes no call for each."""

    __slots__ = ("give_up", "number", "stacked")
    stacked: Tensor
    number: int
    give_up: Callable[[str], NoReturn]

    def __new__(cls, stacked: Tensor, number: int, give_up: Callable[[str], NoReturn]) -> AppendedTensor:
        entry = object.__new__(cls)
        entry.stacked, entry.number, entry.give_up = stacked, number, give_up
        return entry

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.stack, torch.cat, torch.concat) or not args or kwargs.keys() - {"dim"}:
            return func(*map_aggregate(args, _tensor), **map_aggregate(kwargs, _tensor))
        items, pieces = list(args[0]), []
        dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % (_tensor(items[0]).ndim + (func is torch.stack))
        while items:
            stacked = items[0].stacked if type(items[0]) is AppendedTensor else None
            run = items[: 0 if stacked is None else len(stacked)]
            numbers = [item.number for item in run if type(item) is AppendedTensor and item.stacked is stacked]
            if stacked is not None and numbers == list(range(len(stacked))):
                piece, items = stacked.movedim(0, dim), items[len(stacked) :]
            else:
                piece = _tensor(items.pop(0)).unsqueeze(dim)
            pieces.append(piece if func is torch.stack else piece.flatten(dim, dim + 1))
        return torch.cat(pieces, dim)

    def __getattr__(self, name: str) -> Any:
        return getattr(_tensor(self), name)

    def _escape(self, *_: Any) -> NoReturn:
        self.give_up("Python looks at what it appended")

    __eq__ = __hash__ = __bool__ = __len__ = __setitem__ = _escape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """``isinstance`` would deny that this is a tensor. torch's own functions ask too, and must be told so."""
        return self._escape() if "isinstance" in sys._getframe(1).f_code.co_names else AppendedTensor


def _tensor(value: Any) -> Any:
    return value.stacked[value.number] if type(value) is AppendedTensor else value


for _name in "getitem neg pow add radd sub rsub mul rmul truediv rtruediv matmul rmatmul".split():  # noqa: SIM905
    setattr(
        AppendedTensor, f"__{_name}__", lambda self, *rest, name=f"__{_name}__": getattr(_tensor(self), name)(*rest)
    )
