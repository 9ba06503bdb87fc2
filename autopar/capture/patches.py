"""What is changed in torch itself while a model is traced."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from autopar.base.compat.autograd import has_saved_tensors_hooks
from autopar.base.compat.tracing import FakeTensor, disable_dispatch_modes, force_view_replay
from autopar.capture.blame import Refusal
from autopar.capture.fakes import plain_data
from autopar.capture.recorder import Recorder
from autopar.ir.graph import ModuleCall

_TENSOR = torch.tensor


@contextmanager
def patched(model: nn.Module, recorder: Recorder) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(nn.Module, "__call__", _tracked_call(model, recorder)))
        stack.enter_context(patch.object(torch.random, "default_generator", recorder.draws))
        stack.enter_context(patch.object(FakeTensor, "register_hook", _tracked_hook(recorder)))
        stack.enter_context(patch.object(FakeTensor, "data", _tracked_data(recorder)))
        stack.enter_context(patch.object(FakeTensor, "uniform_", _uniform))
        stack.enter_context(patch.object(torch, "tensor", _tensor))
        # It prints a traceback for every error, which we report ourselves.
        stack.enter_context(patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Without this, the backward of a write to a view is expressed with as_strided.
        stack.enter_context(force_view_replay(True))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


@contextmanager
def isolated() -> Iterator[None]:
    """Keep the trace away from the caller's inference mode, dispatch modes and activation checkpoint."""
    with ExitStack() as stack:
        grad_enabled = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        stack.enter_context(disable_dispatch_modes())
        if has_saved_tensors_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        yield


def _tensor(data: Any, **options: Any) -> Tensor:
    """torch's own would fix a varying size at its present value."""
    if not isinstance(data, torch.SymInt):
        return _TENSOR(data, **options)
    return torch.full((), data, **options | {"dtype": options.get("dtype") or torch.int64})  # type: ignore[call-overload]


def _uniform(x: Tensor, *bounds: Any, **options: Any) -> Tensor:
    """torch's own would read bounds that are tensors as numbers, which fixes the sizes that they come from."""
    if options or len(bounds) != 2 or not any(map(torch.is_tensor, bounds)):
        return Tensor.uniform_(x, *bounds, **options)
    low, high = (bound.detach() if torch.is_tensor(bound) else bound for bound in bounds)
    return x.copy_(torch.rand_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) * (high - low) + low)


def _tracked_call(model: nn.Module, recorder: Recorder) -> Any:
    names = {id(module): name for name, module in model.named_modules() if module is not model}
    original, serials, writer = nn.Module.__call__, count(), recorder.writer

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in names:
            return original(module, *args, **kwargs)
        outer = writer.modules
        writer.modules = (*outer, ModuleCall(names[id(module)], type(module).__name__, next(serials)))
        try:
            return original(module, *args, **kwargs)
        finally:
            writer.modules = outer

    return call


def _tracked_hook(recorder: Recorder) -> Any:
    def register_hook(tensor: Tensor, hook: Any) -> Any:
        recorder.alias_of(tensor).is_hooked = True
        return Tensor.register_hook(tensor, hook)

    return register_hook


def _tracked_data(recorder: Recorder) -> property:
    """Assigning to ``data`` reaches no operator."""

    def assign(tensor: Tensor, value: Tensor) -> None:
        if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            raise Refusal("changes the shape or dtype of a tensor by assigning to its data")
        recorder.share(tensor, recorder.alias_of(value))

    return property(plain_data, assign)
