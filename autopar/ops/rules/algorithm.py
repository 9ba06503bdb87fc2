"""Algorithms: ways to run one call in which its ranks communicate, and the parts that such a run consists of.

A rule's equation covers what ranks can do each on their own. An ``Algorithm`` *reconciles* some mesh axes on top of
that: its ranks exchange data while they compute. ``expand`` lists the calls that one rank makes. Code generation
emits them, the simulator follows their memory, and their ``Work`` is the algorithm's price.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import torch

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Size

KernelKind: TypeAlias = Literal["matmul", "attention", "convolution", "memory"]
Parsed = TypeVar("Parsed")


class RuntimeArg(Enum):
    """Arguments that the runtime supplies."""

    COMM = "comm"
    SEED = "seed"
    SHARED_SEED = "shared seed"
    """For draws that all micro-batches of a call share."""
    SUMS = "sums"
    KEPT = "kept"


class Traffic(NamedTuple):
    """``repeats`` equal collectives or messages. The size is the larger of a rank's input and result."""

    kind: Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send"]
    axis: int
    size_bytes: Size
    repeats: int = 1
    is_overlapped: bool = False
    """It runs beside the part's own arithmetic, and costs only what that does not hide."""


class Work(NamedTuple):
    """What a part costs the slowest rank."""

    flops: Size = 0
    moved_bytes: Size = 0
    dtype: torch.dtype = torch.float32
    kind: KernelKind = "memory"
    kernels: int = 1
    """The number of launches that share the flops and bytes."""
    scratch_bytes: Size = 0
    traffic: tuple[Traffic, ...] = ()
    host_waits: int = 0
    """How often the host waits for the device, as it does for a count."""
    results: Size = 0
    """The elements that its products make, if their last waves may be partly idle."""


@dataclass(frozen=True)
class PartResult:
    """Stands for a tensor that an earlier part made. They are numbered in the order of their making."""

    number: int


class Part(NamedTuple):
    function: Callable[..., Any] | str
    """A string names a method of the first argument."""
    args: tuple[Any, ...]
    """The call's own operands, ``PartResult`` tensors, ``RuntimeArg.COMM``, sizes and constants, also within lists."""
    kwargs: dict[str, Any]
    results: tuple[TensorMeta | None, ...]
    """At this rank's sizes. Each is dense, new memory."""
    returns_sequence: bool
    work: Work | None
    """``None`` for the rule's own local call, which is priced as it is without an algorithm."""


class Expansion:
    """The parts of one rank's run, in order. ``own`` is the rule's local call, which an algorithm may add."""

    def __init__(self, own: Callable[[], Part], device: torch.device) -> None:
        self.device = device
        self.parts: list[Part] = []
        self.results: Sequence[PartResult | None] = ()
        self._own, self._count = own, 0

    def add(
        self,
        function: Callable[..., Any] | str,
        *args: Any,
        results: TensorMeta | Sequence[TensorMeta | None],
        work: Work,
    ) -> list[PartResult | None]:
        """Call ``function``, which returns one tensor or, for a sequence of ``results``, a sequence."""
        is_single = isinstance(results, TensorMeta)
        metas = (results,) if isinstance(results, TensorMeta) else tuple(results)
        return self._append(Part(function, args, {}, metas, not is_single, work))

    def add_own_call(self) -> list[PartResult | None]:
        return self._append(self._own())

    def _append(self, part: Part) -> list[PartResult | None]:
        self.parts.append(part)
        first, self._count = self._count, self._count + len(part.results)
        return [PartResult(number) if meta else None for number, meta in enumerate(part.results, first)]


@dataclass(frozen=True, eq=False)
class Algorithm(Generic[Parsed]):
    """It reconciles the axes that split one of ``merges``, or both letters of ``pair`` at once."""

    name: str
    expand: Callable[[Parsed, Expansion], Sequence[PartResult | None]]
    """Adds the parts, and returns the call's results. It runs on every rank, also one whose pieces are empty."""
    merges: Sequence[str] = ()
    """Letters that only this algorithm splits. A result without such a letter comes out complete, not partial."""
    summed: Sequence[int] = ()
    """Results that stay partial sums along the axes that split one of ``merges``."""
    pair: tuple[str, str] | None = None
    """Two letters that one axis splits together, as tokens and experts, or queries and keys. Letters of one size
    are cut alike. A result that has neither is a partial sum."""
    weight_letter: str | None = None
    """The letter of the pair that must be a layer's own dimension of weights, while the other is no weight's."""
    whole: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """For a tensor, counting operands and then results: letters of the pair that reconciled axes leave whole in it."""
    accepts: Callable[[Parsed], bool] | None = None
    """Whether it can run an option. It is asked with the first rank's view."""
