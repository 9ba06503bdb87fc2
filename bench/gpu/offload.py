"""All weights of a model that does not fit, trained on one real GPU: ``python -m bench.gpu.offload``.

Four rows of 2,048 tokens a call, bf16 with fp32 masters, and clipped AdamW. Nothing is faked. The floor is forward and
backward alone, on bf16 weights and without a limit. It and the peers use Liger's kernels where those are installed;
the peers recompute every block. A peer that is not installed is left out.
"""

from __future__ import annotations

import argparse
import gc
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import LlamaForCausalLM, Qwen3ForCausalLM

import autopar
from bench.common import RESULTS, table, write_json
from bench.configs import LLAMA_3_8B
from bench.gpu.setup import GIB, QWEN3_1_7B, Case, Row, Setup
from bench.gpu.turns import Process

QWEN3_4B = QWEN3_1_7B | dict(hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_attention_heads=32)


class Job(NamedTuple):
    case: Case
    budget_gib: int
    card_gib: int
    """What a card with that budget has beside its context. autopar's allocator may reserve no more."""
    calls: int
    against: str
    limit: float
    """The target: autopar's time over that side's."""


JOBS = {
    "qwen3-4b": Job(Case(Qwen3ForCausalLM, QWEN3_4B, 4, 2048), 22, 23, 1, "DeepSpeed", 1 / 2.2),
    "llama-8b": Job(Case(LlamaForCausalLM, LLAMA_3_8B, 4, 2048), 72, 78, 1, "floor", 2.2),
    "llama-8b-16-calls": Job(Case(LlamaForCausalLM, LLAMA_3_8B, 4, 2048), 72, 78, 16, "floor", 1.15),
}


class Loop(NamedTuple):
    model: Any
    update: Callable[[], Any]
    backward: Callable[[Tensor], Any] = Tensor.backward


def filled(model: nn.Module) -> nn.Module:
    noise = torch.randn(2**24) * 0.02
    with torch.no_grad():
        for parameter in model.parameters():
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            for piece in local.view(-1).split(len(noise)):
                piece.copy_(noise[: len(piece)]) if parameter.ndim > 1 else piece.fill_(1)
    return model


def clipped_adamw(model: nn.Module, **flags: Any) -> Loop:
    optimizer = torch.optim.AdamW(filled(model).parameters(), 1e-6, **flags)

    def update() -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return Loop(model, update)


def materialized(setup: Setup, prepare: Callable[[Any], Any], device: torch.device | str) -> Any:
    if find_spec("liger_kernel"):
        from liger_kernel.transformers import apply_liger_kernel_to_llama, apply_liger_kernel_to_qwen3

        apply_liger_kernel_to_llama()
        apply_liger_kernel_to_qwen3()
    model: Any = setup.build()
    prepare(model)
    model.to_empty(device=device).tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(setup.device)
    return model


def floor(setup: Setup, job: Job, backend: str) -> Loop:
    model = filled(materialized(setup, nn.Module.bfloat16, setup.device))
    return Loop(model, model.zero_grad)


def deepspeed(setup: Setup, job: Job, backend: str) -> Loop:
    import deepspeed

    model = filled(materialized(setup, nn.Module.bfloat16, setup.device))
    model.gradient_checkpointing_enable()
    zero = dict(stage=3, offload_optimizer=dict(device="cpu", pin_memory=True), sub_group_size=2e8)
    config = dict(train_batch_size=job.case.rows, bf16=dict(enabled=True), gradient_clipping=1.0)
    config |= dict(optimizer=dict(type="AdamW", params=dict(lr=1e-6)), zero_optimization=zero)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    return Loop(engine, engine.step, engine.backward)


def fsdp2(setup: Setup, job: Job, backend: str) -> Loop:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    def shard(model: Any) -> None:
        model.gradient_checkpointing_enable()
        for block in (*model.model.layers, model):
            precision, offload = MixedPrecisionPolicy(torch.bfloat16, torch.float32), CPUOffloadPolicy(not setup.toy)
            fully_shard(block, mp_policy=precision, offload_policy=offload)

    return clipped_adamw(materialized(setup, shard, "cpu"), fused=True)


