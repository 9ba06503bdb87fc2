"""What a rank opens, sends and holds for its bookkeeping, at 8 ranks and at 1,024."""

import copy
import math
import os
import queue
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import autopar
from autopar.ir.layout.spec import ShardingSpec
from autopar.job import rendezvous
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.comm.transports import host
from autopar.job.comm.transports.control import ControlPlane
from autopar.runtime.measure.meter import Meter
from autopar.state.checkpoint import shards
from autopar.state.checkpoint.weights import ModelTensors
from autopar.state.parameters import masters
from bench.agreement import Echo, first_of, training
from tests.comm import checks, test_elsewhere, test_messages
from tests.ranks import on_new_ranks, on_ranks


class Wire(NamedTuple):
    """A link between two threads, which lists the peer and the size of each note sent."""

    boxes: dict
    own: int
    peer: int
    sent: list

    def post_note(self, note):
        self.sent.append((self.peer, len(note)))
        self.boxes.setdefault((self.own, self.peer), queue.SimpleQueue()).put(note)

    def expect_note(self):
        pass

    def collect_note(self, timeout_s):
        return self.boxes.setdefault((self.peer, self.own), queue.SimpleQueue()).get(timeout=timeout_s)

    def flush(self, timeout_s):
        pass


class Wires(dict):
    def __init__(self, boxes, own):
        self.boxes, self.own, self.sent = boxes, own, []

    def __missing__(self, peer):
        return self.setdefault(peer, Wire(self.boxes, self.own, peer, self.sent))


def simulated(ranks, per_host, work):
    """Each rank's result of ``work(comm)``, and its links."""
    boxes, leaders = {}, [rank - rank % per_host for rank in range(ranks)]

    def run(rank):
        notes = ControlPlane((links := Wires(boxes, rank)).__getitem__, rank, leaders)
        comm = Comm.__new__(Comm)
        host = SimpleNamespace(**{name: waiting(getattr(notes, name)) for name in ("extremes", "gather", "broadcast")})
        comm.size, comm.index, comm.lanes = ranks, rank, SimpleNamespace(host=host)
        return work(comm), links

    with ThreadPoolExecutor(ranks) as pool:
        return zip(*pool.map(run, range(ranks)), strict=True)


def waiting(method):
    return lambda value: method(value, 120)


class Load(NamedTuple):
    held_bytes: int
    is_ready: bool


@pytest.mark.parametrize(("ranks", "per_host"), [(8, 1), (8, 8), (13, 3), (1024, 8)])
def test_a_meeting_takes_few_notes_of_one_size(ranks, per_host):
    def meet(comm):
        return agreement.extremes(comm, {"step": "a call"}, Load(comm.index - 3, comm.index != 5))

    results, links = simulated(ranks, per_host, meet)
    assert all(result == [Load(-3, False), Load(ranks - 4, True)] for result in results)
    rounds = math.ceil(math.log2(ranks / per_host))
    assert max(len(own.sent) for own in links) == per_host - 1 + rounds
    assert max(map(len, links)) <= per_host - 1 + 2 * rounds
    assert {size_bytes for own in links for _, size_bytes in own.sent} == {145}


@pytest.mark.parametrize("ranks", [8, 1024])
def test_plans_lengths_and_mismatches_travel_in_few_notes(ranks):
    def work(comm):
        assert comm.broadcast_object("plan" * 1000 * (comm.index == 0)) == "plan" * 1000
        assert comm.gather_objects("n" * 100 * (comm.index % 3)) == lengths
        with pytest.raises(autopar.RankMismatchError, match=f"train on rank 0, but eval on rank {ranks - 2}"):
            agreement.require_equal(comm, {"mode": "eval" if comm.index == ranks - 2 else "train"})

    lengths = ["n" * 100 * (rank % 3) for rank in range(ranks)]
    with mock.patch.object(agreement, "arbiter_of", lambda _: SimpleNamespace(next_turn=lambda *_: None)):
        _, links = simulated(ranks, 8, work)
    assert max(len(own.sent) for own in links) == 4 * (7 + math.log2(ranks / 8))
    assert max(size_bytes for own in links for _, size_bytes in own.sent) < 4100


class Use(NamedTuple):
    """What one rank's bookkeeping took. A peer is a socket."""

    peers: int
    messages: int
    largest_bytes: int
    files: int


