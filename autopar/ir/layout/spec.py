"""``ShardingSpec``: the layout of one tensor on a mesh.

A dimension is a product of *factors*, outermost first. Each factor is cut over an ordered list of mesh axes: the
first axis cuts the factor, the next cuts that piece, and so on. A rank holds the product of its pieces. On a
*partial* axis, the ranks hold summands of the tensor. In a pipeline, axis 0 is the *stages*, and only some may hold it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from autopar.base.errors import OptionError
from autopar.ir.layout.sizes import Shape, Size, divide, piece_length, piece_start, product

MeshShape: TypeAlias = tuple[int, ...]
Coordinate: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]
"""The start and length in each dimension."""


class Factor(NamedTuple):
    size: Size | None
    """``None`` where the factor is the whole dimension."""
    axes: tuple[int, ...] = ()


Dim: TypeAlias = tuple[Factor, ...]
WHOLE: Dim = (Factor(None),)

_FORM = "Write one entry per dimension, such as 'S0,R', 'S01,R', 'R,(3R*768S1)' or 'S0,R;P1'."


@dataclass(frozen=True, slots=True, repr=False)
class ShardingSpec:
    """The layout of a tensor: ``ShardingSpec.parse("S0,R")`` splits the rows of a matrix over mesh axis 0."""

    dims: tuple[Dim, ...]
    partial: tuple[int, ...] = ()
    stages: tuple[int, ...] = ()
    """If any, the only coordinates on axis 0 that hold the tensor, each an equal copy. Elsewhere it is empty."""
    _hash: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.dims, self.partial, self.stages)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple]:
        return ShardingSpec, (self.dims, self.partial, self.stages)

    @staticmethod
    def parse(text: str | ShardingSpec) -> ShardingSpec:
        """Read the form that ``str()`` gives. Case and white space do not matter."""
        if isinstance(text, ShardingSpec):
            return text
        if not isinstance(text, str):
            raise OptionError(f"A layout is a ShardingSpec or its text, not {type(text).__name__}. {_FORM}")
        rest, at, holders = re.sub(r"[\s\ufeff]", "", text).upper().partition("@")
        if at and not re.fullmatch(r"[0-9]{1,9}(\+[0-9]{1,9})*", holders):
            raise OptionError(f"Cannot read the stages {holders!r} in the layout {text!r}. Write '@0' or '@0+3'.")
        body, semicolon, tail = rest.partition(";")
        if semicolon and not re.fullmatch(r"P[0-9]+(,?P[0-9]+)*", tail):
            raise OptionError(f"Cannot read {tail!r} in the layout {text!r}. {_FORM}")
        dims = tuple(_parse_dim(entry, text) for entry in body.split(",")) if body else ()
        spec = ShardingSpec(dims, tuple(sorted(int(digit) for digit in re.findall(r"[0-9]", tail))))
        spec = spec.with_stages([int(stage) for stage in holders.split("+")] if at else ())
        used = [*spec.split_axes, *spec.partial, *([0] if at else [])]
        for axis in used:
            if used.count(axis) > 1:
                raise OptionError(f"The layout {text!r} uses mesh axis {axis} twice. Name each axis at most once.")
        return spec

    @staticmethod
    def replicated(ndim: int) -> ShardingSpec:
        return ShardingSpec((WHOLE,) * ndim)

    @staticmethod
    def split(ndim: int, dim: int, axes: Sequence[int]) -> ShardingSpec:
        """Dimension ``dim`` cut over ``axes``, the others whole."""
        return ShardingSpec.replicated(ndim).with_dim(dim, (Factor(None, tuple(axes)),))

    def __str__(self) -> str:
        text = ",".join(_format_dim(dim) for dim in self.dims)
        text += f";P{''.join(map(str, self.partial))}" if self.partial else ""
        return f"{text}@{'+'.join(map(str, self.stages))}" if self.stages else text

    def __repr__(self) -> str:
        return f"ShardingSpec.parse({str(self)!r})"

    @property
    def split_axes(self) -> tuple[int, ...]:
        return tuple(axis for dim in self.dims for factor in dim for axis in factor.axes)

    @property
    def is_replicated(self) -> bool:
        return not self.partial and not self.stages and not self.split_axes

    def with_dim(self, index: int, dim: Dim) -> ShardingSpec:
        dims = list(self.dims)
        dims[index] = dim
        return ShardingSpec(tuple(dims), self.partial, self.stages)

    def with_partial(self, axes: Sequence[int]) -> ShardingSpec:
        return ShardingSpec(self.dims, tuple(sorted(axes)), self.stages)

    def with_stages(self, stages: Iterable[int]) -> ShardingSpec:
        return ShardingSpec(self.dims, self.partial, tuple(sorted(set(stages))))

    def is_held_at(self, coordinate: Coordinate | None) -> bool:
        """Whether that rank is on a stage that holds the tensor."""
        return not self.stages or not coordinate or coordinate[0] in self.stages

    def check(self, shape: Shape, mesh: MeshShape) -> None:
        """Raise ``OptionError`` unless a tensor of this shape can have this layout on the mesh."""
        if len(self.dims) != len(shape):
            raise OptionError(
                f"The layout '{self}' has {len(self.dims)} entries, but the tensor has shape {tuple(shape)}. "
                "Give one entry per dimension."
            )
        for axis in (*self.split_axes, *self.partial):
            if axis >= len(mesh):
                raise OptionError(
                    f"The layout '{self}' names axis {axis}, but mesh {mesh} ends at axis {len(mesh) - 1}."
                )
        if self.stages and self.stages[-1] >= mesh[0]:
            raise OptionError(f"The layout '{self}' names stage {self.stages[-1]}, but mesh {mesh} has {mesh[0]}.")
        for dim, size in zip(self.dims, shape, strict=True):
            if dim[0].size is not None and product(factor.size for factor in dim) != size:
                raise OptionError(f"The factors {_format_dim(dim)} do not multiply to the dimension's size, {size}.")

    def normalized(self, mesh: MeshShape) -> ShardingSpec:
        """The simplest spelling of this layout, without axes of one rank."""
        partial = tuple(axis for axis in self.partial if mesh[axis] > 1)
        stages = self.stages if self.stages and mesh[0] > 1 else ()
        return ShardingSpec(tuple(normalize_dim(dim, mesh) for dim in self.dims), partial, stages)

    def local_shape(self, shape: Shape, mesh: MeshShape, coordinate: Coordinate | None = None) -> Shape:
        """The shape that one rank holds. The default rank, the first of a stage with the tensor, holds the most."""
        if not self.is_held_at(coordinate):
            return empty_shape(len(shape))
        return tuple(
            size if dim == WHOLE else product(length for _, _, length in pieces(dim, size, mesh, coordinate))
            for dim, size in zip(self.dims, shape, strict=True)
        )

    def box(self, shape: Shape, mesh: MeshShape, coordinate: Coordinate) -> Box:
        """Where a rank's part lies in a layout of whole dimensions, if its stage holds the tensor."""
        return tuple(pieces(dim, size, mesh, coordinate)[0][1:] for dim, size in zip(self.dims, shape, strict=True))


