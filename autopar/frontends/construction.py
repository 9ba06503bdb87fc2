"""``init_sharded``: build a model that no rank ever holds whole."""

from __future__ import annotations

import gc
import math
import random
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from autopar.base.compat.modules import own_parameters
from autopar.base.errors import CheckpointError, OptionError
from autopar.frontends.integrations.pretrained.adapters import keep_adapters_whole
from autopar.frontends.integrations.pretrained.export import redirect_saving
from autopar.frontends.integrations.pretrained.slices import SliceReader
from autopar.frontends.integrations.quantized.formats import is_of_torchao
from autopar.frontends.integrations.quantized.packing import pack_layer, pack_layers
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.generators import one_random_stream
from autopar.job.mesh import check_mesh, init_mesh
from autopar.state.checkpoint.shards import fill
from autopar.state.parameters.masters import check_class, current, stored, succeed
from autopar.state.parameters.parking import (
    DirectAccess,
    Parking,
    building,
    refuse_inside_block,
    room_bytes,
    row_layout,
)
from autopar.state.tensors.dtensors import local_of
from autopar.state.tensors.sources import TensorSource


@dataclass
class Construction:
    """What ``init_sharded`` built. The figures are set when its block ends, and count a tied parameter once."""

    parameter_count: int = 0
    local_bytes: int = 0


