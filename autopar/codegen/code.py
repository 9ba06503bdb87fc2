"""One rank's program as a list of instructions over local tensors: what the passes work on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from autopar.ir.layout.convert import Move, Step
from autopar.ir.layout.sizes import Hints, Shape, evaluate
from autopar.ir.pipeline import Slice
from autopar.job.comm.transfer import Transfer
from autopar.ops.rules.algorithm import Work
from autopar.ops.rules.options import Option
from autopar.space.chunks import Staging
from autopar.space.nodes import Op, Value
from autopar.space.space import Policy


@dataclass(eq=False, slots=True)
class Register:
    """A local tensor."""

    shape: Shape
    dtype: torch.dtype
    key: str | None = None
    """The entry of the call's state that holds it from the start."""
    view_of: Register | None = None
    """The register that owns its memory."""
    is_dense: bool = True
    """It has each element of that memory exactly once."""

    @property
    def owner(self) -> Register:
        return self.view_of or self

    def size_bytes(self, hints: Hints) -> int:
        sizes = (evaluate(size, hints) for size in self.shape) if hints else self.shape
        return self.dtype.itemsize * math.prod(sizes)


@dataclass(eq=False)
class Resharding:
    """A parameter on its way from storage to use, or its gradient on the way back."""

    parameter: Value
    policy: Policy
    steps: tuple[Step, ...]
    moves: tuple[Move, ...]
    wire_dtype: torch.dtype
    source: Register
    result: Register
    prepare: list[Instruction] = field(default_factory=list)
    """They make ``source``, right before it leaves."""

    @property
    def name(self) -> str:
        return self.parameter.name


Purpose: TypeAlias = Literal["compute", "recompute", "convert", "exchange", "gather", "reduce", "store", "load", "wait"]
STARTS = ("gather", "reduce", "store", "load")
"""Each has one wait. The last two move a saved activation to the host and back."""


class OperatorRun(NamedTuple):
    """One run of an operator, which all of its instructions share."""

    role: Purpose
    inputs: Sequence[Register]
    results: Sequence[Register | None]
    salt: int | None
    """Of its random numbers."""


@dataclass(eq=False, slots=True)
class Instruction:
    role: Purpose
    function: Callable[..., Any] | str
    """A string names a method of the first argument."""
    args: tuple[Any, ...]
    """With ``Slot(i)`` for ``inputs[i]``, members of ``RuntimeArg``, and sympy expressions for sizes that vary."""
    inputs: Sequence[Register]
    outputs: Sequence[Register | None]
    block: int
    kwargs: dict[str, Any] = field(default_factory=dict)
    returns_sequence: bool = False
    op: Op | None = None
    """The operator that it computes or serves."""
    option: Option | None = None
    step: Step | None = None
    output: str | None = None
    """The output of the model that it delivers; of a store or a load, the block that it starts in."""
    reshardings: Sequence[Resharding] = ()
    work: Work | None = None
    """Set on the parts that an algorithm adds to the operator's own call."""
    is_in_place: bool = False
    holds: Sequence[Register] = ()
    """Memory that it keeps alive without reading it."""
    parts: Sequence[Instruction] = ()
    """Of one of Inductor's regions: what it stands for."""
    invocation: OperatorRun | None = None
    tile: Option | None = None
    """The option with one more axis, where it computes only a tile of the positions."""

    @property
    def transfer(self) -> Transfer:
        """Of a gather or a reduction."""
        return self.args[-2]


@dataclass(eq=False)
class Segment:
    """The instructions of one generated graph."""

    kind: str
    """Of the action that runs it."""
    instructions: list[Instruction] = field(default_factory=list)
    exports: dict[str, Register] = field(default_factory=dict)
    gradients: list[str] = field(default_factory=list)
    """The placeholders whose finished gradients are among the exports. Other reductions add to the call's totals."""
    gathers: list[Resharding] = field(default_factory=list)
    reductions: list[Resharding] = field(default_factory=list)
    """Both wait here until ``place_transfers`` makes instructions of them."""

    def reads(self) -> list[Register]:
        """With each register as often as it is read or exported."""
        return [*(register for each in self.instructions for register in each.inputs), *self.exports.values()]


@dataclass
class Code:
    """Segments that share registers, in the order in which they run."""

    segments: list[Segment]

    def instructions(self) -> Iterator[Instruction]:
        return (instruction for segment in self.segments for instruction in segment.instructions)

    def last_uses(self) -> dict[Register, float]:
        """For each owner of memory, the position of the last instruction that needs it; infinite if it is exported."""
        last: dict[Register, float] = {}
        for position, instruction in enumerate(self.instructions()):
            for register in (*instruction.inputs, *instruction.holds):
                last[register.view_of or register] = position
        last.update({register.owner: math.inf for segment in self.segments for register in segment.exports.values()})
        return last


@dataclass
class CallCode:
    """The instructions of a whole call. A plain call has one chunk, and nothing that runs once."""

    staging: Staging
    once: Code
    chunks: dict[int, Code] = field(default_factory=dict)
    slices: dict[tuple[int, bool], tuple[Slice, ...]] = field(default_factory=dict)

    @property
    def codes(self) -> list[Code]:
        return [self.once, *self.chunks.values()]
