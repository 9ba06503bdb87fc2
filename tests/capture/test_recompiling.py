"""A compiled model follows Python's state with as few plans as will do, and says why it needs another."""

import copy
import logging
import types
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune

import autopar
from autopar.runtime.dispatch import history
from autopar.runtime.dispatch.redirect import context_of
from tests.capture.small import Small, rows
from tests.runtime.tools import assert_sharded, compiled, data, mlp, on_both, ranks, twins, warnings


def _said(caught):
    return [call.args[0] % call.args[1:] for call in caught.call_args_list if "again" in call.args[0]]


@ranks(2)
def test_each_compilation_says_why():
    model = compiled(Small(lambda self, x: (self.linear(x) * self.gain).sum(), gain=1))
    with patch.object(logging.getLogger("autopar"), "info") as info, warnings() as warned:
        model(rows())
        model.gain = 2
        model(rows()), model(rows(6)), model(rows(8)), model.eval()(rows(6))
        assert not warned
        for gain in range(3, 7):
            model.gain = gain
            model(rows())
    if dist.get_rank() == 0:
        assert _said(info)[:3] == [
            "Compiling Small again: gain changed from 1 to 2.",
            "Compiling Small again: the shape of args.0 changed from (4, 6) to (6, 6).",
            "Compiling Small again: the mode changed from train to eval.",
        ]
        assert len(warned) == 1 and "compiled 8 times. Now gain changed from 5 to 6." in warned[0]


@ranks(2)
def test_a_note_on_one_rank_costs_no_plan():
    """As when a trainer's first rank saves, and writes to the model's configuration."""

    def forward(self, x):
        return self.linear(x).sum() * len(vars(self.config)), self.config.saved

    plain, model = twins(Small(forward, config=types.SimpleNamespace(saved=False)))
    model(rows(4)), model(rows(6))
    model.config.saved = dist.get_rank() == 0
    with patch.object(logging.getLogger("autopar"), "info") as info:
        for count in (8, 10, 12, 4, 6):
            on_both(plain, model, lambda module, count=count: module(rows(count))[0].backward())
    assert len(model.plans) == 2 and model(rows())[1] == (dist.get_rank() == 0)
    assert (
        _said(info)
        == ["Compiling Small again: config.saved changed from False to True on rank 0."] * model.config.saved
    )


@ranks(2)
def test_tracing_again_finds_what_no_guard_covers():
    unseen = logging.getLogger("a setting")
    plain, model = twins(Small(lambda self, x: (self.linear(x) * unseen.level).sum()))
    with patch.object(history, "_AUDIT_DELAY", 0), warnings() as warned:
        for level in (1, 1, 2, 2, 3, 4):
            unseen.setLevel(level)
            on_both(plain, model, lambda module: module(rows()).backward())
            assert level > 2 or len(model.plans) == level
    assert dist.get_rank() or ("used the old value" in warned[0] and "Its Python runs" in warned[1])


@ranks(2)
def test_noise_that_is_scaled_by_the_sizes_needs_one_plan_for_all():
    """NEFTune's hook."""

    def forward(self, x):
        h = self.linear(x)
        bound = 5 / torch.sqrt(torch.tensor(h.size(0) * h.size(1)))
        return h.sum(), torch.zeros_like(h).uniform_(-bound, bound)

    model = compiled(Small(forward))
    for count in (20, 22, 60, 200):
        noise = model(rows(count))[1] / (5 / (6 * count) ** 0.5)
        assert -1 <= noise.min() < -0.8 and 0.8 < noise.max() <= 1
    assert len(model.plans) == 2


@ranks(2)
def test_a_method_patched_on_a_class_after_compiling():
    plain, model = twins(mlp())

    def step(module):
        module(data(4, 8)).sum().backward()

    on_both(plain, model, step)
    with patch.object(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight).sin() + self.bias):
        on_both(plain, model, step)
    on_both(plain, model, step)
    assert len(model.plans) == 2


@ranks(2)
def test_one_tensor_as_two_arguments():
    def script(module):
        x, y = rows().requires_grad_(), rows(seed=2).requires_grad_()
        losses = [module(*pair).square().sum() for pair in ((x, x), (x, y), (y, y))]
        sum(losses).backward()
        return *losses, x.grad, y.grad

    for forward, plans in (
        (lambda self, x, y: self.linear(x) * (2 if x is y else y), 2),
        (lambda self, x, y: self.linear(x) * len({x, y}) + y, 2),
        (lambda self, x, y: self.linear(x) * y if y is not None else x, 1),
    ):
        plain, model = twins(Small(forward))
        on_both(plain, model, script)
        assert len(model.plans) == plans
    untraceable = Small(lambda self, x, y: self.linear(x) * (x is y) + (x.sum().item() > 1e9) + y)
    for options in ({}, {"batch": "local"}, {"batch": "local", "fallback": "local"}):
        on_both(*twins(copy.deepcopy(untraceable), **options), lambda module: script(module)[:3])
    plain, model = twins(Small(lambda self, x, y: self.linear(x.add_(1)) + y))
    on_both(plain, model, lambda module: (module(x := rows(), x), x, module(x, rows())))


