"""The host: its budget, what lies there, and its update beside the next forward."""

from dataclasses import replace

import pytest
import torch

import autopar
from autopar.frontends.check import check_here
from tests.planner.models import MeanSquare, mlp, solve
from tests.ranks import on_ranks

LAYER = 4096**2 * 4


def layers(rows=8):
    return mlp(rows, *[4096] * 9)


def test_both_budgets_hold_or_the_error_names_the_short_one():
    case, memory = layers(), 20 * LAYER
    free = solve(case, "h100:1", memory=memory)
    exact = solve(case, "h100:1", memory=memory, host_memory=free.host_memory)
    assert exact.peak_memory <= memory and 0 < exact.host_memory <= free.host_memory
    with pytest.raises(autopar.InfeasibleError, match="host memory is short") as raised:
        solve(case, "h100:1", memory=memory, host_memory=9 * LAYER)
    plan = solve(case, "h100:1", memory=raised.value.minimum_memory, host_memory=9 * LAYER)
    assert plan.host_memory == 8 * LAYER
    with pytest.raises(autopar.InfeasibleError, match="No plan fits in") as raised:
        solve(case, "h100:1", memory=1000, host_memory=9 * LAYER)
    assert "host memory" not in str(raised.value)


def test_the_default_is_a_share_of_the_presets_host():
    with pytest.raises(autopar.InfeasibleError, match=r"host memory is short.* 218 GiB"):
        solve(mlp(8, *[2**15] * 25), "h100:1")


def test_a_tight_host_splits_what_must_be_offloaded():
    options = {"offload": True, "microbatches": 1}
    assert solve(layers(), "cpu:2", host_memory=16 * LAYER, **options).host_memory == 16 * LAYER
    with pytest.raises(autopar.InfeasibleError, match=f"host_memory={16 * LAYER}"):
        solve(layers(), "cpu:2", host_memory=15 * LAYER, **options)
    with pytest.raises(autopar.OptionError, match="`host_memory` is a positive"):
        solve(layers(), "cpu:2", host_memory="lots")


@pytest.mark.parametrize(
    ("options", "parts"),
    [({"strategy": "zero3"}, (9, 3, 1)), ({"stages": 2, "microbatches": 2, "accumulation": 2}, (9, 6, 2))],
)
def test_offloaded_has_the_parts(options, parts, tmp_path):
    model, inputs = layers()
    model[:4].requires_grad_(False)
    plan = solve((model, inputs), "h100:2", offload=True, **options)
    assert list(plan.offloaded.values()) == [n * LAYER for n in (*parts, 0)]
    assert sum(plan.offloaded.values()) == plan.host_memory
    plan.to_html(tmp_path / "plan.html")
    assert "host link" in str(plan) and "host link" in (tmp_path / "plan.html").read_text()


def test_the_hosts_update_hides_behind_a_long_forward():
    short, long = (solve(layers(rows), "h100:1", offload=True, microbatches=1, memory="4GiB") for rows in (8, 2**13))
    update_s = 8 * 8 * LAYER / short.cluster.host_update_bandwidth
    assert not any(param.residency.streams for param in short.params.values()), "its pieces would take too much"
    assert 0.7 * update_s < short.time_parts["optimizer"] <= update_s
    assert long.time_parts["optimizer"] < 0.6 * update_s


def test_link_and_cores_share_the_update_and_finish_together(tmp_path):
    plan = solve(mlp(8, *[4096] * 41), "h100:1", offload=True, microbatches=1)
    streamed = [param.residency.streams for param in plan.params.values()]
    assert 10 < sum(streamed) < 30 and all(0 < sum(streamed[n : n + 8]) < 8 for n in range(0, 40, 8))
    ends = {span.lane: span.end for span in plan.timeline if span.label == "update"}
    assert ends["cores"] == pytest.approx(ends["to_device"], rel=0.15)
    assert plan.time_parts["optimizer"] < 0.7 * 8 * 40 * LAYER / plan.cluster.host_update_bandwidth
    plan.to_html(tmp_path / "plan.html")
    assert "link to device" in (tmp_path / "plan.html").read_text() and "link to device  UUU" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert autopar.Plan.load(tmp_path / "plan.json").params == plan.params


