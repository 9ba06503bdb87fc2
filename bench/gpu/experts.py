"""Twelve blocks of Qwen3-30B-A3B on 4,096 tokens.

Each of our rows says what share of the routed rows the rank's experts computed: 1 is their fair share.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import Qwen3MoeForCausalLM

from autopar.ops.kernels.experts import rounds
from autopar.ops.kernels.experts.dispatch import Dispatch
from bench.gpu import peers, sides
from bench.gpu.setup import RANKS, Case, Row, Setup, Step

QWEN3_30B = dict(
    vocab_size=151936, hidden_size=2048, num_hidden_layers=12, num_attention_heads=32, num_key_value_heads=4,
    head_dim=128, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
    tie_word_embeddings=False,
)  # fmt: skip
TOKENS = 4096


class _Balanced(Setup):
    def trainer(self, model: nn.Module, *args: Any, **kwargs: Any) -> Step:
        """Large embeddings keep tokens apart through random blocks, so that they spread evenly over the experts."""
        step = super().trainer(model, *args, **kwargs)
        with torch.no_grad():
            model.model.embed_tokens.weight.to_local().normal_(std=100)
        return step


class _SplitExperts(nn.Module):
    """Expert parallelism as torchtitan has it. A copy stands in for each all-to-all, as it does for autopar's."""

    def __init__(self, whole: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        self.gate_up, self.down = (
            nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None))
            for weight in (whole.gate_up_proj, whole.down_proj)
        )

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = (weight.to_local().to(x.dtype).mT for weight in (self.gate_up, self.down))
        experts, order = choices.flatten().sort(stable=True)
        counts = experts.new_zeros(RANKS * len(down)).scatter_add(0, experts, torch.ones_like(experts)).view(RANKS, -1)
        tokens, by_expert = order // choices.shape[1], (experts % len(down)).argsort(stable=True)
        rows, ends = _all_to_all(x[tokens], counts)[by_expert], counts.sum(0).cumsum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(rows, gate_up, offs=ends).chunk(2, -1)
        rows = torch.empty_like(rows).index_put((by_expert,), F.grouped_mm(F.silu(gate) * up, down, offs=ends))
        return torch.zeros_like(x).index_add(0, tokens, _all_to_all(rows) * weights.flatten()[order, None])


@torch.compiler.disable
def _all_to_all(rows: Tensor, counts: Tensor | None = None) -> Tensor:
    """The host must read the counts of the first of a layer's two."""
    if counts is not None:
        counts.tolist()
    return rows.clone()


def _split_experts(model: Any, mesh: DeviceMesh) -> set[nn.Parameter]:
    for block in model.model.layers:
        block.mlp.experts = _SplitExperts(block.mlp.experts, mesh)
    return {parameter for block in model.model.layers for parameter in block.mlp.experts.parameters()}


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
    split = partial(peers.fsdp2, split=_split_experts)
    return {
        "experts: FSDP2": (partial(peers.fsdp2, reshard=True), own),
        "experts: FSDP2, split experts": (split, own),
        "experts: FSDP2, split experts, Liger": (partial(split, chunks_loss=True), own),
        "experts: autopar in 30 GiB": (partial(ours, budget_gib=30), own),
        "experts: autopar in fp8": (partial(ours, budget_gib=30, precision="fp8"), own),
    }
