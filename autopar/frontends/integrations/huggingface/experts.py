"""transformers' stacked experts as one operator, where the calls that they make prove them equal to it.

Whichever implementation the library picks runs as it is, on a tape. Three ways to route are understood: sorting the
tokens for a grouped product, a copy of the matrices for each choice, and a loop over the experts that were chosen.
Between the two products and after them, any calls may work on each row alone.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn

from autopar.base.compat.operators import is_traced
from autopar.capture.blame import Refusal, place_of
from autopar.capture.substitutes.experts import as_operator
from autopar.frontends.integrations.huggingface.tape import CallTape, TapedCall, nodes_in, replay
from autopar.ir.interpret import ancestors
from autopar.ops.kernels.experts.gates import StepValue
from autopar.passes.patterns import Bindings, Named, match

_RESHAPE, _GROUPED = frozenset({"view", "reshape"}), frozenset({"grouped_mm", "grouped_mm_fallback"})
_MATRIX, _BIAS = ("getitem", "matrix", "ids"), ("getitem", "bias", "ids")

_CHOICES = (_RESHAPE, "indices", -1)
_SHARES = Named("shares", (_RESHAPE, (_RESHAPE, "weights", -1), "_", "_"))
_RESULTS = Named("results", (_RESHAPE, "rows", "_", "_", "_"))
_WEIGHTED = ("sum", ("mul", _RESULTS, ("unsqueeze", _SHARES, -1)), 1)
_ORDER = Named("order", ("item", Named("sorting", ("sort", _CHOICES)), 1))
_PLACES = ("setitem", ("empty_like", _ORDER), "order", ("arange", "_", "_"))
_UNSORTED = (("index_copy", ("empty_like", "_"), 0, _ORDER, "sorted"), ("getitem", "sorted", _PLACES))
_ENDS = ("cumsum", ("histc", ("item", "sorting", 0), "count", 0, "last"), 0, "_")
_SORTED_SHARES = ("unsqueeze", ("getitem", (_RESHAPE, "weights", -1), _ORDER), -1)
_SUM_OF_SORTED = ("sum", _RESULTS, 1)
_SORTED_IDS = ("item", ("sort", _CHOICES), 0)

_CHOSEN = Named("chosen", ("permute", ("one_hot", "indices", "classes"), 2, 1, 0))
_IS_HIT = (frozenset({"greater", "gt"}), ("sum", _CHOSEN, [-1, -2]), 0)
_EXPERT = ("getitem", ("item", Named("listed", ("unbind", ("nonzero", _IS_HIT), 0)), "expert"), 0)
_TOKENS = Named("tokens", ("item", Named("found", ("where", ("getitem", "chosen", Named("ids", _EXPERT)))), 1))
_PLACE = ("item", "found", 0)
_SHARE = ("getitem", "weights", ["tokens", _PLACE, None])
_ADDED = ("index_add", "total", 0, _TOKENS, ("mul", "rows", _SHARE))
_WRITTEN = ("setitem", "total", [_TOKENS, _PLACE], "rows")
_TABLE = Named("flat", (_RESHAPE, "table", "_", -1))
_CLAMPED = ("clamp", _CHOICES, "last")
_WEIGHTED_TABLE = ("sum", ("mul", _RESULTS, ("unsqueeze", "weights", -1)), 1)


class _RoutedRows(NamedTuple):
    rows: Any
    """The pattern of the first product's rows."""
    ids: Any
    """That of each row's expert."""
    products: tuple[tuple[Any, bool], ...]
    """That of each way to multiply, and whether its matrices are transposed."""


