"""Quantised bases under adapters, against the libraries' own layers in one process."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.frontends.integrations.pretrained import export
from autopar.frontends.integrations.quantized import layers
from autopar.frontends.integrations.quantized.packing import pack_layers
from autopar.state.parameters import parking
from tests.integrations import tools
from tests.integrations.test_large_models import saved

with mock.patch.dict(os.environ, tools.OFFLINE):  # It would ask the hub for a kernel.
    bnb = pytest.importorskip("bitsandbytes")
peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

CONFIGS = {
    "nf4 twice": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "int8": {"load_in_8bit": True},
}
SIZES = {"hidden_size": 128, "intermediate_size": 96, "initializer_range": 0.05}


def quantized(kind, inputs, outputs, **options):
    plain = nn.Linear(inputs, outputs)
    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(inputs, outputs, has_fp16_weights=False)
    else:
        layer = bnb.nn.Linear4bit(inputs, outputs, quant_type=kind, **options)
    layer.load_state_dict(plain.state_dict())
    return layer.to("cpu")


def assert_packs_exactly(layer, state=lambda layer: layer.state_dict()):
    x = torch.randn(2, 3, layer.in_features, requires_grad=True)
    expected, before = layer(x), copy.deepcopy(state(layer))
    expected_grad = torch.autograd.grad(expected, x, grad := torch.randn_like(expected))
    pack_layers(layer)
    assert type(layer.weight) is nn.Parameter and layer.weight.itemsize == 1
    torch.testing.assert_close(actual := layer(x), expected)
    torch.testing.assert_close(torch.autograd.grad(actual, x, grad), expected_grad)
    with layers.unpacked(layer):
        torch.testing.assert_close(state(layer), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1024, 40), (192, 130), (40, 516), (6, 10)], ids=str)
def test_packing_keeps_the_values_of_bitsandbytes_and_gives_its_bits_back(shape):
    torch.manual_seed(0)
    assert_packs_exactly(quantized("nf4", *shape))
    assert_packs_exactly(quantized("fp4", *shape, compress_statistics=False, quant_storage=torch.bfloat16))
    assert_packs_exactly(quantized("int8", *shape))


def test_packing_keeps_the_values_of_torchao_and_gives_its_bits_back():
    ao = pytest.importorskip("torchao.quantization")
    asymmetric = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    int8 = (ao.Int8WeightOnlyConfig(granularity=each) for each in (ao.PerRow(), ao.PerTensor(), ao.PerGroup(32)))
    for config in (*int8, ao.Float8WeightOnlyConfig(), asymmetric):
        ao.quantize_(layer := nn.Linear(768, 16), config)
        assert_packs_exactly(layer, pieces)


def pieces(layer):
    return {name: getattr(layer.weight, name) for name in layer.weight.__tensor_flatten__()[0]}


def with_nf4(layer, *blocks):
    from torchao.quantization import to_nf4

    layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), *blocks), requires_grad=False)
    return layer


@pytest.mark.parametrize(("shape", "blocks"), [((1024, 32), ()), ((96, 64), (64, 4)), ((40, 48), (16, 3))], ids=str)
def test_packing_keeps_the_values_of_torchaos_nf4(shape, blocks):
    pytest.importorskip("torchao")
    # A factor passes through its reciprocal, which keeps 16 bits for sure.
    assert_packs_exactly(
        with_nf4(nn.Linear(*shape), *blocks), lambda x: {name: piece.half() for name, piece in pieces(x).items()}
    )


@pytest.mark.parametrize("outputs", [64, 112])
def test_packing_keeps_the_values_of_torchaos_int4_and_adds_a_derivative(outputs):
    int4 = pytest.importorskip("torchao.prototype.quantization.int4")
    layer, x = nn.Linear(128, outputs, bias=False), torch.eye(128, requires_grad=True)
    layer.weight = nn.Parameter(int4.Int4OpaqueTensor.from_hp(layer.weight.detach(), [1, 32]), requires_grad=False)
    expected, before = layer(x).detach(), pieces(layer)
    pack_layers(layer)
    torch.testing.assert_close(actual := layer(x), expected)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), x)[0][0], expected.sum(1))
    with layers.unpacked(layer):
        torch.testing.assert_close(pieces(layer), before, rtol=0, atol=0)


def quantizing(kind):
    config = transformers.BitsAndBytesConfig(**CONFIGS[kind]) if kind in CONFIGS else None
    if kind == "torchao":
        config = transformers.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    return {"quantization_config": config, "device_map": "cpu"}


def load(folder, kind, **lora):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **quantizing(kind))
    for layer in model.model.layers.modules() if kind == "torchao nf4" else ():
        if isinstance(layer, nn.Linear):
            with_nf4(layer, 64, 16)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **lora)
    )


def step(model):
    tokens = torch.randint(2, tools.VOCABULARY, (4, 6), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.SGD([p for p in model.train().parameters() if p.requires_grad], lr=0.01)
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    gradients = {n: autopar.to_global(p.grad) for n, p in model.named_parameters() if p.requires_grad}
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), gradients


def assert_steps_alike(actual, expected, case):
    torch.testing.assert_close(actual[0], expected[0])
    for name, gradient in expected[1].items():
        assert (actual[1][name] - gradient).norm() <= 2e-5 * gradient.norm(), (
            case,
            name,
            (actual[1][name] - gradient).norm() / gradient.norm(),
        )


def train_beside_one_process(folder, shape, cases):
    name, mesh = saved(tools.llama(num_hidden_layers=2, **SIZES), folder), autopar.init_mesh(shape)
    for kind, lora, options in cases:
        plain = load(name, kind, **lora)
        model = autopar.compile(load(name, kind, **lora), mesh, cluster=f"cpu:{mesh.size()}", **options)
        for _ in range(2):
            assert_steps_alike(step(model), step(plain), (kind, lora, options))
        weights = [layer.weight for layer in model.modules() if isinstance(layer, layers.QuantizedLinear)]
        assert len(weights) == 14 and all(weight.itemsize == 1 for weight in weights)
        assert sum(w.to_local().numel() for w in weights) < 0.7 * sum(w.numel() for w in weights), options
        assert not model._context.has_run_python
        code = "".join(graph.code for graph in model.graphs)
        assert code.count("autopar.dequantize") > 20 / options.get("stages", 1)  # Again in backward.


def test_adapters_train_as_in_one_process(tmp_path):
    cases = [
        ("nf4 twice", {}, {"strategy": "zero3", "recompute": True}),
        ("fp4", {}, {"strategy": "tp"}),
        ("int8", {}, {"stages": 2, "microbatches": 2}),
        ("nf4 twice", {"use_dora": True}, {"strategy": "zero3"}),
    ]
    tools.on_job(train_beside_one_process, 2, tmp_path, (2,), cases)


def test_adapters_train_on_uneven_pieces(tmp_path):
    tools.on_job(train_beside_one_process, 3, tmp_path, (3,), [("nf4 twice", {}, {"strategy": "tp"})])


def test_adapters_train_on_torchao(tmp_path):
    pytest.importorskip("torchao")
    cases = [("torchao", {}, {"strategy": "zero3"}), ("torchao nf4", {}, {"strategy": "tp"})]
    tools.on_job(train_beside_one_process, 2, tmp_path, (2,), cases)
    tools.on_job(from_loading_to_export, 2, tmp_path, ["torchao"])


def values_of(model):
    return {name: x if type(x) is torch.Tensor else x.dequantize() for name, x in model.state_dict().items()}


@mock.patch.object(parking, "MIN_PARKED_BYTES", 0)
def from_loading_to_export(folder, kinds):
    causal, name = transformers.AutoModelForCausalLM, saved(tools.llama(**SIZES), folder / "base")
    data = [
        {"input_ids": row, "labels": row} for row in torch.randint(2, 48, (8, 6), generator=torch.Generator()).tolist()
    ]

    def trainer(model):
        return transformers.Trainer(model, tools.arguments(folder / "run", max_steps=2), train_dataset=data)

    def adapted(model):
        torch.manual_seed(0)
        model = peft.prepare_model_for_kbit_training(model)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    for kind in kinds:
        options = quantizing(kind)
        plain = causal.from_pretrained(name, **options)
        stored = saved(plain, folder / kind)
        with autopar.init_sharded():
            base, again = causal.from_pretrained(name, **options), causal.from_pretrained(stored)
            assert not any(type(weight).__module__.startswith("torchao") for weight in base.parameters())
        torch.testing.assert_close(autopar.full_state_dict(again), autopar.full_state_dict(base), rtol=1e-6, atol=0)
        tools.assert_sharded(base)
        assert "Linear" in repr(base)
        plain = adapted(plain)  # DDP cannot broadcast torchao's weights.
        plain._ddp_params_and_buffers_to_ignore = [n for n, p in plain.named_parameters() if not p.requires_grad]
        (theirs := trainer(plain)).train()
        (ours := autopar.attach(trainer(adapted(base)), **tools.OPTIONS)).train()
        tools.assert_same_logs(tools.logs_of(ours), tools.logs_of(theirs))

        ours.save_model(folder / "adapter")
        with mock.patch.object(export, "_save_with_own_method", None):  # That would gather everything.
            ours.model.merge_and_unload().save_pretrained(folder / "merged")
        expected = peft.PeftModel.from_pretrained(causal.from_pretrained(stored), folder / "adapter").merge_and_unload()
        torch.testing.assert_close(values_of(causal.from_pretrained(folder / "merged")), values_of(expected))
        dist.barrier()


def test_a_trainer_adapts_a_quantised_base_from_loading_to_the_merged_export(tmp_path):
    tools.on_job(from_loading_to_export, 2, tmp_path, ["nf4 twice", "int8"])


@mock.patch.object(bnb.nn.modules, "has_avx512bf16", lambda: False)
def use_other_methods(folder):
    causal, name = transformers.AutoModelForCausalLM, saved(tools.llama(**SIZES), folder)
    where = {"target_modules": ["k_proj"]}

    def merged(base, config):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, copy.copy(config))
        return model.get_nb_trainable_parameters(), model.merge_and_unload().dequantize()

    for config in (
        peft.LoraConfig(r=2, init_lora_weights="olora", **where),
        peft.OFTConfig(oft_block_size=4, init_weights=False, **where),
        peft.RoadConfig(group_size=8, init_weights=False, **where),
    ):
        counts, expected = merged(causal.from_pretrained(name, **quantizing("fp4")), config)
        with autopar.init_sharded():
            base = causal.from_pretrained(name, **quantizing("fp4"))
        own_counts, model = merged(base, config)
        tools.assert_sharded(model)
        torch.testing.assert_close(autopar.full_state_dict(model), dict(expected.state_dict()))
        assert own_counts == counts and not model.is_quantized


def test_other_adapters_merge_and_the_base_dequantises_in_shards(tmp_path):
    tools.on_job(use_other_methods, 2, tmp_path)


def load_other_codes(folder):
    def build(kind):
        return nn.Sequential(quantized(kind, 64, 8), nn.Linear(8, 8))

    saver, same, other = (autopar.compile(build(kind), **tools.OPTIONS) for kind in ("nf4", "nf4", "fp4"))
    autopar.save(folder, saver)
    autopar.load(folder, same)
    torch.testing.assert_close(autopar.full_state_dict(same), expected := autopar.full_state_dict(saver))
    for model in (other, build("nf4")):
        before = autopar.to_global(model[0].weight).clone()
        with pytest.raises(autopar.CheckpointError, match=r"quantises '0\.weight' otherwise"):
            autopar.load(folder, model)
        autopar.load(folder, model, strict=False)
        assert torch.equal(autopar.to_global(model[0].weight), before)
        assert torch.equal(autopar.to_global(model[1].weight).cpu(), expected["1.weight"])


def test_a_checkpoint_keeps_its_codes_from_a_model_that_would_read_them_otherwise(tmp_path):
    tools.on_job(load_other_codes, 2, tmp_path)


def refuse_and_plan():
    trained = bnb.nn.Linear8bitLt(8, 8, has_fp16_weights=True)
    for layer, kind in ((trained, "Int8Params"), (quantized("nf4", 7, 8), "Params4bit")):
        model = nn.Sequential(quantized("nf4", 8, 8), layer)
        with pytest.raises(autopar.OptionError, match=f"1.weight is a {kind}"):
            autopar.compile(model)
        assert type(model[0]) is bnb.nn.Linear4bit
    model = nn.Sequential(nn.Linear(4, 512), quantized("nf4", 512, 64))
    plan = autopar.solve(model, "cpu:2", (torch.randn(4, 4),))
    assert plan.params["1.weight"].shape == (64, 1, 272) and type(model[1].weight) is bnb.nn.Params4bit


def test_other_weights_are_refused_by_name_and_planning_changes_nothing():
    tools.on_job(refuse_and_plan, 1)


class Scaled(nn.Parameter):
    def value(self):
        return self * self.gain


class ReadsItsParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = Scaled(torch.randn(8, 8))
        self.weight.gain = torch.rand(8)

    def forward(self, x):
        return (x @ self.weight.value()).square().sum()


def other_frozen_and_special_weights():
    model, plain, x = ReadsItsParameter(), ReadsItsParameter(), torch.randn(4, 8)
    plain.weight.data, plain.weight.gain = model.weight.detach().clone(), model.weight.gain
    model = autopar.compile(model, **tools.OPTIONS)
    for each in (model, plain):
        each(x).backward()
    torch.testing.assert_close(autopar.to_global(model.weight.grad), plain.weight.grad)

    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)).bfloat16()
    model = autopar.compile(model, precision="bf16", **tools.OPTIONS)
    for dtype in (torch.bfloat16, torch.float32):
        model(x).sum().backward()
        assert (model[0].weight.dtype, model[1].weight.dtype) == (dtype, torch.float32)
        model.requires_grad_(True)
    assert model[0].weight.grad.dtype is torch.float32


def test_a_subclass_keeps_its_methods_and_a_frozen_weight_has_no_master_until_it_trains():
    tools.on_job(other_frozen_and_special_weights, 2)
