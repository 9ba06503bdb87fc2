"""From a search space to a plan."""

from autopar.planner.planning import compare_plans, make_plan, make_program, peak_memory, priced_code, repriced
from autopar.planner.widths import adopt_widths

__all__ = [
    "adopt_widths",
    "compare_plans",
    "make_plan",
    "make_program",
    "peak_memory",
    "priced_code",
    "repriced",
]
