"""``Rows``: moving a local batch's rows between the caller's split, the generated code's, and all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar.base.compat import autograd
from autopar.ir.layout.sizes import piece_length
from autopar.ir.layout.spec import MeshShape
from autopar.job.comm.communicator import Comm
from autopar.runtime.batch.spec import BatchSpec
from autopar.state.parameters import gradients


class _RowExchange(NamedTuple):
    """One rank's part in moving all rows."""

    leaving: Tensor | slice
    """Its rows in the order in which they are sent."""
    sent: list[int]
    received: list[int]
    """How many go to each rank, and come from each."""
    staying: Tensor | slice
    """Those that arrive, in the order in which they are wanted."""


@dataclass(frozen=True)
class Rows:
    """The rows of one call: how many each rank passed, and how many it works on."""

    comm: Comm
    given: tuple[int, ...]
    mesh: MeshShape
    """The shape in which the program sees the ranks."""
    order: tuple[int, ...] = ()
    """The number of each of the program's rows among those that were passed, if the two orders differ."""
    spec: BatchSpec | None = None
    """Of the call's inputs."""

    @property
    def even(self) -> tuple[int, ...]:
        return even_counts(sum(self.given), self.mesh)

    def to_even(self, x: Tensor, dim: int, outer: int = 1, inner: int = 1) -> Tensor:
        return self._move(x, self._ways[0], dim, outer, inner) if self._ways else x

    def to_given(self, x: Tensor, dim: int, outer: int = 1, inner: int = 1) -> Tensor:
        return self._move(x, self._ways[1], dim, outer, inner) if self._ways else x

    def of_input(self, index: int) -> tuple[Rows, int] | None:
        """How an input is split, and in which dimension. A ragged one is shared out evenly, apart from its rows."""
        if self.spec and index in self.spec.ragged:
            dim, counts = self.spec.ragged[index]
            return Rows(self.comm, counts, self.mesh), dim
        return (self, self.spec.dims[index]) if self.spec and index in self.spec.dims else None

    def join(self, x: Tensor, dim: int, outer: int = 1, inner: int = 1) -> Tensor:
        """Every rank's rows, on every rank."""
        own = rows_first(x, (dim, outer, inner), self.given[self.comm.index])
        return rows_back(self.comm.gather_rows(own, self.given), dim)

    def own(self, x: Tensor, dim: int, outer: int = 1, inner: int = 1) -> Tensor:
        """This rank's rows, from all of the program's."""
        rows, index = x.unflatten(dim, (outer, sum(self.given), inner)), self.comm.index
        rows = rows.index_select(dim + 1, torch.tensor(self.order, device=x.device).argsort()) if self.order else rows
        return rows.narrow(dim + 1, sum(self.given[:index]), self.given[index]).flatten(dim, dim + 2)

    def joined(self, x: Tensor, dim: int) -> Tensor:
        """``join`` for an input, within autograd."""
        factor = self.comm.size if comes_from_local_batch(x) else 1
        return _Join.apply(x.to(self.comm.device), self, dim, factor)

    @cached_property
    def _ways(self) -> tuple[_RowExchange, ...]:
        """There and back. Rows between two ranks travel in the program's order."""
        if self.given == self.even and not self.order:
            return ()
        index, size = self.comm.index, self.comm.size
        order = np.array(self.order) if self.order else np.arange(sum(self.given))
        callers, workers = np.repeat(range(size), self.given)[order], np.repeat(range(size), self.even)
        passed, senders = order[callers == index] - sum(self.given[:index]), callers[workers == index]
        sent, received = (np.bincount(r, minlength=size).tolist() for r in (workers[callers == index], senders))
        arrived = senders.argsort(kind="stable")
        picks = [self._picks(numbers) for numbers in (passed, arrived.argsort(), arrived, passed.argsort())]
        return _RowExchange(picks[0], sent, received, picks[1]), _RowExchange(picks[2], received, sent, picks[3])

    def _picks(self, numbers: np.ndarray) -> Tensor | slice:
        return torch.from_numpy(numbers).to(self.comm.device, non_blocking=True) if self.order else slice(None)

    def _move(self, x: Tensor, way: _RowExchange, dim: int, outer: int, inner: int) -> Tensor:
        rows = rows_first(x, (dim, outer, inner), sum(way.sent))[way.leaving]
        rows = self.comm.exchange_rows(rows.contiguous(), way.sent, way.received)[way.staying]
        return rows_back(rows, dim)


def comes_from_local_batch(tensor: Tensor) -> bool:
    """Whether the tensor was computed from a parameter, or from the outputs of a model with ``batch="local"``.

    Those average over ranks the gradients they are handed, which therefore must not be averaged already.
    """
    seen, pending = set(), [tensor.grad_fn]
    # A reentrant checkpoint runs again on detached inputs, and hands their gradients to what came before it.
    if (running := autograd.running_function()) and not hasattr(running, "averages_ranks"):
        pending.append(running)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if getattr(node, "averages_ranks", False) or gradients.averages_ranks(node):
                return True
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return False


@lru_cache(maxsize=1024)
def even_counts(rows: int, counts: tuple[int, ...]) -> tuple[int, ...]:
    """The length of each piece, if the rows are cut by each of these counts in turn, as by a mesh's axes."""
    lengths = [rows]
    for count in counts:
        lengths = [piece_length(length, count, index) for length in lengths for index in range(count)]
    return tuple(lengths)


def rows_first(x: Tensor, place: tuple[int, int, int], count: int) -> Tensor:
    """With its ``count`` rows as a new first dimension. ``place`` is theirs, and the factors outside and inside."""
    dim, outer, inner = place
    return x.reshape(*x.shape[:dim], outer, count, inner, *x.shape[dim + 1 :]).movedim(dim + 1, 0)


def rows_back(rows: Tensor, dim: int) -> Tensor:
    return rows.movedim(0, dim + 1).flatten(dim, dim + 2).contiguous()


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows, dim: int, factor: int) -> Tensor:
        ctx.rows, ctx.dim, ctx.factor = rows, dim, factor
        ctx.set_materialize_grads(False)
        return rows.join(x, dim).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if gradient is None else ctx.rows.own(gradient, ctx.dim) * ctx.factor, None, None, None


def trim(x: Tensor, shape: Sequence[int], place: tuple[int, int, int], total: int) -> Tensor:
    """``shape`` has all ranks' rows. Padding that shares their dimension lies inside them, unless nothing does."""
    rows_dim, outer, inner = place
    y = x
    for dim, size in enumerate(shape):
        if dim != rows_dim and size < y.shape[dim]:
            y = y.narrow(dim, 0, size)
    if (per_row := shape[rows_dim] // max(total, 1)) < outer * inner:
        y = y.unflatten(rows_dim, (outer, y.shape[rows_dim] // (outer * inner), inner))
        y = y.narrow(rows_dim + 2, 0, per_row // outer) if inner > 1 else y.narrow(rows_dim, 0, per_row)
        y = y.flatten(rows_dim, rows_dim + 2)
    return x if y is x else y.contiguous()
