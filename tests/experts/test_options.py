"""Every option of the experts' rule gives the dense formula's results on real ranks, however tokens are routed."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch

import autopar
from autopar.ir.graph import TensorMeta
from autopar.ir.interpret import map_instances
from autopar.ir.layout.spec import pieces
from autopar.job.comm.communicator import Comm
from autopar.ops.kernels.experts import gates, rounds
from autopar.ops.kernels.experts.operators import experts, experts_backward
from autopar.ops.rules import find_rule
from autopar.ops.rules.algorithm import PartResult, RuntimeArg
from autopar.ops.rules.options import Operator
from autopar.ops.rules.rank import expand
from autopar.ops.rules.rule import Call
from autopar.space.nodes import Slot
from tests.experts import layers
from tests.ranks import on_ranks

# Tokens, experts, width, gate, transposed, biases.
CASES = [
    (61, 8, 6, layers.swiglu, False, False),
    (50, 5, 3, layers.clamped_pairs, True, True),
    (3, 4, 4, layers.squared_relu, False, True),
    (40, 7, 4, layers.normed, True, False),
]


def _operator(target, args, results):
    metas = map_instances([*args], torch.Tensor, lambda x: TensorMeta(tuple(x.shape), x.dtype))
    operands = tuple(meta for meta in metas if isinstance(meta, TensorMeta))
    call = Call(
        target,
        tuple(metas),
        {},
        operands,
        tuple(x if x is None else TensorMeta(tuple(x.shape), x.dtype) for x in results),
    )
    return Operator(call, find_rule(call))


def _piece(x, spec, comm):
    for dim, factors in enumerate(spec.dims):
        cut = pieces(factors, x.shape[dim], comm.shape, comm.coordinate)
        x = x.unflatten(dim, [full for full, _, _ in cut])
        for offset, (_, start, length) in enumerate(cut):
            x = x.narrow(dim + offset, start, length)
        x = x.flatten(dim, dim + len(cut) - 1)
    return x.contiguous()


def _run(operator, option, comm, args, memo=None):
    tensors = [arg for arg in args if torch.is_tensor(arg)]
    inputs = [_piece(x, spec, comm) for x, spec in zip(tensors, option.inputs, strict=True)]
    if memo:
        inputs[1] = memo
    numbers = iter(range(len(inputs)))
    template = map_instances(tuple(args), torch.Tensor, lambda _: Slot(next(numbers)))
    expansion, made = expand(operator.view(option, comm.shape, comm.coordinate, template), comm.device), []

    def fetch(item):
        return comm if item is RuntimeArg.COMM else inputs[item.index] if isinstance(item, Slot) else made[item.number]

    for part in expansion.parts:
        result = part.function(*map_instances(part.args, (Slot, PartResult, RuntimeArg), fetch))
        made += result if part.returns_sequence else [result]
    return [result and made[result.number] for result in expansion.results]


def _compare(results, expected, specs, comm, note, tolerance):
    for ours, whole, spec in zip(results, expected, specs, strict=False):
        assert (ours is None) == (whole is None), note
        if whole is not None:
            ours = ours.float()
            for axis in spec.partial:
                ours = comm.move(ours, "all_reduce", axis, None, None)
            scale = tolerance * float(whole.abs().max())
            torch.testing.assert_close(
                ours, _piece(whole, spec, comm), rtol=0, atol=scale, msg=lambda m: f"{note}: {m}"
            )


def check_options(shape, cases, dtype=torch.float32, length=8, tolerance=1e-5, in_float8=False):
    """How often each algorithm ran, and took further rounds."""
    comm, seen = Comm.of(autopar.init_mesh(shape)), Counter()
    for tokens, count, width, gate, transposed, biases in cases:
        torch.manual_seed(0)
        name = gates.record(gate, layers.GATES[gate] * width, width, dtype)
        floats = [torch.randn(tokens, length), torch.rand(tokens, 2), torch.randn(tokens, length)]
        floats += layers.parameters(count, length, width, gate, transposed, biases)
        x, weights, grad, *parameters = (t if t is None else t.to(comm.device, dtype) for t in floats)
        for routing, indices in layers.routings(tokens, 2, count).items():
            indices = indices.to(comm.device)
            leaves = [t if t is None else t.float().clone().requires_grad_() for t in (x, weights, *parameters)]
            out = layers.dense(leaves[0], indices, *leaves[1:], gate, transposed)
            out.backward(grad.float())
            expected = [leaf if leaf is None else leaf.grad for leaf in leaves]
            args = (x, indices, weights, *parameters, name, transposed)
            results = experts(*args, in_float8)
            back_args = (grad, results[1], *args, [p is not None for p in parameters], in_float8)
            args, gradients = (*args, in_float8), experts_backward(*back_args)
            forward, backward = _operator(experts, args, results), _operator(experts_backward, back_args, gradients)
            if in_float8:  # Near the formula, and then every option rounds as one process does.
                errors = [(x - y).norm() / y.norm() for x, y in zip(gradients, expected, strict=True) if y is not None]
                assert 0.02 < (results[0] - out).norm() / out.norm() < 0.1 and max(errors) < 0.12, (routing, errors)
                out, expected = results[0].float(), [x if x is None else x.float() for x in gradients]
            for option in forward.options(shape):
                note = f"{gate.__name__}, {routing}, {option}"
                twin = backward.option(option.uses, shape, option.order, option.algorithm and backward.algorithms[0])
                with patch.object(rounds, "plan_dispatch", wraps=rounds.plan_dispatch) as planned:
                    result, memo = _run(forward, option, comm, args)
                _compare([result], [out.detach()], option.outputs, comm, note, tolerance)
                _compare(_run(backward, twin, comm, back_args, memo), expected, twin.outputs, comm, note, tolerance)
                seen[len(option.reconciled), planned.call_count > 1] += 1
    return seen


def _check(shapes):
    return sum((check_options(shape, CASES) for shape in shapes), Counter())


def check_float8(shape):
    cases = [(203, 8, 32, layers.swiglu, False, False), (90, 5, 20, layers.swiglu, True, True)]
    return check_options(shape, cases, torch.bfloat16, length=32, tolerance=2e-2, in_float8=True)


def test_every_option_rounds_to_float8_alike():
    assert len(on_ranks(check_float8, 2, (2,))[0]) == 4


@pytest.mark.parametrize("shapes", [[(4,), (2, 2)], pytest.param([(3,)], marks=pytest.mark.slow)], ids=str)
def test_every_option_matches_the_dense_formula(shapes):
    seen = on_ranks(_check, torch.Size(shapes[0]).numel(), shapes)[0]
    hops = range(max(map(len, shapes)) + 1)
    assert set(seen) == {(count, overflowed) for count in hops for overflowed in (False, True)}
