"""``TrainerCalls``: a model's loss as DDP gives it.

``compile`` gives the loss of all ranks' rows together. Trainers expect each rank's own, which they scale, log and
average. In general the Python that computes a loss therefore runs on the rank's own rows, around compiled children.
A model of transformers stays one graph, with its head and loss: that gives each row's term of the loss,
and a rank takes the mean of its own. Its gradients are then DDP's, whatever each rank does to its loss.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from autopar.base.progress import show
from autopar.frontends.integrations.losses import with_loss_shares
from autopar.frontends.integrations.models import keep_one_input_hook, language_models, with_row_weights
from autopar.frontends.integrations.token_scores import scored
from autopar.plan.report.text import briefly
from autopar.runtime.context import ModelContext


class TrainerCalls:
    """Stands around each outermost call into a trainer's model."""

    def __init__(
        self,
        context: ModelContext,
        outputs: tuple[str, ...] | None,
        autocast: Callable[[], AbstractContextManager[Any]],
        convert_outputs: Callable[[Any], Any],
    ) -> None:
        self.outputs = outputs
        """What a call in training returns. Evaluation gets everything."""
        self.shares_count = False
        """Whether ``num_items_in_batch`` counts the tokens of all ranks."""
        self.only_sums_losses = False
        """Whether the trainer's own code is all that sees the loss, and treats it alike on all ranks.

        Each rank may then take an equal share of the total. Knowing that backward brings one number for all rows, the
        head takes its gradients in forward, which saves computing the logits twice.
        """
        self._context, self._autocast, self._convert = context, autocast, convert_outputs
        self._has_shown_plan = False
        self._language_models = language_models(context.model)
        keep_one_input_hook(context.model)

    def __call__(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        is_training = module.training and torch.is_grad_enabled()
        with self._autocast():
            result = self._convert(self._run(run, module, args, kwargs, self.outputs if is_training else None))
        if is_training and not self._has_shown_plan:
            self._has_shown_plan = True
            if self._context.comm.index == 0 and self._context.plans and (plan := self._context.plan):
                show(briefly(plan))
        return result

    def _run(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any], outputs: Any) -> Any:
        context, model = self._context, self._language_models.get(module)
        kwargs = model.without_boundaries(kwargs) if model else kwargs
        is_counted = self.shares_count and kwargs.get("num_items_in_batch") is not None
        is_plain = model is not None and model.has_plain_loss(kwargs)
        wants_whole = context.options.fallback == "whole" or context.comm.size == 1
        if result := scored(functools.partial(run, args, own_losses=not wants_whole), module, kwargs):
            return result
        may_share = is_plain and is_counted and self.only_sums_losses
        wants_rows = not wants_whole or (is_counted and context.comm.size > 1)
        if model and is_plain and model.weighs_rows and wants_rows and not may_share:
            result = run(args, with_row_weights(model.through_loss_function(kwargs)), outputs=outputs)
            model.weighs_rows = result["loss"].ndim == 1
            if model.weighs_rows:
                result["loss"] = result["loss"].mean()
                return result
        if wants_whole or may_share:
            result = run(args, kwargs, outputs=outputs)
            return _with_share(result, context.comm.size) if is_counted and not context.ran_locally else result
        shared = kwargs if model else with_loss_shares(module, kwargs)
        result = run(args, shared, outputs=outputs, own_losses=True)
        if shared is not kwargs and result.get("loss") is not None:
            result["loss"] = result["loss"].mean()
        return result


def _with_share(result: Any, ranks: int) -> Any:
    """With one rank's share of the loss, which a trainer takes by its name or else from the first place."""
    if isinstance(result, dict) and result.get("loss") is not None:
        result["loss"] = result["loss"] / ranks
    elif isinstance(result, tuple | list) and getattr(result[0], "ndim", None) == 0:
        return getattr(result, "_make", type(result))([result[0] / ranks, *result[1:]])
    return result
