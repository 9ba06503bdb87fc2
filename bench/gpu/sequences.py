"""Windows, padding and packed documents."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Gemma3ForCausalLM, Qwen3ForCausalLM

from bench.gpu.peers import fsdp2
from bench.gpu.setup import QWEN3_1_7B, Case, Setup
from bench.gpu.sides import Job, ours

GEMMA_3_4B = dict(
    vocab_size=262208, hidden_size=2560, intermediate_size=10240, num_hidden_layers=12, num_attention_heads=8,
    num_key_value_heads=4, head_dim=256, sliding_window=1024,
)  # fmt: skip
LENGTHS = [2048, 720, 1360, 480, 1760, 1040, 800, 1520]
DOCUMENTS = [400, 1680, 1040, 2000, 1240, 1832, 1520, 360, 2048, 800, 1864, 1600]
CASES = {
    "window": Case(Gemma3ForCausalLM, GEMMA_3_4B, 1, 8192),
    "padded": Case(Qwen3ForCausalLM, QWEN3_1_7B, len(LENGTHS), max(LENGTHS)),
    "packed": Case(Qwen3ForCausalLM, QWEN3_1_7B, 1, sum(DOCUMENTS)),
}
PEER_ATTENTION = {"window": ["flex_attention"], "padded": ["flex_attention", "sdpa"], "packed": []}


@dataclass(frozen=True)
class SequenceSetup(Setup):
    name: str
    attention: str = "sdpa"

    def build(self) -> nn.Module:
        """However few layers there are, the last has no window, so that both kinds are compiled early."""
        count = self.layers or self.case.sizes["num_hidden_layers"]
        kinds = ["sliding_attention" if (count - 1 - layer) % 6 else "full_attention" for layer in range(count)]
        sizes = self.case.sizes | ({"layer_types": kinds} if self.name == "window" else {})
        model = Setup(self.case._replace(sizes=sizes), count, self.steps, self.toy).build()
        model.set_attn_implementation(self.attention)
        if self.name == "window":
            model.model.embed_tokens.embed_scale = torch.tensor(model.config.hidden_size**0.5, device=self.device)
        return model

    def batch(self, config: Any) -> dict[str, Tensor]:
        """Every token has a label, except padding and the first of a document."""
        with self.device:
            tokens = torch.randint(config.vocab_size, self.case[2:])
            if self.name == "padded":
                mask = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).long()
                return {"input_ids": tokens, "labels": tokens.masked_fill(mask == 0, -100), "attention_mask": mask}
            if self.name == "packed":
                places = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
                return {"input_ids": tokens, "labels": tokens.masked_fill(places == 0, -100), "position_ids": places}
        return {"input_ids": tokens, "labels": tokens}


def jobs(setup: Setup) -> dict[str, Job]:
    found: dict[str, Job] = {}
    for name, case in CASES.items():
        own = partial(SequenceSetup, case, setup.layers, setup.steps, setup.toy, name)
        for attention in PEER_ATTENTION[name]:
            found[f"{name}: FSDP2 {attention}"] = fsdp2, own(attention)
            found[f"{name}: FSDP2 {attention}, Liger"] = partial(fsdp2, chunks_loss=True), own(attention)
        found[f"{name}: autopar"] = ours, own()
    return found
