"""Checkpoints across meshes and layouts, and under faults."""

import collections
import json
import math
import os
import resource
import shutil
import sys
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn, optim

import autopar
from autopar import CheckpointError, MixedPrecisionOptimizer
from autopar.state.checkpoint import files
from autopar.state.checkpoint.folder import MANIFEST
from tests.ranks import on_new_ranks, on_ranks
from tests.state.shards import LAYOUTS, assert_same, give_gradients, twins

FIXTURE = Path(__file__).parent / "checkpoint-v1"
ON_ONE_AXIS = [
    (shape, spec)
    for (shape, _), spec in zip(LAYOUTS, ["R,S0", "R,(1R*5S0)", "R,R", "S0,R", "(2R*3S0),R", "S0", ""], strict=True)
]
EXTRA = {
    "step": 2,
    "best": math.inf,
    "pair": (1, [None, "é"]),
    "$odd": {3: True},
    "milestones": collections.Counter([5]),
}


def dressed(parameters):
    """A model around the parameters, with a tie, buffers and an optimizer of two groups."""
    model = nn.ModuleDict({"weights": parameters, "norm": nn.BatchNorm1d(3, affine=False)})
    model.tied = parameters[1]
    groups = [{"params": list(parameters)[:3], "betas": (0.8, 0.9)}, {"params": list(parameters)[3:], "lr": 0.05}]
    return model, MixedPrecisionOptimizer(optim.AdamW(groups, lr=0.1), initial_scale=4, growth_interval=3)


def whole_parameters():
    generator = torch.Generator().manual_seed(0)
    return nn.ParameterList(torch.randn(shape, generator=generator) for shape, _ in LAYOUTS)


def train(model, optimizer, steps):
    for step in steps:
        give_gradients(model["weights"], whole_parameters(), step, optimizer.loss_scale)
        model["norm"](torch.arange(6.0).view(2, 3) * step)
        optimizer.step()


def assert_resumes(path, parameters):
    model, optimizer = dressed(parameters)
    optimizer.param_groups[0]["params"].reverse()
    extra = autopar.load(path, model, optimizer)
    assert torch.equal(extra.pop("tensor"), torch.arange(3)) and extra == EXTRA
    assert type(extra["milestones"]) is collections.Counter and optimizer.param_groups[0]["betas"] == (0.8, 0.9)
    assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(5)))
    train(model, optimizer, range(2, 4))
    reference, its_optimizer = dressed(whole_parameters())
    train(reference, its_optimizer, range(4))
    assert_same(model.state_dict().values(), reference.state_dict().values())
    assert optimizer.loss_scale == its_optimizer.loss_scale == 8


def save_on_four_ranks(path):
    model, optimizer = dressed(twins(autopar.init_mesh((2, 2)))[0])
    train(model, optimizer, range(2))
    torch.manual_seed(5)
    autopar.save(path, model, optimizer, {**EXTRA, "tensor": torch.arange(3)})
    state = autopar.full_state_dict(model, only_rank_0=True)
    assert list(state) == (list(model.state_dict()) if dist.get_rank() == 0 else [])
    files.BLOCK_BYTES = files._LONG_ROW_BYTES = 16
    assert_resumes(path, twins(autopar.init_mesh(4), layouts=ON_ONE_AXIS)[0])
    return state


def test_a_checkpoint_resumes_on_another_mesh_and_in_one_process(tmp_path):
    path = tmp_path / "with space" / "step 2"
    state = on_ranks(save_on_four_ranks, 4, path)[0]
    assert_resumes(path, whole_parameters())
    stored = [safetensors.torch.load_file(file) for file in path.glob("*.safetensors")]
    written = sum(t.numel() for tensors in stored for key, t in tensors.items() if key.startswith("model/"))
    assert len(stored) == 4 and written == sum(t.numel() for name, t in state.items() if name != "tied")
    with torch.device("meta"):
        model, _ = dressed(nn.ParameterList(torch.empty(shape) for shape, _ in LAYOUTS))
    autopar.load(path, model)
    assert model.tied is model["weights"][1]
    assert_same(model.state_dict().values(), state.values(), rtol=0, atol=0)


def test_the_first_format_still_opens():
    assert_resumes(FIXTURE, whole_parameters())


def counting_layers():
    layers = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))
    for number, parameter in enumerate(layers.parameters()):
        parameter.data = number + torch.arange(parameter.numel()).view_as(parameter).float()
    return layers


def test_the_second_format_still_opens():
    """Two ranks saved ``counting_layers`` in two stages."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))
    autopar.load(FIXTURE.with_name("checkpoint-v2"), model)
    assert_same(model.parameters(), counting_layers().parameters(), rtol=0, atol=0)


def test_the_third_format_still_opens():
    """Four ranks saved ``counting_layers``, with rows split on one axis and replicas on the other."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))
    autopar.load(FIXTURE.with_name("checkpoint-v3"), model)
    assert_same(model.parameters(), counting_layers().parameters(), rtol=0, atol=0)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 2 // 3] ^= 1
    path.write_bytes(data)


def later_version(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 99}))


