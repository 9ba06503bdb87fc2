"""``MemoryMeter``: what a module's Python holds beside the model's state, so that ``memory`` binds it too."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat import autograd
from autopar.base.tensors import tensors_in
from autopar.runtime.context import ModelContext
from autopar.runtime.fallback.frames import Observer


class MemoryMeter(Observer):
    """Measures one call's forward, and estimates its backward from it.

    The backward of a function holds what has been saved up to it, and a gradient for each of its operands and results.
    A gathered weight costs two more copies there: it is gathered again, and its gradient is summed or sent.
    """

    def __init__(self, context: ModelContext, room_bytes: int, expected_bytes: int, checkpoint_hook: Any) -> None:
        """Compiled children keep only as many activations as fit into ``room_bytes`` beside the Python's peak."""
        super().__init__()
        self._backlog = backlog = context.backlog
        self._device, self._checkpoint_hook = context.comm.device, checkpoint_hook
        self.room_bytes, self._expected_bytes = room_bytes, expected_bytes
        self.peak_bytes = self._earlier_bytes = backlog.held_bytes()
        self._alive: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._saved: set[int] = set()
        self._weights: set[int] = set()
        self._alive_bytes = self._saved_bytes = self._inner_bytes = 0
        self._checkpoint, self._recomputed_bytes = None, 0

    @contextmanager
    def calling_child(self) -> Iterator[None]:
        """The plan of a compiled child must fit beside what is alive."""
        self._backlog.running_bytes = self._earlier_bytes + self._alive_bytes
        try:
            yield
        finally:
            self._backlog.running_bytes = 0

    def note_child(self, inputs: Iterable[Tensor], outputs: Sequence[Tensor]) -> None:
        self.note(outputs)
        if any(y.requires_grad for y in outputs):
            for x in inputs:
                self._keep(x)
        self.make_room()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._inner_bytes = 0
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple | list) and (results := tensors_in(result)):
            new_bytes = self.note(results)
            if any(y.requires_grad for y in results) and torch.is_grad_enabled():
                self._note_backward(tensors_in((args, kwargs)), results, new_bytes)
        return result

    def note(self, tensors: Iterable[Tensor]) -> int:
        """Count these while they live. Returns how many bytes are new."""
        new_bytes = 0
        for storage in map(self._storage, tensors):
            if storage is not None and (key := id(storage)) not in self._alive:
                self._alive[key] = weakref.ref(storage, lambda _, key=key: self._forget(key)), storage.nbytes()  # type: ignore[misc]
                new_bytes += storage.nbytes()
        self._alive_bytes += new_bytes
        self._reach(self._alive_bytes)
        return new_bytes

    def note_weight(self, whole: Tensor) -> None:
        self.note([whole])
        self._weights.add(id(self._storage(whole)))

    def note_saved(self, tensor: Tensor) -> None:
        """Autograd keeps this. If it is new, it was made inside the running function."""
        self._inner_bytes = max(self._inner_bytes, self._keep(tensor) * tensor.requires_grad)
        if self._storage(tensor) is not None:
            self._backlog.note_saved(tensor)

    def _keep(self, tensor: Tensor) -> int:
        new_bytes, storage = self.note([tensor]), self._storage(tensor)
        if storage is not None and id(storage) not in self._saved:
            self._saved.add(id(storage))
            self._saved_bytes += self._alive[id(storage)][1]
        return new_bytes

    def make_room(self) -> None:
        self._backlog.shrink(self.room_bytes - max(self.peak_bytes, self._expected_bytes))

    def _note_backward(self, operands: list[Tensor], results: list[Tensor], new_bytes: int) -> None:
        # A checkpoint saves nothing now, and at most all of its results when it runs again.
        if (checkpoint := self._checkpoint_hook()) is not self._checkpoint:
            self._checkpoint, self._recomputed_bytes = checkpoint, 0
        self._recomputed_bytes += new_bytes if checkpoint else 0
        result_bytes = sum(y.nbytes for y in results if y.requires_grad and self._storage(y) is not None)
        storages = [(x, self._storage(x)) for x in dict.fromkeys(operands) if x.requires_grad]
        operand_bytes = sum(x.nbytes for x, storage in storages if storage is not None)
        if not new_bytes:
            # A view or a write in place hands its gradient on.
            result_bytes = 0 if result_bytes >= operand_bytes else result_bytes
        weight_bytes = sum(2 * s.nbytes() for _, s in storages if s is not None and id(s) in self._weights)
        gradient_bytes = operand_bytes + max(result_bytes, self._inner_bytes)
        self._reach(self._saved_bytes + self._recomputed_bytes + gradient_bytes + weight_bytes)

    def _reach(self, own_bytes: int) -> None:
        if self._earlier_bytes + own_bytes > self.peak_bytes:
            self.peak_bytes = self._earlier_bytes + own_bytes
            if self.peak_bytes > self._expected_bytes:
                self.make_room()

    def _storage(self, x: Tensor) -> torch.UntypedStorage | None:
        is_plain = x.layout == torch.strided and not isinstance(x, DTensor) and not autograd.in_transform()
        return x.untyped_storage() if is_plain and x.device == self._device else None

    def _forget(self, key: int) -> None:
        size_bytes = self._alive.pop(key)[1]
        self._alive_bytes -= size_bytes
        self._saved_bytes -= size_bytes if key in self._saved else 0
        self._saved.discard(key)
        self._weights.discard(key)
