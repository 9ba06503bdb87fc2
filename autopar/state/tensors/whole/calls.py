"""``OperatorCall``: an operator with its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from autopar.base.compat.tensors import signature_of
from autopar.base.tensors import map_tensors, tensors_in

_ELEMENTWISE = {
    *("copy", "clone", "_to_copy", "_pin_memory", "zero", "fill", "masked_fill", "where", "lerp", "floor_divide"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "eq", "ne", "lt", "le", "gt", "ge", "abs", "sign"),
}
"""Those that torch's tags miss in some overload."""
_NOT_ELEMENTWISE = {"_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm"}


class OperatorCall:
    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.name, self.is_elementwise, self.is_random = _facts(operator)
        names, written = signature_of(operator)
        if self.name.endswith("_batch_norm") and not written:
            written = ("running_mean", "running_var")
        self.named: dict[str, Any] = dict(zip(names, args, strict=False), **kwargs)
        self.tensors: list[Any] = tensors_in(self.named)
        self.written: list[Any] = tensors_in([self.named.get(name) for name in written])

    def run(self, replace: Callable[[Any], Any], **changes: Any) -> Any:
        """The operator's result with every tensor replaced. Where it returns a replacement, the tensor comes back."""
        made = {id(tensor): replace(tensor) for tensor in {id(tensor): tensor for tensor in self.tensors}.values()}
        args, kwargs = map_tensors(lambda tensor: made[id(tensor)], (self.args, self.kwargs))
        given = {id(made[id(tensor)]): tensor for tensor in self.written}
        return map_tensors(lambda tensor: given.get(id(tensor), tensor), self.operator(*args, **kwargs | changes))


@functools.cache
def _facts(operator: Any) -> tuple[str, bool, bool]:
    name, tags = operator.overloadpacket.__name__, operator.tags
    is_random = torch.Tag.nondeterministic_seeded in tags
    is_foreach = name.startswith("_foreach_") and name not in _NOT_ELEMENTWISE
    is_listed = operator.namespace == "aten" and name.removesuffix("_") in _ELEMENTWISE
    is_tagged = torch.Tag.pointwise in tags and torch.Tag.data_dependent_output not in tags
    return name, (is_foreach or is_listed or is_tagged) and not is_random, is_random
