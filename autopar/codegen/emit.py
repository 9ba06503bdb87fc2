"""Write instructions as ``torch.fx.GraphModule``s that pass tensors on through the call's state."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from autopar.codegen.code import Code, Instruction, Register, Segment
from autopar.codegen.packed import depends
from autopar.ir.layout.convert import LOCAL_KINDS
from autopar.ir.site import Site
from autopar.job.comm.transports.stalls import trace_to_modules
from autopar.ops.kernels.attention import TENSORS
from autopar.ops.rules.algorithm import RuntimeArg
from autopar.space.nodes import Slot

LITERALS = (type(None), int, float, complex, str, slice, torch.dtype, torch.device, torch.memory_format, torch.layout)
"""The arguments that a graph's code spells out."""
_QUICK_VIEWS = {
    torch.ops.aten.reshape.default: torch.reshape,
    torch.ops.aten.t.default: torch.t,
    torch.ops.aten.transpose.int: torch.transpose,
    torch.ops.aten.permute.default: torch.permute,
    torch.ops.aten.unsqueeze.default: torch.unsqueeze,
    torch.ops.aten.split_with_sizes.default: torch.split_with_sizes,
}
"""Half of a graph's calls are views, and these bindings take the host half as long."""
_SOLVERS = re.compile(r"linalg_(?!vector_norm|cross)|cholesky|_solve|geqrf|ormqr|lu_unpack|_fft_|ctc_loss")


def needs_host(instruction: Instruction) -> bool:
    """Whether it may do more than launch kernels: a user's operator, a solver library's, or one that reads a count."""
    if instruction.work is not None:
        return instruction.work.host_waits > 0
    if instruction.op is None or instruction.option is None:
        return False
    target = instruction.op.node.target
    if instruction.op.operator.rule.grouped_rows and target in TENSORS:  # Only our own kernel needs no borders.
        return instruction.op.result.meta.dtype.itemsize > 2
    name = getattr(target, "__name__", "")
    return getattr(target, "namespace", None) not in ("aten", "autopar") or bool(_SOLVERS.search(name))


def _site(instruction: Instruction) -> Site:
    step, work, reshardings = instruction.step, instruction.work, instruction.reshardings
    if instruction.role == "wait":
        return Site("wait")
    if instruction.role in ("store", "load"):
        return Site("gather" if instruction.role == "load" else "reduce", 0, (str(instruction.output),))
    if any(each.policy.offload or any(s.kind not in LOCAL_KINDS for s in each.steps) for each in reshardings):
        return Site("gather" if instruction.role == "gather" else "reduce", 0, tuple(each.name for each in reshardings))
    if (step and step.kind not in LOCAL_KINDS) or (work and work.traffic):
        return Site("blocking", 0, (instruction.output or (instruction.op and instruction.op.module) or "(model)",))
    return Site("compute", instruction.block)


class GraphWriter:
    """Appends instructions to one graph. ``fetch`` supplies what the graph has not made itself."""

    def __init__(self, fetch: Callable[[Any], fx.Node]) -> None:
        self.graph = fx.Graph()
        self.nodes: dict[Any, fx.Node] = {}
        self._fetch = fetch
        self._objects: dict[str, Any] = {}

    def node(self, item: Register | RuntimeArg | sympy.Basic) -> fx.Node:
        if item not in self.nodes:
            self.nodes[item] = self._fetch(item)
        return self.nodes[item]

    def write(self, instruction: Instruction) -> None:
        args = tuple(self._argument(arg, instruction.inputs) for arg in instruction.args)
        kwargs = {name: self._argument(arg, instruction.inputs) for name, arg in instruction.kwargs.items()}
        if isinstance(instruction.function, str):
            node = self.graph.call_method(instruction.function, args, kwargs)
        elif hasattr(instruction.function, "__name__"):
            node = self.graph.call_function(instruction.function, args, kwargs)
        else:
            node = self.graph.call_function(operator.call, (self._object(instruction.function), *args), kwargs)
        node.meta["role"], node.meta["site"] = instruction.role, _site(instruction)
        node.meta["needs_host"] = needs_host(instruction)
        for index, register in enumerate(instruction.outputs):
            if register is not None:
                is_part = instruction.returns_sequence
                self.nodes[register] = self.graph.call_function(operator.getitem, (node, index)) if is_part else node

    def finish(self, result: Any, name: str) -> fx.GraphModule:
        self.graph.output(result)
        return trace_to_modules(fx.GraphModule(self._objects, self.graph, name))

    def _argument(self, arg: Any, inputs: Sequence[Register]) -> Any:
        if isinstance(arg, LITERALS):
            return arg
        if isinstance(arg, Slot):
            return self.node(inputs[arg.index])
        if isinstance(arg, (list, tuple)):
            items = [self._argument(item, inputs) for item in arg]
            return items if isinstance(arg, list) else tuple(items)
        if isinstance(arg, sympy.Integer):
            return int(arg)
        return self.node(arg) if isinstance(arg, (RuntimeArg, sympy.Basic)) else self._object(arg)

    def _object(self, value: Any) -> fx.Node:
        name = f"{type(value).__name__.lower().strip('_')}_{len(self._objects)}"
        self._objects[name] = value
        return self.graph.create_node("get_attr", name)


class Emitter:
    def __init__(self, code: Code, sizes: dict[sympy.Basic, str], padded: frozenset[sympy.Symbol]) -> None:
        """It adds to ``sizes`` those that the graphs read from the call's state, with their keys.

        Nodes that depend on the ``padded`` lengths are marked.
        """
        self._sizes, self._padded = sizes, padded
        self._keys: dict[Register, str] = {}
        self._last_segment = {register: segment for segment in code.segments for register in segment.reads()}

    def emit(self, segment: Segment) -> fx.GraphModule:
        """Call it for each segment in order."""

        def fetch(item: Any) -> fx.Node:
            if isinstance(item, RuntimeArg):
                key = f"#{item.value}"
            elif not isinstance(item, Register):
                key = self._sizes.setdefault(item, f"#size {item}")
            elif item.key is None and self._last_segment[item] is segment:
                return writer.graph.call_method("pop", (state, self._keys[item]))
            else:
                key = item.key or self._keys[item]
            return writer.graph.call_function(operator.getitem, (state, key))

        writer = GraphWriter(fetch)
        writer.nodes[RuntimeArg.COMM] = writer.graph.placeholder("comm")
        state = writer.graph.placeholder("state")
        for instruction in segment.instructions:
            writer.write(instruction)
        for node in writer.graph.nodes:
            node.target = _QUICK_VIEWS.get(node.target, node.target)
        entries = {key: writer.node(register) for key, register in segment.exports.items()}
        for instruction in segment.instructions:
            for register in instruction.outputs:
                if register is not None and self._last_segment.get(register, segment) is not segment:
                    self._keys[register] = f"#saved {len(self._keys)}"
                    entries[self._keys[register]] = writer.nodes[register]
        if self._padded:
            for item, node in writer.nodes.items():
                node.meta["is_padded"] = depends(item, self._padded)
        writer.graph.call_method("update", (state, entries))
        return writer.finish(None, segment.kind.title())
