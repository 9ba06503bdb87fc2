"""The save that is being written while training goes on. There is at most one."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from autopar.base.errors import CheckpointError
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm


class _PendingSave(Future[None]):
    """Remembers whether anyone has been told how it ended."""

    is_reported = False

    def __init__(self, write: Callable[[], None]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        # Python waits for a thread that is no daemon before it runs its exit functions.
        self.thread = threading.Thread(target=self._run, args=(write,), name="autopar-save", daemon=False)
        self.thread.start()

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(None)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.is_reported = super().exception(timeout), True
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error


_latest: list[_PendingSave] = []
os.register_at_fork(after_in_child=_latest.clear)


def start(write: Callable[[], None]) -> Future[None]:
    _latest[:] = [_PendingSave(write)]
    return _latest[0]


def wait() -> None:
    for saving in _latest:
        saving.thread.join()


def raise_unreported(comm: Comm | None) -> None:
    """Wait for the save. If it failed and no rank has asked, all raise its error."""
    wait()
    saving = _latest.pop() if _latest else None
    is_reported = agreement.on_any_rank(comm, "trying to save", saving is not None and saving.is_reported)
    if not is_reported:
        agreement.everywhere(comm, "ending the last save", saving.result if saving else tuple, CheckpointError)


@atexit.register
def _fail_at_exit() -> None:
    """An exit function's own error would leave the exit status at 0."""
    wait()
    if _latest and not _latest[0].is_reported and (error := _latest[0].exception()):
        traceback.print_exception(error)
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
