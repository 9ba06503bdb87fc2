import os
import time
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import autopar
from autopar.base.errors import AutoparError, RankMismatchError
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.mesh import reshaped
from tests.ranks import on_ranks


def message(sender, number, device):
    base = torch.arange(7 * (1 + number * 3001 % 9000), device=device).view(-1, 7) + 100 * sender + number
    return [base.float().T, base[0, 0].to(torch.bfloat16), base[:0], base[0] > 3]


def check_messages(comm, axis, count=12):
    own, size = comm.coordinate[axis], comm.shape[axis]
    peers = sorted({(own + 1) % size, (own - 1) % size})
    comm.connect(axis, [(sender, (sender + step) % size) for sender in range(size) for step in (1, -1)])
    started = []
    for n in range(count):
        sends = [(peer, message(comm.index, n, comm.device)) for peer in peers]
        expected = {peer: message(comm.lanes.line(axis)[peer], n, comm.device) for peer in peers}
        receives = [(peer, [(x.shape, x.dtype) for x in xs]) for peer, xs in expected.items()]
        started += zip(
            comm.send_and_receive(axis, sends, receives), [*[[]] * len(peers), *expected.values()], strict=True
        )
    comm.exchange([0])
    for wait, xs in reversed(started):
        torch.testing.assert_close(wait(), xs, rtol=0, atol=0)


def check_rows(comm, axes):
    index, count = comm.place(axes)
    line = comm.lanes.line(axes)

    def rows(sender, receiver):
        return torch.full(((sender + 2 * receiver) % 3, 2), 10.0 * line[sender] + line[receiver], device=comm.device)

    sent, expected = [rows(index, other) for other in range(count)], [rows(other, index) for other in range(count)]
    arguments = (torch.cat(sent), [len(x) for x in sent], [len(x) for x in expected], axes)
    assert torch.equal(comm.exchange_rows(*arguments), torch.cat(expected))


def check_stages(comm):
    stage, column = comm.coordinate
    value = torch.arange(6.0, device=comm.device).view(2, 3) + column
    held = comm.move(value, "drop", 0, None, ((1,), (2, 3)))
    assert held.shape == ((2, 3) if stage == 1 else (0, 0))
    assert torch.equal(comm.move(held, "broadcast", 0, ((1,), (2, 3)), None), value)
    assert torch.equal(comm.broadcast_along(value, 1, 1), value - column + 1)


def on_a_grid(transport):
    os.environ["AUTOPAR_TRANSPORT"] = transport
    flat = autopar.init_mesh()
    grid = reshaped(flat, (2, 2))
    assert grid is autopar.init_mesh((2, 2)) and reshaped(grid, (4,)) is flat
    comm = Comm.of(grid)
    assert comm.place((1, 0)) == ([0, 2, 1, 3][comm.index], 4)
    for axes in (0, (1,), (0, 1), (1, 0), None):
        check_rows(comm, axes)
    check_stages(comm)
    for _ in range(2):
        check_messages(Comm.of(flat), 0)
        check_messages(comm, 0)
    if flat.device_type == "cpu":
        pair = DeviceMesh("cpu", [1, 3])
        if dist.get_rank() in (1, 3):
            check_rows(Comm.of(reshaped(pair, (1, 2))), (0, 1))


@pytest.mark.parametrize("transport", ["shared", "gloo", "torch"])
def test_messages_rows_and_broadcasts_along_axes(transport):
    on_ranks(on_a_grid, 4, transport, timeout=60)


def fail_midway(transport):
    os.environ["AUTOPAR_TRANSPORT"] = transport
    comm = Comm.of(autopar.init_mesh())
    if comm.index == 2:
        time.sleep(0.1)
        comm.abandon(MemoryError("no room"))
    else:
        with pytest.raises(AutoparError, match="Rank 2 failed in the middle of a step: MemoryError: no room"):
            comm.send_and_receive(0, [], [(comm.index + 1, [((3,), torch.float32)])])[0]()
    with pytest.raises(AutoparError, match=r"out of step.*Rank 2 failed"):
        comm.exchange([0])


@pytest.mark.parametrize("transport", ["shared", "gloo"])
def test_a_failure_is_named_on_ranks_that_wait_for_it_through_others(transport):
    on_ranks(fail_midway, 3, transport, timeout=60)


class Vote(NamedTuple):
    rows: int
    is_ready: bool


def agree():
    comm = Comm.of(autopar.init_mesh())
    votes = agreement.extremes(comm, {"step": "voting"}, Vote(comm.index - 1, comm.index == 1))
    assert votes == [Vote(-1, False), Vote(0, True)] and votes[1].is_ready is True
    assert agreement.gather(comm, "naming", f"rank {comm.index}") == ["rank 0", "rank 1"]
    assert agreement.on_any_rank(comm, "asking", comm.index == 1)
    assert not agreement.on_all_ranks(comm, "asking", comm.index == 1)
    with pytest.raises(RankMismatchError, match="naming on rank 0, but saving on rank 1"):
        agreement.on_first_rank(comm, "saving", list, AutoparError) if comm.index else agreement.gather(
            comm, "naming", 1
        )


def test_ranks_share_typed_messages_or_learn_that_they_differ():
    on_ranks(agree, 2)
