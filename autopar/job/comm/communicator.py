"""``Comm``: all communication on one mesh."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from autopar.ir.layout.convert import Held, Kind, bytes_sent
from autopar.ir.layout.spec import empty_shape
from autopar.job.comm import offload
from autopar.job.comm.lanes import Axes, Lanes, Thread
from autopar.job.comm.messages import Messages, Wait
from autopar.job.comm.pieces import KnownCut, fresh_copy, is_dense, piece, piece_shape
from autopar.job.comm.transfer import Pending, Transfer
from autopar.job.comm.transports.channel import Channel
from autopar.job.comm.transports.mail import MessageShapes

_SILENT = logging.Logger("silent", logging.CRITICAL + 1)


class Comm:
    """One rank's end of all communication on a mesh.

    Every rank that a call involves must make it, in the same order. ``Comm.of(mesh)`` involves all.
    """

    _cache: ClassVar[dict[DeviceMesh, Comm]] = {}

    def __init__(self, mesh: DeviceMesh, thread: Thread = "training") -> None:
        self.mesh = mesh
        self.lanes = Lanes(mesh, thread)
        self.shape, self.coordinate, self.device = self.lanes.shape, self.lanes.coordinate, self.lanes.device
        self.size, self.index = math.prod(self.shape), self.lanes.index
        """The number of ranks, and this rank's place among them in mesh order."""
        self.log = _SILENT if self.index else logging.getLogger("autopar")
        """For what all ranks have to say. Only the first is heard."""
        self.bytes_sent = 0
        """Tensor bytes that this rank has sent, counted as plans count them."""
        self._world = dist.group.WORLD
        self._messages = Messages(self.lanes)

    @classmethod
    def of(cls, mesh: DeviceMesh) -> Comm:
        comm = cls._cache.get(mesh)
        if comm is None or comm._world is not dist.group.WORLD:
            cls._cache = {key: other for key, other in cls._cache.items() if other._world is dist.group.WORLD}
            comm = cls._cache[mesh] = cls(mesh)
        return comm

    @cached_property
    def for_background(self) -> Comm:
        """The same ranks over links of their own, on which another thread can meet. All ranks ask for it together."""
        return Comm(self.mesh, "background")

    def __deepcopy__(self, memo: dict[int, Any]) -> Comm:
        return self

    def move(
        self,
        x: Tensor,
        kind: Kind,
        axis: int,
        join: KnownCut | Held | None,
        part: KnownCut | Held | None,
        lane: str = "main",
    ) -> Tensor:
        """One step of the layout converter. The result is contiguous; only a slice or drop may be a view of ``x``."""
        x = x.detach() if x.requires_grad else x
        result = self._step(lane, kind, axis, [x], [(kind, axis, join, part)], [False], x.dtype, x.dtype)[0]
        return result.contiguous()

    def combine(self, x: Tensor, axis: int, how: str) -> Tensor:
        """The elementwise "max", "min" or "logsumexp" over the ranks of an axis. NaN survives."""
        stack = self.move(x.unsqueeze(0), "all_gather", axis, (0, 1, self.shape[axis], 1), None)
        return {"max": torch.amax, "min": torch.amin, "logsumexp": torch.logsumexp}[how](stack, 0)

    def place(self, axes: Axes) -> tuple[int, int]:
        """This rank's number among the ranks along the axes, the first of which is outermost, and their count."""
        line = self.lanes.line(axes)
        return line.index(self.index), len(line)

    def exchange_rows(
        self, x: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int], axes: Axes = None
    ) -> Tensor:
        """Send consecutive rows of ``x`` to each rank along the axes, and concatenate what they send."""
        x = x.detach()
        index, count = self.place(axes)
        if count == 1:
            return fresh_copy(x, x.dtype)
        self.bytes_sent += (len(x) - send_counts[index]) * math.prod(x.shape[1:]) * x.itemsize
        axes = 0 if len(self.shape) == 1 else axes[0] if isinstance(axes, tuple) and len(axes) == 1 else axes
        return self.lanes.channel("main", axes, x.device).exchange_rows(x, send_counts, receive_counts)

    def gather_rows(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        """The rows of all ranks, each of which has its count of them."""
        if self.size == 1:
            return fresh_copy(x.detach(), x.dtype)
        self.bytes_sent += x.nbytes * (self.size - 1)
        return self.lanes.whole(x.device).gather_rows(x.detach(), counts)

    def connect(self, axis: int, pairs: Iterable[tuple[int, int]]) -> None:
        """Prepare messages along an axis, for each (sender, receiver) of coordinates.

        Every rank on the axis calls it, with the same pairs, before its first message. Repeating it costs nothing.
        """
        self._messages.connect(axis, pairs)

    def send_and_receive(
        self, axis: int, sends: Sequence[tuple[int, Sequence[Tensor]]], receives: Sequence[tuple[int, MessageShapes]]
    ) -> list[Wait]:
        """Start messages to and from coordinates on an axis, as one group. Returns a wait for each, sends first.

        On a GPU all later work may wait for the group, so the peers must reach theirs without any more of this rank's.
        Messages between two ranks match in order. Leave the tensors sent unchanged until their wait.
        """
        self.bytes_sent += sum(x.nbytes for _, tensors in sends for x in tensors)
        return self._messages.start(axis, [(peer, [x.detach() for x in xs]) for peer, xs in sends], receives)

    def abandon(self, error: BaseException) -> None:
        """Give up in the middle of a step. The other ranks' waits, and all later calls, raise an error that says so."""
        if self.lanes.host is not None and self.size > 1:
            self.lanes.host.abandon(error)

    def broadcast_along(self, x: Tensor, axis: int, source: int, shape: Sequence[int] | None = None) -> Tensor:
        """A copy of what the rank at coordinate ``source`` passes. ``shape`` is its shape, if not that of ``x``."""
        return self._broadcast("main", x.detach(), axis, source, x.shape if shape is None else shape, x.dtype)

    def _broadcast(
        self, lane: str, x: Tensor, axis: int, source: int, shape: Sequence[int], wire: torch.dtype
    ) -> Tensor:
        is_source = self.coordinate[axis] == source
        blank = x.new_zeros if self.lanes.host is None else x.new_empty
        result = fresh_copy(x, wire) if is_source else blank(tuple(shape), dtype=wire)
        if self.shape[axis] > 1:
            self.bytes_sent += result.nbytes if is_source else 0
            self.lanes.channel(lane, axis, x.device).broadcast(result, source)
        return result

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite ``tensor``, which is on the host or the mesh's device, with the first rank's, and return it."""
        if self.size > 1:
            self.bytes_sent += tensor.nbytes if self.index == 0 else 0
            self.lanes.whole(tensor.device).broadcast(tensor.detach())
        return tensor

    def extremes(self, values: Sequence[int]) -> tuple[list[int], list[int]]:
        """The least and the greatest of the ranks' equally many 64-bit integers. The device is not involved."""
        return self.lanes.host.extremes(values) if self.lanes.host else ([*map(int, values)], [*map(int, values)])

    def exchange(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's integers, in mesh order."""
        return self.gather_objects([*map(int, values)])

    def gather_objects(self, obj: Any) -> list[Any]:
        return self.lanes.host.gather(obj) if self.lanes.host and self.size > 1 else [obj] * self.size

    def broadcast_object(self, obj: Any) -> Any:
        """The first rank's ``obj``, however long it takes to make it."""
        return self.lanes.host.broadcast(obj) if self.lanes.host and self.size > 1 else obj

    def start(self, transfer: Transfer, tensors: list[Tensor]) -> Pending:
        """Begin a transfer. It takes ``tensors`` over and empties the list."""
        xs = [x.detach() if x.requires_grad else x for x in tensors]
        tensors.clear()
        is_gather = transfer.role == "gather"
        is_beside = transfer.travels or (transfer.offload and (is_gather or not transfer.stays))
        if not (is_beside or transfer.offload):
            return Pending(self._run(transfer, xs))
        stream: Any = self.lanes.stream(transfer.role) if is_beside and self.device.type == "cuda" else None
        inputs, host_done = tuple(xs) if stream else (), None
        if main := stream and torch.cuda.current_stream(self.device):
            stream.wait_stream(main)
        with torch.cuda.stream(stream) if stream else nullcontext():
            if transfer.offload and is_gather:
                home = main if transfer.stays or not any(transfer.moves) else None
                xs, has_crossed = offload.load(xs, self.device, transfer.wire_dtype, transfer.stays, home)
                inputs += tuple(xs) if home else ()
                host_done = stream.record_event() if stream and has_crossed else None
            results = self._run(transfer, xs)
            if transfer.offload and not is_gather:
                results = (offload.keep if transfer.stays else offload.store)(results, self.device)
            return Pending(results, inputs, stream and stream.record_event(), host_done)

    def run_transfer(self, transfer: Transfer, tensors: list[Tensor]) -> list[Tensor]:
        """A transfer's results, computed on the current stream. It empties ``tensors``."""
        xs = list(tensors)
        tensors.clear()
        return self._run(transfer, xs)

    def _run(self, transfer: Transfer, xs: list[Tensor]) -> list[Tensor]:
        wire, owned = transfer.wire_dtype, list(transfer.owned or [False] * len(xs))
        final = wire if transfer.role == "gather" else transfer.result_dtype
        steps = list(zip(*transfer.moves, strict=True))
        for number, moves in enumerate(steps, 1):
            kind, axis = moves[0][:2]
            xs = self._step(transfer.role, kind, axis, xs, moves, owned, wire, final if number == len(steps) else wire)
            owned = [kind not in ("slice", "drop")] * len(xs)
        if transfer.role == "gather":
            return [x if is_dense(x, final) else fresh_copy(x, final) for x in xs]
        return [owned_copy(xs.pop(0), mine, final) for mine in owned]

    def _step(
        self,
        lane: str,
        kind: Kind,
        axis: int,
        xs: list[Tensor],
        moves: Sequence[Any],
        owned: Sequence[bool],
        wire: torch.dtype,
        sum_dtype: torch.dtype,
    ) -> list[Tensor]:
        """Run one move of each tensor, together. Only slices and drops are views."""
        count, index = self.shape[axis], self.coordinate[axis]
        joins, parts = [move[2] for move in moves], [move[3] for move in moves]
        if kind == "slice":
            return [
                piece(x, cut, count, index).reshape(piece_shape(x.shape, cut, count, index))
                for x, cut in zip(xs, parts, strict=True)
            ]
        if kind == "drop":
            pairs = zip(xs, parts, strict=True)
            return [x if index in stages else x.new_empty(empty_shape(x.ndim)) for x, (stages, _) in pairs]
        if kind == "broadcast":
            pairs = zip(xs, joins, strict=True)
            return [self._broadcast(lane, x, axis, stages[0], shape, wire) for x, (stages, shape) in pairs]
        if kind == "mask" or count == 1:
            return [fresh_copy(x, wire) if index == 0 else x.new_zeros(x.shape, dtype=wire) for x in xs]
        elements = sum(x.numel() for x in xs)
        channel: Channel = self.lanes.channel(lane, axis, xs[0].device)
        if kind == "all_gather":
            results = channel.all_gather(xs, joins, wire)
        elif kind == "reduce_scatter":
            results = channel.reduce_scatter(xs, parts, wire, sum_dtype)
        elif kind == "all_reduce":
            results = channel.all_reduce(xs, owned, wire, sum_dtype)
        else:
            results = channel.all_to_all(xs, joins, parts, wire)
        elements = max(elements, sum(result.numel() for result in results))
        self.bytes_sent += round(bytes_sent(kind, count, elements * wire.itemsize))
        return results


def owned_copy(x: Tensor, owned: bool, dtype: torch.dtype) -> Tensor:
    """``x`` as a contiguous tensor that nothing else uses and that keeps no larger buffer alive."""
    keep = owned and is_dense(x, dtype) and x.untyped_storage().nbytes() == x.nbytes
    return x if keep else fresh_copy(x, dtype)
