"""In-place operators, recorded as their pure twins followed by a write."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from autopar.base.compat.operators import schema_of
from autopar.capture.blame import Refusal
from autopar.capture.recorder import Recorder

aten = torch.ops.aten

_TWINS = {
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.__iand__.Tensor: aten.bitwise_and.Tensor,
    aten.__ior__.Tensor: aten.bitwise_or.Tensor,
    aten.__ixor__.Tensor: aten.bitwise_xor.Tensor,
    aten.__ilshift__.Scalar: aten.__lshift__.Scalar,
    aten.__irshift__.Scalar: aten.__rshift__.Scalar,
}
_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def _signature(target: Any, ignored: tuple[str, ...] = ()) -> list[tuple[str, str]]:
    arguments = (a for a in schema_of(target).arguments if not a.is_out and not (a.kwarg_only and a.name in ignored))
    return [(argument.name if argument.kwarg_only else "", str(argument.type)) for argument in arguments]


@cache
def _pure_twin(target: Any) -> Any:
    if target in _TWINS:
        return _TWINS[target]
    name = target.__name__.split(".")[0].removesuffix("_")
    for ignored in ((), _FACTORY_OPTIONS):
        for candidate in (f"{name}_functional", name):
            packet = getattr(getattr(torch.ops, target.namespace), candidate, None)
            if packet:
                for overload in packet.overloads():
                    twin = getattr(packet, overload)
                    if not schema_of(twin).is_mutable and _signature(twin, ignored) == _signature(target, ignored):
                        return twin
    raise Refusal(f"calls {target}, which writes to its arguments and has no pure form")


def record_mutation(recorder: Recorder, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in target.tags:
        return _record_in_place_view(recorder, target, args, kwargs)
    schema = schema_of(target)
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written: list[Any] = [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    outs = [argument.name for argument in schema.arguments if argument.is_out]
    returned = recorder.call(_pure_twin(target), *args, **{k: v for k, v in kwargs.items() if k not in outs})
    results = returned if isinstance(returned, tuple) else (returned,)
    # The twin returns the operator's own new results first, then the new value of each argument written.
    fresh = len(results) - len(written)
    for old, new in zip(written, results[fresh:], strict=True):
        if isinstance(old, list):
            for pair in zip(old, new, strict=True):
                recorder.write(*pair)
        elif outs and statically_known_true(old.numel() == 0):
            recorder.fakes.measure(aten.resize_.default(old, new.shape))
            recorder.hold(old, recorder.read(recorder.call(aten.copy.default, old, new)))
        elif old is not None:
            recorder.write(old, new)
    values = (*results[:fresh], *written)[: len(schema.returns)]
    return values if len(values) > 1 else next(iter(values), None)


def _record_in_place_view(recorder: Recorder, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    if target is aten.resize_.default and statically_known_true(tensor.numel() == 0):
        recorder.fakes.measure(target(*args, **kwargs))
        return recorder.hold(tensor, recorder.read(recorder.call(aten.empty_like.default, tensor)))
    if target.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_):
        raise Refusal(f"changes the memory of a tensor with {target}")
    view = recorder.call(_pure_twin(target), *args, **kwargs)
    recorder.fakes.measure(target(*args, **kwargs))
    return recorder.share(tensor, recorder.alias_of(view))
