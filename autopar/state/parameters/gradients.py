"""Accumulating gradients, now or, under ``no_sync()``, at the next backward outside it."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from autopar.base.compat.tensors import TENSOR_GRAD, ShardCell, base_of, has_hooks, is_lent, norms_of
from autopar.base.notes import ShardNotes, awaited, note, notes_of, on_device, settle, values_of
from autopar.job.comm.communicator import Comm
from autopar.job.comm.sums import Sums
from autopar.state.parameters import worker
from autopar.state.parameters.masters import is_offloaded
from autopar.state.tensors.dtensors import local_of, wrap_like
from autopar.state.tensors.whole.tensor import WholeDTensor

_holding: weakref.WeakValueDictionary[int, Deferral] = weakref.WeakValueDictionary()
_adding: deque[tuple[threading.Event, int]] = deque()
_WAITING_BYTES = 1 << 30


def accumulate(parameters: Sequence[Any], shards: Sequence[Tensor]) -> None:
    """What ``AccumulateGrad`` does, without DTensor's dispatch. It takes the shards over.

    Where a gradient is expected to be clipped next, its norm is taken too.
    """
    due: dict[torch.dtype, list[tuple[Tensor, ShardNotes]]] = defaultdict(list)
    for parameter, shard in zip(parameters, shards, strict=True):
        notes = _accumulate(parameter, shard)
        if notes is not None and _is_due(parameter.cell, notes.terms) and notes.norm is None:
            due[shard.dtype].append((parameter.grad.cell.local if notes.on_device is None else notes.on_device, notes))
    for group in due.values():
        for (_, notes), norm in zip(group, norms_of([total for total, _ in group]), strict=True):
            notes.norm = norm


def _accumulate(parameter: Any, shard: Tensor) -> ShardNotes | None:
    """Returns the notes of a sum on the device that nothing else can touch."""
    gradient, kept = parameter.grad, on_device(shard)
    on_host = kept is None and is_offloaded(parameter)
    if gradient is None:
        total = shard if base_of(shard) is None else settle(shard).detach()
        TENSOR_GRAD.__set__(parameter, wrap_like(total, parameter))
        notes = notes_of(total) or note(total, ShardNotes())
        notes.terms = 1
        return None if on_host else notes
    if isinstance(gradient, WholeDTensor) and isinstance(mark := gradient.cell.on_use, _GradientMark):
        mark.give_memory()
    earlier = awaited(gradient.cell.local) if isinstance(gradient, WholeDTensor) else None
    if not isinstance(gradient, WholeDTensor) or is_lent(total := gradient.cell.local):
        local_of(gradient).add_(settle(shard))
        return None
    terms = 1 + (earlier.terms if earlier else 0)
    if on_host:
        add_on_host(total, shard, Comm.of(parameter.device_mesh), _is_due(parameter.cell, terms)).terms = terms
        return None
    if kept is None:
        return note(settle(total).add_(settle(shard)), ShardNotes(terms=terms))
    values = values_of(total)
    values = kept.add_(total.to(kept.device)) if values is total else values.add_(kept)
    return note(total, ShardNotes(terms=terms, on_device=values))


def _is_due(cell: ShardCell, terms: int) -> bool:
    """Only clipping renews the expectation, so a loop that does not clip stops paying for norms."""
    if is_due := terms == cell.clipped_terms:
        cell.clipped_terms = 0
    return is_due


def add_on_host(total: Tensor, term: Tensor, comm: Comm, measures: bool) -> ShardNotes:
    """Queue the addition, behind all earlier ones. A term that waits takes host memory, so only a few may."""
    notes = note(settle(total), ShardNotes())

    def add() -> None:
        total.add_(settle(term))
        notes.norm = norms_of([total])[0] if measures else None

    _adding.append((end := worker.submit(add, math.inf, comm), term.nbytes))
    notes.wait = functools.partial(worker.wait, end)
    while _adding[0][0] is not end and (_adding[0][0].is_set() or sum(n for _, n in _adding) > _WAITING_BYTES):
        worker.wait(_adding.popleft()[0])
    return notes


def expect_clipping(parameters: Sequence[Tensor]) -> None:
    """These gradients are being clipped. The next ones will be measured after as many backward passes."""
    for parameter in parameters:
        if isinstance(parameter, WholeDTensor) and isinstance(parameter.grad, WholeDTensor):
            notes = notes_of(parameter.grad.cell.local)
            parameter.cell.clipped_terms = notes.terms if notes else 0


def accumulate_for_others(parameter: Any, local: Tensor) -> None:
    """A shard of a gradient that this rank's own backward does not make. The parameter's hooks must still see it."""
    if has_hooks(parameter):
        torch.autograd.backward(parameter, wrap_like(local, parameter))
    else:
        accumulate([parameter], [local])


def averages_ranks(node: Any) -> bool:
    """Whether a node of autograd stands for a parameter, which takes the mean of the ranks' plain gradients."""
    return isinstance(getattr(node, "variable", None), WholeDTensor)


