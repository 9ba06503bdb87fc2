"""Linear attention on CUDA, with and without flash-linear-attention."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from autopar.ops.kernels.scans import chunked, convolution, local
from autopar.strategies import manual
from tests.gpu.nccl import on_nccl_ranks
from tests.hybrids.test_models import _plain, hybrid, padded_rows
from tests.runtime.tools import twins, whole

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("key_heads", "width", "has_beta"), [(16, 128, True), (8, 64, False)])
def test_the_library_equals_the_chunked_form_on_documents(key_heads, width, has_beta):
    pytest.importorskip("fla")
    torch.manual_seed(0)
    with torch.device("cuda"):
        query, key = (torch.randn(2, 2, 1000, key_heads, 128) / 11).bfloat16()
        value, grad = torch.randn(2, 2, 1000, 32, width).bfloat16()
        decay, beta = -torch.rand(2, 1000, 32) / 8, torch.rand(2, 1000, 32).bfloat16()
    decay[0, [0, 63, 64, 65, 200, 201, 202, 640, 999]] = -torch.inf
    scan = chunked.Scan(query, key, value, decay, beta if has_beta else None, None, 0.3, has_beta)
    assert local.checked_kernel(scan) is not chunked.in_chunks
    with local.recording(scan) as leaves:
        results = chunked.in_chunks(leaves)
        expected = (*results, *local.gradients(results, leaves.tensors, (grad, None)))
    found = (*local.forward(*scan), *local.backward(grad, None, *scan))
    errors = [
        float((x - y).float().norm() / y.float().norm()) for x, y in zip(found, expected, strict=True) if y is not None
    ]
    assert max(errors) < 0.02, errors
    value[0, :200] *= 100
    assert torch.equal(local.forward(*scan)[0][0, 256:], found[0][0, 256:])


@pytest.mark.parametrize(("is_packed", "joins_rows", "dilation"), [(0, False, 1), (1, False, 2), (1, True, 1)])
def test_the_convolutions_kernel_equals_the_plain_one(is_packed, joins_rows, dilation):
    torch.manual_seed(0)
    (x, grad), weight = torch.randn(2, 3, 1001, 400)[..., 10:390], torch.randn(380, 4)
    documents = (torch.rand(3003) < 0.1).cumsum(0).view(3, -1) if is_packed else None
    results = []
    for device in ("cuda", "cpu"):
        args = [each if each is None else each.to(device) for each in (grad, x, weight, documents)]
        args[1] = F.pad(args[1], (3, 0))[..., 3:]
        assert bool(convolution._fused(args[1])) == (device == "cuda")
        settings = dilation, joins_rows
        results.append([convolution.forward(*args[1:], *settings), *convolution.backward(*args, *settings)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3, check_device=False)


def _train(options):
    plain, model = twins(hybrid("qwen3_5_text").cuda(), outputs=["loss"], **options)
    batch = {name: x.cuda() for name, x in padded_rows().items()}
    name = "torch_chunk_gated_delta_rule"
    for _ in range(4):
        model(**batch).loss.backward()
        with mock.patch.object(modeling_qwen3_5, name, _plain(modeling_qwen3_5, name)):  # fla would tune for minutes.
            plain(**batch).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (whole(ours.grad) - theirs.grad).norm() < 1e-2 * theirs.grad.norm()


@pytest.mark.parametrize(("ranks", "options"), [(1, {"cuda_graphs": True}), (2, {"strategy": manual(cp=2)})])
def test_a_hybrid_trains(ranks, options):
    on_nccl_ranks(_train, ranks, options)
