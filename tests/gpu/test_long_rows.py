"""Activations cross to pinned memory beside the kernels, and tiles run CUDA's own."""

import functools
from unittest import mock

import pytest
import torch

from autopar.planner.constraints import Constraints
from tests.gpu.nccl import on_nccl_ranks
from tests.runtime.tools import on_both, twins
from tests.sequences import test_long_rows as long_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _train(backend):
    original = long_rows.adapted(long_rows.model_of(hidden_size=128, num_hidden_layers=3, initializer_range=0.05))
    batches = [{name: x.cuda() for name, x in long_rows.batch(2, 2048).items()}] * 3
    plain, model = twins(original.cuda(), backend=backend, outputs=["loss"])
    offered = Constraints.levels
    on_host = mock.patch.object(Constraints, "levels", lambda self, block: offered(self, block)[-2:][:1])
    with long_rows.always_tiled(), on_host:
        on_both(plain, model, functools.partial(long_rows.train, batches=batches))
    assert [(b.recompute, b.offload, b.is_tiled) for b in model.plan.blocks[1:-1]] == [("layers", True, True)] * 3


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_tiles_and_the_host_give_one_process_numbers(backend):
    on_nccl_ranks(_train, 2 if backend == "eager" else 1, backend)
