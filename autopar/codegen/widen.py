"""Let the matrix product that makes a half-precision gradient write it in fp32, the dtype of its reduction.

The product accumulates in fp32 anyway, so this removes a cast of the whole gradient, and one rounding.
"""

from __future__ import annotations

from collections import defaultdict

import torch

from autopar.codegen.code import Register, Segment
from autopar.ops.kernels import float8, head
from autopar.ops.kernels.devices import has_fp32_products
from autopar.ops.kernels.experts.operators import experts_backward
from autopar.ops.kernels.experts.rounds import compute_gradients
from autopar.ops.rules.letters import argument
from autopar.space.nodes import Op, Value

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, float8.weight_gradient, head.rescaled)
"""The last argument of our own is the dtype of their result."""


def _can_widen(product: object, dtype: torch.dtype, device: torch.device) -> bool:
    """For a result of this dtype."""
    operands = float8.E5M2 if product is float8.weight_gradient else dtype
    return product in _PRODUCTS and dtype in (torch.bfloat16, torch.float16) and has_fp32_products(operands, device)


def _has_float8_experts(op: Op | None, device: torch.device) -> bool:
    """Their kernel writes any dtype, which torch's grouped product in bf16 does not."""
    is_experts = op is not None and op.node.target is experts_backward and argument(op.operator.call, "in_float8")
    return is_experts and device.type == "cuda"


def _made(gradient: Value) -> Value:
    while gradient.op is not None and gradient.op.operator.is_view:
        gradient = gradient.op.reads[0].base
    return gradient


def maker_of(gradient: Value) -> object:
    """The operator that computes it, views apart."""
    return (op := _made(gradient).op) and op.node.target


def is_widened(gradient: Value, wire_dtype: torch.dtype, device: torch.device) -> bool:
    """What the cost model expects of ``widen_gradients``."""
    is_matrices = _made(gradient).meta.ndim == 3 and _has_float8_experts(_made(gradient).op, device)
    return wire_dtype == torch.float32 and (is_matrices or _can_widen(maker_of(gradient), gradient.meta.dtype, device))


def widen_gradients(segment: Segment, device: torch.device) -> None:
    views: dict[Register, list[Register]] = defaultdict(list)
    needed_as_it_is = {register.owner for register in segment.exports.values()}
    needed_as_it_is.update(s.source.owner for s in segment.reductions if s.wire_dtype != torch.float32)
    for instruction in segment.instructions:
        if instruction.option is not None and instruction.op is not None and instruction.op.operator.is_view:
            views[instruction.inputs[0].owner] += filter(None, instruction.outputs)
            continue
        needed_as_it_is.update(register.owner for register in instruction.inputs)
    reduced = {resharding.source.owner for resharding in segment.reductions} - needed_as_it_is
    for maker in segment.instructions:
        results = [x for x in maker.outputs if x and x in reduced]
        if maker.function is compute_gradients and _has_float8_experts(maker.op, device):
            results = list(filter(None, maker.outputs[1:3]))
        elif not (results and _can_widen(maker.function, results[0].dtype, device)):
            continue
        if reduced.issuperset(results):
            if maker.function is aten.mm.default:
                maker.function, maker.args = aten.mm.dtype, (*maker.args, torch.float32)
            else:
                maker.args = (*maker.args[:-1], torch.float32)
            for register in (each for owner in results for each in (owner, *views[owner])):
                register.dtype = torch.float32
