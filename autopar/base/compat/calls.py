"""How a module is called, and who sees the calls of torch's functions."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

WITH_HOOKS = "_call_impl"
"""The method that runs a module's hooks around its ``forward``."""
FRONT = "_compiled_call_impl"
"""The attribute that ``nn.Module.compile`` sets. ``__call__`` calls it in place of ``WITH_HOOKS``."""
SHARED_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_load_state_dict_post_hooks")


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def hook_tables(module: nn.Module) -> dict[str, Any]:
    return {name: table for name, table in vars(module).items() if "hook" in name}


def in_functional_call() -> bool:
    """Whether ``torch.func.functional_call`` is running, and so may have put other tensors in a model."""
    return any(frame.f_globals is vars(nn.utils.stateless) for frame, _ in traceback.walk_stack(None))


def has_load_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return any(getattr(found, "hook", None) is hook for found in module._load_state_dict_pre_hooks.values())


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


innermost_function_mode = torch.overrides._get_current_function_mode
without_innermost_function_mode = torch.overrides._pop_mode_temporarily
