"""``plan.explain(name)`` and ``plan.diff(other)``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autopar.base.errors import PlanError, did_you_mean
from autopar.base.units import format_bytes
from autopar.plan.record import Alternative, ParamPlan, PlanRecord
from autopar.plan.report import format as fmt
from autopar.plan.report import summary
from autopar.plan.report.fold import fold, fold_names, matches

ALTERNATIVE_COLUMNS = ("in use", "stored", "ZeRO", "offload", "step time", "peak memory", "")


def explain(plan: PlanRecord, query: str) -> str:
    groups = summary.param_groups(plan, _parameters_named(plan, str(query).strip()))
    return fmt.Text("\n\n".join("\n".join(_explain_group(plan, group)) for group in groups))


def facts(plan: PlanRecord, param: ParamPlan) -> list[str]:
    """Sentences on how a parameter is treated."""
    mesh = plan.layout_mesh
    lines = [
        f"In use as {summary.layout(param.spec)}: {summary.layout_in_words(param.spec, param, mesh)}.",
        f"Stored as {summary.layout(param.storage)}: {summary.layout_in_words(param.storage, param, mesh)}, "
        f"{format_bytes(summary.stored_bytes(param, mesh))}.",
        f"ZeRO-{param.zero}: {summary.ZERO_STAGES[param.zero]}." if param.trainable else "Frozen: it gets no gradient.",
    ]
    if param.offload:
        lines.append("Offloaded: master, gradient and optimizer state are in host memory.")
    sentences = {
        "Its update streams them through the device.": param.residency.streams,
        "The host's update also casts it for the link.": param.residency.casts,
        "A copy for forward stays on the device between calls.": param.residency.keeps_copy,
        "Its gradient adds up on the device.": param.residency.keeps_gradient,
    }
    lines += [sentence for sentence, holds in sentences.items() if holds]
    if param.aliases:
        lines.append(f"Tied to {', '.join(fold_names(param.aliases))}.")
    return lines


def alternative_rows(plan: PlanRecord, param: ParamPlan) -> list[tuple[str, ...]]:
    """The chosen treatment, then the others from the fastest, under ``ALTERNATIVE_COLUMNS``."""

    def row(choice: ParamPlan | Alternative, *figures: str) -> tuple[str, ...]:
        layouts = summary.layout(choice.spec), summary.layout(choice.storage)
        return *layouts, str(choice.zero), "yes" if choice.offload else "no", *figures

    rows = [row(param, fmt.duration(plan.step_time), format_bytes(plan.peak_memory), "chosen")]
    for other in sorted(param.alternatives, key=lambda other: (other.extra_time, other.extra_memory)):
        verdict = "over budget" if plan.peak_memory + other.extra_memory > plan.budget else ""
        changes = fmt.signed(fmt.duration(other.extra_time)), fmt.signed(format_bytes(other.extra_memory))
        rows.append(row(other, *changes, verdict))
    return rows


def _parameters_named(plan: PlanRecord, query: str) -> list[str]:
    if query in plan.params:
        return [query]
    spellings = {spelling: name for name, param in plan.params.items() for spelling in (name, *param.aliases)}
    for pattern in (query, f"*.{query.lstrip('.')}"):
        if found := [name for spelling, name in spellings.items() if matches(pattern, spelling)]:
            return list(dict.fromkeys(found))
    modules = {spelling.rpartition(".")[0] for spelling in spellings}
    hint = did_you_mean(query, [*spellings, *modules]) or " The names are those of model.named_parameters()."
    raise PlanError(f"The plan for {plan.model} has no parameter, or module with parameters, named {query!r}.{hint}")


def _explain_group(plan: PlanRecord, group: summary.ParamGroup) -> list[str]:
    param = group.param
    lines = fmt.paragraph(f"{group.name}: {fmt.shape(param.shape)}, {param.dtype}", hanging=4)
    lines += [line for fact in facts(plan, param) for line in fmt.paragraph(fact, 2, 2)]
    subjects = {*group.names, *(name.rpartition(".")[0] for name in group.names)}
    served = [collective for collective in plan.collectives if collective.subject in subjects]
    for purpose in summary.traffic(served):
        cost = f"{format_bytes(purpose.bytes_sent)} in {fmt.duration(purpose.time)}"
        lines += fmt.paragraph(f"{purpose.label.capitalize()}: {purpose.detail}, {cost}.", 2, 2)
    if not param.alternatives:
        return [*lines, "  The plan records no alternative for it."]
    title = "Alternatives, predicted with all else kept; equal blocks change together:"
    return [*lines, "", f"  {title}", *fmt.table([ALTERNATIVE_COLUMNS, *alternative_rows(plan, param)], "<<><>><")]


def diff(old: PlanRecord, new: PlanRecord) -> str:
    """What changes from ``old`` to ``new``; empty if nothing does."""
    sections = {
        "Setup": _changes(_setup(old), _setup(new)),
        "Predicted, per rank and step": _figure_changes(old, new),
        "Parameters": _changes(*({n: _treatment(p) for n, p in plan.params.items()} for plan in (old, new))),
        "Recompute": _changes(*({b.name: summary.block_treatment(b) for b in p.blocks} for p in (old, new))),
        "Collectives": _changes(_collectives(old), _collectives(new)),
    }
    if not any(sections.values()) and old.decisions != new.decisions:
        return fmt.Text("The plans differ only in the layouts of activations or the order of work.")
    return fmt.Text("\n\n".join("\n".join([title, *lines]) for title, lines in sections.items() if lines))


def _setup(plan: PlanRecord) -> dict[str, str]:
    return {
        "model": plan.model,
        "hardware": summary.where(plan),
        "inputs": summary.inputs(plan),
        "strategy": plan.strategy,
        "stages": str(plan.stages),
        "micro-batches": str(plan.microbatches),
        "schedule": plan.schedule or "none",
        "options": summary.settings(plan) or "defaults",
        "budget": format_bytes(plan.budget),
    }


def _treatment(param: ParamPlan) -> str:
    words = [summary.layout(param.spec), f"stored {summary.layout(param.storage)}", f"ZeRO-{param.zero}"]
    return " ".join(filter(None, [*words, summary.notes(param)]))


def _collectives(plan: PlanRecord) -> dict[str, str]:
    return {
        f"{t.label}: {t.detail}": f"{format_bytes(t.bytes_sent)} in {t.count}"
        for t in summary.traffic(plan.collectives)
    }


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    pairs = {name: (old.get(name, "none"), new.get(name, "none")) for name in {**old, **new}}
    by_change: dict[tuple[str, str], list[str]] = {}
    for name, members in fold((name for name, (a, b) in pairs.items() if a != b), str, pairs.get):
        by_change.setdefault(pairs[members[0]], []).append(name)
    lines = []
    for (before, after), names in by_change.items():
        if len(names) == 1:
            lines += fmt.paragraph(f"{names[0]}: {before} -> {after}", 2, 4)
        else:
            lines += fmt.paragraph(f"{before} -> {after}:", 2, 4)
            lines += [line for name in names for line in fmt.paragraph(name, 4, 2)]
    return lines


def _figure_changes(old: PlanRecord, new: PlanRecord) -> list[str]:
    figures: Sequence[tuple[str, Any, Any, Callable[[float], str]]] = (
        ("step time", old.step_time, new.step_time, fmt.duration),
        ("peak memory", old.peak_memory, new.peak_memory, format_bytes),
        ("sent", old.comm_bytes, new.comm_bytes, format_bytes),
        ("host memory", old.host_memory, new.host_memory, format_bytes),
    )
    rows = [(name, show(a), "->", show(b), f"{b / a - 1:+.1%}" if a else "") for name, a, b, show in figures if a != b]
    return fmt.table(rows, "<><>>")
