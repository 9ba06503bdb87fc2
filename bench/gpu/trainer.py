"""Whole fine-tuning runs under Trainer on one card, with rows as uneven as chat data: ``python -m bench.gpu.trainer``.

Each run is a process of its own. The figure is real tokens a second over the second half of the steps. The experts
join the rows and use variable-length attention: with Liger's kernels if they are installed, with compiled blocks and
Liger's loss, or with compiled blocks in CUDA graphs.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import autopar
from bench.common import RESULTS, table, write_json
from bench.gpu import joined

QWEN = {
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "head_dim": 128,
    "num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip
LLAMA = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
BERT = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
TINY = {"vocab_size": 1024, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}


class Case(NamedTuple):
    config: Any
    rows: int
    median: int
    longest: int
    has_adapters: bool = False

    @property
    def is_encoder(self) -> bool:
        return isinstance(self.config, transformers.BertConfig)


CASES = {
    "qwen3-4-rows": Case(transformers.Qwen3Config(**QWEN), 4, 500, 2048),
    "qwen3-16-rows": Case(transformers.Qwen3Config(**QWEN), 16, 500, 2048),
    "llama-8b-lora": Case(transformers.LlamaConfig(**LLAMA), 4, 500, 2048, has_adapters=True),
    "bert-large": Case(transformers.BertConfig(**BERT), 64, 90, 512),
    "tiny": Case(transformers.Qwen3Config(**QWEN | TINY), 2, 20, 64),
}
SIDES = ("plain", "expert", "expert-compiled", "expert-graphs", "autopar", "autopar-inductor")


def model_of(case: Case) -> Any:
    if case.is_encoder:
        return transformers.BertForSequenceClassification(case.config)
    dtype = torch.bfloat16 if case.has_adapters else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(case.config, dtype=dtype)
    if not case.has_adapters:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def padded(rows: Sequence[Tensor], case: Case) -> dict[str, Tensor]:
    ids = nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    labels = ids[:, 0] % 2 if case.is_encoder else ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.marks = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())


def run(name: str, side: str, steps: int) -> dict[str, Any]:
    case, has_gpu, draws = CASES[name], torch.cuda.is_available(), torch.Generator().manual_seed(1)
    lengths = (case.median * (0.7 * torch.randn(case.rows * steps, generator=draws)).exp()).clamp(8, case.longest)
    data = [{"ids": torch.randint(1, 1000, (int(length),), generator=draws)} for length in lengths]
    torch.manual_seed(0)
    with torch.device("cuda" if has_gpu else "cpu"):
        model = model_of(case)
    is_joined, is_compiled, is_graphed = "expert" in side, "expert-" in side, side == "expert-graphs"
    if is_joined:
        model = joined.use_borders(model, case.longest, is_compiled)

    def collate(items: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        rows = [item["ids"] for item in items]
        return joined.join(rows, case.is_encoder, is_graphed) if is_joined else padded(rows, case)

    has_liger = is_joined and not (case.is_encoder or is_graphed) and bool(importlib.util.find_spec("liger_kernel"))
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(), per_device_train_batch_size=case.rows, max_steps=steps, logging_steps=steps,
        learning_rate=2e-5, bf16=has_gpu, use_cpu=not has_gpu, save_strategy="no", report_to=[], disable_tqdm=True,
        remove_unused_columns=False, train_sampling_strategy="sequential", use_liger_kernel=has_liger,
        liger_kernel_config=dict.fromkeys(("rope", "rms_norm", "swiglu"), not is_compiled),
    )  # fmt: skip
    clock = Clock()
    kind = joined.GraphedTrainer if is_graphed else transformers.Trainer
    trainer = kind(model, arguments, train_dataset=data, data_collator=collate, callbacks=[clock])
    batches = [data[start : start + case.rows] for start in range(0, len(data), case.rows)]
    tokens = [sum(len(item["ids"]) for item in batch) for batch in batches]
    if isinstance(trainer, joined.GraphedTrainer):
        trainer.record(list(map(collate, batches)))
    if side.startswith("autopar"):
        autopar.attach(trainer, **({"backend": "inductor"} if side == "autopar-inductor" else {}))
    loss, marks = trainer.train().training_loss, clock.marks
    return {
        "case": name,
        "side": side,
        "tokens_per_s": sum(tokens[steps // 2 : steps]) / (marks[-1] - marks[steps // 2]),
        "peak_bytes": torch.cuda.max_memory_allocated() if has_gpu else 0,
        "reserved_bytes": torch.cuda.max_memory_reserved() if has_gpu else 0,
        "run_s": marks[-1] - marks[0],
        "loss": loss,
        "liger": has_liger,
        "plans": len(getattr(trainer.model_wrapped, "plans", ())),
        "steps": [(count, round(1e3 * (b - a))) for count, (a, b) in zip(tokens, pairwise(marks), strict=False)],
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:4])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--here", action="store_true", help="make the first run in this process, and print its record")
    given = parser.parse_args(argv)
    if given.here:
        print(json.dumps(run(given.cases[0], given.sides[0], given.steps)))
        return 0
    rows = []
    for case, side in ((case, side) for case in given.cases for side in given.sides):
        flags = ["--here", "--cases", case, "--sides", side, "--steps", str(given.steps)]
        printed = subprocess.check_output([sys.executable, "-m", "bench.gpu.trainer", *flags], text=True)
        rows.append(json.loads(printed.splitlines()[-1]))
    write_json(RESULTS / "trainer.json", {"runs": rows})
    cells = [
        [
            row["case"],
            row["side"],
            f"{row['tokens_per_s']:,.0f}",
            f"{row['peak_bytes'] / 2**30:.1f}",
            f"{row['run_s']:.0f}",
        ]
        for row in rows
    ]
    print(table(["case", "side", "real tokens/s", "GiB", "whole run, s"], cells))
    return 0


if __name__ == "__main__":
    sys.exit(main())
