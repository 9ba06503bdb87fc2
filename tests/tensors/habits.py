"""What training scripts do with parameters. Each habit yields values, which must be those of one process.

A habit gets ``wrap``, which compiles a model or leaves it plain, and ``rows``, which keeps a rank's rows or all.
"""

import copy
import io
import pickle

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters

import autopar

HABITS = []
habit = HABITS.append


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 7), nn.Linear(7, 8)
        self.scale, self.table, self.head = nn.Parameter(torch.tensor(0.5)), nn.Embedding(5, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.second(self.first(x).tanh()) * self.scale


def data(*shape, seed=0):
    return torch.randn(shape or (12, 8), generator=torch.Generator().manual_seed(seed))


def loss_of(model, rows, seed=0):
    return model(rows(data(seed=seed))).square().mean()


def started(wrap, rows, net=None):
    model = wrap(net or Net())
    loss_of(model, rows).backward()
    return model, [parameter for parameter in model.parameters() if parameter.grad is not None]


def state(model):
    return [*model.parameters(), *(parameter.grad for parameter in model.parameters())]


def train(model, rows, optimizer, steps=2):
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, rows, step).backward()
        optimizer.step()


@habit
def statistics_are_logged(wrap, rows):
    for p in started(wrap, rows)[1]:
        g = p.grad
        yield g.norm().item(), g.data.norm(1).item(), float(g.abs().max()), g.mean().item(), p.min().item()
        yield (g == 0).sum().item(), bool(g.isnan().any()), bool(g.isfinite().all()), g.median(), g.argmax()
        yield float(f"{g.sum():.3f}"), torch.histc(p.detach(), 4), p.tolist(), np.array(p.detach().cpu()).tolist()
        yield p.detach().cpu().numpy().tolist(), torch.quantile(g.flatten(), 0.9), torch.norm(g, float("inf"))
    yield torch.stack([p.grad.norm() for p in started(wrap, rows)[1]]).norm()


@habit
def weights_are_read_in_inference_mode(wrap, rows):
    model, _ = started(wrap, rows)
    reads = (torch.Tensor.half, lambda w: w.double().norm(), lambda w: w.cpu()[1], lambda w: w.t().reshape(-1))
    with torch.inference_mode():
        best, clone = copy.deepcopy(model.state_dict()), model.first.weight.clone()
        yield [read(w) for read in reads for w in (model.first.weight, model.first.weight.grad, clone)]
        model.first.weight[2].zero_()
    yield [read(clone) for read in reads], clone.detach(), state(model)
    model.load_state_dict(best)
    train(model, rows, optim.SGD(model.parameters(), lr=0.1), 1)
    yield state(model)


@habit
def weights_are_penalised(wrap, rows):
    model, used = started(wrap, rows)
    anchors, w = [data(*p.shape, 1)[..., 0] for p in model.parameters()], model.first.weight
    penalty = sum(p.square().sum() + p.abs().mean() + p.norm() for p in model.parameters())
    penalty += sum(((p - anchor) ** 2).sum() for p, anchor in zip(model.parameters(), anchors, strict=True))
    penalty += (w @ w.T - torch.eye(7)).norm() + torch.linalg.svdvals(w)[0] + parameters_to_vector(used).std()
    (loss_of(model, rows) + 0.1 * penalty).backward()
    yield penalty, state(model)


class Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ x


@habit
def weights_are_applied_outside(wrap, rows):
    model = wrap(Net())
    for whole in (lambda p: p, autopar.to_global, lambda p: p.full_tensor() if hasattr(p, "full_tensor") else p):
        for apply in (F.linear, Projection.apply):
            hidden = model(rows(data()))
            outputs = apply(hidden, whole(model.head.weight)) + whole(model.head.bias)[1:].sum()
            again = apply(hidden, whole(model.first.weight)) * whole(model.scale).exp()
            (outputs.square().mean() + again.sin().mean()).backward()
            yield state(model)


@habit
def an_input_comes_from_a_weight(wrap, rows):
    model = wrap(Net())
    model(F.embedding(rows(torch.arange(12) % 5), model.table.weight)).square().mean().backward()
    yield state(model)


@habit
def gradients_are_taken_and_combined(wrap, rows):
    model, used = started(wrap, rows)
    first, second = (torch.autograd.grad(loss_of(model, rows, seed) + used[1].sum(), used) for seed in (1, 2))
    a, b = (torch.cat([g.reshape(-1) for g in task]) for task in (first, second))
    combined = a - a.dot(b) / b.dot(b) * b
    for p, part in zip(used, combined.split([p.numel() for p in used]), strict=True):
        p.grad = part.view_as(p)
    optim.AdamW(used, fused=True).step()
    yield state(model)


