"""Changing a joint graph while keeping its contract."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from autopar.ir.builder import GraphBuilder
from autopar.ir.cleanup import rename_results, results
from autopar.ir.graph import Joint
from autopar.ir.trace import Settings
from autopar.passes.patterns import CAST, aten

_INHERITED = ("backward", "modules", "origin", "checkpointed")


def value(node: Any) -> Any:
    """A node's ``TensorMeta``; ``None`` for a scalar argument."""
    return node.meta["value"] if isinstance(node, fx.Node) else None


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("backward", False)


def is_dim(dim: Any, wanted: int, node: fx.Node) -> bool:
    return isinstance(dim, int) and (dim - wanted) % value(node).ndim == 0


def before_widening(node: Any) -> Any:
    """The half-precision tensor of which ``node`` is the fp32 cast, or else ``node``."""
    if isinstance(node, fx.Node) and node.target is CAST and value(node).dtype == torch.float32:
        return node.args[0] if value(node.args[0]).dtype in (torch.float16, torch.bfloat16) else node
    return node


def items(node: fx.Node) -> dict[Any, fx.Node]:
    """The results of a call that are in use, by index."""
    return {user.args[1]: user for user in node.users}


class InsertionPoint(GraphBuilder):
    """Makes calls just before a node, with its phase and modules, or those of ``like``. ``marks`` replace some."""

    def __init__(self, anchor: fx.Node, like: fx.Node | None = None, **marks: Any) -> None:
        self._anchor, meta = anchor, (like or anchor).meta
        self._marks = {key: marks.get(key, meta[key]) for key in _INHERITED if key in meta}

    def call(self, target: Any, result: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        with self._anchor.graph.inserting_before(self._anchor):
            node = self._anchor.graph.create_node("call_function", target, args, kwargs, "made")
        node.meta.update(self._marks, value=result)
        return node


class Editor:
    """Calls that a change leaves unread let go of their operands in ``sweep``, and leave the graph after ``finish``."""

    def __init__(self, joint: Joint, settings: Settings) -> None:
        self.joint, self.settings = joint, settings
        self.results = results(joint)
        self._renamed: dict[fx.Node, fx.Node] = {}
        self._unread: list[fx.Node] = []
        self._dead: set[fx.Node] = set()

    def calls(self, *targets: Any) -> Iterator[fx.Node]:
        """The live calls of these operators, in graph order."""
        find = self.joint.graph.find_nodes
        nodes = sorted(node for target in targets for node in find(op="call_function", target=target, sort=False))
        return (node for node in nodes if node.users or node in self.results)

    def sole_user(self, node: fx.Node) -> fx.Node | None:
        return next(iter(node.users)) if len(node.users) == 1 and node not in self.results else None

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        assert value(old) == value(new), (old, new)
        old.replace_all_uses_with(new)
        if old in self.results:
            self.results ^= {old}
            self.results.add(new)
            self._renamed[old] = new
        self._release(old)

    def set_args(self, node: fx.Node, args: Sequence[Any]) -> None:
        self._unread += node.all_input_nodes
        node.args = tuple(args)

    def _release(self, node: fx.Node) -> None:
        self._dead.add(node)
        self.set_args(node, ())
        node.kwargs = {}

    def sweep(self) -> None:
        while self._unread:
            node = self._unread.pop()
            if not node.users and node.op != "placeholder" and node not in self.results and node not in self._dead:
                self._release(node)

    def finish(self) -> None:
        def latest(node: fx.Node) -> fx.Node:
            while node in self._renamed:
                node = self._renamed[node]
            return node

        rename_results(self.joint, {node: latest(node) for node in self._renamed})

    def summands(self, *terms: fx.Node) -> Summands | None:
        """``None`` unless the terms are all added into one sum, by additions whose partial results nothing reads."""
        adds = {term: next((user for user in term.users if _is_plain_add(user)), None) for term in terms}
        roots = {add and self.whole_sum(add) for add in adds.values()}
        if len(adds) < len(terms) or len(roots) > 1 or None in roots:
            return None
        return Summands(self, adds)  # type: ignore[arg-type]

    def whole_sum(self, add: fx.Node) -> fx.Node:
        while (user := self.sole_user(add)) is not None and _is_plain_add(user):
            add = user
        return add


def _is_plain_add(node: fx.Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or len(node.args) != 2 or node.args[0] is node.args[1]:
        return False
    return value(node.args[0]) == value(node.args[1]) == value(node)


class Summands:
    """Some terms of a sum. Autograd adds up a tensor's gradients in any grouping, mixed with those from elsewhere."""

    def __init__(self, editor: Editor, adds: dict[fx.Node, fx.Node]) -> None:
        self._editor, self._adds = editor, adds
        self._last = max(adds, key=adds.__getitem__)
        self.last = adds[self._last]
        """The last addition of one of the terms."""
        self.place = InsertionPoint(self.last)

    def become(self, total: fx.Node) -> None:
        """Put ``total``, made at ``place``, in the sum instead of the terms."""
        add = self._adds.pop(self._last)
        self._editor.set_args(add, [total if arg is self._last else arg for arg in add.args])
        while self._adds:
            term, add = self._adds.popitem()
            other: Any = add.args[add.args[0] is term]
            if self._adds.get(other) is add:
                self._adds[other] = next(iter(add.users))
            self._editor.replace(add, other)
