"""Operators that torch expands differently on each device, or into parts that shard badly, traced as ours instead."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.utils import parametrize

from autopar.base.compat.modules import cached_parametrizations
from autopar.base.compat.operators import forget_dispatch, is_traced, is_transformed, unregister, with_defaults
from autopar.capture.substitutes import attention, norms, recurrent, small  # noqa: F401 (they register)
from autopar.capture.substitutes.losses import cross_entropy
from autopar.capture.substitutes.registry import INSTALLED, METHODS, OPERATORS
from autopar.ops.kernels.experts.gates import is_probe

# Autograd's keys come after autocast's, and catch callers in C++ and in Python alike.
_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta")


@contextmanager
def substituted(wide_losses: bool = False) -> Iterator[None]:
    """Within this context, calls on fake tensors use the substitutes. Real tensors are not affected.

    With ``wide_losses``, a loss of half-precision values is returned in fp32.
    """
    with ExitStack() as stack:
        if not INSTALLED:
            loss = partial(cross_entropy, is_wide=wide_losses)
            _install(stack, OPERATORS | {torch.ops.aten.cross_entropy_loss.default: loss})
        yield


def _install(stack: ExitStack, operators: dict[Any, Callable[..., Any]]) -> None:
    library = torch.library.Library("aten", "IMPL")
    stack.callback(unregister, library)
    INSTALLED.append(library)
    stack.callback(INSTALLED.clear)
    for operator, substitute in operators.items():
        for key in _KEYS:
            kernel = _kernel(operator, substitute, torch.library.get_kernel(operator, key))
            library.impl(operator, kernel, key, with_keyset=True)
        forget_dispatch(operator)
        stack.callback(forget_dispatch, operator)
    # The weights in a dropped table would count as results of the call.
    stack.enter_context(patch.object(parametrize, "cached", cached_parametrizations))
    for (owner, name), substitute in METHODS.items():
        original = getattr(owner, name)
        # A method that the user has replaced runs as it is.
        if inspect.isfunction(original) and original.__globals__ is vars(inspect.getmodule(owner)):
            stack.enter_context(patch.object(owner, name, _method(substitute, original)))


def _kernel(operator: Any, substitute: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if any(map(is_traced, tensors)) and not any(is_transformed(x) or is_probe(x) for x in tensors):
            result = substitute(*with_defaults(operator, args, kwargs))
            if result is not NotImplemented:
                return result
        return original.call_boxed(keys, *args, **kwargs)

    return kernel


def _method(substitute: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        result = substitute(*args, **kwargs)
        return original(*args, **kwargs) if result is NotImplemented else result

    return method
