"""Two real CPU ranks whose tokens lie five to one, beside the same rows dealt evenly: ``python -m bench.balance``."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor

import autopar
from autopar.job.launch import run_ranks
from bench import common
from bench.cpu_peers import adamw

TARGET = 1.15
LONG, SHORT = (330, 270, 310, 290), (55, 70, 50, 65)
BATCHES = {"even": ((330, 270, 55, 65), (310, 290, 70, 50)), "five to one": (LONG, SHORT)}
SIDES = (("even", False), ("even", "auto"), ("five to one", False), ("five to one", "auto"))


def rows_of(lengths: Sequence[int]) -> dict[str, Tensor]:
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, 8192, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def measure(rounds: int) -> dict[str, dict[str, list[float]]]:
    mesh, steps = autopar.init_mesh(), {}
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 8}
    for name, balance in SIDES:
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8192, use_cache=False, **sizes))
        model = autopar.compile(model, mesh, batch="local", outputs=["loss"], balance=balance)
        optimizer, rows = adamw(model.parameters()), rows_of(BATCHES[name][mesh.get_local_rank()])
        busy: list[float] = []

        def step(model=model, optimizer=optimizer, rows=rows, busy=busy) -> Tensor:  # type: ignore[no-untyped-def]
            started = time.process_time()
            (loss := model(**rows).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            busy.append(time.process_time() - started)
            return loss.detach()

        step()
        steps[f"{name}, balance={balance}"] = step, busy
    seconds = common.alternate({side: step for side, (step, _) in steps.items()}, rounds)
    return {"seconds": seconds, "cpu_seconds": {side: busy[-rounds:] for side, (_, busy) in steps.items()}}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--out", type=Path, default=common.RESULTS / "cpu")
    args = parser.parse_args(argv)
    results = run_ranks(measure, 2, args.rounds, preload=common.PRELOAD)
    common.write_json(args.out / "balance.json", {"ranks": results})
    seconds = results[0]["seconds"]
    ratios = {side: common.paired_ratio(times, seconds["even, balance=False"]) for side, times in seconds.items()}
    lines = [
        [
            side,
            f"{statistics.median(seconds[side]) * 1e3:.0f}",
            " and ".join(f"{statistics.median(rank['cpu_seconds'][side]) * 1e3:.0f}" for rank in results),
            "{1:.2f} ({0:.2f}-{2:.2f})".format(*ratio),
        ]
        for side, ratio in ratios.items()
    ]
    print(common.table(["batch", "wall ms a step", "each rank's CPU ms", "over the even batch"], lines))
    ratio = ratios["five to one, balance=auto"][1]
    print(f"In wall time, five to one takes {ratio:.2f} times as long as an even batch. The target is {TARGET}.")
    return int(ratio > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
