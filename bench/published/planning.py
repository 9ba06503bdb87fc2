"""Plan a published run as ``autopar.solve`` does. Runs of one model and batch share their trace."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn

import autopar
from autopar import planner
from autopar.ir.graph import Joint
from autopar.plan.options import parse_options
from bench.published.runs import Run
from bench.traced import on_trace

SCHEDULES = {
    "none": "1f1b",
    "1f1b": "1f1b",
    "gpipe": "gpipe",
    "interleaved_1f1b": "interleaved",
    "v_half": "interleaved",
    "zb_1p": "zero-bubble",
    "zb_2p": "zero-bubble",
    "zb_v": "zero-bubble",
}
"""The nearest that autopar has."""
PRECISIONS = {"bf16": "bf16", "fp16": "fp16", "fp8_tensorwise": "fp8", "fp8_rowwise": "fp8-rowwise"}
AMPLE = "1000TiB"
"""A run that does not fit is planned as it was set up, to see by how much it misses."""
_TRACED = (
    *("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab", "mlp", "tied", "experts", "top_k"),
    *("expert_ffn", "seq_len", "global_batch", "precision"),
)


def solve(run: Run) -> autopar.Plan:
    hardware, chosen = cluster(run), parse_options(options(_with_expert_tensor_degree(run)))
    return planner.make_plan(_trace(trace_key(run)), hardware.shape, hardware, chosen, model_name=run.id)


def trace_key(run: Run) -> tuple[tuple[str, Any], ...]:
    return tuple(_with_expert_tensor_degree(run).model_dump(include=set(_TRACED)).items())


@functools.lru_cache(maxsize=1)
def _trace(key: tuple[tuple[str, Any], ...]) -> Joint:
    run = Run.model_construct(**dict(key))
    with torch.device("meta"):
        model, tokens = build(run), torch.zeros(run.global_batch, run.seq_len, dtype=torch.long)
    return on_trace(
        model, "cpu:1", {"input_ids": tokens, "labels": tokens}, _numbers(run), lambda joint, *_, **__: joint
    )


def _numbers(run: Run) -> dict[str, Any]:
    precision = PRECISIONS.get(run.precision, "fp8" if "fp8" in run.precision else run.precision)
    return {"precision": precision, "outputs": ["loss"]}


def _with_expert_tensor_degree(run: Run) -> Run:
    """Where ``tp`` splits the experts too, ``ep`` lies outside it, and one copy of them spans ``ep * tp`` ranks.

    Too few experts for those are cut along their width. A slice is an expert that gets all the tokens of the whole.
    """
    if not run.splits_experts_by_tp:
        return run
    cuts = run.expert_cuts
    sizes = {"experts": run.experts * cuts, "top_k": run.top_k * cuts, "expert_ffn": run.expert_ffn // cuts}
    return run.model_copy(update={"ep": run.ep * run.tp, **sizes})


def options(run: Run) -> dict[str, Any]:
    if run.schedule not in SCHEDULES:
        raise autopar.OptionError(f"The schedule {run.schedule!r} is none of {', '.join(SCHEDULES)}.")
    degrees = autopar.strategies.manual(
        **run.model_dump(include={"dp", "tp", "pp", "cp", "ep", "zero", "sequence_parallel"}),
        microbatches=run.microbatches,
        schedule=SCHEDULES[run.schedule],
        virtual_stages=run.virtual_stages if run.pp > 1 else 1,
    )
    return _numbers(run) | {
        "strategy": "hsdp" if run.is_hsdp and run.dp == run.gpus else degrees,
        "recompute": {"none": False, "selective": "selective", "full": True}[run.recompute],
        "offload": False,
        "cuda_graphs": False,
        "memory": AMPLE,
    }


def cluster(run: Run) -> autopar.Cluster:
    """The preset that the GPU's name starts with, as in ``A100-40GB``."""
    name, size = run.gpu.partition("-")[0], re.search(r"([0-9]+)gb", run.gpu.partition("-")[2])
    name = "a100-40gb" if name == "a100" and size and size[1] == "40" else name
    hosts, rest = divmod(run.gpus, run.gpus_per_host)
    shape = (hosts, run.gpus_per_host) if hosts > 1 and not rest else (run.gpus,)
    preset = autopar.Cluster.preset(name, shape, run.network_gbps, memory=size and f"{size[1]}GiB")
    if name == "h100" and "hbm2e" in run.gpu:
        # Meta's cards: 2.4 TB/s, and held to 500 W, which costs about a fifth of the arithmetic.
        slower = {kind: _scaled(getattr(preset.kernels, kind), 0.8) for kind in ("matmul", "attention")}
        kernels = replace(preset.kernels, memory_bandwidth=preset.memory_bandwidth * 2.4 / 3.35, **slower)
        preset = replace(preset, kernels=kernels)
    return replace(preset, launches_in_order=False)  # NCCL's default, which the published software keeps.


def build(run: Run) -> nn.Module:
    """A Hugging Face model with the row's sizes."""
    sizes = {
        "num_hidden_layers": run.layers,
        "hidden_size": run.hidden,
        "num_attention_heads": run.heads,
        "num_key_value_heads": run.kv_heads,
        "head_dim": run.head_dim,
        "vocab_size": run.vocab,
        "tie_word_embeddings": run.tied,
        "max_position_embeddings": run.seq_len,
        "use_cache": False,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if run.experts and run.ffn:
        widths = {"moe_intermediate_size": run.expert_ffn, "shared_expert_intermediate_size": run.ffn}
        config = transformers.Qwen2MoeConfig(**sizes, **widths, num_experts=run.experts, num_experts_per_tok=run.top_k)
    elif run.experts:
        routing = {"num_local_experts": run.experts, "num_experts_per_tok": run.top_k}
        config = transformers.MixtralConfig(**sizes, **routing, intermediate_size=run.expert_ffn)
    elif run.mlp == "gelu":
        config = transformers.Starcoder2Config(**sizes, intermediate_size=run.ffn, use_bias=False)
    else:
        config = transformers.LlamaConfig(**sizes, intermediate_size=run.ffn)
    return transformers.AutoModelForCausalLM.from_config(config)


def _scaled(rates: Any, factor: float) -> Any:
    return replace(rates, **{dtype: rate and rate * factor for dtype, rate in vars(rates).items()})
