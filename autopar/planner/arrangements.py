"""``Arrangements``: the meshes, stages, micro-batches and schedules that a task leaves open."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from operator import mul

from autopar.base.errors import OptionError
from autopar.ir.layout.sizes import evaluate
from autopar.ir.layout.spec import MeshShape
from autopar.ir.strategies import SCHEDULES, Degrees
from autopar.job.hardware.cluster import likely_shapes
from autopar.plan import Plan
from autopar.planner.cuts import held_cuts, weighted_blocks
from autopar.planner.degrees import likely_degrees
from autopar.planner.manual import ZERO
from autopar.planner.stored import stored_grid
from autopar.planner.task import Arrangement, Task
from autopar.space.grid import Grid
from autopar.space.loop import CouplingError, loop_of
from autopar.space.structure import structure


class Arrangements:
    def __init__(self, task: Task, settled: MeshShape | None) -> None:
        self._task, self._options = task, task.options
        is_staged = any(spec.stages for spec, _ in task.storage.values())
        self.settled = Grid(tuple(settled or task.mesh), is_staged) if task.storage else None
        joint = task.joint
        self._rows = evaluate(joint.row_count or 0, joint.hints)
        self._layers = functools.cache(lambda is_fine: weighted_blocks(structure(joint, is_fine).blocks))
        self._meshes = self._find_meshes()

    @functools.cached_property
    def stage_counts(self) -> set[int]:
        return {stages for mesh in self._meshes for stages in self._stage_counts(mesh)}

    @property
    def is_fixed(self) -> bool:
        """Whether there is one grid, and no stages."""
        return len(self._meshes) == 1 and self.stage_counts == {1}

    def plain(self) -> list[Arrangement]:
        """Those without stages, and with no micro-batches but those that were asked for."""
        count, order = self._microbatches(self._options.microbatches) or 1, self._options.schedule or "1f1b"
        grids = [self._grid(mesh, 1, count) for mesh in self._meshes if 1 in self.stage_counts]
        return [self._fitted(Arrangement(grid, order)) for grid in grids]

    def like(self, plan: Plan) -> Arrangement:
        """Another graph of the same model keeps the arrangement, as far as its rows allow."""
        grid = stored_grid(plan)
        count = self._microbatches(self._options.microbatches) or (grid.microbatches if self.can_split else 1)
        return Arrangement(replace(grid, microbatches=count), plan.decisions.get("order", "1f1b"))

    def manual(self, degrees: Degrees) -> Arrangement:
        ranks, options = math.prod(self._task.mesh), self._options
        if degrees.ranks != ranks:
            raise OptionError(f"{degrees} is for dp * tp * pp * cp = {degrees.ranks} ranks, but the mesh has {ranks}.")
        if options.stages not in (None, 1, degrees.pp):
            raise OptionError(f"stages={options.stages} contradicts {degrees}. Leave `stages` out.")
        count = self._microbatches(degrees.microbatches if degrees.microbatches > 1 else options.microbatches or 1)
        grid, order = replace(Grid.of_degrees(degrees), microbatches=count or 1), options.schedule or degrees.schedule
        if self.settled and (self.settled.shape, self.settled.is_staged) != (grid.shape, grid.is_staged):
            grid = replace(self.settled, microbatches=grid.microbatches)
        order = "interleaved" if order == "1f1b" and degrees.virtual_stages > 1 else order
        return self._fitted(Arrangement(grid, order, degrees.virtual_stages))._replace(degrees=degrees)

    def drawn(self, generator: random.Random) -> Arrangement:
        mesh, options = generator.choice(self._meshes), self._options
        stages = generator.choice(self._stage_counts(mesh))
        counts = [1] * (1 if stages > 1 else 6) + [2, 3, 4] if self.can_split else [1]
        count = self._microbatches(options.microbatches) or min(generator.choice(counts), max(self._rows, 1))
        order = options.schedule or generator.choice(SCHEDULES)
        virtual = 2 if order == "interleaved" else generator.choice([1, 1, 2] if not options.schedule else [1])
        drawn = self._fitted(Arrangement(self._grid(mesh, stages, count), order, virtual), is_strict=False)
        edges = self._layers(drawn.grid.is_fine)[1:]
        cuts = generator.sample(edges, stages * drawn.virtual_stages - 1) if stages > 1 and not self.settled else []
        return drawn._replace(starts=(0, *sorted(cuts)))

    @functools.cached_property
    def _degrees(self) -> list[tuple[float, Degrees]]:
        """Those that an expert would try under the strategy, with their estimated seconds, the fastest first."""
        task, options = self._task, self._options
        # Whether rows can be split takes time to prove, and without stages it is rarely needed.
        count = self._microbatches(options.microbatches) or (None if self.stage_counts == {1} or self.can_split else 1)
        options = replace(options, stages=self.settled.stages if self.settled else options.stages, microbatches=count)
        return likely_degrees(task.joint, task.cluster, options, self._suits)

    def _suits(self, degrees: Degrees) -> bool:
        if (strategy := self._options.strategy) not in ZERO:
            return True
        if (mesh := self._mesh_for(degrees)) is None:
            return False
        tp = (mesh[-1] if len(mesh) > 1 else mesh[0] // degrees.pp) if str(strategy).startswith("tp") else 1
        has_its_zero = degrees.dp == 1 or degrees.zero == ZERO[strategy]
        return has_its_zero and (degrees.tp, degrees.cp, degrees.ep) == (tp, 1, 1)

    def _mesh_for(self, degrees: Degrees) -> MeshShape | None:
        ranks, inner, mesh = degrees.ranks, degrees.tp * degrees.cp, self._meshes[0]
        if degrees.pp not in self.stage_counts:
            return None
        if self._options.searches_mesh and not self.settled:
            inner = inner if inner > 1 else degrees.ep
            return (ranks // inner, inner) if 1 < inner < ranks and ranks // inner % degrees.pp == 0 else (ranks,)
        return mesh if inner in (1, *accumulate(reversed((mesh[0] // degrees.pp, *mesh[1:])), mul)) else None

    def likely_manual(self) -> list[tuple[float, Arrangement]]:
        """The degrees on their own grids."""
        found = []
        for time_s, each in self._degrees:
            with suppress(OptionError):  # There are too few layers.
                order = self._options.schedule or each.schedule
                arrangement = self._fitted(Arrangement(Grid.of_degrees(each), order, each.virtual_stages))
                found.append((time_s, arrangement._replace(degrees=each)))
        return found

    def likely(self) -> list[tuple[float, Arrangement]]:
        """The degrees' stages, micro-batches and schedules on the task's mesh, with the rest left to the solver."""
        found: dict[Arrangement, float] = {}
        for time_s, each in self._degrees:
            if (mesh := self._mesh_for(each)) is not None:
                grid, own = self._grid(mesh, each.pp, each.microbatches), Grid.of_degrees(each)
                if self._options.searches_mesh and not self.settled and len([n for n in own.ranks if n > 1]) > 2:
                    grid = own  # Leaving three axes free would take minutes.
                order = self._options.schedule or each.schedule
                found.setdefault(self._fitted(Arrangement(grid, order, each.virtual_stages), is_strict=False), time_s)
        return [(time_s, arrangement) for arrangement, time_s in found.items()]

    def thriftiest(self) -> Iterator[Arrangement]:
        """They do not depend on the budget, so the figure that an error reports is one that works."""
        order, mesh, counts = self._options.schedule or "1f1b", self._meshes[:2][-1], self.stage_counts
        for stages in sorted({min(counts), max(self._stage_counts(mesh), default=1)} & {*self._stage_counts(mesh)}):
            counts_tried = [1] * (stages == 1 or not self.can_split)
            if self.can_split:
                # A row for each rank; and where the strategy can share a row out, one for all.
                shares = self._options.strategy not in ZERO or str(self._options.strategy).startswith("tp")
                counts_tried += [max(self._rows * stages // math.prod(mesh), 1), *[self._rows] * shares]
            count = self._microbatches(self._options.microbatches)
            for each in [count] if count else counts_tried:
                arrangement = Arrangement(self._grid(mesh, stages, each), order, 1 + (order == "interleaved"))
                yield self._fitted(arrangement, is_strict=False)._replace(is_thrifty=stages > 1)

    def _find_meshes(self) -> list[MeshShape]:
        if self.settled:
            return [self.settled.mesh]
        if not self._options.searches_mesh:
            return [self._task.mesh]
        shapes = [cluster.shape for cluster in likely_shapes(self._task.cluster)]
        return [shape for shape in shapes if shape[0] % (self._options.stages or 1) == 0] or shapes[:1]

    def _stage_counts(self, mesh: MeshShape) -> list[int]:
        if self.settled:
            return [self.settled.stages]
        if (stages := self._options.stages) is None:
            blocks = len(self._layers(False))
            return [n for n in range(1, min(mesh[0], max(blocks, 1)) + 1) if mesh[0] % n == 0]
        if mesh[0] % stages:
            raise OptionError(
                f"stages={stages} does not divide the mesh's first axis, which has {mesh[0]} ranks. "
                'Pass a divisor, stages="auto", or another mesh.'
            )
        return [stages]

    def _grid(self, mesh: MeshShape, stages: int, count: int) -> Grid:
        return replace(self.settled, microbatches=count) if self.settled else Grid.of_mesh(mesh, stages, count)

    def _fitted(self, arrangement: Arrangement, is_strict: bool = True) -> Arrangement:
        """With blocks enough for its chunks: finer ones if need be, and fewer chunks if it is not strict."""
        grid = arrangement.grid
        if not grid.is_staged:
            return Arrangement(grid, "gpipe" if arrangement.schedule == "gpipe" else "1f1b")
        if self.settled:
            return Arrangement(replace(grid, is_fine=self._is_held_finely), arrangement.schedule)
        for virtual in range(arrangement.virtual_stages, arrangement.virtual_stages - 1 if is_strict else 0, -1):
            for is_fine in (False, True):
                layers = len(self._layers(is_fine))
                if layers >= grid.stages * virtual:
                    return Arrangement(replace(grid, is_fine=is_fine), arrangement.schedule, virtual)
        raise OptionError(
            f"{self._task.model_name} has {layers} layers with weights, too few to cut into {grid.stages * virtual} "
            "parts. Ask for fewer stages."
        )

    @functools.cached_property
    def _is_held_finely(self) -> bool:
        """Whether the settled stages part the layers of a block."""
        assert self.settled is not None
        holders = {name: spec.stages for name, (spec, _) in self._task.storage.items()}
        return held_cuts(structure(self._task.joint).blocks, self.settled.stages, holders) is None

    def _microbatches(self, count: int | None) -> int | None:
        """A count that was asked for, once it is proven exact. A single row is not cut."""
        if count is None or count == 1 or self._rows < 2:
            return count and 1
        try:
            loop_of(structure(self._task.joint), True, self._options.statistics == "microbatch")
        except CouplingError as error:
            raise OptionError(
                f"{count} micro-batches would change the result of {self._task.model_name}: {error} "
                'Leave `microbatches` at "auto", which splits only where that is exact.'
            ) from None
        return count

    @functools.cached_property
    def can_split(self) -> bool:
        try:
            return self._microbatches(2) == 2
        except OptionError:
            return False