def on_first_rank(work, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        work(*args)
    dist.barrier()


def check_damage(mesh, folder):
    model, optimizer = dressed(twins(mesh, layouts=ON_ONE_AXIS)[0])
    before, random_state = autopar.full_state_dict(model), torch.get_rng_state()
    damages = (flip_a_bit, Path.unlink, lambda path: os.truncate(path, path.stat().st_size - 1))
    cases = [(name, damage, name) for name in sorted(os.listdir(FIXTURE))[:3] for damage in damages]
    for number, (name, damage, message) in enumerate([*cases, (MANIFEST, later_version, "version 99")]):
        on_first_rank(shutil.copytree, FIXTURE, folder / str(number))
        on_first_rank(damage, folder / str(number) / name)
        with pytest.raises(CheckpointError, match=message):
            autopar.load(folder / str(number), model, optimizer)
    with pytest.raises(CheckpointError, match="AdamW, and the optimizer is SGD"):
        autopar.load(FIXTURE, model, optim.SGD(model.parameters()))
    optimizer.param_groups[1]["params"].pop()
    with pytest.raises(CheckpointError, match=r"'weights\.6' is in the optimizer's group 1"):
        autopar.load(FIXTURE, model, optimizer)
    with pytest.raises(CheckpointError, match=r"rank 1 .*no such folder"):
        autopar.load(FIXTURE if dist.get_rank() == 0 else folder / "nowhere", model)
    assert_same(autopar.full_state_dict(model).values(), before.values(), rtol=0, atol=0)
    assert not optimizer.state and torch.equal(torch.get_rng_state(), random_state)


def check_failed_saves(mesh, path):
    model, _ = dressed(twins(mesh, layouts=ON_ONE_AXIS)[0])
    autopar.save(path, model, extra="old")
    names, limits = sorted(os.listdir(path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    with pytest.raises(CheckpointError, match=r"rank-00001.*too large"):
        autopar.save(path, model, extra="new")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(CheckpointError, match="'extra/bad' is a set"):
        autopar.save(path, model, extra={"bad": {1}} if dist.get_rank() else None)
    with pytest.raises(CheckpointError, match="is not a checkpoint"):
        autopar.save(path.parent, model)
    with pytest.raises(CheckpointError, match="is a file"):
        autopar.save(path / MANIFEST, model)
    assert autopar.load(path, model) == "old" and sorted(os.listdir(path)) == names


def faults_on_two_ranks(folder):
    mesh = autopar.init_mesh()
    check_damage(mesh, folder)
    check_failed_saves(mesh, folder / "saves")


def test_faults_are_errors_on_every_rank_and_change_nothing(tmp_path):
    on_ranks(faults_on_two_ranks, 2, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.update({"more": nn.Linear(1, 1)}), "lacks 'more.weight'"),
        (lambda model: model.pop("norm"), "no place for 'norm.running_mean'"),
        (lambda model: model["weights"].__setitem__(0, torch.zeros(4, 3)), r"'weights.0' has shape \(3, 4\)"),
        (lambda model: setattr(model["norm"], "running_var", model["norm"].running_mean), "one tensor in the model"),
    ],
)
def test_another_model_is_refused_by_key(change, message):
    model, _ = dressed(whole_parameters())
    change(model)
    with pytest.raises(CheckpointError, match=message):
        autopar.load(FIXTURE, model)
    assert torch.equal(model.tied, whole_parameters()[1])


def test_a_partial_load_is_asked_for():
    model, _ = dressed(whole_parameters())
    model["more"] = model.pop("norm")
    autopar.load(FIXTURE, model, strict=False)
    assert not torch.equal(model.tied, whole_parameters()[1]) and model["more"].num_batches_tracked == 0


def save_and_die(path, value, victim, calls):
    """Save a model full of ``value``; rank ``victim`` dies before its file operation number ``calls``."""
    model = nn.ParameterList([autopar.sharded_parameter(torch.full((5, 3), float(value)), None, "S0,R")])
    countdown = iter(range(calls, -1, -1))

    def watch(frame, event, function):
        is_file_operation = getattr(function, "__qualname__", "") in (
            "BufferedWriter.write",
            "fsync",
            "replace",
            "unlink",
        )
        if event == "c_call" and is_file_operation and next(countdown) == 0:
            os._exit(1)

    sys.setprofile(watch if dist.get_rank() == victim else None)
    autopar.save(path, model, extra=value)
    sys.setprofile(None)


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(tmp_path, stride):
    model, outcomes = nn.ParameterList([torch.zeros(5, 3)]), set()
    points = [(1, calls) for calls in range(1, 4, stride)] + [(0, calls) for calls in range(0, 10, stride)]
    for value, (victim, calls) in enumerate(points, 1):
        autopar.save(tmp_path, nn.ParameterList([torch.zeros(5, 3)]), extra=0)
        with pytest.raises(autopar.AutoparError):
            on_new_ranks(save_and_die, 2, tmp_path, value, victim, calls)
        found = autopar.load(tmp_path, model)
        assert found in (0, value) and (model[0] == found).all()
        outcomes.add(found == value)
    autopar.save(tmp_path, model)
    assert outcomes == {False, True} and len(os.listdir(tmp_path)) == 2


def test_numpys_generator_resumes(tmp_path):
    generator, model = numpy.random.RandomState(0), nn.Linear(2, 2)
    autopar.save(tmp_path, model, extra=[generator.get_state(), numpy.arange(4)[::-1]])
    expected = generator.rand()
    state, backwards = autopar.load(tmp_path, model)
    generator.set_state(state)
    assert generator.rand() == expected and backwards.tolist() == [3, 2, 1, 0]
