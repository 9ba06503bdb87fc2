"""What a graph asks of any cluster, added up by family of blocks. Estimates of whole strategies start from it."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from autopar.codegen.narrow import gathered_dtype
from autopar.ir.graph import Joint
from autopar.ir.layout.sizes import Hints, evaluate
from autopar.planner.state import stored_bytes
from autopar.space.blocks import Block
from autopar.space.costs import kernel_kind
from autopar.space.nodes import Op, Value
from autopar.space.recompute import LEVELS, saving
from autopar.space.structure import structure


class KernelDemands(NamedTuple):
    """One call on the whole batch."""

    kind: str
    dtype: torch.dtype
    flops: float
    weight_bytes: int
    """What it moves however few the rows are: weights, and their gradients."""
    other_bytes: int
    results: int
    makes_gradient: bool
    """Its result is a weight's gradient, so its size does not depend on the rows."""
    is_routed: bool


class Weights(NamedTuple):
    """Bytes of parameters."""

    used: float = 0
    stored: float = 0
    trained: float = 0
    """Those of ``stored`` that get a gradient."""


@dataclass(frozen=True, eq=False)
class BlockDemands:
    """Of one block and the whole batch. Lists have an entry for each level of recomputation."""

    is_repeated: bool
    forward: Counter[KernelDemands]
    backward: Counter[KernelDemands]
    recomputed: list[Counter[KernelDemands]]
    saved_bytes: list[int]
    dense: Weights
    routed: Weights
    """The weights of experts."""
    stream_bytes: int
    """What it hands to later blocks."""
    sums: int
    """How often forward adds up its stream under tensor parallelism."""
    key_bytes: int
    """The keys and values of its attention."""
    routed_bytes: float
    """The copies of tokens that go to experts."""
    opened_bytes: float
    """What the experts' first products make of them, which backward needs."""


@dataclass(frozen=True)
class Demands:
    blocks: list[BlockDemands]
    """Equal blocks share an entry."""
    rows: int
    heads: int
    """Like ``positions``, of the largest attention; 0 without one."""
    positions: int
    experts: int


def demands(joint: Joint) -> Demands:
    if Demands not in joint.analyses:
        joint.analyses[Demands] = _Reader(joint).read()
    return joint.analyses[Demands]


