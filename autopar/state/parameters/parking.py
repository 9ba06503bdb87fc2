"""Ordinary tensors whose memory is spread over the ranks while a model is built.

A *parked* storage has no bytes; each rank keeps its own rows apart. The tensors on it stay ordinary, so views,
``.data``, ties and copies behave as always, and every operator passes through ``Parking``. The usual initialisers run
on a rank's rows alone, drawing the whole random stream in small blocks. For any other operator the storage is *opened*:
gathered whole, until an operator needs another. A storage may also be *unread*, with its values still in a file: casts,
copies, stacks and transposes of it are unread too, and opening it reads the file.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from autopar.base.compat.tensors import without_torch_function
from autopar.base.compat.tracing import TorchDispatchMode, disable_dispatch_modes
from autopar.base.errors import OptionError
from autopar.base.tensors import tensors_in
from autopar.ir.layout.spec import ShardingSpec, pieces
from autopar.job.comm.communicator import Comm
from autopar.state.tensors.conversion import local_in
from autopar.state.tensors.dtensors import wrap
from autopar.state.tensors.sources import Concatenated, Converted, Stacked, TensorSource, Transposed

aten = torch.ops.aten
building = threading.local()

MIN_PARKED_BYTES = 64 << 10
BLOCK_ELEMENTS = 1 << 18
"""A multiple of 16: on the CPU, ``normal_`` transforms its uniform draws 16 at a time."""

_RANDOM = (aten.uniform_.default, aten.normal_.default)
_ELEMENTWISE = (aten.zero_, aten.fill_, aten.mul_, aten.div_, aten.clamp_)
_COPIES = (aten.clone.default, aten._to_copy.default)
_JOINS: dict[Any, Any] = {aten.stack.default: Stacked, aten.cat.default: Concatenated}
_LIKE = ("empty", "zeros", "ones", "full", "rand", "randn")
_READS_NO_VALUES = {f"{name}_like" for name in _LIKE} | {f"new_{name}" for name in _LIKE}
_READS_MEMORY = {
    *("tolist", "numpy", "item", "data_ptr", "storage", "untyped_storage", "share_memory_", "apply_", "map_"),
    *("tensor", "as_tensor", "asarray", "new_tensor", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__"),
    *("__repr__", "__format__", "__float__", "__int__", "__index__", "__complex__"),
}
"""Functions that can reach a tensor's memory without an operator."""


