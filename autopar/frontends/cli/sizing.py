"""``autopar fit``: how many devices a job needs, or how large a job some devices can run."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import nn

import autopar
from autopar.base import serialization
from autopar.base.errors import InfeasibleError, OptionError
from autopar.base.units import format_bytes
from autopar.frontends.cli.console import Result, logger
from autopar.frontends.cli.models import compile_options, model_source
from autopar.frontends.cli.planning import check_targets, ctrl_c_ends_at_once
from autopar.frontends.cli.source import Loaded
from autopar.ir import tree
from autopar.job.hardware.cluster import Cluster, likely_shapes, with_network
from autopar.plan import Plan
from autopar.plan.options import Options, parse_options
from autopar.plan.report import format as fmt
from autopar.plan.report import link
from autopar.plan.report.sizes import SizeReport, size_row

DEFAULTS = {"precision": "bf16", "stages": "auto", "offload": False, "time_limit": 8}
CLUSTER_SIZES = 4
"""From the smallest that fits, each twice the last."""
MOST_DEVICES, MOST_ROWS, MOST_POSITIONS = 2**14, 2**24, 2**24
FIRST_POSITIONS = 4096
FEW_DEVICES = 2
"""Where so few cannot do without offload, it is tried unasked."""


class Job(NamedTuple):
    devices: int
    batch: int | None
    seq: int | None


def fit(args: argparse.Namespace) -> Result:
    check_targets(args, args.model, os.path.join(args.model, "config.json"), args.cluster)
    if args.price and not args.tokens:
        raise OptionError("--price needs --tokens, the length of the training, such as 1T.")
    is_name = not os.path.exists(args.cluster) and not re.search(r"[:/\\]|\.json\s*$", args.cluster)
    cluster = Cluster.preset(args.cluster, 1) if is_name else Cluster.parse(args.cluster)[0]
    cluster, devices = with_network(cluster, args.network_gbps), math.prod(cluster.shape)
    trials, hosted = _SizeSearch(args, cluster), None
    if args.offload is None and cluster.device_type != "cpu" and devices <= FEW_DEVICES:
        hosted = _SizeSearch(argparse.Namespace(**vars(args) | {"offload": "auto"}), cluster)
    with ctrl_c_ends_at_once():
        if is_name:
            varied, answer = "devices", _fewest_devices(trials, args.batch, args.seq)
            answer += _fewer_with_offload(hosted, min(trials.plans)) if hosted and trials.plans else ""
        else:
            varied, answer = _on_given_devices(trials, Job(devices, args.batch, args.seq))
            if hosted and not trials.plans:
                trials, (varied, answer) = hosted, _on_given_devices(hosted, Job(devices, args.batch, args.seq))
                answer += " Without offload nothing fits."
    plans = [plan for search in (trials, hosted) if search for _, plan in sorted(search.plans.items())]
    sizes = replace(trials.report(varied, answer), link=next(filter(None, map(link.drawing, plans)), ()))
    if args.html:
        serialization.write(args.html, sizes.html())
        logger.info("Wrote %s", args.html)
    return Result(str(sizes), lambda: list(sizes.rows))


def _on_given_devices(trials: _SizeSearch, job: Job) -> tuple[str, str]:
    """What varies, and the answer."""
    if not job.batch:
        return "batch", _largest_batch(trials, job.devices, job.seq)
    if not job.seq:
        return "seq", _longest_sequence(trials, job.devices, job.batch)
    trials.fits(job)
    return "devices", "It fits."


def _fewer_with_offload(trials: _SizeSearch, smallest: Job) -> str:
    for devices in range(trials.fewest_devices(smallest), min(FEW_DEVICES + 1, smallest.devices)):
        if trials.fits(job := smallest._replace(devices=devices)):
            plan = trials.plans[job]
            return (
                f" With --offload auto it fits {fmt.plural(devices, 'device')}, at {fmt.duration(plan.step_time)} a "
                f"step and {format_bytes(plan.host_memory)} of host memory a rank."
            )
    return ""


def _fewest_devices(trials: _SizeSearch, batch: int | None, seq: int | None) -> str:
    if batch is None and trials.load(Job(1, None, seq)).has_loss:
        raise OptionError("To find the number of devices, give --batch. For the largest batch, give a count: h100:64.")
    devices = 2 ** math.ceil(math.log2(trials.fewest_devices(Job(1, batch, seq))))
    while not trials.fits(Job(devices, batch, seq)):
        if (devices := 2 * devices) > MOST_DEVICES or trials.is_stalled():
            return ""
    for larger in (devices * 2**power for power in range(1, CLUSTER_SIZES)):
        trials.fits(Job(larger, batch, seq))
    return f"The smallest cluster that fits, among powers of two, has {fmt.plural(devices, 'device')}."


def _largest_batch(trials: _SizeSearch, devices: int, seq: int | None) -> str:
    def only_adds_microbatches() -> bool:
        counts = [plan.microbatches for _, plan in sorted(trials.plans.items())]
        return trials.options.get("microbatches", "auto") == "auto" and counts[-1] >= 8 * counts[0]

    trials.require_varying("batch", Job(devices, 1, seq), Job(devices, 2, seq))
    batch, is_limit = _largest(
        lambda rows: trials.fits(Job(devices, rows, seq)), devices, MOST_ROWS, only_adds_microbatches
    )
    if is_limit:
        return f"The largest batch found to fit has {fmt.plural(batch, 'row')}."
    return "Larger batches fit too, in more micro-batches. --microbatches 1 finds the largest that runs in one piece."


def _longest_sequence(trials: _SizeSearch, devices: int, batch: int) -> str:
    trials.require_varying("seq", Job(devices, batch, 16), Job(devices, batch, 32))
    seq, is_limit = _largest(lambda n: trials.fits(Job(devices, batch, n)), FIRST_POSITIONS, MOST_POSITIONS)
    return f"The longest sequence {'found to fit' if is_limit else 'tried'} has {fmt.plural(seq, 'token')}."


def _largest(
    fits: Callable[[int], bool], first: int, most: int, is_enough: Callable[[], bool] = lambda: False
) -> tuple[int, bool]:
    """The largest size that fits, to within a half of itself, and whether a larger one was seen not to."""
    size, too_large = first, None
    while not fits(size):
        if size == 1:
            return 0, True
        size, too_large = max(size // 4, 1), size
    while too_large is None:
        if size >= most or is_enough():
            return size, False
        size, too_large = (4 * size, None) if fits(4 * size) else (size, 4 * size)
    for share in (2, 1.5):
        if size < (between := int(size * share)) < too_large:
            size, too_large = (between, too_large) if fits(between) else (size, between)
    return size, True


class _SizeSearch:
    """Plans one model at several sizes, and remembers what fitted."""

    def __init__(self, args: argparse.Namespace, cluster: Cluster) -> None:
        if args.local:
            raise OptionError("fit sizes the batch of all devices together. Leave --local out.")
        unset = {name: value for name, value in DEFAULTS.items() if getattr(args, name) is None}
        self._args, self._cluster = argparse.Namespace(**vars(args) | unset), cluster
        self.options = compile_options(self._args)
        self.plans: dict[Job, Plan] = {}
        self._refusals: list[InfeasibleError] = []
        self._loaded: dict[tuple[int | None, int | None], Loaded] = {}

    def load(self, job: Job) -> Loaded:
        if job[1:] not in self._loaded:
            args = argparse.Namespace(**vars(self._args) | {"batch": job.batch, "seq": job.seq})
            self._loaded[job[1:]] = model_source(args, 1, 1024, on_meta=True)()
        return self._loaded[job[1:]]

    def fits(self, job: Job) -> bool:
        loaded = self.load(job)
        logger.info("Trying %s", _describe(job._replace(seq=job.seq or loaded.seq), Job._fields))
        options = {"outputs": ["loss"]} if loaded.has_loss and not self._args.outputs else {}
        shapes = likely_shapes(self._cluster.with_shape(job.devices))
        try:
            self.plans[job] = autopar.solve(loaded.module, shapes, loaded.batch(0), **self.options, **options)
        except InfeasibleError as error:
            self._refusals.append(error)
            logger.info("It does not fit")
        except OptionError:
            if job.devices % (parse_options(self.options).stages or 1) == 0:
                raise
        return job in self.plans

    def fewest_devices(self, job: Job) -> int:
        """Those that the parameters, gradients and optimizer state alone need."""
        options = parse_options(self.options)
        host_bytes = 0 if options.offload is False else options.host_memory or self._cluster.host_memory or math.inf
        return max(math.ceil(_state_bytes(self.load(job).module, options) / (self._budget() + host_bytes)), 1)

    def is_stalled(self) -> bool:
        """Whether twice the devices have twice in a row failed to shrink the smallest plan much."""
        needs = [error.minimum_memory for error in self._refusals[-3:]]
        return len(needs) == 3 and needs[2] > 0.8 * needs[0]

    def require_varying(self, flag: str, *jobs: Job) -> None:
        inputs = (tree.flatten(self.load(job).batch(0))[0] for job in jobs)
        if len({tuple(leaf.shape for leaf in leaves) for leaves in inputs}) == 1:
            raise OptionError(
                f"The inputs of {self._args.model} do not depend on --{flag}, so there is no largest. "
                "Give both --batch and --seq, or leave the device count out."
            )

    def report(self, varied: str, answer: str) -> SizeReport:
        if not self.plans:
            raise min(self._refusals, key=lambda error: error.minimum_memory)
        jobs, args = sorted(self.plans), self._args
        sized = [job._replace(seq=job.seq or self.load(job).seq) for job in jobs]
        rows = [
            size_row(self.plans[job], *own[1:], args.tokens, args.price) for job, own in zip(jobs, sized, strict=True)
        ]
        notes = [answer, *self.load(jobs[-1]).notes]
        if args.json:
            for note in notes[1:]:
                logger.warning("%s", note)
        if args.tokens and "days" not in rows[0]:
            notes.append("The inputs have no tokens, so --tokens gives no days.")
        if self.options["offload"] is False and self._cluster.device_type != "cpu":
            notes.append("Nothing is offloaded; --offload auto lets the host's memory help.")
        fixed = _describe(sized[0], tuple(name for name in Job._fields if name != varied))
        hardware = f"{self._cluster.name} ({format_bytes(self._budget())} usable)"
        title = ", ".join(
            filter(None, [f"{self.plans[jobs[0]].model} on {hardware}", self.options.get("precision"), fixed])
        )
        return SizeReport(f"{title}.", varied, rows, notes)

    def _budget(self) -> int:
        return parse_options(self.options).memory or self._cluster.memory


def _describe(job: Job, names: tuple[str, ...]) -> str:
    words = {"devices": "device", "batch": "row", "seq": "token"}
    return ", ".join(fmt.plural(size, words[name]) for name in names if (size := getattr(job, name)))


def _state_bytes(module: nn.Module, options: Options) -> int:
    def size(parameter: nn.Parameter) -> int:
        stored = parameter.itemsize if options.master_weights else min(parameter.itemsize, 2)
        return round(parameter.numel() * stored * (1 + parameter.requires_grad * (1 + options.optimizer_states)))

    return sum(map(size, module.parameters()))
