"""What one chunk's micro-batches share within a call: gathered weights, and the sums of gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from autopar.base.notes import settle, values_of
from autopar.ir.program import Program, State, gradient_key
from autopar.job.comm.communicator import Comm
from autopar.job.comm.sums import Sums
from autopar.job.comm.transfer import Pending, Transfer
from autopar.state.parameters.gradients import add_on_host


class _MappedPending(Pending):
    """A transfer whose results pass through a function."""

    def __init__(self, pending: Pending, function: Callable[[list[Any]], list[Any]]) -> None:
        super().__init__(())
        self._pending, self._function = pending, function

    def wait(self) -> list[Tensor | None]:
        return self._function(self._pending.wait())


class KeptGathers:
    """The first micro-batch gathers, and the others find the results here."""

    def __init__(self) -> None:
        self._results: dict[int, list[Tensor]] = {}
        self._early: dict[int, Pending] = {}

    def start_early(self, comm: Comm, transfer: Transfer, tensors: list[Tensor]) -> None:
        self._early[id(transfer)] = comm.start(transfer, tensors)

    def start(self, comm: Comm, transfer: Transfer, tensors: list[Tensor]) -> Pending:
        if id(transfer) in self._results:
            return Pending(self._results[id(transfer)])
        pending = self._early.pop(id(transfer), None) or comm.start(transfer, tensors)
        return _MappedPending(pending, partial(self._keep, id(transfer)))

    def _keep(self, key: int, results: list[Tensor]) -> list[Tensor]:
        self._results[key] = results
        return list(results)


class Totals(Sums):
    """Adds each reduced gradient to the call's total. Reductions that may wait do so for the last micro-batch.

    In a pipeline those then run on until ``finish``, or each stage would wait for the reductions of all later ones.
    """

    def __init__(self, totals: dict[str, Tensor], is_staged: bool) -> None:
        super().__init__()
        self._totals, self._is_staged = totals, is_staged
        self._running: list[Pending] = []

    def passes(self, transfer: Transfer) -> bool:
        return False

    def _total(self, transfer: Transfer, index: int) -> Tensor | None:
        return super()._total(transfer, index) if transfer.deferrable else self._totals.get(transfer.names[index])

    def start(self, comm: Comm, transfer: Transfer, tensors: list[Tensor]) -> Pending:
        runs_on = self._is_staged and not self.defers and transfer in self._held
        names = [None if x is self._totals.get(name) else name for name, x in zip(transfer.names, tensors, strict=True)]
        crosses = transfer.offload and not transfer.stays
        add: Any = partial(add_on_host, comm=comm, measures=not self.defers) if crosses else _add_on_device
        pending = _MappedPending(super().start(comm, transfer, tensors), partial(self._add, names, add))
        if not runs_on:
            return pending
        self._running.append(pending)
        return Pending([None] * len(transfer.names))

    def finish(self) -> None:
        while self._running:
            self._running.pop(0).wait()

    def _add(self, names: Sequence[str | None], add: Callable[..., Any], results: list[Tensor | None]) -> list[None]:
        for name, result in zip(names, results, strict=True):
            if name is not None and result is not None and self._totals.setdefault(name, result) is not result:
                add(self._totals[name], result)
        return [None] * len(names)


def _add_on_device(total: Tensor, term: Tensor) -> None:
    values_of(total).add_(values_of(term))


def share_gradients(program: Program, comm: Comm, totals: dict[str, Tensor], state: State) -> None:
    """Move the totals into the state. Stages that hold a tied weight add its summands in one order, and stay equal."""
    stage, gradients, sends, receives = program.stage, program.pipeline.gradients, [], {}
    tied = {name: settle(x).to(comm.device).contiguous() for name, x in totals.items() if gradients[name].holders[1:]}
    for name, (placeholder, makers, holders) in gradients.items():
        for maker, holder in product(makers, holders):
            if stage == maker != holder:
                sends.append((holder, [tied[name]]))
            elif stage == holder != maker:
                receives[name, maker] = (maker, [(tuple(state[placeholder].shape), state[placeholder].dtype)])
    waits = comm.send_and_receive(0, sends, list(receives.values())) if sends or receives else []
    arriving = dict(zip(receives, waits[len(sends) :], strict=True))
    for wait in waits[: len(sends)]:
        wait()
    for name, (placeholder, makers, holders) in gradients.items():
        master = state[placeholder]
        terms = [
            totals.pop(name) if peer == stage else arriving.pop((name, peer))()[0].to(master.device)
            for peer in (makers if stage in holders else ())
        ]
        state[gradient_key(placeholder)] = sum(terms[1:], terms[0]) if terms else torch.zeros_like(master)
