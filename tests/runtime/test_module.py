"""``ParallelModule`` as an ``nn.Module``: its parameters, state, modes and shapes."""

import copy
import gc
import inspect
import pickle
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import FlopCounterMode

import autopar
from autopar.runtime.dispatch.history import History
from tests.runtime.tools import (
    Heads,
    assert_close,
    assert_same,
    assert_sharded,
    compiled,
    data,
    mlp,
    on_both,
    ranks,
    twins,
    warnings,
    whole,
)


def _train(module, optimizer, steps=2):
    for step in range(steps):
        optimizer.zero_grad()
        module(data(6, 8, seed=step))["loss"].backward()
        optimizer.step()


class Tagged(nn.Parameter):
    pass


@ranks(2)
def test_rank_0_wins_and_an_earlier_optimizer_follows():
    plain = Heads()
    torch.manual_seed(dist.get_rank())
    ours = Heads()
    ours.main.weight = Tagged(ours.main.weight.detach())
    ours.trunk[1].running_mean += dist.get_rank()
    parameters = list(ours.parameters())
    optimizer = torch.optim.Adagrad(parameters, lr=0.1, initial_accumulator_value=0.5)
    model = compiled(ours, strategy=autopar.strategies.random(0))
    later = torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.5)
    model(data(6, 8))["loss"].backward()
    plain(data(6, 8))["loss"].backward()
    for module, given in ((model, optimizer), (model, later)):
        _train(module, given)
        _train(plain, torch.optim.Adagrad(plain.parameters(), lr=0.1, initial_accumulator_value=0.5))
    assert_same(plain, model)
    assert_close(nn.utils.clip_grad_norm_(parameters, 0.1), nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
    assert_same(plain, model)


@ranks(2)
def test_storage_is_chosen_for_training_even_after_an_evaluation():
    plain, model = twins(Heads(), strategy="auto")
    trained = compiled(Heads(), strategy="auto", example_inputs=(data(6, 8),))
    assert model.plan is None and len(trained.plans) == 1
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert_close(model.eval()(data(6, 8))["logits"], plain.eval()(data(6, 8))["logits"])
    assert torch.equal(state, torch.get_rng_state()) and len(model.plans) == 1
    assert [p.placements for p in model.parameters()] == [p.placements for p in trained.parameters()]
    on_both(plain, model, lambda module: _train(module.train(), torch.optim.SGD(module.parameters(), lr=0.1)))
    assert len(model.plans) == 2 and all(isinstance(graph, torch.fx.GraphModule) for graph in model.graphs)


@ranks(2)
def test_fifty_lengths_cost_three_compilations():
    plain, model = twins(mlp())
    for length in [7, *range(1, 50)]:
        on_both(plain, model, lambda module, n=length: module(data(4, n, 8)).square().mean().backward())
    assert len(model.plans) <= 3


@ranks(2)
def test_a_shape_over_the_budget_is_planned_again():
    def net():
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8)) for _ in range(4)))

    roomy = autopar.solve(net(), "cpu:2", (data(512, 8),), strategy="zero3", recompute=False)
    plain, model = twins(net(), memory=int(roomy.peak_memory * 0.8))
    for rows in (16, 24, 32, 512):
        on_both(plain, model, lambda module, n=rows: module(data(n, 8)).square().mean().backward())
    assert len(model.plans) == 3 and model.plan.peak_memory <= model.plan.budget
    assert len({tuple(p.storage for p in plan.params.values()) for plan in model.plans}) == 1


@ranks(2)
def test_the_same_seed_gives_the_same_run():
    model = compiled(Heads(dropout=0.5))

    def run():
        torch.manual_seed(7 + dist.get_rank())
        return torch.stack([model(data(6, 8))["logits"].detach() for _ in range(2)])

    first = run()
    assert torch.equal(first, run()) and not torch.equal(*first)


class Scorer(Heads):
    config = "passes through"

    def best(self, x):
        return self.forward(x)["logits"].argmax(-1), self(x)["side"]

    def by_hand(self, x):
        return x @ self.main.weight.T


