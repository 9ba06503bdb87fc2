"""``Sums``: gradients that are added up on each rank before they are reduced."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from autopar.base.notes import settle
from autopar.job.comm.communicator import Comm, owned_copy
from autopar.job.comm.transfer import Pending, Transfer


class Sums:
    """Generated code starts its reductions here. While ``defers`` is set, those that may be put off only add up."""

    def __init__(self) -> None:
        self.defers = False
        self._held: dict[Transfer, tuple[Comm, list[Tensor]]] = {}

    def passes(self, transfer: Transfer) -> bool:
        """Whether ``start`` would only start the reduction."""
        return not (self.defers and transfer.deferrable) and transfer not in self._held

    def add_product(self, transfer: Transfer, index: int, left: Tensor, right: Tensor, *dtype: torch.dtype) -> Tensor:
        """A summand of one of the reduction's gradients, or the sum itself if there is one to add it to."""
        if (total := self._total(transfer, index)) is None:
            return torch.mm(left, right, *dtype)
        return torch.addmm(total, left, right, *dtype, out=total)

    def _total(self, transfer: Transfer, index: int) -> Tensor | None:
        return held[1][index] if (held := self._held.get(transfer)) else None

    def start(self, comm: Comm, transfer: Transfer, tensors: list[Tensor]) -> Pending:
        """Like ``Comm.start``. A deferred reduction has ``None`` for each result. A sum is not added to itself."""
        is_deferred = self.defers and transfer.deferrable
        if transfer not in self._held and not is_deferred:
            return comm.start(transfer, tensors)
        if transfer in self._held:
            pairs = zip(self._held.pop(transfer)[1], tensors, strict=True)
            sums = [total if x is total else total.add_(x) for total, x in pairs]
        else:
            given = zip(tensors, transfer.owned or [False] * len(tensors), strict=True)
            sums = [owned_copy(x.detach(), own, torch.promote_types(x.dtype, transfer.wire_dtype)) for x, own in given]
        tensors.clear()
        if not is_deferred:
            return comm.start(_all_owned(transfer), sums)
        self._held[transfer] = comm, sums
        return Pending([None] * len(sums))

    def flush(self) -> dict[str, Tensor]:
        """Reduce what is still held, and return the local gradients by parameter name."""
        gradients: dict[str, Tensor] = {}
        for transfer in list(self._held):
            comm, sums = self._held.pop(transfer)
            for name, result in zip(transfer.names, comm.start(_all_owned(transfer), sums).wait(), strict=True):
                assert result is not None
                gradients[name] = settle(gradients[name]).add_(settle(result)) if name in gradients else result
        return gradients

    def discard(self) -> None:
        self._held.clear()


def _all_owned(transfer: Transfer) -> Transfer:
    return replace(transfer, owned=(True,) * len(transfer.names))
