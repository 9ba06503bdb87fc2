"""One direction of one recurrent layer as a single operator, however long the sequence is.

The input is (time, batch, features). ``state`` is the hidden state, and for an LSTM the cell state, each (batch,
width). ``weights`` are in torch's order. What torch's kernels save differs by device, so backward runs the layer again.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.base.compat.operators import autograd_inside_kernel
from autopar.ops.kernels.library import define


def _layer(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], kind: str, train: bool) -> list[Tensor]:
    hidden = [part.unsqueeze(0).contiguous() for part in state]
    weights = [weight.contiguous() for weight in weights]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part|LSTM with projections")
        out, *final = getattr(torch, kind)(
            x, hidden if kind == "lstm" else hidden[0], weights, len(weights) >= 4, 1, 0.0, train, False, False
        )
    return [out, *(part.squeeze(0) for part in final)]


def _recurrent(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], kind: str) -> list[Tensor]:
    return [result.contiguous() for result in _layer(x, state, weights, kind, train=False)]


def _recurrent_backward(
    grads: Sequence[Tensor], x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], kind: str
) -> list[Tensor]:
    with autograd_inside_kernel(), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in (x, *state, *weights)]
        results = _layer(leaves[0], leaves[1 : 1 + len(state)], leaves[1 + len(state) :], kind, train=True)
        gradients = torch.autograd.grad(results, leaves, [grad.contiguous() for grad in grads])
    # Gradients may be views of one flat buffer, or the same tensor twice.
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


def _fake_recurrent(x: Tensor, state: Sequence[Tensor], *_: object) -> list[Tensor]:
    return [x.new_empty((x.shape[0], *state[0].shape)), *(x.new_empty(part.shape) for part in state)]


recurrent = define(
    "recurrent(Tensor x, Tensor[] state, Tensor[] weights, str kind) -> Tensor[]",
    _recurrent,
    _fake_recurrent,
    traceable=False,
)
"""The outputs and the final state. ``kind`` is ``lstm``, ``gru``, ``rnn_tanh`` or ``rnn_relu``."""

recurrent_backward = define(
    "recurrent_backward(Tensor[] grads, Tensor x, Tensor[] state, Tensor[] weights, str kind) -> Tensor[]",
    _recurrent_backward,
    lambda grads, x, state, weights, kind: [tensor.new_empty(tensor.shape) for tensor in (x, *state, *weights)],
    traceable=False,
)
