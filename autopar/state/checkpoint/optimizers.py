"""Optimizer state, stored by parameter name so that it does not depend on order or layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autopar.base.errors import CheckpointError
from autopar.state.checkpoint.shards import CheckpointReader, fill
from autopar.state.checkpoint.values import decode, encode
from autopar.state.optim.guards import parameters_of
from autopar.state.optim.master_state import KEY, innermost
from autopar.state.parameters.masters import COUNTERS
from autopar.state.tensors.dtensors import local_of, same_layout, wrap_like
from autopar.state.tensors.interface import custom_split, global_shape

_KEPT_SETTINGS = ("fused", "foreach", "capturable", "param_names")
"""These describe the present job, not the training run."""

ParameterNames = Mapping[int, str]
"""Each of the model's parameters' first name, by ``id``."""


def describe(optimizer: Optimizer, names: ParameterNames, place: str, add_tensor: Callable[[str, Tensor], str]) -> Any:
    rest = {key: value for key, value in optimizer.state_dict().items() if key != KEY}
    state, groups = dict(rest.pop("state")), []
    by_name: dict[str, Any] = {}
    for group, members in zip(rest.pop("param_groups"), _members(optimizer, names), strict=True):
        groups.append({**group, "params": members})
        by_name |= {name: state.pop(key) for key, name in zip(group["params"], members, strict=True) if key in state}
    kind = type(innermost(optimizer)).__name__
    record = {"class": kind, "groups": groups, "state": by_name, "shared_state": state, "other": rest}
    return encode(record, place, add_tensor)


def check(optimizer: Optimizer, names: ParameterNames, record: dict[str, Any]) -> None:
    if record["class"] != (kind := type(innermost(optimizer)).__name__):
        raise CheckpointError(f"It holds the state of {record['class']}, and the optimizer is {kind}.")
    ours, theirs = _members(optimizer, names), [group["params"] for group in record["groups"]]
    if len(ours) != len(theirs):
        raise CheckpointError(f"Its optimizer has {len(theirs)} parameter groups, and this one has {len(ours)}.")
    for number, (members, stored) in enumerate(zip(ours, theirs, strict=True)):
        for name in sorted(set(members) ^ set(stored)):
            side = "here but not in the checkpoint" if name in members else "in the checkpoint but not here"
            raise CheckpointError(f"{name!r} is in the optimizer's group {number} {side}.")


def restore(optimizer: Optimizer, names: ParameterNames, record: dict[str, Any], checkpoint: CheckpointReader) -> None:
    parameters, members = parameters_of(optimizer), _members(optimizer, names)
    numbers = {name: number for number, name in enumerate(name for group in members for name in group)}
    groups = decode(record["groups"], checkpoint.whole)
    for stored, group, group_names in zip(groups, optimizer.param_groups, members, strict=True):
        stored.pop("param_names", None)
        for key, value in group.items():
            if key in _KEPT_SETTINGS:
                stored[key] = value
            elif isinstance(value, Tensor) and isinstance(stored.get(key), Tensor):
                stored[key] = stored[key].to(value.device)
        stored["params"] = [numbers[name] for name in group_names]
    state = decode(record["shared_state"], checkpoint.whole)
    for name, entries in _items(record["state"]):
        parameter = parameters[numbers[name]]
        present = optimizer.state.get(parameter, {})
        state[numbers[name]] = {
            key: decode(value, functools.partial(_state_tensor, checkpoint, parameter, key, present.get(key)))
            for key, value in _items(entries)
        }
    optimizer.load_state_dict({**decode(record["other"], checkpoint.whole), "state": state, "param_groups": groups})


def _items(encoded: dict[str, Any]) -> Any:
    return encoded.get("$dict", encoded.items())


def _state_tensor(checkpoint: CheckpointReader, parameter: Tensor, name: str, present: Any, key: str) -> Tensor:
    """State of the parameter's shape gets its layout, in the memory of the present state if there is any."""
    source = checkpoint.source(key)
    if source.shape != global_shape(parameter) or (not source.shape and name in COUNTERS):
        return checkpoint.whole(key)
    local = local_of(parameter)
    tensor = torch.empty_like(local, dtype=source.dtype) if not _fits(present, parameter, source.dtype) else present
    if isinstance(parameter, DTensor) and tensor is not present:
        tensor = wrap_like(tensor, parameter)
    elif custom_split(parameter):
        return custom_split(parameter).shard(checkpoint.whole(key)).clone()  # type: ignore[union-attr]
    fill(tensor, source)
    return tensor


def _fits(present: Any, parameter: Tensor, dtype: torch.dtype) -> bool:
    if not isinstance(present, Tensor) or isinstance(present, DTensor) != isinstance(parameter, DTensor):
        return False
    is_alike = not isinstance(parameter, DTensor) or same_layout(present, parameter)  # type: ignore[arg-type]
    return is_alike and (present.shape, present.dtype, present.device) == (parameter.shape, dtype, parameter.device)


def _members(optimizer: Optimizer, names: ParameterNames) -> list[list[str]]:
    """The names in each group. Parameters from outside the model are numbered."""
    strangers = [id(parameter) for parameter in parameters_of(optimizer) if id(parameter) not in names]
    known = {**names, **{identity: f"#{number}" for number, identity in enumerate(strangers)}}
    return [[known[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]
