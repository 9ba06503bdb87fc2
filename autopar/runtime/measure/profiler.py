"""``Profiler``: runs copies of the generated graphs that note the time wherever one ``Site`` gives way to another."""

from __future__ import annotations

import functools
import operator
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from autopar.ir.program import Actions, State
from autopar.ir.site import Site
from autopar.job.comm.communicator import Comm
from autopar.plan import Plan
from autopar.plan.report import measured
from autopar.runtime.measure.clock import stamp

_FIRST_STEPS, _PERIOD_STEPS = 3, 1000
"""A GPU times only these, as a call with marks replays no CUDA graph. A CPU times all of its first period too."""
_TRANSFERS = ("gather", "reduce")
_marked: weakref.WeakKeyDictionary[fx.GraphModule, tuple[fx.GraphModule, list[Site]]] = weakref.WeakKeyDictionary()


@dataclass
class _Log:
    """Of one plan."""

    name: str
    """Of the module."""
    plan: Plan
    calls: int = 0
    runs: list[tuple[list[Site], str, list[Any]]] = field(default_factory=list)
    """Each graph's sites, its phase, and the moments at which it entered each site and left the last."""


class Profiler:
    """A moment is a number of seconds on a CPU. On a GPU it is an event, and another on a transfer's own stream."""

    def __init__(self, comm: Comm, calls_per_step: int = 1) -> None:
        self._comm, self._calls_per_step, self._calls = comm, calls_per_step, 0
        self._is_gpu = comm.device.type == "cuda"
        self._origin, self.is_on = self._now(comm)(None), True
        self._logs: dict[tuple[str, int], _Log] = {}

    def begin_call(self) -> None:
        step, self._calls = self._calls // self._calls_per_step, self._calls + 1
        self.is_on = step < (_FIRST_STEPS if self._is_gpu else _PERIOD_STEPS) or step % _PERIOD_STEPS == 0

    def for_call(self, name: str, plan: Plan) -> Callable[[Actions], Iterator[Any]]:
        """What the executor passes each of this call's lists of actions through."""
        log = self._logs.setdefault((name, id(plan)), _Log(name, plan))
        log.calls += 1
        return functools.partial(self._timed, log)

    def _now(self, comm: Comm) -> Callable[[str | None], Any]:
        """It takes the lane of the site that has just ended."""
        if not self._is_gpu:
            return lambda lane: time.perf_counter()
        device, streams = comm.device, comm.lanes.stream
        return lambda lane: (stamp(device), stamp(device, streams(lane)) if lane and lane in _TRANSFERS else None)

    def _timed(self, log: _Log, actions: Actions) -> Iterator[Any]:
        def run(graph: fx.GraphModule, phase: str, comm: Comm, state: State) -> None:
            copy, sites = _marked.get(graph) or _marked.setdefault(graph, _with_marks(graph))
            moments: list[Any] = []
            copy(comm, state, moments, self._now(comm))
            pause(phase, moments[0])
            log.runs.append((sites, phase, moments))
            ended[:] = moments[-1:]

        def pause(phase: str, until: Any) -> None:
            if log.plan.stages > 1:
                log.runs.append(([Site("stages")], phase, [*ended, until]))

        phase, ended = "", [self._now(self._comm)(None)]
        for action, graph in actions:
            if graph is not None:
                phase = "backward" if action[0] in ("backward", "weights") else "forward"
            yield action, graph and functools.partial(run, graph, phase)
        pause(phase, self._now(self._comm)(None))

    def _spans(self, log: _Log) -> Iterator[tuple[Site, str, float, float, float]]:
        """Each with its phase, its start, its end, and that of what it left running on another stream."""
        for sites, phase, moments in log.runs:
            seconds = [self._seconds(moment) for moment in moments]
            for site, start, end in zip(sites, seconds, seconds[1:], strict=False):
                yield site, phase, start[0], end[0], max(end)

    def _seconds(self, moment: Any) -> list[float]:
        if not self._is_gpu:
            return [moment - self._origin]
        events = [event for event in moment if event is not None]
        events[-1].synchronize()
        events[0].synchronize()
        return [self._origin[0].elapsed_time(event) / 1e3 for event in events]

    def main_plan(self) -> Plan | None:
        """Of the model itself, the one that ran the most."""
        whole = (log for log in self._logs.values() if not log.name)
        return next((log.plan for log in sorted(whole, key=lambda log: -log.calls * log.plan.step_time)), None)

    def waiting_s(self) -> float:
        """For which the device did not compute. Algorithms that both compute and communicate are left out."""
        total_s, lanes = 0.0, ("compute", *_TRANSFERS * self._is_gpu)
        for log in self._logs.values():
            mixed = {(c.subject,) for c in log.plan.collectives if c.role == "layout change" and "->" not in c.detail}
            spans = (span for span in self._spans(log) if span[0].lane not in lanes and span[0].subjects not in mixed)
            total_s += sum(end_s - start_s for _, _, start_s, end_s, _ in spans)
        return total_s

    def timings(self, max_events: int) -> measured.Timings:
        """This waits for the device."""
        totals: dict[measured.Item, list[float]] = defaultdict(lambda: [0.0, 0.0])
        events, calls = list[Any](), Counter[str]()
        for log in self._logs.values():
            calls[log.name] += log.calls
            predictions, items = measured.Predictions(log.plan, log.name), dict[Any, measured.Item]()
            free_s: dict[str, float] = defaultdict(float)
            for site, phase, start_s, _, end_s in self._spans(log):
                if (site, phase) not in items:
                    item, predicted_s = predictions.of(site, phase)
                    totals[item][1] += 0 if item in items.values() else predicted_s * log.calls
                    items[site, phase] = item
                start_s, free_s[site.lane] = max(start_s, free_s[site.lane]), end_s
                totals[items[site, phase]][0] += (time_s := max(end_s - start_s, 0))
                events.append((start_s, time_s, site.lane, phase, items[site, phase].name))
        count = calls[""] or min(calls.values(), default=0)
        return measured.Timings(count, dict(totals), sorted(events)[:max_events])


def _with_marks(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Site]]:
    """The copy has two more arguments: a list for its moments, and the function that tells one."""
    graph, copies, sites = fx.Graph(), dict[fx.Node, fx.Node](), list[Site]()
    comm, state, *body = module.graph.nodes
    copies.update({node: graph.node_copy(node) for node in (comm, state)})
    moments, now = graph.placeholder("moments"), graph.placeholder("now")
    for node in body:
        site = node.meta.get("site")
        if node.op == "output" or (site and [site] != sites[-1:]):
            graph.call_method(
                "append", (moments, graph.call_function(operator.call, (now, sites[-1].lane if sites else None)))
            )
            sites += [site] if site else []
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(module, graph), sites
