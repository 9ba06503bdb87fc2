"""What the benchmarks on real ranks share: timing in alternation, paired ratios, tables and result files."""

from __future__ import annotations

import gc
import json
import math
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

RESULTS = Path("bench/results")
PRELOAD = ("transformers.models.llama.modeling_llama", "torch.distributed.fsdp")
TIE = 0.05
Step = Callable[[], Tensor]
"""One training step, which returns its loss."""


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Mapping[str, Tensor]) -> Step:
    def step() -> Tensor:
        loss = model(**batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def replicate(model: nn.Module, **more: Any) -> nn.Module:
    """DDP without its avoidable copies."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Only torch 2.13 has the newer keyword.
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False, **more)


def own_rows(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.chunk(dist.get_world_size())[dist.get_rank()].clone() for name, x in batch.items()}


def over_ranks(values: Sequence[float], combine: Callable[[Sequence[float]], float]) -> list[float]:
    if dist.get_backend() == "fake":
        return list(values)
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, list(values))
    return [combine(column) for column in zip(*everyone, strict=True)]


def losses_of(step: Step, count: int) -> list[float]:
    """The global batch's loss in each of ``count`` steps."""
    return over_ranks([float(step()) for _ in range(count)], statistics.fmean)


def relative_error(values: Sequence[float], expected: Sequence[float]) -> float:
    return max(abs(value / reference - 1) for value, reference in zip(values, expected, strict=True))


def seconds_of(step: Step, count: int = 1) -> float:
    """Per step, on the slowest rank."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    dist.all_reduce(torch.zeros(1))
    started = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return over_ranks([(time.perf_counter() - started) / count], max)[0]


def alternate(steps: Mapping[str, Step], rounds: int, turn_s: float = 0.15) -> dict[str, list[float]]:
    """Seconds a step in each round. Every side has one turn a round, of at least ``turn_s``, in rotating order."""
    names = list(steps)
    gc.collect()
    gc.freeze()  # Or each side would pay for collecting among the objects of all.
    counts = {name: math.ceil(turn_s / seconds_of(step)) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(seconds_of(steps[name], counts[name]))
    return times


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> tuple[float, float, float]:
    """The lower quartile, median and upper quartile of the ratios within rounds."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive") if len(ratios) > 1 else ratios * 3
    return low, median, high


def describe_ratio(ratio: Sequence[float]) -> str:
    low, median, high = ratio
    verdict = "tie" if abs(median - 1) <= TIE else "win" if median > 1 else "loss"
    return f"{median:.2f} ({low:.2f}-{high:.2f}) {verdict}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal."""
    widths = [max(len(cell) for cell in column) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    cells = ([cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"torch": torch.__version__, **record}, indent=1) + "\n")


def plot_bars(path: Path, groups: Mapping[str, Mapping[str, float]], title: str, label: str) -> None:
    """A cluster of bars for each group, with one colour for each series."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(6, 2.5 + 1.7 * len(groups)), 4), layout="constrained")
    axes = figure.subplots()
    series = list(dict.fromkeys(name for bars in groups.values() for name in bars))
    width = 0.85 / len(series)
    for number, name in enumerate(series):
        points = [(place + number * width, bars[name]) for place, bars in enumerate(groups.values()) if name in bars]
        axes.bar(*zip(*points, strict=True), width=width, label=name, color=colormaps["tab10"](number % 10))
    axes.set_xticks([place + (len(series) - 1) * width / 2 for place in range(len(groups))], list(groups), fontsize=8)
    axes.set(title=title, ylabel=label, axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right center", fontsize=8)
    figure.savefig(path, dpi=120)


def llama(width: int, layers: int, vocabulary: int, device: str) -> nn.Module:
    """A Llama whose call returns the loss, with the same weights every time."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from bench.workloads import LanguageModel

    heads = max(width // 128, 4)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return LanguageModel(LlamaForCausalLM(config))


def random_tokens(rows: int, length: int, vocabulary: int, device: str) -> dict[str, Tensor]:
    """This rank's own batch."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    return {"tokens": torch.randint(vocabulary, (rows, length), generator=generator).to(device)}
