"""What a loop's body can see of Python, before and after one step."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from autopar.capture.loops.indices import AppendedTensor, indices_in
from autopar.ir import tree

_HOLD_NOTHING = (torch.nn.Module, type, ModuleType, AppendedTensor)
"""Objects that a step cannot change unseen."""


class Statement(NamedTuple):
    """A ``for`` statement."""

    appended: frozenset[str]
    """The variables on which its body calls ``append`` and nothing else."""


@lru_cache(maxsize=4096)
def statement_after(code: CodeType, offset: int) -> Statement | None:
    """The statement that loops over the result of the call at ``offset``, if one does."""
    rest = [step for step in dis.get_instructions(code) if step.offset > offset and step.opname != "EXTENDED_ARG"]
    rest = rest[rest[0].opname == "CALL" :]
    is_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & inspect.CO_GENERATOR
    if not is_function or [step.opname for step in rest[:2]] != ["GET_ITER", "FOR_ITER"]:
        return None
    appends, others = set[str](), set[str]()
    for step, following in pairwise(step for step in rest if step.offset <= rest[1].argval):
        if "FAST" in step.opname:
            *before, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            others.update(before)
            is_append = following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval == "append"
            (appends if is_append else others).add(last)
    return Statement(frozenset(appends - others))


class Variables:
    """The frame's variables, and whatever forward has stored elsewhere, before a step."""

    def __init__(
        self, frame: FrameType, statement: Statement, stored: Callable[[], Any], give_up: Callable[[str], NoReturn]
    ) -> None:
        self._frame, self._stored, self._give_up = frame, stored, give_up
        values = frame.f_locals
        self._lists = {name: values[name] for name in sorted(statement.appended) if type(values.get(name)) is list}
        self._lengths = [len(items) for items in self._lists.values()]
        self._names = [name for name, value in values.items() if name not in self._lists and not indices_in(value)]
        self._tensors, self._structure = self._flatten()

    def _flatten(self) -> tuple[list[Tensor], list[tree.Structure]]:
        values, lists = self._frame.f_locals, list(self._lists.values())
        walk, seen = tree.Flattener(lists), set()
        structures = [walk.walk([*(values.get(name) for name in self._names), self._stored()])]
        for structure in structures:
            for value in tree.foreign_objects(structure):
                if id(value) not in seen:
                    seen.add(id(value))
                    structures += map(walk.walk, self._contents(value))
        if walk.met_again & {*range(len(lists))} or len(set(map(id, lists))) < len(lists):
            self._give_up("the list that it fills has another name")
        return walk.leaves, structures

    def _contents(self, value: Any) -> Iterator[Any]:
        cls = type(value)
        if cls is FunctionType:
            yield from (cell.cell_contents for cell in value.__closure__ or () if cell != CellType())
        elif cls in (MethodType, BuiltinFunctionType):
            yield value.__self__
        elif cls is partial:
            yield from (value.func, value.args, value.keywords)
        elif not issubclass(cls, _HOLD_NOTHING):
            self._give_up(f"it can see a {cls.__name__}")

    def changes(self) -> tuple[list[tuple[Tensor, Tensor]], list[tuple[list[Any], list[Tensor]]]]:
        """Each tensor that the step replaced, with its successor; and each list with what it appended, taken off."""
        tensors, structure = self._flatten()
        if structure != self._structure:
            self._give_up("a step changes Python's state")
        pairs = {(id(old), id(new)): (old, new) for old, new in zip(self._tensors, tensors, strict=True)}
        if not len(pairs) == len({old for old, _ in pairs}) == len({new for _, new in pairs}):
            self._give_up("variables that held one tensor part, or the other way round")
        appended = []
        for items, length in zip(self._lists.values(), self._lengths, strict=True):
            appended.append((items, items[length:]))
            del items[length:]
        if not all(issubclass(type(item), Tensor) for _, new in appended for item in new):
            self._give_up("it appends more than tensors")
        return [(old, new) for old, new in pairs.values() if old is not new], appended
