"""``Wrapper``: a module that stands for another."""

from __future__ import annotations

from torch import nn


class Wrapper(nn.Module):
    """It shows the parameters, buffers and children of ``module`` under their own names."""

    module: nn.Module

    def spare_host_bytes(self) -> float:
        """What is left of the ``host_memory`` that was asked for."""
        raise NotImplementedError


def unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Wrapper) else module
