"""The joint graph as operators and values, with reshapes and permutations folded into the reads of their bases.

Folding makes the readers of one tensor share its conversions, whichever view of it they read, and means that only
tensors with memory of their own are saved for backward.
"""

from __future__ import annotations

import operator as python
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from autopar.base.errors import PlanError
from autopar.ir.graph import Joint, Source, TensorMeta
from autopar.ir.interpret import map_instances
from autopar.ops.rules import find_rule
from autopar.ops.rules.options import Operator
from autopar.ops.rules.rule import Call

MAX_NODES = 1_000_000


@dataclass(frozen=True)
class Slot:
    """Stands for an operand in the arguments of a call."""

    index: int


@dataclass(eq=False, slots=True)
class Value:
    node: fx.Node
    meta: TensorMeta
    op: Op | None = None
    index: int = 0
    source: Source | None = None
    weights: tuple[Value, ...] = ()
    """The parameters that it is, or is cheaply computed from, if it depends on nothing else."""
    reads: list[Read] = field(default_factory=list)

    def __repr__(self) -> str:
        """Printing the fields would follow every path through the graph."""
        return f"Value({self.node.name})"

    @property
    def name(self) -> str:
        """A placeholder's name, as the user knows it."""
        assert self.source is not None
        return self.source.name

    @property
    def is_parameter(self) -> bool:
        return self.source is not None and self.source.kind == "parameter"

    @property
    def stored(self) -> TensorMeta:
        """Of a parameter's master."""
        assert self.source is not None
        return TensorMeta(self.meta.shape, self.source.stored_dtype or self.meta.dtype)

    @property
    def is_memo(self) -> bool:
        return self.op is not None and self.op.operator.rule.memo == self.index

    @property
    def backward(self) -> bool:
        return bool(self.node.meta.get("backward")) if self.op is None else self.op.backward


@dataclass(eq=False, slots=True)
class Read:
    """A use of ``base`` through a chain of views. Without a reader, it is a result of the graph."""

    base: Value
    views: tuple[Op, ...]
    reader: Op | None
    position: int
    backward: bool

    @property
    def value(self) -> Value:
        return self.views[-1].result if self.views else self.base


@dataclass(eq=False, slots=True)
class Op:
    node: fx.Node
    operator: Operator
    template: tuple[tuple[Any, ...], dict[str, Any]]
    """The arguments, with a ``Slot`` for each operand."""
    operands: list[Value]
    results: list[Value | None]
    backward: bool
    index: int
    reads: list[Read] = field(default_factory=list)
    block: int = 0
    is_fused: bool = False
    """It runs within its readers' kernels."""

    def __repr__(self) -> str:
        return f"Op({self.node.name})"

    @property
    def result(self) -> Value:
        return next(self.values())

    @property
    def is_heavy(self) -> bool:
        return self.operator.rule.flops != 0

    @property
    def is_random(self) -> bool:
        return "random" in self.node.meta

    @property
    def module(self) -> str:
        modules = self.node.meta.get("modules")
        return modules[-1].name if modules else ""

    def values(self) -> Iterator[Value]:
        return (value for value in self.results if value is not None)


class Nodes:
    def __init__(self, joint: Joint) -> None:
        if len(joint.graph.nodes) > MAX_NODES:
            raise PlanError(
                f"The traced graph has {len(joint.graph.nodes):,} nodes; the limit is {MAX_NODES:,}. "
                "A long Python loop in forward is unrolled: compile the loop's body instead."
            )
        self.joint = joint
        self.values: dict[fx.Node, Value] = {}
        self.all_ops: list[Op] = []
        self._operators: dict[Any, tuple[Operator, Any]] = {}
        self._add_nodes()
        self._kept_views = {self.values[node].op for node in joint.gradients.values()}
        self.ops = [op for op in self.all_ops if not self._is_folded(op)]
        """Those that are not folded into reads, forward first."""
        for op in self.ops:
            op.reads = [self._read(value, op, i, op.backward) for i, value in enumerate(op.operands)]
        self.parameters = [self.values[n] for n, source in joint.sources.items() if source.kind == "parameter"]
        self.outputs = [self._result(node, False) for node in joint.outputs]
        self.updates = {self.values[target]: self._result(node, False) for target, node in joint.updates.items()}
        self.gradients = {self.values[target]: self._result(node, True) for target, node in joint.gradients.items()}

    def _add_nodes(self) -> None:
        ops: dict[fx.Node, Op] = {}
        for node in self.joint.graph.nodes:
            if node.op == "placeholder":
                value = self.values[node] = Value(node, node.meta["value"], source=self.joint.sources[node])
                value.weights = (value,) if value.is_parameter else ()
            elif node.target is python.getitem:
                self._add_result(node, ops[node.args[0]], node.args[1])
            elif node.op == "call_function":
                op = ops[node] = self._add_op(node)
                if isinstance(node.meta["value"], TensorMeta):
                    self._add_result(node, op, 0)

    def _add_op(self, node: fx.Node) -> Op:
        operands: list[Value] = []
        meta = node.meta["value"]
        results = (meta,) if isinstance(meta, TensorMeta) else tuple(meta)
        arguments = (node.args, tuple(node.kwargs.values()))
        key = (node.target, self._freeze(arguments, operands), tuple(node.kwargs), results, node.meta.get("count"))
        if key not in self._operators:
            slots = iter(range(len(operands)))
            metas = tuple(value.meta for value in operands)
            args, kwargs = map_instances((node.args, node.kwargs), fx.Node, lambda each: each.meta["value"])
            call = Call(node.target, args, kwargs, metas, results, key[-1])
            template = map_instances((node.args, node.kwargs), fx.Node, lambda _: Slot(next(slots)))
            self._operators[key] = (Operator(call, find_rule(call)), template)
        backward = bool(node.meta.get("backward"))
        op = Op(node, *self._operators[key], operands, [None] * len(results), backward, len(self.all_ops))
        is_pointwise = op.operator.is_aten_pointwise or node.target is torch.ops.aten._to_copy.default
        op.is_fused = self.joint.is_fused and is_pointwise and not op.is_random
        self.all_ops.append(op)
        return op

    def _add_result(self, node: fx.Node, op: Op, index: int) -> None:
        meta = op.operator.call.results[index]
        assert meta is not None
        value = self.values[node] = op.results[index] = op.results[index] or Value(node, meta, op, index)
        if not op.is_heavy and not op.is_random and all(operand.weights for operand in op.operands):
            value.weights = tuple(dict.fromkeys(w for operand in op.operands for w in operand.weights))

    def _freeze(self, argument: Any, operands: list[Value]) -> Any:
        if isinstance(argument, fx.Node):
            operands.append(self.values[argument])
            return operands[-1].meta
        if isinstance(argument, (list, tuple)):
            return tuple(self._freeze(item, operands) for item in argument)
        return repr(argument) if isinstance(argument, (float, bool, complex)) else argument

    def _is_folded(self, op: Op) -> bool:
        is_view = op.operator.rule.view == "same" and len(op.operands) == len(op.results) == 1
        return is_view and op not in self._kept_views

    def _result(self, node: fx.Node, backward: bool) -> Read:
        return self._read(self.values[node], None, 0, backward)

    def _read(self, value: Value, reader: Op | None, position: int, backward: bool) -> Read:
        views: list[Op] = []
        while value.op is not None and self._is_folded(value.op):
            views.append(value.op)
            value = value.op.operands[0]
        read = Read(value, tuple(reversed(views)), reader, position, backward)
        value.reads.append(read)
        return read
