"""Holding the budget across calls. A plan covers one forward and its backward; a loop may do more."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from autopar.job.comm.activations import HostCopy

_MAX_SPENT = 8


class WaitingCall(Protocol):
    """A call between its forward and its backward."""

    input_bytes: int

    @property
    def is_spent(self) -> bool:
        """It has had a backward, and waits only in case another of its losses gets one."""

    def saved_bytes(self) -> int: ...

    def drop_saved(self) -> None:
        """Free the activations. Backward then runs forward again."""


class Backlog:
    """What a model's earlier calls hold for their backward, oldest first."""

    def __init__(self) -> None:
        self.calls: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.running_bytes = 0
        """All that is held while Python calls a compiled child, where that is measured."""
        self._saved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def add(self, call: WaitingCall) -> None:
        for old in [other for other in self._listed() if other.is_spent][:-_MAX_SPENT]:
            old.drop_saved()
        self.calls[id(call)] = call

    def remove(self, call: WaitingCall) -> None:
        self.calls.pop(id(call), None)

    def _listed(self) -> list[WaitingCall]:
        """Copied in one go, since the collection of garbage may remove a call at any time."""
        return list(filter(None, map(operator.call, self.calls.valuerefs())))

    def note_saved(self, tensor: Tensor) -> None:
        """Autograd keeps this for Python that ran outside any graph."""
        if tensor.layout == torch.strided:
            self._saved.add(tensor.untyped_storage())

    def held_bytes(self) -> int:
        """What cannot be freed."""
        if not (self.calls or self._saved):
            return self.running_bytes
        input_bytes = sum(call.input_bytes for call in self._listed() if not call.is_spent)
        return max(input_bytes + sum(storage.nbytes() for storage in self._saved), self.running_bytes)

    def shrink(self, spare_bytes: int, but: WaitingCall | None = None) -> None:
        """Free activations until the rest take no more than this. Ranks need not agree: backward asks them all."""
        for call in reversed(self._listed()):
            if call is not but:
                spare_bytes -= call.input_bytes if call.is_spent else call.saved_bytes()
                if spare_bytes < 0:
                    call.drop_saved()


def storages(values: Iterable[Any]) -> dict[int, int]:
    """The size of the memory behind the tensors among ``values``, by its address.

    What waits on the host counts too, so that earlier calls cannot pile up there.
    """
    tensors = (x for value in values for x in (value.pages if isinstance(value, HostCopy) else [value]))
    found = (x.untyped_storage() for x in tensors if isinstance(x, Tensor))
    return {storage.data_ptr(): storage.nbytes() for storage in found}
