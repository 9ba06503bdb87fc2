"""Inductor's regions compute a pointwise result again where that reads fewer bytes than saving it would."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.kernels.test_images import as_on_a_gpu
from tests.runtime.tools import assert_same, ranks, twins


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down((F.gelu(self.gate(x).double()) * self.up(x)).float())


@ranks(2)
def test_a_widened_gate_is_not_saved():
    for strategy in ("zero3", "tp"):
        saved, x = {}, torch.randn(64, 8)
        for backend in ("eager", "inductor"):
            plain, model = twins(nn.Sequential(Gated(), Gated()), backend=backend, strategy=strategy, recompute=False)
            with as_on_a_gpu():
                for each in (plain, model):
                    each(x).sin().sum().backward()
            assert_same(plain, model)
            saved[backend] = model.plan.blocks[0].saved_bytes
        assert saved["eager"] - saved["inductor"] == 64 * 8 * (8 + 8 - 4)
