"""Tensors that transformers makes from several stored ones, such as stacked experts, read by slice where it can be."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.base.errors import CheckpointError
from autopar.state.tensors.sources import Concatenated, Stacked, TensorSource, Transposed, read_whole


class ConverterInput(NamedTuple):
    key: str
    pattern: str
    """The converter's pattern that the key matches."""
    source: TensorSource


def converted(converter: Any, name: str, ingredients: list[ConverterInput], model: Any) -> dict[str, TensorSource]:
    """What a ``WeightConverter`` makes of the ingredients, under the model's names."""
    convert = functools.partial(_convert, converter, name, ingredients, model)
    try:
        made = convert(lambda source: torch.empty(source.shape, dtype=source.dtype, device="meta"))
    except RuntimeError as error:
        raise CheckpointError(
            f"Its {len(ingredients)} tensors from {ingredients[0].key!r} on do not make up {name!r}: {error}"
        ) from None
    if len(made) == 1:
        ((target, whole),) = made.items()
        if (source := _rearranged(converter, ingredients, tuple(whole.shape))) and source.shape == whole.shape:
            return {target: source}
    return {target: _ConvertedWhole(tuple(whole.shape), whole.dtype, target, convert) for target, whole in made.items()}


def _convert(
    converter: Any, name: str, ingredients: list[ConverterInput], model: Any, read: Callable[[TensorSource], Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern, source in ingredients:
        converter.add_tensor(name, key, pattern, functools.partial(read, source))
    results = converter.convert(name, model=model, config=model.config)
    return {target: value[0] if isinstance(value, list) else value for target, value in results.items()}


def _rearranged(converter: Any, ingredients: list[ConverterInput], shape: tuple[int, ...]) -> TensorSource | None:
    """``None`` unless the converter only stacks, concatenates and transposes."""
    from transformers import core_model_loading as loading

    lists = [[each.source for each in ingredients if each.pattern == pattern] for pattern in converter.source_patterns]
    lists = [sources for sources in lists if sources]
    for operation in converter.operations:
        flat = [source for sources in lists for source in sources]
        if type(operation) is loading.MergeModulelist:
            lists = [[Stacked(tuple(sources), operation.dim % (len(sources[0].shape) + 1))] for sources in lists]
        elif type(operation) is loading.Concatenate:
            lists = [[Concatenated(tuple(flat), operation.dim % len(flat[0].shape))]]
        elif type(operation) is loading.Transpose and len(flat) == 1:
            is_needless = getattr(operation, "check_dims", False) and flat[0].shape == shape
            lists = [flat if is_needless else [Transposed(flat[0], operation.dim0, operation.dim1)]]
        else:
            return None
    return lists[0][0] if [len(sources) for sources in lists] == [1] else None


@dataclass(frozen=True)
class _ConvertedWhole:
    shape: tuple[int, ...]
    dtype: torch.dtype
    name: str
    convert: Callable[[Callable[[TensorSource], Tensor]], dict[str, Tensor]]

    def read(self, start: Sequence[int], out: Tensor) -> None:
        box = tuple(slice(first, first + length) for first, length in zip(start, out.shape, strict=True))
        out.copy_(self.convert(read_whole)[self.name][box])
