"""What the planner makes of micro-batches and stages."""

import pytest
import torch
from torch import nn

import autopar
from autopar.strategies import manual
from tests.planner.models import MeanSquare, mlp, solve, transformer


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Linear(8, 8)

    def forward(self, x):
        h = self.tower(x)
        return (h @ h.T).log_softmax(1).diagonal().mean()


class Centred(Contrastive):
    def forward(self, x):
        h = self.tower(x)
        return (h - h.mean(0)).square().mean()


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: MeanSquare(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)), r"in 1 \(BatchNorm1d\).*statistics="),
        (Contrastive, "aten.mm"),
        (Centred, "aten.mean"),
        (lambda: MeanSquare(nn.Linear(8, 8), nn.Tanh(), nn.Softmax(0), nn.Linear(8, 8)), r"in 2 \(Softmax\)"),
    ],
)
def test_coupled_rows_are_refused_by_name_and_never_split_unasked(make, named):
    case = make(), (torch.zeros(4096, 8),)
    with pytest.raises(autopar.OptionError, match=named):
        solve(case, "cpu:2", microbatches=2)
    with pytest.raises(autopar.InfeasibleError) as raised:
        solve(case, "cpu:2", memory=100)
    assert solve(case, "cpu:2", memory=raised.value.minimum_memory).microbatches == 1


def test_micro_batches_are_chosen_where_they_beat_recomputation():
    case = transformer(64, 2048, width=1024, layers=4, heads=8)
    roomy = solve(case, "h100:2")
    tight, whole = (solve(case, "h100:2", memory=roomy.peak_memory // 2, microbatches=n) for n in ("auto", 1))
    assert (roomy.microbatches, tight.microbatches > 1) == (1, True)
    assert "all" not in {block.recompute for block in tight.blocks} and tight.step_time < 0.95 * whole.step_time


def test_the_error_says_what_would_make_it_fit():
    case = transformer(32, 64, width=32, layers=2)
    with pytest.raises(autopar.InfeasibleError) as raised:
        solve(case, "cpu:2", memory=100, microbatches=1)
    with pytest.raises(autopar.InfeasibleError, match='With microbatches="auto" it fits'):
        solve(case, "cpu:2", memory=raised.value.minimum_memory // 2, microbatches=1)
    case = mlp(4, *[256] * 9)
    half = solve(case, "cpu:2", strategy="ddp").peak_memory * 2 // 3
    with pytest.raises(autopar.InfeasibleError, match='With stages="auto" it fits, in 2 stages'):
        solve(case, "cpu:2", memory=half, strategy="ddp")


def test_a_heavy_head_gets_a_stage_with_fewer_blocks():
    case = transformer(16, 2048, width=1024, layers=8, heads=8, vocabulary=50000)
    searched = solve(case, "h100:2", stages=2, microbatches=8, schedule="1f1b")
    equal = solve(case, "h100:2", strategy=manual(pp=2, microbatches=8))
    counts = [[sum(b.stage == s and "blocks" in b.name for b in p.blocks) for s in (0, 1)] for p in (searched, equal)]
    assert counts[1] == [4, 4] and counts[0][0] > 4 and searched.step_time < equal.step_time
    assert searched.params["head.weight"].storage.stages == (1,)


def test_each_stage_recomputes_only_as_much_as_it_must():
    case, strategy = transformer(16, 2048, width=1024, layers=8, heads=8), manual(pp=4, microbatches=8)
    budget = solve(case, "h100:4", strategy=strategy).peak_memory * 6 // 10
    plan = solve(case, "h100:4", strategy=strategy, memory=budget)
    assert all(stage.peak_memory <= budget for stage in plan.stage_plans)
    recomputes = [any(b.recompute != "none" for b in plan.blocks if b.stage == stage) for stage in range(4)]
    assert recomputes[0] and not recomputes[-1]
    assert sum(plan.time_parts.values()) == pytest.approx(plan.step_time)


def test_slow_links_get_a_pipeline_and_the_mesh_is_searched():
    model, inputs = transformer(64, 1024, width=4096, layers=8, heads=32)
    cluster = autopar.Cluster.preset("h100", 32, network_gbps=10)
    plain, staged = (autopar.solve(model, cluster, inputs, precision="bf16", stages=n) for n in (1, "auto"))
    assert staged.stages > 1 and staged.step_time < plain.step_time / 2 and 0 < staged.bubble < 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": 3}, "does not divide"),
        ({"stages": 8}, "too few"),
        ({"strategy": manual(dp=2)}, "the mesh has 8"),
        ({"strategy": manual(dp=4, pp=2), "stages": 4}, "contradicts"),
    ],
)
def test_impossible_stages_are_explained(options, words):
    with pytest.raises(autopar.OptionError, match=words):
        solve(mlp(8, 8, 8, 8), **options)


def test_a_plan_is_simulated_before_it_is_trusted(tmp_path):
    case = transformer(8, 64)
    plan = solve(case, "cpu:2", stages=2, microbatches=2)
    plan.save(path := tmp_path / "plan.json")
    assert solve(case, "cpu:2", plan=path).peak_memory == plan.peak_memory
    assert solve(case, "cpu:2", plan=path, optimizer_states=9).peak_memory > plan.peak_memory
    with pytest.raises(autopar.InfeasibleError):
        solve(case, "cpu:2", plan=path, memory=plan.peak_memory // 2)
    other = solve(transformer(6, 32), "cpu:2", plan=path)
    assert other.stages == 2 and all(other.params[name].storage == p.storage for name, p in plan.params.items())


def test_cuts_inside_blocks_level_the_stages_unless_blocks_are_recomputed():
    case = transformer(16, 128, width=256, layers=8, heads=4, vocabulary=1024)
    levelled, whole = (solve(case, "cpu:2", stages=2, recompute=recompute) for recompute in ("auto", True))
    first, last = (stage.busy_time for stage in levelled.stage_plans)
    assert first == pytest.approx(last, rel=0.03) and len(levelled.blocks) > 30
    assert len(whole.blocks) == 10
