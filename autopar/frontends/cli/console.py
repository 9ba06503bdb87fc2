"""What commands print."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

logger = logging.getLogger("autopar")
_SILENCE_S = 15


class Result(NamedTuple):
    text: str
    data: Callable[[], Any]
    """Makes the JSON value that ``--json`` prints instead."""


class _ProgressHandler(logging.Handler):
    def __init__(self, start: float) -> None:
        super().__init__()
        self.start, self.last = start, time.time()

    def emit(self, record: logging.LogRecord) -> None:
        self.last = time.time()
        warning = "warning: " * (record.levelno >= logging.WARNING)
        print(f"[{self.last - self.start:5.1f} s] {warning}{record.getMessage()}", file=sys.stderr, flush=True)


def started_at() -> float:
    """When the running command began, for the ranks that it starts."""
    return next((handler.start for handler in logger.handlers if isinstance(handler, _ProgressHandler)), time.time())


@contextlib.contextmanager
def show_progress(quiet: bool, start: float | None = None) -> Iterator[None]:
    """Print autopar's log on stderr, with the time since ``start``, and a sign of life when it is silent for long."""
    handler, done = _ProgressHandler(start or time.time()), threading.Event()

    def keep_alive() -> None:
        while not done.wait(1):
            if time.time() - handler.last > _SILENCE_S:
                logger.info("Still working")

    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    if sys.stderr.isatty() and start is None:
        threading.Thread(target=keep_alive, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
