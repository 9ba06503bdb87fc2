"""One simulator sets every price, and one search ranks all arrangements by it."""

from dataclasses import replace

import pytest

import autopar
from autopar import planner
from autopar.planner.simulator.rank import Activity, Rank
from autopar.strategies import manual
from bench.traced import on_trace
from tests.planner.models import mlp, solve, transformer

preset = autopar.Cluster.preset


@pytest.mark.parametrize(
    ("cluster", "options"),
    [
        (preset("h100", 64, 100), {}),
        (preset("cpu", 2), {}),
        (preset("l40s", 2), {"offload": True}),
        (preset("h100", 8), {"strategy": "ddp"}),
    ],
)
def test_equal_work_costs_the_same_accumulated_or_in_micro_batches(cluster, options):
    def planned(rows, **way):
        model, inputs = transformer(rows, 2048, width=2048, heads=16, layers=4)
        return autopar.solve(model, cluster, inputs, memory="9TiB", **{"strategy": "zero3"} | options, **way)

    rows = cluster.shape[0]
    accumulated, split = planned(rows, accumulation=2, microbatches=1), planned(2 * rows, microbatches=2)
    assert accumulated.comm_bytes == pytest.approx(split.comm_bytes, rel=1e-3)
    assert accumulated.step_time == pytest.approx(split.step_time, rel=0.005)
    assert accumulated.peak_memory == pytest.approx(split.peak_memory, rel=0.05)


def transfer(lane, link, name, time_s=2.0):
    return Activity(lane, 0, time_s, {link: time_s}, last_s=time_s, handle=name)


@pytest.mark.parametrize(
    ("activities", "is_ordered", "end_s"),
    [
        ([transfer("gather", "between", 1), transfer("reduce", "between", 2)], False, 4),
        ([transfer("gather", "to_device", 1), transfer("reduce", "to_host", 2)], False, 2),
        ([transfer("gather", "between", 1), transfer("gather", "inside", 2)], False, 4),
        ([transfer("gather", "inside", 1), transfer("blocking", "inside", None)], False, 4),
        ([transfer("gather", "between", 1), transfer("blocking", "inside", None)], True, 2),
        ([transfer("gather", "between", 1), Activity("compute", 0, 3.0)], True, 3),
        *(
            ([*(transfer("gather", "between", n) for n in (1, 2)), transfer("blocking", "inside", None), work], *rest)
            for work in [Activity("compute", 0, 3.0)]
            for rest in ((False, 5), (True, 7))
        ),
        (
            [
                transfer("reduce", "between", 1),
                transfer("gather", "between", 2),
                transfer("blocking", "inside", None),
                Activity("compute", 0, 3.0),
            ],
            True,
            5,
        ),
        (
            [
                transfer("reduce", "between", 1, 8.0),
                transfer("gather", "between", 2),
                Activity("wait", 0, handle=2),
                Activity("compute", 0, 7.0),
            ],
            True,
            11,
        ),
    ],
)
def test_streams_and_links_are_shared(activities, is_ordered, end_s):
    rank = Rank(is_ordered)
    rank.run(activities, ("always",))
    assert rank.idle_s == end_s


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_the_order_of_launches_costs_tensor_parallelism_little(zero):
    model, inputs = transformer(8, 2048, width=4096, heads=16, layers=4)
    cluster, strategy = preset("h100", (4, 8)), manual(dp=4, tp=8, zero=zero)

    def work(joint, mesh, cluster, options, **names):
        clusters = (cluster, replace(cluster, launches_in_order=False))
        return [planner.make_plan(joint, mesh, each, options, **names).step_time for each in clusters]

    ordered_s, free_s = on_trace(model, cluster, inputs, {"strategy": strategy, "precision": "bf16"}, work)
    assert ordered_s < 1.03 * free_s


def test_no_step_is_shorter_than_its_traffic_on_one_link():
    model, inputs = mlp(64, *[4096] * 7)
    for options in ({"microbatches": 1}, {"microbatches": 2}):
        plan = autopar.solve(model, cluster := preset("h100", 16, 10), inputs, strategy="zero3", **options)
        assert plan.step_time >= plan.comm_bytes / (8 * cluster.network.between.bandwidth)


@pytest.mark.parametrize(
    ("case", "cluster", "share", "options"),
    [
        (transformer(32, 1024, width=64, heads=8, layers=2), preset("a100", (2, 4)), None, {}),
        (transformer(4, 4096, width=512, heads=8, layers=2), preset("h100", 1), 0.7, {}),
        (mlp(8192, 512, 2048, 512, 2048, 512), preset("l40s", 4), None, {"stages": "auto"}),
        (mlp(4096, *[2048] * 5), preset("h100", (2, 8), 25), 0.8, {"accumulation": 4}),
        (
            mlp(4096, 1024, 4096, 4096, 256, 256),
            preset("l40s", (2, 8), 100),
            1.3,
            {"accumulation": 4, "precision": "bf16"},
        ),
        (mlp(2048, *[256] * 5), preset("cpu", (2, 2)), 0.7, {}),
        (mlp(2048, *[512] * 5), preset("cpu", 4), None, {"stages": 2}),
    ],
)
def test_solve_is_never_behind_a_strategy_of_compare(case, cluster, share, options):
    def work(joint, mesh, cluster, options, **names):
        if share:
            roomy = planner.make_plan(joint, mesh, cluster, replace(options, strategy="zero3"), **names)
            options = replace(options, memory=int(share * roomy.peak_memory))
        return [each(joint, mesh, cluster, options, **names) for each in (planner.make_plan, planner.compare_plans)]

    alone, plans = on_trace(case[0], cluster, case[1], options, work)
    assert alone.strategy == "auto" and plans["manual"] is not None
    assert all(alone.step_time <= plan.step_time * 1.0011 for plan in plans.values() if plan)


def test_one_ring_beats_two_axes_and_is_not_called_optimal():
    case = transformer(16, 2048, width=1024, heads=8, layers=2)
    plan, flat = (solve(case, "h100:2x8", precision="bf16", strategy=each) for each in ("auto", manual(dp=16, zero=2)))
    assert (plan.mesh, plan.layout_mesh, plan.status) == ((2, 8), (16,), "feasible")
    assert plan.step_time <= flat.step_time
    assert solve(case, "h100:2x8", precision="bf16", plan=plan).step_time == plan.step_time


def test_only_a_search_that_left_nothing_out_is_optimal():
    case = mlp(2**14, *[256] * 5)
    roomy = solve(case, "cpu:2")
    assert roomy.status == "optimal" and roomy.gap <= 0.01
    assert solve(case, "cpu:2", stages=2).status == "feasible"
    assert solve(case, "cpu:2", memory=roomy.peak_memory // 2).status == "feasible"


def test_an_edited_axis_counts_on_other_grids():
    usual = preset("h100", (2, 8))
    slow = replace(usual, axes=(preset("h100", (2, 8), 100).axes[0], usual.axes[1])).with_shape((2, 2, 4))
    assert slow.axes[1:] == usual.with_shape((2, 2, 4)).axes[1:]
    assert slow.axes[0].all_reduce.bandwidth == pytest.approx(usual.axes[0].all_reduce.bandwidth / 4)


def test_the_smallest_budget_of_a_pipeline_works():
    case, options = mlp(4096, 64, 2048, 64, 64, 512, 512, 512, 8), {"stages": 2, "microbatches": 4}
    with pytest.raises(autopar.InfeasibleError) as raised:
        solve(case, "cpu:2", memory=1, **options)
    least = raised.value.minimum_memory
    assert solve(case, "cpu:2", memory=least, **options).peak_memory <= least
