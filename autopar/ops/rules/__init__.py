"""Sharding rules, a file per operator family. Operators that tracing always records as others have none."""

from __future__ import annotations

import importlib
import pkgutil
from dataclasses import replace
from typing import Any

from autopar.ops.rules import pointwise
from autopar.ops.rules.custom import register_rule
from autopar.ops.rules.letters import can_be_summed
from autopar.ops.rules.rule import RULES, Call, Rule

__all__ = ["find_rule", "has_rule", "register_rule"]

# Importing a family registers its rules.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def has_rule(target: Any) -> bool:
    return target in RULES or pointwise.is_pointwise(target)


def find_rule(call: Call) -> Rule | None:
    """The rule of a call, or ``None`` if it must run replicated."""
    if not has_rule(call.target):
        return None
    found = RULES.get(call.target, pointwise.pointwise)(call)
    if found and found.linear and any(meta and not can_be_summed(meta.dtype) for meta in call.results):
        return replace(found, linear=())
    return found
