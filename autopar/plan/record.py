"""The fields of a plan: what the planner decided and what it predicts. Times are seconds; bytes are per rank."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field

from autopar.base.serialization import Count, Natural, NotNegative, Unbounded, stored_as
from autopar.ir.layout.spec import MeshShape, ShardingSpec
from autopar.ir.residency import Residency
from autopar.job.hardware.cluster import Cluster

StoredSpec = Annotated[ShardingSpec, stored_as(ShardingSpec.parse, str)]


@dataclass(frozen=True)
class Alternative:
    """Another way to treat a parameter, and what it would change if nothing else moved. Equal blocks move together."""

    spec: StoredSpec
    storage: StoredSpec
    zero: int
    offload: bool
    extra_time: Unbounded
    extra_memory: int


@dataclass(frozen=True)
class ParamPlan:
    shape: tuple[Natural, ...]
    dtype: str
    """Of the master, such as ``"float32"``."""
    spec: StoredSpec
    """The layout in use."""
    storage: StoredSpec
    """The layout of the master: whole dimensions, with axes in mesh order."""
    zero: Annotated[int, Field(ge=0, le=3)]
    offload: bool
    keep: bool = True
    """The gathered copy stays until backward."""
    defer: bool = False
    """``no_sync()`` may put the gradient's reduction off."""
    trainable: bool = True
    aliases: tuple[str, ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    residency: Residency = field(default_factory=Residency)


@dataclass(frozen=True)
class BlockPlan:
    """A stretch of forward, with its backward. Blocks of one ``family`` have equal structure and share layouts."""

    name: str
    family: int
    recompute: Annotated[str, Field(pattern="^(none|cheap|layers|all)$")]
    """``"none"``, ``"cheap"`` (all but products and attention), ``"layers"`` (all but attention) or ``"all"``."""
    compute_time: float
    saved_bytes: int
    stage: int = 0
    offload: bool = False
    """What it saves waits on the host."""
    is_tiled: bool = False
    """Its layers run in tiles of positions."""


@dataclass(frozen=True)
class Collective:
    """Equal collectives of one module."""

    kind: str
    """A step of the layout converter, or ``"send"`` for a message to a neighbour."""
    axis: int
    role: str
    """``"parameter gather"``, ``"gradient reduction"``, ``"layout change"``, ``"output"`` or ``"offload"``."""
    phase: str
    """``"forward"`` or ``"backward"``."""
    subject: str
    """The parameter, output or module that it serves."""
    detail: str
    """Such as ``"S0,R -> R,R"``."""
    count: int
    bytes_sent: int
    time: float
    """Like ``bytes_sent``, of all ``count`` together, for one micro-batch."""


@dataclass(frozen=True)
class Replicated:
    """Heavy work that several ranks repeat."""

    module: str
    operator: str
    axes: tuple[int, ...]
    time: float


@dataclass(frozen=True)
class Span:
    """A stretch of one micro-batch's simulated timeline."""

    lane: str
    """``"compute"``, ``"blocking"`` (collectives that compute waits for), ``"gather"`` or ``"reduce"``; or the host's
    ``"to_device"``, ``"to_host"`` or ``"cores"``."""
    label: str
    phase: str
    """``"forward"``, ``"backward"`` or ``"optimizer"``."""
    start: float
    end: float


@dataclass(frozen=True)
class StagePlan:
    """The ranks that run one stage of a pipeline."""

    blocks: tuple[Natural, ...]
    """Positions in the plan's ``blocks``."""
    busy_time: float
    peak_memory: Natural
    in_flight: int
    """The most micro-batches whose activations it holds at once, counting each of its chunks apart."""


@dataclass(frozen=True)
class TimedAction:
    """A stage's work on one micro-batch, on the simulated schedule."""

    stage: Natural
    kind: str
    """``"forward"``, ``"backward"``, or ``"weights"`` where the weights' gradients are computed apart."""
    chunk: int
    microbatch: int
    start: float
    end: float


@dataclass(frozen=True, repr=False)
class PlanRecord:
    """A plan's facts, from which reports and files are made."""

    mesh: tuple[Count, ...]
    cluster: Annotated[Cluster, stored_as(partial(Cluster.from_dict, may_be_edited=False), Cluster.to_dict)]
    strategy: str
    model: str
    """The model's class name."""
    inputs: dict[str, tuple[int, ...]]
    settings: dict[str, Any]
    """The options that shaped the plan, as JSON values."""
    step_time: NotNegative
    """Of ``settings["accumulation"]`` calls and one optimizer step."""
    peak_memory: Natural
    budget: Natural
    comm_bytes: Natural
    gap: Unbounded
    status: str
    """``"optimal"``, ``"time limit"``, or ``"feasible"`` where the search ended short of a proof."""
    solve_seconds: float
    fallbacks: tuple[str, ...]
    params: dict[str, ParamPlan]
    blocks: tuple[BlockPlan, ...]
    collectives: tuple[Collective, ...]
    replicated: tuple[Replicated, ...]
    time_parts: dict[str, float]
    """They add up to ``step_time``."""
    memory_parts: dict[str, int]
    """They add up to ``peak_memory``."""
    peak_at: str
    host_memory: int
    """What the fullest rank keeps on its host. ``offloaded`` has its parts."""
    memory_curve: tuple[tuple[float, int], ...]
    """(time, bytes) along ``timeline``."""
    timeline: tuple[Span, ...]
    output_times: dict[str, float]
    """What delivering each output costs."""
    decisions: dict[str, Any]
    """JSON values from which the planner rebuilds the program without solving."""
    grid: tuple[Count, ...] = ()
    """The shape that layouts are on, where it is not ``mesh``. With stages, its axis 0 is the stages."""
    stages: Count = 1
    microbatches: Count = 1
    schedule: str | None = None
    """``None`` without stages."""
    bubble: float = 0.0
    """The share of a step in which the average stage waits for others."""
    stage_plans: tuple[StagePlan, ...] = ()
    """Empty without stages. With them, the facts about memory above are those of the fullest."""
    turns: tuple[TimedAction, ...] = ()
    """The schedule of one call. Of a long one, only the first and last micro-batches."""
    tokens: int = 0
    """Of a step, on all devices; 0 where the inputs have none."""
    flops: float = 0.0
    """Of a step's products and attention, without what is recomputed or repeated."""
    kernel_times: dict[str, float] = field(default_factory=dict)
    """Of one micro-batch through all stages, by kind: "matmul", "attention", "convolution" and "memory"."""
    launches: int = 0
    """The kernels that make up ``kernel_times``."""
    rivals: dict[str, tuple[float, int] | None] = field(default_factory=dict)
    """(step time, peak memory) of each manual strategy, where they were compared; ``None`` if it does not fit."""
    measured_step_time: NotNegative | None = None
    """``None`` unless the plan was timed on a real mesh."""
    host_activations: Natural = 0
    """The part of ``host_memory`` that is saved activations."""

    @property
    def layout_mesh(self) -> MeshShape:
        """The shape whose axes the layouts and collectives name."""
        return self.grid or self.mesh

    @property
    def host_budget(self) -> int | None:
        return self.settings.get("host_memory") or self.cluster.host_memory

    @property
    def offloaded(self) -> dict[str, int]:
        """``host_memory`` in parts. The state is masters and optimizer state; weights are those without a gradient."""
        trained = {entry.subject for entry in self.collectives if entry.kind == "to_host"}
        trained |= {name for name, param in self.params.items() if param.residency.keeps_gradient}
        sums = max((self.settings.get("accumulation", 1) > 1) + (self.stages * self.microbatches > 1), 1)
        held = [Counter[bool]() for _ in range(self.stages)]
        for name, param in self.params.items():
            if param.offload:
                shard = param.storage.with_stages(()).local_shape(param.shape, self.layout_mesh)
                for stage in param.storage.stages if self.stages > 1 else (0,):
                    held[stage][name in trained] += math.prod(shard) * getattr(torch, param.dtype).itemsize
        moments = self.settings.get("optimizer_states", 2) * (1 if self.settings.get("master_weights", True) else 2)
        fullest = max(held, key=lambda own: own[False] + own[True] * (1 + sums + moments))
        gradients, weights = sums * fullest[True], fullest[False]
        state = max(self.host_memory - gradients - weights - self.host_activations, 0)
        return {"state": state, "gradients": gradients, "weights": weights, "activations": self.host_activations}

    @property
    def tokens_per_s(self) -> float | None:
        """Of all devices; ``None`` where the inputs have no tokens."""
        return self.tokens / self.step_time if self.tokens and self.step_time else None

    @property
    def mfu(self) -> float:
        """The model's own arithmetic as a share of the devices' peak."""
        return self.flops / (self.step_time * self.peak_flops) if self.step_time else 0.0

    @property
    def peak_flops(self) -> float:
        """Of all devices, in the plan's main dtype. Float8 counts against the peak of bf16."""
        elements = Counter({"float32": 0})
        for param in self.params.values():
            elements[param.dtype] += math.prod(param.shape)
        dtype = torch.bfloat16 if self.settings.get("precision") else getattr(torch, elements.most_common(1)[0][0])
        return math.prod(self.mesh) * self.cluster.kernels.peak_flops(dtype)
