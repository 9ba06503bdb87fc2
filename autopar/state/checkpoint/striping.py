"""Files of other libraries' formats that all ranks write at once, each to ranges of its own.

The first rank lays a file out with holes. NFS may write back a whole page of which a host changed a part, so no page
has two writers at one time: ranks write their ranges from the first border of a page on, then the bytes before it, and
last the first rank writes the ranges that are shorter than a page.

Some file systems are not shared, and some keep only one writer's copy, so the first rank then looks for a sample of
each rank's bytes. After an error, the caller can let it write the file alone.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.state.checkpoint.weights import CheckpointRanks

MIN_BYTES = 1 << 30
"""Less is quick enough through one rank."""
_SAMPLE_BYTES = 16


class Stripe(NamedTuple):
    path: Path
    offset: int
    blocks: Iterable[bytearray]
    """Only the last may be shorter than a page."""


def is_worthwhile(comm: Comm | None, tensors: Iterable[Tensor]) -> bool:
    return comm is not None and comm.size > 1 and sum(x.numel() * x.itemsize for x in tensors) >= MIN_BYTES


def largest_page_bytes(ranks: CheckpointRanks) -> int:
    return max(agreement.gather(ranks.comm, "comparing pages", mmap.PAGESIZE))


def write_stripes(ranks: CheckpointRanks, what: str, batches: Iterable[Callable[[], Iterable[Stripe]]]) -> None:
    """Getting the next of ``batches`` may communicate, and calling it may not. A failure is raised on all ranks."""
    page_bytes = largest_page_bytes(ranks)
    heads: list[Stripe] = []
    short: list[Stripe] = []
    samples: dict[Path, tuple[int, bytes]] = {}
    failures: list[Exception] = []

    def without_head(stripe: Stripe) -> Iterator[Stripe]:
        path, offset, blocks = stripe
        for block in blocks:
            if sample := block.lstrip(b"\0"):
                samples[path] = offset + len(block) - len(sample), bytes(sample[:_SAMPLE_BYTES])
            cut = -offset % page_bytes if offset == stripe.offset else 0
            if offset == stripe.offset and len(block) < page_bytes:
                short.append(Stripe(path, offset, [block]))
            else:
                heads.extend([Stripe(path, offset, [block[:cut]])] if cut else [])
                yield Stripe(path, offset + cut, [block[cut:] if cut else block])
            offset += len(block)

    def finish() -> None:
        if failures:
            raise failures.pop()
        stack.close()

    with ExitStack() as stack:
        write = stack.enter_context(_writing())
        for batch in batches:  # Even after a failure, the other ranks need this one for the rest.
            try:
                if not failures:
                    for stripe in batch():
                        write(without_head(stripe))
            except Exception as error:
                failures.append(error)
        ranks.on_each_rank(what, finish)
    ranks.on_each_rank(what, lambda: _write_all(heads))
    everyone = agreement.gather(ranks.comm, "comparing samples", (short, samples))
    ranks.on_first_rank(what, lambda: _write_all(stripe for own, _ in everyone for stripe in own))
    ranks.on_first_rank(what, lambda: _find([own for _, own in everyone]))


@contextmanager
def _writing() -> Iterator[Callable[[Iterable[Stripe]], None]]:
    """At its end, all is on the disk and the files are closed."""
    files: dict[Path, FileIO] = {}

    def write(stripes: Iterable[Stripe]) -> None:
        for path, offset, blocks in stripes:
            if path not in files:
                files[path] = stack.enter_context(_open_afresh(path, os.O_WRONLY))
            for block in blocks:
                while block:
                    written = os.pwrite(files[path].fileno(), block, offset)
                    block, offset = block[written:], offset + written

    with ExitStack() as stack:
        yield write
        for file in files.values():
            os.fsync(file.fileno())


def _write_all(stripes: Iterable[Stripe]) -> None:
    with _writing() as write:
        write(stripes)


def _open_afresh(path: Path, mode: int) -> FileIO:
    """Without the pages that this host has cached, which others may have changed since."""
    file = FileIO(os.open(path, mode), "w" if mode == os.O_WRONLY else "r")
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return file


def _find(samples: list[dict[Path, tuple[int, bytes]]]) -> None:
    for path in {path for own in samples for path in own}:
        with _open_afresh(path, os.O_RDONLY) as file:
            for offset, sample in (own[path] for own in samples if path in own):
                if os.pread(file.fileno(), len(sample), offset) != sample:
                    raise OSError(f"{path} lacks what was written to it.")
