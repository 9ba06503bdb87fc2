"""Ranks that hold different lengths, different numbers of pictures, or none."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import autopar
from tests.runtime.tools import assert_close, assert_same, assert_sharded, compiled, data, own, ranks, twins, warnings

VOCABULARY = 9


def _tokens(rows, length, seed=0):
    return torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def _joined(parts, fill):
    length = max(part.shape[1] for part in parts)
    return torch.cat([F.pad(part, (0, length - part.shape[1]), value=fill) for part in parts])


class Tagger(nn.Module):
    def __init__(self, branches=False):
        super().__init__()
        self.embed, self.head, self.branches = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY), branches

    def forward(self, tokens, labels):
        logits = self.head(self.embed(tokens).cumsum(1))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        if self.branches and loss.item() > 0:
            return {"loss": loss, "logits": logits}
        return {"loss": loss, "logits": logits, "flat": logits.flatten(0, 1), "shifted": logits[:, 1:]}


@pytest.mark.parametrize("branches", [False, True])
@ranks(2)
def test_lengths_are_padded_and_come_back_as_they_were(branches):
    plain, model = twins(Tagger(branches), batch="local", pad={"tokens": 0})
    for sizes in (((2, 4), (3, VOCABULARY)), ((2, 7), (2, 3)), ((3, 5), (0, 2)), ((1, 6), (3, 6))):
        parts = [_tokens(*size, seed=size[1]) for size in sizes]
        mine, counts = parts[dist.get_rank()], [len(part) for part in parts]
        expected, actual = plain(_joined(parts, 0), _joined(parts, -100)), model(mine, mine)
        logits = own(expected["logits"], counts)[:, : mine.shape[1]]
        assert_close(actual["loss"], expected["loss"])
        if len(mine):
            assert_close(actual["logits"], logits)
        if len(mine) and not branches:
            assert_close(actual["flat"], logits.flatten(0, 1))
            assert_close(actual["shifted"], logits[:, 1:])
        (expected["loss"] + expected["logits"][_joined(parts, 0) > 0].sum() / 2).backward()
        (actual["loss"] + actual["logits"].sum()).backward()
        assert_same(plain, model)
    assert branches or len(model.plans) <= 4
    assert_sharded(model)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 4)

    def forward(self, source, target):
        return self.embed(source) * 2, self.embed(target)


@ranks(2)
def test_two_lengths_that_are_padded_to_one_size_stay_apart():
    model = compiled(Pair(), batch="local", pad={"source": 0, "target": 0})
    lengths = [(5, 3), (2, 5)][dist.get_rank()]
    assert tuple(y.shape[1] for y in model(*(_tokens(2, n) for n in lengths))) == lengths
    with pytest.raises(autopar.OptionError, match="Did you mean 'target'"):
        compiled(Pair(), batch="local", pad={"targets": 0})(_tokens(2, 3), _tokens(2, 3))


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.look, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(6, 8), nn.Linear(8, 2)

    def forward(self, tokens, pictures=None):
        h = self.embed(tokens)
        if pictures is not None:
            h = h.masked_scatter((tokens == 0)[..., None], self.look(pictures))
        y = self.head(h.tanh())
        return y.square().mean(), y


@ranks(2)
def test_each_rank_has_its_own_number_of_pictures():
    plain, model = twins(Captioner(), batch="local", batch_dims={"pictures": 0})
    for counts in ((3, 1), (0, 3), (2, 2), (0, 0), (4, 0)):
        tokens, pictures = _tokens(4, 3), data(sum(counts), 6).requires_grad_()
        for rank, count in enumerate(counts):
            tokens.view(2, -1)[rank, :count] = 0
        mine = own(pictures.detach(), counts).clone().requires_grad_()
        loss, y = plain(tokens, pictures if len(pictures) else None)
        actual = model(own(tokens, (2, 2)), **({"pictures": mine} if len(mine) else {}))
        assert_close(actual[1], own(y, (2, 2)))
        loss.backward()
        actual[0].backward()
        assert_same(plain, model)
        if len(mine):
            assert_close(mine.grad, own(pictures.grad, counts))
    with pytest.raises(autopar.RankMismatchError, match=r"rank 1 passes pictures.*batch_dims"):
        compiled(Captioner(), batch="local")(_tokens(2, 3), data(1, 6) if dist.get_rank() else None)


def _llava():
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=LlamaConfig(vocab_size=32, use_cache=False, **sizes),
        image_token_index=31,
        vision_feature_layer=-1,
    )
    return LlavaForConditionalGeneration(config)


def _qwen():
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text |= {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 32, "rope_parameters": rope, "use_cache": False}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": 16, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    marks = {"image_token_id": 31, "video_token_id": 30, "vision_start_token_id": 29, "vision_end_token_id": 28}
    return Qwen3VLForConditionalGeneration(Qwen3VLConfig(text_config=text, vision_config=vision, **marks))


def _batch(build, pictures, length, seed):
    """Two rows; the first has the pictures, of four tokens each."""
    ids = _tokens(2, length, seed)
    for number in range(pictures):
        ids[0, 5 * number : 5 * number + 5] = torch.tensor([29, 31, 31, 31, 31])
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.masked_fill(ids == 31, -100)}
    if pictures and build is _llava:
        batch["pixel_values"] = data(pictures, 3, 8, 8, seed=seed)
    elif pictures:
        batch["pixel_values"] = data(16 * pictures, 24, seed=seed)
        batch |= {"image_grid_thw": torch.tensor([[1, 4, 4]] * pictures), "mm_token_type_ids": (ids == 31).long()}
    return batch


def _one_batch(parts):
    if any("mm_token_type_ids" in part for part in parts):
        parts = [{"mm_token_type_ids": torch.zeros_like(part["input_ids"]), **part} for part in parts]
    found = {key: [part[key] for part in parts if key in part] for part in parts for key in part}
    return {
        key: torch.cat(xs) if key.startswith(("pixel", "image")) else _joined(xs, -100 * (key == "labels"))
        for key, xs in found.items()
    }


@pytest.mark.parametrize(("name", "fallback"), [("_llava", "whole"), ("_qwen", "local"), ("_qwen", "whole")])
@ranks(2)
def test_vision_language_models_train_on_mixed_batches(name, fallback):
    build = globals()[name]
    vouched = {"input_ids": 0} if (name, fallback) == ("_qwen", "whole") else None  # It has no graph, so no proof.
    plain, model = twins(build(), batch="local", fallback=fallback, pad=vouched)
    for step, sizes in enumerate((((2, 12), (0, 7)), ((1, 8), (2, 11)))):
        parts = [_batch(build, *size, seed=step + size[1]) for size in sizes]
        actual = model(**parts[dist.get_rank()])
        actual.loss.backward()
        if fallback == "local":
            losses = [plain(**part).loss for part in parts]
            (sum(losses) / 2).backward()
            assert_close(actual.loss, losses[dist.get_rank()])
        else:
            (loss := plain(**_one_batch(parts)).loss).backward()
            assert_close(actual.loss, loss)
        assert actual.logits.shape == (2, sizes[dist.get_rank()][1], 32)
        assert_same(plain, model)
    assert_sharded(model)


class Wandering(nn.Module):
    """Each row count takes another path."""

    def __init__(self):
        super().__init__()
        self.extra, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.body, self.gain = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)), nn.Parameter(data(8))

    def forward(self, x):
        for _ in range(int(x[0, 0].item())):
            x = self.extra(x).tanh()
        y = self.body(self.norm(x)) * self.gain
        return y.square().mean(), y


@ranks(3)
def test_local_python_gives_what_ddp_would():
    plain, model = twins(Wandering(), batch="local", fallback="local")
    rank = dist.get_rank()
    for turns in ((0, 2, 1), (1, 1, 1), (0, 0, 0)):
        xs = [data(3 + n, 8, seed=n).index_fill(1, torch.tensor(0), turn) for n, turn in enumerate(turns)]
        mine, xs = xs[rank].clone().requires_grad_(), [x.requires_grad_() for x in xs]
        buffers = copy.deepcopy(plain.norm)
        results = [plain(x) for x in xs[::-1]][::-1]
        sum(loss + y.sum() for loss, y in results).div(3).backward()
        with warnings() as messages:
            loss, y = model(mine)
        (loss + y.sum()).backward()
        assert_close(loss, results[rank][0])
        assert_close(mine.grad, xs[rank].grad)
        h = xs[0]
        for _ in range(turns[0]):
            h = plain.extra(h).tanh()
        buffers(h)
        plain.norm.running_mean, plain.norm.running_var, plain.norm.num_batches_tracked = buffers.buffers()
        assert_same(plain, model)
        assert all("rank's own" in message for message in messages)
    assert model.plan.params["body.0.weight"].zero == 3 and model.plans
    assert_sharded(model)


class Counting(nn.Linear):
    _ddp_params_and_buffers_to_ignore = ("own",)

    def __init__(self):
        super().__init__(4, 4)
        self.own, self.seen = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
        self.edges = nn.Buffer(torch.eye(2).to_sparse())

    def forward(self, x):
        self.own += x.sum().item()
        self.seen += x.sum()
        return super().forward(self.edges @ x).sum()


@ranks(2)
def test_local_python_shares_the_buffers_that_ddp_would():
    model, rank = compiled(Counting(), batch="local", fallback="local"), dist.get_rank()
    model(torch.full((2, 4), 1.0 + rank)).backward()
    assert (model.own, model.seen) == (8 + 8 * rank, 8)


@ranks(2)
def test_local_python_costs_one_ranks_work():
    plain, model = twins(Wandering(), batch="local", fallback="local")
    flops = []
    for module in (plain, model):
        with FlopCounterMode(display=False) as counter:
            module(torch.ones(4, 8) + data(4, 8).tril(-1))[0].backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1]


def _llama(tied=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=tied, **sizes))


@ranks(2)
def test_each_rank_generates_from_its_own_prompts():
    from autopar.job.comm.communicator import Comm

    rank, original = dist.get_rank(), _llama().eval()
    whole_bytes = sum(p.nbytes for p in original.parameters())
    for memory in (None, int(2.8 * whole_bytes)):
        plain, model = twins(copy.deepcopy(original), batch="local", memory=memory)
        results, comm = [], Comm.of(model.mesh)
        before = comm.bytes_sent
        for module in (plain, model):
            torch.manual_seed(rank)
            prompts = _tokens(1 + rank, 3 + rank, rank)
            results.append(module.generate(prompts, max_new_tokens=2 + 4 * rank, do_sample=True, pad_token_id=0))
        assert torch.equal(*results)
        assert (comm.bytes_sent - before <= whole_bytes / 2) == (memory is None)
        assert_sharded(model)


@pytest.mark.parametrize("tied", [False, True])
@ranks(2)
def test_a_trainer_may_ask_for_each_ranks_own_loss(tied):
    plain, model = twins(_llama(tied), batch="local", fallback="local", strategy="zero1", accumulation=2)
    model._context.around = lambda run, module, args, kwargs: run(args, kwargs, outputs=["loss"], own_losses=True)
    for lengths in ((5, 8), (7, 4), (6, 6)):
        parts = [_batch(None, 0, length, length) for length in lengths]
        losses = [plain(**part).loss for part in parts]
        (sum(losses) / 2).backward()
        with warnings() as messages:
            actual = model(**parts[dist.get_rank()])
        with model.no_sync() if lengths[0] < 6 else contextlib.nullcontext():
            actual.loss.backward()
        assert_close(actual.loss, losses[dist.get_rank()])
        assert actual.logits is None and not messages
    assert_same(plain, model)
    assert [plan.model for plan in model.plans if "Model" in plan.model] == ["LlamaModel"]


@ranks(2)
def test_the_embeddings_may_be_resized():
    plain, model = twins(_llama())
    assert isinstance(model, type(plain)) and isinstance(model, autopar.ParallelModule)
    ids = _tokens(2, 5)
    model(input_ids=ids, labels=ids)
    for module in (plain, model):
        torch.manual_seed(1)
        module.resize_token_embeddings(37)
        module(input_ids=ids + 28, labels=ids + 28).loss.backward()
    assert_same(plain, model)
    assert_sharded(model)


@ranks(2)
def test_adapters_may_be_added_after_compile():
    peft = pytest.importorskip("peft")
    ids, found = _tokens(2, 5), []
    for module in twins(_llama()):
        torch.manual_seed(1)
        tuned = peft.get_peft_model(module, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
        tuned(input_ids=ids, labels=ids).loss.backward()
        found.append((tuned, tuned.generate(input_ids=ids, max_new_tokens=2, pad_token_id=0)))
    assert_same(found[0][0], found[1][0])
    assert torch.equal(found[0][1], found[1][1])


def _centre(module, args, output):
    """It reads the padding, and has no graph if it must look at a value."""
    return output - output.mean(1, keepdim=True) * (output.sum().item() != 0 if module.looks else 1)


@pytest.mark.parametrize(("name", "looks"), [("_llama", True), ("_qwen", False), ("_qwen", True)])
@ranks(2)
def test_a_stock_decoder_without_a_graph_is_not_padded_on_trust(name, looks):
    build = globals()[name]
    original = build()
    (norm := original.get_decoder().norm).register_forward_hook(_centre)
    norm.looks = looks
    plain, model = twins(original, batch="local")
    parts = [_batch(build, int(name == "_qwen"), length, length) for length in (7, 12)]
    losses = [plain(**part).loss for part in parts]
    (sum(losses) / 2).backward()
    with warnings() as messages:
        loss = model(**parts[dist.get_rank()]).loss
    loss.backward()
    assert_close(loss, losses[dist.get_rank()])
    assert_same(plain, model)
    assert dist.get_rank() or "rank's own rows" in messages[0]
