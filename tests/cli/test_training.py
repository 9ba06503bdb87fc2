import os
import signal
import subprocess
import sys
import time

import pytest

from autopar.frontends.cli import training
from autopar.frontends.measuring import trials
from tests.ranks import on_ranks


@pytest.fixture(autouse=True)
def shared_server():
    """Commands in this process fork their ranks from the server that the other tests use."""
    on_ranks(int, 1)


def demo_with_short_timings(*arguments):
    trials._FEWEST_STEPS = trials._MOST_STEPS = 1
    return training._demo_on_rank(*arguments)


def test_the_demo_learns_under_a_solved_plan_that_shards(cli, monkeypatch):
    monkeypatch.setattr(training, "_demo_on_rank", demo_with_short_timings)
    found = cli("demo", "--steps", 6, "--json").json()
    assert found["losses"] == pytest.approx(found["reference_losses"], rel=1e-5)
    assert found["losses"][-1] < found["losses"][0] - 0.5
    plan = found["plan"]
    assert (plan["strategy"], plan["mesh"], plan["fallbacks"]) == ("auto", [2], []) and plan["comm_bytes"] > 0
    assert sum("S" in param["storage"] for param in plan["params"].values()) >= 6
    assert found["comparison"]["auto"]["measured_step_time"] > 0 and found["comparison"]["ddp"] is None


def test_check_passes_a_model_with_dropout_and_no_loss(cli):
    run = cli("check", "users_models:mlp", "--ranks", 3, "--local", "--steps", 2)
    assert run.status == 0, run.err
    assert run.out.count("OK: ") == 2 and "zero3. Weights: " in run.out and "chatter" not in run.out


def test_a_plan_made_offline_is_checked_on_real_ranks(cli):
    sizes = "--batch", 4, "--seq", 8
    assert cli("plan", "tiny llama", "--cluster", "h100:2", "--strategy", "tp", "--out", "p.json", *sizes).status == 0
    found = cli("check", "tiny llama", "--plan", "p.json", "--steps", 2, "--json", *sizes).json()
    assert found["match"] and found["runs"]["saved plan"]["plans"][0]["comm_bytes"] > 0


def test_check_passes_a_model_that_cannot_be_traced_whole(cli):
    run = cli("check", "users_models:branchy", "--strategy", "zero3", "--steps", 2)
    # The branching layer's own weights are gathered for its call, and stay until backward.
    assert run.status == 0 and "50% ZeRO-2, 50% ZeRO-3" in run.out, run.err


def test_check_fails_on_a_difference_and_names_the_tensor(cli):
    run = cli("check", "users_models:noisy")
    assert run.status == 1 and "At step 1" in run.err and "the output differs" in run.err and "random" in run.err


def test_a_dying_rank_ends_the_check(cli):
    run = cli("check", "users_models:dying")
    assert run.status == 1 and "Rank 1 died" in run.err


@pytest.mark.parametrize(
    ("moment", "number", "status"),
    [
        ("stuck", signal.SIGINT, 130),
        pytest.param("Loading", signal.SIGINT, 130, marks=pytest.mark.slow),
        pytest.param("stuck", signal.SIGTERM, 143, marks=pytest.mark.slow),
        pytest.param("stuck", signal.SIGKILL, -9, marks=pytest.mark.slow),
    ],
)
def test_an_interrupted_check_leaves_no_process(folder, moment, number, status):
    psutil = pytest.importorskip("psutil")
    command = [sys.executable, "-m", "autopar", "check", "users_models:stuck"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    # A test run in a shell's background would hand down that Ctrl-C is ignored.
    setup = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment, **setup) as job:
        assert any(moment in line for line in job.stderr)
        children = psutil.Process(job.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group; `kill` reaches one process.
        (os.killpg if number == signal.SIGINT else os.kill)(job.pid, number)
        assert "Traceback" not in job.stderr.read()
    assert job.returncode == status and children
    deadline = time.monotonic() + 10
    while any(is_alive(child, psutil) for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(process, psutil):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
