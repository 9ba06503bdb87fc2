"""Ordinary training code gives one process's values, under every kind of plan.

A habit yields values. It gets ``wrap``, which compiles a model or leaves it plain, and ``rows``, which picks this
rank's rows of a tensor or leaves all of them.
"""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize, prune

import autopar
from tests.runtime.tools import compiled, data, ranks, warnings, whole

HABITS = {}


def habit(script):
    HABITS[script.__name__] = script


class Two(nn.Module):
    def __init__(self, body=lambda net, x: net.hidden(x).square().mean()):
        super().__init__()
        self.first, self.second, self.body = nn.Linear(8, 8), nn.Linear(8, 8), body

    def hidden(self, x):
        return self.second(self.first(x).tanh())

    def forward(self, *inputs):
        return self.body(self, *inputs)


def untraceable(body):
    return Two(lambda net, x, *rest: body(net, x * (1 if x.abs().sum().item() else 2), *rest))


def with_hidden(net, x):
    early = net.first(x).tanh()
    late = net.second(early)
    return late.square().mean(), late, early


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def everyones(t):
    """All ranks' rows of a tensor that must hold only this rank's; in one process, the tensor."""
    if not everyones.is_parallel:
        return t
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, t.detach())
    return torch.cat(parts)


X = data(4, 8)


# Parameters in the loop.


@habit
def gradient_norms_are_logged(wrap, rows):
    model = wrap(Two())
    model(X).backward()
    yield torch.tensor([gradient.norm().item() for gradient in gradients(model)])


@habit
def weights_are_penalised(wrap, rows):
    model = wrap(Two())
    (model(X) + sum(parameter.square().sum() for parameter in model.parameters()) / 10).backward()
    yield gradients(model)


@habit
def a_head_is_applied_outside(wrap, rows):
    model = wrap(Two(lambda net, x: net.first(x)), batch="local")
    F.linear(model(rows(X)), whole(model.second.weight)).square().mean().backward()
    yield gradients(model)


@habit
def weights_are_edited(wrap, rows):
    model = wrap(Two())
    model(X)
    with torch.no_grad():
        model.first.weight[0].zero_()
    yield model.first.weight, model(X)
    model.first.reset_parameters()
    yield torch.tensor(len(whole(model.first.weight).unique()))


@habit
def a_soft_prompt_comes_from_a_parameter(wrap, rows):
    model = wrap(Two(), batch="local")
    model(rows(X) + model.second.bias).backward()
    yield gradients(model)


# What a compilation depends on.


class Knobs:
    scale = 1.0


class Flip(torch.autograd.Function):
    strength = 1.0
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: gradient * -Flip.strength)


@habit
def class_attributes_change(wrap, rows):
    model = wrap(Two(lambda net, x: net.second(Flip.apply(net.first(x))).sum() * Knobs.scale))
    for Knobs.scale, Flip.strength in ((1.0, 1.0), (3.0, 1.0), (3.0, 0.2)):
        model.zero_grad()
        (loss := model(X)).backward()
        yield loss, model.first.weight.grad


@habit
def the_loss_closes_over_its_labels(wrap, rows):
    model = wrap(Two(lambda net, x, measure: measure(net.hidden(x))))

    def measure(h):
        return F.mse_loss(h, labels)

    for seed in range(3):
        labels = data(4, 8, seed=seed)
        yield model(X, measure)


@habit
def a_kernel_is_chosen_around_forward(wrap, rows):
    model = wrap(Two(lambda net, x: F.scaled_dot_product_attention(net.first(x), net.second(x), x).square().mean()))
    with sdpa_kernel(SDPBackend.MATH):
        loss = model(data(2, 2, 6, 8))
    loss.backward()
    yield gradients(model)


class Scaled(nn.Linear):
    def forward(self, x):
        return self.operator(super().forward(x))


for _space, _factor in (("habit_twice", 2.0), ("habit_thrice", 3.0)):
    _scale = torch.library.custom_op(f"{_space}::scale", mutates_args=(), schema="(Tensor x) -> Tensor")(
        lambda x, factor=_factor: x * factor
    )
    _scale.register_fake(torch.empty_like)


@habit
def children_call_namesakes(wrap, rows):
    model = untraceable(Two.hidden)
    model.first, model.second = Scaled(8, 8), Scaled(8, 8)
    model.first.operator, model.second.operator = torch.ops.habit_twice.scale, torch.ops.habit_thrice.scale
    with torch.no_grad():
        yield wrap(model)(X)


