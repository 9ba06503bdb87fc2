"""What a transport offers: collectives on lists of tensors, among the ranks of one mesh axis."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.job.comm.pieces import KnownCut


class Channel(ABC):
    """Collectives among ``count`` ranks, of which this is number ``index``.

    Inputs may have any strides, travel in the dtype ``wire``, and are not written unless ``owned``. Results are
    contiguous. A method may empty the list ``xs`` as soon as it has read it.
    """

    count: int
    index: int

    @abstractmethod
    def all_gather(self, xs: list[Tensor], joins: Sequence[KnownCut], wire: torch.dtype) -> list[Tensor]: ...

    @abstractmethod
    def reduce_scatter(
        self, xs: list[Tensor], parts: Sequence[KnownCut], wire: torch.dtype, dtype: torch.dtype
    ) -> list[Tensor]: ...

    @abstractmethod
    def all_reduce(
        self, xs: list[Tensor], owned: Sequence[bool], wire: torch.dtype, dtype: torch.dtype
    ) -> list[Tensor]:
        """Sums that are equal on all ranks to the last bit."""

    @abstractmethod
    def all_to_all(
        self, xs: list[Tensor], joins: Sequence[KnownCut], parts: Sequence[KnownCut], wire: torch.dtype
    ) -> list[Tensor]: ...

    @abstractmethod
    def exchange_rows(self, x: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def gather_rows(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        """All ranks' rows, in no more memory than they take."""

    @abstractmethod
    def broadcast(self, x: Tensor, source: int = 0) -> None:
        """Overwrite ``x`` with that of rank ``source``."""
