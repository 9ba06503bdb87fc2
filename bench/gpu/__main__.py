"""The GPU suite, on one card as rank 0 of 8, beside compiled FSDP2 and DDP: ``python -m bench.gpu``.

Collectives are fake and return local data, so this measures kernels, the host and memory, and no network. autopar plans
for the card's real links.
"""

from __future__ import annotations

import argparse
import re
import tempfile
import time
from functools import partial
from pathlib import Path

from bench.common import RESULTS, table, write_json
from bench.gpu import experts, sequences
from bench.gpu.peers import ddp, fsdp2
from bench.gpu.setup import CASES, GIB, Row, Setup
from bench.gpu.sides import Side, ours
from bench.gpu.turns import side_by_side, starts

_SMALL: dict[str, Side] = {
    "FSDP2": fsdp2,
    "FSDP2, CUDA graph": partial(fsdp2, graphs=True),
    "DDP, CUDA graph": partial(ddp, graphs=True),
    "autopar": ours,
    "autopar eager": partial(ours, backend="eager"),
}
_LARGE: dict[str, Side] = {
    "FSDP2": fsdp2,
    "FSDP2, CUDA graph": partial(fsdp2, graphs=True),
    "FSDP2, Liger": partial(fsdp2, chunks_loss=True),
    "autopar": ours,
}
SIDES: dict[str, dict[str, Side]] = {
    "llama-8b": _LARGE,
    "llama-8b in 33 GiB": {
        "FSDP2": partial(fsdp2, reshard=True),
        "FSDP2, Liger": partial(fsdp2, reshard=True, chunks_loss=True),
        "autopar": partial(ours, budget_gib=33),
    },
    "llama-8b in float8": {
        f"{name} {recipe}": partial(side, precision=recipe)
        for name, side in (("FSDP2", fsdp2), ("autopar", ours))
        for recipe in ("fp8", "fp8-rowwise")
    },
    "qwen3-2x4096": _LARGE | {"DDP": ddp},
    "qwen3-1x512": _SMALL,
    "vit-l": _SMALL,
}
"""Our sides are compared with the fastest peer of their case."""
COLUMNS = (
    ("ms", "step_s", 1e-3),
    ("times the best peer", "gain", 1),
    ("predicted", "predicted_s", 1e-3),
    ("without links", "predicted_alone_s", 1e-3),
    ("kernels", "kernels_s", 1e-3),
    ("host", "host_s", 1e-3),
    ("in collectives", "collectives_host_s", 1e-3),
    ("GiB allocated", "peak_bytes", GIB),
    ("reserved", "reserved_bytes", GIB),
    ("predicted", "predicted_peak_bytes", GIB),
    ("sent GB", "sent_bytes", 1e9),
    ("first step, s", "first_step_s", 1),
)


def cells(row: Row) -> list[str]:
    figures = (f"{row[key] / unit:.{1 + (key == 'gain')}f}" if key in row else "" for _, key, unit in COLUMNS)
    return [row["name"], *figures]


def with_gain(row: Row, rows: list[Row]) -> Row:
    case, _, side = row["name"].partition(": ")
    others = (other for other in rows if other["name"].startswith(f"{case}: ") and "autopar" not in other["name"])
    best_s = min((other["step_s"] for other in others if "step_s" in other), default=None)
    return row | ({"gain": best_s / row["step_s"]} if best_s and "autopar" in side and "step_s" in row else {})


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="PATTERN", help="run the rows whose names match")
    parser.add_argument("--layers", type=int, help="in place of each model's own number")
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each side")
    parser.add_argument("--at-once", type=int, default=8, help="sides that compile together, in some 12 GiB each")
    parser.add_argument("--toy", action="store_true", help="narrow models and no long rows, to try the script on a CPU")
    parser.add_argument("--host-profile", action="store_true", help="also profile Python")
    parser.add_argument("--limit", type=float, default=150, help="seconds after which a process is stopped")
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu")
    args = parser.parse_args(argv)
    setups = {name: Setup(case, args.layers, args.steps, args.toy) for name, case in CASES.items()}
    jobs = {f"{case}: {name}": (side, setups[case.split()[0]]) for case in SIDES for name, side in SIDES[case].items()}
    jobs |= experts.jobs(setups["llama-8b"]) | ({} if args.toy else sequences.jobs(setups["llama-8b"]))
    names = [name for name in jobs if re.search(args.only, name) and not (args.toy and "Liger" in name)]
    rows: list[Row] = []
    began = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        count = -(-len(names) // args.at_once)
        waves = [names[first::count] for first in range(count)]  # Large cases are spread over the waves.
        runs = [side_by_side({name: jobs[name] for name in wave}, Path(caches), args) for wave in waves]
        runs += [starts(setups["llama-8b"], Path(caches, "start"), args)] if re.search(args.only, "start") else []
        for row in (row for run in runs for row in run):
            rows.append(row)
            print(f"[{time.monotonic() - began:3.0f} s]", row.get("error", ""), *cells(row), sep="  ", flush=True)
            write_json(args.out / "gpu.json", {"rows": rows})
    rows.sort(key=lambda row: names.index(row["name"]) if row["name"] in names else len(names))
    print(table(["", *(title for title, _, _ in COLUMNS)], [cells(with_gain(row, rows)) for row in rows]))
    print("Bytes sent are computed from the layouts; columns not marked as predicted are measured.")
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
