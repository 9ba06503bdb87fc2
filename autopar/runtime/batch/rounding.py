"""``Rounding``: the few totals of tokens at which a packed program is recorded.

A call is filled up to the nearest of them, and pays for the filler. A new one costs two slow calls: a warm-up and a
recording. The first calls record freely. After them a size must have been missed for as long as it would cost.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

RoundedWidths: TypeAlias = tuple[int, ...]

_SIZES_PER_DOUBLING = (4, 8, 16)
_LEAST_STEP = 64
_WARM_UP_CALLS = 18
_LEAST_GAIN = 0.05
_STEPS_TO_RECORD = 4
_MOST_SIZES = 24
"""From then on, only a call that is larger than all of them gets a new one."""


def rounded_width(width: int, rows: int, sizes_per_doubling: int) -> int:
    tokens = width * rows
    step = max(2 ** int(math.log2(tokens)) // sizes_per_doubling, _LEAST_STEP)
    return math.ceil(math.ceil(tokens / step) * step / rows)


class Rounding:
    def __init__(self) -> None:
        self._uses: dict[RoundedWidths, int] = {}
        self._missed: defaultdict[RoundedWidths, float] = defaultdict(float)
        """The steps that each size would have saved so far."""

    def choices(self, least: Sequence[int], rows: int) -> list[RoundedWidths]:
        """For one call, best first."""
        sizes = [tuple(rounded_width(width, rows, count) for width in least) for count in _SIZES_PER_DOUBLING]
        enough = sorted((size for size in self._uses if all(map(operator.ge, size, least))), key=sum)
        if not enough:
            best = sizes[0] if self._uses else sizes[-1]
        else:
            used_once = [size for size in enough if self._uses[size] == 1]
            best = used_once[0] if used_once else self._repaying(sizes, enough[0])
        self._uses[best] = self._uses.get(best, 0) + 1
        return [best, sizes[-1]]

    def _repaying(self, sizes: Sequence[RoundedWidths], nearest: RoundedWidths) -> RoundedWidths:
        price = _LEAST_GAIN if sum(self._uses.values()) < _WARM_UP_CALLS else _STEPS_TO_RECORD
        if len(self._uses) < _MOST_SIZES:
            for size in dict.fromkeys(sizes):
                self._missed[size] += max(sum(nearest) / sum(size) - 1, 0)
                if self._missed[size] > price and sum(size) < sum(nearest):
                    return size
        return nearest