def finish_all() -> None:
    """Reduce every model's deferred gradients into ``.grad``. A collective call, if there are any."""
    for deferral in list(_holding.values()):
        deferral.finish()


class _GradientMark:
    """The ``on_use`` of a gradient for which sums wait, perhaps those of several models."""

    def __init__(self, is_stand_in: bool, cell: ShardCell) -> None:
        self.is_stand_in, self.cell = is_stand_in, cell
        self.holders: list[tuple[Deferral, str]] = []

    def __call__(self, overwrites: bool) -> None:
        for deferral, name in list(self.holders):
            deferral.on_use(name, overwrites)

    def give_memory(self) -> None:
        if self.is_stand_in:
            with torch.inference_mode(False):
                self.cell.local, self.is_stand_in = self.cell.local.clone(memory_format=torch.contiguous_format), False


class Deferral:
    """The parameters of one model whose gradients wait, unreduced, in ``sums``.

    Between backward passes each has a ``.grad``, its mark, if only one that takes no memory. Removing or zeroing a mark
    drops its sum. Any other use of one first finishes all sums.
    """

    def __init__(self) -> None:
        self.is_allowed = False
        self.sums = Sums()
        self._held: dict[str, Any] = {}
        self._marks: dict[str, tuple[Tensor, _GradientMark]] = {}
        self._zeroed: set[str] = set()

    @contextmanager
    def allowed(self) -> Iterator[None]:
        before, self.is_allowed = self.is_allowed, True
        try:
            yield
        finally:
            self.is_allowed = before

    def hold(self, name: str, parameter: Tensor) -> None:
        self._held[name] = parameter
        _holding[id(self)] = self

    def pause(self) -> None:
        """At the end of a backward that deferred."""
        for name, parameter in self._held.items():
            if name not in self._marks:
                if is_stand_in := parameter.grad is None:
                    local = parameter.cell.local
                    parameter.grad = wrap_like(local.new_zeros(()).expand(local.shape), parameter)
                cell = parameter.grad.cell
                cell.on_use = cell.on_use or _GradientMark(is_stand_in, cell)
                cell.on_use.holders.append((self, name))
                self._marks[name] = parameter.grad, cell.on_use

    def on_use(self, name: str, overwrites: bool) -> None:
        if overwrites:
            self._zeroed.add(name)
        else:
            self.finish(self.cleared(keeps_marks=True))

    def cleared(self, keeps_marks: bool = False) -> set[str]:
        """Take the marks off, and return the names whose gradients were cleared, whose sums ``finish`` drops."""
        names = self._zeroed
        for name, (gradient, mark) in self._marks.items():
            parameter = self._held[name]
            mark.holders.remove((self, name))
            mark.cell.on_use = mark if mark.holders else None
            if parameter.grad is not gradient:
                names.add(name)
            elif keeps_marks or name in names:
                mark.give_memory()
            elif mark.is_stand_in and not mark.holders:
                parameter.grad = None
        self._marks.clear()
        return set(names)

    def finish(self, cleared: set[str] | None = None) -> None:
        if not self._held:
            return
        cleared, self._zeroed = self.cleared() | (cleared or set()), set()
        if len(cleared) == len(self._held):
            self.sums.discard()
        with torch.inference_mode(False), torch.no_grad():
            for name, local in self.sums.flush().items():
                if name not in cleared:
                    accumulate([self._held[name]], [local])
        self._held.clear()
        del _holding[id(self)]
