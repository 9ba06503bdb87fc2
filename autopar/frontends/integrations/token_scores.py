"""TRL's fused head, which scores each labelled token, in the same graph as its model.

TRL's own selects rows by their values, and sums over the batch. Here the graph gives each token's scores, and each rank
takes its own losses from those. Nothing then reads the padding.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar.base.compat.operators import is_traced
from autopar.base.tensors import autocast_dtype
from autopar.frontends.integrations.models import IGNORED, unwrapped_by_peft
from autopar.ops.kernels.scores import STATISTICS, Statistic, token_scores

_SETTINGS = {
    *("original_forward", "text_config", "backbone_attr", "cast_lm_head_to_fp32", "temperature"),
    *("final_logit_softcapping", "logit_scale", "outputs", "vocab_size"),
}
"""What the forward that this one stands for is made with. One with other settings is left as it is."""
_FOR_THE_LOSS = ("num_items_in_batch", "router_aux_loss_coef")


def offer_token_scores(root: nn.Module) -> None:
    """Let a model that has the head take ``scores_only``. Do so before it is compiled."""
    model = unwrapped_by_peft(root)
    theirs: Any = getattr(vars(model).get("forward"), "__func__", None)
    if not (isinstance(theirs, types.FunctionType) and theirs.__globals__["__name__"].startswith("trl.")):
        return
    settings = inspect.getclosurevars(theirs).nonlocals

    @functools.wraps(theirs)
    def forward(self: nn.Module, *args: Any, scores_only: bool = False, **kwargs: Any) -> Any:
        if scores_only and any(isinstance(x, Tensor) and is_traced(x) for x in kwargs.values()):
            return _scores(self, settings, args, **kwargs)
        return theirs(self, *args, **kwargs)

    if settings.keys() == _SETTINGS:
        forward.head_settings = settings  # type: ignore[attr-defined]
        model.forward = types.MethodType(forward, model)


def _scores(
    model: Any, settings: Any, args: Any, *, labels: Any = None, shift_labels: Any = None, **kwargs: Any
) -> dict[str, Any]:
    """Backward is expected to start from the outermost entries."""
    del kwargs["fused_lm_head"]
    if getattr(settings["text_config"], "output_router_logits", False):
        kwargs.setdefault("output_router_logits", True)
    found = getattr(model, settings["backbone_attr"])(*args, **{**kwargs, "use_cache": False})
    targets = F.pad(labels, (0, 1), value=IGNORED)[:, 1:] if shift_labels is None else shift_labels
    x, head, counted = found.last_hidden_state, model.get_output_embeddings(), targets != IGNORED
    dtype = torch.float32 if settings["cast_lm_head_to_fp32"] else autocast_dtype(x.device) or x.dtype
    classes, cap, scale = (settings[name] for name in ("vocab_size", "final_logit_softcapping", "logit_scale"))
    layer = x.flatten(0, 1).to(dtype), *(w if w is None else w[:classes].to(dtype) for w in (head.weight, head.bias))
    factors = float(scale / cap if cap else 0), (cap or scale) / settings["temperature"]
    rest = targets.masked_fill(~counted, 0).flatten(), counted.flatten(), *factors
    with torch.no_grad():
        table = token_scores(*layer, *rest, [name in settings["outputs"] for name in STATISTICS])
    columns = [*(Statistic.apply(*layer, table, column, *rest) for column in (0, 1)), *table.unbind(1)[2:]]
    scores = {name: column.view(targets.shape) for name, column in zip(STATISTICS, columns, strict=True)}
    result = {"log_probs": scores.pop("log_probs"), "more": {n: scores[n] for n in scores if n in settings["outputs"]}}
    if kwargs.get("output_router_logits") and found.router_logits:
        routing, mask = [each.view(*targets.shape, -1) for each in found.router_logits], kwargs.get("attention_mask")
        result["routing"] = torch.stack([x if mask is None else x * mask[..., None].to(x.dtype) for x in routing], 2)
    return result


def scored(run: Callable[[dict[str, Any]], Any], module: nn.Module, kwargs: dict[str, Any]) -> Any:
    """The head's output for these keywords, from ``run`` with others. ``None`` if this is no such call."""
    model = unwrapped_by_peft(module)
    settings = kwargs.get("fused_lm_head") and getattr(vars(model).get("forward"), "head_settings", None)
    if not settings or any(kwargs.get(name) is not None for name in ("support_ids", "score_ids")):
        return None
    from trl.trainer.utils import FusedCausalLMOutput

    left_out = (*_FOR_THE_LOSS, "support_ids", "score_ids")
    found = run({**{name: x for name, x in kwargs.items() if name not in left_out}, "scores_only": True})
    is_shifted, (count, factor) = kwargs.get("shift_labels") is not None, map(kwargs.get, _FOR_THE_LOSS)
    if isinstance(found, FusedCausalLMOutput):  # It has run as Python.
        fields = {name: x for name, x in found.items() if name != "loss"}
    else:
        fields = {
            n: x if is_shifted else x[:, :-1] for n, x in (("log_probs", found["log_probs"]), *found["more"].items())
        }
        fields.update({"is_top1": fields["is_top1"] > 0} if "is_top1" in fields else {})
        labels = (kwargs["shift_labels"] if is_shifted else kwargs["labels"][:, 1:]).to(found["log_probs"].device)
        fields["label_mask"] = labels != IGNORED
        if kwargs.get("output_router_logits", getattr(settings["text_config"], "output_router_logits", False)):
            fields["aux_loss"] = _balancing_loss(found, settings["text_config"], kwargs.get("attention_mask"))
    loss = -fields["log_probs"].sum() / (fields["label_mask"].sum().clamp(min=1) if count is None else count)
    if "aux_loss" in fields:
        factor = getattr(settings["text_config"], "router_aux_loss_coef", 0.0) if factor is None else factor
        loss = loss + factor * fields["aux_loss"]
    return FusedCausalLMOutput(loss=loss, **fields)


def _balancing_loss(found: dict[str, Any], config: Any, mask: Tensor | None) -> Any:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if "routing" not in found:
        return found["log_probs"].new_zeros(())
    layers = found["routing"].flatten(0, 1).unbind(1)
    return load_balancing_loss_func(layers, layers[0].shape[-1], config.num_experts_per_tok, mask)
