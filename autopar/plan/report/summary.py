"""A plan's facts, folded and put into words, for both the text and the page."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from autopar.base.units import format_bytes
from autopar.ir.layout.spec import MeshShape, ShardingSpec
from autopar.plan.record import BlockPlan, Collective, ParamPlan, PlanRecord
from autopar.plan.report import format as fmt
from autopar.plan.report.fold import fold

PARAMETER_ROLES = ("parameter gather", "gradient reduction", "offload")
ZERO_STAGES = (
    "master and optimizer state are split no further than the copy in use",
    "master and optimizer state are split",
    "master, optimizer state and gradient are split, and the gathered copy stays until backward",
    "master, optimizer state and gradient are split, and the parameter is gathered again for backward",
)
_RECOMPUTE = {"none": "no", "cheap": "cheap ops", "layers": "all but attention", "all": "everything"}
_USUAL_SETTINGS = {
    "batch": "global",
    "master_weights": True,
    "optimizer_states": 2,
    "accumulation": 1,
    "backend": "eager",
    "statistics": "batch",
}
_SHOWN_ELSEWHERE = ("memory", "host_memory")


@dataclass(frozen=True)
class ParamGroup:
    """Parameters of repeated blocks that the plan treats alike."""

    name: str
    names: tuple[str, ...]
    param: ParamPlan


@dataclass(frozen=True)
class TrafficTotal:
    """Collectives added up: all of one purpose, kind and axis (with ``parts``), or those of one subject."""

    label: str
    detail: str
    count: int
    bytes_sent: int
    time: float
    role: str = ""
    parts: tuple[TrafficTotal, ...] = ()


def param_groups(plan: PlanRecord, names: Iterable[str] | None = None) -> list[ParamGroup]:
    groups = fold(plan.params if names is None else names, str, lambda name: _treatment(plan.params[name]))
    return [ParamGroup(text, tuple(members), plan.params[members[0]]) for text, members in groups]


def _treatment(param: ParamPlan) -> tuple:
    return param.shape, param.dtype, param.spec, param.storage, param.zero, notes(param)


def notes(param: ParamPlan) -> str:
    flags = {"frozen": not param.trainable, "tied": bool(param.aliases), "offload": param.offload}
    flags |= {"offload": False, "streamed": True} if param.residency.streams else {}
    return ",".join(word for word, holds in flags.items() if holds)


def stored_bytes(param: ParamPlan, mesh: MeshShape) -> int:
    """The master's size on the rank that holds the most."""
    return math.prod(param.storage.local_shape(param.shape, mesh)) * getattr(torch, param.dtype).itemsize


def parameter_count(plan: PlanRecord) -> int:
    return sum(math.prod(param.shape) for param in plan.params.values())


def layout(spec: ShardingSpec) -> str:
    return str(spec) or "-"


def layout_in_words(spec: ShardingSpec, param: ParamPlan, mesh: MeshShape) -> str:
    splits = [
        f"{'' if factor.size is None else f'a factor of {factor.size} in '}dimension {index} "
        f"split {math.prod(mesh[axis] for axis in factor.axes)} ways over {axes(factor.axes)}"
        for index, dim in enumerate(spec.dims)
        for factor in dim
        if factor.axes
    ]
    if not splits:
        return "whole on every rank"
    return f"{' and '.join(splits)}; a rank holds {fmt.shape(spec.local_shape(param.shape, mesh))}"


def axes(numbers: tuple[int, ...]) -> str:
    return f"{'axis' if len(numbers) == 1 else 'axes'} {','.join(map(str, numbers))}"


def where(plan: PlanRecord) -> str:
    grid = f", used as {fmt.shape(plan.layout_mesh)}" * (plan.layout_mesh != plan.mesh)
    return f"mesh {fmt.shape(plan.mesh)} ({plan.cluster.name}){grid}"


def speed(plan: PlanRecord) -> str:
    """Empty for a plan from before they were recorded."""
    tokens = f"{fmt.rate(plan.tokens_per_s)} tokens/s on all ranks" if plan.tokens_per_s else ""
    return ", ".join(filter(None, [tokens, f"MFU {fmt.share(plan.mfu, 1)}" * bool(plan.flops)]))


def inputs(plan: PlanRecord) -> str:
    return ", ".join(f"{name} {fmt.shape(sizes)}" for name, sizes in plan.inputs.items()) or "none"


def settings(plan: PlanRecord) -> str:
    """The options that are not at their defaults."""
    shown = {
        name: value
        for name, value in plan.settings.items()
        if name not in _SHOWN_ELSEWHERE and value not in (None, {}, [], ()) and value != _USUAL_SETTINGS.get(name)
    }
    return ", ".join(f"{name}={_setting(value)}" for name, value in shown.items())


def _setting(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {entry}" for key, entry in value.items()) + "}"
    return f"[{', '.join(map(str, value))}]" if isinstance(value, list | tuple) else str(value)


def gap(plan: PlanRecord) -> str:
    return f"gap {plan.gap:.2%} to the proven bound" if math.isfinite(plan.gap) else "no proven bound"


