"""The record that codegen hands to the runtime: one rank's graphs, and the actions that run them.

Every graph is called as ``graph(comm, state)``, under ``torch.no_grad()`` and without autocast. ``state`` is a
dictionary that belongs to one call of the model. A graph removes the entries that no later graph reads and adds
those that one does, so a tensor lives only as long as the plan says, provided that the caller keeps no reference.

Before forward, the caller enters:

* under each placeholder's ``node.name``, except tangents, its local tensor: a parameter's master shard in its storage
  layout and on its storage device; buffers and constants whole; inputs whole, or with a local batch their rows
  or ragged entries split over all axes in mesh order;
* ``SEED``: an integer that is equal on all ranks, if ``Program.is_random``;
* ``Program.sizes(values)``, and the ``inputs`` of each ``Packing``, split as the rows are.

Forward leaves ``output_key(i)`` and ``update_key(name)``, the latter in the placeholder's own layout and dtype of
use. The caller enters the tangents and ``SUMS``, then runs backward, one group of ``Program.gradients`` at a time. That
leaves ``gradient_key(name)`` for each: a contiguous tensor of its own, laid out like the placeholder's tensor;
or ``None`` where the reduction was deferred. With a local batch, a tangent lies like its output if that has rows, and
is partial on all axes otherwise; the caller divides it by the number of ranks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import fx

from autopar.ir.exchanges import Exchange, Release, with_exchanges
from autopar.ir.layout.sizes import Hints, Size, evaluate
from autopar.ir.layout.spec import MeshShape
from autopar.ir.packing import RowCut
from autopar.ir.pipeline import MICROBATCH, Pipeline, whole_call
from autopar.ir.schedules import Action

State: TypeAlias = dict[str, Any]
Actions: TypeAlias = list[tuple[Action | Exchange | Release, fx.GraphModule | None]]
"""What a rank does until it next returns to the caller: each action, with the graph that it runs."""

SEED = "#seed"
SHARED_SEED = "#shared seed"
SUMS = "#sums"
KEPT = "#kept"
REPLAY = "#replay"
"""A list that all graphs of one call share, in which CUDA graphs note the call's memory."""
UPDATE_BATCH_BYTES = 64 << 20
"""An update that makes temporaries takes masters of this size at a time, or of the largest one's."""


def output_key(index: int) -> str:
    return f"#output {index}"


def update_key(placeholder: str) -> str:
    return f"#update {placeholder}"


def gradient_key(placeholder: str) -> str:
    return f"#gradient {placeholder}"


def is_saved(key: str) -> bool:
    """Whether only the graphs of one chunk and micro-batch see the entry."""
    return key.startswith("#saved")


@dataclass(frozen=True)
class Program:
    """One rank's code for one call: graphs, and the order in which they run."""

    mesh: MeshShape
    """The shape in which it sees the ranks. Layouts and parameters' storage are on a mesh of this shape."""
    stage: int
    pipeline: Pipeline
    segments: Mapping[tuple[str, int], list[fx.GraphModule]]
    """By an action's kind and chunk. Where an action has several, each finishes a group of gradients."""
    gradients: tuple[tuple[str, ...], ...]
    """Node names of placeholders, in the groups and the order in which backward finishes their gradients."""
    output_rows: tuple[tuple[int, Size, Size] | None, ...]
    """For each per-row output: a dimension, and the sizes (outer, inner) around the rows within it."""
    is_random: bool
    expressions: Mapping[str, Size]
    traffic: tuple[int, str]
    """The stage, and a digest of the rank's collectives, which must be equal on all ranks of that stage."""
    row_cuts: frozenset[RowCut] = frozenset()
    """No group of packed rows may reach across one of these."""
    is_replayed: bool = False
    """It is recorded for each size, so there should be few."""

    @property
    def graphs(self) -> list[fx.GraphModule]:
        return [graph for graphs in self.segments.values() for graph in graphs]

    def read_by_backward(self) -> set[str]:
        """The keys of the entries that graphs other than forward's read."""
        graphs = (graph for (kind, _), graphs in self.segments.items() if kind != "forward" for graph in graphs)
        return {key for graph in graphs for node in graph.graph.nodes for key in node.args[1:2] if type(key) is str}

    def sizes(self, values: Hints, microbatch: int = 0) -> State:
        own = {**values, MICROBATCH: microbatch}
        return {key: evaluate(expression, own) for key, expression in self.expressions.items()}

    def actions(self, microbatches: int) -> list[Actions]:
        """A list for forward, and one for each group of gradients, unless backward runs ahead in the first."""
        pipeline = self.pipeline
        shape = (pipeline.schedule, pipeline.stages, pipeline.chunks, microbatches, list(pipeline.messages), self.stage)
        order = whole_call(lambda kinds: with_exchanges(*shape, kinds), pipeline.runs_ahead)
        lists: list[Actions] = []
        for actions in order[: 1 + bool(self.gradients)]:
            lists.append([])
            for action in actions:
                graphs = self.segments.get(action[:2], []) if isinstance(action, Action) else []
                lists[-1].append((action, graphs[0] if graphs else None))
                lists += ([(action, graph)] for graph in graphs[1:])
        return lists
