"""Keeps torch's optimizers, gradient clipping and ``GradScaler`` right and fast on autopar's parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autopar.base.compat import patches
from autopar.base.compat.tensors import unscale_and_check_
from autopar.base.errors import OptionError
from autopar.state.optim import quantized, steps
from autopar.state.optim.norms import largest_on_ranks, scale_, total_norm
from autopar.state.parameters import gradients, ownership
from autopar.state.parameters.masters import COUNTERS, current, follow, stored_like
from autopar.state.tensors.dtensors import local_values
from autopar.state.tensors.whole.tensor import WholeDTensor

_NEEDS_PLAIN_TENSORS = ("apex", "bitsandbytes", "deepspeed", "transformer_engine")


def install(module: nn.Module | None = None, *, half_masters: bool = False) -> None:
    """Guard the parameters that ``module`` holds, now or later. ``half_masters``: they are stored in fp16."""
    if module is not None and half_masters:
        ownership.with_half_masters.add(module)
    steps.install()
    patches.install("optimizer step, before", _before_step)
    patches.install("optimizer state", _loaded_state)
    patches.install("total norm", _total_norm)
    patches.install("clip with norm", _clip_with_norm)
    patches.install("unscale", _unscale)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    follow(optimizer)
    gradients.finish_all()
    if not getattr(optimizer, "_autopar_checked", False):
        parameters, name = parameters_of(optimizer), type(optimizer).__name__
        if not ownership.any_owned(parameters):
            return None
        if ownership.any_half_master(parameters):
            raise OptionError(
                f"{name} would keep its state in fp16, since precision='fp16' and master_weights=False. "
                "Wrap it in autopar.MixedPrecisionOptimizer, and call backward and step on that."
            )
        check_kind(optimizer)
    return quantized.redirected(*args, **kwargs) if quantized.library_of(optimizer) else None


def check_kind(optimizer: Optimizer) -> None:
    """Refuse an optimizer that cannot work on shards. Any other steps through operators, which mean whole tensors."""
    kind, reason = type(optimizer), ""
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "bitsandbytes" in libraries and getattr(optimizer, "optimizer_name", "") == "ademamix":
        reason = "keeps two moments in one tensor, which cannot be cut like the parameter"
    elif libraries.intersection(_NEEDS_PLAIN_TENSORS) and not quantized.library_of(optimizer):
        reason = "has kernels that cannot read DTensors"
    elif isinstance(optimizer, torch.optim.SparseAdam):
        reason = "needs sparse gradients, and a compiled model's are dense"
    elif isinstance(optimizer, torch.optim.LBFGS):
        reason = "would keep many copies of the whole model on every rank"
    if reason:
        raise OptionError(
            f"The optimizer {kind.__name__} from {kind.__module__} {reason}. Use another, such as torch.optim.AdamW."
        )
    if quantized.library_of(optimizer) == quantized.BITSANDBYTES:
        optimizer.register_state_dict_post_hook(quantized.with_flat_scales)
    optimizer._autopar_checked = True  # type: ignore[attr-defined]


def _loaded_state(
    original: Callable[..., Tensor], param: Tensor, value: Tensor, param_id: int, param_groups: Any, key: Any = None
) -> Any:
    """``load_state_dict`` would bring every whole tensor to the device. Cut each first."""
    parameter = current(param)
    if isinstance(parameter, WholeDTensor) and key not in COUNTERS:
        if type(value).__module__.startswith("torchao."):
            pieces = quantized.pieces_of(value).items()
            return {name: _loaded_state(original, param, x, param_id, param_groups, name) for name, x in pieces}
        value = stored_like(value, parameter) if value.shape == parameter.shape else value
        if str(key).startswith(quantized.PIECE):  # Torch would cast it to the parameter's dtype.
            return value
    return original(parameter, value, param_id, param_groups, key)


def _as_list(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [current(tensor) for tensor in ([tensors] if isinstance(tensors, Tensor) else tensors)]


def _total_norm(
    original: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    tensors = _as_list(tensors)
    if not ownership.any_owned(tensors):
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    norm = total_norm(tensors, float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The total norm of order {norm_type} of the gradients is non-finite, so they cannot be clipped. "
            "Pass `error_if_nonfinite=False` to scale them by it all the same."
        )
    return norm


def _clip_with_norm(
    original: Callable[..., None],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    parameters = _as_list(parameters)
    if not ownership.any_owned(parameters):
        return original(parameters, max_norm, total_norm, foreach)
    gradients.expect_clipping(parameters)
    norm = total_norm.full_tensor() if isinstance(total_norm, DTensor) else total_norm
    factor = (float(max_norm) / (norm.detach() + 1e-6)).clamp(max=1.0)
    return scale_([grad for parameter in parameters if (grad := parameter.grad) is not None], factor)


def _unscale(
    original: Callable[..., Any],
    scaler: Any,
    optimizer: Optimizer,
    inv_scale: Tensor,
    found_inf: Tensor,
    allow_fp16: bool,
) -> dict[torch.device, Tensor]:
    """Torch shares an overflow only over the axes that split the first gradient. Share it over the whole mesh."""
    if isinstance(optimizer, Optimizer):
        follow(optimizer)
    parameters = parameters_of(optimizer)
    if not ownership.any_owned(parameters):
        return original(scaler, optimizer, inv_scale, found_inf, allow_fp16)
    gradients.finish_all()
    plain = SimpleNamespace(param_groups=[{"params": [p for p in parameters if not isinstance(p, DTensor)]}])
    flags = list(original(scaler, plain, inv_scale, found_inf, allow_fp16).values())
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        if isinstance(parameter, DTensor) and parameter.grad is not None:
            if parameter.grad.dtype is torch.float16 and not allow_fp16:
                raise OptionError("GradScaler cannot unscale fp16 gradients. Use autopar.MixedPrecisionOptimizer.")
            if (grad := local_values(parameter.grad)).numel():
                groups[grad.device, grad.dtype].append(grad)
    for (device, _), grads in groups.items():
        flags.append(found_inf.to(device, copy=True))
        unscale_and_check_(grads, flags[-1], inv_scale.to(device))
    found = torch.stack([found_inf, *(flag.to(found_inf.device) for flag in flags)]).max()
    return {found_inf.device: largest_on_ranks(found, parameters).to(found_inf.device)}
