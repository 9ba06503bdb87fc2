"""Real NCCL ranks beside DDP and FSDP2, and how collectives overlap compute: ``python -m bench.overlap``.

The model trains in bf16, with fp32 masters and reductions. Ranks that outnumber the GPUs share them and talk through
sockets. That exercises the streams and their order, but the step times then say nothing about a real cluster.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import autopar
from bench import common
from tests.gpu.nccl import on_nccl_ranks
from tests.gpu.traces import hidden_products, kernels_of

VOCABULARY = 4096
LOSS_TOLERANCE = 1e-2
Interval = tuple[float, float]


def ddp(model: nn.Module) -> nn.Module:
    model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
    return common.replicate(model)


def fsdp2(model: Any) -> nn.Module:
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.lm.model.layers, model):
        fully_shard(module, mesh=autopar.init_mesh(), mp_policy=policy)
    return model


def ours(model: nn.Module, strategy: str) -> nn.Module:
    return autopar.compile(model, autopar.init_mesh(), batch="local", precision="bf16", strategy=strategy)


SIDES = {
    "DDP": ddp,
    "FSDP2": fsdp2,
    **{f"autopar {strategy}": partial(ours, strategy=strategy) for strategy in ("ddp", "zero3", "auto")},
}

PINS = {"*.up.weight": "S0,R", "*.down.weight": "R,S0"}
WIDTH, TOKENS = 4096, 2048


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Blocks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.table, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(Block(), Block())

    def forward(self, tokens: Tensor) -> Tensor:
        return self.blocks(self.table(tokens)).float().square().mean()


def tensor_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """Planned for cards on PCIe, where even two ranks gain by hiding their collectives."""
    cluster = autopar.Cluster.preset("l40s", (dist.get_world_size(),))
    return autopar.compile(model, autopar.init_mesh(), batch="local", precision="bf16", cluster=cluster, **options)


TENSOR_PARALLEL = {
    "tp": partial(tensor_parallel, strategy="tp"),
    "tp in pieces": partial(tensor_parallel, pins=PINS),
}


def merged(intervals: Iterable[Interval]) -> list[Interval]:
    result: list[Interval] = []
    for start, end in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return result


def overlap_of(spans: dict[str, list[Interval]]) -> dict[str, Any]:
    """For how long collectives ran, other kernels, and both."""
    collectives, compute = merged(spans["collectives"]), merged(spans["products"] + spans["others"])
    collective_ms, compute_ms, either_ms = (
        sum(end - start for start, end in lane) for lane in (collectives, compute, merged(collectives + compute))
    )
    return {
        "collective_ms": collective_ms,
        "compute_ms": compute_ms,
        "both_ms": collective_ms + compute_ms - either_ms,
        "products": len(spans["products"]),
        "hidden_products": hidden_products(spans),
        "spans": {kind: spans[kind] for kind in ("products", "collectives")},
    }


def measure(rounds: int, rows: int, traces: Path | None, is_tp: bool) -> dict[str, Any]:
    batch = common.random_tokens(1 if is_tp else rows, TOKENS, VOCABULARY, "cuda")
    steps, results = {}, {}
    for name, wrap in (TENSOR_PARALLEL if is_tp else SIDES).items():
        model = wrap(Blocks() if is_tp else common.llama(1024, 6, VOCABULARY, "cuda"))
        steps[name] = common.training_step(model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), batch)
        results[name] = {"losses": common.losses_of(steps[name], 3)}
        if isinstance(model, autopar.ParallelModule):
            results[name]["pieces"] = sum(c.count for c in model.plan.collectives if c.detail.endswith("in pieces"))
    for name, seconds in common.alternate(steps, rounds, turn_s=0.01).items():
        error = common.relative_error(results[name]["losses"], next(iter(results.values()))["losses"])
        results[name] |= {"seconds": seconds, "loss_error": error}
    with TemporaryDirectory() as scratch:
        folder = traces if traces and dist.get_rank() == 0 else Path(scratch)
        for name, step in steps.items():
            path = folder / f"{name.replace(' ', '-')}.trace.json"
            results[name] |= overlap_of(kernels_of(partial(common.seconds_of, step), path))
    return {"hardware": torch.cuda.get_device_name(), "gpus": torch.cuda.device_count(), "sides": results}


def report(sides: dict[str, Any]) -> str:
    header = ["side", "ms a step", "collective ms", "compute ms", "collectives under compute", "compute under them"]
    lines = [
        [
            name,
            f"{statistics.median(side['seconds']) * 1e3:.0f}",
            *(f"{side[kind]:.0f}" for kind in ("collective_ms", "compute_ms")),
            *(f"{side['both_ms'] / max(side[kind], 1e-9):.0%}" for kind in ("collective_ms", "compute_ms")),
            f"{side['hidden_products']} of {side['products']}",
            str(side.get("pieces", "")),
            f"{side['loss_error']:.0e}",
        ]
        for name, side in sides.items()
    ]
    return common.table([*header, "products under them", "pieces", "loss error"], lines)


def plot(spans: dict[str, dict[str, list[Interval]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    axes = figure.subplots()
    for place, lanes in enumerate(spans.values()):
        for number, (lane, intervals) in enumerate(lanes.items()):
            bars, height = [(start, end - start) for start, end in intervals], (place + 0.35 * (number - 1), 0.33)
            axes.broken_barh(bars, height, color=f"C{number}", linewidth=0, label=None if place else lane)
    axes.set_yticks(range(len(spans)), list(spans))
    axes.invert_yaxis()
    axes.set(title="Kernels of one step on rank 0", xlabel="Measured ms")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=120)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rows", type=int, default=16, help="of 2,048 tokens, per rank")
    parser.add_argument("--quick", action="store_true", help="3 rounds instead of 15")
    parser.add_argument("--tp", action="store_true", help="tensor parallelism, with and without products in pieces")
    parser.add_argument("--traces", action="store_true", help="keep rank 0's profiler traces")
    parser.add_argument("--out", type=Path, default=common.RESULTS / "overlap")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    args.out.mkdir(parents=True, exist_ok=True)
    traces = args.out.resolve() if args.traces else None
    result = on_nccl_ranks(measure, args.ranks, 3 if args.quick else 15, args.rows, traces, args.tp, timeout=300)[0]
    spans = {name: side.pop("spans") for name, side in result["sides"].items()}
    print(f"{args.ranks} ranks on {result['gpus']} {result['hardware']}, measured:\n\n{report(result['sides'])}")
    common.write_json(args.out / "overlap.json", {"ranks": args.ranks, **result})
    plot(spans, args.out / "overlap.png")
    return int(not all(side["loss_error"] <= LOSS_TOLERANCE for side in result["sides"].values()))


if __name__ == "__main__":
    raise SystemExit(main())
