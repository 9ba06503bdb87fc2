"""Python state is left alone by tracing, repeated by ``rebuild``, and watched by ``is_current``."""

import functools
import gc
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from autopar import TraceError
from autopar.ir import tree
from tests.capture.replay import assert_matches, replay, trace_of
from tests.capture.small import Small, rows

SCALE = 2.0
CALLS = 0


def _everything(model):
    tables = [(vars(m), m._parameters, m._buffers) for m in model.modules()]
    held = [{key: id(value) for key, value in table.items()} for group in tables for table in group]
    generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return held, generators, [tensor.tolist() for tensor in model.state_dict().values()]


@pytest.mark.parametrize("fails", [False, True])
def test_tracing_changes_nothing(fails):
    def forward(self, x):
        self.count += 1
        self.new = self.twice[1](self.twice[0](self.normed(x))) + torch.rand(6) * self.table
        self.table = self.table * 2
        return self.new * (np.random.rand() + random.random() if fails else 1)

    block = nn.BatchNorm1d(6)
    normed = nn.utils.spectral_norm(nn.Linear(6, 6))
    model = Small(forward, twice=nn.ModuleList([block, block]), normed=normed, table=torch.ones(6))
    before = _everything(model)
    if fails:
        with pytest.raises(TraceError, match="random numbers"):
            trace_of(model, rows())
    else:
        trace_of(model, rows())
    assert _everything(model) == before
    assert "__getattribute__" not in vars(nn.Module)


def test_reparametrising_hooks_leave_their_weights():
    def build():
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            return nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 6)), nn.utils.spectral_norm(nn.Linear(6, 3)))

    model, reference = build(), build()
    trace = trace_of(model, rows())
    assert list(trace.joint.tangents) == [0]
    for seed in range(2):
        for each in (model, reference):
            each[0].weight_g.data += 1
        torch.testing.assert_close(replay(trace, (rows(seed=seed),), {})[0], reference(rows(seed=seed)))
        torch.testing.assert_close([layer.weight for layer in model], [layer.weight for layer in reference])


def test_reassigned_buffers_and_attributes_are_replaced():
    def forward(self, x):
        self.count = self.count * 0.9 + x.mean(0)
        self.memory = self.memory + self.tables["a"][0]
        return self.linear(x) * self.count * self.memory

    model = Small(forward, memory=torch.ones(6), tables={"a": [torch.arange(6.0)]})
    trace = assert_matches(model, rows())
    model.tables["a"][0] = torch.ones(6)
    assert_matches(model, rows(seed=2), trace=trace)
    assert not trace.joint.updates and trace.joint.whole_outputs == {1, 2}


def test_a_stashed_loss_is_an_output():
    def forward(self, x):
        self.aux = self.linear(x).square().mean()
        return self.linear(x).sum()

    model = Small(forward)
    trace = trace_of(model, rows())
    assert trace.joint.output_names == ["output", "aux"] and len(trace.joint.tangents) == 2
    replay(trace, (rows(),), {})
    torch.testing.assert_close(model.aux, model.linear(rows()).square().mean())
    assert trace.is_current()


def test_a_hook_that_keeps_activations_keeps_real_ones():
    kept = {}
    model = Small(lambda self, x: self.linear(x).sum())
    model.linear.register_forward_hook(lambda module, args, output: kept.update(last=output.detach()))
    trace = trace_of(model, rows())
    assert not kept
    replay(trace, (rows(),), {})
    torch.testing.assert_close(kept["last"], rows() @ model.linear.weight.T + model.linear.bias)


def test_a_container_that_is_filled_and_then_replaced():
    def forward(self, x):
        self.cache["weight"] = self.linear.weight * 2
        y, self.cache = x @ self.cache["weight"], {}
        return y

    model = Small(forward, cache=(old := {}))
    replay(trace_of(model, rows()), (rows(),), {})
    assert not model.cache and torch.equal(old["weight"], model.linear.weight * 2)


def test_a_lazy_cache_is_filled_and_then_used():
    def forward(self, x):
        if self.first is None:
            self.first = x.mean(0)
        return self.linear(x - self.first)

    model = Small(forward, first=None)
    assert not assert_matches(model, rows()).is_current()
    assert assert_matches(model, rows(seed=2)).is_current()


@pytest.mark.parametrize(("later", "serves"), [(1, True), (2, False)])
def test_a_note_from_the_first_call_costs_a_trace_only_if_it_matters(later, serves):
    def forward(self, x):
        factor = later if self.config.seen else 1
        self.config.seen = True
        return self.linear(x) * factor

    model = Small(forward, config=types.SimpleNamespace(seen=False))
    assert assert_matches(model, rows()).is_current() == serves
    assert model.config.seen


def _counts(self, x):
    self.calls += 1
    return self.linear(x) * self.calls


def _counts_globally(self, x):
    global CALLS
    CALLS += 1
    return x * CALLS


def _appends(self, x):
    self.log.append(x.sum())
    return x


def _adds_a_layer(self, x):
    self.extra = nn.Identity()


