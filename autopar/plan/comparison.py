"""``Comparison``: the solver's plan beside the manual strategies'."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from autopar.base.units import format_bytes
from autopar.plan import Plan
from autopar.plan.report import format as fmt
from autopar.plan.report import pipeline, summary

_TIE = 1.005


class Comparison(Mapping[str, Plan | None]):
    """Each strategy's plan, or ``None`` where it does not fit. Every plan knows the others as its ``rivals``."""

    def __init__(self, plans: Mapping[str, Plan | None], out_of_memory: Collection[str] = ()) -> None:
        """``out_of_memory`` names those that were predicted to fit, and did not when they ran."""
        self._out_of_memory = out_of_memory
        figures = {name: (plan.step_time, plan.peak_memory) if plan else None for name, plan in plans.items()}
        self._plans = {
            name: plan and dataclasses.replace(plan, rivals={other: f for other, f in figures.items() if other != name})
            for name, plan in plans.items()
        }

    def __getitem__(self, strategy: str) -> Plan | None:
        return self._plans[strategy]

    def __iter__(self) -> Iterator[str]:
        return iter(self._plans)

    def __len__(self) -> int:
        return len(self._plans)

    def __repr__(self) -> str:
        fitting = {name: plan for name, plan in self._plans.items() if plan}
        if not fitting:
            names = (name + " (out of memory)" * (name in self._out_of_memory) for name in self)
            return "\n".join(fmt.paragraph(f"None of these strategies fits: {', '.join(names)}."))
        base = fitting.get("auto") or min(fitting.values(), key=_time_s)
        if base.measured_step_time is None:
            about = "Predicted, per rank and step:"
            header = ("strategy", "mesh", "step time", "relative", "peak memory", "sent", "recompute")
        else:  # The last column would not fit the width.
            about = "Per rank and step; sizes are predicted:"
            header = ("strategy", "mesh", "measured", "predicted", "relative", "peak memory", "sent")
        rows: list[tuple[str, ...]] = [header]
        for name, plan in self._plans.items():
            why = "out of memory" if name in self._out_of_memory else "does not fit"
            rows.append((_row(name, plan, base) if plan else (name, "", why, *[""] * 4))[: len(header)])
        budget = format_bytes(base.budget)
        title = f"{base.model} on {base.cluster.name}, {budget} per rank; inputs {summary.inputs(base)}"
        lines = [*fmt.paragraph(title, hanging=2), about, "", *fmt.table(rows, "<<>>>>>")]
        notes = [f"manual is {plan.strategy}." for name, plan in fitting.items() if name == "manual"]
        if "auto" in fitting:
            speed = summary.speed(dataclasses.replace(base, step_time=_time_s(base)))
            notes += [f"auto: {text.rstrip('.')}." for text in (pipeline.describe(base), speed) if text]
        lines += ["", *(line for note in [*notes, _verdict(fitting)] for line in fmt.paragraph(note, hanging=2))]
        return "\n".join(lines).rstrip()


def _time_s(plan: Plan) -> float:
    return plan.step_time if plan.measured_step_time is None else plan.measured_step_time


def _row(name: str, plan: Plan, base: Plan) -> tuple[str, ...]:
    again = sum(block.recompute != "none" for block in plan.blocks)
    return (
        name,
        fmt.shape(plan.layout_mesh),
        *(fmt.duration(time_s) for time_s in (plan.measured_step_time, plan.step_time) if time_s is not None),
        summary.ratio(_time_s(plan), _time_s(base)),
        format_bytes(plan.peak_memory) + "*" * bool(plan.host_memory),
        format_bytes(plan.comm_bytes),
        f"{again} of {len(plan.blocks)}" if again else "none",
    )


def _verdict(fitting: Mapping[str, Plan]) -> str:
    footnote = " * Offloads to host memory." * any(plan.host_memory for plan in fitting.values())
    manual = {key: _time_s(plan) for key, plan in fitting.items() if key != "auto"}
    if "auto" not in fitting or not manual:
        return ("" if manual else "No manual strategy fits.") + footnote
    best, time = min(manual, key=manual.__getitem__), _time_s(fitting["auto"])
    name = "" if best == "manual" else f", {best}"
    if max(manual[best], time) <= min(manual[best], time) * _TIE:
        return f"auto ties with the best manual strategy{name}.{footnote}"
    return f"auto is {summary.ratio(manual[best], time)} as fast as the best manual strategy{name}.{footnote}"
