"""Let the product that makes a weight's gradient add it to that of earlier micro-batches or calls, in one kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

from autopar.codegen.code import Code, Instruction, Resharding
from autopar.ops.rules.algorithm import RuntimeArg
from autopar.plan.options import Options

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.mm.dtype)


def products_add(options: Options, microbatches: int) -> bool:
    """Inductor's regions and CUDA graphs fix where a product writes."""
    return microbatches * options.accumulation > 1 and options.backend != "inductor" and not options.cuda_graphs


def adding_products(code: Code, has_totals: bool) -> Iterator[tuple[Instruction, Instruction, Resharding]]:
    """Each of one chunk's, with its reduction. Only a call that ``has_totals`` sums gradients that are not put off."""
    readers = Counter(register.owner for segment in code.segments for register in segment.reads())
    makers = {each.outputs[0]: each for each in code.instructions() if each.function in _PRODUCTS}
    for start in (each for each in code.instructions() if each.role == "reduce"):
        for resharding in start.reshardings:
            stays = resharding.policy.defer or (has_totals and not (resharding.steps or resharding.policy.offload))
            source = resharding.source
            is_cast = len({source.dtype, resharding.wire_dtype, resharding.result.dtype}) > 1
            if stays and not is_cast and source in makers and readers[source] == 1:
                yield makers[source], start, resharding


def accumulate_in_products(code: Code, has_totals: bool) -> None:
    for product, start, resharding in list(adding_products(code, has_totals)):
        product.function = "add_product"
        product.args = (RuntimeArg.SUMS, start.transfer, start.reshardings.index(resharding), *product.args)
