"""transformers' hybrid models get the operators where their code is the known one, and train as in one process."""

import copy
import functools
import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5

import autopar
from autopar.frontends.integrations.huggingface.scans import _place
from autopar.ops.kernels.attention import attention
from autopar.ops.kernels.scans import SCANS, causal_convolution, context, linear_attention
from autopar.ops.rules.letters import argument
from autopar.passes.attention import settings_of
from autopar.strategies import manual
from tests.capture.replay import assert_matches, targets, trace_of
from tests.ranks import on_ranks
from tests.runtime.tools import assert_same, twins
from tests.sequences.test_padding import CLASSES, Reading, padded_batch, step
from tests.sequences.test_padding_proof import _assert_harmless, _inputs, _proof

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.2, "use_cache": False}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 16}
CONFIGS = {
    "qwen3_5_text": {
        **ATTENTION, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4,
        "linear_value_head_dim": 6, "layer_types": ["linear_attention", "full_attention"],
    },
    "mamba2": {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 4},
    "nemotron_h": {
        **ATTENTION, "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 4, "chunk_size": 4,
        "layers_block_type": ["linear_attention", "full_attention"],
    },
}  # fmt: skip
KINDS = ["qwen3_5_text", "nemotron_h", pytest.param("mamba2", marks=pytest.mark.slow)]
DOCUMENTS = (5, 1, 6)
_BY_TOKEN = ("input_ids", "labels", "position_ids", "seq_idx")


def hybrid(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **copy.deepcopy(CONFIGS[kind]), **changes})
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # A state that lasts, so that losing it shows.
            parameter.data.uniform_(-3, -1)
    return model


