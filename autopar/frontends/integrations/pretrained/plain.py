"""A compiled model as a plain one for a while, so that one rank can hand it to a library's own saving."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor, nn

from autopar.base.compat.modules import own_buffers, own_parameters
from autopar.runtime.dispatch.redirect import undirect
from autopar.state.parameters.precision import model_dtype


@contextmanager
def as_plain(model: nn.Module, values: Mapping[int, Tensor]) -> Iterator[None]:
    """In here the model runs on the CPU, with ``values`` in place of the parameters that have those ids.

    What the library changes in modules and configs is taken back, or this rank would differ from the others.
    """
    stand_in = functools.cache(lambda p: nn.Parameter(values[id(p)], p.requires_grad))
    with ExitStack() as stack:
        for module in list(model.modules()):
            parameters, buffers = own_parameters(module), own_buffers(module)
            settings = getattr(vars(module).get("config"), "__dict__", {})
            for table in (vars(module), parameters, buffers, settings):
                stack.enter_context(patch.dict(table))
            undirect(module)
            vars(module).pop("save_pretrained", None)
            parameters.update({key: stand_in(p) for key, p in parameters.items() if id(p) in values})
            buffers.update({key: buffer.cpu() for key, buffer in buffers.items() if buffer is not None})
            # A model that was built from a quantized model's config holds plain weights, and its own must say so.
            if module is model and not getattr(module, "hf_quantizer", None):
                settings.pop("quantization_config", None)
        yield


def zeros_for(tensor: Tensor) -> Tensor:
    """Of the shape and the model's dtype, in the memory of one element."""
    return torch.zeros((), dtype=model_dtype(tensor), device="cpu").expand(tensor.shape)