def search(plan: PlanRecord) -> str:
    status = "stopped at the time limit" if plan.status == "time limit" else plan.status
    return f"{status}, {gap(plan)}, planned in {fmt.duration(plan.solve_seconds)}"


def host_share(plan: PlanRecord) -> str:
    if plan.host_budget is None:
        return "for offload"
    return f"{fmt.share(plan.host_memory, plan.host_budget)} of the budget, {format_bytes(plan.host_budget)}"


def host_parts(plan: PlanRecord) -> str:
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in plan.offloaded.items() if size)


def host_link(plan: PlanRecord) -> tuple[int, str]:
    """The bytes that cross a rank's link to the host for one micro-batch, and how long each direction is busy."""
    ways = {kind: [entry for entry in plan.collectives if entry.kind == kind] for kind in ("to_device", "to_host")}
    down_s, up_s = (sum(entry.time for entry in own) / plan.stages for own in ways.values())
    size = sum(entry.bytes_sent for own in ways.values() for entry in own) // plan.stages
    return size, f"a micro-batch: {fmt.duration(down_s)} in, {fmt.duration(up_s)} out"


def traffic(collectives: Iterable[Collective]) -> list[TrafficTotal]:
    """The collectives by purpose, the costliest first."""
    purposes: dict[tuple[str, str, int, str], list[Collective]] = {}
    for entry in collectives:
        purposes.setdefault((entry.role, entry.kind, entry.axis, entry.phase), []).append(entry)
    totals = []
    for (role, kind, axis, phase), entries in purposes.items():
        folded = fold(entries, lambda entry: entry.subject, lambda entry: entry.detail)
        parts = _by_time(_total(subject or "(model)", _change(members[0]), members) for subject, members in folded)
        means = kind.replace("_", "-") + ("" if role == "offload" else f" on axis {axis}")
        totals.append(_total(f"{role} in {phase}", means, entries, role, parts))
    return list(_by_time(totals))


def _change(collective: Collective) -> str:
    """The layouts before and after; a scalar's has no entries."""
    sides = [side.strip() for side in collective.detail.split("->")]
    return " -> ".join(f"scalar{side}" if len(sides) > 1 and side[:1] in ("", ";") else side for side in sides)


def _total(
    label: str, detail: str, of: list[Collective], role: str = "", parts: tuple[TrafficTotal, ...] = ()
) -> TrafficTotal:
    sums = sum(c.count for c in of), sum(c.bytes_sent for c in of), sum(c.time for c in of)
    return TrafficTotal(label, detail, *sums, role, parts)


def _by_time(entries: Iterable[TrafficTotal]) -> tuple[TrafficTotal, ...]:
    return tuple(sorted(entries, key=lambda entry: -entry.time))


def block_treatment(block: BlockPlan) -> str:
    return _RECOMPUTE[block.recompute] + ", in tiles" * block.is_tiled + ", saves to the host" * block.offload


def block_rows(plan: PlanRecord) -> list[tuple[str, ...]]:
    """Name, count, recompute, compute time and saved bytes of each group of equal blocks."""
    return [
        (
            name or "(model)",
            str(len(blocks)),
            block_treatment(blocks[0]),
            fmt.duration(sum(block.compute_time for block in blocks)),
            format_bytes(sum(block.saved_bytes for block in blocks)),
        )
        for name, blocks in fold(plan.blocks, lambda block: block.name, block_treatment)
    ]


def replicated_rows(plan: PlanRecord) -> list[tuple[str, ...]]:
    """Module, operator, axes and time of the heavy work that ranks repeat, the costliest first."""
    folded = fold(plan.replicated, lambda work: work.module, lambda work: (work.operator, work.axes))
    timed = sorted(((sum(w.time for w in works), name, works[0]) for name, works in folded), key=lambda t: -t[0])
    return [(name or "(model)", work.operator, axes(work.axes), fmt.duration(time)) for time, name, work in timed]


def strategies(plan: PlanRecord) -> dict[str, tuple[float, int] | None]:
    """The plan itself, then its rivals."""
    own = {plan.strategy: (plan.step_time, plan.peak_memory)}
    return {**own, **plan.rivals, **own}


def ratio(time: float, base_time: float) -> str:
    return f"{time / base_time:.2f}x" if base_time else "-"


def recipe(plan: PlanRecord) -> str:
    """The plan's main choices in one sentence, by share of the parameters."""
    total = parameter_count(plan)

    def part(chosen: Iterable[ParamPlan]) -> str:
        count = sum(math.prod(param.shape) for param in chosen)
        return "" if not count else "all" if count == total else fmt.share(count, total)

    params = plan.params.values()
    shares = {"used split": part(p for p in params if p.spec.split_axes)}
    shares |= {f"ZeRO-{stage}": part(p for p in params if p.zero == stage) for stage in (1, 2, 3)}
    shares["offloaded"] = part(p for p in params if p.offload)
    weights = ", ".join(f"{text} {what}" for what, text in shares.items() if text) or "whole on every rank"
    again = sum(block.recompute != "none" for block in plan.blocks)
    return f"Weights: {weights}. Recompute: {f'{again} of {len(plan.blocks)} blocks' if again else 'none'}."
