"""The program's files as syntax. Reading is done with `ast`, and writing, in `rewrite`, with LibCST."""

from __future__ import annotations

import ast
import importlib.util
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gradsan._findings import Place
from gradsan._repair.trial.record import Span, Stack, span_of
from gradsan._watch.sites import is_library, is_torch
from gradsan._watch.source import own_nodes

Node = TypeVar("Node", bound=ast.AST)
Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While


@dataclass(frozen=True, eq=False)
class File:
    path: str
    data: bytes
    tree: ast.Module
    lines: list[str]


def shown(path: str) -> str:
    """A file's name as the user would type it."""
    return path.removeprefix(os.path.join(os.path.realpath(os.getcwd()), ""))


class Project:
    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self.sources = sources
        self._files: dict[str, File | None] = {}
        self._parents: dict[ast.AST, ast.AST] = {}
        self._homes: dict[ast.AST, File] = {}

    def file(self, name: str) -> File | None:
        """One of the user's files as it ran, or an installed one."""
        path = os.path.realpath(name)
        if path not in self._files:
            self._files[path] = self._read(path) if path in self.sources or is_library(path) else None
        return self._files[path]

    def _read(self, path: str) -> File | None:
        if is_torch(path) or not (path in self.sources or os.path.isfile(path)):
            return None
        data = self.sources.get(path)
        if data is None:
            with open(path, "rb") as stream:
                data = stream.read()
        with warnings.catch_warnings(action="ignore"):
            file = File(path, data, ast.parse(data), importlib.util.decode_source(data).split("\n"))
        self._homes[file.tree] = file
        self._parents.update((child, node) for node in ast.walk(file.tree) for child in ast.iter_child_nodes(node))
        return file

    def everything(self, kind: type[Node]) -> list[Node]:
        """In the user's files, and in those installed ones that have been looked at."""
        files = filter(None, map(self.file, dict.fromkeys([*self.sources, *self._files])))
        return [node for file in files for node in in_order(ast.walk(file.tree)) if isinstance(node, kind)]

    def at(self, place: Place | None) -> ast.AST | None:
        file = self.file(place.file) if place else None
        if place is None or file is None or (place.end_line or place.line) > len(file.lines):
            return None
        if place.column is None or place.end_column is None:
            statements = [node for node in ast.walk(file.tree) if isinstance(node, ast.stmt)]
            return next((node for node in reversed(statements) if node.lineno == place.line), None)
        end = place.end_line or place.line
        start, stop = file.lines[place.line - 1][: place.column - 1], file.lines[end - 1][: place.end_column - 1]
        return _covering(file.tree, (place.line, len(start.encode()), end, len(stop.encode())))

    def calls(self, stack: Stack) -> list[ast.AST]:
        """The syntax that was running in each frame, the innermost first."""
        found = (_covering(file.tree, span) for name, span in stack if (file := self.file(name)))
        return [node for node in found if node is not None]

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def outwards(self, node: ast.AST | None) -> Iterator[ast.AST]:
        while node is not None:
            yield node
            node = self._parents.get(node)

    def home(self, node: ast.AST) -> File:
        return self._homes[list(self.outwards(node))[-1]]

    def around(self, node: ast.AST | None, kind: type[Node]) -> Node | None:
        """The node itself or the nearest one around it that is of this kind."""
        return next((outer for outer in self.outwards(node) if isinstance(outer, kind)), None)

    def statement(self, node: ast.AST | None) -> ast.stmt | None:
        return self.around(node, ast.stmt)

    def scope(self, node: ast.AST) -> Scope:
        return next(outer for outer in self.outwards(self.parent(node) or node) if isinstance(outer, Scope))

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        parent = self._parents[statement]
        return next(body for _, body in ast.iter_fields(parent) if isinstance(body, list) and statement in body)

    def within(self, block: list[ast.stmt], node: ast.AST | None) -> ast.stmt | None:
        """The statement of the block that holds the node."""
        return next((outer for outer in self.outwards(node) if isinstance(outer, ast.stmt) and outer in block), None)

    def loops(self, node: ast.AST) -> list[Loop]:
        """The loops of the node's own function that repeat it, the innermost first."""
        scope = self.scope(node)
        found = [outer for outer in self.outwards(node) if isinstance(outer, Loop) and self.within(outer.body, node)]
        return [loop for loop in found if self.scope(loop) is scope]

    def statements(self, scope: ast.AST) -> list[ast.stmt]:
        return [node for node in in_order(own_nodes(scope)) if isinstance(node, ast.stmt)]

    def callers(self, scope: Scope) -> list[ast.Call]:
        """The calls that may run a function, going by its name. A constructor goes by its class's."""
        owner = self.parent(scope)
        if isinstance(scope, ast.Module):
            return []
        name = owner.name if isinstance(owner, ast.ClassDef) and scope.name == "__init__" else scope.name
        return [call for call in self.everything(ast.Call) if last_word(call.func) == name]

    def with_callers(self, node: ast.AST) -> list[ast.AST]:
        """The node, and the calls that lead to its function, up to three calls away."""
        found: list[ast.AST] = [node]
        level: Sequence[ast.AST] = [node]
        for _ in range(3):
            level = [call for one in level for call in self.callers(self.scope(one)) if call not in found][:4]
            found += level
        return found

    def line(self, node: ast.AST, beside: ast.AST | None = None) -> str:
        """`line 12`, with its file unless that is the other node's."""
        file = self.home(node)
        elsewhere = beside is not None and self.home(beside) is not file
        return f"line {span_of(node)[0]}" + f" of {shown(file.path)}" * elsewhere