def _counts_in_an_array(self, x):
    self.array += 1


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (_counts, rf"test_state.py:{_counts.__code__.co_firstlineno + 1} it changes calls at every call"),
        (_counts_globally, "CALLS at every call"),
        (_appends, "log.* at every call"),
        (_adds_a_layer, "replaces extra"),
        (_counts_in_an_array, "array"),
        (lambda self, x: x * self.generator.random(), "random numbers"),
        (lambda self, x: x * next(self.steps), "iterator steps"),
        (lambda self, x: x @ self.loose, "needs a gradient"),
        (lambda self, x: x[x > 0], "size depends on data"),
        (lambda self, x: x.numpy(), "numpy"),
    ],
)
def test_state_that_cannot_be_repeated_is_refused(forward, reason):
    attributes = {"calls": 0, "log": [], "generator": np.random.default_rng(0), "steps": iter([1, 2])}
    model = Small(forward, loose=torch.ones(6, requires_grad=True), array=np.zeros(2), **attributes)
    with pytest.raises(TraceError, match=reason):
        trace_of(model, rows())
    assert (model.calls, CALLS, model.log, next(model.steps), model.array.sum()) == (0, 0, [], 1, 0)


def test_a_refusal_that_the_model_catches_still_counts():
    def forward(self, x):
        try:
            return x * x.max().item()
        except Exception:
            return x

    with pytest.raises(TraceError, match="reads the value"):
        trace_of(Small(forward), rows())


def test_no_fake_tensor_stays_behind():
    table = functools.cache(lambda size: torch.arange(size) * 2.0)
    model = Small(lambda self, x: self.linear(x) + table(6))
    trace = trace_of(model, rows())
    assert type(table(6)) is torch.Tensor
    assert_matches(model, rows(), trace=trace)
    with pytest.raises(TraceError, match="outside the model"):
        trace_of(Small(lambda self, x: setattr(functools, "kept_by_a_test", x * 2)), rows())
    del functools.kept_by_a_test


def test_no_fake_tensor_stays_in_a_cache_made_before_a_freeze():
    table = functools.cache(lambda size: torch.arange(size) * 2.0)
    model = Small(lambda self, x: self.linear(x) + table(6))
    gc.freeze()
    try:
        trace = trace_of(model, rows())
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
    assert type(table(6)) is torch.Tensor
    assert_matches(model, rows(), trace=trace)


def _reads(self, x):
    h = self.drop(self.linear(x)) * self.temperature * SCALE * self.config.sizes[0] + self.count
    return h * getattr(self, "gain", 1)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda m: setattr(m, "temperature", 0.5), "temperature changed from 1.0 to 0.5"),
        (lambda m: setattr(m, "gain", 2), "gain was set"),
        (lambda m: (delattr(m, "unread"), setattr(m, "gain", 2)), "gain was set"),
        (lambda m: setattr(m.drop, "p", 0.3), "drop.p changed from 0.1 to 0.3"),
        (lambda m: m.config.sizes.__setitem__(0, 9), "config.sizes changed from [1, 2] to [9, 2]"),
        (lambda m: m.eval(), "drop.training changed from True to False"),
        (lambda m: m.linear.bias.requires_grad_(False), "the requires_grad of linear.bias changed from True to False"),
        (lambda m: m.linear.register_forward_hook(lambda *_: None), "linear._forward_hooks changed"),
        (lambda m: setattr(m, "linear", nn.Linear(6, 6)), "linear changed"),
        (lambda m: setattr(m, "count", torch.ones(1)), "the shape of count changed from (6,) to (1,)"),
        (lambda m: globals().update(SCALE=3.0), "SCALE changed from 2.0 to 3.0"),
        (lambda m: setattr(m, "count", torch.ones(6)), None),
        (lambda m: setattr(m, "unread", 2), None),
        (lambda m: setattr(m.config, "sizes", [1, 2]), None),
        (lambda m: m.eval().train(), None),
    ],
)
def test_a_trace_notices_what_it_read(change, said, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    model = Small(_reads, temperature=1.0, unread=1, drop=nn.Dropout(0.1), config=types.SimpleNamespace(sizes=[1, 2]))
    trace = trace_of(model, rows())
    change(model)
    assert (trace.change(), trace.is_current()) == (said, said is None)


def test_a_tuple_of_equal_numbers_of_another_type_is_a_change():
    model = Small(lambda self, x: self.linear(x) * x.long().mul(self.steps[0]).dtype.itemsize, steps=(2, 1))
    trace = trace_of(model, rows())
    model.steps = tuple([2, 1])
    assert trace.is_current()
    model.steps = (2.0, 1)
    assert trace.change() == "steps changed from (2, 1) to (2.0, 1)"


@pytest.mark.parametrize("draw", [torch.rand, torch.randn, functools.partial(torch.randint, 1, 3)])
def test_no_generator_means_the_default_one(draw):
    trace = trace_of(Small(lambda self, x: x * draw((6,), generator=None)), rows())
    assert replay(trace, (rows(),), {})[0].shape == (4, 6)


def test_changes_to_arguments_are_repeated_on_the_callers_objects():
    def forward(self, x, cache):
        cache.keys.append(self.linear(x).detach())
        cache.length += len(x)
        del cache.stale
        return cache, x

    cache, x = types.SimpleNamespace(keys=[rows(2)], length=2, stale=1), rows()
    model = Small(forward)
    trace = trace_of(model, x, cache)
    assert len(cache.keys) == 1 and len(trace.joint.outputs) == 1
    output, _ = replay(trace, (x, cache), {})
    assert output[0] is cache and output[1] is x
    assert vars(cache).keys() == {"keys", "length"} and cache.length == 6
    torch.testing.assert_close(tree.flatten(cache)[0], [rows(2), model.linear(x)])


def test_a_write_to_overlapping_buffers_is_refused():
    model = Small(lambda self, x: self.count.add_(1)[:3] + self.head)
    model.head = model.count[:3]
    with pytest.raises(TraceError, match="count, which shares its memory with head"):
        trace_of(model, rows())
