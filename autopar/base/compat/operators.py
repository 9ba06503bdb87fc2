"""Operators: their schemas, kernels and stand-ins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import _fused_adamw_ as fused_adamw
from torch._ops import OpOverload, OpOverloadPacket

from autopar.base.compat.tracing import disable_dispatch_modes

BatchNormBase = torch.nn.modules.batchnorm._BatchNorm
_STAND_INS = (torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor)


def schema_of(function: object) -> Any:
    """The schema of an operator overload; ``None`` for any other callable."""
    return getattr(function, "_schema", None)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a tracer's stand-in, which has no values."""
    return isinstance(tensor, _STAND_INS)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether ``torch.func`` or forward-mode differentiation is at work on the tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch.autograd.forward_ad._current_level >= 0


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def forget_dispatch(operator: OpOverload) -> None:
    """Make the Python dispatcher look the operator's kernels up again."""
    operator._dispatch_cache.clear()


def with_defaults(operator: OpOverload, args: tuple, kwargs: dict) -> list:
    """Every argument of a call, in the schema's order."""
    rest = operator._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def autograd_inside_kernel() -> torch._C._ForceDispatchKeyGuard:
    """A context in which an operator's kernel can record and differentiate other operators."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def attention_backend(query: torch.Tensor, *args: object, **kwargs: object) -> int:
    """The ``SDPBackend`` number that torch picks on the query's device, for real and fake tensors alike."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA if query.is_cuda else torch._C.DispatchKey.CPU)
    return torch.ops.aten._fused_sdp_choice.default.redispatch(keys, query, *args, **kwargs)


def overloads_of(op: object) -> list[Any]:
    """The overloads behind an overload, a packet or a ``torch.library`` custom operator; none for anything else."""
    op = getattr(op, "_opoverload", op) if not isinstance(op, OpOverloadPacket) else op
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def unfolds_patches(x: Sequence[int], weight: Sequence[int], dtype: torch.dtype, *settings: Any) -> bool:
    """Whether a CPU convolves tensors of these shapes by copying all patches into a matrix."""
    with disable_dispatch_modes():
        tensors = (torch.empty((), dtype=dtype, device="cpu").expand(shape) for shape in (x, weight))
        return "Slow" in torch._C._select_conv_backend(*tensors, None, *settings).name  # type: ignore[arg-type,call-arg]
