"""Scripts that ask for FlashAttention, Liger or torch.compile still get one graph, and the same numbers."""

import itertools
import sys
import types

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.models.llama import modeling_llama

import autopar
from autopar.base.errors import TraceError
from autopar.frontends.integrations.huggingface.liger import FORMULAS
from autopar.ops.kernels.attention import attention
from autopar.passes.attention import settings_of
from tests.capture.replay import assert_matches, replay, tangent, trace_of
from tests.hybrids.test_models import hybrid, packed_row, padded_rows
from tests.integrations.test_trainer import causal_trainer
from tests.integrations.tools import OPTIONS, assert_same_logs, llama, logs_of, on_job


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, s_aux=None
):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[3] ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    left, right = (99 if size < 0 else size for size in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf).exp()
    total = scores.sum(-1, keepdim=True) + (0 if s_aux is None else s_aux.exp()[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", scores / total, v)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=None, max_seqlen_k=None, **settings):
    spans = zip(*(itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k)), strict=True)
    return torch.cat(
        [flash_attn_func(q[None, a:b], k[None, c:d], v[None, c:d], **settings)[0] for (a, b), (c, d) in spans]
    )


@pytest.fixture
def flash(monkeypatch):
    """transformers' own code, around the library's functions in plain torch."""
    settings = flash_utils._lazy_define_process_function(flash_attn_func)
    loaded = {"_loaded_implementation": "flash_attention_2", "_flash_fn": flash_attn_func}
    loaded |= {"_flash_varlen_fn": flash_attn_varlen_func, "_process_flash_kwargs_fn": settings}
    loaded |= {"_pad_fn": flash_utils._pad_input, "_unpad_fn": flash_utils._unpad_input}
    for name, value in loaded.items():
        monkeypatch.setattr(flash_utils, name, value)

    def build(kind, **settings):
        model = llama(kind=kind, num_key_value_heads=1, head_dim=8, use_cache=False, **settings)
        model.config._attn_implementation = "flash_attention_2"
        return model if "Oss" in kind else model.double()

    return build


def _batches():
    padded, packed = padded_rows(), packed_row()[0]
    padded["attention_mask"][2, 4:7] = 0
    by_positions = {name: packed[name] for name in ("input_ids", "position_ids", "labels")}
    unhidden = {**by_positions, "attention_mask": torch.ones_like(packed["input_ids"])}
    return {
        "plain": {"input_ids": padded["input_ids"]},
        "padded": padded,
        "borders": packed,
        "positions": by_positions,
        "ones": unhidden,
    }


@pytest.mark.parametrize(
    ("kind", "settings", "names"),
    [
        ("LlamaForCausalLM", {}, ["plain", "padded", "borders", "positions", "ones"]),
        ("Gemma2ForCausalLM", {"sliding_window": 3, "attn_logit_softcapping": 0.5}, ["padded", "positions"]),
        ("GptOssForCausalLM", {"sliding_window": 3, "num_local_experts": 4}, ["plain"]),
    ],
)
def test_flash_attention_is_one_call_of_ours(flash, kind, settings, names):
    for name in names:
        trace = assert_matches(flash(kind, **settings), **_batches()[name])
        (call,) = (node for node in trace.joint.graph.nodes if node.target is attention)
        assert settings_of(call).mask is None or (settings and name == "padded"), name


def test_an_edit_of_its_call_is_not_passed_over(flash, monkeypatch):
    monkeypatch.setattr(flash_utils, "fa_peft_integration_check", lambda q, k, v, _: (q * 2, k, v))
    assert_matches(flash("LlamaForCausalLM"), **_batches()["plain"])
    with pytest.raises(TraceError):
        assert_matches(flash("LlamaForCausalLM"), **_batches()["padded"])


def _train_packed(folder, kind):
    def model():
        return llama(use_cache=False) if kind == "flash" else hybrid(kind, vocab_size=64)

    theirs, ours = (causal_trainer(folder, model(), max_steps=3) for _ in range(2))
    theirs.train()
    if kind == "flash":
        ours.model.config._attn_implementation = "flash_attention_2"
    ours.data_collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    autopar.attach(ours, **OPTIONS).train()
    assert_same_logs(logs_of(ours)[:-1], logs_of(theirs)[:-1])  # The last counts operations, on padding too.
    assert {len(plan.params) for plan in ours.model_wrapped.plans} == {len(list(ours.model.parameters()))}


@pytest.mark.parametrize("kind", ["flash", "qwen3_5_text", pytest.param("nemotron_h", marks=pytest.mark.slow)])
def test_each_ranks_packed_row_joins_one_graph(kind, tmp_path):
    on_job(_train_packed, 2, tmp_path, kind)


def _train(folder, settings):
    theirs = causal_trainer(folder, max_steps=2)
    theirs.train()
    ours = autopar.attach(causal_trainer(folder, max_steps=2, **settings), **OPTIONS)
    ours.train()
    assert_same_logs(logs_of(ours), logs_of(theirs))
    plan = ours.model_wrapped.plan
    assert len(plan.params) == len(list(ours.model.parameters())) and not plan.fallbacks
    assert ours.model_wrapped._context.options.backend == ("inductor" if "torch_compile" in settings else "eager")


@pytest.mark.parametrize("flag", ["use_liger_kernel", pytest.param("torch_compile", marks=pytest.mark.slow)])
def test_a_trainer_with(flag, tmp_path):
    on_job(_train, 2, tmp_path, {flag: True})


def test_ligers_kernels_give_way_to_formulas_without_the_package(monkeypatch):
    def refuse(*_):
        raise AssertionError

    refuse.__module__, kernels = "liger_kernel.ops", types.ModuleType("liger_kernel.ops")
    for name in FORMULAS:
        setattr(kernels, name, type(name, (torch.autograd.Function,), {"forward": refuse, "backward": refuse}))
    monkeypatch.setitem(sys.modules, "liger_kernel.ops", kernels)
    model, batch = llama(use_cache=False), padded_rows()
    expected = model(**batch).loss
    expected.backward()

    def forward(input_ids, attention_mask, labels):
        hidden = model.model(input_ids, attention_mask).last_hidden_state[:, :-1].flatten(0, 1)
        head = kernels.LigerFusedLinearCrossEntropyFunction
        return head.apply(hidden, model.lm_head.weight, labels[:, 1:].flatten())[0]

    norm, model.forward = model.model.norm, forward
    norm.forward = lambda x: kernels.LigerRMSNormFunction.apply(x, norm.weight, norm.variance_epsilon)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *args: kernels.LigerRopeFunction.apply(*args))
    loss, gradients = replay(trace_of(model, **batch), (), batch)
    scale = tangent((), torch.float32, 0)
    assert_close((loss, gradients), (expected, {name: p.grad * scale for name, p in model.named_parameters()}))
