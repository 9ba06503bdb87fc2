"""One of torch's elementwise updates on plain shards, in bounded memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from autopar.base.compat.tensors import add_to_each_, divide_each_
from autopar.base.notes import ShardNotes, note
from autopar.ir.program import UPDATE_BATCH_BYTES
from autopar.ops.kernels.library import triton_kernels
from autopar.state.parameters import copies

T = TypeVar("T")


@dataclass(slots=True)
class Row:
    """One parameter's share of an update."""

    tensors: list[Any]
    """The master, the gradient and each kind of state. A kind that the update will create is ``None``."""
    divisor: Tensor | None
    """What clipping has left to do to the gradient."""
    lacks_state: bool = False
    can_wait: bool = False
    """Nothing could use one of the shards without waiting for a queued update."""
    is_streamed: bool = False
    is_cast: bool = False
    copy: Tensor | None = None
    """The master's copy on the device, which a streamed update renews."""


@dataclass(frozen=True)
class Update:
    """A function such as ``torch.optim.adam.adam``, with one group's settings."""

    function: Callable[..., None]
    settings: dict[str, Any]
    is_used: Sequence[bool]
    """For each list that the function takes. Rows have nothing for the others."""

    def on_host(self) -> Update:
        """With copies of its tensors, since schedules and ``GradScaler`` write to theirs."""
        tensors = {name: x.detach().to("cpu", copy=True) for name, x in self.settings.items() if isinstance(x, Tensor)}
        return replace(self, settings=self.settings | tensors) if tensors else self

    def for_pieces(self, row: Row) -> Update:
        """For one tensor at a time. Only the form without lists takes all its counters from the host."""
        is_fused = self._may_fuse() and _suits_fused(row, False) and row.tensors[-1].dtype is torch.float32
        changes = {"fused": True} if is_fused or self.settings.get("fused") else {"foreach": False}
        return replace(self, settings=self.settings | changes)

    def run(self, rows: Sequence[Row]) -> None:
        """All rows are on one device."""
        groups: dict[tuple[int, torch.dtype | None, bool], list[Row]] = defaultdict(list)
        is_asked_for = bool(self.settings.get("fused"))
        if rows and rows[0].tensors[0].is_cuda:
            copies.note_capture([row.tensors[0] for row in rows])
        # Where the fused kernel runs anyway, the only gain would be to fold a division or a cast in.
        gains = (row.divisor is not None or copies.dtype_of(row.tensors[0]) for row in rows)
        may_fuse = self._may_fuse() and (not is_asked_for or any(gains))
        for row in rows:
            fuses = may_fuse and _suits_fused(row, is_asked_for)
            groups[id(row.divisor), copies.dtype_of(row.tensors[0]), fuses].append(row)
        for (*_, fuses), group in groups.items():
            divisor = group[0].divisor
            if divisor is not None and divisor.is_cpu and divisor == 1:
                divisor = None
            if fuses:
                self._run_fused(group, divisor)
                continue
            if divisor is not None:
                divide_each_([row.tensors[1] for row in group], divisor)
            if self.settings.get("fused"):
                self._call(group)
                continue
            # The foreach forms make temporaries of all that they are given.
            for batch in in_batches(group, lambda row: row.tensors[0].nbytes, UPDATE_BATCH_BYTES):
                self._call(batch)

    def suits_own_kernels(self, row: Row) -> bool:
        is_fused = self._may_fuse() and _suits_fused(row, bool(self.settings.get("fused")))
        return is_fused and not (self.settings["amsgrad"] or self.settings["maximize"])

    def _may_fuse(self) -> bool:
        """Whether this is Adam or AdamW, and the user has asked for no other kernel."""
        settings = self.settings
        is_plain = not settings.get("capturable") and not any(isinstance(x, Tensor) for x in settings.values())
        is_open = settings.get("fused") or settings.get("fused") is settings.get("foreach") is None
        return self.function.__name__ == "adam" and is_plain and bool(is_open)

    def _run_fused(self, rows: Sequence[Row], divisor: Tensor | None) -> None:
        """The kernel divides the gradients as it reads them, and needs no temporary. It counts steps on the device."""
        device, steps = rows[0].tensors[0].device, [row.tensors[-1] for row in rows]
        are_ready = device.type == "cpu" and all(x.dtype is torch.float32 for x in steps)
        if not (are_ready or self.settings.get("fused")):
            counts = torch.stack(steps).to(device, torch.float32, non_blocking=True).unbind()
            rows = [Row([*row.tensors[:-1], count], None) for row, count in zip(rows, counts, strict=True)]
            add_to_each_(steps, 1)
        if self._renews_copies(rows):
            self._run_with_copies(rows, divisor)
        else:
            self._call(rows, fused=True, grad_scale=divisor)

    def _renews_copies(self, rows: Sequence[Row]) -> bool:
        if not copies.dtype_of(rows[0].tensors[0]) or not self.suits_own_kernels(rows[0]):
            return False
        largest = max((row.tensors[0] for row in rows), key=Tensor.numel)
        if not triton_kernels(largest):
            return False
        from autopar.ops.kernels import triton_adam

        return all(triton_adam.takes(*row.tensors) for row in rows) and triton_adam.is_right_on(largest.device)

    def _run_with_copies(self, rows: Sequence[Row], divisor: Tensor | None) -> None:
        """Our own kernel, which leaves the gradients their division."""
        from autopar.ops.kernels.triton_adam import adam_with_copies

        masters = [row.tensors[0] for row in rows]
        targets = copies.writable(masters, [copies.dtype_of(masters[0])] * len(rows))
        add_to_each_([row.tensors[-1] for row in rows], 1)
        numbers = map(self.settings.get, ("lr", "beta1", "beta2", "eps", "weight_decay", "decoupled_weight_decay"))
        adam_with_copies([[*row.tensors, copy] for row, copy in zip(rows, targets, strict=True)], divisor, *numbers)
        copies.note_renewed(masters)
        if divisor is not None:
            for row in rows:
                note(row.tensors[1], ShardNotes(divisor=divisor))

    def _call(self, rows: Sequence[Row], **changes: Any) -> None:
        columns = [list(column) for column in zip(*(row.tensors for row in rows), strict=True)]
        given = iter(columns)
        self.function(*[next(given) if is_used else [] for is_used in self.is_used], **self.settings | changes)
        for index, row in enumerate(rows):
            if row.lacks_state:
                row.tensors = [column[index] for column in columns]


def _suits_fused(row: Row, is_asked_for: bool) -> bool:
    """In 16 bits, the fused kernel would round differently from the one that was asked for."""
    *shards, step = row.tensors
    for shard in shards:
        if type(shard) is not Tensor or shard.dtype is not torch.float32 or not shard.is_contiguous():
            return False
    return is_asked_for or step.is_cpu


def in_batches(items: Sequence[T], size: Callable[[T], int], limit: int) -> list[list[T]]:
    """Consecutive items whose sizes add up to ``limit`` at most, or to the largest item's if that is more."""
    limit = max([limit, *map(size, items)])
    batches: list[list[T]] = [[]]
    filled = 0
    for item in items:
        if filled + size(item) > limit:
            batches.append([])
            filled = 0
        batches[-1].append(item)
        filled += size(item)
    return batches
