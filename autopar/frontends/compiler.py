"""The compiler on a real mesh: every rank traces, the first plans, and every rank generates its own code."""

from __future__ import annotations

import dataclasses
import fnmatch
import glob
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.distributed.tensor import DTensor

from autopar import planner
from autopar.base.errors import PlanError, TraceError, did_you_mean
from autopar.base.garbage import collected_rarely
from autopar.base.progress import Phase
from autopar.capture import Settings, Trace, capture
from autopar.frontends.choice import PlanChooser
from autopar.frontends.combined import combined_plan
from autopar.frontends.integrations.huggingface.experts import proven_experts
from autopar.frontends.integrations.huggingface.flash import plain_flash_attention
from autopar.frontends.integrations.huggingface.inputs import input_hints, read_generate
from autopar.frontends.integrations.huggingface.liger import plain_liger
from autopar.frontends.integrations.huggingface.mochi import proven_mochi_attention
from autopar.frontends.integrations.huggingface.scans import proven_scans
from autopar.ir import tree
from autopar.ir.graph import Joint
from autopar.ir.identity import graph_digest
from autopar.ir.layout.sizes import Hints
from autopar.ir.layout.spec import coordinate_of
from autopar.ir.packing import sight_of
from autopar.ir.padding import PaddingProof
from autopar.ir.program import Program
from autopar.ir.strategies import Degrees
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.passes import optimize
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.planner.pins import PinError
from autopar.runtime.batch import distributed
from autopar.runtime.batch.packing import is_blind, spans_of
from autopar.runtime.batch.sample import repeated
from autopar.runtime.dispatch.tracing import tracing
from autopar.runtime.interface import Compiled, Example, GraphsDiffer, Request, RowsCoupled, UsesRanks
from autopar.space import padding, rows
from autopar.space.order import order_reader
from autopar.space.padding.packing import pack_tokens
from autopar.space.sample import note_counts
from autopar.state.parameters import masters
from autopar.state.parameters.precision import graph_dtypes

_MOST_SAMPLED = 2**23


def optimized_trace(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings) -> Trace:
    """The tracer, with the substitutes of the libraries that the user has loaded, and then the passes."""
    contexts = proven_experts, proven_scans, proven_mochi_attention, plain_flash_attention, plain_liger
    settings = dataclasses.replace(settings, contexts=contexts)
    with collected_rarely():
        return optimize(capture(model, args, kwargs, settings), settings)


def trace_for(request: Request, options: Options, device: torch.device | str) -> Trace:
    is_off = options.follows_autocast and not torch.is_autocast_enabled(torch.device(device).type)
    precision = None if is_off else options.precision
    settings = Settings(
        device=device,
        precision=precision,
        master_weights=options.master_weights,
        float8=options.float8 if precision else None,
        follows_autocast=options.follows_autocast,
        parameter_dtypes=graph_dtypes(request.module, options, precision),
        outputs=request.outputs,
        rows=request.rows,
        dynamic=request.dynamic,
        tangents=request.tangents,
        retained=request.retained,
        entry=request.entry,
    )
    with tracing():
        trace = optimized_trace(request.module, request.args, request.kwargs, settings)
    trace.joint.ragged.update((trace.inputs[index], dim) for index, dim in request.ragged.items())
    with collected_rarely():
        trace = _sampled(pack_tokens(trace, request.widths), request)
    trace.joint.is_fused = options.backend == "inductor"
    own = {id(parameter) for parameter in request.module.parameters()}
    for node, get in trace.state.items():
        is_parameter = trace.joint.sources[node].kind == "parameter"
        if id(tensor := get()) not in own and (is_parameter or isinstance(masters.current(tensor), DTensor)):
            raise TraceError(
                f"{type(request.module).__name__} uses {trace.joint.sources[node].name}, which is sharded "
                "but is not one of its parameters."
            )
    return trace


