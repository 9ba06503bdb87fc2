"""The checker must pass what is right and name what is wrong. Faults are planted in a stand-in for ``compile``."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopar.frontends import api
from autopar.frontends.check import MismatchError, check_here, without_dropout
from autopar.frontends.check.values import RowRange, own_inputs, row_picker
from tests.ranks import on_ranks


class Attention(nn.Module):
    """The key bias has a gradient of zero; that of ``faint`` is real but a millionth of the others."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.faint, self.unused = (nn.Linear(8, 8) for _ in range(4))
        nn.init.zeros_(self.key.bias)
        self.register_buffer("calls", torch.tensor(0))
        self.backwards = False

    def forward(self, x):
        self.calls += 1
        x = x.flip(0, 1) if self.backwards else x
        mixed = (self.query(x) @ self.key(x).mT).softmax(-1) @ x
        return F.mse_loss(mixed + 1e-6 * self.faint(x), x.sin())


def attention():
    return Attention(), lambda step: (torch.randn(4, 6, 8),)


def attention_in_float64():
    return Attention().double(), lambda step: (torch.randn(4, 6, 8).double(),)


def scale_gradient(name, factor):
    return lambda module: module.get_parameter(name).register_hook(lambda gradient: gradient * factor)


FAULTS = {
    "none": (lambda module: None, None),
    "large gradient": (scale_gradient("query.weight", 1.001), "the gradient of 'query.weight' differs"),
    "small gradient": (scale_gradient("faint.weight", 1.01), "the gradient of 'faint.weight' differs"),
    "zero gradient": (lambda m: m.key.bias.register_hook(lambda g: g + 1e-6), "the gradient of 'key.bias' differs"),
    "nan": (scale_gradient("key.weight", torch.nan), "the gradient of 'key.weight' differs"),
    "lost gradient": (lambda m: m.query.bias.requires_grad_(False), "'query.bias' is None on the ranks"),
    "weight": (lambda m: m.unused.bias.detach().add_(0.01), "the weight 'unused.bias' differs"),
    "one rank": (lambda m: m.calls.add_(torch.distributed.get_rank()), "rank 1 of mesh (2,), the buffer 'calls'"),
    "output": (lambda m: m.register_forward_hook(lambda _, x, y: y * 1.001), "the output differs"),
}


def verdicts():
    found = {}
    for name, (plant, _) in FAULTS.items():

        def stand_in(module, mesh, plant=plant):
            module.plan, module.plans, module.backwards = None, [], True
            plant(module)
            return module

        with mock.patch.object(api, "compile", stand_in):
            try:
                found[name] = check_here(attention, (2,), steps=2)
                check_here(attention_in_float64, (2,), steps=2)
            except MismatchError as error:
                found[name] = str(error)
    result = found.pop("none")
    return found, result if isinstance(result, str) else (result.losses, result.reference_losses)


def test_rounding_passes_and_every_planted_fault_is_named_on_all_ranks():
    (found, clean), (other, _) = on_ranks(verdicts, 2)
    assert not isinstance(clean, str), clean
    assert clean[0] == pytest.approx(clean[1])
    assert found == other
    for name, message in found.items():
        assert FAULTS[name][1] in str(message), name


class Cancelling(nn.Linear):
    """Autograd adds the faint term between the two others, and so keeps only its first digit."""

    cancels = True

    def forward(self, x):
        others = self.bias.sum() * self.cancels
        return self.weight.sum() + others + 3e-7 * self.bias.sum() - self.bias.sum() * self.cancels


def _more_exact():
    def stand_in(module, mesh):
        module.plan, module.plans, module.cancels = None, [], False
        return module

    with mock.patch.object(api, "compile", stand_in):
        check_here(lambda: (Cancelling(2, 2), lambda step: (torch.ones(2),)), (2,), steps=1)


def test_ranks_may_be_more_exact_than_one_process():
    on_ranks(_more_exact, 2)


def test_ranks_get_their_own_rows_of_the_inputs_that_hold_rows():
    inputs = {"x": torch.arange(14).view(2, 7), "y": torch.arange(7), "mask": torch.ones(7), "scale": torch.ones(3)}
    own, rows = own_inputs(nn.Identity(), inputs, 2, 3, {"x": 1, "mask": None})
    assert rows == RowRange(4, 3, 7)
    assert own["x"].tolist() == [[4, 5, 6], [11, 12, 13]] and own["y"].tolist() == [4, 5, 6]
    assert own["mask"].shape == (7,) and own["scale"].shape == (3,)
    inputs = {"input_ids": torch.zeros(3, 4), "pixel_values": torch.arange(6), "position_ids": torch.zeros(3, 3, 4)}
    own, _ = own_inputs(nn.Identity(), inputs, 1, 2, None)
    assert own["pixel_values"].tolist() == [2, 3, 4, 5] and own["position_ids"].shape == (3, 2, 4)


@pytest.mark.parametrize("arrange", [lambda t: t, lambda t: t.flatten(), lambda t: t.T.flatten()])
def test_rows_are_found_inside_a_flattened_dimension(arrange):
    whole = torch.arange(24.0).view(4, 6)
    own = arrange(whole[1:3])
    assert torch.equal(row_picker(own, arrange(whole), RowRange(1, 2, 4))(arrange(whole)), own)


def test_without_dropout_makes_a_training_model_deterministic():
    layer, x = without_dropout(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5)), torch.randn(5, 2, 8)
    assert layer.training and torch.equal(layer(x), layer(x))
