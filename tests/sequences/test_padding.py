"""Padding is removed where nothing reads it, and only there."""

import re

import pytest
import torch
import transformers
from torch import nn

import autopar
from autopar.codegen.packed import depends
from autopar.frontends import compiler
from autopar.runtime.execute.snapshot import Snapshot
from autopar.strategies import manual
from tests.ranks import on_ranks
from tests.runtime.tools import assert_close, assert_same, compiled, data, twins
from tests.sequences.test_structure import language_model

aten = torch.ops.aten
CLASSES = 515
SPANS = [(3, 12), (0, 2), (0, 5), (0, 3), (0, 12), (0, 1), (7, 9), (0, 4)]


def padded_batch(spans=SPANS, length=12):
    """The last token of the left padding has a label, as in most collators. The first row has a hole."""
    places, (starts, stops) = torch.arange(length), torch.tensor(spans).T[..., None]
    mask = ((places >= starts) & (places < stops)).long()
    mask[0, stops[0] - 2] = 0
    tokens = torch.randint(2, CLASSES, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


class Reading(nn.Module):
    def __init__(self, model, read=lambda output, batch: output.loss, **more):
        super().__init__()
        self.model, self.read, self.more = model, read, more

    def forward(self, **batch):
        return self.read(self.model(**batch, **self.more), batch)


def decoder(family="Llama", **more):
    return language_model(family, **{"vocab_size": CLASSES, "initializer_range": 0.05, **more})


def gpt2():
    sizes = dict(vocab_size=CLASSES, n_embd=16, n_layer=2, n_head=2, n_positions=16, use_cache=False)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


def bert(kind="Model", dropout=0.0, **more):
    torch.manual_seed(0)
    sizes = dict(vocab_size=CLASSES, hidden_size=12, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.BertConfig(**sizes, **more, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
    return getattr(transformers, f"Bert{kind}")(config)


def bart():
    torch.manual_seed(0)
    sizes = {f"{side}coder_{name}": n for side in ("en", "de") for name, n in (("layers", 1), ("attention_heads", 2))}
    sizes |= dict(vocab_size=CLASSES, d_model=16, encoder_ffn_dim=8, decoder_ffn_dim=8, dropout=0.0, use_cache=False)
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes))


def t5(**more):
    torch.manual_seed(0)
    sizes = dict(vocab_size=CLASSES, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    config = transformers.T5Config(**sizes, use_cache=False, **{"dropout_rate": 0.0, **more})
    return transformers.T5ForConditionalGeneration(config)


def whisper():
    sizes = {f"{side}coder_{name}": 2 for side in ("en", "de") for name in ("layers", "attention_heads", "ffn_dim")}
    sizes |= dict(vocab_size=CLASSES, num_mel_bins=4, d_model=16, max_source_positions=7, max_target_positions=16)
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **tokens, use_cache=False))


def written_out(family, **sizes):
    config = getattr(transformers, f"{family}Config")(vocab_size=CLASSES, hidden_size=16, use_cache=False, **sizes)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def deberta():
    sizes = dict(vocab_size=CLASSES, hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    more = dict(relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=8)
    return transformers.DebertaV2ForMaskedLM(transformers.DebertaV2Config(**sizes, **more)).eval()


def classifier(**more):
    config = decoder(pad_token_id=0, **more).config
    return transformers.LlamaForSequenceClassification(config)


class Pooled(nn.Module):
    """An encoder, a layer over its positions, and a loss."""

    def __init__(self, pool, layer=None):
        super().__init__()
        self.encoder, self.layer, self.pool = bert(), layer, pool
        self.weight = nn.Parameter(torch.randn(12))

    def forward(self, input_ids, attention_mask, labels):
        x = self.encoder(input_ids, attention_mask).last_hidden_state
        x = self.layer(x.mT).mT if self.layer else x
        return (self.pool(x, attention_mask[..., None]) * self.weight).sin().mean()


class ByHand(nn.Module):
    """Attention that no pass fuses, with the scores hidden in some way."""

    def __init__(self, hide, after=lambda weights: weights):
        super().__init__()
        self.embed, self.query, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, 8), nn.Linear(8, CLASSES)
        self.hide, self.after = hide, after

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids)
        q = self.query(x).unflatten(2, (2, 4)).transpose(1, 2)
        weights = self.after(self.hide((q @ q.mT).sin(), attention_mask).softmax(-1))
        x = x + (weights @ q).transpose(1, 2).flatten(2)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def hide_keys(scores, mask, low=-1e9):
    return scores.masked_fill(mask[:, None, None, :] == 0, low)


