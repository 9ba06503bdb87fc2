"""Tensor-parallel products that run in pieces, so that one piece's collective travels while another is multiplied.

A product takes every processor of a GPU until it ends, so the two overlap only if the collective starts first.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from autopar.base.compat.graphs import idle
from autopar.job.comm.communicator import Comm
from autopar.job.comm.streams import LAUNCHER
from autopar.ops.kernels.library import recordable

PIECES = 4
_UNIT = 64
"""Pieces begin at multiples of this, where the kernels are fastest."""
_HEAD_START_CYCLES = 10_000


def _pieces(length: int) -> list[slice]:
    unit = _UNIT if length >= PIECES * _UNIT else 1
    step = max(-(-length // (PIECES * unit)) * unit, 1)
    return [slice(start, start + step) for start in range(0, length or 1, step)]


def _beside(comm: Comm) -> AbstractContextManager[Any]:
    return LAUNCHER.get().beside(comm.lanes.stream("pieces")) if comm.device.type == "cuda" else nullcontext()


def _wait(done: torch.cuda.Event | None) -> None:
    """And let whatever follows the event on its own stream start first."""
    if done is not None:
        LAUNCHER.get().wait(done)
        idle(_HEAD_START_CYCLES)


@recordable
def gather_and_multiply(
    comm: Comm, axis: int, outer: int, run: int, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """``x`` has ``outer`` runs of rows. In the result, each is joined with those of the other ranks on the axis."""
    count, (width, columns) = comm.shape[axis], weight.shape
    runs, out, arrivals = x.reshape(1, outer, run, width), x.new_empty((outer, count, run, columns)), []
    pieces = [(rows, runs[:, :, rows].contiguous()) for rows in _pieces(run)]  # No copy lies between two collectives.
    for rows, piece in pieces:
        with _beside(comm) as done:
            arrivals.append((rows, comm.move(piece, "all_gather", axis, (0, 1, count, 1), None), done))
    for rows, gathered, done in arrivals:
        _wait(done)
        for number in range(outer):
            torch.bmm(gathered[:, number], weight.expand(count, -1, -1), out=out[number, :, rows])
    out = out.view(outer * count * run, columns)
    return out if bias is None else out.add_(bias)


@recordable
def multiply_and_scatter(
    comm: Comm, axis: int, outer: int, run: int, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """The sum of the product over the ranks of the axis, of which this one keeps ``outer`` runs of rows."""
    count, summands, sums, events = comm.shape[axis], [], [], []
    for columns in _pieces(weight.shape[1]):
        product = x @ weight[:, columns]
        by_rank = product.view(outer, count, run, product.shape[1]).transpose(0, 1)
        summands.append(by_rank.contiguous())  # The side stream reads it until the last wait.
        del product, by_rank
        with _beside(comm) as turn:
            pass
        with _beside(comm) as done:
            sums.append(comm.move(summands[-1], "reduce_scatter", axis, None, (0, 1, count, 1)).flatten(0, 2))
        events.append(done)
        _wait(turn)
    _wait(events[-1])
    out = torch.cat(sums, 1)
    return out if bias is None else out.add_(bias)
