"""``Gate``: what a model does between its experts' two products, recorded so that an operator can name it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.overrides import TorchFunctionMode

from autopar.base.compat.operators import schema_of, with_defaults
from autopar.base.compat.tracing import FakeTensorMode, TorchDispatchMode, disable_dispatch_modes

aten = torch.ops.aten

Layout: TypeAlias = Literal["single", "halves", "pairs", "whole"]
"""Which columns make one result: one, one of each half, two neighbours, or possibly all."""

GATES: dict[str, Gate] = {}
"""By name. Every rank traces the model, and so records the same ones."""

_ELEMENTWISE = (aten._to_copy.default, aten.detach.default, aten.scalar_tensor.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_ROW_WISE = (aten.native_layer_norm.default, aten._fused_rms_norm.default, aten._unsafe_view.default)


@dataclass(frozen=True)
class StepValue:
    """The gate's columns come first, then each tensor that a step makes."""

    number: int


class _GateCall(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Gate:
    layout: Layout
    steps: tuple[_GateCall, ...]
    result: StepValue
    dtype: torch.dtype
    made_bytes: int
    """What the steps allocate, for each element of the result."""

    @property
    def name(self) -> str:
        calls = (f"{step.target.__name__}{step.args}{step.kwargs or ''}" for step in self.steps)
        return f"{self.layout}: {', '.join(calls)} -> {self.result}".replace("StepValue(number=", "%(")

    def __call__(self, hidden: Tensor) -> Tensor:
        is_written = any(schema_of(step.target).is_mutable for step in self.steps)
        slots = [part.clone() if is_written else part for part in columns(hidden, self.layout)]
        for target, args, kwargs in self.steps:
            args, kwargs = fx.node.map_aggregate((args, kwargs), partial(_filled, slots))  # type: ignore[misc]
            slots += _tensors(target(*args, **kwargs))
        return slots[self.result.number].to(hidden.dtype)


def columns(hidden: Tensor, layout: Layout) -> list[Tensor]:
    if layout == "halves":
        return list(hidden.unflatten(1, (2, hidden.shape[1] // 2)).unbind(1))
    return list(hidden.unflatten(1, (hidden.shape[1] // 2, 2)).unbind(2)) if layout == "pairs" else [hidden]


def record(
    function: Callable[[Tensor], Tensor], width: int, result_width: int, dtype: torch.dtype, device: Any = "cpu"
) -> str | None:
    """The name of the gate that ``function`` is. It runs on rows that have neither values nor a known number.

    ``None`` if it asks for either, has parameters, random numbers or a derivative of its own, or mixes rows.
    """
    with disable_dispatch_modes(), torch.enable_grad(), _ProbeMode(shape_env=(sizes := ShapeEnv())) as mode:
        mode.cache_enabled = False  # Its entries would cost more than the calls, and end with the probe.
        probe = torch.empty(sizes.create_unbacked_symint(), width, dtype=dtype, device=device)
        try:
            with torch.autocast("cuda" if probe.is_cuda else "cpu", enabled=False):
                gate = _record(function, probe, result_width)
        except (_Unrecordable, RuntimeError):  # The caller runs it as it is, and so gets any error of its own.
            return None
    return None if gate is None else GATES.setdefault(gate.name, gate).name


class _ProbeMode(FakeTensorMode):
    pass


def is_probe(x: Tensor) -> bool:
    """A gate is replayed under autograd, so it must be recorded in torch's own operators."""
    return isinstance(getattr(x, "fake_mode", None), _ProbeMode)


class _Unrecordable(Exception):
    pass


class _GateRecorder(TorchDispatchMode):
    def __init__(self, probe: Tensor) -> None:
        super().__init__()
        self.calls: list[tuple[_GateCall, list[Tensor]]] = []
        self._known = {id(probe)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        step = _GateCall(func, args, kwargs or {})
        is_plain = torch.is_grad_enabled() and torch.Tag.nondeterministic_seeded not in func.tags
        if not is_plain or any(id(tensor) not in self._known for tensor in _tensors(step[1:])):
            raise _Unrecordable
        result = func(*args, **step.kwargs)
        if not (made := _tensors(result)) or torch.Tag.dynamic_output_shape in func.tags:
            raise _Unrecordable
        self.calls.append((step, made))
        self._known.update(map(id, made))
        return result


class _WithoutAutograd(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) in (Tensor.requires_grad, Tensor.grad_fn):
            raise _Unrecordable
        return func(*args, **(kwargs or {}))


def _record(function: Callable[[Tensor], Tensor], probe: Tensor, width: int) -> Gate | None:
    with _GateRecorder(probe) as recorder, _WithoutAutograd():
        result = function(probe)
    if not isinstance(result, Tensor) or not _has_rows(result, probe, width) or _mixes_rows(recorder.calls, probe):
        return None
    layouts: tuple[Layout, ...] = ("halves", "pairs") if probe.shape[1] == 2 * width else ("single",)
    return next(filter(None, (_as_gate(recorder.calls, probe, result, layout) for layout in (*layouts, "whole"))), None)


def _has_rows(x: Tensor, probe: Tensor, *width: int) -> bool:
    """And only the given other size, if there is one."""
    return x.ndim > 0 and statically_known_true(x.shape[0] == probe.shape[0]) and (not width or x.shape[1:] == width)


def _mixes_rows(calls: list[tuple[_GateCall, list[Tensor]]], probe: Tensor) -> bool:
    """False if all that comes from the probe keeps its rows first, and no call works along them."""
    derived = {id(probe)}
    for (target, args, kwargs), made in calls:
        operands = [x for x in _tensors((args, kwargs)) if id(x) in derived]
        if not operands:
            continue
        derived.update(map(id, made))
        named = zip(schema_of(target).arguments, with_defaults(target, args, kwargs), strict=True)
        dims = [dim for name, x in named if name.name in ("dim", "dims") for dim in (x if isinstance(x, list) else [x])]
        is_across = bool(dims) and all(dim is not None and dim % operands[0].ndim for dim in dims)
        is_known = (
            (target.is_view and target is not aten.as_strided.default)
            or torch.Tag.pointwise in target.tags
            or target in (*_ELEMENTWISE, *_ROW_WISE)
        )
        if not (is_known or is_across) or not all(_has_rows(x, probe) for x in made):
            return True
    return False


def _as_gate(calls: list[tuple[_GateCall, list[Tensor]]], probe: Tensor, result: Tensor, layout: Layout) -> Gate | None:
    """``None`` unless the calls only cut the probe into the layout's columns, and work on those elementwise."""
    parts = columns(probe, layout)
    places = {_place(part): StepValue(number) for number, part in enumerate(parts)}
    slots = {id(probe): places.get(_place(probe))}
    steps, count, made_bytes, width = [], len(parts), 0, result.shape[1]

    def number(argument: Any) -> Any:
        if isinstance(argument, torch.SymInt):
            raise _Unrecordable
        if isinstance(argument, Tensor):
            return slots[id(argument)]
        return torch.device("cpu") if isinstance(argument, torch.device) else argument

    for (target, args, kwargs), made in calls:
        is_cut = target.is_view and target is not aten.detach.default
        if layout != "whole" and is_cut and slots[id(args[0])] in (None, *places.values()):
            slots.update({id(view): places.get(_place(view)) for view in made})
            continue
        is_elementwise = torch.Tag.pointwise in target.tags or target in _ELEMENTWISE
        if layout != "whole" and not (is_elementwise and all(not x.ndim or _has_rows(x, probe, width) for x in made)):
            return None
        if any(slots[id(tensor)] is None for tensor in _tensors((args, kwargs))):
            return None
        if target in _RESHAPES and _has_rows(made[0], probe):
            args = args[0], [-1, *made[0].shape[1:]]
        numbered: Any = fx.node.map_aggregate((args, kwargs), number)
        steps.append(_GateCall(target, *numbered))
        slots.update({id(tensor): StepValue(count + index) for index, tensor in enumerate(made)})
        count += len(made)
        made_bytes += 0 if target.is_view else sum(math.prod(x.shape[1:]) * x.itemsize for x in made if x.ndim)
    slot = slots.get(id(result))
    return None if slot is None else Gate(layout, tuple(steps), slot, probe.dtype, -(-made_bytes // max(width, 1)))


def _place(view: Tensor) -> tuple[Any, ...]:
    return str(view.shape), str(view.stride()), str(view.storage_offset())


def _filled(slots: list[Tensor], argument: Any) -> Any:
    if isinstance(argument, StepValue):
        return slots[argument.number]
    return slots[0].device if isinstance(argument, torch.device) else argument


def _tensors(nested: Any) -> list[Tensor]:
    found: list[Any] = []
    fx.node.map_aggregate(nested, found.append)
    return [item for item in found if isinstance(item, Tensor)]
