"""The insides of tensors and ``DTensor``s, and operators on lists of tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch import _amp_foreach_non_finite_check_and_unscale_ as unscale_and_check_
from torch import _foreach_add_ as add_to_each_
from torch import _foreach_copy_ as copy_each_
from torch import _foreach_div_ as divide_each_
from torch import _foreach_mul_ as multiply_each_
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._dtensor_spec import TensorMeta as DTensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

from autopar.base.notes import settle

DisableTorchFunction = torch._C.DisableTorchFunctionSubclass
without_torch_function = torch._C.DisableTorchFunction
"""Unlike the variant for subclasses, this also turns modes off."""
no_torch_function: Any = torch._C._disabled_torch_function_impl
TENSOR_DATA: Any = inspect.getattr_static(Tensor, "data")
TENSOR_GRAD: Any = inspect.getattr_static(Tensor, "grad")
_ALIAS = "_autopar_alias"
_ROW = 1024
_OUR_HOOK = -1
"""Torch numbers its hooks from 0."""


class ShardCell:
    """What a ``CellTensor`` shares with its aliases, so that they follow when it is stored in another layout."""

    __slots__ = ("clipped_terms", "local", "on_use", "spec")

    def __init__(self, local: Any, spec: Any) -> None:
        self.local: Tensor = local
        """Its values may be out of date. ``local_of`` gives the true ones."""
        self.spec: DTensorSpec = spec
        self.on_use: Callable[[bool], None] | None = None
        """Called before the values are read or, with ``True``, overwritten."""
        self.clipped_terms = 1
        """Of a parameter: after so many backward passes its gradient is expected to be clipped; 0 for never."""


class CellTensor(DTensor):
    """A ``DTensor`` that keeps its local tensor and its layout in a ``ShardCell``."""

    __slots__ = ()
    # The cell takes over a slot, since only a class without new ones can be assigned to an existing tensor.
    cell: ShardCell = vars(DTensor)["_local_tensor"]
    result_type: ClassVar[Any]
    """The class of what is made like an instance. Subclasses for parameters inherit it."""

    @classmethod
    def around(cls, cell: ShardCell) -> Any:
        local = cell.local
        tensor = Tensor._make_wrapper_subclass(cls, cell.spec.shape, dtype=local.dtype, device=local.device)
        tensor.cell = cell
        return tensor

    @property  # type: ignore[override]
    def _local_tensor(self) -> Tensor:
        """What ``to_local`` hands out: an alias, so that ``is_lent`` can tell for how long it is kept."""
        if type(local := self.cell.local) is not Tensor:
            return local
        with torch._C._DisableTorchDispatch():  # A tracer may be the one that asks.
            return vars(local).setdefault(_ALIAS, settle(local).detach())

    @_local_tensor.setter
    def _local_tensor(self, local: Tensor) -> None:
        self.cell = ShardCell(local, self.cell.spec if hasattr(self, "cell") else None)

    @property  # type: ignore[override]
    def _spec(self) -> DTensorSpec:
        return self.cell.spec

    @_spec.setter
    def _spec(self, spec: DTensorSpec) -> None:
        self.cell = ShardCell(self.cell.local if hasattr(self, "cell") else None, spec)


def local_of(tensor: Tensor) -> Tensor:
    """This rank's part of a ``DTensor``, up to date and outside autograd; a plain tensor as it is."""
    if isinstance(tensor, CellTensor):
        return settle(tensor.cell.local)
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_lent(shard: Tensor) -> bool:
    """Whether another tensor shares its memory, through which it could be read or written unnoticed."""
    vars(shard).pop(_ALIAS, None)
    return type(shard) is not Tensor or torch._C._storage_Use_Count(shard.untyped_storage()._cdata) > 2


def clones_of(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Gradients are many, and the host makes them all in one call."""
    if {x.dtype for x in tensors} <= {torch.float32, torch.bfloat16, torch.float16}:
        return torch._foreach_mul(tensors, 1)
    return [x.clone() for x in tensors]


def norms_of(tensors: Sequence[Tensor], order: float = 2.0) -> Sequence[Tensor]:
    """The norm of each, in at least 32 bits. They share a dtype and a device."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)

    def summary(x: Tensor) -> Tensor:
        if x.is_cpu and x.numel() >= _ROW**2 and not x.numel() % _ROW:  # One thread takes each norm.
            return torch.linalg.vector_norm(x.reshape(-1, _ROW), order, dim=1, dtype=dtype)
        return x if x.numel() else x.new_zeros(1)

    return torch._foreach_norm([summary(x) for x in tensors], order, dtype=dtype)


def dtensor_spec(tensor: DTensor) -> DTensorSpec:
    return tensor.cell.spec if isinstance(tensor, CellTensor) else tensor._spec


def hollow(kind: Any, like: Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass with the dtype and geometry of ``like``, and no memory."""
    geometry = (like.shape, like.stride(), like.storage_offset())
    return Tensor._make_wrapper_subclass(kind, *geometry, dtype=like.dtype, device=device)


def version_of(tensor: Tensor) -> int:
    return tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def gradient_hooks(tensor: Tensor) -> list[Any]:
    """Those of ``register_hook``, without the one of ``set_first_hook``."""
    return [hook for key, hook in (tensor._backward_hooks or {}).items() if key != _OUR_HOOK]


def accumulation_hooks(tensor: Tensor) -> list[Any]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def has_hooks(tensor: Tensor) -> bool:
    hooks = tensor._backward_hooks
    return bool(tensor._post_accumulate_grad_hooks or (hooks and len(hooks) > (_OUR_HOOK in hooks)))


def set_first_hook(leaf: Tensor, hook: Callable[[Any], Any]) -> None:
    """Have ``hook`` see a gradient before any other does, in place of the one that was set so before."""
    if leaf._backward_hooks is None:
        leaf.register_hook(hook).remove()
    hooks: Any = leaf._backward_hooks
    others = {key: other for key, other in hooks.items() if key != _OUR_HOOK}
    hooks.clear()
    hooks.update({_OUR_HOOK: hook, **others})


def in_derivative() -> bool:
    """Whether backward is in torch's formula for an operator, and not in a leaf's hook or a Python function."""
    node = torch._C._current_autograd_node()
    return node is not None and type(node).__module__ == "builtins" and type(node).__name__ != "AccumulateGrad"


@functools.cache
def signature_of(operator: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of an operator's arguments, and of those that it writes to."""
    arguments = operator._schema.arguments
    written = (argument for argument in arguments if argument.alias_info and argument.alias_info.is_write)
    return tuple(argument.name for argument in arguments), tuple(argument.name for argument in written)
