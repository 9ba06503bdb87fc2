"""Clipping and the update as parts of the step: whatever a loop reads or changes, it sees one process's values."""

import contextlib
import copy
import ctypes
import functools
import math
import os
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import autopar
from autopar.base.notes import notes_of
from autopar.job.comm import offload
from autopar.job.pinned import host_empty
from autopar.state.optim import updates
from autopar.state.parameters import masters, worker
from autopar.state.tensors.whole.tensor import Whole
from tests.ranks import on_new_ranks
from tests.runtime.tools import assert_close, assert_same, assert_sharded, data, ranks, twins, whole

ADAMW = functools.partial(optim.AdamW, lr=0.05, eps=1e-3)
SGD = functools.partial(optim.SGD, lr=0.3, momentum=0.9)
MAX_NORM = 0.05


def stack():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))


def backward(model, seed):
    loss = model(data(6, 8, seed=seed)).square().mean()
    loss.backward()
    return loss.detach()


def clip(model, **options):
    return clip_grad_norm_(model.parameters(), MAX_NORM, **options)


def copies(tensors):
    return [whole(tensor.detach()).clone() for tensor in tensors]


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@contextlib.contextmanager
def slow_worker(before=lambda: time.sleep(0.001)):
    """Whatever fails to wait for a task or a gradient's store then sees stale values. Yields the tasks so far."""
    tasks = []

    def delayed(submit, task, place, *rest):
        tasks.append(place)
        return submit(lambda: (before(), task()), place, *rest)

    def late_store(gradients, device, store=offload.store):
        stored = store(gradients, device)
        for shard in stored if device.type == "cpu" else ():
            place, size = shard.data_ptr(), shard.nbytes
            notes_of(shard).wait = functools.partial(ctypes.memmove, place, ctypes.string_at(place, size), size)
            shard.data.fill_(math.nan)
        return stored

    slowed = {name: functools.partial(delayed, getattr(worker, name)) for name in ("submit", "submit_to_link")}
    with mock.patch.multiple(worker, **slowed), mock.patch.object(offload, "store", late_store):
        yield tasks


def plain_loop(model, optimizer, step):
    yield backward(model, step)
    yield clip(model)
    optimizer.step()
    optimizer.zero_grad()


def reads_everything(model, optimizer, step):
    backward(model, step)
    clip(model)
    yield from copies(gradients(model)[step::2])
    optimizer.step()
    for state in optimizer.state.values():
        yield from copies(value for value in state.values() if not value.ndim)
    first, *_, last = model.parameters()
    yield from copies([last, *optimizer.state[first].values(), *gradients(model)])
    optimizer.zero_grad(set_to_none=False)


def touches_gradients(model, optimizer, step):
    first, second, third, fourth, *_ = model.parameters()
    backward(model, step)
    first.grad.mul_(3)
    second.grad.data[:5] = 1.0
    (third.grad.to_local() if hasattr(third.grad, "to_local") else third.grad).mul_(2)
    fourth.grad = torch.ones(fourth.shape) if step else None
    yield clip(model)
    first.grad.add_(0.01)
    yield clip(model)
    yield clip_grad_norm_([second, third], 0.001, norm_type=float("inf"))
    clip_grad_value_([first], 0.002)
    optimizer.step()
    optimizer.zero_grad()


def keeps_shards(model, optimizer, step):
    """Aliases outlive the calls that made them."""
    backward(model, step)
    weight = next(model.parameters())
    own, gradient = (x.to_local() if hasattr(x, "to_local") else x for x in (weight.detach(), weight.grad))
    gradient.mul_(2)
    yield clip(model)
    gradient.add_(0.01)
    optimizer.step()
    own.add_(0.1)
    gradient.fill_(0.01)
    backward(model, step)
    gradient.mul_(2)
    yield clip(model)
    optimizer.zero_grad()


def accumulates(model, optimizer, step):
    for part in range(3 - step % 2):
        with getattr(model, "no_sync", contextlib.nullcontext)() if step == 2 else contextlib.nullcontext():
            backward(model, 10 * step + part)
    yield clip(model)
    optimizer.step()
    optimizer.zero_grad(set_to_none=step != 1)


def never_clears(model, optimizer, step):
    backward(model, step)
    yield clip(model)
    if step != 1:
        optimizer.step()
    if step == 2:
        optimizer.step()


