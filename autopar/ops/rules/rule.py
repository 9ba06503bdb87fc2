"""What a sharding rule says, and the registry of rules.

A rule names the dimensions of an operator's tensors with letters: ``"m k, k n -> m n"``. The operands are the call's
tensors in argument order, lists flattened, keywords last. ``(a b)`` is a dimension made of two factors, ``_`` a
dimension that is never split (broadcast ones among them), and ``...`` stands for leading dimensions that broadcast.

Splitting a letter over a mesh axis splits every tensor that has it. An operand without it is replicated, and a result
without it is a partial sum. A letter may be split unevenly, and by any of its own factors, so a rank's elements need
not be adjacent. A rank whose piece is empty does not run the operator: it returns zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Shape, Size, product
from autopar.ir.layout.spec import Coordinate, Dim, Factor, MeshShape, ShardingSpec, pieces
from autopar.ops.rules.algorithm import Algorithm, Expansion, KernelKind, PartResult

Dims: TypeAlias = tuple[tuple[str, ...], ...]
"""The letters of each dimension of one tensor, outermost first; none for ``_``."""

LocalCall: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Call:
    """An operator call at its global sizes, with a ``TensorMeta`` in place of each tensor."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    operands: tuple[TensorMeta, ...]
    results: tuple[TensorMeta | None, ...]
    count: int | None = None
    """The node's ``meta["count"]``. Only prices may depend on it."""


@dataclass
class Local:
    """One rank's view of a call. Tensors in ``args`` and ``kwargs`` are opaque; sizes may be sympy expressions."""

    call: Call
    rule: Rule
    sizes: Mapping[str, Size]
    factors: Mapping[str, Dim]
    """Of the letters that are split."""
    specs: Sequence[ShardingSpec]
    """Of the operands, then of the results."""
    algorithm: Algorithm[Local] | None
    reconciled: tuple[int, ...]
    """The axes along which the algorithm communicates."""
    mesh: MeshShape
    coordinate: Coordinate
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def at(self, coordinate: Coordinate) -> Local:
        """Another rank's view."""
        return replace(self, coordinate=coordinate)

    def axes(self, letter: str) -> tuple[int, ...]:
        """The axes that split a letter, outermost first."""
        return tuple(axis for factor in self.factors.get(letter, ()) for axis in factor.axes)

    def pieces(self, letter: str) -> list[tuple[Size, Size, Size]]:
        """For each factor of a letter: its full size, and the start and length of this rank's piece."""
        return pieces(self.factors.get(letter, (Factor(None),)), self.sizes[letter], self.mesh, self.coordinate)

    def is_split(self, letter: str) -> bool:
        return letter in self.factors

    def size(self, letter: str) -> Size:
        return product(length for _, _, length in self.pieces(letter))

    def offset(self, letter: str) -> Size:
        """Where this rank's piece of a ``contiguous`` letter starts."""
        if letter not in self.factors:
            return 0
        (_, start, _), *inner = self.pieces(letter)
        return product((start, *(full for full, _, _ in inner)))

    def split_sizes(self) -> dict[str, Size]:
        return {letter: self.size(letter) for letter in self.factors}

    def operand_shape(self, index: int) -> Shape:
        return self.specs[index].local_shape(self.call.operands[index].shape, self.mesh, self.coordinate)

    def result_shape(self, index: int = 0) -> Shape:
        meta = self.call.results[index]
        assert meta is not None
        return self.specs[len(self.call.operands) + index].local_shape(meta.shape, self.mesh, self.coordinate)

    def results(self) -> list[TensorMeta | None]:
        return [meta and TensorMeta(self.result_shape(i), meta.dtype) for i, meta in enumerate(self.call.results)]


@dataclass(frozen=True)
class Rule:
    equation: str | tuple[Sequence[Dims], Sequence[Dims]]
    """The text form, or the letters of the operands and of the results. A result that is no tensor has ``()``."""
    sizes: Mapping[str, Size] = field(default_factory=dict)
    """Sizes of letters that do not follow from the shapes."""
    whole: Sequence[str] = ()
    """Letters that are never split."""
    contiguous: Sequence[str] = ()
    """Letters of which a rank must hold one range, because ``local`` uses their offset."""
    grouped_rows: str | None = None
    """The letter of packed rows, of which a rank must hold whole groups."""
    linear: Sequence[Sequence[int]] = ()
    """Groups of operands that may be partial together, which makes every result partial.

    A product has ``[[0], [1]]``, a sum of two tensors ``[[0, 1]]``, and adding a constant has none.
    """
    added: Sequence[int] = ()
    """Operands, such as a bias, that are added to result 0 once: they are partial wherever it is a partial sum."""
    unaffected: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """For a result, the letters that it lacks and does not sum over: splitting them leaves it replicated."""
    combine: Literal["max", "min", "logsumexp"] | None = None
    """How ranks merge results that lack a split letter, where that is no sum. They do so at once."""
    algorithms: Sequence[Algorithm[Local]] = ()
    """Further ways to run the call, in which ranks communicate."""
    expand: Callable[[Local, Expansion], Sequence[PartResult | None]] | None = None
    """The parts of a run without an algorithm, where shapes alone do not tell what the local call costs."""
    memo: int | None = None
    """A result that holds whatever the rank's parts note for backward, in the size that they state. It is never
    partial and never converted: the call that reads it is split exactly as this one."""
    only_paired: Sequence[str] = ()
    """Letters that are split only as the second of an algorithm's pair."""
    meanings: Mapping[str, Literal["sequence", "experts"]] = field(default_factory=dict)
    """What letters stand for, where a strategy has a degree for that."""
    is_scale: bool = False
    """Its results only choose how numbers are rounded, so each micro-batch may have its own."""
    kind: KernelKind = "matmul"
    """Which of the hardware's rates applies to ``flops``."""
    local: Callable[[Local], LocalCall] | None = None
    """The one call that a rank makes, where the operator's own arguments would not do. It runs split or not.

    Unless the operator is a view, each result must be dense, new memory: later calls may write over it.
    """
    flops: Size = 0
    """Of matrix products, convolutions and attention, at global sizes. Other operators cost their memory traffic."""
    view: Literal["same", "part"] | None = None
    """The results share operand 0's memory: all its elements (reshape, permute, expand), or a part (slice, split)."""
    reads: Literal["all", "result"] = "all"
    """``"result"``: a lookup, which touches about as many bytes as it returns, however large its operands are."""
    scratch: float | Callable[[Sequence[tuple[int, ...]], str], int] = 0.0
    """Temporary memory while the kernel runs, as a multiple of the largest operand or result; or its bytes, from the
    shapes of a rank's operands and results, and the type of its device."""
    reuses: Mapping[int, Callable[..., Any]] = field(default_factory=dict)
    """For an operand, a twin of the local call, with the same arguments, that writes the only result over it.

    Used when the operand is dead, owns its memory, and has the result's shape and dtype.
    """


RuleFunction: TypeAlias = Callable[[Call], Rule | None]
RULES: dict[Any, RuleFunction] = {}


def rule(*targets: Any) -> Callable[[RuleFunction], RuleFunction]:
    """Register a function that gives the rule of a call, or ``None`` if that call must run replicated."""

    def register(function: RuleFunction) -> RuleFunction:
        RULES.update(dict.fromkeys(targets, function))
        return function

    return register
