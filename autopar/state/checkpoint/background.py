"""The save that is being written while training goes on. There is at most one."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from autopar.base.allocation import available_memory, usable_cores
from autopar.base.errors import CheckpointError
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm

_BLOCK_BYTES = 16 << 20
_MAX_COPIERS = 8
_USABLE_SHARE = 0.8
_logger = logging.getLogger("autopar")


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


def has_room(parts: dict[str, Tensor], comm: Comm | None) -> bool:
    """Whether every host can hold its ranks' snapshots."""
    hosts = comm.lanes.host.hosts if comm and comm.lanes.host else None
    sharers = hosts.count(hosts[comm.index]) if comm and hosts else 1
    needed_bytes, room_bytes = sum(part.nbytes for part in parts.values()), _USABLE_SHARE * available_memory() / sharers
    if needed_bytes > room_bytes:
        text = "A snapshot takes %.1f GiB and this rank's host has %.1f GiB for it, so training waits for the save."
        _logger.warning(text, needed_bytes / 2**30, room_bytes / 2**30)
    return agreement.on_all_ranks(comm, "making room for a snapshot", needed_bytes <= room_bytes)


def snapshot(parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies in ordinary host memory. Touching new pages is the slow part, so several threads do it."""
    with torch.inference_mode(False):
        copies = {key: torch.empty(part.shape, dtype=part.dtype, device="cpu") for key, part in parts.items()}
    blocks: list[Any] = []
    for key, part in parts.items():
        if part.is_cuda:
            torch.cuda.synchronize(part.device)
        if part.is_contiguous():
            flat = (x.detach().view(-1).split(_BLOCK_BYTES // part.itemsize) for x in (copies[key], part))
            blocks += zip(*flat, strict=True)
        else:
            blocks.append((copies[key], part.detach()))
    with ThreadPoolExecutor(min(usable_cores(), _MAX_COPIERS)) as pool:
        list(pool.map(_copy, *zip(*blocks, strict=True)))
    return copies


def _copy(target: Tensor, source: Tensor) -> None:
    if source.is_cuda and source.nbytes <= _BLOCK_BYTES:
        with torch.cuda.device(source.device):  # A new thread would open the first GPU.
            source = torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source)
    target.copy_(source)
