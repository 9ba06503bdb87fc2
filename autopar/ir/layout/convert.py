"""The layout converter: cheapest paths between layouts, over steps that each change one mesh axis."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import networkx as nx

from autopar.ir.layout.sizes import Hints, Shape, Size, divide, evaluate, product
from autopar.ir.layout.spec import Coordinate, Factor, MeshShape, ShardingSpec, normalize_dim, pieces

Kind: TypeAlias = Literal[
    "slice", "mask", "drop", "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast"
]
LOCAL_KINDS = ("slice", "mask", "drop")
"""``slice`` keeps a rank's own piece. ``mask`` makes a replicated tensor partial: zeros on all ranks but the first.
``drop`` leaves the tensor to some stages, and ``broadcast`` brings it back to all."""

Price: TypeAlias = Callable[[Kind, int, int], float]
"""The cost of a step from its kind, its mesh axis and the bytes of the larger of a rank's input and result."""


class Step(NamedTuple):
    kind: Kind
    axis: int
    before: ShardingSpec
    after: ShardingSpec


class Cut(NamedTuple):
    """Local dimension ``dim`` seen as (outer, piece, inner). The pieces of an axis's ranks add up to ``size``."""

    dim: int
    outer: Size
    size: Size
    inner: Size


class Held(NamedTuple):
    """The coordinates on axis 0 that hold a tensor, and its local shape there."""

    stages: tuple[int, ...]
    shape: Shape


class Move(NamedTuple):
    """A step as one rank runs it. Pieces are joined along ``join`` and handed out along ``part``.

    A broadcast's ``join`` says who holds the tensor before, and a drop's ``part`` who does after.
    """

    kind: Kind
    axis: int
    join: Cut | Held | None
    part: Cut | Held | None


@lru_cache(maxsize=65536)
def coarser(spec: ShardingSpec, mesh: MeshShape) -> tuple[tuple[int, int, ShardingSpec], ...]:
    """Each (axis, dimension, layout) that one all-gather reaches. Only a factor's last axis can be gathered."""
    found = []
    for index, dim in enumerate(spec.dims):
        for position, factor in enumerate(dim):
            if factor.axes:
                joined = (*dim[:position], Factor(factor.size, factor.axes[:-1]), *dim[position + 1 :])
                found.append((factor.axes[-1], index, spec.with_dim(index, normalize_dim(joined, mesh))))
    return tuple(found)


@lru_cache(maxsize=65536)
def closure(spec: ShardingSpec, mesh: MeshShape) -> tuple[ShardingSpec, ...]:
    """``spec`` and every layout that gathers and all-reduces reach from it; those that use more axes come first."""
    if spec.stages:
        return (spec, *closure(spec.with_stages(()), mesh))
    found = {spec: None}
    for _, _, parent in coarser(spec, mesh):
        found.update(dict.fromkeys(closure(parent, mesh)))
    for axis in spec.partial:
        found.update(dict.fromkeys(closure(spec.with_partial([a for a in spec.partial if a != axis]), mesh)))
    return tuple(sorted(found, key=lambda s: -len(s.split_axes) - len(s.partial)))


def bytes_sent(kind: Kind, ranks: int, size_bytes: float) -> float:
    """What one rank sends in a step, with the best algorithm."""
    if kind == "broadcast":
        return float(size_bytes) if ranks > 1 else 0.0
    return 0.0 if kind in LOCAL_KINDS else size_bytes * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)


