"""What is known about a shard's values, and what has still to happen to them.

The notes hang on the shard's tensor. Whoever may read or write the values calls ``settle`` first, which leaves none.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

_KEY = "_autopar_notes"


@dataclass(slots=True)
class ShardNotes:
    wait: Callable[[], None] | None = None
    """Waits for queued work on the shard. The other notes describe it as that work leaves it."""
    divisor: Tensor | None = None
    """What clipping has yet to divide a gradient by."""
    norm: Tensor | None = None
    """A gradient's L2 norm, before that division."""
    version: int | None = None
    """The shard's version when the norm was taken, if the program could write to it afterwards."""
    terms: int = 0
    """How many backward passes have added to a gradient."""
    on_device: Tensor | None = None
    """The values of an offloaded gradient that has not come to the host. The shard's own are stale."""
    copy: Tensor | None = None
    """A master on the device, as forward takes it."""
    cast: Tensor | None = None
    """The same on the host."""


def notes_of(shard: Tensor) -> ShardNotes | None:
    return shard.__dict__.get(_KEY)


def note(shard: Tensor, notes: ShardNotes) -> ShardNotes:
    shard.__dict__[_KEY] = notes
    return notes


def on_device(shard: Tensor) -> Tensor | None:
    return notes.on_device if (notes := shard.__dict__.get(_KEY)) else None


def awaited(shard: Tensor) -> ShardNotes | None:
    """The notes, once no work on the shard is queued."""
    if (notes := shard.__dict__.get(_KEY)) is not None and (wait := notes.wait) is not None:
        wait()
        notes.wait = None
    return notes


def take_notes(shard: Tensor) -> ShardNotes | None:
    """Wait for the shard, fetch its values and remove its notes. The caller owes it the division."""
    if (notes := awaited(shard)) is not None:
        shard.__dict__.pop(_KEY, None)
        if notes.on_device is not None:
            shard.copy_(notes.on_device)
    return notes


def settle(shard: Tensor) -> Tensor:
    if _KEY in shard.__dict__ and (notes := take_notes(shard)) is not None and notes.divisor is not None:
        shard.div_(notes.divisor)
    return shard


def values_of(shard: Tensor) -> Tensor:
    """Like ``settle``, but values that are on the device stay there. Keep no reference to the result."""
    if (notes := awaited(shard)) is None or (values := notes.on_device) is None:
        return settle(shard)
    note(shard, ShardNotes(on_device=values))
    return values if notes.divisor is None else values.div_(notes.divisor.to(values.device))


def renote(shard: Tensor, notes: ShardNotes) -> ShardNotes:
    """``note``, after ``values_of``."""
    notes.on_device = on_device(shard)
    return note(shard, notes)
