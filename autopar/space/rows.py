"""What a graph does with the batch's rows: whether it keeps them apart, and which inputs share them."""

from __future__ import annotations

from torch import fx

from autopar.ir.graph import Joint
from autopar.ir.interpret import ancestors
from autopar.ops.rules.indexing import INDEXED
from autopar.ops.rules.letters import aten
from autopar.space.factors import Factors, Role
from autopar.space.nodes import Nodes, Op, Value


def keeps_rows_apart(factors: Factors, op: Op, results: list[Value]) -> bool:
    """Whether a call that reads rows computes these results from each row alone."""
    letters = {split.letter for split, role in factors.splits(op) if role is Role.ROWS}
    is_alone = len(letters) == 1 and letters.isdisjoint(op.operator.rule.only_paired)
    return is_alone and all(map(factors.has_rows, results))


def couples_rows(joint: Joint) -> bool:
    """True unless every floating result that is computed from rows can be computed from each row alone."""
    nodes = Nodes(joint)
    factors = Factors(nodes)
    if not joint.rows or not all(factors.has_rows(nodes.values[node]) for node in joint.rows):
        return True
    for op in nodes.ops:
        results = [value for value in op.values() if value.meta.dtype.is_floating_point]
        reads_rows = results and not op.backward and any(map(factors.has_rows, op.operands))
        if reads_rows and not keeps_rows_apart(factors, op, results):
            return True
    return False


def holds_rows(joint: Joint, inputs: list[fx.Node]) -> list[bool | None]:
    """Of each input, whether its first dimension runs over the rows of ``joint.rows``.

    It does if calls pair its entries with the rows one to one or in order, and does not if a call sets every entry
    against every row. Where it is only summed, or only picks rows, the graph does not tell: ``None``.
    """
    nodes = Nodes(joint)
    factors = Factors(nodes)

    def verdict(node: fx.Node) -> bool | None:
        value, found = nodes.values[node], None
        if not value.reads or factors.starts_with_rows(value):
            return True
        for op in nodes.ops:
            letters = factors.letters_like(op, value)
            if INDEXED in letters and all(x.op != "placeholder" for x in ancestors(y.node for y in op.operands[1:])):
                return True
            if letters and any(map(factors.has_rows, op.operands)):
                if op.node.target is aten.masked_scatter.default:
                    return True
                found = False if any(map(factors.has_rows, op.values())) else found
        return found

    return list(map(verdict, inputs))
