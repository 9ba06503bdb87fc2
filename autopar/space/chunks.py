"""``Chunks``: the loop cut into runs of blocks, which stages take in turn, and what passes between them."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from autopar.ir.interpret import reachable
from autopar.space.loop import MicrobatchLoop, is_weight
from autopar.space.nodes import Nodes, Op, Read, Value


@dataclass(frozen=True)
class Staging:
    """The decisions of a pipeline. Chunk ``c`` runs on stage ``c % stages``."""

    stages: int
    schedule: str
    starts: tuple[int, ...]
    """The first block of each chunk."""

    def chunk_of(self, block: int) -> int:
        return bisect_right(self.starts, block) - 1

    def stage_of(self, block: int) -> int:
        return self.chunk_of(block) % self.stages


class Chunks:
    """What is cheap to make from inputs or from weights alone is made in each chunk that reads it. The rest is sent."""

    def __init__(
        self, nodes: Nodes, loop: MicrobatchLoop, staging: Staging, holders: Mapping[str, Sequence[int]]
    ) -> None:
        """``holders`` are stages that hold a parameter whether they need it or not."""
        self.staging, self.count, self._loop = staging, len(staging.starts), loop
        self.of: dict[Op, int] = {}
        self._homes: dict[Value, int] = {}
        for op in nodes.ops:
            if op not in loop.once and (self.count == 1 or not all(map(loop.is_local, op.values()))):
                self._place(op)
        self.terms: dict[Value, dict[int, list[Read]]] = {}
        """For each parameter, the summands of its gradient that each chunk makes. They are added after the loop."""
        for target, read in nodes.gradients.items():
            if target.is_parameter:
                self._add_terms(target, read)
        self.carried = {
            read.base: self.home(read.base) for op in nodes.ops for read in op.reads if loop.is_carried(read)
        }
        """The loop's values that are needed for the whole batch, and the chunk that hands each over."""
        self.crossings: dict[tuple[int, int], dict[Value, None]] = defaultdict(dict)
        """What one chunk sends another: in its forward to a later one, in its backward to an earlier one."""
        self.readers: dict[Value, set[int]] = defaultdict(set)
        """The chunks that need each placeholder."""
        self._roots: dict[Value, frozenset[Value]] = {}
        of_inputs = (read for target, read in nodes.gradients.items() if not target.is_parameter)
        results = (*nodes.outputs, *nodes.updates.values(), *of_inputs)
        self.results = {read: self.home(read.base) for read in results if loop.is_inside(read.base)}
        """The chunk that makes each result."""
        for value, chunk in self._needs():
            self._need(value, chunk)
        self.holders = self._find_holders(nodes.parameters, holders if staging.stages > 1 else {})
        """The stages that hold each parameter."""

    def _place(self, op: Op) -> None:
        """With its block. But gradients only flow backwards, and a penalty on a weight is taken where that lies."""
        bases = [read.base for read in op.reads]
        chunks = [self.staging.chunk_of(op.block), *(self.of[v.op] for v in bases if v.backward and v.op in self.of)]
        weights = [weight for value in bases if is_weight(value) for weight in value.weights]
        if weights and not op.is_heavy and all(map(self._loop.is_local, bases)) and (op.backward or op.result.weights):
            chunks.append(max(self._homes.get(weight, self.count) for weight in weights))
        self.of[op] = min(chunks)
        for weight in weights:
            self._homes.setdefault(weight, self.of[op])

    def home(self, value: Value) -> int:
        """The chunk that makes a value, or that is asked for one which any could make."""
        if value.op in self.of:
            return self.of[value.op]
        return next((self._homes[weight] for weight in value.weights if weight in self._homes), self.count - 1)

    def _add_terms(self, parameter: Value, gradient: Read) -> None:
        """Sending a tied weight's gradient with every micro-batch would cost more than the pipeline's own traffic."""
        sums, terms, pending = [], defaultdict(list), [gradient]
        while pending:
            read = pending.pop()
            op = read.base.op
            if op in self.of and not read.views and len(read.base.reads) == 1 and _is_plain_sum(op):
                sums.append(op)
                pending += op.reads
            else:
                terms[self.of[op] if op in self.of else self.home(parameter)].append(read)
        if len(terms) == 1:
            sums, terms = [], {self.of.get(gradient.base.op, next(iter(terms))): [gradient]}  # type: ignore[assignment,arg-type]
        for op in sums:
            del self.of[op]
        self.terms[parameter] = dict(terms)

    def _needs(self) -> Iterator[tuple[Value, int]]:
        for op, chunk in self.of.items():
            yield from ((read.base, chunk) for read in op.reads if not self._loop.is_total(read.base))
        for terms in self.terms.values():
            yield from ((read.base, chunk) for chunk, reads in terms.items() for read in reads)
        yield from self.carried.items()
        yield from ((read.base, chunk) for read, chunk in self.results.items())

    def _need(self, value: Value, chunk: int) -> None:
        if value.op not in self.of:
            for root in self._roots_of(value):
                self.readers[root].add(chunk)
        elif self.of[value.op] != chunk:
            self.crossings[self.of[value.op], chunk][value] = None

    def _roots_of(self, value: Value) -> frozenset[Value]:
        """The placeholders from which a chunk makes it."""

        def operands(each: Value) -> list[Value]:
            if each.op is None or each in self._roots or each.op in self._loop.once or each.op in self.of:
                return []
            return [read.base for read in each.op.reads]

        if value not in self._roots:
            found = (self._roots.get(each, ()) if each.op else [each] for each in reachable([value], operands))
            self._roots[value] = frozenset().union(*found)
        return self._roots[value]

    def _find_holders(
        self, parameters: Sequence[Value], given: Mapping[str, Sequence[int]]
    ) -> dict[Value, tuple[int, ...]]:
        """A parameter that the call does not use lies beside the one before it."""
        holders, last = {}, tuple[int, ...]([0])
        for parameter in parameters:
            chunks = {*self.readers.get(parameter, ()), *self.terms.get(parameter, ())}
            stages = {chunk % self.staging.stages for chunk in chunks}.union(given.get(parameter.name, ()))
            holders[parameter] = tuple(sorted(stages)) or last
            last = holders[parameter][-1:]
        return holders


def _is_plain_sum(op: Op) -> bool:
    is_sum = op.node.target is torch.ops.aten.add.Tensor and len(op.node.args) == 2 and not op.node.kwargs
    return is_sum and [value.meta for value in op.operands] == [op.result.meta] * 2
