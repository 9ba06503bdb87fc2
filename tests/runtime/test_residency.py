"""Streamed updates, and copies and gradients that stay on the device: every loop still sees one process's values."""

import copy
import functools
import itertools
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.tensor import distribute_tensor

import autopar
from autopar.base.notes import awaited, on_device
from autopar.ir.residency import Residency
from autopar.job.comm import offload
from autopar.ops.kernels import host_adam
from autopar.state.optim import offloaded
from autopar.state.parameters import copies, masters
from tests.runtime import test_whole_step as loops
from tests.runtime.test_whole_step import ADAMW, SGD, backward, clip, compare, slow_worker, stack
from tests.runtime.tools import assert_close, assert_same, assert_sharded, compiled, data, ranks, warnings

WAYS = [Residency(*flags) for flags in itertools.product((True, False), repeat=3)]
in_pieces = functools.partial(mock.patch.object, offloaded, "STREAMED_BYTES", 200)


def with_residencies(module, ways, **options):
    """The solver chooses these only for GPUs, so a plan is given. Parameters take the ways in turn."""
    options = {"strategy": "zero3", "microbatches": 1, "offload": True, **options}
    where = f"{'h100' if torch.cuda.is_available() else 'cpu'}:{dist.get_world_size()}"
    plan = autopar.solve(copy.deepcopy(module), where, (data(6, 8),), **options)
    pairs = zip(plan.params.items(), itertools.cycle(ways))
    plan = replace(plan, params={name: replace(param, residency=way) for (name, param), way in pairs})
    model = compiled(module, example_inputs=(data(6, 8),), plan=plan, **options)
    assert [p.residency for p in model.plan.params.values()] == [p.residency for p in plan.params.values()]
    return model


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (0, {"accumulation": 3}),
        (3, {"accumulation": 3, "strategy": "zero1"}),
        (0, {"microbatches": 2}),
        (1, {"microbatches": 2, "stages": 2}),
    ],
    ids=str,
)
@ranks(2)
def test_loops_see_one_process(first, options):
    plain = stack()
    model = with_residencies(copy.deepcopy(plain), [*WAYS[first:-1], *WAYS[:first]], **options)
    with slow_worker(), in_pieces():
        for number, loop in enumerate(loops.LOOPS):
            compare(plain, model, loop, (ADAMW, SGD)[(number + first) % 2])
    assert_sharded(model)


class Scored(loops.Tied):
    def forward(self, x):
        return super().forward(x).square().mean(dim=(0, 1))


@ranks(2)
def test_stages_that_run_ahead_share_a_tied_weight():
    plain = Scored()
    model = with_residencies(copy.deepcopy(plain), WAYS[:1], stages=2, microbatches=3)
    with slow_worker():
        compare(plain, model, loops.accumulates, SGD)


@ranks(1)
def test_every_stock_optimizer_is_streamed():
    plain = stack()
    model = with_residencies(copy.deepcopy(plain), WAYS[:4])
    kinds = [optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop]
    kinds += [optim.Rprop, functools.partial(SGD, nesterov=True), lambda groups: ADAMW(groups, lr=torch.tensor(0.05))]
    kinds += [functools.partial(ADAMW, **flags) for flags in ({"fused": True}, {"foreach": True}, {"amsgrad": True})]
    with slow_worker(), in_pieces(), mock.patch.object(offloaded, "_run_on_host", None):
        for make in kinds:
            compare(plain, model, loops.reads_everything, make)
    compare(plain, model, loops.scales, functools.partial(ADAMW, fused=True))


@ranks(1)
def test_functional_updates_are_streamed_and_one_listed_twice_runs_twice():
    plain = stack()
    model = with_residencies(copy.deepcopy(plain), WAYS[:1])
    adam = sys.modules["torch.optim.adam"].adam  # torch.optim hides the module.
    settings = dict(beta1=0.9, beta2=0.99, lr=0.05, weight_decay=0.1, eps=1e-3, amsgrad=False, maximize=False)
    for module in (plain, model):
        backward(module, 0)
        weight = next(module.parameters())
        with slow_worker(), in_pieces(), torch.no_grad():
            optim.SGD([weight, weight], lr=0.5, weight_decay=0.5).step()
            adam([weight], [weight.grad], [weight.grad * 2], [weight.grad.square()], [], [torch.ones(())], **settings)
    assert_same(plain, model)


