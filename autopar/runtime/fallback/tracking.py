"""Following a local batch's rows through Python that runs on all ranks' rows."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autopar.base.tensors import tensors_in
from autopar.runtime.fallback.frames import Observer
from autopar.runtime.interface import Shapes

_OTHER_ROWS = 1009
"""Where sizes leave doubt, a function is tried on meta tensors with this many rows, to see which size follows."""
_MAX_TRIALS = 4096
_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"}


class RowPlace(NamedTuple):
    """Where a tensor has the rows: in a dimension, between two other factors of it."""

    dim: int
    outer: int = 1
    inner: int = 1
    is_guess: bool = False


class RowTracker(Observer):
    """Knows, of each tensor made while it is active, where it has the rows."""

    def __init__(self, total: int, inputs: dict[Tensor, int], trials: dict[Any, Any]) -> None:
        super().__init__()
        self._total, self._trials, self._inners = total, trials, {1}
        self._seen: dict[int, tuple[weakref.ref[Tensor], RowPlace | None]] = {}
        for x, dim in inputs.items():
            self._note(x, RowPlace(dim))
            self._inners.update(math.prod(x.shape[dim + 1 : end]) for end in range(dim + 1, x.ndim + 1))

    def place_of(self, x: Tensor) -> RowPlace | None:
        reference, place = self._seen.get(id(x), (None, None))
        return place if reference and reference() is x else None

    def survivors(self) -> list[tuple[Tensor, RowPlace | None]]:
        return [(x, place) for reference, place in self._seen.values() if (x := reference()) is not None]

    def _note(self, x: Tensor, place: RowPlace | None) -> None:
        self._seen[id(x)] = weakref.ref(x), place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = tensors_in(result) if isinstance(result, Tensor | tuple | list) else []
        if outputs:
            inputs = tensors_in((args, kwargs))

            def trial(shapes: Shapes) -> Shapes:
                metas = (torch.empty(shape, dtype=x.dtype, device="meta") for x, shape in zip(inputs, shapes))  # noqa: B905
                given, named = fx.node.map_aggregate((args, kwargs or {}), lambda x: _or(x, metas.__next__))
                return tuple(y.shape for y in tensors_in(func(*given, **named)))

            if getattr(func, "__name__", "") in _RESHAPES and (place := self.place_of(inputs[0])):
                self._note(outputs[0], self._reshaped(inputs[0].shape, place, outputs[0].shape))
            else:
                self.follow(inputs, outputs, trial, lambda: (func, _without_tensors(args, kwargs)))
        return result

    def follow(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], trial: Any, key: Callable[[], Any]) -> None:
        """``trial`` gives the outputs' shapes for other shapes of the inputs, and ``key`` what else those depend on."""
        places = [self.place_of(x) for x in inputs]
        for position, y in enumerate(outputs):
            if self.place_of(y) and any(y is x for x in inputs):
                continue
            is_clear, place = self._by_sizes(inputs, places, y)
            if not is_clear and any(places):
                is_clear, tried = self._by_trial(inputs, places, (trial, key()), position, y)
                place = tried if is_clear else place
            self._note(y, place if is_clear or place is None else place._replace(is_guess=True))

    def _by_sizes(self, inputs: Sequence[Tensor], places: Sequence[RowPlace | None], y: Tensor) -> tuple[bool, Any]:
        """Whether sizes leave no doubt, and the likeliest place."""
        if not self._total or not any(size and size % self._total == 0 for size in y.shape):
            return True, None
        pairs = list(zip(inputs, places, strict=True))
        placed = sorted(((x, p) for x, p in pairs if p), key=lambda pair: not pair[1].is_guess)
        held = {x.shape[p.dim]: p for x, p in placed}
        others = {size for x, p in pairs for dim, size in enumerate(x.shape) if not p or dim != p.dim}
        if dims := [dim for dim, size in enumerate(y.shape) if size in held]:
            place = held[y.shape[dims[0]]]
            likeliest = place.dim if place.dim in dims else dims[0]
            return len(dims) == 1 and y.shape[dims[0]] not in others, place._replace(dim=likeliest)
        for dim, size in enumerate(y.shape):
            is_new = y.shape.count(size) > max((x.shape.count(size) for x in inputs), default=0)
            if is_new and size % self._total == 0 and size // self._total in (self._inners if dim == 0 else (1,)):
                return False, RowPlace(dim, 1, size // self._total)
        return not held or others.issuperset(y.shape), None

    def _by_trial(self, inputs: Any, places: Any, how: Any, position: int, y: Tensor) -> tuple[bool, RowPlace | None]:
        """Guessed places are trusted only if the function does not work without them."""
        for trusted in dict.fromkeys((tuple(None if p and p.is_guess else p for p in places), tuple(places))):
            shapes = tuple(_with_other_rows(x.shape, p) for x, p in zip(inputs, trusted, strict=True))
            if not any(trusted) or not (found := self._tried(how[0], how[1], shapes))[position:]:
                continue
            dims = [d for d, (a, b) in enumerate(zip(y.shape, found[position], strict=False)) if a != b]
            if not dims or y.shape[dims[0]] * _OTHER_ROWS != found[position][dims[0]] * self._total:
                return True, None
            factor = y.shape[dims[0]] // self._total
            like = next((p for p in trusted if p and p.outer * p.inner == factor), RowPlace(0, 1, factor, factor > 1))
            return True, like._replace(dim=dims[0], is_guess=like.is_guess or all(not p or p.is_guess for p in trusted))
        return False, None

    def _tried(self, trial: Any, key: Any, shapes: Shapes) -> Shapes:
        if (key, shapes) not in self._trials:
            if len(self._trials) >= _MAX_TRIALS:
                self._trials.clear()
            try:
                with torch.no_grad():
                    self._trials[key, shapes] = trial(shapes) or ()
            except Exception:
                # A size is written out in the call, or the function needs values.
                self._trials[key, shapes] = ()
        return self._trials[key, shapes]

    def _reshaped(self, old: Sequence[int], place: RowPlace, new: Sequence[int]) -> RowPlace | None:
        before = math.prod(old[: place.dim]) * place.outer
        for dim, size in enumerate(new if math.prod(new) else ()):
            outer, left = divmod(before, math.prod(new[:dim]))
            if outer and not left and size % (outer * self._total) == 0:
                return RowPlace(dim, outer, size // (outer * self._total), place.is_guess)
        return None


def _with_other_rows(shape: Sequence[int], place: RowPlace | None) -> tuple[int, ...]:
    return tuple(
        place.outer * _OTHER_ROWS * place.inner if place and d == place.dim else n for d, n in enumerate(shape)
    )


def _or(value: Any, replace: Callable[[], Any]) -> Any:
    return replace() if isinstance(value, Tensor) else value


def _without_tensors(*values: Any) -> str:
    return repr(fx.node.map_aggregate(values, lambda value: _or(value, str)))
