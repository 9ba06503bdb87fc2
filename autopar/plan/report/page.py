"""``plan.to_html(path)``: one page that needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
import math
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2

from autopar.base.units import format_bytes
from autopar.ir.layout.spec import ShardingSpec
from autopar.plan.record import PlanRecord
from autopar.plan.report import charts, explain, pipeline, summary
from autopar.plan.report import format as fmt


@dataclass
class ModuleNode:
    """A module in the tree, or with ``index`` (into the page's tensors) a parameter."""

    name: str
    stored_bytes: int = 0
    index: int | None = None
    group: summary.ParamGroup | None = None
    children: dict[str | int, ModuleNode] = field(default_factory=dict)


def render(plan: PlanRecord, profile: dict[str, Any] | None = None) -> str:
    """``profile`` is what ``measured.sections`` returns."""
    groups = summary.param_groups(plan)
    tensors = [_tensor(plan, group) for group in groups]
    script = asset("page.js")
    return template("page.html").render(
        plan=plan,
        profile=profile,
        fmt=fmt,
        format_bytes=format_bytes,
        summary=summary,
        pipeline=pipeline,
        schedule=charts.schedule_chart(plan),
        ranks=math.prod(plan.mesh),
        style=asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        tree=_tree(plan, groups),
        in_use_letters=min(max([5, *(len(str(group.param.spec)) for group in groups)]), 16),
        unfolded=len(groups) <= 60,
        data={"mesh": plan.layout_mesh, "tensors": tensors, "first": _most_telling(groups)},
        alternative_columns=explain.ALTERNATIVE_COLUMNS,
        step=charts.step_chart(plan),
        strategies=charts.strategy_bars(plan),
    )


def template(name: str) -> jinja2.Template:
    settings: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    return jinja2.Environment(autoescape=True, **settings).from_string(asset(name))


def asset(name: str) -> str:
    return resources.files("autopar.plan.report").joinpath(name).read_text(encoding="utf-8")


def _tensor(plan: PlanRecord, group: summary.ParamGroup) -> dict[str, Any]:
    def drawing(spec: ShardingSpec) -> dict[str, Any]:
        sizes = zip(spec.dims, group.param.shape, strict=True)
        dims = [[{"size": factor.size or size, "axes": factor.axes} for factor in dim] for dim, size in sizes]
        return {"text": summary.layout(spec), "dims": dims}

    return {
        "name": group.name,
        "shape": group.param.shape,
        "about": f"{fmt.shape(group.param.shape)}, {group.param.dtype}"
        + (f", {len(group.names)} alike" if len(group.names) > 1 else ""),
        "layouts": [drawing(group.param.spec), drawing(group.param.storage)],
        "facts": explain.facts(plan, group.param),
        "alternatives": explain.alternative_rows(plan, group.param),
    }


def _most_telling(groups: list[summary.ParamGroup]) -> int:
    """The parameter to show first: by preference one that is used split, is stored otherwise, and is large."""

    def interest(index: int) -> tuple[bool, bool, int]:
        param = groups[index].param
        size = len(groups[index].names) * math.prod(param.shape)
        return bool(param.spec.split_axes), param.spec != param.storage, size

    return max(range(len(groups)), key=interest, default=0)


def _tree(plan: PlanRecord, groups: list[summary.ParamGroup]) -> ModuleNode:
    root = ModuleNode(plan.model)
    for index, group in enumerate(groups):
        *modules, leaf = group.name.split(".")
        size_bytes = len(group.names) * summary.stored_bytes(group.param, plan.layout_mesh)
        branch = root
        for module in modules:
            branch = branch.children.setdefault(module, ModuleNode(module))
            branch.stored_bytes += size_bytes
        branch.children[index] = ModuleNode(leaf, size_bytes, index, group)
    root.children = {key: _shortened(child) for key, child in root.children.items()}
    return root


def _shortened(branch: ModuleNode) -> ModuleNode:
    """A module with one child shares that child's line."""
    branch.children = {key: _shortened(child) for key, child in branch.children.items()}
    if len(branch.children) != 1:
        return branch
    [child] = branch.children.values()
    child.name = f"{branch.name}.{child.name}"
    return child
