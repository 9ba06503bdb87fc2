"""Optimizers, construction and checkpoints on NCCL ranks, with some shards offloaded."""

import math
import traceback
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

import autopar
from autopar.state.parameters import parking
from tests.gpu.nccl import on_nccl_ranks
from tests.state import test_checkpoint, test_init, test_optimizers, test_tensor
from tests.state.shards import assert_same, give_gradients, twins

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
ON_HOST = (1, 3, 4)


def check_offloaded_steps(mesh):
    fused = (partial(optim.AdamW, fused=True), partial(optim.SGD, momentum=0.9, fused=True))
    for make in (*fused, optim.AdamW, optim.Adafactor):
        sharded, whole = twins(mesh, on_host=ON_HOST)
        ours, theirs = make(sharded, lr=0.1), make(whole, lr=0.1)
        for step, order in enumerate((2, math.inf, 2)):
            give_gradients(sharded, whole, step)
            torch.testing.assert_close(clip_grad_norm_(sharded, 1.0, order).cpu(), clip_grad_norm_(whole, 1.0, order))
            ours.step()
            theirs.step()
        assert sharded[1].to_local().is_pinned() and sharded[2].to_local().is_cuda
        assert_same(sharded, whole, make)


def check_construction(mesh):
    parking.MIN_PARKED_BYTES, parking.BLOCK_ELEMENTS = 0, 32

    def on_the_device():
        with torch.device("cuda"):
            return nn.Sequential(nn.Embedding(37, 9, padding_idx=21), nn.Linear(9, 70), nn.LSTM(4, 5))

    for build in (test_init.Awkward, on_the_device):
        model, _ = test_init.assert_built_alike(build, mesh)
        assert all(parameter.to_local().is_cuda for parameter in model.parameters())
    model, _ = test_init.assert_built_alike(lambda: nn.Linear(5, 8), mesh, device="cpu")
    assert model.weight.to_local().is_pinned()


def check_checkpoints(mesh, path):
    test_checkpoint.assert_resumes(test_checkpoint.FIXTURE, twins(mesh, on_host=ON_HOST)[0])
    models = []
    for on_host in (ON_HOST, (0, 1)):
        model = twins(mesh, on_host=on_host)[0]
        optimizer = optim.AdamW(model, lr=0.1, fused=True)
        if models:
            autopar.load(path, model, optimizer)
        else:
            give_gradients(model, twins(mesh)[1], 0)
            optimizer.step()
            autopar.save(path, model, optimizer)
            for _ in range(2):
                autopar.save(path, model, optimizer, wait=False)
        give_gradients(model, twins(mesh)[1], 1)
        optimizer.step()
        models.append((autopar.full_state_dict(model), torch.rand(3, device="cuda")))
    torch.testing.assert_close(*models)


def check_tensors(mesh):
    whole = torch.arange(90.0, device="cuda").view(3, 30)
    test_tensor.check_pairs(mesh, whole, ["S01,R", "R,S10", "S0,R;P1", "R,(3R*10S1)", "R,(3R*10S01)"])
    test_tensor.check_gradients(mesh, whole, test_tensor.FACTORED)
    test_tensor.check_torch_agrees(mesh, whole, ["S10,R", "R,S10", *test_tensor.FACTORED])


def on_four_ranks(path):
    """Every check runs, so that one launch reports all that fail."""
    mesh, failures = autopar.init_mesh((2, 2)), []
    for check in (
        check_offloaded_steps,
        partial(test_optimizers.check_grad_scaler, on_host=ON_HOST),
        partial(test_optimizers.check_mixed_precision, on_host=ON_HOST),
        partial(test_optimizers.check_half_masters, on_host=ON_HOST),
        partial(check_checkpoints, path=path),
        check_construction,
        check_tensors,
    ):
        try:
            check(mesh)
        except Exception:
            failures.append(traceback.format_exc(limit=-5))
            traceback.print_exc()
    return failures


def test_state_on_nccl_ranks(tmp_path):
    failures = [failure for found in on_nccl_ranks(on_four_ranks, 4, tmp_path) for failure in found]
    assert not failures, "\n".join(dict.fromkeys(failures))
