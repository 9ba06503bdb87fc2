"""One rank's view of a call under an option, and the calls that it makes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autopar.base.compat.operators import schema_of
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Shape, Size, product
from autopar.ir.layout.spec import Coordinate, Dim, Factor, MeshShape, ShardingSpec, pieces
from autopar.ops.rules.algorithm import Algorithm, Expansion, Part
from autopar.ops.rules.rule import Call, Local, LocalCall, Rule


@dataclass
class RankView:
    """The ``Local`` that rules see."""

    call: Call
    rule: Rule
    sizes: Mapping[str, Size]
    factors: Mapping[str, Dim]
    """Of the letters that are split."""
    specs: Sequence[ShardingSpec]
    """Of the operands, then of the results."""
    algorithm: Algorithm[Local] | None
    reconciled: tuple[int, ...]
    mesh: MeshShape
    coordinate: Coordinate
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def at(self, coordinate: Coordinate) -> RankView:
        return replace(self, coordinate=coordinate)

    def axes(self, letter: str) -> tuple[int, ...]:
        return tuple(axis for factor in self.factors.get(letter, ()) for axis in factor.axes)

    def pieces(self, letter: str) -> list[tuple[Size, Size, Size]]:
        return pieces(self.factors.get(letter, (Factor(None),)), self.sizes[letter], self.mesh, self.coordinate)

    def is_split(self, letter: str) -> bool:
        return letter in self.factors

    def size(self, letter: str) -> Size:
        return product(length for _, _, length in self.pieces(letter))

    def offset(self, letter: str) -> Size:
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


def borders_of(local: Local, letter: str, length: Size) -> list[Size]:
    """Where each rank's piece of a ``contiguous`` letter starts, and where the last ends."""
    axes, borders = local.axes(letter), []
    for place in itertools.product(*(range(local.mesh[axis]) for axis in axes)):
        moved = dict(zip(axes, place, strict=True))
        borders.append(local.at(tuple(moved.get(*pair) for pair in enumerate(local.coordinate))).offset(letter))
    return [*borders, length]


def expand(view: RankView, device: torch.device) -> Expansion:
    """The calls that one rank makes: the option's algorithm, or else the local call alone."""

    def own() -> Part:
        return Part(*local_call(view, device), tuple(view.results()), not _is_single(view.call), None)

    expansion = Expansion(own, device)
    add_parts = view.algorithm.expand if view.algorithm else view.rule.expand
    expansion.results = add_parts(view, expansion) if add_parts else expansion.add_own_call()
    return expansion


def local_call(view: RankView, device: torch.device) -> LocalCall:
    """The call that one rank makes on its own pieces."""
    call, rule = view.call, view.rule
    function, args, kwargs = rule.local(view) if rule.local else (call.target, view.args, view.kwargs)
    if not call.operands and _takes_device(function):
        kwargs = {**kwargs, "device": device}
    lengths = list(view.split_sizes().values())
    if all(isinstance(length, int) and length > 0 for length in lengths) or accepts_empty(call, rule):
        return function, args, kwargs
    shapes = [meta and view.result_shape(i) for i, meta in enumerate(call.results)]
    dtypes = [meta.dtype if meta else None for meta in call.results]
    return _unless_empty(function, dtypes, _is_single(call), device), (lengths, shapes, *args), kwargs


def _takes_device(function: Any) -> bool:
    schema = schema_of(function)
    return schema is None or any(argument.name == "device" for argument in schema.arguments)


def _is_single(call: Call) -> bool:
    schema = schema_of(call.target)
    if schema is None:
        return len(call.results) == 1
    return len(schema.returns) == 1 and not isinstance(schema.returns[0].type, torch.ListType)


def accepts_empty(call: Call, rule: Rule) -> bool:
    target = call.target
    if rule.added:
        return target is not torch.ops.aten.convolution.default
    return (
        rule.view is not None
        or target is torch.ops.aten.mm.default
        or torch.Tag.pointwise in getattr(target, "tags", ())
    )


def _unless_empty(
    function: Callable[..., Any], dtypes: Sequence[torch.dtype | None], single: bool, device: torch.device
) -> Callable[..., Any]:
    def unless_empty(lengths: Sequence[int], shapes: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if math.prod(lengths):
            return function(*args, **kwargs)
        zeros = [
            dtype and torch.zeros(shape, dtype=dtype, device=device)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        return zeros[0] if single else zeros

    unless_empty.__name__ = f"{getattr(function, '__name__', 'call').split('.')[0]}_unless_empty"
    unless_empty.guards_empty = True  # type: ignore[attr-defined]
    return unless_empty
