"""Rows that run on other ranks than passed them."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import autopar
from autopar.frontends.compiler import trace_for
from autopar.ir.packing import dealt, dealt_nearby, fullest
from autopar.plan.options import Options
from autopar.runtime.interface import Request
from autopar.space.order import order_reader
from tests.runtime.tools import assert_close, assert_same, assert_sharded, data, own, ranks, twins

WIDTH = 8


class Net(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.layer, self.norm, self.table = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Parameter(data(6, 4))
        self.register_buffer("last", torch.zeros(6, 4))
        self.then = then

    def forward(self, x):
        return self.then(self, self.layer(x))


class FirstRowOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (torch.arange(len(gradient)) == 0)[:, None]


ANY_ORDER = {
    "batch norm": lambda net, h: net.norm(h),
    "dropout": lambda net, h: F.dropout(h),
    "centred": lambda net, h: (h - h.mean(0)) / h.amax(0),
    "twice": lambda net, h: torch.cat([h, h]),
    "own row": lambda net, h: h + (h > 0)[torch.arange(6)[:, None, None], torch.arange(4)[None, None]][:, 0],
}
ONE_ORDER = {
    "running sum": lambda net, h: h.cumsum(0),
    "first row": lambda net, h: h - h[0],
    "numbered": lambda net, h: h * torch.arange(6)[:, None],
    "numbers returned": lambda net, h: (h, torch.arange(6)),
    "parameter for each row": lambda net, h: h + net.table,
    "buffer": lambda net, h: (net.last.copy_(h.detach()), h.sum())[1],
    "all pairs": lambda net, h: h @ h.T,
    "best row": lambda net, h: (h.sum(), h.argmax(0)),
    "neighbours": lambda net, h: h.view(-1, 2, 4).diff(dim=1).sum(),
    "halves": lambda net, h: h.chunk(2)[0].sum(),
    "rolled": lambda net, h: h * h.roll(1, 0),
    "regrouped": lambda net, h: h.reshape(4, 6).sum(0),
    "other row": lambda net, h: h + (h > 0)[torch.arange(6).flip(0)[:, None, None], torch.arange(4)[None, None]][:, 0],
    "column by number": lambda net, h: (
        h * (h > 0)[torch.arange(6)[:, None, None], torch.arange(6)[:, None, None] % 4][:, 0]
    ),
    "in backward": lambda net, h: FirstRowOnly.apply(h),
}


@pytest.mark.parametrize("name", [*ANY_ORDER, *ONE_ORDER])
def test_the_graph_tells_whether_the_order_matters(name):
    net, x = Net({**ANY_ORDER, **ONE_ORDER}[name]), torch.empty(6, 4, device="meta")
    trace = trace_for(Request(net, "", (x,), {}, False, {0: 0}, frozenset()), Options(), "cpu")
    assert (order_reader(trace.joint) is None) == (name in ANY_ORDER)


def test_dealing_levels_the_groups():
    generator, ratios = np.random.default_rng(0), []
    for _ in range(30):
        borders = np.cumsum([0, *generator.integers(4, 6, size=8)])
        costs = generator.lognormal(6, 0.9, borders[-1]).clip(16, 2048)
        order = dealt(costs, borders)
        assert sorted(order) == list(range(len(costs)))
        ratios.append([fullest(each, borders)[0] / costs.mean() for each in (costs, costs[order])])
    before, after = np.mean(ratios, 0)
    assert before > 1.5 and after < 1.1


def test_a_rank_trades_rows_with_few_others():
    costs, borders = np.random.default_rng(0).lognormal(6, 0.7, 4096).clip(8, 2048), np.arange(0, 4097, 4)
    order = dealt_nearby(costs, borders, 1024)
    assert sorted(order) == list(range(4096)) and (order // 256 == np.arange(4096) // 256).all()
    assert fullest(costs[order], borders) < 1.25 * costs.mean() < 0.5 * fullest(costs, borders)


class Pooled(nn.Module):
    """An encoder with a floating input, a loss, and an output for each row."""

    def __init__(self, is_ordered=False):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.head, self.is_ordered = nn.Linear(WIDTH, 3), is_ordered

    def forward(self, x, mask):
        for block in self.blocks:
            q, k, v = block(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
        y = self.head(x[:, 0])
        y = y.cumsum(0) if self.is_ordered else y
        return y.square().mean(), y


def _mask(lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def _flops(work):
    """Of all ranks together, which padding adds to: each works on as many slots as the fullest."""
    with FlopCounterMode(display=False) as counter:
        work()
    dist.all_reduce(total := torch.tensor(counter.get_total_flops()))
    return int(total)


def _train_pooled(plain, model, lengths, counts):
    x, mask, weights = data(len(lengths), max(lengths), WIDTH).requires_grad_(), _mask(lengths), data(len(lengths), 3)
    mine, size = own(x.detach(), counts).clone().requires_grad_(), len(counts)
    loss, y = plain(x, mask)
    (loss + (y * weights).sum() / size).backward()
    actual = model(mine, own(mask, counts))
    (actual[0] + (actual[1] * own(weights, counts)).sum()).backward()
    assert_close(actual[0], loss)
    assert_close(actual[1], own(y, counts))
    assert_close(mine.grad, own(x.grad, counts))
    assert_same(plain, model)
    with torch.no_grad():
        return _flops(lambda: model(mine, own(mask, counts)))


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"stages": 2, "microbatches": 2, "strategy": "auto"}])
@ranks(2)
def test_each_rank_gets_its_own_results_back(options):
    """Without it, one rank of each micro-batch has the long rows. A stage's only rank has nobody to wait for."""
    lengths, flops = [20, 19, 4, 3, 18, 20, 5, 4] if options else [20, 19, 18, 20, 4, 3, 5, 4], []
    for balance in (False, True):
        plain, model = twins(Pooled(), batch="local", balance=balance, **options)
        flops.append(_train_pooled(plain, model, lengths, (4, 4)))
        assert_sharded(model)
    _train_pooled(plain, model, lengths, (7, 1))
    assert flops[1] == flops[0] if "stages" in options else flops[1] < 0.7 * flops[0]


