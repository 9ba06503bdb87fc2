"""Taking a model over: the first rank's values win, and parameters become ``DTensor``s, one at a time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar.base.compat.modules import own_buffers, own_parameters
from autopar.base.errors import OptionError
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.plan.options import Options
from autopar.state.parameters import masters, unfilled
from autopar.state.parameters.precision import master_dtype, note_model_dtype, note_owners
from autopar.state.tensors.conversion import local_in
from autopar.state.tensors.interface import to_global
from autopar.state.tensors.placements import storage_spec
from autopar.state.tensors.whole.tensor import WholeView


def check_model(model: Any, comm: Comm | None = None) -> None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"The model is a torch.nn.Module, not {type(model).__name__}. Build one, and pass it first.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise OptionError(f"autopar replaces {type(model).__name__}. Pass the model itself, without that wrapper.")
    if any(hasattr(module, "dynamo_ctx") for module in model.modules()):
        raise OptionError('The model is wrapped by torch.compile. Pass it without, and use backend="inductor" instead.')
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise OptionError(f"{name} belongs to a lazy module and has no shape yet. Call the model once first.")
        if comm and isinstance(tensor, nn.Parameter):
            masters.check_class(name, tensor)
        if comm and isinstance(tensor := masters.current(tensor), DTensor):
            storage_spec(tensor)
            if not torch.equal(tensor.device_mesh.mesh.flatten(), comm.mesh.mesh.flatten()):
                raise OptionError(f"{name} is sharded on {tensor.device_mesh}. Compile the model on that mesh.")


def describe(model: nn.Module) -> agreement.View:
    view = {"model class": type(model).__name__}
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        marks = ["frozen"] * (not parameter.requires_grad) + ["sharded"] * isinstance(parameter, DTensor)
        view[f"parameter {name}"] = " ".join([_text(parameter), *marks]) if first == name else f"tied to {first}"
    view.update((f"buffer {name}", _text(buffer)) for name, buffer in model.named_buffers())
    return view


def adopt(model: nn.Module, comm: Comm, options: Options) -> set[str]:
    """Shard the parameters that are not ours yet. Returns the names of those that have no values."""
    plain = {n: p for n, p in model.named_parameters() if not isinstance(masters.current(p), DTensor)}
    empty = comm.broadcast_object({name for name, parameter in plain.items() if parameter.is_meta})
    on_host = _starting_on_host(plain, comm, options)
    del plain
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for key, parameter in own_parameters(module).items():
            places.setdefault(id(parameter), []).append((module, key))
    for name in [name for name, _ in model.named_parameters()]:
        owner, _, key = name.rpartition(".")
        old = own_parameters(model.get_submodule(owner))[key]
        new = masters.current(old)
        given, dtype = new.dtype, master_dtype(new, options)
        gains_master = dtype.itemsize > given.itemsize
        if not isinstance(new, DTensor):
            new = _sharded(old, comm, dtype, id(old) in on_host, name in empty)
        elif gains_master or not masters.is_claimed(new):
            _conform(new, comm, dtype)
        if gains_master and options.follows_autocast:
            note_model_dtype(new, given)
        masters.claim(new)
        note_owners(new, (module for module, _ in places[id(old)]))
        if name in empty:
            unfilled.mark(new)
        if new is not old:
            for module, key in places[id(old)]:
                setattr(module, key, new)
    for module in model.modules():
        _repoint_attributes(module)
    return empty


def _repoint_attributes(module: nn.Module) -> None:
    """Plain lists, tuples and dicts may hold parameters too."""
    for key, value in vars(module).items():
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
        if any(type(item) is masters.Replaced for item in items):
            if type(value) is dict:
                value.update({name: masters.current(item) for name, item in value.items()})
            else:
                vars(module)[key] = type(value)(map(masters.current, value))


def adopt_buffers(model: nn.Module, comm: Comm) -> None:
    """Give every rank the first one's buffers and tensor attributes, where all have them in one shape and dtype."""
    found = sorted(_plain_tensors(model), key=lambda entry: not entry[3])
    texts = {name: _text(holder[key]) for name, holder, key, _ in found}
    common = dict(set.intersection(*comm.gather_objects(set(texts.items()))))
    empty = comm.broadcast_object({name for name, holder, key, _ in found if holder[key].is_meta})
    done: dict[int, tuple[Tensor, Tensor]] = {}
    for name, holder, key, is_buffer in found:
        old = holder[key]
        if id(old) not in done and name in common and (is_buffer or name not in empty):
            done[id(old)] = old, _adopted(old, comm, is_buffer, name in empty).requires_grad_(old.requires_grad)
        holder[key] = done.get(id(old), (old, old))[1]


