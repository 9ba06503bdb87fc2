"""Real NCCL ranks for tests. Ranks that outnumber the GPUs share them."""

import faulthandler
import os
import tempfile

import torch
import torch.distributed as dist

from tests.ranks import on_ranks


def on_nccl_ranks(function, ranks, *args, timeout=120):
    """Each rank's result of the module-level ``function``, in a job whose backend is gloo on CPU and NCCL on CUDA."""
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(_rejoin, ranks, folder, function, args, timeout, timeout=timeout)


def _rejoin(folder, function, args, timeout):
    faulthandler.dump_traceback_later(timeout * 0.7)  # Ranks that hang show where.
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    if ranks > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ["LOCAL_RANK"] = str(rank % torch.cuda.device_count())
    torch.cuda.set_device(rank % torch.cuda.device_count())
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=rank, world_size=ranks)
    return function(*args)
