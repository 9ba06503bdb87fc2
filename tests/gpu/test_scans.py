"""Linear attention on CUDA, with and without flash-linear-attention."""

import pytest
import torch

from autopar.ops.kernels.scans import chunked, local
from autopar.strategies import manual
from tests.gpu.nccl import on_nccl_ranks
from tests.hybrids.test_models import hybrid, padded_rows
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


def _train(options):
    plain, model = twins(hybrid("qwen3_5_text").cuda(), outputs=["loss"], **options)
    batch = {name: x.cuda() for name, x in padded_rows().items()}
    for each in (plain, model) * 4:
        each(**batch).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (whole(ours.grad) - theirs.grad).norm() < 1e-2 * theirs.grad.norm()


@pytest.mark.parametrize(("ranks", "options"), [(1, {"cuda_graphs": True}), (2, {"strategy": manual(cp=2)})])
def test_a_hybrid_trains(ranks, options):
    on_nccl_ranks(_train, ranks, options)
