"""The loss of any of transformers' models as a term for each row, so that one graph gives each rank its own.

While such a model is traced, a loss function that reduces over rows keeps them instead. The mean of a rank's terms is
its own loss, and stays so under sums and constant factors. Whatever else is done to the terms is done to their mean.
That couples the rows, and the call then runs as Python, unchanged.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autopar.base.compat.operators import is_traced
from autopar.frontends.integrations.models import IGNORED, is_causal, unwrapped_by_peft
from autopar.ir import tree

_BY_ELEMENT = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)
_SAME_VALUES = ("view", "reshape", "flatten", "squeeze", "contiguous", "to", "long")
_SUMS, _PRODUCTS = ("add", "__add__", "__radd__"), ("mul", "__mul__", "__rmul__")
_TARGETS = (("labels",), ("start_positions", "end_positions"))
"""What a model's losses may be taken against. Positions past a row's end are ignored."""
_OF_THE_FIRST = ("div", "__truediv__", "to", "float")


def offer_row_terms(root: nn.Module) -> None:
    """Let the model take ``row_loss_weights``. Do so before it is compiled."""
    model = unwrapped_by_peft(root)
    is_stock = "forward" not in vars(model) and str(type(model).forward.__module__).startswith("transformers.")
    takes_targets = any(names[0] in inspect.signature(model.forward).parameters for names in _TARGETS)
    if is_stock and takes_targets and not is_causal(model):
        model.forward = types.MethodType(_with_row_terms(model.__class__), model)


def with_loss_shares(module: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords, with each row's factors for a sum and for a mean over each target, if the model takes them."""
    targets, model = _targets(kwargs), unwrapped_by_peft(module)
    is_dict = kwargs.get("return_dict") is not False and getattr(getattr(model, "config", None), "return_dict", False)
    if not (targets and is_dict and hasattr(model.forward, "takes_loss_shares")):
        return kwargs
    rows = torch.full((len(targets[0]),), float(len(targets[0])), device=targets[0].device)
    counts = [(x != IGNORED if len(targets) == 1 else x < kwargs["input_ids"].shape[1]).sum() for x in targets]
    return {**kwargs, "row_loss_weights": torch.stack([rows, *(rows / count for count in counts)], 1)}


def _targets(kwargs: dict[str, Any]) -> list[Tensor]:
    def are_given(names: Sequence[str]) -> bool:
        return all(isinstance(x, Tensor) and x.ndim for x in map(kwargs.get, names))

    names = next(filter(are_given, _TARGETS), ())
    return [kwargs[name] for name in names] if len(names) == 1 or are_given(["input_ids"]) else []


@functools.cache
def _with_row_terms(kind: type[nn.Module]) -> Any:
    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, row_loss_weights: Any = None, **kwargs: Any) -> Any:
        if row_loss_weights is None or not is_traced(row_loss_weights):
            return kind.forward(self, *args, **kwargs)
        with _RowTerms(kwargs, row_loss_weights) as mode:
            result = kind.forward(self, *args, **kwargs)
        for name in [name for name, x in result.items() if name != "loss" and _is_among(x, mode.terms)]:
            result[name] = result[name].mean()
        return result

    forward.takes_loss_shares = True  # type: ignore[attr-defined]
    return forward


def _is_among(x: Any, tensors: list[Tensor]) -> bool:
    return any(x is each for each in tensors)


class _RowTerms(TorchFunctionMode):
    def __init__(self, kwargs: dict[str, Any], shares: Tensor) -> None:
        super().__init__()
        self._targets, self._shares = [[target] for target in _targets(kwargs)], shares
        """Each with the tensors that hold the same values."""
        self._ignored = IGNORED if len(self._targets) == 1 else kwargs["input_ids"].shape[1]
        self.terms: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self.terms:
            leaves, structure = tree.flatten((args, kwargs))
            if taken := [x for x in leaves if _is_among(x, self.terms)]:
                is_linear = name in _SUMS or (len(taken) == 1 and name in _PRODUCTS)
                is_linear = is_linear or (len(taken) == 1 and name in _OF_THE_FIRST and args[0] is taken[0])
                if is_linear and not kwargs and all(_is_among(x, taken) or not x.ndim for x in leaves):
                    self.terms.append(func(*args))
                    return self.terms[-1]
                args, kwargs = tree.unflatten(structure, [x.mean() if _is_among(x, taken) else x for x in leaves])
        if (func is F.cross_entropy or func in _BY_ELEMENT) and (terms := self._loss(func, args, kwargs)) is not None:
            self.terms.append(terms)
            return terms
        result = func(*args, **kwargs)
        for same in self._targets:
            if name in (*_SAME_VALUES, "clamp") and _is_among(args[0], same):
                is_kept = name != "clamp" or (len(self._targets) > 1 and args[1:] == (0, self._ignored))
                same += [result] * is_kept
        return result

    def _loss(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """``None`` unless the target is one of the call's in its own order, so that its rows are known."""
        reduction, rows = kwargs.get("reduction"), self._shares.shape[0]
        is_weighted = any(kwargs.get(name) is not None for name in ("weight", "size_average", "reduce"))
        if len(args) != 2 or is_weighted or reduction not in ("mean", "sum"):
            return None
        is_counted = func is F.cross_entropy and not args[1].is_floating_point()
        is_plain = kwargs.get("ignore_index") == self._ignored if is_counted else args[0].shape == args[1].shape
        column = next((n for n, same in enumerate(self._targets, 1) if _is_among(args[1], same)), None)
        if not is_plain or column is None:
            return None
        each = func(*args, **{**kwargs, "reduction": "none"}).reshape(rows, -1)
        if reduction == "mean" and not is_counted:
            return each.mean(1)
        return (each.sum(1) * self._shares[:, column * (reduction == "mean")]).to(each.dtype)
