"""Routed experts, with letters for tokens (t), experts (e) and their width (f).

Splitting the tokens is data parallelism. Splitting the experts or their width leaves a partial sum, over tokens that
are replicated. An axis that splits tokens *and* experts dispatches each token to the ranks that hold its choices.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import sympy
import torch

from autopar.ir.graph import TensorMeta
from autopar.ir.layout.sizes import Size, product
from autopar.ops.kernels.experts import rounds
from autopar.ops.kernels.experts.dispatch import ExpertGroup
from autopar.ops.kernels.experts.float8 import TILE
from autopar.ops.kernels.experts.gates import GATES
from autopar.ops.kernels.experts.operators import experts, experts_backward
from autopar.ops.kernels.experts.swiglu import Swiglu, as_swiglu
from autopar.ops.kernels.float8 import E4M3
from autopar.ops.rules.algorithm import Algorithm, Expansion, PartResult, RuntimeArg, Traffic, Work
from autopar.ops.rules.letters import argument, equation_of, present
from autopar.ops.rules.rule import Call, Local, Rule, rule

CAPACITY = 1.5
"""The load that memory is planned for, as a multiple of a rank's fair share. More takes further rounds."""
IMBALANCE = 1.1
"""The load of the busiest rank, which time is predicted for."""

_PARAMETERS = ("up", "down", "up_bias", "down_bias")
_COLUMNS = {"single": "f", "halves": "(2 f)", "pairs": "(f 2)", "whole": "_"}
_INDEX_BYTES = 8
_SMALL_KERNELS = 6
"""Launches that sort, gather or sum, around each product and each hop."""
_ROUNDING_STEPS_BYTES = 5
"""For each element that is rounded to float8 without a fused kernel."""


@rule(experts, experts_backward)
def _experts(call: Call) -> Rule:
    layout = GATES[argument(call, "gate")].layout
    columns, width = _COLUMNS[layout], "_" if layout == "whole" else "f"
    up, down = (
        (f"e _ {columns}", f"e {width} _") if argument(call, "transposed") else (f"e {columns} _", f"e _ {width}")
    )
    parameters = [up, down, f"e {columns}", "e _"]
    operands = ["t _"] * 3 + present(*zip((argument(call, name) for name in _PARAMETERS), parameters, strict=True))
    if call.target is experts:
        equation, expand = equation_of(operands, ["t _", "t"]), _forward
    else:
        equation, expand = equation_of(["t _", "t", *operands], ["t _", "t _", *parameters]), _backward
    choices = product(argument(call, "indices").shape)
    return Rule(
        equation,
        contiguous=["e"],
        algorithms=[Algorithm("dispatch", expand, pair=("t", "e"))],
        expand=expand,
        memo=1 if call.target is experts else None,
        meanings={"e": "experts"},
        flops=product((2, choices, sum(product(argument(call, name).shape[1:]) for name in _multiplied(call)))),
    )


def _multiplied(call: Call) -> list[str]:
    """For each of the call's products, the parameter that has its shape."""
    return ["up", "down", *itertools.compress(("up", "down"), argument(call, "wanted") or ())]


def _forward(local: Local, expansion: Expansion) -> Sequence[PartResult | None]:
    load = _ExpertLoad(local, expansion.device)
    common = (load.comm, load.layer, load.limits)
    counts = [Traffic("all_gather", axis, load.count_bytes) for axis in local.reconciled]
    work = load.permuting(load.travel_bytes, *counts, *load.traffic(), *load.traffic(load.label_bytes))
    work = work._replace(host_waits=1)  # For the counts of rows.
    (outbound,) = expansion.add(rounds.dispatch, *common, load.tokens, results=_room(load.arrived_bytes), work=work)
    results = _room(load.returning_bytes), _room(load.memo_bytes)
    work = load.multiplying(load.forward_bytes + load.travel_bytes)
    inbound, memo = expansion.add(
        rounds.compute, *common, outbound, load.tokens, load.parameters, results=results, work=work
    )
    work = load.permuting(0, *load.traffic())
    return [*expansion.add(rounds.combine, inbound, results=local.results()[:1], work=work), memo]


