"""``PlanCache``: what a search found, kept for the job's next start.

An entry's name is a digest of all that the search reads, its own code included, so none can go stale. The exception
is free memory, which is never twice the same: an entry says how much there was, and serves while that does not matter.
"""

from __future__ import annotations

import functools
import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch

from autopar.base import serialization
from autopar.base.errors import PlanError
from autopar.base.sources import source_digest
from autopar.ir.graph import Joint
from autopar.ir.identity import digest, graph_digest
from autopar.job.hardware.calibrate import cache_folder
from autopar.job.hardware.cluster import Cluster
from autopar.ops.rules.custom import EQUATIONS
from autopar.plan import Plan, document
from autopar.plan.options import Options

Plans: TypeAlias = dict[str, Plan | None]

_MAX_BYTES = 512 << 20
_MORE_MEMORY = 0.05
"""A plan that uses much of its budget is searched again once that has grown by more than this."""
_logger = logging.getLogger("autopar")


class PlanCache:
    """One entry. ``facts`` are the search's other arguments. On a real mesh, ``free_bytes`` is a device's."""

    def __init__(self, joint: Joint, cluster: Cluster, options: Options, free_bytes: int = 0, **facts: Any) -> None:
        is_measured = free_bytes and options.cluster is None and options.plan is None
        self._is_on = options.cache and (options.plan is None or options.tune > 0)
        self._memory, self._is_budget_given = free_bytes, options.memory is not None
        self._free_host = cluster.host_memory if is_measured and options.host_memory is None else None
        self._inputs = joint, replace(cluster, memory=0, host_memory=0) if is_measured else cluster, options, facts

    def through(self, search: Callable[[], Plans]) -> Plans:
        return self.load() or self.store(search())

    def load(self) -> Plans | None:
        if not self._is_on:
            return None
        try:
            entry = serialization.read_json(self._path, document.FORMAT.max_bytes)
            grown_bytes = self._memory - entry["memory"]
            plans = {name: fields and self._read(fields, grown_bytes) for name, fields in entry["plans"].items()}
            if entry["seal"] != self._seal(entry["memory"], entry["plans"]) or not self._still_serve(
                plans, grown_bytes
            ):
                return None
        except (OSError, RuntimeError, ValueError, LookupError, TypeError, AttributeError, PlanError):
            return None
        _logger.info("Found the plan in %s", self._path)
        return plans

    def store(self, plans: Plans) -> Plans:
        """Each writer replaces the file whole. Without a folder that can be written, nothing is kept."""
        if self._is_on:
            documents = {name: plan and document.to_document(plan) for name, plan in plans.items()}
            with suppress(PlanError, OSError, RuntimeError):
                entry = {"seal": self._seal(self._memory, documents), "memory": self._memory, "plans": documents}
                serialization.write(self._path, json.dumps(entry))
                _drop_oldest(self._path.parent)
        return plans

    def _seal(self, memory: int, documents: dict[str, Any]) -> str:
        """Of all that the plans' own checksums leave out."""
        return digest(
            (self._path.stem, memory, [(name, each and each["checksum"]) for name, each in documents.items()])
        )

    def _read(self, fields: Any, grown_bytes: int) -> Plan:
        plan = Plan(**vars(document.from_document(fields, "A cached plan")))
        if self._free_host and plan.host_memory:
            plan = replace(plan, cluster=replace(plan.cluster, host_memory=self._free_host))
        if not grown_bytes:
            return plan
        budget = plan.budget if self._is_budget_given else self._memory
        return replace(plan, cluster=replace(plan.cluster, memory=self._memory), budget=budget)

    def _still_serve(self, plans: Plans, grown_bytes: int) -> bool:
        if self._free_host and any(plan and plan.host_memory > self._free_host for plan in plans.values()):
            return False
        if self._is_budget_given or not grown_bytes:
            return True
        is_alike = grown_bytes <= _MORE_MEMORY * self._memory
        return all(
            plan.peak_memory <= (plan.budget if is_alike else (plan.budget - grown_bytes) / 2) if plan else is_alike
            for plan in plans.values()
        )

    @functools.cached_property
    def _path(self) -> Path:
        joint, cluster, options, facts = self._inputs
        given = options.plan and document.to_document(options.plan)["checksum"]
        signature = {
            name: value for name, value in vars(joint).items() if name not in ("graph", "constants", "analyses")
        }
        metas = [node.meta for node in joint.graph.nodes]
        if self._memory:  # A resumed job starts with another batch, and a plan serves those of about its tokens.
            signature["packings"] = [p._replace(lengths=(_roughly(sum(p.lengths)),)) for p in joint.packings]
            metas = [meta | {"count": _roughly(meta.get("count", 0))} for meta in metas]
        key = (
            (source_digest(), torch.__version__, sorted(EQUATIONS.items())),
            (graph_digest(joint), signature, [sorted(meta.items()) for meta in metas]),
            (cluster.to_dict(), replace(options, cluster=None, plan=None), given, facts),
        )
        return cache_folder() / "plans" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


def choices_of(plan: Plan) -> str:
    """All that a later search takes over from it."""
    params = [(p.storage, p.keep, p.defer, p.offload, p.residency) for p in plan.params.values()]
    grid = plan.layout_mesh, plan.stages, plan.microbatches, plan.settings.get("cuda_graphs")
    decisions = {name: value for name, value in plan.decisions.items() if name != "duties"}
    return repr((grid, decisions, params, [(b.recompute, b.offload, b.is_tiled) for b in plan.blocks]))


def _roughly(count: int) -> int:
    return (count**2).bit_length()


def _drop_oldest(folder: Path) -> None:
    total_bytes, entries = 0, {path: path.stat() for path in folder.glob("*.json")}
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
        total_bytes += entries[path].st_size
        if total_bytes > _MAX_BYTES:
            path.unlink()
