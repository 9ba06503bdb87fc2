"""Random numbers for Python that must do the same on every rank."""

from __future__ import annotations

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from autopar.job.comm.communicator import Comm


@contextmanager
def one_random_stream(comm: Comm, is_seeded: Callable[[str], bool] = lambda name: False) -> Iterator[None]:
    """Every rank draws the first rank's random numbers, from the generators "torch", "cuda", "python" and "numpy".

    One that had a stream of its own gets it back afterwards, unless the block has seeded it. The others go on alike.
    """
    generators = _generators(comm.device)
    states = {name: get_state() for name, (get_state, _) in generators.items()}
    codes = list(map(_code, states.values()))
    first = comm.broadcast_object(states) if comm.extremes(codes) != (codes, codes) else {}
    own = [name for name, code in zip(first, codes, strict=False) if _code(first[name]) != code]
    for name in own:
        generators[name][1](first[name])
    try:
        yield
    finally:
        for name in (name for name in own if not is_seeded(name)):
            generators[name][1](states[name])


def _generators(device: torch.device) -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to get and how to set the state of each."""
    found: dict[str, Any] = {
        "torch": (torch.get_rng_state, torch.set_rng_state),
        "python": (random.getstate, random.setstate),
        "numpy": (np.random.get_state, np.random.set_state),
    }
    if device.type == "cuda":
        found["cuda"] = partial(torch.cuda.get_rng_state, device), partial(torch.cuda.set_rng_state, device=device)
    return found


def _code(state: Any) -> int:
    parts = state if isinstance(state, tuple) else [state]
    return zlib.crc32(b"".join(np.asarray(part).tobytes() for part in parts if part is not None))
