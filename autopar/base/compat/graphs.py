"""What CUDA graphs and streams need of the allocator, the dispatcher and the device."""

from typing import Any

import torch


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in a tensor that does not keep it allocated.

    Its storage is a byte too long, so that nothing takes it for a tensor with memory of its own, and keeps it.
    """
    whole = tensor.untyped_storage()
    if not tensor.numel():
        return tensor.new_empty(tensor.shape)
    storage = torch._C._construct_storage_from_data_pointer(whole.data_ptr(), tensor.device, whole.nbytes() + 1)
    alias = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    alias = alias.conj() if tensor.is_conj() else alias
    return alias._neg_view() if tensor.is_neg() else alias


def idle(cycles: int) -> None:
    """Hold up the current stream, on one thread of the device."""
    torch.cuda._sleep(cycles)


def is_observed() -> bool:
    """Whether a dispatch mode, such as a FLOP counter, expects to see every operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """What the end of a capture leaves undone when it fails."""
    torch._C._cuda_endAllocateToPool(device.index, pool)