def hide_future(scores, mask, diagonal=1):
    return hide_keys(scores, mask).masked_fill(torch.ones(12, 12, dtype=torch.bool).triu(diagonal), -1e9)


class FrozenMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.future = nn.Parameter(FUTURE.clamp(min=-1e30), requires_grad=False)

    def forward(self, scores, mask):
        return hide_keys(scores, mask) + self.future


def weighted_mean(x, mask):
    return (x.sum(-1).masked_fill(mask.squeeze(-1) == 0, -1e9).softmax(-1)[..., None] * x).sum(1)


def masked_mean(x, mask):
    return (x * mask).sum(1) / mask.sum(1)


def with_labels(labels):
    return lambda batch: batch | {"labels": labels(batch)}


def right_padded(batch):
    """A row is empty, and one has a hole."""
    return padded_batch([(0, 12), (0, 2), (0, 5), (0, 0), (0, 9), (0, 1), (0, 3), (0, 4)])


def shorter_labels(batch):
    return batch | {"labels": batch["labels"][:, :9].clone()}


def speech(batch):
    return {"input_features": data(8, 4, 14), "labels": batch["labels"]}


def with_classes(batch, padding=0):
    """One row's last token that is not padding lies outside its mask, and another has none."""
    ids = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, padding)
    ids[1, 6], ids[6] = 5, 0
    return batch | {"input_ids": ids, "labels": batch["input_ids"][:, 0] % 2}


def picked(index):
    return lambda x, mask: x[torch.arange(len(x)), index(mask.squeeze(-1))]


def with_hook(model):
    """The gradient of a padded position is then not zero."""

    def shift_gradient(module, args, output):
        output.register_hook(lambda gradient: gradient + 0.01)

    model.model.layers[1].mlp.register_forward_hook(shift_gradient)
    return model


