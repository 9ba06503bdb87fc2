"""A proof, from the rules, that the order of the batch's rows does not matter.

Rules let a rank hold any elements of a letter that is not ``contiguous``. So a call that may split the rows does the
same to each, and sums or merges what it takes from all. Reordering the inputs' rows then only reorders the results'.
"""

from __future__ import annotations

from autopar.ir.graph import Joint
from autopar.ir.layout.spec import ShardingSpec
from autopar.ops.rules.letters import aten
from autopar.ops.rules.options import Option
from autopar.passes.picks import is_arange
from autopar.space.loop import UNEVEN, row_options
from autopar.space.nodes import Op, Value
from autopar.space.signature import Signature
from autopar.space.structure import structure


def order_reader(joint: Joint) -> str | None:
    """What may depend on the rows' order, in words; ``None`` if nothing does, forward or backward."""
    known = structure(joint)
    nodes, signature = known.nodes, Signature(known, UNEVEN, local_batch=True)
    reordered = {end: signature.given[end].normalized(UNEVEN) for end in signature.places if isinstance(end, Value)}
    options: dict[tuple, list[Option]] = {}

    for op in nodes.all_ops:
        key, given = (op.operator, known.factors.splits(op)), list(map(reordered.get, op.operands))
        if key not in options:
            found = row_options(op, known.factors, signature.rows)
            options[key] = [each for piece, each in found.items() if piece.letter not in op.operator.rule.contiguous]
        if option := next((each for each in options[key] if list(map(_split, each.inputs)) == given), None):
            reordered.update((y, spec) for y in op.values() if (spec := _split(option.outputs[y.index])))
        elif _reads_own_row(op, given):
            reordered[op.result] = signature.rows_spec(op.result.meta.shape, (0, 1, 1), (0,), UNEVEN)
        elif any(given):
            return f"{op.node.target} in {op.module}" if op.module else str(op.node.target)
    # An unused input with a gradient stands for an output, whose gradient is in that output's order.
    gradients = [read for target, read in nodes.gradients.items() if target.reads or target in reordered]
    for read in (*nodes.outputs, *nodes.updates.values(), *gradients):
        if reordered.get(read.value) != (signature.results[read] if read in signature.places else None):
            return f"the result {read.value.node.name}"
    return None


def _reads_own_row(op: Op, given: list[ShardingSpec | None]) -> bool:
    """Whether it is ``x[arange(rows)[:, None, ...], ...]``, as in a mask that is built from its indices."""
    if op.node.target is not aten.index.Tensor or any(given[1:]) or not given[0]:
        return False
    (base, numbers, *others), indices = op.operands, op.template[0][1]
    rows, ndim = base.meta.shape[0], max(index.meta.ndim for index in op.operands[1:])
    if None in indices or given[0] != ShardingSpec.split(base.meta.ndim, 0, (0,)).normalized(UNEVEN):
        return False
    is_column = numbers.meta.shape == (rows, *[1] * (ndim - 1)) and is_arange(numbers.node)
    return is_column and all(x.meta.shape[:1] == (1,) or x.meta.ndim < ndim for x in others)


def _split(spec: ShardingSpec) -> ShardingSpec | None:
    return spec if spec.split_axes else None
