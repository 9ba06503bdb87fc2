"""Where masters are stored: changing a parameter's layout in place, and making optimizers follow."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Container, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autopar.base.compat.tensors import DisableTorchFunction, accumulation_hooks, dtensor_spec, gradient_hooks
from autopar.base.errors import OptionError
from autopar.ir.layout.spec import MeshShape, ShardingSpec
from autopar.ir.residency import Residency
from autopar.job.comm.communicator import Comm
from autopar.job.pinned import host_empty
from autopar.state.tensors.conversion import check_own, local_in
from autopar.state.tensors.dtensors import local_of, same_layout, wrap, wrap_like
from autopar.state.tensors.placements import storage_spec
from autopar.state.tensors.whole.ranks import before_use
from autopar.state.tensors.whole.tensor import WholeDTensor, WholeView, install, joined_with, take_over

COUNTERS = ("step", "mu_product", "eta", "mu")
"""Optimizer state that has no dimensions whatever the parameter's shape."""
_USERS = "_autopar_users"
_OFFLOADED = "_autopar_offloaded"
_RESIDENCY = "_autopar_residency"
_followed: weakref.WeakKeyDictionary[Optimizer, tuple[int, ...]] = weakref.WeakKeyDictionary()


class Replaced(nn.Parameter):
    """A plain parameter whose place a ``DTensor`` took. It forwards everything, so older references still work."""

    successor: nn.Parameter

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunction():
            args, kwargs = torch.fx.node.map_aggregate((tuple(args), dict(kwargs or {})), current)
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.successor)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.successor.__deepcopy__(memo)


def current(value: Any) -> Any:
    return vars(value).get("successor", value) if type(value) in (Replaced, WholeView) else value


def check_class(name: str, parameter: Tensor) -> None:
    """Refuse a parameter whose class does more than carry attributes and methods."""
    kind = type(parameter)
    if isinstance(parameter, DTensor) or kind in (nn.Parameter, Replaced, WholeView):
        return
    hooks = ("__torch_function__", "__torch_dispatch__", "__slots__", "to")
    if not issubclass(kind, nn.Parameter) or any(getattr(kind, h, ()) != getattr(nn.Parameter, h, ()) for h in hooks):
        raise OptionError(
            f"{name} is a {kind.__name__}, which keeps or computes its values in its own way, and cannot be sharded. "
            "Use a plain nn.Parameter, or a frozen linear layer that bitsandbytes has quantised, or torchao to "
            "int8, intx, float8, NF4 or the CPU's int4 weights alone."
        )


def succeed(old: nn.Parameter, local: Tensor, comm: Comm, spec: ShardingSpec, offload: bool = False) -> nn.Parameter:
    """A sharded parameter with the class, attributes and hooks of ``old``, which is emptied and stands for it."""
    WholeDTensor.changes += 1
    install()
    new = nn.Parameter(wrap(local, comm.mesh, spec, old.shape, WholeDTensor), old.requires_grad)
    if type(old) not in (nn.Parameter, WholeView):
        new.__class__ = joined_with(type(old))
    vars(new).update({**vars(old), **vars(new), _OFFLOADED: offload})
    for hook in gradient_hooks(old):
        new.register_hook(hook)
    for hook in accumulation_hooks(old):
        new.register_post_accumulate_grad_hook(hook)
    if old.grad is not None and not old.is_meta:
        new.grad = moved(old.grad.to_dense(), comm, *storage_of(new), new.dtype)  # type: ignore[arg-type]
    vars(new).pop("viewed", None)
    if type(old) is not WholeView:
        old.grad = None
        old.data = old.new_empty(0)
        old.__class__ = Replaced
    old.successor = new  # type: ignore[attr-defined]
    return new


def provisional_spec(shape: Sequence[int], mesh: MeshShape) -> ShardingSpec:
    """The layout of a parameter that has no plan yet: its first long enough dimension, split over all axes."""
    dim = next((index for index, size in enumerate(shape) if size >= math.prod(mesh)), None)
    if dim is None:
        return ShardingSpec.replicated(len(shape))
    return ShardingSpec.split(len(shape), dim, range(len(mesh))).normalized(mesh)