ALL, BACKWARD, NONE = (True, True), (False, True), (False, False)
FUTURE = torch.full((12, 12), -torch.inf).triu(1)
EAGER = {"attn_implementation": "eager"}
CASES = {
    "Llama": (lambda: Reading(decoder()), ALL),
    "Qwen3": (lambda: Reading(decoder("Qwen3", tie_word_embeddings=True)), ALL),
    "a window": (lambda: Reading(decoder("Mistral", sliding_window=3)), ALL),
    "few classes": (lambda: Reading(decoder(vocab_size=CLASSES, hidden_size=288, num_hidden_layers=1)), ALL),
    "GPT-2": (lambda: Reading(gpt2()), ALL),
    "experts": (lambda: Reading(decoder("Mixtral", num_local_experts=2)), ALL),
    "labels on padding": (lambda: Reading(decoder()), ALL, with_labels(lambda batch: batch["input_ids"])),
    "a first token": (
        lambda: Reading(bert("ForSequenceClassification")),
        ALL,
        with_labels(lambda b: b["input_ids"][:, 0] % 2),
    ),
    "masked tokens": (lambda: Reading(bert("ForMaskedLM")), ALL),
    "a masked mean": (lambda: Pooled(masked_mean), ALL),
    "an encoder-decoder": (lambda: Reading(bart()), ALL, with_labels(lambda batch: batch["labels"][:, :9].clone())),
    "two equal lengths": (lambda: Reading(bart()), ALL),
    "returned logits": (lambda: Reading(decoder(), lambda o, _: {"loss": o.loss, "logits": o.logits}), BACKWARD),
    "an unmasked mean": (lambda: Pooled(lambda x, _: x.mean(1)), NONE),
    "an unmasked sum": (lambda: Pooled(lambda x, _: x.sum((0, 1))), NONE),
    "a masked sum over the length": (lambda: Pooled(lambda x, mask: (x * mask).mean((0, 1))), ALL),
    "a maximum": (lambda: Pooled(lambda x, mask: (x * mask).amax(1)), ALL),
    "the last token": (lambda: Pooled(lambda x, _: x[:, -1]), NONE),
    "the second token": (lambda: Pooled(lambda x, _: x[:, 1]), NONE),
    "the inverted mask": (lambda: Pooled(lambda x, mask: (x * (1 - mask)).sum(1)), NONE),
    "a convolution": (lambda: Pooled(masked_mean, nn.Conv1d(12, 12, 3, padding=1)), NONE),
    "batch statistics": (lambda: Pooled(masked_mean, nn.BatchNorm1d(12)), NONE),
    "hidden states": (
        lambda: Reading(decoder(), lambda o, _: o.loss + o.hidden_states[1].square().mean(), output_hidden_states=True),
        None,
    ),
    "an auxiliary loss": (lambda: Reading(decoder("Mixtral", num_local_experts=2), output_router_logits=True), None),
    "unmasked routing": (
        lambda: Reading(
            decoder("Mixtral", num_local_experts=2),
            lambda o, _: o.loss + sum(x.logsumexp(-1).square().mean() for x in o.router_logits),
            output_router_logits=True,
        ),
        None,
    ),
    "a hook on a gradient": (lambda: Reading(with_hook(decoder())), NONE),
    "eager attention": (lambda: Reading(decoder(**EAGER)), ALL, right_padded),
    "eager attention that sees no key": (lambda: Reading(decoder(**EAGER)), NONE),
    "a capped window": (lambda: Reading(decoder("Gemma2", **EAGER, sliding_window=1)), NONE, right_padded),
    "sinks": (
        lambda: Reading(decoder("GptOss", sliding_window=3, num_local_experts=2, num_experts_per_tok=1)),
        ALL,
        lambda _: padded_batch([(0, 1), (0, 12), (0, 0), (0, 5)]),
    ),
    "T5": (lambda: Reading(t5()), ALL, shorter_labels),
    "T5 with equal lengths": (lambda: Reading(t5()), ALL),
    "T5 written out": (lambda: Reading(t5(**EAGER)), ALL, shorter_labels),
    "T5 with labels and no source": (
        lambda: Reading(t5()),
        NONE,
        lambda batch: right_padded(batch) | {"labels": batch["labels"][:, :9].clone()},
    ),
    "speech": (lambda: Reading(whisper()), ALL, speech),
    "ALiBi": (lambda: Reading(written_out("Bloom", n_head=2, n_layer=1)), ALL, right_padded),
    "ALiBi from the end": (lambda: Reading(written_out("Mpt", n_heads=2, n_layers=1)), ALL, right_padded),
    "ALiBi that sees no key": (lambda: Reading(written_out("Mpt", n_heads=2, n_layers=1)), NONE),
    "returned probabilities": (
        lambda: Reading(decoder(**EAGER), lambda o, _: o.loss + o.attentions[-1].std(), output_attentions=True),
        NONE,
        right_padded,
    ),
    "relative scores": (lambda: Reading(deberta()), ALL, lambda _: padded_batch([(1, 3), (3, 12), (0, 0), (0, 5)])),
    "relative scores of a hole": (lambda: Reading(deberta()), NONE),
    "scores by hand": (lambda: ByHand(hide_keys), ALL),
    "causal scores": (lambda: ByHand(hide_future), ALL, lambda _: padded_batch([(0, 12), (0, 2), (0, 5)])),
    "a first query that sees no key": (
        lambda: ByHand(lambda *given: hide_future(*given, 0)),
        NONE,
        lambda _: padded_batch([(0, 12), (0, 2)]),
    ),
    "a stored mask": (lambda: ByHand(lambda *given: hide_keys(*given) + FUTURE), NONE),
    "a frozen mask": (lambda: ByHand(FrozenMask()), NONE),
    "a mask of infinities": (
        lambda: ByHand(lambda *given: hide_keys(*given) + torch.full((12, 12), -torch.inf).triu(1)),
        NONE,
    ),
    "a mask that is subtracted": (
        lambda: ByHand(lambda *given: hide_keys(*given) - 1e12 * torch.ones(12, 12).triu(1)),
        NONE,
    ),
    "a mask of logarithms": (lambda: ByHand(lambda *given: hide_keys(*given) + torch.ones(12, 12).tril().log()), NONE),
    "keys that are only damped": (lambda: ByHand(lambda *given: hide_keys(*given, -3.0)), NONE),
    "hidden queries": (lambda: ByHand(lambda scores, mask: hide_keys(scores.mT, mask).mT), NONE),
    "another row's mask": (lambda: ByHand(lambda scores, mask: hide_keys(scores, mask.roll(1, 0))), NONE),
    "smoothed weights": (lambda: ByHand(hide_keys, lambda weights: weights + 0.01), NONE),
    "turned weights": (lambda: ByHand(hide_keys, lambda weights: weights.mT), NONE),
    "weights of all rows": (lambda: ByHand(hide_keys, lambda weights: weights * weights.mean(0)), NONE),
    "centred scores": (lambda: ByHand(lambda scores, mask: hide_keys(scores - scores.mean(2, True), mask)), NONE),
    "a weighted mean": (lambda: Pooled(weighted_mean), ALL),
    "a weighted mean of no row": (lambda: Pooled(weighted_mean), NONE, right_padded),
    "a last token": (lambda: Reading(classifier()), ALL, with_classes),
    "a last token that is padding": (lambda: Reading(classifier()), ALL, lambda batch: with_classes(batch, 1)),
    "a counted token": (lambda: Pooled(picked(lambda mask: mask.sum(1) - 1)), ALL),
    "a counted token of no row": (lambda: Pooled(picked(lambda mask: mask.sum(1) - 1)), ALL, right_padded),
    "the token after": (lambda: Pooled(picked(lambda mask: mask.sum(1) % 12)), NONE),
    "another row's token": (lambda: Pooled(picked(lambda mask: mask.flip(0).sum(1) - 1)), NONE),
}
FULL = ("labels on padding", "a last token that is padding")


