"""Hosts, launchers and cards that are not at hand, by mocks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.codegen import widen
from autopar.frontends.trainers.versions import OLDEST
from autopar.job import mesh, rendezvous
from autopar.job.comm.communicator import Comm
from autopar.job.comm.transports import host
from autopar.job.hardware import calibrate, probes
from autopar.job.hardware.parts import Axis, Line
from autopar.job.hardware.presets import PRESETS
from autopar.ops.kernels import devices, float8, library
from autopar.ops.kernels.attention import backends
from autopar.ops.kernels.experts import products
from tests.runtime.tools import assert_sharded, data, mlp, on_both, ranks

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("routes", "other", "given", "expected"),
    [
        ({"master": "192.0.2.2"}, None, None, "eth1"),
        ({"master": None, "192.0.2.7": "192.0.2.2"}, "192.0.2.7", None, "eth1"),  # Its own name gives 127.0.1.1.
        ({"master": None}, None, None, None),
        ({"master": "192.0.2.2"}, None, "ib0", "ib0"),
    ],
)
def test_gloo_takes_the_interface_that_reaches_the_other_hosts(routes, other, given, expected, monkeypatch):
    cards = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "eth1": "192.0.2.2"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in cards.items()}
    monkeypatch.setattr(rendezvous.psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(rendezvous, "_address_towards", routes.__getitem__)
    monkeypatch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": given} if given else {})
    store = dist.HashStore()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rendezvous.Rendezvous("", store, 2, 1).gather, "addresses", other)
        rendezvous._choose_interface(rendezvous.Rendezvous("", store, 2, 0), "master")
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


def test_launches_are_ordered_before_a_trainer_can_start_nccl():
    code = "import autopar, os; print(os.environ['NCCL_LAUNCH_ORDER_IMPLICIT'])"
    env = {name: value for name, value in os.environ.items() if not name.startswith("NCCL")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "1\n"


def cards_chosen(start, visible=lambda rank: range(2)):
    """The index of the card that this rank ends on, of two on each of two hosts."""
    rank, current = dist.get_rank(), [start[dist.get_rank()]]
    cuda = {
        "current_device": lambda: current[-1],
        "set_device": current.append,
        "device_count": lambda: len(visible(rank)),
    }
    with (
        patch.multiple(torch.cuda, **cuda),
        patch.object(mesh, "_card", lambda: f"{rank // 2} {visible(rank)[current[-1]]}"),
    ):
        mesh._select_device.__wrapped__(dist.group.WORLD)
    return current[-1]


@ranks(4)
def test_a_job_that_someone_else_started():
    rank = dist.get_rank()
    del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
    for hosts, shape in (("abab", (4,)), ("aaab", (4,)), ("abcd", (4, 1)), ("aabb", (2, 2))):
        mesh.host_identity = host.host_identity = lambda hosts=hosts: ord(hosts[rank])
        assert mesh._checked_shape(None, mesh._hosts_of_ranks(None)) == shape
    assert autopar.init_mesh().shape == (2, 2)

    assert cards_chosen([0, 0, 0, 0]) == rank % 2
    assert cards_chosen([1, 0, 0, 1]) == [1, 0, 0, 1][rank]
    assert cards_chosen([0, 0, 0, 0], lambda rank: (rank % 2, 1 - rank % 2)) == 0

    # On a flat mesh over two hosts, the links within a host are timed too.
    def timed(comm, axis, *_):
        return Axis(*[Line(0, 2e9 if comm.shape[axis] == 2 else 4e8)] * 4)

    comm, probes.axis_figures = Comm.of(autopar.init_mesh(4)), timed
    network = calibrate._network(comm, comm.lanes.host.hosts, (timed(comm, 0),), PRESETS["h100"].network, 1.0)
    assert (network.ranks_per_host, network.inside.bandwidth, network.between.bandwidth) == (2, 1e9, 1.5e8)


@ranks(2)
def test_the_budget_is_read_again_beside_the_plans_communicators():
    os.environ["AUTOPAR_TRANSPORT"] = "torch"
    where, x = autopar.init_mesh(), data(4, 512)
    preset, lanes = autopar.Cluster.preset("cpu", 2), Comm.of(where).lanes
    roomy = autopar.solve(mlp(512), preset, (x,), strategy="ddp").peak_memory
    budgets = iter([2 * roomy, roomy * 3 // 4, roomy * 3 // 4])
    calibrate._calibrate = lambda comm: preset
    calibrate._read = calibrate._path = lambda key: None
    calibrate._usable_memory = lambda comm: next(budgets)
    plain, ours = mlp(512), mlp(512)
    ours.load_state_dict(plain.state_dict())
    with patch.object(type(preset), "save"):
        model = autopar.compile(ours, where, (x,))
    assert model.plan.peak_memory <= model.plan.budget < roomy
    opened = set(lanes._groups)
    on_both(plain, model, lambda module: module(x).square().mean().backward())
    assert opened == set(lanes._groups) and next(budgets, None) is None
    assert_sharded(model)


@pytest.mark.parametrize(
    ("name", "capability", "has_nvlink"),
    [
        ("Tesla T4", (7, 5), False),
        ("NVIDIA RTX A6000", (8, 6), False),
        ("NVIDIA GeForce RTX 5090", (12, 0), False),
        ("NVIDIA A800-SXM4-80GB", (8, 0), True),
        ("NVIDIA H20", (9, 0), True),
    ],
)
def test_a_card_without_a_preset_gets_the_links_of_its_kind(name, capability, has_nvlink, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert (PRESETS[calibrate._nearest_preset(name, GPU)].network.inside.bandwidth > 64e9) == has_nvlink


def test_gradients_are_widened_only_by_products_that_the_card_has(monkeypatch):
    tried = []

    def like_an_old_card(dtype, device):
        tried.append(dtype)
        if dtype != torch.float16:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(devices, "_narrow_product", like_an_old_card)
    cases = [(torch.ops.aten.mm.default, torch.float16), (torch.ops.aten.mm.default, torch.bfloat16)]
    cases += [(float8.weight_gradient, torch.bfloat16)]
    for is_at_hand, expected in ((False, [True] * 3), (True, [True, False, False]), (True, [True, False, False])):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda is_at_hand=is_at_hand: is_at_hand)
        assert [widen._can_widen(*case, GPU) for case in cases] == expected
    assert len(tried) == 3


@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_an_old_library_is_named(library, monkeypatch):
    module = pytest.importorskip(library)
    monkeypatch.setattr(module, "__version__", "1.9.0")
    with pytest.raises(autopar.OptionError, match=f"needs {library} {OLDEST[library]} or later, and this is 1.9.0"):
        autopar.attach(object.__new__(module.Accelerator)) if library == "accelerate" else autopar.LightningStrategy()


def test_rocm_takes_the_portable_paths(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    assert not float8.has_float8(GPU) and not products._has_grouped_kernel.__wrapped__(GPU)
    assert library.triton_kernels(SimpleNamespace(is_cuda=True)) is None

    x = data(1, 2, 5, 8)
    problem = backends.AttentionInputs(x, x, x, None, 0.0, True, 0.3, False)
    out, lse = backends.EFFICIENT.forward(problem)
    torch.testing.assert_close(
        backends.EFFICIENT.backward(problem, x, out, lse)[:3], backends.CPU_FLASH.backward(problem, x, out, lse)[:3]
    )
