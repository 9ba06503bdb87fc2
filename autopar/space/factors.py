"""Find, once for the whole graph, the factors by which each dimension is worth splitting.

Dimensions that rules give the same letter form a *class*. A factored dimension, ``(b s)``, relates three classes; it
cuts its own after ``b``, and cuts travel along such relations. The stretches between a class's cuts are its factors.
Factors that are the same thing in several classes, such as the batch before and after a reshape, form a *strand*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

from networkx.utils import UnionFind

from autopar.ir.layout.sizes import Size, divide, evaluate, product
from autopar.ops.rules.letters import argument, aten
from autopar.ops.rules.options import Split
from autopar.space.nodes import Nodes, Op, Value

MAX_FACTORS = 4
"""Per letter. The largest are kept."""


class Role(Enum):
    ROWS = "the batch's rows"
    RAGGED = "entries that rows have any number of, such as pictures"
    WEIGHT = "a dimension of a layer's weights"
    STREAM = "a dimension of weights that is also a transformer's residual stream"
    ACROSS = "a dimension of weights, cut without regard to its factors"
    SEQUENCE = "the positions that attention runs over"
    EXPERTS = "the experts of a mixture"
    OTHER = "any other"


DATA = (Role.ROWS, Role.RAGGED)
"""What data parallelism splits."""


class Factors:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._parent: list[int] = []
        self._size: list[Size] = []
        self._dims: dict[Value, list[int]] = {}
        self._letters: dict[Op, dict[str, int]] = {}
        self._relations: list[tuple[int, tuple[int, ...]]] = []
        self._fixed: list[int] = []
        for value in nodes.values.values():
            if value.op is None:
                self._dims[value] = [self._new(size) for size in value.meta.shape]
        for op in nodes.all_ops:
            self._relate(op)
        self._links = self._find_links()
        self._factors = self._cut()
        self._strands = self._join_strands()
        self._roles = self._assign_roles()
        self._useless = self._find_useless()
        self._offered: dict[int, tuple[tuple[Size, Size, Role], ...]] = {}
        self._splits: dict[object, tuple[tuple[Split, Role], ...]] = {}
        placeholders = (value for value in self._dims if value.source and value.source.kind != "tangent")
        self._given = {self._find(dim) for value in placeholders for dim in self._dims[value]}

    def splits(self, op: Op) -> tuple[tuple[Split, Role], ...]:
        """Equal ones are one object."""
        if op not in self._splits:
            found = tuple(
                (Split(letter, outer, size), role)
                for letter in op.operator.equation.splittable
                for outer, size, role in self._offer(self._find(self._letters[op][letter]))
            )
            self._splits[op] = self._splits.setdefault(found, found)
        return self._splits[op]

    def has_rows(self, value: Value) -> bool:
        return Role.ROWS in map(self._roles.get, self._strands_of(self._dims[value]))

    def starts_with_rows(self, value: Value) -> bool:
        return Role.ROWS in map(self._roles.get, self._strands_of(self._dims[value][:1]))

    def letters_like(self, op: Op, value: Value) -> list[str]:
        """The letters of a call that run over the same things as the first dimension of some value."""
        strands = self._strands_of(self._dims[value][:1])
        return [letter for letter, each in self._letters[op].items() if strands & self._strands_of([each])]

    def rows_in(self, value: Value, rows: Size) -> tuple[int, Size, Size] | None:
        """The first dimension that carries all the batch's rows, and the sizes (outer, inner) around them."""
        for index, dim in enumerate(map(self._find, self._dims[value])):
            for outer, size in self._factors_of(dim):
                if self._roles.get(self._strands[dim, outer, size]) is Role.ROWS:
                    inner = divide(self._size[dim], product((outer, rows)))
                    if inner is not None:
                        return index, outer, inner
        # The trail ends at an operator that cannot split the rows, and at a batch of one row.
        shape = value.meta.shape
        if shape and shape[0] == rows and not value.weights and not self.has_rows(value):
            return (0, 1, 1) if rows == 1 or self._find(self._dims[value][0]) not in self._given else None
        return None

    def _new(self, size: Size) -> int:
        self._parent.append(len(self._parent))
        self._size.append(size)
        return self._parent[-1]

    def _find(self, dim: int) -> int:
        parent = self._parent
        while parent[dim] != dim:
            parent[dim] = parent[parent[dim]]
            dim = parent[dim]
        return dim

    def _relate(self, op: Op) -> None:
        equation = op.operator.equation
        letters = self._letters[op] = {}
        factored = []
        for value, dims in zip(op.operands, equation.operands, strict=True):
            for dim, names in zip(self._dims[value], dims, strict=True):
                if len(names) > 1:
                    factored.append((dim, names))
                elif not names:
                    if op.is_heavy:
                        self._fixed.append(dim)
                elif (other := letters.setdefault(names[0], dim)) != dim and self._size[other] == self._size[dim]:
                    self._parent[self._find(dim)] = self._find(other)
        for name, size in equation.sizes.items():
            if name not in letters:
                letters[name] = self._new(size)
            if name not in equation.splittable:
                self._fixed.append(letters[name])
        for value in op.values():
            named = list(zip(equation.results[value.index], value.meta.shape, strict=True))
            ids = self._dims[value] = [letters[names[0]] if len(names) == 1 else self._new(n) for names, n in named]
            factored += [(dim, names) for dim, (names, _) in zip(ids, named, strict=True) if len(names) > 1]
        self._relations += [(dim, tuple(letters[name] for name in names)) for dim, names in factored]

    def _find_links(self) -> list[tuple[int, int, Size]]:
        """Each (class, class of one of its letters, size outside that letter)."""
        links: dict[tuple[int, int, Size], None] = {}
        for dim, parts in self._relations:
            outer = 1
            for part in parts:
                links[self._find(dim), self._find(part), outer] = None
                outer = product((outer, self._size[part]))
        return list(links)

    def _cut(self) -> dict[int, list[tuple[Size, Size]]]:
        cuts: dict[int, dict[Size, None]] = {}
        touching = defaultdict(list)
        for link in self._links:
            for dim in link[:2]:
                cuts.setdefault(dim, {1: None, self._size[dim]: None})
                touching[dim].append(link)
        pending = list(self._links)
        while pending:
            whole, part, outer = pending.pop()
            upward = [(whole, product((outer, cut))) for cut in cuts[part]]
            downward = [(part, cut) for cut in (divide(cut, outer) for cut in cuts[whole]) if cut is not None]
            for dim, cut in upward + downward:
                if cut not in cuts[dim] and len(cuts[dim]) < 12 and divide(self._size[dim], cut) is not None:
                    cuts[dim][cut] = None
                    pending += touching[dim]
        return {dim: list(self._stretches(found)) for dim, found in cuts.items()}

    def _stretches(self, cuts: Iterable[Size]) -> Iterator[tuple[Size, Size]]:
        ordered = sorted(cuts, key=lambda cut: evaluate(cut, self._nodes.joint.hints))
        for position, start in enumerate(ordered):
            ends: list[Size] = []
            for end in ordered[position + 1 :]:
                size = divide(end, start)
                if size is not None and all(divide(end, nearer) is None for nearer in ends):
                    ends.append(end)
                    yield start, size

    def _factors_of(self, dim: int) -> list[tuple[Size, Size]]:
        return self._factors.get(dim) or ([] if self._size[dim] == 1 else [(1, self._size[dim])])

    def _join_strands(self) -> UnionFind:
        strands = UnionFind()
        for whole, part, outer in self._links:
            for start, size in self._factors_of(part):
                strands.union((whole, product((outer, start)), size), (part, start, size))
        return strands

    def _strands_of(self, dims: Iterable[int]) -> set[Any]:
        classes = {self._find(dim) for dim in dims}
        return {self._strands[dim, outer, size] for dim in classes for outer, size in self._factors_of(dim)}

    def _assign_roles(self) -> dict[Any, Role]:
        layers = [op for op in self._nodes.ops if not op.backward and (op.is_heavy or op.operator.rule.reads != "all")]
        weights = [
            [self._strands_of([dim]) for dim in self._dims[value]]
            for op in layers
            for value in op.operands
            if value.weights and value.meta.ndim > 1
        ]
        roles = {strand: Role.WEIGHT for dims in weights for strands in dims for strand in strands}
        # Attention is a product of activations alone. The weights around it have heads on one side, and the
        # residual stream on the other.
        attention = (op for op in layers if op.is_heavy and not any(value.weights for value in op.operands))
        heads = self._strands_of(
            dim for op in attention for x, dim in self._letters[op].items() if x not in op.operator.rule.meanings
        )
        for dims in weights:
            if len(dims) == 2 and bool(dims[0] & heads) != bool(dims[1] & heads):
                roles.update(dict.fromkeys(dims[1] if dims[0] & heads else dims[0], Role.STREAM))
        for op in self._nodes.ops:
            for letter, meaning in op.operator.rule.meanings.items():
                roles.update(dict.fromkeys(self._strands_of([self._letters[op][letter]]), Role[meaning.upper()]))
        for strands in self._joined():
            if Role.SEQUENCE in map(roles.get, strands):
                roles = dict.fromkeys(strands, Role.SEQUENCE) | roles
        for role, inputs in ((Role.RAGGED, self._nodes.joint.ragged), (Role.ROWS, self._nodes.joint.rows)):
            given = (self._dims[self._nodes.values[node]][dim] for node, dim in inputs.items())
            roles.update(dict.fromkeys(self._strands_of(given), role))
        return roles

    def _joined(self) -> Iterator[set[Any]]:
        """Strands that are parts of one another, as a picture's tokens and a prompt's are of their sequence."""
        joined = UnionFind()
        for op in (op for op in self._nodes.ops if op.node.target is aten.cat.default and not op.backward):
            cut = [x.op.operands[0] for x in op.operands if x.op and x.op.operator.rule.view == "part"]
            values = [x for x in (op.result, *op.operands, *cut) if x.meta.ndim == op.result.meta.ndim]
            joined.union(*self._strands_of(self._dims[x][argument(op.operator.call, "dim")] for x in values))
        return joined.to_sets()

    def _find_useless(self) -> set[Any]:
        """Strands of weights that some operator cannot split, where a sibling can be: a head's width, beside heads."""
        fixed = self._strands_of(self._fixed)
        useless = set()
        for dim in self._factors:
            strands = {strand for strand in self._strands_of([dim]) if self._roles.get(strand) is Role.WEIGHT}
            if strands - fixed:
                useless |= strands & fixed
        return useless

    def _offer(self, dim: int) -> tuple[tuple[Size, Size, Role], ...]:
        if dim not in self._offered:
            strands = {factor: self._strands[dim, *factor] for factor in self._factors_of(dim)}
            found = [(*f, self._roles.get(s, Role.OTHER)) for f, s in strands.items() if s not in self._useless]
            hints = self._nodes.joint.hints
            largest = sorted(found, key=lambda f: (f[2] not in DATA, -evaluate(f[1], hints)))[:MAX_FACTORS]
            offered = [factor for factor in found if factor in largest]
            if len(strands) > 1 and offered and all(role in (Role.WEIGHT, Role.STREAM) for *_, role in offered):
                # The plain split of a weight, for meshes that no single factor suits, and for pins.
                offered.append((1, self._size[dim], Role.ACROSS))
            self._offered[dim] = tuple(offered)
        return self._offered[dim]
