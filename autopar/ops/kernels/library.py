"""The ``autopar::`` operators, which stand for the same work on every device until a kernel runs."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from autopar.base.compat.operators import is_traced
from autopar.ops.kernels.devices import is_rocm

Kernel = Callable[..., Any]
F = TypeVar("F", bound=Kernel)

_FEWEST_TRITON_ELEMENTS = 2**20
"""Below this, a Triton launch costs the host more than it saves the device."""

_LIBRARY = torch.library.Library("autopar", "FRAGMENT")

TRACEABLE: dict[Any, Kernel] = {}
"""The kernel of each operator that a compiler may trace through."""


def define(schema: str, kernel: Kernel, fake: Kernel, *, random: bool = False, traceable: bool = True) -> Any:
    """A new operator. It has no derivative of its own: its substitute's ``autograd.Function`` supplies one."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.nondeterministic_seeded,) if random else ())
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autopar::{name}", fake, lib=_LIBRARY)
    operator = getattr(torch.ops.autopar, name).default
    if traceable:
        TRACEABLE[operator] = kernel
    return operator


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which statistics of ``dtype`` values are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def may_read(x: torch.Tensor) -> bool:
    """A CUDA graph cannot depend on values, so it does all the work."""
    return not is_traced(x) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def counted_rows(counted: torch.Tensor) -> torch.Tensor:
    """The numbers of the rows whose flag is on; of all, where values may not be read."""
    return counted.nonzero().squeeze(1) if may_read(counted) else torch.arange(len(counted), device=counted.device)


def recordable(function: F) -> F:
    """Mark a kernel that communicates as one that a CUDA graph can hold."""
    function.is_recordable = True  # type: ignore[attr-defined]
    return function


def triton_kernels(x: torch.Tensor) -> Any:
    """The module of Triton kernels, or ``None`` if they cannot run on this tensor or would not pay."""
    if not x.is_cuda or is_rocm() or is_traced(x) or x.dtype == torch.float64 or x.numel() < _FEWEST_TRITON_ELEMENTS:
        return None
    return _working_triton_kernels(x.device) if x.device.index == torch.cuda.current_device() else None


@cache
def _working_triton_kernels(device: torch.device) -> Any:
    """Triton may be missing, or unable to build, as on a machine without a C compiler."""
    try:
        from autopar.ops.kernels import triton_kernels as kernels

        kernels.swiglu(*torch.zeros(2, 16, dtype=torch.bfloat16, device=device))
    except Exception as error:
        logging.getLogger("autopar").debug("Running without Triton kernels: %s", error)
        return None
    return kernels
