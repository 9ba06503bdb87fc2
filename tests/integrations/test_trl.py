import importlib.util
from functools import partial

import pytest
import torch.distributed as dist

from tests.integrations.tools import arguments, assert_sharded, beside_ddp, llama, on_job, texts, tokenizer

pytestmark = pytest.mark.skipif(importlib.util.find_spec("trl") is None, reason="needs trl")


def saved_model(folder):
    if dist.get_rank() == 0:
        llama().save_pretrained(folder / "base")
    dist.barrier()
    return str(folder / "base")


def assert_compiled_whole(model):
    """With its head, and not again at each step."""
    assert not model._context.has_run_python and len(model.plans) <= 4


def sft(folder, lora=False, tolerance=1e-4, model=llama, bonus=0.0, **settings):
    import datasets
    import peft
    import trl

    data = datasets.Dataset.from_dict({"text": texts(64)})
    settings = {"gradient_accumulation_steps": 2, "pad_to_multiple_of": None, "max_length": 24, **settings}

    class Exploring(trl.SFTTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            found = model(**inputs, fused_lm_head=True, use_cache=False, num_items_in_batch=7)
            return found.loss - bonus * found.entropy.square().sum()

    def make(name):
        adapters = peft.LoraConfig(r=2, target_modules="all-linear") if lora else None
        args = arguments(folder / name, trl.SFTConfig, eval_strategy="steps", eval_steps=3, **settings)
        held_out = data.select(range(8))
        kind = Exploring if bonus else trl.SFTTrainer
        return kind(model(), args, None, data, held_out, tokenizer(), peft_config=adapters)

    ours, _ = beside_ddp(make, tolerance)
    assert_compiled_whole(ours.model_wrapped)
    assert "packing" in settings or "padding_free" in settings or "widths" in ours.model_wrapped.plans[0].decisions


def reward(folder):
    import datasets
    import trl

    data = datasets.Dataset.from_dict({name: texts(16, seed) for seed, name in enumerate(("chosen", "rejected"))})

    def make(name):
        model = llama(kind="LlamaForSequenceClassification", num_labels=1)
        return trl.RewardTrainer(model, arguments(folder / name, trl.RewardConfig), None, data, None, tokenizer())

    ours = beside_ddp(make)[0].model_wrapped
    assert_compiled_whole(ours)
    assert "widths" in ours.plan.decisions


def dpo(folder, lora=False, **settings):
    import datasets
    import peft
    import trl

    base = saved_model(folder)
    columns = {name: texts(32, seed, 7) for seed, name in enumerate(("prompt", "chosen", "rejected"))}

    def make(name):
        adapters = peft.LoraConfig(r=2) if lora else None
        args = arguments(folder / name, trl.DPOConfig, gradient_accumulation_steps=2, **settings)
        model, data = type(llama()).from_pretrained(base), datasets.Dataset.from_dict(columns)
        return trl.DPOTrainer(model, None, args, train_dataset=data, processing_class=tokenizer(), peft_config=adapters)

    ours, _ = beside_ddp(make)
    assert_compiled_whole(ours.model_wrapped)
    if not lora:
        assert_sharded(ours.ref_model)


def grpo(folder, **settings):
    import datasets
    import trl

    base = saved_model(folder)

    def odd_tokens(completion_ids, **_):
        return [float(sum(token % 2 for token in tokens)) for tokens in completion_ids]

    def make(name):
        sampling = {
            "num_generations": 2,
            "max_completion_length": 8,
            "generation_kwargs": {"eos_token_id": [1, 2, 3, 4]},
        }
        args = arguments(folder / name, trl.GRPOConfig, beta=0.1, **sampling, **settings)
        data = datasets.Dataset.from_dict({"prompt": texts(16, 0, 7)})
        return trl.GRPOTrainer(base, odd_tokens, args, data, processing_class=tokenizer())

    beside_ddp(make)


def run(cases, folder):
    for number, (case, settings) in enumerate(cases):
        case(folder / str(number), **settings)


def test_sft_with_and_without_packing_dpo_and_grpo_log_what_ddp_logs(tmp_path):
    on_job(run, 2, [(sft, {}), (sft, {"packing": True}), (dpo, {"use_weighting": True}), (grpo, {})], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        (sft, {"lora": True}),
        (sft, {"model": partial(llama, kind="MixtralForCausalLM", num_local_experts=3, router_aux_loss_coef=0.3)}),
        (
            sft,
            {"model": partial(llama, kind="Gemma2ForCausalLM", head_dim=8, final_logit_softcapping=2.0), "bonus": 0.1},
        ),
        (reward, {}),
        (sft, {"padding_free": True, "max_length": None}),
        (sft, {"bf16": True, "learning_rate": 0.01, "tolerance": 5e-2}),
        (dpo, {"lora": True}),
        (dpo, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        (grpo, {"gradient_accumulation_steps": 2}),
    ],
)
def test_other_settings(case, tmp_path):
    on_job(run, 2, [case], tmp_path)
