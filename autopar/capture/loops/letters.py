"""The dimensions along which a loop's steps work independently, and its body for any size of those."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
from torch import fx
from torch.fx.node import map_aggregate, map_arg

from autopar.ir.graph import Joint, TensorMeta
from autopar.ir.interpret import ancestors
from autopar.ir.layout.sizes import Size, divide, product
from autopar.ir.layout.spec import Factor, ShardingSpec
from autopar.ops.kernels.loops import DEVICE, Body, Routine
from autopar.ops.rules import find_rule
from autopar.ops.rules.options import Operator
from autopar.ops.rules.rule import Call, Dims, Local, LocalCall


class _Letter(NamedTuple):
    """A factor of the body's tensors. Each place is given with the number of elements that stand outside it."""

    size: Size
    dims: dict[fx.Node, tuple[int, Size]]
    letters: dict[fx.Node, tuple[str, Size]]
    """In the equation of each call that it passes."""


class _BodyCall(NamedTuple):
    operator: Operator
    operands: list[fx.Node]
    results: list[fx.Node | None]

    def tensors(self) -> Iterator[tuple[fx.Node | None, Dims]]:
        equation = self.operator.equation
        return zip((*self.operands, *self.results), (*equation.operands, *equation.results), strict=True)


def make_body(joint: Joint, inputs: Sequence[fx.Node], steps: int, carried: int, scanned: int) -> Body | None:
    """``None`` if no rank could take a part of the loop, or if a size varies that is no letter's."""
    graph = _BodyGraph(joint, inputs, carried)
    if not graph.letters:
        return None
    tangents, gradients = list(joint.tangents), [i for i, node in enumerate(inputs) if node in joint.gradients]
    forward = graph.routine(inputs, joint.outputs)
    backward = graph.routine([*inputs, *joint.tangents.values()], [joint.gradients[inputs[i]] for i in gradients])
    metas = [[graph.meta(node) for node in nodes] for nodes in (inputs, joint.outputs)]
    sizes: list[Any] = [size for side in metas for meta in side for size in meta.shape]
    for routine in (forward, backward):
        map_aggregate([*routine[3:], *(call[1:] for call in routine.calls.values())], sizes.append)
    if any(isinstance(size, sympy.Basic) and size.free_symbols - graph.letters.keys() for size in sizes):
        return None
    return Body(steps, carried, scanned, metas[0], metas[1], tangents, gradients, forward, backward)


