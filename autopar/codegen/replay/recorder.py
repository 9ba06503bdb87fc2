"""Turn one run of a segment into a ``Recording``.

A value is either *fixed*, a tensor whose address is the same in every replay, or a ``HostValue``, a cell that the host
fills anew each time. Calls on fixed values are captured. A call that needs the host is a step of its own, and leaves
its result in a cell; a tensor in a cell is copied to a fixed place when a captured call reads it.
"""

from __future__ import annotations

import logging
import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from autopar.base.compat.tensors import clones_of
from autopar.codegen.replay.segment import WarmUp, callable_of, form_of, is_size
from autopar.codegen.replay.tape import Pool, Tape
from autopar.ir.interpret import map_instances
from autopar.ir.program import KEPT, State, is_saved
from autopar.job.comm.communicator import Comm
from autopar.job.comm.transfer import Transfer
from autopar.ops.kernels.random import drawing_from, mix, seeded

_CAPTURED_METHODS = ("move", "combine")
_logger = logging.getLogger("autopar")
_value = operator.attrgetter("value")


class HostValue:
    __slots__ = ("held", "value")

    def __init__(self) -> None:
        self.value: Any = None
        self.held: list[Any] = []
        """While recording: the operands of the call that filled it. A handle or a view goes on reading them."""

    def compute(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.value = function(*map_instances(args, HostValue, _value), **map_instances(kwargs, HostValue, _value))

    def move_to(self, place: Tensor) -> None:
        place.copy_(self.value)
        self.value = None

    def clear(self) -> None:
        self.value = None


class RecordedTransfer:
    """Stands for ``Pending`` where a transfer is recorded."""

    def __init__(self, results: list[Tensor], inputs: list[Tensor], done: torch.cuda.Event | None) -> None:
        self.results, self.inputs, self.done = results, inputs, done

    def start(self, transfer: Transfer, tensors: list[Tensor]) -> RecordedTransfer:
        """It can also stand for the communicator that would start it."""
        return self

    def wait(self) -> list[Tensor]:
        if self.done is not None:
            self.done.wait()
        return list(self.results)


class Recording:
    """One run of a segment, which can be played on another call's state."""

    def __init__(self, warm_up: WarmUp, pool: Pool) -> None:
        self.segment, self.tape, self.bytes_sent = warm_up.segment, Tape(pool), 0
        self.forms: list[tuple[str, Any]] = []
        self.addresses: list[tuple[str, int]] = []
        self.saved_inputs: list[tuple[str, Any]] = []
        self.transfers: list[tuple[fx.Node, str, Transfer]] = []
        """Those that are recorded in place of a call to an entry of the state."""
        self.input_cells: list[tuple[str, HostValue]] = []
        self.output_cells: list[tuple[str, HostValue]] = []
        self.saved: dict[str, Any] = {}
        self.handed_out: dict[str, Tensor] = {}
        """Results that outlive the call, which get copies."""

    def fits(self, state: State) -> bool:
        """If not, the segment notes why, so that its next recording will."""
        if any(state[key] is not value for key, value in self.saved_inputs):
            return False
        if any(form_of(key, state[key]) != form for key, form in self.forms):
            return False
        moved = [key for key, address in self.addresses if state[key].data_ptr() != address]
        diverted = [node for node, key, transfer in self.transfers if not state[key].passes(transfer)]
        self.segment.changing.update(key for key in moved if key not in self.segment.parameters)
        self.segment.diverted.update(diverted)
        return not (moved or diverted)

    def play(self, comm: Comm, state: State) -> None:
        for key, cell in self.input_cells:
            cell.value = state[key]
        for key in self.segment.taken:
            del state[key]
        self.tape.play()
        comm.bytes_sent += self.bytes_sent
        state.update(self.saved)
        for key, cell in self.output_cells:
            state[key] = cell.value
        for _, cell in self.output_cells:
            cell.value = None
        if self.handed_out:
            state.update(zip(self.handed_out, clones_of(list(self.handed_out.values())), strict=True))


class CallRecorder:
    """Records the segments of one call, in order. It owns the fixed values that lie between them."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._owners: dict[int, Any] = {}
        """By the identity of what stands for them in the state."""
        self._held: list[tuple[str, Any]] = []
        self._held_to_the_end: list[Any] = []
        self._gathered: dict[int, list[Tensor]] = {}

    def record(self, warm_up: WarmUp, comm: Comm, state: State, room_bytes: int = 0) -> Recording:
        """It leaves the state as it is. Play the recording, and call ``played``.

        The pool gets ``room_bytes`` in large pieces first. Those made for single tensors would not serve larger calls.
        """
        segment, sent = warm_up.segment, comm.bytes_sent
        self._warm_up, self._segment, self._comm, self._state = warm_up, segment, comm, state
        self._recording = recording = Recording(warm_up, self._pool)
        self._tape = recording.tape
        self._values: dict[fx.Node, Any] = {segment.comm: comm}
        try:
            with self._tape.recording():
                if room_bytes > self._pool.room_bytes:
                    self._tape.capture()
                    self._pool.widen(room_bytes)
                for node in segment.body:
                    self._tape.site = node.meta.get("site")
                    self._values[node] = self._read(node) if node in segment.reads else self._run(node)
                    self._forget(node)
                self._store()
            recording.bytes_sent = comm.bytes_sent - sent
        finally:
            comm.bytes_sent, self._values, self._state = sent, {}, {}
        return recording

    def played(self, state: State) -> None:
        """The operands of a handle that a later segment takes over stay allocated as long as it lives."""
        while self._held:
            key, operands = self._held.pop()
            try:
                weakref.finalize(state[key], id, operands)
            except TypeError:
                self._held_to_the_end.append(operands)

    def _read(self, node: fx.Node) -> Any:
        key, recording = self._segment.reads[node], self._recording
        value = self._state[key]
        if (number := id(value)) in self._owners:
            recording.saved_inputs.append((key, value))
            return self._owners.pop(number) if node.target == "pop" else self._owners[number]
        if key not in self._segment.padded:
            recording.forms.append((key, form_of(key, value)))
            if is_size(key):
                return value
        if self._warm_up.has_stayed(key, value):
            recording.addresses.append((key, value.data_ptr()))
            return value
        recording.input_cells.append((key, cell := HostValue()))
        return cell

    def _run(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return self._segment.call(node, (), {})
        if node.target == "start" and self._can_record_transfer(node):
            is_kept = self._segment.reads.get(node.args[0]) == KEPT  # type: ignore[arg-type]
            return self._kept_transfer(node) if is_kept else self._transfer(node)
        first = self._values.get(node.args[0]) if node.args and isinstance(node.args[0], fx.Node) else None
        if isinstance(first, RecordedTransfer):
            if first.done is not None:
                self._tape.wait(first.done)
            return first.results
        if node.target is operator.getitem and not isinstance(first, HostValue):
            return first[node.args[1]]  # type: ignore[index]
        self._tape.come_back()
        if self._needs_host(node):
            return self._on_host(node)
        self._fix(node.all_input_nodes)
        args, kwargs = self._arguments(node)
        # A region empties its list of arguments.
        boxes = {n: self._tape.borrow(box) for n in node.all_input_nodes if type(box := self._values[n]) is list}
        try:
            if node.target is seeded:
                return self._draw(*args, **kwargs)
            self._tape.capture()
            return self._segment.call(node, args, kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # It has to wait for the device.
            if self._segment.comm in node.all_input_nodes:
                raise
            _logger.debug("%s runs between the CUDA graphs: %s", node.name, error)
            self._values.update(boxes)
            return self._on_host(node)

    def _needs_host(self, node: fx.Node) -> bool:
        if node.meta.get("needs_host") or node in self._warm_up.on_host:
            return True
        is_recordable = node.target in _CAPTURED_METHODS or getattr(node.target, "is_recordable", False)
        if self._segment.comm in node.all_input_nodes and not is_recordable:
            return True
        operands = (n for n in node.all_input_nodes if not (node.target is seeded and n is node.args[0]))
        return any(isinstance(self._values[n], HostValue) and n not in self._warm_up.tensors for n in operands)

    def _on_host(self, node: fx.Node) -> HostValue:
        cell, operands = HostValue(), self._arguments(node)
        if node.target != "wait":
            values = (self._values[n] for n in node.all_input_nodes)
            cell.held = [x for value in values for x in (value.held if isinstance(value, HostValue) else [value])]
        self._tape.add(partial(cell.compute, callable_of(node), *self._tape.borrow(operands)))
        return cell

    def _draw(self, seed: HostValue, salt: int, device: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Each random call has a generator of its own, which the host seeds as ``seeded`` does the default one."""
        self._tape.add(lambda: generator.manual_seed(mix(seed.value, salt)))
        generator = torch.Generator(device)  # Only now, since none can be made during a capture.
        self._tape.capture(generator)
        with drawing_from(generator):
            return function(*args, **kwargs)

    def _can_record_transfer(self, node: fx.Node) -> bool:
        *through, _, transfer, _ = (self._values.get(arg) if isinstance(arg, fx.Node) else None for arg in node.args)
        if not isinstance(transfer, Transfer) or transfer.offload or node in self._segment.diverted:
            return False
        if through and (key := self._segment.reads[node.args[0]]) != KEPT:  # type: ignore[index]
            if not self._state[key].passes(transfer):
                return False
            self._recording.transfers.append((node, key, transfer))
        return True

    def _transfer(self, node: fx.Node) -> RecordedTransfer:
        self._fix(node.args[-1])
        *_, transfer, tensors = self._arguments(node)[0]
        if not transfer.travels:
            self._tape.come_back()
            self._tape.capture()
            return RecordedTransfer(self._comm.run_transfer(transfer, tensors), [], None)
        with self._tape.staying_beside(self._comm.lanes.stream(transfer.role)) as done:
            return RecordedTransfer(self._comm.run_transfer(transfer, list(tensors)), tensors, done)

    def _kept_transfer(self, node: fx.Node) -> RecordedTransfer:
        """One that serves all micro-batches. The state learns its results too, in case the call goes on unrecorded."""
        kept, _, transfer, _ = self._arguments(node)[0]
        if id(transfer) in self._gathered:
            return RecordedTransfer(self._gathered[id(transfer)], [], None)
        arrival = self._transfer(node)
        self._gathered[id(transfer)] = arrival.results
        arrived = RecordedTransfer(self._tape.borrow(arrival.results), [], None)
        self._tape.add_early(lambda: kept.value.start(arrived, transfer, []).wait())
        return arrival

    def _fix(self, nodes: Any) -> None:
        """Copy those that are tensors in cells to fixed places."""
        for node in nodes:
            if isinstance(cell := self._values[node], HostValue) and node in self._warm_up.tensors:
                self._tape.come_back()
                self._tape.capture()
                shape, strides, dtype = self._warm_up.tensors[node]
                like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
                self._values[node] = torch.empty_like(like, device=self._pool.device)
                self._tape.add(partial(cell.move_to, self._tape.borrow(self._values[node])))
                cell.held = []

    def _arguments(self, node: fx.Node) -> tuple[Any, Any]:
        return map_instances((node.args, node.kwargs), fx.Node, self._values.__getitem__)

    def _forget(self, node: fx.Node) -> None:
        for dead in self._segment.last_uses[node]:
            if isinstance(cell := self._values.pop(dead), HostValue):
                cell.held = []
                self._tape.add_early(cell.clear)

    def _store(self) -> None:
        recording = self._recording
        for key, node in self._segment.results.items():
            if not is_saved(key) and isinstance(value := self._values[node], HostValue) and value.held:
                self._fix([node])
            value = self._values[node]
            if isinstance(value, HostValue):
                recording.output_cells.append((key, value))
                if value.held:
                    self._held.append((key, value.held))
                    value.held = []
            elif not is_saved(key):
                recording.handed_out[key] = self._tape.borrow(value)
            else:
                is_arrival = isinstance(value, RecordedTransfer)
                twin = RecordedTransfer(self._tape.borrow(value.results), [], value.done) if is_arrival else None
                recording.saved[key] = twin or self._tape.borrow(value)
                self._owners[id(recording.saved[key])] = value
