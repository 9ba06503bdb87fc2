"""The totals of tokens at which packed calls are recorded."""

import math
from collections import Counter

import numpy as np
import pytest

from autopar.runtime.batch.rounding import Rounding, rounded_width


def test_widths_round_up_to_a_few_sizes():
    widths = {width: rounded_width(width, 4, 4) for width in range(256, 2049)}
    assert len(set(widths.values())) == 13 and all(width <= size <= 1.25 * width for width, size in widths.items())


def test_a_batch_that_repeats_is_recorded_once_and_closely():
    rounding = Rounding()
    assert {rounding.choices([550], 4)[0] for _ in range(40)} == {(576,)}


def test_a_width_that_keeps_being_rounded_far_gets_its_own_size():
    rounding = Rounding()
    taken = [rounding.choices([width], 4)[0] for width in [768] * 20 + [550] * 100][20:]
    assert taken[0] == (768,) and taken[-1] == (576,) and taken == sorted(taken, reverse=True)


@pytest.mark.parametrize("rows", [4, 16, 64])
def test_ragged_batches_are_mostly_recorded_in_the_first_calls(rows):
    draws, rounding, uses = np.random.default_rng(0), Rounding(), Counter()
    real = filled = slow_calls = 0
    for step in range(120):
        least = math.ceil((500 * np.exp(0.7 * draws.normal(size=rows))).clip(8, 2048).mean())
        ((width,), _) = rounding.choices([least], rows)
        assert width >= least
        uses[width] += 1
        if step >= 60:
            real, filled, slow_calls = real + least, filled + width, slow_calls + (uses[width] <= 2)
    assert filled <= 1.15 * real and slow_calls <= 2
