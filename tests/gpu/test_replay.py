"""Replay gives what launching gives, to the last bit: on NCCL ranks, and on CPU ranks with pretended graphs."""

import contextlib
import copy
import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.codegen import passes
from autopar.state.parameters import copies
from tests.gpu import pretend
from tests.gpu.nccl import on_nccl_ranks
from tests.ranks import on_ranks

CALLS = []


@torch.library.custom_op("replay_test::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(float(x.sum()))
    return x.clone()


noted.register_fake(torch.empty_like)
noted.register_autograd(lambda ctx, grad: grad)


class Net(nn.Module):
    def __init__(self, dropout=0.0, extra=None, norm=nn.LayerNorm):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 64), nn.Linear(64, 50)
        self.blocks = nn.ModuleList(
            nn.Sequential(norm(64), nn.Linear(64, 128), nn.GELU(), nn.Dropout(dropout), nn.Linear(128, 64))
            for _ in range(3)
        )
        self.dropout, self.extra = dropout, extra

    def forward(self, tokens):
        x = self.table(tokens)
        heads = x.unflatten(-1, (2, 32)).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(heads, heads, heads, dropout_p=self.dropout).transpose(1, 2).flatten(2)
        for block in self.blocks:
            x = x + block(x)
        logits = self.head(self.extra(x) if self.extra else x)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), tokens.flatten()), "logits": logits}


def batch(step, length=8):
    return torch.randint(50, (4, length), generator=torch.Generator().manual_seed(step * 8 + dist.get_rank()))


def plain(model, step):
    out = model(batch(step))
    out["loss"].backward()
    return [out["loss"], out["logits"]]


def accumulating(model, step):
    with model.no_sync():
        first = plain(model, 2 * step)
    return first + plain(model, 2 * step + 1)


def changing_shapes(model, step):
    loss = model(batch(step, (8, 5, 11)[step % 3]))["loss"]
    loss.backward()
    return [loss]


def two_forwards(model, step):
    loss = model(batch(2 * step))["loss"] + model(batch(2 * step + 1))["loss"]
    loss.backward()
    return [loss]


def untidy(model, step):
    """Evaluation, a forward without backward, a second backward, and parameters that move."""
    if step % 2:
        with torch.inference_mode():
            return [model(batch(step))["logits"], model(batch(step + 50))["loss"]]
    if step == 4:
        model(batch(99))
    loss = model(batch(step))["loss"]
    if step == 6:
        loss.backward(retain_graph=True)
    loss.backward()
    if step == 8:
        local = next(model.parameters()).to_local().detach()
        local.untyped_storage().resize_(local.untyped_storage().nbytes() + 64)
    return [loss]


def train(original, loop, steps, **options):
    mesh = autopar.init_mesh()
    options = {"batch": "local", "cluster": autopar.Cluster.preset("h100", (2,)), "bucket_mb": 0.04, **options}
    model = autopar.compile(copy.deepcopy(original), mesh, **options)
    optimizer, seen, gradients = torch.optim.SGD(model.parameters(), lr=0.1), [], []
    torch.manual_seed(1)
    for step in range(steps):
        seen += loop(model, step)
        gradients += [p.grad for p in model.parameters() if p.grad is not None]
        optimizer.step()
        optimizer.zero_grad()
    assert options["strategy"] in ("ddp", "auto") or any(p.storage.split_axes for p in model.plan.params.values())
    if loop is two_forwards and "precision" in options:
        assert all(copies.dtype_of(p.cell.local) for p in model.parameters() if p.ndim > 1)
    return [x.detach() for x in seen] + [x.to_local().detach() for x in (*gradients, *model.parameters())]


CASES = {
    "sharded": ({}, plain, 4, {"strategy": "zero3"}),
    "replicated": ({}, plain, 4, {"strategy": "ddp"}),
    "tensor parallel": ({}, plain, 4, {"strategy": "tp"}),
    "dropout": ({"dropout": 0.2}, plain, 4, {"strategy": "zero3", "recompute": True}),
    "accumulation": ({}, accumulating, 4, {"strategy": "zero1", "accumulation": 2}),
    "changing shapes": ({}, changing_shapes, 18, {"strategy": "zero3"}),
    "two forwards": ({}, two_forwards, 4, {"strategy": "zero3"}),
    "untidy": ({}, untidy, 14, {"strategy": "zero3"}),
    "micro-batches": ({"dropout": 0.2}, plain, 4, {"strategy": "zero2", "microbatches": 3}),
    "lasting copies": ({"norm": nn.Identity}, two_forwards, 4, {"strategy": "ddp", "precision": "bf16"}),
    "stages": ({}, plain, 4, {"strategy": "auto", "stages": 2, "microbatches": 4, "schedule": "zero-bubble"}),
    "custom operator": ({"extra": lambda x: noted(x)}, plain, 4, {"strategy": "zero3"}),
}
GPU_CASES = {
    "offload": ({}, plain, 4, {"strategy": "zero3", "offload": True}),
    "inductor": ({"dropout": 0.2}, plain, 4, {"strategy": "zero3", "backend": "inductor", "precision": "bf16"}),
    "a wait for the device": ({"extra": lambda x: x + torch.nn.functional.one_hot(torch.multinomial(
        x.detach().flatten(0, 1).softmax(-1), 1), 64).view_as(x)}, plain, 4, {"strategy": "zero3"}),
}  # fmt: skip


def check(names):
    if not torch.cuda.is_available() or "nccl" not in str(dist.get_backend()):
        os.environ["AUTOPAR_TRANSPORT"] = "torch"
        pretend.install()
    for name in names:
        settings, loop, steps, options = (CASES | GPU_CASES)[name]
        torch.manual_seed(0)
        model = Net(**settings)
        CALLS.clear()
        with patch.object(passes, "accumulate_in_products"):  # It rounds in another order than graphs do.
            expected, expected_calls = train(model, loop, steps, cuda_graphs=False, **options), list(CALLS)
        CALLS.clear()
        with pretend.counting_replays() as played, no_warnings():
            actual = train(model, loop, steps, cuda_graphs=True, **options)
        assert len(played) >= 4, name
        assert expected_calls == CALLS, name
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda why, name=name: f"{name}: {why}")


@contextlib.contextmanager
def no_warnings():
    from autopar.codegen.replay import calls

    def fail(message, *args):
        raise AssertionError(message % args)

    calls._logger.warning = fail
    yield
    del calls._logger.warning


_QUICK = ["accumulation", "micro-batches", "untidy", "custom operator", "lasting copies"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks would run on the GPU")
@pytest.mark.parametrize("names", [_QUICK, pytest.param(sorted(CASES.keys() - _QUICK), marks=pytest.mark.slow)])
def test_on_cpu_ranks(names):
    on_ranks(check, 2, names)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", [*CASES, *GPU_CASES])
def test_on_nccl_ranks(name):
    on_nccl_ranks(check, 2, [name])
