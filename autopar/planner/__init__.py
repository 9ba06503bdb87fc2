"""From a search space to a plan."""

from autopar.planner.finished import peak_memory, repriced
from autopar.planner.launching import with_host_wait
from autopar.planner.planning import compare_plans, make_plan, make_program, priced_code
from autopar.planner.widths import adopt_widths

__all__ = [
    "adopt_widths",
    "compare_plans",
    "make_plan",
    "make_program",
    "peak_memory",
    "priced_code",
    "repriced",
    "with_host_wait",
]