@pytest.mark.parametrize("options", [{"microbatches": 4}, {"stages": 2, "microbatches": 8, "strategy": "auto"}])
@ranks(2)
def test_micro_batches_of_one_row_have_their_own_widths(options):
    """Rows that run side by side are alike, so that few slots are fillers."""
    batches, flops = ([20, 3, 20, 4, 3, 19, 4, 20], [20] * 8), []
    plain, model = twins(Pooled(), batch="local", balance=True, **options)
    for lengths in batches:
        flops.append(_train_pooled(plain, model, lengths, (4, 4)))
    assert flops[0] < 1.03 * flops[1] * sum(batches[0]) / sum(batches[1])


@ranks(3)
def test_ranks_may_pass_any_numbers_of_rows():
    plain, model = twins(Pooled(), batch="local", balance=True)
    for counts in ((3, 0, 5), (1, 6, 1)):
        _train_pooled(plain, model, [12, 11, 12, 2, 7, 3, 2, 5], counts)


@ranks(4)
def test_ranks_that_split_layers_share_their_rows():
    plain, model = twins(Pooled(), (2, 2), batch="local", balance=True, strategy="tp+zero3")
    _train_pooled(plain, model, [20, 19, 18, 20, 4, 3, 5, 4], (2, 2, 2, 2))
    assert_sharded(model)


@ranks(2)
def test_rows_stay_where_their_order_matters():
    _train_pooled(*twins(Pooled(is_ordered=True), batch="local", balance=True), [20, 19, 4, 3], (2, 2))


@ranks(2)
def test_an_outputs_gradient_inside_the_model_comes_back_too():
    plain, model = twins(Pooled(), batch="local", balance=True)
    x, mask = data(4, 20, WIDTH), _mask([20, 19, 4, 3])
    results = plain(x, mask), model(own(x, (2, 2)), own(mask, (2, 2)))
    for loss, y in results:
        y.retain_grad()
        loss.backward()
    assert_close(results[1][1].grad, 2 * own(results[0][1].grad, (2, 2)))


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, use_cache=False, **sizes))


def _text(lengths):
    mask = _mask(lengths)
    ids = torch.randint(1, 32, mask.shape, generator=torch.Generator().manual_seed(sum(lengths))) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


@ranks(2)
def test_by_default_each_rank_gets_its_own_loss_of_rows_that_ran_elsewhere():
    from autopar.frontends.integrations.calls import TrainerCalls

    plain, model = twins(_llama(), batch="local", fallback="local")
    model._context.around = TrainerCalls(model._context, ("loss",), torch.enable_grad, lambda outputs: outputs)
    flops = []
    for lengths in (((200, 180), (40, 36)), ((200, 36), (40, 180))):
        parts = list(map(_text, lengths))
        losses = [plain(**part).loss for part in parts]
        ((losses[0] + 3 * losses[1]) / 2).backward()
        loss = model(**parts[dist.get_rank()]).loss
        flops.append(_flops((loss * (1 + 2 * dist.get_rank())).backward))
        assert_close(loss, losses[dist.get_rank()])
        assert_same(plain, model)
    assert flops[0] <= 1.1 * flops[1]


@ranks(2)
def test_rows_of_documents_are_dealt_by_squared_lengths():
    plain, model = twins(_llama(), batch="local", balance=True, outputs=["loss"])
    ids, positions = _text([24] * 4)["input_ids"], torch.arange(24) % torch.tensor([[24], [24], [3], [4]])
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}
    loss = model(**{name: own(x, (2, 2)) for name, x in batch.items()}).loss
    assert loss.grad_fn.inner.call.rows.order == (0, 3, 1, 2)
    (expected := plain(**batch).loss).backward()
    loss.backward()
    assert_close(loss, expected)
    assert_same(plain, model)


def test_balance_needs_local_rows():
    with pytest.raises(autopar.OptionError, match='batch="local"'):
        autopar.solve(nn.Linear(2, 2), "cpu:2", (data(2, 2),), balance=True)
