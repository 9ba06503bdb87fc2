import os
import time

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.job.comm.communicator import Comm
from tests.comm.test_elsewhere import impatient, stall
from tests.comm.test_messages import on_a_grid
from tests.gpu.nccl import on_nccl_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_messages_rows_and_broadcasts_over_nccl():
    on_nccl_ranks(on_a_grid, 4, "shared", timeout=45)


def fail_midway():
    impatient()
    comm = Comm.of(autopar.init_mesh())
    assert os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"
    comm.connect(0, [(1, 0)])
    if comm.index:
        time.sleep(0.3)
        return comm.abandon(MemoryError("no room"))
    with pytest.raises(autopar.AutoparError, match="Rank 1 failed in the middle of a step: MemoryError"):
        comm.send_and_receive(0, [], [(1, [((3,), torch.float32)])])[0]()[0].sum().item()
        comm.exchange([0])


def test_a_failure_ends_a_wait_on_the_device():
    on_nccl_ranks(fail_midway, 2, timeout=45)


@pytest.mark.parametrize("replays", [False, True])
def test_the_flight_recorder_names_the_missing_rank_and_the_module(replays):
    [line], none = on_nccl_ranks(stall, 2, replays, timeout=60)
    assert "in module '" in line and "on rank 0: rank 1 did not come" in line and not none


def reduce_alone():
    impatient()
    comm, x = Comm.of(autopar.init_mesh()), torch.ones(1, device="cuda")
    dist.all_reduce(x)
    if comm.index == 0:
        with pytest.raises(autopar.RankMismatchError, match=r"rank 1 in `x.item"):
            comm.exchange([0])
    dist.all_reduce(x)
    x.item()


def test_a_rank_that_waits_for_its_device_is_elsewhere_too():
    on_nccl_ranks(reduce_alone, 2, timeout=45)
