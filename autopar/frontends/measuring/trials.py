"""``Trials``: a model's plans, each timed on the real mesh with copies of the model's tensors.

The model's own Python never runs, and nothing of it is written to. A rank that ran out of memory among the others
would leave them waiting in a collective. So each first makes a dry run alone, with collectives that only allocate.
"""

from __future__ import annotations

import functools
import gc
import logging
import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.distributed.tensor import DTensor

from autopar import planner
from autopar.base.errors import PlanError
from autopar.base.progress import Phase
from autopar.ir.layout.sizes import Hints
from autopar.ir.layout.spec import coordinate_of
from autopar.ir.program import Program
from autopar.ir.trace import Trace
from autopar.job.allocator import suit_host_allocator
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.comm.turns import arbiter_of
from autopar.job.hardware.calibrate import memory_beside
from autopar.job.mesh import reshaped
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.runtime.batch.packing import spans_of
from autopar.runtime.context import ModelContext, ModelPart
from autopar.runtime.execute import chain
from autopar.runtime.execute.compiled import CompiledCall
from autopar.runtime.execute.execution import CallState
from autopar.runtime.interface import Compiled, Compiler, Example, InputHints, Request
from autopar.state.optim import guards
from autopar.state.parameters import gradients, masters, unfilled
from autopar.state.tensors.dtensors import local_of

_FEWEST_STEPS, _MOST_STEPS, _ENOUGH_S = 4, 24, 1.0
_WARM_STEPS = 2
"""The first makes the optimizer's state, and the second records CUDA graphs."""
_ROOMY_SHARE = 0.5
"""A plan that takes less of a GPU needs no dry run. There, an index that is made up wrongly would end the job."""
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED", re.IGNORECASE)
_logger = logging.getLogger("autopar")


class _DryRun(IntEnum):
    WELL = 0
    WITH_ERROR = 1
    """That may be the fault of its made-up values."""
    OUT_OF_MEMORY = 2


class _Simulation(NamedTuple):
    """All that the runtime asks of a compiler once its program is made."""

    options: Options

    def input_hints(self, module: nn.Module) -> InputHints:
        return {}

    def peak_bytes(self, compiled: Compiled, values: Hints) -> int:
        return planner.peak_memory(compiled.trace.joint, compiled.plan, self.options, values)


def usable_memory(comm: Comm, plan: Plan) -> int:
    """Of the rank that has the least, once the plan's communicators are open. A collective call."""
    lanes = {"parameter gather": "gather", "gradient reduction": "reduce"}
    used = [(lanes.get(each.role, "main"), each.axis, each.kind) for each in plan.collectives]
    own = Comm.of(reshaped(comm.mesh, plan.layout_mesh))
    return memory_beside(own, () if comm.lanes.uses_links(comm.device) else used)