class Converter:
    """Shortest paths among the normalized layouts ``specs`` of one tensor, and their closures.

    A path between two layouts on the same stages stays on them, and the other stages have no part in it. Any other
    path has its broadcast first and its drop last, so that every rank takes every step.
    """

    def __init__(
        self,
        shape: Shape,
        itemsize: int,
        mesh: MeshShape,
        specs: Iterable[ShardingSpec],
        price: Price | None = None,
        hints: Hints | None = None,
    ) -> None:
        self._shape, self._itemsize, self._mesh, self._hints = shape, itemsize, mesh, hints or {}
        self._price = price or (lambda kind, axis, size: 1 + bytes_sent(kind, mesh[axis], size) + size / 100)
        self._given = list(specs)
        self._on_stages: dict[tuple[int, ...], Converter] = {}
        self._specs = list(dict.fromkeys(spec for given in self._given for spec in closure(given, mesh)))
        self._number = {spec: number for number, spec in enumerate(self._specs)}
        self._bytes: dict[ShardingSpec, int] = {}
        self._graph: nx.DiGraph | None = None
        self._searches: dict[ShardingSpec, tuple[dict[int, float], dict[int, list[int]]]] = {}

    def local_bytes(self, spec: ShardingSpec) -> int:
        """The bytes on the rank that holds the most."""
        if spec not in self._bytes:
            local = spec.local_shape(self._shape, self._mesh)
            self._bytes[spec] = self._itemsize * math.prod(evaluate(size, self._hints) for size in local)
        return self._bytes[spec]

    def step_bytes(self, step: Step) -> int:
        return max(self.local_bytes(step.before), self.local_bytes(step.after))

    def costs(self, source: ShardingSpec, targets: Iterable[ShardingSpec]) -> list[float]:
        distances = self._search(source)[0]
        if not source.stages:
            return [distances[self._number[target]] for target in targets]
        inner = self._within(source.stages)
        return [
            inner.costs(source.with_stages(()), [target.with_stages(())])[0]
            if target.stages == source.stages
            else distances[self._number[target]]
            for target in targets
        ]

    def path(self, source: ShardingSpec, target: ShardingSpec) -> tuple[Step, ...]:
        if source == target:
            return ()
        if (stages := source.stages) and target.stages == stages:
            steps = self._within(stages).path(source.with_stages(()), target.with_stages(()))
            return tuple(Step(s.kind, s.axis, s.before.with_stages(stages), s.after.with_stages(stages)) for s in steps)
        stops = self._search(source)[1][self._number[target]]
        assert self._graph is not None
        return tuple(self._graph.edges[edge]["step"] for edge in itertools.pairwise(stops))

    def _within(self, stages: tuple[int, ...]) -> Converter:
        if stages not in self._on_stages:
            specs = [spec.with_stages(()) for spec in self._given if spec.stages == stages]
            self._on_stages[stages] = Converter(
                self._shape, self._itemsize, self._mesh, specs, self._price, self._hints
            )
        return self._on_stages[stages]

    def _search(self, source: ShardingSpec) -> tuple[dict[int, float], dict[int, list[int]]]:
        if self._graph is None:
            self._graph = nx.DiGraph()
            self._graph.add_nodes_from(range(len(self._specs)))
            for step in self._steps():
                weight = self._price(step.kind, step.axis, self.step_bytes(step))
                self._graph.add_edge(self._number[step.before], self._number[step.after], weight=weight, step=step)
        if source not in self._searches:
            self._searches[source] = nx.single_source_dijkstra(self._graph, self._number[source])
        return self._searches[source]

    def _steps(self) -> Iterable[Step]:
        children: dict[tuple[ShardingSpec, int], list[tuple[int, ShardingSpec]]] = defaultdict(list)
        for spec in self._specs:
            if spec.stages:
                yield Step("broadcast", 0, spec, spec.with_stages(()))
                yield Step("drop", 0, spec.with_stages(()), spec)
                continue
            for axis, dim, parent in coarser(spec, self._mesh):
                children[parent, axis].append((dim, spec))
                yield Step("all_gather", axis, spec, parent)
                yield Step("slice", axis, parent, spec)
                if (summands := parent.with_partial((*parent.partial, axis))) in self._number:
                    yield Step("reduce_scatter", axis, summands, spec)
            for axis in spec.partial:
                total = spec.with_partial([a for a in spec.partial if a != axis])
                yield Step("all_reduce", axis, spec, total)
                yield Step("mask", axis, total, spec)
        for (_, axis), siblings in children.items():
            for (dim, spec), (other_dim, other) in itertools.permutations(siblings, 2):
                if dim != other_dim:
                    yield Step("all_to_all", axis, spec, other)


def localize(step: Step, shape: Shape, mesh: MeshShape, coordinate: Coordinate | None) -> Move:
    """What the rank at ``coordinate`` needs to run the step."""
    if step.kind in ("broadcast", "drop"):
        local = step.before.with_stages(()).local_shape(shape, mesh, coordinate)
        before, after = (Held(spec.stages, local) if spec.stages else None for spec in (step.before, step.after))
        return Move(step.kind, step.axis, before, after)
    join, part = (cut_along(spec, step.axis, shape, mesh, coordinate) for spec in (step.before, step.after))
    return Move(step.kind, step.axis, join, part)


def needs_packing(move: Move, mesh: MeshShape) -> bool:
    """Whether the pieces that travel are anything but equal, adjacent ranges of memory."""
    cuts = [cut for cut in (move.join, move.part) if isinstance(cut, Cut) and move.kind not in LOCAL_KINDS]
    return any(cut.dim or cut.outer != 1 or divide(cut.size, mesh[move.axis]) is None for cut in cuts)


@lru_cache(maxsize=4096)
def moves(
    shape: Shape, source: ShardingSpec, target: ShardingSpec, mesh: MeshShape, coordinate: Coordinate
) -> tuple[Move, ...]:
    """One rank's moves between two layouts, along the path that sends the fewest bytes."""
    source, target = source.normalized(mesh), target.normalized(mesh)
    if source.stages == target.stages and not source.is_held_at(coordinate):
        return ()
    path = Converter(shape, 4, mesh, _between(source, target, mesh)).path(source, target)
    return tuple(localize(step, shape, mesh, coordinate) for step in path)


def _between(source: ShardingSpec, target: ShardingSpec, mesh: MeshShape) -> Iterable[ShardingSpec]:
    """The two layouts, and those that take each dimension from one or the other: slicing early saves bytes."""
    yield from (source, target)
    ends = (*closure(source, mesh), *closure(target, mesh))
    for dims in itertools.product(*(dict.fromkeys(spec.dims[i] for spec in ends) for i in range(len(source.dims)))):
        axes = ShardingSpec(dims).split_axes
        if len(set(axes)) == len(axes):
            stages = source.stages if source.stages == target.stages else ()
            yield ShardingSpec(dims, tuple(axis for axis in source.partial if axis not in axes), stages)


def cut_along(
    spec: ShardingSpec, axis: int, shape: Shape, mesh: MeshShape, coordinate: Coordinate | None
) -> Cut | None:
    """Where an axis cuts a rank's tensor; ``None`` if it does not."""
    for index, dim in enumerate(spec.dims):
        for position, factor in enumerate(dim):
            if axis in factor.axes:
                joined = (*dim[:position], Factor(factor.size, factor.axes[:-1]), *dim[position + 1 :])
                lengths = [length for _, _, length in pieces(joined, shape[index], mesh, coordinate)]
                return Cut(index, product(lengths[:position]), lengths[position], product(lengths[position + 1 :]))
    return None
