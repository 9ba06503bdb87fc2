"""Inputs, outputs, varying sizes, precision and values that Python may read."""

import collections
import copy
import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopar import OptionError, TraceError
from autopar.capture import Settings, capture
from autopar.ir import tree
from tests.capture.replay import assert_matches, replay, targets, trace_of
from tests.capture.small import Small, rows
from tests.cases.models import CASES

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object
    label: str = "a"


def _nest(tensor):
    table = collections.defaultdict(list, k=[tensor, None])
    return [Pair(tensor, 1.5), Frozen(table), collections.UserDict(ids=tensor), np.arange(3), {2}, slice(1, 2), len]


def test_a_nest_survives_flattening():
    leaves, structure = tree.flatten(_nest(rows()))
    assert tree.leaf_paths(structure) == ["0.left", "1.value.k.0", "2.ids"]
    assert {structure: 1}[tree.flatten(_nest(rows(2)))[1]] == 1
    rebuilt = tree.unflatten(structure, leaves)
    assert tree.flatten(rebuilt)[1] == structure and rebuilt[1].value["new"] == []
    assert len({tree.flatten(value)[1] for value in (1, 1.0, True, [1], (1,))}) == 5
    assert "0x" not in tree.describe(structure)


def test_calls_with_nan_for_an_argument_are_alike():
    assert len({tree.flatten({"fill": float("nan")})[1] for _ in range(2)}) == 1


def test_nested_inputs_and_outputs():
    model = Small(lambda self, nest: _nest(self.linear(nest[0].left + nest[2]["ids"])))
    assert len(assert_matches(model, _nest(rows())).joint.outputs) == 1


def test_one_tensor_passed_twice_is_two_inputs():
    model, x = Small(lambda self, a, b: self.linear(a) - b), rows()
    assert_matches(model, x, rows(seed=2), trace=trace_of(model, x, x))


def test_outputs_keeps_only_what_is_named():
    model = Small(lambda self, x: {"loss": self.linear(x).sum(), "extra": [x.cos()]})
    trace = capture(model, (rows(),), {}, Settings(outputs=["loss"]))
    assert replay(trace, (rows(),), {})[0]["extra"] is None
    assert torch.ops.aten.cos.default not in targets(trace)
    with pytest.raises(OptionError, match="Did you mean 'loss'"):
        capture(model, (rows(),), {}, Settings(outputs=["los"]))


def test_one_symbolic_trace_serves_the_lengths_that_its_guards_allow():
    model, _ = CASES["seq_len_dynamic"]()

    def batch(count, length):
        return {"tokens": torch.randint(32, (count, length)), "labels": torch.randint(32, (count, length))}

    trace = capture(model, (), batch(6, 6), Settings(dynamic={(0, 0), (0, 1), (1, 0), (1, 1)}))
    assert len(trace.joint.hints) == 2
    for count, length in [(2, 3), (9, 15), (3, 8)]:
        assert_matches(model, trace=trace, **batch(count, length))
    assert trace.bind([(4, 5), (4, 6)]) is None and trace.bind([(4, 17), (4, 17)]) is None


def test_a_branch_on_a_size_is_guarded_and_sizes_come_back():
    model = Small(lambda self, x: (self.linear(x) / len(x.t()) if x.shape[0] % 2 else x * x.shape[0] ** 0.5, x.shape))
    trace = capture(model, (rows(),), {}, Settings(dynamic={(0, 0)}))
    assert_matches(model, rows(10), trace=trace)
    assert trace.bind([(5, 6)]) is None and trace.bind([(4, 7)]) is None


def test_python_may_read_what_depends_on_no_input():
    def forward(self, x):
        positions = torch.arange(x.shape[0])
        skip = torch.rand([]) < 0.0
        return x if skip else self.linear(x)[positions % 2 == 0] * positions.max().item() + sum(positions.tolist())

    model = Small(forward)
    assert_matches(model, rows())
    assert capture(model, (rows(),), {}, Settings(dynamic={(0, 0)})).bind([(6, 6)]) is None


