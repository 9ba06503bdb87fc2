"""``Wrapper``: a module that stands for another."""

from __future__ import annotations

import math

from torch import nn


class Wrapper(nn.Module):
    """It shows the parameters, buffers and children of ``module`` under their own names."""

    module: nn.Module

    def _spare_host_bytes(self) -> float:
        raise NotImplementedError


def unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Wrapper) else module


def spare_host_bytes(module: nn.Module) -> float:
    """What is left of the ``host_memory`` that was asked for."""
    return module._spare_host_bytes() if isinstance(module, Wrapper) else math.inf
