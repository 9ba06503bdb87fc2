"""``from_pretrained`` under ``init_sharded`` gives what it gives in one process, and no rank holds the whole."""

import copy
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.frontends.integrations.pretrained import export
from autopar.job.allocator import suit_host_allocator
from autopar.state.checkpoint.files import FileTensor
from autopar.state.parameters import parking
from tests.integrations import tools
from tests.ranks import on_new_ranks

transformers = pytest.importorskip("transformers")
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def saved(model, folder, **options):
    if dist.get_rank() == 0:
        model.save_pretrained(folder, **options)
        tools.tokenizer().save_pretrained(folder)
    dist.barrier()
    return str(folder)


def assert_loaded_alike(load, only_slices=True):
    torch.manual_seed(3)
    whole = load()
    torch.manual_seed(3)
    read, original = [], FileTensor.read

    def counting(tensor, start, out):
        read.append(out.numel())
        original(tensor, start, out)

    with mock.patch.object(FileTensor, "read", counting), autopar.init_sharded():
        model = load()
    tools.assert_sharded(model)
    torch.testing.assert_close(autopar.full_state_dict(model), dict(whole.state_dict()), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(whole.named_buffers()), rtol=0, atol=0)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in whole.parameters()]
    assert not only_slices or 0 < sum(read) <= sum(p.to_local().numel() for p in model.parameters())
    return model


@mock.patch.object(parking, "MIN_PARKED_BYTES", 0)
def load_all_kinds(folder):
    import diffusers
    import peft

    causal, classifier = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
    tied = saved(tools.llama(tie_word_embeddings=True), folder / "tied", max_shard_size="3KB")
    experts = saved(tools.llama(kind="MixtralForCausalLM", **EXPERTS), folder / "experts")

    def resized():
        model = causal.from_pretrained(tied)
        model.resize_token_embeddings(53)
        return model

    model = assert_loaded_alike(lambda: causal.from_pretrained(tied, dtype=torch.bfloat16, device_map="auto"))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_loaded_alike(lambda: causal.from_pretrained(experts, dtype=torch.bfloat16).float())
    assert_loaded_alike(lambda: classifier.from_pretrained(tied, num_labels=5))
    assert_loaded_alike(lambda: causal.from_pretrained(tied, intermediate_size=8, ignore_mismatched_sizes=True))
    assert_loaded_alike(lambda: copy.deepcopy(causal.from_pretrained(tied)))
    assert_loaded_alike(lambda: peft.get_peft_model(causal.from_pretrained(tied), peft.LoraConfig(r=3)))
    adapter = saved(peft.get_peft_model(causal.from_pretrained(tied), peft.LoraConfig(r=3)), folder / "adapter")
    model = assert_loaded_alike(lambda: causal.from_pretrained(adapter))
    with mock.patch.object(export, "gathered", wraps=export.gathered) as gather:
        model.save_pretrained(folder / "again")
    assert gather.call_args.args[0].keys() == {name for name, _ in model.named_parameters() if ".lora_" in name}
    torch.testing.assert_close(*(peft.load_peft_weights(str(path)) for path in (adapter, folder / "again")))
    assert_loaded_alike(resized, only_slices=False)

    with autopar.init_sharded():
        model = causal.from_pretrained(tied)
    torch.manual_seed(3)
    expected = resized().state_dict()
    torch.manual_seed(3)
    model.resize_token_embeddings(53)
    torch.testing.assert_close(autopar.full_state_dict(model), dict(expected))

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(norm_num_groups=2, layers_per_block=1, **blocks)
    for size in ("10GB", "20KB"):
        path = saved(unet, folder / size, max_shard_size=size)
        assert_loaded_alike(lambda path=path: diffusers.UNet2DModel.from_pretrained(path, torch_dtype=torch.float16))

    with pytest.raises(autopar.CheckpointError, match="Keep the files"), autopar.init_sharded():
        model = causal.from_pretrained(experts)
        dist.barrier()
        Path(experts, "model.safetensors").unlink(missing_ok=True)


def test_weights_are_those_of_an_ordinary_load(tmp_path):
    pytest.importorskip("diffusers"), pytest.importorskip("peft")
    tools.on_job(load_all_kinds, 3, tmp_path)


