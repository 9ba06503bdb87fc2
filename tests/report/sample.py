"""A made-up plan with known figures, so that tests of reports do not depend on the planner."""

import dataclasses

from autopar import Cluster, Plan, ShardingSpec
from autopar.plan.record import Alternative, BlockPlan, Collective, ParamPlan, Replicated, Span, StagePlan, TimedAction

GIB = 2**30
spec = ShardingSpec.parse


def sample_plan(mesh=(8, 8), layers=32, stack="model.layers", **changes):
    others = (
        Alternative(spec("R,R"), spec("R,R"), 0, False, -0.002, 20 * GIB),
        Alternative(spec("R,S1"), spec("S0,S1"), 3, False, 0.031, -GIB),
    )
    params = {"model.embed.weight": ParamPlan((50257, 4096), "float32", spec("R,R"), spec("S01,R"), 3, True)}
    params["model.embed.weight"] = dataclasses.replace(params["model.embed.weight"], aliases=("head.weight",))
    blocks, collectives, timeline = [], [], []
    for index in range(layers):
        name, zero = f"{stack}.{index}", 3 if index < 11 else 2
        fused = spec("(3R*4096S1),R")
        params[f"{name}.attn.qkv.weight"] = ParamPlan((12288, 4096), "float32", fused, spec("S0,S1"), 3, False)
        up = ParamPlan((14336, 4096), "float32", spec("S1,R"), spec("S1,S0"), zero, False, alternatives=others)
        params[f"{name}.mlp.up.weight"] = up
        params[f"{name}.norm.weight"] = ParamPlan((4096,), "float32", spec("R"), spec("R"), 0, False)
        blocks.append(BlockPlan(name, 0, "all" if index < 11 else "none", 0.01, GIB))
        collectives += [
            Collective("all_gather", 0, "parameter gather", "forward", f"{name}.mlp.up.weight", "", 1, 2**20, 1e-3),
            Collective("all_reduce", 1, "layout change", "forward", f"{name}.mlp", "R,R;P1 -> R,R", 2, 2**21, 2e-3),
        ]
        forward, backward = index * 0.004, layers * 0.004 + index * 0.008
        timeline += [
            Span("compute", name, "forward", forward, forward + 0.003),
            Span("blocking", name, "forward", forward + 0.003, forward + 0.004),
            Span("gather", name, "forward", forward, forward + 0.001),
            Span("compute", name, "backward", backward, backward + 0.008),
            Span("reduce", name, "backward", backward, backward + 0.002),
        ]
    params["gain"] = ParamPlan((), "float32", spec(""), spec(""), 0, False, trainable=False)
    plan = Plan(
        mesh=mesh,
        cluster=Cluster.preset("h100", mesh),
        strategy="auto",
        model="Sample",
        inputs={"input_ids": (64, 4096)},
        settings={"precision": "bf16", "accumulation": 1, "pins": {}},
        step_time=0.4,
        peak_memory=60 * GIB,
        budget=70 * GIB,
        comm_bytes=5 * GIB,
        gap=0.0042,
        status="optimal",
        solve_seconds=2.5,
        fallbacks=("custom.mystery",),
        params=params,
        blocks=tuple(blocks),
        collectives=tuple(collectives),
        replicated=(Replicated("head", "aten.mm", (1,), 0.02),),
        time_parts={"compute": 0.3, "blocking communication": 0.08, "optimizer": 0.02},
        memory_parts={"parameters": 5 * GIB, "optimizer state": 10 * GIB, "activations": 45 * GIB},
        peak_at="the loss",
        host_memory=0,
        memory_curve=((0.0, 15 * GIB), (layers * 0.004, 60 * GIB), (layers * 0.012, 20 * GIB)),
        timeline=tuple(timeline),
        output_times={"loss": 1e-5},
        decisions={"options": [1, 2.5, None, "x"]},
        rivals={"ddp": None, "zero3": (0.5, 50 * GIB), "tp": (0.8, 66 * GIB)},
    )
    return dataclasses.replace(plan, **changes)


def pipelined_plan(microbatches=4, listed=range(4), **changes):
    """Two stages in GPipe's order, whose forward takes a second and whose backward takes two."""
    turns = []
    for stage in range(2):
        for number in listed:
            forward, backward = stage + number, microbatches + 1 + 2 * (1 - stage + number)
            turns.append(TimedAction(stage, "forward", stage, number, forward, forward + 1))
            turns.append(TimedAction(stage, "backward", stage, number, backward, backward + 2))
    facts = {
        "grid": (2, 4, 8),
        "stages": 2,
        "microbatches": microbatches,
        "schedule": "gpipe",
        "bubble": 1 / (microbatches + 1),
        "stage_plans": (StagePlan((0, 1), 12.0, 60 * GIB, 4), StagePlan((2, 3), 12.0, 41 * GIB, 3)),
        "turns": tuple(turns),
        "tokens": 64 * 4096,
        "flops": 0.4 * 64 * 989e12 * 0.45,
    }
    return sample_plan(layers=4, **facts | changes)
