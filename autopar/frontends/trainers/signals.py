"""Lightning's answers to SIGTERM and to SLURM's signal, put off until all ranks give them together."""

from __future__ import annotations

import signal
from typing import Any

from autopar.job.comm import agreement
from autopar.job.mesh import all_ranks
from autopar.job.preemption import protect_loaders

_HANDLERS = ("_sigterm_notifier_fn", "_slurm_sigusr_handler_fn")


class AgreedSignals:
    """Lightning's own handlers start collectives wherever the signal finds a rank. While it fits, ours take a note."""

    def __init__(self, trainer: Any) -> None:
        """Before Lightning registers its handlers."""
        self._trainer, self._connector = trainer, trainer._signal_connector
        self._terminates, self._requeues, self._has_requeued = False, False, False
        protect_loaders()
        for name, handler in zip(_HANDLERS, (self._note_termination, self._note_requeueing), strict=True):
            vars(self._connector).pop(name, None)
            if trainer.state.fn == "fit":
                setattr(self._connector, name, handler)

    def _note_termination(self, *_: Any) -> None:
        self._terminates = True

    def _note_requeueing(self, *_: Any) -> None:
        self._requeues = True

    def act(self, batch_index: int) -> None:
        """At the start of a training batch. No checkpoint comes amid accumulation, whose gradients it would lose."""
        view, trainer = {"step": "looking for a signal"}, self._trainer
        _, (terminates, requeues) = agreement.meet(all_ranks(), view, self._terminates, self._requeues)
        if requeues and not self._has_requeued and batch_index % trainer.accumulate_grad_batches == 0:
            self._has_requeued = True
            type(self._connector)._slurm_sigusr_handler_fn(self._connector, signal.SIGUSR1, None)
        if terminates and not trainer.fit_loop._should_accumulate():
            self._connector.received_sigterm = True  # Lightning raises at the end of this batch.
