"""A model's ``generate`` runs on each rank's own prompts, for as many steps as that rank needs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from autopar.ir import tree
from autopar.job.comm import agreement
from autopar.job.comm.turns import TurnKind
from autopar.job.generators import one_random_stream
from autopar.runtime.context import ModelPart
from autopar.runtime.fallback import eager, gathered
from autopar.runtime.fallback.local import LocalGatherer

_WEIGHTS_SHARE = 0.75
"""Of the budget, what the model's state and its whole weights may take. The rest is for the cache."""


def generate(fallback: eager.Fallback, part: ModelPart, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A method of that name may also be a step of training, so its calls stay compiled while they take gradients."""
    device = part.context.comm.device
    leaves, structure = tree.flatten((args, kwargs))
    if any(leaf.device != device for leaf in leaves):
        args, kwargs = tree.unflatten(structure, [leaf.to(device) for leaf in leaves])
    never_trains, kwargs = part.context.compiler.read_generate(part.module, kwargs)
    with ExitStack() as stack:
        stack.callback(setattr, fallback, "start_generating", None)
        fallback.start_generating = lambda: _start(fallback, part, stack)
        if not torch.is_grad_enabled() or never_trains:
            _start(fallback, part, stack)
        return method(*args, **kwargs)


def _start(fallback: eager.Fallback, part: ModelPart, stack: ExitStack) -> None:
    """Gather as many weights, once, as the budget has room for."""
    context, comm = part.context, part.context.comm
    fallback.start_generating = None
    turn = fallback.server.turn_to_call(part, TurnKind.EVALUATION) if context.options.batch == "local" else None
    is_alone = not agreement.meet(comm, {"step": f"generating with {part.title}"}, turn=turn)
    if not is_alone:
        context.check_filled()
        context.adopt()
        used_bytes = context.state_bytes(context.model.parameters()) + context.backlog.held_bytes()
        used_bytes += 0 if context.options.memory else context.shared_bytes()
        room_bytes = int(context.compiler.budget_bytes() * _WEIGHTS_SHARE) - used_bytes
        fallback.generation_bytes = min(agreement.gather(comm, "making room to generate", room_bytes))
    fallback.server.prepare()
    gatherer = LocalGatherer(context, fallback.server, is_alone=is_alone)
    with torch.no_grad():
        gatherer.fix_all(fallback.generation_bytes)
    if context.options.batch == "global":
        stack.enter_context(one_random_stream(comm))
    stack.enter_context(fallback.locally(part, gatherer))
    stack.enter_context(eager.autocast(context))
    stack.enter_context(gathered.Scope(gatherer, is_outermost=True).running(part.module))
