"""``Invocation``: one call of a module, as the runtime's parts hand it to each other."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from autopar.ir.tree import Structure
from autopar.job.comm import agreement
from autopar.runtime.interface import Shapes


class CallOptions(NamedTuple):
    """How a call is made, beyond its arguments."""

    method: str | None
    """The method at which it came in, if calling the module would do more than that method does."""
    outputs: tuple[str, ...] | None = None
    is_nested: bool = False
    """Python that autopar runs makes it."""
    is_whole: bool = True
    """Every rank passes and gets whole tensors."""
    keeps_rows_apart: bool = False
    """Each rank must get what it would from its own rows alone."""


class CallKey(NamedTuple):
    """A call without its sizes."""

    structure: Structure
    leaves: tuple[tuple[torch.dtype, int, bool], ...]
    """For each tensor: dtype, number of dimensions, and whether it needs a gradient."""
    has_grad: bool
    autocast: torch.dtype | None
    is_training: bool
    options: CallOptions


@dataclass(eq=False)
class CallKind:
    """What the calls with one key have in common."""

    key: CallKey
    names: list[str]
    description: str
    """The arguments' structure and their values other than tensors."""

    @functools.cached_property
    def mode_code(self) -> int:
        """Calls that differ in this are different ones, such as an evaluation and the step of training after it."""
        return agreement.digest((self.key.options, self.key.has_grad, self.key.has_grad or self.key.is_training))


Kind_co = TypeVar("Kind_co", bound=CallKind, covariant=True)


class Invocation(NamedTuple, Generic[Kind_co]):
    """The arguments of one call, as this rank passed them."""

    kind: Kind_co
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: Sequence[Tensor]

    @property
    def shapes(self) -> Shapes:
        return tuple([leaf.shape for leaf in self.leaves])

    @property
    def floats(self) -> list[int]:
        return [index for index, leaf in enumerate(self.leaves) if leaf.is_floating_point()]
