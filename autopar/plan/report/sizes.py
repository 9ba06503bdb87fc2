"""Plans for several sizes of one job, as ``autopar fit`` reports them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autopar.base.units import format_bytes
from autopar.plan.record import PlanRecord
from autopar.plan.report import format as fmt
from autopar.plan.report import page

_DAY_S = 86400
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "devices": ("devices", "{:,}".format),
    "batch": ("batch", "{:,}".format),
    "seq": ("seq", "{:,}".format),
    "mesh": ("mesh", fmt.shape),
    "stages": ("stages", str),
    "microbatches": ("micro", str),
    "step_time": ("step", fmt.duration),
    "tokens_per_s": ("tokens/s", fmt.rate),
    "mfu": ("MFU", "{:.0%}".format),
    "peak_memory": ("memory", format_bytes),
    "host_memory": ("host", format_bytes),
    "days": ("days", fmt.rate),
    "cost": ("cost", fmt.rate),
}
_PLOTTED = {"tokens_per_s": "Tokens a second", "step_time": "Step time", "peak_memory": "Peak memory"}
_PLOTTED |= {"mfu": "MFU", "days": "Days", "cost": "Cost"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 360, 22, 150


def size_row(
    plan: PlanRecord, batch: int | None, seq: int | None, tokens: float | None, price: float | None
) -> dict[str, Any]:
    """``tokens`` are those of the whole training, and ``price`` is for a device and an hour."""
    row: dict[str, Any] = {"devices": math.prod(plan.mesh), "batch": batch, "seq": seq, "mesh": list(plan.mesh)}
    names = ("stages", "microbatches", "step_time", "tokens_per_s", "mfu", "peak_memory")
    row |= {name: getattr(plan, name) for name in names}
    if plan.settings.get("offload") is not False:
        row["host_memory"] = plan.host_memory
    if tokens and plan.tokens_per_s:
        row["days"] = tokens / plan.tokens_per_s / _DAY_S
        if price:
            row["cost"] = row["days"] * 24 * row["devices"] * price
    return row


@dataclass(frozen=True)
class SizeReport:
    title: str
    varied: str
    """The key that differs among the rows: "devices", "batch" or "seq"."""
    rows: Sequence[dict[str, Any]]
    notes: Sequence[str]
    link: Sequence[str] = ()
    """The host link's timeline, for the smallest job that offloads."""

    def __str__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = [" ".join(f"{cell:>{width}}" for cell, width in zip(line, widths, strict=True)) for line in cells]
        notes = [line for note in self.notes for line in fmt.paragraph(note)]
        return "\n".join([*fmt.paragraph(f"{self.title} Predicted:"), "", *table, "", *notes, "", *self.link]).rstrip()

    def html(self) -> str:
        plots = [self._plot(key, title) for key, title in _PLOTTED.items() if self._has(key)]
        return page.template("sizes.html").render(
            sizes=self, cells=self._cells(), plots=plots, style=page.asset("page.css"), bottom=_BOTTOM
        )

    def _has(self, key: str) -> bool:
        return all(row.get(key) is not None for row in self.rows)

    def _cells(self) -> list[list[str]]:
        fixed = {"devices", "batch", "seq"} - {self.varied}
        columns = {key: column for key, column in _COLUMNS.items() if self._has(key) and key not in fixed}
        rows = ([show(row[key]) for key, (_, show) in columns.items()] for row in self.rows)
        return [[title for title, _ in columns.values()], *rows]

    def _plot(self, key: str, title: str) -> dict[str, Any]:
        """Sizes lie on a logarithmic axis, and figures on one that starts at zero."""
        places = [math.log(row[self.varied] or 1) for row in self.rows]
        span, highest = places[-1] - places[0] or 1, max(row[key] for row in self.rows) or 1
        points = [
            {
                "x": round(_LEFT + (_RIGHT - _LEFT) * (place - places[0]) / span, 1),
                "y": round(_BOTTOM - (_BOTTOM - _TOP) * row[key] / highest, 1),
                "size": f"{row[self.varied] or 0:,}",
                "figure": _COLUMNS[key][1](row[key]),
            }
            for place, row in zip(places, self.rows, strict=True)
        ]
        return {"title": title, "points": points}
