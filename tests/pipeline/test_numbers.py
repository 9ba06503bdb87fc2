"""Micro-batches and stages give the whole batch's result, on real ranks."""

import torch
import torch.nn.functional as F

from autopar.strategies import manual
from tests.pipeline.models import LanguageModel, Stack, check, products_added, sentences
from tests.runtime.tools import assert_sharded, data, ranks


@ranks(2)
def test_micro_batches():
    for options in (
        {"strategy": "zero3", "microbatches": 2},
        {"strategy": "zero1", "microbatches": 4, "batch": "local"},
        {"strategy": "zero2", "microbatches": 3, "batch": "local", "outputs": ["loss"], "recompute": True},
        {"strategy": "tp", "microbatches": 3, "recompute": "selective"},
    ):
        assert_sharded(check(LanguageModel(layers=2), [sentences(8), sentences(8, seed=1)], scale=0.3, **options))


@ranks(2)
def test_every_schedule():
    for schedule in ("gpipe", "1f1b", "interleaved", "zero-bubble"):
        options = {"stages": 2, "microbatches": 4, "schedule": schedule, "batch": "local"}
        assert check(LanguageModel(), [sentences(7)] * 2, **options).plan.schedule == schedule


@ranks(4)
def test_stages_with_data_and_tensor_parallelism():
    for strategy in (
        manual(dp=2, pp=2, zero=1, microbatches=2),
        manual(dp=2, pp=2, zero=3, microbatches=3, schedule="zero-bubble"),
        manual(tp=2, pp=2, microbatches=4, virtual_stages=2),
        manual(pp=4, microbatches=5),
        manual(dp=2, tp=2, zero=2, sequence_parallel=False),
    ):
        check(LanguageModel(), [sentences(8)] * 2, strategy=strategy, batch="local")


@ranks(2)
def test_changing_rows_and_lengths():
    batches = [sentences(8, 6), sentences(5, 4), sentences(9, 7), sentences(2, 5), sentences(3, 3)]
    check(LanguageModel(layers=2), batches, stages=2, microbatches=4, batch="local")
    check(LanguageModel(layers=2), batches, strategy="zero3", microbatches=4)


ENDS = {
    "rows": lambda model, y, x: y * model.scale,
    "mean": lambda model, y, x: (y * model.scale - x).square().mean(),
    "root": lambda model, y, x: (y * model.scale).square().mean().sqrt(),
    "penalty": lambda model, y, x: y.square().mean() + 0.1 * sum(p.square().sum() for p in model.parameters()),
    "uncertainty": lambda model, y, x: y.square().mean() * (-model.scale).exp() + model.scale,
    "scaled input": lambda model, y, x: (y * model.scale / x.detach().abs().max()).square().mean(),
    "balance": lambda model, y, x: ((y > 0).float().mean(0) * (y * model.scale).softmax(-1).mean(0)).sum(),
    "pick": lambda model, y, x: (y * model.scale)[torch.arange(len(y)), x.argmax(1)].square().mean(),
    "metrics": lambda model, y, x: {
        "loss": (y * model.scale).abs().sum() / 64,
        "top": y.detach().max(),
        "n": (y > 0).sum(),
    },
}


@ranks(2)
def test_losses_of_every_form():
    for name, end in ENDS.items():
        for options in (
            {"stages": 2, "microbatches": 3},
            {"strategy": "zero3", "microbatches": 3},
            {"stages": 2, "microbatches": 1},
        ):
            print("Loss", name)
            check(Stack(end).double(), [(data(8, 8).double(),)] * 2, **options)


WITHIN_ROWS = {
    "likelihood": lambda model, y, x: F.nll_loss(y.log_softmax(1), x.argmax(1), ignore_index=2),
    "pooled": lambda model, y, x: model.layers[3](y + F.adaptive_avg_pool1d(y.view(-1, 4, 2).mT, 1).sum(1)).sum() / 64,
    "last token": lambda model, y, x: model.layers[3](
        torch.stack([y, y.tanh()], 1)[torch.arange(len(y)), (x[:, 0] > 0).long()]
    ).mean(),
}


@ranks(2)
def test_what_only_seems_to_couple_rows_keeps_its_schedule():
    for end in WITHIN_ROWS.values():
        assert check(Stack(end), [(data(8, 8),)], stages=2, microbatches=3, schedule="1f1b").plan.schedule == "1f1b"


@ranks(2)
def test_products_add_their_gradients_to_the_sums_that_stay_on_the_rank():
    for degrees, stays in (({"pp": 2}, True), ({"dp": 2, "zero": 1}, True), ({"dp": 2, "zero": 3}, False)):
        with products_added() as added:
            check(LanguageModel(layers=2), [sentences(7), sentences(8)], strategy=manual(**degrees, microbatches=3))
        assert len(added) >= 4 if stays else not added
