"""What passes between a call's graphs, and between them and the caller, and its keys in the call's state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from autopar.codegen.buckets import early_gathers
from autopar.codegen.code import CallCode
from autopar.codegen.lower import Target
from autopar.codegen.packed import narrowed_pieces
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.convert import cut_along
from autopar.ir.layout.sizes import divide, product
from autopar.ir.layout.spec import ShardingSpec
from autopar.ir.pipeline import Boundary, Carry, Gradient, Pipeline, Place
from autopar.ir.program import gradient_key, output_key, update_key
from autopar.space.chunks import Chunks
from autopar.space.loop import Share
from autopar.space.nodes import Read, Value
from autopar.space.space import Decisions, Space


def sent_key(value: Value) -> str:
    return f"#sent {value.node.name}"


def carried_key(value: Value) -> str:
    return f"#carried {value.node.name}"


def whole_key(value: Value) -> str:
    return value.node.name if value.op is None else f"#whole {value.node.name}"


def result_keys(space: Space) -> dict[Read, str]:
    """Of every result but the parameters' gradients."""
    nodes = space.nodes
    return {
        **{read: output_key(index) for index, read in enumerate(nodes.outputs)},
        **{read: update_key(value.node.name) for value, read in nodes.updates.items()},
        **{read: gradient_key(value.node.name) for value, read in nodes.gradients.items() if not value.is_parameter},
    }


def threaded_reads(space: Space) -> dict[Read, Value]:
    """The updates that one micro-batch hands to the next, and their buffers."""
    loop = space.loop
    return {r: value for value, r in space.nodes.updates.items() if value in loop.threaded and loop.is_inside(r.base)}


def delivered(space: Space) -> set[Value | Read]:
    """The ends of a call that chunks take and deliver themselves."""
    return {*space.direct, *threaded_reads(space)}


def carried_values(space: Space, decisions: Decisions) -> dict[Value, int]:
    """What the parts that run once take from the loop, and from which chunk."""
    own = delivered(space)
    return decisions.chunks.carried | {r.base: chunk for r, chunk in decisions.chunks.results.items() if r not in own}


def carried_spec(space: Space, decisions: Decisions, value: Value) -> ShardingSpec:
    """One micro-batch's layout. Summands stay partial on the ranks too, and are reduced once."""
    is_summand = space.loop.share(value) is Share.SUMMAND
    return decisions.spec(space.made(value) if is_summand else space.groups.leaving(value))


def place_of(space: Space, value: Value, piece: ShardingSpec) -> Place:
    """Where a layout that is split in time alone has its rows."""
    assert space.grid.time_axis is not None
    cut = cut_along(piece, space.grid.time_axis, value.meta.shape, space.mesh, None)
    assert cut is not None
    return cut.dim, cut.outer, divide(product((cut.size, cut.inner)), space.loop.rows)


def wire(target: Target, decisions: Decisions, code: CallCode, is_replayed: bool) -> Pipeline:
    space, chunks, loop = target.space, decisions.chunks, target.space.loop
    stages = chunks.staging.stages

    def sent(value: Value) -> TensorMeta:
        return _local(target, value, decisions.spec(space.held(value)))

    results, carries = tuple(_results(space, decisions, chunks)), tuple(_carries(target, decisions, chunks))
    leaving = [result.meta for result in results] + [carry.meta for carry in carries]
    return Pipeline(
        stages=stages,
        chunks=chunks.count,
        microbatches=space.grid.microbatches,
        schedule=chunks.staging.schedule,
        rows=space.signature.rows if loop.rows is None else loop.rows,
        runs_ahead=space.runs_ahead,
        underflows=any(value.backward and value.meta.dtype == torch.float16 for value in space.nodes.values.values()),
        inputs=tuple(_inputs(space, chunks)),
        results=results,
        slices=code.slices,
        messages={ends: {sent_key(v): sent(v) for v in values} for ends, values in sorted(chunks.crossings.items())},
        carries=carries,
        gradients={
            parameter.name: Gradient(
                parameter.node.name, tuple(sorted({chunk % stages for chunk in terms})), chunks.holders[parameter]
            )
            for parameter, terms in chunks.terms.items()
        },
        early={
            chunk: tuple(
                (i.transfer, tuple(str(r.key) for r in i.inputs)) for i in early_gathers(target, own.segments[0])
            )
            for chunk, own in code.chunks.items()
            if not is_replayed  # A recording has its own gathers, and serves one size.
        },
        narrowed={} if is_replayed else narrowed_pieces(space, code, leaving),
    )


def _local(target: Target, value: Value, spec: ShardingSpec) -> TensorMeta:
    return TensorMeta(target.register(value.meta, spec).shape, value.meta.dtype)


def _inputs(space: Space, chunks: Chunks) -> Iterator[Boundary]:
    for value, spec in space.signature.given.items():
        end = Boundary(value.node.name, value.backward, value.meta, spec)
        if value in space.direct:
            readers = tuple(sorted(chunks.readers.get(value, ())))
            yield end._replace(place=space.signature.places.get(value), chunks=readers)
        elif value.backward or not spec.is_replicated:
            yield end


def _results(space: Space, decisions: Decisions, chunks: Chunks) -> Iterator[Boundary]:
    specs = dict(space.signature.results)
    for value, read in space.nodes.updates.items():
        if value.is_parameter:
            storage = decisions.policies[value.name].storage
            specs[read] = storage.with_stages(chunks.holders[value]) if space.grid.is_staged else storage
    for read, key in result_keys(space).items():
        end = Boundary(key, read.backward, read.value.meta, specs[read])
        place = space.signature.places.get(read)
        yield end._replace(place=place, chunks=(chunks.home(read.base),)) if read in space.direct else end


def _carries(target: Target, decisions: Decisions, chunks: Chunks) -> Iterator[Carry]:
    space, loop = target.space, target.space.loop
    for value, chunk in carried_values(space, decisions).items():
        spec, share = carried_spec(space, decisions, value), loop.share(value)
        carry = Carry(carried_key(value), value.backward, chunk, value.meta, "last")
        if share is Share.ROWS:
            yield carry._replace(how="rows", place=place_of(space, value, spec))
        elif share is Share.ALL:
            yield carry
        else:
            how: Any = value.op.operator.rule.combine if value.op and share is Share.CANDIDATE else "sum"
            yield carry._replace(how=how, meta=_local(target, value, spec))
    keys = result_keys(space)
    for read, buffer in threaded_reads(space).items():
        yield Carry(keys[read], False, chunks.results[read], buffer.meta, "last", feeds=buffer.node.name)
