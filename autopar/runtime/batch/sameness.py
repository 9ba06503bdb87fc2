"""``DataCheck``: at every call, whether the inputs that must be equal on all ranks are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm

_SAMPLE_SIZE = 4093
"""Of a larger input, each call looks at so many elements, and the next call at others."""
_DIGEST_BITS, _COUNT_BITS = 32, 24


class _Excerpt(NamedTuple):
    values: dict[str, Tensor]
    """On the host, by the topic under which ranks compare them."""
    copied: torch.cuda.Event | None


class DataCheck:
    """Rides on a meeting that the ranks hold anyway: each brings its ``message``, and then calls ``compare``.

    Nothing waits for a GPU. Its samples are copied in the background, and compared once all ranks have theirs.
    """

    def __init__(self, comm: Comm) -> None:
        self._comm, self._calls = comm, 0
        self._waiting: list[_Excerpt] = []
        self._arrived = 0
        """How many of those every rank had at the last meeting."""
        self._due: list[_Excerpt] = []
        self._new: list[_Excerpt] = []

    def message(self, inputs: Mapping[str, Tensor]) -> int:
        """A digest of the samples that are due, and the number of further ones that this rank has."""
        self._due, self._new = self._waiting[: self._arrived], []
        if inputs and self._comm.size > 1:
            values = {topic: self._sample(x) for topic, x in inputs.items() if x.layout == torch.strided}
            if self._comm.device.type == "cuda":
                self._new = [_Excerpt(values, torch.cuda.current_stream().record_event())]
            else:
                self._due = [_Excerpt(values, None)]
        further = self._waiting[self._arrived :]
        ready = next((n for n, each in enumerate(further) if each.copied and not each.copied.query()), len(further))
        sums = tuple([agreement.checksum(x) for sample in self._due for x in sample.values.values()])
        return hash(sums) % 2**_DIGEST_BITS << _COUNT_BITS | ready

    def compare(self, least: int, greatest: int) -> None:
        self._waiting = self._waiting[self._arrived :] + self._new
        self._calls, self._arrived = self._calls + 1, least % 2**_COUNT_BITS
        if least >> _COUNT_BITS != greatest >> _COUNT_BITS:
            for sample in self._due:
                when = " in an earlier call" if sample.copied else ""
                view = agreement.checksums({topic + when: x for topic, x in sample.values.items()})
                agreement.require_equal(self._comm, {"step": "comparing inputs", **view})

    def _sample(self, x: Tensor) -> Tensor:
        step = x.numel() // _SAMPLE_SIZE + 1
        sample = x.detach().reshape(-1)[self._calls % step :: step]
        return sample.to("cpu", non_blocking=self._comm.device.type == "cuda", copy=True)