@mock.patch.object(parking, "MIN_PARKED_BYTES", 0)
def train_all_ways(folder):
    import datasets
    import peft
    import trl

    causal, name = transformers.AutoModelForCausalLM, saved(tools.llama(), folder / "base")
    data = datasets.Dataset.from_dict({"text": tools.texts(12)})
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)

    def sft(model, **more):
        args = tools.arguments(folder / "run", trl.SFTConfig, max_steps=2, gradient_checkpointing=False)
        torch.manual_seed(1)
        return trl.SFTTrainer(model, args, train_dataset=data, processing_class=tools.tokenizer(), **more)

    def assert_trains_like(theirs, ours):
        ours.train()
        tools.assert_sharded(ours.model)
        tools.assert_same_logs(tools.logs_of(ours), tools.logs_of(theirs))

    (theirs := sft(name, peft_config=lora)).train()
    torch.manual_seed(dist.get_rank())
    with autopar.init_sharded():
        ours = sft(name, peft_config=lora)
    assert torch.initial_seed() == 42
    assert_trains_like(theirs, autopar.attach(ours, **tools.OPTIONS))
    ours.model.merge_and_unload().save_pretrained(folder / "merged")
    merged = causal.from_pretrained(folder / "merged").state_dict()
    torch.testing.assert_close(merged, theirs.model.merge_and_unload().state_dict(), rtol=1e-4, atol=1e-5)

    config = transformers.AutoConfig.from_pretrained(name)

    def meta():
        with torch.device("meta"):
            return causal.from_config(config)

    def compiled_and_loaded():
        autopar.load(name, model := autopar.compile(meta()))
        return model

    def attached_and_loaded(**more):
        trainer = autopar.attach(sft(meta(), **more), **tools.OPTIONS)
        autopar.load(name, trainer.model)
        return trainer

    assert_trains_like(theirs, autopar.attach(sft(compiled_and_loaded(), peft_config=lora), **tools.OPTIONS))
    (theirs := sft(name)).train()
    assert_trains_like(theirs, autopar.attach(sft(compiled_and_loaded()), **tools.OPTIONS))
    assert_trains_like(theirs, attached_and_loaded())

    name, untied = saved(tools.llama(tie_word_embeddings=True), folder / "tied"), name
    config.tie_word_embeddings = True
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
    theirs, ours = sft(name, peft_config=lora), attached_and_loaded(peft_config=lora)
    first = autopar.full_state_dict(ours.model)
    for key, value in theirs.model.state_dict().items():
        is_drawn = ".lora_" in key and value.any()
        assert 0.5 < first[key].std() / value.std() < 2 if is_drawn else torch.equal(first[key], value), key
    theirs.model.load_state_dict(first)
    theirs.train()
    assert_trains_like(theirs, ours)

    pairs = {key: tools.texts(8, seed, 6) for seed, key in enumerate(("prompt", "chosen", "rejected"))}

    def dpo(model=untied):
        args = tools.arguments(folder / "run", trl.DPOConfig, max_steps=2, gradient_checkpointing=False)
        return trl.DPOTrainer(model, args=args, train_dataset=datasets.Dataset.from_dict(pairs))

    (theirs := dpo()).train()
    with autopar.init_sharded():
        ours = dpo()
        model = causal.from_pretrained(untied)
    tools.assert_sharded(ours.ref_model)
    tools.assert_sharded(dpo(model).ref_model)
    assert all(type(parameter) is torch.nn.Parameter for parameter in dpo().ref_model.parameters())
    assert_trains_like(theirs, autopar.attach(ours, **tools.OPTIONS))


def test_trainers_take_a_model_by_name_and_a_meta_model(tmp_path):
    pytest.importorskip("trl"), pytest.importorskip("peft")
    tools.on_job(train_all_ways, 2, tmp_path)


def test_a_trainer_that_is_imported_later_takes_a_meta_model(tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/trainer.py").write_text("class Trainer:\n def _move_model_to_device(*_): print('moved')")
    script = """
import sys, autopar, types
from transformers.trainer import Trainer
for is_meta in (True, False):
    model = types.SimpleNamespace(parameters=lambda: [types.SimpleNamespace(is_meta=is_meta)])
    Trainer()._move_model_to_device(model, "cpu")
assert "torch" not in sys.modules and not any("autopar" in type(finder).__module__ for finder in sys.meta_path)
"""
    paths = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", script], env=paths, text=True) == "moved\n"


def peak_rise(work):
    """Of this process's resident memory, in bytes."""

    def kilobytes(key):
        return next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if key in line)

    Path("/proc/self/clear_refs").write_text("5")
    before, result = kilobytes("VmRSS"), work()
    return (kilobytes("VmHWM") - before) * 1024, result


def measure_peaks(folder):
    import peft

    def load(name, **options):
        with autopar.init_sharded():
            return transformers.AutoModelForCausalLM.from_pretrained(folder / name, **options)

    def run(name):
        model = load(name)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
        args = tools.arguments(folder / "run")
        trainer = autopar.attach(transformers.Trainer(model, args), strategy="zero3", cluster="cpu:4")
        trainer.model.merge_and_unload().save_pretrained(folder / f"merged {name}")

    os.environ.update(tools.OFFLINE, MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", OMP_NUM_THREADS="1")
    int8 = {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    run("small"), load("small", **int8)
    suit_host_allocator(peak_bytes=1 << 30, budget_bytes=0)  # Free memory at once, as for weights of a real size.
    return peak_rise(lambda: run("large"))[0], peak_rise(lambda: load("large", **int8))[0]


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's peak memory")
def test_no_rank_holds_the_model_from_loading_to_the_merged_export(tmp_path):
    pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    tools.llama().save_pretrained(tmp_path / "small")
    model = tools.llama(hidden_size=512, intermediate_size=1024, num_hidden_layers=8)
    model.save_pretrained(tmp_path / "large")
    size_bytes = sum(parameter.nbytes for parameter in model.parameters())
    plain, quantized = (
        max(rises) / size_bytes for rises in zip(*on_new_ranks(measure_peaks, 4, tmp_path), strict=True)
    )
    assert plain < 0.55 and quantized < 0.25  # The whole model in int8 is a quarter.
