"""Rewrite a trace so that the calls which can do without padding run on packed tokens."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from autopar.ir.cleanup import remove_dead, restore_contract
from autopar.ir.graph import Joint, Source, TensorMeta
from autopar.ir.interpret import map_instances
from autopar.ir.layout.sizes import Shape, Size, divide, evaluate, product
from autopar.ir.packing import ROW_GROUPS, Packing
from autopar.ir.trace import Trace
from autopar.ops.kernels.attention import TENSORS, attention_backward
from autopar.ops.kernels.attention.backends import AS_WRITTEN, is_as_written
from autopar.ops.kernels.packing import pack, unpack
from autopar.ops.kernels.scans import SCANS
from autopar.ops.rules.letters import aten, parameters
from autopar.passes.attention import settings_of
from autopar.passes.editor import InsertionPoint, value
from autopar.space.nodes import Op, Value
from autopar.space.padding.facts import PackableCall, Tokens
from autopar.space.padding.marks import Marks
from autopar.space.padding.regions import SHAPES, PaddedAxis
from autopar.space.padding.tokens import TokenFlow

_SLOT_INPUTS = ("shift", "position", "groups")


def pack_tokens(trace: Trace, widths: Sequence[int] = ()) -> Trace:
    """The trace itself, unless some attention does without padding. ``widths`` are planned for, or else full rows."""
    if not Marks(trace.joint, trace.inputs).found:
        return trace
    packed = _copy(trace)
    flow = TokenFlow(packed.joint, Marks(packed.joint, packed.inputs))
    if not flow.is_of_use:
        return trace
    kept = {length: flow.kept(length) for length in flow.lengths}
    packer, joint = _Packer(flow), packed.joint
    packer.rewrite()
    remove_dead(joint)
    restore_contract(joint)
    for number, (length, slots) in enumerate(packer.slots.items()):
        width = value(slots[0]).shape[1]
        draws = (n.meta["random"] for op in flow.packed if "random" in (n := op.node).meta)
        names = tuple(node.name for node in slots)
        joint.packings.append(Packing(length, width, kept[length], names, frozenset(draws)))
        joint.hints[width] = widths[number] if number < len(widths) else evaluate(length, joint.hints)
    state = {node: get for node, get in packed.state.items() if node in joint.sources}
    return dataclasses.replace(packed, state=state, padded=trace)


def _copy(trace: Trace) -> Trace:
    graph = fx.Graph()
    twins: dict[fx.Node, fx.Node] = {}
    for node in trace.joint.graph.nodes:
        twins[node] = graph.node_copy(node, twins.__getitem__)
        twins[node].name = node.name
        if "origin" in node.meta:
            twins[node].meta["origin"] = twins[node.meta["origin"]]

    def moved(item: Any) -> Any:
        if isinstance(item, dict):
            return {moved(key): moved(entry) for key, entry in item.items()}
        if isinstance(item, list | set | frozenset) or type(item) is tuple:
            return type(item)(map(moved, item))
        return twins.get(item, item) if isinstance(item, fx.Node) else item

    tables = {each.name: moved(getattr(trace.joint, each.name)) for each in dataclasses.fields(Joint)}
    others = {each.name: moved(getattr(trace, each.name)) for each in dataclasses.fields(Trace)}
    tables.update(graph=graph, analyses={})
    others.update(joint=Joint(**tables))
    return Trace(**others)


class _Packer:
    """Changes packed calls in place. A value's other form is made once, right after the value."""

    def __init__(self, flow: TokenFlow) -> None:
        self._flow, self._joint = flow, flow.nodes.joint
        self.slots: dict[Size, list[fx.Node]] = {}
        self._made: dict[Any, fx.Node] = {}
        self._first_call = flow.nodes.all_ops[0].node
        self._places = {each: self._after(node) for node, each in flow.nodes.values.items()}

    def rewrite(self) -> None:
        flow, joint = self._flow, self._joint
        for op in flow.nodes.all_ops:
            if op in flow.packed:
                self._pack_call(op, flow.packed[op])
            elif any(map(self._is_packed, op.operands)):
                _set_operands(op.node, [self._padded(each, op) for each in op.operands])
        joint.outputs[:] = [self._padded(flow.nodes.values[node]) for node in joint.outputs]
        for table in (joint.gradients, joint.updates):
            table.update({key: self._padded(flow.nodes.values[node]) for key, node in table.items()})

    def _after(self, node: fx.Node) -> InsertionPoint:
        if node.op == "placeholder" and not node.meta.get("backward"):
            return InsertionPoint(self._first_call)
        anchor = node.next
        while anchor.op == "placeholder" and anchor.meta.get("backward") == node.meta.get("backward"):
            anchor = anchor.next
        return InsertionPoint(anchor, like=None if node.op == "placeholder" else node)

    def _is_packed(self, each: Value) -> bool:
        return each.op in self._flow.packed and self._flow.may_be_packed(each)

    def _slots(self, length: Size) -> list[fx.Node]:
        if length not in self.slots:
            joint, number = self._joint, len(self.slots)
            width = sympy.Symbol(f"w{number}", integer=True, positive=True)
            with joint.graph.inserting_before():
                self.slots[length] = [joint.graph.placeholder(f"slots{number}_{name}") for name in _SLOT_INPUTS]
            for node in self.slots[length]:
                node.meta["value"] = TensorMeta((self._flow.rows, width), torch.int64)
                joint.sources[node], joint.rows[node] = Source("slots", node.name), 0
        return self.slots[length]

    def _narrowed(self, meta: TensorMeta, axis: Any) -> TensorMeta:
        shape, width = list(meta.shape), value(self._slots(axis.size)[0]).shape[1]
        shape[axis.dim] = product((divide(shape[axis.dim], axis.size), width))
        return TensorMeta(tuple(shape), meta.dtype)

    def _pack_call(self, op: Op, call: PackableCall) -> None:
        node = op.node
        if call.is_at_start:
            return self._pack_first_position(op, call)
        taken = zip(op.operands, call.operands, strict=False)
        operands = [self._packed(x, tokens, op) if tokens else self._padded(x) for x, tokens in taken]
        _set_operands(node, [*operands, *map(self._padded, op.operands[len(operands) :])])
        if node.target in TENSORS:
            self._join_rows(op)
        elif node.target in SCANS:
            self._join_scan(op)
        results = zip(op.operator.call.results, call.results, strict=True)
        metas = tuple(self._narrowed(meta, tokens.positions) if meta and tokens else meta for meta, tokens in results)
        node.meta["value"] = metas[0] if isinstance(value(node), TensorMeta) else metas
        if node.meta["value"] is metas:
            for item in node.users:
                item.meta["value"] = metas[item.args[1]]  # type: ignore[index]
        _set_shape(node)

    def _pack_first_position(self, op: Op, call: PackableCall) -> None:
        node, place, (tokens,) = op.node, InsertionPoint(op.node), call.operands
        length = (op.operands[0] if tokens else op.result).meta.shape[1]
        if tokens is None:
            first = place.view(self._padded(op.operands[0]), (self._flow.rows, 1, *op.result.meta.shape[2:]))
            node.target, node.args, node.kwargs = pack, (first, *self._slots(length)[:2], 0), {}
            node.meta["value"] = self._narrowed(op.result.meta, PaddedAxis(1, 1, length))
        elif self._is_packed(whole := op.operands[0]):
            meta = TensorMeta((self._flow.rows, 1, *whole.meta.shape[2:]), whole.meta.dtype)
            _set_operands(node, [place.call(unpack, meta, whole.node, *self._slots(length)[:2], 1, 0)])

    def _join_rows(self, op: Op) -> None:
        node, settings = op.node, settings_of(op.node)
        query, key = (each.meta.shape[2] for each in op.operands[TENSORS[node.target] > 3 :][:2])
        given: Any = op.operands[TENSORS[node.target] :] or [None, None]
        groups = self._groups(given[0], query, ROW_GROUPS - 2), self._groups(given[1], key, ROW_GROUPS - 1)
        joined = settings._replace(query_groups=groups[0], key_groups=groups[1], hidden=None, joins_rows=True)
        joined = joined._replace(kernels=joined.kernels & ~AS_WRITTEN) if is_as_written(joined.kernels) else joined
        node.args = (*node.args[: TENSORS[node.target]], *joined)

    def _join_scan(self, op: Op) -> None:
        """Each row is a document."""
        node, length, place = op.node, op.operands[0].meta.shape[1], InsertionPoint(op.node)
        _, position, first = self._slots(length)
        named = dict(zip(parameters(node.target), node.args, strict=False)) | {"joins_rows": True}
        if "decay" in named:
            starts = place.call(aten.eq.Scalar, TensorMeta(value(position).shape, torch.bool), position, 0)
            starts = place.view(starts, (*value(position).shape, 1))
            decay = named["decay"]
            named["decay"] = place.call(aten.masked_fill.Scalar, value(decay), decay, starts, -torch.inf)
        else:
            named["documents"] = first
        node.args = tuple(named.values())

    def _groups(self, given: Value | None, length: Size, hidden: int) -> fx.Node:
        """Each row's own. Its hidden tokens and the fillers come last, so that kernels see where to stop."""
        if (key := (given, length, hidden)) not in self._made:
            place, (shift, position, first) = (
                self._places[given] if given else InsertionPoint(self._first_call),
                self._slots(length),
            )
            meta = value(first)
            own = place.call(pack, meta, self._padded(given), shift, position, -1) if given else position
            is_hidden = place.call(aten.lt.Scalar, TensorMeta(meta.shape, torch.bool), own, 0)
            own = own if given else place.call(aten.mul.Tensor, meta, own, 0)
            own = place.call(aten.masked_fill.Scalar, meta, own, is_hidden, hidden)
            self._made[key] = place.call(aten.add.Tensor, meta, first, own)
        return self._made[key]

    def _packed(self, each: Value, tokens: Tokens, reader: Op) -> fx.Node:
        if self._is_packed(each):
            return each.node
        flow, shape = self._flow, each.meta.shape
        if not tokens.positions or (not tokens.rows and flow.rows != 1):
            tokens, shape = flow.tokens[reader.result], (1,) * (reader.result.meta.ndim - len(shape)) + shape
        if (key := (each, tokens, shape)) not in self._made:
            place, op = self._places[each], each.op
            call = flow.packable.get(op) if op and op.operator.keeps_elements and flow.may_be_packed(each) else None
            if op and call and call.operands[0]:  # All views of a tensor share one packed copy.
                base, meta = (
                    self._packed(op.operands[0], call.operands[0], op),
                    self._narrowed(each.meta, tokens.positions),
                )
                self._made[key] = place.call(op.node.target, meta, base, *op.node.args[1:], **op.node.kwargs)
                _set_shape(self._made[key])
            else:
                dead = flow.dead(each)
                fill = _number(dead.low, each.meta.dtype) if dead.is_constant and each in flow.tokens else None
                self._made[key] = self._moved(place, place.view(each.node, shape), tokens, pack, fill)
        return self._made[key]

    def _padded(self, each: Value, reader: Op | None = None) -> fx.Node:
        """Attention's backward unpacks for itself, so that what is saved stays packed."""
        if not self._is_packed(each):
            return each.node
        own = reader if reader and reader.node.target is attention_backward else None
        if (key := (each, own)) not in self._made:
            place = InsertionPoint(own.node) if own else self._places[each]
            fill = _number(self._flow.dead(each).sample, each.meta.dtype)
            self._made[key] = self._moved(place, each.node, self._flow.tokens[each], unpack, fill)
        return self._made[key]

    def _moved(self, place: InsertionPoint, node: fx.Node, tokens: Tokens, target: Any, fill: Any) -> fx.Node:
        """Pack or unpack a tensor that has its rows and positions anywhere."""
        assert tokens.positions is not None
        length, shape, dtype = tokens.positions.size, value(node).shape, value(node).dtype
        shift, position, _ = self._slots(length)
        rows, width = value(shift).shape
        old, new = (length, width) if target is pack else (width, length)
        parts = _factored(shape, tokens, old, rows)
        order = sorted(range(len(parts)), key=lambda index: parts[index][1])
        node = _permuted(place, place.view(node, tuple(size for _, _, size in parts)), order)
        meta = TensorMeta((rows, new, *value(node).shape[2:]), dtype)
        node = place.call(target, meta, node, shift, position, *([] if target is pack else [length]), fill)
        node = _permuted(place, node, [order.index(index) for index in range(len(order))])
        sizes = list(zip(parts, value(node).shape, strict=True))
        return place.view(node, tuple(product(n for part, n in sizes if part[0] == dim) for dim in range(len(shape))))


