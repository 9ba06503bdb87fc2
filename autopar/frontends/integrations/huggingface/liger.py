"""The kernels that Liger puts into transformers' models, as their formulas in torch, which the passes fuse again.

No graph can hold or split the kernels themselves. A formula takes the arguments of its kernel's ``apply``.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.base.compat.operators import is_traced
from autopar.capture.substitutes.experts import routed_experts
from autopar.ops.kernels.library import wide


def _rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0, casting: Any = "llama", *_: Any
) -> Any:
    widened = x if casting in ("none", -1) else x.to(wide(x.dtype))
    normed = widened * (widened.pow(2).mean(-1, keepdim=True) + eps).rsqrt()
    if casting not in ("gemma", 1):
        normed = normed.to(x.dtype)
    elif weight is not None:
        weight = weight.to(normed.dtype)
    return (normed if weight is None else normed * (weight + offset if offset else weight)).to(x.dtype)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight.to(x.dtype), bias if bias is None else bias.to(x.dtype), eps).to(
        x.dtype
    )


def _swiglu(gate: Tensor, up: Tensor, gate_factor: float = 1.0, factor: float = 1.0) -> Tensor:
    out = F.silu(gate if gate_factor == 1 else gate * gate_factor) * up
    return out if factor == 1 else out * factor


def _rope(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, _positions: Any = None, _dim: int = 1,
    rotary_dim: int | None = None,
) -> Any:  # fmt: skip
    """Heads come before positions whatever ``_dim`` says, and only the first half of the tables is read."""
    if cos.ndim not in (2, 3):
        return NotImplemented
    half = (rotary_dim or min(cos.shape[-1], query.shape[-1])) // 2
    cos, sin = (torch.cat([table[..., :half]] * 2, -1).unsqueeze(-3) for table in (cos, sin))

    def turned(x: Tensor) -> Tensor:
        if x.shape[-1] > 2 * half:
            return torch.cat([turned(x[..., : 2 * half]), x[..., 2 * half :]], -1)
        return (x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin).to(x.dtype)

    return turned(query), turned(key)


def _rope_by_sections(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sections: Any, _dim: int = 1) -> Any:
    """Time, height and width each have their own part of the tables."""
    time, height = sections[0], sections[0] + sections[1]
    cos, sin = (torch.cat([x[0, ..., :time], x[1, ..., time:height], x[2, ..., height:]], -1) for x in (cos, sin))
    return _rope(query, key, cos, sin)


def _complex_rope(query: Tensor, key: Tensor, turns: Tensor, *_: Any) -> Any:
    """All rows get the first row's positions."""
    if not turns.is_complex():
        return NotImplemented
    turns = (turns[0] if turns.ndim == 3 else turns)[: query.shape[1], None]
    pairs = ((x, torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))) for x in (query, key))
    return tuple(torch.view_as_real(z * turns).flatten(3).to(x.dtype) for x, z in pairs)


def _cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None = None, ignored: int = -100, z_factor: float = 0.0,
    smoothing: float = 0.0, reduction: str = "mean", cap: float | None = None, returns_z: bool = False,
    returns_accuracy: bool = False, returns_tokens: bool = False, loss_dtype: torch.dtype | None = None,
    in_place: bool = False, *, is_scaled: bool = False,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """The loss, its z term, the accuracy and the predicted tokens. A mean over no tokens is 0."""
    dtype, logits, counted = loss_dtype or logits.dtype, logits.to(wide(logits.dtype)), target != ignored
    logits = (logits / cap).tanh() * cap if cap else logits
    classes, count = target.masked_fill(~counted, 0), counted.sum().clamp(min=1)
    total = count if weight is None else (weight[classes] * counted).sum().clamp(min=torch.finfo(logits.dtype).tiny)
    shares = logits.detach().softmax(1).gather(1, classes[:, None])[:, 0] if is_scaled else None

    def reduced(terms: Tensor, divisor: Tensor) -> Tensor:
        terms = terms if shares is None else terms * shares
        return terms if reduction == "none" else terms.sum() if reduction == "sum" else terms.sum() / divisor

    # Liger may have put itself in the place of F.cross_entropy.
    loss = reduced(torch.ops.aten.cross_entropy_loss(logits, target, weight, 0, ignored, smoothing), total)
    z_loss = reduced(logits.logsumexp(1).square() * z_factor * counted, count) if z_factor or returns_z else None
    tokens = logits.argmax(1).masked_fill(~counted, -1) if returns_accuracy or returns_tokens else None
    accuracy = ((tokens == target) & counted).float() if returns_accuracy else None
    return (
        (loss if z_loss is None else loss + z_loss).to(dtype),
        z_loss.detach().to(dtype) if z_loss is not None and returns_z else None,
        accuracy if accuracy is None or reduction == "none" else accuracy.sum() / count,
        tokens if returns_tokens else None,
    )


