"""The simulator plays the actions that ranks will run. It alone says how long a plan takes, and whether it fits.

``memory`` follows the tensors. ``activities`` turns instructions into demands on the device and its links, ``rank``
shares those out, and ``timing`` takes the ranks of all stages through a step.
"""

from __future__ import annotations

from functools import cached_property

import torch

from autopar.codegen.lower import Target
from autopar.codegen.passes import make_code
from autopar.ir.layout.sizes import Hints
from autopar.job.hardware.cluster import Cluster
from autopar.plan.options import Options
from autopar.planner.pricing import Pricing
from autopar.planner.simulator.memory import Memory, follow_memory
from autopar.planner.simulator.timing import Timing
from autopar.space.space import Decisions, Space


def first_rank(space: Space, cluster: Cluster, options: Options) -> Target:
    return Target(space, (0,) * len(space.mesh), torch.device(cluster.device_type), options.reduce_dtype)


class Simulator:
    """For the first rank of every stage."""

    def __init__(self, pricing: Pricing, target: Target, decisions: Decisions, options: Options) -> None:
        self.pricing, self._target, self._options = pricing, target, options
        self.decisions, self.code = decisions, make_code(target, decisions, options.backend)

    def memory(self, hints: Hints, reserved_bytes: int) -> Memory:
        """When the sizes that vary have these values."""
        return follow_memory(self._target, self.decisions, self.code, self._options, hints, reserved_bytes)

    @cached_property
    def timing(self) -> Timing:
        return Timing(self.pricing, self._target, self.decisions, self.code, self._options)
