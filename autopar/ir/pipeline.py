"""``Pipeline``: a call's stages and micro-batches, and what moves between them. A plain call has one of each.

Each chunk's graphs run once for each micro-batch, on a state of their own. Up to four run once, on every stage and on
the call's state: ``prologue`` before the forwards, ``epilogue`` after them, ``turn`` before the backwards and
``closing`` after them. They see whole tensors. Shapes here are local, and may depend on ``MICROBATCH``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import sympy

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Size
from autopar.ir.layout.spec import ShardingSpec
from autopar.ir.schedules import Action

T = TypeVar("T")
MICROBATCH = sympy.Symbol("microbatch", integer=True, nonnegative=True)
Place = tuple[int, Size, Size]
"""Where a tensor has the batch's rows: a dimension, and the sizes (outer, inner) around them within it."""


class Boundary(NamedTuple):
    """A tensor that the call takes or returns."""

    key: str
    is_backward: bool
    meta: TensorMeta
    """At its global size."""
    spec: ShardingSpec
    """As the caller has it."""
    place: Place | None = None
    """Set if its rows go straight to the micro-batches of ``chunks``, or come from them. Otherwise it is whole."""
    chunks: tuple[int, ...] = ()


class Slice(NamedTuple):
    """A micro-batch's rows of a whole tensor."""

    key: str
    source: str
    place: Place


class Carry(NamedTuple):
    """A tensor of each micro-batch, which are joined into the whole batch's and handed to all stages."""

    key: str
    is_backward: bool
    chunk: int
    meta: TensorMeta
    """Once joined."""
    how: Literal["sum", "max", "min", "logsumexp", "last", "rows"]
    place: Place | None = None
    feeds: str | None = None
    """The buffer that it replaces for the next micro-batch."""


class Gradient(NamedTuple):
    placeholder: str
    makers: tuple[int, ...]
    """The stages that each make a summand."""
    holders: tuple[int, ...]


@dataclass(frozen=True)
class Pipeline:
    stages: int
    chunks: int
    microbatches: int
    schedule: str
    rows: Size
    """The size that micro-batches cut as ``torch.chunk`` does. Empty ones are skipped."""
    runs_ahead: bool
    """The whole schedule runs within the forward call, from an assumed gradient of its one scalar output."""
    underflows: bool
    """It computes in fp16, so the assumed gradient must be near the true one."""
    inputs: tuple[Boundary, ...]
    results: tuple[Boundary, ...]
    slices: Mapping[tuple[int, bool], tuple[Slice, ...]]
    """For a chunk's forward, and for its backward."""
    messages: Mapping[tuple[int, int], Mapping[str, TensorMeta]]
    """What one chunk sends another, by key."""
    carries: tuple[Carry, ...]
    gradients: Mapping[str, Gradient]
    """By parameter name."""
    early: Mapping[int, tuple[tuple[Any, tuple[str, ...]], ...]]
    """For each of this stage's chunks, the gathers to start with the call, each with the keys of its masters."""
    narrowed: Mapping[str, tuple[int, sympy.Symbol]]
    """Empty unless each micro-batch may have its own widths. By key, what it gets with the call's: in which dimension,
    and which width. That is the dimension's innermost factor."""

    @property
    def is_split(self) -> bool:
        """Otherwise nothing has to move: the graphs take inputs and leave results as the caller has them."""
        return self.stages > 1 or self.microbatches > 1

    @property
    def tangents(self) -> list[Boundary]:
        return [end for end in self.inputs if end.is_backward]


def whole_call(loop: Callable[[tuple[str, ...]], Iterable[T]], runs_ahead: bool) -> list[list[Action | T]]:
    """What a stage does when forward is called, and when backward is. ``loop`` gives its actions of certain kinds."""
    prologue, epilogue, turn, closing = map(Action, ("prologue", "epilogue", "turn", "closing"))
    if runs_ahead:
        return [[prologue, turn, *loop(("forward", "backward", "weights")), epilogue, closing]]
    return [[prologue, *loop(("forward",)), epilogue], [turn, *loop(("backward", "weights")), closing]]
