"""Fake tensors, dispatch modes and the autograd engine, as a tracer needs them."""

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.autograd import _force_original_view_tracking as force_view_replay
from torch.autograd.graph import _engine_run_backward as engine_run_backward
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes

next_sequence_number = torch._C._autograd._get_sequence_nr

_modules = torch.nn.modules.module
GLOBAL_FORWARD_HOOKS = (_modules._global_forward_pre_hooks, _modules._global_forward_hooks)
GLOBAL_HOOKS = (*GLOBAL_FORWARD_HOOKS, _modules._global_backward_pre_hooks, _modules._global_backward_hooks)
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
MODULE_BOOKKEEPING = frozenset(
    {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs", "_compiled_call_impl"} - {"training"}
)
"""The attributes in which torch keeps its own books on a module."""


def running_sequence_number() -> int:
    """The number of the autograd node whose backward is running; -1 between nodes."""
    running = torch._C._current_autograd_node()
    return -1 if running is None else running._sequence_nr()


def end_of(graph: torch.fx.Graph) -> torch.fx.Node:
    """The place before which a node is inserted to be the last."""
    return graph._root


def check_input(batch_norm: torch.nn.Module, x: torch.Tensor) -> None:
    batch_norm._check_input_dim(x)  # type: ignore[operator]


def swap_tensors(one: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange all that two tensor objects stand for, their histories included."""
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    torch._C._swap_tensor_impl(one, other)
