import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from autopar.capture.substitutes import substituted
from tests.capture.replay import assert_matches
from tests.kernels.cases import CASES, build, run_both, traced, with_gradients


def _targets(graph):
    return [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", CASES)
def test_values_gradients_and_buffers_are_torchs(name):
    actual, expected, graph = run_both(name)
    assert_close(actual, expected, rtol=1e-4, atol=2e-5, equal_nan=True)
    assert name.endswith(("cell", "instance_norm")) or any("autopar" in target for target in _targets(graph))


@pytest.mark.parametrize(
    "name", ["attention_grouped_bias", "cross_entropy_weighted_smooth", "batch_norm", "rms_norm", "lstm_projected"]
)
def test_second_derivatives(name):
    with sdpa_kernel(SDPBackend.MATH):
        actual, expected, _ = run_both(name, dtype=torch.float64, order=2)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "name", ["attention_grouped", "attention_bias", "cross_entropy_images", "batch_norm", "rms_norm"]
)
def test_half_precision_keeps_torchs_dtypes(name):
    actual, expected, _ = run_both(name, dtype=torch.bfloat16)
    assert_close(actual, expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("name", ["attention_mask", "cross_entropy", "batch_norm", "rms_norm"])
def test_meta_and_cpu_give_one_graph(name):
    function, arguments = build(name)
    on_meta = [x if x is None else x.detach().to("meta").requires_grad_(x.requires_grad) for x in arguments]
    function = with_gradients(function)
    assert _targets(traced(function, on_meta)) == _targets(traced(function, arguments))


def test_symbolic_sizes_stay_symbolic():
    def model(x, target):
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        x = F.batch_norm(F.rms_norm(x, x.shape[-1:]), None, None, training=True)
        return F.cross_entropy(x, target, label_smoothing=0.1)

    def inputs(rows, length):
        return torch.randn(rows, 4, length, 8, requires_grad=True), torch.randint(4, (rows, length, 8))

    graph, other = traced(with_gradients(model), inputs(3, 5), "symbolic"), inputs(2, 7)
    with torch.no_grad():
        actual = graph(*other)
    assert_close(actual, with_gradients(model)(*other))


def test_real_tensors_are_left_alone_in_every_thread():
    names = []

    def run():
        x = torch.randn(4, 3, requires_grad=True)
        names.append(F.cross_entropy(F.dropout(x), torch.tensor([0, 1, 2, 0])).grad_fn.name())

    with substituted(), substituted():
        run()
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    run()
    assert names == ["NllLossBackward0"] * 3


def test_dropout_keeps_a_boolean_mask():
    graph = traced(lambda x: (F.dropout(x, 0.2), F.dropout(x.clone(), 0.2, inplace=True)), [torch.ones(8)])
    assert _targets(graph).count("aten.native_dropout.default") == 2


def test_a_replaced_method_is_not_substituted(monkeypatch):
    monkeypatch.setattr(torch.nn.SyncBatchNorm, "forward", lambda self, x: x * self.weight + self.bias.exp())
    assert_matches(torch.nn.SyncBatchNorm(3), torch.randn(4, 3))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("first", [False, True])
def test_torchs_encoder_gives_zeros_for_padding_at_the_ends_in_inference(first):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder, padding = torch.nn.TransformerEncoder(layer, 1).eval(), torch.arange(4) > torch.tensor([[3], [1]])
    padding[0, 0] = first
    with torch.no_grad():
        assert_matches(encoder, torch.randn(2, 4, 8), src_key_padding_mask=padding)
