"""Twelve blocks of Qwen3-30B-A3B on 4,096 tokens.

Each of our rows says what share of the routed rows the rank's experts computed: 1 is their fair share.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import Qwen3MoeForCausalLM

from autopar.ops.kernels.experts import rounds
from autopar.ops.kernels.experts.dispatch import Dispatch
from bench.gpu import sides
from bench.gpu.setup import Case, Row, Setup, Step

QWEN3_30B = dict(
    vocab_size=151936, hidden_size=2048, num_hidden_layers=12, num_attention_heads=32, num_key_value_heads=4,
    head_dim=128, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
    tie_word_embeddings=False,
)  # fmt: skip
TOKENS = 4096


class _Balanced(Setup):
    def trainer(self, model: nn.Module, *args: Any) -> Step:
        """Large embeddings keep tokens apart through random blocks, so that they spread evenly over the experts."""
        step = super().trainer(model, *args)
        with torch.no_grad():
            model.get_input_embeddings().weight.to_local().normal_(std=100)
        return step


def ours(setup: Setup, **options: Any) -> sides.Turn:
    inner = sides.ours(setup, **options)

    def turn() -> tuple[Step, Callable[[], Row]]:
        step, facts = inner()
        return step, lambda: facts() | _shares(step)

    return turn


def _shares(step: Step) -> Row:
    rounds_made, plan_dispatch = list[Dispatch](), rounds.plan_dispatch

    def noted(*args: Any) -> Dispatch:
        rounds_made.append(plan_dispatch(*args))
        return rounds_made[-1]

    with patch.object(rounds, "plan_dispatch", noted):
        step()
    fair = TOKENS * QWEN3_30B["num_experts_per_tok"]
    return {"shares": [round(route.rows / fair, 2) for route in rounds_made]}


def jobs(setup: Setup) -> dict[str, sides.Job]:
    sizes = QWEN3_30B | ({"moe_intermediate_size": 8} if setup.toy else {})
    own = _Balanced(Case(Qwen3MoeForCausalLM, sizes, 1, TOKENS), setup.layers, setup.steps, setup.toy)
    return {
        "experts: FSDP2": (sides.fsdp2, own),
        "experts: autopar in 30 GiB": (partial(ours, budget_gib=30), own),
        "experts: autopar in fp8": (partial(ours, budget_gib=30, precision="fp8"), own),
    }
