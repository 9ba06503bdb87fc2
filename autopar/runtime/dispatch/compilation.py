"""Asking the compiler for a module's program, and storing the parameters as its plan says."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from autopar.base.errors import BackwardError, InfeasibleError, TraceError
from autopar.ir import tree
from autopar.ir.identity import forward_digest, graph_digest
from autopar.ir.packing import sight_of
from autopar.ir.trace import Trace
from autopar.ir.tree import Structure
from autopar.job.comm import agreement
from autopar.runtime.context import ModelPart
from autopar.runtime.dispatch.cache import CacheEntry
from autopar.runtime.execute.compiled import Binding, CompiledCall
from autopar.runtime.fallback import frames
from autopar.runtime.interface import Load, Request, Sample, Shapes
from autopar.state.parameters import masters

_MAX_COMPILATIONS = 64
_LOAD_STEPS = 16
"""A load is planned for in such parts of the budget, so that equal children can share a plan."""
_ROOM_TO_GROW = 1.25
_logger = logging.getLogger("autopar")


def for_entry(
    part: ModelPart,
    entry: CacheEntry,
    dims: dict[int, int],
    shapes: Shapes,
    ties: tuple[int, ...],
    *,
    keeps_shards: bool,
    latest: CompiledCall | None = None,
    sample: Sample,
) -> Binding:
    """With ``keeps_shards`` the plan sees only a part of training, and must not replicate parameters.

    Backward is expected to start from the same outputs as that of ``latest`` did.
    """
    context, key = part.context, entry.key
    own = {id(parameter) for parameter in part.module.parameters()}
    others = [parameter for parameter in context.model.parameters() if id(parameter) not in own]
    args, kwargs = arguments(key.structure, key.leaves, shapes, ties)
    request = Request(
        part.module,
        part.name,
        args,
        kwargs,
        is_whole=key.options.is_whole,
        rows=dims,
        ragged=entry.ragged,
        dynamic=frozenset(() if entry.is_static else entry.dynamic),
        reserved_bytes=context.state_bytes(others),
        host_bytes=context.host_bytes(others),
        shared_bytes=context.shared_bytes(),
        tangents=latest.siblings.preferred.request.tangents if latest else None,
        entry=getattr(part.module, key.options.method) if key.options.method else None,
        outputs=key.options.outputs,
        is_minor=bool(part.name) and (not part.is_most or (key.options.is_nested and key.options.is_whole)),
        keeps_rows_apart=key.options.keeps_rows_apart,
        sample=sample,
    )
    with torch.inference_mode(False), torch.set_grad_enabled(key.has_grad):
        binding = _compile(part, request, key.structure, shapes, keeps_shards)
    entry.compiled = [*entry.compiled[1 - _MAX_COMPILATIONS :], binding.compiled]
    return binding


def renewed(entry: CacheEntry, stale: CompiledCall, shapes: Shapes) -> Binding | None:
    """Its program under a new trace, if what has changed leaves the graph as it was. A collective call."""
    context, old = stale.part.context, stale.trace
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(entry.key.has_grad):
            trace = context.compiler.trace(stale.request)
    except TraceError:
        return None
    is_same = _identity(trace) == _identity(old) and stale.has_same_masters() and trace.bind(shapes) is not None
    if agreement.on_any_rank(context.comm, "comparing traces", not is_same):
        return None
    result = dataclasses.replace(stale.result, trace=trace)
    compiled = CompiledCall(stale.part, stale.request, stale.structure, result)
    compiled.is_published, compiled.siblings.may_overrun = stale.is_published, stale.siblings.may_overrun
    entry.compiled = [*entry.compiled[1 - _MAX_COMPILATIONS :], compiled]
    if context.comm.index == 0:
        _logger.info("Its graph is the same, and keeps its plan.")
    return compiled.bind(shapes)


def _identity(trace: Trace) -> Any:
    joint = trace.joint
    parameters = [id(get()) for node, get in trace.state.items() if joint.sources[node].kind == "parameter"]
    return graph_digest(joint), forward_digest(joint), joint.whole_outputs, joint.hints, trace.ties, parameters


def sibling(binding: Binding, load: Load, tangents: AbstractSet[int], retained: AbstractSet[int]) -> Binding:
    """The same call, under this load, for a backward that starts from these outputs. A collective call."""
    first, context = binding.compiled, binding.compiled.part.context
    fitting = (c for c in first.siblings.members if c.tangents.keys() == tangents and c.request.retained == retained)
    fitting = (c for c in fitting if c.request.sight in ((), first.request.sight))
    known = [found.like(binding) for compiled in fitting if (found := compiled.bind(binding.shapes))]
    if found := next((other for other in known if other.bears(load)), None):
        return found
    if not known:
        return sibling(_sibling(binding, Load(), tangents, retained), load, tangents, retained)
    step_bytes = max(first.plan.budget // _LOAD_STEPS, 1)
    for held_bytes in dict.fromkeys((-(-load.held_bytes // step_bytes) * step_bytes, load.held_bytes)):
        try:
            return _sibling(binding, Load(held_bytes, load.accumulates), tangents, retained)
        except InfeasibleError as error:
            refusal = error
    causes = ["the gradients of an earlier backward"] * load.accumulates
    causes += [f"{load.held_bytes:,} bytes that earlier calls hold for their backward"] * bool(load.held_bytes)
    circumstances = f"beside {' and '.join(causes)}" if causes else "with so many tokens"
    message = f"{first.part.title} does not fit {circumstances}. {refusal}"
    if context.options.memory is not None:
        refusal.args = (message,)
        raise refusal
    context.warn_once("load", f"{message} It runs all the same, since `memory` is not given.")
    first.siblings.may_overrun = True
    return known[0]


def keep_padding(binding: Binding) -> None:
    """Prefer a sibling that suits rows in which a query sees no key, and so reads the padding. A collective call."""
    first = binding.compiled
    known = (
        c for c in first.siblings.members if not (c.request.sight or c.request.retained) and c.bind(binding.shapes)
    )
    found = next(known, None) or _sibling(binding, Load(), first.tangents.keys(), frozenset(), is_blind=True).compiled
    first.siblings.preferred = found


def _sibling(
    binding: Binding, load: Load, tangents: AbstractSet[int], retained: AbstractSet[int], *, is_blind: bool = False
) -> Binding:
    first, part = binding.compiled, binding.compiled.part
    if part.context.comm.index == 0:
        cause = "earlier calls hold memory" if any(load) else "backward starts from other outputs, or keeps others"
        cause = "the batch has more tokens than fit its plan" if binding.peak_bytes > first.plan.budget else cause
        cause = "a query sees no key, and reads the padding" if is_blind else cause
        _logger.info("Compiling %s again: %s.", part.name or type(part.module).__name__, cause)
    like, sight = first.result if first.program.is_random and not is_blind else None, first.request.sight
    request = dataclasses.replace(resized(first, binding.shapes), load=load, tangents=tangents, retained=retained)
    with frames.RUNTIME, first.modes.restored(has_grad=bool(first.differentiable)):
        # A hook may have noted something since, which forward does not depend on. Passes shape forward for its
        # backward, so only a trace for the same backward can tell.
        is_other = False
        if agreement.on_any_rank(part.context.comm, "tracing forward again", not first.is_current()):
            again = part.context.compiler.trace(first.request)
            is_other = forward_digest(again.joint) != forward_digest(first.trace.joint)
        if is_other:
            raise BackwardError(
                "This backward starts from other outputs than the last one, so forward must be traced again, but "
                "the model's attributes have changed since it ran. Change them after backward."
            )
        found = _with_room(dataclasses.replace(request, like=like, sight=() if is_blind else sight), binding)
    found.compiled.siblings = first.siblings
    first.siblings.members.append(found.compiled)
    found.compiled.publish()
    return found


def _with_room(request: Request, binding: Binding) -> Binding:
    """A plan for the call's tokens, and if possible for more. One that cuts the rows finer packs them less densely."""
    part, structure, widths = binding.compiled.part, binding.compiled.structure, binding.widths

    def planned(widths: Iterable[int]) -> Binding:
        widened = dataclasses.replace(request, widths=tuple(widths))
        return _compile(part, widened, structure, binding.shapes, False).like(binding)

    with suppress(InfeasibleError):
        roomy = planned(math.ceil(_ROOM_TO_GROW * width) for width in widths) if widths else None
        if roomy and roomy.peak_bytes <= roomy.compiled.plan.budget:
            return roomy
    while (found := planned(widths)).peak_bytes > found.compiled.plan.budget:
        wider = tuple(map(max, zip_longest(widths, found.widths, fillvalue=0)))
        if wider == widths:
            break
        widths = wider
    return found


