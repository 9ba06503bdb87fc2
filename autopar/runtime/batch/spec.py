"""``batch="local"``: from what each rank passes, how the inputs make one batch. Nothing here communicates."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from torch import nn

from autopar.base.errors import OptionError, RankMismatchError, did_you_mean
from autopar.runtime.interface import InputHint, InputHints, Shapes

T = TypeVar("T")


class RankInputs(NamedTuple):
    """The tensors that one rank passes."""

    shapes: Shapes
    checksums: Sequence[int | None] = ()
    """Of those that are cheap to compare."""


@dataclass
class BatchSpec:
    """How the ranks' inputs make one batch. Inputs are given by their numbers."""

    shapes: list[list[int]]
    """What the model sees."""
    counts: tuple[int, ...] = ()
    """Each rank's rows."""
    dims: dict[int, int] = field(default_factory=dict)
    """The dimension of each input that holds the rows."""
    ragged: dict[int, tuple[int, tuple[int, ...]]] = field(default_factory=dict)
    """For an input with counts of its own: their dimension, and each rank's."""
    padded: dict[int, float] = field(default_factory=dict)
    """What fills each input that is shorter on some rank."""
    varying: set[tuple[int, int]] = field(default_factory=set)
    """The inputs and dimensions that are padded or ragged."""
    unproven: set[tuple[int, int]] = field(default_factory=set)
    """Those of them that are padded without the user's word, so that the graph must show it to be harmless."""

    @property
    def ragged_dims(self) -> dict[int, int]:
        return {index: dim for index, (dim, _) in self.ragged.items()}


