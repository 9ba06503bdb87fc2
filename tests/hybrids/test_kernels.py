"""Linear attention and its convolution against their definitions, on one rank and with their positions split."""

import itertools
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import autopar
from autopar.capture.substitutes.scans import CausalConvolution, LinearAttention
from autopar.job.comm.communicator import Comm
from autopar.ops.kernels.scans import chunked, local
from tests.ranks import on_ranks
from tests.rules.scan_samples import convolution_calls, scan_arguments, scan_calls
from tests.runtime.tools import warnings
from tests.sequences.test_context import check_algorithms


def step_by_step(query, key, value, decay, beta, state, scale, unit_keys):
    if unit_keys:
        query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2)[..., None, :] for x in (query, key))
    state = value.new_zeros(len(value), value.shape[2], key.shape[-1], value.shape[3]) if state is None else state
    outputs = []
    for t in range(value.shape[1]):
        state, new = state * decay[:, t, :, None, None].exp(), value[:, t, :, None]
        state = state + key[:, t].mT @ (new if beta is None else (new - key[:, t] @ state) * beta[:, t, :, None, None])
        outputs.append((scale * query[:, t] @ state).squeeze(2))
    return torch.stack(outputs, 1), state


def _with_gradients(function, args, order=1):
    args = [x.clone().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    leaves, found = [x for x in args if getattr(x, "requires_grad", False)], [function(*args)]
    for left in reversed(range(order)):
        found.append(torch.autograd.grad(sum(x.sin().sum() for x in found[-1]), leaves, create_graph=left > 0))
    return found


@pytest.mark.parametrize(("has_beta", "has_state"), list(itertools.product([False, True], repeat=2)))
def test_chunks_and_spans_equal_the_recurrence(has_beta, has_state, monkeypatch):
    monkeypatch.setattr(chunked, "SPAN", 2 * 4 * 128)
    for length, order in ((1, 1), (9, 2), (64, 1), (150, 1)):
        args = scan_arguments(2, length, 2, 4, has_beta, has_state)
        assert_close(_with_gradients(LinearAttention.apply, args, order), _with_gradients(step_by_step, args, order))


@pytest.mark.parametrize(("length", "dilation"), [(2, 1), (11, 1), (11, 2)])
def test_the_convolution_equals_torchs_on_each_document(length, dilation):
    def plain(x, weight, documents, dilation):
        parts = x[0].T.split([length] if documents is None else documents.unique(return_counts=True)[1].tolist(), 1)
        padded = (F.pad(part, (3 * dilation, 0)) for part in parts)
        return [torch.cat([F.conv1d(x, weight[:, None], dilation=dilation, groups=5) for x in padded], 1).T[None]]

    for is_packed, order in ((False, 1), (True, 1), (True, 2)):
        _, *args = next(convolution_calls(1, length, is_packed, dilation))
        ours = _with_gradients(lambda *args: [CausalConvolution.apply(*args)], args, order)
        assert_close(ours, _with_gradients(plain, args, order))


def _split_positions(shape):
    comm, names = Comm.of(autopar.init_mesh(shape)), set()
    calls = [*scan_calls(2, 7, 2, 4, True, True), *scan_calls(1, 2, 1, 2, True, False)]
    calls += [*scan_calls(2, 7, 1, 2, False, True), *scan_calls(1, 2, 2, 2, False, False)]
    for call in (*calls, *convolution_calls(2, 13, True, 2), *convolution_calls(1, 2, False, 1)):
        names |= check_algorithms(comm, *call, tolerance=1e-9)
    assert names == {"passed states", "passed ends"}


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
def test_ranks_that_split_the_positions_match_one_process(shape):
    on_ranks(_split_positions, 4, shape)


@pytest.mark.parametrize("has_beta", [False, True])
@pytest.mark.parametrize("fault", [None, "forward", "backward", "missing", "refusal"])
def test_the_library_is_used_only_if_it_agrees(fault, has_beta, monkeypatch):
    def kernel(q, k, v, g, scale, initial_state, output_final_state, beta=None, use_qk_l2norm_in_kernel=False, **_):
        assert g.isfinite().all() and q.dtype == k.dtype == v.dtype and output_final_state
        assert beta is not None or fault != "refusal"
        g = g.detach() if fault == "backward" else g
        scan = chunked.Scan(
            q, k, v, g, beta, initial_state, scale * (1 + (fault == "forward")), use_qk_l2norm_in_kernel
        )
        return chunked.in_chunks(scan)

    module = types.SimpleNamespace(chunk_gated_delta_rule=kernel, chunk_simple_gla=kernel)
    for name in ("fla.ops.gated_delta_rule", "fla.ops.simple_gla"):
        monkeypatch.setitem(sys.modules, name, None if fault == "missing" else module)
    args = scan_arguments(2, 9, 1, 2, has_beta, True)
    with warnings() as messages:
        chosen = local.checked_kernel(chunked.Scan(*(x.bfloat16() if torch.is_tensor(x) else x for x in args)))
    assert (chosen is chunked.in_chunks) == (fault not in (None, "refusal")) == bool(messages)
