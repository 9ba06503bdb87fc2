"""A proof, from the graph, that nothing reads what pads the ends of the inputs' rows.

It holds for any lengths that the trace covers, each row with its own: the outputs' real parts, the buffers and the
gradients are then those of the rows without their padding, and nothing in the padding stops being finite. Backward is
checked too, since a hook or an ``autograd.Function`` may read there what forward does not.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from autopar.ir.graph import Joint
from autopar.ir.interpret import ancestors
from autopar.ir.layout.sizes import Size
from autopar.ir.padding import PaddingProof
from autopar.ops.kernels.attention import attention
from autopar.ops.rules.letters import aten
from autopar.passes.attention import settings_of
from autopar.passes.editor import is_backward
from autopar.passes.patterns import match
from autopar.space.factors import Factors
from autopar.space.nodes import Nodes, Op, Value
from autopar.space.padding.magnitudes import hiding_flags, keeps_places, other_masks
from autopar.space.padding.marks import SOFTMAXES, scores_of
from autopar.space.padding.mixing import CONVOLUTIONS, MIXING, Results, looks_back
from autopar.space.padding.ranges import (
    ANY,
    FLAG,
    NONNEGATIVE,
    ONE,
    POSITIVE,
    ZERO,
    Range,
    exactly,
    join,
    name_of,
)
from autopar.space.padding.regions import Lengths, Padded, PaddedAxis, Unproven, by_letters, subsets, table
from autopar.space.rows import keeps_rows_apart


@dataclass
class Regions:
    """What is known of each value of a graph, or else the first call on its way that may read the padding."""

    lengths: Lengths
    known: dict[Value, Padded | Op] = field(default_factory=dict)
    _results: dict[Any, Results | None] = field(default_factory=dict)
    """Equal layers are followed once."""

    def of(self, value: Value) -> Padded | Op:
        return self.known.get(value) or Padded(regions=(FLAG if value.meta.dtype == torch.bool else ANY,))

    def fill(self, value: Value, real: Range, tail: Range) -> None:
        axes = self.lengths.uniform(Padded(), value.meta.shape).axes
        self.known[value] = table(axes, lambda tails: tail if tails else real, True)

    def follow(self, op: Op) -> None:
        operands: list[Any] = list(map(self.of, op.operands))
        if op.node.target is aten.where.self and operands[0] == Padded(regions=(ZERO,)):
            operands[1] = Padded() if isinstance(operands[1], Op) else operands[1]
        if op.node.target is aten.div.Tensor and _is_guarded(op.node) and isinstance(operands[-1], Padded):
            operands[-1] = table(operands[-1].axes, lambda _: POSITIVE, True)
        culprit = next((x for x in operands if isinstance(x, Op)), None)
        if op.node.target in CONVOLUTIONS and self.lengths.varies(op.operands[0].meta.shape[2:]) and not looks_back(op):
            culprit = culprit or op
        key = (op.operator, *operands)
        if culprit is None and key not in self._results:
            try:
                mixed = (
                    MIXING[op.node.target](op.operator, operands, self.lengths) if op.node.target in MIXING else None
                )
                self._results[key] = mixed or by_letters(op.operator, operands, self.lengths)
            except Unproven:
                self._results[key] = None
        results = None if culprit else self._results[key]
        if results and (square := results[0]) and match((aten.mul.Tensor, "x", "x"), op.node):
            results = [square._replace(regions=tuple(NONNEGATIVE if each == ANY else each for each in square.regions))]
        self.known.update((value, (results and results[value.index]) or culprit or op) for value in op.values())


def _is_guarded(quotient: fx.Node) -> bool:
    """Whether it is replaced wherever the divisor is zero, as in the gradient of a norm."""
    pattern = (aten.masked_fill.Scalar, (aten.div.Tensor, "_", "divisor"), (aten.eq.Scalar, "divisor", 0), "_")
    return bool(quotient.users) and all(match(pattern, user) for user in quotient.users)


def prove(joint: Joint, fills: Mapping[fx.Node, float], symbols: Collection[sympy.Symbol]) -> PaddingProof:
    """``symbols`` are the padded lengths, and ``fills`` says what pads each input that has one."""
    nodes = Nodes(joint)
    factors = Factors(nodes)
    regions = Regions(Lengths({symbol: symbol for symbol in symbols}))
    for node, fill in fills.items():
        value = nodes.values[node]
        regions.fill(
            value, *((FLAG, exactly(bool(fill) + 0)) if value.meta.dtype == torch.bool else (ANY, exactly(fill)))
        )
    for op in (op for op in nodes.all_ops if not op.backward):
        regions.follow(op)
    for index, node in joint.tangents.items():
        output = regions.of(nodes.values[joint.outputs[index]])
        if isinstance(output, Padded):
            output = table(output.axes, lambda tails: ZERO if tails else ANY, False)
        regions.known[nodes.values[node]] = output
    for op in (op for op in nodes.all_ops if op.backward):
        regions.follow(op)
    results = [nodes.values[node] for node in (*joint.outputs, *joint.updates.values(), *joint.gradients.values())]
    readers = [found for value in results if isinstance(found := regions.of(value), Op)]
    if reader := next(iter(readers), None) or next(_across_rows(nodes, factors, regions), None):
        return _refusal(reader)
    kept = [joint.outputs[index] for index in joint.whole_outputs] + list(joint.updates.values())
    if any(regions.lengths.varies(node.meta["value"].shape) for node in kept):
        return PaddingProof("it writes as many elements as the padded rows have to an input or a buffer")
    rows = next(node.meta["value"].shape[dim] for node, dim in joint.rows.items())
    for name, value in zip(joint.output_names, results, strict=False):
        if not _can_be_cut(value, getattr(regions.of(value), "axes", ()), factors, rows):
            return PaddingProof(f"the padding cannot be cut out of its output {name!r}")
    return _with_first_keys(nodes, regions, fills, symbols)


def _refusal(op: Op) -> PaddingProof:
    where = f" in {op.module}" if op.module else ""
    return PaddingProof(f"{'backward of ' * op.backward}{name_of(op.operator.call)}{where} may read the padding")


def _across_rows(nodes: Nodes, factors: Factors, regions: Regions) -> Iterator[Op]:
    """Calls that mix rows position by position, where one row is real and another is padded."""
    for op in nodes.ops:
        padded = [x for x in op.values() if isinstance(y := regions.of(x), Padded) and y.is_filled]
        if op.backward or op.node.target in MIXING or not any(x.meta.dtype.is_floating_point for x in padded):
            continue
        given = [x for x in op.operands if isinstance(y := regions.of(x), Padded) and y.is_filled]
        if any(map(factors.has_rows, given)) and not keeps_rows_apart(factors, op, padded):
            yield op


def _can_be_cut(value: Value, axes: Sequence[PaddedAxis], factors: Factors, rows: Size) -> bool:
    """Whether each row's own part of an output is the start of what the row has in each dimension."""
    if not axes or (place := factors.rows_in(value, rows)) is None:
        return not axes
    dim, outer, inner = place
    return all((x.outer, outer) == (rows, 1) if x.dim == dim and inner != 1 else x.outer == 1 for x in axes)


