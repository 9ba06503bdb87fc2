"""Appending nodes to the joint graph, each with the module calls and the phase that it belongs to."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import torch
from torch import fx

from autopar.base.compat.tracing import end_of, next_sequence_number, running_sequence_number
from autopar.ir.builder import GraphBuilder
from autopar.ir.cleanup import base_name
from autopar.ir.graph import Joint, ModuleCall, Source, TensorMeta


class Writer(GraphBuilder):
    def __init__(self) -> None:
        self.joint = Joint(fx.Graph(), {}, [], [])
        self.modules: tuple[ModuleCall, ...] = ()
        self.backward = False
        self._first_call: fx.Node | None = None
        self._counts: Counter[str] = Counter()
        self._sequence = 0
        self._by_sequence: dict[int, fx.Node] = {}
        self._origin: fx.Node | None = None
        self._recomputing_for: int | None = None

    def placeholder(self, source: Source, value: TensorMeta) -> fx.Node:
        graph = self.joint.graph
        name = f"{source.kind}_{re.sub('[^0-9a-zA-Z]+', '_', source.name)}"
        # Tangents open the backward part; everything else goes before the first call.
        with graph.inserting_before(end_of(graph) if source.kind == "tangent" else self._first_call or end_of(graph)):
            node = graph.placeholder(name)
        node.target = node.name
        node.meta["value"] = value
        if source.kind == "tangent":
            node.meta["backward"] = True
        self.joint.sources[node] = source
        return node

    def call(self, target: Any, result: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        name = base_name(target)
        self._counts[name] += 1
        node = self.joint.graph.create_node("call_function", target, args, kwargs, f"{name}_{self._counts[name]}")
        self._first_call = self._first_call or node
        node.meta.update(value=result, modules=self.modules)
        if self.backward:
            self._mark_backward(node)
        # Autograd numbers its node just before the operator runs.
        self._sequence = next_sequence_number()
        self._by_sequence.setdefault(self._sequence - 1, node)
        return node

    def _mark_backward(self, node: fx.Node) -> None:
        number = running_sequence_number()
        self._origin = self._by_sequence.get(number, self._origin)
        origin = self._origin or self._first_call
        assert origin is not None
        node.meta.update(backward=True, origin=origin, modules=origin.meta["modules"])
        if origin.meta.get("backward"):
            node.meta["nested"] = True
        # Backward makes no autograd nodes and calls no modules, except to recompute.
        if self.modules or torch.is_grad_enabled() or next_sequence_number() != self._sequence:
            self._recomputing_for = number
        if self._recomputing_for == number:
            node.meta["recomputed"] = True
