"""Whole parameters for Python that runs outside any graph: gathered when it reads them, and freed when it returns."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from autopar.base.compat import autograd, calls
from autopar.base.compat.modules import own_buffers, own_parameters
from autopar.base.compat.tensors import base_of, version_of
from autopar.base.errors import BackwardError
from autopar.ir.layout.spec import ShardingSpec
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.plan.options import Options
from autopar.runtime.fallback import frames
from autopar.runtime.fallback.memory import MemoryMeter
from autopar.runtime.fallback.tracking import RowTracker
from autopar.state.parameters import masters
from autopar.state.parameters.precision import python_dtype
from autopar.state.tensors.conversion import convert, own_box
from autopar.state.tensors.dtensors import local_of, wrap_like
from autopar.state.tensors.placements import storage_spec
from autopar.state.tensors.whole.tensor import user_attributes

_RELEASED_ELEMENTS = 2**14
"""From this size on, a parameter is gathered again for backward rather than kept."""
_masters = WeakIdKeyDictionary()
"""The parameter that each whole tensor stands for."""


class Gatherer:
    """Gathers one model's parameters for Python that does the same on every rank."""

    is_local = is_complete = False

    def __init__(self, comm: Comm, number: int, options: Options) -> None:
        self.comm, self.number, self.options = comm, number, options
        self.token: Tensor | None = None
        """Autograd reaches it after the gradients of all parameters."""
        self.fixed: dict[int, Tensor] = {}
        """Whole parameters, by ``id``, for Python that takes no gradients."""

    def gather(self, name: str, parameter: DTensor) -> Tensor:
        agreement.require_equal(self.comm, {"step": f"reading the parameter {name}"})
        return self.whole(parameter)

    def reduce(self, parameter: DTensor, gradient: Tensor) -> Tensor:
        """Every rank has the same gradient for the whole tensor, and only picks its part."""
        return self.shard(parameter, gradient, ShardingSpec.replicated(gradient.ndim))

    def whole(self, parameter: DTensor, may_share: bool = False) -> Tensor:
        comm, local = Comm.of(parameter.device_mesh), local_of(parameter)
        cast = local.to(comm.device, python_dtype(parameter, self.options))
        replicated = ShardingSpec.replicated(parameter.ndim)
        whole = convert(cast, parameter.shape, storage_spec(parameter), replicated, comm)
        is_shared = whole.data_ptr() == local.data_ptr() or whole.storage_offset()
        return whole.clone() if is_shared and not may_share else whole.detach()

    def shard(self, parameter: DTensor, gradient: Tensor, source: ShardingSpec) -> Tensor:
        comm, (spec, offload) = Comm.of(parameter.device_mesh), masters.storage_of(parameter)
        local = convert(gradient, parameter.shape, source, spec, comm)
        return masters.stored(local, comm, offload, parameter.dtype)


class Gatherers:
    """Knows who serves the Python that uses one model's modules and parameters."""

    def __init__(self, model: nn.Module, in_step: Gatherer) -> None:
        self._model, self.in_step = model, in_step
        self.checkpointed: dict[int, Gatherer] = {}
        """By ``id``, what Python has used inside a checkpoint, which uses it again in backward, outside any scope."""

    def gatherer_for(self, used: nn.Module | Tensor) -> Gatherer | None:
        """``None`` for the script, and for another model's Python on each rank's own rows."""
        frame = frames.current()
        if isinstance(frame, Scope):
            gatherer = frame.gatherer
            if gatherer.number != self.in_step.number:
                if gatherer.is_local:
                    return None
                gatherer = self.in_step
            if in_checkpoint() and used is not frame.checkpointed_module:
                self.checkpointed[id(used)] = gatherer
            return gatherer
        if not self.checkpointed or frame is not frames.SCRIPT:
            return None
        if not autograd.in_backward():
            if isinstance(used, nn.Module):
                self.checkpointed.pop(id(used), None)
            return None
        # Hooks read parameters in backward too, but without gradients.
        return self.checkpointed.get(id(used)) if isinstance(used, nn.Module) or torch.is_grad_enabled() else None

    def prepare(self) -> None:
        """Let the model's modules hand out whole parameters."""
        # Others keep the tables of parameters, and must not keep the model through them.
        gatherers = weakref.ref(self)
        with frames.RUNTIME:
            for name, module in self._model.named_modules():
                if (own := own_parameters(module)) and getattr(own, "gatherers", None) is not gatherers:
                    table = _GatheringTable(dict.items(own))
                    table.prefix, table.buffers = f"{name}." if name else "", own_buffers(module)
                    table.gatherers = gatherers
                    calls.set_parameter_table(module, table)


