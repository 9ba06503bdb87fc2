"""The algorithm behind ``Rule.combine``: each rank reduces its own piece, and the ranks merge the results."""

from __future__ import annotations

from collections.abc import Sequence

from autopar.ir.layout.sizes import product
from autopar.ops.rules.algorithm import Algorithm, Expansion, PartResult, RuntimeArg, Traffic, Work
from autopar.ops.rules.rule import Local

MERGE = "merge"


def merging(how: str, letters: Sequence[str]) -> Algorithm[Local]:
    def expand(local: Local, expansion: Expansion) -> list[PartResult | None]:
        results = expansion.add_own_call()
        for index, meta in enumerate(local.results()):
            if meta is None:
                continue
            size_bytes = product((*meta.shape, meta.dtype.itemsize))
            for axis in local.reconciled:
                work = Work(kernels=0, traffic=(Traffic("all_reduce", axis, size_bytes),))
                args = (RuntimeArg.COMM, results[index], axis, how)
                (results[index],) = expansion.add("combine", *args, results=meta, work=work)
        return results

    return Algorithm(MERGE, expand, merges=letters)