def synchronised_buffers(model: nn.Module) -> list[Tensor]:
    """Those that keep getting the first rank's values, as under DDP."""
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    return [x for name, x in model.named_buffers() if name not in ignored and x.layout is torch.strided]


def _adopted(old: Tensor, comm: Comm, is_buffer: bool, is_empty: bool) -> Tensor:
    """A buffer moves to the mesh's device, and an attribute stays on its own. One that is right already is kept."""
    new = masters.stored(old, comm, False) if is_empty else _first_ranks(old, comm)
    if is_empty:
        unfilled.mark(new)
    if old.is_meta or (is_buffer and old.device != new.device):
        return new
    new = new.to(old.device)
    return old if torch.equal(new, old) else new


def _text(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _plain_tensors(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str, bool]]:
    for prefix, module in model.named_modules():
        for holder, is_buffer in ((own_buffers(module), True), (vars(module), False)):
            for key, value in holder.items():
                if type(value) is Tensor and value.layout == torch.strided and value.is_leaf:
                    yield f"{prefix}.{key}" if prefix else key, holder, key, is_buffer


def _first_ranks(tensor: Tensor, comm: Comm) -> Tensor:
    if comm.index == 0:
        return comm.broadcast(tensor.detach().to(comm.device).contiguous())
    return comm.broadcast(masters.stored(tensor.detach(), comm, False))


def _sharded(old: nn.Parameter, comm: Comm, dtype: torch.dtype, offload: bool, is_empty: bool) -> nn.Parameter:
    spec = masters.provisional_spec(old.shape, comm.shape)
    if is_empty:
        local = torch.empty(spec.local_shape(tuple(old.shape), comm.shape, comm.coordinate), device="meta")
    else:
        whole = _first_ranks(to_global(old) if isinstance(old, WholeView) else old, comm)
        local = local_in(whole, comm.mesh, spec)
    return masters.succeed(old, masters.stored(local, comm, offload, dtype), comm, spec, offload)


def _conform(parameter: Any, comm: Comm, dtype: torch.dtype) -> None:
    """Bring a parameter that was sharded already to the masters' dtype."""
    if parameter.is_meta:
        raise OptionError("A parameter is a DTensor on the meta device. Pass plain meta parameters, or real shards.")
    spec, offload = masters.storage_of(parameter)
    own = comm if parameter.device_mesh.shape == comm.shape else Comm.of(parameter.device_mesh)
    masters.claim(parameter)
    masters.store_as(parameter, own, spec.with_partial(()), offload, dtype)


def _starting_on_host(named: dict[str, nn.Parameter], comm: Comm, options: Options) -> set[int]:
    """The ids of those whose shards wait for their plan in host memory, because the device may have no room.

    The host may lack room too, so frozen weights fill half of the device first, or more if its budget is short.
    """
    if options.plan and named.keys() <= options.plan.params.keys():
        return {id(p) for name, p in named.items() if options.plan.params[name].offload}
    if comm.device.type != "cuda" or options.offload is not None:
        return {id(p) for p in named.values() if options.offload}
    sizes = {p: p.numel() * master_dtype(p, options).itemsize / comm.size for p in named.values()}
    budget = options.memory or comm.broadcast_object(torch.cuda.get_device_properties(comm.device).total_memory)
    if (size_bytes := sum(sizes.values())) <= budget / 2:
        return set()
    room_bytes = min(max(budget / 2, size_bytes - (options.host_memory or size_bytes)), 0.9 * budget)
    frozen_so_far = accumulate(size * (not p.requires_grad) for p, size in sizes.items())
    return {id(p) for p, total in zip(sizes, frozen_so_far, strict=True) if p.requires_grad or total > room_bytes}
