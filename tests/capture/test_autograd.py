"""Backward is the model's own: hooks, checkpoints, gradients taken in forward, and random numbers."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from autopar import TraceError
from autopar.capture import Settings, capture
from tests.capture.replay import assert_matches, check_contract, replay, tangent, targets, trace_of
from tests.capture.small import Small, rows


def test_hooks_that_change_gradients_are_kept():
    def forward(self, x):
        h = self.linear(x)
        h.register_hook(lambda grad: grad.clamp(-0.7, 0.7))
        return h.square().sum()

    model = Small(forward)
    model.linear.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 3,))
    model.linear.register_forward_hook(lambda module, args, output: output + 1)
    assert_matches(model, rows().requires_grad_())


def test_a_gradient_penalty():
    def forward(self, x):
        x = x.requires_grad_() * 1
        (slope,) = torch.autograd.grad(self.linear(x).tanh().sum(), x, create_graph=True)
        return slope.square().mean()

    model = Small(forward)
    _, gradients = replay(trace_of(model, rows()), (rows(),), {})
    model(rows()).backward(tangent((), torch.float32, 0))
    torch.testing.assert_close(gradients, {name: p.grad for name, p in model.named_parameters()})


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_merges_into_forward_with_its_dropout(reentrant):
    def model(run):
        block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.GELU(), nn.Dropout(0.5), nn.Linear(6, 6))
        return Small(lambda self, x: run(self.block, self.linear(x)).square().sum(), block=block)

    plain = trace_of(model(lambda block, x: block(x)), rows())
    trace = trace_of(model(lambda block, x: checkpoint(block, x, use_reentrant=reentrant)), rows())
    check_contract(trace.joint)
    nodes = list(trace.joint.graph.nodes)
    assert sorted(map(str, targets(trace))) == sorted(map(str, targets(plain)))
    assert [node.meta["random"] for node in nodes if "random" in node.meta] == [0, 1]
    marked = [node for node in nodes if node.meta.get("checkpointed")]
    assert marked and all(node.meta["modules"][0].name == "block" for node in marked)
    assert not any(node.meta.get("checkpointed") for node in plain.joint.graph.nodes)
    for parameter, gradient in trace.joint.gradients.items():
        assert trace.joint.sources[parameter].name.startswith(gradient.meta["modules"][-1].name)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_batch_norm_counts_twice_as_in_eager(reentrant):
    def forward(self, x):
        return checkpoint(self.block, self.linear(x), use_reentrant=reentrant).sin().sum()

    trace = assert_matches(Small(forward, block=nn.Sequential(nn.BatchNorm1d(6), nn.Tanh())), rows())
    assert not any(node.meta.get("backward") for node in trace.joint.updates.values())


def test_tangents_are_guessed_and_can_be_chosen():
    def forward(self, x):
        h = self.linear(x)
        return {"hidden": h, "penalty": h.abs().sum(), "loss": h.mean(), "best": h.argmax()}

    model = Small(forward)
    guessed = trace_of(model, rows())
    assert list(guessed.joint.tangents) == [2] and list(guessed.requires_grad) == [True, True, True, False]
    chosen = assert_matches(model, rows(), trace=capture(model, (rows(),), {}, Settings(tangents={0, 1})))
    assert list(chosen.joint.tangents) == [0, 1] and chosen.joint.output_names == guessed.joint.output_names


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_backward_without_grad_mode(mode):
    model = Small(lambda self, x: self.linear(x).relu_())
    with mode():
        trace = assert_matches(model, rows())
    assert not trace.joint.tangents and not trace.joint.gradients


def test_random_operators_keep_their_distributions():
    def forward(self, x):
        like = x.new_empty(20_000)
        drawn = like.clone().uniform_(2, 4), like.clone().normal_(1, 2), like.clone().exponential_(4)
        return *drawn, like.clone().bernoulli_(0.3), torch.normal(like.fill_(5), 0.5), torch.rand_like(like)

    trace = trace_of(Small(forward), rows())
    assert sum("random" in node.meta for node in trace.joint.graph.nodes) == 6
    moments = torch.tensor([[t.mean(), t.std()] for t in replay(trace, (rows(),), {})[0]])
    expected = torch.tensor([[3, 0.577], [1, 2], [0.25, 0.25], [0.3, 0.458], [5, 0.5], [0.5, 0.289]])
    torch.testing.assert_close(moments, expected, rtol=0.05, atol=0.01)


def _reseeds(self, x):
    torch.manual_seed(3)
    return torch.rand_like(x)


def _calls_backward(self, x):
    self.linear(x).sum().backward()


def _logs_gradients(self, x):
    h = self.linear(x)
    h.register_hook(self.seen.append)
    return h


def _retains(self, x):
    self.hidden = self.linear(x)
    self.hidden.retain_grad()
    return self.hidden.sum()


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (_reseeds, "seeds the random"),
        (lambda self, x: torch.rand(3, generator=self.generator), "generator of its own"),
        (_calls_backward, "calls backward"),
        (_logs_gradients, "seen.0 during backward"),
        (_retains, "retain_grad"),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused(forward, reason):
    model = Small(forward, seen=[], generator=torch.Generator())
    with pytest.raises(TraceError, match=reason):
        trace_of(model, rows())
    assert model.seen == [] and model.linear.weight.grad is None


def test_tracing_inside_a_real_checkpoint_leaves_it_intact():
    model, x = Small(lambda self, x: self.linear(x).sin()), rows().requires_grad_()
    traces = []

    def block(x):
        traces.extend([] if traces else [trace_of(model, x)])
        return x.exp().square()

    checkpoint(block, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).exp())
    assert_matches(model, rows().requires_grad_(), trace=traces[0])


def test_function_transforms_in_forward():
    def forward(self, x):
        slopes = torch.func.vmap(torch.func.grad(lambda row: self.linear(row).tanh().sum()))(x)
        fast = {name: parameter * 0.9 for name, parameter in self.linear.named_parameters()}
        return torch.func.functional_call(self.linear, fast, slopes)

    assert_matches(Small(forward), rows())


def test_without_a_scalar_the_guess_leaves_nested_outputs_out():
    model = Small(lambda self, x: {"logits": self.linear(x), "cache": [self.linear(x).sin()]})
    assert list(trace_of(model, rows()).joint.tangents) == [0]


def test_the_gradient_conjugates_an_imaginary_number():
    def forward(self, x):
        h = self.linear(x)
        return torch.exp(1j * h).real, (h.sum() * (2 + 1j)).imag, (h / 3j).imag

    assert_matches(Small(forward), rows())
