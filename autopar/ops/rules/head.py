"""The chunked head and loss. Its rows split freely; ranks that split its classes merge each chunk's logsumexp."""

from __future__ import annotations

from typing import Any

from autopar.ir.layout.sizes import Size, product
from autopar.ops.kernels import scores
from autopar.ops.kernels.head import Head, head_loss, rescaled, rescaled_in_place, rows_at_once, split_head_loss
from autopar.ops.rules.algorithm import Algorithm, Expansion, PartResult, RuntimeArg, Traffic, Work
from autopar.ops.rules.letters import equation_of, present
from autopar.ops.rules.rule import Call, Local, Rule, rule


def _labelled(call: Call, rows: Size) -> Size:
    """How many of these rows the kernel computes."""
    return rows * call.count // call.args[0].shape[0] if call.count else rows


def _expand(local: Local, expansion: Expansion) -> list[PartResult | None]:
    head = Head(*local.call.args)
    (rows, width), classes, itemsize = local.operand_shape(0), local.operand_shape(1)[0], head.x.dtype.itemsize
    step, labelled = rows_at_once(width), _labelled(local.call, rows)
    chunks = max(-(-rows // step), 1) if isinstance(rows, int) else 1
    chunk_rows = -(-rows // chunks) if isinstance(rows, int) else step
    chunks = max(-(-labelled // step), 1) if isinstance(labelled, int) else chunks
    work = Work(
        flops=product((2, labelled, width, classes, 1 + sum(head.wanted[1:3]))),
        moved_bytes=classes * (labelled * itemsize * 7 + chunks * width * 3 * itemsize),
        dtype=head.x.dtype,
        kind="matmul",
        kernels=chunks * 4,
        scratch_bytes=itemsize * chunk_rows * (classes * (2 if head.inner else 1) + 2 * width),
        traffic=tuple(Traffic("all_reduce", axis, 8 * chunk_rows, chunks) for axis in local.reconciled),
        host_waits=not isinstance(head.x.shape[0], int),  # Rows that vary are worth counting, also in a replay.
    )
    call: Any = (head_loss,)
    if local.reconciled:
        call = split_head_loss, RuntimeArg.COMM, local.reconciled, local.offset("v"), head.weight.shape[0]
    return expansion.add(*call, *local.args, results=local.results(), work=work)


def _all_have_classes(local: Local) -> bool:
    return local.at(tuple(ranks - 1 for ranks in local.mesh)).size("v") > 0


_SPLIT_CLASSES = Algorithm("split classes", _expand, merges=["v"], summed=[1, 2, 3], accepts=_all_have_classes)


@rule(head_loss)
def _head_loss(call: Call) -> Rule:
    head = Head(*call.args)
    operands = present(*zip(head, ("t _", "v _", "v", "t", "t", "v", "t", "t", "t"), strict=False))
    return Rule(
        equation_of(operands, ["t", "t", "t", "t _", "v _", "v"]),
        contiguous=["v"],
        algorithms=[_SPLIT_CLASSES],
        expand=_expand,
        flops=product((2, _labelled(call, head.x.shape[0]), *head.weight.shape, 1 + sum(head.wanted[1:3]))),
    )


@rule(scores.token_scores, scores.entropy_gradients)
def _scores(call: Call) -> Rule:
    x, weight, bias = call.args[:3]
    is_forward = call.target is scores.token_scores
    operands = present((x, "t _"), (weight, "_ _"), (bias, "_"), (x, "t"), (x, "t"))
    return Rule(
        equation_of(operands, ["t _"] if is_forward else ["t _", "_ _", "_"]),
        flops=product((2 if is_forward else 6, _labelled(call, x.shape[0]), *weight.shape)),
        scratch=lambda shapes, _: min(shapes[0][0], scores.ROWS_AT_ONCE) * shapes[1][0] * (14 if is_forward else 22),
    )


@rule(rescaled)
def _rescaled(call: Call) -> Rule:
    return Rule("..., -> ...", linear=[[0]], reuses={0: rescaled_in_place})
