"""Samples for the rules, by family. ``record(function, *args)`` gives the ATen calls of a function and its backward.

A size of 7, or a multiple, is also shown to the rule as a symbol.
"""

import torch
import torch.nn.functional as F

from tests.rules.simulate import Sample, record

aten = torch.ops.aten
SYMBOLIC = 7


def t(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def unit(*shape):
    return (torch.rand(shape, dtype=torch.float64) * 0.8 + 0.1).requires_grad_()


def ids(high, *shape):
    return torch.randint(high, shape)


def mask(*shape):
    return torch.rand(shape) < 0.5


def direct(op, *args, **kwargs):
    """One call as it stands, for an operator that eager mode would decompose."""
    return [Sample(op, tuple(x.detach() if torch.is_tensor(x) else x for x in args), kwargs)]


def pointwise():
    for op in (torch.add, torch.sub, torch.rsub, torch.mul, torch.div, torch.maximum, torch.complex, torch.polar):
        yield record(op, t(7, 4), unit(4))
        yield record(op, t(2), unit(2))
    for op in (torch.add, torch.mul, torch.div, torch.pow, aten.mul.Scalar, aten.div.Scalar):
        yield record(op, unit(7), 3.0)
    yield record(lambda x, y: (x.add(y, alpha=2), x.div(y, rounding_mode="floor"), 2 / x, 1 - x, -x), t(3), t())
    yield record(torch.floor_divide, ids(9, 5), 2) + direct(aten.floor_divide.Scalar, ids(9, 5), 2)
    yield record(torch.mul, ids(9, 5), t(5))
    yield record(torch.where, mask(7, 1), t(4), t(7, 4))
    for value in (0, 2.0, t()):
        yield record(torch.masked_fill, t(7, 2), mask(2), value)
    for dtype in (torch.float32, torch.int64, torch.bool):
        yield record(torch.Tensor.to, t(5), dtype)
    activations = "gelu silu relu hardswish hardsigmoid hardtanh leaky_relu elu softplus mish softshrink hardshrink"
    for name in [*activations.split(), "tanh", "sigmoid"]:
        yield record(getattr(F, name), t(5))
    yield record(F.prelu, t(3, 2), t(2))
    yield record(torch._standard_gamma, unit(5))


def random():
    x = unit(7, 2).detach()
    yield record(torch.native_dropout, t(7, 2), 0.5, True)
    yield record(lambda: (torch.poisson(x), torch.binomial(x, x)))
    for op in (aten.cauchy, aten.log_normal, aten.random):
        yield record(op, x)
    yield record(lambda: (aten.geometric(x, 0.5), aten.random.to(x, 4), getattr(aten.random, "from")(x, 1, 4)))
    yield record(torch.multinomial, unit(7, 4).detach(), 2)


def factories():
    size = (7, 4)
    yield record(lambda: (torch.full(size, 2.0), torch.rand(size), torch.randn(size)))
    yield record(torch.randint, 3, size) + record(torch.randint, 1, 3, size)
    yield record(lambda: (torch.normal(0.0, 1.0, size), torch.randperm(7)))
    yield record(lambda: (torch.arange(7), torch.arange(1, 7), torch.arange(1, 7, 2), torch.eye(3), torch.eye(3, 4)))
    yield record(lambda: (torch.linspace(0, 1, 5), torch.logspace(0, 1, 5)))
    yield record(lambda: (torch.tril_indices(3, 3), torch.triu_indices(3, 3)))


def matmul():
    yield record(torch.mm, t(7, 4), t(4, 6))
    yield record(torch.bmm, t(2, 3, 5), t(2, 5, 1))
    yield record(torch.mv, t(7, 4), t(4))
    yield record(torch.dot, t(6), t(6)) + record(torch.vdot, t(6), t(6))
    for bias in (t(5), t(7, 5), t()):
        yield record(torch.addmm, bias, t(7, 2), t(2, 5), beta=0.5, alpha=2)[:1]
    yield record(torch.baddbmm, t(3, 1, 5), t(3, 2, 4), t(3, 4, 5))[:1]
    yield record(torch.addbmm, t(5), t(3, 2, 3), t(3, 3, 5))[:1]
    yield record(torch.addr, t(3, 4), t(3), t(4))[:1]
    left, right = (torch.randn(shape, requires_grad=True) for shape in ((8, 12), (3, 12, 8)))
    yield record(aten._grouped_mm, left, right, torch.tensor([3, 3, 8], dtype=torch.int32))
    yield record(aten._grouped_mm, torch.randn(3, 4, 12), right.detach())


def linalg():
    def decompositions(x):
        square = x @ x.mT + torch.eye(2)
        lower, lu = torch.linalg.cholesky(square), torch.linalg.lu_factor(square)
        yield from (lower.cholesky_inverse(), x.cholesky_solve(lower), torch.linalg.lu_solve(*lu, x))
        yield from (torch.linalg.solve(square, x), torch.linalg.solve_triangular(lower, x, upper=False))
        yield from (torch.linalg.solve(square, x[0]), torch.linalg.householder_product(x, x[:, 0]))
        for name in ("inv", "det", "slogdet", "eigh", "svd", "svdvals", "qr", "matrix_exp"):
            yield getattr(torch.linalg, name)(square)

    yield record(list, decompositions(t(7, 2, 2).detach()))
    yield record(torch.cdist, t(2, 7, 3), t(4, 3), 1.5) + record(torch.pdist, t(4, 3))
    yield record(F.bilinear, t(7, 2), t(7, 3), t(2, 2, 3))


def views():
    for before, after in [
        ((7, 4, 3), (28, 3)),
        ((6, 20), (2, 12, 5)),
        ((6, 4, 7), (4, 6, 7)),
        ((7, 3, 2), (3, 7, 1, 2)),
        ((1, 1), ()),
        ((0, 4), (2, 0)),
    ]:
        yield record(aten.view, t(*before), after)
    yield record(aten.view, t(7, 2), (14,))
    yield record(lambda x: (x.view(2, 7), x.unsqueeze(-1)), t(2, 1, 7))
    yield record(lambda x: (x.permute(2, 0, -2), x.transpose(0, -1), x[0].t()), t(2, 3, 7))
    yield record(lambda x: (x.expand(2, -1, 7), x.repeat(2, 3, 1), x.repeat(1, 7)), t(3, 1))
    yield record(lambda x: (x.flip(0), x.roll(1, -1), x.roll(2), x.tril(), x.triu(1)), t(2, 3, 3))
    yield record(lambda x: torch.view_as_real(torch.view_as_complex(x).conj() * 2j), t(7, 2))
    yield record(lambda x: (x.view(torch.int64), x.view(torch.int32)), t(7, 2).detach())


def slicing():
    yield record(lambda x: x.split(4, -1), t(7, 12))
    yield record(lambda x: x.split([6, 3, 3], 1), t(7, 12))
    yield record(lambda x: (x.split([7, 7]), x.split(14), x.split(5)), t(14, 2))
    yield record(lambda x: (x.unsafe_split(2), x.unsafe_split_with_sizes([1, 3])), t(4, 2))
    yield record(torch.cat, [t(0), t(7, 4), t(7, 4)], 1) + record(torch.cat, [t(7, 0), t(7, 4)], -1)
    yield record(torch.stack, [t(7, 2), t(7, 2)], 1) + record(torch.unbind, t(7, 2, 3), 1)
    yield record(lambda x: (x[:, 1], x[:, 4:8], x[:, -4:], x[:, 1::2], x[1:], aten.slice(x, 0, 0, 7)), t(7, 12))
    yield record(torch.slice_scatter, t(7, 8), t(7, 4), 1, 4) + record(torch.slice_scatter, t(7, 8), t(7, 3), 1, 1, 4)
    yield record(torch.select_scatter, t(7, 3), t(7), 1, 2)
    yield record(F.pad, t(7, 2, 3), (0, 0, 1, -1)) + record(F.pad, t(7, 3), (1, 2), value=3.0)
    yield record(lambda x: (x.diagonal(1, 0, 2), x.diag_embed(), x.unfold(2, 2, 1)), t(3, 7, 3))
    yield record(torch.diagonal_scatter, t(7, 3, 3), t(7, 3), 0, 1, 2)


def reductions():
    for op in (torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp, torch.nansum):
        yield record(op, t(7, 4), 0) + record(op, t(7, 3, 2), (0, -1), True)[:1]
    whole = "sum mean max min prod median nanmedian argmax argmin aminmax count_nonzero"
    for name in whole.split():
        yield record(getattr(torch, name), t(7, 2).detach())
    lines = """var std var_mean std_mean prod max min median nanmedian mode softmax log_softmax _safe_softmax cumsum
    cumprod cummax cummin logcumsumexp sort count_nonzero"""
    yield record(aten.count_nonzero, mask(7, 3), [0])
    for name in lines.split():
        yield record(getattr(aten, name), t(7, 3), dim=1 if name[:3] not in ("var", "std") else [1])
    for op in (aten.any, aten.all):
        yield record(lambda x, op=op: (op(x), op(x, 0), op(x, [0, 1], True), x.sum(0)), mask(6, 2))
    for order in (0, 1, 2, float("inf"), -float("inf")):
        yield record(torch.linalg.vector_norm, t(7, 4).detach(), order, 1)
    yield record(lambda x: (x.topk(2), x.topk(1), x.sort(stable=True), x.kthvalue(2), F.glu(x)), t(7, 4))
    yield record(aten.norm.ScalarOpt_dim, t(7, 3).detach(), 2, [1])
    yield record(lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x))), t(7, 4).detach())
    yield record(torch.linalg.cross, t(7, 3), t(7, 3))