def writes_weights(model, optimizer, step):
    yield from plain_loop(model, optimizer, step)
    first, second, third, *_ = model.parameters()
    with torch.no_grad():
        first.clamp_(-0.2, 0.2)
        second.data = second.data * 0.5
        third[1].zero_()
    for value in optimizer.state[first].values():
        value.mul_(0.5 if value.ndim else 1)


def schedules(model, optimizer, step):
    yield from plain_loop(model, optimizer, step)
    for group in optimizer.param_groups:
        group["lr"] *= 0.25
        group["weight_decay"] += 0.5


def averages(model, optimizer, step):
    yield from plain_loop(model, optimizer, step)
    weights = [parameter.detach() for parameter in model.parameters()]
    average = vars(optimizer).setdefault("average", [weight.clone() for weight in weights])
    optim.swa_utils.get_ema_multi_avg_fn(0.5)(average, weights, None)
    yield from copies(average)


def goes_back(model, optimizer, step):
    yield from plain_loop(model, optimizer, step)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    yield from plain_loop(model, optimizer, 9)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])


def scales(model, optimizer, step):
    scaler = vars(optimizer).setdefault("scaler", torch.amp.GradScaler("cpu", init_scale=8.0))
    scaler.scale(model(data(6, 8, seed=step)).square().mean() * (float("inf") if step == 1 else 1)).backward()
    if step != 2:
        scaler.unscale_(optimizer)
        clip(model)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    yield torch.tensor(scaler.get_scale())


def hooks(model, optimizer, step):
    seen, (first, second, *_) = [], model.parameters()
    with (
        first.register_hook(lambda gradient: gradient * 2),
        second.register_post_accumulate_grad_hook(lambda parameter: (parameter.grad.mul_(3), None)[1]),
        optimizer.register_step_pre_hook(lambda *_: seen.extend(copies([first]))),
        optimizer.register_step_post_hook(lambda *_: seen.extend(copies([second]))),
    ):
        optimizer.step(lambda: seen.extend([backward(model, step), clip(model)]))
    optimizer.zero_grad()
    yield from seen


def shares_a_gradient(model, optimizer, step):
    backward(model, step)
    _, second, _, fourth, *_ = model.parameters()
    fourth.grad = second.grad
    yield clip(model)
    optimizer.step()
    optimizer.zero_grad()


LOOPS = (plain_loop, reads_everything, touches_gradients, keeps_shards, accumulates, never_clears, writes_weights)
LOOPS += (schedules, averages, goes_back, scales, hooks, shares_a_gradient)


def compare(plain, model, loop, make):
    start, results = copy.deepcopy(plain.state_dict()), []
    for module in (plain, model):
        weights = list(module.parameters())
        optimizer = make([{"params": weights[::2]}, {"params": weights[1::2], "weight_decay": 0.1}])
        results.append([value for step in range(4) for value in loop(module, optimizer, step)])
    for ours, theirs in zip(results[1], results[0], strict=True):
        assert_close(ours, theirs, f"{loop.__name__} with {make}")
    assert_same(plain, model)
    for module in (plain, model):
        module.load_state_dict(start)
        module.zero_grad()


@pytest.mark.parametrize(
    "options",
    [
        {"offload": True},
        {"offload": True, "strategy": "zero1", "accumulation": 3},
        {"offload": True, "microbatches": 2},
        {"offload": True, "stages": 2, "microbatches": 2},
        {},
    ],
    ids=str,
)
@ranks(2)
def test_loops_see_one_process(options):
    plain, model = twins(stack(), **options)
    with slow_worker() as tasks:
        for loop in LOOPS:
            for make in (ADAMW, SGD):
                before = len(tasks)
                compare(plain, model, loop, make)
                assert (len(tasks) > before) == ("offload" in options), loop
    assert_sharded(model)
    assert all(masters.is_offloaded(parameter) == ("offload" in options) for parameter in model.parameters())


