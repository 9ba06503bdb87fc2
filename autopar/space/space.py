"""``Space``: a graph's groups of options, and the conversions that picking among them implies."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autopar.ir.graph import Joint, TensorMeta
from autopar.ir.identity import digest
from autopar.ir.layout.convert import Converter, Price
from autopar.ir.layout.sizes import Shape
from autopar.ir.layout.spec import Factor, MeshShape, ShardingSpec
from autopar.ir.residency import Residency
from autopar.ops.rules.options import Option
from autopar.space.chunks import Chunks
from autopar.space.grid import Grid
from autopar.space.groups import Groups, Port
from autopar.space.loop import loop_of
from autopar.space.nodes import Op, Read, Value
from autopar.space.recompute import Saving, saving
from autopar.space.signature import Signature
from autopar.space.structure import structure
from autopar.space.uses import only_in_time

NEVER_S = 1.0
"""The price of a step that joins micro-batches, which no path takes."""
PICKING_S = 1e-9
"""Of taking a micro-batch's rows, which the executor does. Above zero, so that paths start from rows already taken."""


class SpaceSettings(NamedTuple):
    """What shapes a space besides its graph and grid."""

    local_batch: bool
    pins: Mapping[str, ShardingSpec]
    estimates: bool
    """``statistics="microbatch"``."""
    staged: Mapping[str, ShardingSpec]
    """Masters that lie on some stages only, where this grid has none and so must fetch them."""


class Conversion(NamedTuple):
    """A conversion that blocks compute. It costs nothing where the two layouts are equal."""

    meta: TensorMeta
    source: Port
    target: Port
    is_weight: bool


class Policy(NamedTuple):
    """How a parameter is kept: ZeRO stages are names for combinations of these."""

    storage: ShardingSpec
    keep: bool = True
    defer: bool = False
    offload: bool = False
    residency: Residency = Residency()

    def crosses_link(self, role: str) -> bool:
        """Whether each "gather" or each "reduce" does."""
        return self.offload and not (self.residency.keeps_copy if role == "gather" else self.residency.keeps_gradient)


@dataclass(frozen=True)
class Bucketing:
    bucket_bytes: int
    prefetch: bool
    """Without it, each parameter is gathered just before its use and each gradient reduced as soon as it exists."""


@dataclass(frozen=True)
class Decisions:
    """A point in the space."""

    picks: Sequence[int]
    """The option of each group."""
    policies: Mapping[str, Policy]
    levels: Sequence[str]
    """The recomputation of each block."""
    bucketing: Bucketing
    chunks: Chunks
    offloaded: frozenset[int]
    """The blocks whose saved activations wait on the host."""
    tiled: frozenset[int]
    """The blocks whose layers run in tiles of positions."""

    def option(self, space: Space, op: Op) -> Option:
        member = space.groups.member[op]
        return member.options[self.picks[member.group]]

    def spec(self, port: Port) -> ShardingSpec:
        return port.specs[0 if port.group is None else self.picks[port.group]]


