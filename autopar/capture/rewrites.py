"""Operators that are recorded as others, so that the graph has few kinds of call and none that knows a device.

A rewrite takes the recorder and the operator's own arguments. It returns the result, computed through
``recorder.call``, or ``NotImplemented`` to have the operator recorded as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from autopar.capture.blame import Refusal
from autopar.capture.checks import maker_of, operator_check
from autopar.capture.recorder import Recorder
from autopar.ops.rules.letters import ops
from autopar.ops.rules.losses import MEAN, NONE

aten = torch.ops.aten
REWRITES: dict[Any, Callable[..., Any]] = {}


def rewrite(*targets: Any, with_target: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A rewrite ``with_target`` takes its operator first."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        REWRITES.update({target: partial(function, target) if with_target else function for target in targets})
        return function

    return register


def cast(recorder: Recorder, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else recorder.call(aten._to_copy.default, x, dtype=dtype)


@rewrite(aten.detach.default, aten.alias.default)
def _alias(recorder: Recorder, x: Tensor) -> Tensor:
    return recorder.share(recorder.fakes.run(aten.alias.default, x), recorder.alias_of(x))


@rewrite(aten.set_.source_Tensor)
def _set(recorder: Recorder, x: Tensor, source: Tensor) -> Any:
    """Registering a parametrization sets a weight to itself."""
    return x if x is source else NotImplemented


@rewrite(aten._conj.default)
def _conjugate(recorder: Recorder, x: Tensor | complex) -> Any:
    """The gradient of ``x * 1j`` conjugates the Python number."""
    if isinstance(x, Tensor):
        return NotImplemented
    return recorder.call(aten.full.default, [], x.conjugate(), dtype=torch.complex128)


@rewrite(aten.clone.default)
def _clone(recorder: Recorder, x: Tensor, **kwargs: Any) -> Tensor:
    result = recorder.fakes.run(aten.clone.default, x, **kwargs)
    if kwargs.get("memory_format") == torch.contiguous_format and not x.is_contiguous():
        return recorder.record(aten.clone.default, (x,), kwargs, result)
    return recorder.hold(result, recorder.read(x))


@rewrite(aten._to_copy.default)
def _to_copy(recorder: Recorder, x: Tensor, **kwargs: Any) -> Tensor:
    kwargs.pop("pin_memory", None)
    result = recorder.fakes.run(aten._to_copy.default, x, **kwargs)
    if result.dtype == x.dtype:
        return recorder.hold(result, recorder.read(x))
    return recorder.record(aten._to_copy.default, (x,), {"dtype": result.dtype}, result)


@rewrite(aten.copy.default, aten.fill.Tensor)
def _copy(recorder: Recorder, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    source = cast(recorder, source, x.dtype)
    if source.ndim > x.ndim:
        source = recorder.call(aten.view.default, source, source.shape[source.ndim - x.ndim :])
    source = recorder.call(aten.expand.default, source, x.shape)
    return recorder.hold(recorder.fakes.run(aten.empty_like.default, x), recorder.read(source))


@rewrite(aten.cat.default)
def _cat(recorder: Recorder, parts: list[Tensor], dim: int = 0) -> Tensor:
    """An empty cache takes part in type promotion only."""
    result = recorder.fakes.run(aten.cat.default, parts, dim)
    kept = [cast(recorder, part, result.dtype) for part in parts if 0 not in recorder.fakes.value_of(part).shape]
    if not kept:
        return recorder.call(aten.empty_like.default, result)
    if len(kept) == 1:
        return recorder.hold(result, recorder.read(kept[0]))
    return recorder.record(aten.cat.default, (kept, dim), {}, result)


_FILLS: dict[Any, Callable[[Sequence[Any]], Any]] = {
    **dict.fromkeys(ops("empty.memory_format empty_strided empty_permuted empty_like"), lambda args: 0),
    **dict.fromkeys(ops("new_empty new_empty_strided zeros zeros_like new_zeros zero"), lambda args: 0),
    **dict.fromkeys(ops("ones ones_like new_ones"), lambda args: 1),
    **dict.fromkeys(ops("full full_like fill.Scalar"), itemgetter(1)),
    aten.scalar_tensor.default: itemgetter(0),
    aten.new_full.default: itemgetter(2),
}
"""Each becomes ``full``, with this value."""


@rewrite(*_FILLS, with_target=True)
def _filled(target: Any, recorder: Recorder, *args: Any, **kwargs: Any) -> Tensor:
    kwargs.pop("pin_memory", None)
    result = recorder.fakes.run(target, *args, **kwargs)
    fill = _FILLS[target](args)
    return recorder.record(aten.full.default, (list(result.shape), fill), {"dtype": result.dtype}, result)


_SYNONYMS = {
    aten._efficientzerotensor.default: aten.zeros.default,
    aten._is_all_true.default: aten.all.default,
    aten._is_any_true.default: aten.any.default,
}


@rewrite(*_SYNONYMS, with_target=True)
def _synonym(target: Any, recorder: Recorder, *args: Any, **kwargs: Any) -> Tensor:
    return recorder.call(_SYNONYMS[target], *args, **kwargs)


def _drawn_like(target: Any, recorder: Recorder, x: Tensor, *bounds: int, **kwargs: Any) -> Tensor:
    return recorder.call(target, *bounds, list(x.shape), dtype=kwargs.get("dtype") or x.dtype, device=x.device)


REWRITES[aten.rand_like.default] = partial(_drawn_like, aten.rand.default)
REWRITES[aten.randn_like.default] = partial(_drawn_like, aten.randn.default)
REWRITES[aten.randint_like.default] = partial(_drawn_like, aten.randint.default)
REWRITES[aten.randint_like.low_dtype] = partial(_drawn_like, aten.randint.low)


def _uniform(recorder: Recorder, x: Tensor) -> Tensor:
    return _drawn_like(aten.rand.default, recorder, x, dtype=torch.promote_types(x.dtype, torch.float32))


def _affine(recorder: Recorder, x: Tensor, scale: Any, shift: Any) -> Tensor:
    return recorder.call(aten.add.Tensor, recorder.call(aten.mul.Tensor, x, scale), shift)


def _require_within(recorder: Recorder, x: Any, highest: float, name: str, rule: str) -> None:
    """The check that a sampler's own kernel makes of its parameter, unless that cannot fail."""
    if not isinstance(x, Tensor) or recorder.is_differentiating:
        return
    maker: Any = maker_of(x)
    target = maker and maker.target
    is_constant = maker and target is aten.full.default and type(fill := maker.args[1]) in (int, float)
    if _HIGHEST.get(target, math.nan) <= highest or (is_constant and 0 <= fill <= highest):
        return
    bounds = recorder.call(aten.ge.Scalar, x, 0), recorder.call(aten.le.Scalar, x, highest)
    is_valid = recorder.call(aten.all.default, recorder.call(aten.bitwise_and.Tensor, *bounds))
    recorder.require(is_valid, operator_check(RuntimeError, name, rule))