def step(plain, model, batch, own=slice(None)):
    """Returns the call's binding."""
    bindings, run = [], Snapshot.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Snapshot, "run", lambda self, binding: bindings.append(binding) or run(self, binding))
        results = [plain(**batch), model(**{name: x[own] for name, x in batch.items()})]
    expected, actual = (x if isinstance(x, dict) else {"loss": x} for x in results)
    for name, x in expected.items():
        assert_close(actual[name], x[own] if x.ndim else x, name)
    for each in (expected, actual):
        each["loss"].backward()
    assert_same(plain, model)
    for each in (plain, model):
        torch.optim.SGD(each.parameters(), 0.05).step()
        each.zero_grad()
    (binding,) = bindings
    return binding


def what_is_packed(binding):
    """Whether the last attention's queries are, in forward and in backward."""
    joint = binding.compiled.trace.joint
    widths = frozenset(packing.width for packing in joint.packings)
    products = [node for node in joint.graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]
    names = [node.meta["modules"][-1].name if node.meta["modules"] else "" for node in products]
    name = max(
        (name for name in names if re.search(r"(\bq|q_proj|query|\.query_proj|query_key_value|Wqkv|c_attn)$", name)),
        key=names.index,
    )
    own = [node for node, each in zip(products, names, strict=True) if each == name]
    return tuple(any(depends(x.meta["value"], widths) for x in own[at].all_input_nodes) for at in (0, -1))


def check(name, shape=(1,), own=slice(None), **options):
    make, expected, *change = CASES[name]
    torch.manual_seed(0)
    plain, model = twins(make(), shape, **options)
    binding = step(plain, model, change[0](padded_batch()) if change else padded_batch(), own)
    assert expected in (None, what_is_packed(binding)), (name, what_is_packed(binding))
    return binding


def _alone(names):
    for name in names:
        binding = check(name)
        assert CASES[name][1] in (None, NONE) or name in FULL or max(binding.widths) < 10, name


@pytest.mark.parametrize("names", [list(CASES)[start::3] for start in range(3)], ids=lambda names: names[0])
def test_only_unread_padding_is_removed(names):
    on_ranks(_alone, 1, names)


def _own_rows():
    rank = torch.distributed.get_rank()
    return {"batch": "local", "own": slice(0, 5) if rank == 0 else slice(5, 8)}


def _sharded():
    for name, options, borders in [
        ("Qwen3", {"strategy": "zero3", "recompute": True, **_own_rows()}, (0, 4, 8)),
        ("Llama", {"strategy": "tp"}, (0, 8)),
        ("Llama", {"strategy": manual(dp=2, microbatches=2), **_own_rows()}, (0, 2, 4, 6, 8)),
        ("a window", {"strategy": manual(pp=2, microbatches=3), **_own_rows()}, (0, 3, 6, 8)),
        ("a window", {"strategy": manual(cp=2)}, None),
        ("a first token", {"strategy": manual(dp=2, microbatches=2)}, (0, 2, 4, 6, 8)),
        ("an encoder-decoder", {"strategy": "zero3", **_own_rows()}, (0, 4, 8)),
        ("experts", {"strategy": manual(dp=2, ep=2)}, (0, 4, 8)),
        ("returned logits", {"strategy": "zero3", **_own_rows()}, (0, 4, 8)),
        ("T5", {"strategy": manual(dp=2, microbatches=2), **_own_rows()}, (0, 2, 4, 6, 8)),
        ("a last token", {"strategy": "zero3", **_own_rows()}, (0, 4, 8)),
    ]:
        slots = check(name, (2,), **options).slots
        assert borders in (None, slots.borders), (name, slots.borders)


def test_under_each_kind_of_sharding():
    on_ranks(_sharded, 2)


def _at_random(shape, names):
    for seed, name in enumerate(names):
        check(name, shape, strategy=autopar.strategies.random(seed))


