"""The tables of substitutes, and what they share.

A substitute takes every argument of its operator by position. It returns ``NotImplemented`` to leave a call to torch,
which is also how bad arguments get torch's own error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Substitute = TypeVar("Substitute", bound=Callable[..., Any])

OPERATORS: dict[Any, Callable[..., Any]] = {}
METHODS: dict[tuple[type, str], Callable[..., Any]] = {}


INSTALLED: list[torch.library.Library] = []
"""The library that holds the substitutes, while they are in place."""


def replaces(operator: Any) -> Callable[[Substitute], Substitute]:
    def register(function: Substitute) -> Substitute:
        OPERATORS[operator] = function
        return function

    return register


def differentiable_gradients(
    ctx: Any, formula: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Any
) -> tuple[Tensor | None, ...]:
    """A function's backward through its plain formula, for gradients that will be differentiated again.

    ``inputs`` are the function's leading arguments.
    """
    aliases = [x if x is None else x.view_as(x) for x in inputs]  # One tensor may be several of the inputs.
    wanted = [x for x, needed in zip(aliases, ctx.needs_input_grad, strict=False) if needed and x is not None]
    found = iter(torch.autograd.grad(formula(*aliases), wanted, grads, create_graph=True, allow_unused=True))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