def uses_of_a_run(ranks, folder):
    groups, opened, uses = [], set(), {}
    sys.addaudithook(lambda event, args: event == "open" and str(folder) in str(args[0]) and opened.add(str(args[0])))

    def note(phase):
        sizes = [size_bytes for group in groups for _, size_bytes in group.sent]
        uses[phase] = Use(sum(len(group.peers) for group in groups), len(sizes), max(sizes), len(opened))
        for seen in (opened, *(group.sent for group in groups)):
            seen.clear()

    with first_of(ranks, lambda: groups.append(Echo()) or groups[-1]):
        model, optimizer, step = training()
        step()
        note("start")
        for _ in range(64):
            step()
            autopar.stop_requested()
            model.stats()
        note("steps")
        autopar.save(folder, model, optimizer, wait=False).result()
        note("save")
        autopar.load(folder, model, optimizer)
        note("load")
    return uses


def test_each_phase_of_a_run_grows_with_the_logarithm_of_the_ranks(tmp_path):
    [few], [many] = (on_new_ranks(uses_of_a_run, 1, ranks, tmp_path / str(ranks)) for ranks in (8, 1024))
    for phase, use in many.items():
        assert use.peers == (38 if phase in ("save", "load") else 19), "the background has links of its own"
        assert use.messages <= few[phase].messages * 10 / 3 + 40, f"{phase}; a few meetings go by the clock"
        assert use.largest_bytes <= few[phase].largest_bytes * 10 / 3, phase
        assert use.files == few[phase].files <= 4, phase


def sockets():
    return len(psutil.Process().net_connections("tcp"))


def count_sockets(transport):
    """A job of more ranks than may all be joined, each on a host of its own."""
    os.environ["AUTOPAR_TRANSPORT"], rendezvous.MAX_JOINED_RANKS, ranks = transport, 2, dist.get_world_size()
    with mock.patch("autopar.job.comm.transports.host.host_identity", lambda: dist.get_rank()):
        before, comm = sockets(), Comm.of(autopar.init_mesh())
    assert agreement.gather(comm, "counting", str(comm.index) * 300) == [str(rank) * 300 for rank in range(ranks)]
    with_notes = sockets()
    if transport == "shared":
        pieces = comm.move(torch.ones(800), "reduce_scatter", 0, None, (0, 1, 800, 1))
        assert comm.move(pieces, "all_gather", 0, (0, 1, 800, 1), None).tolist() == [8] * 800
    else:
        dist.all_reduce(torch.ones(3), group=rendezvous.member_group(range(ranks), "gloo"))
    counts = with_notes - before, sockets() - with_notes
    comm.extremes([])
    return counts


@pytest.mark.parametrize("transport", ["shared", "torch"])
def test_a_large_job_connects_only_neighbours(transport):
    """Beside its listeners a rank has 5 of the other 7 for notes, and 2 for a ring."""
    assert set(on_new_ranks(count_sockets, 8, transport)) == {(6, 3)}


def on_rings():
    test_elsewhere.impatient()
    rendezvous.MAX_JOINED_RANKS, host._MAX_SHARERS = 1, 2
    test_messages.on_a_grid("shared")
    comm = Comm.of(autopar.init_mesh())
    assert comm.lanes.host.joins([2, 3]) and not comm.lanes.host.joins([1, 2])
    checks.check_transfers(comm)
    checks.check_small_collectives(comm)
    if comm.index == 1:
        return comm.abandon(MemoryError("no room"))
    with pytest.raises(RuntimeError):
        comm.move(torch.ones(800), "all_reduce", 0, None, None)


def test_cpus_that_are_not_all_joined_get_the_same_results_and_notice_a_failure():
    on_new_ranks(on_rings, 4, timeout=100)


def on_uneven_hosts():
    os.environ["AUTOPAR_TRANSPORT"], hosts = "shared", (0, 1, 0, 2, 1)
    with mock.patch("autopar.job.comm.transports.host.host_identity", lambda: hosts[dist.get_rank()]):
        comm = Comm.of(autopar.init_mesh())
        both = comm, comm.for_background
    for each in both:
        assert each.lanes.host.hosts == hosts and each.extremes([comm.index, -comm.index]) == ([0, -4], [4, 0])
        checks.check_small_collectives(each)
        with pytest.raises(autopar.RankMismatchError, match="another collective"):
            each.exchange([0]) if comm.index == 4 else each.extremes([0])


def test_leaders_speak_for_hosts_of_any_sizes():
    on_new_ranks(on_uneven_hosts, 5, timeout=100)