_SORTED = _RoutedRows(
    ("getitem", "x", ("floordiv", "order", "choices")),
    ("item", "sorting", 0),
    (((_GROUPED, "of", ("transpose", "matrix", -2, -1), _ENDS), False), ((_GROUPED, "of", "matrix", _ENDS), True)),
)
_COPIED = _RoutedRows(
    ("repeat_interleave", "x", "choices", 0),
    _CHOICES,
    (
        (("squeeze", ("bmm", _MATRIX, ("unsqueeze", "of", -1)), -1), False),
        (("squeeze", ("bmm", ("unsqueeze", "of", 1), _MATRIX), 1), True),
    ),
)
_LOOPED = _RoutedRows(
    ("getitem", "x", "tokens"),
    "ids",
    ((("linear", "of", _MATRIX), False), (("linear", "of", _MATRIX, _BIAS), False), (("matmul", "of", _MATRIX), True)),
)


class _Reading(NamedTuple):
    operands: tuple[Any, ...]
    """The nodes of ``x``, the indices, the weights, both matrices and both biases."""
    transposed: bool
    gate: tuple[TapedCall, ...]
    after: tuple[TapedCall, ...]
    """Both take the rows' experts and the rows."""


@contextmanager
def proven_experts() -> Iterator[None]:
    with ExitStack() as stack:
        if moe := sys.modules.get("transformers.integrations.moe"):
            look_up = moe.ALL_EXPERTS_FUNCTIONS.get_interface
            changes: dict[str, Any] = {"get_best_experts_implementation": lambda *_: "grouped_mm"}
            # The library picks kernels and chunks by the number of tokens, which would tie a trace to that number.
            if "chunk_bytes" in inspect.signature(getattr(moe, "_weighted_sum", len)).parameters:
                changes["_weighted_sum"] = partial(vars(moe)["_weighted_sum"], chunk_bytes=2**62)
            stack.enter_context(patch.multiple(moe, create=True, **changes))
            firsts: dict[Any, Any] = {}
            taped = lambda *args, **kwargs: partial(_run, firsts, look_up(*args, **kwargs))  # noqa: E731
            stack.enter_context(patch.object(moe.ALL_EXPERTS_FUNCTIONS, "get_interface", taped))
        yield


