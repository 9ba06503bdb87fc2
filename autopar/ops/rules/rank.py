"""The calls that one rank makes under an option."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autopar.base.compat.operators import schema_of
from autopar.ir.layout.sizes import Size
from autopar.ops.rules.algorithm import Expansion, Part
from autopar.ops.rules.rule import Call, Local, LocalCall, Rule


def borders_of(local: Local, letter: str, length: Size) -> list[Size]:
    """Where each rank's piece of a ``contiguous`` letter starts, and where the last ends."""
    axes, borders = local.axes(letter), []
    for place in itertools.product(*(range(local.mesh[axis]) for axis in axes)):
        moved = dict(zip(axes, place, strict=True))
        borders.append(local.at(tuple(moved.get(*pair) for pair in enumerate(local.coordinate))).offset(letter))
    return [*borders, length]


def expand(view: Local, device: torch.device) -> Expansion:
    """The calls that one rank makes: the option's algorithm, or else the local call alone."""

    def own() -> Part:
        return Part(*local_call(view, device), tuple(view.results()), not _is_single(view.call), None)

    expansion = Expansion(own, device)
    add_parts = view.algorithm.expand if view.algorithm else view.rule.expand
    expansion.results = add_parts(view, expansion) if add_parts else expansion.add_own_call()
    return expansion


def local_call(view: Local, device: torch.device) -> LocalCall:
    """The call that one rank makes on its own pieces."""
    call, rule = view.call, view.rule
    function, args, kwargs = rule.local(view) if rule.local else (call.target, view.args, view.kwargs)
    if not call.operands and _takes_device(function):
        kwargs = {**kwargs, "device": device}
    lengths = list(view.split_sizes().values())
    if all(isinstance(length, int) and length > 0 for length in lengths) or accepts_empty(call, rule):
        return function, args, kwargs
    shapes = [meta and view.result_shape(i) for i, meta in enumerate(call.results)]
    dtypes = [meta.dtype if meta else None for meta in call.results]
    return _unless_empty(function, dtypes, _is_single(call), device), (lengths, shapes, *args), kwargs


def _takes_device(function: Any) -> bool:
    schema = schema_of(function)
    return schema is None or any(argument.name == "device" for argument in schema.arguments)


def _is_single(call: Call) -> bool:
    schema = schema_of(call.target)
    if schema is None:
        return len(call.results) == 1
    return len(schema.returns) == 1 and not isinstance(schema.returns[0].type, torch.ListType)


def accepts_empty(call: Call, rule: Rule) -> bool:
    target = call.target
    if rule.added:
        return target is not torch.ops.aten.convolution.default
    return (
        rule.view is not None
        or target is torch.ops.aten.mm.default
        or torch.Tag.pointwise in getattr(target, "tags", ())
    )


def _unless_empty(
    function: Callable[..., Any], dtypes: Sequence[torch.dtype | None], single: bool, device: torch.device
) -> Callable[..., Any]:
    def unless_empty(lengths: Sequence[int], shapes: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if math.prod(lengths):
            return function(*args, **kwargs)
        zeros = [
            dtype and torch.zeros(shape, dtype=dtype, device=device)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        return zeros[0] if single else zeros

    unless_empty.__name__ = f"{getattr(function, '__name__', 'call').split('.')[0]}_unless_empty"
    unless_empty.guards_empty = True  # type: ignore[attr-defined]
    return unless_empty