@dataclass
class _RowBlock:
    number: int
    """The same on every rank."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    stop: int
    values: Tensor | None
    """This rank's elements, ``start`` to ``stop`` of the flat storage; ``None`` while it is open or unread."""
    source: TensorSource | None = None
    """Where the values are while it is unread."""

    @property
    def is_open(self) -> bool:
        return self.values is None and self.source is None

    @property
    def whole_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def own_rows(self) -> Tensor:
        row = math.prod(self.shape[1:])
        shape = ((self.stop - self.start) // row, *self.shape[1:])
        if self.source is not None:
            values = torch.empty(shape, dtype=self.dtype, device="cpu")
            self.source.read((self.start // row, *(0 for _ in shape[1:])), values)
            self.values, self.source = values.view(-1), None
        assert self.values is not None
        return self.values.view(shape)

    def within(self, view: Tensor) -> tuple[Tensor, int]:
        """This rank's elements of a contiguous view, and how many of the view's come before them."""
        values, offset = self.own_rows().view(-1), int(view.storage_offset())
        first, last = max(self.start, offset), min(self.stop, offset + view.numel())
        return values[first - self.start : last - self.start] if first < last else values[:0], first - offset


def refuse_inside_block(what: str) -> None:
    if getattr(building, "active", False):
        raise OptionError(f"{what} cannot happen inside a `with autopar.init_sharded(...)` block. Move it below.")


def row_layout(ndim: int, mesh: DeviceMesh) -> ShardingSpec:
    axes = [axis for axis, ranks in enumerate(mesh.shape) if ranks > 1]
    return ShardingSpec.split(ndim, 0, axes) if ndim else ShardingSpec.replicated(0)


class Parking(TorchDispatchMode):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh, self._comm = mesh, Comm.of(mesh)
        self._rows: weakref.WeakKeyDictionary[UntypedStorage, _RowBlock] = weakref.WeakKeyDictionary()
        self._open: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._made_here: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._numbers = itertools.count()
        self._scratch = torch.empty(2 * BLOCK_ELEMENTS, dtype=torch.complex128, device="cpu")
        """Room for any block. Blocks of their own would leave holes in the heap, which count as resident memory."""
        self.busy = False
        """While true, a function is reading memory directly, and open storages stay open."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and importing the compiler would take more memory than a small model's shards."""
        return False

    def park(self, tensor: Tensor) -> None:
        """Spread the storage of ``tensor``, if it is large, was made under this mode and holds nothing else."""
        with disable_dispatch_modes(), without_torch_function():
            if not _is_plain(tensor) or not tensor.ndim or tensor.nbytes <= MIN_PARKED_BYTES:
                return
            storage = tensor.untyped_storage()
            is_new = storage in self._made_here and storage not in self._rows and _covers(tensor, storage.nbytes())
            if is_new and (self._comm.size > 1 or _is_crowded(tensor.device)):
                self._note(tensor)
                self._open.add(storage)
                self._close_except(())

    def unread(self, source: TensorSource, device: torch.device) -> Tensor:
        """A tensor with the values of ``source``. Only a small one is read now."""
        with disable_dispatch_modes(), without_torch_function():
            tensor = torch.empty(source.shape, dtype=source.dtype, device=device)
            if tensor.ndim and tensor.nbytes > MIN_PARKED_BYTES and not tensor.is_meta:
                self._note(tensor).source = source
                tensor.untyped_storage().resize_(0)
            elif not tensor.is_meta:
                source.read([0] * tensor.ndim, tensor)
            return tensor

    def source_of(self, tensor: Tensor) -> TensorSource | None:
        """That of an unread tensor, or of its transpose."""
        rows = self._parked(tensor) if _is_plain(tensor) else None
        if rows is None or rows.source is None or self._is_whole(tensor, rows):
            return rows.source if rows else None
        view = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        pairs = itertools.combinations(range(tensor.ndim), 2)
        pair = next((pair for pair in pairs if self._is_whole(view.transpose(*pair), rows)), None)
        return pair and Transposed(rows.source, *pair)

    def own_part(self, tensor: Tensor) -> Tensor:
        """This rank's rows of a plain tensor, in memory of their own."""
        rows = self._parked(tensor)
        if rows and self._is_whole(tensor, rows):
            return rows.own_rows()
        self.open([tensor])
        part = local_in(tensor, self._mesh, row_layout(tensor.ndim, self._mesh))
        return part.clone(memory_format=torch.contiguous_format)

    def open(self, tensors: Any) -> None:
        """Gather the storages of ``tensors``, which may be nested, and park the others again."""
        with disable_dispatch_modes(), without_torch_function():
            storages = [tensor.untyped_storage() for tensor in _plain_tensors(tensors)]
            if any(storage in self._rows for storage in storages):
                self._close_except(storages)
            for storage in storages:
                self._gather(storage)

    def open_all(self) -> None:
        """Make whole whatever is still in use. Garbage collection may differ among ranks, so they agree on that."""
        alive = {rows.number: storage for storage, rows in list(self._rows.items()) if not rows.is_open}
        everywhere = set.intersection(*map(set, self._comm.gather_objects(list(alive))))
        for number in sorted(everywhere):
            self._gather(alive[number])
        self.abandon()

    def abandon(self, parameters: Iterable[Tensor] = ()) -> None:
        """Without communication, empty parked ``parameters`` and give other parked storages memory, lest they crash."""
        for parameter in parameters:
            if _is_plain(parameter) and self._parked(parameter):
                parameter.data = parameter.new_empty(0)
        for storage, rows in list(self._rows.items()):
            if not rows.is_open:
                storage.resize_(rows.whole_bytes)
        self._rows.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            kwargs = kwargs or {}
            tensors = _plain_tensors((args, kwargs))
            if parked := [tensor for tensor in tensors if self._parked(tensor)]:
                result = self._without_gathering(func, args, kwargs, parked)
                if result is not NotImplemented:
                    return result
                self.open(tensors)
            result = func(*args, **kwargs)
            given = {id(tensor.untyped_storage()) for tensor in tensors}
            made = (leaf.untyped_storage() for leaf in _plain_tensors(result))
            self._made_here.update(storage for storage in made if id(storage) not in given)
            return result

    def _without_gathering(self, func: Any, args: Any, kwargs: dict[str, Any], parked: list[Tensor]) -> Any:
        target = args[0] if args else None
        if source := self._rearranged(func, args, kwargs):
            return self.unread(source, kwargs.get("device") or parked[0].device)
        rows = self._parked(target) if _is_plain(target) else None
        if rows is None or target is None:
            return NotImplemented
        if func is aten.copy_.default:
            return self._copy(target, rows, args[1])
        if len(parked) > 1:
            return NotImplemented
        if func.overloadpacket.__name__ in _READS_NO_VALUES:
            result = func(*args, **kwargs)
            self._made_here.update([result.untyped_storage()] if _is_plain(result) else [])
            return result
        if func.is_view and not torch.is_inference_mode_enabled():
            # Making a view checks the storage's size, and touches none of it.
            target.untyped_storage().resize_(rows.whole_bytes)
            try:
                return func(*args, **kwargs)
            finally:
                target.untyped_storage().resize_(0)
        if not target.is_contiguous() or target.dtype != rows.dtype:
            return NotImplemented
        if func in _COPIES and self._is_whole(target, rows):
            return self._duplicate(target, rows, kwargs)
        if func in _RANDOM:
            self._draw(lambda block: func(block, *args[1:], **kwargs), target, *rows.within(target))
            return target
        if func.overloadpacket in _ELEMENTWISE and not any(isinstance(arg, Tensor) and arg.ndim for arg in args[1:]):
            func(rows.within(target)[0], *args[1:], **kwargs)
            return target
        return NotImplemented

    def _rearranged(self, func: Any, args: Any, kwargs: dict[str, Any]) -> TensorSource | None:
        """The result's source, if the operator only casts, copies or joins unread tensors."""
        if func in _COPIES and (source := self.source_of(args[0])):
            layout = kwargs.get("memory_format") or torch.preserve_format
            if layout is torch.contiguous_format or (layout is torch.preserve_format and args[0].is_contiguous()):
                return Converted(source, dtype) if (dtype := kwargs.get("dtype")) else source
        elif func in _JOINS:
            parts = tuple(filter(None, map(self.source_of, args[0])))
            if len(parts) == len(args[0]) and len({part.dtype for part in parts}) == 1:
                joined = func([torch.empty(part.shape, device="meta") for part in parts], *args[1:])
                return _JOINS[func](parts, (args[1] if args[1:] else 0) % joined.ndim)
        return None

    def _draw(self, fill: Callable[[Tensor], Any], view: Tensor, own: Tensor, before: int) -> None:
        """Advance the generator as filling all of ``view`` would, and keep the elements ``own``."""
        for first, last in _blocks(view):
            on_host = view.device.type == "cpu"
            block = self._scratch.view(own.dtype)[: last - first] if on_host else view.new_empty(last - first)
            fill(block)
            low, high = max(first, before), min(last, before + len(own))
            if low < high:
                own[low - before : high - before] = block[low - first : high - first]

    def _copy(self, target: Tensor, rows: _RowBlock, source: Tensor) -> Any:
        if not _is_plain(source) or not target.is_contiguous() or target.dtype != rows.dtype:
            return NotImplemented
        own, before = rows.within(target)
        if (theirs := self._parked(source)) is None:
            own.copy_(source.expand(target.shape).reshape(-1)[max(before, 0) :][: len(own)])
        elif self._is_whole(target, rows) and self._is_whole(source, theirs) and rows.shape == theirs.shape:
            own.copy_(theirs.within(source)[0])
        else:
            return NotImplemented
        return target

    def _duplicate(self, tensor: Tensor, rows: _RowBlock, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("memory_format") not in (None, torch.preserve_format, torch.contiguous_format):
            return NotImplemented
        device = kwargs.get("device") or tensor.device
        values = rows.own_rows().view(-1).to(_home_of_rows(device), kwargs.get("dtype"), copy=True)
        copy = values.new_empty(tensor.shape, device=device)
        if _is_plain(copy):
            same_rows = replace(rows, number=next(self._numbers), dtype=values.dtype, values=values)
            self._rows[copy.untyped_storage().resize_(0)] = same_rows
        return copy

    def _parked(self, tensor: Any) -> _RowBlock | None:
        rows = self._rows.get(tensor.untyped_storage())
        return rows if rows and not rows.is_open else None

    def _is_whole(self, tensor: Tensor, rows: _RowBlock) -> bool:
        return tuple(tensor.shape) == rows.shape and tensor.dtype == rows.dtype and _covers(tensor, rows.whole_bytes)

    def _note(self, tensor: Tensor) -> _RowBlock:
        dim, row = row_layout(tensor.ndim, self._mesh).dims[0], tensor.numel() // len(tensor)
        _, first, count = pieces(dim, len(tensor), tuple(self._comm.shape), tuple(self._comm.coordinate))[0]
        rows = _RowBlock(
            next(self._numbers), tuple(tensor.shape), tensor.dtype, first * row, (first + count) * row, None
        )
        self._rows[tensor.untyped_storage()] = rows
        return rows

    def _gather(self, storage: UntypedStorage) -> None:
        rows = self._rows.get(storage)
        if rows is None or rows.is_open:
            return
        whole = _flat(storage.resize_(rows.whole_bytes), rows.dtype).view(rows.shape)
        if rows.source is not None:
            rows.source.read([0] * whole.ndim, whole)
        else:
            spread = wrap(rows.own_rows(), self._mesh, row_layout(whole.ndim, self._mesh), rows.shape)
            whole.copy_(local_in(spread, self._mesh, ShardingSpec.replicated(whole.ndim)))
        rows.values = rows.source = None
        self._open.add(storage)

    def _close_except(self, needed: Iterable[UntypedStorage]) -> None:
        keep = {id(storage) for storage in needed}
        for storage in [] if self.busy else [storage for storage in self._open if id(storage) not in keep]:
            rows = self._rows[storage]
            self._open.remove(storage)
            if storage.resizable() and storage.nbytes() == rows.whole_bytes:
                rows.values = _flat(storage, rows.dtype)[rows.start : rows.stop].to(
                    _home_of_rows(storage.device), copy=True
                )
                storage.resize_(0)
            else:
                del self._rows[storage]


class DirectAccess(TorchFunctionMode):
    """Sees what reaches a tensor's memory without an operator."""

    def __init__(self, parking: Parking) -> None:
        super().__init__()
        self._parking = parking

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parking, kwargs = self._parking, kwargs or {}
        if getattr(func, "__name__", "") in _READS_MEMORY and not parking.busy:
            parking.open(args[0] if func.__name__ == "__deepcopy__" else (args, kwargs))
            parking.busy = True
            try:
                return func(*args, **kwargs)
            finally:
                parking.busy = False
        result = func(*args, **kwargs)
        if func == Tensor.data.__set__ and isinstance(args[0], nn.Parameter):  # type: ignore[attr-defined]
            parking.park(args[0])
        return result


def _is_crowded(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.memory_allocated(device) > room_bytes(device)


def _home_of_rows(device: torch.device) -> torch.device:
    return torch.device("cpu") if _is_crowded(device) else device


def room_bytes(device: torch.device) -> int:
    """How much of a GPU the weights may take before there is a plan. The rest wait on the host."""
    return torch.cuda.get_device_properties(device).total_memory // 2


def _blocks(view: Tensor) -> Iterator[tuple[int, int]]:
    """A GPU's stream depends on the length that is filled, so there it is one block. The last takes the remainder."""
    count = max(view.numel() // BLOCK_ELEMENTS, 1) if view.device.type == "cpu" else 1
    for number in range(count):
        yield number * BLOCK_ELEMENTS, (number + 1) * BLOCK_ELEMENTS if number < count - 1 else view.numel()


def _is_plain(value: Any) -> bool:
    kind_is_plain = isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    return kind_is_plain and value.layout is torch.strided and not (value.is_meta or value.is_quantized)


def _plain_tensors(value: Any) -> list[Tensor]:
    return list(filter(_is_plain, tensors_in(value)))


def _covers(tensor: Tensor, size_bytes: int) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() == 0 and tensor.nbytes == size_bytes


def _flat(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
