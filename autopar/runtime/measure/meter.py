"""``Meter``: counts one model's steps as they happen.

A step runs from one update of the model's parameters to the next. Until there has been one, as in inference, it is
the plan's number of calls. Now and then, right after a call's meeting, the ranks tell each other their tallies, so
that any one of them can answer for all.
"""

from __future__ import annotations

import enum
import functools
import math
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autopar.job.comm.communicator import Comm
from autopar.plan import Plan
from autopar.plan.options import Options
from autopar.runtime.call import CallKind, Invocation
from autopar.runtime.interface import InputHints, Shapes
from autopar.runtime.measure.clock import Spent, clock_of
from autopar.runtime.measure.profiler import Profiler
from autopar.runtime.measure.slowness import Diagnosis, HiddenWaits
from autopar.runtime.measure.stats import Stats, Tally, summarize
from autopar.state.optim.guards import parameters_of

_PERIOD_S_PER_RANK = 0.025
"""Tallies are told so seldom that this costs under half a percent."""


class _CallStatus(enum.Enum):
    NONE = enum.auto()
    COUNTED = enum.auto()
    EVALUATION = enum.auto()
    """Inference between a model's updates, which belongs to no step."""


@dataclass
class _TimedStep:
    calls: int = 0
    tokens: int = 0
    real_tokens: list[tuple[Any, int]] = field(default_factory=list)
    """Each call's count, which may still be on its way from the device, and how many ranks have the same tokens."""
    runs: list[tuple[Plan, float, float]] = field(default_factory=list)
    """Each compiled call's plan, and its size over the plan's."""
    has_compiled: bool = False
    is_first: bool = False
    waiting_s: float = 0.0
    profiler: Profiler | None = None


