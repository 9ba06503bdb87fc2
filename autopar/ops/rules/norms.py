"""Normalization layers. The dimensions that statistics span stay whole."""

from __future__ import annotations

from typing import Any

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import divide, product
from autopar.ops.kernels import norms
from autopar.ops.rules.algorithm import Algorithm, Expansion, PartResult, RuntimeArg, Traffic, Work
from autopar.ops.rules.letters import (
    argument,
    aten,
    broadcasting,
    by_name,
    equation_of,
    free,
    leading,
    letters_of,
    on_contiguous,
    operand_names,
    ops,
)
from autopar.ops.rules.rule import Call, Dims, Local, LocalCall, Rule, rule


def _rows(call: Call) -> Dims:
    shape = argument(call, "input").shape
    return free(shape, but=range(len(shape) - len(argument(call, "normalized_shape")), len(shape)))


@rule(*ops("native_layer_norm _fused_rms_norm"))
def layer_norm(call: Call) -> Rule:
    rows = _rows(call)
    return Rule(by_name(call, {"input": rows}, [leading(rows, meta) for meta in call.results]))


@rule(*ops("native_layer_norm_backward _fused_rms_norm_backward"))
def layer_norm_backward(call: Call) -> Rule:
    rows = _rows(call)
    operands = {name: leading(rows, argument(call, name)) for name in ("grad_out", "input", "mean", "rstd")}
    return Rule(by_name(call, operands, [rows, None, None]))


@rule(aten.native_group_norm.default, aten.native_group_norm_backward.default)
def group_norm(call: Call) -> Rule:
    meta, groups = argument(call, "input"), argument(call, "group")
    channels, statistics = (("g", "c"),), (("n",), ("g",))
    image = leading((("n",), *channels), meta)
    operands = {"input": image, "grad_out": image, "weight": channels, "bias": channels}
    forward = call.target is aten.native_group_norm.default
    results = [image, statistics, statistics] if forward else [image, channels, channels]

    def local_call(local: Local) -> LocalCall:
        rows, width = local.operand_shape(0)[:2]
        return on_contiguous(local, N=rows, C=width, group=local.size("g"))

    return Rule(
        by_name(call, {**operands, "mean": statistics, "rstd": statistics}, results),
        sizes={"g": groups, "c": divide(meta.shape[1], groups)},
        whole=["c"],
        local=local_call,
    )


@rule(
    *ops(
        """native_batch_norm _native_batch_norm_legit_no_training _native_batch_norm_legit.no_stats
        _native_batch_norm_legit_functional native_batch_norm_backward"""
    )
)
def batch_norm(call: Call) -> Rule:
    """With batch statistics, as in instance norm, only channels split. With running statistics, everything does."""
    meta = argument(call, "input")
    training = argument(call, "training") or argument(call, "train")
    image = free(meta.shape, but=[dim for dim in range(meta.ndim) if training and dim != 1])

    def letters(tensor: TensorMeta | None) -> Dims:
        if tensor is None or tensor.ndim > 1:
            return image
        return (image[1],) if tensor.shape == meta.shape[1:2] else ((),)

    operands = {name: letters(tensor) for name, tensor in zip(operand_names(call), call.operands, strict=True)}
    equation = by_name(call, operands, [letters(tensor) for tensor in call.results])
    if call.target is aten.native_batch_norm_backward.default:
        return Rule(equation)
    lacking = {
        index: [letter for letter in letters_of(image) if letter not in letters_of(dims)]
        for index, dims in enumerate(equation[1])
    }
    return Rule(equation, unaffected={index: letters for index, letters in lacking.items() if letters})


@rule(aten._weight_norm_interface.default, aten._weight_norm_interface_backward.default)
def weight_norm(call: Call) -> Rule:
    meta = call.operands[0]
    dims = free(meta.shape, but=[dim for dim in range(meta.ndim) if dim != argument(call, "dim") % meta.ndim])
    return Rule(broadcasting(call, dims), local=on_contiguous)


def _image(call: Call) -> list[str]:
    return ["n", "c", *(f"s{dim}" for dim in range(2, call.operands[0].ndim))]


def _merge_moments(local: Local, expansion: Expansion) -> list[PartResult | None]:
    rows, channels, *space = local.operand_shape(0)
    meta: Any = local.call.results[0]
    size_bytes, traffic = product((3, channels, meta.dtype.itemsize)), []
    for axis in local.reconciled:
        size_bytes = product((size_bytes, local.mesh[axis]))
        traffic.append(Traffic("all_gather", axis, size_bytes))
    arguments = (RuntimeArg.COMM, *expansion.add_own_call()[:2], product((rows, *space)), list(local.reconciled))
    work = Work(moved_bytes=size_bytes, kernels=13, traffic=tuple(traffic))
    return expansion.add(norms.merge_moments, *arguments, results=[TensorMeta((channels,), meta.dtype)] * 3, work=work)


@rule(norms.channel_moments)
def channel_moments(call: Call) -> Rule:
    """Batch statistics need all rows, so ranks that split anything but channels merge theirs."""
    image = _image(call)
    merging = Algorithm("merge moments", _merge_moments, merges=[letter for letter in image if letter != "c"])
    return Rule(f"{' '.join(image)} -> c, c, c", algorithms=[merging])


@rule(norms.batch_normalize, norms.batch_norm_sums, norms.batch_norm_gradient)
def batch_norm_part(call: Call) -> Rule:
    x = " ".join(_image(call))
    operands, results = ([x if t and t.ndim > 1 else "c" for t in side] for side in (call.operands, call.results))
    is_cast = call.operands[0].dtype.itemsize < 4 and call.target is norms.batch_norm_gradient
    return Rule(equation_of(operands, results), scratch=2.0 * is_cast)