def resized(compiled: CompiledCall, shapes: Shapes) -> Request:
    """The request for the same call with other shapes."""
    metas, _ = tree.flatten((compiled.request.args, compiled.request.kwargs))
    kinds = [(meta.dtype, meta.ndim, meta.requires_grad) for meta in metas]
    args, kwargs = arguments(compiled.structure, kinds, shapes, tree.ties(metas))
    return dataclasses.replace(compiled.request, args=args, kwargs=kwargs)


def arguments(
    structure: Structure, kinds: Sequence[tuple[torch.dtype, int, bool]], shapes: Shapes, ties: tuple[int, ...]
) -> Any:
    with torch.inference_mode(False):
        metas = [
            torch.empty(shape, dtype=dtype, device="meta", requires_grad=needs)
            for (dtype, _, needs), shape in zip(kinds, shapes, strict=True)
        ]
    tied = [metas[first if shapes[first] == shapes[own] else own] for own, first in enumerate(ties)]
    return tree.unflatten(structure, tied or metas)


def _compile(part: ModelPart, request: Request, structure: Structure, shapes: Shapes, keeps_shards: bool) -> Binding:
    context = part.context
    result = context.compiler.compile(_with_storage(part, request, keeps_shards))
    comm, chosen = context.comm_on(result.program.mesh), result.plan.params
    with torch.no_grad():
        for name, parameter in masters.in_moving_order(part.module, {n for n, p in chosen.items() if p.offload}):
            if not masters.has_fixed_storage(parameter):
                masters.store_as(parameter, comm, chosen[name].storage.normalized(comm.shape), chosen[name].offload)
            masters.fix_storage(parameter, context.number)
    joint = result.trace.joint
    widths = tuple(joint.hints[packing.width] for packing in joint.packings)
    request = dataclasses.replace(request, widths=widths, sight=sight_of(joint.packings))
    binding = (compiled := CompiledCall(part, request, structure, result)).bind(shapes)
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
            spec, offload = masters.provisional_spec(parameter.shape, shape), masters.storage_of(parameter)[1]
            with torch.no_grad():
                masters.store_as(parameter, part.context.comm_on(shape), spec, offload)
    stored = ((name, *masters.storage_of(p), masters.residency_of(p)) for name, p in fixed.items())
    storage = {name: (spec, offload and (residency or True)) for name, spec, offload, residency in stored}
    return dataclasses.replace(request, storage=storage, storage_mesh=shape)


def _is_unsettled(parameter: Tensor) -> bool:
    return not masters.has_fixed_storage(parameter)
