"""Pinned host memory of exact sizes. Torch would round each block up to a power of two, and never return one."""

from __future__ import annotations

import math
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_SMALL_BYTES = 1 << 20
"""Smaller tensors are not worth a region of their own."""
_PORTABLE = 1
_spare: dict[tuple[int, bool], list[mmap.mmap]] = defaultdict(list)


def host_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, recurs: bool = False) -> Tensor:
    """A tensor on the host that ``device`` can copy to and from while it computes.

    Pinning is slow, so the region of a tensor that ``recurs`` at every step is kept for the next one of its size.
    """
    size_bytes, pins = math.prod(shape) * dtype.itemsize, device.type == "cuda"
    if size_bytes < _SMALL_BYTES:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=pins)
    spare = _spare[size_bytes, pins]
    is_new = not (recurs and spare)
    # A fork would have to copy pinned pages that are private.
    region = mmap.mmap(-1, size_bytes, mmap.MAP_SHARED if pins else mmap.MAP_PRIVATE) if is_new else spare.pop()
    lease = memoryview(region)  # The tensor's storage keeps it, and nothing else does.
    tensor = torch.frombuffer(lease, dtype=dtype)
    if pins and is_new:
        tensor.zero_()  # Torch faults the pages in on many threads, and the driver on one.
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size_bytes, _PORTABLE))
    if recurs:
        weakref.finalize(lease, spare.append, region).atexit = False
    elif pins:
        weakref.finalize(lease, _unpin, region, tensor.data_ptr(), device, os.getpid()).atexit = False
    return tensor.view(tuple(shape)).detach()


def _unpin(region: mmap.mmap, address: int, device: torch.device, owner: int) -> None:
    """``region`` stays mapped until this returns. A fork has no CUDA context."""
    if os.getpid() == owner:
        torch.cuda.synchronize(device)
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(address))
