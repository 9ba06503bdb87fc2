"""Triton expands a packed weight to the bits that torch does."""

import pytest
import torch

from autopar.ops.kernels import quantized
from autopar.ops.kernels.library import triton_kernels
from tests.rules.quantized_samples import random_weight

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("form", [(4, 64, 8, 2), (4, 64, 3, 2), (4, 64, 1, 1), (8, 256, 1, 1), (8, 32, 1, 2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_triton_expands_as_torch_does(form, dtype):
    torch.manual_seed(0)
    weight, encoding = random_weight(1001, 37, *form)
    shifted = torch.cat([weight.new_zeros(1), weight.flatten()]).cuda()[1:].view(weight.shape)
    adding = encoding._replace(adds=encoding.floats == 2 and not encoding.scale_table)
    for copy, each in ((weight.cuda(), encoding), (shifted, adding)):
        expected, actual = (quantized.dequantize(x, str(each), dtype) for x in (weight, copy))
        assert triton_kernels(actual) and torch.equal(actual.cpu(), expected)
