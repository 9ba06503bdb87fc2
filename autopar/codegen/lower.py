"""Lower operators to one rank's instructions, in the graph's own order.

Conversions are emitted where a reader needs them, and reused within the segment. Backward starts from what forward
saved, and gathers or recomputes the rest where it is first needed. Parameter gathers and gradient reductions come out
as reshardings, which ``place_transfers`` places.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from autopar.codegen.code import Instruction, OperatorRun, Purpose, Register, Resharding, Segment
from autopar.ir.graph import TensorMeta
from autopar.ir.interpret import map_instances, reachable
from autopar.ir.layout.convert import Converter, Cut, Step, localize
from autopar.ir.layout.spec import Coordinate, ShardingSpec
from autopar.ir.pipeline import MICROBATCH
from autopar.ops.kernels.random import seeded
from autopar.ops.rules.algorithm import Expansion, PartResult, RuntimeArg
from autopar.ops.rules.options import Option
from autopar.ops.rules.rank import expand
from autopar.space.nodes import Op, Read, Slot, Value
from autopar.space.recompute import is_dropped
from autopar.space.space import Decisions, Policy, Space
from autopar.space.tiles import TILES


class Target:
    """The rank that code is made for. It remembers what does not depend on the decisions."""

    def __init__(self, space: Space, coordinate: Coordinate, device: torch.device, reduce_dtype: torch.dtype | None):
        self.space, self.coordinate, self.device, self.reduce_dtype = space, coordinate, device, reduce_dtype
        self.hints = {**space.hints, MICROBATCH: 0} if MICROBATCH in coordinate else space.hints
        self.mesh = (*space.mesh, TILES)[: len(coordinate)]
        self._calls: dict[Option, Any] = {}
        self._shapes: dict[tuple, Any] = {}
        self._tiles: dict[int, Target] = {}

    def for_tile(self, index: int) -> Target:
        if index not in self._tiles:
            self._tiles[index] = Target(self.space, (*self.coordinate, index), self.device, self.reduce_dtype)
        return self._tiles[index]

    def expansion(self, op: Op, option: Option) -> Expansion:
        if option not in self._calls:
            view = op.operator.view(option, self.mesh, self.coordinate, *op.template)
            self._calls[option] = expand(view, self.device)
        return self._calls[option]

    def register(self, meta: TensorMeta, spec: ShardingSpec, dtype: torch.dtype | None = None) -> Register:
        key = (meta.shape, spec)
        if key not in self._shapes:
            self._shapes[key] = spec.local_shape(meta.shape, self.mesh, self.coordinate)
        return Register(self._shapes[key], dtype or meta.dtype)

    def wire_dtype(self, parameter: Value) -> torch.dtype:
        """The dtype in which a parameter's gradient is reduced."""
        stored = parameter.stored.dtype
        return self.reduce_dtype if self.reduce_dtype and stored.is_floating_point else stored


def _own_operands(
    args: tuple[Any, ...], inputs: list[Register], made: list[Register | None]
) -> tuple[tuple[Any, ...], list[Register]]:
    """A part's arguments, with slots that number only the tensors that it reads, and those tensors."""
    read: dict[Register, Slot] = {}

    def slot(item: Slot | PartResult) -> Slot:
        register = inputs[item.index] if isinstance(item, Slot) else made[item.number]
        assert register is not None
        return read.setdefault(register, Slot(len(read)))

    return map_instances(args, (Slot, PartResult), slot), list(read)


def invoke(
    target: Target, op: Op, option: Option, inputs: list[Register], role: Purpose, block: int, salt: int | None
) -> tuple[list[Instruction], list[Register | None]]:
    """The instructions of one operator, and its results."""
    expansion, made, results = target.expansion(op, option), list[Register | None](), list[Register | None]()
    instructions, invocation = [], OperatorRun(role, inputs, results, salt)
    for number, part in enumerate(expansion.parts):
        function, args, operands = part.function, part.args, inputs
        if part.work is not None:
            args, operands = _own_operands(args, inputs, made)
        if salt is not None and callable(function):
            loop = target.space.loop
            seed = RuntimeArg.SEED if loop.rows is None or op in loop.pieces else RuntimeArg.SHARED_SEED
            function, args = seeded, (seed, salt * len(expansion.parts) + number, target.device, function, *args)
        outputs = [Register(meta.shape, meta.dtype) if meta else None for meta in part.results]
        if op.operator.is_view:
            is_dense = inputs[0].is_dense and op.operator.keeps_elements
            for register in filter(None, outputs):
                register.view_of, register.is_dense = inputs[0].owner, is_dense
        is_sequence = part.returns_sequence if part.work else not isinstance(op.node.meta["value"], TensorMeta)
        purpose = "exchange" if part.work and part.work.traffic and not part.work.flops else role
        instructions.append(
            Instruction(
                purpose, function, args, operands, outputs, block, part.kwargs, is_sequence, op, option,
                work=part.work, invocation=invocation,
            )
        )  # fmt: skip
        made += outputs
    results += (made[result.number] if result else None for result in expansion.results)
    return instructions, results


