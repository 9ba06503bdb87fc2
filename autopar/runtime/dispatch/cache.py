"""``CacheEntry``: what is known about the calls that differ only in their sizes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autopar.job.comm import agreement
from autopar.runtime.call import CallKind
from autopar.runtime.execute.compiled import Binding, CompiledCall
from autopar.runtime.interface import Shapes

_MAX_SIZED_CALLS = 4096


class RunAsPython(NamedTuple):
    """Why no compilation serves a call."""

    reason: str
    warns: bool = True
    is_local: bool = False
    """It must run on each rank's own rows, whatever ``fallback`` says."""
    is_alone: bool = False
    """Only some ranks make it."""


@dataclass
class SizedCall:
    """A call with its global sizes, as the ranks compare it."""

    view: agreement.View
    code: int
    binding: Binding | None = None
    """What served it last time."""


@dataclass(eq=False)
class CacheEntry(CallKind):
    title: str
    compiled: list[CompiledCall] = field(default_factory=list)
    dynamic: set[tuple[int, int]] = field(default_factory=set)
    is_static: bool = False
    """Tracing with symbolic sizes has failed."""
    untraceable: RunAsPython | None = None
    """Set once tracing has failed for good."""
    differs: RunAsPython | None = None
    """Set once the ranks have traced different graphs. Earlier compilations still serve where all ranks can use one."""
    has_run_python: bool = False
    calls: int = 0
    _sized: dict[Any, SizedCall] = field(default_factory=dict)

    def sized(self, shapes: Shapes, dims: dict[int, int]) -> SizedCall:
        known = (shapes, *dims.items())
        if known not in self._sized:
            if len(self._sized) >= _MAX_SIZED_CALLS:
                del self._sized[next(iter(self._sized))]
            view = self._view(shapes)
            self._sized[known] = SizedCall(view, agreement.digest(view))
        return self._sized[known]

    def _view(self, shapes: Shapes) -> agreement.View:
        key = self.key
        view = {
            "step": f"calling {self.title}",
            "mode": "train" if key.is_training else "eval",
            "gradient mode": "enabled" if key.has_grad else "no_grad",
            "autocast dtype": str(key.autocast),
            "arguments": self.description,
        }
        for name, shape, (dtype, _, needs) in zip(self.names, shapes, key.leaves, strict=True):
            view[f"dtype of {name}"] = f"{dtype}{' with requires_grad' * needs}"
            view[f"shape of {name}"] = f"({', '.join(map(str, shape))})"
        return view
