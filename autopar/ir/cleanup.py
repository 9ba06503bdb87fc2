"""Passes that every other pass over a ``Joint`` needs: merging equal calls, and removing dead ones."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from autopar.base.compat.tracing import end_of
from autopar.ir.graph import Joint

aten = torch.ops.aten


def results(joint: Joint) -> set[fx.Node]:
    return {*joint.outputs, *joint.gradients.values(), *joint.updates.values()}


def rename_results(joint: Joint, renamed: Mapping[fx.Node, fx.Node]) -> None:
    joint.outputs[:] = [renamed.get(node, node) for node in joint.outputs]
    for table in (joint.gradients, joint.updates):
        table.update({key: renamed[node] for key, node in table.items() if node in renamed})


def merge_common(joint: Joint) -> None:
    """Keep the first of calls with equal arguments.

    A backward call merges into forward only if it is the model's own recomputation, which marks the forward call
    ``"checkpointed"``. Any other would keep a tensor alive that the model itself lets go.
    """
    first: dict[Any, fx.Node] = {}
    merged: dict[fx.Node, fx.Node] = {}
    rows = {node.meta["value"].shape[dim] for node, dim in joint.rows.items()} - {1}
    for node in list(joint.graph.nodes):
        # Merged, new tensors for the rows and for equally many positions would pass those off as one dimension.
        is_ambiguous = not node.all_input_nodes and not rows.isdisjoint(getattr(node.meta["value"], "shape", ()))
        if node.op == "placeholder" or (is_ambiguous and not node.meta.get("recomputed")):
            first.setdefault((_call_key(node), node.meta.get("backward", False)), node)
            continue
        key = _call_key(node)
        backward, recomputed = node.meta.get("backward", False), node.meta.pop("recomputed", False)
        twin = first.get((key, False)) if recomputed else None
        if twin is not None:
            twin.meta["checkpointed"] = True
        else:
            twin = first.setdefault((key, backward), node)
        if twin is not node:
            merged[node] = twin
            node.replace_all_uses_with(twin)
            joint.graph.erase_node(node)
    rename_results(joint, merged)
    _move_origins(joint, merged)


def _call_key(node: fx.Node) -> Any:
    return node.target, _key(node.args), _key(sorted(node.kwargs.items())), node.meta.get("random")


def _key(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple([_key(item) for item in value])
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but not as arguments.
    return (type(value), repr(value)) if isinstance(value, (bool, float, complex)) else value


def remove_dead(joint: Joint) -> None:
    """Remove the calls and constants that no result needs. Every call is pure: effects are ``joint.updates``."""
    needed = results(joint)
    order = list(joint.graph.nodes)
    dead = set()
    for node in reversed(order):
        if node.users or node in needed or (node.op == "placeholder" and node not in joint.constants):
            continue
        dead.add(node)
        joint.constants.pop(node, None)
        joint.sources.pop(node, None)
        joint.graph.erase_node(node)
    if dead:
        _move_origins(joint, _neighbours(order, dead))


def _neighbours(order: list[fx.Node], dead: set[fx.Node]) -> dict[fx.Node, fx.Node]:
    """For each dead call, the nearest live forward call, in the same module call if there is one next to it."""
    calls = [node for node in order if node.op != "placeholder"]
    found: dict[fx.Node, fx.Node] = {}
    for direction in (calls, calls[::-1]):
        live = None
        for node in direction:
            if node not in dead:
                live = live if node.meta.get("backward") else node
            elif live is not None and (node not in found or live.meta.get("modules") == node.meta.get("modules")):
                found[node] = live
    return found


def _move_origins(joint: Joint, moved: Mapping[fx.Node, fx.Node]) -> None:
    for node in joint.graph.nodes:
        if node.meta.get("origin") in moved:
            node.meta["origin"] = moved[node.meta["origin"]]


def base_name(target: Any) -> str:
    return "getitem" if target is operator.getitem else target.__name__.split(".")[0].strip("_")


def restore_contract(joint: Joint) -> None:
    """Restore the rest of a graph's contract after its calls have changed."""
    _separate_outputs(joint)
    _replace_lost_origins(joint)
    renumber(joint)


def _replace_lost_origins(joint: Joint) -> None:
    """Forward may have had no call at all, if it only returned a view of a parameter."""
    calls = [node for node in joint.graph.nodes if node.op != "placeholder"]
    forward = {node for node in calls if not node.meta.get("backward")}
    for node in calls:
        if node not in forward and node.meta.get("origin") not in forward:
            node.meta["origin"] = calls[0]


def _separate_outputs(joint: Joint) -> None:
    """Copies were dropped and equal calls merged, but each output must have memory of its own."""
    start = next(iter(joint.tangents.values()), end_of(joint.graph))
    taken: set[fx.Node] = set()
    for index, output in enumerate(joint.outputs):
        path = [output]
        while _is_view(path[-1]):
            path.append(path[-1].all_input_nodes[0])
        is_expanded = any(node.target is aten.expand.default for node in path)
        if path[-1].op == "placeholder" or is_expanded or path[-1] in taken:
            with joint.graph.inserting_before(start):
                copy = joint.graph.call_function(
                    aten.clone.default, (output,), {"memory_format": torch.contiguous_format}
                )
            copy.meta.update(value=output.meta["value"], modules=())
            joint.outputs[index] = copy
        else:
            taken.add(path[-1])


def _is_view(node: fx.Node) -> bool:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return getattr(maker.target, "is_view", False)


def renumber(joint: Joint) -> None:
    """Make the names of calls and the numbers of random draws depend on the live graph alone."""
    counts: Counter[str] = Counter()
    draws: dict[int, int] = {}
    for node in joint.graph.nodes:
        if node.op == "placeholder":
            continue
        name = base_name(node.target)
        # The suffix keeps these apart from the names that fx gives to nodes made later.
        node.name = f"{name}_n{counts[name]}"
        counts[name] += 1
        if "random" in node.meta:
            node.meta["random"] = draws.setdefault(node.meta["random"], len(draws))
