"""A signal's handler runs amid whatever is running, so during a trace it would pass for a part of forward."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_INTERRUPTS = (signal.SIGINT, signal.SIGALRM)
"""These are sent to stop a computation, such as a trace that never ends."""


@contextmanager
def handlers_put_off() -> Iterator[None]:
    """Until the block ends."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)

    with ExitStack() as stack:
        stack.callback(lambda: list(map(signal.raise_signal, received)))
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if number not in _INTERRUPTS and callable(signal.getsignal(number)):
                    stack.callback(signal.signal, number, signal.signal(number, note))
        yield
