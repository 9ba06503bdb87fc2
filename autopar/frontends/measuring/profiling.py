"""``profile``."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from autopar.base import serialization
from autopar.base.errors import OptionError, PlanError
from autopar.job.comm import agreement
from autopar.plan.report import measured, page
from autopar.runtime.dispatch.redirect import context_of
from autopar.runtime.measure.profiler import Profiler

_MAX_EVENTS = 400_000
"""Of all ranks together. Later ones count in the page, and are left out of the trace."""


@contextmanager
def profile(model: nn.Module, path: str | os.PathLike[str]) -> Iterator[None]:
    """Time compiled calls inside this block, which every rank enters.

    The first rank writes the plan's page with those times to ``path``, and beside it a ``.json`` for Perfetto.
    """
    context = context_of(model) if isinstance(model, nn.Module) else None
    if context is None:
        raise OptionError(f"profile takes a model that autopar has compiled, not this {type(model).__name__}.")
    if not isinstance(path, str | os.PathLike) or not Path(path).name or Path(path).suffix.lower() == ".json":
        raise OptionError(f'profile takes the path of a page, such as "steps.html", not {path!r}.')
    if context.meter.profiler is not None:
        raise OptionError("This model is being profiled already. Use one `with autopar.profile(...)` at a time.")
    comm = context.comm
    agreement.require_equal(comm, {"step": "starting autopar.profile"})
    target = Path(os.path.expanduser(path)).absolute()
    agreement.on_first_rank(comm, "starting a profile", lambda: _check_writable(target), PlanError)
    profiler = context.meter.profiler = Profiler(comm, context.options.accumulation)
    try:
        yield
    finally:
        context.meter.profiler = None
    ranks = agreement.gather(comm, "ending autopar.profile", profiler.timings(_MAX_EVENTS // comm.size))

    def write() -> None:
        if (plan := profiler.main_plan() or context.plan) is None:
            raise OptionError(
                "The model was not called inside autopar.profile, and has no plan. Run a few steps in it."
            )
        serialization.write(target, page.render(plan, measured.sections(ranks)))
        serialization.write(target.with_suffix(".json"), json.dumps(measured.trace(ranks)))

    agreement.on_first_rank(comm, "writing the profile", write, PlanError)


def _check_writable(target: Path) -> None:
    """Before the steps, whose times would be lost."""
    folder = next(filter(os.path.exists, target.parents))
    if os.path.isdir(target) or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise PlanError(f"Cannot write '{target}'. Give a file in a folder that the first rank may write to.")