class _GatheringTable(dict):
    """A module's table of parameters. While Python runs, it hands out whole tensors."""

    prefix: str
    gatherers: weakref.ref[Gatherers]
    buffers: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, DTensor) and _may_gather() and (gatherers := self.gatherers()):
            if (gatherer := gatherers.gatherer_for(value)) is None:
                return value
            if id(value) in gatherer.fixed and not torch.is_grad_enabled():
                _masters[gatherer.fixed[id(value)]] = value
                return _dressed_like(gatherer.fixed[id(value)], value)
            scope = frame if isinstance(frame := frames.current(), Scope) else Scope(gatherer)
            return scope.whole(self.prefix + key, value, gatherer)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        """``torch.func.functional_call`` puts back what it has read."""
        super().__setitem__(key, _masters.get(value, value) if isinstance(value, Tensor) else value)

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        if isinstance(frame := frames.current(), Scope):
            frame.on_return.callback(self._take_back, key)

    def _take_back(self, key: str) -> None:
        """A parametrization that is removed again leaves what it has read among the buffers."""
        if self.buffers.get(key) is not None and self.buffers[key] in _masters:
            self[key] = self.buffers.pop(key)

    def items(self) -> Any:
        return ((key, self[key]) for key in self) if _may_gather() else super().items()

    def values(self) -> Any:
        return (self[key] for key in self) if _may_gather() else super().values()

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(dict.items(self))


def _dressed_like(whole: Tensor, parameter: Tensor) -> Tensor:
    """With the attributes that the user gave the parameter, and the methods of its own class."""
    vars(whole).update(user_attributes(parameter))
    if issubclass(own := type(parameter).__bases__[-1], nn.Parameter):
        whole.__class__ = own
    return whole


def _may_gather() -> bool:
    return isinstance(frame := frames.current(), Scope) or (frame is frames.SCRIPT and autograd.in_backward())


def checkpoint_hook() -> Any:
    """The innermost hook for saved tensors, if it is not ours: that of a checkpoint, say."""
    return None if (hook := autograd.innermost_pack_hook()) is _pack else hook


def in_checkpoint() -> bool:
    """Whether backward may run the calling Python again."""
    return bool(checkpoint_hook()) or autograd.in_function_forward()


class _WholeCopy:
    """One parameter's whole copy, which backward may have to gather again."""

    def __init__(self, name: str, parameter: Any, gatherer: Gatherer) -> None:
        self.name, self.parameter, self.gatherer = name, parameter, gatherer
        self.version = version_of(parameter)
        self.readers = 0
        """How many saved tensors still need the whole parameter."""
        self.whole: Tensor | None = None

    def read(self, *geometry: Any) -> Tensor:
        if version_of(self.parameter) != self.version:
            raise BackwardError(f"{self.name} was modified by an inplace operation between forward and backward.")
        whole = self.gatherer.gather(self.name, self.parameter) if self.whole is None else self.whole
        self.readers -= 1
        self.whole = whole if self.readers > 0 else None
        return whole.as_strided(*geometry)


