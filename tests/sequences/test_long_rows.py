"""Saved activations on the host and layers in tiles: the same numbers, in less memory, where the solver wants them."""

import copy
import functools
import gc
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.job.comm import activations
from autopar.job.comm.communicator import Comm
from autopar.planner.constraints import Constraints
from tests.integrations.tools import llama
from tests.runtime.test_budget import Peak
from tests.runtime.tools import assert_sharded, compiled, on_both, ranks, twins

peft = pytest.importorskip("peft")
GIB = 2**30


def always_tiled():
    offered = Constraints.tilings
    return mock.patch.object(Constraints, "tilings", lambda self, number: offered(self, number)[-1:])


def model_of(kind="LlamaForCausalLM", **settings):
    return llama(kind=kind, **{"num_hidden_layers": 2, "intermediate_size": 64, "use_cache": False, **settings})


def adapted(model, **lora):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **lora)
    )


def batch(rows, length, is_padded=False):
    tokens = torch.randint(2, 48, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) < length - 9 * torch.arange(rows)[:, None]
    padded = {"attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return {"input_ids": tokens, "labels": tokens, **(padded if is_padded else {})}


def train(model, batches):
    optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05), []
    for inputs in batches:
        optimizer.step()
        optimizer.zero_grad()
        losses.append(model(**inputs).loss)
        losses[-1].backward()
    return losses


def code_of(model):
    return "".join(graph.code for graph in model.graphs)


def assert_trains_alike(original, batches, shape=None, **options):
    plain, model = twins(original, shape, **{"recompute": True, "offload": True, **options})
    with always_tiled():
        on_both(plain, model, functools.partial(train, batches=batches))
    assert_sharded(model)
    assert model.plan.offloaded["activations"] > 0
    assert sum(model.plan.offloaded.values()) == model.plan.host_memory
    assert "put_tile" in code_of(model) and ".load(" in code_of(model)
    return model


@ranks(2)
def test_tiles_and_the_host_give_one_process_numbers():
    model = assert_trains_alike(adapted(model_of()), [batch(2, 67)] * 2)
    assert "add_tile" in code_of(model) and "in tiles, saves to the host" in str(model.plan)
    bert = model_of("BertForMaskedLM", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    assert_trains_alike(bert, [batch(3, 70)] * 2, strategy="tp")
    assert_trains_alike(model_of(), [batch(1, 132)] * 2, strategy=autopar.strategies.manual(cp=2, zero=3))
    assert_trains_alike(model_of(), [batch(4, 64)] * 2, stages=2, microbatches=2, schedule="zero-bubble")
    assert_trains_alike(model_of(), [batch(4, n, is_padded=True) for n in (90, 101, 83)])
    gpt2 = model_of("GPT2LMHeadModel", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    assert_trains_alike(gpt2, [batch(4, 65)] * 2, microbatches=2)


@ranks(2)
def test_all_that_blocks_save_can_wait_on_the_host():
    for options in ({"recompute": False}, {"recompute": "selective", "stages": 2, "microbatches": 4}):
        plain, model = twins(model_of(), offload=True, **options)
        on_both(plain, model, functools.partial(train, batches=[batch(4, n) for n in (7, 7, 12)]))
        assert model.plan.offloaded["activations"] > 0 and code_of(model).count(".store(") > 5


@ranks(1)
def test_dropout_in_tiles_draws_alike_when_it_is_recomputed():
    model = compiled(adapted(model_of(), lora_dropout=0.3).double().train(), recompute=True, strategy="auto")
    weight = next(p for name, p in model.named_parameters() if "down_proj.lora_A" in name)
    direction = torch.randn(weight.shape, dtype=torch.float64)

    def loss(step):
        with torch.no_grad():
            weight.to_local().add_(step * direction)
        torch.manual_seed(0)
        return model(**batch(1, 64)).logits.square().sum()

    with always_tiled():
        loss(0).backward()
        ahead, behind = loss(1e-3), loss(-2e-3)
    assert "put_tile" in code_of(model)
    slope = (weight.grad.to_local() * direction).sum()
    torch.testing.assert_close((ahead - behind).detach() / 2e-3, slope, rtol=2e-3, atol=0)


@ranks(1)
def test_the_solver_tiles_a_long_row_to_fit_and_keeps_within_its_plan():
    original, inputs = adapted(model_of(intermediate_size=256)), batch(1, 512)
    options = {"cluster": "cpu:1", "outputs": ["loss"]}
    with (
        mock.patch.object(Constraints, "tilings", lambda *_: (False,)),
        pytest.raises(autopar.InfeasibleError) as error,
    ):
        autopar.solve(original, "cpu:1", inputs, memory=1, outputs=["loss"], cache=False)
    memory = error.value.minimum_memory // 2
    model = autopar.compile(copy.deepcopy(original), memory=memory, **options)
    on_both(original, model, functools.partial(train, batches=[inputs] * 2))
    assert [block.is_tiled for block in model.plan.blocks if "layers" in block.name] == [True, True]
    with Peak(model) as peak:
        model(**inputs).loss.backward()
    assert peak.bytes <= model.plan.peak_memory <= memory


def test_a_row_of_131072_tokens_fits_both_budgets_and_its_plan_opens_again(tmp_path):
    from bench.gpu.adapters import JOBS, Setup, build

    setup = Setup(JOBS["8b-long"].case, 8, 1, toy=False)
    model = build(JOBS["8b-long"], setup)
    solve = functools.partial(autopar.solve, model, "h100:1", setup.batch(model.config), precision="bf16")
    plan = solve(memory="16GiB", host_memory="15GiB", outputs=["loss"])
    assert plan.peak_memory <= 16 * GIB and 6 * GIB < plan.offloaded["activations"] < plan.host_memory <= 15 * GIB
    assert {block.recompute for block in plan.blocks[1:-1]} == {"layers", "all"}
    plan.save(tmp_path / "plan.json")
    assert solve(plan=tmp_path / "plan.json").blocks == plan.blocks


def test_a_host_that_is_too_small_for_the_activations_is_named():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)) for _ in range(40)))
        x = torch.empty(1, 2**20, 64)
    solve = functools.partial(autopar.solve, model, "h100:1", (x,), memory="4GiB")
    assert solve().offloaded["activations"] > 6 * GIB and not solve(memory="40GiB").host_memory
    with pytest.raises(autopar.InfeasibleError, match="host memory is short"):
        solve(host_memory="2GiB")
    with pytest.raises(autopar.InfeasibleError, match="No plan fits in"):
        solve(offload=False)


@ranks(1)
def test_pages_serve_all_sizes_and_go_with_their_last_program():
    comm = Comm.of(autopar.init_mesh())
    pages, base = activations.HostPages(), torch.randn(6, 50, 7, device=comm.device)
    with mock.patch.object(activations, "PAGE_BYTES", 1024):
        for x in (base, base.permute(1, 2, 0), base[:, 1::2], base[2:] > 0, base[:0], base[0, 0].expand(3, 7)):
            [copied] = pages.store(comm, x).wait()
            [back] = pages.load(comm, copied).wait()
            assert torch.equal(back, x) and back.stride() == torch.empty_like(x).stride()
            del copied
    assert len(pages._spare[1024]) == base.nbytes // 1024
    shared = activations.HostPages.of(device := torch.device("meta"))
    assert activations.HostPages.of(device) is shared
    del shared
    gc.collect()
    assert device not in activations.HostPages._shared
