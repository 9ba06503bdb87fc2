"""The file format of ``torch.save``, written one tensor at a time."""

from __future__ import annotations

import io
import pickle
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _rebuild_tensor_v3

_POLYNOMIAL = 0xEDB88320
"""Of CRC-32, in which the highest bit stands for 1 and the next for x."""


class _Record(NamedTuple):
    number: int
    size_bytes: int


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=torch.serialization.DEFAULT_PROTOCOL)
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        record = _Record(len(self.tensors), value.numel() * value.itemsize)
        self.tensors.append(value)
        strides = torch.empty(value.shape, device="meta").stride()
        return _rebuild_tensor_v3, (record, 0, tuple(value.shape), strides, False, OrderedDict(), value.dtype)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _Record):
            return "storage", torch.UntypedStorage, str(value.number), "cpu", value.size_bytes
        return None


def outline(value: Any) -> tuple[bytes, list[Tensor]]:
    """``value`` pickled without its tensors' contents, and those tensors. Each is written once."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.tensors


def write_archive(path: str, pickled: bytes, contents: Iterable[Tensor | int]) -> None:
    """A file from which ``torch.load`` gives the outlined value, with these plain tensors on the CPU.

    A number leaves a hole of so many bytes. ``set_checksums`` follows once those are filled.
    """
    writer: Any = torch._C.PyTorchFileWriter(path)
    writer.write_record("data.pkl", pickled, len(pickled))
    writer.write_record("byteorder", sys.byteorder, len(sys.byteorder))
    for number, tensor in enumerate(contents):
        if isinstance(tensor, int):
            writer.write_record_metadata(f"data/{number}", tensor)
            continue
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        writer.write_record(f"data/{number}", plain.untyped_storage(), plain.nbytes)
    writer.write_end_of_file()


def offsets_in_archive(path: str, numbers: Iterable[int]) -> list[int]:
    reader: Any = torch._C.PyTorchFileReader(path)
    return [reader.get_record_offset(f"data/{number}") for number in numbers]


def set_checksums(path: str, checksums: Mapping[int, int]) -> None:
    """By the number of the tensor. A zip file has each CRC-32 twice: after its record, and in the directory."""
    offsets = offsets_in_archive(path, checksums)
    with open(path, "r+b") as file, zipfile.ZipFile(file, "a") as archive:
        records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
        for (number, checksum), offset in zip(checksums.items(), offsets, strict=True):
            record = records[f"data/{number}"]
            record.CRC = checksum
            file.seek(offset + record.file_size + len(b"PK\7\10"))
            file.write(checksum.to_bytes(4, "little"))
        archive.comment = b""  # This has the directory written again.


def share_of_checksum(checksum: int, following_bytes: int) -> int:
    """A record's CRC-32 is the exclusive or of these, over the pieces that it consists of."""
    return _product(checksum, _power_of_x(8 * following_bytes))


@cache
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return 1 << 31 - exponent
    return _product(_power_of_x(exponent // 2), _power_of_x(exponent - exponent // 2))


def _product(first: int, second: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= second * (first >> bit & 1)
        second = second >> 1 ^ _POLYNOMIAL * (second & 1)
    return product
