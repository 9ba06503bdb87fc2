"""Mixtures of experts on two CPU ranks, beside PyTorch's and transformers' ways: ``python -m bench.experts``.

The method is that of ``bench.cpu``.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import autopar
from autopar.job.launch import run_ranks
from bench import common
from bench.cpu_peers import PEERS, adamw
from bench.workloads import LanguageModel

_ATTENTION = dict(vocab_size=4096, hidden_size=256, num_hidden_layers=4, num_attention_heads=8, num_key_value_heads=4)
WORKLOADS: dict[str, tuple[str, dict[str, Any], tuple[int, int]]] = {
    "many_experts": (
        "qwen3_moe", dict(num_experts=32, num_experts_per_tok=2, moe_intermediate_size=256, head_dim=32), (8, 128)
    ),
    "few_wide_experts": ("mixtral", dict(num_local_experts=8, num_experts_per_tok=2, intermediate_size=896), (4, 128)),
    "fine_with_shared": (
        "qwen2_moe",
        dict(num_experts=60, num_experts_per_tok=4, moe_intermediate_size=96, shared_expert_intermediate_size=256),
        (8, 128),
    ),
    "biased_and_clamped": (
        "gpt_oss", dict(num_local_experts=16, num_experts_per_tok=4, intermediate_size=256, head_dim=32), (8, 128)
    ),
}  # fmt: skip
TORCH_PEERS = ("DDP", "ZeRO-1", "FSDP2", "FSDP2 kept")
EXPERT_PEER = "transformers EP"
MANUAL = {"zero2": "zero2", "tp": "tp", "ep": autopar.strategies.manual(dp=2, ep=2, zero=2)}
"""autopar's own, whose best shows the solver's share of a gain."""
CHECKED_STEPS = 3
LOSS_TOLERANCE = 2e-4


def build(workload: str) -> tuple[nn.Module, dict[str, Tensor]]:
    name, sizes, shape = WORKLOADS[workload]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **_ATTENTION, **sizes)
    )
    return LanguageModel(model), {"tokens": torch.randint(_ATTENTION["vocab_size"], shape)}


def transformers_own(folder: str, batch: dict[str, Tensor]) -> common.Step:
    """Tokens are dispatched to split experts, and the other weights are under FSDP2."""
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(fsdp_size=2, ep_size=2, ep_implementation="all_to_all")
    model = LanguageModel(transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)).train()
    by_mesh: dict[Any, list[Tensor]] = {}
    for parameter in model.parameters():
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return common.training_step(model, adamw({"params": group} for group in by_mesh.values()), common.own_rows(batch))


def measure(workload: str, folder: str, peers: Sequence[str], rounds: int) -> dict[str, Any]:
    transformers.logging.disable_progress_bar()
    mesh, steps, plans = autopar.init_mesh(), {}, {}
    for side, strategy in {"autopar": "auto", **MANUAL}.items():
        model, batch = build(workload)
        rows = common.own_rows(batch)
        model = autopar.compile(model, mesh, rows, batch="local", strategy=strategy)
        steps[side], plans[side] = common.training_step(model, adamw(model.parameters()), rows), model.plan
    for peer in peers:
        steps[peer] = transformers_own(folder, batch) if peer == EXPERT_PEER else PEERS[peer](*build(workload), mesh)
    plain = build(workload)[0]
    expected = common.losses_of(common.training_step(plain, adamw(plain.parameters()), batch), CHECKED_STEPS)
    del plain
    errors = {side: common.relative_error(common.losses_of(s, CHECKED_STEPS), expected) for side, s in steps.items()}
    seconds = common.alternate(steps, rounds)
    plan = plans["autopar"]
    return {"seconds": seconds, "loss_error": errors, "predicted_s": plan.step_time, "plan": str(plan)}


def cells(workload: str, result: dict[str, Any]) -> list[str]:
    seconds = result["seconds"]
    medians = {side: statistics.median(times) for side, times in seconds.items()}
    groups = (TORCH_PEERS, [EXPERT_PEER], MANUAL)
    best = (min((side for side in medians if side in group), key=medians.__getitem__, default=None) for group in groups)
    ratios = [
        common.describe_ratio(common.paired_ratio(seconds[side], seconds["autopar"])) if side in seconds else ""
        for side in best
    ]
    return [workload, *(f"{s * 1e3:.0f}" for s in (result["predicted_s"], *medians.values())), *ratios]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--peers", nargs="*", choices=[*TORCH_PEERS, EXPERT_PEER], default=[*TORCH_PEERS, EXPERT_PEER])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=common.RESULTS / "experts")
    args = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    results = {}
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            build(workload)[0].lm.save_pretrained(folder)
            given = (workload, folder, args.peers, args.rounds)
            results[workload] = run_ranks(measure, 2, *given, preload=common.PRELOAD)[0]
    common.write_json(args.out / "experts.json", {"workloads": results})
    print("Measured milliseconds a step, and how many times as fast autopar is, with quartiles.")
    header = ["workload", "predicted", "autopar", *MANUAL, *args.peers]
    header += ["over PyTorch's best", f"over {EXPERT_PEER}", "over our best manual"]
    print(common.table(header, [cells(*entry) for entry in results.items()]))
    errors = [(name, *entry) for name, result in results.items() for entry in result["loss_error"].items()]
    if wrong := [f"{side} on {name}" for name, side, error in errors if not error <= LOSS_TOLERANCE]:
        print(f"Losses differ from one process's: {', '.join(wrong)}.")
    return int(bool(wrong))


if __name__ == "__main__":
    raise SystemExit(main())
