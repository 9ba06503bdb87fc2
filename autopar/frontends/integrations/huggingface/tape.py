"""``CallTape``: every torch call that a function makes, as a graph to match patterns against.

A call is named without its underscores, and its keywords' values follow its other arguments. Patterns see past casts
that round no more than the function's operands are rounded.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode

from autopar.base.tensors import tensors_in
from autopar.capture.symbols import SYMBOLIC, expression
from autopar.ops.kernels.experts.gates import StepValue

_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "contiguous")
_KINDS = ("dim", "ndim", "dtype", "device", "is_cuda", "is_floating_point", "element_size", "requires_grad")
_SIZES = ("size", "shape", "len", "numel")
_DIM_ARGUMENTS = {"chunk": 2, "split": 2, **dict.fromkeys(("cat", "glu", "softmax", "mean", "sum", "amax"), 1)}


CallTest = Callable[[str, tuple[Any, ...]], Any]


class TapedCall(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any


class CallTape(TorchFunctionMode):
    """``guess(name, operands)`` may give a stand-in for a call's result that only data could tell.

    Calls for which ``is_idle(name, operands)`` holds are taped as if they returned their first operand.
    """

    def __init__(self, dtypes: Iterable[torch.dtype], guess: CallTest, is_idle: CallTest) -> None:
        super().__init__()
        self._is_idle = is_idle
        self._graph, self._dtypes, self._guess = fx.Graph(), set(dtypes), guess
        self._has_gradients = torch.is_grad_enabled()
        self._nodes: dict[int, fx.Node] = {}
        self._uncast: dict[fx.Node, fx.Node] = {}
        self.calls: dict[fx.Node, TapedCall] = {}
        self.values: dict[fx.Node, Any] = {}
        self.guessed: set[fx.Node] = set()
        """The stand-ins, and all that is computed from them."""
        self._unsized: set[fx.Node] = set()
        """Those of them whose size is made up too."""
        self.effects: list[fx.Node] = []
        """The calls that write to a tensor, hook it, or tell Python something that patterns don't show."""

    def node(self, value: Any) -> Any:
        found = expression(value) if isinstance(value, SYMBOLIC) else self._exact(value)
        return self._uncast.get(found, found) if isinstance(found, fx.Node) else found

    def _exact(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self._nodes:
            self._hold(self._graph.placeholder("given"), value)
        return self._nodes[id(value)] if isinstance(value, Tensor) else value

    def _hold(self, node: fx.Node, value: Any) -> None:
        self.values[node] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        operands: Any = map_aggregate((*args, *(x for x in kwargs.values() if x is not None)), self.node)
        call = TapedCall(func, map_aggregate(args, self._exact), map_aggregate(kwargs, self._exact))
        guess = self._guess(name, operands)
        result = func(*args, **kwargs) if guess is None else guess
        may_do_nothing = name in _CASTS or (name == "dropout" and not kwargs.get("inplace"))
        if name in _KINDS or (may_do_nothing and func.__name__[-1] != "_" and result is args[0]):
            return result
        if self._is_idle(name, operands):
            if result is args[0]:
                return result
            name = "to"
        is_cut_off = torch.is_grad_enabled() != self._has_gradients and any(map(_is_floating, tensors_in(result)))
        node = self._add("unknown" if is_cut_off else name, operands, call, guess is not None)
        if name == "setitem":
            self._hold(node, args[0])
        elif tensors_in(result):
            self._hold_results(node, result)
        is_question = not tensors_in(result) and node.all_input_nodes and (name not in _SIZES or node in self._unsized)
        if is_question or any(x is y for x in tensors_in(result) for y in tensors_in((args, kwargs))):
            self.effects.append(node)
        elif node.target in _CASTS and isinstance(result, Tensor):
            self._uncast |= {node: operands[0]} if self._is_harmless(args[0], result) else {}
            self.calls[node] = TapedCall(Tensor.to, (call.args[0], result.dtype), {})
        return result

    def _add(self, name: str, operands: tuple[Any, ...], call: TapedCall, is_guessed: bool = False) -> fx.Node:
        node = self._graph.create_node("call_method", name, operands)
        self.calls[node] = call
        if is_guessed or not self.guessed.isdisjoint(node.all_input_nodes):
            self.guessed.add(node)
        sizing = node.all_input_nodes[: 1 if name == "setitem" else None]
        if is_guessed or not self._unsized.isdisjoint(sizing):
            self._unsized.add(node)
        return node

    def _hold_results(self, node: fx.Node, result: Any) -> None:
        self._hold(node, result)
        if isinstance(result, (tuple, list)):
            for index, item in enumerate(result):
                self._hold(self._add("item", (node, index), TapedCall(operator.getitem, (node, index), {})), item)

    def _is_harmless(self, x: Tensor, result: Tensor) -> bool:
        if not x.is_floating_point():
            return x.dtype != torch.bool and result.dtype in (torch.int64, torch.int32, torch.float32)
        is_wider = result.dtype.itemsize > min(dtype.itemsize for dtype in self._dtypes)
        return result.dtype in self._dtypes or (result.is_floating_point() and is_wider)

    def is_row_wise(self, node: Any) -> bool:
        """Whether each row of a call's result comes from that row of its matrices, by one rule for all rows."""
        if node not in self.calls or any(isinstance(x, SYMBOLIC) for x in _flat(self.calls[node])):
            return False
        name, (_, args, kwargs) = node.target, self.calls[node]
        if name == "item":
            return self.is_row_wise(args[0])
        ndim = max((x.ndim for x in tensors_in(map_arg(node.args, self.values.get))), default=-1)
        if ndim > 2 or any(x.ndim != ndim for x in tensors_in(self.values.get(node))):
            return False
        if name in _DIM_ARGUMENTS:
            dim = kwargs.get("dim", (*args, None, None)[_DIM_ARGUMENTS[name]])
            return _flat(dim) in ([-1], [ndim - 1])
        if name == "getitem":
            index = args[1] if isinstance(args[1], tuple) else ()
            return len(index) == 2 and index[0] in (..., slice(None)) and isinstance(index[1], slice)
        if name in ("rms_norm", "layer_norm"):
            return len(node.args[1]) == 1
        return name in _CASTS or _is_elementwise(name)

    def clear(self) -> None:
        self.values.clear()
        self._nodes.clear()


def replay(calls: Iterable[TapedCall], values: dict[fx.Node, Any], *slots: Any) -> Any:
    """The last call's result. ``StepValue``s count the given ``slots``, and then the calls' results."""
    known = list(slots)

    def fetch(x: Any) -> Any:
        return known[x.number] if isinstance(x, StepValue) else values[x] if isinstance(x, fx.Node) else x

    for function, args, kwargs in calls:
        filled: Any = map_aggregate((args, kwargs), fetch)
        known.append(function(*filled[0], **filled[1]))
    return known[-1]


def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    tags = {tag for overload in (packet.overloads() if packet else ()) for tag in getattr(packet, overload).tags}
    is_tagged = torch.Tag.pointwise in tags and not tags & {torch.Tag.nondeterministic_seeded, torch.Tag.reduction}
    return is_tagged or name in ("rdiv", "rpow")


def _is_floating(x: Tensor) -> bool:
    return x.dtype.is_floating_point


def _flat(nested: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(nested, found.append)
    return found


def nodes_in(nested: Any) -> list[fx.Node]:
    return [x for x in _flat(nested) if isinstance(x, fx.Node)]
