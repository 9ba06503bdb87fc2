"""Which collective a rank's device is stuck in, from torch's flight recorder, and which ranks are missing from it."""

from __future__ import annotations

import linecache
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

from torch import fx

from autopar.base.compat.distributed import unfinished_collectives
from autopar.ir.site import Site

_LABEL = "<module of a step>"
_graphs: weakref.WeakValueDictionary[str, fx.GraphModule] = weakref.WeakValueDictionary()
"""By the file name that their code has in a stack."""


class Stall(NamedTuple):
    """The oldest collective that a rank has launched and not finished."""

    group: str
    number: int | None
    """Equal on the group's ranks. Messages between two of them have none."""
    operation: str
    module: str | None
    age_s: float

    def missing(self, stalls: Mapping[int, Stall | None]) -> list[int]:
        """Those of the group's ranks that are not in it, given each one's own stall."""
        is_message = self.number is None
        return [rank for rank, other in stalls.items() if other is None or not (is_message or other[:2] == self[:2])]


def trace_to_modules(graph: fx.GraphModule) -> fx.GraphModule:
    """Let stalls in this graph be named by the ``Site`` of their node."""
    _graphs[graph.forward.__code__.co_filename] = graph
    return graph


def labelled(step: Callable[[], Any], site: Site | None) -> Callable[[], Any]:
    """For a step that runs outside its graph. The recorder keeps only stacks, so a frame bears the module's name."""
    return partial(_caller(module), step) if (module := _module_of(site)) else step


@cache
def _caller(name: str) -> Callable[..., Any]:
    return FunctionType((lambda step: step()).__code__.replace(co_name=name, co_filename=_LABEL), {})


def oldest_stall(groups: Collection[str], backend: str) -> Stall | None:
    """Among the process groups of these names."""
    entry = next((each for each in unfinished_collectives(backend) if each["process_group"][0] in groups), None)
    if entry is None:
        return None
    number, age_s = (
        None if entry["is_p2p"] else entry["collective_seq_id"],
        time.time() - entry["time_created_ns"] / 1e9,
    )
    return Stall(entry["process_group"][0], number, entry["profiling_name"], _module(entry.get("frames", ())), age_s)


def _module(frames: Iterable[Mapping[str, Any]]) -> str | None:
    for frame in frames:
        if frame["filename"] == _LABEL:
            return frame["name"]
        if (graph := _graphs.get(frame["filename"])) is not None:
            name = linecache.getline(frame["filename"], frame["line"]).partition("=")[0].strip()
            if module := _module_of(next((n.meta.get("site") for n in graph.graph.nodes if n.name == name), None)):
                return module
    return None


def _module_of(site: Site | None) -> str | None:
    """A transfer's subjects are its parameters."""
    if site is None or not site.subjects:
        return None
    return site.subjects[0] if site.lane == "blocking" else site.subjects[0].rpartition(".")[0] or "(model)"
