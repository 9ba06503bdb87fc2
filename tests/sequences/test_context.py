"""Every way to split attention's sequence gives one process's result, on real ranks."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import autopar
from autopar.ir.graph import TensorMeta
from autopar.job.comm.communicator import Comm
from autopar.ops.kernels.attention import attention, attention_backward
from autopar.ops.kernels.attention.local import AttentionSettings
from autopar.ops.rules import find_rule
from autopar.ops.rules.algorithm import RuntimeArg
from autopar.ops.rules.options import Operator
from autopar.ops.rules.rank import expand
from autopar.ops.rules.rule import Call
from tests.ranks import on_ranks
from tests.rules.simulate import _as_list, _Ranks, tensors_in
from tests.runtime.tools import assert_same, twins
from tests.sequences.test_patterns import random_settings
from tests.sequences.test_structure import FAMILIES, PADDING, POSITIONS, language_model


def check_algorithms(comm, target, *args, tolerance=1e-4):
    """Run each option that has an algorithm, and return their names."""

    def meta(x):
        return TensorMeta(tuple(x.shape), x.dtype)

    expected, operands, ranks = _as_list(target(*args)), tensors_in(args), _Ranks(comm.shape, {})
    results = tuple(x if x is None else meta(x) for x in expected)
    call = Call(target, tree_map_only(torch.Tensor, meta, args), {}, tuple(map(meta, operands)), results)
    operator = Operator(call, find_rule(call))
    options = [option for option in operator.options(comm.shape, orders=[(0, 1), (1, 0)][: len(comm.shape) // 2 * 2])]
    for option in (option for option in options if option.algorithm):
        pairs = zip(operands, option.inputs, strict=True)
        own = iter([ranks.piece(x.cpu(), x.shape, spec, comm.coordinate).to(x.device) for x, spec in pairs])
        local = tree_map_only(TensorMeta, lambda _, own=own: next(own), call.args)
        (part,) = expand(operator.view(option, comm.shape, comm.coordinate, local), comm.device).parts
        actual = part.function(*(comm if item is RuntimeArg.COMM else item for item in part.args))
        for x, whole, spec in zip(actual, expected, option.outputs, strict=True):
            if whole is not None:
                for axis in spec.partial:
                    x = comm.move(x, "all_reduce", axis, None, None)
                wanted = ranks.piece(whole.cpu(), whole.shape, spec, comm.coordinate)
                assert_close(x.cpu(), wanted, rtol=tolerance, atol=tolerance, msg=lambda m, o=option: f"{o}: {m}")
    return {option.algorithm.name for option in options if option.algorithm}


def check_attention(shape, count, sizes=((22, 22), (22, 22), (5, 5), (13, 22)), dtype=torch.float32, width=8):
    comm, draw, names = Comm.of(autopar.init_mesh(shape)), random.Random(str(shape)), set()
    torch.manual_seed(0)
    for number in range(count):
        queries, keys = draw.choice(sizes)
        query, grad = torch.randn(2, 2, 2, queries, width).to(comm.device, dtype)
        key, value = torch.randn(2, 2, 1, keys, width).to(query)
        bias = torch.randn(1, 2, draw.choice([1, queries]), keys).to(query)
        fixed = [AttentionSettings(None, 0.0, True, 0.3, False), AttentionSettings(bias, 0.0, False, 0.3, True)]
        settings = fixed[number] if number < 2 else random_settings(draw, 2, queries, keys, comm.device)
        out, lse = attention(query, key, value, *settings)
        tolerance = 1e-4 if dtype == torch.float32 else 0.1
        names |= check_algorithms(comm, attention, query, key, value, *settings, tolerance=tolerance)
        check_algorithms(comm, attention_backward, grad, query, key, value, out, lse, *settings, tolerance=tolerance)
    assert names == {"ring", "gathered keys"}


@pytest.mark.parametrize(("shape", "count"), [((2,), 30), ((3,), 30), ((4,), 20), ((2, 2), 8)], ids=str)
def test_algorithms_match_one_process(shape, count):
    on_ranks(check_attention, torch.Size(shape).numel(), shape, count)


def train_both(model, batch, shape, **options):
    """One step beside one process. Returns the plan."""
    plain, model = twins(copy.deepcopy(model), shape, outputs=["loss"], **options)
    losses = [each(**batch).loss for each in (model, plain)]
    for loss in losses:
        loss.backward()
    assert_close(*losses, rtol=1e-4, atol=1e-5)
    assert_same(plain, model)
    assert len(model.plan.params) == len(list(plain.parameters())), "the model was not traced whole"
    return model.plan


def _train_models(ranks):
    picks = []
    for family, given in [("Mistral", {"position_ids": POSITIONS}), ("Gemma2", {"attention_mask": PADDING})]:
        model = language_model(family, **FAMILIES[family][0], initializer_range=0.05)
        tokens = torch.randint(1, 50, PADDING.shape)
        for strategy in (autopar.strategies.manual(cp=ranks), autopar.strategies.random(ranks)):
            plan = train_both(model, {"input_ids": tokens, "labels": tokens, **given}, (ranks,), strategy=strategy)
            picks += plan.decisions["picks"]
    assert any(pick.endswith(("by ring", "by gathered keys")) for pick in picks)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)])
def test_models_train_with_their_sequence_split(ranks):
    on_ranks(_train_models, ranks, ranks)


def _train_at_changing_lengths():
    model = language_model("Mistral", **FAMILIES["Mistral"][0], initializer_range=0.05)
    plain, model = twins(model, outputs=["loss"], strategy="auto")
    for length in (24, 37, 18):
        tokens = torch.randint(1, 50, (2, length))
        for each in (model, plain):
            each(input_ids=tokens, labels=tokens).loss.backward()
        assert_same(plain, model)
    assert len(model.plans) == 2


def test_a_window_is_planned_for_any_length():
    """From three ranks on, how far a ring must go depends on the length."""
    on_ranks(_train_at_changing_lengths, 3)
