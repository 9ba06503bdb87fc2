"""The running backward pass, and hooks around it."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint

backward_number = torch._C._current_graph_task_id
_innermost_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # type: ignore[attr-defined]
StopRecomputation = torch.utils.checkpoint._StopRecomputationError
"""Ends a checkpoint's second run, once it has made all that backward needs."""


def in_backward() -> bool:
    return backward_number() != -1


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_reaches_all_leaves() -> bool:
    """False under ``torch.autograd.grad`` and ``backward(inputs=...)``."""
    return torch.autograd._is_checkpoint_valid()


def after_backward(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def without_saved_tensors_hooks() -> Iterator[None]:
    """Takes all of them off, such as a running checkpoint's."""
    with ExitStack() as stack:
        while (pair := _innermost_hooks(True)) is not None:
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *pair)
            torch._C._autograd._pop_saved_tensors_default_hooks()
        yield


def will_run(node: Any) -> bool:
    """Whether the running backward executes this node, or returns the gradient that reaches it."""
    return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]


def hook_table(tensor: Any) -> dict[int, Any]:
    """The table that ``register_hook`` will fill, which outlives the tensor."""
    tensor._backward_hooks = table = OrderedDict[int, Any]()
    tensor.grad_fn._register_hook_dict(tensor)
    return table


def in_function_forward() -> bool:
    """Whether the ``forward`` of an ``autograd.Function`` is running, such as a reentrant checkpoint's."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def running_function() -> Any:
    """The node of the ``autograd.Function`` whose ``backward`` is running, if one is."""
    node = torch._C._current_autograd_node()
    return node if isinstance(node, torch.autograd.function.BackwardCFunction) else None


def in_transform() -> bool:
    """Whether forward-mode AD, or a transform of ``torch.func``, is under way."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def innermost_pack_hook() -> Any:
    pair = _innermost_hooks(True)
    return pair and pair[0]


def has_saved_tensors_hooks() -> bool:
    return innermost_pack_hook() is not None