class Trials:
    """Making one, and each of its methods, is a collective call."""

    def __init__(self, comm: Comm, options: Options, request: Request, trace: Trace, example: Example) -> None:
        self._comm, self._options, self._request, self._trace = comm, options, request, trace
        self._batch, joint = example.batch, trace.joint
        self._tensors = {
            node: masters.current(get()) for node, get in trace.state.items() if node not in joint.constants
        }
        self._empty = comm.broadcast_object({node.name for node, x in self._tensors.items() if unfilled.is_unfilled(x)})
        with torch.inference_mode(False), torch.no_grad():
            given = [_filled(x.shape, x.dtype, comm.device) if x.is_meta else x for x in example.leaves]
            leaves = [masters.stored(x, comm, False) for x in (self._batch.inputs(given) if self._batch else given)]
            for index, (leaf, node) in enumerate(zip(leaves, trace.inputs, strict=True)):
                if not (self._batch and index in {*request.rows, *request.ragged}):
                    comm.broadcast(leaf)
                leaf.requires_grad_(node in joint.gradients)
        self._leaves = leaves
        self._spans = (
            spans_of(joint.packings, given if self._batch else leaves, self._batch) if joint.packings else None
        )

    def timed(self, plans: Mapping[str, Plan]) -> dict[str, Plan | None]:
        """Each with its ``measured_step_time``, or ``None`` if a rank runs out of memory. Equal plans run once."""
        if self._comm.device.type == "cpu" and plans:
            smallest = min(plans.values(), key=lambda plan: plan.peak_memory)
            suit_host_allocator(smallest.peak_memory, smallest.budget)
        times_s: dict[str, float | None] = {}
        for name, plan in plans.items():
            if (key := work_of(plan)) not in times_s:
                self._comm.log.info("Timing %s", name)
                with Phase(f"Timing {name}").running(), self._undisturbed():
                    times_s[key] = self._time(plan)
        found = {name: times_s[work_of(plan)] for name, plan in plans.items()}
        return {n: None if found[n] is None else replace(p, measured_step_time=found[n]) for n, p in plans.items()}

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        comm, arbiter = self._comm, arbiter_of(self._comm)
        gradients.finish_all()
        guards.install()
        before = arbiter.steps, arbiter.is_mid_step, comm.bytes_sent
        try:
            with (
                torch.random.fork_rng([comm.device] if comm.device.type == "cuda" else []),
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast(comm.device.type, enabled=False),
            ):
                yield
        finally:
            arbiter.steps, arbiter.is_mid_step, comm.bytes_sent = before
            _free_memory(comm.device)

    def _time(self, plan: Plan) -> float | None:
        comm = Comm.of(reshaped(self._comm.mesh, plan.layout_mesh))
        share, is_host = plan.peak_memory / max(usable_memory(comm, plan), 1), comm.device.type == "cpu"
        if is_host and share > 1:  # A host that runs out of memory kills the process.
            return None
        planner.adopt_widths(self._trace.joint, plan)
        program, outcomes = self._generate(plan, self._options), set[_DryRun]()
        if is_host or share > _ROOMY_SHARE:
            is_replayed = self._options.cuda_graphs or plan.settings.get("cuda_graphs")
            alone = self._generate(plan, replace(self._options, cuda_graphs=False)) if is_replayed else program
            outcomes.update(agreement.gather(comm, "trying a plan alone", self._dry_run(comm, plan, alone)))
        if _DryRun.OUT_OF_MEMORY in outcomes:
            return None
        try:
            with self._training(comm, plan, program, has_values=True) as step:
                return _typical_s(step, comm)
        except Exception as error:
            if outcomes != {_DryRun.WITH_ERROR} and not agreement.is_shared(error):  # It may be this rank's alone.
                comm.abandon(error)
            raise

    def _generate(self, plan: Plan, options: Options) -> Program:
        comm, coordinate = self._comm, coordinate_of(self._comm.index, plan.layout_mesh)
        generate = functools.partial(planner.make_program, self._trace.joint, plan, options, coordinate, comm.device)
        return agreement.everywhere(comm, "generating code", generate, PlanError)

    def _dry_run(self, comm: Comm, plan: Plan, program: Program) -> _DryRun:
        """The second step is the first that starts with the optimizer's state."""
        outcome = _DryRun.WELL
        try:
            with self._training(Comm(comm.mesh, "dry run"), plan, program, has_values=False) as step:
                step()
                step()
        except Exception as error:
            is_full = isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))
            outcome = _DryRun.OUT_OF_MEMORY if is_full else _DryRun.WITH_ERROR
            _logger.debug("The dry run of the plan %s failed: %s", plan.strategy, str(error))
        _free_memory(comm.device)
        return outcome

    @contextmanager
    def _training(self, comm: Comm, plan: Plan, program: Program, has_values: bool) -> Iterator[Any]:
        """A function that makes one step, through the same runtime as a compiled model's."""
        copies = {node: self._copy(node, comm, plan, has_values) for node in self._tensors}
        state: Any = {
            **self._trace.state,
            **{node: functools.partial(masters.current, x) for node, x in copies.items()},
        }
        trained = [x for x in copies.values() if isinstance(x, DTensor) and x.requires_grad]
        optimizer = _optimizer(trained, self._options.optimizer_states) if trained else None
        context = ModelContext(nn.Module(), comm, self._options, cast(Compiler, _Simulation(self._options)))
        part = ModelPart(context, context.model)
        compiled = CompiledCall(part, self._request, Compiled(replace(self._trace, state=state), plan, program))
        compiled.siblings.may_overrun = compiled.has_run_backward = True
        bound = compiled.bind(compiled.shapes)
        assert bound is not None
        binding = bound if self._spans is None else bound.packed(self._spans)
        if self._spans is not None and not has_values:
            # Slots name rows by their distance, which holds for no other rank. Equally long rows keep their own slots.
            even = np.zeros_like(self._spans)
            even[:, 1] = np.minimum(binding.widths, self._spans[:, 1].max(1))[:, None]
            binding = bound.packed(even)
        rows = self._batch.rows(program.mesh) if self._batch else None

        def call() -> None:
            running = CallState(binding, rows, 0, lambda same, *_: same)
            outputs = running.forward(self._leaves)
            if compiled.tangents:
                chain.connect(running, self._leaves, outputs)
                roots = [outputs[index] for index in compiled.tangents]
                del outputs
                torch.autograd.backward(roots, [y.new_full((), 1 / max(y.numel(), 1)).expand_as(y) for y in roots])

        def step() -> None:
            for left in reversed(range(self._options.accumulation)):
                with part.deferral.allowed() if left else nullcontext():
                    call()
            if optimizer:
                optimizer.step()
            for tensor in (*copies.values(), *self._leaves):
                tensor.grad = None

        try:
            yield step
        finally:
            context.hand_over()
            part.deferral.sums.discard()  # A step that failed may have left some.
            part.deferral.finish()
            for parameter in trained:
                local_of(parameter)  # It waits for an update that is queued on the host.

    @torch.no_grad()
    def _copy(self, node: fx.Node, comm: Comm, plan: Plan, has_values: bool) -> Tensor:
        """The first rank's values, stored as the plan says. Where there are none, all ranks make up the same."""
        tensor, source = self._tensors[node], self._trace.joint.sources[node]
        if source.kind != "parameter":
            if node.name in self._empty:
                return _filled(tensor.shape, tensor.dtype, comm.device)
            return comm.broadcast(masters.stored(tensor, comm, False)).requires_grad_(tensor.requires_grad)
        param, dtype = plan.params[source.name], source.stored_dtype or tensor.dtype
        spec = param.storage.normalized(comm.shape)
        if isinstance(tensor, DTensor) and not source.requires_grad and node not in self._trace.joint.updates:
            is_in_place = tensor.device_mesh == comm.mesh and masters.storage_of(tensor) == (spec, param.offload)
            if is_in_place and tensor.dtype == dtype and node.name not in self._empty:
                return tensor
        if has_values and node.name not in self._empty:
            whole = tensor if isinstance(tensor, DTensor) else comm.broadcast(masters.stored(tensor, comm, False))
            local = local_of(masters.moved(whole, comm, spec, param.offload, dtype))
        else:
            shape = spec.local_shape(tuple(tensor.shape), comm.shape, comm.coordinate)
            local = masters.stored(_filled(shape, dtype, comm.device), comm, param.offload)
        blank = nn.Parameter(torch.empty(tensor.shape, dtype=dtype, device="meta"), source.requires_grad)
        copy = masters.succeed(blank, local, comm, spec, param.offload)
        masters.claim(copy)
        masters.set_residency(copy, param.residency if param.offload else None)
        return copy


