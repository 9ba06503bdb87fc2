"""Single operators, traced with their backward."""

import warnings

import pytest
import torch
from torch import nn

from autopar import TraceError
from autopar.ir import tree
from autopar.ops.rules import has_rule
from tests.capture.replay import assert_matches, trace_of
from tests.capture.small import Small, rows
from tests.operator_samples import samples_of

_UNCOMPARABLE = (
    *("empty", "rand", "dropout", "normal", "bernoulli", "multinomial", "uniform", "exponential", "geometric"),
    *("cauchy", "rrelu", "fractional", "lowrank", "jiterator", "sparse", "special.", "linalg.eig"),
)


def test_determinants_do_not_depend_on_strides():
    def forward(self, x):
        matrix = self.linear.weight.mT
        return torch.slogdet(matrix)[1] + matrix.det() + torch.linalg.solve(matrix, x.T).sum()

    trace = assert_matches(Small(forward), rows(), tolerance=1e-3)
    for node in trace.joint.graph.nodes:
        if str(node.target).startswith(("aten._linalg_det", "aten._linalg_slogdet")):
            assert node.args[0].target is not torch.ops.aten.transpose.int


def test_a_model_that_computes_nothing():
    assert_matches(Small(lambda self, x: self.linear.bias.expand(6).clone()), rows())
    assert_matches(Small(lambda self, x: x.expand(4, 6)), rows().requires_grad_())
    assert trace_of(nn.Identity(), rows()).joint.outputs == []


class _Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, args, kwargs):
        return self.function(*args, **kwargs)


@pytest.mark.slow
def test_torchs_own_samples_match_or_are_refused():
    from torch.testing._internal.common_methods_invocations import op_db

    matched, refused = [], []
    for op in op_db:
        if any(word in op.name for word in _UNCOMPARABLE) or torch.float32 not in op.supported_dtypes("cpu"):
            continue
        has_grad = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        samples = [((s.input, *s.args), s.kwargs) for s in samples_of(op, torch.float32, has_grad)]
        samples = [sample for sample in samples if all(leaf.numel() for leaf in tree.flatten(sample)[0])]
        if not samples:
            continue
        leaves, structure = tree.flatten(samples[len(samples) // 2])
        fresh = [leaf.detach().contiguous().clone().requires_grad_(leaf.requires_grad) for leaf in leaves]
        try:
            with warnings.catch_warnings(action="ignore"):
                assert_matches(_Call(op.op), *tree.unflatten(structure, fresh), tolerance=2e-3)
            matched.append(op.name)
        except TraceError:
            refused.append(op.name)
    assert len(matched) > 500 and len(refused) < 25, refused


def test_operators_that_are_recorded_as_others_need_no_rule():
    def forward(self, x):
        ids, p = torch.tensor([1, 0]), x.sigmoid().detach()
        made = [
            torch.zeros_like(x),
            torch.ones(6),
            torch.empty(6).zero_(),
            torch.scalar_tensor(2.0),
            p.clone().fill_(2),
        ]
        made += [torch.rand(6, generator=None), torch.randint(3, (6,), generator=None), p.clone().fill_(p[0, 0])]
        made += [p.bernoulli(), p.clone().bernoulli_(0.5), torch.normal(p, p), torch.normal(p, 1.0)]
        made += [p.clone().normal_(), p.clone().uniform_(), p.clone().exponential_()]
        x = torch.ops.aten._unsafe_view(self.linear(x), (-1, 1, 6)).squeeze(1)[None].squeeze().reshape(x.shape)
        x = torch.ops.aten._unsafe_index_put(x, [ids], torch.ops.aten._unsafe_index(x, [ids]))
        return torch.ops.aten.alias(x) * sum(made)

    calls = (node for node in trace_of(Small(forward), rows()).joint.graph.nodes if node.op == "call_function")
    assert not [node.target for node in calls if not has_rule(node.target)]