@habit
def gradients_are_edited(wrap, rows):
    model, used = started(wrap, rows)
    total = sum(p.grad.pow(2).sum() for p in used).sqrt()
    for p in used:
        p.grad /= total
        p.grad.data.clamp_(-0.2, 0.2)
        p.grad += 0.01 * torch.randn_like(p)
        p.grad = torch.nan_to_num(p.grad) + 0.1 * p.detach()
        p.grad.data = p.grad.data * 2
    g = model.first.weight.grad
    g.sub_(g.mean(1, keepdim=True))
    g[:2] = 0
    g[torch.tensor([4, 6]), 3] = 1.0
    g[g > 0.3] = -1
    nn.utils.clip_grad_value_(used, 0.5)
    optim.SGD(used, lr=0.1, momentum=0.9).step()
    yield state(model)


@habit
def gradients_are_averaged_by_hand(wrap, rows):
    model, used = started(wrap, rows)
    for p in used:
        dist.all_reduce(p.grad)
        p.grad /= dist.get_world_size()
        dist.broadcast(p.data, 0)
    yield state(model)


@habit
def hooks_mask_and_read_gradients(wrap, rows):
    model, seen, mask = wrap(Net()), [], data(7, 8) > 0
    model.first.weight.register_hook(lambda g: g * mask)
    model.second.weight.register_hook(lambda g: seen.append(g.norm().item()))
    model.second.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.max().item()))
    (loss_of(model, rows) + model.second.weight.square().sum()).backward()
    yield sorted(seen), state(model)


@habit
def weights_are_edited(wrap, rows):
    model, _ = started(wrap, rows)
    w = model.first.weight
    with torch.no_grad():
        w[0].zero_()
        w[-1] = w[:-1].mean(0)
        w[2:4, ::2] += 1
        w.t()[5].mul_(3)
        w.view(-1)[17] = 4
        w.diagonal().fill_(0.5)
        w[[1, 5]] = w[[5, 1]]
        w.div_(w.norm(dim=1, keepdim=True))
        w.masked_fill_(w.abs() < w.abs().flatten().kthvalue(9).values, 0)
        model.scale.clamp_(0, 0.3)
        model.second.weight.copy_(w.T)
    w.data = w.data * (data(7, 8) > -1)
    w.data.renorm_(2, 0, 0.8)
    model.second.bias.data[3] = 2.0
    loss_of(model, rows).backward()
    yield w[3], w[1, 2].item(), [row.sum() for row in w], state(model)


@habit
def weights_are_drawn_again(wrap, rows):
    model, _ = started(wrap, rows)
    w = model.first.weight
    fills = (nn.init.normal_, nn.init.xavier_uniform_, nn.init.trunc_normal_, nn.init.orthogonal_, nn.init.eye_)
    for fill in (*fills, lambda t: nn.init.sparse_(t, 0.5), lambda t: [nn.init.normal_(c) for c in t.data.chunk(3)]):
        fill(w)
        yield w
    model.apply(lambda module: module.reset_parameters() if hasattr(module, "reset_parameters") else None)
    w.data.add_(torch.randn(w.shape) + torch.bernoulli(torch.full_like(w, 0.5)) + F.dropout(w.detach()))
    yield state(model), torch.rand(2)


@habit
def an_average_is_kept(wrap, rows):
    net = Net()
    twin, other = copy.deepcopy(net), copy.deepcopy(net)
    model = wrap(net)
    shadow = {name: p.detach().clone() for name, p in model.named_parameters()}
    averaged = optim.swa_utils.AveragedModel(other, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.5))
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        train(model, rows, optimizer, 1)
        averaged.update_parameters(model)
        for (name, p), plain in zip(model.named_parameters(), twin.parameters(), strict=True):
            shadow[name] = 0.9 * shadow[name] + 0.1 * p.data
            plain.data.mul_(0.5).add_(p.data, alpha=0.5)
    yield list(shadow.values()), twin(data()), averaged(data())
    for (name, p), plain in zip(model.named_parameters(), twin.parameters(), strict=True):
        plain.data, p.data = p.data.clone(), shadow[name]
    yield twin(data()), state(model)
    twin.load_state_dict(model.state_dict())
    yield twin(data())


@habit
def aliases_from_before_the_first_call_follow(wrap, rows):
    model = wrap(Net())
    live, row, values = model.state_dict(), model.first.weight.data[4], [p.data for p in model.parameters()]
    best = copy.deepcopy(live)
    loss_of(model, rows).backward()
    for value, p in zip(values, model.parameters(), strict=True):
        value -= 0 if p.grad is None else p.grad
    yield list(live.values()), row, state(model)
    model.load_state_dict(best)
    yield state(model), pickle.loads(pickle.dumps(row)), copy.deepcopy(model.head.weight)


@habit
def weights_travel_as_a_vector(wrap, rows):
    model, _ = started(wrap, rows)
    vector = parameters_to_vector(model.parameters())
    vector_to_parameters(vector.detach().flip(0), model.parameters())
    train(model, rows, optim.SGD(model.parameters(), lr=0.1))
    yield vector, state(model), torch.equal(model.head.weight, model.head.weight.clone())