@ranks(2)
def test_nothing_crosses_the_link_between_the_calls_of_a_step():
    model = with_residencies(stack(), [WAYS[0], WAYS[4]], accumulation=3)
    optimizer, load, crossings = ADAMW(model.parameters()), offload.load, []

    def counted(masters, *rest):
        loaded, has_crossed = load(masters, *rest)
        crossings.append(has_crossed)
        return loaded, has_crossed

    with mock.patch.object(offload, "load", counted), mock.patch.object(offload, "store", None):
        for step, call in itertools.product(range(3), range(3)):
            crossings.clear()
            backward(model, call)
            assert any(crossings) == (call == 0)
            if call == 2:
                with torch.profiler.profile() as profile:
                    clip(model)
                assert ("aten::_foreach_norm" in {event.name for event in profile.events()}) == (step == 0)
                assert all(on_device(parameter.grad.cell.local) is not None for parameter in model.parameters())
                optimizer.step()
                optimizer.zero_grad()


@ranks(2)
def test_a_later_plan_keeps_the_residencies_and_sums_with_the_first():
    plain = stack()
    model = with_residencies(copy.deepcopy(plain), WAYS, accumulation=2)
    for module in (plain, model):
        optimizer = ADAMW(module.parameters())
        for rows in (6, 10, 4):
            backward(module, rows)
            with torch.no_grad():
                module(data(2, 3, 8))
            module(data(2, rows, 8)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(plain, model)
    assert len(model.plans) > 2
    assert all([param.residency for param in plan.params.values()] == WAYS[:6] for plan in model.plans)


@ranks(2)
def test_replicas_stream_alike_when_one_rank_holds_a_shard():
    model = with_residencies(stack(), WAYS[:1], strategy="ddp")
    kept = [parameter.detach().to_local() for parameter in model.parameters() if dist.get_rank() == 0]
    with slow_worker() as tasks:
        list(loops.plain_loop(model, ADAMW(model.parameters()), 0))
        seen = [shard.clone() for shard in kept]
    assert len(tasks) == 6
    for shard, parameter in zip(seen, model.parameters(), strict=False):
        assert torch.equal(shard, parameter.detach().to_local())


class Shows(nn.Linear):
    def forward(self, x):
        return super().forward(x).float().tanh().sum(), self.weight


def with_and_without_copies(module):
    options = {"strategy": "ddp", "precision": "bf16", "offload": False}
    ways = ([Residency()], [Residency(keeps_copy=True)])
    return [with_residencies(copy.deepcopy(module), way, **options) for way in ways]


@ranks(2)
def test_lasting_copies_follow_their_masters():
    casting, model = with_and_without_copies(stack())
    for loop in loops.LOOPS:
        compare(casting, model, loop, SGD)
    backward(model, 0)
    with mock.patch.object(copies, "copy_each_", None):
        (model(data(6, 8)).sum() + model(data(6, 8)).sum()).backward()
    kept = [copies.with_copy(parameter)[1] for parameter in model.parameters()]
    list(loops.plain_loop(model, ADAMW(model.parameters()), 0))
    backward(model, 1)
    assert all(x is copies.with_copy(parameter)[1] for x, parameter in zip(kept, model.parameters(), strict=True))


@pytest.mark.parametrize("make", [ADAMW, functools.partial(optim.Adam, lr=0.05, weight_decay=0.1, fused=True)])
def test_the_hosts_kernel_equals_torchs(make):
    weight = nn.Parameter(data(70_001))
    weight.data[:4] = torch.tensor([float("nan"), 3.4e38, 1 + 2**-8, 0])
    optimizer, own = make([weight]), [weight.detach().clone(), torch.zeros(70_001), torch.zeros(70_001)]
    settings = dict(optimizer.defaults, beta1=0.9, beta2=0.999)
    for step, divisor in enumerate((None, torch.tensor(3.0), torch.tensor(float("inf")))):
        gradient, cast = data(70_001, seed=step + 1), torch.empty(70_001, dtype=torch.bfloat16)
        weight.grad = gradient / (divisor or 1)
        optimizer.step()
        host_adam.adam_with_copy([own[0], gradient, *own[1:], torch.tensor(step)], cast, divisor, settings)
        theirs = [weight.detach(), optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]]
        torch.testing.assert_close(own, theirs, equal_nan=True)
        torch.testing.assert_close(cast, own[0].bfloat16(), rtol=0, atol=0, equal_nan=True)


