"""Activations cross to pinned memory beside the kernels, and tiles run CUDA's own."""

import functools
from unittest import mock

import pytest
import torch

from autopar.planner.constraints import Constraints
from tests.gpu.nccl import on_nccl_ranks
from tests.gpu.pretend import counting_replays
from tests.runtime.tools import on_both, twins
from tests.sequences import test_long_rows as long_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _model():
    return long_rows.adapted(long_rows.model_of(hidden_size=128, num_hidden_layers=3, initializer_range=0.05)).cuda()


def _batch():
    return {name: x.cuda() for name, x in long_rows.batch(2, 2048).items()}


def _train(backend):
    plain, model = twins(_model(), backend=backend, outputs=["loss"])
    offered = Constraints.levels
    on_host = mock.patch.object(Constraints, "levels", lambda self, block: offered(self, block)[-2:][:1])
    with long_rows.always_tiled(), on_host:
        on_both(plain, model, functools.partial(long_rows.train, batches=[_batch()] * 3))
    assert [(b.recompute, b.offload, b.is_tiled) for b in model.plan.blocks[1:-1]] == [("layers", True, True)] * 3


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_tiles_and_the_host_give_one_process_numbers(backend):
    on_nccl_ranks(_train, 2 if backend == "eager" else 1, backend)


def _replay():
    plain, model = twins(_model(), recompute=True, cuda_graphs=True, outputs=["loss"])
    with long_rows.always_tiled(), counting_replays() as played:
        on_both(plain, model, functools.partial(long_rows.train, batches=[_batch()] * 5))
    assert played and "put_tile" in long_rows.code_of(model)


def test_tiles_are_replayed():
    on_nccl_ranks(_replay, 1)