class _Reader:
    def __init__(self, joint: Joint) -> None:
        known = structure(joint)
        self._joint, self._nodes, self._blocks = joint, known.nodes, known.blocks
        self._hints: Hints = joint.hints
        self._gradients = {read.base for target, read in self._nodes.gradients.items() if target.is_parameter}

    def read(self) -> Demands:
        def kind(number: int, block: Block) -> tuple[int, int]:
            return block.family, number if block.depth is None else -1

        members: dict[tuple[int, int], list[Block]] = {}
        for number, block in enumerate(self._blocks):
            members.setdefault(kind(number, block), []).append(block)
        typical = {key: self._block(blocks[len(blocks) // 2]) for key, blocks in members.items()}
        forward = [op for op in self._nodes.ops if not op.backward and op.is_heavy]
        queries = [self._shape(op.operands[0]) for op in forward if _is_attention(op)]
        longest = max(queries, key=math.prod, default=(0, 0, 0, 0))
        return Demands(
            blocks=[typical[kind(number, block)] for number, block in enumerate(self._blocks)],
            rows=evaluate(self._joint.row_count, self._hints) if self._joint.rows else 1,
            heads=longest[1],
            positions=longest[2],
            experts=math.gcd(*(self._experts(op) for op in forward)),
        )

    def _block(self, block: Block) -> BlockDemands:
        savings = [saving(block, level, self._hints) for level in LEVELS]
        number, heavy = block.forward[0].block if block.forward else 0, [op for op in block.forward if op.is_heavy]
        handed = [
            self._bytes(value)
            for op in block.forward
            for value in op.values()
            if not value.weights and any(r.reader and not r.backward and r.reader.block > number for r in value.reads)
        ]
        routed = {w for op in heavy if self._experts(op) for value in op.operands for w in value.weights}
        weights = {w for op in block.forward for value in op.operands for w in value.weights}
        attention = [op for op in heavy if _is_attention(op)]
        layers = len(heavy) - len(attention)
        return BlockDemands(
            is_repeated=block.depth is not None,
            forward=self._kernels(block.forward),
            backward=self._kernels(block.backward),
            recomputed=[self._kernels(list(kept.recomputed)) for kept in savings],
            saved_bytes=[sum(self._bytes(v) for v in kept.saved if self._is_own(v, number, block)) for kept in savings],
            dense=self._weights(weights - routed),
            routed=self._weights(routed),
            stream_bytes=max(handed, default=0),
            sums=len(attention) + 1 if attention else layers // 2,
            key_bytes=sum(self._bytes(value) for op in attention for value in op.operands[1:3]),
            routed_bytes=sum(self._routed_bytes(op) for op in heavy if self._experts(op)),
            opened_bytes=sum(self._opened_bytes(op) for op in heavy if self._experts(op)),
        )

    def _is_own(self, value: Value, number: int, block: Block) -> bool:
        """Masks and positions are saved once for all blocks."""
        return value.op is not None and (block.depth is None or value.op.block >= number - 1)

    def _kernels(self, ops: list[Op]) -> Counter[KernelDemands]:
        return Counter(self._kernel(op) for op in ops if not op.operator.is_view)

    def _kernel(self, op: Op) -> KernelDemands:
        results, rule = list(op.values()), op.operator.rule
        values = [*results, *(op.operands if rule.reads != "result" else results)]
        of_weights = [value for value in values if value.weights or value in self._gradients]
        weight_bytes = sum(map(self._bytes, of_weights))
        return KernelDemands(
            kind=kernel_kind(op.operator),
            dtype=next((v.meta.dtype for v in op.operands if v.meta.dtype.is_floating_point), torch.float32),
            flops=float(evaluate(rule.flops, self._hints)),
            weight_bytes=weight_bytes,
            other_bytes=sum(map(self._bytes, values)) - weight_bytes,
            results=sum(value.meta.numel(self._hints) for value in results),
            makes_gradient=any(value in self._gradients for value in results),
            is_routed=bool(self._experts(op)),
        )

    def _weights(self, parameters: set[Value]) -> Weights:
        stored = {p: stored_bytes(p) for p in parameters}
        trained = sum(size for parameter, size in stored.items() if parameter in self._nodes.gradients)
        used = sum(p.meta.numel({}) * gathered_dtype(p).itemsize for p in parameters)
        return Weights(used, sum(stored.values()), trained)

    def _experts(self, op: Op) -> int:
        letters = (letter for letter, meaning in op.operator.rule.meanings.items() if meaning == "experts")
        return next((evaluate(op.operator.equation.sizes[x], self._hints) for x in letters), 0) if op.is_heavy else 0

    def _routed_bytes(self, op: Op) -> float:
        tokens = op.operands[0]
        per_expert = sum(v.meta.numel(self._hints) for v in op.operands if v.weights) / self._experts(op)
        copies = float(evaluate(op.operator.rule.flops, self._hints)) / max(2 * per_expert, 1)
        return copies * self._shape(tokens)[-1] * tokens.meta.dtype.itemsize

    def _opened_bytes(self, op: Op) -> float:
        length, up = self._shape(op.operands[0])[-1], next(value for value in op.operands if value.weights)
        return self._routed_bytes(op) * up.meta.numel(self._hints) / self._experts(op) / length**2

    def _shape(self, value: Value) -> tuple[int, ...]:
        return tuple(evaluate(size, self._hints) for size in value.meta.shape)

    def _bytes(self, value: Value) -> int:
        return value.meta.nbytes(self._hints)


def _is_attention(op: Op) -> bool:
    return op.operator.rule.kind == "attention" and op.operands[0].meta.ndim == 4
