"""Which operators may run on one tile of the positions at a time, and in which blocks that is worth a choice.

Tiles are one more axis in time, as micro-batches are, so the rules prove where they are exact.
"""

from __future__ import annotations

from autopar.ir.layout.sizes import Hints, evaluate
from autopar.ir.layout.spec import MeshShape
from autopar.ops.rules.options import Option, Piece, Split
from autopar.space.blocks import Block
from autopar.space.factors import Factors, Role
from autopar.space.nodes import Op, Value

TILES = 8
"""With so many, a feed-forward layer holds less than attention does, however long the rows are."""
LONG = 4
"""A row is long from so many times its model's width on."""


def positions(factors: Factors, op: Op) -> Split | None:
    """The factor along which the operator treats each position alone, but for adding them up."""
    operator, rule = op.operator, op.operator.rule
    splits = [split for split, role in factors.splits(op) if role is Role.SEQUENCE]
    if len({split.letter for split in splits}) != 1 or not op.operands or rule.meanings or rule.memo is not None:
        return None
    letter = splits[0].letter
    sums = [value for value in op.values() if letter not in operator.result_letters(value.index)]
    if operator.merges(letter) or letter in (rule.grouped_rows, *rule.only_paired) or (sums and rule.added):
        return None
    is_summed = all(operator.sums(letter, value.index) and value.meta.dtype.is_floating_point for value in sums)
    return splits[0] if is_summed else None


def tiled_option(factors: Factors, op: Op, option: Option, mesh: MeshShape) -> Option | None:
    """The same option for one tile, on the mesh with a last axis of ``TILES``."""
    if option.algorithm or (split := positions(factors, op)) is None:
        return None
    return op.operator.option((*option.uses, Piece(*split)), (*mesh, TILES), (*option.order, len(mesh)))


def has_long_rows(factors: Factors, block: Block, hints: Hints) -> bool:
    """Then attention costs more for each byte of its result than any layer, and the layers' results fill the memory."""
    layers = [op for op in block.forward if op.is_heavy and any(value.weights for value in op.operands)]
    if not layers[1:] or (split := positions(factors, layers[0])) is None:
        return False
    rows = next((value.meta for value in layers[0].operands if not value.weights and value.meta.ndim), None)
    return rows is not None and evaluate(split.size, hints) >= LONG * evaluate(rows.shape[-1], hints)


def stays_in_tiles(factors: Factors, value: Value) -> bool:
    """Whether, as far as its neighbours tell, only a tile of it exists at a time."""
    if value.op is None or (split := positions(factors, value.op)) is None:
        return False
    readers = [read.reader for read in value.reads]
    is_local = all(op and op.block == value.op.block and positions(factors, op) for op in readers)
    return is_local and split.letter in value.op.operator.result_letters(value.index)
