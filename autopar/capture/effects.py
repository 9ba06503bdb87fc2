"""What a call returns and what it does to Python objects, kept as one structure that ``rebuild`` fills again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autopar.base.errors import AutoparError
from autopar.capture.checks import Check
from autopar.capture.python import holders
from autopar.capture.sharing import OutputView, overlap
from autopar.ir import tree
from autopar.ir.layout.sizes import Hints


@dataclass(frozen=True)
class Change:
    name: str
    target: int | Callable[[], Any]
    """The position of an object among the call's arguments, or a function that finds it in the model's state."""
    written: dict[Any, Any]
    removed: list[Any]


def flatten_call(
    output: Any, changes: Sequence[Change], known: Sequence[Any]
) -> tuple[tree.Flattener, list[str], list[tree.Structure]]:
    """The walk over what leaves a call, its tensors' names, and the structure of the output and of each change."""
    flattener = tree.Flattener(known, merge_tensors=True)
    structures = [flattener.walk(output), *(flattener.walk(change.written) for change in changes)]
    names = [path or "output" for path in tree.leaf_paths(structures[0])]
    for change, structure in zip(changes, structures[1:], strict=True):
        names += tree.leaf_paths(structure, change.name)
    return flattener, names, structures


@dataclass
class Rebuild:
    """Turns a graph's outputs into the model's own, and repeats forward's changes.

    *Known* objects are those that the call did not make: the ones among its arguments, then ``state``.
    """

    output: tree.Structure
    changes: Sequence[tuple[Any, tree.Structure, list[Any]]]
    state_length: int
    state: Mapping[int, Callable[[], Any]]
    """The few of them that are needed."""
    views: Sequence[OutputView]
    checks: Sequence[Check]
    separate: Sequence[tuple[int, int, str]] = ()
    """Pairs of known tensors that must not overlap, since one is written in place, and their names."""

    def __call__(self, outputs: Sequence[Tensor], values: Hints, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for check, condition in zip(self.checks, outputs[len(outputs) - len(self.checks) :], strict=True):
            if bool(condition) != check.passes_if:
                raise check.failure()
        arguments = tree.Flattener()
        arguments.walk((args, kwargs))
        known: list[Any] = arguments.objects + [None] * self.state_length
        for index, get in self.state.items():
            known[len(arguments.objects) + index] = get()
        self._check_separate(known)
        outputs = list(outputs)
        for view in self.views:
            base = (outputs if view.is_of_output else known)[view.base]
            outputs[view.output] = view.of(base, outputs[view.output], values)
        builder = tree.Builder(outputs, known, values)
        output = builder.build(self.output)
        # All are found first, since one change may put another container in the place of the next one's.
        targets = [known[target] if isinstance(target, int) else target() for target, _, _ in self.changes]
        for target, (_, structure, removed) in zip(targets, self.changes, strict=True):
            holders.change(target, builder.build(structure), removed)
        return output

    def _check_separate(self, known: Sequence[Any]) -> None:
        positions = {position for pair in self.separate for position in pair[:2] if type(known[position]) is Tensor}
        storages = {position: known[position].untyped_storage().data_ptr() for position in positions}
        for first, second, names in self.separate:
            if storages.get(first, -1) == storages.get(second) and overlap(known[first], known[second]):
                raise AutoparError(
                    f"In this call {names} share memory, and forward writes to the first in place. A compiled call "
                    "would not show that write in the second. Pass a clone of one of them."
                )
