"""``Rank``: the clocks of one rank's device, side streams and links, which all its activities share."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from autopar.job.hardware.cluster import LINKS

Lane = Literal["compute", "blocking", "gather", "reduce", "send", "cores", "wait"]
Occasion = Literal["always", "first", "adding", "reducing"]
"""When an activity happens: in a call's first micro-batch, where earlier gradients exist, or where none are put off."""
_LAUNCH = "launch"
_CLOCKS = (*LINKS, "gather", "reduce", "send", "cores", _LAUNCH)


@dataclass(slots=True)
class Activity:
    """The device does ``compute``, and stands still for ``blocking`` traffic and a ``wait``. The rest runs beside."""

    lane: Lane
    block: int
    time_s: float = 0.0
    """With the links to itself."""
    loads: dict[str, float] = field(default_factory=dict)
    """The seconds for which it fills each link."""
    device_s: float = 0.0
    """What a transfer takes from the device: its copies, and the share of its time that cannot be hidden."""
    last_s: float | None = None
    """From the start of a transfer's last collective to its end."""
    handle: object = None
    """Joins a transfer and its wait."""
    occasion: Occasion = "always"
    updated_s: float = 0.0
    """When the host has updated the masters that a gather loads, from the start of a step."""


class Performed(NamedTuple):
    activity: Activity
    start_s: float
    end_s: float


class Rank:
    """Each side stream runs its transfers in turn, and a link carries one rank's bytes at one rate, whoever sends.

    Traffic that a device waits for goes first, and delays what else is on its links. A transfer that is shorter than
    what is left of another shares the link with it. With ``is_ordered``, a collective starts only once those launched
    before it have, over all streams; one that is slowed on its link has started.
    """

    def __init__(self, is_ordered: bool, awaits_update: bool = False) -> None:
        self.now = self.sent_s = 0.0
        """``sent_s`` is when its latest message arrives."""
        self._is_ordered, self._awaits_update = is_ordered, awaits_update
        self._free = dict.fromkeys(_CLOCKS, 0.0)
        self._under_way: dict[object, tuple[float, Mapping[str, float]]] = {}
        self._known: dict[tuple, tuple[float, list[float]]] = {}

    @property
    def idle_s(self) -> float:
        """When it has nothing left to do."""
        return max([self.now, self._free["cores"], *(end_s for end_s, _ in self._under_way.values())])

    def run(
        self, activities: Sequence[Activity], occasions: Collection[str], log: list[Performed] | None = None
    ) -> None:
        """Most actions of a schedule repeat one from the same state of the clocks, and are not played again."""
        start_s, is_alone = self.now, not self._under_way and log is None
        key = (id(activities), occasions, *(round(max(free - start_s, 0), 9) for free in self._free.values()))
        if is_alone and key in self._known:
            time_s, ahead = self._known[key]
            self.now, self._free = start_s + time_s, {c: start_s + s for c, s in zip(_CLOCKS, ahead, strict=True)}
        else:
            for activity in activities:
                if activity.occasion in occasions:
                    begun_s, end_s = self._do(activity)
                    if log is not None and activity.time_s:
                        log.append(Performed(activity, begun_s, end_s))
            if is_alone and not self._under_way:
                self._known[key] = (self.now - start_s, [free - start_s for free in self._free.values()])
        self.sent_s = max(self._free["send"], self.now)

    def _do(self, activity: Activity) -> tuple[float, float]:
        if self._awaits_update:
            self.now = max(self.now, activity.updated_s)
        lane, free, start_s = activity.lane, self._free, self.now
        if lane == "wait":
            self.now = max(start_s, self._under_way.pop(activity.handle, (0.0,))[0])
            return start_s, self.now
        if lane == "compute":
            self.now += activity.time_s
            return start_s, self.now
        is_ordered = self._is_ordered and activity.last_s is not None
        start_s = max(start_s, free.get(lane, 0), free[_LAUNCH] if is_ordered else 0)
        end_s = start_s + activity.time_s
        for link, load_s in activity.loads.items():
            is_beside = lane in ("gather", "reduce")
            if is_beside and start_s + load_s >= free[link]:
                free[link] = max(free[link], self.now) + load_s
                end_s = max(end_s, free[link])
            else:
                self._push_in(link, start_s, load_s)
                end_s = max(end_s, start_s + 2 * load_s * is_beside)
        if is_ordered:
            free[_LAUNCH] = start_s + activity.time_s - (activity.last_s or 0)
        if lane == "blocking":
            self.now = end_s
        else:
            free[lane], self.now = end_s, self.now + activity.device_s
        if activity.handle is not None:
            self._under_way[activity.handle] = (end_s, activity.loads)
        return start_s, end_s

    def _push_in(self, link: str, start_s: float, load_s: float) -> None:
        if self._free[link] > start_s:
            for handle, (end_s, loads) in self._under_way.items():
                if end_s > start_s and link in loads:
                    self._under_way[handle] = (end_s + load_s, loads)
        self._free[link] = max(self._free[link], start_s) + load_s
