"""Each side has a process. All compile at once, and then take turns, each alone on the card."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from bench.gpu.setup import Row, Setup
from bench.gpu.sides import Job, Side, host_profile, ours


class Process:
    """Runs a generator of rows."""

    def __init__(self, work: Callable[[Connection], Iterator[Any]], cache: Path, limit_s: float) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed.fsdp"])  # Importing torchao or transformers may start CUDA.
        self._pipe, theirs = context.Pipe()
        self._process, self._limit_s = context.Process(target=self._main, args=(work, cache, theirs)), limit_s
        self._process.start()
        theirs.close()

    @staticmethod
    def _main(work: Callable[[Connection], Iterator[Any]], cache: Path, pipe: Connection) -> None:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"), TRITON_CACHE_DIR=str(cache / "triton"))
        os.environ["AUTOPAR_CACHE"] = str(cache / "autopar")
        try:
            for row in work(pipe):
                pipe.send(row)
        except Exception as error:
            traceback.print_exc()
            pipe.send({"error": repr(error)[:100]})

    def next_row(self, since: float | None = None) -> Row:
        left_s = self._limit_s - (time.monotonic() - since if since else 0)
        try:
            return self._pipe.recv() if self._pipe.poll(max(left_s, 0)) else {"error": "took too long"}
        except EOFError:
            return {"error": "crashed"}

    def take_turn(self) -> Row:
        self._pipe.send(None)
        return self.next_row()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _measure(side: Side, setup: Setup, with_host_profile: bool, pipe: Connection) -> Iterator[Row]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    from torch._inductor import config

    config.compile_threads = 1
    setup.timed(side(replace(setup, layers=3, only_compiles=True))()[0])
    gc.collect()
    turn = side(setup)
    gc.collect()
    torch.cuda.empty_cache()
    yield {}
    pipe.recv()
    step, facts = turn()
    row = setup.measure(step) | facts()
    row |= {"host_profile": host_profile(step)} if with_host_profile else {}
    yield row | setup.kernels(step)


def _start(setup: Setup, with_host_profile: bool, pipe: Connection) -> Iterator[Row]:
    torch.zeros(1, device=setup.device)
    row, began = {}, time.perf_counter()

    def first_step() -> None:
        step, _ = ours(setup, cache=True)()
        row["compile_s"] = time.perf_counter() - began
        setup.timed(step)
        row["first_step_s"] = time.perf_counter() - began

    row["host_profile"] = host_profile(first_step, 120) if with_host_profile else first_step()
    yield row


def side_by_side(chosen: dict[str, Job], cache: Path, args: argparse.Namespace) -> Iterator[Row]:
    began, works = time.monotonic(), {n: partial(_measure, *job, args.host_profile) for n, job in chosen.items()}
    processes = {name: Process(work, cache, args.limit) for name, work in works.items()}
    readiness = {name: process.next_row(began) for name, process in processes.items()}
    for name in (name for name, row in readiness.items() if row):
        processes[name].stop()
    for name, process in processes.items():
        row = readiness[name] or process.take_turn()
        process.stop()
        yield {"name": name, **row}


def starts(setup: Setup, cache: Path, args: argparse.Namespace) -> Iterator[Row]:
    """From ``compile`` to the end of the first step: with empty caches, and again in a new process."""
    for name in ("first", "second"):
        process = Process(partial(_start, setup, args.host_profile and name == "second"), cache, args.limit)
        yield {"name": f"start: {name}", **process.next_row()}
        process.stop()
