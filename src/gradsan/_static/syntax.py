"""Small questions about syntax nodes that only `check` asks. The shared ones are in `_source/syntax.py`."""

from __future__ import annotations

import ast


def dotted_parts(node: ast.AST | None) -> list[str]:
    """The `a`, `b` and `c` of `a.b.c`. It is empty for any expression that is not a name with attributes."""
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    return [node.id, *reversed(attributes)] if isinstance(node, ast.Name) else []


def receiver_of(node: ast.AST) -> ast.expr | None:
    """The `a` of `a.method(...)`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.value
    return None


def first_argument(node: ast.AST) -> ast.expr | None:
    """The `a` of `function(a, ...)`."""
    if isinstance(node, ast.Call) and node.args:
        return node.args[0]
    return None


def imported_name(alias: ast.alias) -> str:
    """The name that one part of an import statement binds."""
    return alias.asname or alias.name.partition(".")[0]


def assignment_targets(statement: ast.Assign | ast.AnnAssign | ast.AugAssign) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]
