"""``Setup``: how a trainer's models are compiled."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from autopar.base.errors import OptionError
from autopar.frontends import api
from autopar.frontends.compiler import MeshCompiler
from autopar.frontends.integrations.calls import TrainerCalls
from autopar.frontends.integrations.losses import offer_row_terms
from autopar.frontends.integrations.token_scores import offer_token_scores
from autopar.job.mesh import init_mesh
from autopar.plan.options import parse_options
from autopar.runtime.dispatch.redirect import context_of
from autopar.runtime.module import ParallelModule
from autopar.state.optim.master_state import innermost
from autopar.state.optim.sizes import optimizer_states
from autopar.state.parameters.precision import model_dtype

_FOR_ONE_MODEL = ("plan", "pins", "shard_param_frac", "recompute", "tune")


@dataclass
class Setup:
    """The user's options, and what the trainer adds to them."""

    options: Mapping[str, Any]
    precision: str | None = None
    accumulation: int = 1
    backend: str = "eager"
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    convert_outputs: Callable[[Any], Any] = field(default=lambda outputs: outputs)

    def __post_init__(self) -> None:
        given = {name: value for name, value in self.options.items() if name not in ("mesh", "stats")}
        if not isinstance(stats := self.options.get("stats", False), bool):
            raise OptionError(f"`stats` is True or False, not {stats!r}.")
        if parse_options({"batch": "local", "precision": "bf16", **given}).batch != "local":
            raise OptionError('A trainer gives each rank its own rows, so `batch` is "local". Leave it out.')

    def compile(self, model: nn.Module, device: torch.device, ranks: int, trains: bool = True) -> ParallelModule:
        """``model`` as it stands in for DDP. A model that is not trained, such as a reference, has no optimizer."""
        options: dict[str, Any] = {"fallback": "local"}
        if (plan := self.options.get("plan")) is None:
            options.update(accumulation=self.accumulation, backend=self.backend)
        # A model that was loaded in 16 bits computes in its own dtypes, under the trainer's autocast.
        is_wide = all(model_dtype(p) == torch.float32 for p in model.parameters() if p.is_floating_point())
        if plan is None and (is_wide or self.options.get("master_weights") is False):
            options["precision"] = self.precision
        options.update(self.options, batch="local")
        options.pop("stats", None)
        if not trains:
            options = {name: value for name, value in options.items() if name not in _FOR_ONE_MODEL}
            options.update(optimizer_states=0, accumulation=1)
        mesh, outputs = options.pop("mesh", None), options.pop("outputs", None)
        _join(device, ranks)
        offer_token_scores(model)
        if ranks > 1:
            offer_row_terms(model)
        compiled = api.compile_with(model, mesh, None, options, follows_autocast=self.precision is not None)
        if compiled.mesh.size() != ranks:
            raise OptionError(
                f"The trainer runs on {ranks} ranks, and `mesh` has {compiled.mesh.size()}. Use them all."
            )
        context = context_of(compiled.module)
        assert context is not None
        if modeling := sys.modules.get("transformers.modeling_utils"):
            context.plain_trains.add(modeling.PreTrainedModel.train)
        wanted = parse_options({"outputs": outputs}).outputs
        context.around = TrainerCalls(context, wanted, self.autocast, self.convert_outputs)
        return compiled

    def logs(self, model: nn.Module) -> dict[str, float]:
        """What ``stats=True`` adds to a trainer's log."""
        context = context_of(model) if self.options.get("stats") else None
        stats = vars(context.meter.read(context.plan)) if context else {}
        return {f"autopar/{name}": value for name, value in stats.items() if value is not None and stats["steps"]}

    def note_optimizers(self, models: Iterable[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        """Have the plans to come leave room for these optimizers' state, unless the user has said how much."""
        if "optimizer_states" in self.options or self.options.get("plan") is not None:
            return
        for context in filter(None, map(context_of, models)):
            if not context.plans and any(parameter.requires_grad for parameter in context.model.parameters()):
                states = optimizer_states(context.model.parameters(), map(innermost, optimizers))
                context.options = replace(context.options, optimizer_states=states)
                context.compiler = MeshCompiler(context.model, context.comm, context.options)


def calls_of(model: nn.Module) -> TrainerCalls | None:
    """``None`` unless a trainer compiled the model."""
    context = context_of(model)
    return context.around if context and isinstance(context.around, TrainerCalls) else None


def _join(device: torch.device, ranks: int) -> None:
    """A trainer of one process has started no job, and may have been told to stay off the GPU."""
    if not dist.is_initialized() and device.type == "cpu" and torch.cuda.is_available():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if not dist.is_initialized():
        init_mesh()
    if dist.get_world_size() != ranks:
        raise OptionError(
            f"The job has {dist.get_world_size()} ranks, but the trainer counts {ranks}, so each would train on the "
            "same rows. On CPUs, pass use_cpu=True to TrainingArguments, or cpu=True to Accelerator."
        )
