"""Operators that make a tensor from nothing."""

from __future__ import annotations

from autopar.ops.rules.letters import free, ops, result, sized, unsplit
from autopar.ops.rules.rule import Call, Rule, rule


@rule(*ops("full rand randn randint randint.low normal.float_float"))
def filled(call: Call) -> Rule:
    return Rule(([], [free(result(call).shape)]), local=sized("size"))


@rule(*ops("arange arange.start arange.start_step linspace logspace eye eye.m randperm tril_indices triu_indices"))
def sequence(call: Call) -> Rule:
    """These are small: every rank makes the whole, and keeps its piece if a consumer wants one."""
    return Rule(unsplit(call))
