"""PyTorch's own operator samples on sharded parameters, against whole tensors: values, gradients, writes and views."""

import functools
import itertools
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

import autopar
from autopar import ShardingSpec
from autopar.job.comm.communicator import Comm
from autopar.state.parameters import masters
from autopar.state.tensors.whole.tensor import install
from tests.operator_samples import samples_of
from tests.ranks import on_ranks

LEFT_OUT = ("empty", "new_empty", "tensor_split")
"""The last reads the memory of its indices without an operator, and raises."""
RESHAPING = {"squeeze", "unsqueeze", "t", "transpose", "as_strided", "resize", "resize_as", "addbmm"}
RESHAPING |= {"nn.functional.dropout3d"}
"""Their in-place forms may change a shape."""
MESH = []


def sharded(tensor, number):
    """In turn split by rows, split by columns, and on the last stage."""
    spec = ShardingSpec.replicated(tensor.ndim).with_stages([1])
    if tensor.ndim and number % 3 < 2:
        spec = ShardingSpec.split(tensor.ndim, -(number % 3), [0])
    return masters.moved(tensor, Comm.of(MESH[0]), spec, False)


def outcome(function, sample, convert, is_in_place):
    """The results, the gradients, and the operands after a write to every view among the results."""
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    for number, index in enumerate(places):
        copy = leaves[index].detach().clone(memory_format=torch.contiguous_format)
        leaves[index] = convert(copy, number).requires_grad_(leaves[index].requires_grad and not is_in_place)
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    torch.manual_seed(0)
    results = pytree.tree_leaves(function(*args, **kwargs))
    tensors, operands = [r for r in results if isinstance(r, torch.Tensor)], [leaves[index] for index in places]
    seen = [whole(result) for result in results]
    if differentiable := [t for t in tensors if t.requires_grad and t.layout == torch.strided]:
        sum((t.abs() * torch.arange(t.numel()).view(t.shape).cos()).sum() for t in differentiable).backward()
    seen += [whole(operand.grad) for operand in operands]
    for tensor in (t for t in tensors if t.layout == torch.strided and not (t.is_conj() or t.is_neg())):
        tensor.detach().zero_()
    return [*seen, *map(whole, operands)]


def whole(value):
    return autopar.to_global(value).detach().clone() if isinstance(value, torch.Tensor) else value


def sweep(start, stride, count):
    """How many samples were compared, the operators that were refused, and the failures."""
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

    MESH.append(autopar.init_mesh())
    install()
    compared, refused, failures = 0, set(), {}
    for info in (info for info in op_db[start::stride] if not info.name.startswith(LEFT_OUT)):
        dtype = next((d for d in (torch.float64, torch.float32, torch.int64) if info.supports_dtype(d, "cpu")), None)
        torch.manual_seed(0)
        samples = samples_of(info, dtype, info.supports_autograd and dtype.is_floating_point) if dtype else ()
        samples = list(itertools.islice(samples, 12 * count))
        for turn, sample in enumerate(samples[:: max(len(samples) // count, 1)]):
            for function, is_in_place in ((info.op, False), (info.inplace_variant, True)):
                run = functools.partial(outcome, function, sample, is_in_place=is_in_place)
                try:
                    expected = run(lambda tensor, _: tensor)
                except Exception:
                    continue  # torch itself cannot run or differentiate this sample
                for plain in (None, turn % 2):
                    try:
                        actual = run(lambda t, n, plain=plain, turn=turn: t if n % 2 == plain else sharded(t, n + turn))
                        torch.testing.assert_close(*map(comparable, (actual, expected)), equal_nan=True)
                        compared += 1
                    except autopar.AutoparError:
                        refused.add(info.name.rstrip("_"))
                    except Exception as error:
                        failures[info.full_name + "_" * is_in_place] = f"{type(error).__name__}: {error}"[:200]
    return compared, refused, failures


def comparable(values):
    return [value.to_dense() if isinstance(value, torch.Tensor) else value for value in values]


def check(start, stride, count):
    for compared, refused, failures in on_ranks(sweep, 2, start, stride, count, timeout=1500):
        assert not failures
        assert refused <= RESHAPING
        assert compared > 1000 // stride


def test_some_samples_of_some_operators():
    check(0, 9, 2)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_more_samples_of_all_operators():
    check(0, 1, 8)
