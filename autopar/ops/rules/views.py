"""Operators that give the same elements another shape or order."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import sympy

from autopar.ir.layout.sizes import Shape, Size, divide, plain, product
from autopar.ops.kernels import shares
from autopar.ops.rules.letters import (
    along,
    argument,
    aten,
    batched,
    broadcast,
    free,
    ops,
    result,
    sized,
    unsplit,
    with_arguments,
    without,
)
from autopar.ops.rules.rule import Call, Dims, Local, LocalCall, Rule, rule


class _Cursor:
    """Walks a shape from its outermost factor inwards, and records the letters that it passes."""

    def __init__(self, shape: Shape) -> None:
        self.dims: list[tuple[str, ...]] = [()] * len(shape)
        self.left = [(dim, size) for dim, size in enumerate(shape) if size != 1]

    @property
    def size(self) -> Size:
        return self.left[0][1]

    def take(self, letter: str, size: Size) -> None:
        dim, rest = self.left[0][0], divide(self.size, size)
        self.dims[dim] += (letter,)
        self.left[:1] = [] if rest == 1 else [(dim, rest)]

    def spans(self) -> list[Size]:
        return [product(size for _, size in self.left[: count + 1]) for count in range(len(self.left))]


def _common_factor(one: Size, other: Size) -> Size:
    if isinstance(one, int) and isinstance(other, int):
        return math.gcd(one, other)
    if one == other or divide(other, one):
        return one
    if divide(one, other):
        return other
    common = plain(sympy.gcd(one, other))
    return common if divide(one, common) and divide(other, common) else 1


def refinement(before: Shape, after: Shape) -> Rule:
    """Both shapes in common factors: (6, 20) to (2, 12, 5) is ``(a b) (c d) -> a (b c) d``.

    Where there are none, as from (3, 4) to (4, 3), dimensions stay whole up to the next place where both shapes end
    one.
    """
    source, target = _Cursor(before), _Cursor(after)
    sizes: dict[str, Size] = {}
    whole: list[str] = []

    def take(size: Size, *cursors: _Cursor) -> str:
        letter = f"f{len(sizes)}"
        sizes[letter] = size
        for cursor in cursors:
            cursor.take(letter, size)
        return letter

    while source.left and target.left:
        if (common := _common_factor(source.size, target.size)) != 1:
            take(common, source, target)
            continue
        spans = source.spans(), target.spans()
        meeting = next((span for span in spans[0] if span in spans[1]), None)
        for cursor, own in zip((source, target), spans, strict=True):
            count = len(own) if meeting is None else own.index(meeting) + 1
            whole += [take(cursor.size, cursor) for _ in range(count)]
    return Rule(([tuple(source.dims)], [tuple(target.dims)]), sizes=sizes, whole=whole)


def _reshape_locally(local: Local) -> LocalCall:
    return aten.reshape.default, (local.args[0], list(local.result_shape())), {}


def _same_elements(operand: Dims, out: Dims, local: Any = None) -> Rule:
    return Rule(([operand], [out]), linear=[[0]], view="same", local=local)


@rule(aten.view.default)
def reshape(call: Call) -> Rule:
    before, after = call.operands[0].shape, result(call).shape
    letters = Rule(unsplit(call)) if 0 in before else refinement(before, after)
    return replace(letters, linear=[[0]], view="same", local=_reshape_locally)


@rule(aten.unsqueeze.default)
def unsqueeze(call: Call) -> Rule:
    dims = free(result(call).shape)
    return _same_elements(without(dims, [argument(call, "dim")]), dims)


@rule(*ops("permute transpose.int t"))
def permute(call: Call) -> Rule:
    dims = free(call.operands[0].shape)
    order = list(range(len(dims)))
    if call.target is aten.permute.default:
        order = argument(call, "dims")
    elif dims:
        one, other = (0, -1) if call.target is aten.t.default else (argument(call, "dim0"), argument(call, "dim1"))
        order[one], order[other] = order[other], order[one]
    return _same_elements(dims, tuple(dims[index] for index in order))


@rule(aten.expand.default)
def expand(call: Call) -> Rule:
    dims = free(result(call).shape)
    return _same_elements(broadcast(dims, call.operands[0]), dims, sized("size"))


@rule(aten.repeat.default)
def repeat(call: Call) -> Rule:
    counts, meta = argument(call, "repeats"), call.operands[0]
    if 0 in result(call).shape:
        return Rule(unsplit(call))
    shape = (1,) * (len(counts) - meta.ndim) + meta.shape
    copies, dims = free(tuple(counts), prefix="r"), free(shape)
    sizes = {letters[0]: size for letters, size in zip(copies + dims, (*counts, *shape), strict=True) if letters}

    def local_call(local: Local) -> LocalCall:
        return with_arguments(local, repeats=[local.size(letters[0]) if letters else 1 for letters in copies])

    out = tuple(outer + inner for outer, inner in zip(copies, dims, strict=True))
    return Rule(([broadcast(dims, meta)], [out]), sizes=sizes, linear=[[0]], local=local_call)


@rule(aten.flip.default, aten.roll.default)
def reorder(call: Call) -> Rule:
    return Rule(along(call, argument(call, "dims") or range(call.operands[0].ndim)), linear=[[0]])


@rule(aten.tril.default, aten.triu.default)
def triangle(call: Call) -> Rule:
    return Rule(along(call, (-2, -1)), linear=[[0]])


@rule(aten.view_as_real.default)
def view_as_real(call: Call) -> Rule:
    return Rule(batched(call, call.operands[0].ndim), view="same", local=_calling(shares.view_as_real))


@rule(aten.view_as_complex.default)
def view_as_complex(call: Call) -> Rule:
    return Rule(batched(call, result(call).ndim), local=_calling(shares.view_as_complex))


@rule(aten._conj.default)
def conjugate(call: Call) -> Rule:
    if not call.operands:
        return Rule(unsplit(call))
    # The lazy form only sets a flag, which collectives do not read.
    return Rule(along(call, ()), local=_calling(aten.conj_physical.default))


@rule(aten.view.dtype)
def view_as_dtype(call: Call) -> Rule:
    if call.operands[0].shape == result(call).shape:
        return Rule(along(call, ()), view="same")
    return Rule(along(call, [-1]), local=_calling(shares.view_as_dtype))


def _calling(function: Any) -> Any:
    return lambda local: (function, local.args, local.kwargs)