# Who owns a tensor.


@habit
def state_starts_from_the_callers_tensor(wrap, rows):
    def body(net, x):
        net.state = (net.first(x) + net.state).tanh().detach()
        return net.second(net.state)

    model, start = Two(body), torch.zeros(4, 8)
    model.state = None
    model = wrap(model)
    for _ in range(2):
        model.state = start
        yield model(X), start


@habit
def a_copy_of_an_output_is_edited(wrap, rows):
    model = wrap(Two(lambda net, x: ((h := net.hidden(x)), h.clone())))
    with torch.no_grad():
        one, other = model(X)
        one.zero_()
    yield other


@habit
def input_gradients_are_separate(wrap, rows):
    a, b = (X.clone().requires_grad_() for _ in range(2))
    seed = data(4, 8, seed=1)
    wrap(Two(lambda net, x, y: x + y + net.first.bias))(a, b).backward(seed)
    a.grad.mul_(2)
    yield a.grad, b.grad, seed


@habit
def outputs_retain_their_gradients(wrap, rows):
    model = wrap(Two(with_hidden))
    loss, late, early = model(X)
    late.retain_grad()
    early.retain_grad()
    (loss + late.sum()).backward()
    yield late.grad, early.grad, gradients(model)
    model(X)[0].backward()
    yield gradients(model)


@habit
def a_hook_changes_an_outputs_gradient(wrap, rows):
    model, seen = wrap(Two(with_hidden)), []
    loss, late, early = model(X)
    late.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    early.register_hook(seen.append)
    del late, early
    loss.backward()
    yield seen, gradients(model)


@habit
def saliency_is_taken_of_an_output(wrap, rows):
    model = wrap(Two(with_hidden))
    loss, _, early = model(X)
    yield torch.autograd.grad(loss, early, retain_graph=True)
    loss.backward()
    yield gradients(model)


@habit
def a_local_output_retains_its_gradient(wrap, rows):
    model = wrap(Two(with_hidden), batch="local")
    loss, late, _ = model(rows(X))
    late.register_hook(lambda gradient: 3 * gradient)
    late.retain_grad()
    loss.backward()
    yield everyones(late.grad) * len(late) / len(X), gradients(model)


