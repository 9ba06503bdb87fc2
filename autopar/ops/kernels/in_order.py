"""``masked_scatter`` on ranks that each hold a run of the rows and a run of the source, as of text and of pictures.

An element of the source goes straight to the rank whose mask takes it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from torch import Tensor

from autopar.job.comm.communicator import Comm


def _routes(
    comm: Comm, axes: Sequence[int], held: Sequence[int], mask: Tensor, shape: Sequence[int]
) -> list[list[int]]:
    """How many elements this rank has for each, and takes from each. ``held`` has the borders of the ranks' runs."""
    index, size = comm.place(tuple(axes))
    own = mask.sum() * (math.prod(shape) // max(mask.numel(), 1))
    taken = [0, *accumulate(comm.exchange_rows(own.repeat(size), [1] * size, [1] * size, tuple(axes)).tolist())]
    if taken[-1] > held[-1]:
        raise RuntimeError(f"The mask of masked_scatter takes {taken[-1]} elements, and the source has {held[-1]}.")
    return [
        [max(min(ours[index + 1], stop) - max(ours[index], start), 0) for start, stop in pairwise(theirs)]
        for ours, theirs in ((held, taken), (taken, held))
    ]


def scatter_in_order(
    comm: Comm, axes: Sequence[int], held: Sequence[int], x: Tensor, mask: Tensor, source: Tensor
) -> Tensor:
    sent, received = _routes(comm, axes, held, mask, x.shape)
    arrived = comm.exchange_rows(source.reshape(-1)[: sum(sent)], sent, received, tuple(axes))
    return x.masked_scatter(mask, arrived).contiguous()


def scatter_in_order_backward(
    comm: Comm, axes: Sequence[int], held: Sequence[int], grad: Tensor, mask: Tensor, shape: Sequence[int]
) -> Tensor:
    received, sent = _routes(comm, axes, held, mask, grad.shape)
    # masked_select would make an index for each element and dimension.
    picked = grad[mask.squeeze(-1)] if mask.shape == (*grad.shape[:-1], 1) else grad.masked_select(mask)
    result = grad.new_zeros(shape)
    result.view(-1)[: sum(received)] = comm.exchange_rows(picked.reshape(-1), sent, received, tuple(axes))
    return result
