"""Adapters of rank 16 on a frozen Llama that one GPU cannot hold: ``python -m bench.gpu.adapters 70b-nf4``.

The targets are for an H100 with a host of 128 GiB. Weights are random, and an NF4 base is random codes.
"""

from __future__ import annotations

import argparse
import gc
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import peft
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from transformers import LlamaForCausalLM

import autopar
from autopar.frontends.cli.adapters import quantize_bases
from autopar.frontends.integrations.quantized.layers import QuantizedLinear
from autopar.ops.kernels import quantized
from bench.configs import LLAMA_3_8B, LLAMA_3_70B
from bench.gpu.setup import GIB, TOY, Case, Row, Setup, Step


class Job(NamedTuple):
    case: Case
    memory_gib: float
    target: str
    is_quantized: bool = False
    card_gib: float = 72
    """The default budget on an H100."""
    host_gib: float = 108
    """That on a host of 128 GiB."""


_LARGE = Case(LlamaForCausalLM, LLAMA_3_70B, 4, 2048)
_LONG = Case(LlamaForCausalLM, LLAMA_3_8B | {"max_position_embeddings": 131072}, 1, 131072)
JOBS = {
    "70b": Job(_LARGE, 72, "1,200 tokens/s"),
    "70b-nf4": Job(_LARGE, 44, "1,200 tokens/s", is_quantized=True),
    "8b-long": Job(_LONG, 22, "0.85 of the speed with the whole card"),
}


def build(job: Job, setup: Setup) -> Any:
    base: Any = setup.build()
    for parameter in base.parameters():
        parameter.data = parameter.data.bfloat16()
    with torch.device("meta"):
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    if job.is_quantized:
        quantize_bases(model, "nf4")
    return model


@torch.no_grad()
def fill(model: nn.Module, device: torch.device) -> None:
    """Values are drawn on the device, which is faster than the host."""
    for layer in model.modules():
        for parameter in layer.parameters(recurse=False):
            if isinstance(layer, QuantizedLinear):
                records, sections = parameter.shape[0] * parameter.shape[1], quantized.parse(layer.encoding).sections
                codes, _, scales = (
                    torch.randint(256, (records, n), dtype=torch.uint8, device=device) for n in sections
                )
                floats = [torch.full((records,), value, device=device) for value in (0.005, 0.02)]
                values = quantized.join(len(parameter), codes, floats, scales)
            else:
                values = torch.randn(parameter.shape, device=device) * 0.02 + (parameter.ndim == 1)
            parameter.to_local().copy_(values)
            torch.autograd.graph.increment_version(parameter)


def measure(setup: Setup, step: Step) -> Row:
    """A step takes seconds, so a few are enough."""
    timings = [setup.timed(step) for _ in range(setup.steps)]
    return dict(step_s=statistics.median(t.seconds for t in timings), peak_bytes=max(t.peak_bytes for t in timings))


def run(job: Job, setup: Setup, side: str, is_verbose: bool) -> str:
    mesh, model = autopar.init_mesh(), build(job, setup)
    batch = setup.batch(model.config)
    if side == "FSDP2 offload":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for module in (*model.base_model.model.model.layers, model):
            fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda"))
        for layer in model.modules():
            if not any(True for _ in layer.buffers(recurse=False)):
                layer.to_empty(device="cpu", recurse=False)
    else:
        memory = int((job.memory_gib if side == "autopar" else job.card_gib) * GIB)
        options = dict(precision="bf16", memory=memory, host_memory=int(job.host_gib * GIB), outputs=["loss"])
        model = autopar.compile(model, mesh, batch, **options)
        if is_verbose:
            print(model.plan, flush=True)
    fill(model, setup.device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6, fused=True)

    def step() -> torch.Tensor:
        with torch.autocast(setup.device.type, torch.bfloat16, enabled=side == "FSDP2 offload"):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    setup.timed(step)
    row = measure(setup, step)
    if is_verbose:
        print(*setup.kernels(step).get("profile", ()), sep="\n")
    speed = batch["input_ids"].numel() / row["step_s"]
    return f"{speed:,.0f} tokens/s, {row['step_s']:.2f} s a step, in {row['peak_bytes'] / GIB:.1f} GiB"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--fsdp", action="store_true", help="also FSDP2's offload, whose host must hold all weights")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--memory", type=float, help="the budget in GiB, in place of the job's")
    parser.add_argument("--card", type=float, default=Job._field_defaults["card_gib"], help="GiB of the whole card")
    parser.add_argument("--host", type=float, default=Job._field_defaults["host_gib"], help="the host's budget in GiB")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--verbose", action="store_true", help="also print the plan, and a step's kernels")
    parser.add_argument("--toy", action="store_true", help=f"a width of {TOY['hidden_size']}, to try the script")
    args = parser.parse_args(argv)
    job = JOBS[args.job]._replace(
        memory_gib=args.memory or JOBS[args.job].memory_gib, card_gib=args.card, host_gib=args.host
    )
    if args.fsdp and job.is_quantized:
        parser.error("--fsdp needs a base in bf16.")
    for side in ("autopar", *["whole card"] * (job.case is _LONG), *["FSDP2 offload"] * args.fsdp):
        try:
            result = run(job, Setup(job.case, args.layers, args.steps, args.toy), side, args.verbose)
        except (autopar.InfeasibleError, torch.OutOfMemoryError) as error:
            result = f"does not fit. {error}"
        print(f"{side}: {result}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    print(f"Target in {JOBS[args.job].memory_gib} GiB: {job.target}")


if __name__ == "__main__":
    main()
