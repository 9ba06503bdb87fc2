"""Forward writes to frozen weights and to buffers, and a call that is over keeps no copy of them."""

import gc

import pytest
import torch
from torch import nn

from autopar.strategies import random
from tests.pipeline.models import Layer, assert_arranged
from tests.runtime.tools import assert_same, assert_sharded, data, ranks, twins

QUEUE_ROWS = 7001


class Teacher(nn.Module):
    """Frozen weights follow trained ones, take them over, and collect the batch's mean."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(3)))
        self.slow, self.last = Layer().requires_grad_(False), nn.Linear(16, 8).requires_grad_(False)
        self.centre = nn.Parameter(torch.zeros(8), requires_grad=False)

    def forward(self, x):
        with torch.no_grad():
            for average, weight in zip(self.slow.parameters(), self.layers[0].parameters(), strict=True):
                average.lerp_(weight, 0.1)
            self.last.weight.copy_(self.layers[2].down.weight)
        hidden = self.layers(x)
        loss = (hidden - self.slow(x) - self.centre.clone()).square().mean()
        self.centre.lerp_(hidden.detach().mean(0), 0.5)
        return loss


@ranks(3)
def test_frozen_weights_are_updated_in_forward():
    for options in (
        {"microbatches": 1},
        {"microbatches": 2},
        {"microbatches": 2, "batch": "local"},
        {"microbatches": 1, "stages": 3, "strategy": "auto"},
        {"microbatches": 2, "stages": 3, "strategy": "auto"},
        *({"strategy": random(seed)} for seed in range(4)),
    ):
        plain, model = twins(Teacher(), **options)
        for step in range(2):
            x = data(9, 8, seed=step)
            plain(x).backward()
            model(x.chunk(3)[torch.distributed.get_rank()] if "batch" in options else x).backward()
            assert_same(plain, model)
        assert_arranged(model, **options)
        if "microbatches" in options:
            assert_sharded(model)


class Queued(nn.Module):
    def __init__(self, replaces, adds):
        super().__init__()
        self.encode, self.probe, self.replaces, self.adds = nn.Linear(6, 6), nn.Linear(6, 1), replaces, adds
        self.register_buffer("queue", data(QUEUE_ROWS, 6))

    def forward(self, x):
        hidden = self.encode(x)
        loss, other = (hidden @ self.queue.clone().T).logsumexp(1).mean(), self.probe(hidden.detach()).square().mean()
        if self.replaces:
            self.queue = torch.cat([hidden.detach(), self.queue[: -len(x)]])
        else:
            self.queue[: len(x)] = hidden.detach()
        return loss + other if self.adds else loss, other


def queues():
    gc.collect()
    found = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == (QUEUE_ROWS, 6))
    return len({x.data_ptr() for x in found})


@ranks(2)
def test_a_finished_call_holds_no_copy_of_a_buffer():
    for replaces, adds in ((False, False), (True, False), (False, True)):
        (plain, model), total, counts = twins(Queued(replaces, adds)), 0, []
        for step in range(4):
            loss, other = model(data(4, 6, seed=step))
            loss.backward()
            total += loss + other if adds else loss
            counts += [queues()] * (step % 2)
        assert counts[0] == counts[1], (replaces, adds)
        if adds:
            with pytest.raises(RuntimeError, match="second time"):
                other.backward()
            continue
        # A loss that is still at hand can have its own backward.
        other.backward()
        for step in range(4):
            loss, other = plain(data(4, 6, seed=step))
            loss.backward()
        other.backward()
        assert_same(plain, model)
        assert queues() < counts[1]
