"""Which variables and attributes a statement reads and writes, as far as its own syntax shows."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from gradsan._source.syntax import text

_FILLING = ("append", "extend", "update")


def reads(node: ast.AST) -> set[str]:
    """The variables and attributes that it reads."""
    parts = [part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute)]
    updated = [part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign)]
    return {text(part) for part in parts if isinstance(part.ctx, ast.Load) or part in updated}


def writes(node: ast.AST) -> set[str]:
    """The variables and attributes that it assigns or fills. A definition runs none of its body, so it has none."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return set()
    found = set()
    for part in ast.walk(node):
        target = _written_by(part)
        while isinstance(target, ast.Subscript):
            target = target.value
        if target is not None:
            found.add(text(target))
    # The variables of a comprehension do not outlive it.
    for part in ast.walk(node):
        if isinstance(part, ast.comprehension):
            found -= {text(name) for name in ast.walk(part.target)}
    return found


def _written_by(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        return node
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _FILLING:
        return node.func.value
    return None


def all_reads(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for name in reads(node)}


def all_writes(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for name in writes(node)}
