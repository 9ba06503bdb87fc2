"""Pictures with their channels last, in the kernels that Inductor writes for them."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from autopar.codegen import images
from tests.gpu.nccl import on_nccl_ranks
from tests.kernels.test_images import Block
from tests.runtime.tools import compiled, warnings, whole

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _train():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), Block(offset=1), Block(offset=1, affine=False)).cuda()
    model = compiled(copy.deepcopy(plain), backend="inductor", precision="bf16")
    x, seed = torch.randn(16, 3, 4, 8, device="cuda"), torch.randn(16, 256, device="cuda")
    spy = mock.patch.object(images, "_group_norm_backward", wraps=images._group_norm_backward)
    with spy as turned, warnings() as messages:
        for each in (plain, model) * 3:
            (each(x).view(16, -1) * seed).sum().backward()
    assert turned.called and not messages, messages
    pairs = [(model(x), plain(x))]
    pairs += [(whole(p.grad), q.grad) for p, q in zip(model.parameters(), plain.parameters(), strict=True)]
    errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs]
    assert max(errors) < 0.03, errors


def test_a_model_of_convolutions_and_group_norms_trains():
    on_nccl_ranks(_train, 1)
