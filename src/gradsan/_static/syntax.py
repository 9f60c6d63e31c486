"""Small questions about syntax nodes."""

from __future__ import annotations

import ast


def last_name(node: ast.AST | None) -> str:
    """The `c` of `a.b.c` or of `c`. It is empty for any other expression."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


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
