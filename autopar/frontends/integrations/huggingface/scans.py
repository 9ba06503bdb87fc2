"""transformers' gated delta rule, Mamba-2 scan and short convolution as our operators.

Each is a function in plain torch, behind a switch that calls another library's kernel if that is installed. The switch
gives way to an operator only if the plain function's code is, statement for statement, one that is known to equal it.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar.base.compat.operators import is_traced, is_transformed
from autopar.capture.substitutes.scans import CausalConvolution, LinearAttention
from autopar.frontends.integrations.huggingface.sources import digest


def _forgetting(decay: Tensor, documents: Tensor) -> Tensor:
    earlier = torch.cat([documents[:, :1], documents[:, :-1]], 1)
    return decay.masked_fill((documents != earlier)[..., None], -torch.inf)


def _delta_rule(
    _: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
    output_final_state: bool, use_qk_l2norm_in_kernel: bool, kwargs: dict[str, Any], **__: Any,
) -> Any:  # fmt: skip
    if query.shape != key.shape or not value.shape[:3] == g.shape == beta.shape or query.dtype != value.dtype:
        return NotImplemented
    if isinstance(borders := kwargs.get("cu_seqlens"), Tensor):
        if len(value) != 1 or initial_state is not None:
            return NotImplemented
        places = torch.arange(value.shape[1], device=borders.device)
        g = g.masked_fill((places[:, None] == borders).any(1)[None, :, None], -torch.inf)
    elif (documents := kwargs.get("seq_idx")) is not None:
        g = _forgetting(g, documents)
    scale, unit_keys = int(key.shape[3]) ** -0.5, bool(use_qk_l2norm_in_kernel)
    dense = (x.contiguous() for x in (query, key, value))  # Else the kernels would copy them, in backward too.
    out, state = LinearAttention.apply(*dense, g, beta, initial_state, scale, unit_keys)
    return out, state if output_final_state else None


def _mamba_scan(
    _: Any, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, initial_states: Tensor | None, dt_softplus: bool, dt_limit: Any, return_final_states: bool,
    kwargs: dict[str, Any], **__: Any,
) -> Any:  # fmt: skip
    x, documents = hidden_states, kwargs.get("seq_idx")
    if B.shape != C.shape or dt.shape != x.shape[:3] or any(kwargs.get(n) is not None for n in ("z", "cu_seqlens")):
        return NotImplemented
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(dt_limit[0], dt_limit[1]).float()
    decay, dtype = A.float() * dt, x.dtype if x.dtype.itemsize == 2 else torch.float32
    decay = decay if documents is None else _forgetting(decay, documents)
    first = initial_states if initial_states is None else initial_states.mT
    out, state = LinearAttention.apply(
        C.to(dtype), B.to(dtype), (x * dt[..., None]).to(dtype), decay, None, first, 1.0, False
    )
    out = out.float() if D is None else out.float() + D[..., None] * x
    return (out, state.mT.contiguous()) if return_final_states else out


def _convolution(
    namespace: dict[str, Any], hidden_states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None,
    kwargs: dict[str, Any], dilation: int = 1,
) -> Any:  # fmt: skip
    x, documents = hidden_states.transpose(1, 2), kwargs.get("seq_idx")
    is_packed_otherwise = documents is not None and documents.shape != x.shape[:2]
    if weight.shape[:-1] != x.shape[2:] or is_packed_otherwise or kwargs.get("cu_seqlens") is not None:
        return NotImplemented
    out = CausalConvolution.apply(x, weight, documents, dilation)
    out = out if bias is None else out + bias.to(out.dtype)
    return (out if activation is None else namespace["ACT2FN"][activation](out)).transpose(1, 2)


class _Known(NamedTuple):
    digests: tuple[str, ...]
    """Of its forms in the releases since 5.15, the latest first."""
    equal: Callable[..., Any]
    """Takes the function's globals and its arguments by name. ``NotImplemented`` leaves a call to the switch."""
    example: tuple[Any, ...]
    """Arguments, with a number of dimensions for each tensor, that take it through all the functions that it names."""


KNOWN = {
    "torch_chunk_gated_delta_rule": _Known(
        ("e6efbe2372d83fc0", "e47538723deb64f4", "156e197eeabc647c"),
        _delta_rule,
        ([4], [4], [4], [3], [3], 2, None, False, True),
    ),
    "mamba2_chunk_scan": _Known(("5ae2341048fc673b", "96af03ecdabce75b"), _mamba_scan, ([4], [3], [1], [4], [4], 2)),
    "causal_conv1d_fn": _Known(("f1310ca4a190d89b", "62d5168fe6b7d44f"), _convolution, ([3], [2])),
    # It tells its caller to take the separate steps.
    "mamba2_split_conv1d_scan_combined": _Known(("17d664f400b04bbb",), lambda *_, **__: None, (None,) * 7),
}
_SCANS = ("torch_chunk_gated_delta_rule", "mamba2_chunk_scan")


@contextmanager
def proven_scans() -> Iterator[None]:
    with ExitStack() as stack:
        for module in [module for name, module in sys.modules.copy().items() if name.startswith("transformers")]:
            namespace = getattr(module, "__dict__", {})
            for name in KNOWN.keys() & namespace.keys():
                switch, put = _place(namespace, name)
                if _is_switch(switch):
                    put(_stand_in(switch, KNOWN[name]))
                    stack.callback(put, switch)
        yield


def has_proven_scans(model: nn.Module) -> bool:
    """Whether its recurrent layers become our operators, which need no other borders than ``seq_idx``."""
    files = {type(module).__module__ for module in model.modules()}
    spaces = [vars(sys.modules[name]) for name in files if name.startswith("transformers.")]
    switches = [(name, _place(space, name)[0]) for space in spaces for name in _SCANS if name in space]
    return bool(switches) and all(_is_switch(x) and digest(_plain(x)) in KNOWN[name].digests for name, x in switches)


def _place(namespace: dict[str, Any], name: str) -> tuple[Any, Callable[[Any], None]]:
    """What a name calls, and how to replace that. The package ``kernels`` wraps it in a module, which still runs."""
    forward: Any = type(namespace[name]).forward if isinstance(namespace[name], nn.Module) else None
    if isinstance(forward, FunctionType) and "func" in forward.__code__.co_freevars:
        cell = (forward.__closure__ or ())[forward.__code__.co_freevars.index("func")]
        return cell.cell_contents, partial(setattr, cell, "cell_contents")
    return namespace[name], partial(namespace.__setitem__, name)


def _is_switch(value: Any) -> bool:
    return (
        isinstance(value, FunctionType)
        and value.__globals__.get("__name__") == "transformers.integrations.hub_kernels"
        and "torch_function" in value.__code__.co_freevars
    )


def _plain(switch: Any) -> Any:
    return inspect.getclosurevars(switch).nonlocals["torch_function"]


def _stand_in(switch: Any, known: _Known) -> Callable[..., Any]:
    plain, is_proven = _plain(switch), None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_proven
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if not any(map(is_traced, tensors)) or any(map(is_transformed, tensors)):
            return switch(*args, **kwargs)
        if is_proven is None and (is_proven := digest(plain) in known.digests):
            # The tracer guards the code that runs, so this is what makes a later edit count.
            device = tensors[0].device
            plain(*(torch.zeros([2] * x[0], device=device) if isinstance(x, list) else x for x in known.example))
        result = NotImplemented
        if is_proven:
            arguments = inspect.signature(plain).bind(*args, **kwargs)
            arguments.apply_defaults()
            result = known.equal(plain.__globals__, **arguments.arguments)
        return switch(*args, **kwargs) if result is NotImplemented else result

    return call
