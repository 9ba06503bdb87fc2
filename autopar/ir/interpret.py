"""Walking a joint graph, and running its calls on whole, real tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import fx
from torch.fx.node import map_aggregate

from autopar.ir.layout.sizes import Hints, evaluate

T = TypeVar("T")


def reachable(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """The starts and all that follows from them, each once, depth first."""
    seen, pending = set(), list(starts)
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            yield each
            pending += following(each)


def ancestors(nodes: Iterable[fx.Node], known: Iterable[fx.Node] = ()) -> list[fx.Node]:
    """``nodes`` and all that they are computed from, up to but without ``known``, in graph order."""
    stop = set(known)
    return sorted(set(reachable(nodes, lambda node: () if node in stop else node.all_input_nodes)) - stop)


def map_instances(argument: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """A call's argument with ``function`` applied to each instance of ``kind``, in new lists that a call may empty."""
    if isinstance(argument, kind):
        return function(argument)
    if isinstance(argument, list):
        return [map_instances(item, kind, function) for item in argument]
    if type(argument) is tuple:
        return tuple(map_instances(item, kind, function) for item in argument)
    if isinstance(argument, dict):
        return {key: map_instances(item, kind, function) for key, item in argument.items()}
    return argument


def run(nodes: Iterable[fx.Node], values: dict[fx.Node, Any], hints: Hints) -> None:
    """Add the value of each call among ``nodes`` to ``values``, which holds the placeholders'."""

    def fetch(argument: Any) -> Any:
        return values[argument] if isinstance(argument, fx.Node) else evaluate(argument, hints)

    for node in nodes:
        if node.op == "placeholder":
            continue
        target: Any = torch.reshape if node.target is torch.ops.aten.view.default else node.target
        args: Any = map_aggregate(node.args, fetch)
        kwargs: Any = map_aggregate(node.kwargs, fetch)
        values[node] = args[0][args[1]] if target is operator.getitem else target(*args, **kwargs)
