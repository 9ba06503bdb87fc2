"""``Grid``: how a plan arranges the ranks, and into how many micro-batches it cuts a call."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from autopar.ir.layout.spec import MeshShape
from autopar.ir.strategies import Degrees


class Parallelism(NamedTuple):
    """The degree of a manual strategy that an axis belongs to."""

    degree: Literal["pp", "dp", "cp", "tp"]
    has_experts: bool = False


@dataclass(frozen=True)
class Grid:
    shape: MeshShape
    """All ranks, in the mesh's order."""
    is_staged: bool = False
    """Axis 0 is the stages of a pipeline."""
    microbatches: int = 1
    parallelisms: tuple[Parallelism, ...] = ()
    """For each axis. Without them, any axis may do anything."""
    is_fine: bool = False
    """Each layer is a block, since there would be fewer blocks than stages."""

    @staticmethod
    def of_mesh(mesh: MeshShape, stages: int = 1, microbatches: int = 1) -> Grid:
        """The stages are taken from the first axis."""
        shape = mesh if stages == 1 else (stages, mesh[0] // stages, *mesh[1:])
        return Grid(shape, stages > 1, microbatches)

    @staticmethod
    def of_degrees(degrees: Degrees) -> Grid:
        """An axis for each degree, cut in two where the experts' ranks, the innermost, end within it."""
        axes: list[tuple[int, Parallelism]] = []
        left = degrees.ep
        for size, parallelism in (
            (degrees.tp, Parallelism("tp")),
            (degrees.cp, Parallelism("cp")),
            (degrees.dp, Parallelism("dp")),
        ):
            shared = math.gcd(size, left)
            axes += [(shared, parallelism._replace(has_experts=True)), (size // shared, parallelism)]
            left //= shared
        axes = [axis for axis in reversed(axes) if axis[0] > 1] or [(1, Parallelism("dp"))]
        shape, parallelisms = zip(*[(degrees.pp, Parallelism("pp"))] * (degrees.pp > 1), *axes, strict=True)
        return Grid(shape, degrees.pp > 1, degrees.microbatches, parallelisms)

    @property
    def stages(self) -> int:
        return self.shape[0] if self.is_staged else 1

    @property
    def is_scheduled(self) -> bool:
        """Whether a call sums its gradients itself. Otherwise it hands each to autograd as soon as it is made."""
        return self.is_staged or self.microbatches > 1

    def joined_calls(self, calls: int) -> int:
        """How many of a step's calls can put their reductions off until the last of them."""
        return 1 if self.is_scheduled else calls

    def gradient_sums(self, calls: int) -> int:
        """How many sums of each gradient outlast a backward: the step's, and the call's."""
        return (calls > 1) + self.is_scheduled

    @property
    def ranks(self) -> MeshShape:
        """The ranks of one stage."""
        return (1, *self.shape[1:]) if self.is_staged else self.shape

    @property
    def time_axis(self) -> int | None:
        return len(self.shape) if self.microbatches > 1 else None

    @property
    def axes(self) -> MeshShape:
        """What layouts are on while planning: one stage's ranks, and then the micro-batches."""
        return (*self.ranks, self.microbatches) if self.microbatches > 1 else self.ranks

    @property
    def mesh(self) -> MeshShape:
        """The shape with the stages folded into the axis that they were taken from."""
        return (self.shape[0] * self.shape[1], *self.shape[2:]) if self.is_staged else self.shape