def padded_rows():
    tokens, mask = torch.randint(32, (4, 11), generator=torch.Generator().manual_seed(0)), torch.ones(4, 11).long()
    mask[0, :3] = mask[1, 6:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def packed_row(order=1):
    """As transformers' flattening collator makes it, and its documents."""
    tokens = torch.randint(32, (sum(DOCUMENTS),), generator=torch.Generator().manual_seed(0))
    documents = [{"input_ids": each.tolist()} for each in tokens.split(DOCUMENTS)[::order]]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    return collate(documents), tokens[None].split(DOCUMENTS, 1)


def _calls(trace):
    return [targets(trace).count(target) for target in (linear_attention, causal_convolution)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_is_filled_and_continued(kind):
    model, tokens = hybrid(kind, use_cache=True), padded_rows()["input_ids"]
    assert all(_calls(assert_matches(model, input_ids=tokens, labels=tokens)))
    with torch.no_grad():
        (cache,) = (x for x in model(tokens[:, :5]).values() if isinstance(x, transformers.Cache))
        name = next(
            x for x in ("past_key_values", "cache", "cache_params") if x in inspect.signature(model.forward).parameters
        )
        assert all(_calls(assert_matches(model, tokens[:, 5:], **{name: cache})))


def test_positions_that_the_model_counts_itself_leave_attention_causal():
    trace = trace_of(hybrid("qwen3_5_text"), padded_rows()["input_ids"])
    (settings,) = (settings_of(node) for node in trace.joint.graph.nodes if node.target is attention)
    assert settings.causal and settings.mask is settings.key_groups is None


def _plain(module, name):
    return _place(vars(module), name)[0].__wrapped__


def _with_constant(function, old, new):
    code = function.__code__
    return function, "__code__", code.replace(co_consts=tuple(new if x == old else x for x in code.co_consts))


EDITS = {
    "a helper": ("qwen3_5_text", lambda: (modeling_qwen3_5, "l2norm", lambda x, dim, eps: x.clamp(-50, 50))),
    "a constant": (
        "qwen3_5_text",
        lambda: _with_constant(_plain(modeling_qwen3_5, "torch_chunk_gated_delta_rule"), -0.5, -0.4),
    ),
    "a helper's code": (
        "mamba2",
        lambda: (modeling_mamba2.segment_sum, "__code__", (lambda x: x[..., None] * x[..., None, :]).__code__),
    ),
    "a function of torch": ("mamba2", lambda: (F, "softplus", functools.partial(F.softplus, beta=2))),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_counts_before_and_after_the_trace(name, monkeypatch):
    kind, edit = EDITS[name]
    model, batch = hybrid(kind), padded_rows()
    before = trace_of(model, **batch)
    assert _calls(before)[0] and before.is_current()
    monkeypatch.setattr(*edit())
    assert not before.is_current()
    assert not _calls(assert_matches(model, **batch))[0]


def test_a_wrapper_runs(monkeypatch):
    original = modeling_qwen3_5.torch_chunk_gated_delta_rule
    doubled = functools.wraps(original)(lambda q, k, v, **more: original(q, k, v.tanh(), **more))
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", doubled)
    assert_matches(hybrid("qwen3_5_text"), **padded_rows())


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba2"])
def test_the_graph_is_the_same_if_transformers_found_other_kernels(kind, monkeypatch):
    model, batch = hybrid(kind), padded_rows()
    expected = targets(trace_of(model, **batch))
    names = (
        "torch_chunk_gated_delta_rule",
        "mamba2_chunk_scan",
        "causal_conv1d_fn",
        "mamba2_split_conv1d_scan_combined",
    )
    for module in (modeling_qwen3_5, modeling_mamba2):
        for switch in (_place(vars(module), name)[0] for name in names if hasattr(module, name)):
            cells = dict(zip(switch.__code__.co_freevars, switch.__closure__, strict=True))
            monkeypatch.setattr(cells["implementation"], "cell_contents", lambda *_, **__: 1 / 0)
            monkeypatch.setattr(cells["is_new_implementation"], "cell_contents", True)
    assert targets(trace_of(model, **batch)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_padding_is_proven_unread_unless_the_last_state_is_returned(kind):
    inputs = _inputs(["input_ids", "attention_mask", "labels"])
    _assert_harmless(hybrid(kind), inputs, lambda result: result.loss)
    assert _proof(hybrid(kind, use_cache=True), inputs).objection


def _picks(model):
    assert len(model.plans) == 1 and not model.plan.fallbacks
    return " ".join(model.plan.decisions["picks"])


def _step(model, plain, loss, expected):
    for each in (loss, expected):
        each.backward()
    assert_close(loss, expected, rtol=1e-4, atol=1e-5)
    assert_same(plain, model)


def _train(kind, shape, strategies):
    for strategy in strategies:
        plain, model = twins(hybrid(kind), shape, outputs=["loss"], strategy=strategy)
        with mock.patch.object(context, "_extended", wraps=context._extended) as passed_ends:
            _step(model, plain, model(**padded_rows()).loss, plain(**padded_rows()).loss)
        assert getattr(strategy, "cp", 1) == 1 or ("passed states" in _picks(model) and passed_ends.called)
        if getattr(strategy, "tp", 1) > 1:
            heads = [entry.spec for name, entry in model.plan.params.items() if name.endswith("A_log")]
            assert "S" in str(heads), heads
        plain, model = twins(hybrid(kind), shape, outputs=["loss"], strategy=strategy)
        batch, documents = packed_row()
        if getattr(strategy, "dp", 1) > 1:
            other = packed_row(-1)[0]
            batch = {name: torch.cat([batch[name], other[name]]) for name in _BY_TOKEN}
        sums = [F.cross_entropy(plain(x).logits[0, :-1], x[0, 1:], reduction="sum") for x in documents]
        _step(model, plain, model(**batch).loss, sum(sums) / (sum(DOCUMENTS) - len(DOCUMENTS)))
        assert _picks(model)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_heads_and_positions_are_split(kind):
    on_ranks(_train, 2, kind, (2,), [manual(dp=2, zero=3), manual(tp=2), manual(cp=2)])


def _without_padding(kind, strategies):
    for strategy in strategies:
        plain, model = twins(Reading(hybrid(kind, vocab_size=CLASSES)), (2,), strategy=strategy)
        binding = step(plain, model, padded_batch())
        scans = [node for node in binding.compiled.trace.joint.graph.nodes if node.target in SCANS]
        assert len(scans) == 4 and all(argument(node, "joins_rows") for node in scans), strategy
        assert getattr(strategy, "cp", 1) > 1 or max(binding.widths) < 9


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
def test_padding_is_removed(kind):
    on_ranks(_without_padding, 2, kind, [manual(dp=2, microbatches=2), manual(cp=2)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONFIGS)
def test_splits_combine(kind):
    strategies = [manual(tp=2, cp=2), manual(cp=4), *map(autopar.strategies.random, range(3))]
    on_ranks(_train, 4, kind, (2, 2), strategies)
