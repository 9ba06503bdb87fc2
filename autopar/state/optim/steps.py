"""Stock optimizers on local shards.

Each ``torch.optim`` class collects lists of parameters, gradients and state, and passes them to one function such as
``adam``. Wrapping that function changes nothing that outlives the call: closures, hooks, ``state`` and ``param_groups``
only ever see ``DTensor``s. Elementwise updates run on the shards. Muon and Adafactor need whole tensors, which the
ranks share out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autopar.base.compat import patches
from autopar.base.errors import OptionError
from autopar.base.notes import awaited, notes_of, settle, take_notes
from autopar.job.comm.communicator import Comm
from autopar.state.optim import offloaded, owners
from autopar.state.optim.updates import Row, Update
from autopar.state.parameters import ownership, worker
from autopar.state.tensors.dtensors import local_of, same_layout, wrap_like
from autopar.state.tensors.interface import redistribute, spec_of
from autopar.state.tensors.whole.tensor import WholeDTensor

KNOWN = tuple(
    kind
    for name, kind in vars(torch.optim).items()
    if name.lower() in (*patches.ELEMENTWISE_UPDATES, "adafactor", "muon") and isinstance(kind, type)
)

Columns = Sequence[list[Any]]
"""The parameters, the gradients, and a list for each kind of state; an unused kind's list is empty."""


def install() -> None:
    for name in patches.ELEMENTWISE_UPDATES:
        patches.install(name, _on_shards)
    patches.install("adafactor", _on_wholes)
    patches.install("muon", _on_wholes)


def _wrapper(step: Callable[[Callable[..., None], Columns, dict[str, Any]], None]) -> Callable[..., None]:
    def wrapper(original: Callable[..., None], *columns: Any, **settings: Any) -> None:
        if (
            torch.compiler.is_compiling()
            or settings.get("differentiable")
            or not columns
            or not all(type(column) is list for column in columns)
            or not ownership.any_owned(columns[0])
        ):
            return original(*columns, **settings)
        with torch.no_grad():
            step(original, columns, settings)
        return torch.autograd.graph.increment_version(columns[0])

    return wrapper


@_wrapper
def _on_shards(function: Callable[..., None], columns: Columns, settings: dict[str, Any]) -> None:
    worker.raise_error()
    used = [column for column in columns if column]
    is_shared = len({id(g.cell.local) if isinstance(g, WholeDTensor) else id(g) for g in used[1]}) < len(used[1])
    for gradient in used[1] if is_shared else ():  # It must be divided only once, and its rows run in order.
        local_of(gradient)
    update = Update(function, settings, [bool(column) for column in columns])
    rows = [(_row(*entries), entries) for entries in zip(*used, strict=True)]
    unmade = [(index, row) for index, (row, _) in enumerate(rows) if row.lacks_state]
    at_once: dict[torch.device, list[Row]] = defaultdict(list)
    for row in (row for row, _ in rows) if is_shared else offloaded.queue(update, rows):
        take_notes(row.tensors[1])
        at_once[row.tensors[0].device].append(row)
    for device in sorted(at_once, key=lambda device: device.type == "cpu"):
        (update.on_host() if device.type == "cpu" else update).run(at_once[device])
    for index, row in unmade:
        for column, made in zip(used[2:], row.tensors[2:], strict=True):
            if column[index] is None and made is not None:
                column[index] = wrap_like(made, like) if isinstance(like := used[0][index], DTensor) else made


def _row(parameter: Tensor, gradient: Tensor, *state: Tensor | None) -> Row:
    """A small model's step is mostly this function, so usual cases come first."""
    row, layout = Row([parameter, gradient, *state], None), None
    if isinstance(parameter, WholeDTensor):
        layout = parameter.cell.spec
        if (notes := notes_of(master := parameter.cell.local)) is not None:
            row.copy = notes.copy
            settle(master)
    else:
        master = local_of(parameter)
    if isinstance(gradient, WholeDTensor) and (
        gradient.cell.spec is layout or (isinstance(parameter, DTensor) and same_layout(gradient, parameter))
    ):
        notes = awaited(shard := gradient.cell.local)
        row.divisor = notes.divisor if notes else None
    else:
        shard = _shard(gradient, parameter, is_gradient=True)
    if not shard.is_contiguous() and master.is_contiguous():
        shard, row.divisor = settle(shard).contiguous(), None
    row.tensors[:2] = master, shard
    for index, entry in enumerate(state, 2):
        if type(entry) is WholeDTensor and entry.cell.spec is layout:
            row.tensors[index] = settle(entry.cell.local)
        elif entry is None:
            row.lacks_state = True
        elif type(entry) is not Tensor or entry.ndim:
            row.tensors[index] = _shard(entry, parameter)
    return row


def _shard(entry: Tensor, parameter: Tensor, is_gradient: bool = False) -> Tensor:
    if not isinstance(parameter, DTensor) or (type(entry) is Tensor and not entry.ndim):
        return entry
    if isinstance(entry, DTensor) and same_layout(entry, parameter):
        return local_of(entry)
    if isinstance(entry, DTensor) and is_gradient:
        return local_of(redistribute(entry, spec_of(parameter)))
    if isinstance(entry, DTensor) or entry.shape != local_of(parameter).shape:
        raise _stale_state(entry, parameter)
    return entry


def _stale_state(entry: Tensor, parameter: Tensor) -> OptionError:
    return OptionError(
        f"The optimizer holds a tensor in the layout '{spec_of(entry)}' for a parameter of shape "
        f"{tuple(parameter.shape)} in '{spec_of(parameter)}'. Restore optimizer state with autopar.load."
    )


@_wrapper
def _on_wholes(update: Callable[..., None], columns: Columns, settings: dict[str, Any]) -> None:
    rows_on: dict[DeviceMesh | None, list[Any]] = defaultdict(list)
    for row in sorted(zip(*columns, strict=True), key=lambda row: -row[0].numel()):
        rows_on[row[0].device_mesh if isinstance(row[0], WholeDTensor) else None].append(row)
    for row in rows_on.pop(None, ()):
        update(*([entry] for entry in row), **settings)
    for mesh, rows in rows_on.items():
        comm = Comm.of(mesh)  # type: ignore[arg-type]
        for start in range(0, len(rows), comm.size):
            _run_round(update, rows[start : start + comm.size], settings, comm)


def _run_round(update: Callable[..., None], rows: list[Any], settings: dict[str, Any], comm: Comm) -> None:
    columns = list(zip(*rows, strict=True))
    wholes = [owners.collect(column, comm) for column in columns]
    if wholes[0] is not None:
        update(*([whole] for whole in wholes), **settings)
    for number, (whole, column) in enumerate(zip(wholes, columns, strict=True)):
        if number != 1:
            owners.hand_back(whole, column, comm)
