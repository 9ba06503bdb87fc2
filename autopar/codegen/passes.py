"""The passes of codegen, in order."""

from __future__ import annotations

import sympy
import torch
from torch import fx

from autopar.base.errors import OptionError
from autopar.codegen.accumulate import accumulate_in_products, products_add
from autopar.codegen.buckets import place_transfers
from autopar.codegen.chunks import ChunkLowering, OnceLowering, split_weight_gradients
from autopar.codegen.code import CallCode, Code
from autopar.codegen.emit import Emitter
from autopar.codegen.lower import Target
from autopar.codegen.narrow import narrow_gathers
from autopar.codegen.offload import offload_activations
from autopar.codegen.outline import outline
from autopar.codegen.overlap import overlap_dispatch
from autopar.codegen.packed import depends, padded_sizes, row_cuts
from autopar.codegen.replay import replay_when_repeated
from autopar.codegen.reuse import reuse_memory
from autopar.codegen.tiles import run_in_tiles
from autopar.codegen.verify import traffic_digest, verify
from autopar.codegen.widen import widen_gradients
from autopar.codegen.wiring import wire
from autopar.ir.program import Program
from autopar.ops.kernels.float8 import has_float8
from autopar.plan.options import Options
from autopar.space.space import Decisions


def make_code(target: Target, decisions: Decisions, backend: str, stage: int | None = None) -> CallCode:
    """The instructions of one stage, or of all. The planner simulates the same ones that a rank runs."""
    space, staging = target.space, decisions.chunks.staging
    code = CallCode(staging, Code(list(OnceLowering(target, decisions).segments())))
    for chunk in (chunk for chunk in range(decisions.chunks.count) if stage in (None, chunk % staging.stages)):
        lowering = ChunkLowering(target, decisions, chunk)
        forward, backward = lowering.forward(), lowering.backward()
        if lowering.loaded:
            offload_activations(target, forward, backward, lowering.loaded, decisions.bucketing.prefetch)
        if decisions.tiled:
            run_in_tiles(target, decisions.tiled, (forward, backward))
        for segment in (forward, backward):
            overlap_dispatch(segment.instructions, target.device)
        narrow_gathers(target, forward, backward)
        if decisions.bucketing.prefetch:  # Without it, memory is short, and the wider gradient would cost some.
            widen_gradients(backward, target.device)
        later = split_weight_gradients(backward) if staging.schedule == "zero-bubble" else (backward,)
        segments = (forward, *later) if space.nodes.gradients else (forward,)
        code.chunks[chunk] = place_transfers(target, segments, decisions.bucketing)
        reuse_memory(code.chunks[chunk], target.hints, is_fused=backend == "inductor")
        code.slices.update({(chunk, key): tuple(found.values()) for key, found in lowering.slices.items()})
    return code


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def generate(target: Target, decisions: Decisions, options: Options, stage: int) -> Program:
    """One rank's graphs. The planner does not see the passes here."""
    device = target.device
    if options.float8 and not has_float8(device):
        raise OptionError(
            f"Float8 needs an NVIDIA GPU of compute capability 8.9 or later, such as an L4 or H100, and the "
            f'{torch.cuda.get_device_name(device)} is none. Use precision="bf16".'
        )
    space, code = target.space, make_code(target, decisions, options.backend, stage)
    for each in code.codes:
        verify(each)
    traffic = traffic_digest(code.codes)
    pipeline = wire(target, decisions, code, is_replayed=bool(options.cuda_graphs))
    joint = space.joint
    lengths, widths = padded_sizes(joint), frozenset(packing.width for packing in joint.packings)
    padded, is_packed = lengths or frozenset(), bool(widths) and lengths is not None
    for each in code.chunks.values():
        if options.backend == "inductor":
            outline(each, space.mesh, padded, widths)
        if products_add(options, pipeline.microbatches):
            accumulate_in_products(each, pipeline.microbatches > 1)
    segments: dict[tuple[str, int], list[fx.GraphModule]] = {}
    sizes: dict[sympy.Basic, str] = {}
    for chunk, each in ((0, code.once), *code.chunks.items()):
        emitter = Emitter(each, sizes, padded)
        for segment in each.segments:
            segments.setdefault((segment.kind, chunk), []).append(emitter.emit(segment))
    if options.cuda_graphs and has_graphs(device) and not decisions.offloaded:
        keys = {node.name for node in joint.sources if depends(node.meta["value"], padded)}
        keys.update(key for size, key in sizes.items() if depends(size, padded))
        for chunk, each in code.chunks.items():
            parameters = frozenset(s.parameter.node.name for i in each.instructions() for s in i.reshardings)
            for graph in (graph for kind in {s.kind for s in each.segments} for graph in segments[kind, chunk]):
                replay_when_repeated(graph, device, parameters, keys if is_packed else None)
    # A call that sums its gradients itself hands all over at once.
    groups = [tuple(segment.gradients) for each in code.codes for segment in each.segments if segment.gradients]
    groups = groups or [tuple(value.node.name for value in space.nodes.gradients)]
    return Program(
        mesh=space.grid.shape,
        stage=stage,
        pipeline=pipeline,
        segments=segments,
        gradients=tuple(filter(None, groups)),
        output_rows=tuple(space.signature.output_rows),
        is_random=any(op.is_random for op in space.nodes.ops),
        expressions={key: expression for expression, key in sizes.items()},
        traffic=(stage, traffic),
        row_cuts=row_cuts(space, decisions),
        is_replayed=bool(options.cuda_graphs) and lengths is not None,
    )
