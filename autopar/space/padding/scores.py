"""Dead tokens on their way through attention, whether that is one call or written out.

Rows are joined where attention has only a pattern. Under a bias, and in each step that is written out, operands get
their padding back, but real results do not depend on it. Such calls *ignore* the dead, so any numbers will do there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from autopar.ir.layout.sizes import Size
from autopar.ir.packing import Sight
from autopar.ops.kernels.attention import attention_backward
from autopar.ops.rules.letters import argument, aten
from autopar.passes.attention import settings_of
from autopar.passes.editor import is_dim, value
from autopar.passes.masks import HIDDEN_KEY, MaskTerms
from autopar.space.nodes import Op, Value
from autopar.space.padding.facts import PackableCall, Scores, TokenFacts, Tokens
from autopar.space.padding.magnitudes import hiding_flags, other_masks
from autopar.space.padding.marks import SOFTMAXES, scores_of, terms_of_groups
from autopar.space.padding.mixing import softmax_along
from autopar.space.padding.ranges import ANY, FLAG, ZERO, exactly, join
from autopar.space.padding.regions import (
    Lengths,
    Padded,
    PaddedAxis,
    axis_of,
    by_letters,
    require,
    spot_of,
    table,
)

SOFTMAX_CALLS = (*SOFTMAXES, aten._softmax_backward_data.default)


def follow_mask(facts: TokenFacts, flag: Value) -> Scores | None:
    """Its keys' flags hide the dead from all queries, or a limit hides those that follow from the real ones."""
    shown, shape, ndim = facts.marks.masks[flag.node], flag.meta.shape, flag.meta.ndim
    terms = facts.marks.terms(flag.node, shown)
    if terms is None or ndim < 2 or shape[-1] not in facts.lengths:
        return None
    keys, *_ = axes = [PaddedAxis(dim, 1, shape[dim]) for dim in (ndim - 1, ndim - 2) if shape[dim] in facts.lengths]
    is_flagged = any(facts.dead(facts.nodes.values[node]) == exactly(1 - truth) for node, truth in terms.key_flags)
    has_rows = ndim == 4 and shape[0] == facts.rows != 1
    is_flagged = is_flagged and (has_rows or facts.rows == 1)
    if not is_flagged and (terms.high is None or terms.high > 0 or shape[-2] != shape[-1]):
        return None
    facts.kept_starts.update(() if is_flagged else [keys.size])
    hidden = exactly(1 - shown)
    known = table(axes, lambda dead: hidden if dead == {keys} or (is_flagged and keys in dead) else FLAG, True)
    facts.ranges[flag] = FLAG, FLAG
    return Scores(PaddedAxis(0, 1, facts.rows) if has_rows else None, known)


def follow_scores(facts: TokenFacts, op: Op) -> dict[Value, Any]:
    """Its rule must keep the rows apart, since each has its own dead tokens."""
    operator, given = op.operator, list(map(facts.known, op.operands))
    pairs = zip(given, operator.equation.operands, strict=True)
    spots = {spot_of(operator, rows, dims[rows.dim]) for (rows, _), dims in pairs if rows}
    require(len(spots) <= 1 and not any(operator.merges(spot[0]) for spot in spots))
    results: Any = by_letters(operator, [each.known for each in given], Lengths({}))
    made = {}
    for each in op.values():
        dims = operator.equation.results[each.index]
        rows = next((axis_of(operator, spot, dims) for spot in spots), None)
        require(len(results[each.index].axes) <= 2 and (rows or not spots))
        made[each] = Scores(rows, results[each.index])
    for each, (rows, known) in made.items():
        is_mask = known.regions[-1].hides or not facts.is_dear(each)
        if len(known.axes) == 1 and not is_mask and (rows or facts.rows == 1):
            facts.tokens[each] = Tokens(rows, known.axes[0])
        elif known.axes:
            facts.scores[each] = made[each]
    facts.ignoring.add(op)
    return {each: known for each, (_, known) in made.items()}


def softmax_axis(facts: TokenFacts, op: Op) -> PaddedAxis | None:
    shape = op.result.meta.shape
    axis = PaddedAxis(len(shape) - 1, 1, shape[-1]) if shape else None
    is_last = axis and is_dim(argument(op.operator.call, "dim"), -1, op.node)
    return axis if is_last and axis in facts.known(op.operands[-1]).known.axes else None


def follow_softmax(facts: TokenFacts, op: Op, keys: PaddedAxis) -> dict[Value, Any]:
    given = list(map(facts.known, op.operands))
    require(all(each.rows == given[0].rows for each in given))
    known: Any = softmax_along(keys, [each.known for each in given])[0]
    if scores := scores_of(op.node):
        _see_through(facts, scores, known.along(keys.dim - 1) == keys._replace(dim=keys.dim - 1), keys.size)
    facts.scores[op.result] = Scores(given[0].rows, known)
    facts.ignoring.add(op)
    return {op.result: known}


