"""``ManualStrategy``: what an expert asks of each axis, in terms of rows, weights, positions and experts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autopar.ir.strategies import Degrees
from autopar.ops.rules.options import Split, Use
from autopar.space.factors import DATA, Role
from autopar.space.grid import Grid, Parallelism
from autopar.space.groups import Member

ZERO = {"ddp": 0, "tp": 0, "zero1": 1, "zero2": 2, "zero3": 3, "hsdp": 3, "tp+zero3": 3}
"""The ZeRO stage of each named strategy."""


@dataclass(frozen=True)
class ManualStrategy:
    parallelisms: tuple[Parallelism, ...]
    zero: int
    zero_axes: frozenset[int]
    sequence_parallel: bool | None
    """``None`` leaves it to the solver."""

    def on(self, grid: Grid, repeats: int) -> object:
        """Equal for strategies that ask the same of this grid. For one backward a step, ZeRO-1 is a larger ZeRO-2."""
        zero = 2 if self.zero == 1 and repeats == 1 else self.zero
        axes = (axis for axis, ranks in enumerate(grid.ranks) if ranks > 1)
        asked = tuple((self.parallelisms[axis], zero * (axis in self.zero_axes)) for axis in axes)
        return zero == 3, asked, any(parallelism.degree == "tp" for parallelism, _ in asked) and self.sequence_parallel

    def preferences(self, leader: Member, axes: Sequence[int]) -> Iterator[list[bool]]:
        """Sets of an operator's options, the most important first. One that cannot be met is passed over."""

        def partner(use: Use) -> Role | None:
            return leader.option_set.role(use.partner) if isinstance(use, Split) else None

        # Algorithms that pair two letters are for the axes of experts and of positions.
        plain = [axis for axis, each in enumerate(self.parallelisms) if not each.has_experts and each.degree != "cp"]
        yield [all(partner(option.uses[axis]) in (None, *DATA) for axis in plain) for option in leader.options]
        for axis in axes:
            uses = [option.uses[axis] for option in leader.options]
            roles = [leader.option_set.role(use) for use in uses]
            if self.parallelisms[axis].has_experts:
                yield [partner(use) is Role.EXPERTS for use in uses]
                yield [role is Role.EXPERTS for role in roles]
            for wanted, is_wanted in self._roles(leader, self.parallelisms[axis]):
                yield [(role in wanted) == is_wanted for role in roles]

    def _roles(self, leader: Member, parallelism: Parallelism) -> Iterator[tuple[tuple[Role | None, ...], bool]]:
        if parallelism.degree == "dp":
            yield from ((DATA, True), ((None,), True))
        elif parallelism.degree == "cp":
            yield (Role.SEQUENCE, Role.WEIGHT), True
        else:
            yield DATA, False
            if leader.op.is_heavy:
                yield from (((role,), True) for role in (Role.WEIGHT, Role.ACROSS, Role.STREAM))
            yield (Role.STREAM,), False
            if self.sequence_parallel is False:
                yield (Role.SEQUENCE, Role.OTHER), False
            elif self.sequence_parallel and Role.STREAM in leader.option_set.roles.values():
                yield (Role.SEQUENCE,), True


def manual_strategy(strategy: object, grid: Grid) -> ManualStrategy | None:
    axes, last = range(len(grid.shape)), len(grid.shape) - 1
    if isinstance(strategy, Degrees) and grid.parallelisms:
        zero_axes = frozenset(axis for axis in axes if grid.parallelisms[axis].degree != "tp")
        return ManualStrategy(grid.parallelisms, strategy.zero, zero_axes, strategy.sequence_parallel)
    if not isinstance(strategy, str) or strategy not in ZERO:
        return None
    parallelisms = tuple(Parallelism("tp" if axis == last and strategy.startswith("tp") else "dp") for axis in axes)
    data_axes = frozenset(axis for axis in axes if parallelisms[axis].degree == "dp")
    return ManualStrategy(parallelisms, ZERO[strategy], frozenset([last]) if strategy == "hsdp" else data_axes, None)
