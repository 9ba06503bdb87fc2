"""``Blocks``: one parameter as an optimizer with quantised state sees it.

Such state has a scale for each block of consecutive elements. The blocks stay those of the whole tensor, so results
and checkpoints are the same on every mesh. Where shards hold whole blocks, each rank updates its own. Otherwise all
ranks put the parameter together, update it, and keep their parts.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.ir.layout.spec import ShardingSpec
from autopar.state.tensors.conversion import own_box, part_like
from autopar.state.tensors.dtensors import local_of, wrap, wrap_like
from autopar.state.tensors.interface import to_global
from autopar.state.tensors.placements import storage_spec
from autopar.state.tensors.whole.ranks import before_use
from autopar.state.tensors.whole.tensor import WholeDTensor


class Blocks:
    """``size`` is 1 for state without blocks, and ``None`` for an update that needs the whole tensor."""

    def __init__(self, parameter: DTensor, size: int | None) -> None:
        self._parameter, self._size, self._spec = parameter, size or 1, storage_spec(parameter)
        self._cut = max((dim for dim, (factor,) in enumerate(self._spec.dims) if factor.axes), default=0)
        """The last dimension that is split. From there on, a shard's elements are consecutive."""
        self._run = math.prod(parameter.shape[self._cut :])
        self.is_local = size is not None and (size == 1 or self._is_aligned())
        # The kernels cannot take empty tensors, and a rank with one needs the same entries of state. It updates zeros.
        self._is_idle = self.is_local and not local_of(parameter).numel()
        self.master = self.opened(parameter).detach()
        self.master.grad = self.opened(parameter.grad).contiguous()  # type: ignore[arg-type]

    def _is_aligned(self) -> bool:
        shape, mesh = self._parameter.shape, self._parameter.device_mesh.shape
        ranks = math.prod(mesh[axis] for axis in self._spec.dims[self._cut][0].axes) if shape else 1
        return bool(shape) and not shape[self._cut] % ranks and not self._run % (ranks * self._size)

    def opened(self, stored: Tensor) -> Tensor:
        """The plain tensor for the update, from one with an entry for each element or each block, in any layout."""
        before_use(stored)
        parameter, is_elementwise = self._parameter, stored.shape == self._parameter.shape
        if not self.is_local:
            return to_global(stored).detach().to(parameter.device).reshape(stored.shape if is_elementwise else -1)
        per_entry = parameter.numel() // stored.numel() if not is_elementwise else 1
        like = parameter if is_elementwise else self._grid(local_of(parameter).new_empty(0), per_entry)
        part = part_like(stored if stored.shape == like.shape else to_global(stored).reshape(like.shape), like)
        if self._is_idle:
            return torch.zeros(self._size // per_entry, dtype=stored.dtype, device=parameter.device)
        if part is not local_of(stored) or not (part.device == parameter.device or hasattr(part, "is_paged")):
            part = part.to(parameter.device, copy=True, memory_format=torch.contiguous_format)
        return part if is_elementwise else part.view(-1)

    def stored(self, plain: Tensor) -> Tensor:
        """The reverse of ``opened``."""
        parameter, local = self._parameter, local_of(self._parameter)
        if plain.shape == self.master.shape:
            if not self.is_local:
                plain = own_box(plain, parameter).clone(memory_format=torch.contiguous_format)
            return wrap_like(plain.new_empty(local.shape) if self._is_idle else plain, parameter)
        if not self.is_local:
            return plain
        per_entry = self.master.numel() // plain.numel()
        shape = (*local.shape[: self._cut], math.prod(local.shape[self._cut :]) // per_entry)
        return self._grid(plain.new_empty(shape) if self._is_idle else plain.view(shape), per_entry)

    def _grid(self, local: Tensor, per_entry: int) -> DTensor:
        """A tensor with an entry for so many elements of the parameter, which is cut as they are."""
        spec = ShardingSpec(self._spec.dims[: self._cut + 1], stages=self._spec.stages)
        shape = (*self._parameter.shape[: self._cut], self._run // per_entry)
        return wrap(local, self._parameter.device_mesh, spec, shape, WholeDTensor)

    def finish(self) -> None:
        if not self.is_local:
            local_of(self._parameter).copy_(own_box(self.master, self._parameter))
        torch.autograd.graph.increment_version(self._parameter)