def norms():
    yield record(F.layer_norm, t(7, 2, 4), (4,), t(4), t(4)) + record(F.layer_norm, t(7, 2, 4), (2, 4))
    yield direct(aten._fused_rms_norm.default, t(7, 2, 4), [4], t(4), 1e-6)
    yield record(F.group_norm, t(7, 12, 3), 4, t(12), t(12)) + record(F.group_norm, t(2, 4, 3), 1)
    x, statistics = t(7, 4, 2), (t(4).detach(), unit(4).detach())
    yield record(F.batch_norm, x, *statistics, t(4), t(4)) + record(F.batch_norm, x, None, None, training=True)
    yield direct(aten._native_batch_norm_legit_no_training.default, x, t(4), None, *statistics, 0.1, 1e-5)
    yield direct(aten._native_batch_norm_legit.no_stats, x, t(4), t(4), True, 0.1, 1e-5)
    yield direct(aten._native_batch_norm_legit_functional.default, x, t(4), t(4), *statistics, True, 0.1, 1e-5)
    yield record(torch._weight_norm, t(4, 3, 2), t(4, 1, 1), 0) + record(torch._weight_norm, t(4, 3, 2), t(1, 1, 2), 2)


def convolution():
    yield record(F.conv2d, t(7, 2, 4, 4), t(3, 2, 3, 3), t(3), padding=1)
    yield record(F.conv1d, t(2, 6, 5), t(4, 3, 2), t(4), groups=2)
    yield record(F.conv1d, t(2, 4, 5).detach(), t(4, 1, 3), groups=4)
    yield record(F.conv_transpose1d, t(1, 6, 3), t(6, 2, 2), t(4), stride=2, groups=2)
    for n in (1, 2, 3):
        x = t(3, 2, *[4] * n)
        for mode in ("reflect", "replicate"):
            yield record(F.pad, x, (1, 1) * n, mode)
        for mode in ("nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[n - 1]):
            yield record(F.interpolate, x, 5, mode=mode)
        for name in ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool") if n > 1 else ():
            yield record(getattr(F, f"{name}{n}d"), x, 2)
        if n > 1:
            pooled, places = getattr(F, f"max_pool{n}d")(x.detach(), 2, return_indices=True)
            yield record(getattr(F, f"max_unpool{n}d"), pooled, places, 2)
            yield record(F.grid_sample, x, t(3, *[2] * n, n), align_corners=False)
    for mode, smooth in (("bicubic", False), ("bicubic", True), ("bilinear", True)):
        yield record(F.interpolate, t(7, 2, 4, 4), 3, mode=mode, antialias=smooth)
    yield record(F.pixel_shuffle, t(7, 4, 2, 2), 2) + record(F.unfold, t(7, 2, 3, 3), 2)


def embedding():
    yield record(F.embedding, ids(11, 7, 2), t(11, 4))
    yield record(F.embedding, torch.arange(14) % 6, t(6, 2), padding_idx=4)
    yield record(F.embedding, ids(4, 14).int(), t(4, 2), scale_grad_by_freq=True)
    bags = ids(6, 9), torch.tensor([0, 4, 4])
    for mode in ("sum", "mean", "max"):
        yield record(F.embedding_bag, bags[0], t(6, 4), bags[1], mode=mode)
    yield record(F.embedding_bag, bags[0], t(6, 4), bags[1], mode="sum", per_sample_weights=t(9))
    yield record(F.embedding_bag, bags[0], t(6, 4).detach(), bags[1])
    _, *described = aten._embedding_bag(t(6, 4).detach(), *bags, False, 1)
    yield direct(aten._embedding_bag_dense_backward.default, t(3, 4), bags[0], *described, 6, False, 1, None)


def indexing():
    yield record(lambda x, i, j: (x[i], x[:, j], x[i, :, j], x[:, i, j]), t(3, 3, 3), ids(6, 7, 1) - 3, ids(3, 2))
    yield record(aten.index, t(3, 4), [ids(3, 7)]) + record(aten.index, t(3, 4), [torch.arange(3) > 0])
    yield record(aten.index_put, t(5, 2).detach(), [ids(5, 7)], t(2).detach(), True)
    yield record(aten.index_put, t(7, 5), [None, torch.tensor([4, 1])], t(7, 1))
    yield record(aten.index_put, t(7, 2, 3).detach(), [mask(7, 2)], t().detach())
    yield record(torch.index_select, t(3, 4), 0, ids(3, 7))
    yield record(torch.index_add, t(4, 3), 1, ids(3, 2), t(4, 2), alpha=2)
    yield record(torch.index_copy, t(7, 3), 1, torch.tensor([2, 0]), t(7, 2))
    yield record(aten.index_reduce, t(7, 3).detach(), 1, ids(3, 4), t(7, 4).detach(), "amax")
    yield record(torch.index_fill, t(7, 3), 1, ids(3, 2), 2.0) + record(torch.index_fill, t(7, 3), 1, ids(3, 2), t())
    yield record(torch.gather, t(7, 3, 3), 1, ids(3, 7, 4, 2))
    yield record(torch.scatter_add, t(7, 3), 1, ids(3, 7, 4), t(7, 4))
    places, x = torch.rand(7, 4).argsort(1)[:, :2], t(7, 4).detach()
    yield record(torch.scatter, t(7, 4), 1, places, t(7, 2)) + record(torch.scatter_reduce, x, 1, places, x, "amax")
    yield record(lambda: (x.scatter(1, places, x, reduce="add"), x.scatter(1, places, 2.0, reduce="multiply")))
    yield record(torch.take, t(3, 4), ids(12, 7))
    edges = torch.linspace(-1, 1, 5, dtype=x.dtype)
    yield record(lambda: (torch.bucketize(x, edges), torch.searchsorted(edges, x), torch.searchsorted(x.sort()[0], x)))
    yield record(lambda: (torch.isin(places, ids(4, 2)), torch.isin(places, 2), x.histc(4, -1, 1), x.histc(4)))
    yield record(torch.masked_scatter, t(3, 2), mask(3, 2), t(6))
    yield record(lambda: (x.put(places[0], x[0, :2]), torch.repeat_interleave(places[0]), x.nonzero_static(size=3)))


def losses():
    for reduction in ("none", "mean", "sum"):
        for loss in (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss, F.l1_loss):
            yield record(loss, t(7, 2), t(7, 2).detach(), reduction=reduction)
        x, y, weight = unit(7, 2), unit(7, 2).detach(), unit(2).detach()
        yield record(F.binary_cross_entropy, x, y, weight, reduction=reduction)
        yield record(F.binary_cross_entropy_with_logits, x, y, weight, reduction=reduction, pos_weight=weight)
        yield record(F.kl_div, x, y, reduction=reduction.replace("mean", "batchmean"))
        yield record(F.multi_margin_loss, t(7, 3), ids(3, 7), reduction=reduction)
        labels = torch.tensor([0, 2, 1, 2, -100, -100, -100])
        yield record(F.nll_loss, t(7, 3), labels, unit(3).detach(), reduction=reduction)
        yield record(F.nll_loss, t(2, 3, 2, 2), ids(3, 2, 2, 2), ignore_index=1, reduction=reduction)


FAMILIES = [
    *(pointwise, random, factories, matmul, linalg, views, slicing, reductions),
    *(norms, convolution, embedding, indexing, losses),
]
