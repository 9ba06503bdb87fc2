"""Low-rank adapters: a product down to a few columns, and one up from there.

They have little arithmetic, so their cost is their passes over the wide tensors. Constant factors move to the narrow
ones, products that share a wide tensor become one, and the up projection adds to the sum that it is a term of.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from torch import fx

from autopar.ir.graph import TensorMeta
from autopar.ir.interpret import reachable
from autopar.passes.editor import Editor, InsertionPoint, is_backward, value
from autopar.passes.patterns import CAST, MUL, VIEW, aten, behind

_MM, _T = aten.mm.default, aten.t.default
_NARROWER = 4
"""An adapter's rank is at most this part of both widths."""
_MOST_BETWEEN = 8
"""Products that lie further apart, counted in products, belong to different layers."""


def fuse_adapters(editor: Editor) -> None:
    pairs = {up: up.args[0] for up in editor.calls(_MM) if _is_up_projection(up)}
    if not pairs:
        return
    order = {node: number for number, node in enumerate(editor.calls(_MM, aten.addmm.default))}
    downs: dict[Any, Any] = {down: up for up, down in pairs.items()}
    ups = [_scale_narrow(editor, up) for up in pairs]
    forward = [down for down in downs if not is_backward(down) and _is_weight(down.args[1])]
    for group in _sharing(forward, 0, order):
        _merge_downs(editor, group)
    backward = [down for down in downs if is_backward(down)]
    gradients = {
        product: down
        for down in backward
        for transposed in down.users
        for product in (transposed.users if transposed.target is _T else ())
        if product.target is _MM and product.args[0] is transposed and product.args[1].target is not _T
    }
    for down in backward:
        _scale_gradients(editor, behind(down.args[0], VIEW))
    gradients = {product: down for product, down in gradients.items() if product.args}
    for group in _sharing(list(gradients), 1, order):
        ups += _merge_gradients(editor, group, [downs[gradients[product]] for product in group])
    editor.sweep()
    for up in (up for up in ups if up.args):
        _add_to_sum(editor, up)


def _is_up_projection(up: Any) -> bool:
    if (down := up.args[0]).target is not _MM or not value(up).dtype.is_floating_point:
        return False
    sizes = (*value(down.args[1]).shape, value(up).shape[1])
    return all(isinstance(size, int) for size in sizes) and _NARROWER * sizes[1] <= min(sizes[::2])


def _is_weight(node: fx.Node) -> bool:
    return behind(node, _T, CAST).op == "placeholder"


def _is_scaling(node: Any) -> bool:
    return node is not None and node.target in MUL and isinstance(node.args[1], int | float)


def _scale_narrow(editor: Editor, up: Any) -> fx.Node:
    user = editor.sole_user(up)
    scaled: Any = editor.sole_user(user) if user and user.target is VIEW else user
    if _is_scaling(scaled):
        narrow = InsertionPoint(up).call(aten.mul.Tensor, value(up.args[0]), up.args[0], scaled.args[1])
        editor.set_args(up, (narrow, up.args[1]))
        editor.replace(scaled, scaled.args[0])
    return up


def _scale_gradients(editor: Editor, scaled: Any) -> None:
    """If only products with smaller results read it."""
    if not _is_scaling(scaled):
        return
    views = list(reachable([scaled], lambda node: (user for user in node.users if user.target in (VIEW, _T))))
    products = [user for node in views for user in node.users if user.target not in (VIEW, _T)]
    is_once = len(set(products)) == len(products) and all(len(set(each.args)) == 2 for each in products)
    if not (products and is_once and editor.results.isdisjoint(views)) or any(
        each.target is not _MM for each in products
    ):
        return
    factor = scaled.args[1]
    for product in products:
        place = InsertionPoint(product.next, like=product)
        if product in editor.results:
            editor.replace(product, place.call(aten.mul.Tensor, value(product), _product(place, *product.args), factor))
        else:
            result = place.call(aten.mul.Tensor, value(product), product, factor)
            product.replace_all_uses_with(result, lambda user, result=result: user is not result)
    editor.replace(scaled, scaled.args[0])


