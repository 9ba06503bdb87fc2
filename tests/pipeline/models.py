"""Models with what makes micro-batches and pipelines hard, and a comparison with one process."""

import contextlib
import copy
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.job.comm.sums import Sums
from tests.planner.models import Block
from tests.runtime.tools import assert_close, assert_same, compiled


class LanguageModel(nn.Module):
    """Its head is tied to its embedding, and its rows have unequal numbers of labels."""

    def __init__(self, width=16, layers=4, vocabulary=37, tied=True, dropout=0.0):
        super().__init__()
        self.embed, self.drop = nn.Embedding(vocabulary, width), nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(Block(width, 4) for _ in range(layers)))
        self.head = nn.Linear(width, vocabulary, bias=False)
        nn.init.normal_(self.embed.weight, std=0.3)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        logits = self.head(self.drop(self.blocks(self.embed(tokens))))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def sentences(rows, length=6, seed=0):
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    tokens, labels = torch.randint(37, (2, rows, length), generator=generator)
    return tokens, labels.masked_fill(torch.arange(length) > torch.arange(rows)[:, None] * 5 % length, -100)


class Layer(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    """Four layers with skip connections. ``end`` makes the result from the model, its last layer's output and input."""

    def __init__(self, end):
        super().__init__()
        self.layers, self.scale, self.end = nn.ModuleList(Layer() for _ in range(4)), nn.Parameter(torch.ones(())), end

    def forward(self, x):
        first = self.layers[0](x)
        second = self.layers[1](first)
        return self.end(self, self.layers[3](self.layers[2](second) + second) + first, x)


def loss_of(result):
    return result["loss"] if isinstance(result, dict) else result if result.ndim == 0 else result.square().mean()


def check(model, batches, shape=None, scale=1.0, **options):
    """Steps of SGD give one process's outputs, gradients and weights. Returns the compiled model."""
    print("Trying", options)
    plain = copy.deepcopy(model)
    model = compiled(model, shape, **{"strategy": "auto", **options})
    is_local = options.get("batch") == "local"

    def own(x):
        return x.tensor_split(dist.get_world_size())[dist.get_rank()] if is_local and x.ndim else x

    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
    for batch in batches:
        theirs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in batch]
        ours = [own(x).detach().clone().requires_grad_(x.is_floating_point()) for x in batch]
        expected, actual = plain(*theirs), model(*ours)
        for key in options.get("outputs", actual if isinstance(actual, dict) else [None]):
            assert_close(actual[key] if key else actual, own(expected[key] if key else expected), f"output {key}")
        (loss_of(expected) * scale).backward()
        (loss_of(actual) * scale).backward()
        assert_same(plain, model)
        for x, y in zip(ours, theirs, strict=True):
            assert_close(x.grad, None if y.grad is None else own(y.grad), "input gradient")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(plain, model)
    assert_arranged(model, **options)
    return model


def assert_arranged(model, stages=1, microbatches="auto", strategy=None, **_):
    plan = model.plan
    stages, microbatches = getattr(strategy, "pp", stages), getattr(strategy, "microbatches", microbatches)
    assert stages in ("auto", plan.stages) and microbatches in ("auto", plan.microbatches)
    if plan.stages > 1:
        held = [p.to_local().numel() > 0 for p in model.parameters()]
        assert not all(held) and any(autopar.to_global(p).numel() for p in model.parameters())


@contextlib.contextmanager
def products_added():
    """The names of the parameters whose gradient a product adds to an earlier one."""
    names, seen, add_product = set(), {}, Sums.add_product

    def noting(self, transfer, index, *args):
        name, result = transfer.names[index], add_product(self, transfer, index, *args)
        names.update([name] if name in seen and result.is_set_to(seen[name]) else [])
        seen[name] = result
        return result

    with patch.object(Sums, "add_product", noting):
        yield names
