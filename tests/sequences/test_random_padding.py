"""Random models of padded rows give one process's numbers, whatever is packed, padded or dealt out."""

import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import autopar
from autopar.runtime.dispatch.redirect import context_of
from tests.ranks import on_ranks
from tests.runtime.tools import assert_close, assert_same, twins
from tests.sequences.programs import Program, random_batch


class Scored(Program):
    def forward(self, **batch):
        return sum(result.sin().sum() for result in super().forward(**batch))


def _own_batches(rng, seed, is_ragged):
    """Each rank's. Some may be shorter than others, or else empty."""
    counts = [rng.randint(2, 4), *(rng.choice((2, 3, 4 * is_ragged)) for _ in range(dist.get_world_size() - 1))]
    whole, batches = random_batch(seed, sum(counts)), []
    for rank, count in enumerate(counts):
        cut = is_ragged and rank % 2
        batches.append({n: x[sum(counts[:rank]) :][:count, : x.shape[1] - cut].clone() for n, x in whole.items()})
    return batches


def _joined(batches):
    def padded(name, x):
        return F.pad(x, (0, batches[0][name].shape[1] - x.shape[1]), value=-100 * (name == "labels"))

    return {name: torch.cat([padded(name, batch[name]) for batch in batches]) for name in batches[0]}


def _step(plain, model, batches):
    """Ranks that were padded must not have noticed, and ranks that ran apart give DDP's results."""
    filled, rank = [each for each in batches if len(each["labels"])], dist.get_rank()
    if not all(plain(**each).isfinite() for each in (*filled, _joined(batches))):
        return
    (loss := model(**batches[rank])).backward()
    is_apart = context_of(model).ran_locally
    losses = [plain(**each) for each in (batches if is_apart else [_joined(batches)])]
    (sum(losses) / len(losses)).backward()
    assert_same(plain, model)
    assert_close(loss, losses[rank * is_apart], "loss")
    if not is_apart and len({each["labels"].shape[1] for each in batches}) > 1:
        longer = {name: x[len(batches[0]["labels"]) :] for name, x in _joined(batches[:2]).items()}
        assert_close(plain(**longer), plain(**batches[1]), "loss with more padding")


def _train(mesh, seeds):
    """How many of the models ran without their padding."""
    packed = 0
    for seed in seeds:
        rng = random.Random(seed)
        strategy = rng.choice(["zero3", *[autopar.strategies.random(seed)] * 2])
        plain, model = twins(Scored(seed), mesh, batch="local", balance=True, strategy=strategy)
        try:
            for step in range(3):
                _step(plain, model, _own_batches(rng, seed, is_ragged=step == 2))
        except Exception as error:
            raise AssertionError(f"Seed {seed} on mesh {mesh}: {error}") from error
        packed += any("widths" in plan.decisions for plan in model.plans)
    return packed


def test_random_models_match_one_process():
    assert on_ranks(_train, 2, (2,), (1026, 1058))[0]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [(2,), (3,), (2, 2)], ids=str)
def test_many_random_models_match_one_process(mesh):
    first = 2000 * math.prod(mesh)
    assert on_ranks(_train, math.prod(mesh), mesh, range(first, first + 40), timeout=590)[0] > 5