def _see_through(facts: TokenFacts, scores: fx.Node, is_square: bool, keys: Size) -> None:
    def hides(argument: Any) -> bool:
        is_tensor = isinstance(argument, fx.Node)
        return (join(facts.ranges[facts.nodes.values[argument]]) if is_tensor else exactly(argument)).hides

    flags = list(hiding_flags(scores, hides))
    require(flags and all(value(flag).shape[-1:] == (keys,) for flag, _ in flags))
    require(not other_masks(facts.nodes.joint, scores, hides))
    _ask_for_sight(facts, [_terms(facts, *flag) for flag in flags], is_square)


def _terms(facts: TokenFacts, flag: fx.Node, shown: bool) -> MaskTerms | None:
    tokens = facts.tokens.get(facts.nodes.values[flag])
    if tokens and tokens.positions and tokens.positions.dim == value(flag).ndim - 1:
        return MaskTerms(None, None, None, [], [(flag, shown)], True)
    return facts.marks.terms(flag, shown)


def _ask_for_sight(facts: TokenFacts, masks: Sequence[MaskTerms | None], is_square: bool) -> None:
    """Under these masks, each query that is kept must see a key. ``is_square``: it is one of the keys."""
    terms = [each for each in masks if each and each.is_complete and each.sees_itself]
    marks = {facts.marks.exact(*flag) for each in terms for flag in (*each.query_flags, *each.key_flags)}
    is_near = len(marks) > 1 or any(each.low is not None or each.numbers or each.query_flags for each in terms)
    is_causal = any(each.high is not None for each in terms)
    require(len(terms) == len(masks) and None not in marks and (is_square or not (is_near or is_causal)))
    sight: Sight = "all" if is_near else "first" if is_causal else "any" if is_square else "one"
    facts.sight.update((sight, mark) for mark in marks if mark)


def follow_attention(facts: TokenFacts, op: Op) -> dict[Value, Any]:
    """Rows are joined if both sides are packed and no mask has the padded positions."""
    settings, is_backward = settings_of(op.node), op.node.target is attention_backward
    lengths = [each.meta.shape[2] for each in op.operands[is_backward:][:2]]
    query, key = (facts.at(0, 2, length) if length in facts.lengths else None for length in lengths)
    tensors = [query, query, key, key, query, query] if is_backward else [query, key, key]
    for each, tokens in zip(op.operands, tensors, strict=False):
        require(each.meta.shape[0] == facts.rows and facts.tokens.get(each, tokens) == tokens)
    require((query or key) and facts.scores.keys().isdisjoint(op.operands[: len(tensors)]))
    require(not (is_backward and query) or facts.dead(op.operands[0]) == ZERO)
    mask = settings.mask and facts.known(facts.nodes.values[settings.mask])
    if mask:
        axes: Any = [x and x.positions and x.positions._replace(dim=dim) for dim, x in ((2, query), (3, key))]
        require(mask.rows in (None, PaddedAxis(0, 1, facts.rows)) and set(mask.known.axes) <= set(axes))
        if key:
            require(axes[1] in mask.known.axes and mask.known.where(axes[1:]).hides)
            _see_through(facts, settings.mask, query == key, lengths[1])
    else:
        _require_pattern(facts, op, query, key)
    results = [query, key, key, None] if is_backward else [query, query]
    found = {each: Padded(regions=(ANY, ZERO if is_backward and results[each.index] else ANY)) for each in op.values()}
    facts.tokens.update((each, tokens) for each in found if (tokens := results[each.index]))
    if query and key and not mask:
        facts.packable[op] = PackableCall(tensors, results)
    else:
        facts.ignoring.add(op)
    return found


def _require_pattern(facts: TokenFacts, op: Op, query: Tokens | None, key: Tokens | None) -> None:
    """Its groups hide the dead keys. Or else it only looks back, and no row may lose its start."""
    settings, terms = settings_of(op.node), terms_of_groups(op.node)
    require(terms and (query == key or settings.pattern[:2] == (None, None)))
    if key is None or key.positions is None:
        return
    groups = settings.key_groups
    is_hidden = groups is not None and facts.dead(facts.nodes.values[groups]) == exactly(HIDDEN_KEY)
    require(is_hidden or (settings.pattern.high is not None and settings.pattern.high <= 0))
    if settings.hidden is not None:
        _ask_for_sight(facts, [terms], query == key)
    facts.kept_starts.update(() if is_hidden else [key.positions.size])
