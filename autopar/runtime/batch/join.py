"""``batch="local"``: the meeting at which the ranks' inputs become one batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.base.errors import AutoparError, RankMismatchError, TraceError
from autopar.ir import tree
from autopar.ir.layout.spec import MeshShape
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.comm.turns import TurnRequest
from autopar.runtime.batch.optional import RankCall, completed
from autopar.runtime.batch.rows import Rows
from autopar.runtime.batch.spec import BatchSpec, InputRoles, RankInputs, contrast
from autopar.runtime.call import CallKind, Invocation
from autopar.runtime.context import ModelPart
from autopar.runtime.interface import Request, Shapes

_MAX_GUESSES = 4096
_COMPARED_BYTES = 64 << 10
"""Up to this size, a host tensor without rows is compared across ranks at every call."""


class NoProof(RankMismatchError):
    """One batch might give other results than the ranks' own rows, so each must run those."""


class _Count(NamedTuple):
    rest: int
    """A digest of everything about the inputs but their rows."""
    form: int
    """The same, without the lengths of the inputs that hold rows."""
    rows: int


@dataclass(frozen=True)
class Batch:
    """All ranks' inputs to one call."""

    comm: Comm
    spec: BatchSpec
    shapes: Shapes

    def inputs(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """This rank's, padded."""
        leaves = list(leaves)
        for index, fill in self.spec.padded.items():
            x, wanted = leaves[index], self._own_count(index, leaves[index].shape, self.shapes[index])
            if x.shape != wanted:
                room = [amount for n, m in zip(x.shape[::-1], wanted[::-1], strict=True) for amount in (0, m - n)]
                leaves[index] = torch.nn.functional.pad(x, room, value=fill) if x.numel() else x.new_full(wanted, fill)
        return leaves

    def rows(self, mesh: MeshShape, order: tuple[int, ...] = ()) -> Rows:
        return Rows(self.comm, self.spec.counts, mesh, order, self.spec)

    def unpadded_shapes(self, leaves: Sequence[Tensor]) -> Shapes:
        """The shapes that the model would see if all ranks had this one's lengths."""
        shapes = list(self.shapes)
        for index in self.spec.padded.keys() & self.spec.dims.keys():
            shapes[index] = self._own_count(index, shapes[index], leaves[index].shape)
        return tuple(shapes)

    def _own_count(self, index: int, counted: Sequence[int], others: Sequence[int]) -> tuple[int, ...]:
        joined = self.spec.ragged[index][0] if index in self.spec.ragged else self.spec.dims.get(index)
        return tuple(counted[dim] if dim == joined else size for dim, size in enumerate(others))


class Batcher:
    """Makes batches for one module. Ranks that differ only in rows and lengths just reduce some integers."""

    def __init__(self, part: ModelPart) -> None:
        options = part.context.options
        self._part, self._comm = part, part.context.comm
        given = () if part.name else (options.batch_dims, options.pad)
        self._roles = InputRoles(part.module, part.context.compiler.input_hints(part.module), *given)
        self._verdicts: dict[Any, list[bool | None]] = {}
        self._guess = lru_cache(_MAX_GUESSES)(self._guess_anew)
        self._forms: dict[int, tuple[Any, ...]] = {}
        """The names, kinds and arguments that any rank has told the others, by their digest."""

    def meet(
        self,
        call: Invocation[Any],
        read: Callable[..., Invocation[Any]],
        optional: Sequence[str] | None = None,
        turn: TurnRequest | None = None,
        is_checkpointed: bool = False,
    ) -> tuple[Invocation[Any], Batch | RankMismatchError | None]:
        """The call, with empty tensors for what only other ranks pass; and the batch, or why there is none.

        That is ``None`` if the others are elsewhere, and this rank has got its ``turn`` to make the call alone.
        ``optional`` names the inputs that some ranks lacked, once ``call`` has been completed with them.
        """
        names, comm = call.kind.names, self._comm
        try:
            guess, code, form = self._guess(call.kind, call.shapes)
        except AutoparError as error:
            raise agreement.fail(comm, error) from None
        is_exact = call.kind.key.options.keeps_rows_apart
        if len(guess.dims) < len(names):
            others = (x for i, x in enumerate(call.leaves) if i not in guess.dims and i not in guess.ragged)
            values = agreement.digest([_checksum(x, is_exact) for x in others])
            code, form = code ^ values, form ^ values
        # A call that keeps rows apart is refused by the compiler if it sets a table against them.
        unsure = [] if is_exact or comm.size == 1 else self._roles.unsure(names, guess)
        view = {"step": f"calling {self._part.title}"}
        call_code = self._part.code ^ call.kind.mode_code ^ is_checkpointed
        said = agreement.extremes(comm, view, _Count(code, form, guess.counts[0]), call_code, turn)
        if not said:
            return call, None
        low, high = said
        if optional is None and not (guess.ragged or unsure) and low.form == high.form:
            alike = guess if low.rest == high.rest else self._padded(call, guess) if low.rows else None
            if alike is not None:
                counts = guess.counts * comm.size if low.rows == high.rows else comm.gather_objects(guess.counts[0])
                return call, self._batch(names, _with_counts(guess, alike, counts))
        return self._compare_inputs(call, read, optional, guess, unsure)

    def _compare_inputs(
        self,
        call: Invocation[Any],
        read: Callable[..., Invocation[Any]],
        optional: Sequence[str] | None,
        guess: BatchSpec,
        unsure: Collection[int],
    ) -> tuple[Invocation[Any], Batch | RankMismatchError | None]:
        """The slow end of ``meet``, in which every rank learns every other's shapes and checksums."""
        names, comm, is_exact = call.kind.names, self._comm, call.kind.key.options.keeps_rows_apart
        rows = {*guess.dims, *guess.ragged}
        sums = [
            _checksum(x, i in unsure or (is_exact and (i not in rows or len(x) == 1)))
            for i, x in enumerate(call.leaves)
        ]
        form = (names, call.kind.key.leaves, call.kind.description)
        code = agreement.digest(form)
        said = comm.gather_objects((code, None if code in self._forms else form, tuple(map(tuple, call.shapes)), sums))
        self._forms.update((code, form) for code, form, *_ in said if form)
        told = [RankCall._make([*self._forms[code], RankInputs(*inputs)]) for code, _, *inputs in said]
        if len(self._forms) > _MAX_GUESSES:
            self._forms.clear()
        try:
            if optional is None and len({tuple(rank.names) for rank in told}) > 1:
                arguments, optional = completed(call, told, self._roles, guess.counts[0])
                return self.meet(read(*arguments), read, optional)
            _require_same("arguments", [rank.description for rank in told])
            for index, name in enumerate(names):
                _require_same(f"number of dimensions of {name}", [rank.kinds[index][1] for rank in told])
                _require_same(f"requires_grad of {name}", [rank.kinds[index][2] for rank in told])
            ranks = [rank.inputs for rank in told]
            spec = self._roles.infer(names, ranks, optional or (), call.floats)
            if not is_exact and comm.size > 1 and self._finds_tables(call, spec, ranks):
                spec = self._roles.infer(names, ranks, optional or (), call.floats)
            if spec.padded and (name := self._counted_from_end(call)):
                raise NoProof(f"Ranks pass different lengths, and {name} would count from the end of the padding.")
            if is_exact and spec.ragged:
                raise RankMismatchError("Ranks pass their own numbers of pictures.")
        except RankMismatchError as error:
            return call, error
        return call, self._batch(names, spec)

    def _padded(self, call: Invocation[Any], guess: BatchSpec) -> BatchSpec | None:
        """The batch of two ranks with the least and the greatest sizes, unless it takes every rank's to tell."""
        bounds = map(iter, self._comm.extremes([size for shape in call.shapes for size in shape]))
        ranks = [RankInputs(tuple(tuple(islice(sizes, len(shape))) for shape in call.shapes)) for sizes in bounds]
        try:
            spec = self._roles.infer(call.kind.names, ranks, (), call.floats)
        except RankMismatchError:
            return None
        if spec.dims != guess.dims or spec.ragged or self._counted_from_end(call):
            return None
        if self._roles.vouches(call.kind.names, spec):
            return None
        if not call.kind.key.options.keeps_rows_apart:
            self._finds_tables(call, spec, ranks)
        return spec

    def _counted_from_end(self, call: Invocation[Any]) -> str | None:
        names = (name for name, value in call.kwargs.items() if self._roles.hint(name).counts_from_end)
        return next((name for name in names if not _is_zero(call.kwargs[name])), None)

    def _finds_tables(self, call: Invocation[Any], spec: BatchSpec, ranks: Sequence[RankInputs]) -> bool:
        """Ask the graph about the inputs that are as long as the batch, but equal on all ranks."""
        names, shapes, unsure = call.kind.names, ranks[0].shapes, self._roles.settle(call.kind.names, spec, ranks)
        key = (call.kind.key, *unsure)
        if unsure and key not in self._verdicts:
            self._verdicts[key] = self._holds_rows(call, spec.dims, shapes, unsure)
        verdicts = dict(zip(unsure, self._verdicts.get(key, ()), strict=True))
        if None in verdicts.values() and not any(leaf.is_meta for leaf in call.leaves):
            name = next(names[index] for index, verdict in verdicts.items() if verdict is None)
            raise NoProof(
                f"The input {name} is as long as the batch and equal on all ranks, and the graph does not show whether "
                f'it holds rows. Say so with batch_dims={{"{name}": 0}}, or None if it does not.'
            )
        for index in (index for index in spec.dims if verdicts.get(index, True) is not None):
            self._roles.tell(names[index], shapes[index], bool(verdicts.get(index, True)))
        if False in verdicts.values():
            self._guess.cache_clear()
        return False in verdicts.values()

    def _holds_rows(self, call: Invocation[Any], dims: dict[int, int], shapes: Shapes, unsure: list[int]) -> Any:
        """A graph shows nothing of a dimension of size 1, so it is traced with two rows at least."""
        part, method = self._part, call.kind.key.options.method
        metas = [
            torch.empty(
                [max(n, 2) if d == dims.get(i) else n for d, n in enumerate(shape)], dtype=x.dtype, device="meta"
            )
            for i, (x, shape) in enumerate(zip(call.leaves, shapes, strict=True))
        ]
        args, kwargs = tree.unflatten(call.kind.key.structure, metas)
        rows = {index: dim for index, dim in dims.items() if index not in unsure}
        entry = getattr(part.module, method) if method else None
        try:
            with torch.inference_mode(False), torch.no_grad():
                request = Request(part.module, part.name, args, kwargs, False, rows, entry=entry)
                return part.context.compiler.holds_rows(request, unsure)
        except TraceError:
            return [None] * len(unsure)

    def own_rows(self, call: Invocation[Any]) -> int:
        return self._guess(call.kind, call.shapes)[0].counts[0]

    def _batch(self, names: Sequence[str], spec: BatchSpec) -> Batch:
        if len(spec.dims) < len(names) and self._roles.learn(names, spec):
            self._guess.cache_clear()
        return Batch(self._comm, spec, tuple(map(tuple, spec.shapes)))

    def _guess_anew(self, kind: CallKind, shapes: Shapes) -> tuple[BatchSpec, int, int]:
        """The batch if all ranks pass what this one does, and the digests of a ``_Count``."""
        found = self._roles.infer(kind.names, [RankInputs(shapes)])
        sizes = [[n if d != found.dims.get(i) else None for d, n in enumerate(s)] for i, s in enumerate(shapes)]
        forms = [found.dims.get(index, shape) for index, shape in enumerate(sizes)]
        rest = (kind.description, kind.key.leaves, list(found.ragged))
        return found, agreement.digest((rest, sizes)), agreement.digest((rest, forms))


def _with_counts(guess: BatchSpec, alike: BatchSpec, counts: Sequence[int]) -> BatchSpec:
    """The batch of ranks that pass so many rows each, and otherwise the shapes of ``alike``."""
    shapes = [list(shape) for shape in alike.shapes]
    for index, dim in guess.dims.items():
        shapes[index][dim] = sum(counts)
    if alike is guess:
        return BatchSpec(shapes, tuple(counts), guess.dims)
    return replace(alike, shapes=shapes, counts=tuple(counts))


def _checksum(leaf: Tensor, at_any_cost: bool) -> int | None:
    is_cheap = leaf.is_cpu and leaf.numel() * leaf.itemsize <= _COMPARED_BYTES
    return agreement.checksum(leaf) if is_cheap or at_any_cost else None


def _is_zero(value: Any) -> bool:
    return not isinstance(value, Tensor) and not value


def _require_same(topic: str, values: Sequence[Any]) -> None:
    if any(value != values[0] for value in values):
        raise NoProof(f"Ranks differ in the {topic}: {contrast(values)}.")
