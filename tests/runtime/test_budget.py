"""Loops that do more than one forward and its backward stay within ``memory``, or are told that they cannot."""

import pytest
import torch
from torch import nn

import autopar
from autopar.strategies import SCHEDULES, manual
from tests.planner.models import MeanSquare, Transformer
from tests.runtime.tools import assert_same, compiled, data, ranks, twins


class Peak:
    """The most that the tensors made inside it held at once, on top of ``base_bytes``."""

    def __init__(self, model):
        self.base_bytes = sum(x.to_local().nbytes for p in model.parameters() for x in (p, p.grad) if x is not None)
        self._profile = torch.profiler.profile(profile_memory=True)

    def __enter__(self):
        self._profile.__enter__()
        return self

    def __exit__(self, *error):
        self._profile.__exit__(*error)
        events = [event for event in self._profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        self.bytes = self.base_bytes + int(torch.tensor([0, *changes]).cumsum(0).max())


class Stack(nn.Module):
    def __init__(self, depth, width, inner, branches=False):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)) for _ in range(depth)
        )
        self.branches = branches

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            if self.branches and not x.isfinite().all():
                break
        return x.square().mean()


def _holds(plain, model, loop, budget):
    for module in (plain, model):
        loop(module)
    assert_same(plain, model)
    model.zero_grad()
    with Peak(model) as peak:
        loop(model)
    assert budget / 3 < peak.bytes <= budget


def _smallest(model, x):
    with pytest.raises(autopar.InfeasibleError) as caught:
        autopar.solve(model, "cpu:2", (x,), memory=1, strategy="zero3", optimizer_states=0, microbatches=1)
    return caught.value.minimum_memory


@ranks(2)
def test_an_untraceable_loop_over_blocks():
    x = data(1024, 16)
    budget = 2 * _smallest(Stack(1, 16, 512), x)
    plain, model = twins(Stack(12, 16, 512, branches=True), memory=budget, optimizer_states=0)
    _holds(plain, model, lambda module: module(x).backward(), budget)
    wide = data(4096, 16)
    model = compiled(Stack(12, 16, 16, branches=True), memory=_smallest(Stack(1, 16, 16), wide) * 3, optimizer_states=0)
    with pytest.raises(autopar.InfeasibleError, match="earlier calls hold"):
        model(wide)


@ranks(2)
def test_losses_that_are_added_up_before_backward():
    x = data(1024, 16)
    budget = autopar.solve(Stack(3, 16, 512), "cpu:2", (x,), strategy="zero3", optimizer_states=0).peak_memory * 5 // 4
    plain, model = twins(Stack(3, 16, 512), memory=budget, optimizer_states=0)
    _holds(plain, model, lambda module: sum(module(x + step) for step in range(4)).backward(), budget)

    net, options = nn.Sequential(*Stack(3, 16, 512).blocks), {"optimizer_states": 0, "microbatches": 2}
    budget = autopar.solve(net, "cpu:2", (x,), strategy="zero3", **options).peak_memory * 5 // 4
    plain, model = twins(net, memory=budget, **options)
    _holds(plain, model, lambda module: sum(module(x + step).square().mean() for step in range(4)).backward(), budget)


@ranks(2)
def test_a_second_backward_is_planned_for():
    x, options = data(512, 64), {"strategy": "ddp", "optimizer_states": 0, "bucket_mb": 0.1}
    budget = autopar.solve(Stack(4, 64, 256), "cpu:2", (x,), **options).peak_memory
    plain, model = twins(Stack(4, 64, 256), memory=budget, **options)
    _holds(plain, model, lambda module: [module(x + step).backward() for step in range(2)], budget)
    assert [plan.settings["accumulation"] for plan in model.plans] == [1, 2]


@ranks(2)
def test_python_that_keeps_too_much_is_refused():
    class Greedy(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            for _ in range(int(x.abs().max() > 0) * 40):
                y = y.tanh()
            return y.sum()

    for fallback in ("whole", "local"):
        with pytest.raises(autopar.InfeasibleError, match="runs as Python, which keeps"):
            compiled(Greedy(64, 64), memory="4MiB", batch="local", fallback=fallback)(data(1024, 64))
        compiled(Greedy(64, 64), memory="40MiB", batch="local", fallback=fallback)(data(1024, 64)).backward()


class Reader(nn.Module):
    """Its Python needs far more than it saves."""

    def __init__(self, run):
        super().__init__()
        self.stem, self.table, self.run = nn.Linear(16, 16), nn.Parameter(data(2048, 16)), run

    def forward(self, x):
        return self.run(self, self.stem(x)) * (1 + int(x.isnan().any()))


def _logits(model, h):
    return nn.functional.cross_entropy(h @ model.table.T, torch.zeros(len(h), dtype=torch.long))


def _temporaries(model, h):
    with torch.no_grad():
        weights = (h[:, None] - model.table[:256]).square().sum((1, 2))
    return (h.sum(1) * weights).mean() / 1e3


def _weights(model, h):
    return (h[:1] @ model.table.T).mean()


@pytest.mark.parametrize("fallback", ["whole", "local"])
@ranks(2)
def test_all_that_python_holds_counts(fallback):
    for run in (_logits, _temporaries, _weights):
        x, options = data(64, 16), {"batch": "local", "fallback": fallback, "optimizer_states": 0}
        with pytest.raises(autopar.InfeasibleError, match="runs as Python") as caught:
            compiled(Reader(run), memory="300KiB", **options)(x)
        budget = caught.value.minimum_memory
        model = compiled(Reader(run), memory=budget, **options)
        model(x).backward()
        with Peak(model) as peak:
            model(x).backward()
        assert budget / 1.5 < peak.bytes <= budget, run


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0].square().mean()


@ranks(2)
def test_kernels_that_need_room_of_their_own():
    volumes = MeanSquare(nn.Conv3d(8, 8, 3, padding=1), nn.Conv3d(8, 2, 5), nn.ConvTranspose3d(2, 8, 3))
    for module, x in ((volumes, data(2, 8, 16, 16, 16)), (Recurrent(32, 64, batch_first=True), data(32, 64, 32))):
        model = compiled(module, optimizer_states=0)
        with Peak(model) as peak:
            model(x).backward()
        assert model.plan.peak_memory / 2 < peak.bytes <= model.plan.peak_memory


@ranks(2)
def test_every_stage_keeps_to_its_prediction():
    tokens, peaks = torch.randint(37, (16, 128), generator=torch.Generator().manual_seed(0)), {}
    staged = [{"stages": 2, "microbatches": 4, "schedule": name} for name in SCHEDULES]
    staged += [{"strategy": manual(pp=2, microbatches=4, schedule="zero-bubble"), "recompute": True}]
    for options in ({"microbatches": 1}, {"microbatches": 4}, *staged):
        model = compiled(Transformer(64, 4), optimizer_states=0, **options)
        model(tokens).backward()
        model.zero_grad()
        with Peak(model) as peak:
            model(tokens).backward()
        own = (model.plan.stage_plans or [model.plan] * 2)[torch.distributed.get_rank()]
        assert 0.75 * own.peak_memory < peak.bytes <= own.peak_memory, options
        peaks[model.plan.stages, model.plan.microbatches] = peak.bytes
    assert peaks[1, 4] < 0.45 * peaks[1, 1]
