"""What each axis of a grid may do with an operator, decided before its options are listed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

from autopar.ir.layout.convert import coarser
from autopar.ir.layout.spec import MeshShape, ShardingSpec
from autopar.ops.rules.options import Piece, Split, Use
from autopar.space.factors import DATA, Role
from autopar.space.grid import Grid
from autopar.space.loop import MicrobatchLoop
from autopar.space.nodes import Op

_ROLES = {
    "pp": set(),
    "dp": {*DATA},
    "cp": {Role.SEQUENCE},
    "tp": {Role.WEIGHT, Role.ACROSS, Role.STREAM, Role.SEQUENCE, Role.OTHER},
}


def allowed_uses(
    grid: Grid,
    loop: MicrobatchLoop,
    op: Op,
    roles: Mapping[Split, Role],
    is_folded: bool,
    axis: int,
    uses: Sequence[Use],
) -> Sequence[Use]:
    """What runs once is small, and runs whole. A folded view carries whatever its reader needs."""
    if op in loop.once:
        return [None]
    if axis == grid.time_axis:
        if not is_folded:
            return [loop.pieces.get(op)]
        rows = (use for use in uses if isinstance(use, Split) and roles.get(use) is Role.ROWS)
        return [None, *(Piece(*split) for split in rows if split.size == loop.rows)]
    uses = [use for use in uses if _suits(op, roles, use)]
    if not grid.parallelisms:
        return uses
    degree, has_experts = grid.parallelisms[axis]
    wanted = _ROLES[degree] | ({Role.EXPERTS} if has_experts else set())
    if degree == "cp" and (is_folded or "sequence" in op.operator.rule.meanings.values()):
        wanted = wanted | {Role.WEIGHT}  # Attention may trade the sequence for heads.

    def is_wanted(split: Split) -> bool:
        return roles[split._replace(partner=None)] in wanted and (not split.partner or is_wanted(split.partner))

    return [use for use in uses if not isinstance(use, Split) or is_wanted(use)]


def _suits(op: Op, roles: Mapping[Split, Role], use: Use) -> bool:
    if not isinstance(use, Split) or use.partner is None:
        return True
    found = {use.letter: roles[use._replace(partner=None)], use.partner.letter: roles[use.partner]}
    letter = next((each.weight_letter for each in op.operator.algorithms if each.pair == tuple(found)), None)
    others = {Role.ROWS, Role.SEQUENCE, Role.OTHER}
    return letter is None or (found.pop(letter) is Role.WEIGHT and set(found.values()) <= others)


@lru_cache(maxsize=65536)
def only_in_time(spec: ShardingSpec, mesh: MeshShape, time_axis: int | None) -> ShardingSpec:
    """The layout of the same micro-batch, whole on every rank."""
    for axis, _, parent in coarser(spec, mesh):
        if axis != time_axis:
            return only_in_time(parent, mesh, time_axis)
    return spec.with_partial(())
