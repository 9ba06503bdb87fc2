"""Samples for the rules of autopar's own operators."""

import torch

from autopar.ops.kernels import activations, head, losses, norms, packing, recurrent, scores, tables
from autopar.ops.kernels.attention import attention, attention_backward
from tests.rules.quantized_samples import quantized_products
from tests.rules.samples import direct, ids, mask, t, unit


@torch.no_grad()
def _attention(heads, key_heads, given=None, causal=False, *more):
    query, key, value = t(7, heads, 3, 8), t(7, key_heads, 5, 8), t(7, key_heads, 5, 8)
    given = given if given is None else given.detach()
    settings = (given, 0.0, causal, 0.3, given is not None and given.is_floating_point(), *more)
    out, lse = attention(query, key, value, *settings)
    forward = direct(attention, query, key, value, *settings)
    return forward + direct(attention_backward, t(*out.shape), query, key, value, out, lse, *settings)


def fused_attention():
    yield _attention(3, 3, causal=True)
    yield _attention(4, 2, mask(7, 1, 3, 5))
    yield _attention(4, 2, t(1, 4, 3, 5))
    yield _attention(3, 1, t(7, 1, 1, 5))
    yield _attention(4, 2, None, True, -1, 2.0, -1, None, ids(2, 1, 3), ids(2, 7, 5))


def fused_cross_entropy():
    logits, target = t(7, 2, 5).detach(), ids(5, 7, 2)
    yield direct(losses.row_logsumexp, logits) + direct(losses.pick, logits, target, 5, 0)
    yield direct(losses.row_sum, logits, None) + direct(losses.row_sum, logits, t(5))
    for smoothing in ((None, None), (t(7, 2), t(5))):
        rows = logits.logsumexp(-1), target, t(7, 2), t(7, 2)
        yield direct(losses.cross_entropy_gradient, logits, *rows, *smoothing, 0)
    yield direct(tables.add_rows, t(5, 4), t(7, 2, 4), target, 3, 0)


def fused_head():
    given = t(7, 4), t(5, 4), t(5), ids(5, 7), mask(7)
    yield direct(head.head_loss, *given, None, None, None, None, 0.0, 1.0, [False] * 4)
    yield direct(head.head_loss, *given, t(5), t(7), t(7), t(7), 0.5, 2.0, [True] * 4)
    yield direct(scores.token_scores, *given, 0.5, 2.0, [True] * 5)
    yield direct(scores.entropy_gradients, *given[:3], t(7), given[4], 0.5, 2.0)
    yield direct(head.rescaled, t(7, 2), t(), torch.float64)


def fused_packing():
    """Each row is a group of its own, so that any split keeps them whole."""
    position = torch.tensor([2, 4, -1]).repeat(7, 1)
    slots = torch.zeros_like(position), position
    yield direct(packing.pack, t(7, 5, 4), *slots, None) + direct(packing.pack, t(1, 4), *slots, 3.0)
    yield direct(packing.unpack, t(7, 3, 4), *slots, 5, 0.0)


def fused_norms():
    for weight in (None, t(4)):
        yield direct(norms.rms_norm, t(7, 2, 4), weight, 0.1)
        yield direct(norms.rms_norm_backward, t(7, 2, 4), t(7, 2, 4), unit(7, 2, 1), weight, weight is not None)
    for shape in ((7, 3), (7, 3, 2)):
        yield direct(norms.channel_moments, t(*shape))
        yield direct(norms.batch_normalize, t(*shape), t(3), unit(3), None, t(3))
        yield direct(norms.batch_norm_sums, t(*shape), t(*shape), t(3), unit(3))
        yield direct(norms.batch_norm_gradient, t(*shape), t(*shape), t(3), unit(3), t(3), t(3), t(3))


def fused_activations():
    yield direct(activations.tanh_gelu, t(7, 2)) + direct(activations.tanh_gelu_backward, t(7, 2), t(7, 2))
    yield direct(activations.swiglu, t(7, 2), t(7, 2)) + direct(activations.swiglu_backward, t(7), t(7), t(7))
    for transposed in (False, True):
        yield direct(activations.rotate, t(7, 2, 3, 4), t(1, 1, 3, 4), t(3, 4), transposed)


def fused_recurrent():
    def plain(*shapes):
        return [t(*shape).detach() for shape in shapes]

    for kind, state, weights in (
        ("lstm", plain((7, 2), (7, 2)), plain((8, 4), (8, 2), (8,), (8,))),
        ("gru", plain((7, 2)), plain((6, 4), (6, 2))),
    ):
        grads = plain((3, 7, 2), *[(7, 2)] * len(state))
        yield direct(recurrent.recurrent, t(3, 7, 4), state, weights, kind)
        yield direct(recurrent.recurrent_backward, grads, t(3, 7, 4), state, weights, kind)


FAMILIES = [
    quantized_products,
    fused_attention,
    fused_cross_entropy,
    fused_head,
    fused_packing,
    fused_norms,
    fused_activations,
    fused_recurrent,
]
