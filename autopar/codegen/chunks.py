"""Lower a call: each chunk for one micro-batch, and the parts that run once."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from autopar.codegen.code import Register, Segment
from autopar.codegen.lower import Lowering, Target
from autopar.codegen.wiring import (
    carried_key,
    carried_spec,
    carried_values,
    delivered,
    place_of,
    result_keys,
    sent_key,
    whole_key,
)
from autopar.ir.layout.convert import Step
from autopar.ir.layout.sizes import piece_length
from autopar.ir.layout.spec import ShardingSpec
from autopar.ir.pipeline import Slice, whole_call
from autopar.ir.program import gradient_key, output_key, update_key
from autopar.ops.kernels.shares import weighted
from autopar.space.loop import Share
from autopar.space.nodes import Op, Read, Slot, Value
from autopar.space.space import Decisions


class ChunkLowering(Lowering):
    """One chunk, for one micro-batch."""

    def __init__(self, target: Target, decisions: Decisions, chunk: int) -> None:
        super().__init__(target, decisions)
        self._loop, self._chunks, self._chunk = target.space.loop, decisions.chunks, chunk
        self.slices: dict[bool, dict[str, Slice]] = {False: {}, True: {}}
        """What its forward and its backward take from whole tensors."""
        self._is_backward = False
        self._results = delivered(target.space)

    def forward(self) -> Segment:
        self._lower()
        space, exports = self._space, self._segment.exports
        for index, read in enumerate(space.nodes.outputs):
            if self._delivers(read):
                self._serving = space.joint.output_names[index]
                register = self._read(read, space.results[read])
                is_shared = read.base.weights or register.owner.key is not None
                exports[output_key(index)] = self._clone(register) if is_shared else register
        self._serving = None
        for value, read in space.nodes.updates.items():
            if self._delivers(read):
                exports[update_key(value.node.name)] = self._update(value, read)
        return self._segment

    def backward(self) -> Segment:
        self._segment, self._forward_copies, self._copies, self._views = Segment("backward"), self._copies, {}, {}
        self._is_backward = True
        self._lower()
        for value, read in self._space.nodes.gradients.items():
            if terms := self._chunks.terms.get(value, {}).get(self._chunk):
                self._reduce_terms(value, terms)
            elif self._delivers(read):
                register = self._read(read, self._space.results[read])
                self._segment.exports[gradient_key(value.node.name)] = self._clone(register)
                self._segment.gradients.append(value.node.name)
        return self._segment

    def _delivers(self, result: Read) -> bool:
        return result in self._results and self._chunks.home(result.base) == self._chunk

    def _update(self, target: Value, read: Read) -> Register:
        if not target.is_parameter:
            return self._read(read, self._space.results[read])
        storage = self._policy(target).storage
        everywhere = storage.with_stages(())
        drop = (Step("drop", 0, everywhere, storage),) if storage.stages else ()
        return self._convert(self._read(read, everywhere), target.meta, drop)

    def _lower(self) -> None:
        space, chunks, exports = self._space, self._chunks, self._segment.exports
        self._block = min(chunks.staging.starts[self._chunk], len(space.blocks) - 1)
        for op, chunk in chunks.of.items():
            if chunk == self._chunk and op.backward == self._is_backward:
                self._block = op.block
                self._run(op, "compute")
        self._serving = None
        for (source, target), values in chunks.crossings.items():
            if source == self._chunk and (target < source) == self._is_backward:
                exports.update({sent_key(v): self._value(v, self._decisions.spec(space.held(v))) for v in values})
        for value, chunk in carried_values(space, self._decisions).items():
            if chunk == self._chunk and value.backward == self._is_backward:
                register = self._value(value, carried_spec(space, self._decisions, value))
                exports[carried_key(value)] = self._weigh(register, self._loop.share(value) is Share.ESTIMATE)

    def _reduce_terms(self, parameter: Value, reads: list[Read]) -> None:
        first, total = reads[0], None
        if first.reader is None:
            spec = self._decisions.spec(self._space.held(first.base))
        else:
            spec = self._decisions.option(self._space, first.reader).inputs[first.position]
        for read in reads:
            term = self._weigh(self._read(read, spec), self._loop.share(read.base) is not Share.SUMMAND)
            total = term if total is None else self._apply(torch.ops.aten.add.Tensor, (Slot(0), Slot(1)), total, term)
        assert total is not None
        self._reshard_gradient(parameter, spec, total)

    def _value(self, value: Value, spec: ShardingSpec) -> Register:
        self._restore(value)
        return self._copy(value, spec)

    def _operand(self, read: Read, spec: ShardingSpec) -> Register:
        register = self._read(read, spec)
        return register if self._loop.rows is None else self._weigh(register, self._loop.weighting(read))

    def _weigh(self, register: Register, power: int) -> Register:
        rows, axis = self._loop.rows, self._space.grid.time_axis
        if not power or axis is None:
            return register
        own = piece_length(rows, self._space.mesh[axis], self._target.coordinate[axis])
        return self._apply(weighted, (Slot(0), own, rows) if power > 0 else (Slot(0), rows, own), register)

    def _is_whole(self, value: Value) -> bool:
        """Whether it comes from the parts that run once, or from the caller, for the whole batch."""
        if self._loop.is_inside(value):
            return self._is_backward and self._loop.is_total(value)
        return value not in self._space.direct

    def _is_foreign(self, value: Value) -> bool:
        return self._chunks.of.get(value.op, self._chunk) != self._chunk  # type: ignore[arg-type]

    def _restore(self, value: Value) -> None:
        if value in self._copies:
            return
        if self._is_whole(value):
            self._copies[value] = {}
        elif self._is_foreign(value):
            self._fetch(value, self._decisions.spec(self._space.held(value)), sent_key(value))
        else:
            super()._restore(value)

    def _is_recomputed(self, value: Value) -> bool:
        if value.op is None or self._is_whole(value) or self._is_foreign(value):
            return False
        return value not in self._forward_copies or super()._is_recomputed(value)

    def _copy(self, value: Value, spec: ShardingSpec) -> Register:
        if self._is_whole(value) and (piece := self._space.in_time(spec)) not in self._copies[value]:
            key = whole_key(value) if piece.is_replicated else f"#rows {value.node.name} {piece}"
            self._fetch(value, piece, key)
            if not piece.is_replicated:
                self.slices[self._is_backward][key] = Slice(key, whole_key(value), place_of(self._space, value, piece))
        return super()._copy(value, spec)


class OnceLowering(Lowering):
    """The operators outside the loop. They run whole, on every stage."""

    def segments(self) -> Iterator[Segment]:
        """Those that have anything to do, in the order in which they run."""
        space, loop = self._space, self._space.loop
        ops: dict[str, list[Op]] = {"prologue": [], "epilogue": [], "turn": [], "closing": []}
        for op in space.nodes.ops:
            if op in loop.once:
                ops["turn" if op.backward else "epilogue" if loop.is_late(op) else "prologue"].append(op)
        order = (action.kind for actions in whole_call(lambda kinds: (), space.runs_ahead) for action in actions)
        segments = (self._lower(kind, ops[kind]) for kind in order)
        return (segment for segment in segments if segment.instructions or segment.exports)

    def _lower(self, name: str, ops: list[Op]) -> Segment:
        space, loop, self._segment = self._space, self._space.loop, Segment(name)
        for op in ops:
            self._block = op.block
            self._run(op, "compute")
        self._serving = None
        totals = [value for value in self._decisions.chunks.carried if name == "epilogue" and loop.is_total(value)]
        summands = {read.base for terms in self._decisions.chunks.terms.values() for r in terms.values() for read in r}
        for value in (*totals, *(value for op in ops for value in op.values())):
            if value in summands or any(read.reader and read.reader not in loop.once for read in value.reads):
                self._restore(value)
                self._segment.exports[whole_key(value)] = self._copy(value, ShardingSpec.replicated(value.meta.ndim))
        own = delivered(space)
        for read, key in result_keys(space).items():
            if read not in own and name == ("closing" if read.backward else "epilogue"):
                register = self._read(read, space.results[read])
                is_shared = read.base.op is None or read.base.weights or read.backward
                self._segment.exports[key] = self._clone(register) if is_shared else register
        return self._segment

    def _restore(self, value: Value) -> None:
        if value not in self._copies:
            spec, is_carried = ShardingSpec.replicated(value.meta.ndim), self._space.loop.is_inside(value)
            if is_carried and self._space.loop.share(value) is Share.SUMMAND:
                spec = carried_spec(self._space, self._decisions, value)
            self._fetch(value, spec, carried_key(value) if is_carried else value.node.name)


def split_weight_gradients(segment: Segment) -> tuple[Segment, Segment]:
    """Backward without the products that only weights' gradients need, and then those with what follows from them."""
    needed, urgent = set(segment.exports.values()), set()
    for instruction in reversed(segment.instructions):
        if not needed.isdisjoint(instruction.outputs) or (instruction.option and instruction.op in urgent):
            needed.update(instruction.inputs)
            urgent.update([instruction.op] if instruction.option else [])
    first, later, postponed = Segment("backward", exports=segment.exports), Segment("weights"), set[Register | None]()
    for instruction in segment.instructions:
        op = instruction.op
        is_product = instruction.role == "compute" and instruction.option and op and op.is_heavy and op not in urgent
        is_later = is_product or not postponed.isdisjoint(instruction.inputs)
        (later if is_later else first).instructions.append(instruction)
        postponed.update(instruction.outputs if is_later else ())
    read_first = {register for instruction in first.instructions for register in instruction.inputs} | needed
    for resharding in segment.gathers:
        (first if resharding.result in read_first else later).gathers.append(resharding)
    for resharding in segment.reductions:
        (later if resharding.source in postponed else first).reductions.append(resharding)
    return first, later
