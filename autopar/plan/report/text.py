"""``str(plan)``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from autopar.base.units import format_bytes
from autopar.plan.record import PlanRecord
from autopar.plan.report import format as fmt
from autopar.plan.report import link, pipeline, summary
from autopar.plan.report.fold import split_block

_BAR = 20
_MOST_ROWS = 8
_LEGEND = (
    "A layout has one entry per dimension: R is whole, S0 is split over mesh axis 0. "
    "plan.explain(name) gives a parameter's alternatives."
)


def render(plan: PlanRecord) -> str:
    sections = [
        _heading(plan),
        _totals(plan),
        _parts("Where the time goes", plan.time_parts, fmt.duration),
        _parts(f"Where the memory goes, at the peak ({plan.peak_at})", plan.memory_parts, format_bytes),
        _section("Stages", pipeline.STAGE_COLUMNS, pipeline.stage_rows(plan), "<>>>>"),
        _schedule(plan),
        link.drawing(plan),
        _parameters(plan),
        _section("Blocks", ("name", "count", "recompute", "compute", "saved"), summary.block_rows(plan), "<><>>"),
        _collectives(plan),
        _replicated(plan),
        _fallbacks(plan),
        _rivals(plan),
        fmt.paragraph(_LEGEND),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def one_line(plan: PlanRecord) -> str:
    return (
        f"<Plan for {fmt.printable(plan.model)} on {fmt.printable(summary.where(plan))}, {plan.strategy}: "
        f"predicted {fmt.duration(plan.step_time)}, {format_bytes(plan.peak_memory)}>"
    )


def briefly(plan: PlanRecord) -> str:
    timed = "" if plan.measured_step_time is None else f" Measured: {fmt.duration(plan.measured_step_time)}."
    return fmt.printable(
        f"Plan for {plan.model} on {summary.where(plan)}. {summary.recipe(plan)} {pipeline.describe(plan)}".rstrip()
        + f" Predicted: {fmt.duration(plan.step_time)} a step, {format_bytes(plan.peak_memory)} per rank.{timed}"
    )


def _by_block(rows: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Rows that start with a folded name, with each repeated block named once above its rows."""
    blocks: dict[str | int, list[Sequence[str]]] = {}
    for position, (name, *cells) in enumerate(rows):
        block, rest = split_block(name)
        group = blocks.setdefault(block or position, [(block,)] if block else [])
        group.append((f"  .{rest}" if block else name, *cells))
    return [row for group in blocks.values() for row in group]