class InputRoles:
    """What the options and earlier calls say about a module's inputs. That is the same on all ranks."""

    def __init__(
        self,
        module: nn.Module,
        hints: InputHints,
        batch_dims: Mapping[str, int | None] | None = None,
        pad: Mapping[str, float] | None = None,
    ) -> None:
        self.module, self._hints, self._batch_dims, self._pad = module, hints, batch_dims or {}, pad or {}
        self._with_rows: set[str] = set()
        """Inputs that have differed among ranks, or that the graph pairs with such a one."""
        self._ragged: set[str] = set()
        self._without_rows: set[tuple[str, tuple[int, ...]]] = set()
        """Such an input has no rows even when it is as long as the batch."""

    def hint(self, name: str, ndim: int = 0) -> InputHint:
        last = name.rpartition(".")[2]
        return self._hints.get((last, ndim)) or self._hints.get(last) or InputHint()

    def declared_dims(self, names: Sequence[str], shapes: Shapes) -> dict[int, int | None]:
        hinted = (self.hint(name, len(shape)).dim if shape else None for name, shape in zip(names, shapes, strict=True))
        declared: dict[int, int | None] = {index: dim for index, dim in enumerate(hinted) if dim is not None}
        for index, dim in self._by_input("batch_dims", self._batch_dims, names).items():
            ndim = len(shapes[index])
            if dim is not None and not -ndim <= dim < ndim:
                raise OptionError(f"`batch_dims` puts the rows of {names[index]} in dimension {dim}; it has {ndim}.")
            declared[index] = None if dim is None else dim % ndim
        return declared

    def _by_input(self, option: str, given: Mapping[str, T], names: Sequence[str]) -> dict[int, T]:
        """A key is an input's path, or its start or end; or an argument that this call leaves out."""
        found: dict[int, T] = {}
        for key, value in given.items():
            matches = [index for index, name in enumerate(names) if f".{key}." in f".{name}."]
            if not matches and (near := self._misspelt(key, names)) is not None:
                raise OptionError(
                    f"`{option}` names {key!r}, which is no input of this call.{near} "
                    f"The inputs are {', '.join(names) or 'none'}."
                )
            found.update((index, value) for index in matches if names[index] == key or index not in found)
        return found

    def _misspelt(self, key: str, names: Sequence[str]) -> str | None:
        arguments = inspect.signature(self.module.forward).parameters
        if key.partition(".")[0] in arguments or key in self._ragged or self.hint(key, 2) != InputHint():
            return None
        is_open = any("." in name for name in names) or any(p.kind is p.VAR_KEYWORD for p in arguments.values())
        near = did_you_mean(key, [name for name in names if name not in self._batch_dims and name not in self._pad])
        return near if near or not is_open else None

    def infer(
        self,
        names: Sequence[str],
        ranks: Sequence[RankInputs],
        optional: Collection[str] = (),
        floats: Collection[int] = (),
    ) -> BatchSpec:
        """The first input gives the rows, unless it is ragged. Those in ``optional`` were missing on some rank."""
        declared, given = self.declared_dims(names, ranks[0].shapes), self._by_input("pad", self._pad, names)
        hints = [self.hint(name, len(shape)) for name, shape in zip(names, ranks[0].shapes, strict=True)]
        # A hint's fill is an index, such as that of an ignored label.
        fills = {i: hint.fill * (i not in floats) for i, hint in enumerate(hints) if hint.fill is not None} | given
        dims = [declared.get(index, 0 if shape else None) for index, shape in enumerate(ranks[0].shapes)]
        ragged = self._ragged | {name for name in optional if not self.hint(name).is_zero_if_absent}
        has_text = any(hint.fill is not None for hint in hints)

        def unlikeliness(index: int) -> tuple[bool, ...]:
            is_shared = (names[index], tuple(ranks[0].shapes[index])) in self._without_rows
            return names[index] in ragged, has_text and hints[index].is_ragged, is_shared

        refusals = []
        anchors = sorted((index for index, dim in enumerate(dims) if dim is not None), key=unlikeliness)
        for anchor in [*anchors, *[None] * (not anchors)]:
            counts = tuple(0 if anchor is None else rank.shapes[anchor][dims[anchor] or 0] for rank in ranks)
            found = BatchSpec([list(shape) for shape in ranks[0].shapes], counts)
            try:
                for index, name in enumerate(names):
                    is_ragged = index != anchor and (name in ragged or hints[index].is_ragged)
                    self._place(found, index, name, ranks, dims[index], index in declared, is_ragged)
                    _pad(found, index, name, ranks, fills.get(index))
            except RankMismatchError as error:
                refusals.append(error)
                if anchor is None or dims[anchor] or anchor not in declared:
                    break
                continue
            found.unproven = _unproven(found, ranks, given, floats)
            return found
        raise refusals[0]

    def _place(
        self,
        found: BatchSpec,
        index: int,
        name: str,
        ranks: Sequence[RankInputs],
        dim: int | None,
        is_declared: bool,
        is_ragged: bool,
    ) -> None:
        shapes = [tuple(rank.shapes[index]) for rank in ranks]
        sums = [rank.checksums[index] if rank.checksums else None for rank in ranks]
        is_equal = len(set(shapes)) == 1 and len(set(sums) - {None}) <= 1
        counts = tuple(shape[dim] for shape in shapes) if dim is not None else ()
        is_known_without = is_equal and not is_declared and (name, shapes[0]) in self._without_rows
        is_ragged = is_ragged and (name in self._ragged or counts != found.counts)
        if dim is not None and counts == found.counts and not is_ragged and not is_known_without:
            found.dims[index], found.shapes[index][dim] = dim, sum(counts)
        elif dim is not None and is_declared:
            found.ragged[index], found.shapes[index][dim] = (dim, counts), sum(counts)
            found.varying.add((index, dim))
        elif not is_equal:
            what = "length" if len(set(shapes)) > 1 else "values"
            raise RankMismatchError(
                f"Ranks differ in the {what} of {name}: {contrast(shapes if what == 'length' else sums)}. With batch="
                '"local" an input that holds no rows must be equal on all ranks. If it holds rows, or a count of its '
                f'own such as pictures, give their dimension in `batch_dims`: {{"{name}": 0}}.'
            )

    def vouches(self, names: Sequence[str], found: BatchSpec) -> bool:
        """Whether the user's word for one input's padding was taken for another's, of the same lengths."""
        given = self._by_input("pad", self._pad, names)
        return any(place[0] not in given for place in found.varying - found.unproven)

    def unsure(self, names: Sequence[str], found: BatchSpec) -> list[int]:
        """The inputs that hold rows by nothing but their length. A table that all ranks share may be as long."""
        if len(found.dims) < 2 or self._with_rows.issuperset(names[index] for index in found.dims):
            return []
        return [index for index in found.dims if names[index] not in self._with_rows]

    def settle(self, names: Sequence[str], found: BatchSpec, ranks: Sequence[RankInputs]) -> list[int]:
        """Those that are still unsure once the ranks have compared them."""
        declared, unsure = self.declared_dims(names, ranks[0].shapes), self.unsure(names, found)
        for index in unsure:
            if index in declared or len({(rank.shapes[index], rank.checksums[index]) for rank in ranks}) > 1:
                self._with_rows.add(names[index])
        sure = [index for index in found.dims if names[index] in self._with_rows] or list(found.dims)[:1]
        texts = {
            i for i in found.dims if self.hint(names[i], ndim := len(found.shapes[i])).fill is not None and ndim > 1
        }
        return [index for index in unsure if index not in sure and (index not in texts or texts.isdisjoint(sure))]

    def tell(self, name: str, shape: Sequence[int], holds_rows: bool) -> None:
        if holds_rows:
            self._with_rows.add(name)
        else:
            self._without_rows.add((name, tuple(shape)))

    def learn(self, names: Sequence[str], found: BatchSpec) -> bool:
        """Remember what a call showed. Returns whether that is new."""
        before = len(self._ragged) + len(self._without_rows)
        self._ragged.update(names[index] for index in found.ragged)
        others = (index for index in range(len(names)) if index not in found.dims and index not in found.ragged)
        self._without_rows.update((names[index], tuple(found.shapes[index])) for index in others)
        return len(self._ragged) + len(self._without_rows) > before


