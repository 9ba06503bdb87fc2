"""What a rank runs where the operator itself would not give its piece of the result. All are plain ATen calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

aten = torch.ops.aten
Indices: TypeAlias = Sequence[Tensor | None]
IndexedPiece: TypeAlias = Sequence[int]
"""For an indexed dimension that is split: where the rank's piece starts, the full size, and how many dimensions follow
the indices' own among the selected elements. Elements of other pieces read as zero and are not written."""


def share_of_mean(mean: Callable[..., Tensor], count: int, total: int, *args: Any, **kwargs: Any) -> Tensor:
    """Scaling a mean, unlike dividing a sum, cannot overflow in half precision."""
    return mean(*args, **kwargs) * (count / total)


def share_of_mean_backward(
    backward: Callable[..., Tensor], count: int, total: int, grad: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    return backward(grad * (count / total), *args, **kwargs)


def weighted(x: Tensor, numerator: int, denominator: int) -> Tensor:
    """One micro-batch's value, weighed against the whole batch."""
    scaled = x * (numerator / denominator)
    return scaled if scaled.dtype == x.dtype else scaled.round().to(x.dtype)


def _own(ids: Tensor, start: int, length: int, size: int) -> tuple[Tensor, Tensor]:
    """Indices into a rank's piece of a dimension of ``size``, and where they only stand in for other ranks' ones."""
    shifted = ids - start
    mine = shifted.clamp(0, length - 1)
    # An index outside the dimension stays outside the piece, so that it fails as it does in one process.
    return torch.where(ids.clamp(0, size - 1) == ids, mine, length), mine != shifted


def _own_among(indices: Indices, x: Tensor, piece: IndexedPiece) -> tuple[Indices, Tensor]:
    """The same for the first tensor of an advanced index, which may count from the end."""
    start, size, trailing = piece
    dim, ids = next((dim, ids) for dim, ids in enumerate(indices) if ids is not None)
    mine, foreign = _own(torch.where(ids < 0, ids + size, ids), start, x.shape[dim], size)
    return [*indices[:dim], mine, *indices[dim + 1 :]], _followed_by(foreign, trailing)


def _followed_by(mask: Tensor, trailing: int) -> Tensor:
    return mask.reshape([*mask.shape, *[1] * trailing])


def index(x: Tensor, indices: Indices, *, piece: IndexedPiece) -> Tensor:
    mine, foreign = _own_among(indices, x, piece)
    return aten.index.Tensor(x, mine).masked_fill_(foreign, 0)


def select_along(select: Callable[..., Tensor], x: Tensor, dim: int, ids: Tensor, *, piece: IndexedPiece) -> Tensor:
    """``index_select`` or ``gather``."""
    start, size, trailing = piece
    mine, foreign = _own(ids, start, x.shape[dim], size)
    return select(x, dim, mine).masked_fill_(_followed_by(foreign, trailing), 0)


def index_put(base: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return index_put_(base.clone(), *args, **kwargs)


def index_put_(
    base: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, *, piece: IndexedPiece | None = None
) -> Tensor:
    """With a ``piece`` it must accumulate, since other ranks' values are added as zeros."""
    if not base.numel():
        return base
    if piece:
        indices, foreign = _own_among(indices, base, piece)
        values = torch.where(foreign, 0, values)
    return aten.index_put_.default(base, indices, values, accumulate)


def add_along(add_: Callable[..., Tensor], base: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return add_along_(add_, base.clone(), *args, **kwargs)


def add_along_(
    add_: Callable[..., Tensor],
    base: Tensor,
    dim: int,
    ids: Tensor,
    source: Tensor,
    *,
    piece: IndexedPiece | None,
    **kwargs: Any,
) -> Tensor:
    """``index_add_`` or ``scatter_add_``."""
    if not base.numel():
        return base
    if piece:
        start, size, trailing = piece
        ids, foreign = _own(ids, start, base.shape[dim], size)
        source = source.masked_fill(_followed_by(foreign, trailing), 0)
    return add_(base, dim, ids, source, **kwargs)


def embedding_of_rows(table: Tensor, ids: Tensor, start: int, vocabulary: int) -> Tensor:
    """Look up the ids that lie in this rank's rows of the table, and give zeros for the rest."""
    mine, foreign = _own(ids, start, table.shape[0], vocabulary)
    return aten.embedding.default(table, mine).masked_fill_(foreign.unsqueeze(-1), 0)


def embedding_of_rows_backward(
    grad: Tensor, ids: Tensor, start: int, rows: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    """Other ranks' ids and the padding id go to one extra row, which the kernel skips as padding."""
    shifted = ids - start
    skipped = (shifted.clamp(0, rows - 1) != shifted) | (ids == padding_idx)
    mine = shifted.masked_fill(skipped, rows)
    return aten.embedding_dense_backward.default(grad, mine, rows + 1, rows, by_frequency)[:rows]


def write_into(view: Callable[..., Tensor], base: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """``slice_scatter`` and its kin. ATen's own copy all the memory that ``base`` is a view of, gaps included."""
    return write_into_(view, base.clone(), source, *args, **kwargs)


def write_into_(view: Callable[..., Tensor], base: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    view(base, *args, **kwargs).copy_(source)
    return base


def on_contiguous(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*[value.contiguous() if isinstance(value, Tensor) else value for value in args], **kwargs)


def grouped_mm(left: Tensor, right: Tensor, offsets: Tensor | None, out_dtype: Any, start: int | None) -> Tensor:
    """``start`` is where the rank's piece of the grouped dimension starts, if that is split."""
    if offsets is not None and start is not None:
        offsets = (offsets - start).clamp(0, left.shape[0 if right.ndim == 3 else 1])
    # Groups begin anywhere, so CUDA cannot have the grouped dimension innermost.
    left = _aligned(left, by_columns=right.ndim == 2 if left.ndim == 2 else left.mT.is_contiguous())
    right = _aligned(right, by_columns=left.ndim == 3 if right.ndim == 2 else right.mT.is_contiguous())
    return aten._grouped_mm.default(left, right, offsets, None, out_dtype)


def _aligned(matrix: Tensor, by_columns: bool) -> Tensor:
    """Dense in this order, unless only the other makes the leading stride a multiple of 16 bytes."""
    if matrix.shape[-2 if by_columns else -1] * matrix.element_size() % 16:
        by_columns = not by_columns
    return matrix.mT.contiguous().mT if by_columns else matrix.contiguous()


def view_as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj())


def view_as_complex(x: Tensor) -> Tensor:
    return torch.complex(x[..., 0], x[..., 1])


def view_as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(dtype)
