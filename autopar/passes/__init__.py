"""Passes that remove work from the joint graph.

Each replaces a value by an equal one, up to rounding, and leaves the old calls to whatever else reads them. So a model
that uses an intermediate result, or differs from a pattern in any way, stays right and is only fused less.
"""

from __future__ import annotations

from dataclasses import replace

from autopar.ir.cleanup import remove_dead, restore_contract
from autopar.ir.trace import Settings, Trace
from autopar.passes import (
    activations,
    adapters,
    attention,
    convolutions,
    float8,
    head,
    losses,
    norms,
    picks,
    rotary,
    simplify,
    written_attention,
)
from autopar.passes.editor import Editor

PASSES = (
    written_attention.fuse_written_attention,
    attention.pair_random_draws,
    simplify.drop_identities,
    simplify.join_parts_in_place,
    picks.pick_within_rows,
    attention.keep_mask_structure,
    attention.share_key_heads,
    norms.fuse_rms_norm,
    activations.fuse_tanh_gelu,
    activations.fuse_swiglu,
    simplify.concatenate_slice_gradients,
    rotary.fuse_rotations,
    losses.skip_copy_of_sliced_logits,
    losses.read_narrow_logits,
    head.fuse_heads,
    losses.add_embedding_rows,
    convolutions.pool_before_relu,
    convolutions.use_channels_last,
    simplify.drop_identities,
    attention.drop_gradient_copies,
    adapters.fuse_adapters,
    float8.use_float8,
)


def optimize(trace: Trace, settings: Settings) -> Trace:
    """The trace's graph is changed in place."""
    joint = trace.joint
    editor = Editor(joint, settings)
    for run in PASSES:
        run(editor)
        editor.sweep()
    editor.finish()
    remove_dead(joint)
    restore_contract(joint)
    return replace(trace, state={node: get for node, get in trace.state.items() if node in joint.sources})
