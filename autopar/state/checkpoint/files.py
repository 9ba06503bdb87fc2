"""Safetensors files, streamed through one small buffer.

The safetensors library maps a whole file to read it, which counts as resident memory, and writes only tensors that
are all in host memory at once. The format is a length, a JSON header and raw row-major bytes.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

import torch
from torch import Tensor

from autopar.base.errors import CheckpointError

Contents: TypeAlias = Generator[bytes | bytearray | memoryview, None, None]

BLOCK_BYTES = 1 << 20
MAX_JSON_BYTES = 256 << 20
_LONG_ROW_BYTES = 32 << 10
"""From this length on, seeking to the wanted part of each row beats reading whole rows."""

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "C128": torch.complex128,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class FileTensor:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, start: Sequence[int], out: Tensor) -> None:
        if out.numel():
            with self.path.open("rb") as file:
                self._read(file, self.offset, self.shape, start, out)

    def _read(self, file: BinaryIO, offset: int, shape: tuple[int, ...], start: Sequence[int], out: Tensor) -> None:
        if not shape:
            shape, start, out = (1,), (0,), out.unsqueeze(0)
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        offset += start[0] * row_bytes
        if row_bytes > (BLOCK_BYTES if out.shape[1:] == shape[1:] else _LONG_ROW_BYTES):
            for number, row in enumerate(out):
                self._read(file, offset + number * row_bytes, shape[1:], start[1:], row)
            return
        box = [slice(first, first + length) for first, length in zip(start[1:], out.shape[1:], strict=True)]
        file.seek(offset)
        for rows in out.split(BLOCK_BYTES // row_bytes):
            data = bytearray(len(rows) * row_bytes)
            if file.readinto(data) != len(data):  # type: ignore[attr-defined]
                raise CheckpointError(f"{self.path} ended while it was being read.")
            rows.copy_(torch.frombuffer(data, dtype=self.dtype).view(len(rows), *shape[1:])[(slice(None), *box)])


def read_header(path: Path) -> dict[str, FileTensor]:
    """The tensors of a file, if its header and its length agree."""
    if not path.is_file():
        raise CheckpointError(f"The file {path} is missing.")
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(size_bytes - 8, MAX_JSON_BYTES):
            advice = "For a file of torch.save, call model.load_state_dict(torch.load(path))."
            raise CheckpointError(f"{path} is truncated or is not a safetensors file. {advice}")
        text = file.read(header_bytes)
    tensors, end = {}, 0
    try:
        entries = [item for item in json.loads(text).items() if item[0] != "__metadata__"]
        for name, entry in sorted(entries, key=lambda item: item[1]["data_offsets"]):
            if type(entry["dtype"]) is str and entry["dtype"] not in DTYPES:
                raise CheckpointError(
                    f"{path} holds {name!r} as {entry['dtype']}, which autopar cannot read. Convert it to BF16 first."
                )
            shape, dtype = tuple(entry["shape"]), DTYPES[entry["dtype"]]
            stop = end + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [end, stop] or not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError(f"the shape and offsets of {name!r} disagree")
            tensors[name], end = FileTensor(path, 8 + header_bytes + end, shape, dtype), stop
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"The header of {path} is damaged: {error!r}.") from None
    if (expected := 8 + header_bytes + end) != size_bytes:
        raise CheckpointError(f"{path} is truncated or altered: it has {size_bytes} bytes and should have {expected}.")
    return tensors


def contents_of(tensors: Mapping[str, Tensor]) -> Contents:
    """The bytes of a file of these plain tensors, which are read from their devices as they are needed."""
    header, order = header_of(tensors)
    yield header
    for name in order:
        yield from blocks_of(tensors[name])


def write_file(path: Path, blocks: Contents) -> tuple[int, str]:
    """Write through to the disk. Returns the file's size and SHA-256."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for data in blocks:
            file.write(data)
            digest.update(data)
        file.flush()
        os.fsync(file.fileno())
        return file.tell(), digest.hexdigest()


def lay_out(
    path: Path, blanks: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> dict[str, FileTensor]:
    """Make a file with room for tensors of these shapes and dtypes, which can then be written in any order."""
    header, _ = header_of(blanks, metadata)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + sum(blank.nbytes for blank in blanks.values()))
    return read_header(path)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def header_of(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> tuple[bytes, list[str]]:
    """A file's first bytes, and the order of its tensors: wide types first, so that every one is aligned."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name, tensor in ordered:
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, [name for name, _ in ordered]


def blocks_of(tensor: Tensor) -> Iterator[bytearray]:
    if tensor.numel():
        for block in tensor.detach().reshape(-1).split(BLOCK_BYTES // tensor.itemsize):
            data = bytearray(block.nbytes)
            torch.frombuffer(data, dtype=block.dtype).copy_(block)
            yield data
