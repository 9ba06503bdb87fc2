"""Let the matrix product that makes a half-precision gradient write it in fp32, the dtype of its reduction.

The product accumulates in fp32 anyway, so this removes a cast of the whole gradient, and one rounding.
"""

from __future__ import annotations

from collections import defaultdict

import torch

from autopar.codegen.code import Instruction, Register, Segment
from autopar.ops.kernels import float8, head
from autopar.ops.kernels.devices import has_fp32_products
from autopar.space.nodes import Value

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, float8.weight_gradient, head.rescaled)
"""The last argument of our own is the dtype of their result."""


def _can_widen(product: object, dtype: torch.dtype, device: torch.device) -> bool:
    """For a result of this dtype."""
    operands = float8.E5M2 if product is float8.weight_gradient else dtype
    return product in _PRODUCTS and dtype in (torch.bfloat16, torch.float16) and has_fp32_products(operands, device)


def maker_of(gradient: Value) -> object:
    """The operator that computes it, views apart."""
    while gradient.op is not None and gradient.op.operator.is_view:
        gradient = gradient.op.reads[0].base
    return gradient.op and gradient.op.node.target


def is_widened(gradient: Value, wire_dtype: torch.dtype, device: torch.device) -> bool:
    """What the cost model expects of ``widen_gradients``."""
    return wire_dtype == torch.float32 and _can_widen(maker_of(gradient), gradient.meta.dtype, device)


def widen_gradients(segment: Segment, device: torch.device) -> None:
    makers: dict[Register, Instruction] = {}
    views: dict[Register, list[Register]] = defaultdict(list)
    needed_as_it_is = {register.owner for register in segment.exports.values()}
    needed_as_it_is.update(s.source.owner for s in segment.reductions if s.wire_dtype != torch.float32)
    for instruction in segment.instructions:
        if instruction.option is not None and instruction.op is not None and instruction.op.operator.is_view:
            views[instruction.inputs[0].owner] += filter(None, instruction.outputs)
            continue
        needed_as_it_is.update(register.owner for register in instruction.inputs)
        if instruction.function in _PRODUCTS:
            makers.update(dict.fromkeys(filter(None, instruction.outputs), instruction))
    for resharding in segment.reductions:
        owner = resharding.source.owner
        if owner in makers and owner not in needed_as_it_is and _can_widen(makers[owner].function, owner.dtype, device):
            maker = makers[owner]
            if maker.function is aten.mm.default:
                maker.function, maker.args = aten.mm.dtype, (*maker.args, torch.float32)
            else:
                maker.args = (*maker.args[:-1], torch.float32)
            for register in (owner, *views[owner]):
                register.dtype = torch.float32