def stored(local: Tensor, comm: Comm, offload: bool, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy on the mesh's device, or in pinned host memory."""
    shape, dtype = local.shape, dtype or local.dtype
    copy = host_empty(shape, dtype, comm.device) if offload else torch.empty(shape, dtype=dtype, device=comm.device)
    return copy if local.is_meta else copy.copy_(local)


def storage_of(tensor: DTensor) -> tuple[ShardingSpec, bool]:
    """The layout, and whether the tensor is offloaded."""
    return storage_spec(tensor).normalized(tuple(tensor.device_mesh.shape)), is_offloaded(tensor)


def is_offloaded(parameter: DTensor) -> bool:
    """On a CPU mesh, only a mark tells the host's buffers from the device's."""
    return parameter.is_cpu and (vars(parameter).get(_OFFLOADED) or dtensor_spec(parameter).mesh.device_type != "cpu")


def residency_of(parameter: Tensor) -> Residency | None:
    """That of an offloaded parameter that a plan has trained."""
    return vars(parameter).get(_RESIDENCY)


def set_residency(parameter: Tensor, residency: Residency | None) -> None:
    vars(parameter)[_RESIDENCY] = residency


def moved(tensor: Tensor, comm: Comm, spec: ShardingSpec, offload: bool, dtype: torch.dtype | None = None) -> DTensor:
    """A ``DTensor``, or a plain tensor that all ranks hold, copied into this storage."""
    before_use(tensor)
    local = stored(local_in(tensor, comm.mesh, spec), comm, offload, dtype)
    return wrap(local, comm.mesh, spec, tensor.shape, WholeDTensor)


def store_as(parameter: Any, comm: Comm, spec: ShardingSpec, offload: bool, dtype: torch.dtype | None = None) -> None:
    """Store a parameter and its gradient another way, on any mesh of the same ranks. They stay the same objects."""
    is_on_mesh = parameter.device_mesh == comm.mesh
    if is_on_mesh and storage_of(parameter) == (spec, offload) and dtype in (None, parameter.dtype):
        return
    WholeDTensor.changes += 1
    gradient, parameter.grad = parameter.grad, None
    for tensor in (parameter,) if gradient is None else (gradient, parameter):
        new = moved(tensor, comm, spec, offload, dtype)
        if (new.dtype, new.device) == (tensor.dtype, tensor.device):
            tensor.cell.local, tensor.cell.spec = local_of(new), dtensor_spec(new)
        else:
            tensor.hold(new)
    parameter.grad, vars(parameter)[_OFFLOADED] = gradient, offload


def in_moving_order(module: nn.Module, offloaded: Container[str]) -> list[tuple[str, Any]]:
    """Moves to the host and from it keep pace, so neither memory holds much more than at the start or the end.

    What stays on the device may grow there, and comes last.
    """
    named: dict[str, Any] = dict(module.named_parameters())
    turns = {name: 0.0 if name in offloaded else 2.0 for name in named}
    for is_to_host in (True, False):
        sizes = {n: p.nbytes + 1 for n, p in named.items() if (n in offloaded) == is_to_host != is_offloaded(p)}
        total_bytes = sum(sizes.values())
        turns.update(zip(sizes, (so_far / total_bytes for so_far in accumulate(sizes.values())), strict=True))
    return sorted(named.items(), key=lambda item: turns[item[0]])


def claim(parameter: Any) -> None:
    """Make a ``DTensor`` parameter a master."""
    install()
    if not is_claimed(parameter):
        gradient = parameter.grad
        take_over(parameter)
        parameter.grad = gradient
        vars(parameter)[_USERS] = frozenset()


def is_claimed(parameter: Tensor) -> bool:
    return _USERS in vars(parameter)


def fix_storage(parameter: Tensor, model_number: int) -> None:
    """Fix the parameter's storage: that model's programs now depend on it."""
    vars(parameter)[_USERS] = vars(parameter).get(_USERS, frozenset()) | {model_number}


def has_fixed_storage(parameter: Tensor) -> bool:
    return bool(vars(parameter).get(_USERS))


def release(parameter: Tensor, model_number: int) -> None:
    if users := vars(parameter).pop(_USERS, frozenset()) - {model_number}:
        vars(parameter)[_USERS] = users
    else:
        set_residency(parameter, None)


def write_back(target: Tensor, value: Tensor) -> None:
    """Apply an update that was made on a copy. If that had fewer bits, unchanged elements keep all of theirs."""
    value = value.to(target.device)
    if value.dtype != target.dtype:
        value = torch.where(value == target.to(value.dtype), target, value)
    target.copy_(value)


def follow(optimizer: Optimizer) -> None:
    """Point the optimizer at the present parameters, and lay its state out as they are. Cheap if nothing changed."""
    mark = (WholeDTensor.changes, id(optimizer.state), len(optimizer.param_groups))
    if _followed.get(optimizer) == mark:
        return
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            parameter = group["params"][index] = current(old)
            if parameter is not old and old in optimizer.state:
                optimizer.state[parameter] = optimizer.state.pop(old)
            if isinstance(parameter, WholeDTensor) and parameter in optimizer.state:
                _follow_state(optimizer.state[parameter], parameter, bool(group.get("fused")))
    _followed[optimizer] = mark


def _follow_state(state: dict[str, Any], parameter: DTensor, fused: bool) -> None:
    for key, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if key in COUNTERS and not isinstance(value, DTensor):
            state[key] = value.to(parameter.device) if fused else value
        elif value.shape == parameter.shape:
            state[key] = stored_like(value, parameter)
        elif not isinstance(value, DTensor) and value.ndim:
            state[key] = value.to(parameter.device)


def stored_like(state: Tensor, parameter: DTensor) -> Tensor:
    """An optimizer's tensor of the parameter's shape, in its storage and, if floating, with at least its precision."""
    if isinstance(state, WholeDTensor) and same_layout(state, parameter) and state.device == parameter.device:
        check_own(state, parameter.device_mesh)
        return state
    dtype = torch.promote_types(state.dtype, parameter.dtype) if state.is_floating_point() else None
    return wrap_like(local_of(moved(state, Comm.of(parameter.device_mesh), *storage_of(parameter), dtype)), parameter)
