"""The loss that ``Trainer`` asks about after backward."""

import copy
import math

import pytest
import torch
import transformers
from torch import nn

import autopar
from autopar.frontends.trainers.checked_loss import CheckedLoss
from tests.integrations.tools import on_job


@pytest.mark.parametrize("value", [1.5, math.nan, math.inf, -math.inf])
def test_it_answers_and_computes_as_the_plain_loss(value):
    plain = torch.tensor(value)
    checked = CheckedLoss.of(plain)
    assert (torch.isnan(checked), torch.isinf(checked)) == (plain.isnan(), plain.isinf())
    for result in (checked * 1, torch.zeros(()).add_(checked), torch.stack([checked])[0], copy.deepcopy(checked)):
        assert type(result) is torch.Tensor
        torch.testing.assert_close(result, plain, equal_nan=True)


def test_a_write_outdates_the_copy():
    checked = CheckedLoss.of(torch.tensor(1.0))
    checked._on_host = checked._on_host.clone()
    checked.div_(0)
    assert torch.isinf(checked)


class _Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, x, labels):
        return {"loss": self.layer(x).square().mean() + labels.sum()}


def _logged_losses(folder, attaches):
    torch.manual_seed(0)
    data = [{"x": torch.randn(2), "labels": torch.tensor(each)} for each in (0.0, math.nan, 1.0, math.inf)]
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=1, num_train_epochs=1, logging_steps=2, use_cpu=True, save_strategy="no",
        report_to=[], disable_tqdm=True, train_sampling_strategy="sequential",
    )  # fmt: skip
    trainer = transformers.Trainer(_Scaled(), arguments, train_dataset=data)
    if attaches:
        autopar.attach(trainer)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def _compare_logs(folder):
    expected = _logged_losses(folder, attaches=False)
    assert all(map(math.isfinite, expected))
    assert _logged_losses(folder, attaches=True) == pytest.approx(expected, rel=1e-6)


def test_trainer_still_filters_its_log(tmp_path):
    on_job(_compare_logs, 1, str(tmp_path))
