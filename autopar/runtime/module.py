"""``ParallelModule``: what ``compile`` returns."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autopar.base.compat import calls
from autopar.base.compat.modules import own_buffers, own_parameters
from autopar.base.errors import AutoparError, OptionError
from autopar.plan import Plan
from autopar.runtime.context import ModelContext
from autopar.runtime.dispatch.redirect import NOT_PICKLED, redirect_calls
from autopar.runtime.fallback import frames
from autopar.runtime.measure.stats import Stats
from autopar.state.parameters.precision import cast, model_dtype
from autopar.state.parameters.wrapper import Wrapper
from autopar.state.tensors.conversion import laid_out_like

_CONTAINER_METHODS = ("__getitem__", "__setitem__", "__delitem__", "__contains__", "__len__", "__iter__")
_OVERRIDABLE_METHODS = (
    *("load_state_dict", "parameters", "named_parameters", "buffers", "named_buffers"),
    *("zero_grad", "requires_grad_", "eval", "apply", "extra_repr"),
)


def _delegate(name: str) -> Callable[..., Any]:
    def method(self: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.module, name)(*args, **kwargs)
        return self if result is self.module else result

    return method


class ParallelModule(Wrapper):
    """A model that runs on a mesh. It has the original's parameters, buffers and children, under their own names."""

    def __init__(self, context: ModelContext, recompile: Callable[[nn.Module], ParallelModule]) -> None:
        super().__init__()
        own = vars(self)
        for name in ("training", *calls.SHARED_TABLES):
            del own[name]
        own.update(module=context.model, _context=context, _dispatcher=redirect_calls(context), _recompile=recompile)
        for module in context.model.modules():
            if own_parameters(module) and not calls.has_load_hook(module, _accept_any_layout):
                module.register_load_state_dict_pre_hook(_accept_any_layout)

    @classmethod
    @functools.cache
    def like(cls, model_class: type[nn.Module]) -> type[ParallelModule]:
        """A subclass whose ``forward`` has the model's signature, which trainers read to pick the inputs."""

        def forward(self: ParallelModule, /, *args: Any, **kwargs: Any) -> Any:
            return ParallelModule.forward(self, *args, **kwargs)

        if inspect.isfunction(original := inspect.getattr_static(model_class, "forward", None)):
            vars(forward).update(__signature__=inspect.signature(original))
            forward.__doc__ = original.__doc__
        members = {
            name: _delegate(name)
            for name in (*_CONTAINER_METHODS, *_OVERRIDABLE_METHODS)
            if getattr(model_class, name, None) is not getattr(nn.Module, name, None)
        }
        return type(
            f"Parallel{model_class.__name__}",
            (cls,),
            {**members, "forward": forward, "__module__": __name__},
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The original's, for trainers that look at it. ``isinstance`` is true of both."""
        return type(vars(self)["module"]) if "module" in vars(self) else type(self)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        self.module.__class__ = kind

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs) if frames.current() is frames.TRACER else self._dispatcher(args, kwargs)

    @property
    def mesh(self) -> DeviceMesh:
        """The mesh that was given; for ``"auto"``, its ranks in the shape that the planner picked."""
        context = self._context
        is_picked = context.options.searches_mesh and context.plans
        return context.comm_on(tuple(context.plans[0].mesh)).mesh if is_picked else context.comm.mesh

    @property
    def plan(self) -> Plan | None:
        """The latest plan; ``None`` before the first compilation."""
        return self._context.plan

    @property
    def plans(self) -> list[Plan]:
        """One plan per compilation."""
        return list(self._context.plans)

    @property
    def graphs(self) -> tuple[fx.GraphModule, ...]:
        """The generated code: for each compilation, forward and then the segments of backward."""
        return tuple(dict.fromkeys(self._context.graphs))

    @property
    def unfilled(self) -> set[str]:
        """The parameters and buffers of a meta model that have no values yet."""
        return self._context.unfilled

    def _spare_host_bytes(self) -> float:
        budgets = [self._context.options.host_memory, *(plan.settings.get("host_memory") for plan in self.plans)]
        taken_bytes = max((plan.host_memory for plan in self.plans), default=0)
        return max(next(filter(None, budgets), math.inf) - taken_bytes, 0)

    def _stats(self) -> Stats:
        """The steps since the last call. Any one rank may call this, and it does not wait for the device."""
        return self._context.meter.read(self.plan)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Permit backward passes to put reductions off. ``.grad`` is defined again after the next one outside."""
        with ExitStack() as stack:
            for deferral in self._context.deferrals:
                stack.enter_context(deferral.allowed())
            yield

    def train(self, mode: bool = True) -> Self:
        """Trainers call it at every step, while the device waits. Mostly it has nothing to do."""
        modules = self._context.tree.modules()
        kinds: set[type[nn.Module]] = set(map(type, modules))
        is_plain = {kind.train for kind in kinds} <= self._context.plain_trains
        if not (is_plain and all([each.training is mode and "train" not in each.__dict__ for each in modules])):
            self.module.train(mode)
        return self

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Trainers ask twice a step, while the device waits."""
        return self._context.tree.parameters() if recurse else super().parameters(False)

    state_dict = _delegate("state_dict")
    _load_from_state_dict = _delegate("_load_from_state_dict")
    register_buffer = _delegate("register_buffer")
    register_parameter = _delegate("register_parameter")
    get_parameter = _delegate("get_parameter")
    get_buffer = _delegate("get_buffer")
    register_state_dict_pre_hook = _delegate("register_state_dict_pre_hook")
    register_state_dict_post_hook = _delegate("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _delegate("register_load_state_dict_pre_hook")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        context = self._context

        @functools.cache
        def converted(dtype: torch.dtype) -> torch.dtype:
            probe = fn(torch.empty(0, dtype=dtype, device=context.comm.device))
            if probe.device != context.comm.device:
                raise OptionError(
                    f"A compiled model stays on its mesh, on {context.comm.device}, and cannot move to {probe.device}. "
                    "For plain CPU weights, use autopar.full_state_dict(model)."
                )
            return probe.dtype

        parameters: list[Any] = [p for p in self.parameters(recurse) if converted(model_dtype(p)) != model_dtype(p)]
        if parameters and context.options.precision:
            raise OptionError("With `precision` set, autopar chooses the parameters' dtype. Leave the cast out.")
        with torch.no_grad():
            for parameter in parameters:
                cast(parameter, converted(model_dtype(parameter)))
        for module in self.module.modules() if recurse else (self.module,):
            for key, buffer in own_buffers(module).items():
                if buffer is not None:
                    own_buffers(module)[key] = buffer.to(converted(buffer.dtype))
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "module" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        # A buffer or child of the model may have this name, and keeps it.
        return getattr(self.module, name, self._stats) if name == "stats" else getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "module" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name) if name in vars(self) else delattr(self.module, name)

    def __dir__(self) -> list[str]:
        public = (name for name in vars(ParallelModule) if not name.startswith("_"))
        return sorted({*super().__dir__(), *dir(self.module), *public, "stats"})

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelModule:
        """A collective call. The copy has the same options and storage, and is planned at its first call."""
        twin = memo[id(self)] = self._recompile(copy.deepcopy(self.module, memo))
        vars(twin).update(copy.deepcopy(calls.hook_tables(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise AutoparError(NOT_PICKLED)


def _accept_any_layout(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Before ``load_state_dict`` copies: cut whole tensors, and convert other layouts."""
    for key, parameter in dict.items(own_parameters(module)):
        value = state.get(prefix + key)
        if isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.shape == parameter.shape:
            metadata["assign_to_params_buffers"] = False
            state[prefix + key] = laid_out_like(value, parameter)