@pytest.mark.parametrize(
    ("shape", "names"),
    [
        ((2,), ["a masked mean", "hidden states", "unmasked routing", "a convolution", "GPT-2", "T5", "ALiBi"]),
        pytest.param((3,), list(CASES), marks=pytest.mark.slow),
        pytest.param((2, 2), list(CASES), marks=pytest.mark.slow),
    ],
    ids=["2", "3", "2x2"],
)
def test_under_random_layouts(shape, names):
    on_ranks(_at_random, torch.Size(shape).numel(), shape, names)


def _changing_lengths():
    plain, model = twins(Reading(decoder(num_hidden_layers=1)), (2,), strategy="zero3", batch="local")
    rank = torch.distributed.get_rank()
    for length in (12, 9, 15, 30, 11):
        spans = [(0, length), (0, 0), (2, 5), (0, length - 4)]
        binding = step(plain, model, padded_batch(spans, length), slice(2 * rank, 2 * rank + 2))
        assert binding.widths == (-(-length // 2),)
    assert len(model.plans) == 2
    single = twins(Reading(decoder(num_hidden_layers=1)), (2,), strategy="tp")
    assert step(*single, padded_batch([(2, 7)])).widths == (6,)


def test_changing_lengths_share_a_plan():
    on_ranks(_changing_lengths, 2)


def _losing_sight():
    plain, model = twins(Reading(decoder(num_hidden_layers=1, **EAGER)), (2,), batch="local")
    own = slice(4 * torch.distributed.get_rank(), 4 * torch.distributed.get_rank() + 4)
    unlabelled = padded_batch()
    unlabelled["labels"][[0, 6], [3, 7]] = -100
    batches = (right_padded(None), unlabelled, padded_batch(), right_padded(None))
    assert [bool(step(plain, model, batch, own).widths) for batch in batches] == [True, True, False, False]
    assert len(model.plans) == 2


def test_padding_stays_once_a_query_sees_no_key():
    on_ranks(_losing_sight, 2)


def _in_float8(precision):
    """Scales are powers of two, so only what underflows may differ from a run that computes the padding."""
    found = []
    for packing in (compiler.pack_tokens, lambda trace, _: trace):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(compiler, "pack_tokens", packing)
            model = compiled(Reading(decoder(intermediate_size=64, num_hidden_layers=1)), precision=precision)
            (loss := model(**padded_batch())).backward()
        found.append([loss.detach(), torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()])])
        code = "".join(graph.code for graph in model.graphs)
        assert "float8_linear" in code and "autopar.unpack" not in code
        assert ("widths" in model.plan.decisions) == (len(found) == 1)
    assert all((ours - padded).norm() < 0.03 * padded.norm() for ours, padded in zip(*found, strict=True))


@pytest.mark.parametrize("precision", ["fp8", "fp8-rowwise"])
def test_in_float8(precision):
    on_ranks(_in_float8, 2, precision)


def _with_dropout(name):
    """Backward draws what forward drew: the gradient predicts the loss after a small step."""
    original = t5(dropout_rate=0.3) if name == "T5" else bert("ForMaskedLM", 0.3, attn_implementation=name)
    model = autopar.compile(Reading(original.double().train()), autopar.init_mesh(), strategy="ddp", recompute=True)

    def loss():
        torch.manual_seed(1)
        return model(**padded_batch())

    def moved(distance):
        torch.optim.SGD(model.parameters(), abs(distance), maximize=distance > 0).step()
        return loss().detach()

    loss().backward()
    slope = sum(p.grad.full_tensor().square().sum() for p in model.parameters() if p.grad is not None)
    torch.testing.assert_close((moved(3e-5) - moved(-6e-5)) / 6e-5, slope, rtol=1e-3, atol=0)
    assert max(model.plan.decisions["widths"]) < 10


@pytest.mark.parametrize("name", ["sdpa", "eager", "T5"])
def test_dropout_is_packed(name):
    on_ranks(_with_dropout, 2, name)


def _outgrowing():
    make, mesh = lambda: Reading(decoder(intermediate_size=512, num_hidden_layers=4)), autopar.init_mesh()
    short, long = (padded_batch([(0, length), *[(0, others)] * 7], length) for length, others in ((64, 64), (120, 120)))
    budget = int(1.02 * autopar.solve(make(), mesh, short).peak_memory)
    plain, model = twins(make(), memory=budget)
    counts = []
    for batch in (short, padded_batch([(0, 60)] * 8, 62), padded_batch([(0, 120), *[(0, 9)] * 7], 120), long):
        assert step(plain, model, batch).peak_bytes <= budget
        counts.append(len(model.plans))
    assert counts == [1, 2, 2, 3]


def test_a_batch_with_more_tokens_stays_in_the_budget():
    on_ranks(_outgrowing, 1)
