"""``HostPages``: where saved activations wait on the host, and their copies there and back on the side streams."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from autopar.job.comm.communicator import Comm
from autopar.job.comm.transfer import Pending
from autopar.job.pinned import host_empty

PAGE_BYTES = 32 << 20


def page_sizes(size_bytes: int) -> list[int]:
    """Whole pages, and a power of two for the rest. So few sizes serve rows of all lengths."""
    whole, rest = divmod(size_bytes, PAGE_BYTES)
    return [PAGE_BYTES] * whole + ([1 << (rest - 1).bit_length()] if rest else [])


@dataclass(eq=False)
class HostCopy:
    pages: list[Tensor]
    like: Tensor
    """On the meta device, with the strides that it comes back with."""


class HostPages:
    """Pinning is slow, so pages are used again, until no program is left that has a use for them.

    Only the side streams touch a page, and each starts after all that the main stream has waited for. A transfer keeps
    its pages until that wait, so the host never has to.
    """

    _shared: ClassVar[weakref.WeakValueDictionary[torch.device, HostPages]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._spare: dict[int, list[Tensor]] = defaultdict(list)

    @classmethod
    def of(cls, device: torch.device) -> HostPages:
        return cls._shared.setdefault(device, cls())

    def store(self, comm: Comm, x: Tensor) -> Pending:
        like = torch.empty_like(x, device="meta")
        x = x if x.stride() == like.stride() else torch.empty_like(x).copy_(x)
        copy = HostCopy([self._take(size, comm.device) for size in page_sizes(x.nbytes)], like)
        weakref.finalize(copy, self._give_back, copy.pages).atexit = False
        on_device, on_host = _parts(x, copy)
        return Pending([copy], [x], _copy(comm, "reduce", on_host, on_device))

    def load(self, comm: Comm, copy: HostCopy) -> Pending:
        x = torch.empty_like(copy.like, device=comm.device)
        return Pending([x], [copy], _copy(comm, "gather", *_parts(x, copy)))

    def _take(self, size_bytes: int, device: torch.device) -> Tensor:
        spare = self._spare[size_bytes]
        with torch.inference_mode(False):
            return spare.pop() if spare else host_empty((size_bytes,), torch.uint8, device)

    def _give_back(self, pages: list[Tensor]) -> None:
        for page in pages:
            self._spare[len(page)].append(page)


def _parts(x: Tensor, copy: HostCopy) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """A dense tensor's bytes, page by page, and their places on the host."""
    parts = x.as_strided((x.numel(),), (1,)).view(torch.uint8).split(PAGE_BYTES) if copy.pages else ()
    return parts, [page[: len(part)] for page, part in zip(copy.pages, parts, strict=True)]


def _copy(comm: Comm, lane: str, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> torch.cuda.Event | None:
    stream = comm.lanes.stream(lane) if comm.device.type == "cuda" else None
    if stream:
        stream.wait_stream(torch.cuda.current_stream(comm.device))
    with torch.cuda.stream(stream):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
    return stream.record_event() if stream else None
