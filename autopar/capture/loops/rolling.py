"""``Loops``: the ``range`` that a model's code finds while it is traced."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeAlias

import torch
from torch import fx

from autopar.capture.loops.indices import AppendedTensor, Index, Iterations, Unroll
from autopar.capture.loops.step import FirstStep, LoopBody, writing
from autopar.capture.loops.variables import Statement, Variables, statement_after
from autopar.capture.python.state import PythonState
from autopar.capture.recorder import Recorder
from autopar.capture.symbols import Symbols

LoopSite: TypeAlias = tuple[CodeType, int]
"""Where a loop's ``range`` is called."""

_FEWEST_STEPS = 16
_TRIES = 2
_logger = logging.getLogger("autopar")


class Loops:
    """``failures`` counts the earlier traces that each loop has ended."""

    def __init__(
        self, recorder: Recorder, symbols: Symbols, state: PythonState, failures: Mapping[LoopSite, int]
    ) -> None:
        self._recorder, self._symbols, self._state, self._failures = recorder, symbols, state, failures
        self._is_inside = False
        self._graphs: dict[fx.Graph, LoopSite] = {}
        self.failed: LoopSite | None = None

    def stand_in(self, is_tracing: Callable[[], bool]) -> type:
        def call(_: type, *args: Any) -> Any:
            numbers = range(*args)
            is_long = bool(numbers[_FEWEST_STEPS - 1 :]) and numbers.step > 0
            return self._maybe_rolled(numbers, sys._getframe(1)) if is_long and is_tracing() else numbers

        methods = {"__call__": call, "__instancecheck__": lambda _, value: isinstance(value, range)}
        return type("Range", (type,), methods)("range", (), {})

    def _maybe_rolled(self, numbers: range, frame: FrameType) -> Iterable[Any]:
        site = (frame.f_code, frame.f_lasti)
        statement = statement_after(*site)
        if statement is None or self._is_inside or self._failures.get(site, 0) >= _TRIES:
            return numbers
        return self._indices(numbers, frame, site, statement)

    def _indices(
        self, numbers: range, frame: FrameType, site: LoopSite, statement: Statement
    ) -> Generator[Any, None, None]:
        give_up, margin = partial(self._give_up, site), self._failures.get(site, 0)
        *first, rest = runs = [
            Iterations(range(start, stop), give_up)
            for start, stop in pairwise((*range(margin + 2), len(numbers) - margin))
        ]
        try:
            self._is_inside = True
            for iterations in first:
                with FirstStep():
                    yield Index(iterations, numbers.step, numbers.start)
                iterations.is_over = True
            variables = Variables(frame, statement, self._state.stored, give_up)
            step = LoopBody(self._recorder, self._symbols, rest)
            self._graphs[step.writer.joint.graph] = site
            with ExitStack() as stack:
                stack.enter_context(writing(self._recorder, step.writer))
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x))
                with step:
                    yield Index(rest, numbers.step, numbers.start)
                step.close(*variables.changes())
        except BaseException:
            # An error, a break or a return. Only a checkpoint may stop here, once it has recomputed enough.
            if not self._recorder.writer.backward or first[-1].is_over:
                self.failed = self.failed or site
            raise
        finally:
            self._is_inside = False
            for iterations in runs:
                iterations.is_over = True
        step.call()
        yield from numbers[rest.numbers.stop :]

    def _give_up(self, site: LoopSite, reason: str) -> NoReturn:
        if self.failed is None:
            _logger.debug("A loop in %s is not traced as one operator: %s", site[0].co_name, reason)
            self.failed = site
        raise Unroll

    def check(self, leaving: Iterable[Any]) -> None:
        """Raise if a loop was left midway, or if one of its stand-ins is among the objects that leave the call."""
        for value in leaving:
            if type(value) in (Index, AppendedTensor):
                hash(value)
        if self.failed is not None:
            raise Unroll

    def blame(self, graph: fx.Graph | None) -> LoopSite | None:
        """The loop to trace otherwise next time, given the graph of a tensor that was used outside it, if any."""
        return self.failed or self._graphs.get(graph)  # type: ignore[arg-type]
