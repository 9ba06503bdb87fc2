"""The recurrent layers of hybrid models: linear attention, and the short convolution before it.

Tensors are (batch, positions, ...). Each head of linear attention has a state ``S`` of (key width, value width)::

    S = exp(decay[t]) * S
    S = S + key[t].T @ value[t]                             # Mamba-2's scan
    S = S + key[t].T @ (value[t] - key[t] @ S) * beta[t]    # or, with beta, the gated delta rule
    out[t] = scale * query[t] @ S

A decay of minus infinity starts a new document. Queries and keys may have fewer heads than values.
With ``joins_rows`` the rows are packed: each goes on in the next, and there is no first or last state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autopar.ops.kernels.library import define, wide
from autopar.ops.kernels.scans import convolution, local
from autopar.ops.kernels.scans.chunked import Scan


def _like(*tensors: Tensor | None) -> Sequence[Tensor | None]:
    return tuple(x if x is None else x.new_empty(x.shape) for x in tensors)


def _fake_scan(*args: Any) -> tuple[Tensor, Tensor]:
    scan = Scan(*args)
    return scan.value.new_empty(scan.value.shape), scan.value.new_empty(scan.state_shape, dtype=wide(scan.value.dtype))


_SCAN = (
    "Tensor query, Tensor key, Tensor value, Tensor decay, Tensor? beta, Tensor? state, float scale, bool unit_keys,"
    " bool joins_rows=False"
)
_CONVOLUTION = "Tensor x, Tensor weight, Tensor? documents, int dilation, bool joins_rows=False"

linear_attention = define(f"linear_attention({_SCAN}) -> (Tensor, Tensor)", local.forward, _fake_scan, traceable=False)
"""The outputs and the last state."""

linear_attention_backward = define(
    f"linear_attention_backward(Tensor grad, Tensor? state_grad, {_SCAN})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    local.backward,
    lambda _grad, _state_grad, *args: _like(*Scan(*args).tensors),
    traceable=False,
)

causal_convolution = define(
    f"causal_convolution({_CONVOLUTION}) -> Tensor", convolution.forward, lambda x, *_: _like(x)[0], traceable=False
)
"""Each channel has its own taps, the last for the position itself. They skip positions of another document's number."""

causal_convolution_backward = define(
    f"causal_convolution_backward(Tensor grad, {_CONVOLUTION}) -> (Tensor, Tensor)",
    convolution.backward,
    lambda _grad, x, weight, *_: _like(x, weight),
    traceable=False,
)

SCANS = (linear_attention, linear_attention_backward, causal_convolution, causal_convolution_backward)
