"""The proof that nothing reads the padding: its verdicts, and that the numbers bear them out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopar.capture import Settings
from autopar.frontends.compiler import optimized_trace
from autopar.ir.padding import PaddingProof
from autopar.space.padding import prove

FILLS = {"input_ids": 0, "attention_mask": 0, "position_ids": 0, "labels": -100}
WIDTH, OWN, LONGEST = 8, 6, 9


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.table, self.head, self.run = nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 11), run
        self.convolution, self.norm = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH)
        self.places, self.lstm = nn.Parameter(torch.randn(16, WIDTH)), nn.LSTM(WIDTH, 4, bidirectional=True)

    def forward(self, input_ids, attention_mask, labels):
        return self.run(self, self.table(input_ids), attention_mask, labels)

    def loss(self, h, labels):
        return F.cross_entropy(self.head(h).flatten(0, 1), labels.flatten())


def attend(h, **settings):
    return F.scaled_dot_product_attention(*[h[:, None]] * 3, **settings)[:, 0]


def by_hand(h, hide):
    return hide(h @ h.mT).softmax(-1) @ h


def ones(h):
    return torch.ones(h.shape[1], h.shape[1], dtype=torch.bool)


def windowed(h, mask, low):
    places, q = torch.arange(h.shape[1]), h.unflatten(2, (2, -1)).transpose(1, 2)
    seen = (places <= places[:, None]) & (places > places[:, None] - 2) & mask.bool()[:, None, None]
    return by_hand(q, lambda scores: scores + torch.where(seen, 0.0, low))


def convolve(m, h, padding):
    return F.conv1d(h.mT, m.convolution.weight, m.convolution.bias, padding=padding)


def pooled(h, mask):
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(1, keepdim=True)


HARMLESS = {
    "position-wise": lambda m, h, mask, y: m.head(F.layer_norm(h + m.places[: h.shape[1]], [WIDTH]).tanh()),
    "ignored labels": lambda m, h, mask, y: m.loss(h, y),
    "likelihoods": lambda m, h, mask, y: F.nll_loss(m.head(h).log_softmax(-1).flatten(0, 1), y.flatten()),
    "shifted labels": lambda m, h, mask, y: m.loss(attend(h, is_causal=True)[:, :-1], y[:, 1:]),
    "masked keys": lambda m, h, mask, y: attend(h, attn_mask=mask.bool()[:, None, None])[:, 0],
    "causal by hand": lambda m, h, mask, y: by_hand(h, lambda s: s.masked_fill(~ones(h).tril(), -torch.inf)),
    "added mask": lambda m, h, mask, y: by_hand(h, lambda s: s + (1.0 - mask[:, None]) * -1e9),
    "window": lambda m, h, mask, y: windowed(h, mask, -1e9),
    "masked mean": lambda m, h, mask, y: F.normalize(pooled(F.normalize(h, dim=-1), mask), dim=-1),
    "masked squares": lambda m, h, mask, y: ((h[..., 0] - y).square() * mask).sum() / mask.sum(),
    "last real token": lambda m, h, mask, y: h[torch.arange(2), (torch.arange(h.shape[1]) * (mask > 0)).argmax(1)],
    "causal convolution": lambda m, h, mask, y: convolve(m, h, 2)[..., : h.shape[1]].mT,
    "shorter convolution": lambda m, h, mask, y: convolve(m, h, 0).tanh(),
    "norm by hand": lambda m, h, mask, y: h * ((h * h).mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "prefix": lambda m, h, mask, y: attend(torch.cat([m.places[:2].expand(2, 2, -1), h], 1), is_causal=True),
}
HARMFUL = {
    "convolution": lambda m, h, mask, y: m.loss(m.convolution(h.mT).mT, y),
    "convolution that looks ahead": lambda m, h, mask, y: convolve(m, h, 2)[..., 1:-1],
    "convolution's end": lambda m, h, mask, y: convolve(m, h, 2),
    "mean": lambda m, h, mask, y: h.mean(1),
    "sum": lambda m, h, mask, y: h.sum(1),
    "largest": lambda m, h, mask, y: (h * mask[..., None]).amax(1),
    "masked sum by the length": lambda m, h, mask, y: (h * mask[..., None]).sum(1) / h.shape[1],
    "mean of masked losses": lambda m, h, mask, y: (h[..., 0] * mask).mean(),
    "last position": lambda m, h, mask, y: attend(h, is_causal=True)[:, -1],
    "last positions": lambda m, h, mask, y: h[:, -2:],
    "batch norm": lambda m, h, mask, y: m.loss(m.norm(h.flatten(0, 1)).view_as(h), y),
    "no mask": lambda m, h, mask, y: m.loss(attend(h), y),
    "masked queries": lambda m, h, mask, y: by_hand(h, lambda s: s.masked_fill(mask[..., None] == 0, -1e9)),
    "inverted mask": lambda m, h, mask, y: attend(h, attn_mask=(mask == 0)[:, None, None]),
    "weak mask": lambda m, h, mask, y: by_hand(h, lambda s: s + (1.0 - mask[:, None]) * -5),
    "mask that large scores outweigh": lambda m, h, mask, y: by_hand(h, lambda s: s + (1.0 - mask[:, None]) * -1e5),
    "window that leaves NaN in the padding": lambda m, h, mask, y: windowed(h, mask, -torch.inf),
    "labels below a large number": lambda m, h, mask, y: (h[..., 0] * (y.abs() * 10**7 - 10**8 > 0)).sum(1),
    "one ahead": lambda m, h, mask, y: by_hand(h, lambda s: s.masked_fill(~ones(h).tril(1), -torch.inf)),
    "blind first query": lambda m, h, mask, y: by_hand(h, lambda s: s.masked_fill(~ones(h).tril(-1), -1e9)),
    "positions from the end": lambda m, h, mask, y: h + m.places[-h.shape[1] :],
    "relative positions": lambda m, h, mask, y: h * torch.linspace(0, 1, h.shape[1])[:, None],
    "rolled labels": lambda m, h, mask, y: m.loss(h, y.roll(-1, 1)),
    "closing label": lambda m, h, mask, y: m.loss(h, F.pad(y[:, 1:], (0, 1), value=1)),
    "other ignored label": lambda m, h, mask, y: m.loss(h, y.clamp(min=0)),
    "balance loss": lambda m, h, mask, y: m.loss(h, y) + h.flatten(0, 1).softmax(-1).mean(0).square().sum(),
    "both directions": lambda m, h, mask, y: m.lstm(h.transpose(0, 1))[0],
    "division by the mask": lambda m, h, mask, y: m.loss(h / mask[..., None], y),
    "mixed rows": lambda m, h, mask, y: m.loss(h + h.flip(0), y),
    "mean of rows": lambda m, h, mask, y: m.loss(h - h.mean(0), y),
    "positions within features": lambda m, h, mask, y: h[..., :2].mT.flatten(1),
    "rows within positions": lambda m, h, mask, y: h.transpose(0, 1).flatten(),
    "convolution without a gradient": lambda m, h, mask, y: torch.no_grad()(convolve)(m, h, 1),
    "only in backward": lambda m, h, mask, y: m.loss(Centred.apply(h), y),
}


def _inputs(names, length=OWN):
    ids = torch.randint(3, 11, (2, length), generator=torch.Generator().manual_seed(0))
    given = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(length).repeat(2, 1) % 4}
    return {name: given.get(name, ids.clone()) for name in names}


def _padded(inputs):
    return {name: F.pad(x, (0, LONGEST - OWN), value=FILLS[name]) if x.ndim > 1 else x for name, x in inputs.items()}


def _proof(model, inputs, **options):
    padded = {index: FILLS[name] for index, (name, x) in enumerate(inputs.items()) if x.ndim > 1}
    settings = Settings(rows=dict.fromkeys(range(len(inputs)), 0), dynamic={(i, 1) for i in padded}, **options)
    trace = optimized_trace(model, (), _padded(inputs), settings)
    if trace.bind([x.shape for x in inputs.values()]) is None:
        return PaddingProof("the trace holds for one length")
    return prove(trace.joint, {trace.inputs[index]: fill for index, fill in padded.items()}, trace.joint.hints)


def _assert_harmless(model, inputs, pick=lambda result: result):
    assert _proof(model, inputs).objection is None
    expected, actual = pick(model(**inputs)), pick(model(**_padded(inputs)))
    results = expected, actual[tuple(map(slice, expected.shape))]
    gradients = [torch.autograd.grad(y.sin().sum(), list(model.parameters()), allow_unused=True) for y in results]
    torch.testing.assert_close((results[1], gradients[1]), (results[0], gradients[0]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", HARMLESS)
def test_padding_that_nothing_reads_is_proven_harmless(name):
    _assert_harmless(Net(HARMLESS[name]), _inputs(["input_ids", "attention_mask", "labels"]))


@pytest.mark.parametrize("name", HARMFUL)
def test_near_misses_have_no_proof(name):
    assert _proof(Net(HARMFUL[name]), _inputs(["input_ids", "attention_mask", "labels"])).objection


EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "output_router_logits": True}
STOCK = {
    "LlamaForCausalLM": {"vocab_size": 512},
    "LlamaForSequenceClassification": {"pad_token_id": 0},
    "Gemma2ForCausalLM": {"attn_implementation": "eager", "sliding_window": 7, "use_cache": False},
    "GptOssForCausalLM": {"num_local_experts": 4, "sliding_window": 2, "use_cache": False},
    "Lfm2ForCausalLM": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "use_cache": False},
    "Qwen3MoeForCausalLM": EXPERTS,
    "RobertaForMaskedLM": {},
    "T5ForConditionalGeneration": {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "BartForConditionalGeneration": {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_layers": 1},
}


def _stock(name, **settings):
    model_class = getattr(pytest.importorskip("transformers"), name)
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return model_class(model_class.config_class(**{**sizes, **heads, **settings})).eval()


@pytest.mark.parametrize("name", STOCK)
def test_stock_models_with_masks_are_proven(name):
    inputs = _inputs(["input_ids", "attention_mask", "labels"])
    if "Sequence" in name:
        inputs["labels"] = torch.tensor([0, 1])
    _assert_harmless(_stock(name, **STOCK[name]), inputs, lambda result: result.loss)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_the_scales_of_float8_may_see_the_padding(recipe):
    with torch.device("meta"):
        model = _stock("LlamaForCausalLM", hidden_size=1024, intermediate_size=1024, use_cache=False)
    assert _proof(model, _inputs(["input_ids", "labels"]), precision=torch.bfloat16, float8=recipe).objection is None


def test_without_a_mask_only_causal_models_are():
    _assert_harmless(_stock("LlamaForCausalLM"), _inputs(["input_ids", "position_ids", "labels"]), lambda y: y.logits)
    inputs = _inputs(["input_ids", "labels"])
    assert "attention in bert.encoder" in _proof(_stock("BertForMaskedLM"), inputs).objection
    assert _proof(_stock("Qwen3MoeForCausalLM", **EXPERTS), inputs).objection
