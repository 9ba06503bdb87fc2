"""The tensor interface: ``DTensor``s in any layout, converted by the layout converter, with gradients."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autopar.base.errors import OptionError
from autopar.ir.layout.spec import ShardingSpec
from autopar.job.comm.communicator import Comm
from autopar.job.mesh import check_mesh, init_mesh
from autopar.state.tensors import boxes
from autopar.state.tensors.conversion import local_in, with_sums_only
from autopar.state.tensors.dtensors import local_of, wrap
from autopar.state.tensors.placements import is_storage_layout, layout_of
from autopar.state.tensors.whole.ranks import before_use
from autopar.state.tensors.whole.tensor import Whole, WholeDTensor, install

MeshOrGroup = DeviceMesh | dist.ProcessGroup | None
_LAYOUT_NOTES = ("_autopar_spelling", "_autopar_split")
_group_meshes: weakref.WeakKeyDictionary[Any, DeviceMesh] = weakref.WeakKeyDictionary()


class CustomSplit(NamedTuple):
    shard: Callable[[Tensor], Tensor]
    gather: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]


def distribute_tensor(tensor: Tensor, mesh: MeshOrGroup, spec: ShardingSpec | str) -> DTensor:
    """This rank's part of ``tensor``, which is equal on all ranks, as a ``DTensor`` on the mesh's device."""
    mesh = as_mesh(mesh)
    if isinstance(_checked(tensor), DTensor) and tensor.device_mesh == mesh:  # type: ignore[attr-defined]
        return redistribute(tensor, spec)
    layout = _checked_spec(spec, tensor.shape, mesh)
    whole = to_global(tensor)
    return _Convert.apply(whole, mesh, layout, whole.device if whole.is_meta else Comm.of(mesh).device)


def redistribute(tensor: Tensor, spec: ShardingSpec | str) -> DTensor:
    """The same values in another layout."""
    if not isinstance(_checked(tensor), DTensor):
        raise OptionError("`redistribute` takes a DTensor. Use distribute_tensor(tensor, mesh, spec) for a plain one.")
    assert isinstance(tensor, DTensor)
    layout = _checked_spec(spec, tensor.shape, tensor.device_mesh)
    return _Convert.apply(tensor, tensor.device_mesh, layout, tensor.device)


def to_global(tensor: Tensor) -> Tensor:
    """The whole tensor, plain, on every rank. A tensor that is whole and plain already comes back as it is."""
    if isinstance(tensor, Whole):
        return tensor.full_tensor()
    if isinstance(_checked(tensor), DTensor):
        return _Convert.apply(tensor, tensor.device_mesh, None, tensor.device)  # type: ignore[attr-defined]
    split = custom_split(tensor)
    return _Custom.apply(tensor, split.gather, split.shard) if split else tensor


def spec_of(tensor: Tensor) -> ShardingSpec:
    """The layout of a ``DTensor``. A plain tensor is replicated."""
    if custom_split(_checked(tensor)):
        raise OptionError("A tensor from `shard_with` has no ShardingSpec: its own functions define its layout.")
    return layout_of(tensor) if isinstance(tensor, DTensor) else ShardingSpec.replicated(tensor.ndim)


def is_sharded(tensor: Tensor) -> bool:
    """Whether the layout splits ``tensor`` or makes it a partial sum."""
    if isinstance(tensor, DTensor):
        return not all(placement.is_replicate() for placement in tensor.placements)
    return custom_split(tensor) is not None


def shard_rowwise(tensor: Tensor, mesh: MeshOrGroup = None) -> DTensor:
    """The first dimension split over all axes of a mesh, a process group or the world."""
    return _shard_along(tensor, mesh, 0)


def shard_colwise(tensor: Tensor, mesh: MeshOrGroup = None) -> DTensor:
    """The last dimension split over all axes of a mesh, a process group or the world."""
    return _shard_along(tensor, mesh, -1)


def from_local(local: Tensor, mesh: MeshOrGroup, spec: ShardingSpec | str, shape: Sequence[int]) -> DTensor:
    """The tensor of global ``shape`` of which this rank already holds ``local``. A contiguous shard is not copied."""
    mesh, shape = as_mesh(mesh), tuple(shape)
    layout = _checked_spec(spec, shape, mesh)
    comm = Comm.of(mesh)
    expected = layout.local_shape(shape, tuple(mesh.shape), tuple(comm.coordinate))
    fits = not isinstance(_checked(local), DTensor) and tuple(local.shape) == expected
    wanted = f"a plain tensor of shape {expected}, not a {type(local).__name__} of {tuple(local.shape)}"
    for rank, problem in enumerate(comm.gather_objects(None if fits else wanted)):
        if problem:
            raise OptionError(f"For shape {shape} in the layout '{layout}', rank {rank} must pass {problem}.")
    return _FromLocal.apply(local, mesh, layout, shape)


def shard_with(tensor: Tensor, shard: Callable[[Tensor], Tensor], gather: Callable[[Tensor], Tensor]) -> Tensor:
    """``shard(tensor)``: a plain local tensor that ``to_global`` puts together again with ``gather``."""
    whole = to_global(tensor)
    local = _Custom.apply(whole, shard, gather)
    local._autopar_split = CustomSplit(shard, gather, tuple(whole.shape))
    return local


def sharded_parameter(
    tensor: Tensor, mesh: MeshOrGroup = None, spec: ShardingSpec | str | None = None, *, requires_grad: bool = True
) -> nn.Parameter:
    """A parameter from a sharded tensor, or from a whole one with a ``mesh`` and a ``spec``."""
    if spec is not None:
        own_mesh = tensor.device_mesh if isinstance(tensor, DTensor) and mesh is None else mesh
        tensor = distribute_tensor(tensor, own_mesh, spec)
    elif not isinstance(_checked(tensor), DTensor) and not custom_split(tensor):
        raise OptionError("A plain tensor needs a layout, as in sharded_parameter(tensor, mesh, 'S0,R').")
    if isinstance(tensor, DTensor):
        if layout_of(tensor).partial:
            raise OptionError(f"A parameter cannot be a partial sum, as '{layout_of(tensor)}' is. Redistribute it.")
        data = _wrap(local_of(tensor).detach(), tensor.device_mesh, layout_of(tensor), tensor.shape, tensor)
    else:
        data = tensor.detach()  # type: ignore[assignment]
    parameter = nn.Parameter(data, requires_grad and (data.is_floating_point() or data.is_complex()))
    parameter.__dict__.update({key: value for key, value in vars(tensor).items() if key in _LAYOUT_NOTES})
    return parameter


@torch.no_grad()
def fill_parameter(parameter: Tensor, values: Tensor) -> None:
    """Copy ``values``, whole or in any layout, into ``parameter``, which keeps its own layout, dtype and device."""
    if global_shape(_checked(parameter)) != global_shape(_checked(values)):
        raise OptionError(f"Values of shape {global_shape(values)} cannot fill shape {global_shape(parameter)}.")
    if isinstance(parameter, DTensor):
        before_use(values)
        source = values if isinstance(values, DTensor) else to_global(values)
        local_of(parameter).copy_(local_in(source, parameter.device_mesh, layout_of(parameter)))
        torch.autograd.graph.increment_version(parameter)
    else:
        split, whole = custom_split(parameter), to_global(values)
        parameter.copy_(split.shard(whole) if split else whole)


def custom_split(tensor: Tensor) -> CustomSplit | None:
    return getattr(tensor, "_autopar_split", None)


def global_shape(tensor: Tensor) -> tuple[int, ...]:
    split = custom_split(tensor)
    return split.shape if split else tuple(tensor.shape)


def as_mesh(where: MeshOrGroup) -> DeviceMesh:
    if where is None:
        return init_mesh(dist.get_world_size()) if dist.is_initialized() else init_mesh()
    if not isinstance(where, dist.ProcessGroup):
        return check_mesh(where)
    if where not in _group_meshes:
        on_cuda = torch.cuda.is_available() and "nccl" in str(dist.get_backend_config(where))
        _group_meshes[where] = DeviceMesh.from_group(where, "cuda" if on_cuda else "cpu")
    return _group_meshes[where]


class _Convert(torch.autograd.Function):
    """From a ``DTensor`` or a whole tensor to the layout ``spec``; to a whole, plain tensor if that is ``None``."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh, spec: ShardingSpec | None, device: torch.device) -> Tensor:
        before_use(tensor)
        source = with_sums_only(tensor) if isinstance(tensor, DTensor) else tensor
        # Each summand of a partial sum has the whole gradient.
        ctx.back = (mesh, layout_of(source).with_partial(()) if isinstance(source, DTensor) else None, tensor.device)
        ctx.is_whole = isinstance(tensor, Whole)
        local = local_in(source, mesh, spec or ShardingSpec.replicated(tensor.ndim))
        shared = local.untyped_storage() is local_of(tensor).untyped_storage()
        local = local.to(device, copy=shared, memory_format=torch.contiguous_format).contiguous()
        return local if spec is None else _wrap(local, mesh, spec, tensor.shape, tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad if ctx.is_whole else _Convert.apply(grad, *ctx.back), None, None, None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: DeviceMesh, spec: ShardingSpec, shape: tuple[int, ...]) -> Tensor:
        ctx.back = (mesh, spec.with_partial(()), local.device)
        return _wrap(local.detach().contiguous(), mesh, spec, shape, local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Convert.apply(grad, *ctx.back).to_local(), None, None, None


class _Custom(torch.autograd.Function):
    """A user's ``shard`` or ``gather``. Both only move elements, so each is the other's derivative."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: Callable, inverse: Callable) -> Tensor:
        ctx.back = (inverse, function)
        result = _checked(function(tensor.detach()))
        return result.clone() if result.untyped_storage() is tensor.untyped_storage() else result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Custom.apply(grad.contiguous(), *ctx.back), None, None


def _wrap(local: Tensor, mesh: DeviceMesh, spec: ShardingSpec, shape: Sequence[int], source: Tensor) -> DTensor:
    """What comes from a parameter still means the whole tensor. So does one on stages, which torch does not know."""
    if (isinstance(source, Whole) or spec.stages) and is_storage_layout(spec) and not spec.partial:
        install()
        return wrap(local, mesh, spec, shape, WholeDTensor)
    if not is_storage_layout(spec) or spec.stages:
        boxes.install()
    return wrap(local, mesh, spec, shape)


def _shard_along(tensor: Tensor, where: MeshOrGroup, dim: int) -> DTensor:
    if _checked(tensor).ndim == 0:
        raise OptionError("A tensor without dimensions cannot be split. Use distribute_tensor(tensor, mesh, '').")
    mesh = as_mesh(where)
    return distribute_tensor(tensor, mesh, ShardingSpec.split(tensor.ndim, dim, range(mesh.ndim)))


def _checked(tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise OptionError(f"Expected a tensor, not {type(tensor).__name__}.")
    return tensor


def _checked_spec(spec: ShardingSpec | str, shape: Sequence[int], mesh: DeviceMesh) -> ShardingSpec:
    layout = ShardingSpec.parse(spec)
    layout.check(tuple(shape), tuple(mesh.shape))
    return layout
