"""Suit the allocators to a plan: torch's on a GPU, and glibc's on a CPU mesh.

By default glibc returns some freed tensors to the system and keeps others. That serves neither speed nor a budget:
faulting the returned pages in again can take a third of a step, and the kept ones put resident memory well above what
tensors hold. So with memory to spare everything is kept for the next step, as a GPU's allocator does, and under a
tight budget everything is returned. Both settings hold for the whole process; a user's own are left alone.
"""

from __future__ import annotations

import ctypes
import logging
import os
import platform
from functools import cache

import torch

from autopar.base.compat.memory import expand_segments

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_WORTHWHILE_BYTES = 16 << 20
"""A smaller step is not worth changing the process for."""
_SPARE_FACTOR = 2.5
"""Kept memory fragments, so keeping needs a budget this many times the peak."""
_CROWDED = 0.8
"""A plan that takes more of a GPU has no room for the gaps in segments of fixed sizes."""
_SMALL_BYTES = 64 << 10
_MAX_HOLES = 2048
_policy = "default"


class _Mallinfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 3), ("mapped_blocks", ctypes.c_int), ("after", ctypes.c_int * 6))


def suit_device_allocator(peak_bytes: int, device: torch.device) -> None:
    """Call it with each plan for a GPU that replays no CUDA graphs."""
    share = peak_bytes / torch.cuda.get_device_properties(device).total_memory
    is_tuned = "PYTORCH_ALLOC_CONF" in os.environ or "PYTORCH_CUDA_ALLOC_CONF" in os.environ
    if share > _CROWDED * torch.cuda.get_per_process_memory_fraction(device) and not is_tuned:
        expand_segments()


def suit_host_allocator(peak_bytes: int, budget_bytes: int) -> None:
    """Call it with each plan for a CPU mesh. Once one budget has been tight, memory keeps being returned."""
    global _policy
    policy = "keep" if budget_bytes >= _SPARE_FACTOR * peak_bytes else "return"
    if peak_bytes < _WORTHWHILE_BYTES or _policy in (policy, "return") or (libc := _untuned_glibc()) is None:
        return
    if policy == "return":
        libc.mallopt(_M_MMAP_THRESHOLD, _SMALL_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _SMALL_BYTES)
        libc.malloc_trim(0)
        _fill_holes(libc)
    else:
        if not libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30):
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that older versions accept.
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    _policy = policy
    logging.getLogger("autopar").debug("The host allocator will now %s freed memory.", policy)


def _fill_holes(libc: ctypes.CDLL) -> None:
    """Tensors would go to the heap's free stretches first, and stay resident there after their end.

    Blocks that are never touched take those addresses for good, and no memory.
    """
    size_bytes = 1 << 30
    for _ in range(_MAX_HOLES):
        block, is_mapped = _allocate(libc, size_bytes)
        if is_mapped or not block:
            libc.free(block)
            size_bytes //= 2
        if size_bytes <= _SMALL_BYTES:
            return


def _allocate(libc: ctypes.CDLL, size_bytes: int) -> tuple[int | None, bool]:
    """A block, and whether it has a mapping of its own instead of a place in the heap."""
    mapped_before = libc.mallinfo().mapped_blocks
    block = libc.malloc(size_bytes)
    return block, libc.mallinfo().mapped_blocks > mapped_before


@cache
def _untuned_glibc() -> ctypes.CDLL | None:
    tuned = any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ)
    if tuned or "malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes, libc.mallinfo.restype = ctypes.c_void_p, (ctypes.c_void_p,), _Mallinfo
    # Until someone calls mallopt, freeing a mapped block makes the next one of its size come from the heap.
    libc.free(libc.malloc(30 << 20))
    block, is_mapped = _allocate(libc, 29 << 20)
    libc.free(block)
    return None if is_mapped else libc
