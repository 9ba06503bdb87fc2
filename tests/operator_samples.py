"""PyTorch's own samples of its operators."""

from unittest import mock


def samples_of(info, dtype, requires_grad):
    """Without torch's search for the running ``unittest`` case, which reads the source of the whole stack."""
    with mock.patch("inspect.stack", list):
        return info.sample_inputs("cpu", dtype, requires_grad=requires_grad)
