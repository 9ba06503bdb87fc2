import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from autopar.capture import Settings
from autopar.frontends.compiler import optimized_trace
from autopar.ops.kernels.attention import attention, attention_backward
from tests.capture.replay import assert_matches, replay, trace_of


class Formula(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.weights)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def calls(trace, name=None):
    nodes = [node for node in trace.joint.graph.nodes if node.op != "placeholder"]
    names = [node.target.__name__.partition(".")[0] for node in nodes]
    return names if name is None else [node for node, own in zip(nodes, names, strict=True) if own == name]


def checked(function, shape, *weights):
    return assert_matches(Formula(function, *weights), torch.randn(shape, requires_grad=True))


def llama():
    sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False))


def tokens(*shape):
    return {"input_ids": torch.randint(50, shape), "labels": torch.randint(50, shape)}


def test_llama_is_fused_at_every_length():
    model = llama()
    trace = optimized_trace(model, (), tokens(3, 7), Settings(dynamic=set(itertools.product((0, 1), repeat=2))))
    assert_matches(model, trace=trace, **tokens(2, 11))
    names = calls(trace)
    assert [names.count(name) for name in ("rms_norm_backward", "swiglu_backward", "rotate")] == [5, 2, 8]
    assert not {"rsqrt", "silu", "cumsum", "slice_backward", "neg"} & set(names)
    for node in calls(trace, "attention"):
        assert node.args[3:6] == (None, 0.0, True) and node.args[1].meta["value"].shape[1] == 2
        assert "random" not in node.meta


def test_narrow_products_of_integers_are_no_adapter():
    down, up = torch.randint(3, (16, 2)), torch.randint(3, (2, 16))
    checked(lambda x: x * ((x > 0).long() @ down @ up * 0.5), (3, 16))


def test_padding_shares_key_heads():
    padding = torch.ones(3, 7, dtype=torch.long)
    padding[0, :2] = padding[1, 5:] = 0
    for node in calls(assert_matches(llama(), attention_mask=padding, **tokens(3, 7)), "attention"):
        assert node.args[1].meta["value"].shape[1] == 2


def test_half_precision_never_widens_an_activation():
    model, batch = llama(), tokens(3, 7)
    trace = optimized_trace(model, (), batch, Settings(precision=torch.bfloat16, outputs=["loss"]))
    metas = [node.meta["value"] for node in calls(trace, "_to_copy")]
    assert not [meta for meta in metas if meta.shape[-1:] in ((32,), (50,))]
    actual, expected = (replay(t, (), batch)[1] for t in (trace, optimized_trace(model, (), batch, Settings())))
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() < 0.03 * gradient.norm(), name


def test_gpt2_fuses_gelu_and_its_tied_table():
    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    names = calls(assert_matches(GPT2LMHeadModel(config), use_cache=False, **tokens(3, 7)))
    assert {"tanh_gelu", "tanh_gelu_backward", "add_rows"} <= set(names) and "tanh" not in names


def test_attention_and_its_backward_share_their_draws():
    def twice(x):
        return sum(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5) for _ in range(2))

    trace = trace_of(Formula(twice), torch.randn(2, 2, 6, 8, requires_grad=True))
    draws = [
        [n.meta["random"] for n in trace.joint.graph.nodes if n.target is op] for op in (attention, attention_backward)
    ]
    assert draws[0] == draws[1][::-1] and len(set(draws[0])) == 2


def _rms(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 0.01)


def _gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + cubic * x.pow(3.0))))


def _turned(x, at=4):
    return torch.cat((-x[..., at:], x[..., :at]), -1)


def _reuses_rstd(x, w):
    rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.01)
    return x * rstd * w + rstd


def _reuses_silu(x, w):
    gate = F.silu(x)
    return gate * (x + w) + gate