def _section(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> list[str]:
    return [*fmt.paragraph(title), *fmt.table([header, *rows], align)] if rows else []


def _heading(plan: PlanRecord) -> list[str]:
    count = fmt.amount(summary.parameter_count(plan))
    lines = [
        f"Plan for {plan.model} ({count} parameters) on {summary.where(plan)}",
        f"Inputs: {summary.inputs(plan)}",
        f"Options: {', '.join(filter(None, [f'strategy={plan.strategy}', summary.settings(plan)]))}",
        f"Search: {summary.search(plan)}",
        summary.recipe(plan),
        pipeline.describe(plan),
    ]
    return [line for text in lines for line in fmt.paragraph(text, hanging=2)]


def _totals(plan: PlanRecord) -> list[str]:
    budget = f"{fmt.share(plan.peak_memory, plan.budget)} of the budget, {format_bytes(plan.budget)}"
    rows = [
        ("step time", fmt.duration(plan.step_time), summary.speed(plan)),
        ("peak memory", format_bytes(plan.peak_memory), budget),
        ("sent", format_bytes(plan.comm_bytes), ""),
    ]
    if plan.host_memory:
        link_bytes, busy = summary.host_link(plan)
        rows.append(("host memory", format_bytes(plan.host_memory), summary.host_share(plan)))
        rows += [(f"  {name}", format_bytes(size), "") for name, size in plan.offloaded.items() if size]
        rows.append(("host link", format_bytes(link_bytes), busy))
    if plan.measured_step_time is None:
        return ["Per rank and step (all times and sizes are predicted, not measured)", *fmt.table(rows, "<><")]
    rows.insert(0, ("measured", fmt.duration(plan.measured_step_time), "on the real mesh"))
    return ["Per rank and step (all other times and sizes are predicted)", *fmt.table(rows, "<><")]


def _parts(title: str, parts: Mapping[str, float], show: Callable[[float], str]) -> list[str]:
    total = sum(map(abs, parts.values()))
    rows = [
        (name, show(value), fmt.share(value, total), "#" * round(_BAR * value / total))
        for name, value in parts.items()
        if value
    ]
    return [*fmt.paragraph(title, hanging=2), *fmt.table(rows, "<>><")] if rows else []


def _schedule(plan: PlanRecord) -> list[str]:
    lines = pipeline.drawing(plan)
    title = (
        "Schedule, by stage (F is forward, B backward, W weights' gradients and a dot idle; "
        "odd micro-batches are in lower case)"
    )
    return [*fmt.paragraph(title, hanging=2), *lines] if lines else []


def _parameters(plan: PlanRecord) -> list[str]:
    rows = [
        (
            group.name,
            fmt.shape(group.param.shape),
            summary.layout(group.param.spec),
            summary.layout(group.param.storage),
            str(group.param.zero),
            summary.notes(group.param),
        )
        for group in summary.param_groups(plan)
    ]
    return _section("Parameters", ("name", "shape", "in use", "stored", "ZeRO", ""), _by_block(rows), "<><<><")


def _collectives(plan: PlanRecord) -> list[str]:
    purposes: dict[str, list[Sequence[str]]] = {}
    for entry in summary.traffic(plan.collectives):
        rows = purposes.setdefault(entry.label, [(entry.label,)])
        rows.append((f"  {entry.detail}", str(entry.count), format_bytes(entry.bytes_sent), fmt.duration(entry.time)))
        if entry.role in summary.PARAMETER_ROLES and len(entry.parts) > 2:
            continue  # They would repeat the table of parameters.
        rows += [(f"    {part.label}  {part.detail}",) for part in entry.parts[:_MOST_ROWS]]
        rows += _rest(entry.parts, "    ")
    title = "Collectives, per micro-batch (gathers and reductions may overlap with compute)"
    rows = [row for rows in purposes.values() for row in rows]
    return _section(title, ("purpose and kind", "count", "sent", "time"), rows, "<>>>") or ["Collectives: none"]


def _replicated(plan: PlanRecord) -> list[str]:
    rows = summary.replicated_rows(plan)
    header = ("module", "operator", "over", "time")
    return _section("Heavy work that is replicated", header, [*rows[:_MOST_ROWS], *_rest(rows)], "<<<>")


def _rest(entries: Sequence[object], indent: str = "") -> list[tuple[str]]:
    hidden = len(entries) - _MOST_ROWS
    return [(f"{indent}and {hidden} cheaper ones, which plan.to_html(path) lists",)] if hidden > 0 else []


def _fallbacks(plan: PlanRecord) -> list[str]:
    if not plan.fallbacks:
        return []
    advice = "Fallbacks: these run replicated, for want of a rule (see autopar.register_rule)"
    return [advice, *fmt.paragraph(", ".join(plan.fallbacks), 2)]


def _rivals(plan: PlanRecord) -> list[str]:
    rows = [
        (name, "does not fit", "", "")
        if figures is None
        else (name, fmt.duration(figures[0]), summary.ratio(figures[0], plan.step_time), format_bytes(figures[1]))
        for name, figures in summary.strategies(plan).items()
    ]
    header = ("strategy", "step time", "relative", "peak memory")
    return _section("Beside other strategies", header, rows if plan.rivals else [], "<>>>")
