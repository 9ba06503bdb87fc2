"""Manual strategies, pins and explicit options, as restrictions of the one search space."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import compress, product
from typing import NamedTuple

import numpy as np
import torch

from autopar.codegen.narrow import gathered_dtype
from autopar.ir.graph import TensorMeta
from autopar.ir.layout.spec import ShardingSpec
from autopar.ir.residency import Residency
from autopar.plan.options import Options
from autopar.planner.manual import manual_strategy
from autopar.planner.pins import PinError
from autopar.planner.state import stored_bytes, streaming_bytes
from autopar.space.blocks import Block
from autopar.space.groups import Port
from autopar.space.nodes import Value
from autopar.space.recompute import LAYERS, LEVELS, Level
from autopar.space.space import Policy, Space, storages
from autopar.space.tiles import has_long_rows

Storage = Mapping[str, tuple[ShardingSpec, bool | Residency]]
"""The master layouts, and whether they are offloaded, that an earlier compilation fixed; if it trained them, how."""
_LEAST_STREAMED_BYTES = 1 << 20


class DeviceBudget(NamedTuple):
    type: str
    size_bytes: int
    is_shared: bool
    """Other plans run on the same budget, and would not know what this one leaves on the device."""


class Constraints:
    """The options that are left open to the solver."""

    def __init__(self, space: Space, options: Options, storage: Storage, device: DeviceBudget) -> None:
        self._space, self._options, self._storage = space, options, storage
        self._strategy = manual_strategy(options.strategy, space.grid)
        self._device = device
        can_offload = device.type != "cpu" or bool(options.offload)
        self._is_trial = device.type == "cpu" and can_offload
        """Offload gains nothing on a CPU, so whoever asks for it wants to see it run: the host's levels come first."""
        self.is_tiled: dict[int, bool] = {}
        """The blocks that must run as they did before."""
        self._offloads = (False, True) if can_offload and options.offload is None else (bool(options.offload),)
        self._axes = {axis for axis, ranks in enumerate(space.grid.ranks) if ranks > 1}
        self._released = self._pick_released()
        self.zero_axes = self._zero_axes()
        """The axes over which masters must be split beyond their layout in use; ``None`` if that is free."""
        self.fixes_weights = bool(self._strategy or space.settings.pins)
        """Whether every reader must take a parameter in its layout in use."""
        self.allowed = [np.ones(len(leader.options), dtype=bool) for leader in space.groups.leaders]
        self._apply_pins()
        masters_bytes = sum(stored_bytes(p) for p in space.nodes.gradients if p.is_parameter)
        state_bytes = masters_bytes * (2 + options.optimizer_states) / math.prod(space.grid.mesh)
        self._is_crowded = device.type != "cpu" and (bool(options.offload) or state_bytes > device.size_bytes / 2)
        """Otherwise little will be offloaded, and more ways to do so would only slow the search."""
        self._policies = cache(self._find_policies)

    def restrict(self, group: int | None, keep: Sequence[bool]) -> bool:
        """Narrow a group's options, unless none would be left."""
        if group is None:
            return all(keep)
        narrowed = self.allowed[group] & np.array(keep)
        if narrowed.any():
            self.allowed[group] = narrowed
        return bool(narrowed.any())

    def apply_strategy(self) -> None:
        """Call it last: whatever was restricted before wins over the strategy."""
        if self._strategy is None:
            return
        for leader in self._space.groups.leaders:
            for keep in self._strategy.preferences(leader, sorted(self._axes)):
                self.restrict(leader.group, keep)

    def levels(self, block: Block) -> tuple[Level, ...]:
        """From the roomiest to the thriftiest. Only the thriftiest save little enough for the link to the host."""
        names = self._recomputations(block)
        if self._is_trial and block.backward:
            return tuple(Level(name, offload) for offload in (True, False) for name in names)
        may_offload = True in self._offloads and block.backward and not self._options.cuda_graphs
        thriftiest = [name for name in names if name in (LAYERS, names[-1]) and may_offload]
        return (*map(Level, names), *(Level(name, offload=True) for name in thriftiest))

    def tilings(self, number: int) -> tuple[bool, ...]:
        """Tiles help where the block saves little, or nothing."""
        if number in self.is_tiled:
            return (self.is_tiled[number],)
        block = self._space.blocks[number]
        saves_little = not block.backward or self._recomputations(block)[-1] == LEVELS[-1]
        return (False, True) if saves_little and self._has_long_rows(block) else (False,)

    def _has_long_rows(self, block: Block) -> bool:
        return has_long_rows(self._space.factors, block, self._space.hints)

    def _recomputations(self, block: Block) -> tuple[str, ...]:
        recompute = self._options.recompute
        if recompute is False or not block.backward:
            return LEVELS[:1]
        if recompute == "selective":
            return LEVELS[-1:] if block.is_checkpointed else LEVELS[1:2]
        is_head = block is self._space.blocks[-1] and block.depth is None and len(self._space.blocks) > 1
        if block.is_checkpointed or (recompute and not is_head):
            return LEVELS[-1:]
        return (*LEVELS[:-1], LAYERS, LEVELS[-1]) if self._has_long_rows(block) else LEVELS

    def policies(self, parameter: Value, is_read_in_backward: bool) -> tuple[Policy, ...]:
        is_released = None if self._released is None else parameter in self._released
        is_trained = parameter in self._space.nodes.gradients
        facts = (parameter.meta, parameter.stored.dtype, self._space.in_use[parameter], is_trained)
        is_narrowed = gathered_dtype(parameter) != parameter.meta.dtype
        return self._policies(*facts, self._storage.get(parameter.name), is_released, is_read_in_backward, is_narrowed)

    def _find_policies(
        self, meta: TensorMeta, stored: torch.dtype, port: Port, is_trained: bool,
        settled: tuple[ShardingSpec, bool | Residency] | None, is_released: bool | None, is_read_in_backward: bool,
        is_narrowed: bool,
    ) -> tuple[Policy, ...]:  # fmt: skip
        space = self._space
        if settled:
            layouts, offloads = [settled[0].normalized(space.grid.shape)], [bool(settled[1])]
            layouts = [layouts[0].with_stages(())] if space.grid.is_staged else layouts
        else:
            layouts, offloads = self._storages(meta, port), list(self._offloads)
        if is_released is not None:
            keeps: tuple[bool, ...] = (not is_released,)
        else:
            keeps = (False, True) if is_read_in_backward or space.grid.microbatches > 1 else (meta.ndim < 2,)
        may_keep_cast = not (is_released or is_narrowed) and self._may_keep_cast(stored, meta)
        may_cast = (stored, meta.dtype) == (torch.float32, torch.bfloat16) and not is_narrowed
        policies, finest = [], max(len(storage.split_axes) for storage in layouts)
        for keep, offload, storage in product(keeps, reversed(offloads), layouts):
            is_copied = not storage.is_replicated or offload or stored != meta.dtype
            residencies = [Residency()]
            if settled and isinstance(settled[1], Residency):
                residencies = [settled[1]]
            elif offload and is_trained and len(storage.split_axes) == finest:
                residencies += self._residencies(meta.numel({}) * stored.itemsize, may_cast)
            elif may_keep_cast and storage.is_replicated and not offload:
                residencies.append(Residency(keeps_copy=True))
            for residency, defer in product(residencies, self._defers(storage, offload)):
                is_at_hand = not is_copied or (residency.keeps_copy and storage.is_replicated)
                policies.append(Policy(storage, keep or is_at_hand, defer, offload, residency))
        return tuple(dict.fromkeys(policies))

    def _residencies(self, size_bytes: int, may_cast: bool) -> list[Residency]:
        """Only a streamed update makes a copy in passing. The rest is worth keeping for a step of several forwards."""
        if not self._is_crowded or size_bytes < _LEAST_STREAMED_BYTES:
            return []
        # The solver does not see the memory of the pieces, which all streamed parameters share. It must be little.
        may_stream = streaming_bytes(size_bytes, self._options) <= self._device.size_bytes / 16
        may_keep = not self._device.is_shared
        is_summed = may_keep and self._options.accumulation * self._space.grid.microbatches > 1
        flags = product((False, may_stream), (False, may_keep), (False, is_summed), (False, may_cast))
        ways = (Residency(*own) for own in flags)
        return [way for way in ways if (not way.casts if way.streams else is_summed or not way.keeps_copy)]

    def _may_keep_cast(self, stored: torch.dtype, used: TensorMeta) -> bool:
        """Stages read the masters, as float8 gathers do. On a CPU the cast is nothing beside the products.

        Looking after a vector's copy would cost the host more than its cast costs the device.
        """
        is_cast = stored is torch.float32 and used.dtype in (torch.bfloat16, torch.float16) and used.ndim > 1
        return is_cast and not (self._space.grid.is_staged or self._device.is_shared or self._device.type == "cpu")

    def suits(self, storage: ShardingSpec, in_use: ShardingSpec) -> bool:
        return self.zero_axes is None or set(storage.split_axes) == self.zero_axes | set(in_use.split_axes)

    def _zero_axes(self) -> set[int] | None:
        is_asked = self._options.shard_param_frac is not None
        if self._strategy is None:
            return self._axes if is_asked else None
        return self._axes & self._strategy.zero_axes if self._strategy.zero or is_asked else set()

    def _open_layouts(self, port: Port) -> list[ShardingSpec]:
        return list(dict.fromkeys(port.specs if port.group is None else compress(port.specs, self.allowed[port.group])))

    def _storages(self, meta: TensorMeta, port: Port) -> list[ShardingSpec]:
        possible = storages(meta.shape, self._space.grid.ranks)
        in_use = self._open_layouts(port)
        return [storage for storage in possible if any(self.suits(storage, spec) for spec in in_use)] or possible

    def _defers(self, storage: ShardingSpec, offload: bool) -> tuple[bool, ...]:
        """A sum that waits lies on the device. Without ranks to reduce over, ``keeps_gradient`` does that better."""
        grid, strategy = self._space.grid, self._strategy if self._axes or not offload else None
        if (not storage.split_axes and (strategy or not offload)) or (strategy and strategy.zero < 2):
            return (True,)
        repeats = grid.microbatches * grid.joined_calls(self._options.accumulation if self._axes else 1)
        return (False, True) if repeats > 1 and not strategy else (False,)

    def _pick_released(self) -> set[Value] | None:
        """The parameters that forward uses first are released first: their copies would be held longest."""
        share = self._options.shard_param_frac
        if share is None and self._strategy:
            share = float(self._strategy.zero == 3)
        if share is None:
            return None
        parameters = sorted(self._space.nodes.parameters, key=first_use)
        sizes = [p.meta.nbytes({}) for p in parameters]
        left, released = share * sum(sizes), set()
        for slack in (1, 2):  # First those that fit, then one that overshoots by less than what is left.
            for parameter, size in zip(parameters, sizes, strict=True):
                if share and parameter not in released and size <= left * slack:
                    released.add(parameter)
                    left -= size
        return released

    def _apply_pins(self) -> None:
        for parameter, port in self._space.in_use.items():
            spec = self._space.settings.pins.get(parameter.name)
            if spec is not None and parameter.reads and not self.restrict(port.group, [s == spec for s in port.specs]):
                possible = ", ".join(f"'{each}'" for each in self._open_layouts(port)[:12])
                raise PinError(
                    f"The pin '{spec}' cannot hold for {parameter.name}: beside the other pins, the operator that "
                    f"reads it can only use {possible}. Pin one of these, or remove the pin."
                )


def first_use(parameter: Value) -> int:
    reader = parameter.reads[0].reader if parameter.reads else None
    return reader.index if reader else -1