@ranks(2)
def test_every_stock_optimizer_is_queued():
    plain, model = twins(stack(), offload=True)
    kinds = [optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop]
    kinds += [functools.partial(ADAMW, **flags) for flags in ({"fused": True}, {"foreach": True}, {"amsgrad": True})]
    kinds += [functools.partial(optim.Adam, maximize=True), lambda groups: ADAMW(groups, lr=torch.tensor(0.05))]
    for make in kinds:
        with slow_worker() as tasks, mock.patch.object(updates, "UPDATE_BATCH_BYTES", 0):
            for loop in (reads_everything, schedules):
                compare(plain, model, loop, make)
        assert sum(place < math.inf for place in tasks) == 2 * 4 * 6, make
    with slow_worker():
        compare(plain, model, scales, functools.partial(ADAMW, fused=True))


@ranks(2)
def test_forward_waits_for_each_master_alone():
    plain, model = twins(stack(), offload=True, bucket_mb=1e-6)
    weights = list(model.parameters())
    ours, theirs = ADAMW([{"params": weights[::-2]}, {"params": weights[-2::-2]}]), ADAMW(plain.parameters())
    list(plain_loop(plain, theirs, 0))
    tickets, order, waits = threading.Semaphore(0), [], []
    with slow_worker(tickets.acquire):
        try:
            list(plain_loop(model, ours, 0))  # It returns although no update has run.
            assert all(state["step"] == 1 for state in ours.state.values())
            for number, weight in enumerate(weights):
                notes = notes_of(weight.cell.local)
                waits.append(notes.wait)

                def wait(number=number):
                    order.append(number)
                    tickets.release(1 + (len(order) == 1))  # The worker took one task before it had seen all.
                    waits[number]()

                notes.wait = wait
            assert_close(backward(model, 1), backward(plain, 1))
        finally:
            tickets.release(len(weights))
    assert order == list(range(6))


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"offload": True, "microbatches": 2}], ids=str)
@ranks(2)
def test_clipping_reads_no_gradient(options):
    _, model = twins(stack(), **options)
    optimizer = ADAMW(model.parameters())
    for step, passes in enumerate((1, 1, 2, 2)):
        for _ in range(passes):
            backward(model, step)
        with torch.profiler.profile() as profile:
            clip(model)
            optimizer.step()
        names = {event.name for event in profile.events()}
        assert ("aten::_foreach_norm" in names) == (step == 2)
        assert "aten::_fused_adamw_" in names and not names & {"aten::_foreach_mul_", "aten::_foreach_div_"}
        optimizer.zero_grad()


@pytest.mark.parametrize("offloads", [False, True])
@ranks(2)
def test_replicas_stay_equal_when_one_rank_looks(offloads):
    _, model = twins(stack(), strategy="ddp", offload=offloads)
    for optimizer in (ADAMW(model.parameters()), SGD(model.parameters())):
        for step in range(3):
            backward(model, step)
            clip(model)
            kept = [x.to_local() for x in gradients(model)[step::2] if dist.get_rank() == 0]
            optimizer.step()
            optimizer.zero_grad()
            del kept
    own = torch.cat([parameter.detach().to_local().flatten() for parameter in model.parameters()])
    first = own.clone()
    dist.broadcast(first, 0)
    assert torch.equal(own, first)


@ranks(2)
def test_a_save_holds_the_step_before_it(tmp_path):
    plain, model = twins(stack(), offload=True)
    ours, theirs = ADAMW(model.parameters()), ADAMW(plain.parameters())
    with slow_worker():
        list(plain_loop(model, ours, 0))
        autopar.save(tmp_path / "saved", model, ours)
        list(plain_loop(model, ours, 5))
        autopar.load(tmp_path / "saved", model, ours)
        list(plain_loop(model, ours, 1))
        state = autopar.full_state_dict(model)
    list(plain_loop(plain, theirs, 0))
    list(plain_loop(plain, theirs, 1))
    assert_same(plain, model)
    for name, value in state.items():
        assert_close(value, plain.state_dict()[name])


@ranks(2)
def test_an_error_in_the_queue_is_raised_once():
    _, model = twins(stack(), offload=True)
    optimizer, is_queued = ADAMW(model.parameters()), threading.Event()
    for use in (lambda: model(data(6, 8)), lambda: next(model.parameters()).sum(), optimizer.step):
        backward(model, 0)
        is_queued.clear()
        with slow_worker(lambda: is_queued.wait() / 0):
            optimizer.step()
        is_queued.set()
        with pytest.raises(ZeroDivisionError):
            use()
        optimizer.zero_grad()
    list(plain_loop(model, optimizer, 1))


