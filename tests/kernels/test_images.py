"""Pictures keep their channels last through Inductor's regions, and nobody else sees it."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from autopar.codegen import images, inductor
from tests.runtime.tools import assert_close, assert_same, compiled, ranks, twins


class Block(nn.Module):
    def __init__(self, affine=True, offset=30):
        super().__init__()
        self.offset = offset
        self.norm, self.convolution = nn.GroupNorm(2, 8, affine=affine), nn.Conv2d(8, 8, 3, padding=1)
        self.depthwise, self.places = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Parameter(torch.randn(1, 8, 4, 8))

    def forward(self, x):
        tokens = self.convolution(F.silu(self.norm(x + self.offset))).flatten(2).mT[:, None]
        mixed = F.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0].mT.reshape(x.shape).contiguous()
        return x + self.depthwise(mixed) + self.places


@contextmanager
def as_on_a_gpu():
    with (
        mock.patch.object(inductor, "compile_or_load", lambda _, function, __: lambda args: function(*args)),
        mock.patch.object(images, "_is_picture", lambda x: x.ndim == 4),
        mock.patch.object(images, "_is_convolved_turned", lambda x, groups: groups == 1),
    ):
        yield


@ranks(2)
def test_the_numbers_and_the_callers_strides_stay():
    with as_on_a_gpu(), mock.patch.object(images, "_group_norm_backward", wraps=images._group_norm_backward) as turned:
        for strategy in ("ddp", "tp"):
            net = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), Block(), Block(), Block(affine=False))
            plain, model = twins(net, backend="inductor", strategy=strategy)
            x = torch.randn(4, 3, 4, 8)
            ours, theirs = model(x), plain(x)
            for result in (ours, theirs):
                result.view(4, -1).sin().mean().backward()
            assert_close(ours, theirs)
            assert_same(plain, model)
            assert all(p.grad.to_local().is_contiguous() for p in model.parameters())
    assert turned.call_count >= 3


class Halved(nn.Sequential):
    """Forward runs its first convolution alone, and backward in a region with the gradient's division."""

    def forward(self, x):
        return (x + super().forward(x)) / 2


@ranks(2)
def test_a_recomputed_dropout_drops_the_same_elements():
    torch.manual_seed(0)
    blocks = (Halved(nn.Conv2d(4, 4, 1), nn.Dropout(), nn.Conv2d(4, 4, 1)) for _ in range(3))
    net, x, gradients = nn.Sequential(*blocks), torch.randn(4, 4, 3, 5), []
    with as_on_a_gpu():
        for recompute in (False, True):
            model = compiled(copy.deepcopy(net), backend="inductor", strategy="ddp", recompute=recompute)
            torch.manual_seed(0)
            model(x).sin().sum().backward()
            gradients.append([p.grad.full_tensor() for p in model.parameters()])
    for kept, recomputed in zip(*gradients, strict=True):
        assert_close(recomputed, kept)