@ranks(2)
def test_a_second_round_of_pruning_ranks_trained_weights():
    def build():
        net = Small(lambda self, x: F.mse_loss(self.linear(x), x))
        prune.l1_unstructured(net.linear, "weight", amount=0.2)
        return net

    def script(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.5)
        for step in range(3):
            optimizer.zero_grad()
            module(rows(seed=step)).backward()
            optimizer.step()
        seen = module.linear.weight
        prune.global_unstructured([(module.linear, "weight")], prune.L1Unstructured, amount=0.5)
        return seen, module.linear.weight_mask, module(rows())

    for options in ({}, {"microbatches": 2}):
        on_both(build(), model := compiled(build(), **options), script)
        assert_sharded(model)


@ranks(2)
def test_a_factorisation_that_fails_in_one_ranks_rows_raises_on_all():
    good = torch.eye(6).repeat(2, 1, 1)
    for options in ({}, {"microbatches": 2}):
        net = Small(lambda self, a: torch.linalg.cholesky(a * self.linear.bias.exp()).sum())
        model = compiled(net, batch="local", **options)
        model(good).backward()
        with pytest.raises(torch.linalg.LinAlgError):
            model(torch.stack([good[0] * dist.get_rank(), good[1]]))
        model(good).backward()


@ranks(2)
def test_an_input_is_refilled_before_backward():
    def script(module):
        for name in ("loss", "other"):
            values = rows().numpy()
            outputs = module(torch.from_numpy(values))
            np.multiply(values, 3, out=values)
            outputs[name].sum().backward()

    def forward(self, x):
        h = self.linear(x.clone()) * self.linear(x * 2)
        return {"loss": h.square().mean(), "other": h.sin()}

    for options in ({}, {"microbatches": 2}):
        on_both(*twins(Small(forward), **options), script)


@ranks(2)
def test_a_buffer_is_refilled_before_backward():
    def script(module):
        for refill in (lambda: module.count.numpy().fill(3), lambda: module.count.data.neg_(), module.count.sin_):
            loss = module(rows())
            refill()
            loss.backward()

    on_both(*twins(Small(lambda self, x: (self.linear(self.count.clone()) * x).square().mean())), script)


@ranks(2)
def test_a_buffer_is_refilled_before_forward_runs_again():
    def forward(self, x):
        y = self.linear(x + self.count + self.table[:6])
        return {"loss": y.mean(), "other": y.square().sum()}

    def script(module):
        for array in (module.count.numpy, lambda table=module.table.numpy(): table):  # noqa: B008
            loss = module(rows())["other"]
            array().fill(3)
            loss.backward(retain_graph=True)
            loss.backward()

    model = Small(forward)
    model.register_buffer("table", torch.zeros(2**19))
    on_both(*twins(model), script)


@ranks(2)
def test_an_input_may_be_a_tensor_of_the_model():
    def forward(self, x):
        own, bias = self.count, self.linear.bias
        return self.linear(x + 1) * (2 if x is own else 3 if x is bias else 1)

    plain, model = twins(Small(forward))
    on_both(plain, model, lambda module: [module(x) for x in (torch.zeros(6), module.count, module.count.clone())])
    with pytest.raises(autopar.OptionError, match="its own parameters"):
        model(model.linear.bias)
    on_both(plain, model, lambda module: [module(module.linear.bias.clone())])


@ranks(2)
def test_ranks_that_compute_with_different_parameters_of_one_shape_are_refused():
    model = compiled(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)))
    model(rows())
    with pytest.raises(autopar.RankMismatchError, match=r"0\.weight"):
        (2 * model.module[dist.get_rank()].weight).sum()


@ranks(2)
def test_functional_calls_leave_both_the_model_and_their_tensors_alone():
    def by_parameters(module):
        other = nn.Parameter(data(16, 8))
        functional_call(module, {"0.weight": other}, data(4, 8)).square().sum().backward()
        assert type(other) is nn.Parameter
        return other.grad, module(data(4, 8))

    on_both(*twins(mlp()), by_parameters)

    def inner(self, x):
        doubled = {name: 2 * parameter for name, parameter in self.linear.named_parameters()}
        return (functional_call(self.linear, doubled, x) * self.linear(x)).mean()

    for forward in (inner, lambda self, x: inner(self, x) * x.sum().item()):
        plain, model = twins(Small(forward))
        for _ in range(2):
            on_both(plain, model, lambda module: module(rows()).backward())
        assert_sharded(model)


@ranks(2)
def test_a_trainer_that_saves_and_adds_noise_plans_no_length_again(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    lines = [torch.arange(12 - number // 2) for number in range(12)]
    settings = {"max_steps": 6, "save_steps": 3, "neftune_noise_alpha": 5.0, "train_sampling_strategy": "sequential"}
    arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=1, use_cpu=True, **settings)
    trainer = transformers.Trainer(net, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in lines])
    autopar.attach(trainer, cluster=autopar.Cluster.preset("cpu", (2,)), strategy="zero3")
    trainer.train()
    assert len(context_of(net).plans) == 2
