"""``Compilations``: whether to compile a call, asking the compiler, and storing the parameters as its plan says."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from autopar.base.compat import calls
from autopar.base.errors import AutoparError, OptionError, PlanError, TraceError
from autopar.ir import tree
from autopar.ir.identity import forward_digest, graph_digest
from autopar.ir.packing import sight_of
from autopar.ir.trace import Trace
from autopar.job.comm import agreement
from autopar.runtime.batch import distributed
from autopar.runtime.batch.join import Batch
from autopar.runtime.batch.sample import take_sample
from autopar.runtime.call import CallKey, Invocation
from autopar.runtime.context import ModelPart
from autopar.runtime.dispatch.cache import CacheEntry, RunAsPython
from autopar.runtime.dispatch.history import History
from autopar.runtime.execute.compiled import Binding, CompiledCall
from autopar.runtime.execute.modes import Modes
from autopar.runtime.interface import Example, GraphsDiffer, Request, RowsCoupled, Shapes, UsesRanks, on_meta
from autopar.state.parameters import masters

_MAX_ENTRIES = _MAX_COMPILATIONS = 64
_MAX_NESTED_COMPILATIONS = 6


class Compilations:
    """Keeps one module's compilations, and makes new ones."""

    def __init__(self, part: ModelPart) -> None:
        self._part, self._context, self._comm = part, part.context, part.context.comm
        self._entries: dict[CallKey, CacheEntry] = {}
        self.history = History(part)

    def entry(self, key: CallKey) -> CacheEntry:
        entry = self._entries.get(key)
        if entry is None:
            if len(self._entries) >= _MAX_ENTRIES:
                del self._entries[min(self._entries, key=lambda other: self._entries[other].calls)]
            names = tree.input_names(self._part.module.forward, key.structure)
            entry = self._entries[key] = CacheEntry(key, names, tree.describe(key.structure), self._part.title)
        return entry

    def add(
        self, call: Invocation[CacheEntry], batch: Batch | None, rows: dict[int, int], current: list[CompiledCall]
    ) -> Binding | RunAsPython:
        """For a call that none serves. Those in ``current`` would, at other sizes. A collective call."""
        entry, shapes, ties = call.kind, batch.shapes if batch else call.shapes, tree.ties(call.leaves)
        entry.dynamic |= batch.spec.varying if batch else set()
        if objection := self._comm.broadcast_object(self._objection(entry, shapes, current)):
            return objection
        self._context.adopt()
        self.history.note(entry, rows, shapes, ties)
        alike = [each for each in entry.compiled[::-1] if each.request.rows == rows and each.trace.ties in (None, ties)]
        stale = next((each.siblings.preferred for each in alike if each.siblings.preferred.bind(shapes)), None)
        found: Binding | RunAsPython | None = self._renewed(entry, stale, shapes) if stale else None
        if found is None:
            for compiled in (compiled for compiled in alike if compiled.is_published):
                pairs = enumerate(zip(compiled.shapes, shapes, strict=True))
                entry.dynamic.update((i, dim) for i, (a, b) in pairs for dim in range(len(a)) if a[dim] != b[dim])
            found = self._compile(call, batch, rows, current)
        if isinstance(found, Binding):
            self.history.schedule_audit()
        return found

    def _renewed(self, entry: CacheEntry, stale: CompiledCall, shapes: Shapes) -> Binding | None:
        """Its program under a new trace, if what has changed leaves the graph as it was."""
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(entry.key.has_grad):
                trace = self._context.compiler.trace(stale.request)
        except TraceError:
            return None
        is_same = _identity(trace) == _identity(stale.trace) and stale.has_same_masters()
        if not agreement.on_all_ranks(self._comm, "comparing traces", is_same and trace.bind(shapes) is not None):
            return None
        compiled = CompiledCall(self._part, stale.request, dataclasses.replace(stale.result, trace=trace))
        compiled.is_published, compiled.siblings.may_overrun = stale.is_published, stale.siblings.may_overrun
        entry.compiled = [*entry.compiled[1 - _MAX_COMPILATIONS :], compiled]
        self._comm.log.info("Its graph is the same, and keeps its plan.")
        return compiled.bind(shapes)

    def _compile(
        self, call: Invocation[CacheEntry], batch: Batch | None, rows: dict[int, int], current: list[CompiledCall]
    ) -> Binding | RunAsPython:
        """Backward is expected to start from the same outputs as that of the latest compilation did."""
        entry, example = call.kind, Example(call.leaves, batch)
        common = set.intersection(*self._comm.gather_objects({compiled.serial for compiled in current}))
        tangents = next((each.siblings.preferred.request.tangents for each in current if each.serial in common), None)
        request = self._request(call, batch, rows)
        is_open = any(p.requires_grad and not masters.has_fixed_storage(p) for p in self._part.module.parameters())
        keeps_shards = self._is_minor(entry) or (
            is_open and not entry.key.has_grad and not self._for_training(entry, request, example)
        )
        while True:
            try:
                return self._add_to(entry, dataclasses.replace(request, tangents=tangents), example, keeps_shards)
            except GraphsDiffer as error:
                entry.differs = RunAsPython(str(error), is_local=True)
                return entry.differs
            except (RowsCoupled, UsesRanks) as error:
                return self._give_up(entry, error)
            except (TraceError, PlanError) as error:
                if entry.dynamic and not entry.is_static:
                    self._comm.log.debug("Sizes cannot stay symbolic, so each is compiled by itself: %s", error)
                    entry.is_static = True
                elif isinstance(error, TraceError) and agreement.failed_everywhere(error):
                    return self._give_up(entry, error)
                else:
                    raise

    def _request(self, call: Invocation[CacheEntry], batch: Batch | None, rows: dict[int, int]) -> Request:
        part, context, key = self._part, self._context, call.kind.key
        own = {id(parameter) for parameter in part.module.parameters()}
        others = [parameter for parameter in context.model.parameters() if id(parameter) not in own]
        args, kwargs = on_meta((call.args, call.kwargs), batch.shapes if batch else call.shapes, key.has_grad)
        return Request(
            part.module,
            part.name,
            args,
            kwargs,
            is_whole=key.options.is_whole,
            rows=rows,
            ragged=batch.spec.ragged_dims if batch else {},
            reserved_bytes=context.state_bytes(others),
            host_bytes=context.host_bytes(others),
            shared_bytes=context.shared_bytes(),
            entry=getattr(part.module, key.options.method) if key.options.method else None,
            outputs=key.options.outputs,
            is_minor=bool(part.name) and (not part.is_most or self._is_minor(call.kind)),
            keeps_rows_apart=key.options.keeps_rows_apart,
            sample=take_sample(call.leaves, rows, self._comm, batch),
        )

    def _add_to(self, entry: CacheEntry, request: Request, example: Example, keeps_shards: bool) -> Binding:
        request = dataclasses.replace(request, dynamic=frozenset(() if entry.is_static else entry.dynamic))
        with torch.inference_mode(False), torch.set_grad_enabled(entry.key.has_grad):
            binding = compile_request(self._part, request, keeps_shards=keeps_shards, example=example)
        entry.compiled = [*entry.compiled[1 - _MAX_COMPILATIONS :], binding.compiled]
        return binding

    def _for_training(self, entry: CacheEntry, request: Request, example: Example) -> bool:
        """Choose the storage for training, although this call is an evaluation. Returns whether that worked."""
        modes = Modes(self._part.module, self._comm.device)
        with suppress(AutoparError), modes.restored(training=not entry.key.is_training):
            self._add_to(self.entry(entry.key._replace(has_grad=True, is_training=True)), request, example, False)
            return True
        return False

    def _give_up(self, entry: CacheEntry, error: TraceError) -> RunAsPython:
        """From now on such calls run as Python."""
        if isinstance(error, RowsCoupled):
            entry.untraceable = RunAsPython("Forward joins rows that must stay apart.", warns=False)
            return entry.untraceable
        self._refuse_pipeline(entry, error)
        reason, is_local = str(error), isinstance(error, UsesRanks)
        trusted, is_whole = self._context.compiler.rank_blind_packages, entry.key.options.is_whole
        if not (is_local or is_whole) and (use := distributed.mentioned(self._part.module, trusted)):
            reason, is_local = f"{error} It may also call torch.distributed's {use}.", self._comm.size > 1
        entry.untraceable = RunAsPython(reason, is_local=is_local)
        return entry.untraceable

    def _refuse_pipeline(self, entry: CacheEntry, cause: Exception) -> None:
        options = self._context.options
        if self._part.name or self._context.plans or entry.key.options.keeps_rows_apart:
            return
        if max(options.stages or 1, getattr(options.strategy, "pp", 1)) > 1:
            raise OptionError(f"A pipeline needs the whole forward as one graph, or stages=1. {cause}") from cause
        if max(options.microbatches or 1, getattr(options.strategy, "microbatches", 1)) > 1:
            self._context.warn_once("microbatches", "A forward that runs as Python is not split into micro-batches.")

    def _is_minor(self, entry: CacheEntry) -> bool:
        """Whether the call is one of many that Python makes, so that its plan sees only a part of training."""
        options = entry.key.options
        return options.is_nested and (options.is_whole or not self._part.is_most)

    def _objection(self, entry: CacheEntry, shapes: Shapes, current: list[CompiledCall]) -> RunAsPython | None:
        """Why not to compile this call, although it might be traced."""
        module, name = self._part.module, type(self._part.module).__name__
        if entry.differs:
            return entry.differs
        if self._is_minor(entry) and (any(0 in shape for shape in shapes) or len(current) >= _MAX_NESTED_COMPILATIONS):
            return RunAsPython("Its sizes depend on data.", warns=False)
        # A hook may write into what the calling Python is collecting, as Hugging Face's do for hidden states.
        if self._is_minor(entry) and any(map(calls.has_forward_hooks, module.modules())):
            return RunAsPython("It has hooks.", warns=False)
        # Compiling would take the stand-ins over as the model's own, wherever in the model they are.
        has_stand_ins = calls.in_functional_call()
        parameters = (self._context.model if has_stand_ins else module).parameters()
        if not all(
            isinstance(each, nn.Parameter) and (masters.is_claimed(each) or not has_stand_ins) for each in parameters
        ):
            return RunAsPython(f"{name} is called with other tensors in place of its parameters.")
        return None if current else self.history.objection(entry)


