"""``stop_requested``: a signal to one rank becomes a decision of all."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from functools import lru_cache
from types import FrameType
from typing import Any

import torch.distributed as dist

from autopar.base.compat import patches
from autopar.base.errors import OptionError
from autopar.job.comm import agreement
from autopar.job.launchers import is_launched
from autopar.job.mesh import all_ranks


class _Listener:
    """Notes the signals. Handlers that the script had set still run."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise OptionError("Python hands signals to the main thread, so call autopar.stop_requested there first.")
        self.has_signal = False
        self._earlier = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGUSR1)}
        os.register_at_fork(after_in_child=self._let_terminate)
        protect_loaders()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.has_signal = True
        if callable(earlier := self._earlier[signal.Signals(number)]):
            earlier(number, frame)

    def _let_terminate(self) -> None:
        """A pool ends its forked workers with SIGTERM, and waits for them."""
        if signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._earlier[signal.SIGTERM] or signal.SIG_DFL)


def protect_loaders() -> None:
    """Schedulers signal a data loader's workers too, whose death would fail the rank before it has saved."""
    if hasattr(signal, "sigwaitinfo"):
        patches.install("loader's worker", _work)


def _work(loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_obey_parent, daemon=True).start()
    loop(*args, **kwargs)


def _obey_parent() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


_listener = lru_cache(maxsize=1)(_Listener)


def stop_requested() -> bool:
    """Whether any rank has got SIGTERM or SIGUSR1 since the first call. Every rank calls this, once a step."""
    has_signal = _listener().has_signal
    if not dist.is_initialized() and not is_launched():
        return has_signal
    return agreement.on_any_rank(all_ranks(), "calling stop_requested", has_signal)