def _pad(found: BatchSpec, index: int, name: str, ranks: Sequence[RankInputs], fill: float | None) -> None:
    joined = found.ragged[index][0] if index in found.ragged else found.dims.get(index)
    shapes = [rank.shapes[index] for rank in ranks]
    filled = [shape for shape in shapes if joined is None or shape[joined]] or shapes
    for dim in (dim for dim in range(len(shapes[0])) if dim != joined):
        found.shapes[index][dim] = max(shape[dim] for shape in filled)
        if any(shape[dim] != found.shapes[index][dim] for shape in shapes):
            found.padded[index] = fill or 0
            found.varying.add((index, dim))
        if fill is None and len({shape[dim] for shape in filled}) > 1:
            texts = [", ".join("rows" if d == joined else str(n) for d, n in enumerate(shape)) for shape in shapes]
            raise RankMismatchError(
                f"Ranks differ in the length of {name}: {contrast([f'({text})' for text in texts])}. Pad it by "
                f'passing the value that fills it to compile: pad={{"{name}": 0}}. If the rows are in another '
                'dimension, say so in `batch_dims`. With fallback="local", each rank runs its own rows as they are.'
            )


def _unproven(
    found: BatchSpec, ranks: Sequence[RankInputs], given: Collection[int], floats: Collection[int]
) -> set[tuple[int, int]]:
    """The user's word for one input also holds for the indices of the same lengths, such as its labels."""
    filled = [rank for rank, count in zip(ranks, found.counts, strict=True) if count]
    padded = (place for place in found.varying if place[0] in found.padded and place[0] not in found.ragged)
    lengths = {(index, dim): tuple(rank.shapes[index][dim] for rank in filled) for index, dim in padded}
    vouched = {sizes for (index, _), sizes in lengths.items() if index in given}
    return {
        (index, dim)
        for (index, dim), sizes in lengths.items()
        if len(set(sizes)) > 1 and index not in given and (sizes not in vouched or index in floats)
    }


def contrast(values: Sequence[object]) -> str:
    rank = next(rank for rank, value in enumerate(values) if value != values[0])
    return f"{values[0]} on rank 0, but {values[rank]} on rank {rank}"