def _sharing(products: Sequence[Any], operand: int, order: dict[fx.Node, int]) -> Iterator[list[Any]]:
    runs: dict[Any, list[list[Any]]] = defaultdict(lambda: [[]])
    for product in sorted(products):
        own = runs[behind(product.args[operand], VIEW), value(product.args[operand])]
        if own[-1] and order[product] - order[own[-1][-1]] > _MOST_BETWEEN:
            own.append([])
        own[-1].append(product)
    return (run for own in runs.values() for run in own if len(run) > 1)


def _joined(place: InsertionPoint, nodes: Sequence[Any], dim: int) -> fx.Node:
    shape = list(value(nodes[0]).shape)
    shape[dim] = sum(value(node).shape[dim] for node in nodes)
    return place.call(aten.cat.default, TensorMeta(tuple(shape), value(nodes[0]).dtype), list(nodes), dim)


def _product(place: InsertionPoint, left: Any, right: Any) -> fx.Node:
    return place.shaped(_MM, left, (value(left).shape[0], value(right).shape[1]), right)


def _replace_by_slices(editor: Editor, place: InsertionPoint, parts: Sequence[Any], whole: fx.Node, dim: int) -> None:
    borders = [0, *accumulate(value(part).shape[dim] for part in parts)]
    for part, bounds in zip(parts, pairwise(borders), strict=True):
        editor.replace(part, place.call(aten.slice.Tensor, value(part), whole, dim, *bounds))


def _merge_downs(editor: Editor, downs: Sequence[Any]) -> None:
    first, place = downs[0], InsertionPoint(downs[0])

    def bring_forward(node: Any) -> None:
        if node.op != "placeholder" and node > first:
            bring_forward(node.args[0])
            first.prepend(node)

    for down in downs:
        bring_forward(down.args[1])
    weights = _joined(place, [place.transpose(down.args[1]) for down in downs], 0)
    _replace_by_slices(editor, place, downs, _product(place, first.args[0], place.transpose(weights)), 1)


def _merge_gradients(editor: Editor, products: Sequence[Any], ups: Sequence[Any]) -> list[fx.Node]:
    """Those of the down projections' weights, and of their common input. Returns the new up projection."""

    def early_users(node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user < products[-1]]

    late = set(reachable([user for product in products for user in early_users(product)], early_users))
    if any(node.target not in (CAST, _T, VIEW) for node in late):
        return []
    for node in sorted(late, reverse=True):
        products[-1].append(node)
    place = InsertionPoint(products[-1])
    narrow = _joined(place, [product.args[0].args[0] for product in products], 1)
    whole = _product(place, place.transpose(narrow), products[0].args[1])
    _replace_by_slices(editor, place, products, whole, 0)
    terms: list[Any] = [editor.sole_user(up) for up in ups]
    terms = [term if term and term.target is VIEW else up for term, up in zip(terms, ups, strict=True)]
    is_alike = len({value(term) for term in terms}) == 1 and all(editor.sole_user(term) for term in terms)
    is_alike = is_alike and [up.args[0] for up in ups] == list(narrow.args[0])  # type: ignore[arg-type]
    if not is_alike or (summands := editor.summands(*terms)) is None or summands.last < narrow:
        return []
    up = _product(summands.place, narrow, _joined(summands.place, [up.args[1] for up in ups], 0))
    summands.become(summands.place.view(up, value(terms[0]).shape))
    return [up]


def _add_to_sum(editor: Editor, up: Any) -> None:
    user = editor.sole_user(up)
    term = user if user and user.target is VIEW else up
    total: Any = editor.sole_user(term)
    if total is None or total.target is not aten.add.Tensor or total.kwargs or len(set(total.args)) != 2:
        return
    if value(other := total.args[total.args[0] is term]) == value(term):
        place = InsertionPoint(total)
        added = place.call(aten.addmm.default, value(up), place.view(other, value(up).shape), *up.args)
        editor.replace(total, place.view(added, value(total).shape))
