"""When two tensors count as equal.

The measure is the relative error in the 2-norm. It means nothing for a tensor that is zero in exact arithmetic, such
as the gradient of attention's key bias, because both sides then hold rounding noise. A fixed floor would hide real
errors in tensors that are merely small. So the floor is measured: it is how far one process's own result moves when
its weights move by a rounding error, and it is capped at a small share of the largest tensor of the same kind.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from autopar.base.errors import AutoparError

Key: TypeAlias = tuple[str, str]
"""A kind, such as ``"gradient"``, and a name."""
StepTensors: TypeAlias = dict[Key, Tensor | None]

_NOISE_MARGIN = 10
_FLOOR_CAP = 1e-5
_FLOOR_OF_EXACT_ZERO = 1e-6


class MismatchError(AutoparError):
    """The ranks and one process computed different numbers."""


def distance(actual: Tensor, expected: Tensor) -> float:
    """The 2-norm of the difference. Infinities and NaNs must match, and then add nothing."""
    wide = torch.promote_types(expected.dtype, torch.float32)
    difference = actual.to(wide) - expected.to(wide)
    if not math.isfinite(norm := _plain_norm(difference)):
        norm = _plain_norm(difference.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0))
    return math.inf if math.isnan(norm) else norm


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@dataclass
class Comparator:
    """Compares the tensors of each step, and remembers the largest relative error that it let pass."""

    tolerance: float
    noise: Callable[[], Mapping[Key, float]]
    """One process's own rounding noise per tensor. It is asked for only where the tolerance is exceeded."""
    worst_error: float = 0.0
    worst_name: str = ""

    def first_difference(self, actual: StepTensors, expected: StepTensors) -> tuple[int, str] | None:
        """The position in ``expected`` of the first tensor that differs, and a sentence about it."""
        for position, key in enumerate([*expected, *(key for key in actual if key not in expected)]):
            if key not in actual or key not in expected:
                reason = f"exists only {'in one process' if key in expected else 'on the ranks'}"
            else:
                reason = self._reason(key, actual[key], expected)
            if reason:
                return position, f"{_describe(key)} {reason}"
        return None

    def _reason(self, key: Key, actual: Tensor | None, reference: StepTensors) -> str:
        expected = reference[key]
        if actual is None or expected is None:
            missing, present = ("on the ranks", "in one process")[:: 1 if actual is None else -1]
            return "" if actual is expected else f"is None {missing} but not {present}"
        if actual.shape != expected.shape:
            return f"has shape {tuple(actual.shape)} on the ranks and {tuple(expected.shape)} in one process"
        if not is_inexact(expected):
            wrong = int((actual != expected).sum())
            return f"differs in {wrong} of {expected.numel()} elements" if wrong else ""
        error, size = distance(actual, expected), _norm(expected)
        if error <= self.tolerance * size:
            if error > self.worst_error * size:
                self.worst_error, self.worst_name = error / size, _describe(key)
            return ""
        scale = _largest_rms(reference, key[0]) * math.sqrt(expected.numel())
        if error <= self.tolerance * size + _FLOOR_CAP * scale:
            floor = _NOISE_MARGIN * self.noise().get(key, 0.0) if size else _FLOOR_OF_EXACT_ZERO * scale
            if error <= self.tolerance * size + floor:
                return ""
        return (
            f"differs by a relative error of {error / size if size else math.inf:.1e} (allowed: {self.tolerance:.0e}; "
            f"norm {_norm(actual):.6g} on the ranks, {size:.6g} in one process)"
        )


def _norm(tensor: Tensor) -> float:
    norm = _plain_norm(tensor)
    return norm if math.isfinite(norm) else _plain_norm(tensor.masked_fill(~tensor.isfinite(), 0))


def _plain_norm(tensor: Tensor) -> float:
    """In single precision, unless the squares leave its range."""
    norm = float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))
    if 1e-15 < norm < math.inf:
        return norm
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float64)))


def _largest_rms(reference: StepTensors, kind: str) -> float:
    tensors = [t for (other, _), t in reference.items() if other == kind and t is not None and is_inexact(t)]
    return max(_norm(tensor) / math.sqrt(max(tensor.numel(), 1)) for tensor in tensors)


def _describe(key: Key) -> str:
    kind, name = key
    return f"the {kind}{' of' if kind == 'gradient' else ''} {name!r}" if name else f"the {kind}"
