"""Further compilations of one forward: for more held memory, more tokens, or a backward from other outputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from collections.abc import Set as AbstractSet
from contextlib import suppress
from itertools import zip_longest

from autopar.base.errors import BackwardError, InfeasibleError
from autopar.ir.identity import forward_digest
from autopar.job.comm import agreement
from autopar.runtime.dispatch.compilation import compile_request
from autopar.runtime.execute.compiled import Binding
from autopar.runtime.fallback import frames
from autopar.runtime.interface import Load, Request

_LOAD_STEPS = 16
"""A load is planned for in such parts of the budget, so that equal children can share a plan."""
_ROOM_TO_GROW = 1.25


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
    cause = "earlier calls hold memory" if any(load) else "backward starts from other outputs, or keeps others"
    cause = "the batch has more tokens than fit its plan" if binding.peak_bytes > first.plan.budget else cause
    cause = "a query sees no key, and reads the padding" if is_blind else cause
    part.context.comm.log.info("Compiling %s again: %s.", part.label, cause)
    like, sight = first.result if first.program.is_random and not is_blind else None, first.request.sight
    request = dataclasses.replace(
        first.request.resized(binding.shapes), load=load, tangents=tangents, retained=retained
    )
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
    part, widths = binding.compiled.part, binding.widths

    def planned(widths: Iterable[int]) -> Binding:
        widened = dataclasses.replace(request, widths=tuple(widths))
        return compile_request(part, widened, keeps_shards=False).like(binding)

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
