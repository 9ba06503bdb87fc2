import json

import numpy as np
import pytest

from bench.published import fitting, planning, scores, systems
from bench.published.__main__ import main
from bench.published.bills import Bill, bill
from bench.published.runs import Run, TableError, read_runs
from bench.published.systems import Prediction, System

ROW = {
    "id": "made-up-1", "group": "made-up/small", "system": "toy-1", "layers": 4, "hidden": 256, "heads": 4,
    "kv_heads": 2, "head_dim": 64, "ffn": 512, "vocab": 1024, "mlp": "gated", "tied": 0, "experts": 0, "top_k": 0,
    "expert_ffn": 0, "gpu": "A100-40GB", "gpus": 8, "gpus_per_host": 8, "network": "ib-100", "seq_len": 256,
    "global_batch": 16, "micro_batch": 2, "dp": 2, "zero": 1, "tp": 2, "sequence_parallel": 1, "cp": 1, "pp": 2,
    "virtual_stages": 1, "schedule": "1f1b", "ep": 1, "recompute": "none", "precision": "bf16", "compiled": 0,
    "step_s": "", "peak_memory_gib": "", "out_of_memory": "",
}  # fmt: skip


def made_up(**changes):
    return Run(**{name: value for name, value in (ROW | changes).items() if value != ""})


def write(path, *changes):
    lines = [ROW, *((ROW | change).values() for change in changes)]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def test_rows_without_results_are_predicted_and_one_that_fails_is_null(tmp_path, capsys):
    large = {"id": "large", "seq_len": 2**16, "vocab": 2**18, "micro_batch": 8}
    path = write(tmp_path / "runs.csv", {}, large, {"id": "odd", "gpu": "abacus"})
    main([str(path), "--json", "--jobs", "1"])
    out, err = capsys.readouterr()
    small, large, odd = json.loads(out)
    assert list(small) == ["id", "step_s", "peak_memory_gib", "out_of_memory"]
    assert 0 < small["step_s"] < large["step_s"] and (small["out_of_memory"], large["out_of_memory"]) == (False, True)
    assert odd["step_s"] is None and "odd not predicted" in err and "abacus" in err


def test_experts_that_tp_splits_too_are_spread_over_ep_times_tp_ranks():
    def plan(system):
        layout = {"ep": 2, "dp": 4, "pp": 1, "zero": 0}
        return planning.solve(made_up(system=system, experts=2, top_k=1, expert_ffn=4096, ffn=0, **layout))

    folded, nested = plan("toy-etp1"), plan("toy-etp-eq-tp")
    assert "ep=2" in folded.strategy and "ep=4" in nested.strategy
    assert nested.peak_memory < 0.75 * folded.peak_memory


@pytest.mark.parametrize(
    "changes",
    [
        {"recompute": "full"},
        {"mlp": "gelu", "tied": 1, "dp": 8, "tp": 1, "pp": 1, "zero": 3},
        {"experts": 4, "top_k": 2, "expert_ffn": 128, "ep": 4, "dp": 4, "pp": 1},
    ],
)
def test_a_bill_adds_up_to_its_plan(changes):
    run = made_up(**changes)
    plan = planning.solve(run)
    own = systems.predict(run, bill(run, plan), None)
    assert (plan.stages, plan.microbatches, plan.fallbacks) == (run.pp, run.microbatches, ())
    assert own.step_s == pytest.approx(plan.step_time) and own.peak_memory_gib * 2**30 == pytest.approx(
        plan.peak_memory
    )


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    path = write(tmp_path / "runs.csv", {"step_s": 1.5, "out_of_memory": 0})
    clean, text = read_runs(path), path.read_text()
    path.write_text(text.replace(",", ";").replace("gpus;", " GPUs ;").replace("\n", "\r\n") + ";;;\n", "utf-8-sig")
    assert read_runs(path) == clean and (clean[0].step_s, clean[0].network_gbps) == (1.5, 100)
    for changes, message in [([{"dp": 3}], "Line 2.*not gpus"), ([{"ffn": "x"}], "ffn is 'x'"), ([{}, {}], "repeats")]:
        with pytest.raises(TableError, match=message):
            read_runs(write(path, *changes))


def test_scores_of_known_predictions():
    runs = [made_up(id=str(n), step_s=time_s, out_of_memory=0) for n, time_s in enumerate([1.0, 1.1, 2.0, 4.0])]
    guesses = {str(n): Prediction(time_s, 1, n == 2) for n, time_s in enumerate([1.2, 1.0, 2.0])}
    assert list(scores.scores(runs, guesses).values()) == ["4", "75.0%", "9.1%", "0.50", "10.0%", "66.7%", "-"]


def test_fitting_finds_a_systems_numbers_and_holds_groups_out():
    true = System(products=1.2, pointwise=3, inside=2, recomputation=0.3, ring=0.6, stragglers=0.08, activations=1.5)
    generator, runs, bills = np.random.default_rng(0), [], {}
    for number in range(600):
        stage = tuple(generator.uniform(0, 30, 3))
        bills[str(number)] = own = Bill(*generator.uniform(0, 1, 7) ** 2, 0, [stage], 70)
        dp, cp = 2 ** (number % 7), 2 ** (number % 3)
        setup = {"recompute": ("none", "full")[number % 2], "dp": dp, "cp": cp, "gpus": dp * cp, "tp": 1, "pp": 1}
        result = systems.predict(made_up(**setup), own, true)._asdict()
        runs.append(made_up(id=str(number), group=str(number // 60), **setup, **result))
    fitted = fitting.fit(runs, bills)
    assert tuple(systems.nearest(fitted, runs[0])) == pytest.approx(tuple(true), rel=0.05)
    relatives = {"toy-1": {"gpu": "l40s"}, "toy-*": {"system": "toy-2"}, "*": {"system": "other"}}
    assert all(systems.nearest(fitted, made_up(**row)) is fitted[name] for name, row in relatives.items())
    alone = made_up(id="0", group="alone", system="other", step_s=50 * runs[0].step_s)
    assert fitting.cross_validate([alone, *runs[1:]], bills)["0"].step_s < 2 * runs[0].step_s
