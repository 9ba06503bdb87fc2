"""A region that was compiled before is loaded without being traced, and long phases show signs of life."""

import logging
import time

import pytest
import torch
from torch import fx

from autopar.base import progress
from autopar.base.compat import inductor
from autopar.codegen.inductor import Region

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def region(factor):
    graph = fx.Graph()
    x = graph.placeholder("x")
    scaled = graph.call_function(torch.ops.aten.mul.Tensor, (x, factor))
    views = [graph.call_function(torch.ops.aten.t.default, (node,)) for node in (scaled, x)]
    graph.output((scaled, *views))
    return Region(fx.GraphModule({}, graph))


@pytest.mark.parametrize("device", [DEVICE if DEVICE == "cuda" else pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_known_region_is_not_traced_again(device, monkeypatch, caplog):
    x, traced, compile_boxed = torch.randn(3, 4, device=device), [], inductor.compile_boxed
    region(2)([x])
    monkeypatch.setattr(inductor, "compile_boxed", lambda *args: traced.append(1) or compile_boxed(*args))
    torch.testing.assert_close(list(region(2)([x])), [x * 2, x.T * 2, x.T])
    assert not traced
    other = time.time()
    torch.testing.assert_close(region(other)([x])[0], x * other)
    assert traced and "runs eagerly" not in caplog.text


def test_a_phase_reports_the_sum_of_its_stretches(monkeypatch, capsys):
    monkeypatch.setattr(progress, "INTERVAL_S", 0.3)
    monkeypatch.setattr(progress, "_logger", logging.getLogger("autopar.unconfigured"))
    phase = progress.Phase("Working")
    for number in range(5):
        with phase.running(f" on {number}"):
            time.sleep(0.15)
    assert "autopar: Working on" in capsys.readouterr().err
    progress._logger.setLevel(logging.WARNING)
    with phase.running():
        time.sleep(0.4)
    assert not capsys.readouterr().err
