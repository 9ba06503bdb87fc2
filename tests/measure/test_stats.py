"""``model.stats()`` and the warning of a slow job. Sleeping gives lower bounds, which no load can break."""

import dataclasses
import functools
import os
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.job.comm.transports import groups
from autopar.runtime.measure import clock, meter, profiler
from autopar.runtime.measure.meter import Meter
from autopar.runtime.measure.slowness import Diagnosis
from autopar.runtime.measure.stats import Tally
from tests.runtime.tools import compiled, data, mlp, ranks, warnings

FIELDS = "steps step_time predicted_step_time tokens_per_s mfu peak_memory host_memory outside slowest_rank slowdown"


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)

    def forward(self, input_ids, attention_mask):
        losses = F.cross_entropy(self.head(self.table(input_ids)).transpose(1, 2), input_ids, reduction="none")
        return (losses * attention_mask).sum()


def train(model, optimizer, steps, *inputs, calls=1, pause_s=0.0):
    for _ in range(steps):
        time.sleep(pause_s)
        for _ in range(calls):
            model(*inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def with_sgd(model, **options):
    model = compiled(model, **options)
    return model, torch.optim.SGD(model.parameters(), 0.01)


@ranks(2)
def test_steps_are_counted_from_update_to_update():
    (model, optimizer), x = with_sgd(mlp()), data(4, 8)
    assert (model.stats().steps, model.stats().step_time) == (0, None)
    train(model, optimizer, 4, x)
    if dist.get_rank() == 1:
        stats = model.stats()
        assert [field.name for field in dataclasses.fields(stats)] == FIELDS.split()
        assert (stats.steps, stats.predicted_step_time) == (3, model.plan.step_time)
        assert (stats.tokens_per_s, stats.mfu) == (None, None) and min(stats.peak_memory, stats.host_memory) > 2**20
        assert str(stats).startswith("3 steps of ") and "\n" not in str(stats)
    model.stats()

    started = time.perf_counter()
    train(model, optimizer, 2, x, calls=3)
    assert (stats := model.stats()).steps == 2 and stats.predicted_step_time > 2 * model.plan.step_time

    with torch.no_grad():
        model.eval()(x)
        time.sleep(0.2)
        model(x)
    train(model.train(), optimizer, 1, x)
    assert (stats := model.stats()).steps == 1 and stats.predicted_step_time < 1.01 * model.plans[0].step_time
    assert stats.step_time < time.perf_counter() - started - 0.2

    train(model, optimizer, 3, data(6, 8))
    assert model.stats().steps == 2


@ranks(2)
def test_other_loops_and_models():
    x, model = data(4, 8), compiled(mlp()).eval()
    with torch.no_grad():
        for _ in range(4):
            model(x)
    assert model.stats().steps == 3

    model, other = compiled(mlp(), accumulation=2), with_sgd(mlp())
    optimizers = [torch.optim.SGD(model[index].parameters(), 0.01) for index in (0, 2)]
    for _ in range(3):
        for _ in range(2):
            model(x).sum().backward()
        train(*other, 1, x)
        for optimizer in optimizers:
            optimizer.step()
    stats = model.stats()
    assert (stats.steps, stats.predicted_step_time, other[0].stats().steps) == (2, model.plan.step_time, 2)

    owner = mlp()
    owner.register_buffer("stats", torch.ones(2))
    assert compiled(owner).stats.tolist() == [1, 1]


@pytest.mark.parametrize("batch", ["global", "local"])
@ranks(2)
def test_real_tokens_of_all_ranks_count(batch):
    model, optimizer = with_sgd(Words(), batch=batch)
    lengths = [[6, 1], [2, 3]] if batch == "local" else [[6, 1, 2, 3]] * 2
    mask = (torch.arange(6) < torch.tensor(lengths[dist.get_rank()])[:, None]).long()
    train(model, optimizer, 5, mask * 3, mask, pause_s=0.04)
    stats, plan = model.stats(), model.plan
    assert stats.tokens_per_s * stats.step_time == pytest.approx(12)
    assert 0 < stats.mfu * stats.step_time <= plan.flops / plan.peak_flops


@ranks(2)
def test_a_rank_that_loads_slowly_is_named_by_the_other():
    (model, optimizer), x = with_sgd(mlp()), data(4, 8)
    with warnings() as said:
        train(model, optimizer, 20, x, pause_s=0.1 * dist.get_rank())
    stats = model.stats()
    assert stats.slowest_rank == 1 and stats.slowdown > 1.3 and stats.step_time > 0.09
    assert stats.outside * stats.step_time >= 0.1 * dist.get_rank()
    assert len(said) == 1 - dist.get_rank() and all("slow rank: rank 1" in message for message in said)


class MadeUpTime:
    """One rank's. It passes only where the test says so, and while the rank waits for a later one."""

    now = waited_s = 0.0

    def perf_counter(self):
        self.now += 1e-6
        return self.now

    def meet(self):
        latest = torch.tensor(self.now, dtype=torch.float64)
        dist.all_reduce(latest, dist.ReduceOp.MAX)
        waited_s, self.now = latest.item() - self.now, latest.item()
        return waited_s


TIME = MadeUpTime()


@torch.library.custom_op("measure_tests::work", mutates_args=())
def work(x: torch.Tensor, seconds: list[float]) -> torch.Tensor:
    TIME.now += seconds[dist.get_rank()]
    return x.clone()


work.register_fake(lambda x, seconds: torch.empty_like(x))


class Worker(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.net, self.seconds, self.depth = mlp(), seconds, 0

    def forward(self, x):
        return self.net(work(x, self.seconds).roll(self.depth, 1)).square().sum()


@pytest.mark.parametrize("cause", ["data loading", "a slow rank: rank 1", "a link", "compiling again", "nothing"])
@ranks(2)
def test_each_cause_is_named_once(cause):
    """Under torch's collectives, as on GPUs, only a profile tells a rank's waits from its work."""
    os.environ["AUTOPAR_TRANSPORT"] = "torch"
    net, x, issue, met = Worker([0.02, 0.08 if "rank" in cause else 0.02]), data(4, 8), groups.issue, Meter.met

    def collective(*args, **kwargs):
        TIME.meet()
        TIME.now += 0.03 * ("link" in cause)
        return issue(*args, **kwargs)

    def meeting(*args):
        TIME.waited_s += TIME.meet()
        met(*args)

    with ExitStack() as stack:
        for module in (clock, meter, profiler):
            stack.enter_context(mock.patch.object(module, "time", TIME))
        stack.enter_context(mock.patch.object(meter, "clock_of", clock.Clock))
        stack.enter_context(mock.patch.multiple(Meter, met=meeting, _host_waited_s=lambda _: TIME.waited_s))
        stack.enter_context(mock.patch.object(groups, "issue", collective))
        stack.enter_context(mock.patch.object(autopar.Cluster, "measure", lambda _: autopar.Cluster.preset("cpu", 2)))
        (model, optimizer), said = with_sgd(net, cluster=None, strategy="zero3"), stack.enter_context(warnings())
        for step in range(60):
            net.depth = min(step // 2, 9) * ("compiling" in cause)
            TIME.now += 0.06 * ("data" in cause) + 0.05 * ("compiling" in cause and step % 2 == 0 and step < 20)
            train(model, optimizer, 1, x)
    said = [message for message in said if "likeliest" in message]
    assert len(said) == (cause != "nothing" and dist.get_rank() == 0), said
    assert all(f"likeliest cause is {cause}" in message for message in said), said


@ranks(1)
def test_a_step_takes_few_marks_and_each_models_time_is_inside():
    with mock.patch.object(clock, "time", TIME), mock.patch.object(meter, "clock_of", functools.cache(clock.Clock)):
        (model, optimizer), teacher, x = with_sgd(Worker([0.02])), compiled(Worker([0.05])), data(4, 8)
        for calls in (1, 2):
            for step in range(5):
                for _ in range(calls):
                    TIME.now += 0.03
                    (model(x) + teacher(x).detach()).backward()
                optimizer.step()
                if step == 1:
                    model.stats()
            stats = model.stats()
            assert (stats.steps, stats.step_time, stats.outside) == pytest.approx((3, 0.1 * calls, 0.3), rel=1e-3)
        train(model, optimizer, 1, x)
        with mock.patch.object(clock, "stamp", side_effect=clock.stamp) as marks:
            train(model, optimizer, 3, x)
    assert marks.call_count == 2 * 3


def verdicts(*stretches, is_calibrated=True):
    """Each stretch has 10 steps, which the plan gives 100 ms, and each rank's milliseconds in one."""
    diagnosis, said = Diagnosis(), []
    for stretch in stretches:
        seconds = ({f"{name}_s": ms / 100 for name, ms in {"predicted": 100, **rank}.items()} for rank in stretch)
        tallies = [Tally(10, compiling_steps=6 * ("compiling_s" in each), **each) for each in seconds]
        said.append(diagnosis.add(tallies, is_calibrated))
    return said


LOADING = [{"time": 140, "outside": 25}] * 2
LINK = [{"time": 200, "waiting": 110, "predicted_waiting": 10}] * 2


@pytest.mark.parametrize(
    ("stretch", "cause"),
    [
        (LOADING, "data loading"),
        ([{"time": 200, "waiting": 100}] * 2 + [{"time": 200}], "a slow rank: rank 2"),
        (LINK, "a link"),
        ([{"time": 100, "compiling": 300}] * 2, "compiling again"),
        ([{"time": 125, "outside": 25}] * 2, None),
        ([{"time": 200, "outside": 5}] * 2, None),
        ([{"time": 200, "waiting": 60, "predicted_waiting": 60}, {"time": 200, "predicted_waiting": 60}], None),
    ],
)
def test_a_warning_needs_a_measured_cause_that_lasts(stretch, cause):
    first, second = verdicts(stretch, stretch)
    assert first is None and (second is None if cause is None else f"likeliest cause is {cause}" in second)
    assert verdicts(stretch, [{"time": 100}] * len(stretch), stretch) == [None] * 3


def test_a_prediction_for_other_hardware_blames_nothing_by_itself():
    assert verdicts(LINK, LINK, is_calibrated=False) == verdicts(LOADING, LOADING, is_calibrated=False) == [None, None]
    starved = [{"time": 300, "outside": 150}] * 2
    assert "data loading" in verdicts(starved, starved, is_calibrated=False)[1]
