"""``Signature``: the layouts in which a program takes and returns tensors."""

from __future__ import annotations

from collections.abc import Sequence

from autopar.ir.layout.sizes import Shape
from autopar.ir.layout.spec import Factor, MeshShape, ShardingSpec, normalize_dim
from autopar.ir.pipeline import Place
from autopar.space.nodes import Read, Value
from autopar.space.structure import GraphStructure


class Signature:
    """With a local batch, rows and ragged inputs are split over all ranks. Everything else is whole."""

    def __init__(self, structure: GraphStructure, mesh: MeshShape, local_batch: bool) -> None:
        nodes, joint, axes = structure.nodes, structure.nodes.joint, range(len(mesh))
        self.rows = joint.row_count
        has_rows = local_batch and self.rows is not None
        self.output_rows = [
            structure.factors.rows_in(read.value, self.rows) if has_rows and index not in joint.whole_outputs else None
            for index, read in enumerate(nodes.outputs)
        ]
        self.output_specs = [
            self.rows_spec(read.value.meta.shape, place, axes, mesh)
            for read, place in zip(nodes.outputs, self.output_rows, strict=True)
        ]
        placeholders = (nodes.values[node] for node in joint.sources)
        self.given = {v: ShardingSpec.replicated(v.meta.ndim) for v in placeholders if not v.is_parameter}
        """Of each placeholder but the parameters."""
        self.places: dict[Value | Read, Place] = {
            read: place for read, place in zip(nodes.outputs, self.output_rows, strict=True) if place
        }
        """Of the placeholders and results whose rows are split."""
        if local_batch:
            for node, dim in (joint.rows | joint.ragged).items():
                self.given[nodes.values[node]] = ShardingSpec.split(node.meta["value"].ndim, dim, axes)
            self.places.update((nodes.values[node], (dim, 1, 1)) for node, dim in joint.rows.items())
            for index, node in joint.tangents.items():
                spec, place = self.output_specs[index], self.output_rows[index]
                self.given[nodes.values[node]] = spec if place else spec.with_partial(axes)
                self.places.update({nodes.values[node]: place} if place else {})
        self.results = dict(zip(nodes.outputs, self.output_specs, strict=True))
        """Of each result, except those that go to a parameter's storage."""
        for target, read in (*nodes.updates.items(), *nodes.gradients.items()):
            if not target.is_parameter:
                self.results[read] = self.given[target].normalized(mesh)
                self.places.update({read: self.places[target]} if target in self.places else {})

    def rows_spec(self, shape: Shape, place: Place | None, axes: Sequence[int], mesh: MeshShape) -> ShardingSpec:
        spec = ShardingSpec.replicated(len(shape))
        if place is None:
            return spec
        dim, outer, inner = place
        return spec.with_dim(dim, normalize_dim((Factor(outer), Factor(self.rows, tuple(axes)), Factor(inner)), mesh))
