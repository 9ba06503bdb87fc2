"""Most of these replace Inductor's code generation by the traced graph itself, since a C++ build takes a minute."""

import weakref

import pytest
import torch
from torch import fx
from torch._inductor import compile_fx
from torch.testing import assert_close

from autopar.codegen import inductor
from autopar.codegen.inductor import Region
from autopar.ops.kernels import activations, losses, tables
from tests.kernels.cases import build, traced, with_gradients


@pytest.fixture
def graphs(monkeypatch, caplog, tmp_path):
    """The graphs that reach code generation."""
    found = []

    def interpret(graph, *_, **__):
        def run(args):
            return fx.Interpreter(graph).boxed_run(args)

        found.append(graph)
        run._boxed_call = True
        return run

    monkeypatch.setattr(compile_fx, "compile_fx_inner", interpret)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._inductor.config.patch(pattern_matcher=False):
        yield found
    assert not [record for record in caplog.get_records("call") if record.name == "autopar"]


def region_of(function, count):
    graph = fx.Graph()
    graph.output(graph.call_function(function, tuple(graph.placeholder(f"x{i}") for i in range(count))))
    return Region(fx.GraphModule({}, graph))


@pytest.mark.parametrize("name", ["attention_grouped_bias", "cross_entropy_weighted_smooth", "batch_norm", "rms_norm"])
def test_operators_are_traced_through(name, graphs):
    function, arguments = build(name)
    function = with_gradients(function)
    actual = Region(traced(function, arguments))([x.detach() for x in arguments])
    assert_close(list(actual), function(*arguments))
    assert "autopar" not in graphs[0].code


def _block(x, table, ids):
    turned = [activations.rotate(x, table[0], table[1], transposed) for transposed in (False, True)]
    gated = activations.swiglu(*turned), *activations.swiglu_backward(x, *turned)
    lse, scale = losses.row_logsumexp(x), x[:, 0].clone()
    written = losses.cross_entropy_gradient_over_logits(x, lse, ids, scale, scale, None, None, 0)
    return *gated, activations.tanh_gelu(gated[0]), written, tables.add_rows_over_table(table, gated[1], ids, 1, 0)


def _arguments():
    return [torch.randn(5, 4), torch.randn(3, 4), torch.randint(3, (5,))]


def test_twins_leave_the_inputs_alone(graphs):
    arguments = _arguments()
    copies = [x.clone() for x in arguments]
    actual = region_of(_block, 3)(list(arguments))
    assert_close(arguments, copies)
    assert_close(tuple(actual), _block(*copies))


def test_table_gradients_use_no_atomic_additions(graphs):
    def gradient(grad, ids):
        return (torch.ops.aten.embedding_dense_backward.default(grad, ids, 3, 1, False),)

    grad, _, ids = _arguments()
    assert_close(tuple(region_of(gradient, 2)([grad, ids])), gradient(grad, ids))
    assert "table_gradient" in graphs[0].code and "index_put" not in graphs[0].code


def _flat_sum(x, y, count):
    return ((x * 2 + y).reshape(count),)


def test_changing_sizes_cost_one_more_compilation(graphs):
    region, same = region_of(_flat_sum, 3), torch.randn(3, 4)
    region([same, same, 12])
    for rows in (3, 5, 9, 2, 3):
        x, y = torch.randn(2, rows, 4)
        assert_close(tuple(region([x, y, rows * 4])), _flat_sum(x, y, rows * 4))
    assert len(graphs) == 2
    for x in (torch.randn(4, 3).T, torch.randn(3, 4).double(), torch.randn(1, 4), torch.randn(0, 4)):
        assert_close(tuple(region([x, x + 1, x.numel()])), _flat_sum(x, x + 1, x.numel()))


def test_arguments_are_let_go(graphs):
    arguments = [torch.randn(3, 4), torch.randn(3, 4), 12]
    alive = weakref.ref(arguments[0])
    region = region_of(_flat_sum, 3)
    region(arguments)
    assert arguments == [] and alive() is None


def test_a_failed_compilation_runs_eagerly(monkeypatch, caplog):
    monkeypatch.setattr(inductor, "compile_or_load", None)
    x = torch.randn(3, 4)
    assert_close(region_of(_flat_sum, 3)([x, x, 12]), _flat_sum(x, x, 12))
    assert "runs eagerly" in caplog.text


@pytest.mark.slow
def test_generated_code(caplog):
    region = region_of(_block, 3)
    for rows in (5, 7, 9):
        arguments = [torch.randn(rows, 4), torch.randn(3, 4), torch.randint(3, (rows,))]
        assert_close(tuple(region(list(arguments))), _block(*arguments))
    assert len(region.versions) == 2 and "runs eagerly" not in caplog.text
