"""An edit, said as changes to nodes. New code is text, in which `quote` stands for a piece of the old."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Sequence
from typing import Self

from gradsan._repair.project import Project, last_word

QUOTE = "__gradsan_quote_"


def quote(node: ast.AST) -> str:
    """A name that is replaced by the expression or statement, with its layout, comments and needed parentheses."""
    return f"{QUOTE}{id(node)}__"


def quotes(statements: Sequence[ast.stmt]) -> str:
    return "\n".join(map(quote, statements))


def under(header: str, code: str) -> str:
    return f"{header}\n{textwrap.indent(code, '    ')}"


class Edit:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.replaced: dict[ast.AST, str] = {}
        self.removed: set[ast.AST] = set()  # statements, decorators and imported names
        self.absorbed: set[ast.stmt] = set()  # statements that go on in the same place, inside a new block
        self.preceded: dict[ast.stmt, list[str]] = {}
        self.followed: dict[ast.stmt, list[str]] = {}
        self.keywords: dict[ast.AST, dict[str, str | None]] = {}

    @property
    def nodes(self) -> list[ast.AST]:
        return [*self.replaced, *self.removed, *self.absorbed, *self.preceded, *self.followed, *self.keywords]

    def replace(self, node: ast.AST, code: str) -> Self:
        self.replaced[node] = code
        return self

    def remove(self, *nodes: ast.AST) -> Self:
        self.removed.update(nodes)
        return self

    def before(self, statement: ast.stmt, code: str) -> Self:
        self.preceded.setdefault(statement, []).append(code)
        return self

    def after(self, statement: ast.stmt, code: str) -> Self:
        self.followed.setdefault(statement, []).append(code)
        return self

    def keyword(self, call: ast.AST, name: str, value: str | None) -> Self:
        """Set a keyword argument, or with None remove it."""
        self.keywords.setdefault(call, {})[name] = value
        return self

    def replace_all(self, statements: Sequence[ast.stmt], code: str) -> Self:
        self.absorbed.update(statements[1:])
        return self.replace(statements[0], code)

    def without_gradients(self, statements: Sequence[ast.stmt], code: str | None = None) -> Self:
        """Put the statements, or code in their place, under `torch.no_grad()`, unless they are already."""
        for outer in self.project.outwards(statements[0]):
            managers = [item.context_expr for item in outer.items] if isinstance(outer, ast.With) else []
            if any(
                last_word(getattr(given, "func", given)) == "no_grad"
                for given in [*managers, *getattr(outer, "decorator_list", ())]
            ):
                return self.replace_all(statements, code or quotes(statements))
        header = f"with {self.module(statements[0], 'torch')}.no_grad():"
        return self.replace_all(statements, under(header, code or quotes(statements)))

    def module(self, beside: ast.AST, name: str) -> str:
        """The file's name for a module, which is imported if need be."""
        body = self.project.home(beside).tree.body
        imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in [*imports, *self.project.statements(self.project.scope(beside))]:
            for alias in node.names if isinstance(node, ast.Import) else ():
                if alias.name == name or (alias.name.startswith(f"{name}.") and not alias.asname):
                    return alias.asname or name
        documented = ast.get_docstring(self.project.home(beside).tree) is not None
        first = next(node for node in body[documented:] if getattr(node, "module", "") != "__future__")
        if f"import {name}" not in self.preceded.get(first, ()):
            self.preceded.setdefault(first, []).insert(0, f"import {name}")
        return name

    def drop_import(self, use: ast.AST) -> Self:
        """Remove the import of a name whose only use goes with this edit."""
        tree = self.project.home(use).tree
        name = next((part.id for part in ast.walk(use) if isinstance(part, ast.Name)), None)
        if sum(isinstance(part, ast.Name) and part.id == name for part in ast.walk(tree)) == 1:
            for node in (node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        self.remove(node if len(node.names) == 1 else alias)
        return self
