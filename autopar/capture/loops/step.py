"""``LoopBody``: one run of a loop's body, traced into a graph of its own and then called once for all steps."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from autopar.base.compat.tracing import engine_run_backward, swap_tensors
from autopar.capture import gradients
from autopar.capture.loops.indices import AppendedTensor, Iterations, by_step, concrete, indices_in
from autopar.capture.loops.letters import make_body
from autopar.capture.recorder import Recorder
from autopar.capture.symbols import Symbols, meta_of
from autopar.capture.writer import Writer
from autopar.ir.cleanup import merge_common, remove_dead, renumber
from autopar.ir.graph import Source
from autopar.ops.kernels.loops import BODIES, loop, loop_backward

_FEWEST_STEPS_WITH_WEIGHTS = 60
"""A shorter loop over weights stays unrolled, so that ranks can split them."""


class FirstStep(TorchFunctionMode):
    """Runs as any other code does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = (args[0], concrete(args[1]), *args[2:])
        return func(*args, **(kwargs or {}))


class _Input(NamedTuple):
    outer: Tensor
    inner: Tensor
    node: fx.Node


class LoopBody(TorchFunctionMode):
    """Puts a placeholder in place of each tensor from outside the step."""

    def __init__(self, recorder: Recorder, symbols: Symbols, iterations: Iterations) -> None:
        super().__init__()
        self._recorder, self._symbols = recorder, symbols
        self._iterations, self._give_up = iterations, iterations.give_up
        self._outer, self.writer = recorder.writer, Writer()
        self._has_grad, self._checks = torch.is_grad_enabled(), len(recorder.checks)
        self._whole: dict[int, _Input] = {}
        self._indexed: set[int] = set()
        self._scanned: list[_Input] = []
        self._writes: list[tuple[Tensor, Tensor]] = []
        """For each assignment by the loop's variable, its target in all steps and one step's value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.__getitem__, Tensor.__setitem__) and indices_in(args[1]):
            return self._read(*args) if func is Tensor.__getitem__ else self._write(*args)
        result = func(*_mapped(self._inner, args), **_mapped(self._inner, kwargs or {}))
        return next((each.outer for each in self._whole.values() if each.inner is result), result)

    def _is_inner(self, tensor: Tensor) -> bool:
        alias = vars(tensor).get("autopar_alias")
        return alias is not None and alias.node.graph is self.writer.joint.graph

    def _inner(self, value: Any) -> Any:
        if not issubclass(type(value), Tensor) or self._is_inner(value):
            return value
        if id(value) not in self._whole:
            self._whole[id(value)] = self._input(value, value.shape)
        return self._whole[id(value)].inner

    def _input(self, outer: Tensor, shape: Sequence[Any]) -> _Input:
        inner, node = self._recorder.placeholder(Source("input", "x"), shape, outer.dtype)
        return _Input(outer, inner.requires_grad_(outer.requires_grad), node)

    def _by_step(self, x: Tensor, key: Any) -> Tensor:
        if self._is_inner(x):
            self._give_up("it indexes a tensor that it made")
        self._indexed.add(id(x))
        with writing(self._recorder, self._outer), torch.set_grad_enabled(self._has_grad):
            return by_step(x, key)

    def _read(self, x: Tensor, key: Any) -> Tensor:
        stacked = self._by_step(x, key)
        self._scanned.append(self._input(stacked, stacked.shape[1:]))
        return torch.ops.aten.alias.default(self._scanned[-1].inner)

    def _write(self, x: Tensor, key: Any, value: Any) -> None:
        stacked = self._by_step(x, key)
        if torch.is_grad_enabled() != self._has_grad:
            self._give_up("it assigns in another gradient mode")
        entry = torch.empty(stacked.shape[1:], dtype=stacked.dtype, device=stacked.device)
        entry[...] = self._inner(value)
        self._writes.append((stacked, entry))

    def close(self, replaced: Sequence[tuple[Tensor, Tensor]], appended: Sequence[tuple[Any, list[Tensor]]]) -> None:
        """End the step's graph, given what Python holds now."""
        made = [*(entry for _, entry in self._writes), *(self._inner(x) for _, new in appended for x in new)]
        if not all(self._is_inner(new) for _, new in replaced):
            self._give_up("it passes a tensor from one variable to another")
        self._carried = [(old, new) for old, new in replaced if id(old) in self._whole]
        outputs, joint = [*(new for _, new in self._carried), *made], self.writer.joint
        joint.outputs = list(map(self._recorder.read, outputs))
        with writing(self._recorder, self._outer):
            self._check_memory(replaced)
        if any((meta_of(old), old.requires_grad) != (meta_of(new), new.requires_grad) for old, new in self._carried):
            self._give_up("what it carries changes its form")
        carried = [self._whole.pop(id(old)) for old, _ in self._carried]
        self._inputs = [*carried, *self._scanned, *self._whole.values()]
        is_written = any(self._recorder.read(each.inner) is not each.node for each in self._inputs)
        if is_written or len(joint.sources) != len(self._inputs) or len(self._recorder.checks) != self._checks:
            self._give_up("it writes in place, checks values or has constants")
        self._backward(outputs)
        self._name = self._register()
        self._appended = [(items, len(new)) for items, new in appended]

    def _is_used(self, given: _Input) -> bool:
        return bool(given.node.users) or given.node in self.writer.joint.outputs

    def _check_memory(self, replaced: Sequence[tuple[Tensor, Tensor]]) -> None:
        def root(tensor: Tensor) -> Any:
            alias = self._recorder.alias_of(tensor)
            return alias.root or alias

        scanned, written = ([root(x) for x, *_ in side] for side in (self._scanned, self._writes))
        read = [root(each.outer) for each in self._whole.values() if self._is_used(each)]
        if len(set(written)) < len(written) or {*written} & {*scanned, *read}:
            self._give_up("it reads what it assigns to")
        if any(id(old) in self._indexed for old, _ in replaced):
            self._give_up("it indexes what it carries")

    def _backward(self, outputs: Sequence[Tensor]) -> None:
        joint = self.writer.joint
        needy = [each for each in self._inputs if each.inner.requires_grad]
        roots = {index: output for index, output in enumerate(outputs) if output.requires_grad}
        if not gradients.end_at(list(roots.values()), [each.inner for each in needy]):
            self._give_up("a custom function takes a tensor from outside")
        if not roots:
            return
        tangents = []
        for index, root in roots.items():
            tangent, joint.tangents[index] = self._recorder.placeholder(Source("tangent", "y"), root.shape, root.dtype)
            tangents.append(tangent)
        self.writer.backward = True
        with torch.autocast(self._recorder.device.type, enabled=False), torch.no_grad():
            options = {"allow_unreachable": True, "accumulate_grad": False}
            leaves = tuple(each.inner for each in needy)
            found = engine_run_backward(tuple(roots.values()), tuple(tangents), False, False, leaves, **options)
        pairs = zip(needy, found, strict=True)
        joint.gradients.update((each.node, self._recorder.read(x)) for each, x in pairs if x is not None)

    def _register(self) -> str:
        joint, steps = self.writer.joint, len(self._iterations.numbers)
        merge_common(joint)
        remove_dead(joint)
        renumber(joint)
        self._symbols.update_graph(joint)
        first_fixed = len(self._carried) + len(self._scanned)
        used = [each for each in self._inputs[first_fixed:] if self._is_used(each)]
        self._inputs[first_fixed:] = used
        has_weights = any(each.outer.ndim > 1 and isinstance(each.outer, torch.nn.Parameter) for each in used)
        is_random = any("random" in node.meta for node in joint.graph.nodes)
        if is_random or (has_weights and steps < _FEWEST_STEPS_WITH_WEIGHTS):
            self._give_up("it draws random numbers, or is short and has weights")
        nodes, counts = [each.node for each in self._inputs], (steps, len(self._carried), len(self._scanned))
        calls = [(node, node.target, node.args, node.kwargs, node.meta["value"]) for node in joint.graph.nodes]
        text = repr((calls, nodes, counts, joint.outputs, joint.tangents, joint.gradients))
        name = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        if name not in BODIES:
            BODIES[name] = make_body(joint, nodes, *counts) or self._give_up("ranks could not split it")
        return name

    def call(self) -> None:
        """Record the loop in the outer graph, and leave Python as all its steps would."""
        results = iter(_RolledLoop.apply(self._name, self._give_up, *(each.outer for each in self._inputs)))
        for _, new in self._carried:
            swap_tensors(new, next(results))
        for target, _ in self._writes:
            target.copy_(next(results))
        for items, count in self._appended:
            stacks = [next(results) for _ in range(count)]
            items += [AppendedTensor(x, k, self._give_up) for k in range(len(self._iterations.numbers)) for x in stacks]


class _RolledLoop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, give_up: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        body, results = BODIES[name], loop(name, list(operands))
        ctx.name_of_body, ctx.give_up = name, give_up
        outputs, kept = results[: len(body.outputs)], results[len(body.outputs) :]
        ctx.save_for_backward(*kept, *operands[body.carried :])
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in body.tangents))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> Any:
        if torch.is_grad_enabled():
            ctx.give_up("it is differentiated twice")
        body = BODIES[ctx.name_of_body]
        found = loop_backward(ctx.name_of_body, [*ctx.saved_tensors, *(tangents[i] for i in body.tangents)])
        return None, None, *map(dict(zip(body.gradients, found, strict=True)).get, range(len(body.inputs)))


@contextmanager
def writing(recorder: Recorder, writer: Writer) -> Iterator[None]:
    before, recorder.writer = recorder.writer, writer
    try:
        yield
    finally:
        recorder.writer = before


def _mapped(function: Any, value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, item) for item in value)
    return {key: _mapped(function, item) for key, item in value.items()} if type(value) is dict else function(value)
