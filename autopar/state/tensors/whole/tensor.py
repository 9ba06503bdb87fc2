"""``WholeDTensor``, which parameters and their gradients are, and ``WholeView``, which their views are."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, NoReturn

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar.base.compat import patches
from autopar.base.compat.tensors import TENSOR_DATA, TENSOR_GRAD, CellTensor, ShardCell, dtensor_spec, no_torch_function
from autopar.base.errors import AutoparError
from autopar.ir.layout.spec import ShardingSpec
from autopar.job.comm.communicator import Comm
from autopar.job.pinned import host_empty
from autopar.state.tensors import boxes
from autopar.state.tensors.conversion import local_in
from autopar.state.tensors.dtensors import local_of, same_layout, wrap, wrap_like
from autopar.state.tensors.placements import OnStages, storage_spec
from autopar.state.tensors.whole import operators, pickling, ranks
from autopar.state.tensors.whole.calls import OperatorCall
from autopar.state.tensors.whole.views import ViewTensor, sharded_behind, view_like, whole_of

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_CLEARING = ("zero_", "_foreach_zero_")


class Whole:
    """What a sharded tensor and its views have in common: torch's ways to the values that are no operators."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator in _ALIASES and isinstance(args[0], WholeDTensor):
            ranks.expect_gradient(args[0])
            return view_like(args[0], lambda: ranks.alias_of(args[0]))
        call = OperatorCall(operator, args, kwargs or {})
        # Autograd takes `to` and `reshape` apart, into a view or a copy. In inference it is not asked.
        is_inference = torch.is_inference_mode_enabled() or any(map(Tensor.is_inference, call.tensors))
        if is_inference and (result := operator.decompose(*call.args, **call.kwargs)) is not NotImplemented:
            return result
        for tensor in call.tensors:
            ranks.before_use(sharded_behind(tensor), call.name in _CLEARING and isinstance(tensor, DTensor))
        return operators.run(call, WholeView)

    def full_tensor(self: Any, *, grad_placements: Any = None) -> Tensor:
        if grad_placements is not None:
            return DTensor.full_tensor(self, grad_placements=grad_placements)
        return _Gather.apply(self)

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self: Any, *, force: bool = False) -> numpy.ndarray:
        """Read-only where one process's array would share the tensor's memory, since this one cannot."""
        array = self.full_tensor().numpy(force=force)
        if not self._is_of_gpus():
            array.flags.writeable = False
        return array

    def cpu(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        """A copy, as for one process on a GPU, even if the tensor is offloaded."""
        moved = Tensor.cpu(self, *args, **kwargs)
        return moved.clone() if self._is_of_gpus() and moved is self else moved

    def to(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Likewise wherever the CPU is named."""
        moved = Tensor.to(self, *args, **kwargs)
        is_named = self.is_cpu and any(isinstance(arg, str | torch.device) for arg in (*args, kwargs.get("device")))
        return moved.clone() if is_named and self._is_of_gpus() and moved is self else moved

    def _is_of_gpus(self: Any) -> bool:
        return sharded_behind(self).device_mesh.device_type != "cpu"

    def storage(self) -> NoReturn:
        """Where safetensors and its users end up when they find no memory."""
        raise pickling.refusal("A sharded tensor has no memory of its own to write to a file.")

    def __format__(self: Any, spec: str) -> str:
        return object.__format__(self, spec) if self.ndim else format(self.detach().item(), spec)


class WholeView(Whole, ViewTensor):  # type: ignore[misc]
    """A view of a ``WholeDTensor``."""

    __torch_function__ = no_torch_function

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.full_tensor().detach())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.full_tensor().detach().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


class _NullAddress(int):
    """Torch knows a tensor without memory by the address 0. Scripts know tied weights by equal addresses."""

    owner: int

    def __eq__(self, other: object) -> bool:
        return self.owner == other.owner if isinstance(other, _NullAddress) else other == 0

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return self.owner


class WholeDTensor(Whole, CellTensor):  # type: ignore[misc]
    """A ``DTensor`` in a storage layout that means the whole tensor to every operator."""

    __slots__ = ()
    changes: ClassVar[int] = 0
    """A number that grows whenever a parameter is replaced, reshaped or stored another way."""

    def data_ptr(self) -> int:
        address = _NullAddress()
        address.owner = id(self.cell)
        return address

    def _set_data(self, value: Tensor) -> None:
        like: Any = self
        if value.shape != self.shape:
            spec = storage_spec(self) if value.ndim == self.ndim else ShardingSpec.replicated(value.ndim)
            like, self.grad = wrap(local_of(self), self.device_mesh, spec, value.shape, WholeDTensor), None
        new = wrap_like(like._part_of(value, "assigning to .data", first_wins=True), like)
        ranks.before_use(self, overwrites=True)
        self.hold(new)

    def _set_grad(self, value: Tensor | None) -> None:
        fits = value is None or (isinstance(value, WholeDTensor) and same_layout(value, self))
        if not fits and isinstance(value, Tensor) and value.shape == self.shape:
            value = wrap_like(self._part_of(value, "assigning to .grad"), self)
        TENSOR_GRAD.__set__(self, value)

    data = property(TENSOR_DATA.__get__, _set_data)  # type: ignore[assignment]
    grad = property(TENSOR_GRAD.__get__, _set_grad, TENSOR_GRAD.__delete__)  # type: ignore[assignment]

    def _part_of(self, value: Tensor, doing: str, first_wins: bool = False) -> Tensor:
        """The shard of ``value``: its own memory where that fits, and else a copy."""
        ranks.before_use(value)
        value = value.full_tensor() if isinstance(value, WholeView) else value
        local = ranks.part_for(value if value.layout is torch.strided else value.to_dense(), self, doing, first_wins)
        if local is not local_of(value) or not local.is_contiguous():
            return self._copy_of(local)
        return local if isinstance(value, CellTensor) else local.detach()  # So that ``is_lent`` sees its other owner.

    def _copy_of(self, local: Tensor) -> Tensor:
        if local.is_cpu and self.device_mesh.device_type != "cpu":
            return host_empty(local.shape, local.dtype, Comm.of(self.device_mesh).device).copy_(local)
        return torch.empty(local.shape, dtype=local.dtype, device=local.device).copy_(local)

    def hold(self, new: DTensor) -> None:
        """Take the shard, shape, dtype and layout of ``new``. Earlier aliases keep the old ones."""
        WholeDTensor.changes += (new.shape, new.dtype) != (self.shape, self.dtype)
        TENSOR_DATA.__set__(self, new)
        self.cell = ShardCell(local_of(new), dtensor_spec(new))
        ranks.expect_gradient(self)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        """Torch knows no stages, so the tensor first comes to all."""
        ranks.before_use(self)
        return DTensor.redistribute(_OnAllStages.apply(self) if storage_spec(self).stages else self, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        ranks.before_use(self)
        twin = memo[id(self)] = wrap_like(self._copy_of(local_of(self)), self).requires_grad_(self.requires_grad)
        twin.__class__ = type(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        if self.is_leaf and not isinstance(self, nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor, if this rank holds all of it."""
        if not ranks.is_replicated(self):
            raise pickling.refusal(f"This rank holds only a part of a tensor of shape {tuple(self.shape)}.")
        ranks.before_use(self)
        plain = local_of(self).detach().requires_grad_(self.requires_grad)
        plain = nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain
        vars(plain).update(user_attributes(self))
        return plain.__reduce_ex__(protocol)


WholeDTensor.result_type = WholeDTensor
# An asynchronous checkpoint copies the attributes that are listed here.
WholeDTensor.__slots__ = DTensor.__slots__  # type: ignore[assignment]


def install() -> None:
    """Prepare torch for these tensors. Whoever makes the first calls this."""
    patches.install("subclass dispatch", WholeDTensor)
    patches.install("foreach type", WholeDTensor)
    patches.install("parameter data", _assign_data)
    patches.install("swap", _swap)
    patches.install("tensor data", _check_assignment)
    patches.install("archive", pickling.opened_late)
    boxes.install()


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if not key.startswith(("_autopar", "_is_param"))}


def take_over(tensor: Any) -> None:
    """Make one of torch's ``DTensor``s ours, in place, or part one of ours from its aliases."""
    cell = ShardCell(local_of(tensor).detach(), dtensor_spec(tensor))
    if not isinstance(tensor, WholeDTensor):
        tensor.__class__ = WholeDTensor
    tensor.cell = cell


@functools.cache
def joined_with(parameter_class: type) -> type:
    """The class of a sharded parameter that is still an instance of a subclass of ``nn.Parameter``."""
    kind = type(parameter_class.__name__, (WholeDTensor, parameter_class), {})
    patches.install("foreach type", kind)
    return kind


def _assign_data(assign: Callable[[Tensor, Tensor], None], parameter: Tensor, value: Tensor) -> None:
    """Torch would leave a plain parameter without memory."""
    assign(parameter, value.full_tensor() if isinstance(value, Whole) else value)


def _swap(original: Callable[[Tensor, Tensor], None], t1: Tensor, t2: Tensor) -> None:
    """``Module.to`` and parametrizations swap where a plain parameter takes new data and keeps hooks and attributes."""
    if not isinstance(t1, WholeDTensor):
        return original(t1, t2)
    t1.data, t2.data = t2.data, t1.data if isinstance(t2, WholeDTensor) else t1.full_tensor().detach()
    return None


def _check_assignment(tensor: Tensor, value: Tensor) -> None:
    if isinstance(value, Whole) and not isinstance(tensor, DTensor):
        raise AutoparError(
            "A plain tensor cannot take a sharded one as its .data. Assign autopar.to_global(value), or use copy_."
        )


def _send(tensor: WholeDTensor) -> Any:
    """To a process of this rank's own, such as the one in which ``torch.distributed.checkpoint`` may write."""
    ranks.before_use(tensor)
    return _rebuild, (local_of(tensor), dtensor_spec(tensor), tensor.requires_grad, {})


def _rebuild(local: Tensor, layout: Any, requires_grad: bool, notes: dict[str, Any]) -> Tensor:
    install()
    tensor = DTensor.__new__(WholeDTensor, local, layout, requires_grad=requires_grad)
    vars(tensor).update(notes)
    return tensor


ForkingPickler.register(WholeDTensor, _send)
# Under these names, files of single ranks hold the parts of stages.
torch.serialization.add_safe_globals(
    [(_rebuild, "autopar.tensors.whole.tensor._rebuild"), (OnStages, "autopar.tensors.dtensors.OnStages")]
)


class _Gather(torch.autograd.Function):
    """The gradient passes as it is. The parameter that it reaches takes the mean over ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        sharded = sharded_behind(tensor)
        ranks.before_use(sharded)
        whole = whole_of(tensor, "to_global")
        is_shared = tensor is not sharded or whole.untyped_storage() is local_of(sharded).untyped_storage()
        return whole.clone(memory_format=torch.contiguous_format) if is_shared else whole.contiguous().data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _OnAllStages(_Gather):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        spec, mesh = storage_spec(tensor).with_stages(()), tensor.device_mesh
        return wrap(local_in(tensor, mesh, spec), mesh, spec, tensor.shape)
