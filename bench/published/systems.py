"""What another system makes of a plan's bill: a few fitted numbers for each piece of software."""

from __future__ import annotations

import json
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
    launch_us: float = 60.0
    """Its host's time for each of autopar's kernels."""
    state: float = 1.0
    activations: float = 1.0
    logits: float = 1.0
    """How many more copies of the logits its loss keeps."""


class Prediction(NamedTuple):
    step_s: float
    peak_memory_gib: float
    out_of_memory: bool


def predict(run: Run, bill: Bill, system: System | None) -> Prediction:
    """Without a system, the plan's own figures."""
    if system is None:
        time_s, peak = sum(bill[:7]), max(activations + state for activations, _, state in bill.stages)
    else:
        time_s, peak = step_s(bill, run.compiled, system), peak_gib(np.array(bill.stages).T, system).max()
    return Prediction(float(time_s), float(peak), bool(peak > bill.capacity_gib))


def step_s(bill: Bill, compiled: bool, system: System) -> float:
    share = np.where(compiled, COMPILED_SHARE, 1)
    device_s = (
        bill.products_s * system.products
        + bill.attention_s * system.attention
        + bill.pointwise_s * system.pointwise * share
        + bill.inside_s * system.inside
        + bill.between_s * system.between
        + bill.parameters_s * system.parameters
    )
    host_s = bill.launches * system.launch_us * 1e-6 * share
    # The host runs ahead of the device, so the slower sets the pace; where they are close, each waits at times.
    return (device_s**8 + host_s**8) ** (1 / 8) + bill.optimizer_s


def peak_gib(stages: np.ndarray, system: System) -> np.ndarray:
    activations, logits, state = stages
    return activations * system.activations + logits * system.logits + state * system.state


def family(name: str) -> str:
    return name.partition("-")[0]


def nearest(systems: Mapping[str, System], name: str) -> System:
    """A system that was not fitted gets the numbers of its other releases, or else of all software."""
    return systems.get(name) or systems.get(f"{family(name)}-*") or systems.get("*") or System()


def load() -> dict[str, System]:
    return {name: System(**numbers) for name, numbers in json.loads(FITTED.read_text()).items()}


def save(systems: Mapping[str, System]) -> None:
    rounded = {name: {key: float(f"{x:.3g}") for key, x in s._asdict().items()} for name, s in sorted(systems.items())}
    FITTED.write_text("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in rounded.items()) + "\n}\n")
