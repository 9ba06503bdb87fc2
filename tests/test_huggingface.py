"""Hugging Face models, with their default configs and padding masks, train as in one process."""

import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import autopar
from autopar.capture import Settings
from autopar.frontends.check import check_here
from autopar.frontends.compiler import optimized_trace
from bench.sweep_models import build
from tests.capture.replay import assert_matches
from tests.ranks import on_ranks

FAMILIES = ["gpt2", "llama", "bert", "t5", "vit", "resnet", "mixtral", "whisper"]
MANUAL = ["ddp", "zero1", "zero2", "zero3", "hsdp", "tp", "tp+zero3"]
MESHES = [(1,), (2,), (3,), (2, 2)]


def _train(shape, runs, steps):
    for name, strategy in runs:
        chosen = autopar.strategies.random(strategy) if isinstance(strategy, int) else strategy
        cluster = autopar.Cluster.preset("cpu", shape)
        try:
            result = check_here(functools.partial(build, name), shape, steps=steps, strategy=chosen, cluster=cluster)
        except Exception as error:
            error.add_note(f"{name} under {strategy!r} on {shape}")
            raise
        (plan,) = result.plans
        assert not plan.fallbacks, (name, plan.fallbacks)
        if shape != (1,) and strategy not in ("auto", "ddp"):
            layouts = [f"{entry.spec} {entry.storage}" for entry in plan.params.values()]
            assert any("S" in layout for layout in layouts), (name, strategy)


def _on_mesh(shape, runs, steps=4):
    on_ranks(_train, torch.Size(shape).numel(), shape, runs, steps, timeout=900)


def test_gpt2_and_llama_train_on_two_ranks():
    _on_mesh((2,), [("gpt2", "tp"), ("llama", "zero3")], steps=2)


def test_other_families_train_under_random_plans():
    _on_mesh((2,), [(name, seed) for seed, name in enumerate(["bert", "resnet", "mixtral"])], steps=2)


@pytest.mark.parametrize("name", ["t5", "vit", "whisper"])
def test_a_family_traces_whole(name):
    torch.manual_seed(0)
    model, batch = build(name)
    assert assert_matches(model, **batch(0)).is_current()


@pytest.mark.parametrize("name", ["llama", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gpt2", "bert", "t5"))])
def test_one_trace_serves_fifty_lengths(name):
    torch.manual_seed(0)
    model, batch = build(name)
    trace = optimized_trace(
        model, (), batch(0), Settings(dynamic={(leaf, dim) for leaf in range(3) for dim in range(2)})
    )
    for length in range(2, 52):
        assert trace.bind([tensor.shape for tensor in batch(0, 3, length).values()]) is not None
    assert_matches(model, trace=trace, **batch(1, 5, 23))


def test_a_cache_that_is_passed_in_is_filled():
    torch.manual_seed(0)
    model, batch = build("llama")
    tokens = batch(0)["input_ids"]
    with torch.no_grad():
        cache = model(tokens[:, :4]).past_key_values
        assert_matches(model, tokens[:, 4:5], past_key_values=cache)
    assert cache.get_seq_length() == 5


def _shares(shape, names, strategies):
    mesh, ranks = autopar.init_mesh(shape), torch.Size(shape).numel()
    for name in names:
        for strategy in strategies:
            torch.manual_seed(0)
            model, batch = build(name)
            with FlopCounterMode(display=False) as whole:
                model(**batch(0, rows=8)).loss.backward()
            weights = sum(parameter.numel() for parameter in model.parameters())
            model.zero_grad()
            model = autopar.compile(model, mesh, batch(0, rows=8), strategy=strategy, outputs=["loss"])
            with FlopCounterMode(display=False) as own:
                model(**batch(0, rows=8)).loss.backward()
            assert 0 < _products(own) <= 1.25 * _products(whole) / ranks, (name, strategy)
            if strategy == "zero3":
                stored = sum(parameter.to_local().numel() for parameter in model.parameters())
                assert stored <= 1.15 * weights / ranks, name


def _products(counter):
    return sum(flops for operator, flops in counter.get_flop_counts()["Global"].items() if "mm" in str(operator))


def test_a_rank_does_its_share_of_the_work():
    on_ranks(_shares, 2, (2,), ["llama"], ["tp", "zero3"])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
def test_a_rank_does_its_share_under_every_manual_strategy(shape):
    on_ranks(_shares, torch.Size(shape).numel(), shape, ["gpt2", "llama"], MANUAL, timeout=900)


@pytest.mark.slow
@pytest.mark.parametrize("shape", MESHES, ids=str)
@pytest.mark.parametrize("name", FAMILIES[:2])
def test_gpt2_and_llama_under_every_strategy(name, shape):
    _on_mesh(shape, [(name, strategy) for strategy in ("auto", *MANUAL, 0, 1)])


@pytest.mark.slow
@pytest.mark.parametrize("shape", MESHES[1:], ids=str)
@pytest.mark.parametrize("name", FAMILIES[2:])
def test_other_families_on_every_mesh(name, shape):
    _on_mesh(shape, [(name, strategy) for strategy in ("auto", "zero3", 0)])


def _lengths(name):
    def changing():
        model, batch = build(name)
        return model, lambda step: batch(step, 4, 5 + step)

    return len(check_here(changing, (2,), steps=50, lr=0.01, strategy="zero3").plans)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5"])
def test_fifty_lengths_cost_at_most_three_compilations(name):
    assert max(on_ranks(_lengths, 2, name, timeout=900)) <= 3
