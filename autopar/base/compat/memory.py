"""Settings of torch's allocator that have no public switch once the process runs."""

import torch


def expand_segments() -> None:
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
