"""``PaddingCheck``: whether a padded batch gives each rank the results of its own rows, and how those are cut out."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, NamedTuple

import sympy
from torch import Tensor

from autopar.ir.layout.sizes import Hints, evaluate
from autopar.ir.padding import PaddingProof
from autopar.ir.trace import Trace
from autopar.job.comm import agreement
from autopar.runtime.batch.join import Batch
from autopar.runtime.batch.rows import trim
from autopar.runtime.call import CallKind, Invocation
from autopar.runtime.context import ModelPart
from autopar.runtime.dispatch.cache import RunAsPython
from autopar.runtime.execute.compiled import Binding, CompiledCall
from autopar.runtime.interface import Request, Shapes

_MAX_TRACES = 8
"""For the sizes that one compilation's own trace does not cover."""


class _Objection(NamedTuple):
    reason: str
    is_lasting: bool = False
    """It holds for other lengths too."""


@dataclasses.dataclass
class _Evidence:
    """About one compilation."""

    request: Request
    traces: list[Trace | None]
    proofs: dict[Any, PaddingProof] = dataclasses.field(default_factory=dict)


class PaddingCheck:
    """For one module. A rank that has the longest rows has nothing to prove."""

    def __init__(self, part: ModelPart) -> None:
        self._part = part
        self._evidence: weakref.WeakKeyDictionary[CompiledCall, _Evidence] = weakref.WeakKeyDictionary()
        self._lasting: dict[Any, RunAsPython] = {}

    def known_objection(self, call: Invocation[CallKind], batch: Batch) -> RunAsPython | None:
        return self._lasting.get((call.kind.key, frozenset(batch.spec.unproven))) if batch.spec.unproven else None

    def objection(self, call: Invocation[CallKind], batch: Batch, binding: Binding | None) -> RunAsPython | None:
        """Why each rank must run its own rows instead. A collective call. ``binding`` is ``None`` without a graph."""
        if not batch.spec.unproven:
            return None
        found: _Objection | None = _Objection("it is not one graph")
        if binding:
            comm, own = self._part.context.comm, self._own_objection(call, batch, self._evidence_of(binding.compiled))
            if not agreement.on_any_rank(comm, f"padding the inputs of {self._part.title}", own is not None):
                return None
            found = next(filter(None, comm.gather_objects(own)))
        assert found is not None
        why = RunAsPython(
            f"Ranks pass different lengths of {call.kind.names[min(batch.spec.unproven)[0]]}, and padding them might "
            f"change what {type(self._part.module).__name__} computes: {found.reason}.",
            warns=not call.kind.key.options.is_nested,
            is_local=True,
        )
        if found.is_lasting:
            self._lasting[call.kind.key, frozenset(batch.spec.unproven)] = why
        return why

    def _evidence_of(self, compiled: CompiledCall) -> _Evidence:
        if compiled not in self._evidence:
            self._evidence[compiled] = _Evidence(compiled.request, [compiled.trace.padded or compiled.trace])
        return self._evidence[compiled]

    def _own_objection(self, call: Invocation[CallKind], batch: Batch, evidence: _Evidence) -> _Objection | None:
        own, spec = batch.unpadded_shapes(call.leaves), batch.spec
        if own == batch.shapes or not spec.counts[batch.comm.index]:
            return None
        is_long = all(own[index][dim] > 1 or batch.shapes[index][dim] < 2 for index, dim in spec.unproven)
        trace = self._trace_for(evidence, batch, own) if is_long else None
        if trace is None or trace.bind(batch.shapes) is None:
            return _Objection(f"it takes another path for the lengths of rank {batch.comm.index}")
        proofs, key = evidence.proofs, (id(trace), frozenset(spec.unproven), *spec.padded.items())
        if key not in proofs:
            sizes = (trace.inputs[index].meta["value"].shape[dim] for index, dim in spec.unproven)
            symbols = {symbol for size in sizes for symbol in sympy.sympify(size).free_symbols}
            fills = {trace.inputs[index]: fill for index, fill in spec.padded.items()}
            proofs[key] = self._part.context.compiler.prove_padding(trace, fills, symbols)
        proof = proofs[key]
        if proof.objection:
            return _Objection(proof.objection, is_lasting=True)
        for index in map(trace.inputs.index, proof.flags):
            is_off = call.leaves[index] != 1
            if is_off.ndim != 2 or (is_off[:, 0] | (is_off.sum(1) >= proof.window)).any():
                return _Objection(f"under this {call.kind.names[index]} a query may see no key, and then averages all")
        return None

    def _trace_for(self, evidence: _Evidence, batch: Batch, own: Shapes) -> Trace | None:
        """A trace that covers this rank's own sizes, and if possible the padded ones."""
        traces = evidence.traces
        covering = [trace for trace in traces if trace and trace.bind(own) is not None]
        if not covering and len(traces) < _MAX_TRACES:
            request = evidence.request.resized(own)
            request = dataclasses.replace(request, dynamic=request.dynamic | batch.spec.varying)
            traces.append(self._part.context.compiler.trace_alone(request))
            return traces[-1]
        return max(covering, key=lambda trace: trace.bind(batch.shapes) is not None, default=None)

    def trim(self, outputs: list[Tensor], call: Invocation[CallKind], batch: Batch, binding: Binding) -> None:
        """Cut the outputs back to the sizes that this rank's own inputs give."""
        compiled, own = binding.compiled, batch.unpadded_shapes(call.leaves)
        if own == batch.shapes:
            return
        context, trace, values = self._part.context, compiled.trace, _symbol_values(compiled.trace, own)
        if values is None and (other := self._trace_for(self._evidence_of(compiled), batch, own)):
            trace, values = other, other.bind(own)
        if values is None:
            shapes = compiled.output_shapes(own) or ()
        else:
            metas = (node.meta["value"] for node in trace.joint.outputs)
            shapes = tuple(tuple(max(evaluate(size, values), 0) for size in meta.shape) for meta in metas)
        if len(shapes) != len(outputs):
            context.warn_once("trim", "Forward does not run on a rank's own lengths, so outputs stay padded.")
            return
        for index, place in enumerate(binding.output_rows):
            if place:
                outputs[index] = trim(outputs[index], shapes[index], place, sum(batch.spec.counts))


def _symbol_values(trace: Trace, shapes: Shapes) -> Hints | None:
    """``None`` if a padded size is no symbol, or shares one with a size that differs from it on this rank."""
    values: dict[Any, int] = {}
    for node, shape in zip(trace.inputs, shapes, strict=True):
        for size, own in zip(node.meta["value"].shape, shape, strict=True):
            if (values.setdefault(size, own) if isinstance(size, sympy.Symbol) else size) != own:
                return None
    return values
