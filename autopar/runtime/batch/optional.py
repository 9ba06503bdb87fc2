"""Inputs that only some ranks pass, such as pictures. The others get an empty tensor in their place."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autopar.base.errors import RankMismatchError
from autopar.runtime.batch.spec import InputRoles, RankInputs
from autopar.runtime.call import Invocation


class RankCall(NamedTuple):
    """What one rank tells the others about its call."""

    names: Sequence[str]
    kinds: Sequence[tuple[torch.dtype, int, bool]]
    """As ``CallKey.leaves``."""
    description: str
    inputs: RankInputs


def completed(
    call: Invocation[Any], ranks: Sequence[RankCall], roles: InputRoles, rows: int
) -> tuple[tuple[Any, Any], list[str]]:
    """The arguments, and the optional inputs' names. Every rank enters those anew, so that they have one order."""
    own, arguments = dict(zip(call.kind.names, call.leaves, strict=True)), (call.args, call.kwargs)
    examples: dict[str, Any] = {}
    for rank in ranks:
        dims = roles.declared_dims(rank.names, rank.inputs.shapes)
        examples.update((n, (rank.kinds[i], rank.inputs.shapes[i], dims.get(i))) for i, n in enumerate(rank.names))
    optional = [name for name in examples if any(name not in rank.names for rank in ranks)]
    for name in optional:
        (dtype, _, needs), shape, dim = examples[name]
        if roles.hint(name).is_zero_if_absent:
            shape = next((x.shape for x in call.leaves if x.ndim == len(shape) and len(x) == rows), shape)
        elif dim is None:
            passes = [name in rank.names for rank in ranks]
            raise RankMismatchError(
                f"Ranks differ in the arguments: rank {passes.index(True)} passes {name}, and rank "
                f"{passes.index(False)} does not. If each rank has its own number of these, such as pictures, say "
                f'so with batch_dims={{"{name}": 0}}.'
            )
        shape = [0 if d == dim else size for d, size in enumerate(shape)]
        tensor = own[name] if name in own else torch.zeros(shape, dtype=dtype, requires_grad=needs)
        arguments = _with_argument(roles.module, *arguments, name.split("."), tensor)
    return arguments, optional


def _with_argument(module: nn.Module, args: Any, kwargs: Any, path: Sequence[str], tensor: Tensor) -> Any:
    parameters = inspect.signature(module.forward).parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if path[0] in positional[: len(args)]:
        position = positional.index(path[0])
        if len(path) > 1 or position < len(args) - 1:
            return _with(args, [str(position), *path[1:]], tensor), kwargs
        args = args[:-1]
    return (_with(args, path[1:], tensor), kwargs) if path[0] == "args" else (args, _with(kwargs, path, tensor))


def _with(holder: Any, path: Sequence[str], tensor: Tensor) -> Any:
    """A copy of ``holder`` that has the tensor at this path."""
    if not path:
        return tensor
    key, rest = path[0], path[1:]
    if isinstance(holder, Mapping):
        changed: Any = copy.copy(holder) if isinstance(holder, MutableMapping) else dict(holder)
        changed[key] = _with(holder.get(key) if rest else changed.pop(key, None), rest, tensor)
    elif hasattr(holder, "_replace"):
        changed = holder._replace(**{key: _with(getattr(holder, key), rest, tensor)})
    elif isinstance(holder, tuple | list):
        changed = type(holder)(_with(x, rest, tensor) if str(i) == key else x for i, x in enumerate(holder))
    elif (changed := copy.copy(holder)) is not None:
        object.__setattr__(changed, key, _with(getattr(holder, key, None), rest, tensor))
    return changed
