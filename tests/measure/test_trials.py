"""``compare(measure=True)`` and ``tune`` on real ranks."""

import copy
import io
import json
import os
from contextlib import redirect_stdout
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.frontends.cli import main
from autopar.frontends.measuring import trials, tuning
from autopar.frontends.measuring.trials import Trials
from autopar.job.hardware import calibrate
from tests.integrations.tools import llama
from tests.measure.test_cache import searches
from tests.measure.test_stats import Words
from tests.runtime.tools import assert_same, assert_sharded, compiled, data, mlp, on_both, own, ranks

TOO_MANY_ROWS = []


@torch.library.custom_op("autopar_tests::hungry", mutates_args=())
def hungry(x: torch.Tensor) -> torch.Tensor:
    if len(x) in TOO_MANY_ROWS:
        raise torch.OutOfMemoryError("There is no more.")
    return x.clone()


hungry.register_fake(torch.empty_like)
hungry.register_autograd(lambda ctx, gradient: gradient)


class Hungry(nn.Module):
    def forward(self, x):
        return hungry(x)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last, self.calls = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4), 0
        self.first.bias.requires_grad_(False)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh()).square().mean()


def briefly():
    return mock.patch.object(trials, "_MOST_STEPS", trials._FEWEST_STEPS)


@ranks(2)
def test_a_comparison_runs_each_strategy_and_goes_on_without_memory():
    autopar.register_rule(hungry, "r c -> r c")
    mesh, model = autopar.init_mesh(), nn.Sequential(*mlp(), nn.Dropout(), nn.BatchNorm1d(4), Hungry())
    before, x, generator = copy.deepcopy(model), data(6, 8), torch.get_rng_state()
    TOO_MANY_ROWS[:] = [3] * dist.get_rank()
    with briefly():
        plans = autopar.compare(model, mesh, (x,), measure=True, cluster="cpu:2")
    TOO_MANY_ROWS.clear()
    assert plans["ddp"] is plans["zero3"] is None and plans["tp"].measured_step_time > 0
    lines = {line.split()[0]: line for line in str(plans).splitlines() if line}
    assert "out of memory" in lines["ddp"] and "measured  predicted" in " ".join(lines.values()).replace("   ", "")
    assert len({*mesh_wide(plans["tp"].measured_step_time)}) == 1
    assert_same(before, model)
    assert torch.equal(generator, torch.get_rng_state()) and type(model[0].weight) is nn.Parameter
    assert autopar.compare(model, mesh, (x,), cluster="cpu:2")["ddp"].measured_step_time is None
    with pytest.raises(IndexError):
        autopar.solve(Words(), mesh, (torch.full((2, 3), 99),) * 2, tune=1, strategy="ddp", cluster="cpu:2")
    for wrong in ({"measure": True}, {"tune": 2}):
        with pytest.raises(autopar.OptionError, match="needs a real mesh"):
            autopar.compare(model, "h100:8", (x,), **wrong)


