"""``autopar.profile`` on real ranks. Its page is opened in a browser with the others, in ``tests/report``."""

import html
import json
import re
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.frontends.measuring import profiling
from autopar.job.comm.lanes import Lanes
from autopar.plan.report import measured
from autopar.runtime.measure import clock, profiler
from tests.runtime.tools import data, mlp, on_both, ranks, twins

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.mark.parametrize("options", [{"strategy": "zero3"}, {"strategy": "tp"}, {"stages": 2}], ids=str)
@ranks(2)
def test_each_block_collective_and_transfer_is_timed(options, tmp_path):
    layers = nn.Sequential(OrderedDict([(HOSTILE, nn.Sequential(mlp(out=8), mlp(out=8))), ("last", nn.Linear(8, 2))]))
    (plain, model), path, found = twins(layers, **options), tmp_path / "steps.html", {}
    sections = measured.sections
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measured, "sections", lambda timings: found.update(sections(timings)) or found)
        with autopar.profile(model, path):
            for _ in range(2):
                on_both(plain, model, lambda module: module(data(4, 8)).square().sum().backward())
    on_both(plain, model, lambda module: module(data(4, 8)).square().sum().backward())
    page, plan, trace = path.read_text(), model.plan, json.loads((tmp_path / "steps.json").read_text())
    assert HOSTILE not in page and html.escape(HOSTILE) in re.search(r'id="profile".*?</section>', page, re.S)[0]
    spans = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert {span["pid"] for span in spans} == {0, 1} and all(span["dur"] >= 0 for span in spans)
    assert {span["name"] for span in spans} >= {block.name for block in plan.blocks}
    if dist.get_rank():
        return
    predicted = {title: sum(row.predicted_s for row in rows) for title, rows in found["rows"].items()}
    assert found["calls"] == "2 calls" and all(row.mean_s > 0 for rows in found["rows"].values() for row in rows)
    assert predicted["Blocks"] == pytest.approx(plan.microbatches * sum(block.compute_time for block in plan.blocks))
    if plan.stages == 1:
        communication_s = predicted.get("Collectives", 0) + predicted.get("Transfers", 0)
        assert communication_s == pytest.approx(sum(each.time for each in plan.collectives)) and communication_s
    else:
        assert "other stages" in [row.item.name for row in found["rows"]["Waits"]]


@ranks(2)
def test_a_gpu_samples_whole_steps_with_events(tmp_path):
    class Event(clock.HostStamp):
        def synchronize(self):
            pass

    def as_on_a_gpu(comm, calls_per_step):
        made.append(profiler.Profiler(mock.Mock(device=torch.device("cuda")), calls_per_step))
        return made[0]

    (_, model), made = twins(mlp(), accumulation=2), []
    with (
        mock.patch.multiple(profiler, stamp=lambda *_: Event(), _PERIOD_STEPS=5),
        mock.patch.object(Lanes, "stream"),
        mock.patch.object(profiling, "Profiler", as_on_a_gpu),
        autopar.profile(model, tmp_path / "steps.html"),
    ):
        for _ in range(14):
            model(data(4, 8)).sum().backward()
    timings = made[0].timings(100)
    assert timings.calls == 2 * (3 + 1) and {item.section for item in timings.totals} >= {"Blocks", "Transfers"}
    assert 0 < made[0].waiting_s() < sum(time_s for time_s, _ in timings.totals.values())


@ranks(2)
def test_mistakes_are_named_and_nothing_stays_behind(tmp_path):
    (plain, model), path = twins(mlp()), tmp_path / "steps.html"
    for arguments, words in (
        ((plain, path), "has compiled"),
        ((model, "steps.json"), "page"),
        ((model, path), "not called"),
    ):
        with pytest.raises(autopar.OptionError, match=words), autopar.profile(*arguments):
            pass
    with pytest.raises(KeyError), autopar.profile(model, path):
        raise KeyError
    for nowhere in (tmp_path, f"{__file__}/steps.html"):
        with pytest.raises(autopar.PlanError, match="Cannot write"), autopar.profile(model, nowhere):
            pytest.fail("The steps ran in vain.")
    assert not list(tmp_path.iterdir())
