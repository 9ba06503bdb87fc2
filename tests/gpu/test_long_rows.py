"""Activations cross to pinned memory beside the kernels, and tiles run CUDA's own."""

import functools
from unittest import mock

import pytest
import torch

from autopar.planner.constraints import Constraints
from autopar.space.recompute import Level
from tests.gpu.nccl import on_nccl_ranks
from tests.gpu.pretend import counting_replays
from tests.runtime.tools import on_both, twins
from tests.sequences import test_long_rows as long_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _model(is_adapted=True):
    """At PEFT's default scale, random adapters make training chaotic: plain fp32 leaves fp64 within three steps."""
    model = long_rows.model_of(hidden_size=128, initializer_range=0.05)
    return (long_rows.adapted(model, lora_alpha=1) if is_adapted else model).cuda()


def _batch():
    return {name: x.cuda() for name, x in long_rows.batch(2, 1024).items()}


def _on_host():
    offered = Constraints.levels

    def levels(self, block):
        return (Level("layers", offload=True),) if Level("layers") in offered(self, block) else (Level("none"),)

    return mock.patch.object(Constraints, "levels", levels)


def _train(backend):
    """Adapters would double the regions that Inductor has to compile."""
    plain, model = twins(_model(is_adapted=backend == "eager"), backend=backend, outputs=["loss"], cache=False)
    with long_rows.always_tiled(), _on_host():
        on_both(plain, model, functools.partial(long_rows.train, batches=[_batch()] * 3))
    assert [(b.recompute, b.offload, b.is_tiled) for b in model.plan.blocks[1:-1]] == [("layers", True, True)] * 2
    assert "put_tile" in long_rows.code_of(model) and ".load(" in long_rows.code_of(model)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_tiles_and_the_host_give_one_process_numbers(backend):
    on_nccl_ranks(_train, 2 if backend == "eager" else 1, backend)


def _replay():
    plain, model = twins(_model(), recompute=True, cuda_graphs=True, outputs=["loss"], cache=False)
    with long_rows.always_tiled(), counting_replays() as played:
        on_both(plain, model, functools.partial(long_rows.train, batches=[_batch()] * 5))
    assert played and "put_tile" in long_rows.code_of(model)


def test_tiles_are_replayed():
    on_nccl_ranks(_replay, 1)
