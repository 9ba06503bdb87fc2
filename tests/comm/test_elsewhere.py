import itertools
import logging
import logging.handlers
import os
import re
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.codegen.replay.tape import Tape
from autopar.job.comm.communicator import Comm
from autopar.job.comm.transports import groups, watch
from tests.gpu import pretend
from tests.ranks import on_new_ranks, on_ranks


def impatient(transport="shared"):
    os.environ["AUTOPAR_TRANSPORT"] = transport
    watch.TICK_S, watch.STILL_S, watch.PATIENCE_S = 0.1, 0.2, 0.6
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("autopar").addHandler(handler)
    return handler.buffer


def save_alone(transport, folder):
    impatient(transport)
    model = autopar.compile(torch.nn.Linear(4, 4), cluster="cpu:3")
    if dist.get_rank() == 0:
        words = r"rank 0 in `autopar.save\(folder, model\)` \(test_elsewhere.py:\d+\), but ranks 1, 2 in `dist.barrier"
        with pytest.raises(autopar.RankMismatchError, match=words):
            autopar.save(folder, model)
    dist.barrier()


@pytest.mark.parametrize("transport", ["shared", "gloo"])
def test_a_rank_in_a_barrier_is_an_error_that_names_both_calls(transport, tmp_path):
    on_ranks(save_alone, 3, transport, tmp_path, timeout=60)


def test_the_error_comes_within_thirty_seconds():
    assert watch.PATIENCE_S + (2 * watch._TICKS_PER_LOOK + 1) * watch.TICK_S < 25


def stall(replays=False):
    records, gather, calls = impatient("torch"), groups._all_gather, None

    def late(*args, **kwargs):
        if calls and (next(calls), dist.get_rank()) == (2, 1):
            time.sleep(3)
        return gather(*args, **kwargs)

    groups._all_gather = late
    if replays and not torch.cuda.is_available():
        pretend.install()
    layers = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh()) for _ in range(3)))
    cluster = f"cpu:{dist.get_world_size()}"
    model = autopar.compile(layers, strategy="zero3", bucket_mb=1e-6, cluster=cluster, cuda_graphs=replays)
    for _ in range(4):
        model(torch.ones(6, 6)).sum().backward()
    records.clear()
    calls = itertools.count()
    with mock.patch.object(Tape, "play", autospec=True, side_effect=Tape.play) as play:
        model(torch.ones(6, 6)).sum().item()
    assert play.called == replays
    return [record.getMessage() for record in records if "stalled" in record.getMessage()]


@pytest.mark.parametrize("replays", [False, True])
def test_a_stalled_collective_is_logged_once_with_its_module_and_the_missing_rank(replays):
    [line] = itertools.chain(*on_new_ranks(stall, 3, replays, timeout=60))
    assert re.search(r"gather.* in module '[12]\.0', on ranks 0, 2: rank 1 did not come .*time\.sleep", line), line


def lose_the_store():
    records, answers, watch.SILENCE_S = impatient(), threading.Event(), 0.5
    watchdog = Comm.of(autopar.init_mesh()).lanes.host.watch
    watchdog._store = mock.Mock(**{"check.side_effect": lambda _: not answers.wait(30)})
    time.sleep(2.5)
    answers.set()
    return [record.getMessage() for record in records]


def test_a_store_that_does_not_answer_is_logged():
    for [line] in on_ranks(lose_the_store, 2):
        assert "stands in `time.sleep(2.5)`" in line and "store is silent" in line


def dawdle():
    records = impatient()
    comm, pair = Comm.of(autopar.init_mesh()), dist.new_group([1, 2])
    if comm.index == 2:
        time.sleep(3)
    if comm.index:
        dist.barrier(pair)
    assert comm.exchange([comm.index]) == [[0], [1], [2]]
    warnings = [record.getMessage() for record in records]
    if comm.index == 0:
        time.sleep(2)
    comm.broadcast_object("a plan")
    assert len(records) == len(warnings)
    return warnings


def test_slow_ranks_are_warned_of_once_and_waited_for():
    (warning,), *others = on_ranks(dawdle, 3, timeout=60)
    assert "Still waiting in `assert comm.exchange" in warning and "for ranks 1, 2" in warning and others == [[], []]
