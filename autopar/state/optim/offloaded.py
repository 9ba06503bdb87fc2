"""Updates of offloaded shards, queued in forward's order: on the host's cores, or streamed through the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from autopar.base.compat.tensors import is_lent
from autopar.base.notes import ShardNotes, note, on_device, settle
from autopar.ir.residency import STREAMED_BYTES, Residency
from autopar.job.comm.communicator import Comm
from autopar.job.comm.offload import place_in_forward
from autopar.job.pinned import host_empty
from autopar.ops.kernels import host_adam
from autopar.state.optim.updates import Row, Update
from autopar.state.parameters import worker
from autopar.state.parameters.masters import is_offloaded, residency_of
from autopar.state.tensors.whole.tensor import WholeDTensor

_ROWS_AT_ONCE = 24
"""The workers start on so many rows while the next are prepared."""


def queue(update: Update, rows: Sequence[tuple[Row, Sequence[Any]]]) -> list[Row]:
    """Hand the rows of offloaded parameters to the workers, and return the others. Each comes with its ``DTensor``s."""
    left, batch, comm = [], [], None
    for row, entries in rows:
        parameter = entries[0]
        if isinstance(parameter, WholeDTensor) and is_offloaded(parameter) and _prepare(update, row, entries):
            batch.append(row)
            comm = comm or Comm.of(parameter.device_mesh)
        else:
            left.append(row)
        if comm and batch and (len(batch) == _ROWS_AT_ONCE or row is rows[-1][0]):
            _submit(update.on_host(), batch, comm)
            batch = []
    return left


def _prepare(update: Update, row: Row, entries: Sequence[Any]) -> bool:
    """Whether the row can be queued. It is streamed or cast even if it cannot wait: each way rounds differently, and
    other replicas may be able to wait.
    """
    (parameter, *_), (master, *others) = entries, row.tensors
    if row.lacks_state or not parameter.ndim:
        return False
    row.can_wait = all(
        not is_lent(shard) if isinstance(entry, WholeDTensor) else type(entry) is Tensor and not entry.ndim
        for entry, shard in zip(entries, row.tensors, strict=True)
    )
    residency = residency_of(parameter) or Residency()
    if all(x.is_cpu and x.shape == master.shape and x.is_contiguous() for x in (master, *others) if x.ndim):
        # The gradient does not come back from the device, so the update must not be the one that unscales it.
        row.is_streamed = residency.streams and update.settings.get("grad_scale") is None
        row.is_cast = residency.casts and update.suits_own_kernels(row) and host_adam.kernel() is not None
    device = Comm.of(parameter.device_mesh).device if row.is_streamed and row.can_wait else master.device
    for index, entry in enumerate(entries[2:] if device.type == "cuda" else (), 2):
        if (shard := row.tensors[index]).ndim and not shard.is_pinned():  # The optimizer has just made it.
            row.tensors[index] = entry.cell.local = host_empty(shard.shape, shard.dtype, device).copy_(shard)
    if row.is_streamed and row.copy is not None:  # It keeps its place, or the device's memory would break into gaps.
        row.copy = row.copy.detach()
        row.copy = torch.empty_like(row.copy) if is_lent(row.copy) or row.copy.is_inference() else row.copy
    return row.can_wait or row.is_streamed or row.is_cast


def _submit(update: Update, rows: Sequence[Row], comm: Comm) -> None:
    """Counters are plain tensors, whose readers cannot be made to wait. So the workers get copies, and the true ones
    advance now, in an update of no elements. That also checks the settings.
    """
    tasks = [replace(row, tensors=[x if x.ndim else x.clone() for x in row.tensors]) for row in rows]
    update.run([Row([x.new_empty(0) if x.ndim else x for x in row.tensors], None) for row in rows])
    for row in sorted(tasks, key=lambda row: place_in_forward(row.tensors[0])):
        (_stream if row.is_streamed else _run_on_host)(update, row, comm)
    for shard in (shard for row in tasks if not row.can_wait for shard in row.tensors):
        settle(shard)


def _run_on_host(update: Update, row: Row, comm: Comm) -> None:
    (master, gradient, *state), fetched = row.tensors, None
    place = place_in_forward(master)
    if (values := on_device(gradient)) is not None:
        fetched = worker.submit_to_link(partial(gradient.copy_, values, non_blocking=True), place, comm)
    cast = host_empty(master.shape, torch.bfloat16, comm.device, recurs=True) if row.is_cast else None
    if cast is None:
        task = partial(update.run, [row])
    else:
        task = partial(host_adam.adam_with_copy, row.tensors, cast, row.divisor, update.settings)
    wait = partial(worker.wait, worker.submit(task, place, comm, fetched))
    note(master, ShardNotes(wait, cast=cast))
    note(gradient, ShardNotes(wait, None if cast is None else row.divisor))
    for shard in state:
        note(shard, ShardNotes(wait))


def _stream(update: Update, row: Row, comm: Comm) -> None:
    """The gradient stays as it is, and still owes its division."""
    master, gradient, *state = row.tensors
    values, place = on_device(gradient), place_in_forward(master)
    whole = Row([master, gradient if values is None else values, *state], row.divisor)
    task = partial(_update_in_pieces, update.for_pieces(row), whole, row.copy, comm.device)
    wait = partial(worker.wait, worker.submit_to_link(task, place, comm))
    note(master, ShardNotes(wait, copy=row.copy))
    note(gradient, ShardNotes(wait, row.divisor, on_device=values))
    for shard in state:
        note(shard, ShardNotes(wait))


def _update_in_pieces(update: Update, row: Row, copy: Tensor | None, device: torch.device) -> None:
    """The divisor and the fused kernel's counter travel with each piece. Other updates keep counters on the host."""
    tensors = [*row.tensors, *([] if row.divisor is None or row.divisor == 1 else [row.divisor])]
    travels = [bool(x.ndim or update.settings.get("fused") or x is row.divisor) for x in tensors]
    sent = [x if x.ndim else host_empty((), x.dtype, device).copy_(x) for x in compress(tensors, travels)]
    length, count = STREAMED_BYTES // max(tensors[0].itemsize, 4), len(row.tensors)

    def update_piece(piece: slice, loaded: list[Tensor]) -> list[Tensor]:
        given = iter(loaded)
        own = [next(given) if is_sent else x.clone() for x, is_sent in zip(tensors, travels, strict=True)]
        update.run([Row(own[:count], next(iter(own[count:]), None))])
        if copy is not None:
            copy.view(-1)[piece].copy_(own[0])
        return _changed(loaded)

    for start in range(0, tensors[0].numel(), length):
        piece = slice(start, start + length)
        homes = [x.view(-1)[piece] if x.ndim else x for x in sent]
        worker.through_device(homes, partial(update_piece, piece), _changed(homes), device)


def _changed(tensors: list[Tensor]) -> list[Tensor]:
    """The master and its state."""
    return [x for number, x in enumerate(tensors) if x.ndim and number != 1]