def _backward(local: Local, expansion: Expansion) -> Sequence[PartResult | None]:
    load, results = _ExpertLoad(local, expansion.device), local.results()
    grad, memo, wanted = (argument(local.call, name, local) for name in ("grad", "memo", "wanted"))
    work = load.permuting(load.travel_bytes, *load.traffic())
    (outbound,) = expansion.add(
        rounds.dispatch_gradient, load.comm, load.layer, memo, grad, results=_room(load.arrived_bytes), work=work
    )
    returns = (*load.traffic(), *load.traffic(load.label_bytes // 2))
    again_bytes = load.memo_bytes + load.arrived_bytes + load.returning_bytes if load.is_split else 0
    work = load.multiplying(load.backward_bytes + load.travel_bytes + again_bytes)
    work = work._replace(traffic=tuple(traffic._replace(is_overlapped=any(wanted)) for traffic in returns))
    args = (load.comm, load.layer, load.limits, outbound, memo, grad, load.tokens, load.parameters, wanted)
    inbound, *gradients = expansion.add(
        rounds.compute_gradients, *args, load.dtype, results=(_room(load.returning_bytes), *results[2:]), work=work
    )
    combined = expansion.add(rounds.combine, inbound, results=results[:2], work=load.permuting(0))
    return [*combined, *gradients]


def _room(size_bytes: Size) -> TensorMeta:
    """For an object that holds this much."""
    return TensorMeta((size_bytes,), torch.uint8)


def _times(size: Size, factor: float) -> Size:
    thousandths = math.ceil(factor * 1000 - 1e-6)
    return -(-size * thousandths // 1000) if isinstance(size, int) else sympy.ceiling(size * thousandths / 1000)


class _ExpertLoad:
    """What a layer asks of a rank. Its sizes are the first rank's, which has the most, so that all ranks agree."""

    def __init__(self, local: Local, device: torch.device) -> None:
        self._is_fused = device.type == "cuda"
        call, first = local.call, local.at((0,) * len(local.mesh))
        self._local, self._gate = local, GATES[argument(call, "gate")]
        self.tokens = [argument(call, name, local) for name in ("x", "indices", "weights")]
        self.parameters = [argument(call, name, local) for name in _PARAMETERS]
        self.comm = RuntimeArg.COMM if local.reconciled else None
        self.is_split = local.is_split("e")
        self._axes = tuple(axis for axis in local.axes("e") if axis in local.reconciled)
        self._shape = tuple(local.mesh[axis] for axis in self._axes)

        at = 0 if call.target is experts else 2
        self._count, self._length = first.operand_shape(at)
        self._choices, self.dtype = argument(call, "indices").shape[1], argument(call, "x").dtype
        self._experts, self._held = argument(call, "up").shape[0], first.size("e")
        self._columns, self._width = (math.prod(first.operand_shape(at + i)[1:]) // self._length for i in (3, 4))
        self._in_float8 = argument(call, "in_float8")
        self._token_bytes = self._length * self.dtype.itemsize
        self.label_bytes = 2 * self._choices * max(self.dtype.itemsize, 4)
        self.count_bytes = 2 * math.prod(self._shape) ** 2 * _INDEX_BYTES

        self._rows = self._rows_at(CAPACITY) + self._choices * math.prod(self._shape) * self.is_split
        hops = [
            tokens + math.prod(self._shape[: level + 1]) for level, tokens in enumerate(self._hop_tokens_at(CAPACITY))
        ]
        self.limits = (self._count, hops, self._rows)
        self._arrived = hops[-1] if hops else self._count
        self.arrived_bytes = self._arrived * (self._token_bytes + 2 * self.label_bytes) if hops else 0
        self.returning_bytes = (self._count + sum(hops[-1:])) * (self._token_bytes + self.label_bytes)
        self.travel_bytes = sum(hops) * 2 * (self._token_bytes + 3 * self.label_bytes)
        senders = zip([self._count, *hops], self._shape, strict=False)
        self._route_bytes = (sum(hops) + sum(tokens * ranks for tokens, ranks in senders)) * _INDEX_BYTES

    @cached_property
    def layer(self) -> rounds.Layer:
        local, holdings = self._local, []
        for place in itertools.product(*map(range, self._shape)):
            moved = dict(zip(self._axes, place, strict=True))
            member = local.at(tuple(moved.get(axis, index) for axis, index in enumerate(local.coordinate)))
            holdings.append(range(start := member.offset("e"), start + member.size("e")))
        place = tuple(local.coordinate[axis] for axis in self._axes)
        group = ExpertGroup(self._axes, self._shape, place, tuple(holdings), self._experts)
        adds_bias = self._gate.layout == "whole" or not any(local.coordinate[axis] for axis in local.axes("f"))
        gate, transposed = (argument(local.call, name) for name in ("gate", "transposed"))
        return rounds.Layer(group, gate, transposed, adds_bias, self._in_float8)

    @property
    def memo_bytes(self) -> Size:
        order_bytes = (2 * self._rows + self._arrived * self._choices) * _INDEX_BYTES
        return self.arrived_bytes + self._route_bytes + order_bytes + self._rows * self._columns * self.dtype.itemsize

    @property
    def forward_bytes(self) -> Size:
        """Beside the memo: the gate's steps, the rows of results, and their sums."""
        made_bytes = self.dtype.itemsize if as_swiglu(self._gate) == Swiglu() else self._gate.made_bytes
        biases = 1 + (self.parameters[3] is not None)
        return self._rows * (self._width * made_bytes + biases * self._token_bytes) + self._summing_bytes

    @property
    def backward_bytes(self) -> Size:
        """The gradients of each stage's rows, and the gate again."""
        made_bytes = self.dtype.itemsize if as_swiglu(self._gate) == Swiglu() else 2 * self._gate.made_bytes
        inner_bytes = self._width * made_bytes + (self._columns + self._width) * self.dtype.itemsize
        return self._rows * (inner_bytes + 2 * self._token_bytes) + self._summing_bytes

    @property
    def _summing_bytes(self) -> Size:
        wide_bytes = 2 * 4 * self._length if self.dtype.itemsize < 4 and not self._is_fused else 0
        return self._arrived * (wide_bytes + 5 * self._choices * _INDEX_BYTES)

    def traffic(self, token_bytes: int | None = None) -> list[Traffic]:
        """Of sending the tokens one way, or this much for each."""
        hops = zip(self._axes, self._hop_tokens_at(IMBALANCE), strict=True)
        return [Traffic("all_to_all", axis, tokens * (token_bytes or self._token_bytes)) for axis, tokens in hops]

    def permuting(self, scratch_bytes: Size, *traffic: Traffic) -> Work:
        """Half of what is no product: one way through the hops and the sort, and half of the gate."""
        gate_bytes = 0 if as_swiglu(self._gate) else 2 * self._width * self._gate.made_bytes
        row_bytes = self._token_bytes + gate_bytes + (self._columns + self._width) * self.dtype.itemsize // 2
        passes = 1 if self._local.call.target is experts else 1.5
        tokens = self._count + 2 * sum(self._hop_tokens_at(IMBALANCE))
        moved_bytes = _times(self._rows_at(IMBALANCE) * row_bytes + tokens * self._token_bytes, passes)
        kernels = _SMALL_KERNELS * (1 + len(self._axes))
        if self._in_float8:
            moved_bytes += self._rounding_bytes // 2
            kernels += len(_multiplied(self._local.call))
        return Work(0, moved_bytes, self.dtype, "memory", kernels, scratch_bytes, traffic)

    @cached_property
    def _widths(self) -> list[int]:
        """Of each product."""
        return [self._columns if name == "up" else self._width for name in _multiplied(self._local.call)]

    @property
    def _rounding_bytes(self) -> Size:
        """What float8 adds: rounding the matrices and the inner rows, and turning both sides of a matrix's gradient.

        Rounding the tokens costs about as much as the copy of them that it saves.
        """
        rows, both = self._rows_at(IMBALANCE), self._columns + self._width
        inner = self._width if self._local.call.target is experts else both
        turned = sum(self._length + width for width in self._widths[2:])
        return 3 * (self._held * self._length * both + rows * inner) + 2 * rows * turned

    def multiplying(self, scratch_bytes: Size) -> Work:
        rows, widths, dtype = self._rows_at(IMBALANCE), self._widths, E4M3 if self._in_float8 else self.dtype
        if self._in_float8:
            length, columns = (-(-size // TILE) * TILE for size in (self._length, max(widths)))
            copied = self._held * length * columns + (self._rows + self._held * TILE) * (length + columns)
            scratch_bytes += copied * (1 if self._is_fused else _ROUNDING_STEPS_BYTES)
        elements = sum(rows * (self._length + width) + self._held * self._length * width for width in widths)
        kernels = len(widths) * (1 if self.dtype == torch.bfloat16 else self._held)
        flops = 2 * rows * self._length * sum(widths)
        return Work(flops, elements * self.dtype.itemsize, dtype, "matmul", kernels, scratch_bytes)

    def _rows_at(self, load: float) -> Size:
        share = min(load * self._held / self._experts, 1)
        return _times(self._count, math.prod(self._shape) * self._choices * share)

    def _hop_tokens_at(self, load: float) -> list[Size]:
        """After a hop, a rank has those tokens of the ranks so far that chose any expert which lies beyond it."""
        found = []
        for level in range(len(self._shape)):
            others = self._experts - self._held * math.prod(self._shape[level + 1 :])
            missed = math.prod(max(others - i, 0) / max(self._experts - i, 1) for i in range(self._choices))
            found.append(_times(self._count, math.prod(self._shape[: level + 1]) * min(load * (1 - missed), 1)))
        return found