class Layerwise(optim.Optimizer):
    """Trust ratios, factored statistics and a projection: nothing here is elementwise."""

    @torch.no_grad()
    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            average = self.state[p].setdefault("average", torch.zeros_like(p)).lerp_(p.grad, 0.5)
            update = average / (average.square().mean().sqrt().item() + 1e-3)
            if p.ndim == 2:
                columns = self.state[p].setdefault("columns", p.new_zeros(p.shape[1])).add_(p.grad.square().sum(0))
                update = update @ update.T @ update / columns.sqrt()
            p.add_(update * (p.norm() / update.norm()).clamp(max=1), alpha=-0.1)


@habit
def optimizers_read_whole_tensors(wrap, rows):
    from transformers.optimization import Adafactor

    model = wrap(Net())
    matrices = [p for p in model.parameters() if p.ndim == 2]
    for optimizer in (Layerwise(model.parameters(), {}), Adafactor(model.parameters()), optim.Muon(matrices)):
        train(model, rows, optimizer)
        file = io.BytesIO()
        torch.save(autopar.full_state_dict(optimizer), file)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        train(model, rows, optimizer, 1)
        yield list(model.parameters())


@habit
def a_step_is_sharpness_aware(wrap, rows):
    model, used = started(wrap, rows)
    scale = 0.05 / torch.norm(torch.stack([p.grad.norm(p=2) for p in used]))
    kept = [p.data.clone() for p in used]
    with torch.no_grad():
        torch._foreach_add_(used, [p.grad * scale.to(p) for p in used])
    model.zero_grad()
    loss_of(model, rows).backward()
    for p, old in zip(used, kept, strict=True):
        p.data = old
    yield state(model)


@habit
def gradients_are_used_after_no_sync(wrap, rows):
    model = wrap(Net(), strategy="ddp", accumulation=2)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    uses = (
        lambda: clip_grad_norm_(model.parameters(), 0.01),
        lambda: nn.utils.clip_grad_value_(model.parameters(), 0.001),
        lambda: model.first.weight.grad.norm().item(),
        lambda: model.second.weight.square().sum().backward(),
        lambda: model.first.weight.grad.data.zero_(),
        lambda: optimizer.zero_grad(set_to_none=False),
        lambda: (torch.inference_mode()(model.first.weight.grad.norm)(), loss_of(model, rows).backward()),
    )
    for number, use in enumerate(uses):
        optimizer.zero_grad(set_to_none=number % 2 == 0)
        for seed in range(2):
            with getattr(model, "no_sync", torch.enable_grad)():
                (loss_of(model, rows, seed) + model.first.bias.square().sum()).backward()
        yield use()
        optimizer.step()
        yield state(model)


@habit
def a_layer_is_cast_and_parametrised(wrap, rows):
    model, _ = started(wrap, rows)
    optimizer, w = optim.SGD(model.parameters(), lr=0.1), model.first.weight
    w.note, loss = "kept", loss_of(model, rows)
    loss.backward()
    model.first.double().float().to("cpu")
    yield w is model.first.weight, w.note == "kept", state(model)
    nn.utils.parametrize.register_parametrization(model.second, "weight", nn.Tanh())
    train(model, rows, optimizer)
    nn.utils.parametrize.remove_parametrizations(model.second, "weight")
    train(model, rows, optimizer)
    yield state(model)


class Tagged(nn.Parameter):
    decays = False

    @property
    def rate(self):
        return self.base_rate * 2


@habit
def a_parameter_has_a_class_of_its_own(wrap, rows):
    net = Net()
    net.first.weight = Tagged(net.first.weight.data)
    net.first.weight.base_rate = 0.1
    model, _ = started(wrap, rows, net)
    for w in (model.first.weight, copy.copy(model.first).weight):
        yield isinstance(w, Tagged), isinstance(w, nn.Parameter), w.decays, w.rate
    train(model, rows, optim.AdamW(model.parameters(), foreach=True))
    yield state(model)


@habit
def a_layer_grows(wrap, rows):
    model, _ = started(wrap, rows)
    first, second = nn.Linear(8, 9), nn.Linear(9, 8)
    first.weight.data[:7] = model.first.weight.data
    first.bias = nn.Parameter(torch.cat([model.first.bias, torch.ones(2)]))
    second.bias = nn.Parameter(model.second.bias.clone())
    model.first, model.second = first, second
    model.head.weight = nn.Parameter(model.head.weight[:2])
    model.head.bias.data = model.second.bias.data[:2].clone()
    train(model, rows, optim.SGD(model.parameters(), lr=0.1))
    yield list(model.parameters())


@habit
def tied_weights_are_told_by_address(wrap, rows):
    net = Net()
    net.twin = nn.Linear(8, 7)
    net.twin.weight = net.first.weight
    model, _ = started(wrap, rows, net)
    for tensors in (model.state_dict().values(), [p.data for _, p in model.named_parameters(remove_duplicate=False)]):
        yield sum({x.data_ptr(): x.numel() for x in tensors}.values())
