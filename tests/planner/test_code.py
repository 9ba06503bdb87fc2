"""The generated instructions and the predicted time, against what can be worked out by hand."""

from dataclasses import replace
from textwrap import dedent

import pytest

import autopar
from autopar import planner
from autopar.codegen.passes import make_code
from autopar.codegen.verify import collectives, verify
from autopar.job.hardware.parts import Axis, Line, Rates
from autopar.planner.simulator import first_rank
from autopar.planner.stored import decided
from bench.traced import on_trace
from tests.planner.models import mlp


def code_of(strategy):
    def work(joint, mesh, cluster, options, **names):
        plan = planner.make_plan(joint, mesh, cluster, options, **names)
        space, decisions = decided(joint, plan, options)
        return make_code(first_rank(space, cluster, options), decisions, options.backend).chunks[0]

    model, inputs = mlp(64, 256, 1024, 256)
    return on_trace(model, "cpu:2", inputs, {"strategy": strategy, "bucket_mb": 0.1, "microbatches": 1}, work)


def listing(code):
    """The collectives, products and attention in order, for people to read."""
    lines = []
    for number, segment in enumerate(code.segments):
        lines.append(f"backward {number}" if number else "forward")
        for instruction in segment.instructions:
            if instruction.role == "wait":
                lines.append(f"  wait {' '.join(resharding.name for resharding in instruction.reshardings)}")
            elif instruction.option and instruction.op and instruction.op.is_heavy and instruction.role != "exchange":
                lines.append(f"  {instruction.role} {instruction.op.node.target} {instruction.option}")
            lines += (f"  {line}" for line in collectives(instruction))
    return "\n".join(lines)


LISTINGS = {
    "ddp": """
        forward
          compute aten.mm.default S0,R | R,R -> S0,R
          compute aten.mm.default S0,R | R,R -> S0,R
          all_reduce(0) ;P0 ->
        backward 1
          compute aten.mm.default R,S0 | S0,R -> R,R;P0
          reduce 2.weight: all_reduce(0) in torch.float32
          wait 2.weight
        backward 2
          compute aten.mm.default S0,R | R,R -> S0,R
          compute aten.mm.default R,S0 | S0,R -> R,R;P0
          reduce 0.weight: all_reduce(0) in torch.float32
          wait 0.weight
    """,
    "zero3": """
        forward
          gather 0.weight: all_gather(0) in torch.float32
          wait 0.weight
          compute aten.mm.default S0,R | R,R -> S0,R
          gather 2.weight: all_gather(0) in torch.float32
          wait 2.weight
          compute aten.mm.default S0,R | R,R -> S0,R
          all_reduce(0) ;P0 ->
        backward 1
          compute aten.mm.default R,S0 | S0,R -> R,R;P0
          reduce 2.weight: reduce_scatter(0) in torch.float32
          wait 2.weight
        backward 2
          gather 2.weight: all_gather(0) in torch.float32
          wait 2.weight
          compute aten.mm.default S0,R | R,R -> S0,R
          compute aten.mm.default R,S0 | S0,R -> R,R;P0
          reduce 0.weight: reduce_scatter(0) in torch.float32
          wait 0.weight
    """,
    "tp": """
        forward
          compute aten.mm.default R,R | R,S0 -> R,S0
          compute aten.mm.default R,S0 | S0,R -> R,R;P0
          all_reduce(0) R,R;P0 -> R,R
        backward 1
          compute aten.mm.default R,R | R,S0 -> R,S0
          reduce 2.weight: in torch.float32
          wait 2.weight
        backward 2
          compute aten.mm.default R,R | R,S0 -> R,S0
          compute aten.mm.default S0,R | R,R -> S0,R
          reduce 0.weight: in torch.float32
          wait 0.weight
    """,
}


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "tp"])
def test_listings(strategy):
    lines = [line.rstrip() for line in listing(code_of(strategy)).splitlines()]
    assert lines == dedent(LISTINGS[strategy]).strip().splitlines()