@habit
def other_weights_are_tried(wrap, rows):
    model = wrap(Two())
    model(X).backward()
    stepped = {name: parameter - 0.1 * parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    functional_call(model, stepped, X).backward()
    yield gradients(model)
    plain = {name: whole(parameter).detach().mul(2).requires_grad_() for name, parameter in model.named_parameters()}
    yield torch.autograd.grad(functional_call(model, plain, X), list(plain.values()))
    yield functional_call(model, {name: p.detach() for name, p in model.named_parameters()}, X), model(X)


@habit
def other_weights_are_tried_on_own_rows(wrap, rows):
    for fallback in ("whole", "local"):
        model = wrap(Two(Two.hidden), batch="local", fallback=fallback)
        doubled = {name: 2 * parameter for name, parameter in model.named_parameters()}
        functional_call(model, doubled, rows(X)).square().mean().backward()
        yield gradients(model)


def _train(model):
    model.zero_grad()
    (loss := model(X)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return loss, dict(sorted(model.state_dict().items())).values()


@habit
def a_layer_is_pruned(wrap, rows):
    model = wrap(Two())
    yield _train(model)
    prune.l1_unstructured(model.first, "weight", 0.5)
    yield _train(model)
    prune.remove(model.first, "weight")
    yield _train(model)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


@habit
def a_layer_is_parametrised(wrap, rows):
    model = wrap(Two())
    yield _train(model)
    parametrize.register_parametrization(model.first, "weight", Symmetric())
    parametrizations.weight_norm(model.second)
    yield _train(model)
    yield model.first.weight
    parametrize.remove_parametrizations(model.first, "weight")
    yield _train(model)


@habit
def a_teacher_follows_the_student(wrap, rows):
    model = wrap(Two())
    teacher = copy.deepcopy(model).requires_grad_(False)
    _train(model)
    with torch.no_grad():
        for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 0.5)
    yield teacher(X), model(X)


class Decoder(Two):
    def generate(self, z):
        return self.hidden(z)


@habit
def generating_is_a_step_of_training(wrap, rows):
    model = wrap(Decoder(), batch="local")
    model.generate(rows(X)).square().mean().backward()
    yield gradients(model)


@habit
def losses_are_added_up_for_the_log(wrap, rows):
    model, total = wrap(Two(lambda net, x: (net.hidden(x).square().mean(), net.first(x).mean()))), 0
    for step in range(12):
        loss, _ = model(X + step)
        loss.backward()
        total += loss
    yield total, gradients(model)
    assert not everyones.is_parallel or len(model._context.backlog.calls) < 12


# Code that runs as Python.


@habit
def a_hook_collects_features(wrap, rows):
    for fallback, net in (("whole", Two), ("whole", untraceable), ("local", untraceable)):
        model, features, x = wrap(net(Two.hidden), batch="local", fallback=fallback), [], rows(X)
        model.first.register_forward_hook(lambda module, inputs, output, features=features: features.append(output))
        for _ in range(2):
            (model(x).square().mean() + features[-1].square().sum() / len(x)).backward()
        yield everyones(features[0]), gradients(model)


@habit
def a_hook_fills_a_dict(wrap, rows):
    model, features, x = wrap(Two(), batch="local"), {}, rows(X)
    model.first.register_forward_hook(lambda module, inputs, output: features.update(first=output))
    for _ in range(2):
        (model(x) + features["first"].square().mean()).backward()
        yield everyones(features["first"]), gradients(model)


@habit
def python_leaves_things_on_the_model(wrap, rows):
    def body(net, x):
        h = net.first(x) + getattr(net, "memory", 0)
        net.memory, net.penalty = h, h.square().mean()
        return net.second(h)

    model = wrap(untraceable(body), batch="local")
    for _ in range(2):
        (model(rows(X)).square().mean() + model.penalty).backward()
        model.memory = model.memory.detach()
        yield everyones(model.memory), gradients(model)
    model.memory.zero_()
    yield everyones(model(rows(X)))


@habit
def python_fills_an_argument(wrap, rows):
    model, notes = wrap(untraceable(lambda net, x, notes: notes.update(h=net.first(x)) or x), batch="local"), {}
    model(rows(X), notes)
    yield everyones(notes["h"])


@habit
def sizes_coincide_with_the_rows(wrap, rows):
    def body(net, x):
        h = net.hidden(x)
        return h.mean(0), h.T @ h, net.first.weight * 2, h.sum(1), h.T, h.reshape(-1), torch.stack([h] * 8)

    with warnings() as messages:
        *others, sums, turned, flat, stacked = wrap(untraceable(body), batch="local")(rows(data(8, 8)))
    yield others, everyones(sums), everyones(turned.T), everyones(flat), everyones(stacked.transpose(0, 1))
    assert not any("guessed" in message for message in messages)


@habit
def rows_are_rebuilt_one_by_one(wrap, rows):
    model = wrap(untraceable(lambda net, x: torch.stack([row.tanh() for row in net.first(x)])), batch="local")
    with warnings() as messages:
        yield everyones(model(rows(X)))
    assert any("guessed" in message for message in messages) == (everyones.is_parallel and dist.get_rank() == 0)


def _values(item):
    if item is None or isinstance(item, torch.Tensor):
        return item if item is None else whole(item).detach().clone()
    return [_values(part) for part in item]


def _yields(script, wrap, rows, is_parallel):
    torch.manual_seed(0)
    everyones.is_parallel = is_parallel
    return [_values(item) for item in script(wrap, rows)]


@pytest.mark.parametrize("strategy", ["zero3", "tp", "random(3)"])
@ranks(2)
def test_habits(strategy):
    failures = []
    for name, script in HABITS.items():
        expected = _yields(script, lambda model, **_: model, lambda t: t, False)
        try:
            actual = _yields(
                script,
                lambda model, **options: compiled(model, strategy=strategy, **options),
                lambda t: t.tensor_split(2)[dist.get_rank()],
                True,
            )
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        except Exception as error:
            failures.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:240]}")
    assert not failures, "\n".join(failures)


@ranks(2)
def test_what_cannot_see_through_a_program_is_refused():
    model = compiled(Two())
    with pytest.raises(autopar.AutoparError, match="Forward-mode"), forward_ad.dual_level():
        model(forward_ad.make_dual(X, X))
    for transform in (torch.func.grad, torch.func.vmap):
        with pytest.raises(autopar.AutoparError, match=r"torch\.func"):
            transform(model)(X)
    for export in (torch.jit.trace, torch.export.export):
        with pytest.raises(autopar.AutoparError, match="full_state_dict"):
            export(model, (X,))
    assert "plans" in dict(inspect.getmembers(model))
    model(X).backward()
