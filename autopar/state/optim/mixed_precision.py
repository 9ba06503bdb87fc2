"""``MixedPrecisionOptimizer``: loss scaling, overflow checks and clipping around any optimizer."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autopar.base.errors import OptionError
from autopar.state.optim import guards, steps
from autopar.state.optim.guards import parameters_of
from autopar.state.optim.norms import scale_, total_norm
from autopar.state.optim.updates import in_batches
from autopar.state.parameters import gradients, ownership
from autopar.state.parameters.masters import follow, stored_like
from autopar.state.tensors.dtensors import local_of, wrap_like

_HALF_CHUNKS = 16
"""fp16 parameters are widened to fp32 for the step in about this many parts, to bound the memory that it takes."""


def _of_wrapped(name: str) -> Any:
    """The wrapped optimizer replaces its attributes when it loads a state dict, so they are looked up each time."""
    return property(lambda self: getattr(self.optimizer, name), lambda self, new: setattr(self.optimizer, name, new))


class MixedPrecisionOptimizer(Optimizer):
    """Call ``backward(loss)`` and ``step()`` on this, in place of ``loss.backward()`` and the optimizer's ``step()``.

    With ``dynamic``, the scale doubles after ``growth_interval`` steps in a row without overflow. It halves at each
    overflow once ``hysteresis`` of them have happened since it last grew.
    """

    _autopar_checked = True

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        max_norm: float | None = None,
        initial_scale: float = 2**16,
        dynamic: bool = True,
        growth_interval: int = 1000,
        hysteresis: int = 1,
        min_scale: float = 1,
        max_scale: float = 2**32,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, MixedPrecisionOptimizer):
            raise OptionError(f"Pass an optimizer such as torch.optim.AdamW(...), not {type(optimizer).__name__}.")
        _check_positive(initial_scale=initial_scale, min_scale=min_scale, max_scale=max_scale)
        _check_positive(growth_interval=growth_interval, hysteresis=hysteresis)
        _check_positive(max_norm=1 if max_norm is None else max_norm)
        if math.isinf(initial_scale) or (dynamic and not min_scale <= initial_scale <= max_scale):
            raise OptionError(
                f"`initial_scale` is {initial_scale}, outside `min_scale` {min_scale} to `max_scale` {max_scale}."
            )
        self.optimizer, self.max_norm, self.loss_scale = optimizer, max_norm, float(initial_scale)
        self.dynamic, self.growth_interval, self.hysteresis = dynamic, growth_interval, hysteresis
        self.min_scale, self.max_scale = float(min_scale), float(max_scale)
        self._good_steps = self._overflows = 0
        self.__setstate__({})
        guards.install()

    param_groups = _of_wrapped("param_groups")
    state = _of_wrapped("state")
    defaults = _of_wrapped("defaults")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "step" and not name.endswith("_hooks")}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        follow(self.optimizer)
        self.optimizer.zero_grad(set_to_none)

    def backward(self, loss: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
        """``loss.backward(gradient, **options)``, scaled."""
        (loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.loss_scale).backward(gradient, **options)

    def step(self, closure: Callable[[], Any] | None = None) -> tuple[bool, float]:  # type: ignore[override]
        """Whether the step was taken, and the gradients' norm, unscaled and before clipping; infinite on overflow."""
        follow(self.optimizer)
        if ownership.any_owned(parameters_of(self)):
            guards.check_kind(self.optimizer)
        if closure is not None:
            with torch.enable_grad():
                closure()
        parameters = [parameter for parameter in parameters_of(self) if parameter.grad is not None]
        grads: list[Any] = [parameter.grad for parameter in parameters]
        norm = total_norm(grads, dtype=torch.float64).item() / self.loss_scale
        gradients.expect_clipping(parameters)
        if not math.isfinite(norm):
            self._after_overflow()
            return False, math.inf
        factor = (1.0 if self.max_norm is None else min(self.max_norm / (norm + 1e-6), 1.0)) / self.loss_scale
        if factor != 1:
            scale_([grad for grad in grads if grad.dtype is not torch.float16], factor)
        self._step_with([parameter for parameter in parameters if parameter.dtype is torch.float16], factor)
        self._after_step()
        return True, norm

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with the scaler under ``"scaler"``."""
        follow(self.optimizer)
        scaler = {"loss_scale": self.loss_scale, "good_steps": self._good_steps, "overflows": self._overflows}
        return {**self.optimizer.state_dict(), "scaler": scaler}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        follow(self.optimizer)
        self.optimizer.load_state_dict({key: value for key, value in state_dict.items() if key != "scaler"})
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        for number, parameter in zip(numbers, parameters_of(self), strict=True):
            # Torch has just rounded this state to the parameter's dtype.
            if parameter.dtype is torch.float16:
                for key, value in state_dict["state"].get(number, {}).items():
                    if isinstance(value, Tensor) and value.is_floating_point() and key != "step":
                        is_cut = isinstance(parameter, DTensor) and value.shape == parameter.shape
                        part = stored_like(value, parameter) if is_cut else value  # type: ignore[arg-type]
                        self.state[parameter][key] = _widened(part, parameter.device)
        if scaler := state_dict.get("scaler"):
            self.loss_scale = float(scaler["loss_scale"])
            self._good_steps, self._overflows = int(scaler["good_steps"]), int(scaler["overflows"])

    def _after_overflow(self) -> None:
        self._good_steps, self._overflows = 0, self._overflows + 1
        if self.dynamic and self._overflows >= self.hysteresis:
            self.loss_scale = max(self.loss_scale / 2, self.min_scale)

    def _after_step(self) -> None:
        self._good_steps += 1
        if self.dynamic and self._good_steps >= self.growth_interval:
            self.loss_scale = min(self.loss_scale * 2, self.max_scale)
            self._good_steps = self._overflows = 0

    def _step_with(self, halves: list[Tensor], factor: float) -> None:
        """Step once, with fp32 copies standing in for the fp16 parameters ``halves``."""
        if not halves:
            self.optimizer.step()
            return
        # A stock update treats each parameter alone, so it can run in parts. Hooks run once, with the last.
        limit = sum(half.numel() for half in halves) // _HALF_CHUNKS
        *early, last = (
            in_batches(halves, lambda half: half.numel(), limit) if type(self.optimizer) in steps.KNOWN else [halves]
        )
        for chunk in early:
            with self._standing_in(chunk, factor, others=[]):
                type(self.optimizer).step.__wrapped__(self.optimizer)  # type: ignore[attr-defined]
        others = [parameter for parameter in parameters_of(self) if parameter.dtype is not torch.float16]
        with self._standing_in(last, factor, others):
            self.optimizer.step()
        scale_([parameter.grad for parameter in halves if parameter.grad is not None], factor)

    @contextmanager
    def _standing_in(self, halves: Sequence[Tensor], factor: float, others: Sequence[Tensor]) -> Iterator[None]:
        copies = {half: _widened(half, half.device).detach() for half in halves}
        for half, copy in copies.items():
            assert half.grad is not None
            copy.grad = _widened(half.grad, half.device)
            local_of(copy.grad).mul_(factor)
            self.state[copy] = {key: _widened(value) for key, value in self.state.pop(half, {}).items()}
        stepped = {**{other: other for other in others}, **copies}
        originals = [group["params"] for group in self.param_groups]
        try:
            for group in self.param_groups:
                group["params"] = [stepped[parameter] for parameter in group["params"] if parameter in stepped]
            yield
            with torch.no_grad():
                for half, copy in copies.items():
                    local_of(half).copy_(local_of(copy))
            torch.autograd.graph.increment_version(halves)
        finally:
            for group, parameters in zip(self.param_groups, originals, strict=True):
                group["params"] = parameters
            for half, copy in copies.items():
                if state := self.state.pop(copy):
                    self.state[half] = state


def _widened(value: Any, device: torch.device | None = None) -> Any:
    """An fp16 tensor in fp32; anything else as it is."""
    if not isinstance(value, Tensor) or (value.dtype is not torch.float16 and device in (None, value.device)):
        return value
    local = local_of(value).detach().to(device, torch.promote_types(value.dtype, torch.float32))
    return wrap_like(local, value) if isinstance(value, DTensor) else local


def _check_positive(**values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
            raise OptionError(f"`{name}` is a positive number, not {value!r}.")
