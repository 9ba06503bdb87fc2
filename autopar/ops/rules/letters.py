"""Helpers that rules share: arguments by name, and letters for whole tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any, TypeAlias

import torch

from autopar.base.compat.operators import schema_of
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Shape
from autopar.ops.kernels import shares
from autopar.ops.rules.rule import Call, Dims, Local, LocalCall

aten = torch.ops.aten
Letters: TypeAlias = tuple[Sequence[Dims], Sequence[Dims]]


def ops(names: str) -> list[Any]:
    """The ATen overloads ``"sum.dim_IntList mm"`` that this release of torch has. A bare name is the default one."""
    found = []
    for name in names.split():
        packet, _, overload = name.partition(".")
        found.append(getattr(getattr(aten, packet, None), overload or "default", None))
    return [op for op in found if op is not None]


@cache
def parameters(target: Any) -> dict[str, tuple[int, Any]]:
    """The position and default value of each of an operator's parameters."""
    return {each.name: (index, each.default_value) for index, each in enumerate(schema_of(target).arguments)}


def argument(call: Call, name: str, given: Call | Local | None = None) -> Any:
    """The value of a parameter in ``call``, or in a rank's view of it; ``None`` if the operator has no such one."""
    given = given or call
    if name not in parameters(call.target):
        return None
    index, default = parameters(call.target)[name]
    return given.args[index] if index < len(given.args) else given.kwargs.get(name, default)


def with_arguments(local: Local, **changes: Any) -> LocalCall:
    """The operator's own call with some arguments replaced."""
    args, kwargs = list(local.args), dict(local.kwargs)
    for name, value in changes.items():
        index = parameters(local.call.target)[name][0]
        if index < len(args):
            args[index] = value
        else:
            kwargs[name] = value
    return local.call.target, tuple(args), kwargs


def on_contiguous(local: Local, **changes: Any) -> LocalCall:
    """The same, for kernels that refuse or misread operands with other strides."""
    target, args, kwargs = with_arguments(local, **changes)
    return shares.on_contiguous, (target, *args), kwargs


def operand_names(call: Call) -> list[str]:
    """The parameter that each operand is passed as."""
    names = []
    for name, value in [*zip(parameters(call.target), call.args, strict=False), *call.kwargs.items()]:
        names += [name for item in (value if isinstance(value, list | tuple) else [value]) if is_tensor(item)]
    return names


def positions(call: Call, *names: str) -> list[int]:
    """The numbers of the operands passed as ``names``."""
    return [index for index, name in enumerate(operand_names(call)) if name in names]


def by_name(call: Call, operands: Mapping[str, Dims], results: Sequence[Dims | None]) -> Letters:
    """An equation from the letters of named parameters. Other operands, and results given as ``None``, are whole."""
    named = zip(operand_names(call), call.operands, strict=True)
    return (
        [operands.get(name, whole(meta)) for name, meta in named],
        [
            whole(meta) if meta is None or dims is None else dims
            for meta, dims in zip(call.results, results, strict=False)
        ],
    )


def is_tensor(value: Any) -> bool:
    return isinstance(value, TensorMeta)


def can_be_summed(dtype: torch.dtype) -> bool:
    """Whether ranks may hold summands of this dtype: narrower ones would overflow, or have no collectives."""
    return dtype.itemsize >= 4 or dtype in (torch.float16, torch.bfloat16)


def result(call: Call, index: int = 0) -> TensorMeta:
    meta = call.results[index]
    assert meta is not None
    return meta


def whole(meta: TensorMeta | None) -> Dims:
    return ((),) * meta.ndim if meta else ()


def unsplit(call: Call) -> Letters:
    """The equation that splits nothing."""
    return [whole(meta) for meta in call.operands], [whole(meta) for meta in call.results]


def free(shape: Shape, but: Iterable[int] = (), prefix: str = "d") -> Dims:
    """A letter for each dimension, but for those listed and those of size 0 or 1."""
    kept = {dim % len(shape) for dim in but} if shape else ()
    return tuple(() if dim in kept or size in (0, 1) else (f"{prefix}{dim}",) for dim, size in enumerate(shape))


def broadcast(dims: Dims, meta: TensorMeta | None) -> Dims:
    """The letters of a tensor that broadcasts to one with ``dims``."""
    if meta is None:
        return ()
    aligned = (((),) * meta.ndim + dims)[len(dims) :]
    return tuple(() if size == 1 else letters for letters, size in zip(aligned, meta.shape, strict=True))


def broadcasting(call: Call, dims: Dims) -> Letters:
    """For tensors that all broadcast to one with ``dims``."""
    return [broadcast(dims, meta) for meta in call.operands], [broadcast(dims, meta) for meta in call.results]


def common_shape(metas: Iterable[TensorMeta]) -> Shape:
    """The one that they broadcast to."""
    columns = zip_longest(*(reversed(meta.shape) for meta in metas), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


def leading(dims: Dims, meta: TensorMeta | None) -> Dims:
    """The letters of a tensor that starts with ``dims`` and is whole after them."""
    return (dims + whole(meta))[: meta.ndim] if meta else ()


def without(dims: Dims, dropped: Iterable[int]) -> Dims:
    gone = {dim % len(dims) for dim in dropped} if dims else ()
    return tuple(letters for dim, letters in enumerate(dims) if dim not in gone)


def replaced(dims: Dims, dim: int, letters: tuple[str, ...]) -> Dims:
    return tuple(letters if index == dim % len(dims) else old for index, old in enumerate(dims))


def letters_of(dims: Dims) -> list[str]:
    return [letter for letters in dims for letter in letters]


def along(call: Call, dims: Iterable[int]) -> Letters:
    """For tensors that line up with operand 0, all whole along ``dims``. Those of lower rank lack these dimensions."""
    dims = list(dims)
    kept = free(call.operands[0].shape, but=dims)

    def fit(meta: TensorMeta | None) -> Dims:
        if meta is None or meta.ndim == 0:
            return ()
        return broadcast(kept if meta.ndim >= len(kept) else without(kept, dims), meta)

    return [fit(meta) for meta in call.operands], [fit(meta) for meta in call.results]


def batched(call: Call, count: int) -> Letters:
    """For tensors that share their first ``count`` dimensions and are whole after them."""
    dims = free(call.operands[0].shape[: max(count, 0)])
    return [leading(dims, meta) for meta in call.operands], [leading(dims, meta) for meta in call.results]


def sized(name: str) -> Any:
    """The ``local`` of an operator whose parameter ``name`` is the shape of its result."""
    return lambda local: with_arguments(local, **{name: list(local.result_shape())})


def equation_of(operands: list[str], results: list[str]) -> str:
    return f"{', '.join(operands)} -> {', '.join(results)}"


def present(*pairs: tuple[object, str]) -> list[str]:
    """The letters of those optional tensors that the call has."""
    return [letters for tensor, letters in pairs if tensor is not None]


def row_letters(x: TensorMeta) -> str:
    return " ".join(f"r{dim}" for dim in range(x.ndim - 1))


def from_own_start(local: Local) -> LocalCall:
    return local.call.target, (*local.args[:-1], local.args[-1] + local.offset("v")), {}
