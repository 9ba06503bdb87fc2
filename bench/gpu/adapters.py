"""Adapters of rank 16 on a frozen Llama that one GPU cannot hold: ``python -m bench.gpu.adapters 70b-nf4``.

The targets are for an H100 with a host of 128 GiB. Weights are random, and an NF4 base is random codes.
A side runs in the job's ``budget``, with the whole ``card``, or under ``fsdp``'s offload, which fits only with fewer
``--layers``: it keeps all weights on the host, and all layers' inputs and the logits on the card.
"""

from __future__ import annotations

import argparse
import gc
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import peft
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from transformers import LlamaForCausalLM

import autopar
from autopar.frontends.cli.adapters import quantize_bases
from autopar.frontends.integrations.quantized.layers import QuantizedLinear
from autopar.job.comm.activations import PAGE_BYTES, HostPages
from autopar.job.comm.communicator import Comm
from autopar.ops.kernels import quantized
from bench.configs import LLAMA_3_8B, LLAMA_3_70B
from bench.gpu.setup import GIB, TOY, Case, Setup, Step, Timing


class Job(NamedTuple):
    case: Case
    memory_gib: float
    target: str
    is_quantized: bool = False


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
                values = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
                values.normal_(float(parameter.ndim == 1), 0.02)
            parameter.to_local().copy_(values)
            torch.autograd.graph.increment_version(parameter)
            del values


def pin_pages(model: Any) -> None:
    """A first step would pin the pages for its activations, which takes a good part of a step."""
    comm = Comm.of(model.mesh)
    page = torch.empty(PAGE_BYTES, dtype=torch.uint8, device=comm.device)
    count = math.ceil(model.plan.offloaded["activations"] / PAGE_BYTES)
    for transfer in [HostPages.of(comm.device).store(comm, page) for _ in range(count)]:
        transfer.wait()


def with_fsdp(model: Any, mesh: DeviceMesh) -> Any:
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda"))
    for layer in model.modules():
        if not any(True for _ in layer.buffers(recurse=False)):
            layer.to_empty(device="cpu", recurse=False)
    return model


def trainer(model: Any, mesh: DeviceMesh, batch: dict[str, torch.Tensor], plan: autopar.Plan | None) -> Step:
    """Gives the weights memory and values. Without a plan, FSDP2 runs the model."""
    device = batch["input_ids"].device
    model = autopar.compile(model, mesh, batch, plan=plan) if plan else with_fsdp(model, mesh)
    fill(model, device)
    if plan:
        pin_pages(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6, fused=True)

    def step() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=plan is None):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(setup: Setup, step: Step) -> list[Timing]:
    return [setup.timed(step) for _ in range(setup.steps)]


def run(job: Job, side: str, args: argparse.Namespace) -> str:
    setup, mesh = Setup(job.case, args.layers, args.steps, args.toy), autopar.init_mesh()
    model, plan = build(job, setup), None
    batch = setup.batch(model.config)
    memory = int((args.card if side == "card" else args.memory or job.memory_gib) * GIB)
    if side != "fsdp":
        budgets = dict(memory=memory, host_memory=int(args.host * GIB), cluster=args.cluster)
        plan = autopar.solve(model, mesh, batch, precision="bf16", outputs=["loss"], **budgets)
        print(plan if args.verbose else f"{side}: predicted {plan.step_time:.2f} s a step", flush=True)
    step = trainer(model, mesh, batch, plan)
    for _ in range(args.warm_up):
        setup.timed(step)
    timings = measure(setup, step)
    if args.verbose:
        print(*setup.kernels(step).get("profile", ()), sep="\n")
    step_s = statistics.median(timing.seconds for timing in timings)
    peak_gib, reserved_gib = max(t.peak_bytes for t in timings) / GIB, max(t.reserved_bytes for t in timings) / GIB
    speed = batch["input_ids"].numel() / step_s
    return f"{speed:,.0f} tokens/s, {step_s:.2f} s a step, in {peak_gib:.1f} GiB ({reserved_gib:.1f} reserved)"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--sides", nargs="+", choices=("budget", "card", "fsdp"), help="by default the target's")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--memory", type=float, help="the budget in GiB, in place of the job's")
    parser.add_argument("--card", type=float, default=72, help="the whole card's budget in GiB; by default an H100's")
    parser.add_argument("--host", type=float, default=108, help="the host's; by default that on a host of 128 GiB")
    parser.add_argument("--cluster", help="a preset or a file, in place of measuring the card and the plan's kernels")
    parser.add_argument("--warm-up", type=int, default=1, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--verbose", action="store_true", help="also print the plan, and a step's kernels")
    parser.add_argument("--toy", action="store_true", help=f"a width of {TOY['hidden_size']}, to try the script")
    args = parser.parse_args(argv)
    job = JOBS[args.job]
    sides = args.sides or ["budget", *["card"] * (job.case is _LONG)]
    if "fsdp" in sides and job.is_quantized:
        parser.error("FSDP2 needs a base in bf16.")
    for side in sides:
        try:
            result = run(job, side, args)
        except (autopar.InfeasibleError, torch.OutOfMemoryError) as error:
            result = f"does not fit. {error}"
        print(f"{side}: {result}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    print(f"Target in {job.memory_gib} GiB: {job.target}")


if __name__ == "__main__":
    main()
