"""The rules on PyTorch's own operator samples, forward and backward."""

import itertools
import warnings

import pytest
import torch

from tests.operator_samples import samples_of
from tests.rules.simulate import check, distinct, record, tensors_in

MOST_ELEMENTS = 5000
THIN_STRIDE = 7


def calls_of(info, count):
    dtype = next((d for d in (torch.float64, torch.float32, torch.int64) if info.supports_dtype(d, "cpu")), None)
    if dtype is None:
        return []
    torch.manual_seed(0)
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu") - {torch.int64}
    calls = []
    for given in itertools.islice(samples_of(info, dtype, differentiable), count):
        if all(x.layout == torch.strided for x in tensors_in((given.input, given.args))):
            try:
                calls += record(info.op, given.input, *given.args, **given.kwargs)
            except (RuntimeError, AssertionError):
                continue  # torch itself cannot run or differentiate this sample
    # Uninitialised memory is no fair operand.
    return [call for call in distinct(calls, MOST_ELEMENTS) if not any(map(_is_wild, tensors_in(call[1:])))]


def _is_wild(x):
    return x.is_floating_point() and bool((x.double().abs().nan_to_num(0, 0) > 1e12).any())


def sweep(stride, count):
    """How many options were checked, and the failures."""
    seen, options, failures = set(), 0, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

        # torch cannot compare complex32 tensors.
        for info in (info for info in op_db[::stride] if info.name != "chalf"):
            for call in calls_of(info, count):
                if str(call) not in seen:
                    seen.add(str(call))
                    try:
                        options += len(check(call, (2,))) + len(check(call, (3,), symbolic=5))
                    except AssertionError as error:
                        failures.append(f"{info.name}: {error}")
    return options, failures


def test_some_samples_of_some_operators():
    options, failures = sweep(THIN_STRIDE, 4)
    assert not failures
    assert options > 1000


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_all_samples_of_all_operators():
    assert not sweep(1, None)[1]
