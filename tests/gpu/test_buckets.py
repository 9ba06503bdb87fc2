"""Large tensors of a bucket travel unpacked, beside a buffer with the small ones."""

import os

import torch
import torch.distributed as dist

import autopar
from autopar.job.comm.communicator import Comm
from autopar.job.comm.transports import packed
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
        owned = [number != 2 for number in range(len(wholes))]
        given = [x.clone() for x in wholes]
        sums = channel.all_reduce(list(given), owned, wire, torch.float32)
        torch.testing.assert_close(sums, [x.to(wire).float() * 2 for x in wholes])
        assert sums[0] is given[0] and torch.equal(given[2], wholes[2])


def test_a_bucket_of_large_and_small_tensors():
    (on_nccl_ranks if torch.cuda.is_available() else on_ranks)(check, 2)
