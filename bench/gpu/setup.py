"""What the sides of the GPU benchmark share: the cases, the one-rank job, and how a step is measured."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaForCausalLM, Qwen3ForCausalLM, ViTForImageClassification

from bench.configs import LLAMA_3_8B

RANKS = 8
GIB = 2**30
WARM_UP_STEPS = 3

QWEN3_1_7B = dict(
    vocab_size=151936, hidden_size=2048, intermediate_size=6144, num_hidden_layers=28, num_attention_heads=16,
    num_key_value_heads=8, head_dim=128, tie_word_embeddings=True,
)  # fmt: skip
VIT_L = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16, num_labels=1000)
TOY = dict(vocab_size=256, hidden_size=64, intermediate_size=128, num_attention_heads=8, num_hidden_layers=2)

Step = Callable[[], Tensor]
Row = dict[str, Any]
Turn = Callable[[], tuple[Step, Callable[[], Row]]]
"""Makes a training step, and what to ask after it has been measured."""


class Case(NamedTuple):
    model: Any
    sizes: dict[str, Any]
    rows: int
    tokens: int | None = None
    """``None`` for pictures."""


CASES = {
    "llama-8b": Case(LlamaForCausalLM, LLAMA_3_8B, 1, 4096),
    "qwen3-2x4096": Case(Qwen3ForCausalLM, QWEN3_1_7B, 2, 4096),
    "qwen3-1x512": Case(Qwen3ForCausalLM, QWEN3_1_7B, 1, 512),
    "vit-l": Case(ViTForImageClassification, VIT_L, 64),
}


class Timing(NamedTuple):
    """One step. The allocator's figures are 0 on a CPU."""

    seconds: float
    queued_s: float
    """When the host had launched all its work."""
    peak_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class Setup:
    case: Case
    layers: int | None
    """In place of the model's own number."""
    steps: int
    toy: bool
    only_compiles: bool = field(default=False, kw_only=True)
    """It fills the compilers' caches while others use the card, so nothing is worth measuring."""

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

    def join(self) -> DeviceMesh:
        """Become rank 0 of a job whose collectives return local data."""
        if not dist.is_initialized():
            dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
        return init_device_mesh(self.device.type, (RANKS,))

    def build(self) -> nn.Module:
        """The model with fp32 meta weights and real rotary tables."""
        sizes = (
            self.case.sizes | (TOY if self.toy else {}) | ({"num_hidden_layers": self.layers} if self.layers else {})
        )
        config = self.case.model.config_class(**sizes, use_cache=False)
        with torch.device("meta"):
            model = self.case.model(config)
        if self.case.tokens:
            model.model.rotary_emb = type(model.model.rotary_emb)(config).to(self.device)
        return model

    def batch(self, config: Any) -> dict[str, Tensor]:
        rows, tokens = (1, 32) if self.toy else (self.case.rows, self.case.tokens)
        with self.device:
            if self.case.tokens:
                return dict.fromkeys(("input_ids", "labels"), torch.randint(config.vocab_size, (rows, tokens)))
            pictures = torch.randn(rows, 3, 224, 224, dtype=torch.bfloat16)
            return {"pixel_values": pictures, "labels": torch.randint(config.num_labels, (rows,))}

    def trainer(
        self, model: nn.Module, after_step: Callable[[], Any] = lambda: None, is_captured: bool = False
    ) -> Step:
        """Fill this rank's shards and return a training step on random data, which arrives in new tensors each time."""
        torch.manual_seed(0)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
                local.normal_(std=0.02) if parameter.ndim > 1 else local.fill_(float("bias" not in name))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True, capturable=is_captured)
        batch = self.batch(model.config)

        def step() -> Tensor:
            loss = model(**{name: x.clone() for name, x in batch.items()}).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()
            return loss.detach()

        return step

    def timed(self, step: Step) -> Timing:
        is_cuda = self.device.type == "cuda"
        if is_cuda:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = step()
        queued_s = time.perf_counter() - start
        if is_cuda:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        if loss.isnan():
            raise FloatingPointError("The loss is NaN, and kernels run faster on NaNs than on real data.")
        memory = torch.cuda.memory_stats() if is_cuda else {}
        return Timing(seconds, queued_s, *(memory.get(f"{k}_bytes.all.peak", 0) for k in ("allocated", "reserved")))

    def measure(self, step: Step) -> Row:
        """Steady-state figures. The host waits for the device after each step, as a loop that logs its loss does."""
        warm_up = [self.timed(step) for _ in range(WARM_UP_STEPS)]
        gc.collect()
        timings = [self.timed(step) for _ in range(self.steps)]
        return dict(
            device=torch.cuda.get_device_name() if self.device.type == "cuda" else "CPU",
            step_s=statistics.median(timing.seconds for timing in timings),
            host_s=statistics.median(timing.queued_s for timing in timings),
            peak_bytes=max(timing.peak_bytes for timing in timings),
            reserved_bytes=timings[-1].reserved_bytes,
            seconds_with_warm_up=[round(timing.seconds, 4) for timing in (*warm_up, *timings)],
        )

    def kernels(self, step: Step) -> Row:
        """From a profile of one step: how long the device was at work, and on what."""
        if self.device.type != "cuda":
            return {}
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            self.timed(step)
        events = [e for e in profiler.profiler.kineto_results.events() if e.device_type().name == "CUDA"]
        busy_ns = end = 0
        totals: dict[str, list[int]] = {}
        for event in sorted(events, key=lambda event: event.start_ns()):
            busy_ns += max(event.end_ns() - max(event.start_ns(), end), 0)
            end = max(end, event.end_ns())
            total = totals.setdefault(event.name()[:150], [0, 0])
            total[:] = total[0] + event.duration_ns(), total[1] + 1
        top = sorted(totals.items(), key=lambda item: item[1], reverse=True)[:45]
        lines = [f"{ns / 1e6:8.2f} ms {count:5} x {name}" for name, (ns, count) in top]
        return {"kernels_s": busy_ns / 1e9, "kernels": len(events), "profile": lines}
