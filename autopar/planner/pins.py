"""Pins: the layouts that the user asks for, by patterns of parameters' names."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase

from autopar.base.errors import OptionError, PlanError, did_you_mean
from autopar.ir.graph import Joint
from autopar.ir.layout.spec import Factor, ShardingSpec
from autopar.space.grid import Grid


class PinError(OptionError, PlanError):
    """A pin matches nothing, or no plan can honour it."""


def match_pins(joint: Joint, pins: Mapping[str, ShardingSpec], grid: Grid, strict: bool) -> dict[str, ShardingSpec]:
    """The pinned layout of each parameter. Where several patterns match, the last wins."""
    parameters = {node: source for node, source in joint.sources.items() if source.kind == "parameter"}
    mesh, pinned = grid.ranks[grid.is_staged :], {}
    for pattern, spec in pins.items():
        matches = {
            source.name: node.meta["value"].shape
            for node, source in parameters.items()
            if any(name == pattern or fnmatchcase(name, pattern) for name in (source.name, *source.aliases))
        }
        if not matches and strict:
            hint = did_you_mean(pattern, (source.name for source in parameters.values()))
            raise PinError(
                f"The pin {pattern!r} matches no parameter.{hint} Patterns match whole names of "
                "named_parameters(); '*' stands for any text."
            )
        for name, shape in matches.items():
            try:
                spec.check(shape, mesh)
            except OptionError as error:
                raise PinError(f"The pin {pattern!r} cannot hold for {name}. {error}") from None
            pinned[name] = _after_stages(spec.normalized(mesh)) if grid.is_staged else spec.normalized(mesh)
    return pinned


def _after_stages(spec: ShardingSpec) -> ShardingSpec:
    """Pins name the mesh's axes, which come after the stages'."""
    return ShardingSpec(tuple(tuple(Factor(n, tuple(a + 1 for a in axes)) for n, axes in dim) for dim in spec.dims))
