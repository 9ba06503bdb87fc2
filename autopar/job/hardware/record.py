"""The fields of a cluster, and their file."""

from __future__ import annotations

import json
import logging
import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator

from autopar.base import serialization
from autopar.base.errors import OptionError
from autopar.base.serialization import Count, Natural, Positive, Proportion
from autopar.job.hardware.parts import Axis, Kernels, Network
from autopar.job.hardware.presets import PRESETS

FORMAT = serialization.FileFormat(
    "cluster", version=3, max_bytes=2**20, advice="Make the file again with `autopar calibrate` or Cluster.save."
)
MAX_AXES = 5
"""Of the grid that a plan's layouts are on. A user's mesh has three at most."""
MAX_RANKS = 2**20


@dataclass(frozen=True)
class ClusterRecord:
    """A cluster's figures. Bandwidths are in bytes per second."""

    name: str
    shape: tuple[Count, ...]
    device_type: Annotated[Literal["cuda", "cpu"], BeforeValidator(lambda word: str(word).strip().lower())]
    memory: Natural
    """The bytes that one rank can use, after a margin."""
    kernels: Kernels
    network: Network
    axes: tuple[Axis, ...]
    """The collectives along each axis: measured, or derived from ``network``."""
    host_bandwidth: Positive
    """Between a device and pinned host memory."""
    host_memory_bandwidth: Positive
    """What a rank's optimizer on the CPU achieves, unless the host's memory is the limit."""
    overlap: Proportion
    """The share of background traffic that hides behind compute."""
    launches_in_order: bool = True
    """A rank's collectives start in the order of their launches, whatever their streams, as autopar asks of NCCL."""
    host_memory: Natural | None = None
    """A rank's share of its host's memory, after a margin. Files before version 3 set no limit."""
    host_total_bandwidth: Positive | None = None
    """What a host's memory gives to the optimizers and links of all its ranks together. ``None`` sets no limit."""

    @property
    def ranks_on_host(self) -> int:
        """Those that share one host's memory. A larger NVLink domain spans several."""
        return min(math.prod(self.shape), self.network.ranks_per_host, 8)

    @property
    def host_share_bandwidth(self) -> float:
        return (self.host_total_bandwidth or math.inf) / self.ranks_on_host

    @property
    def host_update_bandwidth(self) -> float:
        """That of a rank's optimizer on the CPU, beside those of its neighbours."""
        return min(self.host_memory_bandwidth, self.host_share_bandwidth)

    def to_dict(self) -> dict[str, Any]:
        digests = [_digests(*pair) for pair in zip(self.network.axes(self.shape), self.axes, strict=True)]
        return FORMAT.header | serialization.dump(self, ClusterRecord) | {"digests": digests}

    @classmethod
    def from_dict(cls, data: Any, source: str = "The cluster", *, may_be_edited: bool = True) -> Self:
        fields = FORMAT.fields(data, source)
        try:
            digests = serialization.load({"digests": fields.pop("digests", ())}, _Saved).digests
            record = serialization.load(fields, ClusterRecord)
            if len(checked_shape(record.shape)) != len(record.axes) or len(digests) not in (0, len(record.axes)):
                raise ValueError("`axes` and `digests` must have one entry for each entry of `shape`")
            numbers = range(len(record.axes))
            saved = digests or [_presumed_digests(record, number) for number in numbers]
            axes = tuple(_as_edited(record, number, saved) for number in numbers) if may_be_edited else record.axes
        except ValueError as error:
            raise FORMAT.damaged(source, error) from None
        if may_be_edited and not digests:
            _warn_of_edits(record, saved, source)
        return cls(**vars(replace(record, axes=axes)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON, atomically."""
        serialization.write(path, json.dumps(self.to_dict(), indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls.from_dict(FORMAT.read(path), FORMAT.source(path))


@dataclass(frozen=True)
class _Saved:
    digests: tuple[tuple[str, str], ...]
    """For each axis, of what ``network`` made of it and of its own figures. They tell which of the two was edited."""


def _digests(*axes: Axis) -> list[str]:
    figures = (" ".join(f"{number:.9g}" for line in astuple(axis) for number in line) for axis in axes)
    return [f"#{zlib.crc32(text.encode()):08x}" for text in figures]


def _is_derived(axis: Axis) -> bool:
    return axis.all_gather == axis.reduce_scatter and axis.all_reduce.bandwidth == axis.all_gather.bandwidth / 2


def _presumed_digests(record: ClusterRecord, number: int) -> Sequence[str]:
    """Earlier files have none. An axis shows whether it was ever derived, and a preset's name from what."""
    own, shape = record.axes[number], record.shape
    if not _is_derived(own) or shape[number] == 1:
        return _digests(record.network.axis(shape, number), own)
    if record.name not in PRESETS:
        return "", ""
    then = replace(PRESETS[record.name].network, all_to_all_share=record.network.all_to_all_share)
    if record.name.startswith("a100") and then.all_to_all_share == 1:  # Its preset had a faster link at that time.
        then = replace(then, inside=replace(then.inside, bandwidth=225e9))
    return _digests(then.axis(shape, number)) * 2


def _warn_of_edits(record: ClusterRecord, saved: Sequence[Sequence[str]], source: str) -> None:
    """Calibration fitted each link to the last axis that it measured there. Where they differ, one was edited.

    Without digests nothing tells which, so the axis counts, as it did in the release that wrote the file.
    """
    network, shape = record.network, record.shape
    last = {network.is_inside(shape, number): number for number, ranks in enumerate(shape) if ranks > 1}
    for number in last.values():
        axis = record.axes[number]
        fitted = network.fitted(axis.all_gather, shape[number], network.local_ranks(shape, number))
        links = [(*astuple(each.inside), *astuple(each.between)) for each in (fitted, network)]
        if not _is_derived(axis) and not all(map(math.isclose, *links)):
            derive = json.dumps([*saved[:number], ["", saved[number][1]], *saved[number + 1 :]])
            logging.getLogger("autopar").warning(
                "%s has a `network` that does not explain its measured `axes[%d]`, which counts. To derive that axis "
                'from `network` instead, add "digests": %s.', source, number, derive,
            )  # fmt: skip


def _as_edited(record: ClusterRecord, number: int, saved: Sequence[Sequence[str]]) -> Axis:
    """An axis has the figures in the file, unless ``network`` or ``shape`` has changed under them."""
    derived, own = record.network.axis(record.shape, number), record.axes[number]
    links, figures = _digests(derived, own)
    if links in (saved[number][0], figures):
        return own
    if figures == saved[number][1]:
        return derived
    keep, derive = (json.dumps([*saved[:number], [each, figures], *saved[number + 1 :]]) for each in (links, ""))
    raise ValueError(
        f"`network` and `axes[{number}]` disagree, and either may hold an edit. Set `digests` to {keep} to keep the "
        f"axis, or to {derive} to derive it from `network`"
    )


def checked_shape(shape: Any, max_axes: int = MAX_AXES) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not 1 <= len(sizes) <= max_axes or not all(type(size) is int and size > 0 for size in sizes):
        raise OptionError(f"A mesh shape is 1 to {max_axes} positive integers, such as (8, 8), not {shape!r}.")
    if math.prod(sizes) > MAX_RANKS:
        raise OptionError(f"The mesh {sizes} has more ranks than the limit of {MAX_RANKS:,}. Use a smaller mesh.")
    return sizes
