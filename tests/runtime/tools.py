"""A compiled model beside its plain twin, on real ranks."""

import contextlib
import copy
import functools
import importlib
import logging

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import autopar
from tests.ranks import on_ranks


def ranks(count):
    """Run the decorated test on this many ranks."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**kwargs):
            on_ranks(_run, count, test.__module__, test.__name__, kwargs, timeout=240)

        return launch

    return decorate


def _run(module, name, kwargs):
    torch.manual_seed(0)
    getattr(importlib.import_module(module), name).__wrapped__(**kwargs)


def compiled(model, shape=None, **options):
    mesh = autopar.init_mesh(shape)
    cluster = autopar.Cluster.preset("cpu" if mesh.device_type == "cpu" else "h100", tuple(mesh.shape))
    options = {"strategy": "zero3", "cluster": cluster, **options}
    return autopar.compile(model, mesh, **options)


def twins(model, shape=None, **options):
    plain = copy.deepcopy(model)
    return plain, compiled(model, shape, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(actual, expected, name=""):
    assert (actual is None) == (expected is None), name
    if expected is not None:
        expected = whole(expected.detach())
        actual = whole(actual.detach()).to(expected.device)  # Offloaded masters lie on the host.
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, msg=lambda m: f"{name}: {m}")


def assert_same(plain, model):
    """Weights, gradients and buffers."""
    for (name, expected), (our_name, actual) in zip(plain.named_parameters(), model.named_parameters(), strict=True):
        assert name == our_name
        assert_close(actual.grad, expected.grad, f"gradient of {name}")
        assert_close(actual, expected, name)
    for (name, expected), actual in zip(plain.named_buffers(), model.buffers(), strict=True):
        assert_close(actual, expected, name)


def on_both(plain, model, script):
    """``script(module)`` gives the same results and leaves the same state."""
    expected, actual = script(plain), script(model)
    if expected is not None:
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs, "result")
    assert_same(plain, model)


def assert_sharded(model):
    assert any(p.to_local().numel() < p.numel() for p in model.parameters())


def data(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator(torch.get_default_device()).manual_seed(seed))


def own(tensor, counts, dim=0):
    return tensor.split(list(counts), dim)[dist.get_rank()]


@contextlib.contextmanager
def warnings():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("autopar").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("autopar").removeHandler(handler)


def mlp(width=8, out=4):
    return nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, out))


class Heads(nn.Module):
    """A loss, and outputs that the loss does not fully cover."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(dropout))
        self.main = nn.Linear(16, 4)
        self.side = nn.Linear(16, 3)

    def forward(self, x):
        h = self.trunk(x)
        logits = self.main(h)
        return {"loss": logits.square().mean().exp(), "logits": logits, "side": self.side(h)}
