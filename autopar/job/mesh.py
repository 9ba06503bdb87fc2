"""Join the job and lay its ranks out as a mesh."""

from __future__ import annotations

import atexit
import logging
import math
import os
import socket
import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autopar.base.compat.distributed import mesh_of_groups
from autopar.base.errors import OptionError, RankMismatchError
from autopar.ir.layout.spec import coordinate_of
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.launchers import is_launched, launchers_host, translate_launcher
from autopar.job.rendezvous import connecting, host_identity, member_group, new_store, rendezvous_of

MAX_AXES = 3

# Offloaded masters are CPU DTensors on a CUDA mesh, and clipping them needs collectives on the host.
_CUDA_BACKEND = "cpu:gloo,cuda:nccl"
_meshes: dict[tuple[Any, str, tuple[int, ...], tuple[int, ...]], DeviceMesh] = {}
"""By job, device type, ranks and shape, since every new mesh opens new connections."""
_logger = logging.getLogger("autopar")


def init_mesh(shape: int | Sequence[int] | None = None) -> DeviceMesh:
    """A mesh of all ranks. Under torchrun, srun or mpirun this joins the job; alone, it makes a job of one rank.

    The default shape is (hosts, devices per host), or one axis on one host. The mesh is on CUDA where there is a GPU,
    unless the job was already started with gloo alone.
    """
    if not dist.is_initialized():
        translate_launcher()
        _checked_shape(shape, [0] * (int(os.environ["WORLD_SIZE"]) if is_launched() else 1))
        _join_job()
    backend = str(dist.get_backend_config())
    on_cuda = torch.cuda.is_available() and ("nccl" in backend or "fake" in backend)
    if "fake" in backend:
        hosts: list[Any] = [launchers_host(rank) for rank in range(dist.get_world_size())]
    else:
        if on_cuda:
            _select_device(dist.group.WORLD)
        hosts = _hosts_of_ranks(shape)
    sizes = _checked_shape(shape, hosts)
    lacks_host = "nccl" in backend and "gloo" not in backend
    ranks = tuple(range(dist.get_world_size()))
    return _mesh("cuda" if on_cuda else "cpu", ranks, sizes, _CUDA_BACKEND if lacks_host else str(dist.get_backend()))


def reshaped(mesh: DeviceMesh, shape: Sequence[int]) -> DeviceMesh:
    """The ranks of ``mesh``, in the same order, in another shape. All of them call it, and no other rank needs to."""
    if tuple(shape) == tuple(mesh.shape):
        return mesh
    ranks = ranks_of(mesh)
    assert math.prod(shape) == len(ranks)
    _meshes.setdefault((dist.group.WORLD, mesh.device_type, ranks, tuple(mesh.shape)), mesh)
    return _mesh(mesh.device_type, ranks, tuple(shape), str(dist.get_backend(mesh.get_group(0))))


def ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(np.ravel(mesh.mesh.tolist()).tolist())


def _mesh(device_type: str, ranks: tuple[int, ...], shape: tuple[int, ...], backend: str) -> DeviceMesh:
    world: Any = dist.group.WORLD
    for key in [key for key in _meshes if key[0] is not world]:
        del _meshes[key]
    key = (world, device_type, ranks, shape)
    if key not in _meshes:
        grid = np.reshape(ranks, shape)
        own: Any = coordinate_of(ranks.index(dist.get_rank()), shape)
        lines = [grid[(*own[:axis], slice(None), *own[axis + 1 :])].tolist() for axis in range(len(shape))]
        groups = [
            world if len(line) == world.size() and backend == dist.get_backend() else member_group(line, backend)
            for line in lines
        ]
        _meshes[key] = mesh_of_groups(device_type, torch.tensor(grid, dtype=torch.int, device="cpu"), groups)
    return _meshes[key]


def check_mesh(mesh: Any) -> DeviceMesh:
    """``mesh``, if this rank can run a model on it."""
    if not isinstance(mesh, DeviceMesh):
        raise OptionError(f"`mesh` is a DeviceMesh, not {type(mesh).__name__}. Make one with autopar.init_mesh(shape).")
    if mesh.ndim > MAX_AXES:
        raise OptionError(f"A mesh has 1 to {MAX_AXES} axes, and {tuple(mesh.shape)} has {mesh.ndim}. Merge some.")
    if mesh.device_type not in ("cpu", "cuda"):
        raise OptionError(f"A mesh is on 'cpu' or 'cuda', not on {mesh.device_type!r}.")
    if mesh.get_coordinate() is None:
        raise OptionError(
            f"Rank {dist.get_rank()} is not in the mesh, which has ranks {mesh.mesh.flatten().tolist()}. "
            "Use a mesh of the whole job, such as autopar.init_mesh()."
        )
    return mesh


