"""Which outputs backward starts from, and what autograd's graph says about them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from autopar.ir.interpret import reachable


def guess_tangents(outputs: Sequence[Tensor], names: Sequence[str]) -> set[int]:
    needy = [index for index, tensor in enumerate(outputs) if tensor.requires_grad]
    scalars = [index for index in needy if outputs[index].ndim == 0]
    depth = min((names[index].count(".") for index in needy), default=0)
    outermost = [index for index in needy if names[index].count(".") == depth]
    return set([index for index in needy if names[index] == "loss"] or scalars or outermost)


def feeders(outputs: Sequence[Tensor]) -> dict[int, tuple[int, ...]]:
    """For each output, the nearest other outputs that it was computed from."""
    edges = {edge_of(tensor): index for index, tensor in enumerate(outputs) if tensor.requires_grad}
    if len(edges) < 2:
        return {}
    found = {index: sorted(edges[met] for met in _met(edge[0].next_functions, edges)) for edge, index in edges.items()}
    return {index: tuple(others) for index, others in found.items() if others}


def reached(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[int]:
    """The positions of the leaves that some output's gradient would flow to."""
    edges = {edge_of(leaf): position for position, leaf in enumerate(leaves)}
    starts = [edge_of(tensor) for tensor in outputs if tensor.requires_grad and leaves]
    return sorted(edges[edge] for edge in _met(starts, edges))


def edge_of(tensor: Tensor) -> tuple[Any, int]:
    return get_gradient_edge(tensor)[:2]


def _met(starts: Sequence[tuple[Any, int]], goals: Container[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
    edges = reachable(starts, lambda edge: () if edge[0] is None or edge in goals else edge[0].next_functions)
    return (edge for edge in edges if edge in goals)


def end_at(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> bool:
    """Whether the outputs' gradients flow to no other leaves than these."""
    ends, starts = {None, *(edge_of(leaf)[0] for leaf in leaves)}, [edge_of(output)[0] for output in outputs]
    nodes = reachable(starts, lambda node: () if node in ends else (earlier for earlier, _ in node.next_functions))
    return all(node in ends or node.next_functions for node in nodes)
