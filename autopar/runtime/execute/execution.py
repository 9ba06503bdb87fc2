"""``CallState``: one call of a compiled module, from its forward to the end of its backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat import autograd
from autopar.base.compat.tensors import has_hooks, version_of
from autopar.base.errors import BackwardError, RankMismatchError
from autopar.ir.program import SUMS, State, gradient_key
from autopar.job.comm import agreement
from autopar.job.comm.sums import Sums
from autopar.job.comm.turns import TurnKind, TurnRequest
from autopar.runtime.batch.rows import Rows
from autopar.runtime.budget import storages
from autopar.runtime.execute.compiled import Binding, CompiledCall
from autopar.runtime.execute.executor import held_in
from autopar.runtime.execute.readiness import Agreed, Intent, Readiness, agree, compare_tangents
from autopar.runtime.execute.snapshot import Snapshot
from autopar.runtime.interface import Load
from autopar.state.parameters import copies
from autopar.state.parameters.gradients import accumulate_for_others
from autopar.state.tensors.dtensors import local_of

Recompile: TypeAlias = Callable[[Binding, Load, AbstractSet[int], AbstractSet[int]], Binding]
"""Gives the same call for another load, other outputs that backward starts from, and other retained outputs."""

_COPIED_OUTPUT_ELEMENTS = 4096
"""A smaller output is copied, so that ``loss /= k`` cannot touch what backward reads."""


class Status(Enum):
    """Forward leaves a call ``SAVED``. Each backward takes it through ``RUNNING`` to one of the three below that."""

    SAVED = auto()
    """It has the activations for one backward from the expected outputs. The budget may drop them."""
    RUNNING = auto()
    DROPPED = auto()
    """It has only its snapshot, from which a backward runs forward again."""
    SPENT = auto()
    """So too, but it has had its backward, and waits only in case another of its losses gets one."""
    RELEASED = auto()
    """It holds nothing."""


@dataclass
class _RunningBackward:
    compiled: CompiledCall
    defers: bool
    groups_done: int = 0


class _OpenLoss:
    """Lives on a scalar output's node of autograd, and so as long as a backward could start there."""

    def __init__(self, call: CallState, index: int) -> None:
        self._call, self._index = call, index

    def __del__(self) -> None:
        self._call.close_loss(self._index)