def _join_job() -> None:
    backend = _CUDA_BACKEND if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    if is_launched() and (os.environ["WORLD_SIZE"] != "1" or "MASTER_ADDR" in os.environ):
        store, rank, ranks = next(dist.rendezvous("env://"))
        store = new_store(store, rank, ranks)
        with connecting(ranks):
            dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(_leave_job)
    if backend == _CUDA_BACKEND:
        _select_device(dist.group.WORLD)
        _share_devices(_card())


def _leave_job() -> None:
    # After an uncaught error the other ranks may be inside a collective, and an orderly end would wait for them.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        _meshes.clear()
        dist.destroy_process_group()


def _card() -> str:
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


@lru_cache(maxsize=1)
def _select_device(world: dist.ProcessGroup) -> None:
    """A rank keeps the GPU that it was given. Ranks that all sit on their first one, and share it, spread out."""
    host, card = host_identity(), _card()
    everyone = rendezvous_of(range(world.size())).gather("cards", [host, torch.cuda.current_device(), card])
    local = {rank: index for rank, (other, index, _) in enumerate(everyone) if other == host}
    if not any(local.values()) and sum(other == card for *_, other in everyone) > 1:
        place = int(os.environ.get("LOCAL_RANK", list(local).index(dist.get_rank())))
        torch.cuda.set_device(place % torch.cuda.device_count())


def _share_devices(uuid: str) -> None:
    """NCCL refuses two ranks on one GPU, unless each claims a host of its own. Ranks may number their GPUs alike."""
    places = [*map(tuple, rendezvous_of(range(dist.get_world_size())).gather("places", [socket.gethostname(), uuid]))]
    if len(set(places)) == len(places):
        return
    os.environ.setdefault("NCCL_HOSTID", f"autopar-{dist.get_rank()}")
    if len({host for host, _ in places}) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if dist.get_rank() == 0:
        _logger.warning("%d ranks share %d GPU(s). Results are right, but slow.", len(places), len(set(places)))


def _hosts_of_ranks(shape: Any) -> list[Any]:
    """Also checks that they ask for one shape. A launcher may count one machine as several hosts."""
    text = repr(tuple(shape) if isinstance(shape, Sequence) else shape if shape is None else (shape,))
    own, ranks = [text, f"{host_identity()} {launchers_host(dist.get_rank())}"], tuple(range(dist.get_world_size()))
    # Once there is a mesh, a rank may be waiting at one of its meetings instead.
    mesh = next((mesh for key, mesh in _meshes.items() if key[0] is dist.group.WORLD and key[2] == ranks), None)
    rows = (
        rendezvous_of(ranks).gather("hosts", own)
        if mesh is None
        else agreement.gather(Comm.of(mesh), "in init_mesh", own)
    )
    texts, hosts = zip(*rows, strict=True)
    for rank, other in enumerate(texts):
        if other != texts[0]:
            raise RankMismatchError(
                f"Rank 0 asks for a mesh of shape {texts[0]} and rank {rank} for {other}. Pass one shape on all ranks."
            )
    return list(hosts)


def _checked_shape(shape: Any, hosts: Sequence[Any]) -> tuple[int, ...]:
    ranks = len(hosts)
    if shape is None:
        runs = [len(list(run)) for _, run in groupby(hosts)]
        is_grid = len(runs) == len(set(hosts)) > 1 and len(set(runs)) == 1
        return (len(runs), runs[0]) if is_grid else (ranks,)
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not 1 <= len(sizes) <= MAX_AXES or not all(type(size) is int and size > 0 for size in sizes):
        raise OptionError(
            f"A mesh's shape is 1 to {MAX_AXES} axes of positive whole sizes, such as (2, 4), not {shape!r}."
        )
    if math.prod(sizes) != ranks:
        raise OptionError(
            f"A mesh of shape {sizes} needs {math.prod(sizes)} ranks, but the job has {ranks}. "
            f"Start it with `torchrun --nproc-per-node {math.prod(sizes)}`, or leave the shape out."
        )
    return sizes


def all_ranks() -> Comm:
    """Joins the job if need be."""
    if not dist.is_initialized():
        init_mesh()
    return _all_ranks(dist.group.WORLD)


@lru_cache(maxsize=1)
def _all_ranks(world: dist.ProcessGroup) -> Comm:
    return Comm.of(init_mesh())