_HIGHEST: dict[Any, float] = {
    **dict.fromkeys((aten.sigmoid.default, aten._softmax.default, aten.rand.default), 1),
    **dict.fromkeys((aten.exp.default, aten.softplus.default, aten.abs.default), math.inf),
}
"""Operators whose results lie between 0 and this."""


@rewrite(aten.uniform.default)
def _uniform_between(recorder: Recorder, x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return cast(recorder, _affine(recorder, _uniform(recorder, x), high - low, low), x.dtype)


@rewrite(aten.normal_functional.default)
def _normal(recorder: Recorder, x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return _affine(recorder, _drawn_like(aten.randn.default, recorder, x), std, mean)


@rewrite(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def _normal_around(recorder: Recorder, mean: Any, std: Any = 1.0) -> Tensor:
    _require_within(recorder, std, math.inf, "normal", "Its standard deviations must not be negative.")
    like = recorder.fakes.run(aten.add.Tensor, *((mean, std) if isinstance(mean, Tensor) else (std, mean)))
    return _affine(recorder, _drawn_like(aten.randn.default, recorder, like), std, mean)


@rewrite(aten.exponential.default)
def _exponential(recorder: Recorder, x: Tensor, rate: float = 1.0) -> Tensor:
    uniform = _uniform(recorder, x)
    # A draw of exactly 0 would become infinite in the logarithm that Gumbel noise takes next.
    uniform = recorder.call(aten.clamp.default, uniform, torch.finfo(uniform.dtype).eps / 4)
    logarithm = recorder.call(aten.log1p.default, recorder.call(aten.neg.default, uniform))
    return cast(recorder, recorder.call(aten.mul.Tensor, logarithm, -1 / rate), x.dtype)


@rewrite(aten.bernoulli.p, aten.bernoulli.Tensor, aten.bernoulli.default)
def _bernoulli(recorder: Recorder, x: Tensor, chance: Any = None) -> Tensor:
    chance = x if chance is None else chance
    _require_within(recorder, chance, 1, "bernoulli", "Its probabilities must lie between 0 and 1.")
    below = aten.lt.Tensor if isinstance(chance, Tensor) else aten.lt.Scalar
    return cast(recorder, recorder.call(below, _uniform(recorder, x), chance), x.dtype)


@rewrite(aten.index_put.default, aten._index_put_impl.default, aten._unsafe_index_put.default)
def _index_put(recorder: Recorder, x: Tensor, indices: Any, value: Tensor, accumulate: bool = False, *_: Any) -> Any:
    mask = indices[0]
    is_masked = len(indices) == 1 and mask.dtype == torch.bool and not accumulate
    if is_masked and (value.ndim <= x.ndim - mask.ndim or statically_known_true(value.numel() == 1)):
        mask = recorder.call(aten.view.default, mask, [*mask.shape, *[1] * (x.ndim - mask.ndim)])
        return recorder.call(aten.where.self, mask, cast(recorder, value, x.dtype), x)
    args = (x, _without_masks(recorder, indices), value, *([True] if accumulate else []))
    return recorder.record(aten.index_put.default, args, {}, recorder.fakes.run(aten.empty_like.default, x))


@rewrite(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(recorder: Recorder, x: Tensor, indices: Any) -> Tensor:
    args = (x, _without_masks(recorder, indices))
    return recorder.record(aten.index.Tensor, args, {}, recorder.fakes.run(aten.index.Tensor, *args))


def _without_masks(recorder: Recorder, indices: list[Tensor | None]) -> list[Tensor | None]:
    """The number of elements that a mask selects is known only if the mask is a constant."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            result += recorder.call(aten.unbind.int, recorder.call(aten.nonzero.default, index), 1)
        else:
            result.append(index)
    return result


@rewrite(*ops("_softmax _log_softmax"), with_target=True)
def _softmax(target: Any, recorder: Recorder, x: Tensor, dim: int, half_to_float: bool) -> Any:
    """Only CUDA fuses a cast into it."""
    return recorder.call(target, cast(recorder, x, torch.float32), dim, False) if half_to_float else NotImplemented


@rewrite(*ops("_softmax_backward_data _log_softmax_backward_data"), with_target=True)
def _softmax_backward(target: Any, recorder: Recorder, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Any:
    if dtype == y.dtype:
        return NotImplemented
    return cast(recorder, recorder.call(target, grad, y, dim, y.dtype), dtype)


@rewrite(*ops("nll_loss_forward nll_loss2d_forward"), with_target=True)
def _mean_likelihood(target: Any, recorder: Recorder, x: Tensor, labels: Tensor, *args: Any) -> Any:
    """The divisor comes from the labels alone, so that no rank or micro-batch waits for another's losses."""
    weight, reduction, ignored = args
    if reduction != MEAN:
        return NotImplemented
    wide, shares = torch.promote_types(x.dtype, torch.float32), recorder.call(aten.ne.Scalar, labels, ignored)
    if weight is not None:
        classes = cast(recorder, recorder.call(aten.mul.Tensor, labels, shares), torch.int64)
        shares = recorder.call(aten.mul.Tensor, recorder.call(aten.index.Tensor, weight, [classes]), shares)
    losses, _ = recorder.call(target, x, labels, weight, NONE, ignored)
    total, divisor = (recorder.call(aten.sum.default, each, dtype=wide) for each in (losses, shares))
    return cast(recorder, recorder.call(aten.div.Tensor, total, divisor), x.dtype), cast(recorder, divisor, x.dtype)


@rewrite(aten.native_batch_norm.default)
def _batch_norm(recorder: Recorder, x: Tensor, *args: Any) -> Any:
    """Its schema does not say that it writes to the running statistics."""
    _, _, mean, variance, training, _, _ = args
    if mean is None or not training:
        return NotImplemented
    *results, new_mean, new_variance = recorder.call(aten._native_batch_norm_legit_functional.default, x, *args)
    recorder.write(mean, new_mean)
    recorder.write(variance, new_variance)
    return tuple(results)


@rewrite(aten._grouped_mm.default)
def _grouped_product(recorder: Recorder, left: Tensor, right: Tensor, *args: Any) -> Tensor:
    """torch's own fake kernel accepts only bf16, though the real one takes any floating dtype."""
    rows, columns = left.shape[-2], right.shape[-1]
    groups = [] if left.ndim != right.ndim else [left.shape[0] if left.ndim == 3 else args[0].shape[0]]
    dtype = args[2] if len(args) > 2 and args[2] else left.dtype
    result = recorder.fakes.empty([*groups, rows, columns], dtype)
    return recorder.record(aten._grouped_mm.default, (left, right, *args), {}, result)


@rewrite(aten._assert_async.default, aten._assert_async.msg)
def _assert(recorder: Recorder, x: Tensor, text: str = "") -> None:
    recorder.require(cast(recorder, x, torch.bool), operator_check(RuntimeError, "The assertion", text))


@rewrite(aten._linalg_check_errors.default)
def _check_factorisation(recorder: Recorder, info: Tensor, name: str, **_: Any) -> None:
    maker = next(iter(recorder.read(info).all_input_nodes), None)
    if recorder.is_differentiating and maker is not None and maker.target in _FACTORISATIONS:
        # Backward has no outputs to test, so there the operator raises by itself.
        maker.update_kwarg("check_errors", True)
        return
    text = "Its input is singular, or not positive-definite."
    succeeded = recorder.call(aten.all.default, recorder.call(aten.eq.Scalar, info, 0))
    recorder.require(succeeded, operator_check(torch.linalg.LinAlgError, name, text))


_FACTORISATIONS = ops("_linalg_solve_ex linalg_cholesky_ex linalg_inv_ex linalg_ldl_factor_ex linalg_lu_factor_ex")


@rewrite(*_FACTORISATIONS, with_target=True)
def _factorise(target: Any, recorder: Recorder, *args: Any, check_errors: bool = False, **kwargs: Any) -> Any:
    """An error inside the graph would reach only the rank that has the matrix, and only if its result is used."""
    if not check_errors:
        return NotImplemented
    results = recorder.call(target, *args, **kwargs)
    _check_factorisation(recorder, results[-1], target.__name__.partition(".")[0])
    return results


@rewrite(aten.embedding.default)
def _embedding(recorder: Recorder, *args: Any) -> Any:
    if len(args) > 4 and args[4]:
        raise Refusal("asks for a sparse gradient, which cannot be sharded: pass sparse=False")
    return NotImplemented
