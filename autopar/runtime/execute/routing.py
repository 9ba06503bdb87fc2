"""``Routing``: at one call's sizes, which rows each micro-batch has, and their way from the caller and back."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.layout.sizes import Hints, Size, evaluate
from autopar.ir.layout.spec import Factor, ShardingSpec
from autopar.ir.pipeline import MICROBATCH, Boundary, Place
from autopar.ir.program import Program
from autopar.job.comm.communicator import Comm
from autopar.job.comm.pieces import piece, piece_shape
from autopar.runtime.batch.rows import even_counts, rows_back, rows_first
from autopar.state.tensors.conversion import convert


class Routing:
    """A local batch has rows split over all ranks. A micro-batch is a run of rows, split over each stage's ranks."""

    def __init__(self, program: Program, comm: Comm, values: Hints, widths: Sequence[Any] = ()) -> None:
        """``widths``: for each micro-batch, pairs of a symbol and its own value."""
        pipeline, stages = program.pipeline, program.pipeline.stages
        self.program, self.comm, self._stages, self._width = program, comm, stages, comm.size // stages
        self._rows: int = evaluate(pipeline.rows, values) or 0
        self.count = max(sum(map(bool, even_counts(self._rows, (pipeline.microbatches,)))), 1)
        """Of the micro-batches that have rows."""
        self._values = {None: {**values, MICROBATCH: 0}} | {
            j: {**values, **dict(widths[j] if widths else ()), MICROBATCH: j} for j in range(self.count)
        }
        self.sizes = [program.sizes(self._values[j], j) for j in range(self.count)]
        tied = ((a, b) for gradient in pipeline.gradients.values() for a in gradient.makers for b in gradient.holders)
        self.peers = sorted({(a % stages, b % stages) for a, b in (*pipeline.messages, *tied) if (a - b) % stages})
        """Each stage that sends to another, with that one."""
        if any(end.place for end in (*pipeline.inputs, *pipeline.results)):
            self._find_routes(pipeline.microbatches)

    def _find_routes(self, microbatches: int) -> None:
        comm, own = self.comm, self.comm.index % self._width
        counts = torch.tensor(even_counts(self._rows, (microbatches, *comm.shape[self._stages > 1 :])), device="cpu")
        self._own_counts = counts.view(microbatches, -1)[:, own].tolist()
        callers = torch.repeat_interleave(torch.tensor(even_counts(self._rows, comm.shape), device="cpu"))
        workers = torch.repeat_interleave(counts) % self._width
        mine = workers[callers == comm.index]
        self._by_worker = mine.argsort(stable=True).to(comm.device)
        self._back = self._by_worker.argsort()
        self._to_workers = mine.bincount(minlength=self._width).tolist()
        self._from_callers = callers[workers == own].bincount(minlength=comm.size).tolist()

    def numbers(self, sizes: Sequence[Size], microbatch: int | None = None) -> Any:
        return tuple(evaluate(size, self._values[microbatch]) for size in sizes)

    def rows_of(self, whole: Tensor, place: Place, microbatch: int) -> Tensor:
        dim, outer, inner = self.numbers(place)
        cut = ((dim, outer, self._rows, inner), self.program.pipeline.microbatches, microbatch)
        return piece(whole, *cut).reshape(piece_shape(whole.shape, *cut)).contiguous()

    def narrowed(self, key: str, x: Tensor, microbatch: int) -> Tensor:
        """A micro-batch's piece, without the slots past its own width."""
        if (place := self.program.pipeline.narrowed.get(key)) is None:
            return x
        dim, whole, own = place[0], self._values[None][place[1]], self._values[microbatch][place[1]]
        return (
            x.unflatten(dim, (x.shape[dim] // whole, whole)).narrow(dim + 1, 0, own).flatten(dim, dim + 1).contiguous()
        )

    def scatter(self, end: Boundary, x: Tensor) -> Sequence[Tensor]:
        """Each micro-batch's piece of the caller's rows, on the stages that read them."""
        place, stages = self.numbers(end.place or ()), {chunk % self._stages for chunk in end.chunks}
        rows = rows_first(x, place, len(self._by_worker))[self._by_worker]
        rows = rows if len(stages) == 1 else rows.repeat(len(stages), *[1] * (rows.ndim - 1))
        rows = self.comm.exchange_rows(rows, self._with_workers(stages), self._with_callers(stages))
        return (
            [rows_back(part, place[0]) for part in rows.split(self._own_counts)] if self.program.stage in stages else ()
        )

    def collect(self, end: Boundary, pieces: list[Tensor]) -> Tensor:
        """The caller's rows, from the pieces on the stage that makes them."""
        place, shape = self.numbers(end.place or ()), list(self.numbers(end.meta.shape))
        shape[place[0]], stages = 0, [end.chunks[0] % self._stages]
        parts = [rows_first(part, place, count) for part, count in zip(pieces, self._own_counts, strict=False)]
        blank = torch.empty(shape, dtype=end.meta.dtype, device=self.comm.device)
        rows = torch.cat(parts) if parts else rows_first(blank, place, 0)
        del parts, pieces[:]
        rows = self.comm.exchange_rows(rows, self._with_callers(stages), self._with_workers(stages))
        rows = rows[self._back]
        return rows_back(rows, place[0])

    def whole(self, end: Boundary, x: Tensor) -> Tensor:
        """The whole of a tensor that the caller passed."""
        return self._convert(end, x, end.spec, ShardingSpec.replicated(x.ndim))

    def as_given(self, end: Boundary, whole: Tensor) -> Tensor:
        """The caller's part of a whole result."""
        return self._convert(end, whole, ShardingSpec.replicated(whole.ndim), end.spec)

    def _convert(self, end: Boundary, x: Tensor, source: ShardingSpec, target: ShardingSpec) -> Tensor:
        if source == target:
            return x
        specs = []
        for spec in (source, target):
            dims = tuple(tuple(Factor(self.numbers([size])[0], axes) for size, axes in dim) for dim in spec.dims)
            specs.append(ShardingSpec(dims, spec.partial, spec.stages))
        x = convert(x, self.numbers(end.meta.shape), specs[0], specs[1], self.comm)
        return x.clone() if x.untyped_storage().nbytes() > x.nbytes else x

    def _with_workers(self, stages: Collection[int]) -> list[int]:
        return [n * (stage in stages) for stage in range(self._stages) for n in self._to_workers]

    def _with_callers(self, stages: Collection[int]) -> list[int]:
        return self._from_callers if self.program.stage in stages else [0] * self.comm.size