class Tied(nn.Module):
    """Its gradients are large enough for regions of their own."""

    def __init__(self):
        super().__init__()
        self.table, self.frozen = nn.Parameter(data(8, 2**18) / 64), nn.Linear(8, 8).requires_grad_(False)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))

    def forward(self, x):
        return self.blocks(self.frozen(x @ self.table @ self.table.T / 64)) @ self.table[:, :3]


@pytest.mark.parametrize("options", [{"recompute": True}, {"stages": 2, "microbatches": 3}], ids=str)
@ranks(2)
def test_large_tied_and_frozen_weights(options):
    plain, model = twins(Tied(), offload=True, **options)
    with slow_worker():
        compare(plain, model, accumulates, SGD)


@ranks(2)
def test_a_shard_that_is_let_go_is_queued_again():
    _, model = twins(stack(), offload=True)
    optimizer, weight = ADAMW(model.parameters()), next(model.parameters()).detach()
    with slow_worker() as tasks:
        kept = weight.to_local()
        list(plain_loop(model, optimizer, 0))
        assert len(tasks) == 5 and torch.equal(kept.clone(), weight.to_local())
        del kept
        list(plain_loop(model, optimizer, 1))
        assert len(tasks) == 11


@ranks(2)
def test_a_snapshot_on_the_cpu_is_a_copy_as_it_is_on_a_gpu():
    _, model = twins(stack(), offload=True)
    backward(model, 0)
    weight = next(model.parameters()).detach()
    (before,) = copies([weight])
    with mock.patch.object(Whole, "_is_of_gpus", lambda self: True):
        snapshots = [weight.cpu(), weight.to("cpu"), weight.to(device=torch.device("cpu")), weight.t().cpu().t()]
        assert weight.to(weight.dtype) is weight and weight.cpu().numpy().flags.writeable
    ADAMW(model.parameters()).step()
    assert all(torch.equal(x, before) for x in copies(snapshots)) and not torch.equal(whole(weight), before)


def _fork_after_a_step():
    _, model = twins(stack(), offload=True)
    optimizer = ADAMW(model.parameters())
    with slow_worker(lambda: time.sleep(0.02)):
        list(plain_loop(model, optimizer, 0))
    if not (child := os.fork()):
        os._exit(int(1e3 * next(model.parameters()).detach().to_local().abs().sum()) % 200)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == int(1e3 * next(model.parameters()).detach().to_local().abs().sum()) % 200


def test_a_fork_sees_the_step():
    on_new_ranks(_fork_after_a_step, 1)


def test_host_regions_are_exact_and_recur():
    cpu, shape = torch.device("cpu"), (513, 1025)
    first = host_empty(shape, torch.float32, cpu, recurs=True)
    address, view = first.data_ptr(), first[1]
    assert first.untyped_storage().nbytes() == first.nbytes
    del first
    second = host_empty(shape, torch.float32, cpu, recurs=True)
    assert second.data_ptr() != address
    del view
    assert host_empty(shape, torch.float32, cpu, recurs=True).data_ptr() == address


def test_an_update_with_temporaries_takes_a_batch_at_a_time():
    sizes, batches = (1, 2, 4, 3, 1, 1), []
    rows = [updates.Row([torch.ones(size), torch.ones(size)], None) for size in sizes]
    with mock.patch.object(updates, "UPDATE_BATCH_BYTES", 0):
        updates.Update(lambda masters, _: batches.append([len(x) for x in masters]), {}, [True, True]).run(rows)
    assert batches == [[1, 2], [4], [3, 1], [1]]


@pytest.mark.parametrize(("asked", "index", "expected"), [(1, 0, 7), (1, 2, 15), (4, 0, 4), (16, 2, 15)])
def test_ranks_with_gpus_share_their_hosts_cores(asked, index, expected):
    lanes = SimpleNamespace(device=torch.device("cuda"), index=index, host=SimpleNamespace(hosts=(0, 0, 1)))
    cores = mock.patch.object(offload, "_share_of_cores", lambda ranks: 16 // ranks)
    with cores, mock.patch.object(torch, "get_num_threads", lambda: asked):
        assert offload.update_threads(lanes) == expected
