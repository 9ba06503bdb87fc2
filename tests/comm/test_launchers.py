import os
import socket

import pytest
import torch.distributed as dist

import autopar
from autopar.base import allocation
from autopar.job import mesh
from tests.ranks import on_ranks


def under(launcher, port):
    rank = str(dist.get_rank())
    dist.barrier()
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        os.environ.pop(name, None)
    os.environ["MASTER_PORT"] = str(port)
    if launcher == "srun":
        os.environ.update(SLURM_PROCID=rank, SLURM_NTASKS="2")
        with pytest.raises(autopar.OptionError, match="not a task of srun"):
            autopar.init_mesh()
        os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_LOCALID="0", SLURM_STEP_TASKS_PER_NODE="1(x2)")
        with pytest.raises(autopar.OptionError, match="Set MASTER_ADDR"):
            autopar.init_mesh()
        os.environ["MASTER_ADDR"] = "127.0.0.1"
    else:
        values = {"RANK": rank, "SIZE": "2", "LOCAL_RANK": rank, "LOCAL_SIZE": "2"}
        os.environ.update({f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()})
    shape = tuple(autopar.init_mesh().shape)
    assert str(dist.get_rank()) == rank

    mesh._share_devices(f"card {rank}")
    assert "NCCL_HOSTID" not in os.environ
    mesh._share_devices("one card")
    assert os.environ["NCCL_HOSTID"].endswith(rank)
    return shape


@pytest.mark.parametrize(("launcher", "shape"), [("srun", (2, 1)), ("mpirun", (2,))])
def test_tasks_of_other_launchers_join_one_job(launcher, shape):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    assert on_ranks(under, 2, launcher, port, timeout=60) == [shape, shape]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/slurm/job_7/task_0",
            "sys/fs/cgroup/slurm/job_7/task_0/memory.max": "max",
            "sys/fs/cgroup/slurm/job_7/task_0/cpu.max": "max 100000",
            "sys/fs/cgroup/slurm/job_7/memory.max": "5000",
            "sys/fs/cgroup/slurm/job_7/memory.stat": "anon 1000\nfile 3000",
            "sys/fs/cgroup/slurm/job_7/cpuset.cpus.effective": "4-5,9",
        },
        {
            "proc/self/cgroup": "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
            "sys/fs/cgroup/memory/memory.stat": "total_rss 1000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_cores_and_memory_are_the_allocations(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(allocation, "_SYSTEM", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    assert (allocation.shared_cores(), allocation.available_memory()) == (3, 4000)
