"""What the values of a call's inputs tell about its work: the lengths of documents, and the rows that have labels."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, fx

from autopar.ir.interpret import ancestors, run
from autopar.ir.trace import Trace
from autopar.ops.kernels.attention import TENSORS
from autopar.ops.kernels.head import Head, head_loss
from autopar.ops.kernels.scores import token_scores
from autopar.passes.attention import settings_of
from autopar.passes.masks import HIDDEN_KEY

_MOST_ROWS = 64


def note_counts(trace: Trace, inputs: Mapping[int, Tensor]) -> None:
    """Set ``meta["count"]`` on the calls whose flags follow from these inputs alone."""
    padded = trace.padded or trace
    known = {padded.inputs[index]: leaf for index, leaf in inputs.items()}

    @functools.cache
    def count(flags: fx.Node | None, is_head: bool) -> int | None:
        steps = ancestors([flags], known) if flags else ()
        if flags is None or any(step.op == "placeholder" or "random" in step.meta for step in steps):
            return None
        try:
            with torch.device("cpu"):
                run(steps, known, padded.joint.hints)
        except (RuntimeError, IndexError):  # Examples may hold any numbers.
            return None
        return (int(known[flags].sum()) if is_head else _keys_seen(known[flags])) or None

    counts = {}
    for node in padded.joint.graph.nodes:
        if node.target in (head_loss, token_scores):
            counts[node.name] = count(node.args[Head._fields.index("counted")], True)
        elif node.target in TENSORS:
            counts[node.name] = count(settings_of(node).key_groups, False)
    for node in trace.joint.graph.nodes:
        if counts.get(node.name):
            node.meta["count"] = counts[node.name]


def _keys_seen(groups: Tensor) -> int:
    """The size of the average key's group."""
    sizes = [row[row != HIDDEN_KEY].unique(return_counts=True)[1] for row in groups[:_MOST_ROWS]]
    return sum(int(each.square().sum()) for each in sizes) // max(sum(int(each.sum()) for each in sizes), 1)
