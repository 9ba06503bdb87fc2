"""``save(wait=False)`` and ``stop_requested``."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar import CheckpointError
from autopar.state.checkpoint import background, files, folder, snapshot
from tests.ranks import on_new_ranks, on_ranks, restart_with_a_mortal_rank


def held_back(go):
    """No file is written until ``go`` is set."""
    write = folder.write_file
    return mock.patch.object(folder, "write_file", lambda *args: go.wait(60) and write(*args))


def trained(offload):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
    model = autopar.compile(plain, strategy="zero3", offload=offload, cluster="cpu:2")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    def step():
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def check_snapshot(path, model, optimizer, step):
    def two_steps():
        return step(), step(), autopar.full_state_dict(model)

    go, extra = threading.Event(), {"seen": [1], "sums": torch.ones(2, 3).t()}
    os.chdir(path)
    with held_back(go):
        future = autopar.save("run", model, optimizer, extra, wait=False)
        os.chdir("/")
        extra["seen"].append(2)
        extra["sums"] += 1
        expected = two_steps()
        assert isinstance(future, Future) and not future.done() and not future.cancel()
        threading.Timer(0.1, go.set).start()
        found = autopar.load(path / "run", model, optimizer)
    assert future.result(0) is None and found["seen"] == [1] and torch.equal(found["sums"], torch.ones(3, 2))
    torch.testing.assert_close(two_steps(), expected, rtol=0, atol=0)
    futures = [autopar.save(path / "run", model, extra=number, wait=False) for number in range(3)]
    assert futures[1].done() and autopar.load(path / "run", model) == 2 and len(os.listdir(path / "run")) == 3


def check_errors(path, model):
    full = mock.patch.object(os, "fsync", side_effect=OSError(28, "No space left") if dist.get_rank() else None)
    for askers in ((0, 1), (0,), ()):
        with full:
            future = autopar.save(path, model, extra="lost", wait=False)
            background.wait()
        if dist.get_rank() in askers:
            with pytest.raises(CheckpointError, match="No space left"):
                future.result()
        assert autopar.load(path, model) == 2
        if not askers:
            with pytest.raises(CheckpointError, match="No space left"):
                autopar.save(path, model)
        autopar.save(path, model, extra=2)
    with pytest.raises(CheckpointError, match="differs from the first in wait="):
        autopar.save(path, model, wait=dist.get_rank() == 0)
    with pytest.raises(CheckpointError, match="not the first rank's folder"):
        autopar.save(path.with_name(f"own-{dist.get_rank()}"), model, wait=False).result()
    with mock.patch.object(snapshot, "available_memory", lambda: dist.get_rank() << 30):
        assert autopar.save(path, model, extra="no room", wait=False).done()
    assert autopar.load(path, model) == "no room"


def save_in_the_background(path, offload):
    model, optimizer, step = trained(offload)
    step()
    assert all(map(autopar.is_sharded, model.parameters()))
    check_snapshot(path, model, optimizer, step)
    check_errors(path / "run", model)


@pytest.mark.parametrize("offload", [False, True])
def test_training_goes_on_beside_a_save_of_its_snapshot(offload, tmp_path):
    on_ranks(save_in_the_background, 2, tmp_path, offload)


def save_within(path):
    """A rank's weights take 2 KiB, and offloaded with their gradients and Adam's state 8 KiB."""
    outcomes = []
    for offload, budget in ((False, 2000), (False, 3000), (True, 9000), (True, 11000)):
        options = {"strategy": "zero3", "cluster": "cpu:2", "offload": offload, "host_memory": budget + 5056}
        model = autopar.compile(nn.Linear(32, 32, bias=False), **options)
        model(torch.ones(2, 32)).sum().backward()
        with mock.patch.object(snapshot, "_region", wraps=snapshot._region) as made:
            future = autopar.save(path, model, extra=budget, wait=False)
        outcomes.append(made.called)
        assert (made.called or future.done()) and autopar.load(path, model) == budget
    return outcomes


def test_a_snapshot_is_taken_only_within_the_hosts_budget(tmp_path):
    assert torch.get_rng_state().nbytes == 5056
    assert on_ranks(save_within, 2, tmp_path) == [[False, True, False, True]] * 2


@mock.patch.object(snapshot, "_BLOCK_BYTES", 40)
@mock.patch.object(snapshot, "_spare", [])
def test_snapshots_share_their_memory_and_are_the_files_that_a_save_would_write():
    regions = []
    for rows in (9, 9, 4, 30):
        x = torch.randn(rows, 7, dtype=torch.complex128)
        parts = {"a": x.conj(), "b": x.real.T.bfloat16(), "c": x.imag > 0, "d": x[:0], "e": x[0, 0].real, "f": x.T}
        expected, blocks = b"".join(files.contents_of(parts)), snapshot.take_snapshot(parts, recurs=True)
        x.zero_()
        assert not snapshot._spare and b"".join(map(bytes, blocks)) == expected
        regions += snapshot._spare
    assert regions[0] is regions[1] is regions[2] is not regions[3]
    with mock.patch.object(snapshot, "available_memory", lambda: 0):
        assert not snapshot.has_room(parts, 1e9, None) and not snapshot._spare


def leave_the_job_while_writing(path):
    model, go = nn.ParameterList([autopar.sharded_parameter(torch.ones(5, 3), None, "S0,R")]), threading.Event()
    with held_back(go):
        future = autopar.save(path, model, extra="late", wait=False)
        dist.destroy_process_group()
        go.set()
        future.result()


def test_a_save_outlasts_the_process_group(tmp_path):
    on_new_ranks(leave_the_job_while_writing, 2, tmp_path)
    assert autopar.load(tmp_path, nn.ParameterList([torch.zeros(5, 3)])) == "late"


def die_while_writing(path):
    rank = dist.get_rank()
    if (status := restart_with_a_mortal_rank(path)) is not None:
        return status
    model = nn.ParameterList([autopar.sharded_parameter(torch.ones(5, 3), None, "S0,R")])
    autopar.save(path / "run", model, extra="old")
    if rank == 1:
        folder.write_file = lambda *_: os._exit(0)
    with pytest.raises(CheckpointError, match="Lost the connection to rank 1"):
        autopar.save(path / "run", model, extra="new", wait=False).result()
    return autopar.load(path / "run", nn.ParameterList([torch.zeros(5, 3)]))


def test_a_dead_rank_fails_the_future_and_leaves_the_earlier_checkpoint(tmp_path):
    assert on_new_ranks(die_while_writing, 2, tmp_path, timeout=60) == ["old", 0]


AT_EXIT = """
import sys, time, torch, autopar
from autopar.state.checkpoint import folder
write = folder.write_file
folder.write_file = lambda *args: time.sleep(0.5) or write(*args)
autopar.save(sys.argv[1], torch.nn.Linear(2, 2), extra="late", wait=False)
"""


@pytest.mark.slow
def test_the_process_waits_for_its_save_and_fails_with_it(tmp_path):
    settings = {"env": {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}, "capture_output": True, "text": True}
    subprocess.run([sys.executable, "-c", AT_EXIT, tmp_path / "run"], check=True, **settings)
    assert autopar.load(tmp_path / "run", nn.Linear(2, 2)) == "late"
    run = subprocess.run([sys.executable, "-c", AT_EXIT, tmp_path], **settings)
    assert run.returncode == 1 and "CheckpointError" in run.stderr and "is not a checkpoint" in run.stderr


def signal_one_rank(number):
    own, answers = [], []
    signal.signal(signal.SIGUSR1, lambda *_: own.append("called"))
    for step in range(5):
        if (step, dist.get_rank()) == (2, 1):
            signal.raise_signal(number)
        answers.append(autopar.stop_requested())
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
    worker.start()
    os.kill(worker.pid, signal.SIGUSR1)
    while worker.is_alive():
        worker.terminate()
        worker.join(0.1)
    assert worker.exitcode == -signal.SIGTERM and bool(own) == (number == signal.SIGUSR1 and dist.get_rank() == 1)
    return answers


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_stops_all_at_one_step(number):
    assert on_new_ranks(signal_one_rank, 3, number) == [[False, False, True, True, True]] * 3


def signal_a_loader():
    autopar.stop_requested()
    batches = iter(torch.utils.data.DataLoader(range(20), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    [worker] = multiprocessing.active_children()
    subprocess.run(["sh", "-c", f"kill {worker.pid} {os.getpid()}; kill -USR1 {worker.pid}"], check=True)
    assert [next(batches).item() for _ in range(9)] == list(range(1, 10)) and autopar.stop_requested()
    worker.terminate()
    worker.join(20)
    return worker.exitcode


def test_a_loaders_worker_outlives_the_schedulers_signal_and_obeys_its_rank():
    assert on_new_ranks(signal_a_loader, 1) == [0]
