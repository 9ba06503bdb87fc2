"""``Recorder``: what a rewrite can do with the graph that is being traced."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar.base.compat.tracing import FakeTensor
from autopar.capture.aliases import Alias
from autopar.capture.blame import Refusal
from autopar.capture.checks import Check
from autopar.capture.draws import Draws, is_random
from autopar.capture.fakes import Fakes
from autopar.capture.symbols import SYMBOLIC, Symbols, expression
from autopar.capture.writer import Writer
from autopar.ir.graph import Source

aten = torch.ops.aten

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format")


class Recorder(ABC):
    """Writes calls on fake tensors into the graph. Each fake carries the ``Alias`` that says which node it holds."""

    def __init__(self, symbols: Symbols, device: torch.device, precision: torch.dtype | None) -> None:
        self.writer = Writer()
        self.fakes = Fakes(symbols.env, device)
        self.device, self.precision = device, precision
        self.refusal: Refusal | None = None
        """The first one, kept in case the model catches it."""
        self.outside: dict[int, tuple[Tensor, Tensor, fx.Node]] = {}
        """Real tensors that forward reached by itself, each with its fake twin and placeholder."""
        self.checks: list[tuple[fx.Node, Check]] = []
        self.saved: set[Alias] = set()
        """The memory that backward has read."""
        self.draws = Draws()
        self.foreign_graph: fx.Graph | None = None
        """The graph of a tensor that was used in another."""

    def refuse(self, refusal: Refusal) -> Refusal:
        self.refusal = self.refusal or refusal
        return refusal

    @property
    def is_differentiating(self) -> bool:
        """Whether backward is running, and not a checkpoint's recomputation."""
        return self.writer.backward and not torch.is_grad_enabled()

    def require(self, condition: Tensor, check: Check) -> None:
        """Test this value after each call. A recomputation only repeats what forward has required."""
        if self.is_differentiating:
            raise Refusal("checks the value of a tensor in backward")
        self.checks.append((self.writer.view(self.read(condition), ()), check))

    def placeholder(self, source: Source, shape: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, fx.Node]:
        fake = self.fakes.empty(shape, dtype)
        node = self.writer.placeholder(source, self.fakes.value_of(fake))
        return self.hold(fake, node), node

    def share(self, fake: Any, alias: Alias) -> Tensor:
        fake.autopar_alias = alias
        return fake

    def hold(self, fake: Tensor, node: fx.Node) -> Tensor:
        """Let a tensor with memory of its own hold ``node``."""
        alias = Alias(node)
        alias.layout = self.fakes.form(fake).strides
        return self.share(fake, alias)

    def alias_of(self, tensor: Tensor) -> Alias:
        alias = getattr(self._faked(tensor), "autopar_alias", None)
        if alias is None or alias.node.graph is not self.writer.joint.graph:
            self.foreign_graph = alias and alias.node.graph
            raise Refusal("uses a tensor that was made out of the tracer's sight, or kept from an earlier trace")
        return alias

    def read(self, tensor: Tensor) -> fx.Node:
        alias = self.alias_of(tensor)
        if self.writer.backward:
            self.saved.add(alias.root or alias)
        return alias.read(self.writer)

    def write(self, tensor: Tensor, value: Tensor) -> None:
        self.alias_of(tensor).write(self.writer, self.read(self.call(aten.copy.default, tensor, value)))

    def _faked(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._faked(item) for item in value]
        if not isinstance(value, Tensor) or isinstance(value, FakeTensor):
            return value
        if value.requires_grad and torch.is_grad_enabled():
            raise Refusal("uses a tensor that needs a gradient but is neither one of its parameters nor an input")
        if id(value) not in self.outside:
            if value.layout != torch.strided:
                raise Refusal("uses a sparse tensor")
            source = Source("buffer", f"<tensor {len(self.outside)}>")
            self.outside[id(value)] = (value, *self.placeholder(source, value.shape, value.dtype))
        return self.outside[id(value)][1]

    @abstractmethod
    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Record any operator on fake tensors, and return its fake result."""

    def record(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """Append one call, whose fake result is known."""
        kept = {k: self._argument(v) for k, v in kwargs.items() if k not in _PLACEMENT or target is aten.clone.default}
        node = self.writer.call(target, self.fakes.value_of(result), *map(self._argument, args), **kept)
        if is_random(target, args, kwargs):
            node.meta["random"] = self.draws.next()
        if isinstance(result, Tensor):
            return self.hold(result, node)
        for index, item in enumerate(result):
            if isinstance(item, Tensor):
                self.hold(item, self.writer.item(node, index))
            elif isinstance(item, (list, tuple)):
                raise Refusal(f"calls {target}, which returns nested lists of tensors")
        return result

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.read(value)
        if isinstance(value, (list, tuple)):
            return [self._argument(item) for item in value]
        return expression(value) if isinstance(value, SYMBOLIC) else value
