"""The placeholders of a trace: a fake tensor for each parameter, buffer and input, and where its value is found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, permutations
from typing import Any

import torch
from torch import Tensor, fx, nn

from autopar.base.compat.tracing import FakeTensor
from autopar.capture.aliases import Alias
from autopar.capture.blame import Refusal
from autopar.capture.python.guards import is_plain_data
from autopar.capture.python.holders import Access
from autopar.capture.recorder import Recorder
from autopar.capture.sharing import overlap
from autopar.ir.graph import Source
from autopar.ir.trace import Settings


class Sources:
    def __init__(self, recorder: Recorder, settings: Settings) -> None:
        self._recorder, self._settings = recorder, settings
        self.fakes: dict[fx.Node, Tensor] = {}
        self.getters: dict[fx.Node, Callable[[], Tensor]] = {}
        self.optional: set[fx.Node] = set()
        """Plain tensor attributes, which need no placeholder unless the graph uses them."""
        self.memory: dict[fx.Node, Alias] = {}
        """Where each fake lay at first. Assigning to its ``data`` moves it."""
        self._nodes: dict[int, fx.Node] = {}

    def _add(self, source: Source, tensor: Tensor, shape: Sequence[Any], dtype: torch.dtype) -> fx.Node:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise Refusal(f"uses {source.name}, which is a sparse or nested tensor")
        fake, node = self._recorder.placeholder(source, shape, dtype)
        self.fakes[node] = fake.requires_grad_(source.requires_grad)
        self.memory[node] = self._recorder.alias_of(fake)
        return node

    def add_model(self, model: nn.Module) -> None:
        names: dict[nn.Parameter, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        for parameter, (name, *aliases) in names.items():
            if nn.parameter.is_lazy(parameter):
                raise Refusal(f"needs the lazy parameter {name}: call the model once before compiling it")
            dtype = stored = parameter.dtype
            if name in self._settings.parameter_dtypes:
                dtype = self._settings.parameter_dtypes[name]
            elif self._settings.precision and parameter.is_floating_point():
                dtype = self._settings.precision
                has_master = parameter.requires_grad or stored.itemsize > 2
                stored = dtype if not self._settings.master_weights else torch.float32 if has_master else stored
            dtype = stored if name in self._settings.uncast else dtype
            source = Source("parameter", name, stored, tuple(aliases), parameter.requires_grad)
            node = self._nodes[id(parameter)] = self._add(source, parameter, parameter.shape, dtype)
            notes = {key: value for key, value in vars(parameter).items() if key[0] != "_" and is_plain_data(value)}
            vars(self.fakes[node]).update(notes, _is_param=True)
        for name, buffer in model.named_buffers():
            if not buffer.requires_grad:
                self._nodes[id(buffer)] = self._add(Source("buffer", name), buffer, buffer.shape, buffer.dtype)

    def add_input(self, name: str, tensor: Tensor, shape: Sequence[Any]) -> fx.Node:
        return self._add(Source("input", name, requires_grad=tensor.requires_grad), tensor, shape, tensor.dtype)

    def lend(self, tensor: Tensor, access: Access) -> Tensor:
        """The fake that stands in for a tensor found in Python's state."""
        if id(tensor) not in self._nodes:
            if isinstance(tensor, FakeTensor) or tensor.layout != torch.strided or nn.parameter.is_lazy(tensor):
                return tensor
            source = Source("buffer", access.name)
            node = self._nodes[id(tensor)] = self._add(source, tensor, tensor.shape, tensor.dtype)
            self.fakes[node].requires_grad_(tensor.requires_grad)
            self.optional.add(node)
        node = self._nodes[id(tensor)]
        self.getters.setdefault(node, access.get or constant_getter(tensor))
        return self.fakes[node]

    def of_kind(self, kind: str) -> list[fx.Node]:
        return [node for node in self.getters if self._recorder.writer.joint.sources[node].kind == kind]

    def adopt_outside_tensors(self) -> None:
        for real, fake, node in self._recorder.outside.values():
            self.fakes[node], self.getters[node] = fake, constant_getter(real)
            self.memory.setdefault(node, self._recorder.alias_of(fake))
            self.optional.add(node)

    def check_updates_are_separate(self) -> None:
        """Placeholders share no memory, so a write to one would not show in another."""
        joint = self._recorder.writer.joint
        by_storage: dict[int, list[fx.Node]] = defaultdict(list)
        if joint.updates:
            for node, get in self.getters.items():
                if (node.users or node in joint.updates) and type(get()) is Tensor and not get().is_meta:
                    by_storage[get().untyped_storage().data_ptr()].append(node)
        for node, other in chain.from_iterable(permutations(nodes, 2) for nodes in by_storage.values()):
            if node in joint.updates and overlap(self.getters[node](), self.getters[other]()):
                names = joint.sources[node].name, joint.sources[other].name
                raise Refusal("writes to {}, which shares its memory with {}".format(*names))


def constant_getter(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor
