"""What generated code needs to know of packed tokens."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import sympy

from autopar.codegen.code import CallCode
from autopar.ir.graph import Joint, TensorMeta
from autopar.ir.layout.sizes import product
from autopar.ir.packing import RowCut
from autopar.ops.kernels.attention import TENSORS
from autopar.ops.kernels.packing import pack, unpack
from autopar.space.space import Decisions, Space

_MOST_PADDED_SHARE = 0.1


def row_cuts(space: Space, decisions: Decisions) -> frozenset[RowCut]:
    """How the calls that need whole groups split the rows. One that also splits positions takes each row alone."""
    cuts = set()
    for member in space.groups.members:
        operator, option = member.op.operator, member.options[decisions.picks[member.group]]
        if (letter := operator.rule.grouped_rows) is None:
            continue
        if option.algorithm:
            cuts.add(RowCut(1, (operator.equation.sizes[letter],)))
        elif factors := (operator.factors(option.uses, option.order) or {}).get(letter):
            unit = product(factor.size for factor in factors[1:])
            cuts.add(RowCut(unit, tuple(space.grid.axes[axis] for axis in factors[0].axes)))
    return frozenset(cuts)


def narrowed_pieces(space: Space, code: CallCode, joined: Iterable[Any]) -> dict[str, tuple[int, sympy.Symbol]]:
    """As ``Pipeline.narrowed``. ``joined`` has the shapes of all that is put together from the micro-batches."""
    joint, loop = space.nodes.joint, space.loop
    widths = frozenset(packing.width for packing in joint.packings)
    is_whole = not widths or loop.rows != space.signature.rows or any(depends(meta, widths) for meta in joined)
    if is_whole or any(op.operator.rule.grouped_rows and op.node.target not in (pack, unpack) for op in loop.once):
        return {}
    found = {name: (1, packing.width) for packing in joint.packings for name in packing.inputs}
    shapes = {value.node.name: value.meta.shape for value in space.nodes.values.values()}
    for key, source, (dim, _, inner) in (each for slices in code.slices.values() for each in slices):
        if own := symbols_in(shape := shapes[source.rpartition(" ")[2]]) & widths:
            places = [(dim, inner)] * (inner in own) + [(at, size) for at, size in enumerate(shape) if size in own]
            if len(places) != 1 or sum(depends(size, widths) for size in shape) != 1:
                return {}
            found[key] = places[0]
    return found


def padded_sizes(joint: Joint) -> frozenset[sympy.Symbol] | None:
    """The lengths that only the few calls around the packed ones depend on. ``None`` if more calls do.

    Those stay out of CUDA graphs and Inductor's regions, which then serve all lengths.
    """
    lengths = symbols_in(packing.length for packing in joint.packings)
    lengths -= symbols_in(node.meta["value"].shape[dim] for node, dim in joint.rows.items())
    calls = [node for node in joint.graph.nodes if isinstance(node.meta["value"], TensorMeta)] if lengths else []
    padded = [
        node for node in calls if node.meta["value"].dtype.is_floating_point and depends(node.meta["value"], lengths)
    ]
    is_attended = any(user.target in TENSORS for node in padded for user in node.users)
    return None if is_attended or len(padded) > max(32, math.ceil(_MOST_PADDED_SHARE * len(calls))) else lengths


def symbols_in(sizes: Iterable[Any]) -> frozenset[sympy.Symbol]:
    return frozenset(symbol for size in sizes if isinstance(size, sympy.Basic) for symbol in size.free_symbols)


def depends(item: Any, symbols: frozenset[sympy.Symbol]) -> bool:
    """For a size, or anything with a shape."""
    return bool(symbols) and not symbols.isdisjoint(symbols_in(getattr(item, "shape", [item])))
