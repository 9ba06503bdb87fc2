"""When two graphs are the same. A digest is equal in every process, and on every device of one kind."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from autopar.ir.graph import Joint


def digest(facts: Any) -> str:
    """Sixteen hexadecimal digits that stand for ``repr(facts)``."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def graph_digest(joint: Joint) -> str:
    """Equal for equal graphs with equal signatures."""
    signature = (joint.outputs, joint.tangents, joint.gradients, joint.updates, joint.rows, *joint.ragged.items())
    return digest(([(node.name, _facts(node), joint.sources.get(node)) for node in joint.graph.nodes], signature))


def forward_digest(joint: Joint) -> str:
    """Equal for traces that compute their outputs in the same way, whatever their backward and their nodes' names."""
    known: dict[fx.Node, str] = {}
    for node in joint.graph.nodes:
        if node in joint.constants:
            known[node] = digest(joint.constants[node].tolist())
        elif node.op == "placeholder":
            known[node] = digest((joint.sources[node].name, node.meta["value"]))
        elif not node.meta.get("backward"):
            known[node] = digest((str(node.target), fx.node.map_arg(_portable((node.args, node.kwargs)), known.get)))
    return digest([known[node] for node in joint.outputs])


def _facts(node: fx.Node) -> Iterable[Any]:
    """An operator's text has its namespace, which its ``__name__`` lacks."""
    marks = (node.meta.get(key) for key in ("value", "random", "checkpointed"))
    return str(node.target), _portable((node.args, node.kwargs)), *marks


def _portable(arguments: Any) -> Any:
    def portable(value: Any) -> Any:
        return value.type if isinstance(value, torch.device) else "tensor" if torch.is_tensor(value) else value

    return fx.node.map_aggregate(arguments, portable)