@ranks(2)
def test_it_stands_in_for_the_original():
    plain, model = twins(Scorer())
    assert model.config == "passes through" and list(inspect.signature(model.forward).parameters) == ["x"]
    assert model.state_dict().keys() == plain.state_dict().keys()
    on_both(plain, model, lambda module: module.best(data(6, 8)))
    on_both(plain, model, lambda module: module.main(data(6, 16)).sum().backward())
    on_both(plain, model, lambda module: [module.by_hand(data(6, 16))])
    with pytest.raises(autopar.AutoparError, match=r"autopar\.save"):
        pickle.dumps(model)
    with pytest.raises(autopar.OptionError, match="stays on its mesh"):
        model.to("meta")

    def change(module):
        module.to("cpu").double().zero_grad()
        module.main.requires_grad_(False)
        module.side = nn.Linear(16, 2, dtype=torch.float64)
        nn.init.constant_(module.side.weight, 0.5)
        nn.init.zeros_(module.side.bias)
        module(data(6, 8).double())["side"].square().sum().backward()

    on_both(plain, model, change)
    assert isinstance(model.side.weight, DTensor)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        model.main.weight.zero_()
    assert_close(twin(data(6, 8).double())["loss"], plain(data(6, 8).double())["loss"])


class Customised(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * getattr(self, "_scale", 1) + self.shift

    def load_state_dict(self, state):
        return super().load_state_dict({name.removeprefix("old."): value for name, value in state.items()})

    def requires_grad_(self, requires_grad=True):
        self[-1].requires_grad_(requires_grad)
        return self


@ranks(2)
def test_overrides_items_attributes_and_hooks_count_as_on_the_original():
    def script(module):
        torch.manual_seed(0)
        module[2] = nn.Linear(16, 3)
        del module[1]
        module._scale = 3
        module.register_buffer("shift", torch.ones(3))
        module.register_parameter("plan", nn.Parameter(torch.ones(2)))
        module.register_forward_hook(lambda _, inputs, output: 2 * output)
        assert module.requires_grad_(False) is module
        module.register_state_dict_post_hook(lambda _, state, *rest: state.update(extra=torch.ones(())))
        module.register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("extra"))
        module(data(6, 8)).square().sum().backward()
        module.load_state_dict({f"old.{name}": value * 2 for name, value in module.state_dict().items()})
        return [copy.deepcopy(module)(data(6, 8)), module.get_parameter("plan")]

    on_both(*twins(Customised(*mlp())), script)


@ranks(2)
def test_a_meta_model_runs_once_it_is_filled():
    plain = Heads()
    with torch.device("meta"):
        empty = Heads()
    model = compiled(empty, example_inputs=(torch.empty(6, 8, device="meta"),))
    assert model.unfilled == set(plain.state_dict())
    model.load_state_dict({"main.weight": plain.main.weight}, strict=False)
    with pytest.raises(autopar.AutoparError, match=r"no values yet for main.bias, side.bias"):
        model(data(6, 8))
    with pytest.raises(RuntimeError, match=r"size mismatch for main.bias"):
        model.load_state_dict({"main.bias": torch.ones(9)}, strict=False)
    model.load_state_dict(plain.state_dict(), assign=True)
    other = compiled(Heads(), strategy="ddp", example_inputs=(data(6, 8),))
    other.load_state_dict(model.state_dict())
    assert_same(plain, other)
    on_both(plain, model, lambda module: module(data(6, 8))["loss"].backward())
    assert_sharded(model)


@ranks(2)
def test_a_flop_counter_sees_one_ranks_work_and_not_the_trace():
    flops = []
    for module in twins(mlp()):
        with FlopCounterMode(display=False) as counter:
            module(data(6, 8)).sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == 2 * flops[1] and not module.plan.fallbacks


class Doubling(nn.Linear):
    branches = False

    def __call__(self, x):
        return super().__call__(2 * x.abs() if self.branches and x.sum() > 0 else 2 * x)

    def every_way(self, x):
        return self(x), self.forward(x)


@ranks(2)
def test_a_call_runs_what_lies_below_its_entry_once():
    for branches in (False, True):
        layer = Doubling(8, 4)
        layer.branches = branches
        layer.register_forward_hook(lambda module, args, output: output + 1)
        on_both(*twins(layer), lambda module: [module(data(6, 8)), *module.every_way(data(6, 8))])


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.biases = [self.first.bias, self.second.bias]

    def forward(self, x):
        return (self.second(self.first(x).tanh()) * self.biases[0]).square().mean()


