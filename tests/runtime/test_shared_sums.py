"""Under ``no_sync()``, several programs put off gradients of one parameter: a model and its child, or two models."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn

from tests.runtime.tools import assert_close, assert_same, compiled, data, mlp, ranks, whole

ACTIONS = ("first", "second", "child", "both") * 3 + ("zero", "clear", "read", "step")


def loop(first, second, seed):
    choose, weights = random.Random(seed).choice, list(nn.ModuleList([first, second]).parameters())
    optimizer = torch.optim.SGD(weights, lr=0.1, weight_decay=0.1)
    calls = {"first": [first], "second": [second], "child": [first[0]], "both": [first, second]}
    for number in range(12):
        action = choose(ACTIONS)
        if action in calls:
            with contextlib.ExitStack() as stack:
                for model in choose([(first, second)] * 4 + [(first,), (second,), ()]):
                    stack.enter_context(getattr(model, "no_sync", contextlib.nullcontext)())
                sum(call(data(6, 8, seed=number)).square().mean() for call in calls[action]).backward()
        elif action == "step":
            optimizer.step()
        elif action != "read":
            optimizer.zero_grad(set_to_none=action == "clear")
        elif weights[0].grad is not None:
            yield whole(weights[0].grad).clone()


@pytest.mark.parametrize("options", [{"strategy": "ddp"}, {"strategy": "zero1", "offload": True}], ids=str)
@ranks(2)
def test_no_program_loses_its_sum(options):
    pair = [nn.Sequential(mlp(out=8), nn.Linear(8, size)) for size in (3, 2)]
    pair[1][0][0].weight = pair[0][0][0].weight
    plain, models = copy.deepcopy(pair), [compiled(each, accumulation=2, **options) for each in pair]
    for seed in range(12):
        for ours, theirs in zip(list(loop(*models, seed)), list(loop(*plain, seed)), strict=True):
            assert_close(ours, theirs, f"seed {seed}")
        for expected, model in zip(plain, models, strict=True):
            assert_same(expected, model)
        for each in (*plain, *models):
            each.zero_grad()
