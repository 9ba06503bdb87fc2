"""``Balancer``: the order of a local batch's rows in which all ranks and micro-batches get equal work."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from autopar.ir.layout.sizes import evaluate
from autopar.ir.packing import RowCut, borders_of, dealt_nearby, fullest
from autopar.runtime.batch.join import Batch
from autopar.runtime.batch.packing import Spans
from autopar.runtime.call import CallKind, Invocation
from autopar.runtime.context import ModelPart
from autopar.runtime.execute.compiled import Binding

_LEAST_GAIN = 0.02
"""Of the compute. ``"auto"`` leaves the rows where they are for less."""
_MEAN_COST = 2**20
"""Costs are whole numbers, so that every host gets the same sums."""


class Balancer:
    """For one module. Every rank works the same order out, from a few integers a row."""

    def __init__(self, part: ModelPart) -> None:
        self._comm, options = part.context.comm, part.context.options
        self._option = options.deals_rows and options.balance
        hints = part.context.compiler.input_hints(part.module)
        self._positions = {name for name, hint in hints.items() if hint.numbers_documents}

    def order(self, call: Invocation[CallKind], batch: Batch, binding: Binding, spans: Spans | None) -> tuple[int, ...]:
        """As ``Rows.order``. A collective call. ``spans`` are those of a packed call."""
        compiled, rows = binding.compiled, sum(batch.spec.counts)
        named = zip(call.kind.names, call.leaves, strict=True)
        positions = [
            leaf
            for index, (name, leaf) in enumerate(named)
            if name.rpartition(".")[2] in self._positions and leaf.ndim == 2 and batch.spec.dims.get(index) == 0
        ]
        if self._option is False or (spans is None and not positions):
            return ()
        program = compiled.program
        counts = (program.pipeline.microbatches, *program.mesh[program.pipeline.stages > 1 :])
        borders = borders_of(program.row_cuts if spans is not None else [RowCut(1, counts)], rows, binding.values)
        parts = binding.parts(rows)
        if len(borders) == len(parts) or (len(borders) > rows and len(parts) == 2):
            return ()
        tokens = np.ones(rows) if spans is None else spans[:, 1].sum(0)
        pairs = self._document_pairs(positions[0]) if positions else tokens**2
        times_s = compiled.plan.kernel_times
        compute_s = sum(times_s.values())
        share = times_s.get("attention", 0.0) / (compute_s or 1)
        costs = np.round(_MEAN_COST * ((1 - share) * _relative(tokens) + share * _relative(pairs)))

        def spent(costs: np.ndarray) -> float:
            return float(np.average(fullest(costs, borders, parts), weights=np.diff(parts))) / _MEAN_COST

        before, least = spent(costs), 0 if self._option else _LEAST_GAIN
        if before - 1 <= least:
            return ()
        order = dealt_nearby(costs, borders, self._comm.size)
        gain_s = (before - spent(costs[order]) - least) * compute_s * counts[0]
        if gain_s <= (0 if self._option else self._traffic_s(batch, binding)) or compiled.reads_order:
            return ()
        return tuple(order.tolist())

    def _document_pairs(self, positions: Tensor) -> np.ndarray:
        """For each rank's rows, the sum of their documents' squared lengths: of the first so many odd numbers."""
        own = (2 * positions.detach().cpu().clamp(min=0) + 1).sum(1, dtype=torch.int64).tolist()
        return np.concatenate(self._comm.exchange(own))

    def _traffic_s(self, batch: Batch, binding: Binding) -> float:
        """Of moving all rows of inputs, outputs and their gradients."""
        compiled, joint = binding.compiled, binding.compiled.trace.joint
        inputs = [compiled.trace.inputs[index] for index in batch.spec.dims]
        moved = [*inputs, *filter(joint.gradients.__contains__, inputs)]
        for index in (index for index, place in enumerate(binding.output_rows) if place):
            moved += [joint.outputs[index]] * (1 + (index in joint.tangents))
        metas, cluster = (node.meta["value"] for node in moved), compiled.plan.cluster
        sizes = [math.prod(evaluate(n, binding.values) for n in m.shape) * m.dtype.itemsize for m in metas]
        axes = range(len(cluster.shape))
        return sum(max(cluster.collective_time("all_to_all", a, n // self._comm.size) for a in axes) for n in sizes)


def _relative(amounts: np.ndarray) -> np.ndarray:
    return amounts / (amounts.mean() or 1)
