"""The dispatch mode that turns operators on fake tensors into a functional graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from autopar.base.compat.operators import schema_of
from autopar.base.compat.tracing import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    TorchDispatchMode,
    decomposition_table,
    disable_dispatch_modes,
)
from autopar.capture.aliases import Alias, ViewStep, apply
from autopar.capture.blame import Refusal
from autopar.capture.checks import running_check
from autopar.capture.constants import Constants, DependsOnData
from autopar.capture.mutation import record_mutation
from autopar.capture.precision import harmonize
from autopar.capture.python.code import Monitor
from autopar.capture.recorder import Recorder
from autopar.capture.rewrites import REWRITES, cast
from autopar.capture.symbols import Symbols, expression, meta_of
from autopar.ir.graph import Source
from autopar.ir.layout.sizes import product
from autopar.ops import rules

aten = torch.ops.aten

_DEVICE = torch.ops.prim.device.default
_COMPOSITE, _CPU = torch.DispatchKey.CompositeImplicitAutograd, torch.DispatchKey.CPU
_QUESTIONS = (torch.ops.prim.layout.default, aten.is_same_size.default)
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_STATIC_CHECKS = (
    *(aten._assert_scalar.default, aten._assert_tensor_metadata.default),
    *(aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default),
)
"""They look at no data, so making them on fake tensors is enough."""
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_READS_VALUE = "reads the value of a tensor in Python, to branch on it or to compute with it"


class RecordingMode(Recorder, TorchDispatchMode):
    """Runs above a ``FakeTensorMode``, and decides how each operator is recorded."""

    monitor: Monitor

    def __init__(self, symbols: Symbols, device: torch.device, precision: torch.dtype | None) -> None:
        Recorder.__init__(self, symbols, device, precision)
        TorchDispatchMode.__init__(self)
        self._constants = Constants(self.writer.joint, symbols)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Dynamo is off for the whole trace, which is much cheaper than switching it off at every operator."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].device
        if func in _QUESTIONS:
            return func(*args, **(kwargs or {}))
        self.monitor.pause()
        try:
            if func in _LIFTS:
                return args[0] if isinstance(args[0], FakeTensor) else self._constant(args[0])
            return self.call(func, *map(self._faked, args), **{k: self._faked(v) for k, v in (kwargs or {}).items()})
        except Refusal as refusal:
            self.refuse(refusal)
            raise
        finally:
            self.monitor.resume()

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        if "generator" in kwargs:
            if kwargs.pop("generator") is not None:
                raise Refusal("draws random numbers from a generator of its own")
            overload = target.__name__.partition(".")[2].removesuffix("generator").rstrip("_")
            target = getattr(target.overloadpacket, overload or "default")
        if self.precision is not None:
            args = harmonize(target, args, self.precision, partial(cast, self))
        if target in REWRITES and (result := REWRITES[target](self, *args, **kwargs)) is not NotImplemented:
            return result
        return _handler(target)(self, target, args, kwargs)

    def _constant(self, real: Tensor) -> Tensor:
        with disable_dispatch_modes():
            value = real.detach().cpu().clone() if real.numel() > 1 else real.item() if real.numel() else 0
        if not isinstance(value, Tensor):
            return self.call(aten.full.default, list(real.shape), value, dtype=real.dtype, device=real.device)
        constants = self.writer.joint.constants
        node = self.writer.placeholder(Source("constant", str(len(constants))), meta_of(real))
        constants[node] = value
        fake = self.fakes.run(aten.empty.memory_format, real.shape, dtype=real.dtype, device=real.device)
        return self.hold(fake, node)

    def _pure(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is aten._local_scalar_dense.default:
            return self._item(args[0])
        kwargs.pop("pin_memory", None)
        try:
            result = self.fakes.run(target, *args, **kwargs)
        except DataDependentOutputException:
            return self._evaluated(target, args, kwargs, _READS_VALUE)
        except DynamicOutputShapeException:
            return self._evaluated(target, args, kwargs, f"makes a tensor whose size depends on data, with {target}")
        if not (tensors := _tensors(result)):
            return result
        if not any(map(_tensors, args)):
            kwargs |= {"dtype": tensors[0].dtype} if any(a.name == "dtype" for a in schema_of(target).arguments) else {}
        elif not _has_rule(target) and self._decomposed(target, args, kwargs, result):
            return result
        return self.record(target, args, kwargs, result)

    def _item(self, tensor: Tensor) -> Any:
        try:
            return self._evaluated(aten._local_scalar_dense.default, (tensor,), {}, _READS_VALUE)
        except DependsOnData:
            check = running_check(tensor.dtype == torch.bool)
            if check is None:
                raise
        self.require(tensor, check)
        return check.passes_if

    def _evaluated(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], use: str) -> Any:
        real = [self._constants.value(self.read(a), use) if isinstance(a, Tensor) else a for a in args]
        with disable_dispatch_modes():
            result = target(*real, **kwargs)

        def lift(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            return self.call(aten._to_copy.default, self._constant(item), device=args[0].device)

        return tuple(map(lift, result)) if isinstance(result, tuple) else lift(result)

    def _decomposed(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
        """Let ``result`` hold torch's decomposition of the call, if every operator in it has a rule."""
        if target not in decomposition_table or torch.Tag.nondeterministic_seeded in target.tags:
            return False
        last, refusal = next(iter(reversed(self.writer.joint.graph.nodes))), self.refusal
        try:
            with self, torch.autocast(self.device.type, enabled=False):
                pieces = decomposition_table[target](*args, **kwargs)
        except Exception:
            self.refusal = refusal
            return False
        while (last := last.next).op != "root":
            if hasattr(last.target, "tags") and not _has_rule(last.target):
                return False
        pairs = list(zip(result, pieces, strict=False)) if isinstance(result, (tuple, list)) else [(result, pieces)]
        pairs = [(whole, piece) for whole, piece in pairs if whole is not None]
        if any(self.fakes.value_of(whole) != self.fakes.value_of(piece) for whole, piece in pairs):
            return False
        for whole, piece in pairs:
            self.hold(whole, self.read(piece))
        return True

    def _view(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = self.fakes.run(target, *args, **kwargs)
        except (RuntimeError, ValueError):
            if target not in (aten.view.default, aten._unsafe_view.default):
                raise
            # A fake tensor's strides may differ from the real one's, so they must not forbid a view.
            result = self.fakes.run(target, self.fakes.empty(args[0].shape, args[0].dtype), *args[1:])
        parent, value = self.alias_of(args[0]), self.fakes.value_of(result)
        rest = tuple([self._argument(argument) for argument in args[1:]])
        if target is aten.as_strided.default:
            parent = parent.root or parent
            rest = (self._argument(result.stride()), expression(result.storage_offset()), _memory_order(parent))
        base = parent.read(self.writer)
        if isinstance(result, Tensor):
            step = ViewStep(target, rest, value)
            return self.share(result, Alias(apply(self.writer, step, base), parent, step))
        node = self.writer.call(target, value, base, *rest)
        for index, item in enumerate(result):
            self.share(item, Alias(self.writer.item(node, index), parent, ViewStep(target, rest, value, index)))
        return result

    def _composite(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self:
            return target.decompose(*args, **kwargs)


@cache
def _handler(target: Any) -> Callable[..., Any]:
    schema = schema_of(target)
    if schema is None or target.namespace in _COLLECTIVES:
        raise Refusal(f"calls {target}, which cannot be part of a compiled graph")
    is_composite = target.has_kernel_for_dispatch_key(_COMPOSITE) and not target.has_kernel_for_dispatch_key(_CPU)
    if is_composite and any("Tensor" in str(result.type) for result in schema.returns):
        return RecordingMode._composite
    if schema.is_mutable:
        return record_mutation
    if not schema.returns and target.namespace != "profiler" and target not in _STATIC_CHECKS:
        raise Refusal(f"calls {target} for its side effect")
    return RecordingMode._view if target.is_view or target is aten._unsafe_view.default else RecordingMode._pure


def _has_rule(target: Any) -> bool:
    return target.namespace != "prims" and rules.has_rule(target)


def _tensors(value: Any) -> list[Tensor]:
    return [item for item in (value if isinstance(value, (tuple, list)) else [value]) if isinstance(item, Tensor)]


def _memory_order(root: Alias) -> list[int]:
    """The root's dimensions from the outermost in memory."""
    shape = root.node.meta["value"].shape
    order = sorted(range(len(shape)), key=lambda dim: -root.layout[dim])
    for position, dim in enumerate(order):
        dense = product(shape[inner] for inner in order[position + 1 :])
        if shape[dim] != 1 and product([expression(root.layout[dim])]) != dense:
            raise Refusal("calls as_strided on a tensor with gaps in its memory")
    return order
