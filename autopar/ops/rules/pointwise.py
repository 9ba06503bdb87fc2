"""Operators that work element by element, on operands that broadcast."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from autopar.base.compat.operators import schema_of
from autopar.ops.rules.letters import (
    argument,
    aten,
    broadcasting,
    free,
    is_tensor,
    operand_names,
    ops,
    parameters,
    positions,
    result,
)
from autopar.ops.rules.rule import Call, Rule, rule

UNTAGGED = ops(
    """_to_copy masked_fill.Tensor floor_divide floor_divide.Scalar complex polar rsub.Tensor gelu hardswish
    hardswish_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward elu_backward softplus_backward
    mish_backward softshrink_backward hardshrink_backward _prelu_kernel _prelu_kernel_backward
    native_dropout native_dropout_backward geometric cauchy log_normal poisson binomial random random.from random.to
    _standard_gamma _standard_gamma_grad"""
)
SUMS = set(ops("add.Tensor sub.Tensor rsub.Tensor"))
PRODUCTS = set(ops("mul.Tensor mul.Scalar neg clone"))
QUOTIENTS = set(ops("div.Tensor div.Scalar"))
OUT_FORMS = {
    **{op: (op.overloadpacket.out, "out") for op in ops("add.Tensor sub.Tensor mul.Tensor div.Tensor")},
    **{
        op: (op.overloadpacket.grad_input, "grad_input")
        for op in ops(
            """gelu_backward silu_backward threshold_backward tanh_backward sigmoid_backward hardtanh_backward
            leaky_relu_backward elu_backward softplus_backward"""
        )
    },
}
"""Single-pass kernels, whose result may be any of their operands."""


def is_pointwise(target: Any) -> bool:
    if torch.Tag.pointwise not in getattr(target, "tags", ()) or schema_of(target).is_mutable:
        return False
    return all(str(each.type) == "Tensor" for each in schema_of(target).returns)


@rule(*UNTAGGED)
def pointwise(call: Call) -> Rule:
    return Rule(broadcasting(call, free(result(call).shape)), linear=_linear(call), reuses=_twins(call))


def _linear(call: Call) -> list[list[int]]:
    target, everything = call.target, list(range(len(call.operands)))
    groups: list[list[int]] = []
    if target in SUMS and len(everything) == 2:
        groups = [everything]
    elif target in PRODUCTS:
        groups = [[index] for index in everything]
    elif target in QUOTIENTS and is_tensor(call.args[0]):
        groups = [[0]]
    elif target is aten.where.self:
        groups = [positions(call, "self", "other")]
    elif target is aten._to_copy.default or (target is aten.masked_fill.Scalar and argument(call, "value") == 0):
        groups = [[0]]
    dtype = result(call).dtype

    def keeps_sums(operand: torch.dtype) -> bool:
        return operand == dtype or (operand.is_floating_point and dtype.is_floating_point and dtype.itemsize > 1)

    return [group for group in groups if all(keeps_sums(call.operands[index].dtype) for index in group)]


def _twins(call: Call) -> dict[int, Callable[..., Any]]:
    if len(call.results) > 1 or torch.Tag.nondeterministic_seeded in call.target.tags:
        return {}
    twins: dict[int, Callable[..., Any]] = {}
    for index, name in enumerate(operand_names(call)):
        position = parameters(call.target)[name][0]
        if call.operands[index] != call.results[0] or position >= len(call.args):
            continue
        if position == 0 and (twin := _in_place(call.target)):
            twins[index] = twin
        elif call.target in OUT_FORMS and all(is_tensor(value) for value in call.args[:2]):
            twins[index] = _writing_over(call.target, position)
    return twins


@cache
def _in_place(target: Any) -> Any:
    namespace, _, name = target.name().partition("::")
    packet, _, overload = name.partition(".")
    if namespace == "aten":
        for twin in ops(f"{packet}_.{overload}"):
            if list(parameters(twin).items()) == list(parameters(target).items()):
                return twin
    return None


@cache
def _writing_over(target: Any, position: int) -> Callable[..., Any]:
    out_form, keyword = OUT_FORMS[target]

    def twin(*args: Any, **kwargs: Any) -> torch.Tensor:
        return out_form(*args, **kwargs, **{keyword: args[position]})

    twin.__name__ = twin.__qualname__ = f"{target.overloadpacket.__name__}_over_{position}"
    return twin
