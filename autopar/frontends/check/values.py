"""The tensors in a model's inputs and outputs, and one rank's rows of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autopar.frontends.api import as_arguments
from autopar.frontends.check.differences import distance
from autopar.frontends.integrations.huggingface.inputs import input_hints
from autopar.ir import tree
from autopar.runtime.batch.spec import InputRoles, RankInputs


class RowRange(NamedTuple):
    start: int
    length: int
    total: int


def named_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Other objects than dataclasses, such as a cache, are left closed."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value):
        for name, child in tree.entries(value).items():
            yield from named_tensors(child, f"{path}.{name}" if path else str(name))


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    leaves, structure = tree.flatten(value)
    return tree.unflatten(structure, list(map(function, leaves)))


def own_inputs(
    module: nn.Module, inputs: Any, rank: int, ranks: int, batch_dims: Mapping[str, int | None] | None
) -> tuple[Any, RowRange]:
    """What one rank passes under ``batch="local"``. Where the rows do not divide, the last ranks get more.

    An input with a count of its own, such as pictures' patches, is cut in proportion to the rows.
    """
    leaves, structure = tree.flatten(as_arguments(inputs))
    roles = InputRoles(module, input_hints(module), batch_dims)
    spec = roles.infer(tree.input_names(module.forward, structure), [RankInputs(tuple(x.shape for x in leaves))])
    total, pieces = spec.counts[0], {}
    start, end = total * rank // ranks, total * (rank + 1) // ranks
    for index, dim in (spec.dims | spec.ragged_dims).items():
        first, last = (leaves[index].shape[dim] * row // total for row in (start, end))
        pieces[id(leaves[index])] = leaves[index].narrow(dim, first, last - first).clone()
    return map_tensors(lambda tensor: pieces.get(id(tensor), tensor), inputs), RowRange(start, end - start, total)


def row_picker(actual: Tensor, expected: Tensor, rows: RowRange) -> Callable[[Tensor], Tensor]:
    """The function that takes a rank's rows out of tensors shaped like the whole output ``expected``.

    Rows may be one factor of a dimension, as in (batch * sequence). The factoring that fits ``actual`` best is taken.
    """
    dims = [dim for dim, (a, b) in enumerate(zip(actual.shape, expected.shape, strict=False)) if a != b]
    if (
        actual.ndim != expected.ndim
        or len(dims) != 1
        or actual.shape[dims[0]] * rows.total != (expected.shape[dims[0]] * rows.length)
    ):
        return lambda tensor: tensor
    dim, rest = dims[0], expected.shape[dims[0]] // rows.total

    def picker(outer: int) -> Callable[[Tensor], Tensor]:
        index = torch.arange(expected.shape[dim], device=expected.device).view(outer, rows.total, -1)
        return lambda tensor: tensor.index_select(dim, index.narrow(1, rows.start, rows.length).flatten())

    pickers = [picker(outer) for outer in range(1, rest + 1) if rest % outer == 0]
    return min(pickers, key=lambda pick: distance(actual.detach(), pick(expected)), default=lambda tensor: tensor)
