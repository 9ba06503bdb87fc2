"""Finding out that a forward deals with the other ranks itself, as one from a DDP script may.

Such a forward must run on each rank's own rows: on all ranks' rows, a sum over the ranks would count each row again.
"""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from autopar.base.compat.distributed import before_group_use

_PACKAGE = "torch.distributed"
_PASSING_ON = ("torch.overrides", "torch.autograd.function", "torch.utils._contextlib", "warnings", "typing_extensions")
_WRAPPERS = ("autopar.base.compat.patches", "autopar.runtime.fallback.collectives")
_OWN = ("torch", "autopar")
_QUESTIONS = ("get_rank", "get_world_size", "barrier")
_COLLECTIVES = ("all_", "reduce", "broadcast", "gather", "scatter", "send", "recv", "isend", "irecv")


def watching(found: Callable[[str], None], *, with_questions: bool) -> AbstractContextManager[None]:
    """Reports each function of ``torch.distributed`` that the model's code calls, before it communicates."""

    def look() -> None:
        name = ""
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
            if module.startswith(_PACKAGE):
                name = function if function.startswith((*_QUESTIONS, *_COLLECTIVES)) else name
            elif not (module.startswith((*_PASSING_ON, *_WRAPPERS)) or function == "__torch_function__"):
                break
        if name and module.partition(".")[0] not in _OWN and (with_questions or name not in _QUESTIONS):
            found(name)

    return before_group_use(look)


def mentioned(model: nn.Module, trusted: tuple[str, ...]) -> str | None:
    """A function of ``torch.distributed`` that forward's code may reach. Tracing tells that only as far as it gets."""
    pending = [(inspect.getattr_static(module, "forward"), module) for module in model.modules()]
    pending += [(type(module).forward, module) for module in model.modules()]
    seen = set()
    while pending:
        value, owner = pending.pop()
        value = inspect.unwrap(getattr(value, "__func__", value)) if callable(value) else value
        source = str(getattr(value, "__module__", "")) if isinstance(value, FunctionType | type) else "torch"
        if source.startswith(_PACKAGE) and value.__name__.startswith((*_QUESTIONS[:2], *_COLLECTIVES)):
            return value.__name__
        if (
            source.partition(".")[0] not in (*_OWN, *trusted, *sys.stdlib_module_names)
            and (value, type(owner)) not in seen
        ):
            seen.add((value, type(owner)))
            pending += [(other, owner) for other in _named_by(value, owner)]
    return None


def _named_by(value: Any, owner: nn.Module) -> Iterator[Any]:
    if isinstance(value, type):
        yield from (getattr(value, name, None) for name in ("forward", "backward"))
        return
    names = set(_names_in(value.__code__))
    holders = [*(cell for cell in inspect.getclosurevars(value).nonlocals.values()), *map(value.__globals__.get, names)]
    holders += [sys.modules.get(name) for name in names if name.startswith(_PACKAGE)]
    for holder in holders:
        yield holder
        if isinstance(holder, ModuleType):
            inner = (vars(holder).get(name) for name in sorted(names))
            holders += [each for each in inner if not any(each is known for known in holders)]
    yield from (inspect.getattr_static(owner, name, None) for name in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
