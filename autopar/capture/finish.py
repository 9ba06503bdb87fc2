"""From the graph as it was recorded to one that keeps the promises of ``graph.Joint``."""

from __future__ import annotations

from torch import fx

from autopar.capture.blame import Refusal
from autopar.ir.cleanup import merge_common, remove_dead, restore_contract, results
from autopar.ir.graph import Joint
from autopar.ir.interpret import ancestors


def finish(joint: Joint, optional: set[fx.Node]) -> None:
    """``optional`` placeholders are dropped if nothing uses them."""
    merge_common(joint)
    _update_in_forward(joint)
    remove_dead(joint)
    _follow_origins(joint)
    restore_contract(joint)
    for node in optional - results(joint) - joint.updates.keys():
        if not node.users:
            del joint.sources[node]
            joint.graph.erase_node(node)


def _update_in_forward(joint: Joint) -> None:
    """A checkpointed block updates its buffers again when it is recomputed; that needs nothing from backward."""
    late = [node for node in (*joint.updates.values(), *joint.outputs) if node.meta.get("backward")]
    start = next(iter(joint.tangents.values()), None)
    for node in ancestors(late):
        if node.meta.pop("backward", False):
            if node.op == "placeholder":
                raise Refusal("changes a buffer in backward, from a gradient")
            assert start is not None
            del node.meta["origin"]
            start.prepend(node)


def _follow_origins(joint: Joint) -> None:
    """A reentrant checkpoint differentiates its recomputation, which has since merged into forward."""
    for node in joint.graph.nodes:
        if node.meta.pop("nested", False) and "origin" in node.meta:
            origin = node.meta["origin"]
            node.meta.update(origin=origin.meta.get("origin", origin), modules=origin.meta["modules"])
