"""``train`` and ``parameters`` remember the model's modules, and must notice every change."""

from torch import nn

import autopar
from autopar.base.compat.modules import ModuleTree
from tests.runtime.tools import ranks


class Counting(nn.Linear):
    calls = 0

    def train(self, mode=True):
        self.calls += 1
        return super().train(mode)


@ranks(1)
def test_walks_follow_the_model():
    inner = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Dropout())
    model = autopar.compile(nn.Sequential(nn.Linear(2, 2), inner), autopar.init_mesh())
    changes = (
        lambda: inner[1].eval(),
        lambda: inner.append(nn.Linear(2, 2).eval()),
        lambda: inner.__setitem__(1, nn.LayerNorm(2).eval()),
        lambda: setattr(inner[0], "bias", inner[2].bias),
        lambda: inner.pop(0),
        lambda: inner.append(Counting(2, 2)),
    )
    for change in changes:
        model.train()
        change()
        assert all(module.training for module in model.train().modules())
        assert list(map(id, model.parameters())) == list(map(id, model.module.parameters()))
    model.train()
    assert inner[-1].calls == 2


def test_a_child_that_moves_to_another_parent_changes_the_order():
    root = nn.Sequential(nn.Sequential(), nn.Linear(2, 2), nn.Linear(2, 2))
    tree = ModuleTree(root)
    tree.modules()
    root[0].append(root.pop(2))
    assert list(map(id, tree.parameters())) == list(map(id, root.parameters()))
