"""Gates are recorded faithfully, and the fused kernels equal the plain ones."""
# ruff: noqa: B023

import math
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from autopar.ops.kernels.experts import float8, gates, permutations, swiglu
from autopar.ops.kernels.experts.swiglu import Swiglu, as_swiglu
from tests.experts import layers


def recorded(function, columns=2, width=6, dtype=torch.float32):
    return gates.GATES.get(gates.record(function, columns * width, width, dtype))


def _clamped_halves(hidden):
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate.clamp(max=2)) * up.clamp(min=-2, max=2)


def _widened(hidden):
    gate, up = hidden.chunk(2, -1)
    return (up.float() * F.silu(gate.float())).to(hidden.dtype)


def _clamped_late(hidden):
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate).clamp(max=2) * up.clamp(min=-2, max=2)


FORMS = [
    (layers.swiglu, "halves", Swiglu()),
    (_widened, "halves", Swiglu()),
    (_clamped_halves, "halves", Swiglu(2.0)),
    (layers.clamped_pairs, "pairs", Swiglu(1.0, 1.7, 1.0, True)),
    (_clamped_late, "halves", None),
    (lambda h: h[:, :6] * F.silu(h[:, 6:]), "halves", None),
    (lambda h: F.gelu(h[:, :6]) * h[:, 6:], "halves", None),
    (lambda h: F.silu(h[:, :6]) * h[:, 6:] * h[:, 6:], "halves", None),
    (lambda h: h[:, :6].clamp_(max=0.5) * h[:, 6:], "halves", None),
    (lambda h: h[:, :6] * h[:, 6:].flip(-1), "whole", None),
    (layers.normed, "whole", None),
    (lambda h: layers.swiglu(F.rms_norm(h, h.shape[1:])), "whole", None),
    (lambda h: h.view(h.shape[0], 2, -1).amax(1), "whole", None),
    (lambda h: F.silu(h.unflatten(1, (2, -1))[:, 0]) * h[:, h.shape[1] // 2 :], "halves", Swiglu()),
    (lambda h: F.glu(h), "whole", None),
]


@pytest.mark.parametrize(("function", "layout", "form"), FORMS)
def test_a_gate_is_recognised_and_replayed(function, layout, form):
    assert as_swiglu(recorded(function, dtype=torch.bfloat16)) == form
    gate, hidden = recorded(function), torch.randn(7, 12) * 2
    assert (gate.layout, as_swiglu(gate)) == (layout, form)
    before = hidden.clone()
    torch.testing.assert_close(swiglu.gated(gate, hidden), function(before.clone()))
    assert torch.equal(hidden, before)


class _Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize(
    "function",
    [
        *(torch.nn.PReLU(), F.dropout, _Straight.apply, lambda h: h / len(h), lambda h: h * h.max().item()),
        *(lambda h: h / h.shape[0], lambda h: h.tanh() if h.shape[0] > 100 else h, lambda h: h * h.tolist()[0][0]),
        *(lambda h: h * float(h.numpy().max()), lambda h: h.tanh() if h.requires_grad else h),
    ],
)
def test_what_a_record_would_misrepresent_is_not_recorded(function):
    assert recorded(function, columns=1) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h / h.abs().max(),
        lambda h: h.cumsum(0),
        lambda h: h.roll(1),
        lambda h: h.tril(),
        lambda h: h.as_strided(h.shape, (1, 1)),
    ],
)
def test_what_mixes_rows_is_not_recorded(function):
    assert recorded(function, columns=1) is None


def test_a_rounded_gate_is_not_swiglu():
    assert as_swiglu(recorded(lambda h: F.silu(h[:, :6]).half().float() * h[:, 6:])) is None


def check_fused_kernels(device, dtype):
    """Call it where ``fused_kernels`` has kernels."""
    torch.manual_seed(0)

    def compare(function, tolerance=0):
        fused = function()
        with (
            patch.object(permutations, "fused_kernels", _no_kernels),
            patch.object(swiglu, "fused_kernels", _no_kernels),
        ):
            plain = function()
        torch.testing.assert_close(fused, plain, rtol=tolerance, atol=tolerance)
        return plain

    tolerance = 1e-5 if dtype == torch.float32 else 4e-2
    for tokens, choices, length in ((1, 1, 3), (900, 3, 1100) if device != "cpu" else (900, 3, 5), (40, 8, 16)):
        indices = torch.randint(-2, 12, (tokens, choices), device=device)
        table = torch.tensor([3, 3, 0, 0, 1, 1, 1, 2, 3, 3, 3], device=device)
        sent = sum(int((permutations.look_up(table, indices) == rank).any(1).sum()) for rank in range(3))
        compare(lambda: permutations.by_destination(indices, table, 3, sent))
        for rows in (int(((indices >= 3) & (indices < 8)).sum()), indices.numel()):
            order = compare(lambda: permutations.by_expert(indices, 3, 5, rows))
        x = torch.randn(rows, length, device=device).to(dtype)
        for weights in (None, torch.rand(indices.shape, device=device)):
            compare(lambda: order.permutation.collect(x, weights), tolerance)
    for function, _, _ in FORMS[:4]:
        gate = recorded(function, width=1100, dtype=dtype)
        hidden, grad = (torch.randn(5, n, device=device).to(dtype) for n in (2200, 1100))
        scales = torch.rand(5, device=device).to(dtype)
        compare(lambda: swiglu.gated(gate, hidden), tolerance)
        compare(lambda: swiglu.gated_backward(gate, grad.clone(), hidden, scales)[::2], tolerance)
        compare(lambda: swiglu.gated_backward(gate, grad.clone(), hidden, scales)[1] / math.sqrt(1100), tolerance)


def check_float8_kernels(device):
    torch.manual_seed(0)
    for sizes, length, width in (([130, 0, 1, 128, 70], 136, 40), ([3], 4500, 7), ([0, 4400], 24, 300)):
        ends, count = torch.tensor(sizes, device=device).cumsum(0).int(), sum(sizes)
        x, grad, matrices, biases = (
            torch.randn(shape, device=device).bfloat16()
            for shape in ((50, length), (count + 3, width), (len(sizes), length, width), (len(sizes), width))
        )
        x *= torch.logspace(-3, 3, 50, device=device).bfloat16()[:, None]
        x[0], grad[count:], tokens, found = 0, torch.nan, torch.randint(50, (count + 3,), device=device), []
        for groups in (float8._FusedProducts(ends), float8._RoundedProducts(ends)):
            rows, grads = groups.operand(x, tokens), groups.operand(grad)
            total = groups.outer(rows, grads, None, torch.bfloat16)
            products = groups.multiply(rows, matrices, biases), groups.multiply(rows, matrices.mT.contiguous().mT)
            sums = groups.outer(rows, grads, None, torch.float32), groups.outer(rows, grads, total + 0, total.dtype)
            found.append([*(each[:count] for each in products), total, *sums])
        for fused, plain in zip(*found, strict=True):
            assert ((fused - plain).float().flatten(1).norm(dim=1) <= 0.01 * plain.float().flatten(1).norm(dim=1)).all()


def _no_kernels(_):
    return None