class Space:
    """Every rank builds the same space from the same graph, so a plan need only name a point in it."""

    def __init__(self, joint: Joint, grid: Grid, settings: SpaceSettings, price: Price) -> None:
        self.joint, self.grid, self.settings, self.mesh, self.hints = joint, grid, settings, grid.axes, joint.hints
        known = structure(joint, grid.is_fine)
        self.nodes, self.factors = known.nodes, known.factors
        self.blocks = known.blocks_with({name: str(spec) for name, spec in settings.pins.items()})
        self.loop = loop_of(known, grid.microbatches > 1, settings.estimates)
        self.runs_ahead = grid.is_scheduled and self.loop.runs_ahead
        """Whether backward runs within the call of forward."""
        self.groups = Groups(known, self.blocks, grid, self.loop, _axis_orders(settings.pins, grid))
        self.signature = Signature(known, grid.shape, settings.local_batch)
        self.given, self.results = self.signature.given, self.signature.results
        """The layouts of placeholders and results, as the graphs see them."""
        self.direct: set[Value | Read] = {*self.given, *self.results, *self.nodes.updates.values()}
        """Those that chunks take and deliver themselves; with several, by rows. The rest is whole, and handled once."""
        if grid.is_scheduled:
            self.direct = set()
            self.given = {value: self._inner_spec(value) for value in self.given}
            self.results = {read: self._inner_spec(read) for read in (*self.results, *self.nodes.updates.values())}
        self.in_use = {parameter: self._in_use(parameter) for parameter in self.nodes.parameters}
        self.conversions = Counter(
            conversion for value in self.nodes.values.values() for conversion in self.conversions_of(value)
        )
        self._price = lambda kind, axis, size: (
            (PICKING_S if kind == "slice" else NEVER_S) if axis == grid.time_axis else price(kind, axis, size)
        )
        self._specs = self._collect_specs()
        self._converters: dict[TensorMeta, Converter] = {}
        self._savings: dict[tuple[int, str], Saving] = {}

    def made(self, value: Value) -> Port:
        if value.op is not None:
            return self.groups.made(value)
        return self.in_use.get(value) or self.groups.port(None, [self.given[value].normalized(self.mesh)])

    def held(self, value: Value) -> Port:
        return self.groups.held(value) if value.op is not None else self.made(value)

    def wanted(self, read: Read) -> Port | None:
        if read.reader is not None:
            return self.groups.wanted(read)
        if read not in self.results:
            return None
        if read not in self.direct:
            return self.groups.leaving(read.base)
        return self.groups.port(None, [self.groups.route(read, self.results[read]).base])

    def conversions_of(self, value: Value) -> Iterator[Conversion]:
        """Within a phase, the first reader from another group converts, and the others start from its copy."""
        if not value.reads:
            return
        made, held, is_weight = self.made(value), self.held(value), bool(value.weights)
        if made is not held:
            yield Conversion(value.meta, made, held, is_weight)
        shares = not is_weight and not (held.group is None and held.specs[0].is_replicated)
        for _, reads in itertools.groupby(sorted(value.reads, key=lambda r: r.backward), key=lambda r: r.backward):
            first = None
            for target in dict.fromkeys(map(self.wanted, reads)):
                if target is None or target is held:
                    continue
                is_foreign = shares and target.group != held.group
                yield Conversion(value.meta, first if first and is_foreign else held, target, is_weight)
                if first is None and is_foreign and not target.may_be_partial:
                    first = target

    def saving(self, block: int, level: str) -> Saving:
        if (block, level) not in self._savings:
            self._savings[block, level] = saving(self.blocks[block], level, self.hints)
        return self._savings[block, level]

    def converter(self, meta: TensorMeta) -> Converter:
        if meta not in self._converters:
            specs = self._specs[meta.shape]
            self._converters[meta] = Converter(
                meta.shape, meta.dtype.itemsize, self.mesh, specs, self._price, self.hints
            )
        return self._converters[meta]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for graphs whose groups mean the same. Dtypes are left out: those of statistics vary by device."""
        members = [
            (str(m.op.node.target), [v.meta.shape for v in m.op.operands], m.group, m.count)
            for m in self.groups.members
        ]
        given = [str(spec) for spec in (*self.signature.given.values(), *self.signature.output_specs)]
        return digest((members, len(self.blocks), given))

    def in_time(self, spec: ShardingSpec) -> ShardingSpec:
        return only_in_time(spec, self.mesh, self.grid.time_axis)

    def _inner_spec(self, end: Value | Read) -> ShardingSpec:
        meta = end.meta if isinstance(end, Value) else end.value.meta
        axes = sorted(range(len(self.mesh)), key=lambda axis: axis != self.grid.time_axis)
        spec = self.signature.rows_spec(meta.shape, self.signature.places.get(end), axes, self.mesh)
        if end not in self.signature.places or self.loop.rows not in (None, self.signature.rows):
            is_direct = False
        elif isinstance(end, Value):
            is_direct = all(
                read.reader is not None
                and read.reader not in self.loop.once
                and self.in_time(self.groups.wanted(read).specs[0]) == self.in_time(spec)
                for read in end.reads
            )
        else:
            is_inside = end.base.op is not None and self.loop.is_inside(end.base)
            route = self.groups.route(end, spec)
            is_direct = is_inside and self.in_time(route.base) == self.groups.leaving(end.base).specs[0]
            is_direct &= all(self.in_time(made.outputs[0]) == self.in_time(needed) for made, needed in route.views)
        self.direct.update([end] if is_direct else [])
        return spec if is_direct else ShardingSpec.replicated(meta.ndim)

    def _in_use(self, parameter: Value) -> Port:
        """A parameter is gathered into the layout that its first reader needs, a float8 scale aside."""
        reads = (read for read in parameter.reads if not (read.reader and read.reader.operator.rule.is_scale))
        first = next(reads, None)
        if first is None or first.reader is None:
            return self.groups.port(None, [ShardingSpec.replicated(parameter.meta.ndim)])
        port = self.groups.wanted(first)
        return self.groups.port(port.group, [spec.with_partial(()) for spec in port.specs])

    def _collect_specs(self) -> dict[Shape, dict[ShardingSpec, None]]:
        ports: dict[tuple[Shape, Port], None] = {}
        for conversion in self.conversions:
            ports[conversion.meta.shape, conversion.source] = ports[conversion.meta.shape, conversion.target] = None
        for value in self.nodes.values.values():
            if value.reads or value.is_parameter:
                ports[value.meta.shape, self.made(value)] = None
        specs: dict[Shape, dict[ShardingSpec, None]] = defaultdict(dict)
        for shape, port in ports:
            specs[shape].update(dict.fromkeys(port.specs))
        for shape in dict.fromkeys(parameter.meta.shape for parameter in self.nodes.parameters):
            stored = storages(shape, self.grid.ranks)
            # A gradient that is summed over several axes may be scattered over one after the other.
            summed = dict.fromkeys(spec.partial for spec in specs[shape] if len(spec.partial) > 1)
            halfway = [s.with_partial(sorted(set(axes) - set(s.split_axes))) for axes in summed for s in stored]
            specs[shape].update(dict.fromkeys([*stored, *halfway]))
        for parameter in self.nodes.parameters:
            if (staged := self.settings.staged.get(parameter.name)) is not None:
                specs[parameter.meta.shape][staged] = None
        for target, read in self.nodes.updates.items():
            if target.is_parameter and read in self.direct:
                routes = (self.groups.route(read, spec) for spec in storages(target.meta.shape, self.mesh))
                specs[read.base.meta.shape].update(dict.fromkeys(route.base for route in routes))
        return specs


def storages(shape: Shape, mesh: MeshShape) -> list[ShardingSpec]:
    """The layouts that a master may have: those that a DTensor carries through optimizers and checkpoints."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    dims = dims[:2] + sorted(dims[2:], key=lambda dim: -shape[dim])[:1]
    found = []
    for chosen in itertools.product(*([None, *dims] if ranks > 1 else [None] for ranks in mesh)):
        axes = [tuple(axis for axis, taken in enumerate(chosen) if taken == dim) for dim in range(len(shape))]
        found.append(ShardingSpec(tuple((Factor(None, on_dim),) for on_dim in axes)))
    return found


def _axis_orders(pins: Mapping[str, ShardingSpec], grid: Grid) -> list[tuple[int, ...]]:
    """Axes split one factor in mesh order, unless a pin asks for another. Micro-batches come first."""
    named = {factor.axes for spec in pins.values() for dim in spec.dims for factor in dim}
    unusual = sorted(axes for axes in named if list(axes) != sorted(axes))
    first = () if grid.time_axis is None else (grid.time_axis,)
    return [(*first, *axes, *(a for a in range(len(grid.shape)) if a not in axes)) for axes in [(), *unusual]]
