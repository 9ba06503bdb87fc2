"""``Selector``: the meeting at which ranks check that their calls look alike, and pick what serves them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from autopar.ir import tree
from autopar.job.comm import agreement
from autopar.runtime.batch.join import Batch
from autopar.runtime.batch.packing import is_blind, spans_of
from autopar.runtime.batch.sameness import DataCheck
from autopar.runtime.batch.spec import InputRoles, RankInputs
from autopar.runtime.call import Invocation
from autopar.runtime.context import ModelPart
from autopar.runtime.dispatch import siblings
from autopar.runtime.dispatch.balance import Balancer
from autopar.runtime.dispatch.cache import CacheEntry, RunAsPython, SizedCall
from autopar.runtime.dispatch.compilation import Compilations
from autopar.runtime.execute.compiled import Binding, CompiledCall
from autopar.runtime.interface import Load, Shapes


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
    """For one module."""

    def __init__(self, part: ModelPart) -> None:
        self._part, self._context, self._comm = part, part.context, part.context.comm
        self.compilations = Compilations(part)
        self._roles = InputRoles(part.module, part.context.compiler.input_hints(part.module))
        self._data = DataCheck(self._comm)
        self._history, self._balancer = self.compilations.history, Balancer(part)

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
        if not is_real:
            return Selection(binding, choice.seed, ())
        packings = binding.compiled.trace.joint.packings
        spans = spans_of(packings, call.leaves, batch) if packings else None
        if spans is not None and is_blind(spans):
            siblings.keep_padding(binding)
            return self.select(call, batch, is_real=True)
        order = self._balancer.order(call, batch, binding, spans) if batch else ()
        if spans is not None:
            binding = binding.packed(spans[:, :, order] if order else spans)
        binding = sized.binding = self._within_budget(binding, Load(choice.held_bytes, choice.accumulates))
        if binding.compiled.program.is_random:
            _draw_seed(torch.default_generator)
        return Selection(binding, choice.seed, order)

    def _within_budget(self, binding: Binding, load: Load) -> Binding:
        """This compilation or a sibling, for which earlier calls make room."""
        if not binding.bears(load):
            compiled = binding.compiled
            binding = siblings.sibling(binding, load, compiled.tangents.keys(), frozenset())
            compiled.siblings.preferred = binding.compiled
        if self._context.backlog.calls:
            self._context.backlog.shrink(binding.spare_bytes(load))
        return binding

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
            found = self.compilations.add(call, batch, dims, current)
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
