"""Every lasting change that autopar makes to torch, in one table.

A call that involves none of autopar's tensors gets the original's result.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autopar.base.errors import AutoparError

ELEMENTWISE_UPDATES = ("adadelta", "adagrad", "adam", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop", "sgd")
COLLECTIVES = tuple(
    name
    for kind in ("all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "gather", "reduce", "scatter")
    for name in torch.distributed.distributed_c10d.__all__
    if name.startswith(kind) and name != "reduce_op"
)


@dataclass(frozen=True)
class _Wrapped:
    """A function under all its names, and the arguments that it must begin with. Its wrapper gets it first."""

    paths: tuple[str, ...]
    arguments: str

    def __call__(self, wrapper: Callable[..., Any]) -> None:
        original = _find(self.paths[0])
        expected = self.arguments.split()
        if not callable(original) or list(inspect.signature(original).parameters)[: len(expected)] != expected:
            raise AutoparError(
                f"In torch {torch.__version__}, {self.paths[0]} is not the function of ({', '.join(expected)}, ...) "
                "that autopar extends. Upgrade autopar, or install a torch that it supports."
            )
        wrapped = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        for path in self.paths:
            owner, name = _find(path.rpartition(".")[0]), path.rpartition(".")[2]
            setattr(owner, name, staticmethod(wrapped) if isinstance(vars(owner)[name], staticmethod) else wrapped)


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _data_setter(wrapper: Callable[..., Any]) -> None:
    data = inspect.getattr_static(torch.Tensor, "data")
    torch.nn.Parameter.data = property(data.__get__, functools.partial(wrapper, data.__set__))  # type: ignore


def _data_check(check: Callable[[torch.Tensor, torch.Tensor], Any]) -> torch.library.Library:
    """Before ``.data`` is assigned, torch asks this operator. Only tensors with a dispatch in Python have that key."""
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, lambda *pair: check(*pair) or operator.decompose(*pair), "PythonTLSSnapshot")
    return library


def _foreach_type(kind: type) -> None:
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        _find(f"{module}:_foreach_supported_types").append(kind)


def _subclass_dispatch(kind: Any) -> None:
    """Torch 2.11 skips a ``DTensor`` subclass's ``__torch_dispatch__``, but looks for a registered rule first."""

    def find(original: Callable[..., Any], rules: Any, wanted: type) -> Any:
        return kind.__torch_dispatch__.__func__ if issubclass(wanted, kind) else original(rules, wanted)

    if torch.__version__ < "2.12":
        path = "torch._library.simple_registry:GenericTorchDispatchRuleHolder.find"
        _Wrapped((path,), "self torch_dispatch_class")(find)


_TABLE: dict[str, Callable[[Any], Any]] = {
    "subclass dispatch": _subclass_dispatch,
    "foreach type": _foreach_type,
    "parameter data": _data_setter,
    "tensor data": _data_check,
    "swap": _Wrapped(("torch.utils.swap_tensors",), "t1 t2"),
    "archive": _Wrapped(("torch.serialization._open_zipfile_writer",), "name_or_buffer"),
    "checkpoint chunks": _Wrapped(("torch.distributed.tensor:DTensor.__create_chunk_list__",), "self"),
    "checkpoint items": _Wrapped(("torch.distributed.tensor:DTensor.__create_write_items__",), "self fqn object"),
    "checkpoint shard": _Wrapped(("torch.distributed.tensor:DTensor.__get_tensor_shard__",), "self index"),
    "optimizer step, before": register_optimizer_step_pre_hook,
    "optimizer step, after": register_optimizer_step_post_hook,
    "optimizer state": _Wrapped(
        ("torch.optim:Optimizer._process_value_according_to_param_policy",), "param value param_id param_groups key"
    ),
    "total norm": _Wrapped(
        ("torch.nn.utils.clip_grad._get_total_norm", "torch.nn.utils.get_total_norm"),
        "tensors norm_type error_if_nonfinite foreach",
    ),
    "clip with norm": _Wrapped(
        ("torch.nn.utils.clip_grad._clip_grads_with_norm_", "torch.nn.utils.clip_grads_with_norm_"),
        "parameters max_norm total_norm foreach",
    ),
    "unscale": _Wrapped(("torch.amp:GradScaler._unscale_grads_",), "self optimizer inv_scale found_inf allow_fp16"),
    **{name: _Wrapped((f"torch.optim.{name}.{name}",), "params") for name in ELEMENTWISE_UPDATES},
    **{name: _Wrapped((f"torch.distributed.{name}",), "") for name in COLLECTIVES},
    "loader's worker": _Wrapped(("torch.utils.data._utils.worker._worker_loop",), "dataset_kind"),
    "end of the job": _Wrapped(("torch.distributed.destroy_process_group",), "group"),
    "adafactor": _Wrapped(("torch.optim._adafactor.adafactor",), "params grads row_vars col_vars variances"),
    "muon": _Wrapped(("torch.optim._muon.muon",), "params grads muon_momentum_bufs"),
}
_installed: dict[tuple[str, Any], Any] = {}
"""With what each patch needs to have kept alive."""


def install(name: str, ours: Any) -> None:
    """Put a wrapper, hook or class of ours in the place that the table has under ``name``, unless it is there."""
    if (name, ours) not in _installed:
        _installed[name, ours] = _TABLE[name](ours)
