"""A rank gets the results of the rows that it passed, whatever the other ranks pass."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.distributed import get_rank

import autopar
from tests.runtime.tools import assert_close, assert_same, assert_sharded, compiled, data, ranks, twins, warnings


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.table, self.linear, self.run = nn.Embedding(11, 6), nn.Linear(6, 6), run
        self.convolution = nn.Conv1d(6, 4, 3)
        self.register_buffer("usage", torch.zeros(6))

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def _tokens(length, rank):
    return torch.randint(1, 11, (2, length), generator=torch.Generator().manual_seed(rank))


def _beside_ddp(net, calls, pick=lambda result: result, **options):
    """Returns whether each call ran as one graph."""
    plain, model = twins(net, batch="local", **options)
    graphs = []
    for inputs in calls:
        expected, actual = pick(plain(**inputs)), pick(model(**inputs))
        assert_close(actual, expected)
        graphs.append(not model._context.ran_python)
        for module, result in ((plain, expected), (model, actual)):
            module.zero_grad()
            result.sin().sum().backward()
        for parameter in (p for p in plain.parameters() if p.grad is not None):
            dist.all_reduce(parameter.grad.div_(2))
        assert_same(plain, model)
    assert_sharded(model)
    return graphs


@ranks(2)
def test_lengths_are_padded_only_with_a_proof():
    rank = dist.get_rank()
    calls = [{"input_ids": _tokens(lengths[rank], rank)} for lengths in ((7, 7), (4, 7), (9, 3))]

    def convolve(m, input_ids):
        return m.convolution(m.table(input_ids).mT).relu().mean(-1)

    def branch(m, input_ids):
        return m.table(input_ids) * (2 if input_ids.shape[1] > 5 else 3)

    def python(m, input_ids):
        return m.table(input_ids).mean(1) * bool(input_ids.sum() > 0)

    with warnings() as messages:
        assert _beside_ddp(Net(convolve), calls) == [True, False, False]
    assert rank or any("mean may read the padding" in message for message in messages)
    assert _beside_ddp(Net(branch), calls[1:]) == [False, False]
    assert _beside_ddp(Net(python), calls[1:]) == [False, False]
    calls.append({"input_ids": _tokens(1 + rank, rank)})
    assert _beside_ddp(Net(lambda m, input_ids: m.linear(m.table(input_ids))), calls) == [True, True, True, False]

    def regress(m, input_ids, labels):
        return F.mse_loss(m.table(input_ids).sum(-1), labels)

    inputs = {**calls[1], "labels": data(*calls[1]["input_ids"].shape, seed=rank)}
    assert _beside_ddp(Net(regress), [inputs], pad={"input_ids": 0}) == [False]


def _stock(name, **settings):
    import transformers

    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**{**sizes, "num_attention_heads": 2, **settings})).eval()


@ranks(2)
def test_stock_models_with_masks_stay_one_graph():
    rank = dist.get_rank()
    ids = _tokens(4 + 3 * rank, rank)
    right, left = (torch.ones_like(ids).index_fill(1, torch.tensor(place), 0) for place in (-1, 0))
    calls = [{"input_ids": ids, "attention_mask": mask} for mask in (right, left)]

    def graphs(model, calls):
        return _beside_ddp(model, calls, lambda result: result.logits)

    assert graphs(_stock("LlamaForCausalLM"), calls[1:]) == [True]
    # Under eager attention, a query in the left padding averages over all keys.
    assert graphs(_stock("LlamaForCausalLM", attn_implementation="eager"), calls) == [True, False]
    assert graphs(_stock("BertForSequenceClassification"), calls) == [True, True]
    t5 = _stock("T5ForConditionalGeneration", d_ff=8, d_kv=4, num_decoder_layers=1, use_cache=False)
    assert graphs(t5, [{**calls[0], "decoder_input_ids": _tokens(7 - 2 * rank, rank)}]) == [True]


@ranks(2)
def test_the_graph_tells_tables_from_rows():
    x, same = data(6, 6, seed=dist.get_rank()), data(6, 6, seed=7)

    def nearest(m, x, anchors):
        return (m.linear(x) @ anchors.T).softmax(1).amax(1)

    calls = [{"x": x, "anchors": same}, {"x": x[:4], "anchors": same}, {"x": x, "anchors": same}]
    assert _beside_ddp(Net(nearest), calls) == [True] * 3
    assert _beside_ddp(Net(nearest), [{"anchors": same, "x": x}]) == [True]
    paired = [{"x": x, "y": same}, {"x": x, "y": x.flip(0)}]
    assert _beside_ddp(Net(lambda m, x, y: m.linear(x) * y), paired) == [True, True]
    assert _beside_ddp(Net(lambda m, x, y: m.linear(x) + y[x.argmax(1)]), paired[:1]) == [True]
    assert _beside_ddp(Net(lambda m, x, y: m.linear(x) / y.square().sum()), paired[:1]) == [False]


def _count(m, x):
    h = m.linear(x)
    counts = F.one_hot(h.argmax(1), 6).sum(0).float()
    dist.all_reduce(counts)
    m.usage += counts
    return h.square().mean()


def _contrast(m, x):
    h = m.linear(x)
    everyone = torch.cat(torch.distributed.nn.all_gather(h))
    return F.cross_entropy(h @ everyone.T, torch.arange(len(x)) + len(x) * dist.get_rank())


def _count_after_a_branch(m, x):
    return _count(m, x) if x.isfinite().all() else None


@ranks(2)
def test_a_forward_that_deals_with_other_ranks_gives_what_ddp_would():
    calls = [{"x": data(3, 6, seed=2 * step + dist.get_rank())} for step in range(2)]
    scaled = lambda m, x: m.linear(x).sum() / dist.get_world_size()  # noqa: E731
    for run in (_count, _contrast, _count_after_a_branch, scaled, lambda m, x: m.linear(x) + get_rank()):
        assert _beside_ddp(Net(run), calls) == [False, False]
    hidden = Net(lambda m, x: m.steps[bool(x.isfinite().all())](m, x))
    hidden.steps = {True: _count}
    with pytest.raises(autopar.OptionError, match=r'all_reduce.*fallback="local"'):
        compiled(copy.deepcopy(hidden), batch="local")(**calls[0])
    assert _beside_ddp(hidden, calls, fallback="local") == [False, False]

    plain = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
    model = compiled(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)), batch="local")
    expected = plain(torch.cat([data(3, 6, seed=rank) for rank in range(2)]))
    (expected.sin().sum() / 2).backward()
    model(calls[0]["x"]).sin().sum().backward()
    assert_same(plain, model)


@ranks(2)
def test_whole_batches_are_compared_at_every_call():
    rank = dist.get_rank()
    for run in (lambda m, x: m.linear(x).sum(), lambda m, x: m.linear(x).sum() * bool(x.sum() < 1e9)):
        model = compiled(Net(run))
        for x in (data(4, 6), data(3000, 6)):
            model(x)
            model(x)
            with pytest.raises(autopar.RankMismatchError, match=r'data of args.0.*batch="local"'):
                model(x.roll(rank, 0))
            model(x).backward()


@ranks(2)
def test_torchs_encoder_may_nest_a_ranks_own_rows():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    plain, model = twins(encoder, batch="local", fallback="local")
    x, padding = data(2, 4 + get_rank(), 8), torch.arange(4 + get_rank()) > torch.tensor([[3], [1]])
    with torch.no_grad():
        assert_close(*(each(x, src_key_padding_mask=padding) for each in (model, plain)))
