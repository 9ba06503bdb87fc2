"""``Transfer``: a bucket of parameter gathers or gradient reductions, and the handle of one that is under way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from autopar.ir.layout.convert import LOCAL_KINDS, Move


@dataclass(frozen=True)
class Transfer:
    """Tensors that travel together, in one collective per step.

    A gather copies masters to the device if ``offload``, casts them to ``wire_dtype`` and runs the moves. It never
    writes to a master, and returns the master itself where there is nothing to do.

    A reduction runs the moves in ``wire_dtype``, casts to ``result_dtype`` and copies to pinned host memory if
    ``offload``. Each result has memory of its own, or that of an owned input.
    """

    role: Literal["gather", "reduce"]
    names: tuple[str, ...]
    """The parameters' names."""
    moves: tuple[tuple[Move, ...], ...]
    """For each tensor. All have the same sequence of kinds and axes, which may be empty."""
    wire_dtype: torch.dtype
    result_dtype: torch.dtype
    offload: bool = False
    stays: bool = field(default=False, repr=False)
    """With ``offload``: the masters' copies, or the gradients, stay on the device after the call."""
    deferrable: bool = False
    """Whether the plan has room to accumulate the inputs of this reduction under ``no_sync()``."""
    owned: tuple[bool, ...] = ()
    """For each input of a reduction, whether it may be overwritten or returned. Empty means that none may."""

    def __post_init__(self) -> None:
        assert len(self.moves) == len(self.names) and len(self.owned) in (0, len(self.names))
        assert len({tuple(move[:2] for move in path) for path in self.moves}) <= 1, "one bucket, one path"

    def __hash__(self) -> int:
        return hash(self.names[:1])  # It is looked up for each of its tensors.

    @property
    def travels(self) -> bool:
        return any(move[0] not in LOCAL_KINDS for path in self.moves[:1] for move in path)


class Pending:
    """The results of a transfer, which may be used after ``wait``.

    On a GPU the transfer runs on a side stream, and ``done`` marks its end. The allocator would hand the inputs'
    memory to the main stream as soon as they are dropped, so they stay here until that stream has waited.
    ``host_done`` marks the last read of host memory, which the CPU itself must wait for.
    """

    def __init__(
        self,
        results: Sequence[Any],
        inputs: Sequence[Any] = (),
        done: torch.cuda.Event | None = None,
        host_done: torch.cuda.Event | None = None,
    ) -> None:
        self._results, self._inputs, self._done, self._host_done = list(results), inputs, done, host_done

    def wait(self) -> list[Tensor | None]:
        """Hand over the results, keeping no reference to them. Call it once."""
        if self._host_done is not None:
            self._host_done.synchronize()
        if self._done is not None:
            self._done.wait()
        results, self._results, self._inputs, self._done, self._host_done = self._results, [], (), None, None
        return results

    def __del__(self) -> None:
        # Dropped without a wait, after an error: the inputs' memory must still not be reused early.
        Pending.wait(self)
