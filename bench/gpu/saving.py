"""How long a save stops training: Qwen3-1.7B with Adam's state, on one GPU.

    python -m bench.gpu.saving --folder /scratch

The first save pays for its memory, and later ones use it again. The folder needs room for 21 GB.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from transformers import Qwen3Config, Qwen3ForCausalLM

import autopar
from bench.gpu.setup import QWEN3_1_7B, TOY


def stall(save: Callable[[str], Any], folder: str) -> tuple[float, Any]:
    start = time.perf_counter()
    future = save(folder)
    return time.perf_counter() - start, future


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="where to write; by default the system's temporary folder")
    parser.add_argument("--layers", type=int, help="in place of the model's 28")
    parser.add_argument("--toy", action="store_true", help="a tiny model, which also runs on a CPU")
    args = parser.parse_args()

    mesh = autopar.init_mesh()
    sizes = QWEN3_1_7B | (TOY if args.toy else {}) | ({"num_hidden_layers": args.layers} if args.layers else {})
    with torch.device(mesh.device_type):
        model = autopar.compile(Qwen3ForCausalLM(Qwen3Config(**sizes)), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    torch.get_device_module(mesh.device_type).synchronize()

    def torchs_state() -> dict[str, Any]:
        return {"model": dict(model.named_parameters()), "optimizer": optimizer.state_dict()}

    ways: dict[str, Callable[[str], Any]] = {
        "wait=False, the first": lambda path: autopar.save(path, model, optimizer, wait=False),
        "wait=False, a later one": lambda path: autopar.save(path, model, optimizer, wait=False),
        "wait=True": lambda path: autopar.save(path, model, optimizer),
        "torch's async_save": lambda path: dcp.async_save(torchs_state(), checkpoint_id=path),
    }
    print(f"{12 * sum(p.numel() for p in model.parameters()) / 1e9:.1f} GB\n{'':26}  stall s  written s")
    for name, save in ways.items():
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            start = time.perf_counter()
            stall_s, future = stall(save, folder)
            print(f"{name:26} {stall_s:8.2f}", end="", flush=True)
            if isinstance(future, Future):
                future.result()
            print(f" {time.perf_counter() - start:10.2f}", flush=True)


if __name__ == "__main__":
    main()
