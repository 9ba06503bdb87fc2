"""Packed weights split by rows and by records. ``e`` is a record's inputs."""

from __future__ import annotations

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import product
from autopar.ops.kernels import quantized
from autopar.ops.rules.algorithm import Expansion, PartResult, Work
from autopar.ops.rules.rule import Call, Local, Rule, rule


@rule(quantized.dequantize)
def _dequantize(call: Call) -> Rule:
    return Rule("n r _ -> n (r e)", sizes={"e": quantized.parse(call.args[1]).elements}, whole=["e"])


def _expand(local: Local, expansion: Expansion) -> list[PartResult | None]:
    """As two calls, so that the expanded weight has its price and its memory."""
    (x, weight, encoding, is_backward), dtype = local.args, local.call.operands[0].dtype
    (rows, records, record_bytes), given, made = local.operand_shape(1), local.operand_shape(0), local.result_shape()
    shape = (rows, product((records, quantized.parse(encoding).elements)))
    work = Work(moved_bytes=product((rows, records, record_bytes)) + product((*shape, dtype.itemsize)), dtype=dtype)
    (matrix,) = expansion.add(
        quantized.dequantize, weight, encoding, dtype, results=TensorMeta(shape, dtype), work=work
    )
    moved_bytes = sum(product((*each, dtype.itemsize)) for each in (given, shape, made))
    work = Work(product((2, given[0], *shape)), moved_bytes, dtype, "matmul", results=product(made))
    return expansion.add(quantized.multiply, x, matrix, is_backward, results=TensorMeta(made, dtype), work=work)


@rule(quantized.quantized_mm)
def _product(call: Call) -> Rule:
    (x, weight, _, is_backward), elements = call.args, quantized.parse(call.args[2]).elements
    return Rule(
        "m n, n r _ -> m (r e)" if is_backward else "m (r e), n r _ -> m n",
        sizes={"e": elements},
        whole=["e"],
        linear=[[0]],
        expand=_expand,
        flops=product((2, x.shape[0], *weight.shape[:2], elements)),
    )
