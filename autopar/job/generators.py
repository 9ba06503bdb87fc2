"""Random numbers for Python that must do the same on every rank."""

from __future__ import annotations

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from autopar.job.comm.communicator import Comm


@contextmanager
def one_random_stream(comm: Comm) -> Iterator[None]:
    """Every rank draws the first rank's random numbers: torch's, Python's and NumPy's."""
    own = _generator_states(comm.device)
    code = zlib.crc32(b"".join(np.asarray(part).tobytes() for part in (own[0], own[1][1], *own[2][1:3], *own[3:])))
    differs = comm.extremes([code]) != ([code], [code])
    if differs:
        _set_generator_states(comm.broadcast_object(own), comm.device)
    try:
        yield
    finally:
        if differs and comm.index:
            _set_generator_states(own, comm.device)


def _generator_states(device: torch.device) -> list[Any]:
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), random.getstate(), np.random.get_state(), *on_device]


def _set_generator_states(states: list[Any], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states[3], device)