class _BodyGraph:
    def __init__(self, joint: Joint, inputs: Sequence[fx.Node], carried: int) -> None:
        self._joint, self._inputs = joint, inputs
        calls = [node for node in joint.graph.nodes if node.op != "placeholder" and node.target is not operator.getitem]
        self._ops = {node: _op(node) for node in calls}
        self._twins = [*zip(inputs[:carried], joint.outputs, strict=False), *joint.gradients.items()]
        self._twins += [(joint.outputs[index], tangent) for index, tangent in joint.tangents.items()]
        self.letters: dict[sympy.Symbol, _Letter] = {}
        for node in inputs:
            for dim, size in enumerate(node.meta["value"].shape):
                is_new = all(letter.dims.get(node) != (dim, 1) for letter in self.letters.values())
                if is_new and size not in (0, 1) and (found := self._follow(node, dim)) and self._is_legal(found):
                    self.letters[sympy.Symbol(f"u{len(self.letters)}", integer=True, positive=True)] = found

    def _follow(self, start: fx.Node, dim: int) -> _Letter | None:
        """Everywhere that a dimension goes; ``None`` if it meets a call that cannot split it."""
        found = _Letter(start.meta["value"].shape[dim], {}, {})
        waiting: list[tuple[fx.Node, tuple[int, Size]]] = [(start, (dim, 1))]
        while waiting:
            node, place = waiting.pop()
            if node in found.dims:
                if found.dims[node] != place:
                    return None
                continue
            found.dims[node] = place
            waiting += [(other, place) for pair in self._twins if node in pair for other in pair]
            maker: Any = node.args[0] if node.target is operator.getitem else node
            for call in filter(self._ops.__contains__, (maker, *node.users)):
                op = self._ops[call]
                for dims in (dims for tensor, dims in op.tensors() if tensor is node):
                    letter = _letter_at(op.operator, dims[place[0]], place[1], found.size)
                    if letter is None or found.letters.setdefault(call, letter) != letter:
                        return None
                    waiting += [(t, at) for t, own in op.tensors() if t and (at := _place_of(op.operator, own, letter))]
        return found

    def _is_legal(self, found: _Letter) -> bool:
        """Only the gradients of inputs without the letter may sum over it, and they must."""
        joint, partial = self._joint, set[fx.Node | None]()
        for node, op in self._ops.items():
            summands = [index for index, operand in enumerate(op.operands) if operand in partial]
            if summands and (node in found.letters or summands not in map(sorted, op.operator.rule.linear)):
                return False
            sums = [
                node in found.letters and op.operator.sums(found.letters[node][0], i) for i in range(len(op.results))
            ]
            if any(sums) and (op.operator.rule.added or not node.meta.get("backward")):
                return False
            partial.update(result for result, is_sum in zip(op.results, sums, strict=True) if is_sum or summands)
        ends = [node for node in (*self._inputs, *joint.outputs) if node in found.dims]
        return (
            all(node.meta["value"].shape[found.dims[node][0]] == found.size for node in ends)
            and all(joint.outputs[index] in found.dims for index in joint.tangents)
            and all((gradient in partial) != (node in found.dims) for node, gradient in joint.gradients.items())
        )

    def meta(self, node: fx.Node) -> TensorMeta:
        shape = list(node.meta["value"].shape)
        for symbol, letter in self.letters.items():
            if node in letter.dims:
                dim = letter.dims[node][0]
                shape[dim] = product((divide(shape[dim], letter.size), symbol))
        return TensorMeta(tuple(shape), node.meta["value"].dtype)

    def routine(self, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Routine:
        calls: dict[fx.Node, LocalCall] = {}
        flops = moved = made = kernels = 0
        for node in ancestors(outputs, inputs):
            if node.target is operator.getitem:
                calls[node] = operator.getitem, node.args, {}
                continue
            view = self._view(node)
            plain: Any = node.target, node.args, node.kwargs
            function, args, kwargs = view.rule.local(view) if view.rule.local else plain
            calls[node] = function, args, {**kwargs} if view.call.operands else {**kwargs, "device": DEVICE}
            if not self._ops[node].operator.is_view:
                flops += view.rule.flops
                made += _bytes(view.call.results)
                moved += _bytes((*view.call.operands, *view.call.results))
                kernels += 1
        return Routine(
            inputs, calls, outputs, flops, moved + 2 * _bytes(map(self.meta, outputs)), made, kernels + len(outputs)
        )

    def _view(self, node: fx.Node) -> Local:
        """The call as a rank sees it that has as many elements of each letter as its symbol says."""
        op = self._ops[node]
        call, equation = op.operator.call, op.operator.equation
        sizes, flops, split = dict(equation.sizes), op.operator.rule.flops, {}
        for symbol, letter in self.letters.items():
            if node in letter.letters:
                name = letter.letters[node][0]
                sizes[name], split[name] = product((divide(sizes[name], letter.size), symbol)), (Factor(None),)
                flops = sympy.cancel(flops * symbol / letter.size)

        def scaled(meta: Any, dims: Dims) -> Any:
            pairs = zip(meta.shape, dims, strict=True) if meta else ()
            shape = (product(map(sizes.get, dim)) if split.keys() & dim else size for size, dim in pairs)
            return meta and TensorMeta(tuple(shape), meta.dtype)

        operands = tuple(map(scaled, call.operands, equation.operands))
        call = replace(call, operands=operands, results=tuple(map(scaled, call.results, equation.results)))
        specs = [ShardingSpec.replicated(meta.ndim if meta else 0) for meta in (*call.operands, *call.results)]
        rule = replace(op.operator.rule, flops=flops)
        return Local(call, rule, sizes, split, specs, None, (), (), (), node.args, dict(node.kwargs))


def _op(node: fx.Node) -> _BodyCall:
    operands: list[fx.Node] = []
    map_arg((node.args, node.kwargs), operands.append)
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["value"])  # type: ignore[misc]
    value = node.meta["value"]
    items = {user.args[1]: user for user in node.users} if isinstance(value, tuple) else {0: node}
    metas = value if isinstance(value, tuple) else (value,)
    call = Call(node.target, args, kwargs, tuple(operand.meta["value"] for operand in operands), metas)
    return _BodyCall(Operator(call, find_rule(call)), operands, [items.get(index) for index in range(len(metas))])


def _letter_at(op: Operator, letters: Sequence[str], outer: Size, size: Size) -> tuple[str, Size] | None:
    """The letter of a dimension that holds a factor, if ranks can split it with no regard to where their piece lies."""
    rule = op.rule
    for letter in letters:
        if divide(op.equation.sizes[letter], product((outer, size))):
            is_free = letter not in (*rule.contiguous, *rule.only_paired) and not (op.merges(letter) or rule.expand)
            return (letter, outer) if is_free and letter in op.equation.splittable else None
        if (outer := divide(outer, op.equation.sizes[letter])) is None:
            break
    return None


def _place_of(op: Operator, dims: Dims, letter: tuple[str, Size]) -> tuple[int, Size] | None:
    for dim, letters in enumerate(dims):
        if letter[0] in letters:
            return dim, product((*map(op.equation.sizes.get, letters[: letters.index(letter[0])]), letter[1]))
    return None


def _bytes(metas: Any) -> Size:
    return sum(product((*meta.shape, meta.dtype.itemsize)) for meta in metas if meta)