def ours(setup: Setup, job: Job, backend: str) -> Loop:
    if setup.device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(job.card_gib * GIB / torch.cuda.mem_get_info()[1], 1.0))
    module = setup.build()
    options = dict(outputs=["loss"], precision="bf16", backend=backend, accumulation=job.calls)
    options |= dict(offload=True) if setup.toy else dict(memory=job.budget_gib * GIB)
    model = autopar.compile(module, autopar.init_mesh(), setup.batch(module.config), **options)
    model.unfilled.clear()
    print(model.plan, flush=True)
    return clipped_adamw(model)


SIDES = {"autopar": ours, "floor": floor, "DeepSpeed": deepspeed, "FSDP2": fsdp2}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def run_calls(loop: Loop, batch: dict[str, Tensor], calls: int) -> None:
    for _ in range(calls):
        loss = loop.model(**batch).loss
        loop.backward(loss / calls)
    if not loss.isfinite():
        raise FloatingPointError("The loss is not finite, and kernels run faster on NaNs than on real data.")


def step_seconds(loop: Loop, batch: dict[str, Tensor], calls: int, steps: int) -> list[float]:
    """From one backward's end to the next step's, since an update that is queued runs beside the next forward."""
    ends = [time.perf_counter()]
    for _ in range(steps):
        loop.update()
        run_calls(loop, batch, calls)
        ends.append(time.perf_counter())
    return [after - before for before, after in pairwise(ends)]


def measure(side: str, job: Job, args: argparse.Namespace, pipe: Any) -> Iterator[Row]:
    setup = Setup(job.case, args.layers, args.steps, args.toy)
    is_cuda = setup.device.type == "cuda"
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("cpu:gloo,cuda:nccl" if is_cuda else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.ones(1, device=setup.device)
    before_bytes, loop = resident_bytes(), SIDES[side](setup, job, args.backend)
    batch, calls = setup.batch(getattr(loop.model, "module", loop.model).config), job.calls
    run_calls(loop, batch, min(calls, 3))
    loop.update()
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    run_calls(loop, batch, min(calls, 3))
    gc.collect()
    seconds = step_seconds(loop, batch, calls, args.steps if calls == 1 else 1)
    row = dict(step_s=statistics.median(seconds), seconds=seconds, host_bytes=resident_bytes() - before_bytes)
    if is_cuda:
        row |= dict(peak_bytes=torch.cuda.max_memory_allocated(), reserved_bytes=torch.cuda.max_memory_reserved())
    if side == "autopar":
        row |= dict(predicted_s=loop.model.plan.step_time, predicted_host_bytes=loop.model.plan.host_memory)
    yield row


COLUMNS = (
    *(("ms", "step_s", 1e-3), ("predicted", "predicted_s", 1e-3), ("GiB on the GPU", "peak_bytes", GIB)),
    *(("on the host", "host_bytes", GIB), ("predicted", "predicted_host_bytes", GIB)),
)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="PATTERN", help="run the rows whose names match")
    parser.add_argument("--layers", type=int, help="in place of each model's own number")
    parser.add_argument("--steps", type=int, default=5, help="timed steps of one call each")
    parser.add_argument("--backend", default="inductor", choices=("eager", "inductor"))
    parser.add_argument("--toy", action="store_true", help="narrow models, to try the script on a CPU")
    parser.add_argument("--limit", type=float, default=300, help="seconds after which a process is stopped")
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu")
    args, rows = parser.parse_args(argv), dict[str, Row]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        for name, job in JOBS.items():
            for side in ("autopar", "floor", "DeepSpeed", "FSDP2")[: 4 if job.against == "DeepSpeed" else 2]:
                if re.search(args.only, title := f"{name}: {side}") and (side != "DeepSpeed" or find_spec("deepspeed")):
                    process = Process(partial(measure, side, job, args), Path(cache), args.limit)
                    rows[title] = process.next_row()
                    process.stop()
                    print(title, rows[title], flush=True)
                    write_json(args.out / "offload.json", {"rows": rows})
    lines = [[t, *(f"{row[k] / unit:.1f}" if k in row else "" for _, k, unit in COLUMNS)] for t, row in rows.items()]
    print(table(["", *(title for title, _, _ in COLUMNS)], lines))
    for name, job in JOBS.items():
        own_s, other_s = (rows.get(f"{name}: {side}", {}).get("step_s") for side in ("autopar", job.against))
        if own_s and other_s:
            print(f"{name}: {own_s / other_s:.2f} of the time of {job.against}; the target is {job.limit:.2f} at most.")
    return int(any("error" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
