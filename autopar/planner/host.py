"""The budget of a rank's host memory. Its rows are exact for parameters; the simulator corrects the rest."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from autopar.base.errors import InfeasibleError
from autopar.base.units import format_bytes
from autopar.job.comm.activations import page_sizes
from autopar.planner.builder import CONSTANT
from autopar.planner.formulation import Formulation
from autopar.planner.peaks import microbatches_held
from autopar.planner.pricing import MIB
from autopar.planner.simulator import Memory
from autopar.planner.state import state_bytes

_MOVABLE = ("parameters", "optimizer state", "gradients")


class HostBudget:
    def __init__(self, model: Formulation) -> None:
        given = model.options.host_memory or model.cluster.host_memory
        self._model, self.size_bytes = model, math.inf if given is None else given
        self._is_open = False
        """Whether the solver chooses what is offloaded."""
        self._movable_bytes = 0.0
        """The most activations that could wait on a host."""
        self.limits = dict.fromkeys(self._add_rows(), (self.size_bytes + 0.5) / MIB)

    def _add_rows(self) -> list[str]:
        """One for each stage that could exceed the budget."""
        model, terms = self._model, defaultdict(list)
        sums = model.space.grid.gradient_sums(model.options.accumulation)
        for kind in model.kinds:
            offload = kind.flags("offload")
            if offload.any():
                self._is_open |= not offload.all()
                stored_mib = model.stored_mib(kind) * offload
                state = state_bytes(stored_mib, kind.stored.dtype, kind.gradient is not None, model.options)
                for stage in kind.stages:
                    sizes_mib = len(kind.parameters) * state.offloaded(sums, kind.flags("residency.casts"))
                    terms[f"host {stage}"].append((kind.side, CONSTANT, sizes_mib[:, None]))
        held = microbatches_held(model)
        for family in model.families:
            count = len(family.blocks) * held[family.stage]
            for side, sizes in model.movable_bytes(family):
                pinned = np.vectorize(lambda size: sum(page_sizes(int(size))))(sizes) * count
                terms[f"host {family.stage}"].append((family.side, side, pinned / MIB))
                self._movable_bytes += pinned.max(1)[-1] / model.space.grid.stages
        rows = [row for row, own in terms.items() if sum(np.max(mib) for *_, mib in own) * MIB > self.size_bytes]
        for row in rows:
            for term in terms[row]:
                model.builder.add_pair(row, *term)
        return rows

    def correct(self, units: Sequence[np.ndarray], simulated: Memory) -> None:
        """Lower the limits by what the rows missed, if that broke the budget."""
        if self.limits and simulated.host_activations and simulated.host_bytes > self.size_bytes:
            totals = self._model.builder.totals(units)
            missed_mib = simulated.host_bytes / MIB - max(totals[row] for row in self.limits)
            limit_mib = (self.size_bytes + 0.5) / MIB - missed_mib
            self.limits = {row: min(limit, limit_mib) for row, limit in self.limits.items()}

    def shortage(self, smallest: Memory, budget: int) -> InfeasibleError | None:
        """The error for a smallest plan that does not fit, unless more room on the host could not help."""
        missing = smallest.peak_bytes - budget
        movable: float = self._is_open * sum(smallest.parts.get(part, 0) for part in _MOVABLE)
        movable += min(max(self._movable_bytes - smallest.host_activations, 0), smallest.parts.get("activations", 0))
        if smallest.host_bytes > self.size_bytes:
            need = f"What is offloaded needs {format_bytes(smallest.host_bytes)} (host_memory={smallest.host_bytes})"
        elif self.limits and missing <= movable:
            need = (
                f"With {format_bytes(budget)} on the device, it needs about "
                f"{format_bytes(smallest.host_bytes + missing)} or more there. With this host, the smallest plan needs "
                f"{format_bytes(smallest.peak_bytes)} on the device (memory={smallest.peak_bytes})"
            )
        else:
            return None
        return InfeasibleError(
            f"No plan fits on mesh {self._model.space.grid.mesh}: host memory is short. A rank may keep "
            f"{format_bytes(self.size_bytes)} on its host. {need}. Raise `host_memory`, add devices, or use an "
            "optimizer with less state.",
            smallest.peak_bytes,
        )
