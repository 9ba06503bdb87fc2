"""Loss functions. A mean is over the whole batch, however unevenly ranks share it."""

from __future__ import annotations

from collections.abc import Callable

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Shape, product
from autopar.ops.kernels import shares
from autopar.ops.rules.letters import (
    argument,
    aten,
    broadcast,
    broadcasting,
    by_name,
    common_shape,
    free,
    on_contiguous,
    ops,
    unsplit,
    without,
)
from autopar.ops.rules.reductions import share_of_mean
from autopar.ops.rules.rule import Call, Dims, Local, LocalCall, Rule, rule

NONE, MEAN = 0, 1
"""ATen's numbers for a loss's ``reduction``."""


def _averaged(call: Call, dims: Dims, shape: Shape, backward: bool) -> Callable[[Local], LocalCall] | None:
    """The ``local`` that turns a rank's mean over ``dims`` into its share of the global one."""

    def local_call(local: Local) -> LocalCall:
        mine = tuple(local.size(letters[0]) if letters else size for letters, size in zip(dims, shape, strict=True))
        if not backward:
            return share_of_mean(local, mine, shape)
        if mine == shape:
            return call.target, local.args, local.kwargs
        return shares.share_of_mean_backward, (call.target, product(mine), product(shape), *local.args), local.kwargs

    return local_call if argument(call, "reduction") == MEAN else None


@rule(
    *ops(
        """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
        mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
        binary_cross_entropy_backward"""
    )
)
def elementwise_loss(call: Call) -> Rule:
    shape, backward = common_shape(call.operands), argument(call, "grad_output") is not None
    dims = free(shape)
    # torch's backward divides by the number of elements of the prediction, even where that broadcasts.
    counted = argument(call, "self") if backward else TensorMeta(shape, call.operands[0].dtype)
    local = _averaged(call, broadcast(dims, counted), counted.shape, backward)
    return Rule(broadcasting(call, dims), local=local, scratch=0.0 if backward else 1.0)


@rule(aten.multi_margin_loss.default, aten.multi_margin_loss_backward.default)
def margin_loss(call: Call) -> Rule:
    scores, backward = argument(call, "self"), call.target is aten.multi_margin_loss_backward.default
    dims = free(scores.shape, but=[-1])
    rows = dims[:-1]
    operands = {name: broadcast(rows, argument(call, name)) for name in ("target", "grad_output")}
    equation = by_name(call, {"self": dims, **operands}, [dims if backward else broadcast(rows, call.results[0])])
    return Rule(equation, local=_averaged(call, rows, scores.shape[:-1], backward))


def _scores_and_targets(call: Call) -> tuple[Dims, Dims]:
    scores = argument(call, "self")
    if scores.ndim == 1:
        return ((),), ((),) * argument(call, "target").ndim
    dims = free(scores.shape, but=[1])
    return dims, without(dims, [1])


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def negative_log_likelihood(call: Call) -> Rule:
    """Tracing records a mean as the losses of the rows, and a division."""
    if argument(call, "reduction") == MEAN:
        return Rule(unsplit(call))
    scores, targets = _scores_and_targets(call)
    # Without a reduction nothing reads the total weight.
    losses = broadcast(targets, call.results[0])
    return Rule(by_name(call, {"self": scores, "target": targets}, [losses, None]), reads="result")


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def negative_log_likelihood_backward(call: Call) -> Rule:
    scores, targets = _scores_and_targets(call)
    operands = {"grad_output": broadcast(targets, call.operands[0]), "self": scores, "target": targets}
    local = on_contiguous if call.target is aten.nll_loss2d_backward.default else None
    return Rule(by_name(call, operands, [scores]), local=local)