def work_of(plan: Plan) -> str:
    """Equal for plans of one graph whose ranks do the same, though their meshes or idle choices may differ."""
    mesh, sent = plan.layout_mesh, Counter[tuple[Any, ...]]()
    for each in plan.collectives:
        group = () if each.role == "offload" else (mesh[each.axis], math.prod(mesh[each.axis + 1 :]))
        sent[each.kind, group, each.phase, each.subject] += each.bytes_sent
    blocks = [(block.recompute, block.offload, block.is_tiled, block.stage) for block in plan.blocks]
    order = plan.schedule, plan.microbatches, plan.decisions.get("bucket_bytes"), plan.decisions.get("prefetch")
    held = plan.peak_memory, plan.host_memory, [(param.zero, param.residency) for param in plan.params.values()]
    return repr((sorted(sent.items()), blocks, order, held, plan.launches, plan.settings.get("cuda_graphs")))


def _filled(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Values that keep activations near 1, are valid as indices, and mask nothing."""
    x = torch.ones(tuple(shape), dtype=dtype, device=device)
    if dtype.is_floating_point and dtype.itemsize > 1 and x.ndim > 1 and x.numel():
        x.normal_(0, x[0].numel() ** -0.5, generator=torch.Generator(device).manual_seed(0))
    return x


def _optimizer(parameters: list[Any], states: float) -> torch.optim.Optimizer:
    if states > 1:
        return torch.optim.AdamW(parameters, lr=0.0)
    return torch.optim.SGD(parameters, lr=0.0, momentum=0.9 * (states > 0))


def _typical_s(step: Any, comm: Comm) -> float:
    """Equal on all ranks. Noise only ever adds, so a low quantile counts."""
    samples: list[float] = []
    while len(timed := samples[_WARM_STEPS:]) < (_FEWEST_STEPS if sum(timed) > _ENOUGH_S else _MOST_STEPS):
        started_ns = time.perf_counter_ns()
        step()
        if comm.device.type == "cuda":
            torch.cuda.synchronize(comm.device)
        samples.append(comm.extremes([time.perf_counter_ns() - started_ns])[1][0] / 1e9)
    return sorted(timed)[len(timed) // 4]


def _free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