class Scope(frames.Frame):
    """The parameters that one module's Python has asked for."""

    def __init__(self, gatherer: Gatherer, *, releases: bool = False, is_outermost: bool = False) -> None:
        """With ``releases``, autograd does not keep large parameters whole."""
        self.gatherer, self._releases = gatherer, releases
        outer = frame if isinstance(frame := frames.current(), Scope) else None
        self.tracker: RowTracker | None = outer.tracker if outer else None
        self.meter: MemoryMeter | None = outer.meter if outer else None
        self.is_recomputed: bool = not is_outermost and (outer is None or outer.is_recomputed)
        """Whether a checkpoint inside the outermost call is running again."""
        self.checkpointed_module: nn.Module | None = None
        """The one that is running, if its caller has put a checkpoint around it."""
        self.on_return = ExitStack()
        self._copies: dict[int, tuple[_WholeCopy, Tensor]] = {}

    @contextmanager
    def running(self, module: nn.Module) -> Iterator[None]:
        self.checkpointed_module = module if in_checkpoint() else None
        is_large = any(p is not None and p.numel() >= _RELEASED_ELEMENTS for p in dict.values(own_parameters(module)))
        watches = (self.meter or (self._releases and is_large)) and not autograd.innermost_pack_hook()
        with (
            self.on_return,
            self,
            torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if watches else nullcontext(),
        ):
            yield

    @contextmanager
    def calling_child(self) -> Iterator[None]:
        with frames.unobserved(), self.meter.calling_child() if self.meter else nullcontext():
            yield

    def whole(self, name: str, parameter: Any, gatherer: Gatherer) -> Tensor:
        if id(parameter) not in self._copies:
            if not gatherer.is_local:
                masters.fix_storage(parameter, gatherer.number)
            copy = _WholeCopy(name, parameter, gatherer)
            # Python may read it first under no_grad, and later for a gradient.
            with frames.unobserved(), torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
                token = gatherer.token if parameter.requires_grad else None
                self._copies[id(parameter)] = copy, _dressed_like(_Unshard.apply(parameter, copy, token), parameter)
                if self.meter:
                    self.meter.note_weight(self._copies[id(parameter)][1])
            _masters[self._copies[id(parameter)][1]] = parameter
        return self._copies[id(parameter)][1]

    def pack(self, tensor: Tensor) -> tuple[Any, ...]:
        base = tensor if (viewed := base_of(tensor)) is None else viewed
        if self._releases:
            for copy, whole in self._copies.values():
                is_large = whole is base and whole.numel() >= _RELEASED_ELEMENTS
                if is_large and tensor.dtype == whole.dtype and version_of(whole) == 0:
                    copy.readers += 1
                    return copy, tensor.shape, tensor.stride(), tensor.storage_offset()
        if self.meter:
            self.meter.note_saved(tensor)
        return tensor.detach(), version_of(tensor)

    def write_back(self) -> None:
        """Python may have changed its copies in place, even through ``.data``, which leaves no trace."""
        with frames.unobserved(), torch.no_grad():
            for copy, whole in self._copies.values():
                masters.write_back(local_of(copy.parameter), own_box(whole.detach(), copy.parameter))


def _pack(tensor: Tensor) -> tuple[Any, ...]:
    frame = frames.current()
    return frame.pack(tensor) if isinstance(frame, Scope) else (tensor.detach(), version_of(tensor))


def _unpack(packed: tuple[Any, ...]) -> Tensor:
    saved, *rest = packed
    if isinstance(saved, _WholeCopy):
        return saved.read(*rest)
    if version_of(saved) != rest[0]:
        raise BackwardError("A tensor that backward needs was modified by an inplace operation.")
    return saved


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: DTensor, copy: _WholeCopy, token: Tensor | None) -> Tensor:
        ctx.copy, ctx.averages_ranks = copy, copy.gatherer.is_local
        ctx.set_materialize_grads(False)
        return copy.gatherer.gather(copy.name, parameter).data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        copy, ctx.copy.whole = ctx.copy, None
        if gradient is None:
            return None, None, None
        return wrap_like(copy.gatherer.reduce(copy.parameter, gradient.to_dense()), copy.parameter), None, None
