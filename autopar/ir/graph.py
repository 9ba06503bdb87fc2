"""The record that capture hands on: a joint forward and backward fx graph, and its signature.

The graph is functional ATen (plus custom operators), with no dead nodes, and all forward nodes before all backward
nodes. A node is a placeholder, an ``OpOverload`` call, or a ``getitem`` of a call with several results; a result that
nothing reads has no ``getitem``. There is no output node: ``Joint`` names the results. Sizes that vary appear in
arguments and shapes as expanded sympy expressions, never as nodes. No operator depends on its operands' strides.

``node.meta`` holds:

* ``"value"``: a ``TensorMeta``; for several results, a tuple with ``None`` where a result is no tensor.
* ``"backward"``: ``True`` on tangents and on backward calls.
* ``"modules"``: on calls, the ``ModuleCall``s that were running, outermost first, without the root. A backward call
  has those of the forward call that it differentiates.
* ``"origin"``: on backward calls, a forward call node that its autograd node stands for (or one next to it).
* ``"random"``: on calls that draw random numbers, an integer. Calls that must draw the same numbers share it, and the
  planner splits them alike.
* ``"checkpointed"``: ``True`` on forward calls that the model itself recomputes in backward.
* ``"count"``: from sample inputs, the keys in a typical group of an attention, or the labelled rows of a head.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch import fx

from autopar.ir.layout.sizes import Hints, Shape, Size, evaluate
from autopar.ir.packing import Packing


@dataclass(frozen=True, slots=True)
class TensorMeta:
    shape: Shape
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self, hints: Hints) -> int:
        return math.prod(evaluate(size, hints) for size in self.shape)

    def nbytes(self, hints: Hints) -> int:
        return self.numel(hints) * self.dtype.itemsize


class ModuleCall(NamedTuple):
    name: str
    kind: str
    """The module's class name, for reports."""
    serial: int
    """Tells the calls of one trace apart."""


@dataclass(frozen=True)
class Source:
    """What a placeholder stands for."""

    kind: Literal["parameter", "buffer", "input", "constant", "tangent", "slots"]
    """A plain tensor attribute counts as a buffer. The runtime makes the slots of a ``Packing``."""
    name: str
    """The first qualified name of a parameter or buffer; for an input, its path in the call, such as ``labels``."""
    stored_dtype: torch.dtype | None = None
    """A parameter's master dtype. Its placeholder has the dtype of use; generated code casts between the two."""
    aliases: tuple[str, ...] = ()
    """A tied parameter's other names."""
    requires_grad: bool = False


@dataclass
class Joint:
    graph: fx.Graph
    sources: dict[fx.Node, Source]
    """Every placeholder. Every parameter of the model has one, used or not."""
    outputs: list[fx.Node]
    """The tensors that the call returns, flattened."""
    output_names: list[str]
    tangents: dict[int, fx.Node] = field(default_factory=dict)
    """The placeholder of the gradient of each output that backward starts from."""
    gradients: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """The gradient of each parameter and input placeholder that gets one."""
    updates: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """The final value of each placeholder that forward changes in place."""
    constants: dict[fx.Node, torch.Tensor] = field(default_factory=dict)
    hints: dict[sympy.Symbol, int] = field(default_factory=dict)
    rows: dict[fx.Node, int] = field(default_factory=dict)
    """The dimension of each input that holds the batch's rows."""
    ragged: dict[fx.Node, int] = field(default_factory=dict)
    """That of each input of which a local batch's ranks pass their own numbers of entries, such as pictures."""
    whole_outputs: set[int] = field(default_factory=set)
    """The outputs that replace a buffer. Like it, they are whole on every rank, also if they hold the batch's rows."""
    packings: list[Packing] = field(default_factory=list)
    is_fused: bool = False
    """Inductor will compile it."""
    analyses: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)
    """What the planner has derived from the finished graph, so that it does so once."""

    @property
    def row_count(self) -> Size | None:
        """``None`` if no input holds the batch's rows."""
        return next((node.meta["value"].shape[dim] for node, dim in self.rows.items()), None)
