"""The commands that train on local ranks beside one process: ``demo`` and ``check``."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import logging
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from autopar.base.allocation import available_memory
from autopar.base.errors import AutoparError, OptionError
from autopar.base.units import format_bytes
from autopar.frontends.api import compare
from autopar.frontends.check import BuildModel, CheckResult, check_here, without_dropout
from autopar.frontends.cli import demo as small_gpt
from autopar.frontends.cli.console import Result, logger, show_progress, started_at
from autopar.frontends.cli.models import compile_options, function_source, model_source
from autopar.frontends.cli.planning import check_targets, figures, write_files
from autopar.frontends.cli.source import Loaded
from autopar.job.launch import run_ranks
from autopar.job.mesh import init_mesh
from autopar.plan import Plan
from autopar.plan.comparison import Comparison
from autopar.plan.document import to_document
from autopar.plan.options import parse_options
from autopar.plan.report import format as fmt
from autopar.plan.report import summary

T = TypeVar("T")
MAX_RANKS = 64
_COPIES_PER_RANK = 8
"""Of the weights: both sides' weights and gradients, and a snapshot of each."""


def demo(args: argparse.Namespace) -> Result:
    check_targets(args)
    shape = _mesh_shape(args)
    settings: dict[str, Any] = {"steps": args.steps, "optimizer_states": 1}
    settings["optimizer"] = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5)
    preface = "A small GPT trained on Python's help topics, on one rank."
    if math.prod(shape) > 1:
        # Weights, gradients and momentum alone would fill this budget, so every plan that fits must shard.
        settings["memory"] = 3 * _weight_bytes(small_gpt.SmallGPT())
        preface = (
            f"A small GPT trained on Python's help topics, on {math.prod(shape)} local ranks. Each was allowed "
            f"{format_bytes(settings['memory'])}, too little for the whole model, and the solver found the plan below."
        )
    result, timed = _train(args, small_gpt.build, shape, {"auto": settings}, _demo_on_rank)
    write_files(result.plan, args)
    text = "\n\n".join(["\n".join(fmt.paragraph(preface)), str(result.plan), _losses(result), _verdict(result)])
    comparison = {name: plan and figures(plan) for name, plan in timed.items()}
    data = {**_facts(result), "plan": to_document(result.plan), "comparison": comparison}
    return Result(f"{text}\n\n{timed}", lambda: data)


def check(args: argparse.Namespace) -> Result:
    shape = Plan.load(args.plan).mesh if args.plan and not (args.ranks or args.mesh) else _mesh_shape(args)
    if args.plan and args.strategy:
        raise OptionError("--plan already holds a strategy. Leave --strategy out.")
    # A small model's best plan may replicate everything, which would prove little.
    defaults = [None] if args.plan or args.pin else ["auto", "zero3"]
    runs = {
        strategy or ("saved plan" if args.plan else "auto"): compile_options(args, strategy=strategy, plan=args.plan)
        for strategy in args.strategy or defaults
    }
    source = model_source(args, 2 * math.prod(shape), 16, on_meta=False)
    if not function_source(args):
        outline = model_source(args, 2 * math.prod(shape), 16, on_meta=True)()
        for note in outline.notes:
            logger.warning("%s", note)
        _check_fits(outline.module, math.prod(shape))
        logger.info("Checking %s with random weights and inputs", type(outline.module).__name__)
    is_half = any(parse_options(options).precision for options in runs.values())
    loop = {"steps": args.steps, "lr": args.lr, "tolerance": args.tolerance or (0.1 if is_half else 2e-4)}
    results = _train(
        args, functools.partial(_deterministic, source), shape, {k: v | loop for k, v in runs.items()}, _on_rank
    )
    sections = [
        "\n".join([*fmt.paragraph(f"{name}. {summary.recipe(result.plan)}"), _losses(result), _verdict(result)])
        for name, result in results.items()
    ]
    runs_data = {name: _facts(result) for name, result in results.items()}
    return Result("\n\n".join(sections), lambda: {"match": True, "mesh": shape, "runs": runs_data})


def _mesh_shape(args: argparse.Namespace) -> tuple[int, ...]:
    shape = args.mesh or (args.ranks or 2,)
    if math.prod(shape) > MAX_RANKS:
        raise OptionError(f"A mesh of {math.prod(shape)} ranks is too large for one machine; the limit is {MAX_RANKS}.")
    return shape


