"""Which code runs during a trace, whose it is, and which names it uses."""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FrameType, MethodDescriptorType
from typing import Any, NamedTuple

from autopar.capture.blame import is_standard
from autopar.capture.python.native import is_opaque_call

_LAYERS = ("torch.nn.", "torch.distributions.", "torch.ao.")
_TRACER = (
    *("autopar.", "sympy.", "mpmath.", "dataclasses.", "threading.", "typing.", "torch._", "torch.nn.modules.module."),
    *("torch.autograd.", "torch.distributed.", "torch.fx.", "torch.jit.", "torch.utils._"),
)
_ASIDES = ("importlib.", "_frozen_importlib", "logging.", "warnings.", "inspect.", "linecache.", "traceback.")
"""Loading or reading code, and logging: no result depends on what these do, nor on the code that they call."""
_TOOL = 4
"""A number of ``sys.monitoring`` that Python reserves for nobody."""


class Author(Enum):
    MODEL = "model"
    """Any code that is not named below, installed or not. All that it can read is guarded."""
    PLATFORM = "platform"
    """The standard library, NumPy and torch. Their objects are guarded, and their globals trusted."""
    TRACER = "tracer"
    """What a trace itself runs on, and the asides. Neither their objects nor their globals are guarded."""


def author_of(namespace: Mapping[str, Any]) -> Author:
    """Who wrote the Python module with these globals."""
    return _author(str(namespace.get("__name__")), namespace.get("__file__") or "")


def author_of_class(cls: type) -> Author:
    name = str(cls.__module__)
    return _author(name, getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or "")


@lru_cache(maxsize=8192)
def _author(name: str, filename: str) -> Author:
    package = name.partition(".")[0]
    if f"{name}.".startswith(_TRACER + _ASIDES):
        return Author.TRACER
    if name.startswith(_LAYERS):
        return Author.MODEL
    is_platform = is_standard(filename) if filename else package in sys.stdlib_module_names
    return Author.PLATFORM if is_platform or package in ("torch", "numpy") else Author.MODEL


class Names(NamedTuple):
    """The names in a code object, in their order there."""

    read: list[str]
    """Attributes, and text that could name one. See ``all_of`` for code that takes all of an object's at once."""
    written: list[str]
    read_globals: list[str]
    written_globals: list[str]
    imported: list[str]
    compares_variables: bool
    """Whether it may ask if two variables hold one object."""


_USES = {
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "LOAD_CONST"), "read"),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), "written"),
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME"), "read_globals"),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "written_globals"),
    "IMPORT_NAME": "imported",
}
_ONE_VARIABLE = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF")


def all_of(class_name: str = "") -> str:
    """The name that stands for all attributes of this class's instances, or of any plain object."""
    return f"{class_name}.*"


@lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    found: dict[str, dict[str, None]] = {use: {} for use in _USES.values()} | {"read": {code.co_name: None}}
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")]
    for index, step in enumerate(steps):
        name = step.argval
        if step.opname in _USES and isinstance(name, str) and name.replace(".", "_").isidentifier():
            found[_USES[step.opname]][name] = None
            if name in ("__dict__", "vars", "asdict", "astuple"):
                is_own = steps[index - 1 if name == "__dict__" else index + 1].argval == "self"
                found["read"][all_of(code.co_qualname.rpartition(".")[0] if is_own else "")] = None
    asks = not {"is_", "is_not", "is_set_to"}.isdisjoint(found["read"] | found["read_globals"])
    uses = {use: list(names) for use, names in found.items()}
    return Names(**uses, compares_variables=asks or _compares_variables(steps))


def _compares_variables(steps: list[dis.Instruction]) -> bool:
    """Whether some ``is`` has no constant, global or ``type(x)`` on either side, with or without attributes."""
    steps = [step for step in steps if step.opname != "LOAD_ATTR"]

    def is_fixed(end: int) -> bool:
        is_type = steps[end].opname == "CALL" and steps[end - 2].argval == "type"
        return is_type or steps[end].opname in ("LOAD_CONST", "LOAD_GLOBAL")

    return any(
        not (is_fixed(at - 1) or (steps[at - 1].opname in _ONE_VARIABLE and is_fixed(at - 2)))
        for at, step in enumerate(steps)
        if step.opname == "IS_OP"
    )


class Monitor:
    """Reports this thread's code just before it first runs, and each opaque C function before the model calls it."""

    def __init__(self, start: Callable[[FrameType], None], call_opaque: Callable[[Any], None]) -> None:
        self._start, self._call_opaque, self._thread = start, call_opaque, threading.get_ident()
        self._seen: dict[int, CodeType] = {}
        self._trusted: set[int] = set()
        """The code whose C calls need no look."""
        self._is_profiling = False
        self._pauses = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if sys.version_info >= (3, 12):
                monitoring, events = sys.monitoring, sys.monitoring.events
                monitoring.use_tool_id(_TOOL, "autopar")
                stack.callback(monitoring.free_tool_id, _TOOL)
                for event, callback in ((events.PY_START, self._on_start), (events.CALL, self._on_call)):
                    monitoring.register_callback(_TOOL, event, callback)
                    stack.callback(monitoring.register_callback, _TOOL, event, None)
                stack.callback(monitoring.set_events, _TOOL, 0)
                monitoring.restart_events()
                monitoring.set_events(_TOOL, events.PY_START | events.CALL)
            else:
                # Only this hook sees C calls, so a profiler misses the trace. cProfile's is no function.
                profiler: Any = sys.getprofile()
                stack.callback(getattr(profiler, "enable", lambda: sys.setprofile(profiler)))
                stack.callback(setattr, self, "_is_profiling", False)
                self._is_profiling = True
                sys.setprofile(self._on_event)
            yield

    def pause(self) -> None:
        """Recording an operator takes a hundred calls, none of which is the model's."""
        self._pauses += 1
        if self._is_profiling:
            sys.setprofile(None)

    def resume(self) -> None:
        self._pauses -= 1
        if self._is_profiling and not self._pauses:
            sys.setprofile(self._on_event)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if id(frame.f_code) not in self._seen:
                self._enter(frame)
        elif event == "c_call" and id(frame.f_code) not in self._trusted:
            self._call(frame, function)

    def _on_start(self, code: CodeType, _: int) -> Any:
        if threading.get_ident() == self._thread and id(code) not in self._seen:
            self._enter(sys._getframe(1))
        return sys.monitoring.DISABLE if id(code) in self._seen else None  # type: ignore[attr-defined]

    def _on_call(self, code: CodeType, _: int, function: Any, first: Any) -> Any:
        if id(code) in self._trusted:
            return sys.monitoring.DISABLE  # type: ignore[attr-defined]
        if threading.get_ident() == self._thread and not self._pauses:
            if type(function) is MethodDescriptorType and isinstance(first, function.__objclass__):
                function = function.__get__(first, type(first))  # Without the type, CPython may crash.
            if isinstance(function, BuiltinFunctionType):
                self._call(sys._getframe(1), function)
        return None

    def _enter(self, frame: FrameType) -> None:
        code, author = frame.f_code, author_of(frame.f_globals)
        if author is not Author.MODEL or not (self._pauses or _is_aside(frame)):
            self._seen[id(code)] = code
            if author is Author.TRACER:
                self._trusted.add(id(code))
            self._start(frame)

    def _call(self, frame: FrameType, function: Any) -> None:
        if is_opaque_call(function) and _serves_model(frame) and not _is_aside(frame):
            self._call_opaque(function)


def _is_aside(frame: FrameType | None) -> bool:
    """Whether the traced call is importing or logging. The call may itself be made by a module that is loading."""
    while frame is not None and (name := frame.f_globals.get("__name__")) != "autopar.capture.tracer":
        if f"{name}.".startswith(_ASIDES):
            return True
        frame = frame.f_back
    return False


def _serves_model(frame: FrameType | None) -> bool:
    """Whether the model's code asked for what this frame does. torch acts for itself, unless it loads or saves."""
    while frame is not None and (author := author_of(frame.f_globals)) is not Author.MODEL:
        name = str(frame.f_globals.get("__name__"))
        if author is Author.TRACER or (name.partition(".")[0] == "torch" and name != "torch.serialization"):
            return False
        frame = frame.f_back
    return True
