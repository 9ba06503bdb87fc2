"""Knowing a function by all of its code."""

from __future__ import annotations

import ast
import hashlib
import linecache
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F

_TORCH = {"torch": torch, "F": F, "nn": torch.nn}


def digest(function: FunctionType) -> str | None:
    """Of the statements that it runs, with those of the functions of its file that it names. Defaults do not count.

    ``None`` if the code is not that of the file, or names a function of torch that somebody has replaced.
    """
    functions: list[Any] = [function]
    texts, namespace = [], function.__globals__
    definitions = _definitions(namespace.get("__file__", ""))
    helpers = {code.co_qualname for code in definitions}
    for each in functions:
        code = each.__code__
        if each.__globals__ is not namespace or (text := definitions.get(code)) is None:
            return None
        texts.append(text if each is function else f"{text}{each.__defaults__}{each.__kwdefaults__}")
        for name in _names(code):
            value = namespace.get(name)
            if name in _TORCH and value not in (None, _TORCH[name]):
                return None
            if not all(_is_torchs(vars(owner).get(name)) for owner in (torch, F, torch.linalg, torch.Tensor)):
                return None
            if name in helpers and not isinstance(value, FunctionType):
                return None
            functions += [value] if name in helpers and value not in functions else []
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for inner in _inner(code) for name in _names(inner))]


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def _is_torchs(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__")).partition(".")[0] in ("torch", "autopar")
    return not callable(value) or isinstance(value, BuiltinFunctionType | MethodDescriptorType | ModuleType | type)


@lru_cache(maxsize=8)
def _definitions(filename: str) -> dict[CodeType, str]:
    """Functions' and methods' bare text, by their code, which compares instructions and place."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return {}
    codes = _inner(compile(tree, filename, "exec", dont_inherit=True))
    by_line = {code.co_firstlineno: code for outer in codes for code in (*_inner(outer), outer)}
    found = {}
    for node in (each for top in tree.body for each in (top.body if isinstance(top, ast.ClassDef) else [top])):
        if isinstance(node, ast.FunctionDef) and (code := by_line.get(_first_line(node))):
            names = [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]
            found[code] = "\n".join([str(names), *map(ast.unparse, node.body[ast.get_docstring(node) is not None :])])
    return found


def _first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno
