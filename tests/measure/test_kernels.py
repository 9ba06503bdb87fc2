import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar import planner
from autopar.codegen.inductor import Region
from autopar.frontends.measuring import kernels
from autopar.job.comm.communicator import Comm
from autopar.job.hardware import calibrate, probes
from autopar.ops.kernels.attention import backends
from autopar.ops.kernels.random import seeded
from autopar.plan.options import parse_options
from tests.runtime.tools import ranks

aten = torch.ops.aten


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Linear(32, 32)

    def forward(self, x):
        return self.linear(self.convolution(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def timing(seconds, seen):
    """Every plan is timed, and a call takes ``seconds(call)``."""

    def in_turns(calls, device):
        seen.extend(made := [make() for make, _ in calls])
        return [seconds(call) for call in made]

    patches = mock.patch.multiple(kernels, _WORTHWHILE_S=0, _known={}, crowding_of=lambda comm: 1)
    return patches, mock.patch.object(probes, "in_turns", in_turns)


@ranks(2)
def test_a_plan_is_priced_with_the_times_of_its_own_kernels(tmp_path):
    mesh, seen = autopar.init_mesh(), []
    autopar.Cluster.measure(mesh)
    os.environ["AUTOPAR_CACHE"] = str(tmp_path)
    model, x = nn.Sequential(*(Mixer() for _ in range(5))), torch.randn(8, 32, 8, 8)
    slow = {aten.convolution.default: 1.0 + 2 * dist.get_rank(), aten.convolution_backward.default: 5.0}
    options, state = {"strategy": "ddp", "memory": "1GiB"}, torch.get_rng_state()
    first, second = timing(lambda call: slow.get(call.func, 1e-5), seen)
    with first, second:
        plan = autopar.solve(model, mesh, (x,), **options)
        assert plan.kernel_times["convolution"] == pytest.approx(5 * (2 + 5))  # The mean of the ranks' times.
        assert plan.step_time == pytest.approx(35, rel=0.01) == sum(block.compute_time for block in plan.blocks)
        images = [call.args[0] for call in seen if call.func is aten.convolution.default]
        assert [(len(image), image.stride(1)) for image in images] == [(4, 64), (4, 1)]  # Later ones are channels-last.

        kernels._known.clear()
        seen.clear()
        assert autopar.solve(model, mesh, (x,), **options).step_time == plan.step_time
        assert autopar.solve(model, mesh, (x,), **options, cluster="cpu:2").step_time < 1
        assert not seen
        assert autopar.compare(model, mesh, (x,))["zero3"].step_time > 10
    assert torch.equal(torch.get_rng_state(), state)
    plan.save(tmp_path / f"plan{dist.get_rank()}.json")
    assert autopar.Plan.load(tmp_path / f"plan{dist.get_rank()}.json").cluster == plan.cluster


@ranks(2)
def test_kernels_that_are_slower_than_predicted_change_the_plan():
    mesh, model, x = autopar.init_mesh(), nn.Linear(8, 8, bias=False), torch.randn(8, 8)
    plans = []
    for seconds in (1e-9, 1.0):
        first, second = timing(lambda call, seconds=seconds: seconds, [])
        with first, second:
            plans.append(autopar.solve(model, mesh, (x,), cache=False))
    assert not plans[0].comm_bytes and plans[1].comm_bytes


@ranks(2)
def test_timed_stages_and_recomputation_train_as_one_process_does():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16).eval(), nn.GELU()) for _ in range(4))
    plain, x = nn.Sequential(*blocks), torch.randn(8, 16)
    plain(x).sum().backward()
    expected = [parameter.grad for parameter in plain.parameters()]
    plain.zero_grad()
    with mock.patch.object(kernels, "_WORTHWHILE_S", 0):
        model = autopar.compile(plain, autopar.init_mesh(), (x,), stages=2, microbatches=2, recompute=True, cache=False)
    model(x).sum().backward()
    assert model.plan.stages == 2 and model.plan.cluster.kernels.corrections.matmul != 1
    torch.testing.assert_close([parameter.grad.full_tensor() for parameter in model.parameters()], expected)


class Shuffling(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 16)

    def forward(self, tokens):
        x = self.table(tokens).view(2, 4, 2, 8).transpose(1, 2).contiguous()
        return nn.functional.scaled_dot_product_attention(x, x.detach(), x.detach(), dropout_p=0.5).sum()


@ranks(1)
def test_draws_and_views_that_copy_are_timed_and_the_rest_keeps_its_price():
    mesh, tokens, state = autopar.init_mesh(), torch.zeros(2, 4, dtype=torch.long), torch.get_rng_state()
    with torch.random.fork_rng():
        model, seen = Shuffling(), []
    first, second = timing(lambda call: {seeded: 1.0, aten.reshape.default: 100.0}.get(call.func, 1e-5), seen)
    with first, second, mock.patch.object(backends, "empty_gradient", torch.empty_like):  # As cuDNN lays them out.
        plan = autopar.solve(model, mesh, (tokens,), cache=False)
    assert plan.kernel_times["attention"] == pytest.approx(2) and torch.equal(torch.get_rng_state(), state)
    assert plan.kernel_times["memory"] == pytest.approx(100, rel=1e-4)


def test_a_gpu_waits_for_its_host_before_a_step_and_where_that_is_slower():
    model, options = nn.Sequential(*(nn.Linear(4096, 4096, device="meta") for _ in range(8))), parse_options({})
    short, long = (autopar.solve(model, "h100:2x1", (torch.empty(n, 4096, device="meta"),)) for n in (2, 2**16))
    graphed = replace(options, cuda_graphs=True)

    def waits_s(plan, options, issue_s):
        cluster = replace(plan.cluster, kernels=replace(plan.cluster.kernels, issue_s=issue_s))
        once = planner.with_host_wait(replace(plan, cluster=cluster), options)
        assert planner.with_host_wait(once, options) == once and once.step_time == sum(once.time_parts.values())
        assert ("copies from CUDA graphs" in once.time_parts) == (options is graphed)
        return once.time_parts["waiting for the host"]

    assert 0 < waits_s(long, options, 1e-5) == pytest.approx(waits_s(long, graphed, 1e-5))
    assert waits_s(short, options, 1e-4) > waits_s(short, graphed, 1e-4) > waits_s(long, graphed, 1e-4)


class Checked(nn.Module):
    def forward(self, x):
        return nn.functional.binary_cross_entropy(x.sigmoid(), torch.ones_like(x))


@ranks(2)
def test_regions_are_timed_with_the_operands_that_they_will_get():
    forms, x = [], torch.randn(8, 32, 8, 8)

    def code_for(region, args):
        forms.append((region.graph_module.code, *((x.shape, x.stride()) for x in args)))
        return region._eager

    net = nn.Sequential(*(nn.Sequential(Mixer(), nn.GELU()) for _ in range(3)), Checked())
    with mock.patch.object(Region, "code_for", code_for), mock.patch.multiple(kernels, _WORTHWHILE_S=0, _known={}):
        model = autopar.compile(net, autopar.init_mesh(), (x,), backend="inductor", strategy="zero3", cache=False)
        timed, forms[:] = set(forms), []
        model(x).backward()
    assert len(timed) > 2 and timed < set(forms)
    assert not any("cross_entropy.default" in code for code, *_ in timed)


class Pictured(nn.Linear):
    def forward(self, x, mask, pictures):
        return super().forward(x).tanh().masked_scatter(mask, pictures.sin()).tanh()


@ranks(2)
def test_no_made_up_mask_asks_for_more_than_its_source_has():
    seen, mask, prepared = [], torch.arange(32).view(4, 8) < 3, kernels._prepared

    def noting(call, *args):
        seen.extend(each.op.node.target for each in call.parts or [call] if each.op)
        return prepared(call, *args)

    with (
        mock.patch.object(Region, "code_for", lambda region, args: region._eager),
        mock.patch.multiple(kernels, _WORTHWHILE_S=0, _known={}, _prepared=noting),
    ):
        for backend in ("eager", "inductor"):
            inputs = torch.randn(4, 8), mask, torch.randn(1, 3)
            autopar.solve(Pictured(8, 8), autopar.init_mesh(), inputs, backend=backend, cache=False)
    assert aten.tanh.default in seen and aten.masked_scatter.default not in seen


@ranks(2)
def test_a_rank_that_cannot_be_measured_still_trains():
    mesh, x = autopar.init_mesh(), torch.randn(8, 8)
    timings = mock.Mock(side_effect=torch.OutOfMemoryError("No room.") if dist.get_rank() else None)
    with (
        mock.patch.multiple(calibrate, _measured={}, _read=lambda key: None),
        mock.patch.multiple(probes, _cpu_timings=timings, in_turns=mock.Mock(side_effect=RuntimeError("No plan."))),
        mock.patch.multiple(kernels, _WORTHWHILE_S=0, _known={}),
    ):
        with pytest.raises(autopar.PlanError, match="No room"):
            autopar.Cluster.measure(mesh)
        model = autopar.compile(nn.Linear(8, 8), mesh, (x,), strategy="zero3", cache=False)
        assert probes.in_turns.called and not calibrate._measured
    model(x).sum().backward()
    assert model.plan.cluster.kernels == autopar.Cluster.preset("cpu", 2).kernels
    assert model.get_parameter("bias").grad.full_tensor().tolist() == [8] * 8


def test_a_gpu_is_timed_without_its_slow_host():
    now = {"host": 0.0, "device": 0.0}

    def launch(device_s, host_s=1e-4):
        now["host"] += host_s
        now["device"] = max(now.values()) + device_s

    class Event:
        def __init__(self, enable_timing):
            self.time_s = None

        def record(self, stream):
            self.time_s = now["device"] = max(now.values())

        def synchronize(self):
            now["host"] = max(now["host"], self.time_s)

        def elapsed_time(self, later):
            return (later.time_s - self.time_s) * 1e3

    calls = [(lambda s=seconds: lambda: launch(s), 32) for seconds in (1e-5, 1e-2, 2e-5)]
    with (
        mock.patch.multiple(torch.cuda, Event=Event, current_stream=mock.DEFAULT),
        mock.patch.multiple(
            probes, idle=lambda cycles: launch(cycles / 2e9, 0), time=mock.Mock(perf_counter=lambda: now["host"])
        ),
    ):
        assert probes.in_turns(calls, torch.device("cuda")) == pytest.approx([1e-5, 1e-2, 2e-5])


@pytest.mark.parametrize(("both_s", "hidden"), [(2.0, 1.0), (2.4, 0.6), (3.5, 0.3)])
def test_overlap_is_the_share_of_the_traffic_that_adds_no_time(both_s, hidden):
    comm, times = mock.Mock(Comm, shape=(2,), device=torch.device("cpu")), [0.25, 0.1, 1.0, 2.0, both_s]
    with mock.patch.multiple(probes, _together_s=mock.Mock(side_effect=times), sample=mock.DEFAULT):
        assert probes.overlap(comm, autopar.Cluster.preset("l4", 2).axes) == pytest.approx(hidden)
