"""One run of a model's forward and backward on fake tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn

from autopar.base.compat.tracing import enable_python_dispatcher, engine_run_backward
from autopar.capture import gradients
from autopar.capture.blame import Refusal
from autopar.capture.dispatch import RecordingMode
from autopar.capture.effects import Change
from autopar.capture.finish import finish
from autopar.capture.loops.rolling import Loops, LoopSite
from autopar.capture.patches import isolated, patched
from autopar.capture.precision import LossesInFloat32, product_dtype
from autopar.capture.python.holders import Holder, StateChanges, difference
from autopar.capture.python.stand_ins import StandIns
from autopar.capture.python.state import PythonState
from autopar.capture.results import CallResults
from autopar.capture.sources import Sources, constant_getter
from autopar.capture.substitutes import substituted
from autopar.capture.symbols import Symbols, meta_of
from autopar.ir import tree
from autopar.ir.graph import Source
from autopar.ir.trace import Settings, Trace


class Tracer:
    def __init__(
        self,
        model: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        settings: Settings,
        failures: Mapping[LoopSite, int],
        keeps_ties: bool,
    ) -> None:
        """Without ``keeps_ties``, a tensor that is passed twice is traced as two."""
        self.model, self.settings = model, settings
        self.leaves, self.structure = tree.flatten((args, kwargs))
        self.ties = tree.ties(self.leaves) if keeps_ties else ()
        self.symbols = Symbols([leaf.shape for leaf in self.leaves], settings.dynamic)
        self.recorder = RecordingMode(self.symbols, torch.device(settings.device), product_dtype(settings))
        self.joint = self.recorder.writer.joint
        self.sources = Sources(self.recorder, settings)
        stand_ins = StandIns(self.recorder.refuse, self.recorder.draws)
        self.state = PythonState(self.sources.lend, stand_ins)
        self.loops = Loops(self.recorder, self.symbols, self.state, failures)
        stand_ins.builtins["range"] = self.loops.stand_in(stand_ins.is_tracing)
        self.recorder.monitor = self.state.monitor
        self.caches = self.state.reach.caches
        self.inputs: list[fx.Node] = []
        self.probes: dict[int, fx.Node] = {}
        self.notes: StateChanges = {}
        """What forward changed in state that it also reads, if that involves no tensor or varying size."""

    def trace(self) -> Trace:
        with ExitStack() as stack:
            stack.enter_context(isolated())
            self._add_placeholders()
            self._enter_modes(stack)
            results = self._run()
        if self.recorder.refusal is not None:
            raise self.recorder.refusal
        parameters, buffers = self.sources.of_kind("parameter"), self.sources.of_kind("buffer")
        self.guards = self.state.guards((self.joint.sources[n].name, self.sources.getters[n]) for n in parameters)
        if not self.guards.hold():
            raise Refusal(f"reads state that differs each time it is looked at: {self.guards.change()}")
        notices_ties = self.state.compares_tensors or not self.joint.updates.keys().isdisjoint(self.inputs)
        self.sources.check_updates_are_separate()
        self.symbols.settle_graph(self.joint)
        rebuild = results.rebuild()
        finish(self.joint, self.sources.optional)
        getters = self.sources.getters | {node: constant_getter(value) for node, value in self.joint.constants.items()}
        return Trace(
            joint=self.joint,
            inputs=self.inputs,
            state={node: getters[node] for node in self.joint.sources if node in getters},
            requires_grad=results.requires_grad,
            bind=self.symbols.binder(),
            rebuild=rebuild,
            is_current=self.guards.hold,
            change=self.guards.change,
            ties=self.ties if notices_ties or self.ties else None,
            compared=[node for node in self.sources.getters if node in self.joint.sources and self._is_compared(node)],
            unsaved={
                node
                for node in (*self.inputs, *buffers)
                if node.users and self.sources.memory[node] not in self.recorder.saved
            },
            feeders=results.feeders,
            probes=self.probes,
        )

    def _is_compared(self, node: fx.Node) -> bool:
        return self.state.compares_tensors and self.joint.sources[node].name.rpartition(".")[2] in self.guards.names

    def drop_fakes(self) -> None:
        self.sources.fakes.clear()
        self.recorder.outside.clear()
        self.state.forget()

    def _add_placeholders(self) -> None:
        self.sources.add_model(self.model)
        names = tree.input_names(self.model.forward, self.structure)
        self.inputs = list(map(self.sources.add_input, names, self.leaves, self.symbols.shapes))
        self.joint.rows.update((self.inputs[leaf], dim) for leaf, dim in self.settings.rows.items())

    def _enter_modes(self, stack: ExitStack) -> None:
        stack.enter_context(patched(self.model, self.recorder))
        stack.enter_context(substituted(wide_losses=self.settings.precision is not None))
        for context in self.settings.contexts:
            stack.enter_context(context())
        stack.enter_context(
            self.state.followed(self.model, [self.settings.entry, *tree.foreign_objects(self.structure)])
        )
        if self.symbols.env is not None:
            stack.enter_context(enable_python_dispatcher())
        stack.enter_context(self.recorder.fakes.mode)
        stack.enter_context(self.recorder)
        if self.settings.precision is not None:
            stack.enter_context(LossesInFloat32())

    def _run(self) -> CallResults:
        low = None if self.settings.follows_autocast else self.settings.precision
        fakes = [self.sources.fakes[node] for node in self.inputs]
        given = [fake.to(low) if low and fake.is_floating_point() else fake for fake in fakes]
        versions = [self.recorder.read(tensor) for tensor in given]
        output, arguments, changes = self._forward(given)
        self._update_inputs(given, versions)
        self.sources.adopt_outside_tensors()
        after_forward = self.state.changes()
        results = CallResults(self.recorder, self.symbols, self.sources, self.state)
        outputs = results.collect(output, arguments, self.inputs, changes, after_forward)
        self.loops.check(value for structure in results.structures for value in tree.foreign_objects(structure))
        self._check_autograd_state(outputs)
        self._backward(outputs, results)
        self._check_backward_changed_nothing(after_forward)
        results.follow_recomputation(after_forward)
        self._update_state()
        self._check_state_settles(after_forward, given)
        self.loops.check(())
        return results

    def _forward(self, given: Sequence[Tensor]) -> tuple[Any, list[Any], list[Change]]:
        """The output, the objects among the arguments, and what forward changed in them."""
        builder = tree.Builder([given[first] for first in self.ties] or given)
        args, kwargs = builder.build(self.structure)
        before = {i: tree.entries(value) for i, value in enumerate(builder.objects) if not torch.is_tensor(value)}
        output = (self.settings.entry or self.model.__call__)(*args, **kwargs)
        self.state.check_repeatable()
        if self.settings.outputs is not None:
            output = tree.select(output, self.settings.outputs)
        changes = [
            Change(type(builder.objects[i]).__name__, i, *difference(old, tree.entries(builder.objects[i])))
            for i, old in before.items()
        ]
        return output, builder.objects, [change for change in changes if change.written or change.removed]

    def _update_inputs(self, given: Sequence[Tensor], versions: Sequence[fx.Node]) -> None:
        for node, tensor, version in zip(self.inputs, given, versions, strict=True):
            if self.recorder.read(tensor) is not version:
                if tensor.grad_fn is not None:
                    raise Refusal(
                        f"writes a value that needs a gradient into its input {self.joint.sources[node].name}"
                    )
                self._update(node, tensor.to(node.meta["value"].dtype))

    def _update(self, node: fx.Node, tensor: Tensor) -> None:
        if meta_of(tensor) != node.meta["value"]:
            raise Refusal(f"changes the shape of {self.joint.sources[node].name} in place")
        if (final := self.recorder.read(tensor)) is not node:
            self.joint.updates[node] = final

    def _update_state(self) -> None:
        self.sources.adopt_outside_tensors()
        for node in self.sources.of_kind("parameter"):
            self._update(node, self.sources.fakes[node])
        for node in self.sources.of_kind("buffer"):
            if (final := self.sources.memory[node].read(self.recorder.writer)) is not node:
                self.joint.updates[node] = final

    def _check_autograd_state(self, outputs: Sequence[Tensor]) -> None:
        for name, tensor in zip(self.joint.output_names, outputs, strict=False):
            if tensor.retains_grad:
                raise Refusal(f"calls retain_grad on {name}")
        for node, fake in self.sources.fakes.items():
            source = self.joint.sources[node]
            if source.requires_grad and fake.grad is not None:
                raise Refusal("calls backward itself")
            if source.kind == "parameter" and fake.requires_grad != source.requires_grad:
                raise Refusal(f"changes whether {source.name} needs a gradient")
        loose = [node for node in self.sources.of_kind("buffer") if self.sources.fakes[node].requires_grad]
        for position in gradients.reached(outputs, [self.sources.fakes[node] for node in loose]):
            name = self.joint.sources[loose[position]].name
            raise Refusal(f"uses {name}, which needs a gradient but is neither one of its parameters nor an input")

    def _backward(self, outputs: Sequence[Tensor], results: CallResults) -> None:
        starts = self.settings.tangents
        if starts is None:
            starts = results.bases_of(gradients.guess_tangents(outputs, self.joint.output_names))
        roots = {
            index: outputs[index] for index in sorted(starts) if index < len(outputs) and outputs[index].requires_grad
        }
        if not roots:
            return
        for index in sorted(self.settings.retained):
            self._probe(index, outputs[index])
        tangents = []
        for index, root in roots.items():
            source = Source("tangent", self.joint.output_names[index])
            tangent, self.joint.tangents[index] = self.recorder.placeholder(source, root.shape, root.dtype)
            tangents.append(tangent)
        self.recorder.writer.backward = True
        # The engine is called directly, since the public functions switch function modes off while they run.
        # Accumulating into ``grad`` is what lets a reentrant checkpoint work.
        with torch.autocast(self.recorder.device.type, enabled=False), torch.no_grad():
            options = {"allow_unreachable": True, "accumulate_grad": True}
            engine_run_backward(tuple(roots.values()), tuple(tangents), False, False, (), **options)
            for node, fake in self.sources.fakes.items():
                if self.joint.sources[node].requires_grad and fake.grad is not None:
                    self.joint.gradients[node] = self.recorder.read(fake.grad)
        self.recorder.writer.backward = False

    def _probe(self, index: int, output: Tensor) -> None:
        """Let the graph also return this output's whole gradient, as that of a placeholder."""
        source = Source("input", f"#gradient of {self.joint.output_names[index]}", requires_grad=True)
        node = self.probes[index] = self.recorder.writer.placeholder(source, meta_of(output))

        def keep(gradient: Tensor | None) -> None:
            if gradient is not None:
                self.joint.gradients[node] = self.recorder.read(gradient)

        output.register_hook(keep)

    def _check_backward_changed_nothing(self, after_forward: StateChanges) -> None:
        """A checkpoint's recomputation may repeat what forward wrote; anything else is a hook's side effect."""
        for holder, (written, removed) in self.state.changes().items():
            earlier = after_forward.get(holder, ({}, []))
            for key in (*written, *removed):
                if key not in earlier[0] and key not in earlier[1]:
                    raise Refusal(f"changes {holder.path(key)} during backward", holder.where(key))

    def _check_state_settles(self, first: StateChanges, given: Sequence[Tensor]) -> None:
        """State that forward both reads and changes costs another trace. A cache stops changing; a counter never."""
        before = _summary(self.state, first)
        if before:
            self._forward([tensor.detach().clone() for tensor in given])
            for (holder, key), value in _summary(self.state, self.state.changes()).items():
                if before.get((holder, key)) != value:
                    raise Refusal(f"changes {holder.path(key)} at every call", holder.where(key))
            if all(tree.is_static(structure) for structure, _ in before.values()):
                for holder, key in before:
                    written, removed = self.notes.setdefault(holder, ({}, []))
                    if key in first[holder][0]:
                        written[key] = first[holder][0][key]
                    else:
                        removed.append(key)


def _summary(state: PythonState, changes: StateChanges) -> dict[tuple[Holder, Any], Any]:
    """What a later trace would be told about each changed entry that forward reads, if this one was told otherwise."""
    found = {}
    for holder, (written, removed) in changes.items():
        for key in (*written, *removed):
            if state.was_read(holder, key):
                form = _form(written.get(key))
                if not (key in written and form[1] and form == _form(holder.lent.get(key))):
                    found[holder, key] = form
    return found


def _form(value: Any) -> tuple[tree.Structure, list[Any]]:
    leaves, structure = tree.flatten(value)
    return structure, list(map(meta_of, leaves))
