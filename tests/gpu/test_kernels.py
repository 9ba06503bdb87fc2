"""The CUDA kernels of the ``autopar::`` operators against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from autopar.codegen.inductor import Region
from autopar.ops.kernels import activations, library, losses, tables
from autopar.ops.kernels.attention import attention, attention_backward
from autopar.ops.kernels.random import seeded
from tests.kernels.cases import CASES, build, run_both, traced, with_gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@pytest.mark.parametrize("name", CASES)
def test_fp32(name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual, expected, _ = run_both(name, "cuda")
    assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("attention", "cross", "rms", "batch"))])
def test_bf16(name):
    actual, expected, _ = run_both(name, "cuda", torch.bfloat16)
    assert_close(actual, expected, rtol=0.05, atol=0.08, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_each_attention_backend_replays_its_dropout(backend, dropout):
    """With one-hot values the output is the matrix of dropped probabilities, which fixes every gradient."""
    torch.manual_seed(0)
    query, grad = torch.randn(2, 2, 64, 4, 64, device="cuda", dtype=torch.bfloat16).transpose(2, 3)
    key = torch.randn(2, 2, 64, 64, device="cuda", dtype=torch.bfloat16)
    value = torch.eye(64).to(key).repeat(2, 2, 1, 1)
    settings = (None, dropout, True, 0.125, False)
    with sdpa_kernel(backend):
        out, lse = seeded(1, 2, "cuda", attention, query, key, value, *settings)
        actual = seeded(1, 2, "cuda", attention_backward, grad, query, key, value, out, lse, *settings)[:3]
    q, k, v = (x.float().requires_grad_() for x in (query, key, value))
    probabilities = F.scaled_dot_product_attention(q, k, value.float(), is_causal=True, enable_gqa=True)
    kept = out != 0
    assert kept[probabilities > 1e-4].float().mean().item() == pytest.approx(1 - dropout, abs=0.03)
    expected = (probabilities * kept / (1 - dropout)) @ v.repeat_interleave(2, 1)
    for ours, theirs in zip((out, *actual), (expected, *torch.autograd.grad(expected, (q, k, v), grad)), strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_pass_cross_entropy(dtype):
    logits = (torch.randn(37, 50257, device="cuda") * 4).to(dtype)
    logits[1, :9000] = -torch.inf
    target, ones = torch.randint(9000, 50257, (37,), device="cuda"), torch.ones(37, device="cuda")
    assert losses._one_pass(logits), "Triton is not in use"
    lse = losses.row_logsumexp(logits)
    assert_close(lse, logits.double().logsumexp(1), rtol=1e-6, atol=1e-5)
    expected = logits.float().softmax(1) - F.one_hot(target, 50257)
    actual = losses.cross_entropy_gradient_over_logits(logits, lse, target, ones, ones, None, None, 0)
    assert actual is logits
    assert_close(actual, expected.to(dtype))


def test_seeded_replays_and_leaves_the_generator():
    before = torch.cuda.get_rng_state()
    first, again, other = (seeded(5, salt, "cuda", torch.rand, 64, device="cuda") for salt in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention_grouped", "attention_bias", "cross_entropy"])
def test_inductor(name, caplog):
    function, arguments = build(name, "cuda", torch.bfloat16)
    function = with_gradients(function)
    actual = Region(traced(function, arguments))([x if x is None else x.detach() for x in arguments])
    assert "could not compile" not in caplog.text
    assert_close(list(actual), function(*arguments), rtol=0.05, atol=0.08)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_pointwise_kernels_match_the_cpu(dtype):
    x, y, grad = torch.randn(3, 2, 701, 8, 96).to(dtype)
    cos, sin = torch.randn(2, 1, 701, 96).to(dtype)
    assert library.triton_kernels(x.cuda()), "Triton is not in use"
    tolerance = {"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {"rtol": 0.02, "atol": 0.05}
    for operator, *arguments in [
        (activations.swiglu, x, y),
        (activations.swiglu_backward, grad, x, y),
        (activations.tanh_gelu_backward, grad, x),
        (activations.rotate, x.transpose(1, 2), cos, sin, False),
        (activations.rotate, x.transpose(1, 2).contiguous(), cos, sin, True),
        (tables.add_rows, x[0, 0], y[0, :3], torch.randint(12, (3, 8)), 5, 2),
    ]:
        actual = operator(*(a.cuda() if torch.is_tensor(a) else a for a in arguments))
        assert_close(actual, operator(*arguments), check_device=False, **tolerance)


def test_cudnns_attention_takes_gradients_in_any_strides():
    query, key, value, grad = torch.randn(4, 2, 256, 4, 64, device="cuda", dtype=torch.bfloat16).transpose(2, 3)
    settings = None, 0.0, False, 0.125, False
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        saved = query, key, value, *attention(query, key, value, *settings)
        grads = grad, grad.contiguous(), F.pad(grad, (0, 64))[..., :64]
        first, *others = (attention_backward(each, *saved, *settings)[:3] for each in grads)
    assert_close(others, [first, first], rtol=0.02, atol=0.02)


def _modulated(x, table):
    parts = table.chunk(4)
    for shift, scale in (parts[:2], parts[2:]):
        x = x + (F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift).sin()
    return x


def test_inductor_writes_every_sum_of_a_concatenation():
    arguments = [torch.randn(rows, 1024, device="cuda", requires_grad=True) for rows in (8192, 4)]
    function = with_gradients(_modulated)
    actual = Region(traced(function, arguments), has_replicas=False)([x.detach() for x in arguments])
    assert_close(list(actual), function(*arguments), rtol=1e-3, atol=0.05)