@ranks(2)
def test_parameters_may_be_reassigned():
    plain, model = twins(Listed())

    def by_data(module):
        module(data(6, 8)).backward()
        backups = [p.data for p in module.parameters()]
        for p in module.parameters():
            p.data = p.data - 0.5 * p.grad
        module.first.bias.data = data(8)
        loss = module(data(6, 8))
        module.second.weight.data = backups[2]
        return [loss]

    def by_parameter(module):
        module.second.weight = nn.Parameter(data(8, 8))
        module(data(6, 8)).backward()
        module.second.weight = module.first.weight
        module(data(6, 8)).backward()

    def functionally(module):
        weight = data(8, 8).requires_grad_()
        loss = torch.func.functional_call(module.first, {"weight": weight}, data(6, 8)).square().sum()
        return torch.autograd.grad(loss, weight)

    for script in (by_data, by_parameter, functionally):
        on_both(plain, model, script)
    again = compiled(model, strategy="ddp")
    on_both(plain, again, lambda module: module(data(6, 8)).backward())
    assert all(p.to_local().shape == p.shape for p in again.parameters())

    alive = weakref.ref(again.first.weight.to_local().untyped_storage())
    del model, again
    gc.collect()
    assert alive() is None


@ranks(2)
def test_models_may_share_a_parameter():
    plain = nn.ModuleList([mlp(), mlp()])
    plain[1][0].weight = plain[0][0].weight
    ours = copy.deepcopy(plain)
    models = nn.ModuleList([compiled(ours[0]), compiled(ours[1], strategy="auto")])
    on_both(plain, models, lambda both: (both[0](data(6, 8)) * both[1](data(6, 8))).sum().backward())


@ranks(2)
def test_a_costly_output_is_named_and_can_be_left_out():
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(2, 2048)

        def forward(self, x):
            logits = self.head(x)
            return {"loss": logits.mean(), "logits": logits}

    with warnings() as messages:
        compiled(Wide(), strategy="ddp")(data(512, 2))
        assert compiled(Wide(), strategy="ddp", outputs=["loss"])(data(512, 2))["logits"] is None
    assert ["'logits'" in message for message in messages] == [True] * (dist.get_rank() == 0)


@ranks(2)
def test_an_offline_plan_runs_without_solving():
    plain = Heads()
    plan = autopar.solve(plain, "cpu:2", (data(3, 8),), strategy="zero3", batch="local", outputs=["loss"])
    assert plan.inputs == {"x": (6, 8)} and not isinstance(plain.main.weight, DTensor)
    assert (
        autopar.solve(plain, autopar.init_mesh(), (data(3, 8),), cluster="cpu:2", batch="local").inputs == plan.inputs
    )
    model = autopar.compile(copy.deepcopy(plain), plan=plan)
    for module, x in ((plain, data(6, 8)), (model, data(6, 8).chunk(2)[dist.get_rank()])):
        module(x)["loss"].backward()
    assert_same(plain, model)
    assert model.plan.decisions == plan.decisions


def test_a_device_count_searches_the_mesh_shapes():
    table = autopar.compare(mlp(), "h100:4", (data(8, 8),))
    best = autopar.solve(mlp(), "h100:4", (data(8, 8),))
    assert best.step_time <= autopar.solve(mlp(), "h100:2x2", (data(8, 8),)).step_time
    assert table["auto"].step_time == pytest.approx(best.step_time) and "zero3" in str(table)


@ranks(2)
def test_a_thousand_steps_leak_nothing():
    model = compiled(Heads(dropout=0.1), batch="local")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train(steps):
        for _ in range(steps):
            loss = model(data(3, 8))["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def tensors():
        return sum(type(value) in (torch.Tensor, DTensor) for value in gc.get_objects())

    def blocks():
        sys._clear_type_cache()
        gc.collect()
        return sys.getallocatedblocks()

    train(10)
    blocks_before, tensors_before = blocks(), tensors()
    gc.disable()
    with mock.patch.object(History, "is_audit_due", lambda _: False):  # On a slow machine, it would trace again.
        train(1000)
    assert tensors() == tensors_before
    assert blocks() - blocks_before < 300

    x = data(3, 8)
    alive, loss = weakref.ref(x.untyped_storage()), model(x)["loss"]
    del x
    loss.backward()
    assert alive() is None and whole(loss).isfinite()