def coordinate_of(index: int, mesh: MeshShape) -> Coordinate:
    """Of the rank at this place in mesh order."""
    return tuple(index // math.prod(mesh[axis + 1 :]) % size for axis, size in enumerate(mesh))


def empty_shape(ndim: int) -> tuple[int, ...]:
    """The local shape on a stage that does not hold the tensor. A scalar needs a dimension to be empty in."""
    return (0,) * max(ndim, 1)


def pieces(
    dim: Dim, size: Size, mesh: MeshShape, coordinate: Coordinate | None = None
) -> list[tuple[Size, Size, Size]]:
    """For each factor of a dimension: its full size, and the start and length of one rank's piece."""
    result = []
    for factor in dim:
        full = size if factor.size is None else factor.size
        start, length = 0, full
        for axis in factor.axes:
            index = coordinate[axis] if coordinate else 0
            start, length = start + piece_start(length, mesh[axis], index), piece_length(length, mesh[axis], index)
        result.append((full, start, length))
    return result


def normalize_dim(dim: Sequence[Factor], mesh: MeshShape) -> Dim:
    """Merge each whole factor into the one before it, where that leaves every rank the same elements."""
    merged: list[Factor] = []
    for size, all_axes in dim:
        axes = tuple(axis for axis in all_axes if mesh[axis] > 1)
        if size == 1 and not axes:
            continue
        if merged and not axes and _is_even(merged[-1], mesh):
            merged[-1] = Factor(product((merged[-1].size, size)), merged[-1].axes)
        else:
            merged.append(Factor(size, axes))
    if len(merged) > 1:
        return tuple(merged)
    return (Factor(None, merged[0].axes),) if merged else WHOLE


def _is_even(factor: Factor, mesh: MeshShape) -> bool:
    count = math.prod(mesh[axis] for axis in factor.axes)
    return count == 1 or (factor.size is not None and divide(factor.size, count) is not None)


def _parse_dim(entry: str, text: str) -> Dim:
    if re.fullmatch(r"R|S[0-9]+", entry):
        return (Factor(None, tuple(map(int, entry[1:]))),)
    matches = [re.fullmatch(r"([1-9][0-9]{0,17})(R|S[0-9]+)", part) for part in entry[1:-1].split("*")]
    if entry[:1] + entry[-1:] != "()" or not all(matches):
        raise OptionError(f"Cannot read {entry!r} in the layout {text!r}. {_FORM}")
    return tuple(Factor(int(match[1]), tuple(map(int, match[2][1:]))) for match in matches if match)


def _format_dim(dim: Dim) -> str:
    def mark(factor: Factor) -> str:
        return "S" + "".join(map(str, factor.axes)) if factor.axes else "R"

    def size(factor: Factor) -> str:
        return str(factor.size) if isinstance(factor.size, int) else f"[{factor.size}]"

    return mark(dim[0]) if dim[0].size is None else "(" + "*".join(size(f) + mark(f) for f in dim) + ")"
