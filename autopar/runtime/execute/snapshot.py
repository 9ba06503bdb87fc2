"""``Snapshot``: what one call's forward reads, from which it runs, and can run again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.base.compat.tensors import version_of
from autopar.base.errors import BackwardError
from autopar.ir.layout.sizes import evaluate
from autopar.ir.program import SEED, State
from autopar.runtime.batch.rows import Rows
from autopar.runtime.execute.compiled import Binding, CompiledCall
from autopar.runtime.execute.executor import TIMER
from autopar.state.parameters import copies, masters
from autopar.state.tensors.dtensors import local_of

_LEASE = "#lease"

_SMALL_BYTES = 1 << 20


def _may_change_unseen(buffer: Tensor) -> bool:
    """Memory that NumPy shares cannot be resized. A small buffer is cheap to copy, and NumPy may yet get it."""
    return buffer.nbytes <= _SMALL_BYTES or not buffer.untyped_storage().resizable()


class Snapshot:
    """It copies what forward or the caller may overwrite, and watches the rest for changes."""

    def __init__(self, compiled: CompiledCall, leaves: Sequence[Tensor], rows: Rows | None, seed: int) -> None:
        self._compiled, self._rows, self._seed = compiled, rows, seed
        self._device = compiled.part.context.comm.device
        self.tensors: list[Tensor] = [tensor.get() for tensor in compiled.tensors]
        self._inputs = [self._enter(index, leaf) for index, leaf in enumerate(leaves)]
        self._updated = [pair for pair in zip(compiled.tensors, self.tensors, strict=True) if pair[0].update]
        copied = [*compiled.copied, *(n for n in compiled.refillable if _may_change_unseen(self.tensors[n]))]
        self._copied = {compiled.tensors[n].name: local_of(self.tensors[n]).detach().clone() for n in copied}
        self._watched: list[tuple[str, Tensor, int]] = []
        self._draws: Any = None

    def _enter(self, index: int, leaf: Tensor) -> Tensor:
        compiled, x = self._compiled, leaf.detach().to(self._device)
        if by := self._rows and self._rows.of_input(index):
            x = by[0].to_even(x, by[1])
        if index in compiled.input_updates or (compiled.differentiable and self._may_change(index, leaf, x)):
            return x.clone(memory_format=torch.contiguous_format)
        return x.contiguous()

    def _may_change(self, index: int, leaf: Tensor, x: Tensor) -> bool:
        """Whether the caller may overwrite ``x`` before backward, which would do no harm in one process.

        A write through NumPy or ``data`` leaves no sign.
        """
        is_free = leaf.grad_fn is None and self._compiled.trace.inputs[index] in self._compiled.trace.unsaved
        return x.is_inference() or (is_free and x.untyped_storage() is leaf.untyped_storage())

    def run(self, binding: Binding) -> State:
        """Forward, of this compilation or of a sibling."""
        compiled, device, tensors = binding.compiled, self._device, self.tensors
        if compiled is not self._compiled:
            held = {known.name: tensor for known, tensor in zip(self._compiled.tensors, tensors, strict=True)}
            tensors = [held[k.name] if k.is_named and k.name in held else k.get() for k in compiled.tensors]
        state: State = dict(zip(compiled.inputs, self._inputs, strict=True))
        for known, tensor in zip(compiled.tensors, tensors, strict=True):
            local = self._copied.get(known.name) if self._copied else None
            if local is None and (known.key in compiled.cast or known.name in compiled.offloaded):
                state[known.key] = tensor.cell.local  # type: ignore[attr-defined]
            elif isinstance(tensor, DTensor):
                state[known.key] = copies.drop(local_of(tensor)) if local is None else local
            else:
                state[known.key] = (tensor.detach() if local is None else local).to(device)
        if compiled.cast:
            lease = state[_LEASE] = copies.Lease([state[key] for key in compiled.cast], list(compiled.cast.values()))
            state.update(zip(compiled.cast, lease.copies, strict=True))
        for node in compiled.trace.probes.values():
            shape = [evaluate(size, binding.values) for size in node.meta["value"].shape]
            state[node.name] = torch.zeros((), dtype=node.meta["value"].dtype, device=device).expand(shape)
        state.update(binding.sizes)
        self._enter_slots(state, binding)
        if compiled.program.is_random:
            state[SEED] = self._seed
        if profiler := compiled.part.context.meter.current_profiler:
            state[TIMER] = profiler.for_call(compiled.part.name, compiled.plan)
        compiled.executor.forward(state, binding.values, binding.own_widths)
        return state

    def _enter_slots(self, state: State, binding: Binding) -> None:
        packings, slots, rows = binding.compiled.trace.joint.packings, binding.slots, self._rows
        draws = [(p.draws, *slots[1:], binding.widths) for p in packings if slots and p.draws]
        if self._draws not in (None, draws):
            raise BackwardError(
                "Forward must run again for this backward, with its tokens packed in another way, so dropout would "
                "differ. Add the losses and call backward once, from the same outputs at every step."
            )
        self._draws = draws
        if slots:
            start = sum(rows.even[: rows.comm.index]) if rows else 0
            own = range(start, start + rows.even[rows.comm.index] if rows else slots.borders[-1])
            for number, (packing, width) in enumerate(zip(packings, binding.widths, strict=True)):
                state.update(zip(packing.inputs, slots.inputs(number, width, own, self._device), strict=True))

    def write_back(self, state: State, leaves: Sequence[Tensor]) -> None:
        """Give the model's tensors and the caller's what forward wrote to them."""
        for known, tensor in self._updated:
            masters.write_back(local_of(tensor), state.pop(known.update or ""))
        for index, key in self._compiled.input_updates.items():
            update, by = state.pop(key), self._rows and self._rows.of_input(index)
            masters.write_back(leaves[index], by[0].to_given(update, by[1]) if by else update)

    def watch(self) -> None:
        named = [
            (k.name, t) for k, t in zip(self._compiled.tensors, self.tensors, strict=True) if k.name not in self._copied
        ]
        named += zip(self._compiled.inputs, self._inputs, strict=True)
        self._watched = [(name, t, version_of(t)) for name, t in named if not t.is_inference()]

    def changed(self) -> dict[str, Tensor]:
        """What was modified since ``watch``, by name."""
        return {name: tensor for name, tensor, version in self._watched if version_of(tensor) != version}

    def copies(self) -> list[Tensor]:
        return [*self._inputs, *self._copied.values()]

    def clear(self) -> None:
        """Forward will not run again."""
        self.tensors, self._inputs, self._updated, self._copied, self._watched = [], [], [], {}, []

    def size_bytes(self, outputs: Sequence[Tensor]) -> int:
        """The inputs, and the buffers that forward has overwritten, or replaced by some of these outputs."""
        replaced = [outputs[index] for index in self._compiled.trace.joint.whole_outputs]
        return sum([x.nbytes for x in (*self.copies(), *replaced)])
