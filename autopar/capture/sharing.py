"""Tensors that share memory in one process share it after a compiled call.

A graph's outputs are all new memory. One that forward made as a view of an input, of a buffer or of another output is
therefore made again, from that tensor as the caller has it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from autopar.base.compat.tensors import base_of
from autopar.capture.aliases import RESHAPES, Alias
from autopar.capture.gradients import edge_of
from autopar.capture.symbols import meta_of
from autopar.ir.layout.sizes import Hints, Shape, evaluate

aten = torch.ops.aten


@dataclass(frozen=True)
class OutputView:
    """How to make an output from its base."""

    output: int
    base: int
    is_of_output: bool
    """Otherwise ``base`` is the position of an object that the call did not make."""
    base_shape: Shape
    steps: Sequence[tuple[Any, Any, int | None]]
    whole_dims: Container[int]
    """The base's dimensions that no step touches, so that a rank's own rows there do as well as all."""
    is_detached: bool

    def settled(self, settle: Callable[[Any], Any]) -> OutputView:
        steps = [(target, map_aggregate(args, settle), index) for target, args, index in self.steps]
        return replace(self, base_shape=tuple(map(settle, self.base_shape)), steps=steps)

    def of(self, base: Tensor, copy: Tensor, values: Hints) -> Tensor:
        """The view; or the graph's ``copy``, if the base is laid out so that there is no such view."""
        pairs = enumerate(zip(base.shape, self.base_shape, strict=True))
        if type(base) is not Tensor or any(
            a != evaluate(b, values) and d not in self.whole_dims for d, (a, b) in pairs
        ):
            return copy
        view = base.detach() if self.is_detached else base if self.steps else aten.alias.default(base)
        try:
            for target, args, index in self.steps:
                view = target(view, *map_aggregate(args, lambda size: evaluate(size, values)))
                view = view if index is None else view[index]
        except RuntimeError:
            return copy
        return view if (view.shape, view.dtype, view.device) == (copy.shape, copy.dtype, copy.device) else copy


class Views:
    def __init__(self, alias_of: Callable[[Tensor], Alias]) -> None:
        self._alias_of = alias_of

    def shared_bases(self, outputs: Sequence[Tensor], known: Iterable[Tensor]) -> list[Tensor]:
        """The tensors that must leave the call too, because outputs overlap within them."""
        groups: dict[Tensor, list[Tensor]] = {}
        for output in outputs:
            if (base := base_of(output)) is not None:
                groups.setdefault(base, []).append(output)
        aliases = set(map(self._alias_of, (*outputs, *known)))
        for views in groups.values():
            views[:] = [view for view in views if aliases.isdisjoint(list(_lineage(self._alias_of(view)))[1:])]
        return [
            base
            for base, views in groups.items()
            if len(views) > 1 and statically_known_true(sum(view.numel() for view in views) > base.numel())
        ]

    def find(self, outputs: Sequence[Tensor], known: Mapping[int, Tensor], kept: Container[int]) -> list[OutputView]:
        """``known`` are the inputs and buffers by position. The outputs in ``kept`` must stay the graph's own."""
        bases = {self._alias_of(tensor): (position, False, tensor) for position, tensor in known.items()}
        depths = [(len(list(_lineage(self._alias_of(x)))), not x.requires_grad, i) for i, x in enumerate(outputs)]
        views = []
        for _, _, index in sorted(depths):
            output = outputs[index]
            lineage = list(_lineage(self._alias_of(output)))
            depth = next((depth for depth, alias in enumerate(lineage) if alias in bases), None)
            if depth is not None and index not in kept:
                position, is_output, base = bases[lineage[depth]]
                if _can_repeat(output, base, lineage[:depth]):
                    views.append(self._view(index, output, position, is_output, base, lineage[:depth]))
            bases.setdefault(lineage[0], (index, True, output))
        return views

    def _view(
        self, index: int, output: Tensor, at: int, is_output: bool, base: Tensor, path: list[Alias]
    ) -> OutputView:
        steps: list[Any] = [alias.step for alias in reversed(path)]
        calls = [
            (aten.view.default, (list(step.value.shape),), None)
            if step.target in RESHAPES
            else (step.target, step.args, step.index)
            for step in steps
        ]
        has_sizes = any(target in (aten.view.default, aten.expand.default) for target, _, _ in calls)
        kept = set() if has_sizes else set(_extents(output))
        whole = {dim for dim, extent in enumerate(_extents(base)) if extent in kept}
        return OutputView(index, at, is_output, meta_of(base).shape, calls, whole, not output.requires_grad)


def _lineage(alias: Alias | None) -> Iterator[Alias]:
    while alias is not None:
        yield alias
        alias = alias.parent


def _extents(tensor: Tensor) -> list[str]:
    return list(map(str, zip(tensor.shape, tensor.stride(), strict=True)))


def _can_repeat(output: Tensor, base: Tensor, path: Sequence[Alias]) -> bool:
    """A custom function or a hook on the way may hand a view's gradient on changed."""
    if any(alias.step is not None and alias.step.target is aten.as_strided.default for alias in path):
        return False
    if not output.requires_grad:
        return True
    if not base.requires_grad or any(alias.is_hooked for alias in path):
        return False
    edge, goal = edge_of(output), edge_of(base)
    for _ in range(len(path) + 2):
        if edge == goal or edge[0] is None or isinstance(edge[0], torch.autograd.function.BackwardCFunction):
            break
        edge = edge[0].next_functions[0] if len(edge[0].next_functions) == 1 else (None, 0)
    return edge == goal


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two real tensors have an element in common."""
    if any(type(x) is not Tensor or x.is_meta or not x.numel() for x in (a, b)) or a.device != b.device:
        return False
    (start, end), (other_start, other_end) = _span(a), _span(b)
    if end <= other_start or other_end <= start or a.itemsize != b.itemsize:
        return start < other_end and other_start < end
    first = min(start, other_start)
    marks = torch.zeros((max(end, other_end) - first) // a.itemsize, dtype=torch.bool, device="cpu")
    sizes = [size if stride else 1 for size, stride in zip(a.shape, a.stride(), strict=True)]
    marks.as_strided(sizes, a.stride(), (start - first) // a.itemsize).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), (other_start - first) // a.itemsize).any())


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
