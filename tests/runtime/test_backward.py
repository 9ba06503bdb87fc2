"""Every way of calling backward gives one process's gradients, or a clear error."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.job.comm.communicator import Comm
from tests.pipeline.models import products_added
from tests.runtime.tools import Heads, assert_close, assert_sharded, compiled, data, mlp, on_both, ranks, twins, whole


@ranks(2)
def test_backward_from_any_outputs():
    plain, model = twins(Heads())

    def script(pick):
        def run(module):
            module.zero_grad()
            x = data(7, 8).requires_grad_()
            pick(module(x))
            return [x.grad]

        return run

    def twice(out):
        out["loss"].backward(retain_graph=True)
        out["side"].sum().backward()

    def in_place(out):
        out["loss"] /= 4
        out["loss"].backward()

    on_both(plain, model, script(lambda out: out["loss"].backward()))
    assert model.side.weight.grad is None
    on_both(plain, model, script(twice))
    on_both(plain, model, script(lambda out: out["logits"].backward(data(7, 4, seed=1))))
    for _ in range(2):
        on_both(plain, model, script(lambda out: (out["loss"] + out["side"].mean()).backward()))
    expected = script(lambda out: (out["loss"] / 4).backward())(plain)
    assert_close(script(in_place)(model)[0], expected[0])
    assert len(model.plans) == 4
    assert_sharded(model)


class Cached(Heads):
    table, scale = None, 1.0

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8.0)
        return super().forward(x * self.table * self.scale)


@ranks(2)
def test_a_replay_sees_the_model_as_forward_did():
    plain, model = twins(Cached())

    def script(module):
        module.train().scale = 2.0
        side = module(data(6, 8))["side"]
        module.eval().scale = 3.0
        side.square().sum().backward()

    for _ in range(2):
        on_both(plain, model, script)


@ranks(2)
def test_a_saved_output_may_change_in_place():
    plain, model = twins(nn.Sequential(nn.Linear(8, 1024), nn.Tanh()), strategy="tp", pins={"0.weight": "R,R"})
    (plain(data(8, 8)) * 3).square().mean().backward()
    model(data(8, 8)).mul_(3).square().mean().backward()
    on_both(plain, model, lambda module: None)


@ranks(2)
def test_a_replay_repeats_the_dropout_masks():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 32)

        def forward(self, x):
            h = nn.functional.dropout(self.layer(x), 0.5)
            return {"loss": h.mean(), "h": h}

    for seed in range(4):
        model = compiled(Masked(), strategy=autopar.strategies.random(seed))
        h = model(data(6, 8))["h"]
        h.sum().backward()
        assert_close(model.layer.bias.grad, 2.0 * (h != 0).sum(0))


@ranks(2)
def test_autograd_sees_the_parameters():
    plain, model = twins(mlp())

    def several_forwards(module):
        (module(data(6, 8)).sum() * module(data(6, 8, seed=1)).mean()).backward()

    def with_grad(module):
        return torch.autograd.grad(module(data(6, 8)).square().sum(), [module[2].weight])

    def with_hooks(module):
        seen = []
        hooks = [
            module[0].weight.register_hook(lambda gradient: gradient * 2),
            module[2].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone())),
        ]
        module(data(6, 8)).sum().backward()
        for hook in hooks:
            hook.remove()
        return seen

    def with_a_penalty(module):
        (module(data(6, 8)).sum() + whole(module[0].weight.square().sum())).backward()

    def checkpointed(module):
        checkpoint(module, data(6, 8), use_reentrant=False).square().sum().backward()

    for script in (several_forwards, with_grad, with_hooks, with_a_penalty, checkpointed):
        on_both(plain, model, script)


@ranks(2)
def test_a_backward_that_cannot_be_right_is_refused():
    model = compiled(mlp())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loss = model(data(6, 8)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()
    with pytest.raises(autopar.AutoparError, match="create_graph"):
        torch.autograd.grad(model(data(6, 8)).sum(), list(model.parameters()), create_graph=True)
    loss = model(data(6, 8)).sum()
    optimizer.step()
    with pytest.raises(autopar.AutoparError, match="between forward and backward"):
        loss.backward()
    model(data(6, 8)).sum().backward()


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
@ranks(2)
def test_accumulation_with_no_sync(strategy):
    plain, model = twins(mlp(), strategy=strategy, accumulation=4)
    comm = Comm.of(model.mesh)

    def loop(*steps):
        def run(module):
            module.zero_grad()
            for seed, step in enumerate(steps):
                if step in ("zero", "none", "first"):
                    (module[0] if step == "first" else module).zero_grad(set_to_none=step != "zero")
                    continue
                quiet = module.no_sync() if step == "quiet" and module is model else contextlib.nullcontext()
                with quiet:
                    module(data(8 if step != "short" else 3, 8, seed=seed)).square().mean().backward()

        return run

    def bytes_sent(*steps):
        before = comm.bytes_sent
        loop(*steps)(model)
        return comm.bytes_sent - before

    for steps in (
        ("quiet", "quiet", "sync"),
        ("quiet", "sync", "quiet", "quiet", "sync", "sync"),
        ("quiet", "short"),
        ("quiet", "none", "quiet", "sync"),
        ("sync", "quiet", "zero", "sync"),
        ("quiet", "zero", "sync"),
        ("quiet", "first", "sync"),
    ):
        on_both(plain, model, loop(*steps))
    with products_added() as added:
        on_both(plain, model, loop("quiet", "quiet", "sync"))
    assert added
    assert bytes_sent("quiet", "quiet", "sync") < bytes_sent("sync", "sync", "sync")

    def step_without_sync(module):
        loop("quiet", "quiet")(module)
        torch.optim.SGD(module.parameters(), lr=0.1).step()

    on_both(plain, model, step_without_sync)


@ranks(2)
def test_a_loss_on_hidden_states_that_transformers_hooks_at_their_first_use():
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    plain, model = twins(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2)))
    tokens = torch.arange(24).view(4, 6)

    def script(module):
        result = module(input_ids=tokens, labels=tokens, output_hidden_states=True)
        (result.loss + result.hidden_states[1].mean()).backward()

    on_both(plain, model, script)


@ranks(2)
def test_a_hook_that_is_removed_before_backward():
    class Both(nn.Linear):
        def forward(self, x):
            return (y := super().forward(x)).sum(), y

    plain, model = twins(nn.Sequential(nn.Linear(8, 8), Both(8, 8)))

    def script(module):
        with next(module.children() if module is plain else module.module.children()).register_forward_hook(double):
            total, y = module(data(4, 8))
        (total + y.square().sum()).backward()

    def double(module, inputs, output):
        return 2 * output

    on_both(plain, model, script)
