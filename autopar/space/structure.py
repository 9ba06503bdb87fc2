"""``GraphStructure``: what is known of a graph before any mesh is."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from autopar.ir.graph import Joint
from autopar.space.blocks import Block, find_blocks
from autopar.space.factors import Factors
from autopar.space.nodes import Nodes


class GraphStructure:
    """A graph's operators, factors and blocks. All spaces of the graph share it."""

    def __init__(self, joint: Joint, is_fine: bool) -> None:
        self.is_fine = is_fine
        self.nodes = Nodes(joint)
        self.factors = Factors(self.nodes)

    @cached_property
    def blocks(self) -> list[Block]:
        return find_blocks(self.nodes, {}, self.is_fine)

    def blocks_with(self, labels: Mapping[str, str]) -> list[Block]:
        """The same blocks, in families that also tell their parameters' labels apart."""
        return find_blocks(self.nodes, labels, self.is_fine) if labels else self.blocks


def structure(joint: Joint, is_fine: bool = False) -> GraphStructure:
    if (GraphStructure, is_fine) not in joint.analyses:
        joint.analyses[GraphStructure, is_fine] = GraphStructure(joint, is_fine)
    return joint.analyses[GraphStructure, is_fine]
