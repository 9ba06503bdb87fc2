"""``Selector``: the meeting at which ranks check that their calls look alike, and pick what serves them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autopar.base.compat import calls
from autopar.base.errors import AutoparError, OptionError, PlanError, TraceError
from autopar.ir import tree
from autopar.job.comm import agreement
from autopar.runtime.batch import distributed
from autopar.runtime.batch.join import Batch
from autopar.runtime.batch.packing import is_blind, spans_of
from autopar.runtime.batch.sameness import DataCheck
from autopar.runtime.batch.sample import take_sample
from autopar.runtime.batch.spec import InputRoles, RankInputs
from autopar.runtime.call import CallKey, Invocation
from autopar.runtime.context import ModelPart
from autopar.runtime.dispatch import compilation
from autopar.runtime.dispatch.balance import Balancer
from autopar.runtime.dispatch.cache import CacheEntry, RunAsPython, SizedCall
from autopar.runtime.dispatch.history import History
from autopar.runtime.execute.compiled import Binding, CompiledCall
from autopar.runtime.execute.modes import Modes
from autopar.runtime.interface import GraphsDiffer, Load, RowsCoupled, Sample, Shapes, UsesRanks
from autopar.state.parameters import masters

_MAX_ENTRIES = 64
_MAX_NESTED_COMPILATIONS = 6


class _RankChoice(NamedTuple):
    is_known: bool
    serial: int = 0
    """Of the compilation that this rank would run."""
    seed: int = 0
    held_bytes: int = 0
    accumulates: bool = False
    data: int = 0
    """The message of the ``DataCheck``."""
    is_audit_due: bool = False


class Selection(NamedTuple):
    """A compilation that serves a call."""

    binding: Binding
    seed: int
    order: tuple[int, ...]
    """As ``Rows.order``."""


class Selector:
    """Keeps one module's compilations, and makes new ones."""

    def __init__(self, part: ModelPart) -> None:
        self._part, self._context, self._comm = part, part.context, part.context.comm
        self._entries: dict[CallKey, CacheEntry] = {}
        self._roles = InputRoles(part.module, part.context.compiler.input_hints(part.module))
        self._data = DataCheck(self._comm)
        self._history, self._balancer = History(part), Balancer(part)

    def entry(self, key: CallKey) -> CacheEntry:
        entry = self._entries.get(key)
        if entry is None:
            if len(self._entries) >= _MAX_ENTRIES:
                del self._entries[min(self._entries, key=lambda other: self._entries[other].calls)]
            names = tree.input_names(self._part.module.forward, key.structure)
            entry = self._entries[key] = CacheEntry(key, names, tree.describe(key.structure), self._part.title)
        return entry

    def select(self, call: Invocation[CacheEntry], batch: Batch | None, *, is_real: bool) -> Selection | RunAsPython:
        """If all ranks know the answer from last time, they meet only once."""
        shapes = batch.shapes if batch else call.shapes
        sized = call.kind.sized(shapes, batch.spec.dims if batch else {})
        binding = sized.binding
        if binding and not (
            binding.compiled.siblings.preferred is binding.compiled and _serves(binding.compiled, call)
        ):
            binding = None
        has_data = is_real and not call.kind.key.options.is_nested
        choice = self._share(binding, sized, _common_inputs(call, batch) if has_data else {})
        self._history.calls += 1
        call.kind.calls += 1
        if binding and choice.is_known and choice.is_audit_due and has_data:
            binding = binding if self._history.passes_audit(call.kind, binding.compiled) else None
        if binding is None or not choice.is_known:
            chosen = self._choose(call, batch, shapes, has_data=has_data)
            if isinstance(chosen, RunAsPython):
                return chosen
            binding, choice = chosen, self._share(chosen, sized, {})
        order: tuple[int, ...] = ()
        if is_real:
            load, compiled = Load(choice.held_bytes, choice.accumulates), binding.compiled
            packings = compiled.trace.joint.packings
            spans = spans_of(packings, call.leaves, batch) if packings else None
            if spans is not None and is_blind(spans):
                compilation.keep_padding(binding)
                return self.select(call, batch, is_real=True)
            order = self._balancer.order(call, batch, binding, spans) if batch else ()
            if spans is not None:
                binding = binding.packed(spans[:, :, order] if order else spans)
            if not binding.bears(load):
                binding = compilation.sibling(binding, load, compiled.tangents.keys(), frozenset())
                compiled.siblings.preferred = binding.compiled
            if self._context.backlog.calls:
                self._context.backlog.shrink(binding.spare_bytes(load))
            if binding.compiled.program.is_random:
                _draw_seed(torch.default_generator)
            sized.binding = binding
        return Selection(binding, choice.seed, order)

    def _share(self, binding: Binding | None, sized: SizedCall, common: dict[str, Tensor]) -> _RankChoice:
        """The ranks' common choice, with the first one's seed and the largest load."""
        own = _RankChoice(is_known=False)
        if binding:
            # The generator moves on only once it is sure that a random program runs.
            compiled = binding.compiled
            draws = compiled.program.is_random and self._comm.index == 0
            seed = _draw_seed(torch.default_generator.clone_state()) if draws else 0
            own = _RankChoice(True, compiled.serial, seed, *compiled.load(binding), 0, self._history.is_audit_due())
        own = own._replace(data=self._data.message(common))
        low, high = agreement.extremes(self._comm, sized.view, own, sized.code)
        self._data.compare(low.data, high.data)
        return high._replace(is_known=low.is_known and low.serial == high.serial, serial=own.serial)

    def _choose(
        self, call: Invocation[CacheEntry], batch: Batch | None, shapes: Shapes, *, has_data: bool
    ) -> Binding | RunAsPython:
        entry, dims = call.kind, batch.spec.dims if batch else self._whole_rows(call)
        # The latest comes first: all ranks have made it, while an older one may hold on only some of them.
        current = [each for each in entry.compiled[::-1] if each.request.rows == dims and _serves(each, call)]
        binding = next(filter(None, (compiled.siblings.preferred.bind(shapes) for compiled in current)), None)
        found: Binding | RunAsPython | None = binding or entry.untraceable
        own = binding.compiled.serial if binding else 0, bool(binding), isinstance(found, RunAsPython)
        if not agreement.are_equal(self._comm, {"step": f"calling {self._part.title}"}, *own, code=self._part.code):
            found = None
        if has_data and not (found and (binding.compiled.has_run if binding else entry.has_run_python)):
            self._compare_data(call, batch)
        if found is None:
            entry.dynamic |= batch.spec.varying if batch else set()
            entry.ragged = batch.spec.ragged_dims if batch else {}
            try:
                sample = functools.partial(take_sample, call.leaves, dims, self._comm, batch)
                with self._context.compiler.having(call.leaves, batch):
                    found = self._compile(entry, dims, shapes, tree.ties(call.leaves), current, sample)
            except GraphsDiffer as error:
                found = entry.differs = RunAsPython(str(error), is_local=True)
            if isinstance(found, Binding):
                self._history.schedule_audit()
        if isinstance(found, Binding):
            found.compiled.publish()
        return found

    def _whole_rows(self, call: Invocation[CacheEntry]) -> dict[int, int]:
        """Even where every rank passes the whole batch, the planner must know which sizes count its rows."""
        spec = self._roles.infer(call.kind.names, [RankInputs(call.shapes)])
        self._roles.learn(call.kind.names, spec)
        return spec.dims

    def _compare_data(self, call: Invocation[CacheEntry], batch: Batch | None) -> None:
        view = agreement.checksums(_common_inputs(call, batch))
        agreement.require_equal(self._comm, {"step": f"comparing the inputs of {self._part.title}", **view})

    def _compile(
        self,
        entry: CacheEntry,
        dims: dict[int, int],
        shapes: Shapes,
        ties: tuple[int, ...],
        current: list[CompiledCall],
        get_sample: Callable[[], Sample],
    ) -> Binding | RunAsPython:
        if objection := self._comm.broadcast_object(self._objection(entry, shapes, current)):
            return objection
        self._context.adopt()
        self._history.note(entry, dims, shapes, ties)
        alike = [each for each in entry.compiled[::-1] if each.request.rows == dims and each.trace.ties in (None, ties)]
        stale = next((each.siblings.preferred for each in alike if each.siblings.preferred.bind(shapes)), None)
        if stale and (binding := compilation.renewed(entry, stale, shapes)):
            return binding
        common = set.intersection(*self._comm.gather_objects({compiled.serial for compiled in current}))
        latest = next((compiled for compiled in current if compiled.serial in common), None)
        for compiled in (compiled for compiled in alike if compiled.is_published):
            pairs = enumerate(zip(compiled.shapes, shapes, strict=True))
            entry.dynamic.update((i, dim) for i, (a, b) in pairs for dim in range(len(a)) if a[dim] != b[dim])
        sample = get_sample()
        is_open = any(p.requires_grad and not masters.has_fixed_storage(p) for p in self._part.module.parameters())
        keeps_shards = self._is_minor(entry) or (
            is_open and not entry.key.has_grad and not self._for_training(entry, dims, shapes, ties, sample)
        )
        while True:
            try:
                return compilation.for_entry(
                    self._part, entry, dims, shapes, ties, keeps_shards=keeps_shards, latest=latest, sample=sample
                )
            except GraphsDiffer:
                raise
            except RowsCoupled:
                entry.untraceable = RunAsPython("Forward joins rows that must stay apart.", warns=False)
                return entry.untraceable
            except UsesRanks as error:
                self._refuse_pipeline(entry, error)
                entry.untraceable = RunAsPython(str(error), is_local=True)
                return entry.untraceable
            except (TraceError, PlanError) as error:
                if entry.dynamic and not entry.is_static:
                    self._comm.log.debug("Sizes cannot stay symbolic, so each is compiled by itself: %s", error)
                    entry.is_static = True
                elif isinstance(error, TraceError) and agreement.failed_everywhere(error):
                    self._refuse_pipeline(entry, error)
                    trusted = self._part.context.compiler.rank_blind_packages
                    use = not entry.key.options.is_whole and distributed.mentioned(self._part.module, trusted)
                    reason = f"{error} It may also call torch.distributed's {use}." if use else str(error)
                    entry.untraceable = RunAsPython(reason, is_local=bool(use) and self._comm.size > 1)
                    return entry.untraceable
                else:
                    raise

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

    def _for_training(
        self, entry: CacheEntry, dims: dict[int, int], shapes: Shapes, ties: tuple[int, ...], sample: Sample
    ) -> bool:
        """Choose the storage for training, although this call is an evaluation. Returns whether that worked."""
        modes = Modes(self._part.module, self._comm.device)
        with suppress(AutoparError), modes.restored(training=not entry.key.is_training):
            training = self.entry(entry.key._replace(has_grad=True, is_training=True))
            training.ragged = entry.ragged
            compilation.for_entry(self._part, training, dims, shapes, ties, keeps_shards=False, sample=sample)
            return True
        return False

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
        is_lent = calls.in_functional_call()
        parameters = (self._context.model if is_lent else module).parameters()
        if not all(isinstance(each, nn.Parameter) and (masters.is_claimed(each) or not is_lent) for each in parameters):
            return RunAsPython(f"{name} is called with other tensors in place of its parameters.")
        return None if current else self._history.objection(entry)


def _common_inputs(call: Invocation[CacheEntry], batch: Batch | None) -> dict[str, Tensor]:
    """Those that must be equal on all ranks, by the topic under which they are compared."""
    own, topic = ({*batch.spec.dims, *batch.spec.ragged}, "values") if batch else ((), "data")
    named = enumerate(zip(call.kind.names, call.leaves, strict=True))
    return {f"{topic} of {name}": leaf for index, (name, leaf) in named if index not in own}


def _serves(compiled: CompiledCall, call: Invocation[CacheEntry]) -> bool:
    ties = compiled.trace.ties
    return (ties is None or ties == tree.ties(call.leaves)) and compiled.is_current()


def _draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))