def _covering(tree: ast.Module, span: Span) -> ast.AST | None:
    """The innermost syntax that covers the span."""
    found = None
    for node in ast.walk(tree):
        own = span_of(node)
        if isinstance(node, ast.expr | ast.stmt) and own[:2] <= span[:2] and span[2:] <= own[2:]:
            found = node
    return found


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: span_of(node)[:2])


def text(node: ast.AST) -> str:
    """On one line, with strings in double quotes where that needs no escape."""
    plain = ast.unparse(node)
    return plain if '"' in plain or "\\" in plain else plain.replace("'", '"')


def brief(node: ast.AST) -> str:
    """Short enough for a sentence."""
    whole = text(node).split("\n")[0]
    return whole if len(whole) <= 44 else f"{whole[:41]}..."


def last_word(node: ast.AST | None) -> str:
    """`state` for `model.state[0]` and for `batch["state"]`."""
    while isinstance(node, ast.Subscript):
        if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
            return node.slice.value
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def is_path(node: ast.AST | None) -> bool:
    """Whether it only names something, so that it can be repeated."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant | ast.Name):
            return False
        node = node.value
    return isinstance(node, ast.Name)


def method(node: ast.AST | None, *names: str) -> ast.expr | None:
    """What the method is called on, if this is a call of one of these."""
    called = node.func if isinstance(node, ast.Call) else None
    return called.value if isinstance(called, ast.Attribute) and called.attr in names else None


def calls_in(node: ast.AST, *names: str) -> list[ast.Call]:
    return in_order(part for part in ast.walk(node) if isinstance(part, ast.Call) and last_word(part.func) in names)


def keyword(call: ast.AST | None, name: str) -> ast.keyword | None:
    return next((given for given in getattr(call, "keywords", ()) if given.arg == name), None)


def reads(node: ast.AST) -> set[str]:
    """The variables and attributes that it reads."""
    parts = [part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute)]
    updated = [part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign)]
    return {text(part) for part in parts if isinstance(part.ctx, ast.Load) or part in updated}


def writes(node: ast.AST) -> set[str]:
    """The variables and attributes that it assigns or fills."""
    found = set()
    for part in () if isinstance(node, ast.FunctionDef | ast.ClassDef) else ast.walk(node):
        target = method(part, "append", "extend", "update")
        if isinstance(part, ast.Name | ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            target = part
        while isinstance(target, ast.Subscript):
            target = target.value
        if target is not None:
            found.add(text(target))
    own = {
        text(name) for part in ast.walk(node) if isinstance(part, ast.comprehension) for name in ast.walk(part.target)
    }
    return found - own
