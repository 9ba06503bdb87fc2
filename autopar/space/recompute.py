"""What a block saves for backward, and what it computes again, at each level of recomputation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from autopar.ir.layout.sizes import Hints
from autopar.space.blocks import Block
from autopar.space.nodes import Op, Value

LEVELS = ("none", "cheap", "all")
"""``cheap`` keeps the results of matrix products, convolutions and attention. ``all`` keeps the block's inputs."""
LAYERS = "layers"
"""A level for long rows: it keeps the block's inputs and the results of attention."""

SMALL = 8
"""A result this many times smaller than an operand, such as a norm's statistics, is always kept."""


class Level(NamedTuple):
    recompute: str
    offload: bool = False
    """What the block saves waits on the host."""


@dataclass(frozen=True)
class Saving:
    saved: tuple[Value, ...]
    """Results of forward operators, of this block or earlier ones."""
    recomputed: tuple[Op, ...]
    movable: tuple[Value, ...]
    """Those of ``saved`` that may wait on the host: the large ones that only this block and the one before read."""


def is_dropped(value: Value, level: str, hints: Hints) -> bool:
    """Whether backward computes this forward value again, if the block that makes it has this level."""
    op = value.op
    if op is None or (level == "none" and not _is_free(value, op, hints)) or (level == "cheap" and op.is_heavy):
        return False
    if level == LAYERS and op.is_heavy and "sequence" in op.operator.rule.meanings.values():
        return False
    if any(read.reader is None or read.reader.block != op.block for read in value.reads):
        return False
    if op.operator.rule.view or op.is_heavy or op.operator.rule.reads != "all":
        return True
    return all(value.meta.numel(hints) * SMALL > operand.meta.numel(hints) for operand in op.operands)


def _is_free(value: Value, op: Op, hints: Hints) -> bool:
    """Whether fused kernels compute it again from fewer bytes than they would read, as with a cast to fp32."""
    if not op.is_fused or any(read.reader is None or read.reader.is_heavy for read in value.reads):
        return False
    added = set(filter(None, (_unsaved_owner(read.base) for read in op.reads)))
    size_bytes, *added_bytes = (x.meta.nbytes(hints) for x in (value, *added))
    return all(x.op and not x.weights for x in added) and sum(added_bytes) < size_bytes


def _unsaved_owner(value: Value) -> Value | None:
    """What would have to be saved for it, unless backward reads it anyway."""
    if any(read.backward for read in value.reads):
        return None
    return _unsaved_owner(value.op.reads[0].base) if value.op and value.op.operator.is_view else value


def saving(block: Block, level: str, hints: Hints) -> Saving:
    pending = [read.base for op in block.backward for read in op.reads if not read.base.backward]
    seen: set[Value] = set()
    saved: list[Value] = []
    recomputed: dict[Op, None] = {}
    while pending:
        value = pending.pop()
        if value in seen or value.weights:  # What comes from parameters alone follows their policy.
            continue
        seen.add(value)
        if value.op and is_dropped(value, level, hints):
            recomputed[value.op] = None
            pending += (read.base for read in value.op.reads)
        elif value.op:
            saved.append(value)
    own = {value: value.meta.numel(hints) for value in saved if _is_own(value, block.backward[0].block)}
    largest = max(own.values(), default=0)
    return Saving(tuple(saved), tuple(recomputed), tuple(v for v, size in own.items() if size * SMALL > largest))


def _is_own(value: Value, block: int) -> bool:
    op = value.op
    if op is None or op.operator.is_view or value.is_memo or not value.meta.ndim:
        return False
    return all(each is not None and block - 1 <= each.block <= block for each in (op, *(r.reader for r in value.reads)))
