"""A second start does not search, and never gets a plan that a search would not give."""

import dataclasses
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.frontends.measuring import cache
from autopar.job.hardware import calibrate
from autopar.planner.search import Search
from tests.ranks import on_ranks
from tests.runtime.tools import assert_sharded, data, mlp, on_both, ranks, twins


@contextmanager
def searches():
    with mock.patch.object(Search, "run", autospec=True, side_effect=Search.run) as run:
        yield run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE", str(tmp_path))
    return tmp_path / "plans"


def solved(model=None, where="h100:2x2", rows=4, **options):
    """The plan, and whether it was searched for."""
    with searches() as run:
        plan = autopar.solve(model or mlp(), where, (data(rows, 8),), **{"strategy": "zero3", **options})
    return plan, run.called


def test_all_that_a_search_reads_is_in_the_key(folder):
    first, searched = solved()
    assert searched and solved() == (first, False)
    frozen, renamed = mlp(), nn.Sequential()
    frozen[0].requires_grad_(False)
    for name, layer in zip("abc", mlp(), strict=True):
        renamed.add_module(name, layer)
    changes = [
        *({"model": model} for model in (frozen, renamed, mlp(out=6))),
        *({"where": where} for where in ("a100:2x2", "h100:4x1", autopar.Cluster.preset("h100", (2, 2), memory=2**34))),
        *({"rows": 8}, {"strategy": "ddp"}, {"memory": "1GiB"}, {"accumulation": 2}, {"cache": False}),
    ]
    assert [change for change in changes if not solved(**change)[1]] == []
    assert len(list(folder.iterdir())) == len(changes)
    with mock.patch.object(cache, "source_digest", lambda: "edited"):
        assert solved()[1]
    with mock.patch.dict(cache.EQUATIONS, {"mine.matmul": "m k, k n -> m n"}):
        assert solved()[1]


def test_another_process_finds_the_entry(folder):
    script = "from tests.measure.test_cache import solved; print(solved()[1])"
    with mock.patch.dict(cache.EQUATIONS, clear=True):  # Rules that other tests registered are part of the key.
        assert solved()[1]
    environment = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["False"]


def test_a_damaged_entry_is_replaced_and_a_useless_folder_ignored(folder, monkeypatch):
    solved(rows=8)
    [other] = folder.iterdir()
    solved()
    [path] = set(folder.iterdir()) - {other}
    good = path.read_text()
    edits = [json.dumps(json.loads(good) | change) for change in ({"plans": []}, {"plans": {"": 0}}, {"memory": "1"})]
    for text in ("", "[]", good[:-9], good.replace('"zero": 3', '"zero": 2'), other.read_text(), *edits):
        path.write_text(text)
        assert solved()[1] and not solved()[1]
    monkeypatch.setenv("AUTOPAR_CACHE", str(path))
    assert solved()[1] and solved()[1]


def test_the_oldest_entries_make_room(folder):
    solved(rows=8)
    [old] = folder.iterdir()
    os.utime(old, (0, 0))
    with mock.patch.object(cache, "_MAX_BYTES", 1.5 * old.stat().st_size):
        solved()
    assert not old.exists() and not solved()[1]


def entry(plan, free_bytes):
    joint = mock.Mock(graph=torch.fx.Graph())
    found = cache.PlanCache(joint, plan.cluster, autopar.plan.options.Options(), free_bytes)
    found._path = cache.cache_folder() / "plans" / "entry.json"
    return found


def test_free_memory_counts_only_where_it_could_change_the_plan(folder):
    plan = dataclasses.replace(solved()[0], peak_memory=900, budget=1000)
    entry(plan, 1000).store({"": plan})
    found = {free: entry(plan, free).load() for free in (899, 950, 1040, 1100)}
    assert {free: plans and plans[""].budget for free, plans in found.items()} == {
        899: None,
        950: 950,
        1040: 1040,
        1100: None,
    }
    entry(plan, 2000).store({"": dataclasses.replace(plan, budget=2000)})
    assert entry(plan, 9000).load()[""].budget == 9000


def test_writers_at_the_same_time_leave_a_whole_entry(folder):
    plan = solved()[0]

    def write_and_read(number):
        entry(plan, 0).store({"": dataclasses.replace(plan, solve_seconds=number)})
        return entry(plan, 0).load()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(16)))


@ranks(2)
def test_jobs_that_measure_at_the_same_time_end_with_the_same_figures(tmp_path):
    os.environ["AUTOPAR_CACHE"], mesh = str(tmp_path), autopar.init_mesh()
    first, second = (dataclasses.replace(autopar.Cluster.preset("cpu", 2), name=name) for name in "ab")

    def overtaken(comm):
        first.save(calibrate._path(calibrate.hardware_key(comm)))
        return second

    with mock.patch.dict(calibrate._measured, clear=True), mock.patch.object(calibrate, "_calibrate", overtaken):
        assert [autopar.Cluster.measure(mesh, refresh=again).name for again in (False, True)] == ["a", "b"]


def start_on(host, folder):
    """How often it measured the mesh, and how often it searched."""
    os.environ.update(AUTOPAR_CACHE=str(folder), NCCL_COMM_ID=f"{host}:1", NCCL_DEBUG_FILE=f"{host}.log")
    with (
        mock.patch("socket.gethostname", return_value=host),
        mock.patch.dict(calibrate._measured, clear=True),
        mock.patch.object(calibrate, "_calibrate", side_effect=calibrate._calibrate) as measure,
        searches() as run,
    ):
        plain, model = twins(mlp(), cluster=None)
        for rows in (4, 6):
            on_both(plain, model, lambda module: module(data(rows, 8)).square().sum().backward())  # noqa: B023
    assert_sharded(model)
    return measure.call_count, run.call_count


def test_a_second_start_on_other_hosts_trains_without_a_search(tmp_path):
    assert on_ranks(start_on, 2, "first", tmp_path) == [(1, 2), (1, 0)]
    assert on_ranks(start_on, 2, "second", tmp_path) == [(0, 0), (0, 0)]
