"""A checkpoint's folder: a manifest and the files that it names.

Every save writes files under new names, and then replaces the manifest in one rename. Until then the old manifest
and the old files are untouched.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from autopar.base import serialization
from autopar.base.errors import CheckpointError
from autopar.state.checkpoint.files import MAX_JSON_BYTES, Contents, write_file

FORMAT = "autopar-checkpoint"
VERSION = 3
MANIFEST = "autopar-checkpoint.json"
_OURS = re.compile(r"rank-[0-9]{5,}-[0-9a-f]{16}\.safetensors|autopar-checkpoint-[0-9a-f]{16}\.tmp")


def holds_checkpoint(folder: Path) -> bool:
    """Whether ``folder`` holds a checkpoint, or what is left of one."""
    return folder.is_dir() and ((folder / MANIFEST).exists() or any(map(_OURS.fullmatch, os.listdir(folder))))


def read_json(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(f"The file {path} is missing.")
    try:
        return serialization.read_json(path, MAX_JSON_BYTES)
    except ValueError as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}.") from None


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT or type(document.get("version")) is not int:
        raise CheckpointError(f"{path} is not the manifest of an autopar checkpoint.")
    if not 1 <= document["version"] <= VERSION:
        raise CheckpointError(
            f"{path} has format version {document['version']}, and this release reads up to {VERSION}. Upgrade autopar."
        )
    contents = document.get("contents")
    if not isinstance(contents, dict) or document.get("sha256") != _checksum(contents):
        raise CheckpointError(f"{path} was altered: its checksum does not match.")
    for file in contents["files"]:
        if not _OURS.fullmatch(file["name"]):
            raise CheckpointError(f"{path} names {file['name']!r}, which is not a file of a checkpoint.")
    return contents


@contextlib.contextmanager
def locked(folder: Path, exclusive: bool) -> Iterator[None]:
    """Keep a save from removing files that another process reads or writes, where the file system has locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            # A process forked meanwhile, such as a data loader's, would keep the lock past the close.
            stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)
        yield


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[str]:
    """Claim ``folder`` and yield a stamp for new files. On both sides, files that no manifest names are removed."""
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, and a checkpoint is a folder. Choose another path.")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, exclusive=True):
        others = sorted(name for name in os.listdir(folder) if not _OURS.fullmatch(name) and name != "lost+found")
        if others and not holds_checkpoint(folder):
            raise CheckpointError(
                f"{folder} is not a checkpoint: it holds {others[0]!r} and no {MANIFEST}. Choose a new or empty folder."
            )
        _remove_unnamed(folder)
        try:
            stamp = os.urandom(8).hex()
            _draft(folder, stamp).touch()
            yield stamp
        finally:
            _remove_unnamed(folder)


def write_part(folder: Path, stamp: str, index: int, blocks: Contents) -> dict[str, Any]:
    """Write one rank's file, and return its entry in the manifest."""
    if not _draft(folder, stamp).exists():
        raise CheckpointError(f"{folder} is not the first rank's folder. Pass one path, on a file system of all ranks.")
    path = folder / f"rank-{index:05d}-{stamp}.safetensors"
    try:
        size_bytes, checksum = write_file(path, blocks)
    except OSError as error:
        raise CheckpointError(
            f"Writing {path} failed: {error.strerror}. An earlier checkpoint there is whole."
        ) from error
    return {"name": path.name, "bytes": size_bytes, "sha256": checksum}


def commit(folder: Path, stamp: str, contents: dict[str, Any]) -> None:
    document = {"format": FORMAT, "version": VERSION, "sha256": _checksum(contents), "contents": contents}
    text = _compact(document)
    if len(text) > MAX_JSON_BYTES:
        raise CheckpointError(f"The manifest would pass {MAX_JSON_BYTES >> 20} MiB. Store large `extra` as tensors.")
    draft = _draft(folder, stamp)
    with draft.open("wb") as out:
        out.write(text)
        out.flush()
        os.fsync(out.fileno())
    _sync(folder)
    os.replace(draft, folder / MANIFEST)
    _sync(folder)


def _draft(folder: Path, stamp: str) -> Path:
    return folder / f"autopar-checkpoint-{stamp}.tmp"


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _checksum(contents: dict[str, Any]) -> str:
    return hashlib.sha256(_compact(contents)).hexdigest()


def _sync(folder: Path) -> None:
    # Not every file system can sync a folder.
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _remove_unnamed(folder: Path) -> None:
    named: Collection[str] = ()
    # Beside a manifest that cannot be read, nothing is known to be spare.
    with contextlib.suppress(CheckpointError, OSError):
        if (folder / MANIFEST).exists():
            named = {file["name"] for file in read_manifest(folder)["files"]}
        for name in os.listdir(folder):
            if _OURS.fullmatch(name) and name not in named:
                (folder / name).unlink()
