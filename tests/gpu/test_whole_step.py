"""Clipping and the update on two NCCL ranks, with all, some and none of the masters offloaded."""

import contextlib
import copy
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.ir.residency import Residency
from autopar.job.pinned import host_empty
from autopar.state.parameters import copies
from tests.gpu.nccl import on_nccl_ranks
from tests.runtime import test_whole_step as loops
from tests.runtime.test_residency import WAYS, in_pieces, with_residencies
from tests.runtime.tools import assert_close, assert_sharded, compiled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LOOPS = (loops.plain_loop, loops.reads_everything, loops.keeps_shards, loops.accumulates, loops.never_clears)
LOOPS += (loops.writes_weights, loops.schedules, loops.averages, loops.goes_back)


def _on_gpu(plain):
    plain.cuda().register_forward_pre_hook(lambda _, args: (args[0].cuda(),))
    return plain


def _pair(module, **options):
    return _on_gpu(copy.deepcopy(module)), compiled(module, **options)


def _wide():
    """Its middle weights are large enough for pinned regions of their own."""
    return nn.Sequential(nn.Linear(8, 1024), *(nn.Linear(1024, 1024) for _ in range(6)), nn.Linear(1024, 3))


def _half_offloaded(cluster):
    """A plan in which the layers take turns, so that no rate or budget decides the mix."""
    plan = autopar.solve(_wide(), cluster, (torch.ones(6, 8),), strategy="zero3", bucket_mb=0.1, offload=False)
    params = {name: replace(param, offload=int(name[0]) % 2 == 1) for name, param in plan.params.items()}
    return replace(plan, params=params, settings={**plan.settings, "offload": None, "cuda_graphs": None})


def _loops():
    torch.manual_seed(0)
    for options in ({"offload": True}, {"offload": True, "microbatches": 2}, {}):
        plain, model = _pair(loops.stack(), **options)
        with loops.slow_worker() as tasks:
            for loop in LOOPS[: 1 if "microbatches" in options else None]:
                loops.compare(plain, model, loop, loops.ADAMW)
            loops.compare(plain, model, loops.accumulates, loops.SGD)
        assert bool(tasks) == bool(options)
        assert_sharded(model)

    plain, model = _pair(_wide(), plan=_half_offloaded("h100:2"), bucket_mb=0.1)
    loops.compare(plain, model, loops.plain_loop, loops.ADAMW)
    shards = [parameter.to_local() for parameter in model.parameters()]
    assert {shard.device.type for shard in shards} == {"cpu", "cuda"}
    assert all(shard.is_cuda or shard.is_pinned() for shard in shards)

    for recurs in (False, False, True, True):
        region = host_empty((513, 1025), torch.float32, torch.device("cuda"), recurs)
        assert region.is_pinned() and region.untyped_storage().nbytes() == region.nbytes
        assert region.fill_(2).cuda(non_blocking=True).mean() == 2
        del region


def _residencies():
    torch.manual_seed(0)
    casts = [Residency(casts=True), Residency(False, True, True, True)]
    for ways, options in (([*WAYS[:5], *casts], {"accumulation": 3}), ([*casts, *WAYS[1:]], {"microbatches": 2})):
        model = with_residencies(copy.deepcopy(plain := loops.stack()), ways, **options)
        plain = _on_gpu(plain)
        with loops.slow_worker(), in_pieces():
            for number, loop in enumerate(LOOPS[: 4 if "microbatches" in options else None]):
                loops.compare(plain, model, loop, (loops.ADAMW, loops.SGD)[number % 2])
    for make in (partial(loops.ADAMW, fused=True), torch.optim.NAdam, torch.optim.ASGD, torch.optim.Adagrad):
        loops.compare(plain, model, loops.plain_loop, make)

    model = with_residencies(copy.deepcopy(plain := _wide()), WAYS[:4], accumulation=3)
    loops.compare(_on_gpu(plain), model, loops.accumulates, loops.ADAMW)
    list(loops.plain_loop(model, optimizer := loops.ADAMW(model.parameters()), 0))
    assert all(state["exp_avg"].to_local().is_pinned() for state in optimizer.state.values())


def test_loops_see_one_process():
    on_nccl_ranks(_loops, 2, timeout=180)


def test_streamed_updates_see_one_process():
    on_nccl_ranks(_residencies, 2, timeout=180)


def _lasting_copies():
    """Both optimizers get the same gradients, since rounding to 16 bits would magnify a last bit."""
    for number, make in enumerate((loops.ADAMW, partial(torch.optim.Adam, lr=0.01, weight_decay=0.1, fused=True))):
        model = compiled(_wide(), strategy="ddp", precision="bf16", cuda_graphs=bool(number))
        twins = [parameter.detach().full_tensor().requires_grad_() for parameter in model.parameters()]
        optimizers = make(model.parameters()), make(twins)
        for step in range(5):
            with mock.patch.object(copies, "copy_each_", None) if step else contextlib.nullcontext():
                loops.backward(model, step)
            for twin, parameter in zip(twins, model.parameters(), strict=True):
                twin.grad = parameter.grad.full_tensor()
            for weights, optimizer in zip((model.parameters(), twins), optimizers, strict=True):
                nn.utils.clip_grad_norm_(weights, 1e-3 if step % 2 else 1e3)
                optimizer.step()
            for twin, parameter in zip(twins, model.parameters(), strict=True):
                master, *narrow = copies.with_copy(parameter)
                assert narrow or parameter.ndim == 1
                assert all(torch.equal(x, master.bfloat16()) for x in narrow)
                assert_close(master, twin)
                assert_close(parameter.grad, twin.grad)
            model.zero_grad()


def test_adam_renews_the_copies_in_its_own_pass():
    on_nccl_ranks(_lasting_copies, 2, timeout=180)