def _sampled(trace: Trace, request: Request) -> Trace:
    """With the sample's counts, and with its padding if that may be read. Of a huge batch, only tokens are counted."""
    metas, packings = tree.flatten((request.args, request.kwargs))[0], trace.joint.packings
    longest = max((metas[index].shape[-1] for index in request.sample if metas[index].ndim > 1), default=1)
    inputs: Any = repeated(request.sample, metas, request.rows, max(_MOST_SAMPLED // max(longest, 1), 1))
    is_sampled = packings and all(mark.leaf in inputs for each in packings for mark in each.kept.marks)
    spans = spans_of(packings, inputs, None) if is_sampled and not request.widths else None
    if spans is not None and spans[:, 1].max(1, initial=0).min() <= 1:  # Its masks only stand in for real ones.
        spans = None
    is_unchecked = request.sight is not None and sight_of(packings) not in ((), request.sight)
    if trace.padded and (is_unchecked or (spans is not None and is_blind(spans))):
        trace = trace.padded
    elif spans is not None:
        pairs, rows = zip(packings, spans[:, 1], strict=True), len(metas[packings[0].leaf])
        packings[:] = [each._replace(lengths=tuple(np.resize(own, rows).tolist())) for each, own in pairs]
    note_counts(trace, {index: leaf for index, leaf in inputs.items() if leaf.shape == metas[index].shape})
    return trace


class MeshCompiler:
    """The runtime's ``Compiler`` for one model on one mesh."""

    input_hints, read_generate = staticmethod(input_hints), staticmethod(read_generate)
    rank_blind_packages: tuple[str, ...] = ("transformers",)

    def __init__(self, model: nn.Module, comm: Comm, options: Options) -> None:
        self._model, self._comm, self._options = model, comm, options
        self.chooser = PlanChooser(model, comm, options)
        self.budget_bytes = self.chooser.budget_bytes
        self._shared: dict[tuple[Any, ...], tuple[Joint, Plan, Program]] = {}
        """Equal children of a model that runs in parts are planned once."""
        self._planned: dict[int, tuple[Plan, Joint, Options]] = {}
        """What ``peak_bytes`` needs, for the plans with symbolic sizes."""

    @tracing()
    def compile(self, request: Request, example: Example | None) -> Compiled:
        options = self._options_for(request)
        self.budget_bytes()
        trace = self.trace(request)
        if request.keeps_rows_apart and self._comm.size > 1 and rows.couples_rows((trace.padded or trace).joint):
            raise RowsCoupled
        if not request.name or request.like:
            return Compiled(trace, *self._plan_and_generate(trace, request, options, example)[1:])
        facts = (trace.joint.hints, request.storage, options.pins)
        sizes = (request.storage_mesh, request.load, request.reserved_bytes, request.host_bytes, *trace.joint.packings)
        key = (graph_digest(trace.joint), options.batch, sizes, *(frozenset(mapping.items()) for mapping in facts))
        if key not in self._shared:
            self._shared[key] = self._plan_and_generate(trace, request, options, example)
        planner.adopt_widths(trace.joint, self._shared[key][1])
        return Compiled(trace, *self._shared[key][1:])

    @tracing()
    def trace(self, request: Request) -> Trace:
        """The trace, once every rank has made the same one."""
        comm, name = self._comm, type(request.module).__name__
        comm.log.info("Tracing %s", name)
        with Phase(f"Tracing {name}").running():
            trace = agreement.everywhere(comm, f"tracing {name}", lambda: self._trace_here(request), TraceError)
        if comm.size > 1:
            joint = trace.joint
            synchronised = {id(tensor) for tensor in (*request.module.parameters(), *request.module.buffers())}
            others = {joint.sources[n].name: get() for n, get in trace.state.items() if id(get()) not in synchronised}
            in_eval = " ".join(n for n, m in request.module.named_modules() if not m.training)
            graph = f"{len(joint.graph.nodes)} operators with hash {graph_digest(joint)}"
            modes, graphs = map(set, zip(*agreement.gather(comm, "comparing graphs", (in_eval, graph)), strict=True))
            if len(graphs) > 1 and len(modes) == 1 and not request.is_whole:
                raise GraphsDiffer(f"{name} does different things on different ranks: its attributes or hooks differ.")
            view = {
                "mode of these modules, which are in eval": in_eval,
                f"graph of {name}": graph,
                **agreement.checksums({f"model's tensor {key}": value for key, value in others.items()}),
            }
            agreement.require_equal(comm, {"step": "comparing graphs", **view})
        return trace

    def _trace_here(self, request: Request) -> Trace:
        uses: list[str] = []

        def refuse(name: str) -> None:
            uses.append(f"{type(request.module).__name__} calls torch.distributed's {name} in its forward.")
            raise UsesRanks(uses[0])

        is_joined = self._comm.size > 1 and not request.is_whole
        try:
            with distributed.watching(refuse, with_questions=True) if is_joined else nullcontext():
                return trace_for(request, self._options, self._comm.device)
        finally:
            if uses:
                raise UsesRanks(uses[0])

    def holds_rows(self, request: Request, inputs: Sequence[int]) -> list[bool | None]:
        trace = self.trace(request)
        trace = trace.padded or trace
        return rows.holds_rows(trace.joint, [trace.inputs[index] for index in inputs])

    @tracing()
    def prove_padding(self, trace: Trace, fills: Mapping[fx.Node, float], lengths: AbstractSet[Any]) -> PaddingProof:
        return padding.prove(trace.joint, fills, lengths)

    def reads_order(self, trace: Trace) -> bool:
        joint = (trace.padded or trace).joint
        if reader := order_reader(joint):
            self._comm.log.info("Rows stay on their ranks, since %s may depend on their order.", reader)
        return reader is not None

    def _plan_and_generate(
        self, trace: Trace, request: Request, options: Options, example: Example | None
    ) -> tuple[Joint, Plan, Program]:
        comm, joint = self._comm, trace.joint

        def generate() -> Program:
            coordinate = coordinate_of(comm.index, plan.layout_mesh)
            return planner.make_program(joint, plan, options, coordinate, comm.device)

        with torch.autocast(comm.device.type, enabled=False):
            plan = self.chooser.choose(trace, request, options, example)
            while self.chooser.outgrows_memory(plan, options):
                plan = self.chooser.choose(trace, request, options, example)
            planner.adopt_widths(joint, plan)
            with Phase("Generating code").running():
                program = agreement.everywhere(comm, "generating code", generate, PlanError)
        traffic = set(agreement.gather(comm, "comparing code", program.traffic))
        if len(traffic) > len({stage for stage, _ in traffic}):
            raise PlanError("Ranks generated code whose collectives do not match. This is a fault in autopar.")
        if joint.hints:
            self._planned[id(plan)] = plan, joint, options
        else:
            joint.analyses.clear()
        return joint, plan, program

    def _options_for(self, request: Request) -> Options:
        options = dataclasses.replace(self._options, outputs=request.outputs)
        options = dataclasses.replace(options, batch="global") if request.is_whole else options
        if options.host_memory:
            options = dataclasses.replace(options, host_memory=max(options.host_memory - request.host_bytes, 1))
        if request.load.accumulates:
            options = dataclasses.replace(options, accumulation=max(options.accumulation, 2))
        known = [name for name, _ in self._model.named_parameters(remove_duplicate=False)]
        for pattern in options.pins:
            if pattern not in known and not fnmatch.filter(known, pattern):
                raise PinError(f"The pin {pattern!r} matches no parameter.{did_you_mean(pattern, known)}")
        if request.is_minor:
            options = dataclasses.replace(options, stages=1, microbatches=options.microbatches and 1)
        if request.is_minor and isinstance(options.strategy, Degrees):
            options = dataclasses.replace(options, strategy=dataclasses.replace(options.strategy, microbatches=1))
        if not request.name:
            return options
        pins = {
            glob.escape(name): spec
            for pattern, spec in options.pins.items()
            for name, _ in request.module.named_parameters()
            if fnmatch.fnmatchcase(f"{request.name}.{name}", pattern)
        }
        return dataclasses.replace(options, pins=pins, plan=None, batch_dims=None, pad=None)

    def trace_alone(self, request: Request) -> Trace | None:
        try:
            trace = self._trace_here(request)
        except TraceError:
            return None
        return trace.padded or trace

    def peak_bytes(self, compiled: Compiled, values: Hints) -> int:
        plan, joint, options = self._planned[id(compiled.plan)]
        return planner.peak_memory(joint, plan, options, values)

    def combine(self, model: nn.Module, parts: Mapping[str, tuple[Plan, int]], reasons: Sequence[str]) -> Plan | None:
        cluster = self.chooser.cluster
        return combined_plan(model, parts, reasons, cluster, self._options) if cluster else None
