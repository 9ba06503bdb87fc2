"""Keeping ranks in step: a difference between them becomes the same error on all, before a collective can hang.

Each function here starts with a meeting of one form, so ranks that are at different ones are told so. Where the
communicator may be ``None``, that means this process alone.
"""

from __future__ import annotations

import hashlib
import operator
import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from autopar.base.errors import AutoparError, RankMismatchError
from autopar.job.comm.communicator import Comm
from autopar.job.comm.turns import TurnRequest, arbiter_of

View: TypeAlias = Mapping[str, str]
"""What a rank is about to do, by topic. A topic's first word selects the advice."""

T = TypeVar("T")
M = TypeVar("M", bound=tuple[int, ...])

_WIDTH = 7
_MAX_TEXT = 300
_SAMPLE_SIZE = 1021
_SAME_SCRIPT = "Every rank must make the same calls, in the same order and mode."
_ADVICE = {
    "option": "Pass the same options on every rank.",
    "parameter": "Build the same model on every rank.",
    "buffer": "Build the same model on every rank.",
    "model": "Build the same model on every rank.",
    "model's": "Register it as a buffer, so that rank 0's wins, or make it from the same seed on every rank.",
    "graph": "Build the same model on every rank, with the same attributes, hooks and frozen parameters.",
    "mode": "Call train() and eval() on every rank.",
    "shape": 'With batch="global" every rank passes the same whole batch. For a batch per rank, use batch="local".',
    "data": 'With batch="global" every rank passes the same whole batch. For a batch per rank, use batch="local".',
    "values": (
        'With batch="local" an input that holds no rows must be equal on all ranks. '
        "If it does hold rows, give their dimension in `batch_dims`."
    ),
    "step": _SAME_SCRIPT + " A branch in forward, or around a call, must go the same way on all ranks.",
}


def digest(value: object) -> int:
    """A non-negative hash of ``repr(value)`` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "big")


def checksum(tensor: Tensor) -> int:
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
        return 0
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def checksums(tensors: Mapping[str, Tensor]) -> View:
    """For a view, by the tensors' topics."""
    return {topic: f"checksum {checksum(x):08x}" for topic, x in tensors.items()}


def meet(
    comm: Comm, view: View | Callable[[], View], *values: int, code: int | None = None, turn: TurnRequest | None = None
) -> list[list[int]]:
    """The least and the greatest of the ranks' ``values``, once all have arrived with the same ``view``.

    ``code`` stands for the view, which is then looked at only if ranks differ. While it waits, this rank serves the
    turns of others. If it gets its own ``turn`` instead, the result is empty.
    """
    assert len(values) <= _WIDTH, "all meetings have one form"
    if code is None:
        code = digest(view() if callable(view) else view)
    while True:
        low, high = comm.extremes((*values, *(0,) * (_WIDTH - len(values)), code, False))
        has_failed = high[-1]
        if low[-2] == high[-2] and not has_failed:
            return [low[: len(values)], high[: len(values)]]
        arbiter = arbiter_of(comm)
        first = None if has_failed else arbiter.next_turn(comm, turn)
        if first is None:
            raise _explain(comm, view() if callable(view) else view, None)
        if first == turn:
            return []
        server = arbiter.servers[first.server]  # Held until the next turn, should the script have let its model go.
        server.serve(first)


def extremes(
    comm: Comm, view: View | Callable[[], View], message: M, code: int | None = None, turn: TurnRequest | None = None
) -> list[M]:
    """``meet`` for a named tuple of integers and flags."""
    kinds = [bool if isinstance(value, bool) else int for value in message]
    make: Any = type(message)
    return [make(*map(operator.call, kinds, row)) for row in meet(comm, view, *message, code=code, turn=turn)]


def are_equal(comm: Comm, view: View, *values: int, code: int | None = None) -> bool:
    """Whether all ranks bring the same ``values`` to a meeting."""
    least, greatest = meet(comm, view, *values, code=code)
    return least == greatest


def gather(comm: Comm | None, doing: str, value: T) -> list[T]:
    """Every rank's ``value``, of any type that pickles."""
    if comm is None:
        return [value]
    require_equal(comm, {"step": doing})
    return comm.gather_objects(value)


def on_any_rank(comm: Comm | None, doing: str, flag: bool) -> bool:
    return flag if comm is None else any(meet(comm, {"step": doing}, flag)[1])


def on_all_ranks(comm: Comm | None, doing: str, flag: bool) -> bool:
    return not on_any_rank(comm, doing, not flag)


def require_equal(comm: Comm, view: View) -> None:
    meet(comm, view)