def _factored(shape: Shape, tokens: Tokens, length: Size, rows: Size) -> list[tuple[int, int, Size]]:
    """Each factor's dimension, whether it is the rows (0), the positions (1) or neither (2), and its size."""
    parts: list[tuple[int, int, Size]] = [] if tokens.rows else [(0, 0, 1)]
    for dim, size in enumerate(shape):
        axes = [(kind, axis) for kind, axis in enumerate(tokens) if axis and axis.dim == dim]
        if len(axes) == 2 and divide(axes[1][1].outer, product((axes[0][1].outer, rows))) is None:
            axes.reverse()
        reached = passed = 1
        for kind, axis in axes:
            gap, own = divide(axis.outer, passed), 1 if size == 1 else (rows, length)[kind]
            parts += [(dim, 2, gap)] * (gap != 1) + [(dim, kind, own)]
            reached, passed = product((reached, gap, own)), product((axis.outer, axis.size))
        parts += [(dim, 2, divide(size, reached))] * (size != reached)
    return parts


def _permuted(place: InsertionPoint, node: fx.Node, order: list[int]) -> fx.Node:
    if order == sorted(order):
        return node
    meta = TensorMeta(tuple(value(node).shape[dim] for dim in order), value(node).dtype)
    return place.call(aten.permute.default, meta, node, order)


def _number(number: Any, dtype: torch.dtype) -> Any:
    return float(number) if dtype.is_floating_point else bool(number) if dtype == torch.bool else int(number)


def _set_operands(node: fx.Node, operands: Sequence[fx.Node]) -> None:
    given = iter(operands)
    node.args, node.kwargs = map_instances((node.args, node.kwargs), fx.Node, lambda _: next(given))


def _set_shape(node: fx.Node) -> None:
    """Where an argument is the result's shape."""
    for name in parameters(node.target).keys() & SHAPES:
        if isinstance(node.args[index := parameters(node.target)[name][0]], list):
            node.update_arg(index, list(value(node).shape))