def test_the_host_casts_for_the_link_if_it_has_room():
    options = {"offload": True, "microbatches": 1, "precision": "bf16", "memory": "4GiB"}
    roomy, tight = (solve(layers(), "h100:1", host_memory=n * LAYER, **options) for n in (40, 32))
    assert [sum(param.residency.casts for param in plan.params.values()) for plan in (roomy, tight)] == [8, 0]
    assert roomy.host_memory == 36 * LAYER and roomy.step_time < tight.step_time


def test_with_accumulation_nothing_crosses_the_link_in_each_call_if_there_is_room():
    options = {"offload": True, "microbatches": 1, "accumulation": 16, "precision": "bf16"}
    roomy = solve(layers(), "h100:1", **options)
    assert not any(entry.role == "offload" for entry in roomy.collectives)
    assert roomy.memory_parts["gradients"] >= 8 * LAYER == roomy.offloaded["gradients"]
    tight = solve(layers(), "h100:1", memory=12 * LAYER, **options)
    assert 0 < sum(param.residency.keeps_gradient for param in tight.params.values()) < 8
    assert tight.peak_memory <= 12 * LAYER and tight.step_time > roomy.step_time


def test_a_hosts_ranks_share_its_memorys_bandwidth():
    one, eight = (autopar.Cluster.preset("h100", ranks).host_update_bandwidth for ranks in (1, 8))
    assert one > 3 * eight == 3 * autopar.Cluster.preset("h100", 1).with_shape((8, 8)).host_update_bandwidth


def test_copies_in_16_bits_last_where_there_is_room():
    options = {"precision": "bf16", "offload": False, "accumulation": 4, "microbatches": 1, "recompute": False}
    roomy = solve(layers(), "h100:1", **options)
    assert all(param.residency.keeps_copy == (len(param.shape) > 1) for param in roomy.params.values())
    tight = solve(layers(), "h100:1", memory=roomy.peak_memory - 2 * LAYER, **options)
    kept = [sum(param.residency.keeps_copy for param in plan.params.values()) for plan in (tight, roomy)]
    assert kept[0] < kept[1] and tight.step_time > roomy.step_time


def test_a_given_plan_is_held_to_the_budget():
    plan = solve(layers(), "h100:1", offload=True)
    with pytest.raises(autopar.InfeasibleError, match="host_memory"):
        solve(layers(), "h100:1", plan=plan, host_memory=plan.host_memory - 1)
    assert replace(plan, cluster=replace(plan.cluster, host_memory=None)).host_budget is None


def _build():
    def batch(step):
        return (torch.randn(8, 16, generator=torch.Generator().manual_seed(step)),)

    return MeanSquare(torch.nn.Linear(16, 16, bias=False), torch.nn.Linear(16, 16, bias=False)), batch


def _trains_within_the_budget():
    [plan] = check_here(_build, (2,), steps=2, offload=True, host_memory=4096).plans
    assert plan.offloaded == {"state": 3072, "gradients": 1024, "weights": 0, "activations": 0}
    assert plan.cluster.host_memory > 2**20
    with pytest.raises(autopar.InfeasibleError, match="host memory is short"):
        model, batch = _build()
        autopar.compile(model, offload=True, host_memory=4000)(*batch(0))


def _models_share_the_host():
    cluster = replace(autopar.Cluster.preset("cpu", 2), host_memory=6000)

    def compiled(**options):
        model, batch = _build()
        return autopar.compile(model, None, batch(0), offload=True, cluster=cluster, **options)

    first = compiled()
    with pytest.raises(autopar.InfeasibleError, match="host memory is short"):
        compiled()
    assert compiled(host_memory=4096).plan.host_memory == 4096 <= first.plan.host_memory
    del first
    assert compiled().plan.host_budget == 6000


def test_models_share_the_default_budget():
    on_ranks(_models_share_the_host, 2)


def test_cpu_ranks_train_within_the_budget():
    on_ranks(_trains_within_the_budget, 2)
