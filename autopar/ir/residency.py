"""Where a parameter's update runs, and what of it stays on the device between calls."""

from __future__ import annotations

from dataclasses import dataclass

STREAMED_BYTES = 32 << 20
"""A streamed update takes so much of each tensor at a time."""
STREAMED_PIECES = 3
"""So many pieces are on the device: one loads, one is updated, and one is stored."""


@dataclass(frozen=True)
class Residency:
    streams: bool = False
    """Offloaded state goes through the device for its update, piece by piece. Otherwise the host's cores run it."""
    keeps_copy: bool = False
    """What forward takes of the master stays on the device from call to call."""
    keeps_gradient: bool = False
    """An offloaded gradient adds up on the device, and comes to the host only if it is needed there."""
    casts: bool = False
    """The host's update also writes the weight in bf16, so that half as many bytes cross the link."""