class Meter:
    def __init__(self, model: nn.Module, comm: Comm, options: Options, hints: InputHints) -> None:
        self._model, self._comm, self._options, self._hints = model, comm, options, hints
        self._clock, self._diagnosis = clock_of(comm.device), Diagnosis()
        self._is_calibrated = options.cluster is None and options.plan is None
        self._token_inputs: weakref.WeakKeyDictionary[CallKind, list[int]] = weakref.WeakKeyDictionary()
        self._updates: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._step: _TimedStep | None = None
        self._call, self._calls_in_update = _CallStatus.NONE, 0
        """The number of calls before the latest update."""
        self._started_s, self._waited_s = list(self._clock.totals_s), 0.0
        """The clock's totals and the host's waits at the start of the step."""
        self._steps, self._own, self._untold = 0, Tally(), Tally()
        self._ranks: Sequence[Tally] = ()
        self._are_ranks_read = False
        self._interval = self._calls_left = 1
        self._told_at = time.perf_counter()
        self.profiler: Profiler | None = None
        """The user's."""
        hides_waits = comm.size > 1 and comm.lanes.host is not None and not comm.lanes.uses_links(comm.device)
        self._hidden = HiddenWaits() if hides_waits and self._is_calibrated else None

    @property
    def current_profiler(self) -> Profiler | None:
        if self.profiler:
            return self.profiler if self.profiler.is_on else None
        step = None if self._call is _CallStatus.EVALUATION else self._step
        return step.profiler if step and step.profiler and not self._clock.is_paused else None

    def begin_call(self, is_inference: bool) -> None:
        clock = self._clock
        if self.profiler:
            self.profiler.begin_call()
        self._call, spent = _CallStatus.COUNTED, Spent.OUTSIDE
        if self._calls_in_update and is_inference:
            self._call, spent = _CallStatus.EVALUATION, Spent.EVALUATING
            self._count_waits()
        spent = Spent.INSIDE if clock.open_calls else spent
        clock.open_calls += 1
        if self._step is None:
            self._step, self._waited_s = _TimedStep(is_first=True), self._host_waited_s()
            clock.mark(spent, self._start)
        elif self._is_whole_without_update:
            self._end_step(spent)
        else:
            clock.mark(spent)

    def met(self, call: Invocation[Any], shapes: Shapes | None) -> None:
        """``shapes`` are those of all ranks' inputs together, if they make one batch."""
        step, ranks = self._step, self._comm.size
        if step is None or self._call is not _CallStatus.COUNTED:
            return
        if ranks > 1 and self._comm.device.type == "cuda":
            self._clock.mark(Spent.MEETING)
        step.calls += 1
        if found := self._find_tokens(call):
            real: Any = (own := call.leaves[found[0]].numel())
            step.tokens += math.prod(shapes[found[0]]) if shapes else own * ranks
            if found[1:] and not self._clock.is_paused:
                real = call.leaves[found[1]].count_nonzero().to("cpu", non_blocking=self._comm.device.type == "cuda")
            step.real_tokens.append((real, ranks if call.kind.key.options.is_whole else 1))

    def note_run(
        self, plan: Plan, shapes: Shapes, planned: Shapes, tokens: tuple[int, int] | None, is_first: bool
    ) -> None:
        """``tokens`` are a packed call's real ones, and those with its padding."""
        if is_first and (self._options.backend == "inductor" or self._comm.device.type == "cuda"):
            self.note_compilation()  # Of kernels.
        if self._step and self._call is _CallStatus.COUNTED:
            scale = 1.0 if shapes == planned else math.prod(shapes[0]) / max(math.prod(planned[0]), 1)
            each = plan.tokens / self._options.accumulation
            real, padded = (tokens[0] / each, tokens[1] / each) if tokens and each else (scale, scale)
            self._step.runs.append((plan, real, padded))

    def note_compilation(self) -> None:
        if self._step and self._call is not _CallStatus.EVALUATION:
            self._step.has_compiled = True

    def end_call(self) -> None:
        self._clock.open_calls -= 1
        if self._call is _CallStatus.EVALUATION:
            self._clock.mark(Spent.EVALUATING)
            self._waited_s = self._host_waited_s()
        else:
            self._end_work()
        self._call = _CallStatus.NONE
        self._clock.catch_up()

    def end_backward(self) -> None:
        self._end_work()

    def _end_work(self) -> None:
        """After a step's last call, its update will make the mark."""
        if self._step and 0 < self._step.calls == self._calls_in_update:
            self._clock.stays_inside = True
        else:
            self._clock.mark(Spent.INSIDE)

    def end_update(self, optimizer: Optimizer) -> None:
        if (is_own := self._updates.get(optimizer)) is None:
            own = set(map(id, self._model.parameters()))
            is_own = self._updates[optimizer] = not own.isdisjoint(map(id, parameters_of(optimizer)))
        if not is_own or self._step is None:
            return
        if not self._step.calls:  # A second optimizer.
            return self._clock.mark(Spent.INSIDE)
        if not self._calls_in_update and not self._step.is_first:
            self._steps, self._step.has_compiled = 0, True
            self._clock.mark(Spent.INSIDE, self._forget)  # The calls so far were parts of this step.
        self._calls_in_update = self._step.calls
        self._end_step(Spent.INSIDE)

    def tell_ranks(self, runs_python: bool) -> str | None:
        """All ranks call this together, right after they have met. The first may get a warning that the job is slow."""
        self._calls_left -= 1
        if self._calls_left > 0:
            return None
        self._clock.catch_up()
        now, comm = time.perf_counter(), self._comm
        told = comm.gather_objects(((now - self._told_at) / self._interval, *self._untold))
        fitting = _PERIOD_S_PER_RANK * comm.size / max(row[0] for row in told)
        self._interval = self._calls_left = min(math.ceil(fitting), 2 * self._interval)
        self._told_at, self._untold, ranks = now, Tally(), [Tally(*row[1:]) for row in told]
        if any(rank.steps for rank in ranks):
            earlier, self._are_ranks_read = () if self._are_ranks_read else self._ranks, False
            self._ranks = list(map(Tally.plus, earlier, ranks)) or ranks
        return None if comm.index else self._diagnosis.add(ranks, self._is_calibrated and not runs_python)

    def read(self, plan: Plan | None) -> Stats:
        """Of the steps since the last reading. Times leave out those that the device has yet to finish."""
        if self._is_whole_without_update:
            self._end_step(Spent.OUTSIDE)
        self._clock.catch_up()
        steps, own, comm = self._steps, self._own, self._comm
        ranks = [own] if comm.size == 1 else self._ranks if all(rank.steps for rank in self._ranks) else ()
        share = own.real_tokens * comm.size / own.tokens if own.tokens else 0.0
        if self._options.batch == "local" and own.steps and ranks and (here := ranks[comm.index]).tokens:
            share = sum(rank.real_tokens / rank.steps for rank in ranks) / (here.tokens / here.steps)
        self._steps, self._own, self._are_ranks_read = 0, Tally(), True
        return summarize(steps, own, ranks, share, plan, comm.device)

    @property
    def _is_whole_without_update(self) -> bool:
        calls = self._step.calls if self._step else 0
        return not self._calls_in_update and calls >= self._options.accumulation

    def _find_tokens(self, call: Invocation[Any]) -> list[int]:
        """The largest input of integers that has rows and positions, and its mask; as far as they exist."""
        if (found := self._token_inputs.get(call.kind)) is None:
            tables: dict[int, Tensor] = {index: x for index, x in enumerate(call.leaves) if x.ndim == 2}
            hints = {index: self._hints.get((call.kind.names[index].rpartition(".")[2], 2)) for index in tables}
            masks = [index for index, hint in hints.items() if hint and hint.marks_tokens]
            integers = [i for i, x in tables.items() if x.dtype in (torch.int64, torch.int32) and i not in masks]
            found = sorted(integers, key=lambda index: -tables[index].numel())[:1]
            found += [index for index in masks if found and tables[index].shape == tables[found[0]].shape][:1]
            self._token_inputs[call.kind] = found
        return found

    def _host_waited_s(self) -> float:
        host = self._comm.lanes.host
        return host.waited_s if host else 0.0

    def _count_waits(self) -> None:
        before, self._waited_s = self._waited_s, self._host_waited_s()
        if self._step:
            self._step.waiting_s += self._waited_s - before

    def _end_step(self, spent: Spent) -> None:
        self._count_waits()
        step, self._step = self._step, _TimedStep()
        assert step is not None
        if self._hidden and self._hidden.steps_to_profile and not (self.profiler or self._clock.is_paused):
            self._step.profiler = Profiler(self._comm)
            self._hidden.steps_to_profile -= 1
        self._steps += not step.has_compiled
        self._clock.mark(spent, functools.partial(self._tally, step))

    def _start(self) -> None:
        self._started_s = list(self._clock.totals_s)

    def _forget(self) -> None:
        self._own, self._untold, self._ranks = Tally(), Tally(), ()

    def _tally(self, step: _TimedStep) -> None:
        """The device has reached the step's end."""
        before, now = self._started_s, self._clock.totals_s
        outside_s, meeting_s, inside_s = (now[k] - before[k] for k in (Spent.OUTSIDE, Spent.MEETING, Spent.INSIDE))
        self._start()
        time_s = outside_s + meeting_s + inside_s
        if step.has_compiled:
            tally = Tally(compiling_steps=1, compiling_s=time_s)
        else:
            waiting_s = meeting_s if self._comm.device.type == "cuda" else step.waiting_s
            real = sum(int(count) / sharers for count, sharers in step.real_tokens)
            tally = Tally(1, time_s, waiting_s, outside_s, *_predicted(step.runs), step.tokens, real)
            if self._hidden:
                tally = tally._replace(waiting_s=waiting_s + self._hidden.of(tally, step.profiler))
        self._own, self._untold = self._own.plus(tally), self._untold.plus(tally)


def _predicted(runs: Sequence[tuple[Plan, float, float]]) -> tuple[float, float, float]:
    """The seconds of these calls and one update, those spent waiting, and their arithmetic if padded."""
    time_s = sum({id(plan): plan.time_parts.get("optimizer", 0.0) for plan, *_ in runs}.values())
    waiting_s = flops = 0.0
    for plan, scale, padded_scale in runs:
        parts, calls = plan.time_parts, plan.settings.get("accumulation", 1)
        share = scale / calls
        time_s += (plan.step_time - parts.get("optimizer", 0.0)) * share
        waiting_s += (parts.get("exposed communication", 0.0) + parts.get("bubble", 0.0)) * share
        flops += plan.flops * padded_scale / calls
    return time_s, waiting_s, flops
