"""Models that Liger has patched give one graph, fused as the plain model's is. These tests need liger-kernel."""

import copy
import importlib
import sys
from collections import Counter

import pytest
import torch
import transformers
from torch.testing import assert_close

import autopar
from autopar.capture import Settings
from autopar.frontends.compiler import optimized_trace
from autopar.frontends.integrations.huggingface.liger import FORMULAS
from autopar.strategies import manual
from tests.capture.replay import targets
from tests.hybrids.test_models import CONFIGS, padded_rows
from tests.integrations.test_trainer import causal_trainer
from tests.integrations.tools import OPTIONS, _enter, assert_same_logs, logs_of
from tests.ranks import on_new_ranks
from tests.runtime.tools import assert_same, compiled

liger = pytest.importorskip("liger_kernel.transformers")

SIZES = {"vocab_size": 512, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "use_cache": False}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
FAMILIES = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "qwen3_5_text": CONFIGS["qwen3_5_text"],
}


def _fused(model):
    trace = optimized_trace(model, (), padded_rows(), Settings(outputs=("loss",)))
    return Counter(name for name in map(str, targets(trace)) if "autopar" in name)


def _train(kind, way):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **FAMILIES[kind]})
    plain = transformers.AutoModelForCausalLM.from_config(config).train()
    expected, fused, model = plain(**padded_rows()).loss, _fused(plain), copy.deepcopy(plain)
    expected.backward()
    if way == "instance":
        importlib.import_module("liger_kernel.transformers.monkey_patch")._apply_liger_kernel_to_instance(model)
    else:
        settings = {"cross_entropy": True, "fused_linear_cross_entropy": False} if way == "loss" else {}
        model = liger.AutoLigerKernelForCausalLM.from_config(config, **settings).train()
        model.load_state_dict(plain.state_dict())
    assert "Liger" in str(model) and _fused(model) == fused
    model = compiled(model, (2,), outputs=["loss"], strategy=manual(tp=2))
    for _ in range(2):
        model.zero_grad()
        (loss := model(**padded_rows()).loss).backward()
    assert_close(loss, expected, rtol=1e-4, atol=1e-5)
    assert_same(plain, model)
    assert len(model.plans) == 1 and len(model.plan.params) == len(list(plain.parameters()))


@pytest.mark.parametrize(("kind", "way"), [*zip(FAMILIES, ("loss", "instance", "class", "class"), strict=True)])
def test_a_patched_model_trains_as_the_plain_one(kind, way):
    on_new_ranks(_train, 2, kind, way)


def _with_trainer(folder, settings):
    theirs = causal_trainer(folder, max_steps=2, **settings)
    theirs.train()
    liger.apply_liger_kernel_to_llama()
    ours = autopar.attach(causal_trainer(folder, max_steps=2, **settings), **OPTIONS)
    ours.train()
    assert_same_logs(logs_of(ours), logs_of(theirs))
    plans = ours.model_wrapped.plans
    assert "Liger" in str(ours.model) and {len(plan.params) for plan in plans} == {len(list(ours.model.parameters()))}


@pytest.mark.parametrize("settings", [{}, {"average_tokens_across_devices": False}])
def test_a_trainer_keeps_one_graph(settings, tmp_path):
    on_new_ranks(_enter, 2, _with_trainer, (tmp_path, settings))


def _calls():
    x, up, weight, cos = torch.randn(2, 5, 16), torch.randn(2, 5, 16), torch.randn(16), torch.randn(3, 2, 5, 16)
    query, key = torch.randn(2, 5, 4, 16).transpose(1, 2), torch.randn(2, 5, 2, 16).transpose(1, 2)
    head, target, classes = torch.randn(32, 16), torch.tensor([3, -100, 5, 0, 31] * 2), torch.rand(32)
    logits, turns = torch.randn(10, 32), torch.polar(torch.ones(2, 5, 8), torch.randn(2, 5, 8))
    yield from (("RMSNorm", x, weight, 1e-3, 0.0, "llama"), ("RMSNorm", x, weight, 1e-3, 1.0, "gemma", False))
    yield from (("LayerNorm", x, weight, weight.flip(0), 1e-3), ("SiLUMul", x, up, 0.5, 3.0), ("GELUMul", x, up))
    yield from (("ReLUSquared", x), ("Qwen2VLMRope", query, key, cos, cos.sin(), [2, 3, 3]))
    yield "Llama4Rope", query.transpose(1, 2), key.transpose(1, 2), turns
    for table, width in ((cos[0], None), (cos[0, 0, :, :8], None), (cos[0, :1, :, :8], 16)):
        yield "Rope", query, key, table, table.sin(), None, 1, width
    for reduction in ("mean", "sum", "none"):
        yield "CrossEntropy", logits, target, classes, -100, 0.1, 0.2, reduction, 2.0, True, True, True
        rest = -100, 0.1, 0.0, reduction, None, True, None, reduction == "sum", True, True
        yield "FusedLinearCrossEntropy", x.flatten(0, 1), head, target, head[:, 0], None, *rest
    yield "FusedLinearCrossEntropy", x.flatten(0, 1), head, torch.full((10,), -100)
    matrices = torch.randn(4, 128, 64) / 8, torch.randn(4, 64, 64) / 8
    yield "FusedMoE", torch.randn(9, 64), *matrices, torch.rand(9, 4).argsort()[:, :2].int(), torch.rand(9, 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("call", _calls(), ids=lambda call: call[0])
def test_a_formula_equals_its_kernel(call):
    name, found = f"Liger{call[0]}Function", []
    for function in (FORMULAS[name], getattr(sys.modules["liger_kernel.ops"], name).apply):
        args = [x.cuda() if torch.is_tensor(x) else x for x in call[1:]]
        leaves = [x.requires_grad_() for x in args[:2] if x.is_floating_point()]
        results = function(*(x.clone() if torch.is_tensor(x) else x for x in args))
        results = results if isinstance(results, tuple) else (results,)
        sum(x.sin().sum() for x in results[: 2 if "Rope" in name else 1]).backward()
        found.append([*results, *(x.grad for x in leaves)])
    assert_close(*found, rtol=1e-2, atol=1e-2)
