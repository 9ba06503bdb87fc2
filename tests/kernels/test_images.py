"""Pictures keep their channels last through Inductor's regions, and nobody else sees it."""

from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from autopar.codegen import images, inductor
from tests.runtime.tools import assert_close, assert_same, ranks, twins


class Block(nn.Module):
    def __init__(self, affine=True):
        super().__init__()
        self.norm, self.convolution = nn.GroupNorm(2, 8, affine=affine), nn.Conv2d(8, 8, 3, padding=1)
        self.depthwise, self.places = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Parameter(torch.randn(1, 8, 4, 8))

    def forward(self, x):
        tokens = self.convolution(F.silu(self.norm(x + 30))).flatten(2).mT[:, None]
        mixed = F.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0].mT.reshape(x.shape).contiguous()
        return x + self.depthwise(mixed) + self.places


@ranks(2)
def test_the_numbers_and_the_callers_strides_stay():
    def interpret(_, function, __):
        return lambda args: function(*args)

    with (
        mock.patch.object(inductor, "compile_or_load", interpret),
        mock.patch.object(images, "_is_picture", lambda x: x.ndim == 4),
        mock.patch.object(images, "_is_convolved_turned", lambda x, groups: groups == 1),
        mock.patch.object(images, "_group_norm_backward", wraps=images._group_norm_backward) as turned,
    ):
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