def mesh_wide(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.parametrize(
    "options", [{"stages": 2, "microbatches": 2}, {"offload": True, "accumulation": 2, "batch": "local"}], ids=str
)
@ranks(2)
def test_a_model_without_values_is_timed_under_any_schedule(options):
    with torch.device("meta"), briefly():
        model, tokens = nn.Sequential(mlp(out=8), mlp()), torch.zeros(4, 6, dtype=torch.long)
        problem = (Words(), (tokens, tokens)) if "batch" in options else (model, (torch.zeros(4, 8),))
    with briefly():
        plan = autopar.solve(problem[0], autopar.init_mesh(), problem[1], tune=1, cluster="cpu:2", **options)
    assert plan.measured_step_time > 0 and (plan.stages == 2 or plan.host_memory)


@pytest.mark.parametrize("batch", ["global", "local"])
@ranks(2)
def test_tuning_keeps_the_fastest_and_leaves_no_trace(batch, tmp_path):
    os.environ["AUTOPAR_CACHE"], timed, time_plan = str(tmp_path), [], Trials._time

    def against_the_prediction(self, plan):
        """Each plan really runs. Then the one that is predicted to be slowest wins."""
        timed.append(plan)
        return time_plan(self, plan) and 1e-6 / plan.step_time

    def step(module, optimizer, rows):
        x = data(rows, 8)
        loss = module(own(x, (1, rows - 1)) if batch == "local" and module is not plain else x)
        loss.backward()
        optimizer.step()
        return [loss]

    for is_first in (True, False):
        plain = Stateful()
        model = copy.deepcopy(plain)
        optimizers = {module: torch.optim.SGD(module.parameters(), 0.1, 0.5) for module in (plain, model)}
        for module, optimizer in optimizers.items():
            module(data(4, 8)).backward()
            optimizer.step()
        generator, model = torch.get_rng_state(), compiled(model, strategy="auto", tune=3, batch=batch)
        optimizers[model] = optimizers[model.module]
        with mock.patch.object(Trials, "_time", against_the_prediction), briefly(), searches() as run:
            for rows in (4, 4, 6):
                on_both(plain, model, lambda module: step(module, optimizers[module], rows))  # noqa: B023
        assert torch.equal(generator, torch.get_rng_state()) and (is_first or not run.called)
        assert len({trials.work_of(plan) for plan in timed}) == 3
        slowest, (first, later) = max(timed, key=lambda plan: plan.step_time), model.plans
        assert (first.params, first.measured_step_time) == (slowest.params, 1e-6 / slowest.step_time)
        assert [p.spec for p in later.params.values()] == [p.spec for p in first.params.values()]
        assert later.measured_step_time is None
        assert_sharded(model)
    rivals = autopar.compare(Stateful(), "cpu:2", (data(4 if batch == "global" else 2, 8),), batch=batch)
    best = min((plan for name, plan in rivals.items() if name != "auto"), key=lambda plan: plan.step_time)
    assert trials.work_of(best) in map(trials.work_of, timed)


def test_equal_plans_are_one_candidate_and_measured_ones_show_their_real_speed():
    plans = autopar.compare(mlp(), "cpu:2", (data(4, 8),))
    works = {name: trials.work_of(plan) for name, plan in plans.items()}
    assert works["tp"] == works["tp+zero3"] and works["zero3"] == works["hsdp"]
    assert works["manual"] in (works["ddp"], works["tp"]) and len({works[n] for n in ("ddp", "zero3", "tp")}) == 3
    timed = {name: replace(plan, tokens=7, measured_step_time=0.5) for name, plan in plans.items()}
    assert "auto: 14.0 tokens/s" in str(type(plans)(timed))
    assert len(tuning.candidates(plans["auto"], lambda: plans, 99)) == len(set(works.values()))


@ranks(2)
def test_a_tuned_plan_serves_only_the_hardware_that_timed_it(tmp_path):
    os.environ["AUTOPAR_CACHE"], times_s = str(tmp_path), []
    for time_s, device in enumerate(("old", "old", "new"), 1):
        with (
            mock.patch.object(calibrate, "_device_name", return_value=device),
            mock.patch.object(Trials, "_time", return_value=time_s),
        ):
            plan = autopar.solve(mlp(), autopar.init_mesh(), (data(4, 8),), tune=1, cluster="cpu:2")
        times_s.append(plan.measured_step_time)
    assert times_s == [1, 1, 3]


def test_a_slow_spell_of_the_machine_does_not_decide():
    plans = {name: autopar.solve(mlp(), "cpu:2", (data(4, 8),), strategy=name) for name in ("ddp", "zero3", "tp")}
    seconds, turns = {"ddp": [1.2, 1.0, 1.01], "zero3": [1.1, 1.1, 1.12], "tp": [2.0]}, []

    def time(chosen):
        turns.extend(chosen)
        return {name: replace(plan, measured_step_time=seconds[name].pop(0)) for name, plan in chosen.items()}

    results = tuning.in_turns(time, plans)
    assert {name: plan.measured_step_time for name, plan in results.items()} == {"ddp": 1.0, "zero3": 1.1, "tp": 2.0}
    assert turns == ["ddp", "zero3", "tp", "zero3", "ddp", "ddp", "zero3"]


@ranks(2)
def test_packed_tokens_are_timed_as_they_come():
    tokens = torch.randint(1, 16, (2 + dist.get_rank(), 8 + 2 * dist.get_rank()))
    mask = (torch.arange(tokens.shape[1]) < torch.arange(2, 2 + len(tokens))[:, None]).long()
    with briefly(), mock.patch.object(trials._logger, "debug") as complaints:
        options = {"strategy": "tp", "batch": "local", "cuda_graphs": True, "outputs": ["loss"]}
        model = compiled(llama(use_cache=False), tune=1, **options)
        model(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)).loss.backward()
    assert model.plans[0].measured_step_time > 0 and model.plans[0].decisions["widths"]
    assert not [call for call in complaints.call_args_list if "dry run" in call.args[0]]


def build():
    return mlp(), (data(4, 8),)


@ranks(2)
def test_the_command_line_measures_on_the_ranks_of_its_job():
    printed = io.StringIO()
    with briefly(), redirect_stdout(printed):
        assert main(["compare", f"{__name__}:build", "--measure", "--no-cache", "--json", "--quiet"]) == 0
    rows = json.loads(printed.getvalue() or "{}")
    assert bool(rows) == (dist.get_rank() == 0) and all(row["measured_step_time"] > 0 for row in rows.values())