@contextmanager
def init_sharded(
    mesh: DeviceMesh | None = None, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Iterator[Construction]:
    """Modules built in this block get ``DTensor`` parameters, with the values of an ordinary build on the first rank.

    Every rank runs the same block. At its end, each reads its slices of what ``from_pretrained`` has opened, floating
    parameters are cast to ``dtype``, and shards move to ``device``: by default the mesh's, while it is half empty.
    """
    comm = Comm.of(init_mesh() if mesh is None else check_mesh(mesh))
    home = _checked_device(device, comm)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise OptionError(f"`dtype` is a floating dtype such as torch.bfloat16, not {dtype!r}.")
    refuse_inside_block("Another init_sharded")
    parking, built = Parking(comm.mesh), Construction()
    modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
    try:
        with ExitStack() as stack:
            stack.enter_context(_first_ranks_generators(comm))
            stack.enter_context(_watching(modules, parking, SliceReader(parking, comm.device, stack)))
            if home.type == "meta":
                stack.enter_context(home)
            stack.enter_context(DirectAccess(parking))
            stack.enter_context(parking)
            yield built
            gc.collect()
            pack_layers(everything := nn.ModuleList(list(modules.values())))
        room = comm.broadcast_object(room_bytes(home)) if device is None and home.type == "cuda" else math.inf
        parameters = _distribute(everything, _WeightPlacer(parking, comm, dtype, home, room))
        parking.open_all()
    except BaseException:
        parking.abandon([parameter for module in modules.values() for parameter in module.parameters()])
        raise
    redirect_saving(everything)
    keep_adapters_whole()
    built.parameter_count = sum(parameter.numel() for parameter in parameters)
    built.local_bytes = sum(local_of(parameter).nbytes for parameter in parameters)
    comm.log.info("Built %s parameters, %.1f MiB a rank.", f"{built.parameter_count:,}", built.local_bytes / 2**20)


def _checked_device(device: Any, comm: Comm) -> torch.device:
    kind = comm.device.type if device is None else str(device).partition(":")[0]
    if kind not in (comm.device.type, "cpu", "meta"):
        raise OptionError(f"`device` is the mesh's ({comm.device.type!r}), 'cpu' or 'meta', not {device!r}.")
    return comm.device if kind == comm.device.type else torch.device(kind)


@contextmanager
def _first_ranks_generators(comm: Comm) -> Iterator[None]:
    """A block that seeds a generator also decides how it goes on."""

    def is_seeded(name: str) -> bool:
        by_torch = torch_seed.called or torch.initial_seed() != seed
        return {"python": python_seed.called, "numpy": numpy_seed.called}.get(name, by_torch)

    with (
        patch.object(torch, "manual_seed", wraps=torch.manual_seed) as torch_seed,
        patch.object(random, "seed", wraps=random.seed) as python_seed,
        patch.object(np.random, "seed", wraps=np.random.seed) as numpy_seed,
        one_random_stream(comm, is_seeded),
    ):
        seed = torch.initial_seed()
        yield


@contextmanager
def _watching(
    modules: weakref.WeakValueDictionary[int, nn.Module], parking: Parking, reader: SliceReader
) -> Iterator[None]:
    """Note each module that this thread builds or copies, and park each parameter as it is registered.

    A weight of torchao has no memory of its own to park. It is packed as soon as its layer is complete.
    """
    thread, restore, unpacked = threading.get_ident(), nn.Module.__setstate__, list[nn.Module]()

    def on_member(module: nn.Module, name: str, member: Any) -> None:
        if threading.get_ident() == thread:
            modules[id(module)] = module
            reader.patch_imported()
            while unpacked and unpacked[0] is not module:
                pack_layer(unpacked.pop(0))
            if is_of_torchao(member):
                member.requires_grad_(False)  # From a file, it claims to train.
                unpacked.append(module)
            elif isinstance(member, nn.Parameter):
                parking.park(member)

    def on_copy(module: nn.Module, state: Any) -> None:
        restore(module, state)
        for name, parameter in own_parameters(module).items():
            on_member(module, name, parameter)

    with register_module_parameter_registration_hook(on_member), register_module_module_registration_hook(on_member):
        nn.Module.__setstate__, building.active = on_copy, True  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            nn.Module.__setstate__, building.active = restore, False  # type: ignore[method-assign]


def _distribute(everything: nn.Module, placer: _WeightPlacer) -> list[nn.Parameter]:
    """Put a ``DTensor`` in the place of every plain parameter. Returns all parameters, each once."""
    slots = [
        (module, name, current(parameter))
        for module in everything.modules()
        for name, parameter in own_parameters(module).items()
        if parameter is not None and not nn.parameter.is_lazy(parameter)
    ]
    built = (f"{type(module).__name__}.{name} of shape {tuple(p.shape)}" for module, name, p in slots)
    view = {f"parameter number {number} under init_sharded": text for number, text in enumerate(built, 1)}
    agreement.require_equal(placer.comm, {"step": "ending init_sharded", **view})
    successors: dict[int, Any] = {}
    for module, name, old in slots:
        if id(old) not in successors:
            check_class(f"{type(module).__name__}.{name}", old)
            successors[id(old)] = old if isinstance(old, DTensor) else placer.successor(old)
        setattr(module, name, successors[id(old)])
    if placer.unread:
        agreement.everywhere(placer.comm, "reading weights", placer.read, CheckpointError)
    return list(successors.values())


@dataclass
class _WeightPlacer:
    parking: Parking
    comm: Comm
    dtype: torch.dtype | None
    device: torch.device
    room_bytes: float
    """What is left for shards on ``device``. It is equal on all ranks."""
    unread: list[tuple[nn.Parameter, TensorSource]] = field(default_factory=list)

    def successor(self, old: nn.Parameter) -> nn.Parameter:
        comm, dtype = self.comm, self.dtype if self.dtype and old.is_floating_point() else old.dtype
        if old.is_meta or self.device.type == "meta":
            if old.is_meta:
                old.data = old.data.to(dtype)
            return old
        self.room_bytes -= old.numel() * dtype.itemsize / comm.size
        offload = (old.ndim > 0 and self.room_bytes < 0) or self.device != comm.device
        spec, source = row_layout(old.ndim, comm.mesh), self.parking.source_of(old)
        if source:
            blank = torch.empty(spec.local_shape(tuple(old.shape), comm.shape, comm.coordinate), device="meta")
            self.unread.append((succeed(old, stored(blank, comm, offload, dtype), comm, spec), source))
            return self.unread[-1][0]
        local = self.parking.own_part(old.detach())
        local = stored(local, comm, offload, dtype) if offload else local.to(comm.device, dtype)
        if old.ndim == 0:
            comm.broadcast(local)
        return succeed(old, local, comm, spec)

    def read(self) -> None:
        """Only Hugging Face's libraries leave tensors unread, and its switches for progress bars apply."""
        from huggingface_hub.utils import tqdm

        total_bytes = sum(local_of(parameter).nbytes for parameter, _ in self.unread)
        style = {"desc": "Reading this rank's slices", "unit": "B", "unit_scale": True, "unit_divisor": 1024}
        with tqdm(total=total_bytes, disable=self.comm.index > 0, **style) as bar:
            for parameter, source in self.unread:
                try:
                    fill(parameter, source)
                except OSError as error:
                    raise CheckpointError(f"{error}. Keep the files until the init_sharded block ends.") from error
                bar.update(local_of(parameter).nbytes)
