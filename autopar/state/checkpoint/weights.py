"""A model's tensors under their names, and how they are matched with stored ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar.base.compat.modules import own_buffers, own_children, own_parameters, transient_buffer_names
from autopar.base.errors import CheckpointError, OptionError
from autopar.job.comm import agreement
from autopar.job.comm.communicator import Comm
from autopar.job.mesh import ranks_of
from autopar.ops.kernels.quantized import Encoding
from autopar.state.parameters.parking import refuse_inside_block
from autopar.state.parameters.unfilled import is_unfilled
from autopar.state.parameters.wrapper import unwrapped
from autopar.state.tensors.interface import global_shape
from autopar.state.tensors.sources import TensorSource

T = TypeVar("T")


class CheckpointRanks:
    """The ranks that save or load together; ``comm`` is ``None`` if this process does alone."""

    def __init__(self, comm: Comm | None) -> None:
        self.comm, self.mesh_shape = comm, comm.shape if comm else (1,)
        self.index, self.size = (comm.index, comm.size) if comm else (0, 1)

    def on_each_rank(self, what: str, work: Callable[[], T]) -> T:
        """This rank's result of ``work``, which must not communicate, once it has succeeded on every rank."""
        return agreement.everywhere(self.comm, _doing(what), lambda: _explained(what, work), CheckpointError)

    def on_first_rank(self, what: str, work: Callable[[], T]) -> T:
        return agreement.on_first_rank(self.comm, _doing(what), lambda: _explained(what, work), CheckpointError)


class ModelTensors(CheckpointRanks):
    """A model's tensors, and the ranks that hold them.

    ``persistent`` is what ``state_dict`` lists, and ``transient`` the other buffers. A tie has all its names.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise OptionError(f"`model` is an nn.Module, not {type(model).__name__}. The path comes first.")
        refuse_inside_block("Saving or loading")
        self.module = unwrapped(model)
        self.persistent: dict[str, Tensor] = {}
        self.transient: dict[str, Tensor] = {}
        self.with_extra_state: dict[str, nn.Module] = {}
        self.encodings: dict[str, str] = {}
        """What the bytes of each quantised weight mean."""
        self._visit(model, "")
        self.tensors = self.persistent | self.transient
        self.names = {id(tensor): name for name, tensor in reversed(self.persistent.items())}
        meshes: dict[Any, None] = dict.fromkeys([] if self.module is model else [model.mesh])
        meshes |= dict.fromkeys(tensor.device_mesh for tensor in self.tensors.values() if isinstance(tensor, DTensor))
        if len(set(map(ranks_of, meshes))) > 1:
            raise CheckpointError("The model's tensors lie on several meshes. Save and load each part on its own.")
        super().__init__(Comm.of(next(iter(meshes))) if meshes else None)

    def _visit(self, module: nn.Module, prefix: str) -> None:
        module = unwrapped(module)
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None:
                transient = name in transient_buffer_names(module)
                (self.transient if transient else self.persistent)[prefix + name] = tensor
        if isinstance(encoding := getattr(vars(module).get("weight_format"), "encoding", None), Encoding):
            self.encodings[prefix + "weight"] = str(encoding)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            self.with_extra_state[prefix + "_extra_state"] = module
        for name, child in own_children(module).items():
            if child is not None:
                self._visit(child, f"{prefix}{name}.")

    def unfilled(self) -> list[str]:
        """The tensors of a meta model that have no values yet."""
        return [name for name, tensor in self.tensors.items() if is_unfilled(tensor)]

    def check_filled(self) -> None:
        for name in self.unfilled():
            raise CheckpointError(
                f"{name!r} has no values, since the model was built on the meta device. Load it first."
            )

    def allocate(self, names: Collection[str]) -> None:
        """Give meta tensors memory on the default device. They stay the same objects, so ties and optimizers hold."""
        for tensor in (self.tensors[name] for name in names):
            if tensor.is_meta:
                device = torch.get_default_device()
                real = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu" if device.type == "meta" else device)
                real = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
                real.__dict__.update(tensor.__dict__)
                torch.utils.swap_tensors(tensor, real)

    def match(self, sources: Mapping[str, TensorSource], optional: Collection[str]) -> dict[str, TensorSource]:
        """One source for each tensor that has any, checked. Of a tie's names, one is enough."""
        chosen: dict[int, str] = {}
        for name, tensor in self.persistent.items():
            if (source := sources.get(name)) is None:
                continue
            if source.shape != global_shape(tensor):
                raise CheckpointError(
                    f"{name!r} has shape {source.shape} there and {global_shape(tensor)} in the model."
                )
            if _category(source.dtype) != _category(tensor.dtype):
                raise CheckpointError(f"{name!r} is {source.dtype} there and {tensor.dtype} in the model.")
            chosen.setdefault(id(tensor), name)
        if missing := [name for name, t in self.persistent.items() if id(t) not in chosen and name not in optional]:
            raise CheckpointError(f"It lacks {listing(missing)}. Pass strict=False to keep the model's own values.")
        return {name: sources[name] for name in chosen.values()}


def _doing(what: str) -> str:
    """Without the path, which ranks may spell differently."""
    return f"trying to {what.split()[0]}"


def _explained(what: str, work: Callable[[], T]) -> T:
    try:
        return work()
    except Exception as error:
        kind = "" if isinstance(error, CheckpointError) else f"{type(error).__name__}: "
        raise CheckpointError(f"Cannot {what}. {kind}{error}") from error


def listing(names: Collection[Any]) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:4])
    return shown + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _category(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex
