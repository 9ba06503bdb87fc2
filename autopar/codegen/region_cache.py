"""Find a region's code in Inductor's cache without tracing the region, which is most of the cost of a second start.

A file in that cache's folder, named after the region as we wrote it, holds Inductor's key for it.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import fx

from autopar.base.compat import inductor
from autopar.base.compat.operators import schema_of
from autopar.base.sources import source_digest
from autopar.codegen.emit import LITERALS

_VERSIONED = ("autopar", "torch", "builtins", "operator", "_operator")


class _Undescribable(Exception):
    """Something in the region could change without a change of its description."""


def compile_or_load(module: fx.GraphModule, function: Callable[..., Any], fakes: list[Any]) -> Any:
    """Code for ``function``, which runs ``module``, at the fixed sizes of ``fakes``."""
    path = _path(module, fakes)
    # A missing or damaged entry is made again, and a folder that cannot be written only costs time.
    with suppress(OSError, ValueError):
        if path and (key := path.read_text()).isalnum() and (code := inductor.load_boxed(key, fakes)):
            return code
    code, new_key = inductor.compile_boxed(function, fakes)
    with suppress(OSError):
        if path and new_key:
            path.parent.mkdir(exist_ok=True)
            path.write_text(new_key)
    return code


def _path(module: fx.GraphModule, fakes: list[Any]) -> Path | None:
    folder = inductor.cache_folder()
    try:
        nodes = [_describe((node.op, node.target, node.args, node.kwargs)) for node in module.graph.nodes]
        objects = [_describe(getattr(module, node.target)) for node in module.graph.find_nodes(op="get_attr")]
    except _Undescribable:
        return None
    text = repr((nodes, objects, source_digest(), inductor.settings_key(fakes)))
    return folder and folder / "autopar" / hashlib.sha256(text.encode()).hexdigest()


def _describe(item: Any) -> Any:
    if isinstance(item, (*LITERALS, fx.Node)) or schema_of(item) is not None:
        return repr(item)
    if isinstance(item, (list, tuple)):
        return [_describe(part) for part in item]
    if isinstance(item, dict):
        return [_describe(pair) for pair in item.items()]
    if isinstance(item, partial):
        return _describe((item.func, item.args, item.keywords))
    module = getattr(item, "__module__", None) or ""
    if not (inspect.isfunction(item) or inspect.isbuiltin(item)) or module.partition(".")[0] not in _VERSIONED:
        raise _Undescribable
    if inspect.isbuiltin(item):
        return module, item.__name__
    cells = [cell.cell_contents for cell in item.__closure__ or () if cell.cell_contents is not item]
    return module, item.__qualname__, item.__code__.co_firstlineno, _describe((cells, item.__defaults__))
