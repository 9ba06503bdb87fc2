"""Pictures run apart from their text, and only what changes ranks is sent."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import autopar
from autopar.job.comm.communicator import Comm
from tests.runtime.tools import assert_close, assert_same, compiled, data, own, ranks, twins, warnings

LENGTH, PIXELS, WIDTH = 12, 512, 4


class Captioner(nn.Module):
    """A picture becomes two tokens."""

    def __init__(self, is_listed=False):
        super().__init__()
        self.embed, self.head, self.is_listed = nn.Embedding(9, WIDTH), nn.Linear(WIDTH, 2), is_listed
        self.look = nn.Sequential(nn.Linear(PIXELS, 2, bias=False), nn.Tanh(), nn.Linear(2, 2 * WIDTH))

    def forward(self, tokens, pictures):
        seen = self.look(pictures).unflatten(1, (2, WIDTH))
        seen = torch.cat(list(seen)) if self.is_listed else seen
        return self.head(self.embed(tokens).masked_scatter((tokens == 0)[..., None], seen).cumsum(1)).square().mean()


def _train(plain, model, in_rows, rows, spare=0, needs_gradient=True):
    """Returns this rank's operations and the bytes that it has sent, in forward."""
    tokens = (torch.arange(LENGTH) >= 2 * torch.tensor(in_rows)[:, None]) * (1 + torch.arange(LENGTH) % 8)
    counts = [int(part.sum()) for part in torch.tensor(in_rows).split(rows)]
    counts[-1] += spare
    pictures = data(sum(counts), PIXELS).div(20).requires_grad_(needs_gradient)
    mine, comm = own(pictures.detach(), counts).clone().requires_grad_(needs_gradient), Comm.of(model.mesh)
    before = comm.bytes_sent
    with FlopCounterMode(display=False) as counter:
        loss = model(own(tokens, rows), mine)
    sent = comm.bytes_sent - before
    expected = plain(tokens, pictures)
    loss.backward(), expected.backward()
    assert_close(loss, expected)
    assert_close(mine.grad, own(pictures.grad, counts) if needs_gradient else None)
    assert_same(plain, model)
    return counter.get_flop_counts()["Global"].get(torch.ops.aten.mm, 0), sent


@pytest.mark.parametrize("is_listed", [False, True])
@ranks(3)
def test_pictures_are_shared_out_and_not_gathered(is_listed):
    plain, model = twins(Captioner(is_listed), batch="local", batch_dims={"pictures": 0}, strategy="ddp")
    rank, picture_bytes = dist.get_rank(), 4 * PIXELS
    for in_rows, leaving in (([6, 3, 0, 0, 0, 0], (6, 0, 0)), ([1, 2, 3, 0, 2, 1], (0, 0, 0))):
        _train(plain, model, in_rows, [2, 2, 2])
        flops, sent = _train(plain, model, in_rows, [2, 2, 2])
        assert flops == 3 * 2 * PIXELS * 2
        assert sent // picture_bytes == leaving[rank]
    _train(plain, model, [0, 1, 1, 0], [3, 0, 1], spare=1)
    _train(plain, model, [2, 0, 1, 1, 0, 2], [2, 2, 2], needs_gradient=False)
    with pytest.raises(RuntimeError, match="takes 32 elements, and the source has 24"):
        _train(plain, model, [1, 0, 0, 0, 1, 2], [2, 2, 2], spare=-1)


@ranks(4)
def test_under_other_layouts():
    for strategy in ("zero3", "tp+zero3", *map(autopar.strategies.random, range(3))):
        plain, model = twins(Captioner(), (2, 2), batch="local", batch_dims={"pictures": 0}, strategy=strategy)
        _train(plain, model, [4, 0, 1, 0, 2], [2, 1, 1, 1])


@ranks(2)
def test_an_evaluation_may_come_first():
    """It also compiles for training, and that compilation serves a step with the same sizes."""
    plain, model = twins(Captioner(), batch="local", batch_dims={"pictures": 0}, strategy="zero3")
    tokens = (torch.arange(LENGTH) >= 2 * torch.tensor([2, 1, 0, 2])[:, None]).long()
    with torch.no_grad():
        model(own(tokens, [2, 2]), own(data(5, PIXELS), [3, 2]))
    _train(plain, model, [2, 1, 0, 2], [2, 2], needs_gradient=False)


@ranks(2)
def test_solve_shares_them_out_as_compile_does():
    options = {"batch": "local", "batch_dims": {"pictures": 0}, "strategy": "ddp"}
    inputs = (torch.arange(LENGTH) >= 2 * torch.tensor([2, 1])[:, None]).long(), data(3, PIXELS)
    _, model = twins(Captioner(), **options)
    solved = autopar.solve(Captioner(), model.mesh, inputs, tune=1, **options)
    model(*inputs)
    assert solved.comm_bytes == model.plan.comm_bytes and solved.measured_step_time


class Picking(Captioner):
    def forward(self, tokens, pictures):
        places = (tokens == 0).flatten().cumsum(0).view_as(tokens) - 1
        return self.head(self.embed(tokens) + self.look(pictures).view(-1, WIDTH)[places]).square().mean()


@ranks(2)
def test_one_prompt_for_all_pictures_is_no_table():
    options = {"batch": "local", "batch_dims": {"pictures": 0}, "strategy": "ddp"}
    plain, model = twins(Captioner(), **options)
    for in_rows in ([1, 1, 1, 1], [3, 2, 0, 0]):
        _train(plain, model, in_rows, [2, 2])
    with warnings() as messages:
        compiled(Picking(), **options)(torch.tensor([[0, 0, 1]] * 2), data(2, PIXELS, seed=dist.get_rank()))
    assert dist.get_rank() or any('batch_dims={"tokens": 0}' in message for message in messages)
