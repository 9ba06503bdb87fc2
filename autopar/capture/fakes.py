"""The fake results of operators, remembered by the form of their arguments.

A model repeats a few hundred distinct calls many times. torch's own cache of fake calls costs more per hit than all
the rest of tracing, and more per entry than the call that it saves.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar.base.compat.tracing import FakeTensor, FakeTensorMode, disable_dispatch_modes, no_dispatch
from autopar.capture.blame import Refusal
from autopar.capture.symbols import SYMBOLIC, expression, meta_of
from autopar.ir.graph import TensorMeta

plain_data = inspect.getattr_static(Tensor, "data").__get__
"""Reads ``data`` as ``Tensor`` itself does."""


@dataclass(eq=False, frozen=True)
class Form:
    """Everything that an operator's fake result can depend on in one operand."""

    template: Tensor
    device: torch.device
    value: TensorMeta
    strides: tuple[Any, ...]


_STATIC_FORMS: dict[Any, Form] = {}
_STATIC_RESULTS: dict[Any, Any] = {}
"""What holds in all traces without symbols. Only torch's own operators are known to depend on their arguments alone."""


class Fakes:
    def __init__(self, shape_env: Any, device: torch.device) -> None:
        self.mode = FakeTensorMode(shape_env=shape_env)
        self.mode.cache_enabled = False
        self.device, self._is_static = device, shape_env is None
        self.made: list[weakref.ref[Tensor]] = []
        self._forms = _STATIC_FORMS if self._is_static else {}
        self._results: dict[Any, Any] = {}

    def empty(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        """A new fake tensor, whatever modes are active."""
        with disable_dispatch_modes(), self.mode:
            return self.run(torch.ops.aten.empty.memory_format, list(shape), dtype=dtype, device=self.device)

    def run(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """The result of a pure operator. Its tensors share no memory with the operands, not even views."""
        key = (target, self._key(args), tuple(kwargs), self._key(tuple(kwargs.values())), torch.get_default_dtype())
        results = _STATIC_RESULTS if self._is_static and target.namespace == "aten" else self._results
        if key not in results:
            results[key] = self._forms_of(target(*args, **kwargs))
        return self._make(results[key])

    def form(self, fake: Any) -> Form:
        return fake.__dict__.get("autopar_form") or self.measure(fake)

    def measure(self, fake: Any) -> Form:
        if fake.layout != torch.strided:
            raise Refusal("uses a sparse tensor")
        value = meta_of(fake)
        place = tuple(map(expression, (*fake.stride(), fake.storage_offset())))
        memory_bytes = self._is_static and fake.untyped_storage().nbytes()  # ``as_strided`` must stay within it.
        key = (value, place, memory_bytes, fake.device, fake.is_conj(), fake.is_neg())
        if key not in self._forms:
            with no_dispatch():
                self._forms[key] = Form(plain_data(fake), fake.device, value, fake.stride())
        fake.autopar_form = self._forms[key]
        return self._forms[key]

    def value_of(self, result: Any) -> Any:
        """What ``node.meta["value"]`` holds for a result."""
        if isinstance(result, Tensor):
            return self.form(result).value
        return tuple(map(self.value_of, result)) if isinstance(result, (tuple, list)) else None

    def _key(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple([item if type(item) is int else self._key(item) for item in value])
        if isinstance(value, Tensor):
            return self.form(value)
        return (type(value), expression(value) if isinstance(value, SYMBOLIC) else value)

    def _forms_of(self, result: Any) -> Any:
        if isinstance(result, (tuple, list)):
            return (list if isinstance(result, list) else tuple)(map(self._forms_of, result))
        return self.form(result) if isinstance(result, Tensor) else result

    def _make(self, form: Any) -> Any:
        if isinstance(form, (tuple, list)):
            return type(form)(map(self._make, form))
        if not isinstance(form, Form):
            return form
        with no_dispatch():
            fake: Any = FakeTensor(self.mode, form.template.data, form.device)
        fake.autopar_form = form
        self.made.append(weakref.ref(fake))
        return fake
