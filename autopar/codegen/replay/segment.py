"""``Replayable``: a segment's graph as replay sees it, and the ``WarmUp`` that comes before its recording."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir.interpret import map_instances
from autopar.ir.program import State, is_saved
from autopar.job.comm.communicator import Comm


class Replayable:
    """Its first nodes are ``comm`` and ``state``, and its last call stores its results in the state."""

    def __init__(self, module: fx.GraphModule, device: torch.device, parameters: frozenset[str]) -> None:
        self.module, self.device, self.parameters = module, device, parameters
        self.comm, self.state, *self.body, self.store, _ = module.graph.nodes
        self.reads: dict[fx.Node, str] = {node: node.args[1] for node in self.body if node in self.state.users}
        self.results: dict[str, fx.Node] = self.store.args[1]
        self.padded = {key for node, key in self.reads.items() if node.meta.get("is_padded")}
        """Entries whose sizes a recording does not depend on, since only calls on the host read them."""
        self.taken = [key for node, key in self.reads.items() if node.target == "pop"]
        """The entries that no later graph reads."""
        self.changing: set[str] = set()
        """Entries that looked as if they would stay where they are, and did not."""
        self.diverted: set[fx.Node] = set()
        """Transfers that have been seen to do more than travel, as in adding up over several calls."""

    @cached_property
    def last_uses(self) -> dict[fx.Node, list[fx.Node]]:
        """For each node, the values that are not needed after it."""
        ends: dict[fx.Node, list[fx.Node]] = {node: [] for node in (*self.body, self.store)}
        for node in self.body:
            ends[max(node.users, default=node)].append(node)
        return ends

    def run(self, comm: Comm, state: State) -> None:
        type(self.module).forward(self.module, comm, state)

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.op == "get_attr":
            return getattr(self.module, str(node.target))
        return callable_of(node)(*args, **kwargs)

    def form(self, state: State) -> list[Any]:
        """The sizes of what it reads, from which all other sizes follow."""
        return [form_of(key, state[key]) for key in self.reads.values() if not is_saved(key) and key not in self.padded]


def callable_of(node: fx.Node) -> Callable[..., Any]:
    name = node.target
    if not isinstance(name, str):
        return name
    return lambda owner, *args, **kwargs: operator.methodcaller(name, *args, **kwargs)(owner)


def is_size(key: str) -> bool:
    return key.startswith("#size")


def form_of(key: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return value if is_size(key) else None


class WarmUp:
    """An ordinary run of a segment, which notes what a recording cannot find out, since nothing runs in it."""

    def __init__(self, segment: Replayable, comm: Comm, state: State) -> None:
        self.segment, self._form = segment, segment.form(state)
        self.tensors: dict[fx.Node, Any] = {}
        """The form of each result that is a tensor on the device."""
        self.on_host: set[fx.Node] = set()
        """The calls that return anything else than such tensors and numbers."""
        self._storages: dict[str, weakref.ref[torch.UntypedStorage]] = {}
        values: dict[fx.Node, Any] = {segment.comm: comm, segment.state: state}
        for node in (*segment.body, segment.store):
            values[node] = segment.call(node, *map_instances((node.args, node.kwargs), fx.Node, values.__getitem__))
            self._note(node, values[node])
            for dead in segment.last_uses[node]:
                del values[dead]

    def _note(self, node: fx.Node, value: Any) -> None:
        if node.meta.get("is_padded"):
            self.on_host.add(node)
            return
        if not isinstance(value, Tensor):
            parts = value if isinstance(value, (list, tuple)) else [value]
            if not all(isinstance(part, (Tensor, int, float, type(None))) for part in parts):
                self.on_host.add(node)
            return
        if value.device != self.segment.device or value.layout != torch.strided:
            self.on_host.add(node)
            return
        self.tensors[node] = form_of("", value)
        if node in self.segment.reads:
            self._storages[self.segment.reads[node]] = weakref.ref(value.untyped_storage())

    def fits(self, state: State) -> bool:
        return self.segment.form(state) == self._form

    def has_stayed(self, key: str, value: Any) -> bool:
        """Whether an entry is in the same memory as in the warm-up, as parameters and buffers are."""
        known = self._storages.get(key)
        return known is not None and key not in self.segment.changing and known() is value.untyped_storage()
