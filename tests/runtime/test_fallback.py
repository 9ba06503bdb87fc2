"""A forward that cannot be traced whole."""

import contextvars
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests.runtime.tools import (
    assert_close,
    assert_same,
    assert_sharded,
    compiled,
    data,
    mlp,
    on_both,
    own,
    ranks,
    twins,
    warnings,
)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 3)
        self.experts = nn.ModuleList(mlp(8, 8) for _ in range(3))
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        gates = self.router(x).softmax(-1)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (picked,) = torch.where(gates.argmax(-1) == number)
            y = y.index_add(0, picked, expert(x[picked]) * gates[picked, number, None])
        return y * self.gain


class Routed(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.layer = Experts()
        self.head = nn.Linear(8, 8)
        self.head.weight = self.stem.weight
        self.checkpointed = checkpointed

    def route(self, h):
        return self.layer(h * self.head.bias.exp())

    def forward(self, x):
        h = self.stem(x)
        h = h + (checkpoint(self.route, h, use_reentrant=False) if self.checkpointed else self.route(h))
        logits = self.head(h) + self.stem.bias
        return {"loss": logits.square().mean(), "logits": logits}


@ranks(2)
def test_sizes_that_depend_on_data():
    plain, model = twins(Routed(), strategy="auto")

    def train(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for step in range(12):
            optimizer.zero_grad()
            module(data(9, 8, seed=step) * 3)["loss"].backward()
            optimizer.step()

    with warnings() as messages:
        on_both(plain, model, train)
    assert len(messages) == (dist.get_rank() == 0) and all("test_fallback.py:" in message for message in messages)
    assert len(model.plans) <= 3 + 3 * 3
    assert all(p.to_local().numel() < p.numel() for p in model.parameters())
    assert model.plan.params.keys() == dict(plain.named_parameters()).keys()
    assert "test_fallback.py" in model.plan.fallbacks[0] and "Routed" in str(model.plan)


@ranks(2)
def test_python_sees_the_whole_of_a_local_batch():
    plain, model = twins(Routed(checkpointed=True), batch="local")
    counts, x = (2, 7), (data(9, 8) * 3).requires_grad_()
    mine = own(x.detach(), counts).clone().requires_grad_()
    expected, actual = plain(x), model(mine)
    assert_close(actual["logits"], own(expected["logits"], counts))
    (expected["loss"] + expected["logits"].sum() / 2).backward()
    (actual["loss"] + actual["logits"].sum()).backward()
    assert_close(mine.grad, own(x.grad, counts))
    assert_same(plain, model)
    assert_sharded(model)


@ranks(2)
def test_hooks_on_children_collect_real_tensors():
    collected = contextvars.ContextVar("collected")
    plain, model = twins(Switch(lambda x: x.sum() > 0))

    def script(module):
        hook = module.left.register_forward_hook(lambda child, args, output: collected.get().append(output))
        collected.set([])
        module(data(4, 8).abs())
        collected.get()[0].sum().backward()
        hook.remove()
        return collected.get()

    model(data(4, 8).abs())
    on_both(plain, model, script)


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(data(4, 64, 64) / 8)
        self.copies = []

    def forward(self, x):
        for _ in range(3):
            x = (x @ self.weights[int(x[0, :4].argmax())].T).tanh()
        self.copies.append(weakref.ref(self.weights.untyped_storage()))
        return x


@ranks(2)
def test_a_large_parameter_is_not_kept_whole_until_backward():
    plain, model = twins(Stacked())

    def script(module):
        x = data(4, 64).requires_grad_()
        loss = module(x).sum()
        assert module is plain or module.copies[-1]() is None
        loss.backward(retain_graph=True)
        loss.backward()
        return [x.grad]

    on_both(plain, model, script)
    loss = model(data(4, 64)).sum()
    torch.optim.SGD(model.parameters(), lr=0.1, foreach=True).step()
    with pytest.raises(autopar.AutoparError, match="between forward and backward"):
        loss.backward()


class Switch(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.left, self.right, self.choose = nn.Linear(8, 4), nn.Linear(8, 4), choose

    def forward(self, x):
        return (self.left if self.choose(x) else self.right)(x) + torch.rand(4)


@ranks(2)
def test_ranks_take_the_same_branch_or_say_so():
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    model = compiled(Switch(lambda x: (random.random() < 0.5) != (torch.rand(()).item() < 0.5)))
    results = torch.stack([model(data(4, 8)).detach() for _ in range(8)])
    others = [torch.empty_like(results) for _ in range(2)]
    dist.all_gather(others, results)
    assert torch.equal(*others) and len(model.plans) == 2

    torch.manual_seed(0)  # Python's generators still differ, and torch's must go on as in one process.
    model(data(4, 8))
    after = torch.rand(3)
    torch.manual_seed(0)
    torch.rand(()), torch.rand(4)
    assert torch.equal(after, torch.rand(3))
    model = compiled(Switch(lambda x: x.sum() > 16 * dist.get_rank()))
    model(torch.ones(4, 8))
    with pytest.raises(autopar.RankMismatchError, match=r"calling left.*calling right.*branch"):
        model(torch.ones(4, 8) / 4)
    model(torch.ones(4, 8))


class Scheduled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.limit, self.temperature = nn.Linear(8, 4), nn.Parameter(torch.full((4,), 2.0)), 1.0

    def forward(self, x):
        self.limit.data.clamp_(max=1.5)
        return (self.layer(x) * self.limit / self.temperature).square().mean()


@ranks(2)
def test_an_attribute_that_keeps_changing_stops_costing_compilations():
    plain, model = twins(Scheduled())

    def train(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.02, maximize=True)
        for step in range(20):
            module.temperature = 1.0 + step
            optimizer.zero_grad()
            module(data(4, 8)).backward()
            optimizer.step()

    on_both(plain, model, train)
    assert len(model.plans) <= 9