def _with_first_keys(
    nodes: Nodes, regions: Regions, fills: Mapping[fx.Node, float], symbols: Collection[sympy.Symbol]
) -> PaddingProof:
    """A query that sees no key averages over all of them, or is not finite. So each must see the first.

    To show that, the masks are followed again, with the first position for the real part.
    """

    def hides(argument: Any) -> bool:
        if not isinstance(argument, fx.Node):
            return exactly(argument).hides
        return isinstance(found := regions.of(nodes.values[argument]), Padded) and join(found.regions).hides

    def masks(scores: fx.Node) -> list[tuple[fx.Node, bool]]:
        return [*hiding_flags(scores, hides), *((node, False) for node in other_masks(nodes.joint, scores, hides))]

    conditions: dict[tuple[fx.Node, bool | None], Op] = {}
    window = math.inf
    for op in nodes.ops:
        if op.node.target is attention and regions.lengths.varies(op.operands[1].meta.shape[2]):
            settings = settings_of(op.node)
            if scores := scores_of(op.node):
                conditions.update(dict.fromkeys(masks(scores), op))
            elif settings.hidden is not None and not _has_sink(nodes.joint, op.node):
                groups = filter(None, (settings.query_groups, settings.key_groups))
                conditions.update(dict.fromkeys(((node, None) for node in groups), op))
                window = min(window, math.inf if settings.low is None else 1 - settings.low)
                # Past a window's width, padded queries see no key, and their NaN would reach the gradients.
                has_nan = settings.low is not None and settings.hidden == -math.inf
                if has_nan or (settings.pattern.high or 0) < 0 or (settings.low or 0) > 0:
                    return _refusal(op)
        elif op.node.target in SOFTMAXES and regions.lengths.varies(op.result.meta.shape[op.template[0][1] :][:1]):
            conditions.update(dict.fromkeys(masks(op.operands[0].node), op))
    steps = set(ancestors(node for node, _ in conditions))
    flags = [node for node in fills if node in steps]
    first = Regions(Lengths(dict.fromkeys(symbols, 1)))
    for node in flags:
        first.fill(nodes.values[node], ONE, ANY)
    for op in (op for op in nodes.all_ops if op.node in steps):
        first.follow(op)
        if window < math.inf and op.operands and not keeps_places(op.node):
            return _refusal(op)
    for (node, wanted), op in conditions.items():
        found = first.of(nodes.values[node])
        if isinstance(found, Op):
            return _refusal(op)
        is_query_group = wanted is None and node is settings_of(op.node).query_groups
        others = [axis for axis in found.axes if is_query_group or axis.dim != node.meta["value"].ndim - 1]
        if join(map(found.where, subsets(others))) != (ONE if wanted else ZERO):
            return _refusal(op)
    return PaddingProof(None, tuple(flags), window)


def _has_sink(joint: Joint, call: fx.Node) -> bool:
    """Whether attention's result only counts as far as its keys outweigh a sink, which hidden ones never do."""
    out = (operator.getitem, "call", 0)
    share = (aten.unsqueeze.default, (aten.sigmoid.default, (aten.sub.Tensor, (operator.getitem, "call", 1), "_")), -1)
    items = [item for item in call.users if item.args[1] == 0]
    readers = [user for item in items for user in item.users if not is_backward(user)]
    is_kept = not {*joint.outputs, *joint.updates.values()}.isdisjoint(items)
    return not is_kept and all(match((aten.mul.Tensor, out, share), user) for user in readers)