def _validates(self, x):
    if (x > 50).any() or torch.isnan(x).any().item():
        raise KeyError("too large")
    if not x.min() > -50:
        raise AssertionError
    return torch.distributions.Normal(self.linear(x), x + 40, validate_args=True).log_prob(x).sum()


@pytest.mark.parametrize(
    ("value", "error"), [(60, KeyError), (torch.nan, KeyError), (-60, AssertionError), (-45, ValueError)]
)
def test_a_branch_that_only_raises_is_tested_after_the_call(value, error):
    trace = assert_matches(Small(_validates), rows())
    with pytest.raises(error, match=r"test_calls\.py:\d+ failed"):
        replay(trace, (torch.full((4, 6), float(value)),), {})


def test_a_branch_that_does_more_is_refused():
    def forward(self, x):
        if x.sum() > 0 and x.mean() > 0:
            raise ValueError

    with pytest.raises(TraceError, match="reads the value"):
        trace_of(Small(forward), rows())


@pytest.mark.parametrize("master_weights", [True, False])
def test_precision_casts_where_operators_need_it(master_weights):
    def forward(self, x):
        h = self.linear(self.norm(self.linear(x) + self.count)) @ torch.eye(6)
        spread = torch.zeros(4, 6).index_add(0, torch.tensor([1, 0, 3, 2]), h)
        return F.mse_loss(self.batch_norm(self.linear(torch.lerp(h, spread, 0.5))).tanh(), x), h

    model = Small(forward, norm=nn.LayerNorm(6), batch_norm=nn.BatchNorm1d(6))
    reference = copy.deepcopy(model)
    trace = capture(model, (rows(),), {}, Settings(precision=torch.float16, master_weights=master_weights))
    (loss, hidden), gradients = replay(trace, (rows(),), {})
    assert (loss.dtype, hidden.dtype, gradients["linear.weight"].dtype) == (torch.float32, *[torch.float16] * 2)
    stored = {source.stored_dtype for source in trace.joint.sources.values() if source.kind == "parameter"}
    assert stored == {torch.float32 if master_weights else torch.float16}
    torch.testing.assert_close(loss, reference(rows())[0], rtol=1e-2, atol=0)
    torch.testing.assert_close(model.batch_norm.running_var, reference.batch_norm.running_var, rtol=1e-2, atol=0)


def test_autocast_around_the_call_is_traced():
    model = Small(lambda self, x: self.linear(self.linear(x).softmax(-1)))
    with torch.autocast("cpu", torch.bfloat16):
        trace = assert_matches(model, rows(), tolerance=0.05)
    assert trace.joint.outputs[0].meta["value"].dtype == torch.bfloat16


def graph_text(device="cpu"):
    with torch.device(device):
        model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        x = torch.ones(2, 3, 8)
    nodes = trace_of(model, x).joint.graph.nodes
    return str([(node.name, node.args, node.kwargs, node.meta) for node in nodes])


def test_meta_weights_give_the_same_graph():
    assert graph_text("meta") == graph_text()


@pytest.mark.slow
def test_another_process_gives_the_same_graph():
    command = [sys.executable, "-c", f"from {__name__} import graph_text; print(graph_text())"]
    output = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True, text=True)
    assert output.stdout.strip() == graph_text()


def test_a_moving_average_of_weights_is_not_rounded():
    def forward(self, x):
        with torch.no_grad():
            self.teacher.weight.lerp_(self.linear.weight + 1, 1e-4)
        return F.mse_loss(self.linear(x), self.teacher(x))

    model = Small(forward, teacher=nn.Linear(6, 6).requires_grad_(False))
    expected = model.teacher.weight.lerp(model.linear.weight + 1, 1e-4)
    replay(capture(model, (rows(),), {}, Settings(precision=torch.bfloat16)), (rows(),), {})
    torch.testing.assert_close(model.teacher.weight, expected, rtol=0, atol=2e-6)


def test_the_entry_is_called_in_place_of_the_model():
    model = Small(lambda self, x: self.linear(x))
    model.register_forward_hook(lambda module, args, output: output.cos())
    assert torch.ops.aten.cos.default in targets(trace_of(model, rows()))
    assert torch.ops.aten.cos.default not in targets(capture(model, (rows(),), {}, Settings(entry=model.forward)))
