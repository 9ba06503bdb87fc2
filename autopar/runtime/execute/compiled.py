"""``CompiledCall``: one compilation, with everything that a call looks up worked out in advance."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar.ir.layout.sizes import Hints, evaluate
from autopar.ir.packing import RowCut, borders_of
from autopar.ir.program import gradient_key, output_key, update_key
from autopar.runtime.batch.packing import Slots, Spans
from autopar.runtime.batch.rounding import Rounding
from autopar.runtime.context import ModelPart
from autopar.runtime.execute.executor import Executor
from autopar.runtime.execute.modes import Modes
from autopar.runtime.interface import Compiled, Load, Request, Shapes
from autopar.state.parameters import masters
from autopar.state.parameters.precision import model_dtype
from autopar.state.tensors.dtensors import local_of
from autopar.state.tensors.whole.tensor import WholeDTensor

_MAX_BINDINGS = 4096
_MARGIN = 0.01
"""So much of the budget may be held by other calls without a new plan."""


class ModelTensor(NamedTuple):
    """A parameter, buffer or constant that the graphs read."""

    key: str
    name: str
    get: Callable[[], Tensor]
    update: str | None
    """Where forward leaves its new value."""
    is_named: bool
    """Its name means the same tensor in every trace, as a constant's does not."""


@dataclass(frozen=True)
class Binding:
    """A compiled call at the global input shapes of one call."""

    compiled: CompiledCall
    shapes: Shapes
    values: Hints
    sizes: dict[str, Any]
    output_rows: tuple[tuple[int, int, int] | None, ...]
    peak_bytes: int
    slots: Slots | None = None
    """Of a packed call, once its tokens are counted. Until then, it has the sizes and the peak of its plan."""

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(self.values[packing.width] for packing in self.compiled.trace.joint.packings)

    @property
    def tokens(self) -> tuple[int, int] | None:
        """Of a packed call's largest sequence: the real ones, and those with its padding."""
        if self.slots is None:
            return None
        pairs = zip(self.slots.spans[:, 1], self.compiled.trace.joint.packings, strict=True)
        return max((int(lengths.sum()), len(lengths) * evaluate(p.length, self.values)) for lengths, p in pairs)

    @property
    def own_widths(self) -> tuple[Any, ...]:
        """Of each micro-batch, where they differ: pairs of a symbol and its value."""
        if self.slots is None or len(self.slots.parts) < 3:
            return ()
        symbols = [packing.width for packing in self.compiled.trace.joint.packings]
        return tuple(tuple(zip(symbols, own, strict=True)) for own in self.slots.least_widths().T.tolist())

    def parts(self, rows: int) -> tuple[int, ...]:
        """As ``Slots.parts``."""
        pipeline = self.compiled.program.pipeline
        return borders_of([RowCut(1, (pipeline.microbatches,))], rows, {}) if pipeline.narrowed else (0, rows)

    def packed(self, spans: Spans) -> Binding:
        """For these real tokens. It may be over the budget."""
        compiled, values = self.compiled, self.values
        slots = Slots(spans, borders_of(compiled.program.row_cuts, spans.shape[2], values), self.parts(spans.shape[2]))
        least, rows = slots.least_widths().max(1).tolist(), max(b - a for a, b in pairwise(slots.borders))
        if compiled.program.is_replayed:
            for widths in compiled.rounding.choices(least, rows):
                most = (p.length if isinstance(p.length, int) else math.inf for p in compiled.trace.joint.packings)
                rounded = self._with(slots, list(map(min, widths, most)))
                if rounded.peak_bytes <= compiled.plan.budget:
                    return rounded
        return self._with(slots, least)

    def like(self, other: Binding) -> Binding:
        """For the tokens of the same call under another compilation. Where they can, they keep their slots."""
        packings, theirs = (each.compiled.trace.joint.packings for each in (self, other))
        if not packings:
            return self
        if other.slots is None or [p.kept for p in packings] != [p.kept for p in theirs]:
            shapes = (self.shapes[packing.leaf] for packing in packings)
            return self.packed(np.array([[[0] * rows, [length] * rows] for rows, length in shapes]))
        own: Any = self.packed(other.slots.spans)
        is_same = self.compiled.program.is_random and set(own.slots.borders) <= set(other.slots.borders)
        is_cut_alike = len(other.slots.parts) == 2 or other.slots.parts == own.slots.parts
        return self._with(other.slots, other.widths) if is_same and is_cut_alike else own

    def _with(self, slots: Slots, widths: Sequence[Any]) -> Binding:
        compiled = self.compiled
        values = {**self.values, **{p.width: n for p, n in zip(compiled.trace.joint.packings, widths, strict=True)}}
        sizes, peak_bytes = compiled.sizes(tuple(values.items())), compiled.packed_peak_bytes(values)
        return replace(self, values=values, sizes=sizes, peak_bytes=peak_bytes, slots=slots)

    def spare_bytes(self, load: Load) -> int:
        """What is left of the budget if the call starts under this load."""
        compiled = self.compiled
        extra_bytes = load.held_bytes - compiled.request.load.held_bytes + load.accumulates * compiled.gradient_bytes
        return compiled.plan.budget - self.peak_bytes - extra_bytes

    def bears(self, load: Load) -> bool:
        return self.spare_bytes(load) >= 0 or self.compiled.siblings.may_overrun


