"""Budgets: recompute, ZeRO and offload in one solve, and predictions that the tensors bear out."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import autopar
from autopar.frontends.check import check_here
from tests.planner.models import Transformer, mlp, solve, transformer
from tests.ranks import on_ranks


def test_tighter_budgets_fit_and_cost_time():
    case = transformer(16, 2048, width=1024, heads=8, layers=12)
    roomy = solve(case, strategy="zero3")
    budgets = [int(share * roomy.peak_memory) for share in (1.2, 0.8, 0.5, 0.3)]
    plans = [solve(case, memory=budget) for budget in budgets]
    assert all(plan.peak_memory <= budget for plan, budget in zip(plans, budgets, strict=True))
    assert all(a.step_time <= b.step_time * 1.005 for a, b in itertools.pairwise(plans))
    assert plans[2].peak_memory > 0.9 * budgets[2]
    assert len({block.recompute for block in plans[2].blocks[1:-1]}) > 1, "a mixed answer"
    assert all(sum(plan.memory_parts.values()) == plan.peak_memory for plan in plans)


def test_an_alternative_changes_the_peak_of_the_fullest_stage():
    plan = solve(mlp(8, 4096, 4096, 64), "h100:2", stages=2, microbatches=2)
    large, small = ([other.extra_memory for other in p.alternatives if other.offload] for p in plan.params.values())
    assert max(large) < -(64 << 20) and set(small) == {0}


def test_offload_takes_only_what_the_budget_needs():
    case = mlp(8, *[4096] * 9)
    roomy = solve(case, "h100:1")
    assert not roomy.host_memory
    plan = solve(case, "h100:1", memory=int(0.6 * roomy.peak_memory))
    assert 2 <= sum(entry.offload for entry in plan.params.values()) <= 5
    assert all(entry.offload for entry in solve(case, "cpu:2", offload=True).params.values())


@pytest.mark.parametrize("cluster", ["h100:4", "cpu:2"])
@pytest.mark.parametrize("strategy", ["auto", "zero3", "tp"])
def test_the_smallest_budget_is_named_and_works(cluster, strategy):
    case = transformer(8, 256, width=256)
    with pytest.raises(autopar.InfeasibleError, match="activations") as raised:
        solve(case, cluster, strategy=strategy, memory=1000)
    least = raised.value.minimum_memory
    assert solve(case, cluster, strategy=strategy, memory=least).peak_memory <= least
    with pytest.raises(autopar.InfeasibleError):
        solve(case, cluster, strategy=strategy, memory=int(0.95 * least))


class Distances(torch.nn.Linear):
    def forward(self, x):
        return torch.cdist(super().forward(x), x, p=1).mean()


def test_the_smallest_budget_works_where_an_input_is_read_whole_and_by_rows():
    case = Distances(6, 6), (torch.zeros(1200, 6),)
    with pytest.raises(autopar.InfeasibleError) as raised:
        solve(case, "cpu:2", memory=1)
    plan = solve(case, "cpu:2", memory=raised.value.minimum_memory)
    assert plan.microbatches > 1 and plan.peak_memory <= raised.value.minimum_memory


def _build():
    def batch(step):
        return (torch.randint(37, (8, 8), generator=torch.Generator().manual_seed(step)),)

    return Transformer(), batch


def _thrifty_plans_match():
    cluster = autopar.Cluster.preset("cpu", (2,))
    with pytest.raises(autopar.InfeasibleError) as raised:
        solve(transformer(), "cpu:2", memory=1)
    least = raised.value.minimum_memory
    for options in (
        {"memory": least},
        {"memory": least * 4 // 3},
        {"recompute": True, "strategy": "tp", "bucket_mb": 0.001},
    ):
        (plan,) = check_here(_build, (2,), steps=2, cluster=cluster, **options).plans
        assert any(entry.storage.split_axes for entry in plan.params.values())


def _allocated_beside_predicted(options):
    torch.manual_seed(0)
    model = autopar.compile(Transformer(64, 6), cluster=autopar.Cluster.preset("cpu", (2,)), **options)
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(37, (16, 128))
    for _ in range(2):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            model(tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
    events = sorted(
        (e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    lasting = sum(model.plan.memory_parts[part] for part in ("parameters", "optimizer state", "inputs and buffers"))
    return lasting + max(
        itertools.accumulate(event.nbytes() for event in events)
    ), model.plan.peak_memory - model.plan.memory_parts["margin"]


def _on_two_ranks():
    _thrifty_plans_match()
    for options in ({"strategy": "zero3"}, {"strategy": "tp", "recompute": True}, {"memory": "14MiB"}):
        allocated, predicted = _allocated_beside_predicted(options)
        assert 0.95 * predicted <= allocated <= 1.02 * predicted, (options, allocated, predicted)


def test_thrifty_plans_train_and_allocate_what_was_predicted():
    on_ranks(_on_two_ranks, 2)
