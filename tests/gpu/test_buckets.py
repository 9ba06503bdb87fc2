"""Large tensors of a bucket travel unpacked, beside a buffer with the small ones."""

import os
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist

import autopar
from autopar.codegen import buckets
from autopar.frontends.check import check_here
from autopar.job.comm.communicator import Comm
from autopar.job.comm.transports import packed
from autopar.strategies import manual
from bench.sweep_models import build
from tests.gpu.nccl import on_nccl_ranks
from tests.ranks import on_ranks

SHAPES_AND_DIMS = [((8, 64), 0), ((3, 2), 0), ((7, 64), 0), ((64, 8), 1), ((0, 4), 0), ((4,), 0), ((1, 512), 0)]


def check():
    os.environ["AUTOPAR_TRANSPORT"], packed.ALONE_BYTES = "torch", 512
    comm = Comm.of(autopar.init_mesh())
    channel, rank = comm.lanes.channel("gather", 0, comm.device), dist.get_rank()
    torch.manual_seed(0)
    wholes = [torch.randn(shape).to(comm.device) for shape, _ in SHAPES_AND_DIMS]
    cuts = [(dim, 1, shape[dim], 1) for shape, dim in SHAPES_AND_DIMS]
    own = [x.tensor_split([(cut[2] + 1) // 2], cut[0])[rank] for x, cut in zip(wholes, cuts, strict=True)]
    for wire in (torch.float32, torch.bfloat16):
        assert len(channel._packs([x.shape for x in wholes], cuts, wire)) == 4
        torch.testing.assert_close(channel.all_gather(list(own), cuts, wire), [x.to(wire) for x in wholes])
        sums = channel.reduce_scatter(list(wholes), cuts, wire, torch.float32)
        torch.testing.assert_close(sums, [x.to(wire).float() * 2 for x in own])
        owned = [number != 2 + 4 * rank for number in range(len(wholes))]
        given = [x.clone() for x in wholes]
        sums = channel.all_reduce(list(given), owned, wire, torch.float32)
        torch.testing.assert_close(sums, [x.to(wire).float() * 2 for x in wholes])
        assert sums[0].is_set_to(given[0]) and torch.equal(given[2 + 4 * rank], wholes[2 + 4 * rank])


def test_a_bucket_of_large_and_small_tensors():
    (on_nccl_ranks if torch.cuda.is_available() else on_ranks)(check, 2)


def train_beside_tensor_parallelism():
    mesh, sizes, start = autopar.init_mesh((2, 2)), set(), Comm.start
    cluster = replace(autopar.Cluster.preset("h100" if mesh.device_type == "cuda" else "cpu", (2, 2)), overlap=0.8)

    def noting(comm, transfer, tensors):
        sizes.add((transfer.role, len(tensors) > 3))
        return start(comm, transfer, tensors)

    with (
        patch.dict(os.environ, AUTOPAR_TRANSPORT="torch"),
        patch.object(packed, "ALONE_BYTES", 2048),
        patch.object(buckets, "travels_beside", lambda device: True),
        patch.object(Comm, "start", noting),
    ):
        for zero in (0, 3):
            strategy = manual(dp=2, tp=2, zero=zero)
            check_here(partial(build, "llama"), mesh, cluster=cluster, strategy=strategy, bucket_mb=0.001)
    assert {("gather", True), ("reduce", True)} <= sizes


def test_a_blocks_transfers_are_one_launch_beside_blocking_collectives():
    (on_nccl_ranks if torch.cuda.is_available() else on_ranks)(train_beside_tensor_parallelism, 4)
