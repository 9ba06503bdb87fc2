"""Routed experts round to float8 under both recipes, alike in every plan, and are priced so."""

from unittest import mock

import pytest
import torch

import autopar
from autopar.codegen import widen
from autopar.ops.kernels.experts.operators import experts_backward
from autopar.ops.kernels.experts.stack import Stack
from autopar.strategies import manual
from tests.experts.layers import Mixture
from tests.runtime.tools import compiled, ranks, warnings, whole


def _gradients(precision, strategy, **options):
    torch.manual_seed(0)
    model = compiled(Mixture(biases=True), precision=precision, strategy=strategy, **options)
    model(torch.randn(64, 16)).float().square().mean().backward()
    return torch.cat([whole(p.grad).flatten() for p in (model.up, model.down, model.up_bias, model.down_bias)])


@ranks(2)
def test_every_plan_rounds_alike():
    with warnings() as messages:
        exact, rounded = (_gradients(precision, "ddp") for precision in ("bf16", "fp8"))
    assert not messages and 0.02 < (rounded - exact).norm() / exact.norm() < 0.1
    assert (_gradients("fp8-rowwise", manual(dp=2, ep=2)) - rounded).norm() < 0.005 * rounded.norm()
    as_on_a_gpu = mock.patch.object(widen, "_has_float8_experts", lambda op, _: op.node.target is experts_backward)
    with as_on_a_gpu, mock.patch.object(Stack, "backward", autospec=True, side_effect=Stack.backward) as backward:
        wide = _gradients("fp8", manual(dp=2, ep=2), cluster="h100:2")
    assert (wide - rounded).norm() < 0.005 * rounded.norm()
    assert backward.call_args.args[-1] == torch.float32


@pytest.mark.parametrize(("tokens", "is_faster"), [(32768, True), (256, False)])
def test_it_pays_where_each_expert_has_many_rows(tokens, is_faster):
    with torch.device("meta"):
        model, x = Mixture(64, 2048, 2048, 8), torch.empty(tokens, 2048)
    model.shared = torch.nn.Identity()
    narrow, wide = (autopar.solve(model, "h100:1", (x,), precision=name).step_time for name in ("fp8", "bf16"))
    assert 1.1 < wide / narrow < 1.9 if is_faster else wide < narrow