class CallState:
    """The tensors of one call, and the ``Status`` that says which of them it still has."""

    _snapshot: Snapshot
    _backward: _RunningBackward
    _output_kinds: list[tuple[torch.Size, torch.dtype]]
    _has_input_gradients: bool
    _saved_bytes: int | None

    def __init__(self, binding: Binding, rows: Rows | None, seed: int, recompile: Recompile) -> None:
        self.binding, self.compiled, self.rows, self.part = binding, binding.compiled, rows, binding.compiled.part
        self.comm, self._seed, self._recompile = self.part.context.comm, seed, recompile
        self.status = Status.RELEASED
        self.tensors: list[Tensor] = []
        """The model's, as forward found them."""
        self.stores_gradients = False
        """Those of the running backward go to ``.grad``, and not to ``torch.autograd.grad``."""
        self.tangents: dict[int, Tensor] = {}
        """The gradients of the outputs that have arrived, until backward starts from them."""
        self.input_bytes = 0
        """Of the snapshot."""
        self._number: int | None = None
        self._state: State = {}
        self._saved_outputs: list[tuple[Tensor, int]] = []
        """Those that backward reads, with their versions."""
        self._used: frozenset[int] = frozenset()
        """The outputs from which a backward has started that did not retain the graph."""
        self._open_losses = self.compiled.scalars

    @property
    def is_spent(self) -> bool:
        return self.status is Status.SPENT and not self.tangents

    @property
    def _is_used_up(self) -> bool:
        """No backward can start any more."""
        return bool(self._used) and not self._open_losses

    def forward(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad(), self._no_autocast():
            snapshot = Snapshot(self.compiled, leaves, self.rows, self._seed)
            state = snapshot.run(self.binding)
            snapshot.write_back(state, leaves)
            outputs = [state.pop(key).detach() for key in self.compiled.outputs]
            for index, place in enumerate(self.binding.output_rows if self.rows else ()):
                if self.rows and place:
                    outputs[index] = self.rows.to_given(outputs[index], *place)
            if self.compiled.differentiable:
                self._save(snapshot, state, outputs)
                if self.rows:
                    self._number = self.part.context.arbiter.register(self)
                    self._output_kinds = [(y.shape, y.dtype) for y in outputs]
                    self._has_input_gradients = any(leaf.requires_grad for leaf in leaves)
        return outputs

    def _save(self, snapshot: Snapshot, state: State, outputs: list[Tensor]) -> None:
        self.status, self._snapshot, self._state, saved = Status.SAVED, snapshot, state, None
        self.tensors = snapshot.tensors
        snapshot.watch()
        for index, output in enumerate(outputs):
            if output.numel() <= _COPIED_OUTPUT_ELEMENTS:
                outputs[index] = output.clone()
                continue
            saved = storages(held_in(state)) if saved is None else saved
            if output.untyped_storage().data_ptr() in saved:
                self._saved_outputs.append((output.detach(), version_of(output)))
        self.input_bytes, self._saved_bytes = snapshot.size_bytes(outputs), None
        self.part.context.backlog.add(self)

    def saved_bytes(self) -> int:
        if self.status is not Status.SAVED:
            return 0
        if self._saved_bytes is None:
            lasting = storages(chain(*map(copies.with_copy, self.tensors), self._snapshot.copies()))
            self._saved_bytes = sum(n for at, n in storages(held_in(self._state)).items() if at not in lasting)
        return self._saved_bytes

    def drop_saved(self) -> None:
        if self.is_spent:
            self._release()
        elif self.status is Status.SAVED:
            self._drop_activations()

    def _drop_activations(self) -> None:
        self.status, self._state, self._saved_outputs = Status.DROPPED, {}, []

    def open_loss(self, index: int) -> _OpenLoss | None:
        """For an output's node to hold, if the call could outlive a backward for that output's sake."""
        is_loss = index in self._open_losses and len(self.compiled.differentiable) > 1
        return _OpenLoss(self, index) if is_loss else None

    def close_loss(self, index: int) -> None:
        self._open_losses -= {index}
        if self.is_spent and not self._open_losses:
            self._release()

    def _release(self) -> None:
        self.status, self.tensors, self.input_bytes = Status.RELEASED, [], 0
        self._snapshot.clear()
        self.part.context.backlog.remove(self)

    def _start_backward(self) -> None:
        tangents, self.tangents = self.tangents, {}
        roots, binding, stores = frozenset(tangents), self.binding, autograd.backward_reaches_all_leaves()
        self._check_backward(roots)
        defers = self.part.deferral.is_allowed and stores and not any(map(has_hooks, self.tensors))
        turn = (
            TurnRequest(TurnKind.BACKWARD, -self._number, self._number)
            if self._number is not None and roots and stores
            else None
        )
        all_roots, reruns, load = self._agree(roots, frozenset(), defers, turn)
        for index in all_roots - roots:
            shape, dtype = self._output_kinds[index]
            tangents[index] = torch.zeros(shape, dtype=dtype, device=self.comm.device)
        if not self.compiled.has_run_backward and self.rows is None and not self.part.name:
            compare_tangents(self.compiled, tangents)
        self.compiled.has_run_backward = True
        if reruns:
            self._drop_activations()
            binding = self._recompile(binding, load, all_roots, frozenset())
        self.compiled.siblings.preferred = binding.compiled
        self.part.context.backlog.shrink(binding.spare_bytes(load), but=self)
        self._state = self._rerun(binding) if reruns else self._state
        self._enter_tangents(self._state, binding, tangents)
        self.status, self._backward = Status.RUNNING, _RunningBackward(binding.compiled, defers)
        self.stores_gradients, self._saved_outputs = stores, []
        if not autograd.backward_retains_graph():
            self._used |= roots
            self._open_losses -= self.compiled.behind(roots)
        if self._is_used_up:
            self._snapshot.clear()
            self.input_bytes = 0
        autograd.after_backward(self._end_backward)

    def _check_backward(self, roots: frozenset[int]) -> None:
        if torch.is_grad_enabled():
            raise BackwardError(
                "backward with create_graph=True is not supported through a compiled model. "
                "Take the inner gradient inside forward, with torch.autograd.grad: that is compiled with the rest."
            )
        if self.part.context.is_over:
            raise BackwardError(
                "The model was compiled again between this forward and its backward. Run forward again."
            )
        if self.status is Status.RELEASED or roots & self._used or self._is_used_up:
            raise BackwardError(
                "Trying to backward through the graph a second time: its saved tensors have been freed. "
                "Pass retain_graph=True to the first backward, or add the losses and call backward once."
            )

    def _agree(
        self, roots: frozenset[int], retained: frozenset[int], defers: bool, turn: TurnRequest | None = None
    ) -> Agreed:
        self.status = Status.DROPPED if self.status is Status.SPENT else self.status
        cleared = set() if retained else self.part.deferral.cleared()
        changed = self._snapshot.changed()
        saved = storages(held_in(self._state)) if changed else {}
        is_spoilt = any(x.numel() and x.untyped_storage().data_ptr() in saved for x in map(local_of, changed.values()))
        load = self.compiled.load(self.binding, self.input_bytes)
        is_ready = self.status is Status.SAVED and self.binding.bears(load)
        reruns = not is_ready or any(version_of(output) != version for output, version in self._saved_outputs)
        own = Readiness(reruns, bool(changed), is_spoilt, *load, hash(roots) & 2**62 - 1)
        result = agree(
            self.compiled, Intent(roots, retained, defers, len(cleared), self._number), own, list(changed), turn
        )
        if cleared:
            self.part.deferral.finish(cleared)
        return result

    def _rerun(self, binding: Binding) -> State:
        if self.rows and self.rows.order and binding.compiled.reads_order:
            raise BackwardError(
                "A backward from these outputs may depend on the order of the rows, which forward has dealt out "
                "among the ranks. Pass balance=False."
            )
        with self._no_autocast():
            compiled, state = binding.compiled, self._snapshot.run(binding)
        for key in (*compiled.outputs, *compiled.input_updates.values(), *(k.update for k in compiled.tensors)):
            state.pop(key or "", None)
        return state

    def _enter_tangents(self, state: State, binding: Binding, given: Mapping[int, Tensor]) -> None:
        for index, key in binding.compiled.tangents.items():
            tangent, place = given[index], binding.output_rows[index]
            tangent = tangent if tangent.layout == torch.strided else tangent.to_dense()
            if self.rows is not None:
                tangent = (self.rows.to_even(tangent, *place) if place else tangent) / self.comm.size
            state[key] = tangent.contiguous()

    def output_gradients(self, retained: frozenset[int]) -> dict[int, Tensor]:
        """What the tangents so far give these outputs inside the model. It costs a forward and a backward."""
        roots = frozenset(self.tangents)
        self._check_backward(roots)
        self._drop_activations()
        binding = self._recompile(self.binding, self._agree(roots, retained, False).load, roots, retained)
        compiled, state = binding.compiled, self._rerun(binding)
        self._enter_tangents(state, binding, self.tangents)
        state[SUMS] = Sums()
        with self._no_autocast():
            for group in range(len(compiled.program.gradients)):
                compiled.executor.backward(state, group)
        found = {}
        for index, node in compiled.trace.probes.items():
            if (whole := state.get(gradient_key(node.name))) is not None:
                place = binding.output_rows[index]
                found[index] = self.rows.own(whole, *place) * self.comm.size if self.rows and place else whole
        return found

    def gradients(self, delivery: int) -> list[Tensor | None]:
        """Run backward until these of ``CompiledCall.deliveries`` exist, and take them."""
        if self.tangents:
            self._start_backward()
        numbers = self.compiled.deliveries[delivery]
        if self.status is not Status.RUNNING:
            return [None] * len(numbers)
        running, names = self._backward.compiled, [self.compiled.tensors[number].name for number in numbers]
        is_last = delivery == len(self.compiled.deliveries) - 1
        self._advance(
            len(running.program.gradients) if is_last else 1 + max(running.group_of.get(n, -1) for n in names)
        )
        results = []
        for name, number in zip(names, numbers, strict=True):
            results.append(self._state.pop(running.gradient_keys[name]) if name in running.group_of else None)
            if self._backward.defers and results[-1] is None and name in running.group_of:
                self.part.deferral.hold(name, self.tensors[number])
        return results

    def can_serve(self) -> bool:
        is_open = self.status not in (Status.RELEASED, Status.RUNNING) and not self._is_used_up
        return is_open and autograd.in_backward() and autograd.backward_reaches_all_leaves()

    @torch.no_grad()
    def serve(self, turn: TurnRequest) -> None:
        """Take part in the other ranks' backward, although this one's loss does not depend on the call."""
        self._start_backward()
        unsent: list[Tensor | None] = []
        for delivery, numbers in enumerate(self.compiled.deliveries):
            results = self.gradients(delivery) if numbers or self._has_input_gradients else []
            for tensor, local in zip([self.tensors[number] for number in numbers], results, strict=True):
                if not isinstance(tensor, DTensor):
                    unsent.append(local)
                elif local is not None and tensor.requires_grad:
                    accumulate_for_others(tensor, local)
        unsent += map(self.input_gradient, sorted(self._backward.compiled.input_gradients))
        if any(gradient is not None and gradient.any() for gradient in unsent):
            error = RankMismatchError(
                f"Other ranks' losses depend on this rank's inputs to {self.part.title}, and its own loss does not use "
                "that call. Add its output, times zero, to the loss."
            )
            raise agreement.fail(self.comm, error)

    def input_gradient(self, index: int) -> Tensor | None:
        if self.status is not Status.RUNNING or index not in self._backward.compiled.input_gradients:
            return None
        gradient = self._state.pop(self._backward.compiled.input_gradients[index])
        return by[0].to_given(gradient, by[1]) if (by := self.rows and self.rows.of_input(index)) else gradient

    def _advance(self, groups: int) -> None:
        backward = self._backward
        sums = self._state[SUMS] = self.part.deferral.sums if self.stores_gradients else Sums()
        sums.defers = backward.defers
        with self._no_autocast():
            while backward.groups_done < groups:
                backward.groups_done += 1
                backward.compiled.executor.backward(self._state, backward.groups_done - 1)

    def _end_backward(self) -> None:
        if self.status is Status.RUNNING:
            with torch.no_grad():  # torch.autograd.grad may have skipped groups, whose collectives are under way.
                self._advance(len(self._backward.compiled.program.gradients))
            self.status, self._state = Status.SPENT if self._used else Status.DROPPED, {}
            if self._is_used_up:
                self._release()
        self.part.context.rejoin()
        if self.part.deferral.is_allowed:
            self.part.deferral.pause()
        else:
            self.part.deferral.finish()

    def _no_autocast(self) -> AbstractContextManager[Any]:
        device_type = self.comm.device.type
        return torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()
