import datetime
import os
import socket
import tempfile
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autopar.base.errors import AutoparError, OptionError, RankMismatchError
from autopar.job.comm.communicator import Comm
from tests.comm import checks
from tests.ranks import on_new_ranks, on_ranks, restart_with_a_mortal_rank


def world():
    return Comm.of(init_device_mesh("cpu", (dist.get_world_size(),)))


def exit_with_a_child_alive(transport, folder):
    os.environ["AUTOPAR_TRANSPORT"] = transport
    rank = dist.get_rank()
    if (status := restart_with_a_mortal_rank(folder)) is not None:
        return status
    comm = world()
    comm.exchange([0])
    if rank == 2:
        if transport == "shared" and not os.fork():  # As a data loader's worker would, this outlives the rank.
            deadline = time.monotonic() + 60
            while os.path.exists(folder) and time.monotonic() < deadline:
                time.sleep(0.1)
        os._exit(0)
    with pytest.raises(AutoparError, match="Lost the connection to rank"):
        comm.move(torch.ones(100_000), "all_reduce", 0, None, None)
    with pytest.raises(AutoparError, match="out of step"):
        comm.broadcast_object(None)
    return 0


@pytest.mark.parametrize("transport", ["shared", "gloo"])
def test_a_dead_rank_ends_the_wait(transport):
    with tempfile.TemporaryDirectory() as folder:
        assert on_new_ranks(exit_with_a_child_alive, 3, transport, folder, timeout=50) == [0, 0, 0]


def disagree():
    comm = world()
    with pytest.raises(RankMismatchError, match="another collective"):
        comm.exchange([1]) if comm.index else comm.move(torch.ones(2), "all_reduce", 0, None, None)


def test_ranks_in_different_collectives_get_an_error():
    on_ranks(disagree, 2)


def stay_silent(folder):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=77))
    comm = world()
    assert comm.lanes.host.timeout_s == 77
    comm.lanes.host.timeout_s = 0.2
    if rank == 0:
        with pytest.raises(AutoparError, match="Rank 1 did not answer"):
            comm.exchange([1])


def test_the_jobs_timeout_applies(tmp_path):
    on_ranks(stay_silent, 2, tmp_path)


def without_shared_memory():
    def refuse(*_):
        raise PermissionError

    if dist.get_rank() == 1:
        socket.send_fds = refuse
    comm = world()
    assert not comm.lanes.host.shares_memory
    checks.check_small_collectives(comm)

    os.environ["AUTOPAR_TRANSPORT"] = "glo"
    with pytest.raises(OptionError, match="Did you mean 'gloo'"):
        Comm(comm.mesh)


def test_all_ranks_fall_back_to_gloo_if_one_cannot_share_memory():
    on_new_ranks(without_shared_memory, 3)


def on_parts_of_the_job(transport):
    os.environ["AUTOPAR_TRANSPORT"] = transport
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    with torch.inference_mode():
        checks.check_small_collectives(Comm.of(grid["rows"]))
    checks.check_small_collectives(Comm.of(grid["rows"]))
    checks.check_transfers(Comm.of(grid["columns"]))
    pair = DeviceMesh("cpu", [1, 3])
    if dist.get_rank() in (1, 3):
        checks.check_small_collectives(Comm.of(pair))
    else:
        with pytest.raises(OptionError, match="not in the mesh"):
            Comm.of(pair)


@pytest.mark.parametrize("transport", ["shared", "torch"])
def test_meshes_may_cover_part_of_the_job(transport):
    on_ranks(on_parts_of_the_job, 4, transport)
