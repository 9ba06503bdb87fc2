"""What this process may use of its machine. A scheduler or a container may have given it only a part."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_SYSTEM = Path("/")


def usable_cores() -> int:
    """The cores that this process may run on."""
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(bound, shared_cores())


def shared_cores() -> int:
    """The cores of all ranks on this host, which a launcher may have bound to a few each."""
    limits = [os.cpu_count() or 1]
    if (granted := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdigit():
        limits.append(int(granted))
    for folder in _cgroups("cpu"):
        quota = _text(folder / "cpu.max") or _text(folder / "cpu.cfs_quota_us") + _text(folder / "cpu.cfs_period_us")
        if match := re.fullmatch(r"(\d+)\s+(\d+)\s*", quota):
            limits.append(math.ceil(int(match[1]) / int(match[2])))
    for folder in _cgroups("cpuset"):
        listed = _text(folder / "cpuset.cpus.effective") or _text(folder / "cpuset.effective_cpus")
        if spans := re.findall(r"(\d+)(?:-(\d+))?", listed):
            limits.append(sum(int(last or first) - int(first) + 1 for first, last in spans))
    return max(min(limits), 1)


def available_memory() -> int:
    """The bytes of host memory that the ranks on this host may still take."""
    limits = [psutil.virtual_memory().available]
    if (granted := os.environ.get("SLURM_MEM_PER_NODE", "")).isdigit() and int(granted):
        limits.append(int(granted) << 20)
    for folder in _cgroups("memory"):
        limit = (_text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes")).strip()
        stat = _text(folder / "memory.stat")
        names = "total_rss|total_shmem" if "total_rss" in stat else "anon|shmem"
        used = re.findall(rf"^(?:{names}) (\d+)", stat, re.MULTILINE)
        if limit.isdigit():
            limits.append(int(limit) - sum(map(int, used)))
    return max(min(limits), 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups and their parents, in either version. Each may set a limit."""
    for line in _text(_SYSTEM / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for group in (Path(path), *Path(path).parents):
                yield _SYSTEM / "sys/fs/cgroup" / controllers / group.relative_to("/")


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
