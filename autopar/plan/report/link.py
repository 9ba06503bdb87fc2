"""The timeline of a rank's link to its host, and of the host's cores."""

from __future__ import annotations

from autopar.plan.record import PlanRecord
from autopar.plan.report import format as fmt
from autopar.plan.report.pipeline import LETTERS, cell

LANES = {"to_device": "link to device", "to_host": "link to host", "cores": "host's cores"}
_LETTERS = LETTERS | {"optimizer": "U"}
_INDENT = 18


def drawing(plan: PlanRecord) -> list[str]:
    """A title, and a line for the device and each lane, in which a column shows what fills most of that time."""
    if not any(span.lane in LANES for span in plan.timeline):
        return []
    end, columns = max(span.end for span in plan.timeline), fmt.WIDTH - _INDENT
    title = f"Host link, over {fmt.duration(end)} (U is the update, F forward, B backward; lower case is mostly idle)"
    lines = fmt.paragraph(title, hanging=2)
    for lane, name in {"compute": "device", **LANES}.items():
        spans = [(span.start, span.end, _LETTERS.get(span.phase, "?")) for span in plan.timeline if span.lane == lane]
        times = [(end * n / columns, end * (n + 1) / columns) for n in range(columns)]
        cells = (cell(spans, *own).strip(".") or cell(spans, *own, least_share=0.05).lower() for own in times)
        lines += [f"  {name}".ljust(_INDENT) + "".join(cells)] * bool(spans)
    return lines