FORMULAS = {
    "norm in a residual": (lambda x, w: x + _rms(x) * w + x.sin(), "rms_norm_backward", True),
    "norm with an offset weight": (lambda x, w: _rms(x) * (1 + w), "rms_norm_backward", True),
    "norm with a frozen weight": (lambda x, w: _rms(x) * w.detach(), "rms_norm_backward", True),
    "norm of a constant": (lambda x, w: _rms(x.detach()) * w, "rms_norm", True),
    "norm read twice": (lambda x, w: _rms(x) * w + _rms(x), "rms_norm", None),
    "norm checkpointed": (lambda x, w: checkpoint(lambda: _rms(x) * w, use_reentrant=False), "rms_norm", True),
    "norm over rows": (lambda x, w: _rms(x, 1) * w, "rms_norm", False),
    "norm whose statistic is used": (_reuses_rstd, "rms_norm_backward", False),
    "gelu in a residual": (lambda x, w: _gelu(x) * w + x, "tanh_gelu_backward", True),
    "gelu of torch": (lambda x, w: F.gelu(x * w * 5, approximate="tanh"), "tanh_gelu_backward", True),
    "gelu with another constant": (lambda x, w: _gelu(x * w, 0.05), "tanh_gelu", False),
    "gate": (lambda x, w: F.silu(x) * (x * w), "swiglu_backward", True),
    "gate on itself": (lambda x, w: F.silu(x) * x, "swiglu_backward", True),
    "gate that broadcasts": (lambda x, w: F.silu(x) * w, "swiglu", False),
    "gate read twice": (_reuses_silu, "swiglu", False),
    "rotation with learnt angles": (lambda x, w: x * w.cos() + _turned(x) * w.sin(), "rotate", True),
    "rotation in a residual": (lambda x, w: x + _turned(x) * w.detach() + x * w.detach().cos(), "rotate", True),
    "rotation off centre": (lambda x, w: x * w.cos() + _turned(x, 3) * w.sin(), "rotate", False),
    "slices that cover": (lambda x, w: x[:, :3].sum(1) * x[:, 3:].sum(1) * w, "slice_backward", False),
    "three slices": (lambda x, w: x[..., 5:] * x[..., 2:5] + x[..., :2].sum() + w[0], "cat", True),
    "slices that overlap": (lambda x, w: x[:, :4].sum(1) * x[:, 3:].sum(1) * w, "slice_backward", True),
    "identities": (lambda x, w: ((x * 1.0 + 0) / 1 - 0).pow(1) + w, "div", False),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_keep_their_values(name):
    function, operator, is_present = FORMULAS[name]
    assert is_present in (None, operator in calls(checked(function, (3, 8, 8), (8,))))


def test_a_norm_that_widens_only_its_statistic():
    def norm(x, w):
        return w * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 0.01)).to(w.dtype)

    x = torch.randn(3, 8, 8, dtype=torch.bfloat16, requires_grad=True)
    model = Formula(norm, (8,)).bfloat16()
    trace = trace_of(model, x)
    assert "rms_norm_backward" in calls(trace) and "_to_copy" not in calls(trace)
    actual, wide = replay(trace, (x,), {})[1], x.detach().float().requires_grad_()
    for name, gradient in replay(trace_of(model.float(), wide), (wide,), {})[1].items():
        assert (actual[name] - gradient).norm() < 0.01 * gradient.norm(), name


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_shifted_logits_are_not_copied(smoothing):
    def loss(ids, table):
        logits = F.embedding(ids, table, padding_idx=2) @ table.T
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), label_smoothing=smoothing)

    model = Formula(loss, (9, 4))
    trace = optimized_trace(model, (torch.randint(9, (3, 6)),), {}, Settings(dynamic={(0, 1)}))
    assert_matches(model, torch.randint(9, (3, 8)), trace=trace)
    copies = [node.meta["value"] for node in calls(trace, "clone") + calls(trace, "slice_backward")]
    assert all(meta.shape[-1] != 9 for meta in copies) and calls(trace, "add_rows")


def test_pooling_comes_before_relu_with_channels_last():
    layers = [nn.Conv2d(2, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Conv2d(64, 2, 1), nn.Flatten()]
    trace = assert_matches(nn.Sequential(*layers).double(), torch.randn(4, 2, 32, 32).double().requires_grad_())
    assert calls(trace, "relu")[0].meta["value"].shape == (4, 64, 15, 15)
    assert calls(trace, "convolution")[0].args[0].kwargs == {"memory_format": torch.channels_last}


def _written(x, rows, ids, accumulate):
    return x.index_put((rows, ids), x[0, 0], accumulate)


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 3)])
@pytest.mark.parametrize(
    ("rows", "ids", "is_within_rows"),
    [
        (lambda: torch.arange(4), [4, 0, -1, -5], True),
        (lambda: torch.arange(0, 4, 1), [2], True),
        (lambda: torch.arange(0, 4)[:, None], [[0, 1], [-1, 2], [3, 0], [4, 1]], True),
        (lambda: torch.arange(4).view(4, 1), [3, 0, 1, 2], True),
        (lambda: torch.arange(4), [[0], [1]], False),
        (lambda: torch.arange(3), [0, 1, 2], False),
        (lambda: torch.arange(-1, 3), [0, 1, 2, 3], False),
        (lambda: torch.arange(3, -1, -1), [0, 1, 2, 3], False),
    ],
)
def test_picks_within_rows_become_gathers(shape, rows, ids, is_within_rows):
    def function(x):
        indices = rows(), torch.tensor(ids, dtype=torch.int32)
        return x[indices], _written(x, *indices, False), _written(x, *indices, True)

    assert {"index", "index_put"}.isdisjoint(calls(checked(function, shape))) == is_within_rows


@pytest.mark.parametrize("weight", [None, torch.tensor([0.5, 0.0, 2.0])])
@pytest.mark.parametrize("labels", [1, [0, 2, -100, 1], [-100] * 2, [[[0, -100]], [[2, 2]]]])
def test_a_mean_likelihood_counts_its_labels_apart(labels, weight):
    labels = torch.tensor(labels)
    trace = checked(lambda x: F.nll_loss(x, labels, weight), (*labels.shape[:1], 3, *labels.shape[1:]))
    assert all(node.args[3] == 0 for node in calls(trace, "nll_loss_forward") + calls(trace, "nll_loss2d_forward"))