def _identity(trace: Trace) -> Any:
    joint = trace.joint
    parameters = [id(get()) for node, get in trace.state.items() if joint.sources[node].kind == "parameter"]
    return graph_digest(joint), forward_digest(joint), joint.whole_outputs, joint.hints, trace.ties, parameters


def compile_request(
    part: ModelPart, request: Request, *, keeps_shards: bool, example: Example | None = None
) -> Binding:
    """With ``keeps_shards`` the plan sees only a part of training, and must not replicate parameters."""
    context = part.context
    result = context.compiler.compile(_with_storage(part, request, keeps_shards), example)
    comm, chosen = context.comm_on(result.program.mesh), result.plan.params
    with torch.no_grad():
        for name, parameter in masters.in_moving_order(part.module, {n for n, p in chosen.items() if p.offload}):
            if not masters.has_fixed_storage(parameter):
                masters.store_as(parameter, comm, chosen[name].storage.normalized(comm.shape), chosen[name].offload)
            masters.fix_storage(parameter, context.number)
    joint = result.trace.joint
    widths = tuple(joint.hints[packing.width] for packing in joint.packings)
    request = dataclasses.replace(request, widths=widths, sight=sight_of(joint.packings))
    binding = (compiled := CompiledCall(part, request, result)).bind(request.shapes)
    for name, parameter in part.module.named_parameters():
        if name in compiled.group_of and chosen[name].offload:
            masters.set_residency(parameter, chosen[name].residency)
    assert binding is not None, "a trace covers the shapes that it was made for"
    return binding


def _with_storage(part: ModelPart, request: Request, keeps_shards: bool) -> Request:
    """Tell the planner what is settled. All of that must lie on one shape of the mesh."""
    options = part.context.options
    is_free = options.strategy == "auto" and not options.pins and (options.plan is None or part.name)
    parameters: Any = part.module.named_parameters()
    fixed: dict[str, Any] = {n: p for n, p in parameters if (keeps_shards and is_free) or masters.has_fixed_storage(p)}
    shape = next((tuple(p.device_mesh.shape) for p in sorted(fixed.values(), key=_is_unsettled)), None)
    for parameter in fixed.values():
        if shape and parameter.device_mesh.shape != shape:
            spec, offload = masters.provisional_spec(parameter.shape, shape), masters.is_offloaded(parameter)
            with torch.no_grad():
                masters.store_as(parameter, part.context.comm_on(shape), spec, offload)
    stored = ((name, *masters.storage_of(p), masters.residency_of(p)) for name, p in fixed.items())
    storage = {name: (spec, offload and (residency or True)) for name, spec, offload, residency in stored}
    return dataclasses.replace(request, storage=storage, storage_mesh=shape)


def _is_unsettled(parameter: Tensor) -> bool:
    return not masters.has_fixed_storage(parameter)