def _head_loss(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, class_weights: Tensor | None = None,
    ignored: int = -100, z_factor: float = 0.0, smoothing: float = 0.0, reduction: str = "mean",
    cap: float | None = None, returns_z: bool = False, _sums_dtype: Any = None, is_scaled: bool = False,
    returns_accuracy: bool = False, returns_tokens: bool = False, _kernel: Any = None, _mode: Any = None,
    _chunking: int = 1,
) -> Any:  # fmt: skip
    return _cross_entropy(
        F.linear(x, weight, bias), target, class_weights, ignored, z_factor, smoothing, reduction, cap, returns_z,
        returns_accuracy, returns_tokens, wide(x.dtype), is_scaled=is_scaled,
    )  # fmt: skip


FORMULAS: dict[str, Callable[..., Any]] = {
    "LigerRMSNormFunction": _rms_norm,
    "LigerLayerNormFunction": _layer_norm,
    "LigerSiLUMulFunction": _swiglu,
    "LigerGELUMulFunction": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "LigerReLUSquaredFunction": lambda x: x.relu().square(),
    "LigerRopeFunction": _rope,
    "LigerQwen2VLMRopeFunction": _rope_by_sections,
    "LigerLlama4RopeFunction": _complex_rope,
    "LigerFusedMoEFunction": lambda x, up, down, indices, weights: routed_experts(x, indices, weights, up, down),
    "LigerCrossEntropyFunction": _cross_entropy,
    "LigerFusedLinearCrossEntropyFunction": _head_loss,
}
_DISPATCHED: dict[str, Callable[..., Any]] = {"rope": _rope, "layer_norm": _layer_norm, "cross_entropy": _cross_entropy}
"""Those that its models reach by name, through a choice among kernels that asks the device."""


def is_ligers(function: Any) -> bool:
    return str(getattr(function, "__module__", None)).startswith("liger_kernel.")


@contextmanager
def plain_liger() -> Iterator[None]:
    with ExitStack() as stack:
        for name, formula in FORMULAS.items():
            kernel = getattr(sys.modules.get("liger_kernel.ops"), name, None)
            if kernel and "apply" not in vars(kernel) and is_ligers(kernel.forward) and is_ligers(kernel.backward):
                stack.enter_context(patch.object(kernel, "apply", _apply(kernel, formula)))
        if choice := getattr(sys.modules.get("liger_kernel.backends"), "dispatch", None):
            for name, module in sys.modules.copy().items():
                if name.startswith("liger_kernel.") and vars(module).get("dispatch") is choice:
                    stack.enter_context(patch.object(module, "dispatch", _dispatch(choice)))
        yield


def _by_formula(formula: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``NotImplemented`` for real tensors, and for arguments that a later release has added."""
    if formula is None or not any(map(is_traced, args)):
        return NotImplemented
    try:
        inspect.signature(formula).bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    return formula(*args, **kwargs)


def _apply(kernel: Any, formula: Callable[..., Any]) -> Any:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        result = _by_formula(formula if cls is kernel else None, args, kwargs)
        return super(kernel, cls).apply(*args, **kwargs) if result is NotImplemented else result

    return classmethod(apply)


def _dispatch(choice: Any) -> Callable[..., Any]:
    def dispatch(name: str, *args: Any, **kwargs: Any) -> Any:
        settings = {key: x for key, x in kwargs.items() if key not in ("impl", "backend", "mode")}
        result = _by_formula(_DISPATCHED.get(name), args, settings)
        return choice(name, *args, **kwargs) if result is NotImplemented else result

    return dispatch