@ranks(2)
def test_forward_takes_the_hosts_cast_while_it_holds():
    """In fp32 all values can be compared, and in bf16 a cast that is stale or that goes unused would show."""
    ways = [Residency(casts=True), Residency(False, True, True, True)]
    model = with_residencies(copy.deepcopy(plain := stack()), ways, accumulation=3)
    with slow_worker():
        for loop in loops.LOOPS:
            compare(plain, model, loop, ADAMW)
    model = with_residencies(stack(), ways, precision="bf16")
    optimizer, first = ADAMW(model.parameters()), next(model.parameters())
    for step in range(3):
        with slow_worker():
            list(loops.plain_loop(model, optimizer, step))
        if step == 1:
            first.data.mul_(2)
        elif step == 2:
            awaited(first.cell.local).cast.zero_()
        loss = backward(model, 0)
        loops.copies(model.parameters())  # A read drops the casts.
        assert torch.equal(loss, backward(model, 0)) == (step < 2)


def test_a_host_without_a_compiler_is_told(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with warnings() as messages:
        assert host_adam.kernel.__wrapped__() is None
    assert "set CC" in messages[0]


@ranks(2)
def test_a_copy_is_not_renewed_under_a_call_that_needs_it():
    results = []
    for model in with_and_without_copies(Shows(8, 4)):
        x = data(6, 8).requires_grad_()
        loss, weight = model(x)
        shown = weight.detach().clone()
        with torch.no_grad():
            model.get_parameter("weight").data.mul_(2)
            model(x)[1].zero_()
            later = model(x)[0]
        loss.backward()
        del loss
        model.get_parameter("weight").data.mul_(2)
        model(x)
        assert torch.equal(weight, shown)
        results.append((x.grad, later))
    for theirs, ours in zip(*results, strict=True):
        assert_close(ours, theirs)


@ranks(2)
def test_a_users_cuda_graph_casts_for_itself_and_may_update_unseen():
    losses = []
    for model in with_and_without_copies(stack()):
        backward(model, 0)
        with mock.patch.multiple(copies, may_read=lambda x: False, writable=None):
            backward(model, 0)
        for _ in range(2):
            for parameter in model.parameters():
                parameter.cell.local.mul_(0.5)
            losses.append(backward(model, 0))
    for theirs, ours in zip(losses[:2], losses[2:], strict=True):
        assert_close(ours, theirs)


@ranks(2)
def test_a_write_to_the_dtensor_that_was_assigned_is_seen():
    losses = []
    for model in with_and_without_copies(stack()):
        weight = next(model.parameters())
        given = weight.data = distribute_tensor(data(16, 8), weight.device_mesh, weight.placements)
        backward(model, 0)
        given.mul_(0.5)
        losses.append(backward(model, 0))
    assert_close(*losses)


@ranks(1)
def test_neither_memory_overflows_while_weights_move_to_their_places():
    module = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(24)))
    plan = autopar.solve(module, f"{'h100' if torch.cuda.is_available() else 'cpu'}:1", (data(6, 8),), offload=True)
    params = {name: replace(p, offload=index >= 10) for index, (name, p) in enumerate(plan.params.items())}
    model = autopar.compile(module, plan=replace(plan, params=params))
    assert [masters.is_offloaded(p) for p in model.parameters()] == [index >= 10 for index in range(24)]

    wanted, on_host = {f"{index}.weight" for index in range(24) if index % 3}, [14]
    for name, parameter in masters.in_moving_order(model, wanted):
        on_host.append(on_host[-1] + (name in wanted) - bool(masters.is_offloaded(parameter)))
    assert on_host[-1] == 16 and min(on_host) >= 13 and max(on_host) <= 17