@pytest.mark.parametrize(
    ("lost", "words"),
    [(lambda each: each.role == "wait", "never waits|nothing has made"), (lambda each: each.role == "gather", "made")],
)
def test_faulty_code_is_caught(lost, words):
    code = code_of("zero3")
    code.segments[0].instructions.remove(next(filter(lost, code.segments[0].instructions)))
    with pytest.raises(autopar.PlanError, match=words):
        verify(code)


def plain_cluster(ranks):
    """1 TFLOP/s and links of 1 GB/s, without latency or overlap. All else is free."""
    cluster, line = autopar.Cluster.preset("h100", (ranks,)), Line(0.0, 1e9)
    free = {"launch_s": 0.0, "issue_s": 0.0, "idle_results": 0.0, "memory_bandwidth": 1e24, "elementwise_flops": 1e24}
    return replace(
        cluster,
        kernels=replace(cluster.kernels, matmul=Rates(1e12, 1e12, 1e12, 1e12), **free),
        network=replace(cluster.network, launch_s=0.0, inside=line, straggling=0.0, spread=0.0),
        axes=(Axis(line, line, line, line),),
        overlap=0.0,
    )


@pytest.mark.parametrize("cuda_graphs", [True, "auto"])
def test_new_prices_leave_the_memory_of_cuda_graphs_as_it_is(cuda_graphs):
    def work(joint, mesh, cluster, options, **names):
        plan = planner.make_plan(joint, mesh, cluster, options, can_replay=True, **names)
        return plan, planner.repriced(joint, plan, cluster, options)

    model, inputs = mlp(64, 256, 256)
    plan, again = on_trace(model, "h100:1", inputs, {"cuda_graphs": cuda_graphs}, work)
    assert plan.memory_parts["CUDA graphs"] and again.memory_curve == plan.memory_curve


def test_one_device_replays_only_if_its_host_would_lag():
    def work(joint, mesh, cluster, options, **names):
        return planner.make_plan(joint, mesh, cluster, options, can_replay=True, **names).settings.get("cuda_graphs")

    for sizes, is_replayed in (((64, 256, 256), True), ((2048, 8192, 8192), False)):
        model, inputs = mlp(*sizes)
        assert (on_trace(model, "h100:1", inputs, {"precision": "bf16"}, work) is True) == is_replayed


def test_a_step_of_data_parallelism_by_hand():
    """A rank has 1,000 rows and two weights of a million. A product is 2 GFLOP, or 2 ms, and the first layer's
    input needs no gradient: five products. A weight is 4 MB, or 4 ms. ZeRO-3 gathers both, gathers the second
    again for backward, and scatters both gradients.
    """
    model, inputs = mlp(2000, 1000, 1000, 1000)
    for strategy, transfers in (("ddp", 2), ("zero3", 5)):
        plan = autopar.solve(model, plain_cluster(2), inputs, strategy=strategy)
        assert plan.step_time == pytest.approx(5 * 2e-3 + transfers * 4e-3, rel=1e-4)


def test_a_step_of_a_pipeline_by_hand():
    """Four micro-batches of 1,000 rows pass two layers, a stage each. Sending one's activations or gradients takes
    4 ms, a product 2. The second stage starts after 2 + 4 ms, and takes 2 + 2 * 2 + 4 for each micro-batch. The first
    then has one product left.
    """
    model, inputs = mlp(4000, 1000, 1000, 1000)
    plan = autopar.solve(model, plain_cluster(2), inputs, stages=2, microbatches=4, schedule="1f1b")
    assert plan.step_time == pytest.approx((6 + 4 * 10 + 2) * 1e-3, rel=1e-4)
    assert plan.bubble == pytest.approx(1 - (4 * 8 + 4 * 10) / 2 / 48, rel=1e-4)
