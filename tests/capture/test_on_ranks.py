"""What only capture's graphs contain, such as scatters, checks and symbolic scalars, survives sharding."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.frontends.check import check_here
from tests.capture.small import Small, rows
from tests.capture.test_mutation import VIEWS
from tests.ranks import on_ranks


def _writes(self, x):
    h = self.linear(x) * 1
    for name in ("slice", "select", "permuted", "diagonal", "strided"):
        VIEWS[name](h).mul_(0.5).add_(self.linear.bias.mean())
    self.count = self.count * 0.5 + h.detach().mean(0)
    return (h * self.count).square().mean()


def _validated(self, x):
    self.aux = self.linear(x).square().mean()
    return -torch.distributions.Normal(self.linear(x), x + 40).log_prob(x).mean() * x.shape[0] ** -0.5


def _checkpointed(self, x):
    return checkpoint(self.norm, self.linear(x), use_reentrant=True).sin().mean()


def _train():
    cluster = autopar.Cluster.preset("cpu", (2,))
    for seed, (forward, counts) in enumerate([(_writes, [4] * 3), (_validated, [4, 7, 10]), (_checkpointed, [6] * 3)]):

        def build(forward=forward, counts=counts):
            return Small(forward, norm=nn.BatchNorm1d(6)), lambda step: (rows(counts[step], step),)

        result = check_here(build, (2,), steps=3, strategy=autopar.strategies.random(seed), cluster=cluster)
        assert 1 <= len(result.plans) <= 3 and all("linear.weight" in plan.params for plan in result.plans)

    plain = Small(_validated)
    model = autopar.compile(
        Small(_validated), autopar.init_mesh((2,)), strategy="zero3", batch="local", cluster=cluster
    )
    own = rows().chunk(2)[torch.distributed.get_rank()]
    (model(own) + 3 * model.aux).backward()
    (plain(rows()) + 3 * plain.aux).backward()
    torch.testing.assert_close(model.linear.weight.grad.full_tensor(), plain.linear.weight.grad)
    with pytest.raises(ValueError, match="own check"):
        model(own - 99 * torch.distributed.get_rank())


def test_on_two_ranks():
    on_ranks(_train, 2)


def _normalise(mesh):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh()).double()
        forward = Small(lambda self, x: self.net(x).sin().mean(), net=model)
        return forward, lambda step: (1000 + rows([3, 5, 2][step], step).view(-1, 2, 3).double(),)

    found = set()
    for strategy in ("ddp", autopar.strategies.random(0), autopar.strategies.random(3)):
        options = {"strategy": strategy, "cluster": autopar.Cluster.preset("cpu", mesh)}
        result = check_here(build, mesh, steps=3, lr=1e-6, tolerance=1e-7, **options)
        found |= {collective.detail for plan in result.plans for collective in plan.collectives}
    return found


def test_ranks_merge_batch_statistics_of_uneven_and_empty_pieces():
    assert any("merge moments" in detail for detail in on_ranks(_normalise, 4, (2, 2))[0])
