"""The tables of an ``nn.Module``, which hold ties and ``None`` and can be written without running hooks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


class ModuleTree:
    """A module's descendants, walked again only when one has changed its children. Adapters make thousands."""

    def __init__(self, root: nn.Module) -> None:
        self._modules: list[nn.Module] = [root]
        self._children: list[Any] = []
        self._counts: list[int] = []

    def modules(self) -> list[nn.Module]:
        if self._count_children() != self._counts or not all(map(is_, self._members("_modules"), self._children)):
            self._modules = list(self._modules[0].modules())
            self._children, self._counts = self._members("_modules"), self._count_children()
        return self._modules

    def parameters(self) -> Iterator[nn.Parameter]:
        self.modules()
        found = self._members("_parameters")
        unique = dict(zip(map(id, found), found, strict=True))
        unique.pop(id(None), None)
        return iter(unique.values())

    def _count_children(self) -> list[int]:
        return list(map(len, map(attrgetter("_modules"), self._modules)))

    def _members(self, table: str) -> list[Any]:
        tables = filter(None, map(attrgetter(table), self._modules))
        return list(chain.from_iterable(map(methodcaller("values"), tables)))


def meta_copy(module: nn.Module) -> nn.Module:
    """A shallow copy of each module, with its tensors on the meta device. An initialiser runs on it at no cost."""

    def blank(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    shell = copy.copy(module)
    shell._parameters = {k: p if p is None else nn.Parameter(blank(p), False) for k, p in module._parameters.items()}
    shell._buffers = {k: b if b is None else blank(b) for k, b in module._buffers.items()}
    shell._modules = {k: m if m is None else meta_copy(m) for k, m in module._modules.items()}
    return shell


def transient_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


@contextmanager
def cached_parametrizations() -> Iterator[None]:
    """``parametrize.cached``, which empties its table in place of dropping it full."""
    parametrize._cache_enabled += 1
    try:
        yield
    finally:
        parametrize._cache_enabled -= 1
        if not parametrize._cache_enabled:
            parametrize._cache.clear()