def _run(firsts: dict[Any, Any], written: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A loop might count its turns, so all are read in the first of layers that are alike. In the rest, two will do."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point()]
    if not any(map(is_traced, tensors)):
        return written(module, *args, **kwargs)
    dtypes = [x.dtype for x in (tensors[0], *module.parameters()) if x.is_floating_point() and x.dtype.itemsize > 1]
    plain = tuple(item for item in vars(module).items() if isinstance(item[1], int | float | str | None))
    kind = (written, type(module), plain, tuple(tuple(x.shape) for x in module.parameters()))
    turns = sys.maxsize if firsts.setdefault(kind, id(module)) == id(module) else 2
    count = max((len(x) for x in module.parameters() if x.ndim == 3), default=0)
    tape: CallTape = CallTape(
        [*dtypes, torch.float64], lambda *call: _guess(tape, turns, *call), partial(_is_idle, count)
    )
    with tape:
        result = written(module, *args, **kwargs)
    reading = _read(tape, turns, tape.node(result)) if isinstance(result, Tensor) else None
    fused = _apply(reading, tape.values, firsts.setdefault(str(reading.gate), {})) if reading else None
    result = result if fused is None else fused.to(result.dtype)
    guesses = [weakref.ref(x) for node, x in tape.values.items() if node in tape.guessed and isinstance(x, Tensor)]
    tape.clear()
    if (tape.guessed and fused is None) or any(guess() is not None for guess in guesses):
        raise Refusal("loops over the chosen experts, and does more there than routed_experts can", place_of(written))
    return result


def _guess(tape: CallTape, turns: int, name: str, operands: tuple[Any, ...]) -> Any:
    """A loop is told that the first ``turns`` experts were chosen."""
    if name == "nonzero" and (found := match([_IS_HIT], operands)):
        chosen = tape.values[found["chosen"]]
        return torch.arange(min(len(chosen), turns), device=chosen.device)[:, None]
    if name == "where" and (found := match([("getitem", _CHOSEN, _EXPERT)], operands)):
        return tuple(torch.zeros(2, dtype=torch.int64, device=tape.values[found["chosen"]].device) for _ in range(2))
    return None


def _is_idle(count: int, name: str, operands: tuple[Any, ...]) -> bool:
    """Whether a call only deals with choices of no expert, which add nothing under ``routed_experts`` either."""
    is_absent = ("unsqueeze", ("ge", _SORTED_IDS, count), -1)
    pattern = {"masked_fill": ["_", is_absent, 0], "clamp": [_SORTED_IDS, count - 1]}.get(name)
    return pattern is not None and match(pattern, operands) is not None


def _read(tape: CallTape, turns: int, result: fx.Node) -> _Reading | None:
    reading = _read_loop(tape, turns, result) if tape.guessed else _read_whole(tape, result)
    if reading is None:
        return None
    given = nodes_in((reading.operands, reading.after))
    inside = set(ancestors([result], given))
    is_skip = partial(match, ("bool", ("eq", _EXPERT, "count")))
    effects = (node for node in tape.effects if node not in inside)
    count = len(tape.values[reading.operands[3]])
    is_pure = all(is_skip(node, count=count) for node in effects)
    return reading if is_pure and tape.guessed.isdisjoint(given) else None


def _read_whole(tape: CallTape, result: fx.Node) -> _Reading | None:
    if (known := match(_WEIGHTED, result)) is None:
        return _read_weighted_early(tape, result)
    shape = tape.values[known["weights"]].shape
    if tape.values[known["shares"]].shape != shape or tape.values[known["results"]].shape[:2] != shape:
        return None
    known["choices"] = shape[1]
    for pattern in _UNSORTED:
        if found := match(pattern, known["rows"], **known):
            return _read_rows(tape, found["sorted"], _SORTED, found)
    flat = (found for node in ancestors([known["rows"]]) if (found := match(_CHOICES, node, **known)))
    return next(filter(None, (_read_rows(tape, known["rows"], _COPIED, found) for found in flat)), None)


def _read_weighted_early(tape: CallTape, result: fx.Node) -> _Reading | None:
    """Older releases weight the results while they are still sorted."""
    if (known := match(_SUM_OF_SORTED, result)) is None:
        return None
    for pattern in _UNSORTED:
        found = match(pattern, known["rows"], **known)
        if found and (found := match(("mul", "unweighted", _SORTED_SHARES), found["sorted"], **found)):
            shape = tape.values[found["weights"]].shape
            if tape.values[found["results"]].shape[:2] == shape:
                return _read_rows(tape, found["unweighted"], _SORTED, {**found, "choices": shape[1]})
    return None


def _read_loop(tape: CallTape, most: int, result: fx.Node) -> _Reading | None:
    """Each turn adds its weighted results to a sum, or else writes them to a table that is weighted afterwards."""
    known = match(_WEIGHTED_TABLE, result)
    table = known and next(filter(None, (match(_TABLE, n) for n in reversed(ancestors([known["rows"]])))), None)
    total, step = (table["table"], _WRITTEN) if table else (result, _ADDED)
    turns = []
    while found := match(step, total, **({"weights": known["weights"]} if known else {})):
        turns.append(found)
        total = found["total"]
    readings = [_read_rows(tape, turn["rows"], _LOOPED, turn) for turn in turns]
    if not turns or (first := readings[0]) is None or any(reading != first for reading in readings):
        return None
    x, indices, _, up = (tape.values[node] for node in first.operands[:4])
    shape = (*indices.shape, x.shape[-1]) if known else x.shape
    if total.target not in ("zeros_like", "new_zeros", "zeros") or tape.values[total].shape != shape:
        return None
    if sorted(turn["expert"] for turn in turns) != list(range(min(len(up), most))):
        return None
    if not known or not table:
        return first
    ids = {"indices": first.operands[1], "last": len(up) - 1}
    start, after = _from_start(tape, known["rows"], partial(match, _TABLE, **table), _CLAMPED, ids)
    fits = tape.values[known["results"]].shape == shape and tape.values[table["flat"]].shape[1] == shape[-1]
    return first._replace(after=after) if start and fits and not first.after else None


def _read_rows(tape: CallTape, rows: fx.Node, routing: _RoutedRows, known: Bindings) -> _Reading | None:
    """From the experts' results back to the tokens."""
    product = partial(_product, tape, routing, known)
    second, after = _from_start(tape, rows, product, routing.ids, known)
    first, gate = _from_start(tape, second["of"], product, routing.ids, known) if second else (None, ())
    found = first and match(routing.rows, first["of"], **first)
    if not (found and first and second) or first["transposed"] != second["transposed"]:
        return None
    operands = (*(found[name] for name in ("x", "indices", "weights")), first["matrix"], second["matrix"])
    return _Reading((*operands, first.get("bias"), second.get("bias")), first["transposed"], gate, after)


def _product(tape: CallTape, routing: _RoutedRows, known: Bindings, node: fx.Node) -> Bindings | None:
    for pattern, transposed in routing.products:
        if found := match(("add", pattern, _BIAS), node, **known) or match(pattern, node, **known):
            found = match(routing.ids, found["ids"], **found) if "ids" in found else found
            count = len(tape.values[found["matrix"]]) if found else 0
            is_counted = found and (found.get("count", count), found.get("last", count - 1)) == (count, count - 1)
            return {**found, "transposed": transposed} if found and is_counted else None
    return None


def _from_start(
    tape: CallTape, end: fx.Node, start: Callable[[fx.Node], Bindings | None], ids: Any, known: Bindings
) -> tuple[Bindings | None, tuple[TapedCall, ...]]:
    """The one ``start`` that ``end`` comes from row by row, and the calls on the way. ``ids`` are the rows' experts."""
    slots: dict[fx.Node, Any] = {}
    starts, steps, seen, waiting = [], [], set(), [end]
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if found := start(node):
            starts.append(found)
            slots[node] = StepValue(1)
        elif (found := match(_MATRIX, node, **known)) and match(ids, found["ids"], **known):
            if tape.values[found["matrix"]].ndim != 2:
                return None, ()
            steps.append(node)
            slots[tape.calls[node].args[1]] = StepValue(0)
        elif tape.is_row_wise(node):
            steps.append(node)
            waiting += nodes_in(tape.calls[node])
        elif not isinstance(tape.values[node], Tensor) or tape.values[node].ndim > 1:
            return None, ()
    slots |= {node: StepValue(number) for number, node in enumerate(sorted(steps), 2)}
    calls = (tape.calls[node] for node in sorted(steps))
    numbered = (TapedCall(call.function, *fx.node.map_arg(call[1:], lambda x: slots.get(x, x))) for call in calls)
    return (starts[0], tuple(numbered)) if len(starts) == 1 else (None, ())


def _apply(reading: _Reading, values: dict[fx.Node, Any], recorded: dict[Any, str | None]) -> Tensor | None:
    x, indices, weights, *layer = (node and values[node] for node in reading.operands)
    if nodes_in(reading.gate) or x.ndim != 2 or indices.ndim != 2 or weights.shape != indices.shape:
        return None
    gate = partial(replay, reading.gate, values, None)
    run = partial(as_operator, layer=tuple(layer), activation=gate, transposed=reading.transposed, recorded=recorded)
    if not reading.after:
        return run(x, indices, weights)
    # Those calls come before the weighted sum, so each choice travels as a token of its own.
    copies = x[:, None].expand(-1, indices.shape[1], -1).flatten(0, 1)
    if (rows := run(copies, indices.reshape(-1, 1), torch.ones_like(weights).reshape(-1, 1))) is None:
        return None
    rows = replay(reading.after, values, indices.flatten(), rows)
    return (rows.unflatten(0, indices.shape) * weights[..., None]).sum(1)
