"""Which variable a name means at some line. Two variables may share a name, and one object may go by two."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsan._source.syntax import NamedFunction, own_nodes


class Variable(NamedTuple):
    """`scope` is a module or a function. The first parameters of a class's methods count as one variable, whose scope
    is that class and whose name is empty.
    """

    scope: ast.AST
    name: str


class Scopes:
    """The scopes of one file. Only those that are asked about are read, since a walk of the whole tree is slow."""

    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._locals: dict[ast.AST, set[str]] = {}

    def variable(self, name: str, line: int) -> Variable:
        found = Variable(self._tree, name)
        outer: ast.AST = self._tree
        for scope in _definitions_around(self._tree, line):
            if isinstance(outer, ast.ClassDef) and isinstance(scope, NamedFunction) and name == _receiver(scope):
                found = Variable(outer, "")
            elif isinstance(scope, NamedFunction) and name in self._locals_of(scope):
                found = Variable(scope, name)
            outer = scope
        return found

    def variables_in(self, expression: ast.AST) -> list[Variable]:
        return [self.variable(node.id, node.lineno) for node in ast.walk(expression) if isinstance(node, ast.Name)]

    def _locals_of(self, function: NamedFunction) -> set[str]:
        if function not in self._locals:
            bound = set()
            shared = set()
            for node in own_nodes(function):
                if isinstance(node, ast.arg):
                    bound.add(node.arg)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    bound.add(node.id)
                elif isinstance(node, ast.Global | ast.Nonlocal):
                    shared.update(node.names)
            self._locals[function] = bound - shared
        return self._locals[function]


def _definitions_around(node: ast.AST, line: int) -> Iterator[NamedFunction | ast.ClassDef]:
    """The functions and classes that have this line, outermost first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler) and child.lineno <= line <= (child.end_lineno or 0):
            if isinstance(child, NamedFunction | ast.ClassDef):
                yield child
            yield from _definitions_around(child, line)
            return


def _receiver(method: NamedFunction) -> str | None:
    """The parameter that is given the object, which is `self` by custom."""
    parameters = method.args.posonlyargs + method.args.args
    is_static = any(getattr(decorator, "id", "") == "staticmethod" for decorator in method.decorator_list)
    return parameters[0].arg if parameters and not is_static else None