def _weight_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _check_fits(module: nn.Module, ranks: int) -> None:
    needed = _COPIES_PER_RANK * ranks * _weight_bytes(module)
    if needed > (free := available_memory()):
        raise OptionError(
            f"Checking {type(module).__name__} on {ranks} ranks needs about {format_bytes(needed)}, and this machine "
            f"has {format_bytes(free)} free. Check a smaller one of its kind, such as with --set num_hidden_layers=2."
        )


def _deterministic(source: Callable[[], Loaded]) -> tuple[nn.Module, Callable[[int], Any]]:
    module, batch, *_ = source()
    if any(parameter.is_meta for parameter in module.parameters()):
        raise OptionError("The model's parameters are on the meta device, and a check needs real ones.")
    return without_dropout(module), batch


def _train(
    args: argparse.Namespace,
    build: BuildModel,
    shape: tuple[int, ...],
    runs: Mapping[str, dict[str, Any]],
    on_rank: Callable[..., T],
) -> T:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise OptionError(f"`autopar {args.command}` starts its own ranks. Run it without torchrun.")
    logger.info("Starting %s", fmt.plural(math.prod(shape), "rank"))
    return run_ranks(on_rank, math.prod(shape), build, shape, runs, args.quiet, started_at())[0]


def _on_rank(
    build: BuildModel, shape: tuple[int, ...], runs: Mapping[str, dict[str, Any]], quiet: bool, start: float
) -> dict[str, CheckResult]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    results = {}
    with show_progress(quiet, start) if dist.get_rank() == 0 else contextlib.nullcontext():
        logger.setLevel(logging.ERROR if dist.get_rank() else logger.level)
        for name, settings in runs.items():
            on_step = functools.partial(_log_step, name, settings["steps"])
            try:
                result = check_here(build, shape, on_step=on_step, **settings)
            except AutoparError as error:
                error.args = (f"Under {name}: {error}",) if len(runs) > 1 else error.args
                raise
            results[name] = dataclasses.replace(result, module=None)
    return {} if dist.get_rank() else results


def _demo_on_rank(
    build: BuildModel, shape: tuple[int, ...], runs: Mapping[str, dict[str, Any]], quiet: bool, start: float
) -> tuple[Any, Comparison]:
    result = _on_rank(build, shape, runs, quiet, start).get("auto")
    model, batch = build()
    options = {name: value for name, value in runs["auto"].items() if name in ("memory", "optimizer_states")}
    with show_progress(quiet or dist.get_rank() > 0, start):
        return result, compare(model, init_mesh(shape), batch(0), measure=True, **options)


def _is_shown(step: int, steps: int) -> bool:
    return step in (0, steps - 1) or (step + 1) % math.ceil(steps / 10) == 0


def _log_step(name: str, steps: int, step: int, loss: float, _: float) -> None:
    if _is_shown(step, steps):
        logger.info("%s: step %d of %d matches, loss %.4f", name, step + 1, steps, loss)


def _losses(result: CheckResult) -> str:
    rows = [
        (str(step + 1), f"{ours:.6f}", f"{theirs:.6f}", f"{abs(ours - theirs):.1e}")
        for step, (ours, theirs) in enumerate(zip(result.losses, result.reference_losses, strict=True))
        if _is_shown(step, len(result.losses))
    ]
    return "\n".join(fmt.table([("step", "loss on the ranks", "loss in one process", "difference"), *rows], ">>>>"))


def _verdict(result: CheckResult) -> str:
    worst = f" The largest relative error is {result.worst_error:.1e}, in {result.worst_name}." * bool(
        result.worst_name
    )
    steps = fmt.plural(len(result.losses), "step")
    return "\n".join(fmt.paragraph(f"OK: outputs, gradients, weights and buffers match one process in {steps}.{worst}"))


def _facts(result: CheckResult) -> dict[str, Any]:
    return {
        "match": True,
        "losses": result.losses,
        "reference_losses": result.reference_losses,
        "largest_relative_error": result.worst_error,
        "plans": [figures(plan) for plan in result.plans],
    }