@dataclass
class Siblings:
    """The compilations of one forward, for each set of outputs that backward has started from, and each load."""

    members: list[CompiledCall]
    preferred: CompiledCall
    """The one that the latest call needed."""
    may_overrun: bool = False
    """None fits the load, and the budget is only autopar's own estimate."""


class CompiledCall:
    """A module's program for the calls of one kind."""

    def __init__(self, part: ModelPart, request: Request, result: Compiled) -> None:
        context, trace, program, joint = part.context, result.trace, result.program, result.trace.joint
        self.part, self.request, self.serial = part, request, next(context.serials)
        self.result, self.trace, self.plan, self.program = result, trace, result.plan, program
        self.executor, device = Executor(program, context.comm_on(program.mesh)), context.comm.device
        self.modes = Modes(request.module, device)
        self.shapes: Shapes = tuple(
            tuple(evaluate(size, joint.hints) for size in n.meta["value"].shape) for n in trace.inputs
        )
        self.bind = functools.lru_cache(_MAX_BINDINGS)(self._bind)
        self.sizes = functools.lru_cache(_MAX_BINDINGS)(lambda values: program.sizes(dict(values)))
        self.rounding = Rounding()
        self._peaks: dict[tuple[int, ...], int] = {}
        self.is_published = self.has_run = self.has_run_backward = False

        self.inputs = [node.name for node in trace.inputs]
        self.input_updates = {i: update_key(n.name) for i, n in enumerate(trace.inputs) if n in joint.updates}
        self.input_gradients = {i: gradient_key(n.name) for i, n in enumerate(trace.inputs) if n in joint.gradients}
        self.outputs = [output_key(index) for index in range(len(joint.outputs))]
        self.differentiable = [index for index, flag in enumerate(trace.requires_grad) if flag]
        self.scalars = frozenset(i for i in self.differentiable if not joint.outputs[i].meta["value"].shape)
        self.tangents = {index: node.name for index, node in joint.tangents.items()}
        self._list_tensors()

        self._getters = [get for node, get in trace.state.items() if joint.sources[node].kind == "parameter"]
        self._masters: list[Any] = [get() for get in self._getters]
        self._storage, self._checked = self._present_storage(), WholeDTensor.changes
        self._group_gradients()
        self.siblings = Siblings([self], self)

    def _list_tensors(self) -> None:
        """The model's tensors, and the form in which the program gets each."""
        trace, joint, device = self.trace, self.trace.joint, self.part.context.comm.device
        self.tensors = [
            ModelTensor(
                node.name,
                joint.sources[node].name,
                functools.partial(Tensor.detach, get().to(device)) if node in joint.constants else get,
                update_key(node.name) if node in joint.updates else None,
                node not in joint.constants,
            )
            for node, get in trace.state.items()
        ]
        self.offloaded = {name for name, parameter in self.plan.params.items() if parameter.offload}
        """The program waits for the update of each of these itself, where it loads it."""
        kept = {node.name for node in trace.unsaved} & self.program.read_by_backward()
        self.copied = [number for number, each in enumerate(self.tensors) if each.update or each.key in kept]
        """Numbers of ``tensors`` whose old values backward needs, although they may be overwritten by then."""
        self.refillable = [
            number
            for number, (node, get) in enumerate(trace.state.items())
            if node in trace.unsaved and number not in self.copied and any(trace.requires_grad) and get().is_cpu
        ]
        """The other buffers that autograd would not keep, on the host. Only a second run of forward reads them."""
        params, copied = self.plan.params, {self.tensors[number].key for number in self.copied}
        self.cast = {
            node.name: node.meta["value"].dtype
            for node in trace.state
            if joint.sources[node].kind == "parameter" and node.name not in copied
            if (param := params[joint.sources[node].name]).residency.keeps_copy and not param.offload
        }
        """The keys under which the program gets a master's lasting copy, with its dtype."""
        self._compared = {
            kind: [trace.state[node] for node in trace.compared if joint.sources[node].kind == kind]
            for kind in ("parameter", "buffer")
        }

    def _group_gradients(self) -> None:
        trace, joint, part = self.trace, self.trace.joint, self.part
        used = {*joint.outputs, *joint.updates, *joint.updates.values(), *joint.gradients, *joint.gradients.values()}
        trained = {n.name: (s.name, n) for n, s in joint.sources.items() if n in trace.state and s.requires_grad}
        groups = [[trained[key][0] for key in group if key in trained] for group in self.program.gradients]
        self.group_of = {name: number for number, group in enumerate(groups) for name in group}
        self.gradient_keys = {name: gradient_key(key) for key, (name, _) in trained.items()}
        rest = [n for n, node in trained.values() if n not in self.group_of and (node.users or node in used)]
        number_of = {tensor.name: number for number, tensor in enumerate(self.tensors) if tensor.is_named}
        self.deliveries = [[number_of[name] for name in group] for group in (*filter(None, groups), rest)]
        """Numbers of ``tensors``, grouped as backward finishes their gradients. The last group gets them only if
        backward starts from other outputs than expected."""
        self._trained: list[Any] = [self.tensors[number_of[name]].get() for name in self.group_of]
        is_planned = bool(part.name) or self.request.load.accumulates or part.context.options.accumulation > 1
        on_device = (
            local_of(p) for name, p in zip(self.group_of, self._trained, strict=True) if name not in self.offloaded
        )
        self.gradient_bytes = 0 if is_planned else sum(local.nbytes for local in on_device)
        """What gradients that exist already would add to the plan's peak, at most."""

    @functools.cached_property
    def reads_order(self) -> bool:
        """Whether results may depend on the order of the rows."""
        return self.part.context.compiler.reads_order(self.trace)

    def _present_storage(self) -> list[Any]:
        return [(p.device_mesh.shape, masters.storage_of(p), model_dtype(p)) for p in self._masters]

    def is_current(self) -> bool:
        """Whether the model is as it was traced, with the same parameters, stored in the same way."""
        return self.trace.is_current() and self.has_same_masters()

    def has_same_masters(self) -> bool:
        if not all(map(operator.is_, map(operator.call, self._getters), self._masters)):
            return False
        if self._checked != WholeDTensor.changes:
            if self._storage != self._present_storage():
                return False
            self._checked = WholeDTensor.changes
        return True

    def may_recognise(self, leaves: Sequence[Tensor], kind: str) -> bool:
        """Whether an input is a "parameter" or "buffer" of the model, which forward may notice and the graph cannot."""
        return not set(map(id, leaves)).isdisjoint(map(id, map(operator.call, self._compared[kind])))

    def load(self, binding: Binding, own_bytes: int = 0) -> Load:
        """What other calls hold now. Gradients are looked for only if they could matter."""
        held_bytes = self.part.context.backlog.held_bytes() - own_bytes
        held_bytes = held_bytes if held_bytes > _MARGIN * self.plan.budget else 0
        is_tight = self.part.context.backlog.calls or binding.spare_bytes(Load(held_bytes, True)) < 0
        is_tight = is_tight or bool(self.trace.joint.packings and self.gradient_bytes)
        return Load(held_bytes, bool(is_tight) and any(parameter.grad is not None for parameter in self._trained))

    def output_shapes(self, shapes: Shapes) -> Shapes | None:
        """For inputs of other shapes, by a trace on this rank alone; ``None`` if that fails."""
        with torch.no_grad():
            trace = self.part.context.compiler.trace_alone(replace(self.request.resized(shapes), dynamic=frozenset()))
        if trace is None:
            return None
        return tuple(tuple(evaluate(n, {}) for n in node.meta["value"].shape) for node in trace.joint.outputs)

    def behind(self, outputs: frozenset[int]) -> frozenset[int]:
        """These outputs and those that they were computed from, whose saved tensors a backward frees with theirs."""
        earlier = frozenset([feeder for index in outputs for feeder in self.trace.feeders.get(index, ())])
        return outputs | self.behind(earlier) if earlier else outputs

    def publish(self) -> None:
        if not self.is_published:
            self.is_published = True
            self.part.context.publish(self.result, self.part.name)

    def packed_peak_bytes(self, values: Hints) -> int:
        """An upper bound, which is tight near the budget. Few are simulated, although sizes change at every call."""
        hints = self.trace.joint.hints
        if all(value <= hints[symbol] for symbol, value in values.items()):
            return self.plan.peak_memory
        for digits in (1, 4, 64):
            steps = ((value, 1 << max(value.bit_length() - digits, 0)) for value in values.values())
            above = tuple(-(-value // step) * step for value, step in steps)
            if above not in self._peaks:
                self._peaks[above] = self.part.context.compiler.peak_bytes(
                    self.result, dict(zip(values, above, strict=True))
                )
            if self._peaks[above] + self.gradient_bytes <= self.plan.budget:
                break
        return self._peaks[above]

    def _bind(self, shapes: Shapes) -> Binding | None:
        """``None`` if the trace does not cover the shapes, or the plan's budget does not."""
        values, hints, peak_bytes = self.trace.bind(shapes), self.trace.joint.hints, self.plan.peak_memory
        if values is None:
            return None
        if self.trace.joint.packings:
            values = {**hints, **values}
        elif any(value > hints.get(symbol, 0) for symbol, value in values.items()):
            peak_bytes = self.part.context.compiler.peak_bytes(self.result, values)
            if peak_bytes > self.plan.budget:
                return None
        rows = [
            row and (row[0], evaluate(row[1], values), evaluate(row[2], values)) for row in self.program.output_rows
        ]
        return Binding(self, shapes, values, self.sizes(tuple(values.items())), tuple(rows), peak_bytes)