def files_of_a_load(shape, layout, path):
    """The last rank of a fake job describes a save, and loads it from files that only count their readers."""
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=math.prod(shape) - 1, world_size=math.prod(shape))
    mesh = autopar.init_mesh(shape)
    model = nn.ParameterList(autopar.sharded_parameter(torch.zeros(1024, 2), mesh, layout) for _ in range(40))
    outgoing, opened = shards.CheckpointWriter(ModelTensors(model)), set()
    keys = [outgoing.add(str(number), parameter) for number, parameter in enumerate(model)]
    files = [{"name": str(rank), "bytes": 0, "sha256": ""} for rank in range(mesh.size())]
    incoming = shards.CheckpointReader(Path(path), {"mesh": shape, "tensors": outgoing.table, "files": files})
    with mock.patch.object(shards, "read_header", lambda file: opened.add(file) or defaultdict(mock.Mock)):
        for key, parameter in zip(keys, model, strict=True):
            shards.fill(parameter, incoming.source(key))
    Path(path, files[-1]["name"]).touch()
    with mock.patch.object(shards, "sha256_of", lambda _: ""):
        incoming.verify(mesh.size() - 1, mesh.size())  # No other rank's file is there.
    return len(opened)


def count_files(path):
    cases = [((8,), "R,R"), ((1024,), "R,R"), ((8,), "S0,R"), ((1024,), "S0,R"), ((128, 8), "S1,R")]
    return [files_of_a_load(shape, layout, path) for shape, layout in cases]


def test_a_rank_loads_from_few_files(tmp_path):
    assert on_new_ranks(count_files, 1, tmp_path) == [[8, 8, 1, 1, 8]]


def resume_by_columns(path):
    def build():
        torch.manual_seed(0)
        model = autopar.compile(nn.Sequential(nn.Linear(9, 6), nn.Linear(6, 6)), cluster="cpu:3", strategy="zero3")
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        model(torch.ones(3, 9)).square().sum().backward()
        optimizer.step()
        return autopar.full_state_dict(model)

    model, optimizer = build()
    for parameter in model.parameters():
        masters.store_as(
            parameter, Comm.of(model.mesh), ShardingSpec.split(parameter.ndim, parameter.ndim - 1, [0]), False
        )
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    autopar.save(path, model, optimizer)
    resumed = build()
    with (
        mock.patch.object(shards, "_MAX_WRITERS", 2),
        mock.patch.object(shards, "read_header", wraps=shards.read_header) as opened,
    ):
        autopar.load(path, *resumed)
    torch.testing.assert_close(step(*resumed), step(model, optimizer), rtol=0, atol=0)
    return opened.call_count


def test_a_model_without_a_plan_reads_only_its_own_file_however_that_is_cut(tmp_path):
    """And the first rank's, which has the counters."""
    assert on_ranks(resume_by_columns, 3, tmp_path) == [1, 2, 2]


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 6, padding_idx=0)

    def forward(self, tokens):
        return self.table(tokens).sum(1).square().mean()


@mock.patch.object(Meter, "tell_ranks", lambda *_: None)  # Statistics are gathered now and then, by the clock.
def steady_steps():
    """Each rank has other lengths at every step. Returns the kinds of notes in the last."""
    torch.manual_seed(0)
    plain, rank, kinds = Bag(), dist.get_rank(), []
    options = {"batch": "local", "pad": {"tokens": 0}, "strategy": "zero3", "cluster": "cpu:3"}
    model, spread = autopar.compile(copy.deepcopy(plain), **options), ControlPlane._spread
    for step in range(5):
        batches = [torch.randint(1, 9, (2, 3 + (step + other) % 4)) for other in range(3)]
        with mock.patch.object(
            ControlPlane, "_spread", lambda self, *args: kinds.append(args[0]) or spread(self, *args)
        ):
            kinds.clear()
            (loss := model(batches[rank])).backward()
        torch.testing.assert_close(loss, sum(map(plain, batches)) / 3)
    return kinds


def test_a_steady_step_with_unequal_lengths_only_reduces_integers():
    assert on_ranks(steady_steps, 3) == [[b"e"] * 4] * 3


def gather_one_picture(transport):
    os.environ["AUTOPAR_TRANSPORT"] = transport
    comm, rows = Comm.of(autopar.init_mesh()), torch.tensor([[-0.0, math.nan], [1.5, -2.0], [3.0, 4.0]])
    for counts in ([0, 3, 0], [1, 1, 1], [2, 0, 1], [0, 0, 0]):
        whole = rows[: sum(counts)]
        found = comm.gather_rows(whole.split(counts)[comm.index], counts)
        assert torch.equal(found.view(torch.int32), whole.view(torch.int32))


@pytest.mark.parametrize("transport", ["shared", "torch"])
def test_ragged_rows_are_gathered_bit_for_bit(transport):
    on_ranks(gather_one_picture, 3, transport)
