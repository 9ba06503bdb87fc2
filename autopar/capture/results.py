"""``CallResults``: what leaves one traced call, by being returned or by being stored in Python's state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from autopar.capture import effects, gradients
from autopar.capture.blame import Refusal
from autopar.capture.effects import Change
from autopar.capture.python.holders import StateChanges
from autopar.capture.python.state import PythonState
from autopar.capture.recorder import Recorder
from autopar.capture.sharing import Views
from autopar.capture.sources import Sources
from autopar.capture.symbols import Symbols, meta_of
from autopar.ir import tree


class CallResults:
    """Whatever the call did not make leaves as the very object that the caller has."""

    def __init__(self, recorder: Recorder, symbols: Symbols, sources: Sources, state: PythonState) -> None:
        self._recorder, self._settle, self._sources, self._state = recorder, symbols.settle, sources, state
        self._joint = recorder.writer.joint

    def collect(
        self,
        output: Any,
        arguments: Sequence[Any],
        inputs: Sequence[fx.Node],
        changes: list[Change],
        state: StateChanges,
    ) -> list[Tensor]:
        """Set the graph's outputs, and return their fakes. ``changes`` are those to the arguments."""
        joint, sources, fakes = self._joint, self._sources, self._sources.fakes
        buffers = sources.of_kind("buffer")
        moved = [node for node in buffers if self._recorder.alias_of(fakes[node]) is not sources.memory[node]]
        self._changes = [*map(self._move, moved), *changes, *self._state_changes(state)]
        # An input that was cast, or made to need a gradient, is no longer the caller's own.
        own = {id(fakes[node]) for node in inputs if fakes[node].requires_grad == joint.sources[node].requires_grad}
        known = [value if not isinstance(value, Tensor) or id(value) in own else object() for value in arguments]
        held = [*((fakes[node], sources.getters[node]) for node in buffers), *self._state.reach.objects.values()]
        self._getters, self._first_held = [get for _, get in held], len(known)
        places = [position for position, value in enumerate(arguments) if isinstance(value, Tensor)]
        self._inputs = dict(zip(inputs, places, strict=True))
        self._buffers = {node: len(known) + position for position, node in enumerate(buffers)}
        known += [value for value, _ in held]
        walk, names, self.structures = effects.flatten_call(output, self._changes, known)
        views, self._met = Views(self._recorder.alias_of), walk.met_again
        outputs = [*walk.leaves, *views.shared_bases(walk.leaves, sources.fakes.values())]
        names += [f"base.{index}" for index in range(len(walk.leaves), len(outputs))]
        self.feeders = gradients.feeders(outputs)
        positions = [at for node, at in (self._inputs | self._buffers).items() if node not in moved]
        bases = {at: base for at in positions if isinstance(base := known[at], Tensor)}
        # The gradient of an output that feeds another must be asked of the graph.
        self._views = views.find(outputs, bases, {index for others in self.feeders.values() for index in others})
        self._checks = [check for _, check in self._recorder.checks]
        joint.outputs = [*map(self._recorder.read, outputs), *(condition for condition, _ in self._recorder.checks)]
        joint.output_names = [*names, *(check.name for check in self._checks)]
        self.requires_grad = [tensor.requires_grad for tensor in outputs] + [False] * len(self._checks)
        self._find_replacements(state, [f"{change.name}.data" for change in self._changes[: len(moved)]])
        return outputs

    def _move(self, node: fx.Node) -> Change:
        """Assigning to a buffer's ``data`` leaves its old memory as it was."""
        name, fake = self._joint.sources[node].name, self._sources.fakes[node]
        if meta_of(fake) != node.meta["value"]:
            raise Refusal(f"changes the shape of {name} in place")
        return Change(name, self._sources.getters[node], {"data": fake.detach()}, [])

    def _state_changes(self, changed: StateChanges) -> list[Change]:
        for holder, (written, removed) in changed.items():
            if self._state.tables.get(holder) in ("_parameters", "_modules"):
                raise Refusal(f"replaces {holder.path([*written, *removed][0])}", holder.where())
        return [Change(holder.access.name, holder.locator(), *parts) for holder, parts in changed.items()]

    def _find_replacements(self, changed: StateChanges, names: list[str]) -> None:
        """The outputs that take the place of a tensor like themselves."""
        for holder, (written, _) in changed.items():
            if holder in self._state.tables or not holder.is_whole:
                names += [
                    holder.path(k)
                    for k, new in written.items()
                    if k in holder.read and _is_like(new, holder.lent.get(k))
                ]
        self._joint.whole_outputs = {i for i, name in enumerate(self._joint.output_names) if name in names}

    def follow_recomputation(self, after_forward: StateChanges) -> None:
        """A checkpointed block replaces its buffers a second time, in backward."""
        joint = self._joint
        indices = {joint.output_names[index]: index for index in joint.whole_outputs}
        for holder, (written, _) in after_forward.items():
            for key, now in holder.entries().items():
                if key in written and holder.path(key) in indices and _is_like(now, written[key]):
                    joint.outputs[indices[holder.path(key)]] = self._recorder.read(now)

    def bases_of(self, outputs: set[int]) -> set[int]:
        """The graph's outputs that get the gradients of these."""
        for view in reversed(self._views):
            if view.output in outputs:
                outputs = outputs - {view.output} | ({view.base} if view.is_of_output else set())
        return outputs

    def rebuild(self) -> effects.Rebuild:
        """Once tracing is over. The result holds no fake tensor."""
        joint = self._joint
        output, *written = (tree.map_sizes(structure, self._settle) for structure in self.structures)
        changes = [(c.target, structure, c.removed) for c, structure in zip(self._changes, written, strict=True)]
        places = self._inputs | self._buffers
        separate = [
            (places[node], places[other], f"{joint.sources[node].name} and {joint.sources[other].name}")
            for node in places
            if node in joint.updates
            for other in (places if node in self._inputs else self._inputs)
            if other is not node and (other.users or other in joint.updates)
        ]
        views = [view.settled(self._settle) for view in self._views]
        needed = {*self._met, *(v.base for v in views if not v.is_of_output), *(at for s in separate for at in s[:2])}
        state = {index: get for index, get in enumerate(self._getters) if self._first_held + index in needed}
        self._changes = []
        return effects.Rebuild(output, changes, len(self._getters), state, views, self._checks, separate)


def _is_like(new: Any, old: Any) -> bool:
    return (
        isinstance(new, Tensor) and isinstance(old, Tensor) and not new.requires_grad and meta_of(new) == meta_of(old)
    )