def require_close(comm: Comm, tensors: Mapping[str, Tensor], advice: str) -> None:
    """Compare a sample of each tensor, allowing for rounding. This waits for the device."""
    samples = {name: x.reshape(-1)[:: x.numel() // _SAMPLE_SIZE + 1].cpu().clone() for name, x in tensors.items()}
    first, *others = comm.gather_objects(
        {name: sample.nan_to_num(0, 0, 0).to(torch.complex128) for name, sample in samples.items()}
    )
    for rank, other in enumerate(others, 1):
        for name, sample in first.items():
            if (sample - other[name]).norm() > 0.02 * sample.norm():
                raise _shared(RankMismatchError(f"Ranks 0 and {rank} differ in {name}. {advice}"))


def fail(comm: Comm, error: Exception) -> Exception:
    """Come to the other ranks' next meeting with an error instead. Returns what this rank must raise."""
    if is_shared(error):
        return error
    comm.extremes((*(0,) * _WIDTH, 0, True))
    return _explain(comm, {}, error)


def is_shared(error: BaseException) -> bool:
    """Whether every rank is known to be raising this error."""
    return getattr(error, "_on_all_ranks", False)


def everywhere(comm: Comm | None, doing: str, work: Callable[[], T], kind: type[AutoparError]) -> T:
    """``work()`` on every rank. If it fails on some, all raise; a foreign error then becomes a ``kind``."""
    if comm is None:
        return work()
    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    if not on_any_rank(comm, doing, failure is not None):
        return result  # type: ignore[return-value]
    try:
        raise _agreed(comm.gather_objects(_portable(failure)), failure, f" while {doing}", kind)
    finally:
        failure = None


def on_first_rank(comm: Comm | None, doing: str, work: Callable[[], T], kind: type[AutoparError]) -> T:
    """The first rank's result of ``work()``, or its error, on every rank."""
    if comm is None:
        return work()
    require_equal(comm, {"step": doing})
    result, failure = None, None
    try:
        result = work() if comm.index == 0 else None
    except Exception as error:
        failure = error
    result, told = comm.broadcast_object((result, _portable(failure)))
    if told is None:
        return result  # type: ignore[return-value]
    if not isinstance(told, AutoparError):
        told = kind(f"Rank 0 failed while {doing}: {type(told).__name__}: {told}")
        told.__cause__, failure = failure, None
    raise _shared(failure or told)


def failed_everywhere(error: BaseException) -> bool:
    """Whether the work failed on each rank by itself, rather than on some."""
    return getattr(error, "_unanimous", False)


def _shared(error: Exception) -> Exception:
    error._on_all_ranks = True  # type: ignore[attr-defined]
    return error


def _portable(error: Exception | None) -> Exception | None:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _agreed(errors: list[Exception | None], own: Exception | None, when: str, kind: type[AutoparError]) -> Exception:
    rank, first = next((rank, error) for rank, error in enumerate(errors) if error is not None)
    if own is not None and all(type(error) is type(first) for error in errors):
        own._unanimous = True  # type: ignore[attr-defined]
        return _shared(own)
    if isinstance(first, AutoparError):
        first.args = (f"On rank {rank}{when}: {first}",)
    else:
        first = kind(f"Rank {rank} failed{when}: {type(first).__name__}: {first}")
    first.__cause__ = own
    return _shared(first)


def _explain(comm: Comm, view: View, own: Exception | None) -> Exception:
    views, errors = zip(*comm.gather_objects((dict(view), _portable(own))), strict=True)
    if any(error is not None for error in errors):
        return _agreed(list(errors), own, "", RankMismatchError)
    return _shared(RankMismatchError(_difference(views)))


def _difference(views: Sequence[View]) -> str:
    for topic in dict.fromkeys(topic for view in views for topic in view):
        for rank, view in enumerate(views):
            ours, theirs = views[0].get(topic, "absent"), view.get(topic, "absent")
            if ours != theirs:
                ours, theirs = _excerpts(ours, theirs)
                advice = _ADVICE.get(topic.split()[0], _SAME_SCRIPT)
                return f"Ranks differ in the {topic}: {ours} on rank 0, but {theirs} on rank {rank}. {advice}"
    return f"Ranks are out of step. {_SAME_SCRIPT}"


def _excerpts(first: str, second: str) -> tuple[str, ...]:
    """Both texts, cut down to the stretch around their first difference."""
    common = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))
    start = max(min(common, len(second)) - _MAX_TEXT // 2, 0)
    end = start + _MAX_TEXT
    return tuple("..." * (start > 0) + text[start:end] + "..." * (len(text) > end) for text in (first, second))
