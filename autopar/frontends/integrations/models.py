"""What the trainers' calls need to know of transformers' models. Other models have none of it."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from autopar.base.compat.calls import has_forward_hooks
from autopar.frontends.integrations.huggingface.liger import is_ligers
from autopar.frontends.integrations.huggingface.scans import has_proven_scans

IGNORED = -100
_LOSSES = "transformers.loss.loss_utils"
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class LanguageModel:
    """A causal language model, whose loss function can also give each row's term."""

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config.get_text_config()
        model.loss_function = _causal_loss
        self.weighs_rows = True
        """False once it is seen not to hand its keywords to the loss function."""
        self._needs_boundaries = not _MASKED_LAYERS.issuperset(getattr(self._config, "layer_types", None) or ()) or any(
            isinstance(module, nn.Conv1d) for module in model.modules()
        )

    def has_plain_loss(self, kwargs: dict[str, Any]) -> bool:
        """Whether the call's loss is the cross-entropy of the next token, and nothing else."""
        labels, routes = kwargs.get("labels"), getattr(self._config, "output_router_logits", False)
        if labels is None or labels.ndim != 2 or self._model.loss_function is not _causal_loss:
            return False
        forward = type(self._model).forward
        is_known = str(forward.__module__).startswith("transformers.") or is_ligers(forward)
        if not is_known or has_forward_hooks(self._model):
            return False
        is_dict = kwargs.get("return_dict") is not False and self._model.config.return_dict
        return is_dict and not kwargs.get("output_router_logits", routes) and not kwargs.get("fused_lm_head")

    def through_loss_function(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Liger's forward passes it by, unless told to make the logits."""
        forward = inspect.unwrap(self._model.forward)
        is_passed_by = is_ligers(forward) and "skip_logits" in inspect.signature(forward).parameters
        return {**kwargs, "skip_logits": False} if is_passed_by and not kwargs.get("return_token_accuracy") else kwargs

    def without_boundaries(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Packing collators list a rank's sequence boundaries for kernels that take them, which no batch could join.

        Attention finds the boundaries in the positions, and our scans in ``seq_idx``.
        """
        rest, attention = (
            {n: x for n, x in kwargs.items() if n not in _BOUNDARIES},
            str(self._config._attn_implementation),
        )
        if len(rest) == len(kwargs) or kwargs.get("position_ids") is None:
            return kwargs
        if attention in ("sdpa", "eager") and not self._needs_boundaries:
            return rest
        if not (attention in ("sdpa", "eager") or "flash" in attention) or not _boundaries_agree(kwargs):
            return kwargs
        if not self._needs_boundaries:
            return rest
        if kwargs.get("seq_idx") is None or not self._has_proven_scans:
            return kwargs
        # Should a scan run as Python after all, its kernel must fail rather than join the documents.
        return {**rest, "seq_idx": kwargs["seq_idx"], "cu_seq_lens_q": "only in seq_idx"}

    @functools.cached_property
    def _has_proven_scans(self) -> bool:
        return has_proven_scans(self._model)


def _boundaries_agree(kwargs: dict[str, Any]) -> bool:
    """Whether one row's documents start at the same places by their list, their positions and their numbers."""
    positions, numbers = kwargs["position_ids"], kwargs.get("seq_idx")
    lists = [kwargs[name] for name in _BOUNDARIES[:2] if kwargs.get(name) is not None]
    if not lists or positions.shape[:-1] != (1,):
        return not lists
    starts = [positions[0] == 0, *(() if numbers is None else [numbers[0].diff(prepend=numbers[0, :1] - 1) != 0])]
    borders = [nn.functional.pad(each.nonzero()[:, 0], (0, 1), value=len(each)).tolist() for each in starts]
    return all(each == borders[0] for each in (*borders, *(x.tolist() for x in lists)))


def language_models(root: nn.Module) -> dict[nn.Module, LanguageModel]:
    """By the module that is called: the model itself, or PEFT's wrapper of it, unless that adds tokens of its own."""
    found = {}
    for module in root.modules():
        if is_causal(model := unwrapped_by_peft(module)):
            found[module] = LanguageModel(model)
    return found


def unwrapped_by_peft(module: Any) -> Any:
    is_wrapper = hasattr(type(module), "get_base_model") and not module.active_peft_config.is_prompt_learning
    return module.get_base_model() if is_wrapper else module


def with_row_weights(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Keywords for which the loss has a term per row, such that their mean on this rank is the rank's own loss."""
    rest = dict(kwargs)
    labels, count = rest["labels"], rest.pop("num_items_in_batch", None)
    if count is None:
        targets = labels[:, 1:] if rest.get("shift_labels") is None else rest["shift_labels"]
        count = (targets != rest.get("ignore_index", IGNORED)).sum()
    return {**rest, "row_loss_weights": torch.full((len(labels),), float(len(labels)), device=labels.device) / count}


def keep_one_input_hook(root: nn.Module) -> None:
    """Enabling checkpointing adds a hook each time, and TRL does so at every step. Each would cost a compilation."""
    for module in root.modules():
        if hasattr(type(module), "enable_input_require_grads"):
            vars(module)["enable_input_require_grads"] = functools.partial(_require_input_gradients, module)


def _require_input_gradients(model: Any) -> None:
    if not getattr(model, "_require_grads_hooks", None):
        type(model).enable_input_require_grads(model)


def is_causal(model: Any) -> bool:
    if _LOSSES not in sys.modules or not isinstance(getattr(type(model), "loss_function", None), property):
        return False
    parameters = inspect.signature(type(model).forward).parameters
    takes_labels = "labels" in parameters and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not takes_labels or not model.can_generate() or getattr(model.config, "is_encoder_decoder", False):
        return False
    return model.loss_function in (sys.modules[_LOSSES].ForCausalLMLoss, _causal_loss)


def _causal_loss(logits: Tensor, labels: Tensor, *args: Any, row_loss_weights: Any = None, **kwargs: Any) -> Tensor:
    from transformers.loss.loss_utils import ForCausalLMLoss

    if row_loss_weights is None:
        return ForCausalLMLoss(logits, labels, *args, **kwargs)
    ignored, targets = kwargs.get("ignore_index", IGNORED), kwargs.get("shift_labels")
    if targets is None:
        targets = nn.functional.pad(labels, (0, 1), value=ignored)[:, 1:]
    losses = nn.functional.cross_entropy(
        logits.float().flatten(0, -2), targets.flatten(), ignore_index=ignored, reduction="none"
    )
    return losses.view(targets.shape).sum(1) * row_loss_weights