def conversion(
    target: Target, step: Step, meta: TensorMeta, source: Register, block: int
) -> tuple[Instruction, Register]:
    """The instruction of one step between layouts, and its result."""
    assert step.axis != target.space.grid.time_axis, step
    move, result = localize(step, meta.shape, target.mesh, target.coordinate), target.register(meta, step.after)
    if step.kind == "slice" and isinstance(move.part, Cut):
        result.is_dense = False
        if move.part.outer == 1 and math.prod(source.shape[: move.part.dim]) == 1:
            result.view_of = source.owner
    args = (RuntimeArg.COMM, Slot(0), step.kind, step.axis, *(cut and tuple(cut) for cut in (move.join, move.part)))
    return Instruction("convert", "move", args, [source], [result], block, step=step), result


class Lowering:
    """Notes the layouts in which each value is at hand. Subclasses say which operators run, and what leaves."""

    def __init__(self, target: Target, decisions: Decisions) -> None:
        self._target, self._space, self._decisions = target, target.space, decisions
        self._segment = Segment("forward")
        self._copies: dict[Value, dict[ShardingSpec, Register]] = {}
        self._forward_copies: dict[Value, dict[ShardingSpec, Register]] = {}
        self._masters: dict[Value, Register] = {}
        self._views: dict[tuple, Register] = {}
        self._block = 0
        self._serving: Op | str | None = None
        self._on_host = {v for n in decisions.offloaded for v in self._space.saving(n, decisions.levels[n]).movable}
        self.loaded: dict[Register, Register] = {}
        """For each of forward's registers that waits on the host, the one that backward reads."""

    def _policy(self, parameter: Value) -> Policy:
        return self._decisions.policies[parameter.name]

    def _run(self, op: Op, role: Purpose) -> None:
        option = self._decisions.option(self._space, op)
        for read in op.reads:
            self._restore(read.base)
        self._serving = op
        inputs = [self._operand(read, spec) for read, spec in zip(op.reads, option.inputs, strict=True)]
        outputs = self._call(op, option, inputs, role)
        for value in op.values():
            register = outputs[value.index]
            assert register is not None
            self._copies.setdefault(value, {option.outputs[value.index]: register})

    def _operand(self, read: Read, spec: ShardingSpec) -> Register:
        return self._read(read, spec)

    def _call(self, op: Op, option: Option, inputs: list[Register], role: Purpose) -> list[Register | None]:
        salt = self._salt(op, option) if op.is_random else None
        instructions, results = invoke(self._target, op, option, inputs, role, self._block, salt)
        self._segment.instructions += instructions
        return results

    def _salt(self, op: Op, option: Option) -> int:
        """Equal on replicas and different on shards."""
        salt = op.node.meta["random"]
        for axis, ranks in enumerate(self._space.grid.ranks):
            salt = salt * ranks + (self._target.coordinate[axis] if axis in option.split_axes else 0)
        return salt

    def _read(self, read: Read, spec: ShardingSpec) -> Register:
        self._restore(read.base)
        if not read.views:
            return self._copy(read.base, spec)
        route = self._space.groups.route(read, spec)
        register = self._copy(read.base, route.base)
        for view, (option, needed) in zip(read.views, route.views, strict=True):
            key = (register, option, needed)
            if key not in self._views:
                (result,) = self._call(view, option, [register], "compute")
                assert result is not None
                if (made := option.outputs[0]) != needed:
                    meta = view.result.meta
                    converter = Converter(meta.shape, 1, self._space.mesh, (made, needed), hints=self._space.hints)
                    result = self._convert(result, meta, converter.path(made, needed))
                self._views[key] = result
            register = self._views[key]
        return register

    def _copy(self, value: Value, spec: ShardingSpec) -> Register:
        copies = self._copies[value]
        if spec not in copies:
            converter = self._space.converter(value.meta)
            source = min(copies, key=lambda held: converter.costs(held, [spec]))
            copies[spec] = self._convert(copies[source], value.meta, converter.path(source, spec))
        return copies[spec]

    def _convert(self, register: Register, meta: TensorMeta, path: tuple[Step, ...]) -> Register:
        for step in path:
            instruction, register = conversion(self._target, step, meta, register, self._block)
            if isinstance(self._serving, str):
                instruction.output = self._serving
            else:
                instruction.op = self._serving
            self._segment.instructions.append(instruction)
        return register

    def _apply(self, function: Any, args: tuple[Any, ...], *inputs: Register, **kwargs: Any) -> Register:
        result = Register(inputs[0].shape, inputs[0].dtype)
        self._segment.instructions.append(Instruction("compute", function, args, inputs, [result], self._block, kwargs))
        return result

    def _clone(self, register: Register) -> Register:
        return self._apply(torch.ops.aten.clone.default, (Slot(0),), register, memory_format=torch.contiguous_format)

    def _fetch(self, value: Value, spec: ShardingSpec, key: str) -> None:
        """The call's state has this copy from the start."""
        register = self._copies.setdefault(value, {})[spec] = self._target.register(value.meta, spec)
        register.key = key

    def _restore(self, value: Value) -> None:
        """Make sure that this segment has a copy of the value."""
        if value in self._copies:
            return
        if self._is_recomputed(value):
            for op in sorted(self._missing_ops(value), key=lambda op: op.index):
                self._run(op, "compute" if self._forward_copies.keys().isdisjoint(op.values()) else "recompute")
            return
        spec = self._decisions.spec(self._space.held(value))
        if value in self._forward_copies and (not value.is_parameter or self._policy(value).keep):
            copies = self._forward_copies[value]
            # Indices are small, so every copy of them is worth keeping.
            keeps_all = spec not in copies or not (value.meta.dtype.is_floating_point or value.meta.dtype == torch.bool)
            self._copies[value] = dict(copies) if keeps_all else {spec: copies[spec]}
            for held, saved in self._copies[value].items() if value in self._on_host else ():
                arriving = Register(saved.shape, saved.dtype)
                self._copies[value][held] = self.loaded[saved] = Register(saved.shape, saved.dtype, view_of=arriving)
        elif value.is_parameter:
            self._copies[value] = {spec: self._gather(value, spec)}
        else:
            self._fetch(value, spec, value.node.name)

    def _is_recomputed(self, value: Value) -> bool:
        if value.op is None:
            return False
        if value.weights:
            return not all(self._policy(parameter).keep for parameter in value.weights)
        return is_dropped(value, self._decisions.levels[value.op.block], self._space.hints)

    def _missing_ops(self, value: Value) -> set[Op]:
        """Those that make the value again, from what this segment has or can fetch."""

        def missing(each: Value) -> list[Value]:
            bases = (read.base for read in each.op.reads) if each.op else ()
            return [base for base in bases if base not in self._copies and self._is_recomputed(base)]

        return {each.op for each in reachable([value], missing) if each.op}

    def _gather(self, parameter: Value, spec: ShardingSpec) -> Register:
        policy = self._policy(parameter)
        if parameter not in self._masters:
            self._masters[parameter] = self._target.register(parameter.meta, policy.storage, parameter.stored.dtype)
            self._masters[parameter].key = parameter.node.name
        master = self._masters[parameter]
        if spec == policy.storage and master.dtype == parameter.meta.dtype and not policy.offload:
            return master
        result = self._target.register(parameter.meta, spec)
        result.is_dense = False  # Never written over: a slice of the master may be a view of it.
        self._segment.gathers.append(self._reshard(parameter, policy.storage, spec, result.dtype, master, result))
        return result

    def _reshard_gradient(self, parameter: Value, spec: ShardingSpec, gradient: Register) -> None:
        storage = self._policy(parameter).storage
        result = self._target.register(parameter.meta, storage, parameter.stored.dtype)
        wire_dtype = self._target.wire_dtype(parameter) if spec.partial else result.dtype
        resharding = self._reshard(parameter, spec, storage, wire_dtype, gradient, result)
        self._segment.reductions.append(resharding)

    def _reshard(
        self,
        parameter: Value,
        before: ShardingSpec,
        after: ShardingSpec,
        wire_dtype: torch.dtype,
        source: Register,
        result: Register,
    ) -> Resharding:
        steps = self._space.converter(parameter.meta).path(before, after)
        shape, mesh = parameter.meta.shape, self._space.mesh
        moves = tuple(localize(step, shape, mesh, self._target.coordinate) for step in steps)
        return Resharding(parameter, self._policy(parameter), steps, moves, wire_dtype, source, result)
