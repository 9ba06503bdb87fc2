"""Routed experts on CUDA: the fused and grouped kernels, and real NCCL ranks."""

import pytest
import torch

from autopar.ops.kernels.experts.permutations import fused_kernels
from tests.experts import layers
from tests.experts.test_kernels import check_float8_kernels, check_fused_kernels
from tests.experts.test_models import ON_FOUR, ON_TWO, train_with_experts_apart
from tests.experts.test_options import check_float8, check_options
from tests.gpu.nccl import on_nccl_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fused_kernels_equal_the_plain_ones(dtype):
    assert fused_kernels(torch.ones(1, device="cuda"))
    check_fused_kernels("cuda", dtype)


def test_float8_kernels_equal_the_plain_ones():
    check_float8_kernels("cuda")


def test_every_option_rounds_to_float8_alike():
    on_nccl_ranks(check_float8, 2, (2,))


def _options(shape):
    # Sizes that the grouped kernel takes. With the smooth gates, rounding cannot move a value across a clamp.
    cases = [(203, 8, 32, layers.swiglu, False, False), (90, 5, 32, layers.swiglu, True, True)]
    return check_options(shape, cases, torch.bfloat16, length=32, tolerance=3e-2)


@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
def test_every_option_matches_the_dense_formula_in_bf16(shape):
    seen = on_nccl_ranks(_options, torch.Size(shape).numel(), shape)[0]
    assert seen[len(shape), False] and seen[len(shape), True]


@pytest.mark.parametrize(("ranks", "runs"), [(2, ON_TWO), (4, ON_FOUR)], ids=["2", "4"])
def test_each_family_matches_one_process(ranks, runs):
    on_nccl_ranks(train_with_experts_apart, ranks, (ranks,), runs, "h100")
