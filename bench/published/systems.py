"""What another system makes of a plan's bill: a few fitted numbers for each piece of software."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.published.bills import Bill
from bench.published.runs import Run

FITTED = Path(__file__).with_name("systems.json")
COMPILED_SHARE = 0.5
"""What ``torch.compile`` leaves of a system's pointwise time, which is fitted to its uncompiled kernels."""


class System(NamedTuple):
    """How much more time or memory it takes than autopar predicts for itself. The fields may be arrays."""

    products: float = 1.0
    attention: float = 1.0
    pointwise: float = 1.0
    inside: float = 1.0
    """Exposed communication of activations within hosts."""
    between: float = 1.0
    parameters: float = 1.0
    """Exposed gathers and reductions."""
    recomputation: float = 0.05
    """What recomputing whole blocks adds to products and attention, as a share, beyond running them again."""
    ring: float = 0.2
    """What splitting positions over many ranks adds to attention."""
    stragglers: float = 0.005
    """What each doubling of the GPUs adds to products and attention."""
    launch_us: float = 60.0
    """Its host's time for each of autopar's kernels."""
    state: float = 1.0
    activations: float = 1.0
    logits: float = 1.0
    """How many more copies of the logits its loss keeps."""


class Traits(NamedTuple):
    """What of a run matters to a system and is not on the bill. The fields may be arrays."""

    is_compiled: bool
    recomputes: bool
    foreign_positions: float
    """The share of a row that other ranks hold."""
    doublings: float
    expert_cuts: int
    """The plan sends a token to each slice of an expert. Megatron sends it to their host once, and gathers it there."""

    @classmethod
    def of(cls, run: Run) -> Traits:
        return cls(run.compiled, run.recompute == "full", 1 - 1 / run.cp, math.log2(run.gpus), run.expert_cuts)


class Prediction(NamedTuple):
    step_s: float
    peak_memory_gib: float
    out_of_memory: bool


def predict(run: Run, bill: Bill, system: System | None) -> Prediction:
    """Without a system, the plan's own figures."""
    if system is None:
        time_s, peak = sum(bill[:7]), max(activations + state for activations, _, state in bill.stages)
    else:
        time_s, peak = step_s(bill, Traits.of(run), system), peak_gib(np.array(bill.stages).T, system).max()
    return Prediction(float(time_s), float(peak), bool(peak > bill.capacity_gib))


def step_s(bill: Bill, traits: Traits, system: System) -> float:
    share = np.where(traits.is_compiled, COMPILED_SHARE, 1)
    added = traits.recomputes * system.recomputation + traits.doublings * system.stragglers
    device_s = (
        bill.products_s * (system.products + added)
        + bill.attention_s * (system.attention + added + traits.foreign_positions * system.ring)
        + bill.pointwise_s * system.pointwise * share
        + bill.inside_s * system.inside
        + bill.between_s * system.between / traits.expert_cuts
        + bill.parameters_s * system.parameters
    )
    host_s = bill.launches * system.launch_us * 1e-6 * share
    # The host runs ahead of the device, so the slower sets the pace; where they are close, each waits at times.
    return (device_s**4 + host_s**4) ** (1 / 4) + bill.optimizer_s


def peak_gib(stages: np.ndarray, system: System) -> np.ndarray:
    activations, logits, state = stages
    return activations * system.activations + logits * system.logits + state * system.state


def lineage(run: Run) -> tuple[str, ...]:
    """From all software to this release on this card, since kernels that suit one card may not suit the next."""
    return "*", f"{run.system.partition('-')[0]}-*", run.system, f"{run.system} on {run.gpu.partition('-')[0]}"


def nearest(systems: Mapping[str, System], run: Run) -> System:
    """A system that was not fitted gets the numbers of its closest relatives."""
    return next((systems[name] for name in reversed(lineage(run)) if name in systems), System())


def load() -> dict[str, System]:
    return {name: System(**numbers) for name, numbers in json.loads(FITTED.read_text()).items()}


def save(systems: Mapping[str, System]) -> None:
    rounded = {name: {key: float(f"{x:.3g}") for key, x in s._asdict().items()} for name, s in sorted(systems.items())}
    FITTED.write_text("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in rounded.items()) + "\n}\n")
